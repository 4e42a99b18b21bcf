"""`Env.open`: standard `io` objects over tfenv's handles."""

from __future__ import annotations

import io
import os
from io import BufferedReader
from typing import IO, TYPE_CHECKING, Any, cast

from tfenv.errors import InvalidArgumentError, redact
from tfenv.fs._files.handles import ClosedFileError, RandomAccessFile, WritableFile, open_writable

if TYPE_CHECKING:
    from typing_extensions import Buffer

    from tfenv.fs._interface import FileSystem, WriteMode

_LOCAL_READ_AHEAD = 1 << 16
_REMOTE_READ_AHEAD = 1 << 21


def open_stream(
    fs: FileSystem, path: str, mode: str, *, encoding: str, newline: str | None, atomic: bool
) -> IO[Any]:
    action = mode.replace("b" if "b" in mode else "t", "", 1)
    if action not in ("r", "w", "a", "x"):
        raise InvalidArgumentError(f"Mode {mode!r} is not one of r, w, a, x, with b or t")
    if atomic and action == "r":
        raise InvalidArgumentError("Only a write can be atomic", filename=path)
    binary = "b" in mode
    if binary and newline is not None:
        raise InvalidArgumentError("A binary mode takes no newline argument")
    if not binary:
        try:  # The text options are checked first, because opening may empty the file.
            io.TextIOWrapper(io.BytesIO(), encoding, newline=newline)
        except (LookupError, ValueError) as error:
            raise InvalidArgumentError(str(error)) from error

    text: io.TextIOWrapper[Any]
    if action == "r":
        raw = _RawReader(RandomAccessFile(fs.open_read(path), path))
        reader = BufferedReader(raw, _REMOTE_READ_AHEAD if "://" in path else _LOCAL_READ_AHEAD)
        if binary:
            return reader
        text = io.TextIOWrapper(reader, encoding, newline=newline)
    else:
        file = open_writable(fs, path, cast("WriteMode", action), atomic=atomic)
        if binary:
            return cast("IO[bytes]", _BinaryWriter(file, action + "b"))
        text = _TextWriter(file, action + "b", encoding, newline)
    text.mode = mode  # type: ignore[misc]
    return text


class _RawReader(io.RawIOBase):
    # `io` looks at `closed` for every line, and a slot answers sooner than the inherited property.
    __slots__ = ("closed",)
    closed: bool
    mode = "rb"

    def __init__(self, file: RandomAccessFile) -> None:
        self.closed = False
        self._file = file
        self._position = 0
        self.name = redact(file.name)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def readinto(self, buffer: Buffer) -> int:
        view = memoryview(buffer).cast("B")
        data = self._read(len(view))
        view[: len(data)] = data
        return len(data)

    def readall(self) -> bytes:
        pieces = []
        while piece := self._read(max(self._file.size() - self._position, _LOCAL_READ_AHEAD)):
            pieces.append(piece)
        return b"".join(pieces)

    def _read(self, n: int) -> bytes:
        data = self._file.read(self._position, n)
        self._position += len(data)
        return data

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if whence == os.SEEK_CUR:
            offset += self._position
        elif whence == os.SEEK_END:
            offset += self._file.size()
        elif whence != os.SEEK_SET:
            raise InvalidArgumentError(f"whence must be 0, 1 or 2, not {whence!r}")
        if offset < 0:
            raise InvalidArgumentError("Cannot seek before the start", filename=self.name)
        self._position = offset
        return offset

    def tell(self) -> int:
        return self._position

    def size(self) -> int:
        return self._file.size()

    def close(self) -> None:
        self._file.close()
        self.closed = True


class _Publishing:
    """Makes an `io` writer publish on an explicit `close` alone, as its `WritableFile` does."""

    _file: WritableFile

    def sync(self) -> None:
        """As `WritableFile.sync`."""
        self._file.sync()

    def abort(self) -> None:
        """As `WritableFile.abort`."""
        self._file.abort()

    def __exit__(self, kind: object, *details: object) -> None:
        self._file.__exit__(kind)

    def close(self) -> None:
        self._file.close()

    def __del__(self) -> None:
        """`io` would close here. The `WritableFile` aborts instead, once it is dropped too."""


class _BinaryWriter(_Publishing, io.BufferedIOBase):
    def __init__(self, file: WritableFile, mode: str) -> None:
        self._file = file
        self.name = redact(file.name)
        self.mode = mode
        self.claims_to_seek = False

    @property
    def closed(self) -> bool:
        # A file that has failed counts as open, so that each call repeats the error.
        return self._file._writer is None and self._file._error is None

    def writable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return self.claims_to_seek

    def write(self, data: Buffer) -> int:
        self._file.append(data)
        return len(data) if type(data) is bytes else memoryview(data).nbytes

    def flush(self) -> None:
        self._file.flush()

    def tell(self) -> int:
        return self._file.tell()


class _TextWriter(_Publishing, io.TextIOWrapper):
    def __init__(self, file: WritableFile, mode: str, encoding: str, newline: str | None) -> None:
        self._file = file
        binary = _BinaryWriter(file, mode)
        # `TextIOWrapper` omits the byte-order mark from an append only if it can seek.
        binary.claims_to_seek = True
        # Text is written through, so that none is left here when the file is closed or dropped.
        super().__init__(cast("IO[bytes]", binary), encoding, newline=newline, write_through=True)
        binary.claims_to_seek = False

    def write(self, text: str) -> int:
        if self.closed:
            raise ClosedFileError(filename=self._file.name)
        return super().write(text)

    def close(self) -> None:
        if not self.write_through and not self.closed:  # `reconfigure` can turn buffering on.
            self.flush()
        super().close()
