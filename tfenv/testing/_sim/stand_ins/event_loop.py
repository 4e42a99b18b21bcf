"""Stand-ins for the one place where an asyncio loop blocks, and the one way to wake it."""

import functools
from typing import Any

from tfenv.testing._sim.core import real
from tfenv.testing._sim.core.scheduler import current_scheduler
from tfenv.testing._sim.core.steps import UNKNOWN, WRITES, Action, Wait
from tfenv.testing._sim.stand_ins.callers import find_caller

__tracebackhide__ = True


def select(selector: object, timeout: float | None = None) -> Any:
    scheduler = current_scheduler()
    # Other users of a selector, such as subprocess, mean to wait for something real.
    if scheduler is None or find_caller().f_globals.get("__name__") != "asyncio.base_events":
        return real.Selector.select(selector, timeout)
    poll = functools.partial(real.Selector.select, selector, 0)
    # A poll reads sockets, to which any thread may have written without a step.
    scheduler.switch(Action.CALL, UNKNOWN, WRITES)
    if events := poll():
        return events
    if timeout is None or timeout > 0:
        deadline_nanos = None if timeout is None else scheduler.time.deadline_after(timeout)
        scheduler.wait(Wait(Action.EVENT_LOOP, selector, WRITES, deadline_nanos, poll))
        scheduler.touch(UNKNOWN, WRITES)
    return poll()


def write_to_self(loop: Any) -> None:
    """Wake the loop for `call_soon_threadsafe` at once, not when all other threads wait."""
    real.EventLoop._write_to_self(loop)
    if scheduler := current_scheduler():
        scheduler.wake_one(loop._selector, WRITES)
        scheduler.switch(Action.RELEASE, loop._selector, WRITES)
