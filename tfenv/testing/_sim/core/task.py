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
        self.native_id = 0  # The kernel's id of the thread, once that has started.
        self.origin = origin  # The line that started the thread.
        self.baton = real.held_lock()  # Releasing this lock lets the thread run.
        self.own_cpus: set[int] | None = None  # The affinity that `one_cpu` must give back.
        self.step: Step | None = None  # Where the thread stands, if the policy has `on_touch`.
        self.wait: Wait | None = None  # What blocks the thread, unless it is ready or running.
        self.deadline_serial = 0  # What cancels the deadline of that wait.
        self.steps = 0  # With `number`, this count names a point in a schedule.
        self.steps_in_a_row = 0
        # This is False while the thread runs the simulator's code, which needs the real primitives.
        self.simulated = False
        # While this is above zero the thread may wait, but is not preempted.
        self.no_preempt_depth = 0
        self.must_unwind = False
        self.unwinds = 0
        self.steps_while_ending = 0


# Whether a hold of a lock writes what that guards, and the one file that it keeps to, if any.
Use = tuple[bool, object]
# Who took a lock, for what use, and in what code at what offset. A line number costs more to get.
Hold = tuple[Task, Use, CodeType, int]
