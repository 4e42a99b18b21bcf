"""Requests on fsspec's event loop: each is watched for silence, and retried by itself."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import functools
import sys
import weakref
from collections.abc import Callable, Coroutine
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
        with translating(self._requests.classify):
            shared_loop()
            fs = self._requests.client.get()
        self._line = Line.of(fs)
        self._activity = activity = Activity(self._line, self._stall_seconds)
        attempt = activity.run(functools.partial(self._send, fs, activity), self._requests.classify)
        return asyncio.run_coroutine_threadsafe(attempt, fs.loop)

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
            while not future.done():
                if (left := self._activity.seconds_left()) <= 0:
                    reason = f"The server was silent for {self._stall_seconds:.3g} s"
                    raise DeadlineExceededError(reason)
                with _cancellation.ended_by(future.cancel), contextlib.suppress(TimeoutError):
                    future.exception(left)
            return future.result()
        except OpError as error:
            is_answered = error._reply.status in _TURNED_AWAY or not isinstance(error, TRANSIENT)
            self.may_have_landed |= self._activity.bodies_sent > is_answered
            raise
        finally:
            if future:
                future.cancel()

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
