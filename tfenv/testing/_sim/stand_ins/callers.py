"""Tells who called a stand-in, since some code must get real primitives or not be preempted."""

import sys
from types import FrameType

from tfenv.testing._sim.core import real
from tfenv.testing._sim.core.active import active, current_scheduler
from tfenv.testing._sim.core.scheduler import Scheduler
from tfenv.testing._sim.core.steps import Action

__tracebackhide__ = True

REAL, NOT_PREEMPTED, PREEMPTIBLE = "real", "not preempted", "preemptible"

_SIMULATOR = "tfenv.testing._sim."
# Frames are slow to look at, and `find_caller`'s own and the next are always the simulator's.
_KNOWN_FRAMES = 2
# These modules take locks from inside a trace function, and so at any point in the scheduler.
_TRACERS = frozenset(f"coverage.{part}" for part in ("collector", "pytracer", "sqldata", "sysmon"))
# These modules time real things: processes, and the test run itself.
_ON_REAL_TIME = _TRACERS | {
    "_pytest.timing",
    "multiprocessing.connection",
    "multiprocessing.queues",
    "multiprocessing.synchronize",
    "pytest_benchmark.fixture",
    "pytest_benchmark.timers",
    "pytest_timeout",
    "subprocess",
    "tfenv._fork",
}
# How often these modules lock depends on what ran before, so switches there would break replays.
_NEVER_PREEMPTED = frozenset({"_py_warnings", "importlib._bootstrap", "logging", "tempfile"})
# Event, Semaphore, Barrier, Queue and Future all lock through these two methods of Condition.
# The rest of `threading` only keeps its own records, and is never preempted.
_CONDITION_ENTRY_AND_EXIT = ("__enter__", "__exit__")


def find_caller() -> FrameType:
    """Return the first frame outside the simulator, however many of its own lie in between."""
    frame = sys._getframe(_KNOWN_FRAMES)
    while _SIMULATOR in (frame.f_globals.get("__name__") or "") and frame.f_back:
        frame = frame.f_back
    return frame


def treatment_of(caller: FrameType) -> str:
    """Tell how a simulated thread's call to a lock goes: REAL, NOT_PREEMPTED or PREEMPTIBLE."""
    module = caller.f_globals.get("__name__")
    if module == "threading":
        return PREEMPTIBLE if caller.f_code.co_name in _CONDITION_ENTRY_AND_EXIT else NOT_PREEMPTED
    if module in _TRACERS:
        return REAL
    return NOT_PREEMPTED if module in _NEVER_PREEMPTED else PREEMPTIBLE


def is_on_real_time(caller: FrameType) -> bool:
    return caller.f_globals.get("__name__") in _ON_REAL_TIME


def scheduler_for_time(*, reads_clock: bool = False) -> Scheduler | None:
    """Return the scheduler whose time the caller sees, or None if it should get real time."""
    scheduler = current_scheduler()
    if scheduler is None or is_on_real_time(caller := find_caller()):
        return None
    if reads_clock and treatment_of(caller) is PREEMPTIBLE:
        scheduler.on_reading()
    return scheduler


def switch_point(action: Action, target: object, writes: bool) -> None:
    """Let other threads run before a step, if its caller is simulated and may be preempted."""
    if scheduler := current_scheduler():
        if treatment_of(find_caller()) is PREEMPTIBLE:
            scheduler.switch(action, target, writes)
        else:
            scheduler.touch(target, writes)


def poll_point(action: Action) -> None:
    """Yield after a try that failed, on the same terms."""
    if (scheduler := current_scheduler()) and treatment_of(find_caller()) is PREEMPTIBLE:
        scheduler.poll(action)


def exempt_coverage_lock() -> object:
    """Keep the lock of coverage's C tracer real. No frame shows that the tracer is its caller."""
    take_lock = getattr(sys.gettrace(), "lock_data", None)
    active.tracer_lock = getattr(take_lock, "__self__", None)
    return active.tracer_lock


def hold_off_preemption(change: int) -> None:
    """Begin (1) or end (-1) a stretch in which the calling thread is not preempted."""
    if scheduler := current_scheduler():
        task = scheduler.running
        task.no_preempt_depth = max(0, task.no_preempt_depth + change)


def begin_import(manager: object) -> None:
    """Stop preemption in an import, which happens only in the first run and would not replay."""
    real.ImportLock.__enter__(manager)
    hold_off_preemption(1)


def end_import(manager: object, *exception: object) -> None:
    hold_off_preemption(-1)
    real.ImportLock.__exit__(manager, *exception)


def on_collection(phase: str, info: object) -> None:
    """Stop preemption in a collection, whose finalizers may belong to garbage of earlier runs."""
    hold_off_preemption(1 if phase == "start" else -1)
