"""Which threads wait for what, and which are ready to run."""

from collections.abc import Callable, Iterable

from tfenv._deadlines import Deadlines
from tfenv.testing._sim.core.hosting import Traffic
from tfenv.testing._sim.core.steps import Wait
from tfenv.testing._sim.core.task import Task


class Waits:
    """Moves tasks between waiting and `ready`. Every order here is the same in a replay."""

    traffic: Traffic | None = None

    def __init__(self, tasks: Iterable[Task] = ()) -> None:
        self.ready: list[Task] = []  # The first task has been ready longest.
        self.by_target: dict[int, list[Task]] = {}  # An id is safe, as a Wait holds its target.
        self.by_shared: dict[int, set[Task]] = {}
        self.polled: dict[Task, Callable[[], object]] = {}
        self._deadlines: Deadlines[Task] = Deadlines()
        for task in tasks:
            if task.wait is None:
                self.ready.append(task)
            else:
                self.begin(task, task.wait)

    def begin(self, task: Task, wait: Wait) -> None:
        task.wait = wait
        if wait.target is not None:
            self.by_target.setdefault(id(wait.target), []).append(task)
        if wait.shared is not None:
            self.by_shared.setdefault(id(wait.shared), set()).add(task)
        if wait.poll is not None:
            self.polled[task] = wait.poll
        if wait.deadline_nanos is not None:
            task.deadline_serial = self._deadlines.add(wait.deadline_nanos, task)

    def end(self, task: Task) -> None:
        """Make a task ready."""
        wait, task.wait = task.wait, None
        if wait is not None:
            if waiters := self.by_target.get(id(wait.target)):
                waiters.remove(task)
                if not waiters:
                    del self.by_target[id(wait.target)]
            if wait.shared is not None and (sharers := self.by_shared.get(id(wait.shared))):
                sharers.discard(task)
                if not sharers:
                    del self.by_shared[id(wait.shared)]
            if wait.poll is not None:
                self.polled.pop(task, None)
            if not wait.timed_out and wait.deadline_nanos is not None:
                self._deadlines.cancel(task.deadline_serial)
        self.ready.append(task)

    def end_all_for(self, target: object) -> None:
        for task in tuple(self.by_target.get(id(target), ())):
            self.end(task)

    def poll(self) -> None:
        """End the waits for things that wake nobody, such as sockets, if they have happened."""
        if self.traffic:
            self.traffic.move()
        for task, has_happened in tuple(self.polled.items()):
            if has_happened():
                self.end(task)
        if self.traffic:
            self.traffic.set_aside()

    def earliest_nanos(self) -> int | None:
        nanos = self._deadlines.earliest_nanos()
        if self.traffic and (arrival_nanos := self.traffic.earliest_nanos()) is not None:
            return arrival_nanos if nanos is None else min(nanos, arrival_nanos)
        return nanos

    def time_out(self, now_nanos: int) -> None:
        """End all the waits that are due."""
        if self.traffic:
            self.poll()
        while due := self._deadlines.pop_due(now_nanos):
            task = due[1]
            assert task.wait is not None
            task.wait.timed_out = True
            self.end(task)
