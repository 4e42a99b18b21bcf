"""The book of who is waiting for what, and who is ready to run."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Callable, Iterable

from tfenv.testing._sim.core.steps import Wait
from tfenv.testing._sim.core.task import Task


class Waits:
    """Moves tasks between waiting and `ready`. Every order here is the same in a replay."""

    def __init__(self) -> None:
        self.ready: list[Task] = []  # The first has been ready longest.
        self.by_target: dict[int, list[Task]] = {}  # By id; a Wait keeps its target alive.
        self._polls: dict[Task, Callable[[], object]] = {}
        self._deadlines: list[tuple[int, int, Task, Wait]] = []  # A heap; ended waits linger.
        self._compact_at = 64
        self._serials = itertools.count()

    def begin(self, task: Task, wait: Wait) -> None:
        task.wait = wait
        if wait.target is not None:
            self.by_target.setdefault(id(wait.target), []).append(task)
        if wait.poll is not None:
            self._polls[task] = wait.poll
        if wait.deadline_nanos is not None:
            heapq.heappush(self._deadlines, (wait.deadline_nanos, next(self._serials), task, wait))
            if len(self._deadlines) > self._compact_at:
                self._deadlines = sorted(
                    each for each in self._deadlines if each[2].wait is each[3]
                )
                self._compact_at = 2 * len(self._deadlines) + 64

    def end(self, task: Task) -> None:
        """Make a task ready."""
        wait, task.wait = task.wait, None
        if wait is not None:
            if waiters := self.by_target.get(id(wait.target)):
                waiters.remove(task)
                if not waiters:
                    del self.by_target[id(wait.target)]
            if wait.poll is not None:
                del self._polls[task]
        self.ready.append(task)

    def end_all_for(self, target: object) -> None:
        for task in tuple(self.by_target.get(id(target), ())):
            self.end(task)

    def poll(self) -> None:
        """End the waits for things outside the simulation that have happened."""
        for task, has_happened in tuple(self._polls.items()):
            if has_happened():
                self.end(task)

    def time_out_earliest(self) -> int | None:
        """End all the waits that share the earliest deadline, and return it."""
        earliest_nanos = None
        while self._deadlines and earliest_nanos in (None, self._deadlines[0][0]):
            deadline_nanos, _, task, wait = heapq.heappop(self._deadlines)
            if task.wait is wait:
                earliest_nanos = deadline_nanos
                wait.timed_out = True
                self.end(task)
        return earliest_nanos

    def rebuild(self, tasks: Iterable[Task]) -> None:
        """Start the book afresh from these tasks, after an exception cut a change to it short."""
        self.ready.clear()
        self.by_target.clear()
        self._polls.clear()
        self._deadlines.clear()
        for task in tasks:
            if task.wait is None:
                self.ready.append(task)
            else:
                self.begin(task, task.wait)
