"""The policies, which choose the thread that goes next: at random, by PCT, or from a script."""

import random
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from tfenv.testing._sim.core.policy import Policy
from tfenv.testing._sim.core.steps import Action
from tfenv.testing._sim.core.task import Task


class RandomPolicy(Policy):
    """Preempts with a fixed probability, and otherwise picks evenly."""

    def __init__(self, seed: int, preempt_probability: float) -> None:
        self._random = random.Random(f"{seed}/schedule")
        self._preempt_probability = preempt_probability

    def preempt(self, task: Task, others: Sequence[Task]) -> int | None:
        if self._random.random() < self._preempt_probability:
            return self.pick(task, others)
        return None

    def pick(self, task: Task, candidates: Sequence[Task]) -> int:
        # Only random() is promised to give the same numbers on every version of Python.
        return int(self._random.random() * len(candidates))

    def choose(self, task: Task, what: Action, count: int) -> int:
        is_delay = what is Action.HELD_UP
        if is_delay and self._random.random() >= self._preempt_probability / 2:
            return 0
        return _any_choice(self._random, what, count)


class PctPolicy(Policy):
    """Probabilistic concurrency testing, after Burckhardt et al., ASPLOS 2010.

    Threads get random priorities, and the highest runs. At `demotions` random points among the
    first `length` choices, the running thread drops below all others. This finds races in which
    one thread must stand still for long. Unlike in the paper, a yield demotes too, and far past
    that length priorities are drawn afresh for each choice, so that no thread starves.
    """

    def __init__(self, seed: int, demotions: int, length: int) -> None:
        self._random = random.Random(f"{seed}/schedule")
        self._demotion_points = {int(self._random.random() * length) for _ in range(demotions)}
        self._fair_from = 2 * length + 100
        self._choices = 0
        self._priorities: dict[int, float] = {}

    def preempt(self, task: Task, others: Sequence[Task]) -> int | None:
        self._count_choice(task, yielding=False)
        best = self._best([*others, task])
        return best if best < len(others) else None

    def pick(self, task: Task, candidates: Sequence[Task]) -> int:
        self._count_choice(task, yielding=candidates[-1] is task)
        return self._best(candidates)

    def choose(self, task: Task, what: Action, count: int) -> int:
        is_due, is_delay = self._choices in self._demotion_points, what is Action.HELD_UP
        self._choices += 1
        return _any_choice(self._random, what, count) if is_due or not is_delay else 0

    def _count_choice(self, task: Task, yielding: bool) -> None:
        if self._choices >= self._fair_from:
            self._priorities.clear()
        elif yielding or self._choices in self._demotion_points:
            self._priorities[task.number] = -1 - self._choices
        self._choices += 1

    def _best(self, candidates: Sequence[Task]) -> int:
        for task in candidates:
            if task.number not in self._priorities:
                self._priorities[task.number] = self._random.random()
        priorities = [self._priorities[task.number] for task in candidates]
        return priorities.index(max(priorities))


class LinePolicy(PctPolicy):
    """Demotes a thread, with a fixed probability, at each line that it reaches for the first time.

    A pool or a library takes many steps for each line of the user's, so few of PCT's points fall
    between two of those lines.
    """

    def __init__(self, seed: int, probability: float, length: int) -> None:
        super().__init__(seed, 0, length)
        self._probability = probability
        self._lines_seen: dict[int, int] = {}

    def preempt(self, task: Task, others: Sequence[Task]) -> int | None:
        if self._lines_seen.get(task.number, 0) < len(task.visited):
            self._lines_seen[task.number] = len(task.visited)
            if self._random.random() < self._probability:
                self._demotion_points.add(self._choices)
        return super().preempt(task, others)


def _any_choice(generator: random.Random, what: Action, count: int) -> int:
    """Return any order of timers, any crash state, or any delay other than none."""
    least = int(what is Action.HELD_UP)
    return least + int(generator.random() * (count - least))


class ForcedSwitch(NamedTuple):
    """A departure from the plain order at one step of a thread: a thread to run, or a `choose`."""

    thread: int
    step: int
    chosen: int


class ScriptPolicy(Policy):
    """Replays a list of switches, and skips any that does not apply.

    Between them it keeps the plain order: never preempt, and pick whoever has waited longest.
    """

    def __init__(self, switches: Iterable[Sequence[int]]) -> None:
        self._chosen = {(thread, step): chosen for thread, step, chosen in switches}

    def preempt(self, task: Task, others: Sequence[Task]) -> int | None:
        return self._index_of_chosen(task, others)

    def pick(self, task: Task, candidates: Sequence[Task]) -> int:
        return self._index_of_chosen(task, candidates) or 0

    def choose(self, task: Task, what: Action, count: int) -> int:
        return max(self.chosen_at(task), 0) % count

    def chosen_at(self, task: Task) -> int:
        return self._chosen.get((task.number, task.steps), -1)

    def _index_of_chosen(self, task: Task, others: Sequence[Task]) -> int | None:
        if (chosen := self.chosen_at(task)) < 0:
            return None
        return next((i for i, other in enumerate(others) if other.number == chosen), None)


class ScriptWriter(Policy):
    """Wraps a policy, and writes down the script that would make the same choices."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self.observer = policy.observer
        self.switches: list[ForcedSwitch] = []
        self.choices = 0

    def preempt(self, task: Task, others: Sequence[Task]) -> int | None:
        self.choices += 1
        index = self._policy.preempt(task, others)
        if index is not None:
            self.switches.append(ForcedSwitch(task.number, task.steps, others[index].number))
        return index

    def pick(self, task: Task, candidates: Sequence[Task]) -> int:
        self.choices += 1
        index = self._policy.pick(task, candidates)
        if index != 0:
            self.switches.append(ForcedSwitch(task.number, task.steps, candidates[index].number))
        return index

    def choose(self, task: Task, what: Action, count: int) -> int:
        self.choices += 1
        if choice := self._policy.choose(task, what, count):
            self.switches.append(ForcedSwitch(task.number, task.steps, choice))
        return choice


# A spec is a policy's name and arguments, as plain data that fits in a token.
PolicySpec = Sequence[Any]


def make_policy(spec: PolicySpec) -> Policy:
    name, *arguments = spec
    kinds = {"random": RandomPolicy, "pct": PctPolicy, "line": LinePolicy, "script": ScriptPolicy}
    policy: Policy = kinds[name](*arguments)
    return policy
