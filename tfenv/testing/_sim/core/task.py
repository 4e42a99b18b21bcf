"""What the scheduler knows about a thread."""

import threading
from types import CodeType

from tfenv.testing._sim.core import real
from tfenv.testing._sim.core.steps import Step, Wait
from tfenv.testing._source import Site


class Task:
    """A simulated thread."""

    def __init__(self, number: int, thread: threading.Thread, origin: Site | None) -> None:
        self.number = number  # Tasks count up as they start, so a replay has the same numbers.
        self.thread = thread
        self.ident = thread.ident
        self.native_id = 0  # The kernel's id is known once the thread has started.
        self.origin = origin  # This line started the thread.
        self.baton = real.held_lock()  # Releasing this lock lets the thread run.
        self.own_cpus: set[int] | None = None  # `one_cpu` must give this affinity back.
        self.step: Step | None = None  # Only a policy that has `on_touch` gets steps.
        self.wait: Wait | None = None  # A thread that is ready or running has no wait.
        self.deadline_serial = 0  # This number cancels the deadline of `wait`.
        self.steps = 0  # With `number`, this count names a point in a schedule.
        self.steps_in_a_row = 0
        # The flag is False while the thread runs the simulator's code, which needs real primitives.
        self.simulated = False
        # While this count is above zero the thread may wait, but is not preempted.
        self.no_preempt_depth = 0
        self.must_unwind = False
        self.unwinds = 0
        self.steps_while_ending = 0


# A use says whether a lock's holder writes what it guards, and which one file, if any, it keeps to.
Use = tuple[bool, object]
# A hold says who took a lock, for what use, and at what offset in what code. Lines are slow to get.
Hold = tuple[Task, Use, CodeType, int]
