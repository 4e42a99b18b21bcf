"""Awaiting a blocking call on a worker thread, and stopping it when its task is cancelled."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Callable, Iterator
from concurrent.futures import Future
from typing import TypeVar, cast

from tfenv._aio.pools import Queue, submitted
from tfenv._cancellation import Cancellation, Cancelled

T = TypeVar("T")

# A cancelled task waits this long for its call, which may be stuck in the kernel or cleaning up.
_SECONDS_TO_STOP = 1


async def call(
    queue: Queue, work: Callable[[], T], *, must_finish: Callable[[], bool] = lambda: False
) -> T:
    """Return what `work` does. A cancelled task waits for it without limit if it `must_finish`."""
    loop, cancellation, ended = asyncio.get_running_loop(), Cancellation(), asyncio.Event()

    def run() -> T | None:
        with contextlib.suppress(Cancelled):  # Its traceback would keep the work's requests alive.
            return cancellation.run(work)
        return None

    def wake(_: Future[T | None]) -> None:
        with contextlib.suppress(RuntimeError):  # The loop may have been closed meanwhile.
            loop.call_soon_threadsafe(ended.set)

    with submitted(queue, run) as outcome:
        outcome.add_done_callback(wake)
        try:
            await ended.wait()
        except asyncio.CancelledError:
            cancellation.cancel()
            if not outcome.cancel():
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(None if must_finish() else _SECONDS_TO_STOP):
                        await ended.wait()
            raise
    try:
        return cast(T, outcome.result())
    finally:
        del outcome  # An error's traceback keeps this frame, which would form a cycle.


async def clean_up(queue: Queue, work: Callable[[], object], *, is_hurried: bool) -> None:
    """Do `work` to its end, even if this task is cancelled, or `is_hurried` and stops waiting."""
    with submitted(queue, work) as outcome, contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_SECONDS_TO_STOP if is_hurried else None):
            await asyncio.shield(asyncio.wrap_future(outcome))


async def iterate(
    queue: Queue, start: Callable[[], Iterator[T]], *, largest_batch: int
) -> AsyncGenerator[T, None]:
    """Yield what a blocking iterator does, fetched in batches that start at one item and grow."""
    items, size = await call(queue, start), 1
    batch: list[T] = []

    def fetch() -> bool:
        for item in items:
            batch.append(item)
            if len(batch) == size:
                return True
        return False

    has_more = True
    while has_more:
        failure = None
        try:
            has_more = await call(queue, fetch)
        except Exception as error:  # The items that came before it are given first.
            failure = error
        for item in batch:
            yield item
        if failure:
            raise failure
        batch.clear()
        size = min(2 * size, largest_batch)
