"""Requests on fsspec's event loop: each is watched for silence, and retried by itself."""

from __future__ import annotations

import asyncio
import collections
import concurrent.futures
import contextlib
import functools
import io
import socket
import sys
import weakref
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator
from typing import IO, Any, Generic, NamedTuple, TypeVar

import aiohttp
import fsspec.asyn

from tfenv.clock import NANOS_PER_SECOND, SYSTEM_CLOCK
from tfenv.errors import DeadlineExceededError, OpError, UnavailableError
from tfenv.fs._files.finalizers import this_thread
from tfenv.fs._fsspec.client import PerProcess, refuse_if_finalizing, translate_local, translating
from tfenv.fs._retrier import current_retrier

T = TypeVar("T")

_RECEIVE_BYTES = 1 << 20
_UNSENT_BYTES = 1 << 17
# A Python built on old headers, as conda's is, lacks this constant although Linux has it.
_TCP_NOTSENT_LOWAT = getattr(socket, "TCP_NOTSENT_LOWAT", 25 if sys.platform == "linux" else None)

# Clients close through `weakref.finalize`, which registers an exit hook on its first use. If that
# use came from an exit handler, they would close after their loop had stopped, so it comes here.
weakref.finalize(sys, int).detach()


class Activity:
    """When a request last showed a sign of life, in real time."""

    def __init__(self) -> None:
        self.note()

    def note(self) -> None:
        self._last_nanos = SYSTEM_CLOCK.monotonic_nanos()

    def silent_seconds(self) -> float:
        return (SYSTEM_CLOCK.monotonic_nanos() - self._last_nanos) / NANOS_PER_SECOND


# A `Send` makes one attempt at a request, through the fsspec filesystem that it is given.
Send = Callable[[Any, Activity], Coroutine[Any, Any, T]]


class Body(io.BytesIO):
    """A request's body, which counts as activity while the connection takes it."""

    def __init__(self, data: bytes, activity: Activity) -> None:
        super().__init__(data)
        self._data = data
        self._activity = activity

    def read(self, size: int | None = -1, /) -> bytes:
        self._activity.note()
        return super().read(size)

    def getbuffer(self) -> memoryview:
        return memoryview(self._data)  # `BytesIO` would copy all, for aiohttp to read a length.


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
    sink: IO[bytes], read: Callable[[int], Awaitable[bytes]], activity: Activity
) -> None:
    while chunk := await read(_RECEIVE_BYTES):
        sink.write(chunk)
        activity.note()


async def receive(read: Callable[[int], Awaitable[bytes]], activity: Activity) -> bytes:
    sink = io.BytesIO()
    await receive_into(sink, read, activity)
    return sink.getvalue()


def translate_aiohttp(error: Exception) -> OpError:
    lost = aiohttp.ClientConnectionError | aiohttp.ClientPayloadError | aiohttp.ClientResponseError
    lasting = aiohttp.ClientSSLError | aiohttp.TooManyRedirects
    if isinstance(error, lost) and not isinstance(error, lasting):
        return UnavailableError(f"{type(error).__name__}: {error}")
    return translate_local(error)


class _LastingExecutor(concurrent.futures.ThreadPoolExecutor):
    """Works on after the main thread has ended, when Python shuts every pool down."""

    def submit(
        self, fn: Callable[..., T], /, *args: Any, **kwargs: Any
    ) -> concurrent.futures.Future[T]:
        with contextlib.suppress(RuntimeError):
            return super().submit(fn, *args, **kwargs)
        future = concurrent.futures.Future[T]()
        try:
            future.set_result(fn(*args, **kwargs))
        except Exception as error:
            future.set_exception(error)
        return future


@functools.cache
def _prepare(loop: asyncio.AbstractEventLoop) -> None:
    # Clients look up host names and load certificates in the loop's executor.
    loop.set_default_executor(_LastingExecutor(thread_name_prefix="asyncio"))
    loop.call_soon_threadsafe(setattr, this_thread, "holds_up_requests", True)


class Requests(NamedTuple):
    """Sends requests through one asynchronous fsspec filesystem."""

    client: PerProcess[Any]
    classify: Callable[[Exception], OpError]
    unused: object = None  # Pickles from release 1.0 have a third field.

    def start(self, send: Send[T], *, work_seconds: float = 0) -> Request[T]:
        """Begin a request. `work_seconds` is extra silence allowed for work on the server."""
        return Request(self, send, work_seconds)

    def run(self, send: Send[T]) -> T:
        return self.start(send).result()

    def overlap(self, requests: Iterable[Request[T]], window: int) -> Iterator[Request[T]]:
        """Yield lazily started requests in order, with up to `window` of them under way."""
        under_way: collections.deque[Request[T]] = collections.deque()
        try:
            for request in requests:
                under_way.append(request)
                if len(under_way) == window:
                    yield under_way.popleft()
            while under_way:
                yield under_way.popleft()
        finally:
            for request in under_way:
                request.cancel()

    def clean_up(self, send: Send[Any]) -> None:
        """Send a request that tidies up after a failure, briefly, and ignore its own errors."""
        retrier = current_retrier()
        brief = retrier._replace(deadline_nanos=retrier.deadline_nanos // 4)
        with contextlib.suppress(OpError):
            brief.call(self.start(send).attempt)


class Request(Generic[T]):
    """A request whose first attempt is under way. Retries run in `result`, on the caller."""

    def __init__(self, requests: Requests, send: Send[T], work_seconds: float) -> None:
        self._requests = requests
        self._send = send
        self._retrier = current_retrier()
        self._stall_seconds = self._retrier.stall_seconds + work_seconds
        self.attempts = 0
        self._future: concurrent.futures.Future[T] | None = self._begin()

    def _begin(self) -> concurrent.futures.Future[T]:
        refuse_if_finalizing()
        with translating(self._requests.classify):
            _prepare(fsspec.asyn.get_loop())
            fs = self._requests.client.get()
        self.attempts += 1
        self._activity = Activity()
        return asyncio.run_coroutine_threadsafe(self._send(fs, self._activity), fs.loop)

    def attempt(self) -> T:
        future, self._future = self._future or self._begin(), None
        try:
            while not future.done():
                left = self._stall_seconds - self._activity.silent_seconds()
                if left <= 0:
                    reason = f"The server was silent for {self._stall_seconds:.3g} s"
                    raise DeadlineExceededError(reason)
                with contextlib.suppress(TimeoutError):
                    future.exception(left)
        finally:
            future.cancel()
        with translating(self._requests.classify):
            return future.result()

    def result(self) -> T:
        return self._retrier.call(self.attempt, ends_stalls=True)

    def cancel(self) -> None:
        if self._future is not None:
            self._future.cancel()
