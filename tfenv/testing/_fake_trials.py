"""`FakeEnv.each_fault`: runs the work on a copy of a fake, once for each call that can fail."""

from __future__ import annotations

import contextlib
import errno
import itertools
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from typing import NamedTuple, NoReturn, final

from tfenv.env import use_env
from tfenv.errors import FailedPreconditionError
from tfenv.testing import _endpoint_threads
from tfenv.testing._crash.once import Once
from tfenv.testing._crash.trials import (
    BaseTrial,
    Call,
    Counter,
    Failure,
    Plan,
    check_has_run,
    check_untouched_run,
    mishap,
)
from tfenv.testing._disk.faults import Fault
from tfenv.testing._fake_env import FakeEnv
from tfenv.testing._fake_originals import calls_on
from tfenv.testing._fake_recording import CrashState, Recording
from tfenv.testing._source import Origin, Program, frame_of, runs_users_code, site_of, stack

_TAKE_SPACE = ("write", "sync", "close", "rename", "mkdir")
_CHANGE_A_STORE = ("close", "rename", "delete", "mkdir")
_REMEDY = "It must use the Env that it is given, or the default one"


@final
class Trial(BaseTrial[CrashState]):
    """One run of the work on a copy of a `FakeEnv`, in which one call failed.

    `str` names the call and your line.
    """

    def __init__(self, failure: Failure, run: _Run) -> None:
        super().__init__(failure, run.error, run.recording)
        self._env, self._kin = run.env, run.env._kin

    @property
    def env(self) -> FakeEnv:
        """The copy as the work left it. It is the default Env until the next trial."""
        self._kin.was_asked_for = True
        return self._env


class _Run(NamedTuple):
    env: FakeEnv
    recording: Recording
    error: BaseException | None


class _Made(NamedTuple):
    call: Call
    origin: Origin | None
    is_a_request: bool


class _Hung(BaseException):
    pass


class _EachCall(Fault):  # type: ignore[misc]  # Only users are kept from subclassing it.
    """A fault that hears of every call. With no `failure`, it lists them."""

    def __init__(self, env: FakeEnv, failure: Failure | None, counter: Counter) -> None:
        error, is_late = failure and failure.error, failure and failure.loses_reply
        super().__init__(env.faults, "*", "*", error, "after" if is_late else "before", 0, bool, 1)
        self.made: list[_Made] = []
        self.failed: Failure | None = None
        self._client: object = None
        self._failure, self._counter, self._thread = failure, counter, threading.get_ident()

    def _fires_on(self, op: str, paths: tuple[str, ...]) -> bool:
        if self.failed:
            return self._is_a_clients_repeat(op, paths)
        self._counter.count(call := self._counter.next(op, paths))
        if not self._failure:
            self.made.append(_Made(call, self._origin(), _endpoint_threads.is_current()))
        elif call == self._failure.call:
            self.failed = self._failure._replace(
                call=call._replace(paths=paths), origin=self._origin()
            )
            if _endpoint_threads.is_current() and not self.failed.loses_reply:
                self._client, self._most_hits = self._library_call(), 2
        return bool(self.failed)

    def _is_a_clients_repeat(self, op: str, paths: tuple[str, ...]) -> bool:
        """polars sends a refused request once more, with a new client, before it tells the work."""
        is_alike = self.failed and (op, paths) == self.failed.call[:2]
        return bool(is_alike and self._client and self._client is self._library_call())

    def _library_call(self) -> object:
        """Return the frame that the work's line has called, which is a new one for each call."""
        frames = stack(frame_of(self._thread))
        return [None, *itertools.takewhile(lambda each: not runs_users_code(each), frames)][-1]

    def _origin(self) -> Origin | None:
        site = site_of(sys._getframe())
        if threading.get_ident() == self._thread or (site and site.is_users):
            return site
        during = site_of(frame_of(self._thread))
        return (
            Program("", is_thread=not _endpoint_threads.is_current(), during=during)
            if during
            else site
        )


def trials(
    fake: FakeEnv, work: Callable[[FakeEnv], object], limit: int, timeout: float
) -> Iterator[Trial]:
    """The fake is copied as it is at this call, and not when the first trial is asked for."""
    if fake._files.has_registered():
        raise FailedPreconditionError(
            "A copy of this FakeEnv would lack the filesystems that were registered with it."
            " Register them inside the work, on the Env that it is given"
        )
    with fake._disk.lock:
        saved = fake._disk.model.whole_snapshot(), [*fake._disk.mounts().values()], fake.now_nanos()

    def run(failure: Failure | None, counter: Counter) -> tuple[_Run, _EachCall]:
        current.close()
        env = fake._copy("trial", *saved)
        current.enter_context(use_env(env, fsspec=_serves_fsspec(fake)))
        fault, recording = _EachCall(env, failure, counter), Recording(env)
        env.faults._active += (fault,)
        error: BaseException | None = None
        try:
            with _interrupted_after(timeout):
                check_has_run(work(env))
        except _Hung as hung:
            raise mishap(
                fault.failed, f"hung: it had not ended after {timeout:g} seconds"
            ) from hung
        except (Exception, SystemExit) as raised:
            error = raised
        finally:
            fault.remove()
            fault._client = None  # A frame would keep the client's open files alive.
            recording._stop()
        return _Run(env, recording, error), fault

    def attempt(failure: Failure, counter: Counter) -> Trial | None:
        result, fault = run(failure, counter)
        return Trial(fault.failed, result) if fault.failed and fault.hits else None

    def each() -> Iterator[Trial]:
        with current:
            with calls_on(fake.faults) as astray:
                untouched, fault = run(None, Counter())
            check_untouched_run(untouched.error, len(fault.made), _REMEDY)
            if changed := [astray[op] for op in ("write", *_CHANGE_A_STORE) if op in astray]:
                raise FailedPreconditionError(
                    f"The work changed the original FakeEnv, where no call is failed. {_REMEDY}",
                    filename=changed[0],
                )
            for trial in Plan([*_possible_failures(fault.made)], limit).trials(attempt):
                with trial._kin.turn(trial, trial._env):
                    yield trial

    current = contextlib.ExitStack()
    return Once(each())


def _possible_failures(made: list[_Made]) -> Iterator[Failure]:
    next_ops: dict[str, str] = {}
    takes_space = []
    for call, *_ in reversed(made):
        # An open is for writing if the next thing done to its file is.
        is_new = call.name == "open" and next_ops.get(call.paths[0]) in ("write", "sync", "close")
        takes_space.append(is_new or call.name in _TAKE_SPACE)
        if call.name != "stat":
            next_ops[call.paths[0]] = call.name
    for (call, origin, is_a_request), is_enospc in zip(made, reversed(takes_space), strict=True):
        # Other clients would repeat a request after any 5xx, and the work would never hear of it.
        error = errno.EACCES if is_a_request else errno.ENOSPC if is_enospc else errno.EIO
        yield Failure(call, error, origin)
        scheme, is_url, _ = call.paths[0].partition("://")
        changes = call.name in _CHANGE_A_STORE or (scheme, call.name) == ("sftp", "write")
        if is_url and changes and scheme not in ("file", "memory"):
            yield Failure(call, errno.ETIMEDOUT, origin, loses_reply=True)


def _serves_fsspec(fake: FakeEnv) -> bool:
    registry = sys.modules.get("tfenv._view.fsspec_registry")
    return bool(registry and registry.is_in_fsspec_registry(fake))


@contextlib.contextmanager
def _interrupted_after(seconds: float) -> Iterator[None]:
    """Only the main thread can be interrupted. A timer that is set, such as pytest's, is kept."""
    theirs, interval = signal.getitimer(signal.ITIMER_REAL)
    if threading.current_thread() is not threading.main_thread() or 0 < theirs <= seconds:
        yield
        return

    def interrupt(*details: object) -> NoReturn:
        raise _Hung

    handler = signal.signal(signal.SIGALRM, interrupt)
    seconds = min(seconds, 1e8)  # The timer cannot count to infinity.
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        left, _ = signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, handler)
        signal.setitimer(signal.ITIMER_REAL, theirs and theirs - seconds + left, interval)
