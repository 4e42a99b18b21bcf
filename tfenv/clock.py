"""Time: the `Clock` interface, the system's clock, and the slot that holds the default one."""

from __future__ import annotations

import datetime
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from datetime import timedelta
from types import BuiltinFunctionType
from typing import final

from tfenv import _cancellation
from tfenv._fork import call_after_fork
from tfenv._timer_thread import TimerThread
from tfenv.errors import InvalidArgumentError

NANOS_PER_SECOND = 1_000_000_000
_LONGEST_SLEEP_NANOS = 10**18  # `time.sleep` overflows at about nine times this length.

Duration = float | timedelta


class Clock(ABC):
    """A source of wall time, monotonic time and waits. Every method is thread-safe.

    A clock that runs at the speed of real time needs only the two readings. Any other also
    overrides `sleep_nanos` and `call_at`.
    """

    @abstractmethod
    def now_nanos(self) -> int:
        """Return nanoseconds since the Unix epoch. They may step either way."""

    @abstractmethod
    def monotonic_nanos(self) -> int:
        """Return nanoseconds since an arbitrary origin. They never go back."""

    def sleep_nanos(self, nanos: int) -> None:
        """Return once monotonic time has moved on by `nanos`, which is positive."""
        pause = _cancellation.sleep if _cancellation.is_possible() else time.sleep
        for left_nanos in range(nanos, 0, -_LONGEST_SLEEP_NANOS):
            pause(min(left_nanos, _LONGEST_SLEEP_NANOS) / NANOS_PER_SECOND)

    def call_at(self, deadline_nanos: int, callback: Callable[[], None]) -> Callable[[], None]:
        """Call `callback` once, when monotonic time reaches the deadline, and never from here.

        Callbacks run one at a time, in deadline order. Return a function that cancels the call
        and releases `callback`; it does nothing once the call has begun.

        By default one daemon thread makes the calls of the whole process, and logs their
        exceptions. A forked child starts with none pending.
        """
        remaining_nanos = deadline_nanos - self.monotonic_nanos()
        return SYSTEM_CLOCK.call_at(SYSTEM_CLOCK.monotonic_nanos() + remaining_nanos, callback)


@final
class SystemClock(Clock):
    """The machine's clock. Wall time follows freezegun, and monotonic time does not."""

    def now_nanos(self) -> int:
        read = time.time_ns
        if type(read) is BuiltinFunctionType or getattr(read, "__module__", "") != "freezegun.api":
            return read()
        # freezegun's `time_ns` is inexact, and gives real time near the top of a thread's stack.
        return signed_nanos(datetime.datetime.utcnow() - datetime.datetime(1970, 1, 1))

    def monotonic_nanos(self) -> int:
        return time.clock_gettime_ns(time.CLOCK_MONOTONIC)

    def call_at(self, deadline_nanos: int, callback: Callable[[], None]) -> Callable[[], None]:
        return _system_timers.call_at(deadline_nanos, callback)

    def __reduce__(self) -> str:
        return "SYSTEM_CLOCK"


SYSTEM_CLOCK = SystemClock()
_system_timers = TimerThread(SYSTEM_CLOCK.monotonic_nanos)
call_after_fork(TimerThread.reset, _system_timers)


@final
class ClockSlot:
    """Holds the default Env's clock, for parts that sit below Env."""

    __slots__ = ("clock",)

    def __init__(self, clock: Clock) -> None:
        self.clock = clock


default_slot = ClockSlot(SYSTEM_CLOCK)


def signed_nanos(duration: Duration, what: str = "duration") -> int:
    """Round a finite duration of either sign to the nearest nanosecond."""
    if isinstance(duration, timedelta):
        return duration // timedelta(microseconds=1) * 1000
    try:
        finite = math.isfinite(duration)
    except (TypeError, OverflowError):
        finite = False
    if not finite:
        raise InvalidArgumentError(
            f"{what} must be a finite number of seconds or a timedelta, not {duration!r}"
        )
    # Scaling only the fraction keeps large values, such as epoch times, exact.
    whole = int(duration)
    return whole * NANOS_PER_SECOND + round(float(duration - whole) * NANOS_PER_SECOND)


def to_nanos(duration: Duration, what: str = "duration") -> int:
    """Round a finite, non-negative duration to the nearest nanosecond."""
    nanos = signed_nanos(duration, what)
    if nanos < 0:
        raise InvalidArgumentError(f"{what} must not be negative, but is {duration!r}")
    return nanos


def to_nanos_or_inf(duration: Duration, what: str) -> float:
    """Do as `to_nanos`, but let `math.inf`, which means no limit, through."""
    return math.inf if duration == math.inf else to_nanos(duration, what)


def sleep(clock: Clock, duration: Duration) -> None:
    """Sleep on `clock`; a time of zero or less returns at once."""
    nanos = signed_nanos(duration, "the time to sleep")
    if nanos > 0:
        clock.sleep_nanos(nanos)
