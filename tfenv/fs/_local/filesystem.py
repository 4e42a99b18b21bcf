"""The local backend: each primitive is a few calls to `os`."""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import stat
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, ParamSpec, TypeVar, cast

from tfenv._interrupts import import_whole, unpacked_call
from tfenv.errors import (
    FailedPreconditionError,
    InvalidArgumentError,
    OpError,
    from_os_error,
)
from tfenv.fs._built_in import BuiltIn
from tfenv.fs._descriptors import Descriptor
from tfenv.fs._interface import (
    DirEntry,
    FileStatistics,
    Progress,
    UpdateMode,
    WriteMode,
    refuse_condition,
)
from tfenv.fs._local.files import (
    LocalReader,
    LocalWriter,
    read_to_end,
)
from tfenv.fs._ops import copies, held_trees
from tfenv.fs._ops.atomic import SiblingWriter

if TYPE_CHECKING:
    from tfenv.fs._file_info import FileInfo
    from tfenv.fs._types import FsInfo
    from tfenv.fs._write_options import WriteOptions

P = ParamSpec("P")
T = TypeVar("T")

_OPENING = {
    "r": 0,
    "w": os.O_CREAT | os.O_TRUNC,
    "a": os.O_CREAT | os.O_APPEND,
    "x": os.O_CREAT | os.O_EXCL,
}
_UPDATE_FLAGS = {mode: os.O_RDWR | flags for mode, flags in _OPENING.items()}
_WRITE_FLAGS = {mode: os.O_WRONLY | _OPENING[mode] for mode in "wa"}
_WRITE_FLAGS["x"] = _UPDATE_FLAGS["x"]  # The sibling of an atomic `w+` is read too.
# `os` raises these for a failed call, and for a name that cannot be encoded.
_FAILURES = (OSError, UnicodeEncodeError)


def _translate(error: OSError | UnicodeEncodeError, path: str) -> OpError:
    if isinstance(error, OSError):
        return from_os_error(error, path)
    return InvalidArgumentError(f"The name cannot be encoded as {error.encoding}", filename=path)


def _call(path: str, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    try:
        return function(*args, **kwargs)
    except OpError:
        raise
    except _FAILURES as error:
        raise _translate(error, path) from error


def _entry(found: os.DirEntry[str]) -> DirEntry:
    try:
        is_directory = found.is_dir()
    except OSError:  # The entry is a loop of links, or a link to something out of reach.
        is_directory = False
    return DirEntry(found.name, is_directory, found.is_symlink())


def _scan(path: str | int) -> list[DirEntry]:
    with os.scandir(path) as entries:
        return [_entry(found) for found in entries]


def _sync_dir(path: str) -> None:
    with Descriptor(path, os.O_RDONLY | os.O_DIRECTORY) as directory:
        try:
            os.fsync(directory.fd)
        except OSError as error:
            # Some network and FUSE filesystems cannot sync a directory, and have no need to.
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):
                raise


class LocalFileSystem(BuiltIn):
    """The machine's own files."""

    settings = {"scheme": "file"}  # noqa: RUF012

    def open_read(self, path: str) -> LocalReader:
        return _call(path, LocalReader, path)

    def open_write(
        self,
        path: str,
        mode: WriteMode,
        *,
        permissions: int | None = None,
        options: WriteOptions | None = None,
    ) -> LocalWriter:
        if options:
            refuse_condition(options, path)
        try:
            return LocalWriter(path, _WRITE_FLAGS[mode], permissions)
        except _FAILURES as error:
            raise _translate(error, path) from error

    def stat(self, path: str) -> FileStatistics:
        try:
            found = os.stat(path)
        except _FAILURES as error:
            raise _translate(error, path) from error
        return FileStatistics(found.st_size, found.st_mtime_ns, stat.S_ISDIR(found.st_mode))

    def file_info(self, path: str) -> FileInfo:
        import_whole("tfenv.fs._local.versions")
        from tfenv.fs._local.versions import local_file_info

        return _call(path, local_file_info, path)

    def list_dir(self, path: str) -> list[DirEntry]:
        return _call(path, held_trees.scan, _scan, path)

    def create_dir(self, path: str) -> None:
        _call(path, os.mkdir, path)

    def delete_dir(self, path: str) -> None:
        _call(path, held_trees.remove, os.rmdir, path)

    def delete_file(self, path: str) -> None:
        try:
            held_trees.remove(os.unlink, path)
        except _FAILURES as error:
            raise _translate(error, path) from error

    def rename_file(self, src: str, dst: str, *, overwrite: bool) -> None:
        try:
            if overwrite:
                os.replace(src, dst)
            else:
                import_whole("tfenv.fs._local.calls")
                from tfenv.fs._local.calls import rename_without_replacing

                rename_without_replacing(src, dst)
        except _FAILURES as error:
            raise _translate(error, dst if os.path.lexists(src) else src) from error

    def sync_dir(self, path: str) -> None:
        _call(path, _sync_dir, path)

    def describe(self, path: str) -> FsInfo:
        import_whole("tfenv.fs._types")
        from tfenv.fs._types import local_fs_info

        return local_fs_info(path)

    def lock(self, path: str, *, blocking: bool) -> Callable[[], None] | None:
        import_whole("tfenv.fs._local.calls")
        from tfenv.fs._local.calls import lock_file

        try:  # Through `_call`, Ctrl-C could drop the result.
            return lock_file(path, blocking=blocking)
        except _FAILURES as error:
            raise _translate(error, path) from error

    def read_link(self, path: str) -> str | None:
        if os.path.islink(path):
            return _call(path, os.readlink, path)
        held_trees.note_no_link(path)
        return None

    def permissions(self, path: str) -> int:
        found = _call(path, os.stat, path)
        if not stat.S_ISREG(found.st_mode):  # An atomic write must not take the place of /dev/null.
            raise FailedPreconditionError("Not a regular file", filename=path)
        return stat.S_IMODE(found.st_mode)

    def set_times(self, path: str, mtime_nsec: int) -> None:
        _call(path, os.utime, path, ns=(mtime_nsec, mtime_nsec))

    def try_read(self, path: str) -> bytes:
        try:
            fd = -1
            try:  # A `Descriptor` would slow the read of a small file.
                [fd] = unpacked_call(os.open, path, os.O_RDONLY)
                return read_to_end(fd)
            finally:
                if fd >= 0:
                    os.close(fd)
        except _FAILURES as error:
            raise _translate(error, path) from error

    def try_map(self, path: str) -> memoryview:
        import_whole("mmap")
        import mmap

        with contextlib.closing(self.open_read(path)) as reader:
            if reader.size():
                with contextlib.suppress(OSError):
                    return memoryview(mmap.mmap(reader.fd, 0, access=mmap.ACCESS_READ))
            # Empty files, pipes and those in /proc and /sys cannot be mapped.
            return memoryview(_call(path, read_to_end, reader.fd))

    def try_open_atomic(
        self,
        path: str,
        mode: WriteMode,
        *,
        durable: bool,
        permissions: int | None,
        options: WriteOptions | None = None,
    ) -> SiblingWriter:
        if path and not os.path.isabs(path):  # The working directory may change before `close`.
            path = os.path.join(_call(path, os.getcwd), path)
        return SiblingWriter(self, path, mode, durable, permissions, options, is_on_disk=True)

    def try_open_update(self, path: str, mode: UpdateMode) -> LocalWriter:
        return _call(path, LocalWriter, path, _UPDATE_FLAGS[mode], None)

    def try_copy(
        self,
        src: str,
        dst: str,
        *,
        overwrite: bool,
        progress: Progress | None,
        options: WriteOptions | None = None,
    ) -> bool:
        import_whole("tfenv.fs._local.copying")
        from tfenv.fs._local.copying import fill

        with contextlib.closing(self.open_read(src)) as reader:
            writer = self.try_open_atomic(
                dst,
                "w" if overwrite else "x",
                durable=False,
                permissions=reader.permissions(),
                options=options,
            )
            with copies.completing(writer):
                target = cast(LocalWriter, writer.sibling)
                found = _call(src, os.fstat, reader.fd)
                fill(reader.fd, found, src, target, dst, progress or copies.ignore_progress)
        return True

    def try_delete_version(self, path: str, version: str) -> bool:
        import_whole("tfenv.fs._local.versions")
        from tfenv.fs._local.versions import delete_version

        _call(path, held_trees.remove, functools.partial(delete_version, version), path)
        return True

    def file_identity(self, path: str) -> Hashable:
        found = _call(path, os.stat, path)
        return (found.st_dev, found.st_ino) if found.st_ino else os.path.realpath(path)

    def is_root(self, path: str) -> bool:
        # A change of device may be a mere Btrfs subvolume, so it counts only with no mount table.
        return super().is_root(path) or (
            os.path.ismount(path) and self.describe(path).mount_point is None
        )

    def mode(self, path: str) -> int:
        """Return the bits of a file or a directory."""
        return stat.S_IMODE(_call(path, os.stat, path).st_mode)

    def real_path(self, path: str) -> str:
        return _call(path, os.path.realpath, path)

    def link_count(self, path: str) -> int:
        return _call(path, os.stat, path).st_nlink

    def chmod(self, path: str, bits: int) -> None:
        _call(path, os.chmod, path, bits)

    def changed_at(self, path: str) -> int:
        """Return when a file was last written, renamed or given a time."""
        return _call(path, os.stat, path).st_ctime_ns

    def type_name(self, path: str) -> str:
        """Return the `type` that `describe` would give."""
        import_whole("tfenv.fs._types")
        from tfenv.fs import _types

        return _types.local_fs_type(path)
