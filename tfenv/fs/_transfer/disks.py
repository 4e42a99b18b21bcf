"""What only a real disk has: links, the modes of directories, owners, and all that `mv` keeps."""

from __future__ import annotations

import contextlib
import os
import stat
import threading
from collections.abc import Iterator

from tfenv.errors import FailedPreconditionError, OpError, from_os_error
from tfenv.fs import _access
from tfenv.fs._forwarding import backend_of
from tfenv.fs._interface import FileSystem, Progress
from tfenv.fs._local import LocalFileSystem, versions
from tfenv.fs._local.copying import copy_over, sibling_of
from tfenv.fs._ops import trees
from tfenv.fs._ops.copies import SMALL_BYTES


def is_real(fs: FileSystem) -> bool:
    """Say whether this is the real disk, with no wrapper that would want to see a change."""
    seen = ("open_read", "open_write", "create_dir", "rename_file", "read_link")
    return type(fs) is LocalFileSystem or type(backend_of(fs, *seen)) is LocalFileSystem


@contextlib.contextmanager
def translating(path: str) -> Iterator[None]:
    try:
        yield
    except OpError:
        raise
    except OSError as error:
        raise from_os_error(error, path) from error


def make_time_tell(fs: FileSystem, path: str, length: int) -> None:
    """Before a large file is read, see that any later change gives it another time."""
    if length > SMALL_BYTES and is_real(fs):
        versions.expose_stores(path)


def may_hide_stores(fs: FileSystem, path: str) -> bool:
    with translating(path):
        return is_real(fs) and versions.may_hide_stores(path)


def needs_second_read(fs: FileSystem, path: str) -> bool:
    if type(backend_of(fs)) is not LocalFileSystem:
        return False
    try:
        return versions.needs_second_read(path, os.stat(path))
    except OSError:  # A wrapper may keep the file at another path.
        return True


def refuse_link_over_file(src: str, dst: str) -> None:
    # A link to a file is copied as that file, so `dst` may be the last copy of what has gone.
    if not (os.path.exists(src) or os.path.islink(dst)) and os.path.isfile(dst):
        reason = "This link leads to nothing, so the file in its place in the destination is kept"
        raise FailedPreconditionError(reason, filename=src)


def copy_link(src: str, dst: str, *, keeps_all: bool) -> None:
    if not keeps_all:
        refuse_link_over_file(src, dst)
    with translating(dst), _replacing(dst) as sibling:
        os.symlink(os.readlink(src), sibling)
        if keeps_all:
            found = os.lstat(src)
            with contextlib.suppress(PermissionError):  # Only root may give a link away.
                os.lchown(sibling, found.st_uid, found.st_gid)
            set_times(sibling, found)


@contextlib.contextmanager
def _replacing(path: str) -> Iterator[str]:
    sibling = sibling_of(path)
    try:
        yield sibling
        os.replace(sibling, path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(sibling)


def set_times(path: str, found: os.stat_result) -> None:
    with contextlib.suppress(PermissionError):  # Some mounts give every file to one user.
        os.utime(path, ns=(found.st_atime_ns, found.st_mtime_ns), follow_symlinks=False)


def keep_all(src: str, dst: str, found: os.stat_result) -> None:
    """Give a file or directory the owner, mode, extended attributes and times of its source."""
    with translating(dst):
        _access.inherit(dst, src, stat.S_IMODE(found.st_mode) & ~(stat.S_ISUID | stat.S_ISGID))
        now = os.stat(dst)
        # These two bits lend the owner's rights, so they go only with the owner.
        lent = stat.S_ISUID * (now.st_uid == found.st_uid) | stat.S_ISGID * (
            now.st_gid == found.st_gid
        )
        if found.st_mode & lent:
            os.chmod(dst, stat.S_IMODE(now.st_mode) | found.st_mode & lent)
        set_times(dst, found)


class Mover:
    """Copies files as `mv` does, so that two names of one file stay so. Thread-safe."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._copies: dict[str | None, str] = {}

    def copy(self, src: str, dst: str, version: str | None, progress: Progress) -> None:
        with translating(src):
            is_shared = os.stat(src).st_nlink > 1
        with self._lock if is_shared else contextlib.nullcontext():
            key = f"{os.stat(src).st_dev}-{version}" if is_shared else None
            if is_shared and key in self._copies:
                with contextlib.suppress(OSError), _replacing(dst) as sibling:  # FAT has no links.
                    os.link(self._copies[key], sibling)
                    return
            copy_over(src, dst, progress, lambda copy, found: keep_all(src, copy, found))
            self._copies[key] = dst


def is_a_disk(fs: FileSystem, path: str) -> bool:
    """Say whether `path` is, or would be, on one of this machine's own disks, with no wrapper."""
    if type(fs) is not LocalFileSystem:
        return False
    try:
        return not trees.ask_nearest(fs, path, fs.describe, missing_ok=True).is_network
    except OpError:
        return False
