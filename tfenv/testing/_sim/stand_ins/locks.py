"""Stand-ins for the methods of Lock, RLock and SimpleQueue.

The objects stay the real ones. A simulated thread tries the real operation without blocking, and
waits in the scheduler if that fails. Condition, Event, Semaphore, Barrier, Queue and Future are
built on these, and need nothing of their own.
"""

import _thread
import functools
import queue
from types import FrameType
from typing import Any

from tfenv.testing._sim.core import real
from tfenv.testing._sim.core.active import active, current_scheduler
from tfenv.testing._sim.core.scheduler import Scheduler
from tfenv.testing._sim.core.steps import READS, WRITES, Action, Wait
from tfenv.testing._sim.failures import Released
from tfenv.testing._sim.stand_ins import callers
from tfenv.testing._sim.stand_ins.callers import PREEMPTIBLE, REAL, find_caller, treatment_of

__tracebackhide__ = True

_CONDITION_WAIT = getattr(real.Condition.wait, "__code__", None)
# A thread from outside the simulation gets this much real time to leave a critical section.
_OUTSIDE_HOLDER_SECONDS = 0.25
_LONGEST_WAIT = _thread.TIMEOUT_MAX
_real_acquire, _real_release = real.Lock.acquire, real.Lock.release
# Each use of a lock needs these members, and an Enum is slow to look one up.
_ACQUIRE, _RELEASE, _NOTIFICATION = Action.ACQUIRE, Action.RELEASE, Action.NOTIFICATION


def deadline_of(scheduler: Scheduler, timeout: float, blocking: bool = True) -> int:
    """Check the arguments as `Lock.acquire` does, and turn them into a deadline."""
    if not (blocking and type(timeout) in (int, float) and 0 <= timeout <= _thread.TIMEOUT_MAX):
        real.Lock.acquire(_thread.allocate_lock(), blocking, timeout)
    return scheduler.time.deadline_after(timeout)


def lock_acquire(lock: object, blocking: bool = True, timeout: float = -1) -> Any:
    scheduler = current_scheduler()
    if scheduler is None or lock is active.tracer_lock:
        return real.Lock.acquire(lock, blocking, timeout)
    caller = find_caller()
    if caller.f_code is _CONDITION_WAIT:
        if not blocking:
            timeout = 0
        deadline_nanos = None if timeout == -1 else deadline_of(scheduler, timeout)
        return _await_notification(scheduler, caller.f_locals["self"], lock, deadline_nanos)
    return _acquire(scheduler, caller, real.Lock, lock, blocking, timeout)


def lock_release(lock: object, *exception: object) -> None:
    real.Lock.release(lock)
    if lock is not active.tracer_lock:
        _after_release(lock, find_caller() if current_scheduler() else None)


def rlock_acquire(lock: object, blocking: bool = True, timeout: float = -1) -> Any:
    scheduler = current_scheduler()
    if scheduler is None or real.RLock._is_owned(lock):
        return real.RLock.acquire(lock, blocking, timeout)
    return _acquire(scheduler, find_caller(), real.RLock, lock, blocking, timeout)


def rlock_release(lock: object, *exception: object) -> None:
    real.RLock.release(lock)
    if not real.RLock._is_owned(lock):
        _after_release(lock, find_caller() if current_scheduler() else None)


def rlock_release_save(lock: object) -> Any:
    """Release every level of an RLock, for `Condition.wait`."""
    state = real.RLock._release_save(lock)
    _after_release(lock, find_caller() if current_scheduler() else None)
    return state


def rlock_acquire_restore(lock: object, state: tuple[int, int]) -> None:
    if current_scheduler() is None:
        real.RLock._acquire_restore(lock, state)
        return
    levels, _ = state
    for _ in range(levels):
        rlock_acquire(lock)


def queue_put(items: object, item: object, block: bool = True, timeout: object = None) -> None:
    callers.switch_point(Action.CALL, items, WRITES)
    if (scheduler := current_scheduler()) and scheduler.outside.never_blocking:
        scheduler.outside.note_rests()
    real.SimpleQueue.put(items, item)
    if scheduler:
        scheduler.outside.own.add(id(items))  # Its age cannot be told, so who fills it decides.
    _after_release(items, find_caller() if current_scheduler() else None)


def queue_get(items: object, block: bool = True, timeout: float | None = None) -> Any:
    scheduler = current_scheduler()
    if scheduler is None or (block and timeout is not None and timeout < 0):
        return real.SimpleQueue.get(items, block, timeout)
    deadline_nanos = deadline_of(scheduler, timeout) if block and timeout is not None else None
    callers.switch_point(Action.CALL, items, WRITES)
    is_poll = not block
    while block and real.SimpleQueue.empty(items):
        shared = None if id(items) in scheduler.outside.own else items
        try:
            block = scheduler.wait(Wait(Action.ITEM, items, deadline_nanos, shared=shared))
        except Released:
            return real.SimpleQueue.get(items)
        scheduler.touch(items, WRITES)
    try:
        return real.SimpleQueue.get_nowait(items)
    except queue.Empty:
        # An item may still arrive before the caller acts on having found none.
        if is_poll:
            callers.poll_point(Action.ITEM)
        else:
            callers.switch_point(_RELEASE, None, READS)
        raise


def locking_queue_get(items: object, block: bool = True, timeout: float | None = None) -> Any:
    """Stand in for `Queue.get`, which gives up with no wait when it has no time."""
    try:
        return real.Queue.get(items, block, timeout)
    except queue.Empty:
        if not block or timeout == 0:
            callers.poll_point(Action.ITEM)
        raise


def queue_get_nowait(items: object) -> Any:
    return queue_get(items, False)


def queue_empty(items: object) -> Any:
    callers.switch_point(Action.CALL, items, READS)
    return real.SimpleQueue.empty(items)


def init_condition(condition: object, lock: object = None) -> None:
    real.Condition.__init__(condition, lock)
    if scheduler := current_scheduler():
        scheduler.outside.own.add(id(condition))


def event_is_set(event: Any) -> Any:
    """Offer a switch here although no lock is taken, since loops poll an event."""
    if current_scheduler():
        # The step names the event's lock, because that is what `set` and `clear` touch.
        callers.switch_point(Action.CALL, event._cond._lock, READS)
    return real.Event.is_set(event)


def event_wait(event: Any, timeout: float | None = None) -> Any:
    """Wait as the original does, but in fewer steps, since periodic threads do little else."""
    scheduler, condition = current_scheduler(), event._cond
    is_plain = timeout is None or (type(timeout) in (int, float) and 0 < timeout < _LONGEST_WAIT)
    if scheduler is None or not is_plain:
        return real.Event.wait(event, timeout)
    lock = condition._lock
    scheduler.switch(_ACQUIRE, lock, WRITES)
    if not _real_acquire(lock, False):
        return real.Event.wait(event, timeout)
    try:
        if event._flag:
            return True
        condition._waiters.append(waiter := real.held_lock())
    finally:
        _real_release(lock)
    deadline_nanos = None if timeout is None else scheduler.time.deadline_after(timeout)
    is_notified = False
    try:
        is_notified = _await_notification(scheduler, condition, waiter, deadline_nanos)
    finally:
        if not is_notified:
            try:  # noqa: SIM105
                condition._waiters.remove(waiter)
            except ValueError:  # `set` came just after the timeout.
                pass
    return is_notified


def reading(kind: object, name: str) -> dict[str, object]:
    """Return a stand-in, by name, for a method that only looks and is no switch point."""

    def read(target: object) -> object:
        if scheduler := current_scheduler():
            scheduler.touch(target, READS)
        return getattr(kind, name)(target)

    return {name: read} if hasattr(kind, name) else {}  # RLock has `locked` only from 3.14.


def _acquire(
    scheduler: Scheduler, caller: FrameType, kind: Any, lock: object, blocking: bool, timeout: float
) -> Any:
    treatment = treatment_of(caller)
    if treatment is REAL:
        return kind.acquire(lock, blocking, timeout)
    if scheduler.outside.never_blocking:  # A queue or an event takes a lock to hand over work.
        scheduler.outside.note_rests()
    deadline_nanos = None if timeout == -1 else deadline_of(scheduler, timeout, blocking)
    if treatment is PREEMPTIBLE:
        scheduler.switch(_ACQUIRE, lock, WRITES)
    else:
        scheduler.touch(lock, WRITES)
    is_poll = not blocking and treatment is PREEMPTIBLE
    while not kind.acquire(lock, False):
        if not blocking:
            if is_poll:
                scheduler.poll(Action.LOCK)
            return False
        poll = None
        if lock not in scheduler.holds:
            if kind.acquire(lock, True, _OUTSIDE_HOLDER_SECONDS):
                break
            # A `with` that took the lock before the block calls the real release, which wakes
            # no simulated thread. So the scheduler has to poll the lock.
            poll = functools.partial(_is_free, kind, lock)
        # After a timeout there is one more try, since the lock may come free at the same instant.
        wait = Wait(Action.LOCK, lock, deadline_nanos, poll)
        wait.is_outside = poll is not None and scheduler.outside.threads.exist
        blocking = scheduler.wait(wait)
        scheduler.touch(lock, WRITES)
    scheduler.holds[lock] = (scheduler.running, caller.f_code, caller.f_lasti)
    return True


def _is_free(kind: Any, lock: object) -> bool:
    if not kind.acquire(lock, False):
        return False
    kind.release(lock)
    return True


def _await_notification(
    scheduler: Scheduler, condition: object, lock: object, deadline_nanos: int | None
) -> bool:
    """Take the private lock that a waiter sleeps on. It is a signal, and has no holder."""
    has_time = True
    shared = None if id(condition) in scheduler.outside.own else condition
    while True:
        if scheduler.observer:
            scheduler.observer.touch(lock, WRITES)
        if _real_acquire(lock, False):
            return True
        if not has_time:
            # A notification may still arrive between a timeout and the return from the wait.
            scheduler.switch(_RELEASE, lock, WRITES)
            return False
        try:
            wait = Wait(_NOTIFICATION, lock, deadline_nanos)
            wait.shared = shared
            has_time = scheduler.wait(wait)
        except Released:
            return bool(_real_acquire(lock))


def _after_release(target: object, caller: FrameType | None) -> None:
    """Wake a thread that waits for a lock or a queue, and let others run.

    `caller` is None if the calling thread is not simulated.
    """
    scheduler = active.scheduler
    if scheduler is None:
        return
    scheduler.holds.pop(target, None)
    treatment = REAL if caller is None else treatment_of(caller)
    if treatment is REAL:
        scheduler.outside.woken[id(target)] = target
        return
    scheduler.wake_one(target)
    if treatment is PREEMPTIBLE:
        scheduler.switch(_RELEASE)
