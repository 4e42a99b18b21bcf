"""The time that simulated threads see."""

from tfenv.clock import NANOS_PER_SECOND
from tfenv.testing._fake_clock import MONOTONIC_ORIGIN_NANOS


class VirtualTime:
    """Monotonic and wall time in whole nanoseconds. Only the scheduler moves monotonic time."""

    def __init__(self, now_nanos: int) -> None:
        self.monotonic_nanos = MONOTONIC_ORIGIN_NANOS
        self.wall_offset_nanos = now_nanos - MONOTONIC_ORIGIN_NANOS
        self._extra_seconds = 0.0

    def wall_nanos(self) -> int:
        return self.monotonic_nanos + self.wall_offset_nanos

    def wall_seconds(self) -> float:
        return self.wall_nanos() / NANOS_PER_SECOND

    def monotonic_seconds(self) -> float:
        return self.monotonic_nanos / NANOS_PER_SECOND + self._extra_seconds

    def elapsed_seconds(self) -> float:
        return (self.monotonic_nanos - MONOTONIC_ORIGIN_NANOS) / NANOS_PER_SECOND

    def jump_to(self, monotonic_nanos: int) -> None:
        self.monotonic_nanos = monotonic_nanos
        self._extra_seconds = 0.0

    def deadline_after(self, seconds: float) -> int:
        """Return the deadline of a wait, which is now if there is nothing to wait for."""
        whole = int(seconds)  # Scaling only the fraction keeps long waits exact.
        nanos = whole * NANOS_PER_SECOND
        if seconds != whole:
            nanos += round((seconds - whole) * NANOS_PER_SECOND)
        if nanos == 0 and seconds > 0:
            # A loop such as Queue.get's has woken on time, and float rounding tells it that a
            # fraction of a nanosecond remains. Adding that to the float reading alone ends the
            # loop and keeps the timeout at the same instant as other events.
            if self._extra_seconds + seconds < 1e-9:
                self._extra_seconds += seconds
            else:
                nanos = 1
        return self.monotonic_nanos + nanos
