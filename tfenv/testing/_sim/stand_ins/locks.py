"""Stand-ins for the methods of Lock, RLock and SimpleQueue.

The objects stay the real ones. A simulated thread tries the real operation without blocking, and
waits in the scheduler if that fails. Condition, Event, Semaphore, Barrier, Queue and Future are
built on these, and need nothing of their own.
"""

from __future__ import annotations

import _thread
import functools
import queue
import sys
import threading
from types import FrameType
from typing import Any

from tfenv.testing._sim.core import real
from tfenv.testing._sim.core.scheduler import active, current_task
from tfenv.testing._sim.core.task import Action, Task, Wait
from tfenv.testing._sim.stand_ins.callers import PREEMPTIBLE, REAL, switch_point, treatment_of

__tracebackhide__ = True

_CONDITION_WAIT = threading.Condition.wait.__code__
# How long to wait, in real time, for a thread from outside to leave a critical section.
_OUTSIDE_HOLDER_SECONDS = 0.25


def deadline_of(task: Task, timeout: float, blocking: bool = True) -> int:
    """Check the arguments as `Lock.acquire` does, and turn them into a deadline."""
    real.Lock.acquire(_thread.allocate_lock(), blocking, timeout)
    return task.scheduler.time.deadline_after(timeout)


def lock_acquire(lock: object, blocking: bool = True, timeout: float = -1) -> Any:
    task = current_task()
    if task is None or lock is active.tracer_lock:
        return real.Lock.acquire(lock, blocking, timeout)
    caller = sys._getframe(1)
    if caller.f_code is _CONDITION_WAIT:
        return _await_notification(task, lock, blocking, timeout)
    return _acquire(task, caller, real.Lock, lock, blocking, timeout)


def lock_release(lock: object, *exception: object) -> None:
    real.Lock.release(lock)
    if lock is not active.tracer_lock:
        _after_release(lock)


def rlock_acquire(lock: object, blocking: bool = True, timeout: float = -1) -> Any:
    task = current_task()
    if task is None or real.RLock._is_owned(lock):
        return real.RLock.acquire(lock, blocking, timeout)
    return _acquire(task, sys._getframe(1), real.RLock, lock, blocking, timeout)


def rlock_release(lock: object, *exception: object) -> None:
    real.RLock.release(lock)
    if not real.RLock._is_owned(lock):
        _after_release(lock)


def rlock_release_save(lock: object) -> Any:
    """Release every level of an RLock, for `Condition.wait`."""
    state = real.RLock._release_save(lock)
    _after_release(lock)
    return state


def rlock_acquire_restore(lock: object, state: tuple[int, int]) -> None:
    task = current_task()
    if task is None:
        real.RLock._acquire_restore(lock, state)
        return
    _acquire(task, sys._getframe(1), real.RLock, lock, True, -1)
    levels, _ = state
    for _ in range(levels - 1):
        real.RLock.acquire(lock)


def queue_put(items: object, item: object, block: bool = True, timeout: object = None) -> None:
    if task := current_task():
        switch_point(task, Action.CALL)
    real.SimpleQueue.put(items, item)
    _after_release(items)


def queue_get(items: object, block: bool = True, timeout: float | None = None) -> Any:
    task = current_task()
    if task is None or (block and timeout is not None and timeout < 0):
        return real.SimpleQueue.get(items, block, timeout)
    deadline_nanos = deadline_of(task, timeout) if block and timeout is not None else None
    switch_point(task, Action.CALL)
    while block and real.SimpleQueue.empty(items):
        block = task.scheduler.wait(task, Wait(Action.ITEM, items, deadline_nanos))
    try:
        return real.SimpleQueue.get_nowait(items)
    except queue.Empty:
        switch_point(task, Action.RELEASE)
        raise


def queue_get_nowait(items: object) -> Any:
    return queue_get(items, False)


def queue_empty(items: object) -> Any:
    if task := current_task():
        switch_point(task, Action.CALL)
    return real.SimpleQueue.empty(items)


def event_is_set(event: object) -> Any:
    """It takes no lock, but it is how threads look at each other, and loops poll it."""
    if task := current_task():
        switch_point(task, Action.CALL)
    return real.Event.is_set(event)


def _acquire(
    task: Task, caller: FrameType, kind: Any, lock: object, blocking: bool, timeout: float
) -> Any:
    treatment = treatment_of(caller)
    if treatment is REAL:
        return kind.acquire(lock, blocking, timeout)
    scheduler = task.scheduler
    deadline_nanos = None if timeout == -1 else deadline_of(task, timeout, blocking)
    if treatment is PREEMPTIBLE:
        scheduler.switch(task, Action.ACQUIRE)
    while not kind.acquire(lock, False):
        if not blocking:
            return False
        poll = None
        if lock not in scheduler.holds:
            if kind.acquire(lock, True, _OUTSIDE_HOLDER_SECONDS):
                break
            # A `with` that took it before the block will call the real release, which wakes nobody.
            poll = functools.partial(_is_free, kind, lock)
        # After a timeout there is one more try, since the lock may come free at the same instant.
        blocking = scheduler.wait(task, Wait(Action.LOCK, lock, deadline_nanos, poll))
    scheduler.holds[lock] = (task, caller.f_code, caller.f_lasti)
    return True


def _is_free(kind: Any, lock: object) -> bool:
    if not kind.acquire(lock, False):
        return False
    kind.release(lock)
    return True


def _await_notification(task: Task, waiter: object, blocking: bool, timeout: float) -> bool:
    """Take the private lock that `Condition.wait` sleeps on. Nobody holds it in any real sense."""
    deadline_nanos = None if timeout == -1 else deadline_of(task, timeout)
    while not real.Lock.acquire(waiter, False):
        if not blocking:
            # A notification may still arrive between a timeout and the return from the wait.
            task.scheduler.switch(task, Action.RELEASE)
            return False
        blocking = task.scheduler.wait(task, Wait(Action.NOTIFICATION, waiter, deadline_nanos))
    return True


def _after_release(resource: object) -> None:
    """Wake a thread that waits for a lock or a queue, and let others run."""
    scheduler = active.scheduler
    if scheduler is None:
        return
    scheduler.holds.pop(resource, None)
    task = current_task()
    treatment = REAL if task is None else treatment_of(sys._getframe(2))
    if task is None or treatment is REAL:
        scheduler.wake_from_outside(resource)
        return
    scheduler.wake_one(task, resource)
    if treatment is PREEMPTIBLE:
        scheduler.switch(task, Action.RELEASE)
