"""Tries every schedule with at most so many forced switches, after Musuvathi and Qadeer, 2007.

Each run follows a script, and then the plain order. Every other choice that it could have made from
there on is a longer script, which waits its turn. Choosing who runs when a thread waits or ends is
free. Any other departure from the plain order costs one.

A preemption is tried only once some run has shown that the stride which it delays conflicts with a
later stride of another thread. Otherwise to preempt after that stride gives the same outcome.
"""

import heapq
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tfenv.testing._sim.core.scheduler import TIME_SLICE_STEPS
from tfenv.testing._sim.core.steps import Action
from tfenv.testing._sim.core.task import Task
from tfenv.testing._sim.search.policies import ForcedSwitch, ScriptPolicy
from tfenv.testing._sim.search.strides import Strides

# A thread that yields more often than this is spinning, and would give schedules without end.
_FREE_YIELDS = 3
# Code that sets itself up on first use takes other steps from then on, so the search begins again.
_MOST_RESTARTS = 3

_Script = tuple[ForcedSwitch, ...]


class _Point(NamedTuple):
    """A place where a run had a choice."""

    path: int  # This is a hash of the choices that the run has had up to here, and has made.
    thread: int
    step: int
    others: Sequence[int]  # These are the choices other than the plain one.
    cost: int
    delayed_stride: int | None  # Only a preemption has one.


class Trial(ScriptPolicy):
    """One run of the search."""

    def __init__(self, script: _Script) -> None:
        super().__init__(script)
        self.script = script
        self.observer = self.strides = Strides()
        self.points: list[_Point] = []
        self.counts_steps = False  # The number of steps taken has had an effect of its own.
        self._path = 0
        self._yields: dict[int, int] = {}

    def preempt(self, task: Task, others: Sequence[Task]) -> int | None:
        self._note(task, [other.number for other in others], 1, self.strides.next_index())
        return super().preempt(task, others)

    def pick(self, task: Task, candidates: Sequence[Task]) -> int:
        is_spinning = False
        if candidates[-1] is task:
            yields = self._yields.get(task.number, 0) + (task.first_poll is not None)
            self._yields[task.number] = yields
            is_spinning = yields > _FREE_YIELDS or task.steps_in_a_row >= TIME_SLICE_STEPS
        self.counts_steps |= is_spinning
        self._note(task, [other.number for other in candidates[1:]], int(is_spinning), None)
        return super().pick(task, candidates)

    def choose(self, task: Task, what: Action, count: int) -> int:
        self.counts_steps |= what is Action.HELD_UP
        self._note(task, range(1, count), 1, None)
        return super().choose(task, what, count)

    def _note(self, task: Task, others: Sequence[int], cost: int, stride: int | None) -> None:
        path = hash((self._path, task.number, task.steps, *others))
        self.points.append(_Point(path, task.number, task.steps, others, cost, stride))
        self._path = hash((path, self.chosen_at(task)))


class BoundedSearch:
    """Yields trials. Run each before asking for the next."""

    def __init__(self, max_preemptions: int) -> None:
        self._limit = max_preemptions
        self._restarts = 0
        self._order = itertools.count()
        self._begin()

    @property
    def kept_its_way(self) -> bool:
        """Since the last restart, each run has taken the steps that its script was made for."""
        return self._restarts <= _MOST_RESTARTS

    def __iter__(self) -> Iterator[Trial]:
        while self._waiting:
            *_, script, path = heapq.heappop(self._waiting)
            yield (trial := Trial(script))
            if script and not any(point.path == path for point in trial.points):
                self._restarts += 1
                if self._restarts <= _MOST_RESTARTS:
                    self._begin()
            else:
                self._branch(trial)

    def _begin(self) -> None:
        self._waiting: list[tuple[int, int, _Script, int]] = [(0, 0, (), 0)]
        self._opened: set[int] = set()

    def _branch(self, trial: Trial) -> None:
        contested = trial.strides.contested()
        cost = length = 0
        for point in trial.points:
            stride = point.delayed_stride
            following = trial.script[length : length + 1]
            if following and following[0][:2] == (point.thread, point.step):
                cost, length = cost + point.cost, length + 1
            elif (
                cost + point.cost <= self._limit
                and point.path not in self._opened
                and (stride is None or stride in contested or trial.counts_steps)
            ):
                self._opened.add(point.path)
                for other in point.others:
                    script = (*trial.script[:length], ForcedSwitch(point.thread, point.step, other))
                    entry = cost + point.cost, next(self._order), script, point.path
                    heapq.heappush(self._waiting, entry)
