"""Copying one local file to another, inside the kernel where it can."""

from __future__ import annotations

import contextlib
import errno
import os
import stat
import sys
from collections.abc import Callable

from tfenv import _cancellation
from tfenv.errors import FailedPreconditionError, OpError, from_os_error
from tfenv.fs._descriptors import Descriptor
from tfenv.fs._interface import Progress
from tfenv.fs._local.files import LocalWriter
from tfenv.fs._local.versions import expose_stores, needs_second_read, settled_status
from tfenv.fs._ops.atomic import temporary_name
from tfenv.fs._ops.copies import CHUNK_BYTES, SMALL_BYTES, may_be_whole, source_changed

_CREATE_FLAGS = os.O_RDWR | os.O_CREAT | os.O_EXCL
_SEND_BYTES = 32 << 20
_LEAST_HOLE_BYTES = 1 << 16
_COMPARED_BYTES = 1 << 16  # Larger pieces do not stay in the processor's cache.


def fill(
    source: int, found: os.stat_result, src: str, target: LocalWriter, dst: str, progress: Progress
) -> None:
    """Copy one whole version of `src`, which is open as `source` with this status, or raise."""
    before = settled_status(src, found)
    stamp_tells = not needs_second_read(src, before)
    done = _send_all(source, target.fd, before, dst, progress)
    while not done or target.tell():  # The kernel has sent nothing.
        _cancellation.check()
        try:
            chunk = os.read(source, CHUNK_BYTES)
        except OSError as error:
            raise from_os_error(error, src) from error
        target.write(chunk)
        if chunk or not done:
            progress(done := target.tell(), max(done, before.st_size))
        if not chunk:
            break
    _cancellation.check()
    if stat.S_ISREG(before.st_mode) and not _is_whole(
        before, src, source, target.fd, done, stamp_tells
    ):
        raise source_changed(src)


def _is_whole(
    before: os.stat_result, src: str, source: int, target: int, done: int, stamp_tells: bool
) -> bool:
    try:
        after = os.stat(src)
        if before.st_ino != after.st_ino:
            return False
        stamps = (before.st_size, before.st_mtime_ns), (after.st_size, after.st_mtime_ns)
        if stamps[0] == stamps[1] and before.st_ctime_ns == after.st_ctime_ns:
            return stamp_tells or _have_same_bytes(source, target, done, _has_holes(before))
        return may_be_whole(*stamps, done) and _have_same_bytes(source, target, done, False)
    except FileNotFoundError:
        return False
    except OSError as error:
        raise from_os_error(error, src) from error


def _have_same_bytes(source: int, target: int, length: int, skips_holes: bool) -> bool:
    if length <= _COMPARED_BYTES:
        return os.pread(source, length, 0) == os.pread(target, length, 0)
    end = 0
    while end < length:
        _cancellation.check()
        start, most = _next_data(source, end) if skips_holes else (end, _SEND_BYTES)
        end = min(start + most, length)
        for at in range(start, end, _COMPARED_BYTES):
            count = min(_COMPARED_BYTES, end - at)
            if os.pread(source, count, at) != os.pread(target, count, at):
                return False
    return True


def _has_holes(found: os.stat_result) -> bool:
    return found.st_size - found.st_blocks * 512 >= _LEAST_HOLE_BYTES


def _send_all(
    source: int, target: int, found: os.stat_result, path: str, progress: Progress
) -> int:
    """Copy between descriptors in the kernel. Return how many bytes, which is 0 if it cannot."""
    done, total, most = 0, found.st_size, _SEND_BYTES
    has_holes = _has_holes(found)
    while total and sys.platform == "linux":
        _cancellation.check()
        try:
            if has_holes:
                start, most = _next_data(source, done)
                if start > done:
                    os.ftruncate(target, start)
                    done = os.lseek(target, start, os.SEEK_SET)
            sent = os.sendfile(target, source, done, most)
        except OSError as error:
            if done or error.errno not in (errno.EINVAL, errno.ENOSYS):
                raise from_os_error(error, path) from error
            break
        done += sent
        if sent or (has_holes and done):
            progress(done, max(done, total))
        if not sent or (done == total and sent < most):  # The kernel has met the end.
            break
    return done


def _next_data(source: int, offset: int) -> tuple[int, int]:
    """Return where the next bytes that are no hole begin, and how many of them to send."""
    try:
        start = os.lseek(source, offset, os.SEEK_DATA)
        length = os.lseek(source, start, os.SEEK_HOLE) - start
        os.lseek(source, 0, os.SEEK_SET)  # If the kernel cannot send, `fill` reads from here.
    except OSError as error:
        is_last_hole = error.errno == errno.ENXIO
        return max(offset, os.fstat(source).st_size * is_last_hole), _SEND_BYTES
    return start, min(length, _SEND_BYTES) or _SEND_BYTES


def sibling_of(path: str) -> str:
    return f"{path[: path.rfind('/') + 1]}{temporary_name()}"


def copy_over(
    src: str, dst: str, progress: Progress, finish: Callable[[str, os.stat_result], object] | None
) -> None:
    """Copy a regular file to `dst`, and keep nothing of what had that name.

    `finish` gets the copy before it has its name, and the source's status from before the read.
    """
    sibling, failing = sibling_of(dst), src
    try:
        with Descriptor(src, os.O_RDONLY | os.O_NONBLOCK) as source:  # A pipe would block.
            found = os.fstat(source.fd)
            if not stat.S_ISREG(found.st_mode):
                raise FailedPreconditionError("Not a regular file", filename=src)
            if finish and found.st_size > SMALL_BYTES:  # A later mirror will trust the copy's time.
                expose_stores(src)
            failing = dst
            writer = LocalWriter(sibling, _CREATE_FLAGS, found.st_mode & 0o777)
            try:
                fill(source.fd, found, src, writer, dst, progress)
                writer.close()
            finally:
                writer.abort()
        if finish:
            finish(sibling, found)
        os.replace(sibling, dst)
    except BaseException as error:
        with contextlib.suppress(OSError):
            os.unlink(sibling)
        if isinstance(error, OSError) and not isinstance(error, OpError):
            raise from_os_error(error, failing) from error
        raise
