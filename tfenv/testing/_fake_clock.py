"""A clock that moves only when a test moves it."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import final

from tfenv import _cancellation
from tfenv._checks import whole_number
from tfenv._deadlines import Deadlines
from tfenv._fork import call_after_fork, freed_in_child
from tfenv.clock import NANOS_PER_SECOND, Clock, Duration, signed_nanos, to_nanos, to_nanos_or_inf
from tfenv.errors import DeadlineExceededError, FailedPreconditionError
from tfenv.testing import _endpoint_threads

# Monotonic time starts far from any likely wall time, so that code which mixes them fails at once.
MONOTONIC_ORIGIN_NANOS = 1_000_000 * NANOS_PER_SECOND


@final
class FakeClock(Clock):
    """A clock that starts `now` seconds after the Unix epoch and moves only when told to.

    `sleep` on the thread that made the clock advances it, as it does inside a call that this thread
    awaits and inside `asyncio.to_thread`. On any other thread it waits for the clock, and raises
    `DeadlineExceededError` if that stands still for `stall_timeout` real seconds, which may be
    `math.inf`. Every method is thread-safe.
    """

    def __init__(self, now: Duration = 0, *, stall_timeout: Duration = 10) -> None:
        self._monotonic_nanos = MONOTONIC_ORIGIN_NANOS
        self._wall_offset_nanos = signed_nanos(now, "now") - MONOTONIC_ORIGIN_NANOS
        self.stall_timeout = to_nanos_or_inf(stall_timeout, "stall_timeout") / NANOS_PER_SECOND
        self._owner = threading.current_thread()
        # This lock guards the time, sleepers and timers. It is reentrant, as finalizers may cancel.
        self._changed = freed_in_child(threading.Condition())
        self._sleeper_deadlines: list[int] = []
        self._timers: Deadlines[Callable[[], None]] = Deadlines()
        self._advancing = threading.Lock()
        self._advancer: threading.Thread | None = None
        self._is_running_a_timer = False
        self._on_move: Callable[[], None] = lambda: None  # The hook runs before sleepers wake.
        call_after_fork(FakeClock._forget_advancer, self)

    def _forget_advancer(self) -> None:
        if self._advancer is not threading.current_thread():
            self._advancing, self._advancer = threading.Lock(), None

    def __repr__(self) -> str:
        return f"FakeClock(now={self.now_nanos() / NANOS_PER_SECOND})"

    def now_nanos(self) -> int:
        return self._monotonic_nanos + self._wall_offset_nanos

    def monotonic_nanos(self) -> int:
        return self._monotonic_nanos

    def sleep_nanos(self, nanos: int) -> None:
        caller = _cancellation.calling_thread()
        # Only its name tells a worker of an event loop's own executor.
        is_awaited = _endpoint_threads.is_current() or caller.name.startswith("asyncio_")
        if is_awaited and self._is_running_a_timer:  # That timer may be the one that waits.
            self._move_to(self._monotonic_nanos + nanos)
        elif is_awaited or caller is self._owner or threading.current_thread() is self._advancer:
            self._advance_nanos(nanos)
        else:
            self._wait_for_clock(nanos)

    def call_at(self, deadline_nanos: int, callback: Callable[[], None]) -> Callable[[], None]:
        with self._changed:
            serial = self._timers.add(deadline_nanos, callback)
        return lambda: self._cancel(serial)

    def advance(self, seconds: Duration) -> None:
        """Pass time, and run the timers that fall due, in deadline order, on this thread.

        Each sees the clock at its deadline, unless an earlier one slept past it. If one raises, so
        does this, leaving the clock at that deadline and later timers pending.

        It does not wait for other threads. One that sleeps in a loop wakes once, and its next sleep
        counts from whatever the clock then says.
        """
        self._advance_nanos(to_nanos(seconds, "the time to advance"))

    def set_now_seconds(self, seconds: Duration) -> None:
        """Advance to a wall time, or, if it is in the past, step only the wall clock to it."""
        ahead_nanos = signed_nanos(seconds, "the time to set") - self.now_nanos()
        if ahead_nanos >= 0:
            self._advance_nanos(ahead_nanos)
        else:
            self._step_wall_nanos(ahead_nanos)

    def step_wall_clock(self, seconds: Duration) -> None:
        """Step the wall clock either way. Monotonic time, timers and sleepers do not notice."""
        self._step_wall_nanos(signed_nanos(seconds, "the step"))

    def wait_for_sleepers(self, count: int = 1) -> None:
        """Return once at least `count` other threads are asleep on this clock.

        A thread whose time has come does not count. Raise `DeadlineExceededError` if they are not
        there within `stall_timeout` real seconds.
        """
        self._wait_for_sleepers(whole_number(count, "count", at_least=0))

    def wait_idle(self) -> None:
        """Inside `simulate`, return once all other threads are blocked. No time passes.

        Outside it, raise `FailedPreconditionError`.
        """
        raise FailedPreconditionError(
            "wait_idle() works only inside simulate(), which can tell when a thread is blocked;"
            " outside it, use clock.wait_for_sleepers(n)"
        )

    def _note_request(self) -> None:
        """The S3 endpoint calls this before it answers, since the simulator needs to know."""

    def _advance_nanos(self, nanos: int) -> None:
        if self._advancer is threading.current_thread():
            # A timer's callback is sleeping. Callbacks never nest, so timers due now wait for it.
            self._move_to(self._monotonic_nanos + nanos)
            return
        with self._advancing:
            self._advancer = threading.current_thread()
            try:
                target_nanos = self._monotonic_nanos + nanos
                while timer := self._pop_timer_due_by(target_nanos):
                    deadline_nanos, callback = timer
                    self._move_to(deadline_nanos)
                    self._is_running_a_timer = True
                    callback()
                self._move_to(target_nanos)
            finally:
                self._advancer, self._is_running_a_timer = None, False

    def _move_to(self, monotonic_nanos: int) -> None:
        with self._changed:
            if monotonic_nanos > self._monotonic_nanos:
                self._monotonic_nanos = monotonic_nanos
                self._on_move()
                self._changed.notify_all()

    def _step_wall_nanos(self, nanos: int) -> None:
        with self._changed:
            self._wall_offset_nanos += nanos
            self._on_move()

    def _pop_timer_due_by(self, target_nanos: int) -> tuple[int, Callable[[], None]] | None:
        with self._changed:
            return self._timers.pop_due(target_nanos)

    def _cancel(self, serial: int) -> None:
        with self._changed:
            callback = self._timers.cancel(serial)
        del callback  # The callback is released outside the lock, as its finalizers may wait.

    def _wait_for_clock(self, nanos: int) -> None:
        is_cancelled = False

        def wake() -> None:
            nonlocal is_cancelled
            with self._changed:
                is_cancelled = True
                self._changed.notify_all()

        with _cancellation.ended_by(wake), self._changed:
            deadline_nanos = self._monotonic_nanos + nanos
            self._sleeper_deadlines.append(deadline_nanos)
            self._changed.notify_all()
            try:
                while not is_cancelled and (seen := self._monotonic_nanos) < deadline_nanos:
                    if not self._wait_until(lambda: is_cancelled or self._monotonic_nanos != seen):
                        raise DeadlineExceededError(
                            f"thread {threading.current_thread().name!r} is asleep on a fake clock"
                            f" that has stood still for {self.stall_timeout:g} real seconds; call"
                            " advance() from the test, or run the test inside simulate()"
                        )
            finally:
                self._sleeper_deadlines.remove(deadline_nanos)

    def _wait_until(self, condition: Callable[[], bool]) -> bool:
        return self._changed.wait_for(condition, min(self.stall_timeout, threading.TIMEOUT_MAX))

    def _wait_for_sleepers(self, count: int) -> None:
        def asleep() -> int:
            return sum(deadline > self._monotonic_nanos for deadline in self._sleeper_deadlines)

        with self._changed:
            if not self._wait_until(lambda: asleep() >= count):
                raise DeadlineExceededError(
                    f"only {asleep()} of {count} threads went to sleep on the fake clock within"
                    f" {self.stall_timeout:g} real seconds"
                )
