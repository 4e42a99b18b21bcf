"""Stand-ins for a turn of an asyncio loop, the one place where it blocks, and its wake-up."""

import asyncio
import functools
import heapq
import weakref
from collections.abc import Coroutine
from typing import Any

from tfenv.testing._sim.core import real
from tfenv.testing._sim.core.active import current_scheduler
from tfenv.testing._sim.core.scheduler import Scheduler
from tfenv.testing._sim.core.steps import UNKNOWN, WRITES, Action, Wait
from tfenv.testing._sim.stand_ins.callers import find_caller

__tracebackhide__ = True

# A timer that loses a tie waits for what the winner has set off, but for at most this many turns.
_MOST_TURNS_HELD_BACK = 20
_SAME_INSTANT_SECONDS = 1e-6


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
        heap, now = self.loop._scheduled, scheduler.time.monotonic_seconds()
        end = min(now, heap[0].when()) + _SAME_INSTANT_SECONDS if heap else now
        if not any(timer.when() < end for timer in heap[1:3]):
            return 0
        return sum(timer.when() < end and not timer.cancelled() for timer in heap)

    def _take_due(self, scheduler: Scheduler) -> list[Any]:
        heap, due = self.loop._scheduled, []
        while heap and heap[0].when() < scheduler.time.monotonic_seconds() + _SAME_INSTANT_SECONDS:
            due.append(heapq.heappop(heap))
        return sorted(due, key=asyncio.Handle.cancelled)


_ties_by_selector: weakref.WeakKeyDictionary[object, _Ties] = weakref.WeakKeyDictionary()


def run_strictly(coroutine: Coroutine[Any, Any, object]) -> object:
    """Do as `asyncio.run`, but raise what a callback or a forgotten task raised."""
    errors: list[BaseException] = []

    def on_error(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        if "exception" in context and ("handle" in context or "future" in context):
            errors.append(context["exception"])
            errors[-1].add_note(f"asyncio would only have logged this: {context['message']}")
        else:
            loop.default_exception_handler(context)

    def create_task(*arguments: Any, **keywords: Any) -> asyncio.Task[Any]:
        task: asyncio.Task[Any] = type(loop).create_task(loop, *arguments, **keywords)
        tasks[task] = None
        return task

    # asyncio tells of a task's exception only as the task is freed, and a service keeps its tasks.
    tasks: weakref.WeakKeyDictionary[Any, None] = weakref.WeakKeyDictionary()
    with asyncio.Runner() as runner:
        loop = runner.get_loop()
        loop.set_exception_handler(on_error)
        vars(loop)["create_task"] = create_task
        returned = runner.run(coroutine)
    for task in list(tasks):
        if task._log_traceback:
            message = "Task exception was never retrieved"
            on_error(loop, {"message": message, "exception": task.exception(), "future": task})
    if errors:
        raise errors[0]
    return returned


def run_once(loop: Any) -> None:
    if current_scheduler() is None or not isinstance(loop._selector, real.Selector.cls):
        real.EventLoop._run_once(loop)
        return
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


def select(selector: object, timeout: float | None = None) -> Any:
    scheduler = current_scheduler()
    if scheduler is None or find_caller().f_globals.get("__name__") != "asyncio.base_events":
        return real.Selector.select(selector, timeout)
    poll, ties = functools.partial(real.Selector.select, selector, 0), _ties_by_selector[selector]
    deadline_nanos = None if timeout is None else scheduler.time.deadline_after(timeout)
    if timeout == 0:
        scheduler.poll(Action.EVENT_LOOP, _next_timer_nanos(scheduler, ties.loop))
    else:
        scheduler.switch(Action.CALL)
    scheduler.touch(UNKNOWN, WRITES)  # Any thread may have written to a socket without a step.
    events = scheduler.unsimulated(poll)
    if has_waited := not events and timeout != 0:
        scheduler.wait(Wait(Action.EVENT_LOOP, selector, deadline_nanos, poll))
        scheduler.touch(UNKNOWN, WRITES)
        events = scheduler.unsimulated(poll)
    elif events:
        scheduler.running.first_poll = None  # A loop that serves its sockets does real work.
    if scheduler.settings.is_exploration:
        ties.settle(scheduler, has_waited)
    return events


def write_to_self(loop: Any) -> None:
    """Wake the loop for `call_soon_threadsafe` at once, not when all other threads wait."""
    if (scheduler := current_scheduler()) is None:
        real.EventLoop._write_to_self(loop)
        return
    scheduler.unsimulated(real.EventLoop._write_to_self, loop)
    scheduler.wake_one(loop._selector)
    scheduler.switch(Action.RELEASE)


def _next_timer_nanos(scheduler: Scheduler, loop: Any) -> int | None:
    if not loop._scheduled:
        return None
    seconds = loop._scheduled[0].when() - scheduler.time.monotonic_seconds()
    return scheduler.time.monotonic_nanos + round(min(max(seconds, 0), 86_400) * 1e9)
