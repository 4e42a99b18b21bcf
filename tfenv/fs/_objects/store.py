"""The requests that an object store answers. `ObjectFileSystem` builds directories from them."""

from __future__ import annotations

import enum
import io
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from tfenv.errors import AbortedError, AlreadyExistsError, NotFoundError, OpError, UnknownError
from tfenv.fs._objects.pending import Later, Pending, results
from tfenv.fs._ops import times
from tfenv.fs._ops.copies import CHUNK_BYTES, ignore_progress
from tfenv.fs._retrier import TRANSIENT

if TYPE_CHECKING:
    from tfenv.fs._interface import Progress
    from tfenv.fs._ops.batches import Begun
    from tfenv.fs._retrier import Retrier
    from tfenv.fs._schemes import KeyRules
    from tfenv.fs._types import FsInfo

READS_AT_ONCE = 8


class Attributes(NamedTuple):
    """What an object has besides its bytes. `metadata` never holds tfenv's own key.

    `headers` are as in `WriteOptions`. `extras` are whatever else a copy keeps, in a form that only
    their store understands.
    """

    content_type: str | None = None
    metadata: Mapping[str, str] = {}
    headers: Mapping[str, str] = {}
    extras: Mapping[str, Any] = {}


NO_ATTRIBUTES = Attributes()


def without_time(kept: Attributes) -> Attributes:
    return kept._replace(metadata=times.without_time(kept.metadata)) if kept.metadata else kept


class Object(NamedTuple):
    """One version of an object. A name that ends in a slash is a directory's marker.

    `attributes` is None where a listing does not give them. With `is_edited` they are not the
    stored ones, but those that a copy is to get.
    """

    name: str
    length: int
    mtime_nsec: int
    version: object
    attributes: Attributes | None = None
    is_edited: bool = False

    @property
    def is_directory(self) -> bool:
        return self.name.endswith("/")


def marker(name: str) -> Object:
    return Object(name, 0, 0, None)


class Page(NamedTuple):
    """Part of a listing, perhaps an empty one. `token` asks for the next, or is None at the end."""

    objects: list[Object]
    token: object = None


class Link(NamedTuple):
    """What a signed link allows, as in `FileSystem.signed_url`."""

    method: str
    expires: int
    content_type: str | None


class Expect(enum.Enum):
    """What a write may replace, other than one given `Object`."""

    ANYTHING = enum.auto()
    NOTHING = enum.auto()


Condition = Expect | Object


class TakenAfterLostReplyError(AlreadyExistsError):
    """Another client holds the name now, though the caller's own write may have come first."""


def conflict(condition: Condition, *, may_have_landed: bool = False) -> OpError:
    """Build the error for a request whose condition does not hold.

    `may_have_landed` says that an earlier attempt, whose reply was lost, might have met it.
    """
    if condition is Expect.NOTHING:
        return (TakenAfterLostReplyError if may_have_landed else AlreadyExistsError)("File exists")
    if may_have_landed:
        return unknown_outcome()
    return AbortedError("The object was changed by another client")


def unknown_outcome() -> OpError:
    return UnknownError(
        "The outcome is unknown: the reply to this write was lost, and the object has changed"
        " since. Read it before writing again"
    )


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
    """A flat space of names, such as `bucket/a/b`. Errors need not name a path.

    Each `start_*` method is the one without that prefix, for a caller that has others to start.
    """

    # With buckets, the first part of a name is one, and is never created or deleted.
    has_buckets = True
    # A store with key rules takes keys as they are spelled, and keeps attributes.
    key_rules: KeyRules | None = None
    # This says that requests take time, and that those which were started run side by side.
    is_remote = False
    keeps_times = True
    # Such a store's `begin_read` learns the attributes too, and its uploads have `begin_commit`.
    sends_ahead = False
    # A store that has a policy repeats its own failed requests.
    own_retrier: Retrier | None = None

    @abstractmethod
    def head(self, name: str) -> Object:
        """Describe an object with its attributes, or raise `NotFoundError`.

        An object that stands for a directory may be described as that directory's marker.
        """

    @abstractmethod
    def page(self, prefix: str, *, recursive: bool, limit: int | None, token: object) -> Page:
        """List some of what starts with `prefix`, going on from an earlier page's `token`.

        `prefix` is empty or ends in a slash, unless the store has key rules. Unless `recursive`,
        all that is below a further slash shows as one marker. With `limit`, that many entries
        are enough: the first in key order, if the store has key rules. A missing bucket is
        `NotFoundError`.
        """

    @abstractmethod
    def read(self, found: Object, start: int, end: int) -> bytes:
        """Return a non-empty range inside this very version, or raise `conflict`."""

    @abstractmethod
    def upload(self, name: str, condition: Condition, attributes: Attributes) -> Upload:
        """Begin to write an object. This waits for no request."""

    @abstractmethod
    def delete(self, names: list[str], versions: Mapping[str, Object]) -> dict[str, OpError]:
        """Delete objects, contents before their markers. Return the failures; absence is none.

        Where the store can, it keeps one that has changed from its entry in `versions`, and
        gives `conflict` as that failure.
        """

    @abstractmethod
    def describe(self) -> FsInfo:
        """Say which promises the store keeps. `exclusive_create` stands for every condition."""

    def version_text(self, found: Object) -> str | None:
        """Return the `FileInfo.version` of an object, the same from a listing as from `head`."""
        return str(found.version)

    def version_named(self, text: str) -> object:
        """Undo `version_text`, or return None if the text is not enough to read that version."""
        return None

    def store_of(self, about: str | Object) -> Store:
        """Return the store that holds this name, which is another if its bucket has options."""
        return self

    def for_operation(self, operation: str, *paths: str) -> Store:
        """Return the store for the requests that do the work of one operation on a caller's paths.

        The file rules send their own checks without it. A real server cannot tell the two apart.
        """
        return self

    def send(self, upload: Upload, data: bytes | memoryview) -> None:
        upload.write(data)

    def commit(self, upload: Upload) -> Object:
        return upload.commit()

    def bucket_named(self, text: str) -> str:
        """Return the one spelling of the bucket that a URL's first part names."""
        return text

    @property
    def may_have_links(self) -> bool:
        return False

    def is_link(self, name: str) -> bool:
        """Say whether `name` is a link, which deleting must not follow."""
        return False

    def move(self, old: str, new: str) -> bool:
        """Rename a file, link or directory in one step. Return False if the store cannot."""
        return False

    def start_head(self, name: str) -> Pending[Object]:
        return Later(lambda: self.head(name))

    def start_page(
        self, prefix: str, *, recursive: bool, limit: int | None, token: object
    ) -> Pending[Page]:
        return Later(lambda: self.page(prefix, recursive=recursive, limit=limit, token=token))

    def start_read(self, found: Object, start: int, end: int) -> Pending[bytes]:
        return Later(lambda: self.read(found, start, end))

    def listing(self, prefix: str, *, recursive: bool, limit: int | None = None) -> list[Object]:
        """Join all the pages, or enough of them for `limit`."""
        return self.start_listing(prefix, recursive=recursive, limit=limit).result()

    def start_listing(
        self, prefix: str, *, recursive: bool, limit: int | None = None
    ) -> Pending[list[Object]]:
        first = self.start_page(prefix, recursive=recursive, limit=limit, token=None)

        def finish() -> list[Object]:
            found, token = first.result()
            while token is not None and not (limit and len(found) >= limit):
                more, token = self.page(prefix, recursive=recursive, limit=limit, token=token)
                found += more
            return found

        return Later(finish, first.cancel)

    def chunks(self, found: Object, start: int, end: int) -> Iterator[bytes]:
        """Yield a range of any size in order, with several parts of it under way at once."""
        spans = ((at, min(at + CHUNK_BYTES, end)) for at in range(start, end, CHUNK_BYTES))
        return results((self.start_read(found, *span) for span in spans), READS_AT_ONCE)

    def read_in_parts(self, found: Object, start: int, end: int) -> bytes:
        """Do what `read` does, for a range that is worth several requests side by side."""
        whole = io.BytesIO()  # `bytes.join` would hold all the chunks twice.
        whole.writelines(self.chunks(found, start, end))
        return whole.getvalue()

    def open(self, name: str) -> tuple[Object, bytes]:
        """Do what `head` does, and add the first bytes if the same request can bring them."""
        return self.head(name), b""

    def read_all(self, name: str) -> bytes:
        found = self.head(name)
        return self.read(found, 0, found.length) if found.length else b""

    @property
    def is_ready(self) -> bool:
        """Whether `begin_read` may be called, which then waits for nothing."""
        return False

    def begin_read(self, name: str) -> Begun[bytes]:
        """Begin what `read_all` does. The request's answer is the object and its first bytes."""
        raise NotImplementedError

    def read_range(self, name: str, start: int, end: int | None) -> bytes:
        """Return what any version has of a range that is not empty. None is the object's end."""
        found = self.head(name)
        end = found.length if end is None else min(end, found.length)
        return self.read(found, start, end) if start < end else b""

    def signed_url(self, name: str, link: Link) -> str:
        """Sign a link that the key rules allow. Every store that has such rules does this."""
        raise NotImplementedError

    def copy(self, source: Object, name: str, condition: Condition, progress: Progress) -> None:
        """Copy an object with its attributes. An error from `progress` cancels the copy."""
        if source.attributes is None and self.key_rules and not source.is_directory:
            source = self.head(source.name)
        upload = self.upload(name, condition, source.attributes or NO_ATTRIBUTES)
        try:
            self.send_content(source, upload, progress)
            self.commit(upload)
        except BaseException:
            upload.abort()
            raise

    def copy_to_move(self, source: Object, name: str, condition: Condition) -> None:
        """Copy an object that is then to be deleted, or raise if anything might be left behind."""
        self.copy(source, name, condition, ignore_progress)

    def copy_many(self, moves: list[tuple[Object, str]]) -> None:
        for source, name in moves:
            self.copy_to_move(source, name, Expect.ANYTHING)

    def send_content(self, source: Object, upload: Upload, progress: Progress) -> None:
        """Begin a new upload with all the bytes of `source`. More may be written afterwards."""
        done = 0
        for chunk in self.chunks(source, 0, source.length):
            upload.write(chunk)
            done += len(chunk)
            progress(done, source.length)
