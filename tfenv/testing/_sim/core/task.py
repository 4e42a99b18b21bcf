"""What the scheduler knows about a thread."""

from __future__ import annotations

import enum
import threading
from collections.abc import Callable
from types import CodeType
from typing import TYPE_CHECKING

from tfenv.testing._sim.core import real

if TYPE_CHECKING:
    from tfenv.testing._sim.core.scheduler import Scheduler
    from tfenv.testing._source import Site


class Action(enum.Enum):
    """What a thread is doing when it calls the scheduler."""

    # It could go on, and may be preempted.
    ACQUIRE = "acquire"
    RELEASE = "release"
    CALL = "call"
    LINE = "line"
    YIELD = "yield"
    # It waits; the value says for what.
    LOCK = "a lock"
    NOTIFICATION = "a notification"
    ITEM = "an item in a queue"
    JOIN = "a thread to end"
    SLEEP = "time to pass"
    EVENT_LOOP = "work for its event loop"
    IDLE = "the other threads to block"
    # It is gone.
    END = "end"


class Wait:
    """One wait of one thread. It ends by a wake-up on `resource`, by `poll`, or at the deadline."""

    __slots__ = ("action", "deadline_nanos", "poll", "resource", "timed_out")

    def __init__(
        self,
        action: Action,
        resource: object = None,
        deadline_nanos: int | None = None,
        poll: Callable[[], object] | None = None,
    ) -> None:
        self.action = action
        self.resource = resource
        self.deadline_nanos = deadline_nanos
        self.poll = poll
        self.timed_out = False


class Task:
    """A simulated thread."""

    def __init__(
        self, scheduler: Scheduler, number: int, thread: threading.Thread, origin: Site | None
    ) -> None:
        self.scheduler = scheduler
        self.number = number  # In order of starting, so it is the same in a replay.
        self.thread = thread
        self.ident = thread.ident
        self.native_id = 0  # The kernel's, once it has started.
        self.origin = origin  # The line that started it.
        self.baton = real.held_lock()  # Released to let it run.
        self.own_cpus: set[int] | None = None  # Its affinity, while `one_cpu` has narrowed it.
        self.wait: Wait | None = None
        self.steps = 0  # With `number`, this names a point in a schedule.
        self.streak = 0  # Steps since it last stood aside.
        # False while it runs the simulator's own code, which needs the real primitives.
        self.simulated = False
        # Above zero while it must not be preempted. It may still wait.
        self.quiet = 0
        self.must_unwind = False
        self.unwinds = 0
        self.steps_while_ending = 0


# Who took a lock, and the code and instruction offset that did. A line number costs more to get.
Hold = tuple[Task, CodeType, int]
