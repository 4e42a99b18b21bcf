"""What the scheduler asks of whatever chooses the schedule."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from tfenv.testing._sim.core.steps import Step
from tfenv.testing._sim.core.task import Task


class Policy(ABC):
    """Chooses which thread goes next. `task` is always the running one.

    A policy that needs to know what threads touch defines `on_touch`. Each thread that stands at
    a switch point then has its `step`, and `on_touch` hears of every touch as it happens. That
    includes the touches between switch points, such as those inside `Condition.wait`. Under
    `preempt="sync"` no touch stands for the variables that the user's code shares.
    """

    on_touch: Callable[[Task, Step], None] | None = None

    @abstractmethod
    def preempt(self, task: Task, others: Sequence[Task]) -> int | None:
        """Return the index of the thread to switch to, or None to let `task` go on."""

    @abstractmethod
    def pick(self, task: Task, candidates: Sequence[Task]) -> int:
        """Return the index of the thread to run or to wake. The first has waited longest.

        If `task` is yielding, it is the last candidate.
        """
