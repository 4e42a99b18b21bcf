"""What the S3, GCS and Azure stores share."""

from __future__ import annotations

import contextlib
import errno
import functools
import itertools
import re
import sys
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from tfenv.errors import (
    AbortedError,
    InternalError,
    NotFoundError,
    OpError,
    UnavailableError,
    from_errno,
)
from tfenv.fs._clients.requests import Request, Requests, Send
from tfenv.fs._objects.metadata import metadata_as_headers as metadata_as_headers
from tfenv.fs._objects.metadata import metadata_from_headers as metadata_from_headers
from tfenv.fs._objects.pending import Later, Pending, overlap
from tfenv.fs._objects.store import (
    Condition,
    Expect,
    Object,
    Page,
    Store,
    conflict,
    failures_of,
)
from tfenv.fs._ops.batches import Begun
from tfenv.fs._ops.copies import CHUNK_BYTES
from tfenv.fs._retrier import TRANSIENT
from tfenv.fs._types import FsInfo
from tfenv.fs._write_options import HEADERS

# One connection to a service carries about 100 MB a second, so more than this is read by ranges.
_LARGEST_SINGLE_READ = 4 * CHUNK_BYTES
_PAST_THE_END = 416

# This is a reply's `Content-Range`, or None if it has the whole object, and its bytes.
Part = tuple[str | None, bytes]


class _Cursor(NamedTuple):
    """A listing's token, with an earlier one that shows if the server goes round in a circle."""

    token: str | None = None
    landmark: str | None = None
    pages: int = 0

    def moved_to(self, token: str) -> _Cursor:
        if not token or token in (self.token, self.landmark):
            fault = "repeated a token" if token else "gave no token for the rest"
            raise InternalError(f"The server's listing is broken: it {fault}")
        # The landmark moves at each power of two, so a circle of any length is found.
        pages = self.pages + 1
        return _Cursor(token, self.landmark if pages & self.pages else token, pages)


class CloudStore(Store):
    """A store of buckets, reached by HTTP. A subclass says how to send each single request."""

    is_remote = True

    def __init__(self, requests: Requests, scheme: str) -> None:
        self.requests = requests
        self.own_retrier = requests.retrier
        self._scheme = scheme

    @abstractmethod
    def head_request(self, name: str) -> Send[Object]:
        """Build the request of `Store.head`."""

    @abstractmethod
    def page_request(
        self, prefix: str, *, recursive: bool, limit: int | None, token: str | None
    ) -> Send[Page]:
        """Build the request of `Store.page`. Its token is empty if the server has left it out."""

    @abstractmethod
    def range_request(self, found: Object, start: int, end: int) -> Send[bytes]:
        """Build the request of `Store.read`, which fails with a 404 or 412 for another version."""

    @abstractmethod
    def whole_request(self, name: str, *, splits: bool) -> Send[tuple[Object, bytes]]:
        """Build a request for any version's content. If it `splits`, `bytes_to_take` is enough."""

    @abstractmethod
    def part_request(self, name: str, span: str) -> Send[Part]:
        """Build a request for any version's bytes in `span`, the value of a `Range` header."""

    def head(self, name: str) -> Object:
        return self.start_head(name).result()

    def start_head(self, name: str) -> Pending[Object]:
        return self.requests.start(self.head_request(name))

    def page(self, prefix: str, *, recursive: bool, limit: int | None, token: object) -> Page:
        return self.start_page(prefix, recursive=recursive, limit=limit, token=token).result()

    def start_page(
        self, prefix: str, *, recursive: bool, limit: int | None, token: object
    ) -> Pending[Page]:
        cursor = token if isinstance(token, _Cursor) else _Cursor()
        send = self.page_request(prefix, recursive=recursive, limit=limit, token=cursor.token)
        request = self.requests.start(send)

        def finish() -> Page:
            objects, following = request.result()
            is_enough = following is None or (limit and len(objects) >= limit and not following)
            return Page(objects, None if is_enough else cursor.moved_to(str(following)))

        return Later(finish, request.cancel)

    def read(self, found: Object, start: int, end: int) -> bytes:
        return self.start_read(found, start, end).result()

    def start_read(self, found: Object, start: int, end: int) -> Pending[bytes]:
        get = self.range_request(found, start, end)

        async def send(fs: Any, activity: Any) -> bytes:
            return whole_range(await get(fs, activity), start, end)

        request = self.requests.start(send)

        def finish() -> bytes:
            with expecting(found):
                return request.result()

        return Later(finish, request.cancel)

    def read_all(self, name: str) -> bytes:
        return self.begin_read(name).finish()

    @property
    def is_ready(self) -> bool:
        return self.requests.client.is_built

    def begin_read(self, name: str) -> Begun[bytes]:
        request = self.requests.start(self.whole_request(name, splits=True))
        return Begun(request, functools.partial(self.finish_read, name, request))

    def finish_read(
        self,
        name: str,
        request: Request[tuple[Object, bytes]],
        in_parts: Callable[[], bytes] | None = None,
    ) -> bytes:
        """End a `whole_request`. `in_parts` ends the read of a large object, if it has begun."""
        found, first = request.result()
        if len(first) >= found.length:
            return first
        with contextlib.suppress(AbortedError):
            return in_parts() if in_parts else self.read_in_parts(found, 0, found.length)
        # The object was replaced between two ranges, which cannot happen within one request.
        return self.requests.run(self.whole_request(name, splits=False))[1]

    def version_text(self, found: Object) -> str | None:
        return str(found.version).strip('"') or None

    def version_named(self, text: str) -> object:
        return f'"{text}"'

    def read_range(self, name: str, start: int, end: int | None) -> bytes:
        get = self.part_request(name, f"bytes={start}-{'' if end is None else end - 1}")

        async def send(fs: Any, activity: Any) -> bytes:
            content_range, data = await get(fs, activity)
            if content_range is None:  # GCS sends the whole of some gzip-encoded objects.
                return data[start:end]
            sent = re.fullmatch(r"bytes (\d+)-.*/(\d+)", content_range)
            if sent and int(sent[2]) <= start:  # Emulators say this in place of a 416.
                return b""
            if not sent or int(sent[1]) != start:
                raise InternalError(f"The server sent another range: {content_range[:50]!r}")
            return whole_range(data, start, min(end or sys.maxsize, int(sent[2])))

        try:
            if data := self.requests.run(send):
                return data
        except AbortedError as error:
            if error._reply.status != _PAST_THE_END:
                raise
        if self.head(name).is_directory:  # SeaweedFS and Azure serve one as an empty object.
            raise from_errno(errno.EISDIR)
        return b""

    def describe(self) -> FsInfo:
        return FsInfo(type=self._scheme, is_network=True, durable_sync=True, exclusive_create=True)


def delete_singly(
    requests: Requests, names: list[str], request_for: Callable[[str], Send[object]], at_once: int
) -> dict[str, OpError]:
    """Do what `Store.delete` describes, with a request for each object, side by side."""

    def turn(name: str) -> tuple[bool, int]:
        # Files go first, and then directories from the deepest up, as only an empty one may go.
        return (True, -name.count("/")) if name.endswith("/") else (False, 0)

    failures: dict[str, OpError] = {}
    ordered, done = sorted(names, key=turn), 0
    for _, group in itertools.groupby(ordered, turn):
        some = list(group)
        started = (requests.start(request_for(name)) for name in some)
        with contextlib.closing(overlap(started, at_once)) as under_way:
            failures |= failures_of(some, (request.result for request in under_way))
        done += len(some)
        if isinstance(last := failures.get(some[-1]), TRANSIENT):
            return failures | dict.fromkeys(ordered[done:], last)
    return failures


def bytes_to_take(length: int, *, splits: bool) -> int:
    """Say how much of the reply to a `whole_request` to read, before its connection is dropped."""
    return 0 if splits and length > _LARGEST_SINGLE_READ else sys.maxsize


@contextlib.contextmanager
def expecting(condition: Condition, *, may_have_landed: bool = False) -> Iterator[None]:
    """Report a failed precondition, or a version that is gone, as the `conflict` that it is."""
    try:
        yield
    except (AbortedError, NotFoundError) as error:
        gone = isinstance(error, NotFoundError)
        if condition is Expect.ANYTHING or (gone and not isinstance(condition, Object)):
            raise
        raise conflict(condition, may_have_landed=may_have_landed) from error.__cause__


def whole_range(data: bytes, start: int, end: int) -> bytes:
    if len(data) != end - start:
        raise wrong_length(len(data), end - start)
    return data


def wrong_length(sent: int, wanted: int) -> OpError:
    return UnavailableError(f"The server sent {sent} bytes in place of {wanted}")


def standard_headers(reply: Mapping[str, str]) -> dict[str, str]:
    """Pick `Attributes.headers` from those of a reply, whose names are in lower case."""
    return {name: value for name in HEADERS if (value := reply.get(name.lower()))}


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
        # Bytes cannot change, but a small piece would keep all of them in memory.
        is_kept = rest or (type(piece.obj) is bytes and len(piece.obj) <= 2 * len(piece))
        self._pieces.append(piece if is_kept else bytes(piece))
        self._held += len(piece)
        self.length += len(piece)
        return rest

    def take(self) -> bytes:
        part = b"".join(self._pieces)
        self._pieces, self._held = [], 0
        return part

    def take_view(self) -> memoryview:
        """Do as `take` does, with no copy if the part lies within one `bytes`."""
        if len(self._pieces) == 1 and type((view := memoryview(self._pieces[0])).obj) is bytes:
            self._pieces, self._held = [], 0
            return view
        return memoryview(self.take())
