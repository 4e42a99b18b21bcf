"""The `io` objects that only read."""

from __future__ import annotations

import io
import operator
import os
from collections.abc import Callable
from io import BufferedReader
from typing import IO, TYPE_CHECKING, Any, cast

from tfenv.errors import InvalidArgumentError, from_os_error, redact
from tfenv.fs._files.handles import RandomAccessFile
from tfenv.fs._ops.copies import CHUNK_BYTES

if TYPE_CHECKING:
    from typing_extensions import Buffer

    from tfenv.fs._interface import Reader

_LOCAL_READ_AHEAD = 1 << 16
_REMOTE_BUFFER_BYTES = 1 << 13
_OPENING_BLOCK_BYTES = 1 << 16
_JUMP_BLOCK_BYTES = 1 << 14
# Text that is read past its first block is mostly read to its end, while a binary format may jump.
_BINARY_GROWTH = 16
_TEXT_GROWTH = 128


def binary_reader(
    reader: Reader, path: str, buffer_bytes: int | None, *, for_text: bool
) -> IO[bytes]:
    """Wrap `reader` in a buffer of this size, or with None in one that suits its backend."""
    source = RandomAccessFile(reader, path)
    raw: io.RawIOBase
    if hasattr(type(reader), "_descriptor"):
        raw = _DescriptorReader(source, cast(Any, reader)._descriptor())
    elif "://" in path and buffer_bytes is None:
        raw = _RemoteReader(source, _TEXT_GROWTH if for_text else _BINARY_GROWTH)
        buffer_bytes = _REMOTE_BUFFER_BYTES
    else:
        raw = _RawReader(source)
    if buffer_bytes == 0:
        return cast("IO[bytes]", raw)
    return BufferedReader(raw, buffer_bytes or _LOCAL_READ_AHEAD)


def sought(offset: int, whence: int, position: int, size: Callable[[], int], name: str) -> int:
    """Return the position that the arguments of `seek` stand for."""
    offset = operator.index(offset)
    if whence == os.SEEK_CUR:
        offset += position
    elif whence == os.SEEK_END:
        offset += size()
    elif whence != os.SEEK_SET:
        raise InvalidArgumentError(f"whence must be 0, 1 or 2, not {whence!r}")
    if offset < 0:
        raise InvalidArgumentError("Cannot seek before the start", filename=name)
    return offset


def _translated(method: Callable[..., Any]) -> Callable[..., Any]:
    def call(reader: _DescriptorReader, *arguments: object) -> Any:
        if reader._file._swallowed_error:
            raise reader._file._swallowed_error
        try:
            return method(reader, *arguments)
        except OSError as error:
            reader._file._note_failure(failure := from_os_error(error, reader._file.name))
            raise failure from error

    return call


class _DescriptorReader(io.FileIO):
    """Reads a local file at a position of its own, since a forked child shares the descriptor's.

    The user of `fileno` may move the descriptor's position, so from then on that one counts.
    """

    def __init__(self, file: RandomAccessFile, descriptor: int) -> None:
        super().__init__(descriptor, closefd=False)
        self._file = file
        self.name = redact(file.name)
        self.size = file.size
        self._position = super().tell() if self.seekable() else None

    def fileno(self) -> int:
        if self._position is not None:
            super().seek(self._position)
            self._position = None
        return super().fileno()

    def tell(self) -> int:
        return super().tell() if self._position is None or self.closed else self._position

    @_translated
    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if self._position is None:
            return super().seek(offset, whence)
        if whence == os.SEEK_CUR:
            offset, whence = self._position + offset, os.SEEK_SET
        self._position = super().seek(offset, whence)
        return self._position

    @_translated
    def readinto(self, buffer: Buffer) -> int | None:
        if self._position is None:
            return super().readinto(buffer)
        count = os.preadv(super().fileno(), [buffer], self._position)
        self._position += count
        return count

    @_translated
    def read(self, size: int | None = -1) -> bytes | None:
        if self._position is None or self.closed:
            return super().read(size)
        if size is None or size < 0:
            return cast(bytes, self.readall())
        data = self._file.read(self._position, size)
        self._position += len(data)
        return data

    @_translated
    def readall(self) -> bytes:
        if self._position is None or self.closed:
            return super().readall()
        pieces, wanted = [], max(self.size() - self._position, 1)
        while piece := self._file.read(self._position, wanted):
            pieces.append(piece)
            self._position += len(piece)
            wanted = _LOCAL_READ_AHEAD  # The size may be out of date, or 0 as in /proc.
        return b"".join(pieces)

    def close(self) -> None:
        super().close()
        self._file.close()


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

    def write(self, data: Buffer) -> int:
        raise io.UnsupportedOperation("The file is not open for writing")

    def readall(self) -> bytes:
        pieces = []
        while piece := self._read(self._bytes_left()):
            pieces.append(piece)
        return b"".join(pieces)

    def _bytes_left(self) -> int:
        return max(self._file.size() - self._position, _LOCAL_READ_AHEAD)

    def _read(self, n: int) -> bytes | memoryview:
        data = self._file.read(self._position, n)
        self._position += len(data)
        return data

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = sought(offset, whence, self.tell(), self._file.size, self.name)
        return self._position

    def tell(self) -> int:
        self._file._open_shared()
        return self._position

    def size(self) -> int:
        return self._file.size()

    def close(self) -> None:
        self.closed = True
        self._file.close()


class _RemoteReader(_RawReader):
    """Reads ahead by a block, which starts small after a jump and grows while reads go on."""

    def __init__(self, file: RandomAccessFile, growth: int) -> None:
        super().__init__(file)
        self._growth = growth
        self._next_block_bytes = _OPENING_BLOCK_BYTES
        self._block = memoryview(b"")
        self._block_start = 0

    def _read(self, n: int) -> memoryview:
        start = self._position - self._block_start
        if not 0 <= start < len(self._block):
            if start != len(self._block):
                self._next_block_bytes = _JUMP_BLOCK_BYTES
            # The buffer above splits a large read in two, and one request should serve both.
            wanted = max(self._next_block_bytes, n + _REMOTE_BUFFER_BYTES)
            self._block = memoryview(b"")  # Two blocks at once would double the memory.
            self._block = memoryview(self._file.read(self._position, wanted))
            self._block_start, start = self._position, 0
            self._next_block_bytes = min(self._next_block_bytes * self._growth, CHUNK_BYTES)
        data = self._block[start : start + n]
        self._position += len(data)
        if len(self._block) > 2 * CHUNK_BYTES and start + n >= len(self._block):
            self._block, self._block_start = memoryview(b""), self._position
        return data

    def readall(self) -> bytes:
        held = b""
        if 0 <= (start := self._position - self._block_start) < len(self._block):
            held = bytes(self._block[start:])
        self._position += len(held)
        pieces = [held] if held else []
        while piece := self._file.read(self._position, self._bytes_left()):
            pieces.append(piece)
            self._position += len(piece)
        return b"".join(pieces)

    def close(self) -> None:
        self._block = memoryview(b"")
        super().close()
