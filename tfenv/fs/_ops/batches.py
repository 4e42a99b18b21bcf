"""Running the many small jobs of one call side by side."""

from __future__ import annotations

import contextlib
import functools
import queue
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, Generic, NamedTuple, Protocol, Self, TypeVar

from tfenv import _cancellation
from tfenv._cancellation import Cancellation, Cancelled
from tfenv.threads import ThreadOptions, ThreadPool

T = TypeVar("T")
R = TypeVar("R")


class UnderWay(Protocol):
    """A request that has been sent, and that no thread waits for yet."""

    @property
    def first_attempt(self) -> Future[Any]: ...

    def result(self) -> Any:
        """Wait for the answer, with any retries."""

    def patience(self) -> float:
        """Say for how many more seconds it may be left unwatched."""


class Begun(NamedTuple, Generic[T]):
    """Work whose first request is on its way. `finish` waits for that, and does the rest.

    Only `finish` watches for a silent server, so call it once the request's patience is over.
    """

    request: UnderWay
    finish: Callable[[], T]

    def has_succeeded(self) -> bool:
        attempt = self.request.first_attempt
        return attempt.done() and not attempt.cancelled() and not attempt.exception()


class Batch:
    """Runs jobs on up to `threads` workers, for the length of a `with` block on one thread.

    A job's exception is raised on that thread. If the block raises, as after Ctrl-C, the jobs are
    cancelled and waited for. With one thread, each job runs at once on the caller's.
    """

    def __init__(self, threads: int, options: ThreadOptions) -> None:
        self._threads = threads
        self._options = options
        self._pool: ThreadPool | None = None
        self._share_of: dict[Cancellation, float] = {}
        self._waiting: dict[Cancellation, tuple[Begun[Any], Callable[[Any], object]]] = {}
        self._calls: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()

    def start(self, job: Callable[[], T], then: Callable[[T], object], share: float = 0) -> None:
        """Start `job` when there is room, and later give its result to `then` on this thread.

        The shares of the jobs under way add up to at most 1, which bounds what they hold.
        """
        if self._threads == 1:
            _cancellation.check()
            then(job())
            return
        self.wait_for_room(share)
        self._share_of[own := Cancellation()] = share
        self._submit(own, job, then)

    def wait_for_room(self, share: float) -> None:
        while self._share_of and (
            not self._calls.empty()
            or len(self._share_of) >= self._threads
            or sum(self._share_of.values()) + share > 1
        ):
            self._take_call()
        _cancellation.check()

    def take_over(self, begun: Begun[T], then: Callable[[T], object], share: float) -> None:
        """Do as `start` does, for work that was begun when there was room.

        It is finished on this thread once its request has succeeded, and on a worker if that fails
        or is slow.
        """
        self._share_of[own := Cancellation()] = share
        self._waiting[own] = begun, then
        end_wait = functools.partial(self._end_wait, own)
        begun.request.first_attempt.add_done_callback(lambda _: self._calls.put(end_wait))

    def _end_wait(self, own: Cancellation | None) -> None:
        if own and own in self._waiting:
            begun, then = self._waiting.pop(own)
            if begun.has_succeeded():
                del self._share_of[own]
                then(begun.finish())
            else:
                self._submit(own, begun.finish, then)

    def _submit(self, own: Cancellation, job: Callable[[], T], then: Callable[[T], object]) -> None:
        self._pool = self._pool or ThreadPool(self._threads, name="tfenv-io", options=self._options)
        self._pool.submit(self._run, own, job, then)

    def call_back(self, call: Callable[[], object]) -> None:
        """From a job, have `call` made on the thread of the block."""
        if self._threads == 1:
            call()
        else:
            self._calls.put(call)

    def _run(self, own: Cancellation, job: Callable[[], T], then: Callable[[T], object]) -> None:
        def finish(outcome: Callable[[], object]) -> None:
            del self._share_of[own]
            outcome()

        outcome: Callable[[], object]
        try:
            outcome = functools.partial(then, own.run(job))
        except Cancelled:
            return
        except BaseException as error:
            outcome = functools.partial(_raise, error)
        self._calls.put(functools.partial(finish, outcome))

    def _take_call(self) -> None:
        oldest = next(iter(self._waiting), None)
        seconds = oldest and self._waiting[oldest][0].request.patience()
        call: Callable[[], object] = functools.partial(self._end_wait, oldest)
        if seconds is None or seconds > 0:
            with (
                _cancellation.ended_by(lambda: self._calls.put(int)),
                contextlib.suppress(queue.Empty),
            ):
                call = self._calls.get(timeout=seconds)
        call()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *details: object) -> None:
        try:
            while kind is None and self._share_of:
                self._take_call()
        finally:
            for cancellation in self._share_of:
                cancellation.cancel()
            while self._waiting:
                self._waiting.popitem()[1][0].request.first_attempt.cancel()
            if self._pool:
                self._pool.shutdown()
            with contextlib.suppress(queue.Empty):  # The calls that are left refer to this batch.
                while self._calls.get_nowait() is not None:
                    pass


def _raise(error: BaseException) -> None:
    raise error


class NewBatch(Protocol):
    def __call__(self, most_threads: int = ...) -> Batch:
        """Make a batch with as many threads as suit the Env, and no more than this."""


def map_side_by_side(work: Callable[[T], R], items: Sequence[T], new_batch: NewBatch) -> list[R]:
    """Return each item's result, in order. The first exception cancels the rest."""
    results: dict[int, R] = {}
    with new_batch(len(items)) as batch:
        for number, item in enumerate(items):
            keep = functools.partial(results.__setitem__, number)
            batch.start(functools.partial(work, item), keep)
    return [results[number] for number in range(len(items))]
