"""The retry policy: jittered back-off on a clock, inside a deadline."""

from __future__ import annotations

import contextvars
import random
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from tfenv._text import printable
from tfenv.clock import NANOS_PER_SECOND, Clock, Duration, default_slot, to_nanos
from tfenv.errors import (
    DeadlineExceededError,
    InvalidArgumentError,
    UnavailableError,
    redact,
)
from tfenv.fs._log import logger

T = TypeVar("T")

TRANSIENT = (UnavailableError, DeadlineExceededError)
DEFAULT_DEADLINE_SECONDS = 60
_FIRST_PAUSE_NANOS = NANOS_PER_SECOND // 10
_LONGEST_PAUSE_NANOS = 8 * NANOS_PER_SECOND
_LONGEST_STALL_SECONDS = 1_000_000  # Sockets and locks refuse a timeout that is much longer.


class Retrier(NamedTuple):
    """Repeats a call that failed for a passing reason. With no clock it follows the default."""

    clock: Clock | None
    deadline_nanos: int
    part_of: Retrier | None = None  # One bucket's policy is replaced along with its scheme's.

    def current(self) -> Retrier:
        """Return this, a backend's own policy, unless a wrapper has replaced it for this call."""
        replaced, chosen = _replacement.get()
        return chosen if chosen and replaced is (self.part_of or self) else self

    def call_in_place_of(self, own: Retrier, call: Callable[[], T]) -> T:
        """Make a call in which this policy replaces a backend's own, unless another has."""
        before = _replacement.get()
        token = _replacement.set(before if before[0] is own else (own, self))
        try:
            return call()
        finally:
            _replacement.reset(token)

    @property
    def stall_seconds(self) -> float:
        """How long a backend lets a request go without a sign of life."""
        return min(self.deadline_nanos / 4 / NANOS_PER_SECOND, _LONGEST_STALL_SECONDS)

    def call(
        self,
        attempt: Callable[[], T],
        *,
        ends_stalls: bool = False,
        max_attempts: int | None = None,
        subject: Callable[[], str] = str,
    ) -> T:
        """Call `attempt` until it succeeds, or another try might run past the deadline.

        `ends_stalls` says that an attempt gives up by itself after `stall_seconds` of silence.
        What was given up on further down, under this policy, is final, so retries never multiply.
        `subject` says what is being attempted, for the log.
        """
        clock = self.clock or default_slot.clock
        stall = self.deadline_nanos // 4
        first_start = start = clock.monotonic_nanos()
        attempts = 0
        while True:
            try:
                return attempt()
            except TRANSIENT as error:
                # No variable may keep the error, as that cycle would keep callers' files open.
                if any(getattr(e, "_given_up_by", None) is self for e in (error, error.__cause__)):
                    raise
                attempts += 1
                now = clock.monotonic_nanos()
                if ends_stalls and attempts == 1:
                    # An attempt that outlasted a stall was making progress, which does not count.
                    first_start = max(start, now - stall)
                pause = self._pause_nanos(attempts, seed=now ^ clock.now_nanos())
                pause = max(pause, error._reply.retry_after_seconds * NANOS_PER_SECOND)
                # The next attempt needs time to stall, and then time to clean up.
                needed = 2 * stall if ends_stalls else now - start
                is_late = now + pause + needed - first_start > self.deadline_nanos
                if is_late or attempts == max_attempts:
                    error._describe(f"{error.strerror} (attempts: {attempts})", error.filename)
                    error._given_up_by = self
                    raise
                logger.info(
                    "Attempt %d failed, and is repeated in %.2f s: %s",
                    attempts,
                    pause / NANOS_PER_SECOND,
                    printable(redact(f"{subject()}{error}")),
                )
                error.__traceback__ = None  # Whatever raised it may hold it in such a cycle too.
            clock.sleep_nanos(pause)
            start = clock.monotonic_nanos()

    def _pause_nanos(self, attempts: int, seed: int) -> int:
        longest = min(_LONGEST_PAUSE_NANOS, self.deadline_nanos // 8)
        ceiling = min(_FIRST_PAUSE_NANOS << min(attempts - 1, 16), longest)
        # The seed is the time, so clients differ and a fake clock repeats the pauses.
        return random.Random(seed).randint(ceiling // 2, ceiling) + 1


# This holds a backend's own policy, and the one that its outermost wrapper chose. It is no argument
# because users' wrappers, which know nothing of retries, may stand between the two.
_replacement = contextvars.ContextVar[tuple[Retrier | None, Retrier | None]](
    "retrier", default=(None, None)
)


def new_retrier(clock: Clock | None, deadline: Duration) -> Retrier:
    if not (deadline_nanos := to_nanos(deadline, "deadline")):
        raise InvalidArgumentError("deadline must be more than zero")
    return Retrier(clock, deadline_nanos)
