"""The time that simulated threads see."""

import math

from tfenv.clock import NANOS_PER_SECOND
from tfenv.testing._fake_clock import MONOTONIC_ORIGIN_NANOS
from tfenv.testing._sim.core import real
from tfenv.testing._sim.core.file_times import FileTimes

_MOST_EXTRA_SECONDS = 1e-6
_NANOS_PER_READING = 1000  # This is the least that a `datetime` shows.


class VirtualTime:
    """Monotonic and wall time in whole nanoseconds. The scheduler and slow requests move it."""

    def __init__(self, now_nanos: int, origin_nanos: int = MONOTONIC_ORIGIN_NANOS) -> None:
        self.monotonic_nanos = self._origin_nanos = origin_nanos
        self.wall_offset_nanos = now_nanos - origin_nanos
        self._extra_seconds = self._extra_wall_seconds = self._absorbed_seconds = 0.0
        # A test that was written for real time expects `end - start >= 0.1` after a wait of 0.1,
        # and a clock that never reads the same twice.
        self.imitates_real_time = False
        self.files = FileTimes(now_nanos)

    def wall_nanos(self) -> int:
        return self.monotonic_nanos + self.wall_offset_nanos

    def wall_seconds(self) -> float:
        return self.wall_nanos() / NANOS_PER_SECOND + self._extra_wall_seconds

    def monotonic_seconds(self) -> float:
        return self.monotonic_nanos / NANOS_PER_SECOND + self._extra_seconds

    def elapsed_seconds(self) -> float:
        return (self.monotonic_nanos - self._origin_nanos) / NANOS_PER_SECOND

    def start_at_the_real_time(self) -> None:
        """Call this once the block is set up, which can take long enough to matter."""
        now_nanos = real.time.time_ns() // _NANOS_PER_READING * _NANOS_PER_READING
        self.wall_offset_nanos = now_nanos - self.monotonic_nanos
        self.files = FileTimes(now_nanos)

    def note_reading(self) -> None:
        if self.imitates_real_time:
            self.monotonic_nanos += _NANOS_PER_READING

    def step_wall(self, nanos: int) -> None:
        self.wall_offset_nanos += nanos
        self.files.end_span(self.wall_nanos())

    def jump_to(self, monotonic_nanos: int, *, keeps_pace: bool = False) -> None:
        """With `keeps_pace`, as much real time has just been spent on waiting for the outside."""
        nanos = max(monotonic_nanos - self.monotonic_nanos, 0)
        seconds = nanos / NANOS_PER_SECOND
        start, wall_start = self.monotonic_seconds(), self.wall_seconds()
        self.monotonic_nanos += nanos
        if nanos:
            self.files.end_span(self.wall_nanos(), nanos if keeps_pace else 0)
        self._absorbed_seconds = min(self._extra_seconds, seconds)
        self._extra_seconds -= self._absorbed_seconds
        if self.imitates_real_time:
            self._extra_wall_seconds = 0.0
            self._extra_seconds += _shortfall(start, self.monotonic_seconds(), seconds)
            self._extra_wall_seconds = _shortfall(wall_start, self.wall_seconds(), seconds)

    def deadline_after(self, seconds: float) -> int:
        """Return the deadline of a wait, which is now if there is nothing to wait for."""
        whole = int(seconds)  # Scaling only the fraction keeps long waits exact.
        nanos = whole * NANOS_PER_SECOND
        if seconds == whole:
            return self.monotonic_nanos + nanos
        fraction = (seconds - whole) * NANOS_PER_SECOND
        # A timeout is often the difference of two readings, and has their rounding error. That
        # grows with the clock, and must not make a test depend on how long earlier ones slept.
        error_seconds = 2 * math.ulp(self.monotonic_nanos / NANOS_PER_SECOND + seconds)
        error_seconds += self._absorbed_seconds
        if abs(round(fraction, -3) - fraction) <= error_seconds * NANOS_PER_SECOND:
            fraction = round(fraction, -3)
        nanos += round(fraction)
        if nanos == 0 and seconds > 0:
            # A loop such as Queue.get's has woken on time, and float rounding tells it that a
            # trace of its timeout remains. Adding that to the float reading alone ends the
            # loop and keeps the timeout at the same instant as other events.
            if self._extra_seconds + seconds < _MOST_EXTRA_SECONDS:
                self._extra_seconds += seconds
            else:
                nanos = math.ceil(seconds * NANOS_PER_SECOND)
        return self.monotonic_nanos + nanos


def _shortfall(start: float, end: float, seconds: float) -> float:
    """Return what `end` lacks, by rounding, of being `seconds` after `start`."""
    unit = math.ulp(end)
    return max(math.ceil((seconds - (end - start)) / unit), 0) * unit
