"""A local file's version, which is its inode, size and times.

The kernel stamps files from a clock that moves in ticks, so two writes within one tick can leave
all of those the same. A version is therefore given out only once the file's tick has passed.

A store through a mapping moves the times only if its page has been written to the disk since the
last one, and on tmpfs perhaps never. Code that would lose data by that asks `may_hide_stores`.
"""

from __future__ import annotations

import contextlib
import math
import os
import signal
import stat
import sys
import time

from tfenv.clock import NANOS_PER_SECOND
from tfenv.fs import _types
from tfenv.fs._descriptors import Descriptor
from tfenv.fs._file_info import FileInfo
from tfenv.fs._interface import no_longer_at_version
from tfenv.fs._local.calls import rename_without_replacing
from tfenv.fs._ops.atomic import temporary_name

_CLOCK_REALTIME_COARSE = 5  # Linux stamps files from this clock, which `time` has no name for.
_LONGEST_TICK_NANOS = 20_000_000  # Linux ticks at least every 10 ms; the rest is a margin.
_EXFAT_STEP_NANOS = 10_000_000
# FAT keeps even seconds. The extra keeps a finer disk's next stamp from being whole seconds too.
_FAT_STEP_NANOS = 2 * NANOS_PER_SECOND + _LONGEST_TICK_NANOS
_SHORTEST_PAUSE_NANOS = 500_000
# A stamp that is further ahead than this came from a clock that waiting would not catch up with.
_MOST_SKEW_NANOS = 100_000_000
# Linux writes a changed page to the disk after about 30 seconds; the rest is a margin.
_LONGEST_DIRTY_NANOS = 300 * NANOS_PER_SECOND
# To read this much again takes less time than to find out what filesystem holds it.
_BYTES_QUICKER_READ = 16 << 10


def local_file_info(path: str) -> FileInfo:
    found = settled_status(path, os.stat(path))
    if not stat.S_ISREG(found.st_mode):
        return FileInfo(path, found.st_size, found.st_mtime_ns, stat.S_ISDIR(found.st_mode))
    return FileInfo(path, found.st_size, found.st_mtime_ns, False, _version_of(found))


def settled_status(path: str, found: os.stat_result) -> os.stat_result:
    """Return a status from which that after any later `write` is sure to differ."""
    if _now_nanos() - found.st_ctime_ns > 2 * _FAT_STEP_NANOS or not stat.S_ISREG(found.st_mode):
        return found
    with contextlib.suppress(OSError):  # If the file has gone, it can change no more.
        # If the file has changed in a later tick, it keeps the old version, which cannot come back.
        if _wait_out_tick(path, found.st_ctime_ns):
            later = os.stat(path)
            is_same = (later.st_ino, later.st_ctime_ns) == (found.st_ino, found.st_ctime_ns)
            return later if is_same else found
    return found


def is_in_memory(path: str) -> bool:
    return _types.local_fs_type(path) in ("tmpfs", "ramfs", "hugetlbfs")


def may_hide_stores(path: str, found: os.stat_result | None = None) -> bool:
    """Say whether a mapping could now change a file, and leave its times as they are."""
    found = found or os.stat(path)
    return _now_nanos() - found.st_ctime_ns < _LONGEST_DIRTY_NANOS or is_in_memory(path)


def needs_second_read(path: str, found: os.stat_result) -> bool:
    """Say, before a file is read, whether only its bytes can show that it has not changed."""
    # Files in /proc and /sys have no blocks, and may differ at each read.
    if not found.st_blocks:
        return False
    try:
        return found.st_size <= _BYTES_QUICKER_READ or may_hide_stores(path, found)
    except OSError:  # The look after the read reports a file that has gone.
        return True


def expose_stores(path: str) -> None:
    """Write a file's changed pages to the disk, so that the next store moves its times."""
    with contextlib.suppress(OSError):  # The read that follows reports a file that has gone.
        if may_hide_stores(path):
            with Descriptor(path, os.O_RDONLY | os.O_NONBLOCK) as file:
                os.fsync(file.fd)


def _version_of(found: os.stat_result) -> str:
    return f"{_written_as(found)}{found.st_ctime_ns:x}"


def _written_as(found: os.stat_result) -> str:
    """Return the part of a version that neither a rename nor the loss of another link changes."""
    return f"{found.st_ino:x}-{found.st_size:x}-{found.st_mtime_ns:x}-"


def delete_version(version: str, path: str, dir_fd: int | None = None) -> None:
    """Move a file aside before the last look, so that a newcomer of its name is never deleted."""
    if not version.startswith(_written_as(os.stat(path, dir_fd=dir_fd))):
        raise no_longer_at_version(path)
    aside = os.path.join(os.path.dirname(path), temporary_name())
    try:
        os.rename(path, aside, src_dir_fd=dir_fd, dst_dir_fd=dir_fd)
        if not version.startswith(_written_as(os.stat(aside, dir_fd=dir_fd))):
            raise no_longer_at_version(path)
        os.unlink(aside, dir_fd=dir_fd)
    except BaseException:
        with contextlib.suppress(FileNotFoundError):
            rename_without_replacing(aside, path, dir_fd)
        raise


def _wait_out_tick(path: str, stamp: int) -> bool:
    """Return once no change can get this stamp any more. Say whether the stamp was recent."""
    # A filesystem that rounds its stamps shows it in their last digits.
    step = math.gcd(stamp, _EXFAT_STEP_NANOS) if stamp % NANOS_PER_SECOND else _FAT_STEP_NANOS
    end, patience = stamp + step, step + _MOST_SKEW_NANOS
    if not -_LONGEST_TICK_NANOS < end - _now_nanos() < patience:
        return False
    if sys.platform != "linux" or _is_stamped_elsewhere(path):
        end += _LONGEST_TICK_NANOS
    while patience > 0 and (left := end - _now_nanos()) > 0:
        pause = min(max(left, _SHORTEST_PAUSE_NANOS), patience)
        _sleep(pause / NANOS_PER_SECOND)
        patience -= pause
    return True


def _is_stamped_elsewhere(path: str) -> bool:
    return _types.info_for_type(_types.local_fs_type(path)).is_network is not False


# On Linux these two stay real under freezegun and the simulator, as the stamps of files do.


def _now_nanos() -> int:
    if sys.platform == "linux":
        return time.clock_gettime_ns(_CLOCK_REALTIME_COARSE)
    return time.time_ns()


def _sleep(seconds: float) -> None:
    if sys.platform == "linux":
        signal.sigtimedwait((), seconds)
    else:
        time.sleep(seconds)
