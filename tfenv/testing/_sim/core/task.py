"""What the scheduler knows about a thread."""

import sys
import threading
from types import CodeType

from tfenv.testing._sim.core import real
from tfenv.testing._sim.core.hosting import Death, Place
from tfenv.testing._sim.core.steps import Action, Wait
from tfenv.testing._source import Site


class Task:
    """A simulated thread."""

    host: Place | None = None
    starts_on: Place | None = None  # The threads that it starts belong to this host.
    uses_sqlite = False
    death: Death | None = None  # It has this once its host is killed.

    def __init__(self, number: int, thread: threading.Thread, origin: Site | None) -> None:
        self.number = number  # Tasks count up as they start, so a replay has the same numbers.
        self.thread = thread
        self.ident = thread.ident
        self.origin = origin  # This line started the thread.
        self.baton = real.held_lock()  # Releasing this lock lets the thread run.
        self.wait: Wait | None = None  # A thread that is ready or running has no wait.
        self.deadline_serial = 0  # This number cancels the deadline of `wait`.
        self.steps = 0  # With `number`, this count names a point in a schedule.
        self.steps_in_a_row = 0
        self.visited: set[object] = set()  # These are the lines and opcodes that it has reached.
        # The flag is False while the thread runs the simulator's code, which needs real primitives.
        self.simulated = False
        # While this count is above zero the thread may wait, but is not preempted.
        self.no_preempt_depth = 0
        self.is_librarys = False  # An installed package or the standard library started it.
        self.is_released = False
        self.must_unwind = False
        self.unwinds = 0
        self.steps_while_ending = 0
        # `polling` and `jitter` keep these, and each wait that blocks begins them afresh.
        self.timed_out_in: Action | None = None
        self.first_poll: tuple[int, int] | None = None  # These are its step and its time.
        self.polled_at_tick: int | None = None
        self.delay_nanos = self.points_since_wait = 0

    @property
    def pools_queue(self) -> object:
        """The queue that it takes work from, if it is a worker of a `ThreadPoolExecutor`."""
        return sys.modules["concurrent.futures.thread"]._threads_queues.get(self.thread)

    @property
    def is_idle_in_a_pool(self) -> bool:
        wait = self.wait
        return wait is not None and wait.action is Action.ITEM and wait.target is self.pools_queue


# A hold says who took a lock, and at what offset in what code. Lines are slow to get.
Hold = tuple[Task, CodeType, int]
