"""`FakeEnv.record`'s result, and the crash states that it lists."""

from __future__ import annotations

import collections
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Generic, TypeVar, final

from tfenv._checks import whole_number
from tfenv.errors import FailedPreconditionError
from tfenv.testing._crash.cuts import Candidate
from tfenv.testing._crash.report import Report
from tfenv.testing._crash.sampling import StateSampler
from tfenv.testing._crash.snapshots import Snapshot
from tfenv.testing._disk.disk import Disk
from tfenv.testing._disk.nodes import Mount
from tfenv.testing._source import site_of

# `FakeEnv` imports this module, so its type comes in as a parameter. The default lets users
# write a bare `Recording`, and `typing` itself takes one only from Python 3.13.
if TYPE_CHECKING:
    import typing_extensions

    EnvT = typing_extensions.TypeVar("EnvT", default=Any)
else:
    EnvT = TypeVar("EnvT")

_DEFAULT_LIMIT = 10_000


@final
class CrashState(Generic[EnvT]):
    """One thing that a power cut could leave.

    `str` says where the power was cut, which lines did the lost work, and what was not synced.
    `repr` gives the first of that in one line.
    """

    def __init__(self, env: EnvT, report: Report) -> None:
        self._env = env
        self._report = report

    @property
    def env(self) -> EnvT:
        """The machine as it restarts, at the time of the cut. It is this state's alone."""
        return self._env

    @property
    def marks(self) -> tuple[Any, ...]:
        """The values given to `mark` before the cut, in order."""
        return self._report.marks

    def __str__(self) -> str:
        return self._report.in_full()

    def __repr__(self) -> str:
        return f"<{self._report.in_brief()}>"


@final
class Recording(Generic[EnvT]):
    """The changes that a `with env.record()` block made to the disk."""

    def __init__(
        self, disk: Disk, reboot: Callable[[Snapshot, list[Mount], int], EnvT], seed: str
    ) -> None:
        self._disk = disk
        self._reboot = reboot
        self._seed = seed
        self._limit = _DEFAULT_LIMIT
        self._sampler: StateSampler | None = None
        with disk.lock:
            if disk.model.journal:
                raise FailedPreconditionError("This FakeEnv is being recorded already")
            self._journal = disk.model.start_journal(lambda: site_of(sys._getframe()))

    def mark(self, value: object) -> None:
        """Note a promise, such as "step 3 is saved". States cut after this have it in `marks`."""
        with self._disk.lock:
            if self._disk.model.journal is not self._journal:
                raise FailedPreconditionError("mark() must be called inside the record() block")
            self._disk.model.marked(value)

    def crash_states(self, limit: int = _DEFAULT_LIMIT) -> Iterator[CrashState[EnvT]]:
        """Yield what a power cut at any point could leave, each pair of disk and marks once.

        Unsynced work may be lost, torn or reordered; a local rename stays atomic. The plainest
        states come first. If there are more than `limit`, these are a sample that the Env's seed
        fixes. States are built one at a time. Call it after the block.
        """
        self._limit = whole_number(limit, "limit", at_least=1)
        self._sampler = self._new_sampler()
        return map(self._state, self._sampler.candidates())

    @property
    def exhaustive(self) -> bool:
        """Whether the latest `crash_states`, run to its end, yields every state and no sample."""
        if self._sampler is None or self._sampler.is_exhaustive is None:
            self._sampler = self._new_sampler()
            collections.deque(self._sampler.candidates(), maxlen=0)
        return bool(self._sampler.is_exhaustive)

    def _stop(self) -> None:
        with self._disk.lock:
            self._disk.model.end_journal()
            self._mounts = [*self._disk.mounts().values()]

    def _new_sampler(self) -> StateSampler:
        if self._disk.model.journal is self._journal:
            raise FailedPreconditionError("Crash states are known only after the record() block")
        return StateSampler(self._journal, self._limit, f"{self._seed}/crash")

    def _state(self, candidate: Candidate) -> CrashState[EnvT]:
        state = candidate.state()
        return CrashState(self._reboot(state.snapshot, self._mounts, state.time), state.report)
