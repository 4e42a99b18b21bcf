"""Stand-ins for starting and joining threads."""

import contextlib
import functools
import logging
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from tfenv.testing import _source
from tfenv.testing._sim.core import real
from tfenv.testing._sim.core.active import active, current_scheduler
from tfenv.testing._sim.core.hosting import Place
from tfenv.testing._sim.core.scheduler import Scheduler
from tfenv.testing._sim.core.steps import READS, Action, Wait
from tfenv.testing._sim.core.task import Task
from tfenv.testing._sim.failures import Unwind
from tfenv.testing._sim.report import messages
from tfenv.testing._sim.stand_ins import lines, real_waits
from tfenv.testing._sim.stand_ins.callers import find_caller, switch_point
from tfenv.testing._sim.stand_ins.locks import deadline_of
from tfenv.testing._sim.stand_ins.repeatable import ThreadsInOrder
from tfenv.threads._thread import _unjoined_failures

__tracebackhide__ = True

_POOLS_WORKER = real.find("concurrent.futures.thread", "_worker")


def start(thread: threading.Thread) -> None:
    scheduler = current_scheduler()
    if scheduler is None or getattr(thread, "_ident", True) is not None:
        real.Thread.start(thread)  # The real start refuses a started or uninitialized thread.
        return
    if scheduler.ending:
        raise Unwind
    caller = find_caller()
    parent, origin = scheduler.running, _source.site_of(caller)
    if not (origin and origin.is_users):
        origin = parent.origin or origin
    child = Task(scheduler.next_serial("task"), thread, origin)
    is_tfenvs = _source.package_of(caller) == "tfenv"
    child.is_librarys = not (is_tfenvs or _source.runs_users_code(caller))
    # The whole process shares fsspec's loop, and nothing would start it again after a kill.
    if parent.starts_on and thread.name != "fsspecIO":
        child.host = child.starts_on = parent.starts_on
    parent.simulated = False
    try:
        _start_parked(scheduler, child)
        scheduler.add_task(child)
    finally:
        parent.simulated = True
    scheduler.switch(Action.CALL)


@contextlib.contextmanager
def starting_on(task: Task, host: Place | None) -> Iterator[None]:
    """Have the threads that `task` starts belong to a host, which cannot be killed meanwhile."""
    before, task.starts_on = task.starts_on, host
    task.no_preempt_depth += 1
    try:
        yield
    finally:
        task.starts_on = before
        task.no_preempt_depth -= 1


def start_new_thread(function: Callable[..., object], args: Any, *rest: Any) -> Any:
    is_valid = callable(function) and isinstance(args, tuple) and [*map(type, rest)] in ([], [dict])
    if current_scheduler() is None or not is_valid:
        return real.start_new_thread(function, args, *rest)
    thread = threading.Thread(None, function, None, args, *rest, daemon=True)
    thread.start()
    return thread.ident


def join(thread: threading.Thread, timeout: float | None = None) -> None:
    scheduler = current_scheduler()
    if scheduler is None or thread is scheduler.running.thread:
        real.Thread.join(thread, timeout)
        return
    deadline_nanos = None if timeout is None else deadline_of(scheduler, max(timeout, 0))
    if scheduler.observer:
        scheduler.observer.joins(thread, is_timed=timeout is not None)
    if id(thread) not in scheduler.tasks:  # The thread has ended, or is not a simulated one.
        scheduler.switch(Action.CALL)
        is_running = functools.partial(real.Thread.is_alive, thread)
        if thread not in scheduler.started and not scheduler.may_block():
            real_waits.wait(scheduler, lambda: not is_running(), timeout)
            timeout = 0
        elif thread not in scheduler.started and is_running():
            real_waits.timed(scheduler.unsimulated, real.Thread.join, thread, timeout)
            timeout = 0
        scheduler.unsimulated(real.Thread.join, thread, timeout)
    while id(thread) in scheduler.tasks:
        if not scheduler.wait(Wait(Action.JOIN, thread, deadline_nanos)):
            return
    if scheduler.observer:
        scheduler.observer.joined(thread)


def is_alive(thread: threading.Thread) -> Any:
    switch_point(Action.CALL, thread, READS)
    return real.Thread.is_alive(thread)


def report_failure(scheduler: Scheduler, task: Task, error: BaseException) -> None:
    """Fail the block with an exception that nothing in its thread caught."""
    # What a thread raises while it is being unwound is a consequence, not a cause.
    if not isinstance(error, SystemExit) and not task.unwinds:
        error.add_note(messages.raised_in(task.thread, task.origin))
        scheduler.fail(error)


def is_not_about_unwinding(record: logging.LogRecord) -> bool:
    """Filter the log of an executor, whose worker logs whatever ends it, even `Unwind`."""
    return not (record.exc_info and isinstance(record.exc_info[1], Unwind))


@contextlib.contextmanager
def except_hook() -> Iterator[None]:
    """Stand in for the hook, which gets the exceptions that nobody joins.

    It is not in the table, since pytest sets a hook of its own while that may be installed.
    """
    original = threading.excepthook

    def hook(details: Any) -> None:
        scheduler = active.scheduler
        if scheduler is None or details.thread not in scheduler.started:
            original(details)
        elif scheduler.failure is None:
            details.exc_value.add_note(messages.raised_in(details.thread, None))
            scheduler.fail(details.exc_value)
        elif scheduler.failure is not details.exc_value:
            scheduler.failure.add_note(messages.also_raised(details.thread, details.exc_value))

    threading.excepthook = hook
    try:
        yield
    finally:
        if threading.excepthook is hook:
            threading.excepthook = original


def report_unjoined_failures(scheduler: Scheduler) -> None:
    """Send to that hook the exceptions of this run that handles still keep for a `join`."""
    if _unjoined_failures:
        for handle in list(_unjoined_failures.values()):
            if getattr(handle, "_thread", None) in scheduler.started:
                handle._report()


def _start_parked(scheduler: Scheduler, task: Task) -> None:
    """Start the real thread, and return once it is about to wait for its first turn."""
    thread = task.thread
    attributes = vars(thread)
    own_run, daemon = attributes.get("run"), thread.daemon
    parked = real.held_lock()
    attributes["run"] = functools.partial(_run, scheduler, task, thread.run, parked)
    # The thread starts as a daemon, so that it cannot hold up the exit if it is abandoned.
    attributes["_daemonic"] = True
    # The real start waits for `_started`, which is set before the thread reaches `_run`.
    started = attributes["_started"]
    started.wait = functools.partial(real.Lock.acquire, parked)
    started.set = functools.partial(setattr, started, "_flag", True)  # So it has nobody to wake.
    try:
        real.Thread.start(thread)
    except Exception:
        _restore(thread, own_run, daemon)
        raise
    except BaseException as interrupt:
        # The new thread may exist already. If so, it wakes, sees that it has no turn, and ends.
        scheduler.fail(interrupt)
        real.Lock.release(task.baton)
        raise
    _restore(thread, own_run, daemon)
    task.ident = thread.ident


def _restore(thread: threading.Thread, own_run: object, daemon: bool) -> None:
    attributes = vars(thread)
    del attributes["_started"].wait, attributes["_started"].set, attributes["run"]
    if own_run is not None:
        attributes["run"] = own_run
    attributes["_daemonic"] = daemon


def _run(scheduler: Scheduler, task: Task, run: Callable[[], object], parked: object) -> None:
    real.Lock.release(parked)
    real.Lock.acquire(task.baton)
    if scheduler.running is not task:  # An interrupt or a kill cut this thread's start short.
        return
    # A pool's worker is given a weak reference to the pool, which `Thread.run` drops at its end.
    is_in_a_pool = getattr(task.thread, "_target", None) is _POOLS_WORKER
    find_pool = vars(task.thread)["_args"][0] if is_in_a_pool else None
    try:
        scheduler.begin_first_turn(task)
        lines.call(scheduler, run)
    except BaseException as error:
        if not task.death:
            if task.is_released:
                raise
            report_failure(scheduler, task, error)
    finally:
        task.simulated = False
        if task.death:
            task.death.finish()
        if (task.unwinds or task.death) and find_pool:
            _leave_pool(task.thread, find_pool())
        scheduler.end_task(task)


def _leave_pool(worker: threading.Thread, pool: Any) -> None:
    """Let a `ThreadPoolExecutor` that outlasts the block start a new worker when it needs one."""
    sys.modules["concurrent.futures.thread"]._threads_queues.pop(worker, None)
    if pool is not None:
        pool._threads = ThreadsInOrder.fromkeys(
            each for each in pool._threads if each is not worker
        )
        pool._idle_semaphore = threading.Semaphore(0)
