"""What `FakeEnv.record` gives: a recording, and the states that restart the fake."""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, final

from tfenv.errors import FailedPreconditionError
from tfenv.testing import _endpoint_threads
from tfenv.testing._crash.cuts import State
from tfenv.testing._crash.journal import Journal
from tfenv.testing._crash.recording import BaseRecording, BaseState
from tfenv.testing._crash.report import Report
from tfenv.testing._source import Site, frame_of, site_of

if TYPE_CHECKING:
    from tfenv.testing._fake_env import FakeEnv


@final
class CrashState(BaseState):
    """One thing that a power cut could leave on a `FakeEnv`.

    `str` gives the cut, the lines whose work was lost, and what was not synced.
    """

    def __init__(self, env: FakeEnv, report: Report) -> None:
        super().__init__(report)
        self._env, self._kin = env, env._kin

    @property
    def env(self) -> FakeEnv:
        """The machine as it restarts, at the time of the cut. It is this state's alone.

        If the recorded Env is the default, this one takes its place until the next state is drawn.
        Until then, a call on the recorded Env, from any thread or client, raises
        `FailedPreconditionError` if this state holds something else at its path. So does `crash`.
        To compare the two, read the recorded Env before the loop.

        A state that is kept, as in a list, is the default again inside `with use_env(state.env):`.
        Such calls on the recorded Env are also refused while a loop's variable or a parameter holds
        the state or its Env. While another variable does, they are refused if they come from
        another S3 client, or if this property has never been read.
        """
        self._kin.was_asked_for = True
        return self._env


@final
class Recording(BaseRecording[CrashState]):
    """The changes that a `with env.record()` block made to the disk. The Env's seed is its own."""

    def __init__(self, env: FakeEnv) -> None:
        super().__init__(f"{env._host.seed}/crash")
        self._env = env
        self._thread = threading.get_ident()
        self._disk = disk = env._disk
        with disk.lock:
            if disk.model.journal:
                raise FailedPreconditionError("This FakeEnv is being recorded already")
            self._journal = disk.model.start_journal(self._origin)

    def _origin(self) -> Site | None:
        # The endpoint's thread has no line of the user's, who is most likely waiting for it.
        is_served = _endpoint_threads.is_current()
        return site_of(frame_of(self._thread) if is_served else sys._getframe())

    def _stop(self) -> None:
        with self._disk.lock:
            self._disk.model.end_journal()
            self._mounts = [*self._disk.mounts().values()]

    def _try_mark(self, value: object) -> bool:
        with self._disk.lock:
            if is_running := self._disk.model.journal is self._journal:
                self._disk.model.marked(value)
            return is_running

    def _finished_journal(self) -> Journal | None:
        return None if self._disk.model.journal is self._journal else self._journal

    def _states(self, states: Iterator[State]) -> Iterator[CrashState]:
        for state in states:
            env = self._env._copy("state", state.snapshot, self._mounts, state.time)
            presented = CrashState(env, state.report)
            with self._env._making_way_for(env), env._kin.turn(presented, env):
                yield presented
