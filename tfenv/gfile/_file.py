"""`GFile`."""

from __future__ import annotations

import codecs
import io
import os
import sys
import weakref
from typing import IO, TYPE_CHECKING, Any, Self, final

from tfenv.env import Env
from tfenv.errors import InvalidArgumentError, OutOfRangeError, PermissionDeniedError, redact
from tfenv.fs._files.endings import failing_block, is_handlers_own_write
from tfenv.fs._files.handles import ClosedFileError
from tfenv.fs._ops.copies import as_bytes
from tfenv.fs._ops.finalizers import clean_up
from tfenv.fs._paths import PathLike, to_text
from tfenv.gfile._editor import Editor
from tfenv.gfile._functions import clean

if TYPE_CHECKING:
    from typing_extensions import Buffer


@final
class GFile(io.IOBase):
    """A file in mode `r`, `w` or `a`, each with an optional `+` and `b`, opened on first use.

    Text is UTF-8, and sizes and offsets count bytes. In `+` modes, reading and writing keep
    separate positions, and `seek` moves both. The wrong direction is a `PermissionDeniedError`. A
    writer that is dropped is closed. These things differ from TensorFlow on purpose:

    - An exception that leaves a `with` block keeps an object's old content, and that of a file that
      was never written to.
    - The first write in `r+` overwrites in place, and does not empty the file. A write after
      `close` is a `FailedPreconditionError`, and does not empty it either.
    - A write after `seek` in `r+` or `w+` goes to that position, by an atomic rewrite of the file,
      and not to the end.
    - `tell` after a binary write gives the writing position, as a zip archive needs.
    - A file that is only written is not `seekable`. In `wb` or `ab`, a `seek` to another position
      fails again at `close`, since soundfile swallows the first error. Use `w+b`.
    - A read in `w+` sees what was written, and a writer's `size()` counts buffered bytes.
    - `readline` and iteration only turn a final CRLF into LF, in text mode, and keep every other
      CR.
    - `read(n)` reads on to the end of a character, and `read(None)` and `readline(n)` work.
    - `readline` of a directory is a `FailedPreconditionError`, and not an empty string.
    """

    __slots__ = ("_binary", "_reader")  # Slots are quick to read, and each line reads them.

    def __init__(self, name: PathLike, mode: str = "r") -> None:
        plain = str(mode).replace("b", "", 1)
        if plain not in ("r", "w", "a", "r+", "w+", "a+"):
            raise InvalidArgumentError(f"Mode {mode!r} is not r, w or a, with an optional + and b")
        self._env = Env.default()
        self._name = to_text(name) if type(name) is not str else name
        self._mode = mode
        self._action = plain[0]
        self._binary = "b" in mode
        self._closed = False
        self._exception_at_opening = id(sys.exception())
        self._reader: IO[bytes] | None = None
        self._editor: Editor | None = None
        # Reading resumes at the first offset after a write, and writing begins at the second.
        self._read_from = self._write_from = 0

    @property
    def name(self) -> str:
        """The path as it was given."""
        return self._name

    @property
    def mode(self) -> str:
        """The mode as it was given."""
        return self._mode

    @property
    def closed(self) -> bool:
        """Whether `close` has been called."""
        return self._closed

    def readable(self) -> bool:
        """Say whether the mode allows reading."""
        return self._action == "r" or "+" in self._mode

    def writable(self) -> bool:
        """Say whether the mode allows writing."""
        return self._action != "r" or "+" in self._mode

    def seekable(self) -> bool:
        """Say whether the mode allows seeking, which goes with reading."""
        return self.readable()

    def size(self) -> int:
        """Return the file's length in bytes, counting all that this handle has written."""
        return self._editor.length if self._editor else self._env.stat(clean(self._name)).length

    def read(self, n: int | None = -1) -> Any:
        """Return up to `n` bytes, or all the rest. Text is read on to the end of a character."""
        if n is not None and n < -1:
            raise InvalidArgumentError(f"Cannot read {n} bytes", filename=self._name)
        data = (self._reader or self._open_reader()).read(-1 if n is None else n)
        return data if self._binary else self._decode(data)

    def readline(self, size: int | None = -1, /) -> Any:
        """Return the next line, up to `size` bytes. In text, a final CRLF becomes LF."""
        line = (self._reader or self._open_reader()).readline(-1 if size is None else size)
        return line if self._binary else self._decode(line).replace("\r\n", "\n")

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        line = (self._reader or self._open_reader()).readline()
        if not line:
            raise StopIteration
        if self._binary:
            return line
        text = line.decode()
        return text.replace("\r\n", "\n") if "\r" in text else text

    def next(self) -> Any:
        """Return the next line, or raise `StopIteration`."""
        return next(self)

    def write(self, file_content: str | Buffer) -> None:
        """Write text as UTF-8, or bytes, in any mode."""
        data = file_content.encode() if isinstance(file_content, str) else as_bytes(file_content)
        editor = self._editor or self._open_editor()
        if self._reader:
            self._read_from = self._reader.tell()
            self._close_reader()
        if sys.exception() and is_handlers_own_write():
            editor.has_last_words = True
        editor.write(data)

    def flush(self) -> None:
        """Pass buffered bytes on. On an object store that uploads the whole file again."""
        if self._editor and not self._is_in_failing_block():
            self._editor.flush()

    def tell(self) -> int:
        """Return the reading position, or after a binary write or without `+` the writing one."""
        if not self.readable():
            return (self._editor or self._open_editor()).length
        if self._editor and not self._reader:
            # Archives and sound files note this position to come back to, and text never does.
            return self._editor.position if self._binary else self._read_from
        return self._open_reader().tell()

    def seek(  # type: ignore[override]
        self, offset: int | None = None, whence: int = 0, position: int | None = None
    ) -> None:
        """Move to `offset`, whose old name is `position`. Past the end is `OutOfRangeError`."""
        target = position if offset is None else offset
        if self._binary and self._editor and not self.readable() and target is not None:
            self._editor.refuse_to_move(target + (0 if whence == os.SEEK_SET else self.tell()))
        current = self.tell() if self.readable() else 0
        reader = self._open_reader()
        if target is None or (offset is not None and position is not None):
            raise TypeError("seek() needs one of offset and position")
        if whence not in (os.SEEK_SET, os.SEEK_CUR, os.SEEK_END):
            raise InvalidArgumentError(f"whence must be 0, 1 or 2, not {whence!r}")
        length = reader.raw.size()  # type: ignore[attr-defined]  # A seek would drop the buffer.
        target += (0, current, length)[whence]
        if target < 0:
            raise InvalidArgumentError("Cannot seek before the start", filename=self._name)
        self._write_from = reader.seek(min(target, length))
        if self._editor:
            self._editor.seek(self._write_from)
        if target > length:
            raise OutOfRangeError("Cannot seek past the end", filename=self._name)

    def close(self) -> None:
        """Publish what was written. In `w` and `a` modes even an unused file is created."""
        if self._is_in_failing_block():  # A `TextIOWrapper` closes its file even then.
            self.__exit__(Exception)
            return
        try:
            if not self._closed and self._action != "r" and not self._editor:
                self._open_editor()
            if self._editor:
                self._editor.publish()
        finally:
            self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *details: object) -> None:
        if kind is None:
            self._exception_at_opening = id(sys.exception())
            self.close()
            return
        if self._editor:
            self._editor.abort(kind, *details)
        self._release()

    def __del__(self) -> None:
        """`io` would close here, and so empty a file that was never written to."""

    def __repr__(self) -> str:
        return f"<GFile {redact(self._name)!r} mode={self._mode!r}>"

    def _is_in_failing_block(self) -> bool:
        """Say whether a library is closing this object for a `with` block that has failed."""
        error, editor = sys.exception(), self._editor
        if (
            error is None
            or id(error) == self._exception_at_opening
            or not (editor and editor.is_staged)
        ):
            return False
        return not editor.has_last_words and failing_block() is not None

    def _open_reader(self) -> IO[bytes]:
        if not self.readable():
            raise PermissionDeniedError("The file is not open for reading", filename=self._name)
        if self._reader is None:
            if self._action != "r" and not self._closed and not self._editor:
                self._open_editor()
            if self._editor:
                self._editor.publish()
            self._reader = self._env.open(clean(self._name), "rb")
            self._reader.seek(self._read_from)
        return self._reader

    def _open_editor(self) -> Editor:
        if not self.writable():
            raise PermissionDeniedError("The file is not open for writing", filename=self._name)
        if self._closed:
            raise ClosedFileError(filename=self._name)
        editor = self._editor = Editor(self._env, clean(self._name), self._action)
        if self._write_from:
            editor.seek(self._write_from)
        # Unlike `__del__`, this also runs at exit while a network client can still work.
        self._when_dropped = weakref.finalize(self, clean_up, editor.publish)
        return editor

    def _close_reader(self) -> None:
        reader, self._reader = self._reader, None
        if reader:
            reader.close()

    def _release(self) -> None:
        if self._editor:
            self._when_dropped.detach()
        self._close_reader()
        self._closed, self._editor, self._read_from = True, None, 0

    def _decode(self, data: bytes) -> str:
        text, used = codecs.utf_8_decode(data, "strict", False)
        if used == len(data):
            return text
        cut = data[used:]
        missing = (2 if cut[0] < 0xE0 else 3 if cut[0] < 0xF0 else 4) - len(cut)
        return text + (cut + self._open_reader().read(missing)).decode()
