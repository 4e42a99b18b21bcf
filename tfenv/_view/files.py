"""A view's open files."""

from __future__ import annotations

import io
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from fsspec.caching import BaseCache
from fsspec.compression import compr
from fsspec.spec import AbstractBufferedFile

from tfenv.errors import redact
from tfenv.fs._files.read_streams import binary_reader
from tfenv.fs._interface import Reader

if TYPE_CHECKING:
    from tfenv._view.transactions import Held
    from tfenv.fs._files.handles import RandomAccessFile
    from tfenv.fs._files.write_streams import BinaryWriter

# A read of this size is worth a request of its own, and would only be copied by a buffer.
_LEAST_UNBUFFERED_BYTES = 8 << 20


class ViewReader(AbstractBufferedFile):  # type: ignore[misc]
    """fsspec's kind of file, which pickles and takes its caches. By default `stream` buffers."""

    def __init__(self, fs: Any, path: str, reader: Reader, url: str, **options: Any) -> None:
        self._stream = binary_reader(reader, url, None, for_text=False)
        self._file: RandomAccessFile = self._stream.raw._file  # type: ignore[attr-defined]
        self._lock = threading.Lock()
        super().__init__(fs, path, "rb", size=reader.size(), **options)

    def _fetch_range(self, start: int, end: int) -> bytes:
        count = min(end, self.size) - start
        with self._lock:
            if count >= _LEAST_UNBUFFERED_BYTES:
                return self._file.read(start, count)
            self._stream.seek(start)
            return self._stream.read(count)

    def tell(self) -> int:
        if self._file._swallowed_error:
            raise self._file._swallowed_error
        return int(self.loc)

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

    def __repr__(self) -> str:
        return f"<fsspec file {redact(self.path)!r}>"

    __str__ = __repr__


class ViewWriter(io.BufferedIOBase):
    """One of `Env.open`'s binary writers, with what fsspec's transactions and users ask for.

    Without `autocommit` it waits for `commit`: in `held`, or else by staying open.
    """

    def __init__(
        self,
        fs: Any,
        path: str,
        stream: BinaryWriter,
        *,
        autocommit: bool,
        held: Sequence[Held] = (),
    ) -> None:
        self.fs, self.path, self.mode = fs, path, stream.mode
        self._stream = stream
        self._held = held
        self._closes_stream = autocommit or bool(held)
        self._is_closed = False
        reading = ("read", "read1", "readinto", "readline", "readable")
        writing = ("writable", "write", "seek", "seekable", "tell", "truncate", "sync")
        for name in (*reading, *writing, "_dealloc_warn"):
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
        self._is_closed = True
        if self._closes_stream:
            self._stream.close()
        else:
            self._stream._aborts_for_failing_block()

    def __exit__(self, kind: object, *details: object) -> None:
        if kind is not None or self._closes_stream:
            self._stream.__exit__(kind, *details)
        self._is_closed = True

    def commit(self) -> None:
        self._stream.__exit__(None)
        for each in self._held:
            each.commit()

    def discard(self) -> None:
        self._stream.abort()
        for each in self._held:
            each.discard()

    def __del__(self) -> None:
        """`io` would close here. The stream decides instead, once it is dropped too."""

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
        """End the compressed data, and leave it to the file's own drop whether to publish."""
        if hasattr(self, "_compressor") and not self._file._stream.closed:
            self._compressor.close()


class ViewTextWriter(io.TextIOWrapper):
    def __del__(self) -> None:
        """`io` would close here, and so publish a file that was never finished."""
