"""Builds crash states as real folders, one at a time, each from what the last one left."""

from __future__ import annotations

import contextlib
import errno
import itertools
import os
import re
import stat
import tempfile
import weakref
from pathlib import Path

from tfenv.errors import FailedPreconditionError, from_os_error
from tfenv.testing._crash.contents import BLOCK_BYTES, ZEROS, Content, blocks_of
from tfenv.testing._crash.snapshots import DirectorySnapshot, FileSnapshot
from tfenv.testing._trace.links import Links
from tfenv.testing._trace.scan import is_within, kind_of, version

_PREFIX = "tfenv-state-"
_IN_MEMORY = "/dev/shm"  # On a disk, the syncs that a check makes would take most of the time.
_SPARE_BYTES = 16 << 20
_NOTHING = DirectorySnapshot({}, 0, None, 0o700)


def is_in_a_copy(path: str) -> bool:
    return f"/{_PREFIX}" in path


def is_in_a_lost_copy(path: str) -> bool:
    """A check may delete its copy, so this looks for the numbered directory above that."""
    place = re.match(rf".*/{_PREFIX}\w+/\d[^/]*", path)
    return place is not None and not os.path.isdir(place[0])


class Scratch:
    """Each copy has a new path, so that nothing a check has cached by path applies to the next.

    Work must be able to rename a file from TMPDIR into its copy if it can into the folder. So a
    copy that `is_for_work` is not put in memory if those two share a filesystem.
    """

    def __init__(
        self, folder: str, most_bytes: int, *, has_other_owners: bool, is_for_work: bool = False
    ) -> None:
        self._folder, self._most_bytes, self._is_for_work = folder, most_bytes, is_for_work
        # Other owners must get through to the copy, so only its secret name keeps the rest out.
        self._above = _NOTHING._replace(permissions=0o711 if has_other_owners else 0o700)
        self._secret = f"-{os.urandom(8).hex()}" * has_other_owners
        self._numbers = itertools.count(1)
        self._remove: weakref.finalize[[str, int], Scratch] | None = None
        self._home = self._last_place = ""
        self._shown: DirectorySnapshot | None = None
        self._untouched: dict[tuple[int, ...], Content] = {}

    def path_of(self, top: DirectorySnapshot) -> Path:
        """Build a state unless it is the one that is there, and return its place."""
        name = os.path.basename(self._folder)
        if top is not self._shown:
            try:
                self._restore(top, name)
            except FailedPreconditionError:
                raise
            except OSError as error:
                raise from_os_error(error, error.filename or self._home) from error
        return Path(self._last_place, name)

    def clear(self) -> None:
        if self._remove:
            self._remove()
        self._remove, self._shown, self._untouched = None, None, {}

    def _restore(self, top: DirectorySnapshot, name: str) -> None:
        if not self._remove:
            self._home = tempfile.mkdtemp(prefix=_PREFIX, dir=self._roomy_place())
            self._remove = weakref.finalize(self, _remove_home, self._home, os.getpid())
        number, self._shown = f"{next(self._numbers)}{self._secret}", None
        place = os.path.join(self._home, number)
        with contextlib.suppress(OSError):  # There is no copy yet, or the check has removed it.
            os.rename(self._last_place, place)
        self._last_place = place
        builder = _Builder(self._untouched, Links(self._folder, top, os.path.join(place, name)))
        above = self._above._replace(entries={name: top})
        builder.fill(self._home, self._above._replace(entries={number: above}))
        # Only a file's time of access shows that a check has mapped it, and perhaps written to it.
        sees_access = not os.statvfs(self._home).f_flag & os.ST_NOATIME
        self._shown, self._untouched = top, builder.placed if sees_access else {}

    def _roomy_place(self) -> str:
        is_inside = is_within(place := os.path.realpath(tempfile.gettempdir()), self._folder)
        with contextlib.suppress(OSError):
            is_beside = not is_inside and os.stat(place).st_dev == os.stat(self._folder).st_dev
            if self._is_for_work and is_beside:
                return place
            status = os.statvfs(_IN_MEMORY)
            has_room = status.f_bavail * status.f_frsize > 2 * self._most_bytes + _SPARE_BYTES
            is_usable = os.access(_IN_MEMORY, os.W_OK) and not status.f_flag & os.ST_NOEXEC
            if has_room and is_usable and not is_within(_IN_MEMORY, self._folder):
                return os.path.realpath(_IN_MEMORY)
        if is_inside:
            raise FailedPreconditionError(
                "Copies cannot be built inside the recorded folder. Set TMPDIR to another place",
                filename=place,
            )
        return place


class _Builder:
    """Makes a real directory equal to a snapshot, and never follows a link in it.

    A file is used again only if no check has so much as read it, since one that has may still
    hold it open, locked or mapped.
    """

    def __init__(self, untouched: dict[tuple[int, ...], Content], links: Links | None) -> None:
        self.placed: dict[tuple[int, ...], Content] = {}
        self._untouched, self._links = untouched, links
        self._first_names: dict[int, str] = {}
        self._is_root = not os.geteuid()

    def fill(self, path: str, wanted: DirectorySnapshot) -> None:
        try:
            os.chmod(path, 0o700)
        except FileNotFoundError:
            os.mkdir(path, 0o700)
        kept = {}
        for entry in list(os.scandir(path)):
            found = wanted.entries.get(entry.name)
            if entry.is_dir(follow_symlinks=False):
                if not isinstance(found, DirectorySnapshot):
                    self.fill(entry.path, _NOTHING)
                    os.rmdir(entry.path)
            elif (
                isinstance(found, FileSnapshot)
                and (key := _key(os.lstat(entry))) in self._untouched
            ):
                kept[entry.name] = key
            else:
                os.unlink(entry.path)
        for name, found in wanted.entries.items():
            if isinstance(found, DirectorySnapshot):
                self.fill(f"{path}/{name}", found)
            else:
                self._place(f"{path}/{name}", found, kept.get(name))
        if wanted.owner or self._is_root:  # The last state may have had another owner here.
            os.chown(path, *wanted.owner or (0, os.getegid()))
        if wanted.mtime:
            os.utime(path, ns=(wanted.mtime, wanted.mtime))
        if wanted.permissions != 0o700:
            os.chmod(path, wanted.permissions)

    def _place(self, path: str, file: FileSnapshot, kept: tuple[int, ...] | None) -> None:
        first_name = self._first_names.setdefault(id(file), path)
        kind, owner = kind_of(file)
        is_plain = first_name == path and kind == stat.S_IFREG
        if kept and not is_plain:
            os.unlink(path)
        if is_plain:
            self._write(path, file, kept)
        elif kind not in (stat.S_IFREG, stat.S_IFLNK, stat.S_IFIFO, stat.S_IFSOCK):
            return  # Only root could make a device.
        elif kind == stat.S_IFLNK and self._links:
            os.symlink(self._links.target_for(path, os.fsdecode(bytes(file.data))), path)
        elif first_name != path:
            os.link(first_name, path)
        else:
            os.mknod(path, stat.S_IFIFO if kind == stat.S_IFIFO else stat.S_IFSOCK)
            os.chmod(path, file.permissions)
        if owner and not is_plain and (first_name == path or kind == stat.S_IFLNK):
            os.lchown(path, *owner)

    def _write(self, path: str, file: FileSnapshot, kept: tuple[int, ...] | None) -> None:
        old = self._untouched[kept] if kept else b""
        owner = kind_of(file).owner or (os.geteuid(), os.getegid())
        if kept and old is file.data and kept[-4:] == (*owner, file.mtime, file.permissions):
            self.placed[kept] = old
            return
        if kept:
            os.chmod(path, 0o600)
        old_blocks, out = blocks_of(old), os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
        try:
            if kept or len(file.data) >= BLOCK_BYTES:
                os.ftruncate(out, len(file.data))
            for index, block in enumerate(blocks_of(file.data)):
                is_there = block is (old_blocks[index] if index < len(old_blocks) else ZEROS)
                if not is_there and os.pwrite(out, block, index * BLOCK_BYTES) < len(block):
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), path)
            if kind_of(file).owner or (kept and self._is_root):
                os.chown(out, *owner)
            os.chmod(out, file.permissions)
            os.utime(out, ns=(file.mtime, file.mtime))
            if file.data:  # An empty file is often a lock, which is taken without reading.
                self.placed[_key(os.fstat(out))] = file.data
        finally:
            os.close(out)


def _key(status: os.stat_result) -> tuple[int, ...]:
    wanted = status.st_uid, status.st_gid, status.st_mtime_ns, stat.S_IMODE(status.st_mode)
    return *version(status), status.st_atime_ns, *wanted


def _remove_home(home: str, owner: int) -> None:
    if os.getpid() == owner:
        _Builder({}, None).fill(home, _NOTHING)
        os.rmdir(home)
