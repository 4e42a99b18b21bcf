"""Keeps what trio remembers in its modules from passing between a run and the rest of the process.

It has a pool of idle threads, which the end of a run would leave dead, and it shuffles its tasks.
A trio loop may also outlast the run, as that of a module's fixture does.
"""

import math
import random
import sys
from types import FrameType
from typing import Any

from tfenv.testing import _source
from tfenv.testing._sim.core import real
from tfenv.testing._sim.core.scheduler import Scheduler

_POOL, _LOOP = "trio._core._thread_cache", "trio._core._run"

State = dict[tuple[str, str], object]


def set_aside(seed: int, scheduler: Scheduler) -> State:
    """Give trio, if it is loaded, new state for one run, and return what it had."""
    if _LOOP not in sys.modules:
        return {}
    _shift_clock(real.time.perf_counter() - scheduler.time.monotonic_seconds())
    if runner := _runner():
        # The loop wakes itself through this socket, which is no way out of the block.
        scheduler.network.add(runner.entry_queue.wakeup.wakeup_sock)
    order = {(_LOOP, "_r"): random.Random(seed), (_LOOP, "_ALLOW_DETERMINISTIC_SCHEDULING"): True}
    return _swap(order | _new_pool())


def put_back(earlier: State, scheduler: Scheduler) -> None:
    if _LOOP in sys.modules:
        _shift_clock(scheduler.time.monotonic_seconds() - real.time.perf_counter())
        _swap(earlier or _new_pool())  # The run itself may have imported trio.


def waits_for_ever(caller: FrameType, seconds: float | None) -> bool:
    """Tell whether a timeout is only the day after which trio wakes when it has no deadline."""
    if seconds is None or seconds != getattr(sys.modules.get(_LOOP), "_MAX_TIMEOUT", None):
        return False
    for frame in _source.stack(caller):
        if frame.f_globals.get("__name__") == _LOOP:
            # A guest loop waits on another thread, which has the runner only in this frame.
            runner: Any = _runner() or frame.f_locals["self"].runner
            return math.isinf(runner.deadlines.next_deadline())
    return False


def cancel_tasks() -> bool:
    """End the calling thread's `trio.run` from inside, and return False if that cannot be done.

    An exception from its wait would leave its tasks to the collector, and the thread unable to run
    trio again.
    """
    runner = _runner() if _LOOP in sys.modules else None
    if runner is None or runner.is_guest or runner.system_nursery is None:
        return False
    scope = runner.system_nursery.cancel_scope
    was_cancelled = scope.cancel_called
    scope.cancel()
    return not was_cancelled


def _runner() -> Any:
    return getattr(sys.modules[_LOOP].GLOBAL_RUN_CONTEXT, "runner", None)


def _shift_clock(seconds: float) -> None:
    if (runner := _runner()) and type(runner.clock) is sys.modules[_LOOP].SystemClock:
        object.__setattr__(runner.clock, "offset", runner.clock.offset + seconds)


def _new_pool() -> State:
    kind: Any = getattr(sys.modules.get(_POOL), "ThreadCache", None)
    return {(_POOL, "THREAD_CACHE"): kind()} if kind else {}


def _swap(values: State) -> State:
    earlier = {(module, name): vars(sys.modules[module]).get(name) for module, name in values}
    for (module, name), value in values.items():
        setattr(sys.modules[module], name, value)
    return earlier
