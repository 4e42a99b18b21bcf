"""The clock of the Env that `simulate` yields."""

from collections.abc import Callable
from typing import Any

from tfenv import _cancellation
from tfenv._timer_thread import TimerThread
from tfenv.clock import NANOS_PER_SECOND, SystemClock
from tfenv.errors import FailedPreconditionError
from tfenv.testing import _endpoint_threads
from tfenv.testing._fake_clock import FakeClock
from tfenv.testing._sim.core import real
from tfenv.testing._sim.core.active import active, current_scheduler
from tfenv.testing._sim.core.hosting import Place
from tfenv.testing._sim.core.scheduler import Scheduler
from tfenv.testing._sim.core.steps import UNKNOWN, WRITES, Action, Wait
from tfenv.testing._sim.stand_ins import threads

__tracebackhide__ = True

_system_call_at = SystemClock.call_at


class SimulatedClock(FakeClock):  # type: ignore[misc]  # FakeClock is final only to users.
    """A FakeClock whose time is the scheduler's. Timers run on tfenv's real timer thread."""

    _place: Place | None = None  # The timers run on this host.

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._time = scheduler.time
        self._timer_thread: TimerThread | None = None  # Few runs need timers, so this comes late.
        scheduler.clock = scheduler.clock or self

    def now_nanos(self) -> int:
        self._take_time()
        return self._time.wall_nanos()

    def monotonic_nanos(self) -> int:
        self._take_time()
        return self._time.monotonic_nanos

    def sleep_nanos(self, nanos: int) -> None:
        if _endpoint_threads.is_current():  # The client cannot yield, so the others run late.
            self._time.jump_to(self._time.monotonic_nanos + nanos)
            return
        if current_scheduler() is None and active.scheduler is self._scheduler:
            real.time.sleep(nanos / NANOS_PER_SECOND)  # Outside threads keep real time.
            return
        scheduler, deadline_nanos = self._scheduler_to("sleep"), self._time.monotonic_nanos + nanos
        if not _cancellation.is_possible():
            scheduler.wait(Wait(Action.SLEEP, None, deadline_nanos))
            return
        is_cancelled = False

        def wake() -> None:
            nonlocal is_cancelled
            is_cancelled = True
            scheduler.wake_one(wake)

        with _cancellation.ended_by(wake):
            if not is_cancelled:
                scheduler.wait(Wait(Action.SLEEP, wake, deadline_nanos))

    def call_at(self, deadline_nanos: int, callback: Callable[[], None]) -> Callable[[], None]:
        scheduler = self._scheduler_to("set a timer")

        def call() -> None:
            task = self._scheduler_to("run a timer").running
            try:
                if not scheduler.ending:
                    callback()
            except BaseException as error:  # The timer thread would only log the error.
                threads.report_failure(scheduler, task, error)

        self._timer_thread = self._timer_thread or TimerThread(self.monotonic_nanos)
        if scheduler.running.starts_on is self._place:
            return self._timer_thread.call_at(deadline_nanos, call)
        with threads.starting_on(scheduler.running, self._place):
            return self._timer_thread.call_at(deadline_nanos, call)

    def wait_idle(self) -> None:
        self._scheduler_to("call wait_idle").wait(Wait(Action.IDLE, UNKNOWN))

    def _advance_nanos(self, nanos: int) -> None:
        self._scheduler_to("advance time")
        if nanos:
            self.sleep_nanos(nanos)
        self.wait_idle()

    def _step_wall_nanos(self, nanos: int) -> None:
        if scheduler := current_scheduler():
            scheduler.touch(UNKNOWN, WRITES)  # Any thread may read the time.
        self._time.step_wall(nanos)

    def _wait_for_sleepers(self, count: int) -> None:
        self.wait_idle()
        waits = [task.wait for task in self._scheduler.tasks.values()]
        asleep = sum(wait is not None and wait.action is Action.SLEEP for wait in waits)
        if asleep < count:
            raise FailedPreconditionError(
                f"all other threads are blocked, and only {asleep} of {count} are asleep"
            )

    def _note_request(self) -> None:
        # No stand-in sees what a request touches, so a search must take it for anything.
        self._scheduler.touch(UNKNOWN, WRITES)

    def _take_time(self) -> None:
        if current_scheduler() is self._scheduler:
            self._time.note_reading()
            if self._scheduler.jitter_nanos:
                self._scheduler.take_time()

    def _scheduler_to(self, purpose: str) -> Scheduler:
        if current_scheduler() is not self._scheduler:
            raise FailedPreconditionError(
                f"cannot {purpose} here: this clock belongs to a simulation that has ended, or"
                " that did not start this thread"
            )
        return self._scheduler


def system_call_at(clock: SystemClock, deadline_nanos: int, callback: Callable[[], None]) -> Any:
    """Stand in for the timers of a real Env, whose one thread must outlive the block."""
    scheduler = current_scheduler()
    if scheduler is None or scheduler.clock is None:
        return _system_call_at(clock, deadline_nanos, callback)
    host = scheduler.running.host
    return (host.clock if host else scheduler.clock).call_at(deadline_nanos, callback)
