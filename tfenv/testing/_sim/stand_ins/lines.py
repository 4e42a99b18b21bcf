"""Preemption between the lines of the user's code, and inside them."""

import dis
import functools
import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

from tfenv.testing._sim import packages
from tfenv.testing._sim.core.active import current_scheduler
from tfenv.testing._sim.core.policy import TraceFunction
from tfenv.testing._sim.core.scheduler import Scheduler
from tfenv.testing._sim.core.steps import Action

__tracebackhide__ = True

# An instruction whose name has one of these parts may use an object that other threads share.
_SHARING = ("_ATTR", "_METHOD", "_SUBSCR", "_SLICE", "_GLOBAL", "_DEREF", "_NAME", "CONTAINS_OP")
_CALLING = ("CALL", "CALL_KW", "CALL_FUNCTION_EX", "FOR_ITER")


def call(scheduler: Scheduler, function: Callable[..., object], *args: object) -> object:
    """Call `function`, and trace it if this run switches at lines or observes them."""
    if scheduler.settings.preempt == "sync" and not scheduler.observer:
        return function(*args)
    # Python 3.12 sends no opcodes unless some frame has asked for them before tracing begins.
    sys._getframe().f_trace_opcodes = scheduler.settings.preempt == "opcodes"
    # A thread has only one trace function, so coverage's is put aside during the call.
    previous = sys.gettrace()
    sys.settrace(_on_call)
    try:
        return function(*args)
    finally:
        sys.settrace(previous)


def _on_call(frame: FrameType, event: str, argument: object) -> Any:
    if (scheduler := current_scheduler()) is None:
        return None
    preempt = scheduler.settings.preempt
    trace: TraceFunction | None
    if scheduler.spare_lines == 0:
        sys.settrace(None)
        return None
    trace = _switch if preempt != "sync" and packages.is_followed(frame) else None
    wants_opcodes = trace and preempt == "opcodes"
    if scheduler.observer:
        trace = scheduler.observer.trace(frame, trace)
    if wants_opcodes:
        frame.f_trace = trace  # From Python 3.13, the next line takes effect only after this one.
        frame.f_trace_opcodes = True
    return trace


def _switch(frame: FrameType, event: str, argument: object) -> Any:
    """Return None, so that the frame keeps the trace function that it has."""
    if event == "line":
        action = Action.LINE
    elif event == "opcode" and frame.f_lasti in _offsets_to_switch_at(frame.f_code):
        action = Action.OPCODE
    else:
        return
    if scheduler := current_scheduler():
        if scheduler.spare_lines is not None:
            if not scheduler.spare_lines or len(scheduler.tasks) == 1:
                return
            scheduler.spare_lines -= 1
            scheduler.steps -= not scheduler.running.no_preempt_depth
        task, place = scheduler.running, (frame.f_code.co_qualname, frame.f_lasti)
        if place not in task.visited:
            # A thread that reaches new code is not spinning, so its time slice begins afresh.
            task.visited.add(place)
            task.steps_in_a_row = 0
        scheduler.switch(action)


@functools.lru_cache(maxsize=4096)
def _offsets_to_switch_at(code: CodeType) -> frozenset[int]:
    offsets, start = set(), None
    for each in dis.get_instructions(code):
        # Python 3.11 reports an instruction at the first of its prefixes.
        start = each.offset if start is None else start
        if each.opname == "EXTENDED_ARG":
            continue
        is_item = each.opname == "BINARY_OP" and each.argrepr == "[]"
        if is_item or each.opname in _CALLING or any(part in each.opname for part in _SHARING):
            offsets.add(start if sys.version_info < (3, 12) else each.offset)
        start = None
    return frozenset(offsets)
