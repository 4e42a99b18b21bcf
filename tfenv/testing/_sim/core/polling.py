"""Moves time when every thread that can run only polls.

A poll is a `sleep(0)`, or a wait with no time left. A thread that yields between real pieces of
work looks just the same, and must not see timeouts expire. So a thread counts as polling only after
many steps without a wait, and time then moves in ticks, since it may be watching the clock.
"""

from tfenv.clock import NANOS_PER_SECOND
from tfenv.testing._sim.core.steps import Action
from tfenv.testing._sim.core.task import Task
from tfenv.testing._sim.core.virtual_time import VirtualTime
from tfenv.testing._sim.core.waits import Waits

# This is enough where the polling is plain to see, and for threads to act on a deadline.
SHORT_PATIENCE_STEPS = 100
# A tick is a hundredth of the time spent polling so far, within these limits.
_SHORTEST_TICK_NANOS, _LONGEST_TICK_NANOS = 1000, 60 * NANOS_PER_SECOND


class Polling:
    def __init__(self, time: VirtualTime, patience_steps: int) -> None:
        self._time = time
        self._patience_steps = patience_steps
        self._ticks = 0
        self._calm_from_step = 0
        self.lost_patience = False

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
        tick = min(max((now_nanos - first_nanos) // 100, _SHORTEST_TICK_NANOS), _LONGEST_TICK_NANOS)
        deadlines = [each for each in (waits.earliest_nanos(), own_deadline_nanos) if each]
        then_nanos = max(now_nanos, min([now_nanos + tick, *deadlines]))
        self._time.jump_to(then_nanos)
        if then_nanos in deadlines:
            waits.time_out(then_nanos)
            self._calm_from_step = step + SHORT_PATIENCE_STEPS

    def _all_poll(self, waits: Waits) -> bool:
        return all(task.polled_at_tick == self._ticks for task in waits.ready)
