"""The requests that an object store answers. `ObjectFileSystem` builds directories from them."""

from __future__ import annotations

import enum
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, NamedTuple, Protocol

from tfenv.errors import AbortedError, AlreadyExistsError, NotFoundError, OpError
from tfenv.fs._ops.copies import CHUNK_BYTES, ignore_progress
from tfenv.fs._retrier import TRANSIENT

if TYPE_CHECKING:
    from tfenv.fs._interface import Progress
    from tfenv.fs._schemes import KeyRules
    from tfenv.fs._types import FsInfo


class Object(NamedTuple):
    """One version of an object. A name that ends in a slash is a directory's marker."""

    name: str
    length: int
    mtime_nsec: int
    version: object


class Expect(enum.Enum):
    """What a write may replace, other than one given `Object`."""

    ANYTHING = enum.auto()
    NOTHING = enum.auto()


Condition = Expect | Object


def conflict(condition: Condition) -> OpError:
    """Build the error for a request whose condition does not hold."""
    if condition is Expect.NOTHING:
        return AlreadyExistsError("File exists")
    return AbortedError("The object was changed by another client")


def failures_of(names: list[str], deletions: Iterable[Callable[[], object]]) -> dict[str, OpError]:
    """Run one deletion for each name, as `Store.delete` does, until the server is lost."""
    failures: dict[str, OpError] = {}
    for number, delete in enumerate(deletions):
        try:
            delete()
        except NotFoundError:
            pass
        except TRANSIENT as error:
            return failures | dict.fromkeys(names[number:], error)
        except OpError as error:
            failures[names[number]] = error
    return failures


class Upload(Protocol):
    """An object on its way to the store. It ends with `commit`, or else with `abort`."""

    def write(self, data: bytes | memoryview) -> None:
        """Add bytes, which nobody sees yet. The caller may reuse its buffer afterwards."""

    def commit(self) -> Object:
        """Publish the whole object durably, or raise `conflict`."""

    def abort(self) -> None:
        """Discard what was sent. Never raises an `OSError`."""


class Store(ABC):
    """A flat space of names, such as `bucket/a/b`. Errors need not name a path."""

    # With buckets, the first part of a name is one, and is never created or deleted.
    has_buckets = True
    key_rules: KeyRules | None = None

    @abstractmethod
    def head(self, name: str) -> Object:
        """Describe an object, or raise `NotFoundError`."""

    @abstractmethod
    def listing(self, prefix: str, *, recursive: bool, limit: int | None = None) -> list[Object]:
        """List what starts with `prefix`, which is empty or ends in a slash, in any order.

        Unless `recursive`, all that is below a further slash shows as one marker. With `limit`,
        that many entries are enough. A missing bucket is `NotFoundError`.
        """

    @abstractmethod
    def read(self, found: Object, start: int, end: int) -> bytes:
        """Return a non-empty range inside this very version, or raise `conflict`."""

    @abstractmethod
    def upload(self, name: str, condition: Condition) -> Upload:
        """Begin to write an object."""

    @abstractmethod
    def delete(self, names: list[str]) -> dict[str, OpError]:
        """Delete objects, contents before their markers. Return the failures; absence is none."""

    @abstractmethod
    def describe(self) -> FsInfo:
        """Say which promises the store keeps."""

    def is_link(self, name: str) -> bool:
        """Say whether `name` is a link, which deleting must not follow."""
        return False

    def move(self, old: str, new: str) -> bool:
        """Rename a file, link or directory in one step. Return False if the store cannot."""
        return False

    def read_all(self, name: str) -> bytes:
        found = self.head(name)
        return self.read(found, 0, found.length) if found.length else b""

    def copy(self, source: Object, name: str, condition: Condition, progress: Progress) -> None:
        upload = self.upload(name, condition)
        try:
            self.send_content(source, upload, progress)
            upload.commit()
        except BaseException:
            upload.abort()
            raise

    def copy_many(self, moves: list[tuple[Object, str]]) -> None:
        for source, name in moves:
            self.copy(source, name, Expect.ANYTHING, ignore_progress)

    def send_content(self, source: Object, upload: Upload, progress: Progress) -> None:
        for start in range(0, source.length, CHUNK_BYTES):
            end = min(start + CHUNK_BYTES, source.length)
            upload.write(self.read(source, start, end))
            progress(end, source.length)
