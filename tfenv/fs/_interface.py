"""The `FileSystem` interface, and the contract of each primitive."""

from __future__ import annotations

import errno
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Literal, NamedTuple, Protocol, final

from tfenv.errors import UnimplementedError
from tfenv.fs import _paths
from tfenv.fs._ops import atomic, copies, trees

if TYPE_CHECKING:
    from tfenv.fs._retrier import Retrier
    from tfenv.fs._types import FsInfo

WriteMode = Literal["w", "a", "x"]
# What a backend does about a silent server: nothing, time out, or time out and try again.
Pacing = Literal["none", "ends stalls", "retries"]
Progress = Callable[[int, int], object]


@final
class FileStatistics(NamedTuple):
    """A file's size in bytes, when it last changed in nanoseconds since the epoch, and its kind.

    A directory's length means nothing. A time that the backend does not keep is 0.
    """

    length: int
    mtime_nsec: int
    is_directory: bool


@final
class DirEntry(NamedTuple):
    """A bare name in a directory. For a link, `is_directory` describes the target."""

    name: str
    is_directory: bool
    is_link: bool = False


class Reader(Protocol):
    """What `FileSystem.open_read` returns. It has no cursor, and is thread-safe."""

    def read(self, offset: int, n: int) -> bytes:
        """Return `n` bytes from `offset`, and fewer only at the end. Neither is negative."""

    def size(self) -> int:
        """Return the length of the file."""

    def close(self) -> None:
        """Release the file. Called once."""


class Writer(Protocol):
    """What `FileSystem.open_write` returns. It need not buffer, nor be thread-safe.

    Its last call is `close` or `abort`. After any error, `close`'s too, only `abort` follows.
    """

    @property
    def staged(self) -> bool:
        """Whether bytes stay hidden until published, so that `abort` discards them."""

    def write(self, data: bytes | memoryview) -> None:
        """Add all of `data` to the end. The caller may reuse its buffer afterwards."""

    def tell(self) -> int:
        """Return the length of the file, counting all that was written."""

    def sync(self) -> None:
        """Make the bytes so far, but not the file's name, survive power loss."""

    def close(self) -> None:
        """Publish the bytes, without syncing them, and release the file."""

    def abort(self) -> None:
        """Release the file and publish nothing more. Never raises an `OSError`."""


class FileSystem(ABC):
    """A backend: the primitives from which `Env` builds every file operation.

    A path is a local one, or a whole URL with its scheme. Names are literal. Methods are
    thread-safe, raise only `tfenv.errors`, and follow symbolic links unless they say otherwise.
    A missing path is `NotFoundError`, and a file where a directory is needed, or the reverse, is
    `FailedPreconditionError`. `tfenv.testing.FileSystemContract` checks all this.
    """

    @abstractmethod
    def open_read(self, path: str) -> Reader:
        """Open an existing file."""

    @abstractmethod
    def open_write(self, path: str, mode: WriteMode, *, permissions: int | None = None) -> Writer:
        """Open a file to replace (`w`), add to (`a`) or create (`x`) it.

        With `x`, a name that is taken is `AlreadyExistsError`, here or from `close`.
        `permissions` comes only with `x`: the new file's exact bits, where files have any.
        """

    @abstractmethod
    def stat(self, path: str) -> FileStatistics:
        """Describe a file or directory as it is now."""

    @abstractmethod
    def list_dir(self, path: str) -> list[DirEntry]:
        """List a directory, in any order."""

    @abstractmethod
    def create_dir(self, path: str) -> None:
        """Make one directory. A name that is taken is `AlreadyExistsError`."""

    @abstractmethod
    def delete_dir(self, path: str) -> None:
        """Remove an empty directory. Any other is `FailedPreconditionError`."""

    @abstractmethod
    def delete_file(self, path: str) -> None:
        """Remove a file, or a link itself."""

    @abstractmethod
    def rename_file(self, src: str, dst: str, *, overwrite: bool) -> None:
        """Move a file, link or directory, by the rules of POSIX `rename`.

        Without `overwrite`, a `dst` that is taken is `AlreadyExistsError`.
        """

    @abstractmethod
    def sync_dir(self, path: str) -> None:
        """Make the directory's entries, but not their bytes, survive power loss."""

    @abstractmethod
    def describe(self, path: str) -> FsInfo:
        """Say what holds `path`, and which promises it keeps."""

    def lock(self, path: str, *, blocking: bool) -> Callable[[], None] | None:
        """Lock a file, creating it if need be, against other threads and processes.

        Return the function that unlocks it, or None if it is held and `blocking` is false.
        """
        raise UnimplementedError("This filesystem has no locks", errno=errno.ENOTSUP, filename=path)

    def read_link(self, path: str) -> str | None:
        """Return a link's target, relative to its directory or as a whole path or URL.

        Anything else, a missing path included, gives None.
        """
        return None

    def permissions(self, path: str) -> int | None:
        """Return the permission bits of an existing file, or None where files have none."""
        return None

    # The rest are recipes over the primitives. The built-in backends override one where they
    # have a better way, and `Forwarding` passes each on.

    def _read_file(self, path: str) -> bytes:
        reader = self.open_read(path)
        try:
            return reader.read(0, reader.size())
        finally:
            reader.close()

    def _map_file(self, path: str) -> memoryview:
        return memoryview(self._read_file(path))

    def _open_atomic(self, path: str, *, exclusive: bool, durable: bool) -> Writer:
        """Open a writer whose bytes replace `path` all at once, on `close` alone."""
        token = os.urandom(8).hex()
        return atomic.SiblingWriter(self, path, token, exclusive=exclusive, durable=durable)

    def _copy_file(self, src: str, dst: str, *, overwrite: bool, progress: Progress) -> None:
        copies.stream(self, src, self, dst, overwrite=overwrite, progress=progress)

    def _create_dirs(self, path: str) -> None:
        trees.create_dirs(self, path)

    def _delete_tree(self, path: str) -> None:
        trees.delete_entry_by_entry(self, path)

    def _identity(self, path: str) -> Hashable:
        """Return a value that is equal for all the names of one existing file or directory."""
        return os.path.normpath(_paths.split_scheme(atomic.follow_links(self, path))[1])

    def _is_root(self, path: str) -> bool:
        """Say whether `path` is the top of a filesystem or a bucket."""
        return not _paths.split_scheme(path)[1].strip("/")

    def _is_writable_dir(self, path: str) -> bool:
        return trees.is_directory(self, path) and not self.describe(path).is_read_only

    def _type_name(self, path: str) -> str:
        return self.describe(path).type

    def _mounts(self) -> list[FsInfo]:
        return []

    def _paced_by(self, retrier: Retrier) -> tuple[FileSystem, Pacing]:
        """Return this filesystem under `retrier`'s time limits, and how much of them it keeps.

        A backend whose operations take many requests retries each request itself.
        """
        return self, "none"
