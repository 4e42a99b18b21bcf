"""Keeps an asyncio loop's time from jumping when the loop passes into a block, or out of one."""

import time
import weakref
from _thread import get_ident
from typing import Any

from tfenv.testing._sim.core import real
from tfenv.testing._sim.core.active import current_scheduler
from tfenv.testing._sim.core.virtual_time import VirtualTime


class LoopClock:
    """A loop's own `time`, which stays with it after the block. None stands for real time."""

    def __init__(self, loop: Any, source: VirtualTime | None) -> None:
        self._loop = weakref.ref(loop)
        self.source = source
        self.offset_seconds = 0.0

    def __call__(self) -> float:
        scheduler = current_scheduler()
        source = scheduler.time if scheduler else None
        if source is not self.source and (loop := self._loop()):
            now, reading = _read(self.source) + self.offset_seconds, _read(source)
            if loop._thread_id not in (None, get_ident()):
                return now  # The thread that runs the loop decides which clock it keeps.
            # With no timer to keep, it is better to agree with `time.monotonic`.
            may_jump = reading >= now and all(timer.cancelled() for timer in loop._scheduled)
            self.source, self.offset_seconds = source, 0.0 if may_jump else now - reading
        return time.monotonic() + self.offset_seconds


def init_loop(loop: Any) -> None:
    real.BaseLoop.__init__(loop)
    if (scheduler := current_scheduler()) and type(loop).time is loop_time:
        loop.time = LoopClock(loop, scheduler.time)


def loop_time(loop: Any) -> Any:
    """Only a loop that has kept real time so far, or has a `time` of its own, gets here."""
    if current_scheduler() is None or type(loop).time is not loop_time:
        return real.BaseLoop.time(loop)
    clock = LoopClock(loop, None)
    vars(loop).setdefault("time", clock)
    return clock()


def seconds_of(loop: Any, virtual: VirtualTime) -> float:
    """Return the time of a simulated loop, with no chance for jitter to move it."""
    clock = vars(loop).get("time")
    return virtual.monotonic_seconds() + (clock.offset_seconds if type(clock) is LoopClock else 0)


def _read(source: VirtualTime | None) -> float:
    return source.monotonic_seconds() if source else float(real.time.monotonic())
