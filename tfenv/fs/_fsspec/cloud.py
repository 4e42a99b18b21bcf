"""What the S3 and GCS stores share."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from tfenv.errors import AbortedError, NotFoundError, UnavailableError
from tfenv.fs._fsspec.requests import Requests
from tfenv.fs._objects.store import Condition, Expect, Object, Store, conflict
from tfenv.fs._types import FsInfo


class CloudStore(Store):
    """A store of buckets, reached by HTTP requests."""

    def __init__(self, requests: Requests, scheme: str) -> None:
        self.requests = requests
        self._scheme = scheme

    def describe(self) -> FsInfo:
        return FsInfo(type=self._scheme, is_network=True, durable_sync=True, exclusive_create=True)


@contextlib.contextmanager
def expecting(condition: Condition) -> Iterator[None]:
    """Report a failed precondition, or a version that is gone, as the conflict that it is."""
    try:
        yield
    except (AbortedError, NotFoundError) as error:
        gone = isinstance(error, NotFoundError)
        if condition is Expect.ANYTHING or (gone and not isinstance(condition, Object)):
            raise
        raise conflict(condition) from error.__cause__


def whole_range(data: bytes, start: int, end: int) -> bytes:
    if len(data) != end - start:
        raise UnavailableError(f"The server sent {len(data)} bytes in place of {end - start}")
    return data


class Parts:
    """Cuts a stream of writes into parts."""

    def __init__(self) -> None:
        self._pieces: list[bytes | memoryview] = []
        self._held = 0
        self.length = 0

    def fill(self, data: memoryview, part_bytes: int) -> memoryview:
        """Take what fits in the current part, and return the rest.

        A rest means that the part is full: call `take` before the caller's buffer can change.
        """
        piece, rest = data[: part_bytes - self._held], data[part_bytes - self._held :]
        self._pieces.append(piece if rest else bytes(piece))
        self._held += len(piece)
        self.length += len(piece)
        return rest

    def take(self) -> bytes:
        part = b"".join(self._pieces)
        self._pieces, self._held = [], 0
        return part
