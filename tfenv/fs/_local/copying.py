"""Copying one local file to another, inside the kernel where it can."""

from __future__ import annotations

import contextlib
import errno
import os
import stat
import sys

from tfenv import _cancellation
from tfenv.errors import FailedPreconditionError, OpError, from_os_error
from tfenv.fs._descriptors import Descriptor
from tfenv.fs._interface import Progress
from tfenv.fs._local.files import LocalWriter
from tfenv.fs._ops.atomic import TEMPORARY_PREFIX
from tfenv.fs._ops.copies import CHUNK_BYTES

_CREATE_FLAGS = os.O_WRONLY | os.O_CREAT | os.O_EXCL
_SEND_BYTES = 32 << 20


def send_all(source: int, target: int, total: int, path: str, progress: Progress) -> bool:
    """Copy between descriptors in the kernel. Return False, with nothing written, if it cannot."""
    done = 0
    while total and sys.platform == "linux":
        _cancellation.check()
        try:
            sent = os.sendfile(target, source, done, _SEND_BYTES)
        except OSError as error:
            if done or error.errno not in (errno.EINVAL, errno.ENOSYS):
                raise from_os_error(error, path) from error
            break
        if not sent:
            break
        done += sent
        progress(done, max(done, total))
    return done > 0


def copy_to_free_name(src: str, dst: str, progress: Progress) -> None:
    """Copy a regular file as `Env.copy_file` does, to a `dst` that is known to be free."""
    sibling = f"{dst[: dst.rfind('/') + 1]}{TEMPORARY_PREFIX}{os.urandom(8).hex()}"
    failing = src
    try:
        # A pipe would block.
        with Descriptor(src, os.O_RDONLY | os.O_NONBLOCK) as source:
            found = os.fstat(source.fd)
            if not stat.S_ISREG(found.st_mode):
                raise FailedPreconditionError("Not a regular file", filename=src)
            failing = dst
            _fill_and_rename(source.fd, found, sibling, dst, progress)
    except OpError:
        raise
    except OSError as error:
        raise from_os_error(error, failing) from error


def _fill_and_rename(
    source: int, found: os.stat_result, sibling: str, dst: str, progress: Progress
) -> None:
    try:
        writer = LocalWriter(sibling, _CREATE_FLAGS, found.st_mode & 0o777)
        try:
            if not send_all(source, writer.fd, found.st_size, dst, progress):
                while chunk := os.read(source, CHUNK_BYTES):
                    writer.write(chunk)
            writer.close()
        finally:
            writer.abort()
        os.replace(sibling, dst)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(sibling)
        raise
