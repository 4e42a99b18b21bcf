"""Notices, in real time, a thread that keeps the baton and never calls the scheduler."""

import _thread
import contextlib
import ctypes
import os
import signal
import sys
import threading
from collections.abc import Iterator
from typing import Any, Self

from tfenv.clock import NANOS_PER_SECOND
from tfenv.testing import _source
from tfenv.testing._sim.core import real, ticker
from tfenv.testing._sim.core.scheduler import Scheduler
from tfenv.testing._sim.core.task import Task
from tfenv.testing._sim.failures import Unwind

__tracebackhide__ = True

_DEBUGGERS = ("bdb", "pdb", "pydevd", "_pydevd_bundle", "debugpy")
# Once a run has failed, a stuck thread gets only this long, since the outcome is known.
_GRACE_SECONDS = 0.5
# Once a thread has been abandoned, others are likely to be stuck in the same way.
_LAST_GRACE_SECONDS = 0.1
# SIGURG is chosen because it is ignored by default, and hardly anything else uses it.
_SIGNAL = signal.SIGURG
_CPU_SECONDS_BETWEEN_SIGNALS = 0.005


class Watchdog:
    """Watches `scheduler`, whenever that is set, from the ticker's thread.

    It fails the run of a stuck thread and raises `Unwind` in it. If that has no effect, as in a
    system call, the thread is abandoned. The root cannot be, so a signal interrupts its call.
    """

    def __init__(self, stuck_after_seconds: float) -> None:
        self.scheduler: Scheduler | None = None
        self._limit_seconds = stuck_after_seconds
        self._last_seen: object = None
        self._still_seconds, self._told_to_unwind = 0.0, False
        self._looking = _thread.allocate_lock()  # The end of the watch takes this for good.
        self._signal = _SIGNAL if threading.current_thread() is threading.main_thread() else None
        self._signalled = False
        self._previous_handler: Any = None
        self._shares_the_gil = False

    @contextlib.contextmanager
    def watching(self) -> Iterator[Self]:
        pid = os.getpid()
        with ticker.kept() as ticks:
            if self._signal is not None:
                self._previous_handler = signal.signal(self._signal, self._on_signal)
            try:
                ticks.listeners[self._on_tick] = min(
                    self._limit_seconds / 4, ticker.LONGEST_TICK_SECONDS
                )
                yield self
            finally:
                ticks.listeners.pop(self._on_tick, None)
                self._restore_signals()
                if os.getpid() == pid:
                    real.Lock.acquire(self._looking)

    def share_the_gil(self) -> None:
        """Keep watch even while C code holds the GIL, as `re` does, so that an alarm can end that.

        Such code runs the handlers of signals, and any handler in Python lets other threads run.
        """
        is_main = threading.current_thread() is threading.main_thread()
        if self._signal and is_main and signal.getsignal(signal.SIGVTALRM) is signal.SIG_DFL:
            self._shares_the_gil = True
            signal.signal(signal.SIGVTALRM, _do_nothing)
            real.setitimer(signal.ITIMER_VIRTUAL, *[_CPU_SECONDS_BETWEEN_SIGNALS] * 2)

    def _restore_signals(self) -> None:
        if self._shares_the_gil and signal.getsignal(signal.SIGVTALRM) is _do_nothing:
            real.setitimer(signal.ITIMER_VIRTUAL, 0)
            signal.signal(signal.SIGVTALRM, signal.SIG_IGN)  # This drops one that is on its way.
            signal.signal(signal.SIGVTALRM, signal.SIG_DFL)
        if self._signal is not None:
            signal.signal(self._signal, self._previous_handler or signal.SIG_DFL)

    def _on_tick(self, seconds: float) -> None:
        if real.Lock.acquire(self._looking, False):
            try:
                self._look(seconds)
            finally:
                real.Lock.release(self._looking)

    def _look(self, tick_seconds: float) -> None:
        scheduler = self.scheduler
        seen = scheduler and (scheduler.running, scheduler.steps, scheduler.outside.pauses)
        if scheduler is None or seen != self._last_seen or _is_being_debugged(scheduler.running):
            self._last_seen, self._still_seconds, self._told_to_unwind = seen, 0.0, False
            return
        # Ticks are counted, not timed, so a process that was suspended does not seem stuck.
        self._still_seconds += tick_seconds
        still_nanos = self._still_seconds * NANOS_PER_SECOND
        scheduler.alarm.ring_if_due(scheduler.time.monotonic_nanos + still_nanos)
        grace = _LAST_GRACE_SECONDS if scheduler.abandoned else _GRACE_SECONDS
        if self._still_seconds >= (grace if scheduler.failure else self._limit_seconds):
            self._intervene(scheduler, self._told_to_unwind)
            self._still_seconds, self._told_to_unwind = 0.0, True

    def _intervene(self, scheduler: Scheduler, told_to_unwind: bool) -> None:
        task, steps = scheduler.running, scheduler.steps
        error = scheduler.messages.stuck(task, self._limit_seconds)
        if (scheduler.running, scheduler.steps) != (task, steps):
            return  # The thread moved on while the report was being written.
        scheduler.fail(error, hit_limit=True)
        task.unwinds += 1
        if task is scheduler.root and self._signal is not None:
            self._signalled = True
            signal.pthread_kill(task.ident or 0, self._signal)
        elif not told_to_unwind:
            raise_in_thread = ctypes.pythonapi["PyThreadState_SetAsyncExc"]
            raise_in_thread(ctypes.c_ulong(task.ident or 0), ctypes.py_object(Unwind))
        elif task is not scheduler.root:
            scheduler.abandon(task)
        elif task.unwinds == 2:
            # A root that is not the main thread gets no signals, so it can only be reported.
            print(f"tfenv: {scheduler.failure}", file=sys.stderr, flush=True)

    def _on_signal(self, number: int, frame: object) -> None:
        if self._signalled:
            self._signalled = False
            raise Unwind
        if callable(self._previous_handler):
            self._previous_handler(number, frame)


def _do_nothing(number: int, frame: object) -> None:
    pass


def _is_being_debugged(task: Task) -> bool:
    frames = _source.stack(_source.frame_of(task.ident))
    return any(_source.package_of(frame) in _DEBUGGERS for frame in frames)
