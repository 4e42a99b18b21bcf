"""The local backend's open files, over bare descriptors."""

from __future__ import annotations

import _thread
import contextlib
import errno
import os
import stat
import sys
from collections.abc import Callable

from tfenv._interrupts import import_whole
from tfenv.errors import from_errno, from_os_error
from tfenv.fs._descriptors import Descriptor

_FIRST_READ_BYTES = 1 << 14
_LARGE_READ_BYTES = 1 << 20
_LAST_OFFSET = 1 << 62


def read_to_end(fd: int) -> bytes:
    """Read a newly opened file, whose size may be unknown."""
    start = os.read(fd, _FIRST_READ_BYTES)
    more = os.read(fd, 1) if start else b""
    if not more:
        return start
    with open(fd, "rb", buffering=0, closefd=False) as file:
        if not file.seekable():
            return start + more + file.readall()
        file.seek(0)  # Reading the start again costs less than joining it to a large rest.
        return file.readall()


class _Readable:
    fd: int
    _path: str
    _read_some: Callable[[int, int, int], bytes]

    def read(self, offset: int, n: int) -> bytes:
        pieces = []
        try:
            # The buffer is allocated before the read, so an enormous `n` is cut to the file.
            limit = n if n <= _LARGE_READ_BYTES else max(self.size() - offset, _FIRST_READ_BYTES)
            while n and offset < _LAST_OFFSET:
                piece = self._read_some(self.fd, min(n, limit), offset)
                if not piece:
                    break
                if len(piece) == limit:
                    limit = _LARGE_READ_BYTES
                pieces.append(piece)
                offset += len(piece)
                n -= len(piece)
        except OSError as error:
            raise from_os_error(error, self._path) from error
        return b"".join(pieces)

    def size(self) -> int:
        try:
            return os.fstat(self.fd).st_size
        except OSError as error:
            raise from_os_error(error, self._path) from error


class LocalReader(Descriptor, _Readable):
    """A `Reader`. A pipe works too, for as long as it is read in order."""

    def __init__(self, path: str) -> None:
        self._path = path
        super().__init__(path, os.O_RDONLY)
        self._mode = os.fstat(self.fd).st_mode
        if stat.S_ISDIR(self._mode):
            self.release()
            raise from_errno(errno.EISDIR, path)
        is_stream = stat.S_ISFIFO(self._mode) or (stat.S_ISCHR(self._mode) and os.isatty(self.fd))
        self._read_some = self._seek_and_read if is_stream else os.pread
        self._cursor = 0
        self._cursor_lock = _thread.allocate_lock()

    def _seek_and_read(self, fd: int, n: int, offset: int, /) -> bytes:
        with self._cursor_lock:
            if offset != self._cursor:
                os.lseek(fd, offset, os.SEEK_SET)
            data = os.read(fd, n)
            self._cursor = offset + len(data)
            return data

    def _descriptor(self) -> int:
        """Lend the descriptor to a stream, which then has a `fileno`."""
        return self.fd

    def permissions(self) -> int:
        return self._mode & 0o777

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self.release()


class LocalWriter(Descriptor):
    """A `Writer` that changes the file in place."""

    staged = False

    def __init__(self, path: str, flags: int, permissions: int | None) -> None:
        self._path = path
        # Until the exact bits are set, only the owner may open the file.
        super().__init__(path, flags, 0o666 if permissions is None else permissions & 0o600)
        self._flags = flags
        self._position = os.fstat(self.fd).st_size if flags & os.O_APPEND else 0
        if permissions is not None:
            with contextlib.suppress(OSError):  # FAT and SMB have no bits.
                os.fchmod(self.fd, permissions)

    @property
    def path_on_disk(self) -> str:
        return self._path

    def write(self, data: bytes | memoryview) -> None:
        try:
            written = os.write(self.fd, data)
            while written < len(data):
                written += os.write(self.fd, memoryview(data)[written:])
        except OSError as error:
            raise from_os_error(error, self._path) from error
        self._position += written

    def tell(self) -> int:
        return self._position

    @property
    def editor(self) -> _LocalEditor | None:
        try:
            os.lseek(self.fd, 0, os.SEEK_CUR)
        except OSError:  # It is a pipe or a terminal.
            return None
        return _LocalEditor(self)

    def sync(self) -> None:
        try:
            if sys.platform == "darwin":  # On macOS, fsync stops at the drive's own cache.
                import_whole("fcntl")
                import fcntl

                fcntl.fcntl(self.fd, fcntl.F_FULLFSYNC)
            else:
                os.fsync(self.fd)
        except OSError as error:
            raise from_os_error(error, self._path) from error

    def close(self) -> None:
        try:
            self.release()
        except OSError as error:
            raise from_os_error(error, self._path) from error

    def abort(self) -> None:
        with contextlib.suppress(OSError):
            self.release()


class _LocalEditor(_Readable):
    def __init__(self, writer: LocalWriter) -> None:
        self._writer, self.fd, self._path = writer, writer.fd, writer._path
        self.can_read = bool(writer._flags & os.O_RDWR)
        self._read_some = os.pread

    def seek(self, offset: int) -> None:
        try:
            os.lseek(self.fd, offset, os.SEEK_SET)
        except OSError as error:
            raise from_os_error(error, self._path) from error
        self._writer._position = offset

    def truncate(self, length: int) -> None:
        try:
            os.ftruncate(self.fd, length)
        except OSError as error:
            raise from_os_error(error, self._path) from error
