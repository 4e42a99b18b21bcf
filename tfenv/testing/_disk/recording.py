"""`FakeEnv.record`'s result, and the crash states that it lists."""

from __future__ import annotations

import collections
import reprlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, final

from tfenv._checks import whole_number
from tfenv.errors import FailedPreconditionError
from tfenv.testing._crash.cuts import Cut, Outcome
from tfenv.testing._crash.journal import Image, Marked
from tfenv.testing._crash.report import Report
from tfenv.testing._crash.sampling import Search
from tfenv.testing._crash.tearing import LOST
from tfenv.testing._disk.disk import Disk

if TYPE_CHECKING:
    from tfenv.testing._fake_env import FakeEnv

_DEFAULT_LIMIT = 10_000


@final
class CrashState:
    """One thing that a power cut could leave.

    `str` says where the power was cut, which lines did the lost work, and what was not synced.
    `repr` gives the first of that in one line.
    """

    def __init__(self, env: FakeEnv, marks: tuple[Any, ...], report: Report) -> None:
        self._env = env
        self._marks = marks
        self._report = report

    @property
    def env(self) -> FakeEnv:
        """The machine as it restarts, at the time of the cut. It is this state's alone."""
        return self._env

    @property
    def marks(self) -> tuple[Any, ...]:
        """The values given to `mark` before the cut, in order."""
        return self._marks

    def __str__(self) -> str:
        return self._report.in_full(self._marks)

    def __repr__(self) -> str:
        return f"<{self._report.in_brief()}>"


@final
class Recording:
    """The changes that a `with env.record()` block made to the disk."""

    def __init__(self, disk: Disk, reboot: Callable[[Image, int], FakeEnv], seed: str) -> None:
        self._disk = disk
        self._reboot = reboot
        self._seed = seed
        self._limit = _DEFAULT_LIMIT
        self._search: Search | None = None
        with disk.lock:
            self._journal = disk.start_journal()

    def mark(self, value: object) -> None:
        """Note a promise, such as "step 3 is saved". States cut after this have it in `marks`."""
        with self._disk.lock:
            if self._disk.journal is not self._journal:
                raise FailedPreconditionError("mark() must be called inside the record() block")
            self._journal.add(Marked(value), f"mark({reprlib.repr(value)})", self._disk.now())

    def crash_states(self, limit: int = _DEFAULT_LIMIT) -> Iterator[CrashState]:
        """Yield what a power cut at any point could leave, each pair of disk and marks once.

        Unsynced work may be lost, torn or reordered; a local rename stays atomic. The plainest
        states come first. If there are more than `limit`, these are a sample that the Env's seed
        fixes. States are built one at a time. Call it after the block.
        """
        self._limit = whole_number(limit, "limit", at_least=1)
        self._search = self._new_search()
        return map(self._state, self._search.outcomes())

    @property
    def exhaustive(self) -> bool:
        """Whether the latest `crash_states`, run to its end, yields every state and no sample."""
        if self._search is None or self._search.is_exhaustive is None:
            self._search = self._new_search()
            collections.deque(self._search.outcomes(), maxlen=0)
        return bool(self._search.is_exhaustive)

    def _stop(self) -> None:
        with self._disk.lock:
            self._disk.journal = None
            self._roots, self._mounts = dict(self._disk.roots), self._disk.mounts()

    def _new_search(self) -> Search:
        if self._disk.journal is self._journal:
            raise FailedPreconditionError("Crash states are known only after the record() block")
        return Search(
            lambda: Cut(self._journal, self._roots, self._mounts),
            len(self._journal.steps),
            self._limit,
            f"{self._seed}/crash",
        )

    def _state(self, outcome: Outcome) -> CrashState:
        cut, steps = outcome.cut, self._journal.steps
        damages = dict.fromkeys(outcome.lost_steps(), LOST) | outcome.damages
        env = self._reboot(outcome.image(), steps[cut.number].time)
        return CrashState(env, tuple(cut.marks), Report(steps, cut.number, damages))
