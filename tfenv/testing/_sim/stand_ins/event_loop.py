"""Stand-ins for the one place where an asyncio loop blocks, and the one way to wake it."""

from __future__ import annotations

import selectors
import sys
from typing import Any

from tfenv.testing._sim.core import real
from tfenv.testing._sim.core.scheduler import current_task
from tfenv.testing._sim.core.task import Action, Wait

__tracebackhide__ = True


def select(selector: selectors.BaseSelector, timeout: float | None = None) -> Any:
    task = current_task()
    # Other users of a selector, such as subprocess, mean to wait for something real.
    if task is None or sys._getframe(1).f_globals.get("__name__") != "asyncio.base_events":
        return real.Selector.select(selector, timeout)
    scheduler = task.scheduler

    def poll() -> Any:
        return real.Selector.select(selector, 0)

    scheduler.switch(task, Action.CALL)
    if events := poll():
        return events
    if timeout is None or timeout > 0:
        deadline_nanos = None if timeout is None else scheduler.time.deadline_after(timeout)
        scheduler.wait(task, Wait(Action.EVENT_LOOP, selector, deadline_nanos, poll))
    return poll()


def write_to_self(loop: Any) -> None:
    """Wake the loop for `call_soon_threadsafe` at once, not when all other threads wait."""
    real.EventLoop._write_to_self(loop)
    if task := current_task():
        task.scheduler.wake_one(task, loop._selector)
        task.scheduler.switch(task, Action.RELEASE)
