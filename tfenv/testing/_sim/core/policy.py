"""What the scheduler asks of a search, and what it tells one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, Protocol

from tfenv.testing._sim.core.steps import Action
from tfenv.testing._sim.core.task import Task

TraceFunction = Callable[[FrameType, str, Any], Any]


class Observer(Protocol):
    """Hears what the running thread does. A *stride* is its work between two switch points."""

    def begin_stride(self, task: Task, moment_nanos: int) -> None: ...

    def touch(self, target: object, writes: bool) -> None:
        """The stride uses a lock, a queue, a thread or the like, or anything if it is `UNKNOWN`."""

    def started(self, child: Task) -> None: ...

    def joins(self, thread: object, *, is_timed: bool) -> None: ...

    def joined(self, thread: object) -> None: ...

    def trace(self, frame: FrameType, switch: TraceFunction | None) -> TraceFunction | None:
        """Return the trace function of a frame that begins, which must also call `switch`."""


class Policy(ABC):
    """Makes the choices of a run. `task` is always the running one.

    The *plain* choice is None or 0: never preempt, and pick whoever has waited longest.
    """

    observer: Observer | None = None

    @abstractmethod
    def preempt(self, task: Task, others: Sequence[Task]) -> int | None:
        """Return the index of the thread to switch to, or None to let `task` go on."""

    @abstractmethod
    def pick(self, task: Task, candidates: Sequence[Task]) -> int:
        """Return the index of the thread to run or to wake.

        If `task` is yielding, or has used up its time slice, it is the last candidate.
        """

    @abstractmethod
    def choose(self, task: Task, what: Action, count: int) -> int:
        """Return one of `count` lengths for `HELD_UP`, orders for `TIMERS` or disks for `FAULT`."""
