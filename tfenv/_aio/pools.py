"""The threads behind a loop's awaited calls, which last only while it has some."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future
from typing import NamedTuple, TypeVar

from tfenv.errors import OpError
from tfenv.threads import ThreadOptions
from tfenv.threads._launch import Launcher
from tfenv.threads._workers import Workers, run_task

T = TypeVar("T")


class Queue(NamedTuple):
    """The calls of one loop that have an equal queue take turns on `threads` workers."""

    key: Hashable
    threads: int
    options: ThreadOptions


class _Pool:
    def __init__(self, queue: Queue) -> None:
        launcher = Launcher(queue.options)
        self._size = queue.threads
        self._workers = Workers(queue.threads, "tfenv-aio", launcher, None)
        self._starter = Workers(1, "tfenv-aio-starter", launcher, None)
        self.calls = 0

    def submit(self, work: Callable[[], T]) -> Future[T]:
        if self.calls == 1 or self._size == 1:
            return self._workers.submit(work, (), {}, bounded=False)
        # Starting a thread waits for the GIL, so a burst of calls would stall the loop.
        outcome: Future[T] = Future()
        self._starter.submit(self._pass_on, (outcome, work), {}, bounded=False)
        return outcome

    def _pass_on(self, outcome: Future[T], work: Callable[[], T]) -> None:
        task = outcome, (contextvars.copy_context(), work, (), dict[str, object]())
        try:
            self._workers.submit(run_task, task, {}, bounded=False)
        except OpError as error:
            if outcome.set_running_or_notify_cancel():
                outcome.set_exception(error)

    def dismiss_workers(self) -> None:
        self._starter.dismiss_idle_workers()
        self._workers.dismiss_idle_workers()


_pools: dict[tuple[int, Queue], _Pool] = {}


def forget(loop: asyncio.AbstractEventLoop) -> None:
    """Drop the pools of a loop that will never run again, since a new loop may get its id."""
    for key in [key for key in list(_pools) if key[0] == id(loop)]:
        del _pools[key]


@contextlib.contextmanager
def submitted(queue: Queue, work: Callable[[], T]) -> Iterator[Future[T]]:
    """Start `work` when a thread of the running loop's `queue` is free."""
    loop = asyncio.get_running_loop()
    key = id(loop), queue
    pool = _pools.get(key) or _pools.setdefault(key, _Pool(queue))

    def close_if_unused() -> None:
        if not pool.calls and _pools.get(key) is pool:
            _pools.pop(key).dismiss_workers()

    pool.calls += 1
    try:
        yield pool.submit(work)
    finally:
        pool.calls -= 1
        if loop.is_closed():
            close_if_unused()
        elif not pool.calls:  # A task that goes straight on to its next call keeps its thread.
            loop.call_soon(close_if_unused)
