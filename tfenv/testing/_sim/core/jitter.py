"""How long a thread is held up under `jitter`."""

from collections.abc import Callable

from tfenv.testing._sim.core.steps import Action
from tfenv.testing._sim.core.task import Task

# A delay is the jitter divided by one of these numbers.
_DIVISORS = (1, 2, 10, 100)
# A thread that never waits is held up after this many points, so that it sees the clock move.
_POINTS_OF_A_BUSY_THREAD = 1000


def next_delay(task: Task, jitter_nanos: int, choose: Callable[[Action, int], int]) -> int:
    """Return nanoseconds. A thread's delays between two waits add up to at most the jitter."""
    task.points_since_wait += 1
    left = jitter_nanos - task.delay_nanos
    if task.points_since_wait % _POINTS_OF_A_BUSY_THREAD == 0:
        task.delay_nanos = 0
        return left
    choice = choose(Action.HELD_UP, 1 + len(_DIVISORS) if left else 1)
    nanos = min(left, jitter_nanos // _DIVISORS[choice - 1]) if choice else 0
    task.delay_nanos += nanos
    return nanos
