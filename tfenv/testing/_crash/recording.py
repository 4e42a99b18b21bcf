"""What every recording offers its user, whichever producer made its journal."""

from __future__ import annotations

import abc
import collections
from collections.abc import Iterator
from typing import Any, Generic, TypeVar

from tfenv._checks import whole_number
from tfenv.errors import FailedPreconditionError
from tfenv.testing._crash.cuts import Candidate, State
from tfenv.testing._crash.journal import Journal, Marked
from tfenv.testing._crash.report import Report
from tfenv.testing._crash.sampling import StateSampler

DEFAULT_LIMIT = 10_000


class BaseState:
    """One thing that a power cut could leave.

    `str` says where the power was cut, which lines did the lost work, and what was not synced.
    `repr` gives the first of that in one line.
    """

    def __init__(self, report: Report) -> None:
        self._report = report

    @property
    def marks(self) -> tuple[Any, ...]:
        """The values given to `mark` before the cut, in order."""
        return self._report.marks

    def __str__(self) -> str:
        return self._report.in_full()

    def __repr__(self) -> str:
        return f"<{self._report.in_brief()}>"


StateT = TypeVar("StateT", bound=BaseState)


class BaseRecording(abc.ABC, Generic[StateT]):
    def __init__(self, seed: str, *, is_mostly_writes: bool = False) -> None:
        self._seed = seed
        self._is_mostly_writes = is_mostly_writes
        self._limit = DEFAULT_LIMIT
        self._sampler: StateSampler | None = None

    def mark(self, value: object) -> None:
        """Note a promise, such as "step 3 is saved". States cut after this have it in `marks`."""
        if not self._try_mark(value):
            raise FailedPreconditionError("mark() must be called inside the record() block")

    def crash_states(self, limit: int = DEFAULT_LIMIT) -> Iterator[StateT]:
        """Yield what a power cut at any point could leave, each pair of disk and marks once.

        Unsynced work may be lost, torn or reordered; a local rename stays atomic. The plainest
        states come first. If there are more than `limit`, these are a seeded sample from all the
        cuts. States are built one at a time. Call it after the block.
        """
        return self._states(self._sample(limit))

    @property
    def exhaustive(self) -> bool:
        """Whether the latest `crash_states`, run to its end, yields every state and no sample."""
        if self._sampler is None or self._sampler.is_exhaustive is None:
            self._sampler = self._new_sampler()
            collections.deque(self._sampler.candidates(), maxlen=0)
        return bool(self._sampler.is_exhaustive)

    def _sample(self, limit: int) -> Iterator[State]:
        self._limit = whole_number(limit, "limit", at_least=1)
        self._sampler = self._new_sampler()
        return map(Candidate.state, self._sampler.candidates())

    def _new_sampler(self) -> StateSampler:
        if (journal := self._finished_journal()) is None:
            raise FailedPreconditionError("Crash states are known only after the record() block")
        return StateSampler(
            journal, self._limit, self._seed, is_mostly_writes=self._is_mostly_writes
        )

    @abc.abstractmethod
    def _try_mark(self, value: object) -> bool:
        """Note a mark, or return False if the block has ended."""

    @abc.abstractmethod
    def _finished_journal(self) -> Journal | None:
        """Return the journal, or None while the block runs."""

    @abc.abstractmethod
    def _states(self, states: Iterator[State]) -> Iterator[StateT]:
        """Give each of the model's states the form that the user's check needs."""


def saw_no_change(journal: Journal) -> bool:
    return all(isinstance(each.effect, Marked | None) for each in journal.operations)
