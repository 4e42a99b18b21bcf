"""Tells which of the threads that are not simulated have work in hand.

A thread is at work if the kernel can run it, or if it stands neither where it stood when the block
began nor in an endless wait for something to do.
"""

import _thread
import asyncio
import sys
import threading
from collections.abc import Collection, Iterator
from types import FrameType
from typing import Any

from tfenv.testing import _endpoint_threads, _source
from tfenv.testing._sim.core import real
from tfenv.testing._sim.core.task import Task

_MOST_SECONDS_TO_SETTLE, _PAUSE_SECONDS = 0.05, 0.0001
_WAITING_ON_SOCKETS = ("selectors", "socket", "ssl")
_POOL = "concurrent.futures.thread"
_COARSE_NANOS = 1_000_000

# These are the threads' CPU times at the latest look. The runs of an exploration share them.
_cpu_nanos: dict[int, int] = {}


class OutsideThreads:
    def __init__(self, tasks: Collection[Task]) -> None:
        self._tasks = tasks
        self._places: dict[int, object] = {}
        # The latest look found these threads, their CPU times, and these causes in their stacks.
        self._seen: list[tuple[threading.Thread, int]] | None = None
        self._in_stacks: dict[tuple[str, int], bool] = {}
        self._loops: dict[Any, set[Any]] = {}  # Each has the tasks that it had before it was asked.
        self.may_act_unasked = False  # At the latest look, some thread was not merely idle.
        self._have_existed = False
        self.restless: list[str] = []  # These did not come to rest as the block began.

    @property
    def exist(self) -> bool:
        # The count leaves out the main thread, and takes in the watchdog.
        return _thread._count() > len(self._tasks) + len(_endpoint_threads.idents)

    @property
    def have_existed(self) -> bool:
        """A thread that has gone may have ended a wait as its last act."""
        self._have_existed = self._have_existed or self.exist
        return self._have_existed

    def note_places(self) -> None:
        """Let threads that were just started, or have just answered, come to rest first."""
        self._seen = None
        if not self.have_existed:
            return
        give_up = real.time.monotonic() + _MOST_SECONDS_TO_SETTLE
        while (stirring := self.stirring()) and real.time.monotonic() < give_up:
            real.time.sleep(_PAUSE_SECONDS)
        self.restless = stirring
        self._places = {ident: _place(frame) for ident, frame in _frames_of_others().items()}
        for tid in _cpu_nanos.keys() - {thread.native_id for thread in self._threads()}:
            del _cpu_nanos[tid]

    def asks(self, loop: Any) -> None:
        """Note work for an outside event loop, whose thread looks the same with work or without."""
        if loop not in self._loops and all(task.ident != loop._thread_id for task in self._tasks):
            self._loops[loop] = asyncio.all_tasks(loop)

    def stirring(self) -> list[str]:
        """Name the threads that are not blocked, or have not been so since the last look."""
        threads = () if self._are_as_last_seen() else self._threads()
        return [_words_for(thread) for thread in threads if _is_stirring(thread)]

    def at_work(self, *, counts_sleepers: bool) -> dict[tuple[str, int], bool]:
        """Return causes, as `outside` has them. A sleeper runs the user's code on a timer."""
        causes: dict[tuple[str, int], bool] = {}
        if not self._are_as_last_seen():
            self._seen, threads = None, list(self._threads())
            stirring = filter(_is_stirring, threads)
            causes = {(_words_for(thread), thread.ident or 0): False for thread in stirring}
            self._in_stacks = self._read_stacks(threads, counts_sleepers)
            self._seen = [(each, _cpu_nanos.get(each.native_id or 0, 0)) for each in threads]
        causes |= self._in_stacks
        for loop, older_tasks in self._loops.items():
            if loop.is_running() and asyncio.all_tasks(loop) - older_tasks:
                causes["an event loop on a thread that is not simulated", id(loop)] = True
        return causes

    def _are_as_last_seen(self) -> bool:
        """Tell that no thread has come, gone or run, at a cost that the tasks do not add to."""
        seen = self._seen
        if seen is None or threading.active_count() != len(self._tasks) + len(seen):
            return False
        # A CPU clock that moves in ticks may hide a short run.
        return all(
            nanos % _COARSE_NANOS and _state_of(thread.native_id or 0) == (False, nanos)
            for thread, nanos in seen
        )

    def _read_stacks(
        self, threads: list[threading.Thread], counts_sleepers: bool
    ) -> dict[tuple[str, int], bool]:
        causes, frames = {}, _frames_of_others()
        self.may_act_unasked = False
        for thread in threads:
            ident = thread.ident or 0
            stack = _stack(frames.get(ident))
            if stack and not _is_idle(stack) and not _is_test_runners(thread, stack):
                self.may_act_unasked = True
                cause = _words_for(thread), ident
                if ident not in self._places:  # It may be a server's, with an idle connection.
                    if stack[0].f_globals.get("__name__") not in _WAITING_ON_SOCKETS:
                        causes[cause] = False
                elif self._places[ident] != _place(stack[0]):
                    causes[cause] = True
                elif counts_sleepers and _is_users_sleeper(thread, stack):
                    causes[cause] = False
        return causes

    def _threads(self) -> Iterator[threading.Thread]:
        # A thread that is ending still runs the scheduler, and is no longer among the tasks.
        simulated = {
            _thread.get_ident(),
            *_endpoint_threads.idents,
            *(task.ident for task in self._tasks),
        }
        return (thread for thread in threading.enumerate() if thread.ident not in simulated)


def _words_for(thread: threading.Thread) -> str:
    return f"thread {thread.name!r}"


def _is_stirring(thread: threading.Thread) -> bool:
    """Tell whether a thread can run, or has run since the last look and may want the GIL."""
    if (tid := thread.native_id) is None:
        return True  # It is being started.
    if (found := _state_of(tid)) is None:
        _cpu_nanos.pop(tid, None)
        return False
    has_run, _cpu_nanos[tid] = _cpu_nanos.get(tid) != found[1], found[1]
    return has_run or found[0]


def _state_of(tid: int) -> tuple[bool, int] | None:
    """Return whether a thread can run, and its CPU time, or None if it has ended."""
    try:
        state = real.read_from_proc(f"task/{tid}/stat").rpartition(b") ")[2][:1]
        # This is how Linux numbers the CPU clock of a thread.
        return state in (b"R", b"D"), real.time.clock_gettime_ns(~tid << 3 | 6)
    except OSError as error:
        if error.errno is None:  # A signal handler's TimeoutError must get out.
            raise
        return None


def _frames_of_others() -> dict[int, FrameType]:
    frames = sys._current_frames()
    del frames[_thread.get_ident()]  # This cycle would put off the caller's finalizers.
    return frames


def _stack(frame: FrameType | None) -> list[FrameType]:
    return [f for f in _source.stack(frame) if not _source.is_simulator(f.f_code.co_filename)]


def _place(frame: FrameType) -> object:
    return [(each.f_code, each.f_lineno) for each in _stack(frame)]


def _is_idle(stack: list[FrameType]) -> bool:
    top = stack[0]
    if top.f_globals.get("__name__") == _POOL and top.f_code.co_name == "_worker":
        return True
    is_waiting = top.f_code.co_qualname == "Condition.wait" and top.f_locals["timeout"] is None
    return is_waiting and not any(f.f_code.co_qualname == "_WorkItem.run" for f in stack)


def _is_users_sleeper(thread: threading.Thread, stack: list[FrameType]) -> bool:
    code = stack[0].f_code
    is_asleep = code.co_qualname == "Condition.wait" or "sleep" in code.co_names
    is_users = isinstance(thread, threading.Timer) or any(map(_source.runs_users_code, stack))
    return is_asleep and is_users


def _is_test_runners(thread: threading.Thread, stack: list[FrameType]) -> bool:
    is_xdists = any(str(f.f_globals.get("__name__")).startswith("execnet") for f in stack)
    return is_xdists or thread.name.startswith("pytest_timeout")
