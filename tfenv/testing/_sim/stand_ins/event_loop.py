"""Stand-ins for a turn of an asyncio loop, the one place where it blocks, and its wake-up."""

import asyncio
import functools
import heapq
import math
import weakref
from typing import Any

from tfenv.errors import UnimplementedError
from tfenv.testing._sim.core import real
from tfenv.testing._sim.core.active import current_scheduler
from tfenv.testing._sim.core.scheduler import Scheduler
from tfenv.testing._sim.core.steps import UNKNOWN, WRITES, Action, Wait
from tfenv.testing._sim.failures import Released
from tfenv.testing._sim.stand_ins.callers import find_caller
from tfenv.testing._sim.stand_ins.loop_clock import seconds_of

__tracebackhide__ = True

# A timer that loses a tie waits for what the winner has set off, but for at most this many turns.
_MOST_TURNS_HELD_BACK = 20
_SAME_INSTANT_SECONDS = 1e-6
_END_OF_A_SLEEP = real.find("asyncio.futures", "_set_result_unless_cancelled")


class _Ties:
    """Lets the timers of one loop that are due together go in any order.

    To run them in another order within a turn is not enough. A task that sleeps needs more turns
    to act than a timeout does, so the timeout would always win.
    """

    def __init__(self, loop: Any) -> None:
        self._loop = weakref.ref(loop)
        self._turns_left = 0
        self._held_back: list[Any] = []

    @property
    def loop(self) -> Any:
        return self._loop()

    def settle(self, scheduler: Scheduler, has_waited: bool) -> None:
        """Choose, just before the loop takes the timers that are due from its heap."""
        loop = self.loop
        if self._turns_left > 1 and loop._ready:
            self._turns_left -= 1
            self._held_back = self._take_due(scheduler)
            return
        is_open, self._turns_left = has_waited or self._turns_left, 0
        if not (is_open and (count := self._count_tied(scheduler)) > 1):
            return
        if choice := scheduler.choose(Action.TIMERS, count + 1):
            self._held_back = self._take_due(scheduler)
            winner = self._held_back.pop(choice - 1)
            winner._scheduled = False
            loop._ready.append(winner)
            self._turns_left = _MOST_TURNS_HELD_BACK

    def put_back(self) -> None:
        while self._held_back:
            heapq.heappush(self.loop._scheduled, self._held_back.pop())

    def _count_tied(self, scheduler: Scheduler) -> int:
        heap, now = self.loop._scheduled, seconds_of(self.loop, scheduler.time)
        end = min(now, heap[0].when()) + _SAME_INSTANT_SECONDS if heap else now
        if not any(timer.when() < end for timer in heap[1:3]):
            return 0
        return sum(timer.when() < end and not timer.cancelled() for timer in heap)

    def _take_due(self, scheduler: Scheduler) -> list[Any]:
        heap, due = self.loop._scheduled, []
        end = seconds_of(self.loop, scheduler.time) + _SAME_INSTANT_SECONDS
        while heap and heap[0].when() < end:
            due.append(heapq.heappop(heap))
        return sorted(due, key=asyncio.Handle.cancelled)


_ties_by_selector: weakref.WeakKeyDictionary[object, _Ties] = weakref.WeakKeyDictionary()


def set_asyncgen_hooks(*args: Any, **kwargs: Any) -> None:
    """Refuse a loop that waits in C, as uvloop's does. Every loop calls this as it starts."""
    loop = getattr(kwargs.get("firstiter"), "__self__", None)
    is_foreign = isinstance(loop, asyncio.AbstractEventLoop) and not hasattr(loop, "_run_once")
    if is_foreign and current_scheduler():
        raise UnimplementedError(
            f"{type(loop).__module__}.{type(loop).__qualname__} keeps real time, and cannot be"
            " simulated; use asyncio's own event loop, or exempt the test with"
            " @pytest.mark.tfenv(simulate=False)"
        )
    real.set_asyncgen_hooks(*args, **kwargs)


def run_once(loop: Any) -> None:
    if current_scheduler() is None or not isinstance(loop._selector, real.Selector.cls):
        real.EventLoop._run_once(loop)
        return
    loop.time()  # A loop from before the block changes clocks here.
    # That loop took the real clock's, which is lost in rounding once months have passed.
    loop._clock_resolution = max(loop._clock_resolution, _SAME_INSTANT_SECONDS)
    if (ties := _ties_by_selector.get(loop._selector)) is None:
        ties = _ties_by_selector[loop._selector] = _Ties(loop)
    try:
        real.EventLoop._run_once(loop)
    finally:
        ties.put_back()


def run_callback(handle: Any) -> None:
    if scheduler := current_scheduler():
        if scheduler.jitter_nanos:
            scheduler.take_time()
        if scheduler.on_step and not scheduler.ending:
            owner = getattr(handle._callback, "__self__", None)
            if isinstance(owner, asyncio.Task):
                resumed = Wait(Action.RESUME, owner)
                scheduler.unsimulated(scheduler.on_step, scheduler, Action.RESUME, resumed)
    real.Handle._run(handle)


def select(selector: Any, timeout: float | None = None) -> Any:
    scheduler = current_scheduler()
    if scheduler is None or find_caller().f_globals.get("__name__") != "asyncio.base_events":
        return real.Selector.select(selector, timeout)
    if (ties := _ties_by_selector.get(selector)) is None:
        return real.Selector.select(selector, timeout)
    poll, loop = functools.partial(real.Selector.select, selector, 0), ties.loop
    timer = loop._scheduled[0] if loop._scheduled else None
    if timeout and timer and math.isinf(timer.when()):
        timeout = None  # The loop would wake once a day, and so hide a deadlock.
    deadline_nanos = None if timeout is None else scheduler.time.deadline_after(timeout)
    if timeout == 0:
        scheduler.poll(Action.EVENT_LOOP, _next_timer_nanos(scheduler, loop))
    else:
        scheduler.switch(Action.CALL)
    scheduler.touch(UNKNOWN, WRITES)  # Any thread may have written to a socket without a step.
    events = scheduler.unsimulated(poll)
    if has_waited := not events and timeout != 0:
        watched = functools.partial(_watched_by, loop)
        wait = Wait(Action.EVENT_LOOP, selector, deadline_nanos, poll, watched)
        wait.is_sleep = timer is not None and timer._callback is _END_OF_A_SLEEP
        try:
            scheduler.wait(wait)
        except Released:
            return []
        scheduler.touch(UNKNOWN, WRITES)
        events = scheduler.unsimulated(poll)
    elif events:
        scheduler.running.first_poll = None  # A loop that serves its sockets does real work.
    if scheduler.settings.is_exploration:
        ties.settle(scheduler, has_waited)
    return events


def call_soon_threadsafe(loop: Any, *args: Any, **kwargs: Any) -> Any:
    if (scheduler := current_scheduler()) and loop._thread_id is not None:
        scheduler.outside.threads.asks(loop)
    return real.BaseLoop.call_soon_threadsafe(loop, *args, **kwargs)


def write_to_self(loop: Any) -> None:
    """Wake the loop for `call_soon_threadsafe` at once, not when all other threads wait."""
    if (scheduler := current_scheduler()) is None:
        real.EventLoop._write_to_self(loop)
        return
    scheduler.unsimulated(real.EventLoop._write_to_self, loop)
    scheduler.wake_one(loop._selector)
    scheduler.switch(Action.RELEASE)


def _watched_by(loop: Any) -> list[int]:
    """Leave out the socket by which a loop wakes itself, even if that is older than the block."""
    return [each for each in loop._selector.get_map() if each != loop._ssock.fileno()]


def _next_timer_nanos(scheduler: Scheduler, loop: Any) -> int | None:
    if not loop._scheduled:
        return None
    seconds = loop._scheduled[0].when() - seconds_of(loop, scheduler.time)
    return scheduler.time.monotonic_nanos + round(min(max(seconds, 0), 86_400) * 1e9)
