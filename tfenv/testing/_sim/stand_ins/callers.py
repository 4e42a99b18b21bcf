"""Code that the simulator leaves alone, wholly or in part."""

from __future__ import annotations

import logging
import sys
from types import FrameType
from typing import Any

from tfenv.testing._sim.core import real
from tfenv.testing._sim.core.scheduler import active, current_task
from tfenv.testing._sim.core.task import Action, Task
from tfenv.testing._sim.failures import Unwind

__tracebackhide__ = True

REAL, QUIET, PREEMPTIBLE = "real", "quiet", "preemptible"

# These take locks from inside a trace function, and so at any point in the scheduler.
_TRACERS = frozenset(f"coverage.{part}" for part in ("collector", "pytracer", "sqldata", "sysmon"))
# These time real things: processes, sockets and the test run itself.
_ON_REAL_TIME = _TRACERS | {
    "_pytest.timing",
    "multiprocessing.connection",
    "multiprocessing.queues",
    "socketserver",
    "subprocess",
}
# How often these lock depends on set-up and on what ran before, which would break replays.
_NEVER_PREEMPTED = frozenset({"_py_warnings", "importlib._bootstrap", "logging", "tempfile"})
# Event, Semaphore, Barrier, Queue and Future all lock through these two methods of Condition.
# The rest of `threading` is bookkeeping, and is never preempted either.
_CONDITION_ENTRY_AND_EXIT = ("__enter__", "__exit__")


def treatment_of(caller: FrameType) -> str:
    """Tell how a simulated thread's call to a lock is handled: REAL, QUIET or PREEMPTIBLE."""
    module = caller.f_globals.get("__name__")
    if module == "threading":
        return PREEMPTIBLE if caller.f_code.co_name in _CONDITION_ENTRY_AND_EXIT else QUIET
    return REAL if module in _TRACERS else QUIET if module in _NEVER_PREEMPTED else PREEMPTIBLE


def spare_the_tracers_lock() -> None:
    """coverage's tracer locks from C, so no caller's frame gives it away."""
    take_lock = getattr(sys.gettrace(), "lock_data", None)
    active.tracer_lock = getattr(take_lock, "__self__", None)


def task_for_time() -> Task | None:
    """Return the task that called a stand-in, or None if it should get real time."""
    task = current_task()
    if task is None or sys._getframe(2).f_globals.get("__name__") in _ON_REAL_TIME:
        return None
    return task


def switch_point(task: Task, action: Action) -> None:
    """Let other threads run, unless the stand-in's caller is never preempted."""
    if treatment_of(sys._getframe(2)) is PREEMPTIBLE:
        task.scheduler.switch(task, action)


def add_quiet(change: int) -> None:
    """Begin (1) or end (-1) a stretch in which the calling thread is not preempted."""
    if task := current_task():
        task.quiet = max(0, task.quiet + change)


def begin_import(manager: object) -> None:
    """An import happens only in the first run, so it must not be part of a schedule."""
    real.ImportLock.__enter__(manager)
    add_quiet(1)


def end_import(manager: object, *exception: object) -> None:
    add_quiet(-1)
    real.ImportLock.__exit__(manager, *exception)


def on_collection(phase: str, info: dict[str, Any]) -> None:
    """Nor must finalizers, which may belong to garbage from before the run."""
    add_quiet(1 if phase == "start" else -1)


def after_fork_in_child() -> None:
    """The other threads do not exist in a child, so it goes on in real time."""
    active.scheduler = None


def is_not_about_unwinding(record: logging.LogRecord) -> bool:
    """An executor's worker logs whatever ends it, and being unwound is not news."""
    return not (record.exc_info and isinstance(record.exc_info[1], Unwind))
