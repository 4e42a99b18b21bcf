"""Signs of life in a request: the bytes that go out and come in, as they move."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import io
import socket
import sys
from collections.abc import AsyncIterable, Awaitable, Callable
from typing import IO, Any, TypeVar

import aiohttp

from tfenv._fork import first_use
from tfenv.clock import NANOS_PER_SECOND, SYSTEM_CLOCK
from tfenv.errors import OpError
from tfenv.fs._clients.client import translating
from tfenv.fs._log import logged_request

T = TypeVar("T")

_RECEIVE_BYTES = 1 << 20
_UNSENT_BYTES = 1 << 17
# A Python built on old headers, as conda's is, lacks this constant although Linux has it.
_TCP_NOTSENT_LOWAT = getattr(socket, "TCP_NOTSENT_LOWAT", 25 if sys.platform == "linux" else None)


class Line:
    """What the requests of one client share: its connections, and the last sign of life on any.

    `max_attempts` is a limit that the client's options put on the attempts at one request.
    """

    def __init__(self, connections: int = 100, max_attempts: int | None = None) -> None:
        self.turns = asyncio.Semaphore(connections or sys.maxsize)
        self.max_attempts = max_attempts
        self.last_nanos = 0

    @staticmethod
    def of(fs: Any) -> Line:
        """Return a client's line. One that has none gets aiohttp's default of connections."""
        line: Line = vars(fs).get("tfenv_line") or vars(fs).setdefault("tfenv_line", Line())
        return line


class Activity:
    """One attempt at a request, in real time. `bodies_sent` counts repeats by aiohttp too."""

    def __init__(self, line: Line, stall_seconds: float) -> None:
        self.stall_seconds = stall_seconds
        self._line = line
        self._last_nanos = SYSTEM_CLOCK.monotonic_nanos()
        self._is_waiting = True
        self.entry: logged_request | None = None
        self.bodies_sent = 0

    def describe(self, operation: str, path: str) -> None:
        """Say, for the log, what is sent next. The request before it, if any, has ended."""
        if self.entry:
            self.entry.end()
        self.entry = logged_request(operation, path)

    def note(self, byte_count: int = 0) -> None:
        self._last_nanos = self._line.last_nanos = SYSTEM_CLOCK.monotonic_nanos()
        if self.entry:
            self.entry.byte_count += byte_count

    def seconds_left(self) -> float:
        """Say how much longer the silence may last."""
        silent_nanos = SYSTEM_CLOCK.monotonic_nanos() - self._last_sign()
        return self.stall_seconds - silent_nanos / NANOS_PER_SECOND

    def _last_sign(self) -> int:
        # A wait for a connection is silence only if those who hold one hear nothing either.
        return max(self._last_nanos, self._line.last_nanos if self._is_waiting else 0)

    async def run(
        self,
        send: Callable[[Any, Activity], Awaitable[T]],
        fs: Any,
        classify: Callable[[Exception], OpError],
    ) -> T:
        await self._line.turns.acquire()
        try:
            self._last_nanos, self._is_waiting = self._last_sign(), False
            current_activity.set(self)
            with first_use(self._line), translating(classify):
                try:
                    result = await send(fs, self)
                except BaseException as error:
                    if self.entry:
                        self.entry.end(type(error))
                    raise
            if self.entry:
                self.entry.end()
            self.note()
            return result
        finally:
            self._line.turns.release()


# A client's own hooks find the activity here, since each attempt is a task of its own.
current_activity = contextvars.ContextVar[Activity]("activity")


class Body(aiohttp.Payload):
    """A request's body, which counts as activity while the connection takes it."""

    def __init__(self, data: bytes | memoryview | AsyncIterable[bytes], activity: Activity) -> None:
        super().__init__(data)
        self._activity = activity

    @property
    def size(self) -> int | None:
        return len(self._value) if isinstance(self._value, bytes | memoryview) else None

    def decode(self, encoding: str = "utf-8", errors: str = "strict") -> str:
        return bytes(self._value).decode(encoding, errors)

    async def write(self, writer: Any) -> None:
        self._activity.bodies_sent += 1
        if type(self._value) is bytes and len(self._value) <= _UNSENT_BYTES // 2:
            await writer.write(self._value)
            self._activity.note(len(self._value))
            return
        if writer.transport is not None:  # TLS would hold half a mebibyte, which drains unseen.
            writer.transport.set_write_buffer_limits(_UNSENT_BYTES // 2)
        if isinstance(self._value, bytes | memoryview):
            await self._write_piece(writer, self._value)
        else:
            async for piece in self._value:
                await self._write_piece(writer, piece)

    async def _write_piece(self, writer: Any, piece: bytes | memoryview) -> None:
        view = memoryview(piece)
        for start in range(0, len(view), _UNSENT_BYTES):
            await writer.write(part := view[start : start + _UNSENT_BYTES])
            self._activity.note(len(part))


def new_socket(address: tuple[Any, ...]) -> socket.socket:
    """Make a socket that holds little unsent data, so that a `Body` is read as it is sent.

    Otherwise megabytes drain unseen after the last read, and a slow link looks like silence.
    """
    connection = socket.socket(*address[:3])
    if _TCP_NOTSENT_LOWAT is not None:
        with contextlib.suppress(OSError):
            connection.setsockopt(socket.IPPROTO_TCP, _TCP_NOTSENT_LOWAT, _UNSENT_BYTES)
    return connection


async def receive_into(
    sink: IO[bytes],
    read: Callable[[int], Awaitable[bytes]],
    activity: Activity,
    at_most: int = sys.maxsize,
) -> None:
    activity.note()
    while at_most and (chunk := await read(min(_RECEIVE_BYTES, at_most))):
        sink.write(chunk)
        activity.note(len(chunk))
        at_most -= len(chunk)


async def receive(
    read: Callable[[int], Awaitable[bytes]],
    activity: Activity,
    at_most: int = sys.maxsize,
    *,
    length: int = 0,
) -> bytes:
    """Read a reply. Given its `length`, the room for it is made once."""
    sink = io.BytesIO(bytes(min(length, at_most)))
    await receive_into(sink, read, activity, at_most)
    sink.truncate()
    return sink.getvalue()
