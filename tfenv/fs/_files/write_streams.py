"""The `io` objects that write, over a `WritableFile`."""

from __future__ import annotations

import functools
import gc
import io
import operator
import os
import sys
from typing import IO, TYPE_CHECKING, NoReturn, cast

from tfenv._interrupts import import_whole
from tfenv.errors import AbortedError, InvalidArgumentError, UnimplementedError, naming, redact
from tfenv.fs._files.handles import WritableFile
from tfenv.fs._files.read_streams import sought
from tfenv.fs._interface import Editor, editor_of

if TYPE_CHECKING:
    from typing_extensions import Buffer

_READ_AHEAD_BYTES = 1 << 15


class CannotMoveError(UnimplementedError, io.UnsupportedOperation):
    """Also what the built-in files raise if they cannot seek."""


def _place_of_caller() -> tuple[int, int]:
    frame = sys._getframe(1).f_back
    return (id(frame.f_code), frame.f_lasti) if frame else (0, 0)


class _Publishing:
    """Makes an `io` writer publish only what no exception has cut short."""

    _file: WritableFile
    _binary: BinaryWriter

    def sync(self) -> None:
        """As `WritableFile.sync`."""
        self._file.sync()
        self._binary._has_last_words = False

    def abort(self) -> None:
        """As `WritableFile.abort`."""
        self._file.abort()

    def __exit__(self, kind: object, *details: object) -> None:
        self._file.__exit__(kind, *details)

    def close(self) -> None:
        if not self._binary._aborts_for_failing_block():
            self._file.close()

    def __del__(self) -> None:
        """`io` would close here. The `WritableFile` decides instead, once it is dropped too."""


class BinaryWriter(_Publishing, io.BufferedIOBase):
    """A stream in mode `w`, `a` or `x`. It can seek and truncate if its writer has an `Editor`."""

    def __init__(self, file: WritableFile, action: str, buffer_bytes: int | None) -> None:
        self._file = file
        self._appends = action == "a"
        # After a seek or a read, the file is moved here only when something is next written.
        self._position: int | None = None
        self.name = redact(file.name)
        self.mode = action + "b"
        self._exception_at_opening = id(sys.exception())
        self._has_written = self._has_last_words = self._is_dropped = False
        self._asked_from: tuple[int, int] | None = None
        self._found_editor: list[Editor | None] = []
        if buffer_bytes is not None:
            file._room = file._buffer_bytes = buffer_bytes

    @property
    def _editor(self) -> Editor | None:
        # Python 3.11's `cached_property` has a lock for all instances, which a fork can leave held.
        if not self._found_editor:
            self._found_editor = [editor_of(self._file._usable_writer())]
        return self._found_editor[0]

    @property
    def closed(self) -> bool:
        # A file that has failed counts as open, so that each call repeats the error.
        return self._file._writer is None and self._file._error is None

    def writable(self) -> bool:
        self._asked_from = _place_of_caller()
        return True

    def seekable(self) -> bool:
        # `TextIOWrapper` asks both in one step, and puts a byte-order mark right only after a yes.
        asked_from, self._asked_from = self._asked_from, None
        return asked_from == _place_of_caller() or self._editor is not None

    @property
    def _binary(self) -> BinaryWriter:  # type: ignore[override]
        return self

    def _dealloc_warn(self, wrapper: object) -> None:
        """Hear from a `TextIOWrapper` that the close to come is only that of its own drop."""
        self._is_dropped = True
        if gc.is_finalized(wrapper):
            self._file._opening = None

    def _is_failing(self) -> bool:
        error = sys.exception()
        return error is not None and id(error) != self._exception_at_opening

    def _aborts_for_failing_block(self) -> bool:
        """Abort in place of a close that a library makes for a `with` block that has failed."""
        writer = self._file._writer
        if self._is_dropped:
            self._file._drop(is_collected=False)
            return True
        if not (writer and writer.staged and self._is_failing()):
            return False
        if import_whole("tfenv.fs._files.endings").failing_block() is None:
            return False
        reason = (
            "This is not published, as its `with` block has failed; to keep it, call sync first"
        )
        if self._has_last_words:
            self._file._give_up(AbortedError(reason, filename=self.name))
        import_whole("tfenv.fs._log").logger.warning("%s: %r", reason, self.name)
        self._file.abort()
        return True

    def _note_write(self) -> None:
        if not self._has_written and self._file._opening:
            self._file._opening.note_first_write()
        self._has_written = True
        if not self._has_last_words and self._is_failing():
            self._has_last_words = import_whole("tfenv.fs._files.endings").is_handlers_own_write()

    def write(self, data: Buffer) -> int:
        count = len(data) if type(data) is bytes else memoryview(data).nbytes
        if self._position is not None and count:
            self._move_for_writing(self._position)
        if not self._has_written or sys.exception():
            self._note_write()
        self._file.append(data)
        return count

    def flush(self) -> None:
        self._file.flush()

    def tell(self) -> int:
        written_to = self._file.tell()
        return written_to if self._position is None else self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = sought(offset, whence, self.tell(), self._size, self.name)
        if self._editor is None:
            self._refuse(position)
        self._position = position
        return position

    def truncate(self, size: int | None = None) -> int:
        position = self.tell()
        length = position if size is None else operator.index(size)
        if length < 0:
            raise InvalidArgumentError("A length cannot be negative", filename=self.name)
        if self._editor is None:
            self._refuse(length)
        with naming(self._file.name):
            self._file._change(functools.partial(self._drained_editor().truncate, length))
        self._position = position
        return length

    def _refuse(self, position: int) -> NoReturn:
        reason = "This writer can only add to the end; to seek or truncate, open it in mode 'w+b'"
        # Libraries such as zipfile ask for the present position, to find out if they can seek.
        if position == self.tell():
            raise CannotMoveError(reason, filename=self.name)
        # Others swallow the error, and would publish a damaged file.
        self._file._give_up(CannotMoveError(reason, filename=self.name))

    def _drained_editor(self) -> Editor:
        self._file.flush()
        assert self._editor
        return self._editor

    def _size(self) -> int:
        with naming(self._file.name):
            return self._drained_editor().size() if self._editor else self.tell()

    def _move_for_writing(self, position: int) -> None:
        position = self._size() if self._appends else position
        if position != self._file.tell():
            with naming(self._file.name):
                self._file._change(functools.partial(self._drained_editor().seek, position))
        self._position = None


class BinaryUpdater(BinaryWriter):
    """A stream in a `+` mode, whose writer has an `Editor` that can read."""

    def __init__(self, file: WritableFile, action: str, buffer_bytes: int | None) -> None:
        super().__init__(file, action, buffer_bytes)
        self.mode = "rb+" if action == "w" else action + "b+"  # The built-in files say this too.
        self._position = file.tell() if action == "a" else 0
        self._read_ahead = _READ_AHEAD_BYTES if buffer_bytes is None else buffer_bytes
        self._block, self._block_start = b"", 0

    def readable(self) -> bool:
        return True

    def read(self, size: int | None = -1) -> bytes:
        position = self._position = self.tell()
        if size is None or size < 0:
            size = max(self._size() - position, 0)
        if size > self._read_ahead:
            data = self._fetch(position, size)
        else:
            start = self._hold(position, size)
            data = self._block[start : start + size]
        self._position += len(data)
        return data

    def read1(self, size: int | None = -1) -> bytes:
        return self.read(size if size is not None and size >= 0 else _READ_AHEAD_BYTES)

    def readline(self, size: int | None = -1, /) -> bytes:
        left, pieces = sys.maxsize if size is None or size < 0 else size, [b""]
        position = self._position = self.tell()
        while left and not pieces[-1].endswith(b"\n"):
            start = self._hold(position, 1)
            end = self._block.find(b"\n", start) + 1 or len(self._block)
            if not (piece := self._block[start : min(end, start + left)]):
                break
            pieces.append(piece)
            position, left = position + len(piece), left - len(piece)
        self._position = position
        return b"".join(pieces)

    def peek(self, size: int = 0) -> bytes:
        self._position = self.tell()
        start = self._hold(self._position, 1)
        return self._block[start : start + io.DEFAULT_BUFFER_SIZE]

    def flush(self) -> None:
        self._block = b""  # What others have written shows after a flush, as in a built-in file.
        super().flush()

    def truncate(self, size: int | None = None) -> int:
        self._block = b""
        return super().truncate(size)

    def _move_for_writing(self, position: int) -> None:
        self._block = b""
        super()._move_for_writing(position)

    def _hold(self, position: int, size: int) -> int:
        """Get these bytes into the block, as far as they exist. Return where they start in it."""
        start = position - self._block_start
        if start < 0 or start + size > len(self._block):
            self._block = self._fetch(position, max(size, self._read_ahead))
            self._block_start, start = position, 0
        return start

    def _fetch(self, position: int, size: int) -> bytes:
        with naming(self._file.name):
            return self._drained_editor().read(position, size)


class TextWriter(_Publishing, io.TextIOWrapper):
    def __init__(
        self,
        binary: BinaryWriter,
        encoding: str,
        errors: str | None,
        newline: str | None,
        *,
        line_buffering: bool,
    ) -> None:
        self._file, self._binary = binary._file, binary
        # Text is written through, so that none is left here when the file is closed or dropped.
        buffer = cast("IO[bytes]", binary)
        super().__init__(buffer, encoding, errors, newline, line_buffering, write_through=True)

    def write(self, text: str) -> int:
        if self.closed:
            raise self._file._closed_error()
        return super().write(text)

    def close(self) -> None:
        if not self.write_through and not self.closed:  # `reconfigure` can turn buffering on.
            self.flush()
        super().close()
