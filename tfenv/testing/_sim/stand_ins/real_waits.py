"""Waits for what is not simulated. Their timeouts are real, and the other threads go on."""

import select
from collections.abc import Callable, Collection
from typing import Any

from tfenv.testing._sim.core import real
from tfenv.testing._sim.core.active import current_scheduler
from tfenv.testing._sim.core.scheduler import Scheduler
from tfenv.testing._sim.core.steps import UNKNOWN, WRITES, Action, Wait

__tracebackhide__ = True

READABLE, WRITABLE = select.POLLIN, select.POLLOUT


def wait(
    scheduler: Scheduler,
    has_happened: Callable[[], object],
    seconds: float | None = None,
    descriptors: Collection[int] = (),
) -> bool:
    """Return False if the time ran out. The wait is on `descriptors`, if there are any."""
    end = None if seconds is None else real.time.monotonic() + seconds

    def is_over() -> bool:
        return bool(has_happened()) or (end is not None and real.time.monotonic() >= end)

    is_inside = descriptors and all(
        scheduler.network.is_inside(d) is not False for d in descriptors
    )
    is_outside = end is not None or not is_inside
    action = Action.SOCKET if descriptors else Action.OUTSIDE
    while not scheduler.unsimulated(is_over):
        scheduler.wait(Wait(action, None, None, is_over, lambda: descriptors, is_outside))
        scheduler.touch(UNKNOWN, WRITES)
    return bool(scheduler.unsimulated(has_happened))


def timed(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Make a call that may block for the outside, and have the clock keep pace with it."""
    # Whether an import runs a program must not decide what the clock reads.
    if (scheduler := current_scheduler()) is None or scheduler.running.no_preempt_depth:
        return function(*args, **kwargs)
    offset_nanos = scheduler.time.monotonic_nanos - real.time.monotonic_ns()
    try:
        return function(*args, **kwargs)
    finally:
        if current_scheduler() is scheduler and not scheduler.ending:
            scheduler.time.jump_to(real.time.monotonic_ns() + offset_nanos, keeps_pace=True)


def is_ready(descriptor: int, events: int, seconds: float | None = 0) -> bool:
    if descriptor < 0:
        return False  # As on Linux, a close by another thread does not end the wait.
    poller = select.poll()
    real.Poll.register(poller, descriptor, events)
    return bool(real.Poll.poll(poller, None if seconds is None else min(seconds * 1000, 2**31 - 1)))
