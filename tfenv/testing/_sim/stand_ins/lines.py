"""Preemption between the lines of the user's code."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from tfenv.testing import _source
from tfenv.testing._sim.core.scheduler import Scheduler, current_scheduler
from tfenv.testing._sim.core.steps import UNKNOWN, WRITES, Action

__tracebackhide__ = True


def call(scheduler: Scheduler, function: Callable[..., object], *args: object) -> object:
    """Call `function`, with a switch point before each line if this run asks for that."""
    if not scheduler.preempts_lines:
        return function(*args)
    # A thread has only one trace function, so coverage's is put aside during the call.
    previous = sys.gettrace()
    sys.settrace(_on_call)
    try:
        return function(*args)
    finally:
        sys.settrace(previous)


def _on_call(frame: FrameType, event: str, argument: object) -> Any:
    return _on_line if _source.runs_users_code(frame) else None


def _on_line(frame: FrameType, event: str, argument: object) -> Any:
    if event == "line" and (scheduler := current_scheduler()):
        scheduler.switch(Action.LINE, UNKNOWN, WRITES)
    return _on_line
