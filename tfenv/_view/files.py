"""A view's open files."""

from __future__ import annotations

import dis
import io
import sys
import threading
from types import FrameType
from typing import TYPE_CHECKING, Any

from fsspec.caching import BaseCache
from fsspec.compression import compr
from fsspec.spec import AbstractBufferedFile

from tfenv.errors import redact
from tfenv.fs._files.read_streams import binary_reader
from tfenv.fs._interface import Reader
from tfenv.fs._ops.finalizers import report_lost_work

if TYPE_CHECKING:
    from tfenv.fs._files.write_streams import BinaryWriter

_LEAVING_WITH_AN_EXCEPTION = dis.opmap["WITH_EXCEPT_START"]
# A read of this size is worth a request of its own, and would only be copied by a buffer.
_LEAST_UNBUFFERED_BYTES = 8 << 20


class ViewReader(AbstractBufferedFile):  # type: ignore[misc]
    """fsspec's kind of file, which pickles and takes its caches. By default `stream` buffers."""

    def __init__(self, fs: Any, path: str, reader: Reader, url: str, **options: Any) -> None:
        self._reader = reader
        self._stream = binary_reader(reader, url, None, for_text=False)
        self._lock = threading.Lock()
        super().__init__(fs, path, "rb", size=reader.size(), **options)

    def _fetch_range(self, start: int, end: int) -> bytes:
        count = min(end, self.size) - start
        with self._lock:
            if count >= _LEAST_UNBUFFERED_BYTES:
                return self._reader.read(start, count)
            self._stream.seek(start)
            return self._stream.read(count)

    def readline(self, size: int | None = -1) -> bytes:
        if type(self.cache) is not BaseCache:
            return bytes(super().readline())
        with self._lock:
            self._stream.seek(self.loc)
            line = self._stream.readline(-1 if size is None else size)
            self.loc += len(line)
        return line

    def close(self) -> None:
        super().close()
        self._stream.close()


def _is_in_a_failing_with_block() -> bool:
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_code[frame.f_lasti] != _LEAVING_WITH_AN_EXCEPTION:
        frame = frame.f_back
    return frame is not None


class ViewWriter(io.BufferedIOBase):
    """One of `Env.open`'s binary writers, with what fsspec's transactions and users ask for.

    pandas, pyarrow and `fsspec.open` close a file even when their `with` block has failed. So a
    close counts as an abort if such a block makes it, for an exception raised since the opening.
    """

    def __init__(self, fs: Any, path: str, stream: BinaryWriter, *, autocommit: bool) -> None:
        self.fs, self.path, self.mode = fs, path, stream.mode
        self._stream = stream
        self._autocommit = autocommit
        self._is_closed = False
        self._exception_at_opening = id(sys.exception())
        reading = ("read", "read1", "readinto", "readline", "readable")
        for name in (*reading, "writable", "write", "seek", "seekable", "tell", "truncate"):
            setattr(self, name, getattr(stream, name))

    @property
    def closed(self) -> bool:
        return self._is_closed

    @property
    def full_name(self) -> str:
        return str(self.fs.unstrip_protocol(self.path))

    def flush(self, force: bool = False) -> None:
        self._stream.flush()

    def close(self) -> None:
        if self._is_closed:
            return
        self._is_closed, error = True, sys.exception()
        if error and id(error) != self._exception_at_opening and _is_in_a_failing_with_block():
            file = self._stream._file
            if file._writer and file._writer.staged and not isinstance(error, Exception):
                report_lost_work(f"{self!r} is discarded, after {type(error).__name__}")
            self._stream.__exit__(type(error), error)
        elif self._autocommit:
            self._stream.close()

    def commit(self) -> None:
        self._stream.close()

    def discard(self) -> None:
        self._stream.abort()

    def __del__(self) -> None:
        """`io` would close here. The stream aborts instead, once it is dropped too."""

    def __repr__(self) -> str:
        return f"<fsspec file {redact(self.path)!r}>"


class CompressingWriter(io.BufferedIOBase):
    """Closes its file too. fsspec's compressors leave that to the collector, which aborts it."""

    def __init__(self, file: ViewWriter, compression: str) -> None:
        self._file = file
        self._compressor = compr[compression](file, mode=file.mode[0])

    @property
    def closed(self) -> bool:
        return self._file.closed

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        return int(self._compressor.write(data))

    def close(self) -> None:
        self._compressor.close()
        self._file.close()

    def __del__(self) -> None:
        """`io` would close here, and so publish a file that was never finished."""


class ViewTextWriter(io.TextIOWrapper):
    def __del__(self) -> None:
        """`io` would close here, and so publish a file that was never finished."""
