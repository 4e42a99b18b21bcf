"""Requests on fsspec's event loop: each is watched for silence, and retried by itself."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import functools
import sys
import weakref
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, Generic, NamedTuple, TypeVar

import aiohttp

from tfenv import _cancellation
from tfenv.errors import DeadlineExceededError, OpError, UnavailableError
from tfenv.fs._clients.activity import Activity, Line
from tfenv.fs._clients.client import (
    PerProcess,
    refuse_if_finalizing,
    shared_loop,
    translate_local,
    translating,
)
from tfenv.fs._retrier import TRANSIENT, Retrier

T = TypeVar("T")

# With these, a server says that it has not done what was asked.
_TURNED_AWAY = (408, 429, 503)

# Clients close through `weakref.finalize`, which registers an exit hook on its first use. If that
# use came from an exit handler, they would close after their loop had stopped, so it comes here.
weakref.finalize(sys, int).detach()


# A `Send` makes one attempt at a request, through the fsspec filesystem that it is given.
Send = Callable[[Any, Activity], Coroutine[Any, Any, T]]


def translate_aiohttp(error: Exception) -> OpError:
    lost = aiohttp.ClientConnectionError | aiohttp.ClientPayloadError | aiohttp.ClientResponseError
    lasting = aiohttp.ClientSSLError | aiohttp.TooManyRedirects
    if isinstance(error, lost) and not isinstance(error, lasting):
        return UnavailableError(f"{type(error).__name__}: {error}")
    return translate_local(error)


class Requests(NamedTuple):
    """Sends requests through one asynchronous fsspec filesystem."""

    client: PerProcess[Any]
    classify: Callable[[Exception], OpError]
    retrier: Retrier

    def start(self, send: Send[T], *, work_seconds: float = 0) -> Request[T]:
        """Begin a request. `work_seconds` is extra silence allowed for work on the server."""
        request = Request(self, send, work_seconds)
        request._future = request._begin()
        return request

    def run(self, send: Send[T]) -> T:
        return self.start(send).result()

    def clean_up(self, send: Send[Any]) -> None:
        """Send a request that tidies up after a failure, briefly, and ignore its own errors."""
        retrier = self.retrier.current()
        brief = retrier._replace(deadline_nanos=retrier.deadline_nanos // 4)
        with contextlib.suppress(OpError), _cancellation.shielded():
            brief.call(self.start(send).attempt)


class _Attempt(concurrent.futures.Future[T]):
    """A task on another thread's loop, in fewer steps than `asyncio.run_coroutine_threadsafe`."""

    _task: asyncio.Task[None] | None = None

    def __init__(self, loop: asyncio.AbstractEventLoop, work: Callable[[], Awaitable[T]]) -> None:
        super().__init__()
        self._loop = loop
        loop.call_soon_threadsafe(self._start, work)

    def _start(self, work: Callable[[], Awaitable[T]]) -> None:
        self._task = self._loop.create_task(self._run(work))

    async def _run(self, work: Callable[[], Awaitable[T]]) -> None:
        try:
            try:
                self.set_result(await work())
            except Exception as error:
                self.set_exception(error)
        except concurrent.futures.InvalidStateError:  # It was cancelled meanwhile.
            pass
        except BaseException:
            super().cancel()
            raise
        finally:
            self._task = None
            del self  # An error's traceback keeps this frame, which would then form a cycle.

    def cancel(self) -> bool:
        if (is_cancelled := super().cancel()) and not self._loop.is_closed():
            self._loop.call_soon_threadsafe(lambda: self._task and self._task.cancel())
        return is_cancelled


class Request(Generic[T]):
    """A request whose first attempt is under way. Retries run in `result`, on the caller.

    `may_have_landed` says that the server may have acted on an attempt before the last.
    """

    _future: concurrent.futures.Future[T] | None = None

    def __init__(self, requests: Requests, send: Send[T], work_seconds: float) -> None:
        self._requests = requests
        self._send = send
        self._retrier = requests.retrier.current()
        self._stall_seconds = self._retrier.stall_seconds + work_seconds
        self.may_have_landed = False

    def _begin(self) -> concurrent.futures.Future[T]:
        refuse_if_finalizing()
        _cancellation.check()
        client, classify, _ = self._requests
        with translating(classify):
            shared_loop()
            fs = client.get()
        self._line = Line.of(fs)
        self._activity = activity = Activity(self._line, self._stall_seconds)
        return _Attempt(fs.loop, functools.partial(activity.run, self._send, fs, classify))

    @property
    def first_attempt(self) -> concurrent.futures.Future[T]:
        """What a caller that must not block may wait for, before it asks for the `result`."""
        assert self._future
        return self._future

    def patience(self) -> float:
        """Say how much longer that caller may wait, which is a tenth of the silence allowed."""
        return self._activity.seconds_left() - 0.9 * self._stall_seconds

    def attempt(self) -> T:
        future, self._future = self._future, None
        try:
            future = future or self._begin()
            while True:
                left = self._activity.seconds_left()
                try:
                    with _cancellation.ended_by(future.cancel):
                        return future.result(max(left, 0))
                except TimeoutError:
                    if future.done():
                        return future.result()
                if left <= 0:
                    reason = f"The server was silent for {self._stall_seconds:.3g} s"
                    raise DeadlineExceededError(reason)
        except BaseException as error:
            if future:
                future.cancel()
            if isinstance(error, OpError):
                is_known = error._reply.status in _TURNED_AWAY or not isinstance(error, TRANSIENT)
                self.may_have_landed |= self._activity.bodies_sent > is_known
            raise
        finally:
            del future  # With its error it would form a cycle, which keeps callers' files open.

    def result(self) -> T:
        limit = self._line.max_attempts
        return self._retrier.call(
            self.attempt, ends_stalls=True, max_attempts=limit, subject=self._subject
        )

    def _subject(self) -> str:
        entry = self._activity.entry
        return f"{entry.operation} {entry.path!r}: " if entry else ""

    def cancel(self) -> None:
        if self._future is not None:
            self._future.cancel()

    def __del__(self) -> None:
        # Nobody watches a dropped request, so a silent server would hold its connection for ever.
        if not sys.is_finalizing():
            self.cancel()
