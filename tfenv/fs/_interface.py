"""The `FileSystem` interface, and the contract of each of its methods."""

from __future__ import annotations

import errno
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol, final

from tfenv._interrupts import import_whole
from tfenv.errors import (
    AbortedError,
    InvalidArgumentError,
    NotFoundError,
    PermissionDeniedError,
    UnimplementedError,
)
from tfenv.fs import _paths
from tfenv.fs._schemes import row_of

if TYPE_CHECKING:
    from tfenv.fs._file_info import FileInfo
    from tfenv.fs._types import FsInfo
    from tfenv.fs._write_options import WriteOptions

Progress = Callable[[int, int], object]
WriteMode = Literal["w", "a", "x"]
UpdateMode = Literal["r", "w", "a", "x"]
# A path below a file is as absent as a missing one.
ABSENT = (NotFoundError, NotADirectoryError)


@final
class FileStatistics(NamedTuple):
    """What `stat` says of a file or directory.

    Attributes:
        length: Its size in bytes, which means nothing for a directory.
        mtime_nsec: When it last changed, in nanoseconds since the epoch, or 0 if that is not kept.
        is_directory: Whether it is a directory.
    """

    length: int
    mtime_nsec: int
    is_directory: bool


@final
class DirEntry(NamedTuple):
    """One entry of a directory.

    Attributes:
        name: Its bare name.
        is_directory: Whether it is a directory, or a link to one.
        is_link: Whether it is a symbolic link.
    """

    name: str
    is_directory: bool
    is_link: bool = False


# In a store's listing, this stands for all that has no name there, such as the key `d//x` in `d`.
UNNAMED = DirEntry(".", False)


@final
class Capabilities(NamedTuple):
    """What a backend can do. The defaults describe a disk, whose files are written in place.

    Attributes:
        stages_writes: Every writer is `staged`, and publishes all at once and durably. An atomic
            write then opens its destination, and needs no temporary file and no rename.
        checks_versions: With `stages_writes`, `open_write` honours `if_version` by itself.
        keeps_attributes: Files have a content type, metadata and headers.
        is_store: Names are flat keys. A file needs no directory above it, may share its name with
            one, and may have an empty segment in its key.
    """

    stages_writes: bool = False
    checks_versions: bool = False
    keeps_attributes: bool = False
    is_store: bool = False


# A pickle names a class by its `__module__`, which must be the public one.
FileStatistics.__module__ = DirEntry.__module__ = Capabilities.__module__ = "tfenv.fs"
# This is a directory's entries, each with its description if the listing gave one.
Details = dict[DirEntry, "FileInfo | None"]


def write_options(
    content_type: str | None,
    metadata: Mapping[str, str] | None,
    if_version: str | None = None,
    headers: Mapping[str, str] | None = None,
) -> WriteOptions | None:
    """Check what a caller has asked of a write. Return None if that is nothing."""
    if content_type is None and metadata is None and if_version is None and headers is None:
        return None
    import_whole("tfenv.fs._write_options")
    from tfenv.fs._write_options import WriteOptions

    return WriteOptions(
        content_type=content_type,
        metadata={} if metadata is None else metadata,
        headers={} if headers is None else headers,
        if_version=if_version,
    )


def passing(
    options: WriteOptions | None, method: Callable[..., object], path: str
) -> dict[str, Any]:
    """Return the keyword that gives `options` to a method, or raise if it would drop a request."""
    return {} if options is None else options._keyword_for(method, path)


def refuse_condition(options: WriteOptions | None, path: str) -> None:
    if options and options.if_version is not None:
        raise UnimplementedError("This filesystem cannot write on a condition", filename=path)


def no_longer_at_version(path: str | None = None) -> AbortedError:
    return AbortedError("The file is no longer at that version", filename=path)


class Reader(Protocol):
    """What `FileSystem.open_read` returns. It has no cursor, and is thread-safe.

    One that stays on a version has `pinned_version`, and may describe it as `pinned_info`.
    """

    def read(self, offset: int, n: int) -> bytes:
        """Return `n` bytes from `offset`, and fewer only at the end. Neither is negative."""

    def size(self) -> int:
        """Return the length of the file."""

    def close(self) -> None:
        """Release the file. Called once."""


class Writer(Protocol):
    """What `FileSystem.open_write` returns. It need not buffer, nor be thread-safe.

    Its last call is `close` or `abort`. After any error, `close`'s too, only `abort` follows.
    If its class has a property `editor`, that gives its `Editor`, or None. With one, a stream can
    seek.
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


class Editor(Protocol):
    """Lets a `Writer` change any part of its file. Streams need one to seek and truncate."""

    @property
    def can_read(self) -> bool:
        """Whether `read` may be called."""

    def seek(self, offset: int) -> None:
        """Make the writer's `write` and `tell` go on from `offset`, which may be past the end.

        A writer that appends is only ever moved to the end.
        """

    def truncate(self, length: int) -> None:
        """Cut the file to `length`, or extend it with zeros. The writer does not move."""

    def size(self) -> int:
        """Return the length of the file."""

    def read(self, offset: int, n: int) -> bytes:
        """Do as `Reader.read` does, seeing all that was written. The writer does not move."""


def editor_of(writer: Writer) -> Editor | None:
    # The class is asked, since a wrapper that changes bytes may pass on every unknown attribute.
    found: Editor | None = writer.editor if hasattr(type(writer), "editor") else None  # type: ignore[attr-defined]
    return found


_OF_A_DISK = Capabilities()


class FileSystem(ABC):
    """A backend: the primitives from which `Env` builds every file operation.

    A path is a local one, or a whole URL with its scheme. Names are literal. Methods are
    thread-safe, raise only `tfenv.errors`, and follow symbolic links unless they say otherwise.
    A missing path is `NotFoundError`, and a file where a directory is needed, or the reverse, is
    `FailedPreconditionError`. `tfenv.testing.FileSystemContract` checks all this.

    The primitives are the abstract methods, `lock`, `read_link` and `permissions`. The methods
    named `try_*` are shortcuts. One may decline, by returning None or False before it has changed
    anything, and `Env` then does the work with the primitives. By default all decline. The defaults
    of the other methods suit most backends.

    A subclass that passes all 13 primitives on to another filesystem, under other paths, stays
    safe: a root, a mount point or a bucket is refused before anything is deleted.

    A method may leave out its `options`. A call that asks for a content type, metadata, headers or
    `if_version` is then refused before it writes, and a copy gets its source's attributes in a
    second request.
    """

    def __init_subclass__(cls, **arguments: Any) -> None:
        super().__init_subclass__(**arguments)
        if hasattr(cls, "stages_writes"):  # To ignore it could tear an atomic write.
            raise TypeError(f"{cls.__name__} must state stages_writes in its capabilities")

    @property
    def capabilities(self) -> Capabilities:
        """What this backend can do. A subclass may make it a plain attribute of the class."""
        return _OF_A_DISK

    @abstractmethod
    def open_read(self, path: str) -> Reader:
        """Open an existing file."""

    @abstractmethod
    def open_write(
        self,
        path: str,
        mode: WriteMode,
        *,
        permissions: int | None = None,
        options: WriteOptions | None = None,
    ) -> Writer:
        """Open a file to replace (`w`), add to (`a`) or create (`x`) it.

        With `x`, a name that is taken is `AlreadyExistsError`, here or from `close`.
        `permissions` comes only with `x`: the new file's exact bits, where files have any.
        `options` is None if the caller has asked for nothing more.
        """

    @abstractmethod
    def stat(self, path: str) -> FileStatistics:
        """Describe a file or directory as it is now."""

    @abstractmethod
    def list_dir(self, path: str) -> list[DirEntry]:
        """List a directory, in any order.

        On a store, a file and a directory may share a name. A file named `.` stands for any keys
        that have no name in the directory, such as `d//x` in `d`, and makes a walk raise.
        """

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

    def signed_url(self, path: str, *, method: str, expires: int, content_type: str | None) -> str:
        """Make the link that `Env.signed_url` describes, which lasts for `expires` seconds."""
        raise UnimplementedError("Only S3, GCS and Azure have signed links", filename=path)

    def read_link(self, path: str) -> str | None:
        """Return a link's target, relative to its directory or as a whole path or URL.

        Anything else, a missing path included, gives None.
        """
        return None

    def permissions(self, path: str) -> int | None:
        """Return the permission bits of an existing file, or None where files have none."""
        return None

    def set_times(self, path: str, mtime_nsec: int) -> None:
        """Set when a file last changed. Where that cannot be set, do nothing."""
        return

    def file_info(self, path: str) -> FileInfo:
        """Describe a file or directory as it is now, with all that is known. By default, as `stat`.

        A backend with versions, locks and atomic renames gets `if_version` with no more work.
        """
        import_whole("tfenv.fs._file_info")
        from tfenv.fs._file_info import FileInfo

        length, mtime_nsec, is_directory = self.stat(path)
        return FileInfo(path, length, mtime_nsec or None, is_directory)

    def is_root(self, path: str) -> bool:
        """Say whether `path` itself is a root, a mount point or a bucket, and not a link to one.

        `Env.delete_recursively` refuses these before it deletes anything. By default they are
        directories with no directory above, or with a `mount_point` other than their parent's.
        """
        (parent, name), row = _paths.split(path), row_of(_paths.scheme_of(path))
        begins_with_root = row is not None and (row.has_host or row.key_rules is not None)
        if not name or (begins_with_root and _paths.has_one_segment(path)):
            return True
        try:
            if self.read_link(path) is not None or not self.stat(path).is_directory:
                return False
        except ABSENT:
            return False
        try:
            self.stat(parent)
            return self.describe(path).mount_point != self.describe(parent).mount_point
        except (InvalidArgumentError, *ABSENT):
            return True
        except (PermissionDeniedError, UnimplementedError):  # Not every backend can look above.
            return False

    def file_identity(self, path: str) -> Hashable:
        """Return a value that two existing paths share only if they name one file or directory.

        It lets `Env` refuse to copy a file onto itself, and match patterns in loops of links.
        """
        prefix, rest = _paths.split_scheme(_paths.follow_links(self.read_link, path))
        # A `..` stays, since it leads elsewhere when it follows a link.
        names = [name for name in rest.split("/") if name not in ("", ".")]
        return not prefix and rest.startswith("/"), *names

    def try_read(self, path: str) -> bytes | None:
        """Return all of a file."""
        return None

    def try_read_range(self, path: str, offset: int, length: int | None) -> bytes | None:
        """Return `length` bytes from `offset`, or with None the rest, as `Reader.read` would."""
        return None

    def try_map(self, path: str) -> memoryview | None:
        """Return a read-only view of a file, without reading it all."""
        return None

    def try_open_atomic(
        self,
        path: str,
        mode: WriteMode,
        *,
        durable: bool,
        permissions: int | None,
        options: WriteOptions | None = None,
    ) -> Writer | None:
        """Open a writer whose bytes replace `path` all at once, unless the backend `stages_writes`.

        `mode` is `w` or `x`. With `durable`, the file and its name survive power loss after
        `close`. A file that is replaced keeps its bits, and a new one gets any `permissions`.
        """
        return None

    def try_open_update(self, path: str, mode: UpdateMode) -> Writer | None:
        """Open a writer that changes the file in place, and has an `Editor` that can read.

        `mode` is as for `open_write`, or `r` for a file that must exist and keeps its content.
        """
        return None

    def try_copy(
        self,
        src: str,
        dst: str,
        *,
        overwrite: bool,
        progress: Progress | None,
        options: WriteOptions | None = None,
    ) -> bool:
        """Copy a file to another of this filesystem, as `Env.copy_file` does, and return True.

        Any attributes in `options` are laid over the source's.
        """
        return False

    def try_delete_version(self, path: str, version: str) -> bool:
        """Delete a file only if it is at this version, and return True, or raise `AbortedError`."""
        return False

    def try_delete_tree(self, path: str) -> bool:
        """Delete what is not a root, as `Env.delete_recursively` does, and return True."""
        return False

    def try_list_page(self, top: str, after: object) -> tuple[list[FileInfo], object] | None:
        """List some of the files, at any depth, below a directory, following no link to another.

        `after` is None at first, and only then may this decline. Return the files, with any
        directories that hold none or whose own object has content, and the `after` for the next
        page, or None for the last.
        """
        return None

    def try_list_details(self, path: str) -> Details | None:
        """Do as `list_dir` does, and map each entry to what the listing says of it, or None."""
        return None

    def try_open_listed(self, info: FileInfo) -> Reader | None:
        """Open the very version that a listing has described, with no request."""
        return None

    def try_info_of_directory(self, path: str) -> FileInfo | None:
        """Do as `file_info` does, but sooner if `path` is a directory, as the caller expects."""
        return None

    def try_lister(self) -> Callable[[str], list[DirEntry]] | None:
        """Return a `list_dir` for one walk, which may read ahead below what it has listed."""
        return None
