"""`env.aio.open`: one of `Env.open`'s streams, with awaitable calls."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import io
import operator
import os
import threading
import weakref
from collections.abc import Callable, Coroutine, Generator
from typing import TYPE_CHECKING, Any, AnyStr, Generic, Self, TypeVar, final, overload

from tfenv._aio import calls
from tfenv._aio.pools import Queue
from tfenv.errors import AbortedError
from tfenv.fs._ops.finalizers import report_lost_work

if TYPE_CHECKING:
    from typing_extensions import Buffer

    from tfenv.fs._files.annotations import Stream

T = TypeVar("T")

# A turn on a thread costs as much as copying a large part of this, so small calls share one.
_BLOCK_BYTES = 1 << 20
_FIRST_BLOCK_BYTES = 1 << 12
_GROWTH = 16


@final
class AsyncFile(Generic[AnyStr]):
    """An open file, whose calls are those of `Env.open`'s. Several tasks' calls take turns.

    `async with` closes it, or aborts it after an exception or a cancellation. One that is dropped
    is aborted too. A write's error may come from a later call, and from `close` at the latest.
    Once a call has been cancelled, every later one is `AbortedError`.
    """

    def __init__(
        self,
        stream: Stream[AnyStr],
        queue: Queue,
        *,
        newline: str | None,
        is_buffered: bool,
        is_staged: bool,
    ) -> None:
        self._stream: Any = stream
        self._queue = queue
        self._is_text = isinstance(stream, io.TextIOBase)
        self._is_writer = stream.writable()
        self._turn = asyncio.Lock()
        self._in_use = threading.Lock()  # A cancelled call may still be running on its thread.
        self._error: Exception | None = None
        self._is_closed = False
        self._unwritten: list[Any] = []
        self._room = self._most_unwritten = _BLOCK_BYTES if is_buffered and self._is_writer else 0
        # What was read ahead can be put back only by seeking, and split only at the usual ends.
        self._reads_ahead = (
            is_buffered
            and not self._is_writer
            and stream.seekable()
            and newline in (None, "", "\n")
        )
        self._newline = "" if newline == "" else "\n"
        self._hold(self._nothing, 0)
        self._next_block = 0
        # An abort keeps the bytes of a file that is written in place.
        self._end = functools.partial(_end, stream, [] if is_staged else self._unwritten)
        self._finalizer: weakref.finalize[..., Any] = weakref.finalize(
            self, _abandon, stream, self._end, os.getpid()
        )

    @property
    def name(self) -> str:
        """The file's path."""
        return str(self._stream.name)

    @property
    def closed(self) -> bool:
        """Whether it has been closed or aborted."""
        return self._is_closed

    async def read(self, size: int | None = -1) -> AnyStr:
        """Return `size` bytes or characters, and fewer only at the end. By default, the rest."""
        size = -1 if size is None else operator.index(size)
        async with self._turn:
            start: AnyStr = self._held.read(size)
            if self._held.tell() < self._held_length or len(start) == size > 0:
                return start
            return await self._read_on(start, self._stream.read, size)

    async def readline(self, size: int | None = -1) -> AnyStr:
        """Return the next line with its ending, or nothing at the end of the file."""
        size = -1 if size is None else operator.index(size)
        async with self._turn:
            start: AnyStr = self._held.readline(size)
            if self._held.tell() < self._held_length or len(start) == size > 0:
                return start
            if start[-1:] in (b"\n", "\n") or (start[-1:], self._newline) == ("\r", ""):
                return start
            return await self._read_on(start, self._stream.readline, size)

    @overload
    async def write(self: AsyncFile[bytes], data: Buffer) -> int: ...
    @overload
    async def write(self: AsyncFile[str], data: str) -> int: ...
    async def write(self, data: Any) -> int:
        """Write all of `data`, and return its length. The caller may then reuse its buffer."""
        if self._is_text and not isinstance(data, str):
            raise TypeError(f"write() argument must be str, not {type(data).__name__}")
        piece = data if self._is_text or type(data) is bytes else memoryview(data).tobytes()
        async with self._turn:
            if len(piece) < self._room:
                self._room -= len(piece)
                self._unwritten.append(piece)
            else:
                await self._on_a_thread(lambda: self._write_out(piece))
        return len(piece)

    async def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        """Move, and return the new position."""
        return int(await self._in_place(self._stream.seek, offset, whence))

    async def tell(self) -> int:
        """Return the position."""
        return int(await self._in_place(self._stream.tell))

    async def truncate(self, size: int | None = None) -> int:
        """Cut the file to `size`, or by default at the position."""
        return int(await self._in_place(self._stream.truncate, size))

    async def flush(self) -> None:
        """As `WritableFile.flush`."""
        await self._in_place(self._stream.flush)

    async def sync(self) -> None:
        """As `WritableFile.sync`."""
        await self._in_place(self._stream.sync)

    async def close(self) -> None:
        """Release the file, and publish what was written."""
        if not self._is_writer:
            await self.abort()
        elif self._error or not self._is_closed:
            try:
                await self._in_place(self._stream.close)
            except BaseException as error:
                await self._release(error)
                raise
            self._is_closed, self._room = True, 0
            self._finalizer.detach()

    async def abort(self) -> None:
        """Release the file and publish nothing more, as `WritableFile.abort` does."""
        await self._release(None)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        await (self.close() if error is None else self._release(error))

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> AnyStr:
        if line := await self.readline():
            return line
        raise StopAsyncIteration

    def __repr__(self) -> str:
        return f"<AsyncFile {self.name!r}>"

    @property
    def _nothing(self) -> Any:
        return "" if self._is_text else b""

    def _hold(self, block: Any, position: int) -> None:
        """Keep what was read ahead, which began at this position of the stream."""
        self._held: Any = io.StringIO(block, self._newline) if self._is_text else io.BytesIO(block)
        self._held_length, self._held_from = len(block), position

    async def _read_on(self, start: AnyStr, read: Callable[[int], AnyStr], size: int) -> AnyStr:
        """Finish a read that has used up what was held, and fetch the next block with it."""
        stream, left = self._stream, size - len(start) if size >= 0 else -1
        ahead = self._next_block if self._reads_ahead and left < _BLOCK_BYTES else 0
        self._next_block = min(max(_GROWTH * ahead, _FIRST_BLOCK_BYTES), _BLOCK_BYTES)

        def work() -> tuple[AnyStr, Any, int]:
            rest = read(left)
            if not ahead:
                return rest, self._nothing, 0
            position, block = stream.tell(), stream.read(ahead)
            while block[-1:] == "\r" and (more := stream.read(1)):  # This may be half an ending.
                block += more
            return rest, block, position

        try:
            rest, block, position = await self._on_a_thread(work)
        except Exception as error:
            if self._reads_ahead:  # The place in the file is lost, so no later read may succeed.
                self._fail(error)
            raise
        self._hold(block, position)
        return start + rest

    async def _in_place(self, call: Callable[..., T], *arguments: object) -> T:
        """Make a call that needs the stream to be where the caller thinks that it is."""

        def work(used: int, length: int, position: int) -> T:
            if used < length:
                self._stream.seek(position + (0 if self._is_text else used))
                self._stream.read(used if self._is_text else 0)
            return call(*arguments)

        async with self._turn:
            held = self._held.tell(), self._held_length, self._held_from
            self._hold(self._nothing, 0)
            self._next_block = 0
            return await self._on_a_thread(lambda: work(*held))

    async def _on_a_thread(self, work: Callable[[], T]) -> T:
        def run() -> T:
            with self._in_use:
                self._write_out()
                return work()

        if self._error:
            raise self._error
        try:
            return await calls.call(self._queue, run)
        except asyncio.CancelledError:
            self._fail(AbortedError("An earlier call was cancelled", filename=self.name))
            raise

    def _write_out(self, *more: Any) -> None:
        pieces = [*self._unwritten, *more]
        self._unwritten.clear()
        try:
            for piece in pieces:
                self._stream.write(piece)
        except Exception as error:
            if self._is_writer and not self._is_closed:  # The file would lack a piece.
                self._fail(error)
            raise
        self._room = 0 if self._error or self._is_closed else self._most_unwritten

    def _fail(self, error: Exception) -> None:
        self._error, self._room = self._error or error, 0
        self._hold(self._nothing, 0)

    async def _release(self, cause: BaseException | None) -> None:
        def work() -> None:
            with self._in_use:
                self._end()
                self._unwritten.clear()

        self._is_closed, self._room = True, 0
        self._hold(self._nothing, 0)
        if self._finalizer.detach():
            is_hurried = isinstance(cause, asyncio.CancelledError)
            await calls.clean_up(self._queue, work, is_hurried=is_hurried)


def _end(stream: Any, pieces: list[Any]) -> None:
    with contextlib.suppress(OSError, ValueError):
        for piece in pieces:
            stream.write(piece)
    getattr(stream, "abort", stream.close)()


def _abandon(stream: Any, end: Callable[[], None], owner_pid: int) -> None:
    if hasattr(stream, "abort") and os.getpid() == owner_pid:
        report_lost_work(f"<AsyncFile {stream.name!r}> was never closed, so it is aborted")
        try:  # The requests of an abort would hold up the loop.
            threading.Thread(target=end, name="tfenv-clean-up", daemon=False).start()
        except RuntimeError:  # Python is exiting.
            end()


@final
class Opening(Generic[AnyStr]):
    """What `aio.open` returns. Use it in `async with`, or await it and close the file yourself."""

    def __init__(self, start: Callable[[], Coroutine[Any, Any, AsyncFile[AnyStr]]]) -> None:
        self._start: Callable[[], Coroutine[Any, Any, AsyncFile[AnyStr]]] = start

    def __await__(self) -> Generator[Any, None, AsyncFile[AnyStr]]:
        return self._start().__await__()

    async def __aenter__(self) -> AsyncFile[AnyStr]:
        self._file: AsyncFile[AnyStr] = await self._start()
        return self._file

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        await self._file.__aexit__(kind, error, traceback)
