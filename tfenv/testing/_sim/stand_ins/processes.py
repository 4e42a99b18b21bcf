"""Notices child processes, which are not simulated but may talk to a socket that is."""

import functools
import os
from collections.abc import Callable
from typing import Any

from tfenv.testing._sim.core.active import active, current_scheduler
from tfenv.testing._sim.stand_ins.callers import hold_off_preemption

__tracebackhide__ = True


def noticed(start: Callable[..., Any]) -> Callable[..., Any]:
    """Make a stand-in for a method that starts a process."""

    @functools.wraps(start)
    def stand_in(*args: Any, **kwargs: Any) -> Any:
        _before_a_process_starts()
        return start(*args, **kwargs)

    return stand_in


def _before_a_process_starts() -> None:
    if scheduler := current_scheduler():
        scheduler.unsimulated(scheduler.outside.before_a_process_starts)


def _before_fork() -> None:
    _before_a_process_starts()
    hold_off_preemption(1)


def _after_fork_in_child() -> None:
    """Put a forked child on real time, since the other threads do not exist there."""
    active.scheduler = None


# Fork hooks cannot be removed, so they are added once, and do nothing outside a simulation.
os.register_at_fork(
    before=_before_fork,
    after_in_parent=functools.partial(hold_off_preemption, -1),
    after_in_child=_after_fork_in_child,
)
