"""One-shot and periodic timers, over `Clock.call_at`."""

from __future__ import annotations

import contextvars
from collections.abc import Callable
from typing import final

from tfenv.clock import Clock, Duration, to_nanos
from tfenv.errors import InvalidArgumentError
from tfenv.threads._checks import check_not_async


@final
class Timer:
    """The handle that `Env.schedule_after` and `Env.schedule_every` return.

    Dropping it does not cancel the timer, and the process's exit does not wait for one.

    On the real clock, one daemon thread runs all of the process's timers, so a slow callback delays
    the others. That thread exists only while timers are pending, and takes no thread options. A
    forked child has none of its parent's timers, and may schedule its own.

    A callback's exception goes to the `tfenv` logger on the real clock. On a `FakeClock` it
    propagates from `advance`, and in the simulator it fails the block. A periodic timer goes on.
    """

    __slots__ = ("__weakref__", "_clock", "_deadline_nanos", "_disarm", "_pending", "_period_nanos")

    def __init__(
        self, clock: Clock, fn: Callable[[], object], delay_nanos: int, period_nanos: int
    ) -> None:
        check_not_async(fn)
        self._clock = clock
        self._period_nanos = period_nanos
        self._deadline_nanos = clock.monotonic_nanos() + delay_nanos
        context = contextvars.copy_context()
        # Popping this list claims the call with no lock, so a finalizer or forked child can cancel.
        self._pending: list[Callable[[], object]] = [lambda: context.run(fn)]
        self._arm()

    def cancel(self) -> bool:
        """Stop every call that has not begun, and return whether there was any to stop.

        A call that is under way is not waited for. Any thread may cancel, and so may the callback.
        """
        if self._take() is None:
            return False
        self._disarm()
        return True

    def _take(self) -> Callable[[], object] | None:
        try:
            return self._pending.pop()
        except IndexError:
            return None

    def _arm(self) -> None:
        self._disarm = self._clock.call_at(self._deadline_nanos, self._fire)
        if not self._pending:  # A `cancel` meanwhile could not reach the call that was just set.
            self._disarm()

    def _fire(self) -> None:
        if not self._period_nanos:
            if call := self._take():
                call()
            return
        try:
            for call in self._pending[:]:
                call()
        finally:
            if self._pending:
                late_nanos = self._clock.monotonic_nanos() - self._deadline_nanos
                periods = max(1, -(-late_nanos // self._period_nanos))
                self._deadline_nanos += periods * self._period_nanos
                self._arm()


def schedule_after(clock: Clock, delay: Duration, fn: Callable[[], object]) -> Timer:
    """Call `fn` once, when `delay` has passed on `clock`, in a copy of the caller's context."""
    return Timer(clock, fn, to_nanos(delay, "delay"), 0)


def schedule_every(clock: Clock, period: Duration, fn: Callable[[], object]) -> Timer:
    """Call `fn` at each multiple of `period` from now, skipping those that it misses."""
    period_nanos = to_nanos(period, "period")
    if not period_nanos:
        raise InvalidArgumentError(f"period must be at least a nanosecond, not {period!r}")
    return Timer(clock, fn, period_nanos, period_nanos)
