"""Two system services that `os` lacks: a rename that never replaces, and file locks."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import fcntl
import os
import sys
from collections.abc import Callable

from tfenv._fork import call_after_fork
from tfenv.fs._descriptors import Descriptor

_AT_FDCWD = -100
_RENAME_NOREPLACE = 1
_renameat2 = (
    getattr(ctypes.CDLL(None, use_errno=True), "renameat2", None)
    if sys.platform == "linux"
    else None
)
# A program may discard the function that unlocks, to keep a lock for as long as it runs.
_holding: set[Descriptor] = set()


def rename_without_replacing(src: str, dst: str, dir_fd: int | None = None) -> None:
    if _renameat2 is not None:
        folder = _AT_FDCWD if dir_fd is None else dir_fd
        names = folder, os.fsencode(src), folder, os.fsencode(dst)
        if _renameat2(*names, _RENAME_NOREPLACE) == 0:
            return
        number = ctypes.get_errno()
        if number not in (errno.EINVAL, errno.ENOSYS):
            raise OSError(number, os.strerror(number))
    # NFS lacks RENAME_NOREPLACE, but making a hard link also fails on a taken name.
    try:
        os.link(src, dst, src_dir_fd=dir_fd, dst_dir_fd=dir_fd, follow_symlinks=False)
    except (FileExistsError, FileNotFoundError):
        raise
    except (OSError, NotImplementedError):  # Directories, and some filesystems, have no links.
        with contextlib.suppress(FileNotFoundError):
            os.lstat(dst, dir_fd=dir_fd)
            raise OSError(errno.EEXIST, os.strerror(errno.EEXIST)) from None
        os.rename(src, dst, src_dir_fd=dir_fd, dst_dir_fd=dir_fd)
    else:
        os.unlink(src, dir_fd=dir_fd)


def lock_file(path: str, *, blocking: bool) -> Callable[[], None] | None:
    """Take an `flock`, which belongs to one descriptor and so excludes other threads too."""

    def unlock() -> None:
        _holding.discard(file)
        with file:
            if file.fd >= 0:  # A child that has only just been forked still shares the descriptor.
                fcntl.flock(file.fd, fcntl.LOCK_UN)

    while True:
        try:
            file = Descriptor(path, os.O_RDWR | os.O_CREAT)
        except PermissionError:  # Another user made the file. Only NFS needs it to be writable.
            file = Descriptor(path, os.O_RDONLY | os.O_CREAT)
        # A child's copy would keep the lock after its parent had been killed.
        call_after_fork(Descriptor.release, file)
        try:
            fcntl.flock(file.fd, fcntl.LOCK_EX | (0 if blocking else fcntl.LOCK_NB))
            # The last holder may have deleted the file, and a newcomer made another.
            if os.path.samestat(os.fstat(file.fd), os.stat(path)):
                _holding.add(file)
                return unlock
        except FileNotFoundError:
            pass
        except BaseException as error:
            _holding.discard(file)
            file.release()
            if isinstance(error, BlockingIOError):
                return None
            raise
        file.release()
