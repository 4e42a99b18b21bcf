"""The time that simulated threads see."""

import math

from tfenv.clock import NANOS_PER_SECOND
from tfenv.testing._fake_clock import MONOTONIC_ORIGIN_NANOS


class VirtualTime:
    """Monotonic and wall time in whole nanoseconds. Only the scheduler moves monotonic time."""

    def __init__(self, now_nanos: int, origin_nanos: int = MONOTONIC_ORIGIN_NANOS) -> None:
        self.monotonic_nanos = self._origin_nanos = origin_nanos
        self.wall_offset_nanos = now_nanos - origin_nanos
        self._extra_seconds = 0.0

    def wall_nanos(self) -> int:
        return self.monotonic_nanos + self.wall_offset_nanos

    def wall_seconds(self) -> float:
        return self.wall_nanos() / NANOS_PER_SECOND

    def monotonic_seconds(self) -> float:
        return self.monotonic_nanos / NANOS_PER_SECOND + self._extra_seconds

    def elapsed_seconds(self) -> float:
        return (self.monotonic_nanos - self._origin_nanos) / NANOS_PER_SECOND

    def jump_to(self, monotonic_nanos: int) -> None:
        self.monotonic_nanos = monotonic_nanos
        self._extra_seconds = 0.0

    def deadline_after(self, seconds: float) -> int:
        """Return the deadline of a wait, which is now if there is nothing to wait for."""
        whole = int(seconds)  # Scaling only the fraction keeps long waits exact.
        nanos = whole * NANOS_PER_SECOND
        if seconds == whole:
            return self.monotonic_nanos + nanos
        fraction = round((seconds - whole) * NANOS_PER_SECOND)
        # A timeout is often the difference of two readings, and has their rounding error. That
        # grows with the clock, and must not make a test depend on how long earlier ones slept.
        error_seconds = 2 * math.ulp(self.monotonic_nanos / NANOS_PER_SECOND + seconds)
        if abs(round(fraction, -3) - fraction) <= error_seconds * NANOS_PER_SECOND:
            fraction = round(fraction, -3)
        nanos += fraction
        if nanos == 0 and seconds > 0:
            # A loop such as Queue.get's has woken on time, and float rounding tells it that a
            # fraction of a nanosecond remains. Adding that to the float reading alone ends the
            # loop and keeps the timeout at the same instant as other events.
            if self._extra_seconds + seconds < max(1e-9, 2 * error_seconds):
                self._extra_seconds += seconds
            else:
                nanos = math.ceil(seconds * NANOS_PER_SECOND)
        return self.monotonic_nanos + nanos
