"""A clock that freezegun drives."""

from __future__ import annotations

import copy
import datetime
import functools
from collections.abc import Callable
from typing import Any, final

from tfenv.clock import Clock, signed_nanos
from tfenv.errors import InvalidArgumentError
from tfenv.testing._fake_clock import FakeClock

_EPOCH = datetime.datetime(1970, 1, 1)


@final
class FreezegunClock(Clock):
    """A clock over what `freezegun.freeze_time` yields. Every thread sees the same time.

    Monotonic time counts only forward moves. A `tick` or `move_to` that goes forward runs the
    timers that fall due, as `FakeClock.advance` does, with the frozen time at each one's deadline.
    `sleep` ticks on the thread that made the clock; on any other, it waits for ticks.

    With `tick=True` both readings also run on in real time, but a timer that falls due that way
    waits for the next `tick`, `move_to` or `sleep`.

    ```python
    with freeze_time("2030-01-01") as frozen:
        env = Env(clock=FreezegunClock(frozen))
        env.schedule_after(60, lambda: print("due"))
        frozen.tick(60)
    ```
    """

    def __init__(self, frozen: Any) -> None:
        if not (hasattr(frozen, "time_to_freeze") and hasattr(frozen, "move_to")):
            raise InvalidArgumentError(
                "FreezegunClock needs what `with freeze_time(...) as frozen` yields, not a"
                f" {type(frozen).__name__}"
            )
        self._frozen = frozen
        # Clocks over one freeze share their timers, so that those fire in one order.
        self._follower: _Follower = vars(frozen).get("_tfenv_follower") or _Follower(frozen)

    def now_nanos(self) -> int:
        return signed_nanos(self._frozen() - _EPOCH)

    def monotonic_nanos(self) -> int:
        return self._follower.caught_up().monotonic_nanos()

    def sleep_nanos(self, nanos: int) -> None:
        self._follower.caught_up().sleep_nanos(nanos)

    def call_at(self, deadline_nanos: int, callback: Callable[[], None]) -> Callable[[], None]:
        return self._follower.caught_up().call_at(deadline_nanos, callback)


class _Follower:
    """Turns moves of the frozen time into moves of a FakeClock, which then sets the frozen time."""

    def __init__(self, frozen: Any) -> None:
        self._frozen = frozen
        self._runs_by_itself = type(frozen).__name__ == "TickingDateTimeFactory"
        self._scratch = copy.copy(frozen)
        self._clock = FakeClock(self._peek() - _EPOCH)
        self._clock._on_move = self._set_frozen_time
        # freezegun does not announce a move, so the two methods that make one are wrapped.
        frozen.tick = functools.partial(self._move, "tick")
        frozen.move_to = functools.partial(self._move, "move_to")
        frozen._tfenv_follower = self

    def caught_up(self) -> FakeClock:
        """Return the FakeClock, moved on by whatever time has passed by itself."""
        clock = self._clock
        if self._runs_by_itself:
            with clock._changed:
                passed_nanos = signed_nanos(self._peek() - _EPOCH) - clock.now_nanos()
                clock._move_to(clock.monotonic_nanos() + passed_nanos)
        return clock

    def _peek(self) -> Any:
        # This avoids calling a freeze that stands still, since `auto_tick_seconds` would move it.
        return self._frozen() if self._runs_by_itself else self._frozen.time_to_freeze

    def _move(self, method: str, *args: object, **kwargs: object) -> object:
        clock = self.caught_up()
        # The move is tried on a copy of the freeze, since timers must see the times between first.
        scratch = copy.copy(self._scratch)
        start = scratch.time_to_freeze = self._frozen.time_to_freeze
        scratch.step_width = getattr(self._frozen, "step_width", None)
        result = getattr(scratch, method)(*args, **kwargs)
        distance = scratch.time_to_freeze - start
        if distance < datetime.timedelta(0):
            clock.step_wall_clock(distance)
        else:
            clock.advance(distance)
        return result and self._frozen.time_to_freeze

    def _set_frozen_time(self) -> None:
        moment = _EPOCH + datetime.timedelta(microseconds=self._clock.now_nanos() // 1000)
        if self._runs_by_itself:
            type(self._frozen).move_to(self._frozen, moment)
        else:
            self._frozen.time_to_freeze = moment
