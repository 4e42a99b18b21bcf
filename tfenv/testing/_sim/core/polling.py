"""Moves time when every thread that can run only polls.

A poll is a `sleep(0)`, or a wait with no time left. A thread that yields between real pieces of
work looks just the same, and must not see timeouts expire. So a thread counts as polling only after
many steps without a wait, and time then moves in ticks, since it may be watching the clock.

A loop around a lock does not even yield. It counts once it has used up half of the run's steps.
"""

from tfenv.clock import NANOS_PER_SECOND
from tfenv.testing._sim.core.outside import Outside
from tfenv.testing._sim.core.settings import Settings
from tfenv.testing._sim.core.steps import Action
from tfenv.testing._sim.core.task import Task
from tfenv.testing._sim.core.virtual_time import VirtualTime
from tfenv.testing._sim.core.waits import Waits

# This is enough where the polling is plain to see, and for threads to act on a deadline.
SHORT_PATIENCE_STEPS = 100
SHORT_BUSY_STEPS = 5000
_STEPS_PER_BUSY_TICK, _STEPS_AFTER_A_BUSY_DEADLINE = 10, 500
_FREE_READINGS, _READINGS_PER_TICK, _NANOS_PER_READING = 100_000, 1000, 1000
# A tick is a hundredth of the time spent polling so far, within these limits.
_SHORTEST_TICK_NANOS, _LONGEST_TICK_NANOS = 1000, 60 * NANOS_PER_SECOND


class Polling:
    def __init__(self, time: VirtualTime, outside: Outside, settings: Settings) -> None:
        self._time, self._outside = time, outside
        self._patience_steps = settings.patience_steps
        self._busy_steps = settings.busy_steps or settings.max_steps // 2
        self.busy_from_step = self._busy_steps
        self._busy_from_nanos = time.monotonic_nanos
        self.was_busy = False
        self._readings = self._step_of_readings = 0
        self._ticks = 0
        self._calm_from_step = 0
        self.lost_patience = False

    def nanos_of_a_reading(self, step: int) -> int:
        """Let a loop that only watches the clock see it move, at about the real pace."""
        self._readings = self._readings + 1 if step == self._step_of_readings else 1
        self._step_of_readings = step
        if self._readings < _FREE_READINGS:
            return 0
        self._readings -= _READINGS_PER_TICK
        self._step_of_readings += 1  # The tick itself is a step.
        return _READINGS_PER_TICK * _NANOS_PER_READING

    def on_rest(self, step: int) -> None:
        """Note that time has moved without the help of `on_busy`."""
        self.busy_from_step = step + self._busy_steps
        self._busy_from_nanos = self._time.monotonic_nanos

    def on_busy(self, step: int, waits: Waits) -> None:
        """Tick for the sake of a thread that waits for a deadline, while others never rest."""
        self.busy_from_step = step + _STEPS_PER_BUSY_TICK
        self._outside.admit(waits)
        waits.poll()
        if waits.earliest_nanos() is not None:
            self.was_busy = True
            if self._tick(self._busy_from_nanos, waits, None):
                self.busy_from_step = step + _STEPS_AFTER_A_BUSY_DEADLINE

    def on_poll(
        self, task: Task, action: Action, step: int, waits: Waits, own_deadline_nanos: int | None
    ) -> None:
        """Tick if it is due. No tick passes a deadline, the poller's own timer included."""
        now_nanos = self._time.monotonic_nanos
        task.first_poll = first_step, first_nanos = task.first_poll or (step, now_nanos)
        # A loop such as that of `as_completed` retries until its deadline is past, not just here.
        is_retry = task.timed_out_in is action and action is not Action.SLEEP
        if step - first_step < (SHORT_PATIENCE_STEPS if is_retry else self._patience_steps):
            return
        task.polled_at_tick = self._ticks
        if step < self._calm_from_step or not self._all_poll(waits):
            return
        waits.poll()
        if not self._all_poll(waits):
            return
        self._ticks += 1
        self.lost_patience |= not is_retry
        if self._tick(first_nanos, waits, own_deadline_nanos):
            self._calm_from_step = step + SHORT_PATIENCE_STEPS
        self.on_rest(step)

    def _tick(self, first_nanos: int, waits: Waits, own_deadline_nanos: int | None) -> bool:
        """Return True if the tick has reached a deadline."""
        now_nanos = self._time.monotonic_nanos
        tick = min(max((now_nanos - first_nanos) // 100, _SHORTEST_TICK_NANOS), _LONGEST_TICK_NANOS)
        tick = self._outside.slows_a_tick(waits, tick)
        deadlines = [each for each in (waits.earliest_nanos(), own_deadline_nanos) if each]
        then_nanos = max(now_nanos, min([now_nanos + tick, *deadlines]))
        self._time.jump_to(then_nanos)
        waits.time_out(then_nanos)
        return then_nanos in deadlines

    def _all_poll(self, waits: Waits) -> bool:
        return all(task.polled_at_tick == self._ticks for task in waits.ready)
