"""The fake disk's directories and files, with Linux's rules and errors."""

from __future__ import annotations

import dataclasses
import errno
import hashlib
import threading
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING

from tfenv._interrupts import import_whole
from tfenv.errors import InvalidArgumentError, OpError, about, from_errno
from tfenv.fs import _paths
from tfenv.fs._file_info import FileInfo
from tfenv.fs._interface import (
    DirEntry,
    FileStatistics,
    FileSystem,
    UpdateMode,
    WriteMode,
    no_longer_at_version,
    refuse_condition,
)
from tfenv.fs._write_options import WriteOptions
from tfenv.testing._disk.disk import LOCAL_ROOT, Disk
from tfenv.testing._disk.nodes import DEFAULT_PERMISSIONS, Directory, File, Mount, Node
from tfenv.testing._disk.places import (
    NOT_NAMES,
    Place,
    byte_length,
    check_rename,
    existing,
    unlisted_entry,
)
from tfenv.testing._disk.posix_files import PosixReader, PosixWriter

if TYPE_CHECKING:
    from tfenv.fs import FsInfo

_PATH_MAX = 4095
# A mount with no capacity reports this size, and never fills.
_NOMINAL_BYTES = 1 << 40


class PosixFileSystem(FileSystem):
    """Local paths. There are no links, and the working directory is the root.

    Where several things are wrong with a call, the checks come in the kernel's order.
    """

    def __init__(self, disk: Disk) -> None:
        self._disk = disk
        self._unlocked = threading.Condition(disk.lock.mutex)

    def open_read(self, path: str) -> PosixReader:
        with self._disk.lock:
            return PosixReader(self._disk, self._file(path))

    def open_write(
        self,
        path: str,
        mode: WriteMode,
        *,
        permissions: int | None = None,
        options: WriteOptions | None = None,
    ) -> PosixWriter:
        refuse_condition(options, path)
        with self._disk.lock:
            file = self._open_or_create(path, mode, permissions)
            return PosixWriter(self._disk, file, path, appends=mode == "a")

    def stat(self, path: str) -> FileStatistics:
        with self._disk.lock:
            node = self._find(path)
            if isinstance(node, File):
                return FileStatistics(len(node.data), node.mtime, False)
            return FileStatistics(0, node.mtime, True)

    def file_info(self, path: str) -> FileInfo:
        with self._disk.lock:
            node = self._find(path)
            if not isinstance(node, File):
                return FileInfo(path, 0, node.mtime, True)
            # The clock may stand still between two writes, so the content counts too.
            digest = hashlib.blake2b(bytes(node.data), digest_size=12).hexdigest()
            version = f"{node.mtime}-{digest}"
            return FileInfo(path, len(node.data), node.mtime, False, version)

    def list_dir(self, path: str) -> list[DirEntry]:
        with self._disk.lock:
            entries = self._directory(path).entries
            return [DirEntry(name, isinstance(node, Directory)) for name, node in entries.items()]

    def create_dir(self, path: str) -> None:
        with self._disk.lock:
            place = self._locate(path)
            if place.lookup():
                raise from_errno(errno.EEXIST, path)
            place.check_writable()
            self._make_directory(place)

    def delete_dir(self, path: str) -> None:
        with self._disk.lock:
            place = self._locate(path)
            if place.name in NOT_NAMES:
                refusals = {"": errno.EBUSY, ".": errno.EINVAL, "..": errno.ENOTEMPTY}
                raise from_errno(refusals[place.name], path)
            place.check_writable()
            directory = self._directory(path)
            if directory.is_mount_point:
                raise from_errno(errno.EBUSY, path)
            if directory.entries:
                raise from_errno(errno.ENOTEMPTY, path)
            self._disk.remove(place.slot, path)

    def delete_file(self, path: str) -> None:
        with self._disk.lock:
            place = self._locate(path)
            if place.name not in NOT_NAMES:
                place.check_writable()
            if isinstance(existing(place), Directory):
                raise from_errno(errno.EISDIR, path)
            self._disk.remove(place.slot, path)

    def rename_file(self, src: str, dst: str, *, overwrite: bool) -> None:
        with self._disk.lock:
            try:
                byte_length(src + dst, src)  # Python refuses a bad name before the kernel runs.
                source, target = self._locate(src), self._locate(dst)
                if check_rename(source, target, overwrite=overwrite):
                    self._disk.rename(source.slot, target.slot, src, dst)
            except OpError as error:
                raise about(error, dst if self._exists(src) else src) from None

    def sync_dir(self, path: str) -> None:
        with self._disk.lock:
            self._disk.sync_dir(self._directory(path), path)

    def describe(self, path: str) -> FsInfo:
        with self._disk.lock:
            device = self._find(path).device
            point = next(each for each in self._disk.mount_points if each.device is device)
            mount, point_path, used = device.mount, point.path(), device.used
        total = _NOMINAL_BYTES if mount.capacity is None else mount.capacity
        return _describe(mount, point_path, total, max(total - used, 0))

    def lock(self, path: str, *, blocking: bool) -> Callable[[], None] | None:
        with self._unlocked:
            while not (file := self._try_lock(path)):
                if not blocking:
                    return None
                self._unlocked.wait()

        def unlock() -> None:
            with self._unlocked:
                file.is_locked = False
                self._unlocked.notify_all()

        return unlock

    def permissions(self, path: str) -> int:
        with self._disk.lock:
            return self._file(path).permissions

    def set_times(self, path: str, mtime_nsec: int) -> None:
        with self._disk.lock:
            file = self._file(path)
            self._locate(path).check_writable()
            self._disk.model.stamped(file, mtime_nsec, path)
            file.changed_at = self._disk.now()

    def changed_at(self, path: str) -> int | None:
        with self._disk.lock:
            file = self._file(path)
            return file.mtime if file.changed_at is None else file.changed_at

    def try_delete_version(self, path: str, version: str) -> bool:
        with self._disk.lock:
            if self.file_info(path).version != version:
                raise no_longer_at_version(path)
            self.delete_file(path)
        return True

    def mount(self, path: str, mount: Mount) -> None:
        """Make a directory and its parents, even below a read-only mount, and mount it."""
        with self._disk.lock:
            byte_length(path, path)
            parts = path.split("/")
            for end in range(1, len(parts) + 1):
                prefix = "/".join(parts[:end])
                if prefix and not (place := self._locate(prefix)).lookup():
                    self._make_directory(place)
            self._disk.mount(self._directory(path), mount)

    def try_read(self, path: str) -> bytes:
        with self._disk.lock:
            return bytes(self._file(path).data)

    def try_open_update(self, path: str, mode: UpdateMode) -> PosixWriter:
        with self._disk.lock:
            if mode != "r":
                return self.open_write(path, mode)
            file = self._file(path)
            self._locate(path).check_writable()
            return PosixWriter(self._disk, file, path, appends=False)

    def file_identity(self, path: str) -> Hashable:
        with self._disk.lock:
            return self._find(path)

    def mounts(self) -> list[FsInfo]:
        with self._disk.lock:
            found = [(point.path(), mount) for point, mount in self._disk.mounts().items()]
        return [_describe(mount, path) for path, mount in found if path.startswith("/")]

    def _split_root(self, path: str) -> tuple[Directory, str]:
        return self._disk.roots[LOCAL_ROOT], path

    def _locate(self, path: str) -> Place:
        directory, rest = self._split_root(path)
        if not rest:
            raise from_errno(errno.ENOENT, path)
        if byte_length(rest, path) > _PATH_MAX:
            raise from_errno(errno.ENAMETOOLONG, path)
        *parents, last = rest.strip("/").split("/")
        for name in parents:
            node = directory.entries.get(name) or unlisted_entry(directory, name, path)
            if not isinstance(node, Directory):
                raise from_errno(errno.ENOTDIR if node else errno.ENOENT, path)
            directory = node
        return Place(directory, last, path)

    def _find(self, path: str) -> Node:
        return existing(self._locate(path))

    def _exists(self, path: str) -> bool:
        try:
            self._find(path)
        except OpError:
            return False
        return True

    def _file(self, path: str) -> File:
        node = self._find(path)
        if not isinstance(node, File):
            raise from_errno(errno.EISDIR, path)
        return node

    def _directory(self, path: str) -> Directory:
        node = self._find(path)
        if not isinstance(node, Directory):
            raise from_errno(errno.ENOTDIR, path)
        return node

    def _make_directory(self, place: Place) -> None:
        directory = Directory(place.directory.device, *place.slot, self._disk.now())
        self._disk.create(place.slot, directory, place.path)

    def _open_or_create(self, path: str, mode: WriteMode, permissions: int | None) -> File:
        place = self._locate(path)
        if place.has_slash and place.name not in NOT_NAMES:
            raise from_errno(errno.EISDIR, path)
        node = place.lookup()
        if node and mode == "x":
            raise from_errno(errno.EEXIST, path)
        if isinstance(node, Directory):
            raise from_errno(errno.EISDIR, path)
        place.check_writable()
        if node is None:
            bits = DEFAULT_PERMISSIONS if permissions is None else permissions
            node = File(place.directory.device, b"", self._disk.now(), bits)
            self._disk.create(place.slot, node, path)
        elif mode == "w":
            self._disk.truncate(node, path)
        return node

    def _try_lock(self, path: str) -> File | None:
        with self._disk.lock:
            file = self._open_or_create(path, "a", None)
            if file.is_locked:
                return None
            file.is_locked = True
            return file


class FakeSftpFileSystem(PosixFileSystem):
    """`sftp://` URLs: a tree of its own for each host, and no locks or versions."""

    def file_info(self, path: str) -> FileInfo:
        return dataclasses.replace(super().file_info(path), version=None)

    def changed_at(self, path: str) -> None:
        return None

    def describe(self, path: str) -> FsInfo:
        import_whole("tfenv.fs._types")
        from tfenv.fs._types import FsInfo

        self.stat(path)
        return FsInfo(type="sftp", is_network=True, atomic_rename=True)

    def lock(self, path: str, *, blocking: bool) -> Callable[[], None] | None:
        return FileSystem.lock(self, path, blocking=blocking)

    def _split_root(self, path: str) -> tuple[Directory, str]:
        if not _paths.split_scheme(path)[1]:
            raise InvalidArgumentError("The URL names no host", filename=path)
        authority, _, rest = _paths.split_scheme(path)[1].partition("/")
        host = authority.rpartition("@")[2].lower().removesuffix(":22")
        return self._disk.root(f"sftp://{host}", "sftp"), "/" + rest


def _describe(
    mount: Mount, point: str, total: int | None = None, free: int | None = None
) -> FsInfo:
    import_whole("tfenv.fs._types")
    from tfenv.fs._types import info_for_type

    return info_for_type(
        mount.type,
        mount_point=point,
        source="fake",
        options=("ro" if mount.read_only else "rw",),
        is_read_only=mount.read_only,
        total_bytes=total,
        free_bytes=free,
    )
