"""The scheduler: it runs one thread at a time, and moves time when all of them wait.

Simulated threads are real threads. Each is parked on its own lock, its baton, except `running`,
which alone may change the scheduler's state. It calls `switch` where it may be preempted and `wait`
where it would block; either may release another thread's baton and park on its own.

A simulation ends when its block is left, or at its first failure. From then on `ending` is true:
time stands still, nobody is preempted, and waits raise `Unwind` until only the root is left.
"""

from __future__ import annotations

import gc
import sys
import threading
import weakref
from _thread import get_ident
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from tfenv.clock import Clock
from tfenv.testing._sim.core import one_cpu, real
from tfenv.testing._sim.core.steps import READS, UNKNOWN, WRITES, Action, Step, Wait
from tfenv.testing._sim.core.task import Hold, Task, Use
from tfenv.testing._sim.core.virtual_time import VirtualTime
from tfenv.testing._sim.core.waits import Waits
from tfenv.testing._sim.failures import Unwind

__tracebackhide__ = True

# A thread yields after this many steps in a row, so that a polling thread starves no other.
_TIME_SLICE_STEPS = 200
_STEPS_PER_COLLECTION = 10_000
_MAX_UNWINDS = 100
# A thread that never waits gets Unwind at a switch point, after this many steps of the ending.
# Lines wait longer and releases are absent, since an exception there can leave a lock taken.
_STEPS_BEFORE_UNWIND = {
    Action.ACQUIRE: 1000,
    Action.CALL: 1000,
    Action.YIELD: 1000,
    Action.LINE: 2000,
}
_POLL_SECONDS = 0.002

_acquire = real.Lock.acquire
_release = real.Lock.release
_YIELD = Action.YIELD  # Each step needs this member, and an Enum is slow to look one up.


class _Active:
    """Holds the run in progress. Setting attributes of a class instead would slow that class."""

    scheduler: Scheduler | None = None
    run: Any = None  # The pytest plugin finds the scheduler's `Run` here.
    tracer_lock: object = None  # coverage's lock stays real, as it is taken even in the scheduler.


active = _Active()


def current_scheduler() -> Scheduler | None:
    """Return the scheduler that runs the calling thread, or None if real primitives serve it."""
    scheduler = active.scheduler
    if scheduler is None:
        return None
    task = scheduler.running
    return scheduler if task.simulated and task.ident == get_ident() else None


class Policy(ABC):
    """Chooses which thread goes next. `task` is always the running one.

    A policy that needs to know what threads touch defines `on_touch`. Each thread that stands at
    a switch point then has its `step`, and `on_touch` hears of every touch as it happens. That
    includes the touches between switch points, such as those inside `Condition.wait`. Under
    `preempt="sync"` no touch stands for the variables that the user's code shares.
    """

    # The arguments are the task, and a target, `writes` and a file as in `Step`.
    on_touch: Callable[[Task, object, bool, object], None] | None = None

    @abstractmethod
    def preempt(self, task: Task, others: Sequence[Task]) -> int | None:
        """Return the index of the thread to switch to, or None to let `task` go on."""

    @abstractmethod
    def pick(self, task: Task, candidates: Sequence[Task]) -> int:
        """Return the index of the thread to run or to wake. The first has waited longest.

        If `task` is yielding, it is the last candidate.
        """


class Messages(Protocol):
    """Puts into words each way in which the scheduler or the watchdog can fail a run."""

    def deadlock(self, scheduler: Scheduler) -> Exception: ...
    def leftovers(self, scheduler: Scheduler) -> Exception: ...
    def out_of_steps(self, scheduler: Scheduler) -> Exception: ...
    def stuck(self, task: Task, seconds: float) -> Exception: ...
    def abandoned(self, task: Task) -> str: ...


class Scheduler:
    """One run of one schedule. The thread that makes it is the root.

    Before it reports a deadlock, it gives whatever is outside the simulation `outside_seconds` of
    real time to wake a thread. `on_step`, if it is set, sees every step up to the ending.
    """

    def __init__(self, policy: Policy, messages: Messages, max_steps: int) -> None:
        self._policy = policy
        self._on_touch = policy.on_touch
        self.outside_seconds = 0.0
        self.messages = messages
        self.max_steps = max_steps
        self.on_step: Callable[[Scheduler, Action], None] | None = None
        self._waits = Waits()
        self._woken_from_outside: dict[int, object] = {}
        self._unjoined: threading.Thread | None = None
        self._next_collection = _STEPS_PER_COLLECTION
        self._serials: dict[str, int] = {}
        self.root = self.running = Task(0, threading.current_thread(), None)
        self.root.native_id = threading.get_native_id()  # A fork leaves the Thread's id stale.
        self.tasks = {id(self.root.thread): self.root}  # A task leaves this dict when it ends.
        self.started: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
        self.holds: dict[object, Hold] = {}  # The key is the lock.
        self.declared: dict[object, Use] = {}  # A lock's next hold will have this use.
        self.time = VirtualTime()
        self.clock: Clock | None = None
        self.steps = 0
        self.preempts_lines = False
        self.collects_garbage = False
        self.ending = False
        self.failure: BaseException | None = None
        self.hit_limit = False  # The failure is that a thread was stuck, or ran out of steps.
        self.interrupted = False  # The failure came from a signal handler.
        self.abandoned: list[str] = []

    # The stand-ins call these methods, on the running thread.

    def switch(self, action: Action, target: object, writes: bool, file: object = None) -> None:
        """Give other threads a chance to run before a `Step`, or after one that is a release."""
        task = self.running
        if task.no_preempt_depth:
            self.touch(target, writes, file)
            return
        # Making a Step is a large part of a switch, so it is done only for a policy that asks.
        self._step(task, action, self._on_touch and Step(action, target, writes, file=file), None)
        if self.ending:
            task.steps_while_ending += 1
            if task.steps_while_ending > _STEPS_BEFORE_UNWIND.get(action, sys.maxsize):
                self._unwind(task)

    def wait(self, wait: Wait) -> bool:
        """Block, and return False at the deadline. After True, check again what was awaited."""
        task = self.running
        if wait.deadline_nanos is not None and wait.deadline_nanos <= self.time.monotonic_nanos:
            self.switch(Action.YIELD, wait.target, wait.writes)
            return False
        self._step(task, wait.action, self._on_touch and wait, wait)
        # A thread that has just got a lock is not unwound, as it needs that to leave a Condition.
        if task.must_unwind or (
            self.ending and not task.unwinds and wait.action is not Action.LOCK
        ):
            self._unwind(task)
        return not wait.timed_out

    def touch(self, target: object, writes: bool, file: object = None) -> None:
        """Tell the policy what the running thread touches now, and let no other thread run."""
        if self._on_touch is not None:
            self._on_touch(self.running, target, writes, file)
            if self.preempts_lines:  # The rest of the user's line runs with no step of its own.
                self._on_touch(self.running, UNKNOWN, WRITES, None)

    def wake_one(self, target: object, writes: bool, file: object = None) -> None:
        """Note a release of `target`, and make ready one of the threads that wait for it."""
        if self._on_touch is not None:
            self.touch(target, writes, file)
        if waiters := self._waits.by_target.get(id(target)):
            if len(waiters) > 1:
                self.running.steps += 1  # A replay finds each choice by its step's number.
            self._waits.end(waiters[self._pick(self.running, waiters)])

    def next_serial(self, kind: str) -> int:
        """Count from 1 for each kind, afresh in each run."""
        self.touch(self._serials, WRITES)
        self._serials[kind] = serial = self._serials.get(kind, 0) + 1
        return serial

    # These methods begin and end a thread's part in the simulation.

    def add_task(self, task: Task) -> None:
        """Make ready a task whose thread has started and is parked on its baton."""
        task.step = self._on_touch and Step(Action.CALL, task.thread, READS)
        self.touch(task.thread, WRITES)
        self.tasks[id(task.thread)] = task
        self.started.add(task.thread)
        self._waits.end(task)

    def begin_first_turn(self, task: Task) -> None:
        self._take_turn(task)
        task.step = None
        self.touch(task.thread, READS)
        task.simulated = True

    def end_task(self, task: Task) -> None:
        """Hand the baton on for good, as the last act of the running thread."""
        task.simulated = False
        if self.running is task:  # An abandoned thread has lost the baton already.
            self.touch(task.thread, WRITES)
            self.steps += 1
            task.steps += 1
            self._check_step(Action.END)
            self._unjoined = task.thread
            self._leave(task)

    def abandon(self, task: Task) -> None:
        """Go on without the running thread. If it ever wakes, it is no longer simulated."""
        task.simulated = False
        self.abandoned.append(self.messages.abandoned(task))
        # The interpreter would wait for an executor's worker at exit.
        sys.modules["concurrent.futures.thread"]._threads_queues.pop(task.thread, None)
        self._unjoined = None
        self._leave(task)

    def finish(self) -> None:
        """End the simulation, from the root. Return when the other threads are gone."""
        root = self.root
        root.simulated = False
        self._reclaim_baton(root)
        if not self.ending and self.leftovers():
            idle = Wait(Action.IDLE, UNKNOWN, WRITES)
            self._step(root, idle.action, self._on_touch and idle, idle)
            root.simulated = False
            if not self.ending and self.leftovers():
                self.fail(self.messages.leftovers(self))
        self.ending = True
        del self.tasks[id(root.thread)]
        self._waits = Waits(self.tasks.values())
        self._pass_baton(root, self._next_task(root))

    # Any thread may call these methods.

    def fail(self, error: BaseException, *, hit_limit: bool = False) -> None:
        """Begin the ending. The block raises the first error given here."""
        if self.failure is None:
            self.failure = error
            self.hit_limit = hit_limit
        self.ending = True

    def wake_from_outside(self, target: object) -> None:
        """Have the threads that wait for `target` check it again."""
        self._woken_from_outside[id(target)] = target

    # These methods take a step and pass the baton.

    def _step(self, task: Task, action: Action, step: Step | None, wait: Wait | None) -> None:
        if self.steps >= self._next_collection and self.collects_garbage:
            # Automatic collection is off, since it would run finalizers at unrepeatable moments.
            self._next_collection += _STEPS_PER_COLLECTION
            gc.collect(0)
        task.simulated = False
        try:
            task.step = step
            self.steps += 1
            task.steps += 1
            if self.on_step is not None or self.steps > self.max_steps:
                self._check_step(action)
            if wait is not None:
                self._waits.begin(task, wait)
                self._pass_baton(task, self._next_task(task))
            elif self._waits.ready and not self.ending:
                self._offer_baton(task, action)
            if step is not None:
                self.touch(step.target, step.writes, step.file)
        except BaseException as error:
            self._recover(task, error)
            raise
        finally:
            task.step = None
            task.simulated = True

    def _check_step(self, action: Action) -> None:
        if not self.ending and self.on_step is not None:
            self.on_step(self, action)
        if not self.ending and self.steps > self.max_steps:
            self.fail(self.messages.out_of_steps(self), hit_limit=True)

    def _offer_baton(self, task: Task, action: Action) -> None:
        ready = self._waits.ready
        task.steps_in_a_row += 1
        if action is _YIELD or task.steps_in_a_row >= _TIME_SLICE_STEPS:
            ready.append(task)
            self._pass_baton(task, self._next_task(task))
        elif (index := self._policy.preempt(task, ready)) is not None:
            ready.append(task)
            self._pass_baton(task, ready.pop(index))

    def _pass_baton(self, task: Task, successor: Task) -> None:
        task.steps_in_a_row = 0
        if successor is not task:
            self._bring_to_this_cpu(successor)
            # No signal handler can run between these two lines, which `_reclaim_baton` relies on.
            self.running = successor
            _release(successor.baton)
            _acquire(task.baton)
            self._take_turn(task)

    def _leave(self, task: Task) -> None:
        self.tasks.pop(id(task.thread), None)
        self._waits.end_all_for(task.thread)
        successor = self._next_task(task)
        self._bring_to_this_cpu(successor)
        self.running = successor
        _release(successor.baton)

    def _bring_to_this_cpu(self, successor: Task) -> None:
        # During the ending the successor may never run, and after a fork it is the parent's thread.
        if not self.ending and active.scheduler is self:
            one_cpu.confine(successor)

    def _take_turn(self, task: Task) -> None:
        # A thread that has ended still runs its real clean-up, which must not overlap this turn.
        thread, self._unjoined = self._unjoined, None
        if thread is not None:
            real.Thread.join(thread)
        one_cpu.release(task)

    # These methods choose who is next.

    def _next_task(self, task: Task) -> Task:
        ready = self._waits.ready
        if self._woken_from_outside:
            self._admit_outside_wakes()
        if not ready and not self.ending:
            self._when_all_wait()
        if not ready:
            self._choose_one_to_unwind()
        return ready.pop(self._pick(task, ready))

    def _pick(self, task: Task, candidates: list[Task]) -> int:
        return 0 if len(candidates) == 1 or self.ending else self._policy.pick(task, candidates)

    def _when_all_wait(self) -> None:
        """Do the first that applies: poll, end a `wait_idle`, move time, or call a deadlock."""
        waits = self._waits
        waits.poll()
        if not waits.ready:
            waits.end_all_for(UNKNOWN)  # Only `wait_idle` waits for no object in particular.
        if not waits.ready and (deadline_nanos := waits.time_out_earliest()) is not None:
            self.time.jump_to(deadline_nanos)
        if not waits.ready and self._outside_could_help():
            self._wait_for_outside()
        if not waits.ready:
            self.fail(self.messages.deadlock(self))

    def _outside_could_help(self) -> bool:
        waits = [task.wait for task in self.tasks.values() if task.wait is not None]
        if any(wait.poll is not None for wait in waits):
            return True
        # The watchdog's thread is outside too, but wakes nobody.
        outside_threads = len(sys._current_frames()) - len(self.tasks) - 1
        return outside_threads > 0 and any(
            wait.action in (Action.NOTIFICATION, Action.ITEM) for wait in waits
        )

    def _wait_for_outside(self) -> None:
        give_up = real.time.monotonic() + self.outside_seconds
        while not self._waits.ready and not self.ending and real.time.monotonic() < give_up:
            real.time.sleep(_POLL_SECONDS)
            self._admit_outside_wakes()
            self._waits.poll()

    def _admit_outside_wakes(self) -> None:
        for key in tuple(self._woken_from_outside):
            self._waits.end_all_for(self._woken_from_outside.pop(key))

    # These methods end the simulation.

    def leftovers(self) -> list[Task]:
        return [t for t in self.tasks.values() if t is not self.root and not t.thread.daemon]

    def _choose_one_to_unwind(self) -> None:
        if not self.tasks:
            self._waits.end(self.root)
            return
        # Holders are unwound before the threads that wait for their locks. Others take turns.
        tasks = self.tasks.values()
        chosen = next((t for t in tasks if not self._waits_for_a_holder(t)), next(iter(tasks)))
        self.tasks[id(chosen.thread)] = self.tasks.pop(id(chosen.thread))
        chosen.must_unwind = True
        self._waits.end(chosen)

    def _waits_for_a_holder(self, task: Task) -> bool:
        if task.wait is None or task.wait.action is not Action.LOCK:
            return False
        hold = self.holds.get(task.wait.target)
        return hold is not None and hold[0] is not task and id(hold[0].thread) in self.tasks

    def _unwind(self, task: Task) -> None:
        task.must_unwind = False
        task.unwinds += 1
        if task.unwinds > _MAX_UNWINDS and task is not self.root:
            self.abandon(task)
            _acquire(task.baton)  # The thread parks for ever, as it would only catch Unwind again.
        raise Unwind

    def _recover(self, task: Task, error: BaseException) -> None:
        """Get the baton back after an exception, such as Ctrl-C's, at any point of a step."""
        if self.failure is None:
            self.interrupted = True
        self.fail(error)
        self._reclaim_baton(task)
        task.wait = None
        task.must_unwind = False
        # The exception may have cut a change to the waits short, so they are built afresh.
        self._waits = Waits(other for other in self.tasks.values() if other is not task)

    def _reclaim_baton(self, task: Task) -> None:
        while self.running is not task:
            _acquire(task.baton, True, _POLL_SECONDS)
        _acquire(task.baton, False)  # An exception may have left the released baton untaken.
        self._take_turn(task)
