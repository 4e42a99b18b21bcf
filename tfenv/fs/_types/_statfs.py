"""The two Linux system calls that `os` does not offer: `statfs(2)` and `statx(2)`."""

import ctypes
import errno
import functools
import os
from typing import Any

# Each ABI lays `struct statfs` out in its own way, but all start with the type and fit in this.
_BUFFER_BYTES = 512

_AT_EMPTY_PATH = 0x1000
_AT_STATX_DONT_SYNC = 0x4000
_STATX_MNT_ID_UNIQUE = 0x4000


class _Statx(ctypes.Structure):
    _fields_ = (
        ("mask", ctypes.c_uint32),
        ("_before", ctypes.c_uint32 * 35),
        ("mount_id", ctypes.c_uint64),
        ("_after", ctypes.c_uint64 * 13),
    )


@functools.cache
def _bind() -> tuple[Any, Any, Any]:
    """Return `statfs`, the type of its buffer, and `statx` or None."""
    libc = ctypes.CDLL(None, use_errno=True)
    # On 32-bit systems only `statfs64` works for a large disk, but musl lacks that name.
    statfs = getattr(libc, "statfs64", None) or libc.statfs
    word: Any = ctypes.c_uint if os.uname().machine.startswith("s390") else ctypes.c_ulong
    return statfs, word * (_BUFFER_BYTES // ctypes.sizeof(word)), getattr(libc, "statx", None)


def read_magic(path: bytes) -> int:
    """Return the unsigned magic number of the filesystem that holds `path`, or raise `OSError`."""
    statfs, buffer_type, _ = _bind()
    buffer = buffer_type()
    while statfs(path, buffer):
        if (number := ctypes.get_errno()) != errno.EINTR:
            raise OSError(number, os.strerror(number))
    return int(buffer[0] & 0xFFFFFFFF)


def unique_mount_id(descriptor: int) -> int | None:
    """Return an id that no other mount has had since boot, or None before Linux 6.8."""
    statx = _bind()[2]
    found = _Statx()
    flags = _AT_EMPTY_PATH | _AT_STATX_DONT_SYNC
    if not statx or statx(descriptor, b"", flags, _STATX_MNT_ID_UNIQUE, ctypes.byref(found)):
        return None
    return int(found.mount_id) if found.mask & _STATX_MNT_ID_UNIQUE else None
