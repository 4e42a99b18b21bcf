"""The scheduler: it runs one thread at a time, and moves time when all of them wait.

Simulated threads are real threads. Each is parked on its own lock, its baton, except `running`,
which alone may change the scheduler's state. It calls `switch` where it may be preempted and `wait`
where it would block; either may release another thread's baton and park on its own.

A simulation ends when its block is left, or at its first failure. From then on `ending` is true:
time stands still, nobody is preempted, and waits raise `Unwind` until only the root is left.
"""

from __future__ import annotations

import gc
import math
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Protocol, TypeVar

from tfenv.clock import Clock
from tfenv.testing._sim.core import ending, jitter, real
from tfenv.testing._sim.core.alarm import Alarm
from tfenv.testing._sim.core.hosting import Hosts, Traffic
from tfenv.testing._sim.core.network import Network
from tfenv.testing._sim.core.outside import Outside
from tfenv.testing._sim.core.policy import Policy
from tfenv.testing._sim.core.polling import Polling
from tfenv.testing._sim.core.settings import Settings
from tfenv.testing._sim.core.steps import READS, UNKNOWN, WRITES, Action, Wait
from tfenv.testing._sim.core.task import Hold, Task
from tfenv.testing._sim.core.virtual_time import VirtualTime
from tfenv.testing._sim.core.waits import Waits
from tfenv.testing._sim.failures import Released, Unwind

__tracebackhide__ = True

T = TypeVar("T")

# A thread yields after this many steps in a row, so that a polling thread starves no other.
TIME_SLICE_STEPS = 200
_STEPS_PER_COLLECTION = 10_000
_POLL_SECONDS = 0.002

_acquire = real.Lock.acquire
_release = real.Lock.release
_YIELD = Action.YIELD  # Each step needs this member, and an Enum is slow to look one up.


class Messages(Protocol):
    """Puts into words each way in which the scheduler or the watchdog can fail a run."""

    def deadlock(self, scheduler: Scheduler) -> Exception: ...
    def leftovers(self, scheduler: Scheduler) -> Exception: ...
    def out_of_steps(self, scheduler: Scheduler) -> Exception: ...
    def stuck(self, task: Task, seconds: float) -> Exception: ...
    def unanswered(self, scheduler: Scheduler, cause: str) -> Exception: ...
    def abandoned(self, task: Task) -> str: ...


class Scheduler:
    """One run of one schedule. The thread that makes it is the root.

    `on_step`, if it is set, sees every step up to the ending.
    """

    hosts: Hosts | None = None

    def __init__(
        self, policy: Policy, messages: Messages, settings: Settings, time: VirtualTime
    ) -> None:
        self._policy = policy
        self.observer = policy.observer
        self.messages = messages
        self.settings = settings
        self.max_steps, self.jitter_nanos = settings.max_steps, settings.jitter_nanos
        self.on_step: Callable[[Scheduler, Action, Wait | None], None] | None = None
        self._waits = Waits()
        self._unjoined: threading.Thread | None = None
        self._next_collection = _STEPS_PER_COLLECTION
        self._serials: dict[str, int] = {}
        self.root = self.running = Task(0, threading.current_thread(), None)
        self.tasks = {id(self.root.thread): self.root}  # A task leaves this dict when it ends.
        self.started: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
        self.holds: dict[object, Hold] = {}  # The key is the lock.
        self.time = time
        self.network = Network()
        self.outside = Outside(settings, time, self.network, self.tasks.values())
        self.polling = Polling(time, self.outside, settings)
        self.alarm = Alarm(self.root)
        self.spare_lines = settings.spare_lines
        self.logged_errors: list[BaseException] = []
        self.clock: Clock | None = None
        self.steps = 0
        self.collects_garbage = False
        self.ending = False
        self.failure: BaseException | None = None
        self.hit_limit = False  # The failure is that a thread was stuck, or ran out of steps.
        self.interrupted = False  # The failure came from a signal handler.
        self.abandoned: list[str] = []
        if self.observer:
            self.observer.begin_stride(self.root, self.time.monotonic_nanos)

    # The stand-ins call these methods, on the running thread.

    def may_block(self) -> bool:
        """Tell whether a real wait would hold up no other thread, and may be made in one call."""
        return len(self.tasks) == 1 and not self.time.imitates_real_time

    def switch(self, action: Action, target: object = None, writes: bool = READS) -> None:
        """Give other threads a chance to run. The caller goes on to touch `target`."""
        task = self.running
        if not task.no_preempt_depth:
            self._step(task, action, None)
            if self.jitter_nanos:
                self.take_time()
            if self.ending and ending.has_run_too_long(task, action):
                self._unwind(task)
            if self.alarm.is_ringing and action in (Action.CALL, _YIELD):
                self.alarm.is_heard_by(task)
        if self.observer:
            self.observer.touch(target, writes)

    def wait(self, wait: Wait) -> bool:
        """Block, and return False at the deadline. After True, check again what was awaited."""
        task = self.running
        if self.alarm.is_ringing and self.alarm.is_heard_by(task):
            return self._go_on_after_alarm(wait)
        if wait.deadline_nanos is not None and wait.deadline_nanos <= self.time.monotonic_nanos:
            self.poll(wait.action)
            return False
        task.first_poll = task.polled_at_tick = None
        self._step(task, wait.action, wait)
        task.timed_out_in = wait.action if wait.timed_out else None
        if self.jitter_nanos:
            task.delay_nanos = task.points_since_wait = 0
            self.take_time()
        # A thread that has just got a lock is not unwound, as it needs that to leave a Condition.
        if task.must_unwind or (
            self.ending and not task.unwinds and wait.action is not Action.LOCK
        ):
            self._unwind(task)
        if self.alarm.is_ringing and self.alarm.is_heard_by(task):
            return self._go_on_after_alarm(wait)
        return not wait.timed_out

    def seconds_to_a_deadline(self) -> float:
        nanos = self._waits.earliest_nanos()
        return math.inf if nanos is None else max(nanos - self.time.monotonic_nanos, 0) / 1e9

    def ring_alarm(self) -> None:
        self.alarm.ring(self._waits)

    def _go_on_after_alarm(self, wait: Wait) -> bool:
        # Those who wait in other ways check for themselves what they awaited.
        must_resume = not wait.timed_out and wait.action in (Action.SLEEP, Action.IDLE)
        return self.wait(wait) if must_resume else not wait.timed_out

    def poll(self, action: Action, own_deadline_nanos: int | None = None) -> None:
        """Yield, in place of a wait that has no time left."""
        if not self.ending:
            self.unsimulated(self._note_poll, action, own_deadline_nanos)
        self.switch(_YIELD)

    def on_reading(self) -> None:
        """The running thread is about to read the clock."""
        self.time.note_reading()
        if self.jitter_nanos:
            self.take_time()
        elif nanos := self.polling.nanos_of_a_reading(self.steps):
            self.wait(Wait(Action.SLEEP, None, self.time.monotonic_nanos + nanos))

    def take_time(self) -> None:
        """Let jitter hold the running thread up here."""
        task = self.running
        if self.ending or task.no_preempt_depth:
            return
        if nanos := jitter.next_delay(task, self.jitter_nanos, self.choose):
            delay = Wait(Action.HELD_UP, None, self.time.monotonic_nanos + nanos)
            self._step(task, delay.action, delay)
            task.must_unwind = False  # An exception here could leave a lock taken.

    def choose(self, what: Action, count: int) -> int:
        self.running.steps += 1  # A replay finds each choice by its step's number.
        if count == 1 or self.ending:
            return 0
        choice = self._policy.choose(self.running, what, count)
        if choice and what is Action.TIMERS and self.on_step:
            self.unsimulated(self.on_step, self, what, None)
        return choice

    def touch(self, target: object, writes: bool) -> None:
        """Say what the running thread touches now, and let no other thread run."""
        if self.observer:
            self.observer.touch(target, writes)

    def wake_one(self, target: object) -> None:
        """Note a release of `target`, and make ready one of the threads that wait for it."""
        if self.observer:
            self.observer.touch(target, WRITES)
        if waiters := self._waits.by_target.get(id(target)):
            if len(waiters) > 1:
                self.running.steps += 1
            self.unsimulated(self._waits.end, waiters[self._pick(self.running, waiters)])

    def wake_polled(self) -> None:
        """Make ready the threads whose sockets the running one has just given work."""
        self.unsimulated(self._waits.poll)

    def carry(self, traffic: Traffic) -> Waits:
        """Move this traffic from now on. It is given the waits, to set some of them aside."""
        self._waits.traffic = traffic
        return self._waits

    def unsimulated(self, function: Callable[..., T], *arguments: object) -> T:
        """Call a function with the real primitives, and no switch point."""
        task = self.running
        task.simulated = False
        try:
            return function(*arguments)
        finally:
            task.simulated = True

    def next_serial(self, kind: str) -> int:
        """Count from 1 for each kind, afresh in each run."""
        self.touch(self._serials, WRITES)
        self._serials[kind] = serial = self._serials.get(kind, 0) + 1
        return serial

    # These methods begin and end a thread's part in the simulation.

    def add_task(self, task: Task) -> None:
        """Make ready a task whose thread has started and is parked on its baton."""
        if self.observer:
            self.observer.started(task)
        self.tasks[id(task.thread)] = task
        self.started.add(task.thread)
        self._waits.end(task)

    def begin_first_turn(self, task: Task) -> None:
        self._join_ended_thread()
        if self.observer:
            self.observer.begin_stride(task, self.time.monotonic_nanos)
        task.simulated = True
        if self.jitter_nanos:
            self.take_time()

    def end_task(self, task: Task) -> None:
        """Hand the baton on for good, as the last act of the running thread."""
        task.simulated = False
        if self.running is task:  # An abandoned thread has lost the baton already.
            self.touch(task.thread, WRITES)
            self.steps += 1
            task.steps += 1
            self._check_step(Action.END, None)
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

    def remove(self, tasks: list[Task]) -> None:
        """Never run these parked threads again."""
        waits = self._waits
        for task in tasks:
            del self.tasks[id(task.thread)]
            if task.wait is not None:
                waits.end(task)
            waits.ready.remove(task)
        # They may have been woken for a lock or an item in the place of a thread that goes on.
        for task in self.tasks.values():
            if task.wait and task.wait.action in (Action.LOCK, Action.ITEM):
                waits.end(task)
        for task in tasks:
            waits.end_all_for(task.thread)

    def finish(self) -> None:
        """End the simulation, from the root. Return when the other threads are gone."""
        root = self.root
        root.simulated = False
        self._reclaim_baton(root)
        if not self.ending and (self.leftovers() or self._is_a_library_at_work()):
            self._step(root, Action.IDLE, Wait(Action.IDLE, UNKNOWN))
            root.simulated = False
            if not self.ending and self.leftovers():
                self.fail(self.messages.leftovers(self))
        self.ending = True
        self.touch(UNKNOWN, WRITES)  # The ending cuts short whatever a daemon is doing.
        del self.tasks[id(root.thread)]
        for task in list(filter(ending.outlives, self.tasks.values())):
            del self.tasks[id(task.thread)]
            task.is_released = True
            _release(task.baton)
        if self.tasks:
            self._waits = Waits(self.tasks.values())
            self._pass_baton(root, self._next_task(root))

    def fail(self, error: BaseException, *, hit_limit: bool = False) -> None:
        """Begin the ending. The block raises the first error given here, by any thread."""
        if self.failure is None:
            self.failure = error
            self.hit_limit = hit_limit
        self.ending = True

    # These methods take a step and pass the baton.

    def _step(self, task: Task, action: Action, wait: Wait | None) -> None:
        if self.steps >= self._next_collection and self.collects_garbage:
            # Automatic collection is off, since it would run finalizers at unrepeatable moments.
            self._next_collection += _STEPS_PER_COLLECTION
            gc.collect(0)
        task.simulated = False
        try:
            self.steps += 1
            task.steps += 1
            if self.on_step is not None or self.steps > self.max_steps:
                self._check_step(action, wait)
            if self.steps >= self.polling.busy_from_step and not self.ending:
                self.polling.on_busy(self.steps, self._waits)
            if wait is not None:
                self._waits.begin(task, wait)
                self._pass_baton(task, self._next_task(task))
            elif self._waits.ready and not self.ending:
                self._offer_baton(task, action)
            if self.observer:
                self.observer.begin_stride(task, self.time.monotonic_nanos)
        except BaseException as error:
            if not task.is_released:
                self._recover(task, error)
            raise
        finally:
            task.simulated = True

    def _check_step(self, action: Action, wait: Wait | None) -> None:
        if not self.ending and self.on_step is not None:
            self.on_step(self, action, wait)
        if not self.ending and self.steps > self.max_steps:
            self.fail(self.messages.out_of_steps(self), hit_limit=True)

    def _offer_baton(self, task: Task, action: Action) -> None:
        ready = self._waits.ready
        task.steps_in_a_row += 1
        if action is _YIELD or task.steps_in_a_row >= TIME_SLICE_STEPS:
            ready.append(task)
            self._pass_baton(task, self._next_task(task))
        elif (index := self._policy.preempt(task, ready)) is not None:
            ready.append(task)
            self._pass_baton(task, ready.pop(index))

    def _pass_baton(self, task: Task, successor: Task) -> None:
        task.steps_in_a_row = 0
        if successor is not task:
            # No signal handler can run between these two lines, which `_reclaim_baton` relies on.
            self.running = successor
            _release(successor.baton)
            _acquire(task.baton)
            if task.is_released:
                raise task.death.begin() if task.death else Released
            self._join_ended_thread()

    def _leave(self, task: Task) -> None:
        self.tasks.pop(id(task.thread), None)
        self._waits.end_all_for(task.thread)
        successor = self._next_task(task)
        self.running = successor
        _release(successor.baton)

    def _join_ended_thread(self) -> None:
        # A thread that has ended still runs its real clean-up, which must not overlap this turn.
        thread, self._unjoined = self._unjoined, None
        if thread is not None:
            real.Thread.join(thread)

    # These methods choose who is next.

    def _next_task(self, task: Task) -> Task:
        ready = self._waits.ready
        if self.outside.woken:
            self.outside.admit(self._waits)
        while not ready and not self.ending:  # Traffic may arrive and wake nobody.
            self._when_all_wait()
        if not ready:
            unwound = ending.next_to_unwind(self.tasks, self.holds) if self.tasks else self.root
            self._waits.end(unwound)
        return ready.pop(self._pick(task, ready))

    def _pick(self, task: Task, candidates: list[Task]) -> int:
        return 0 if len(candidates) == 1 or self.ending else self._policy.pick(task, candidates)

    def _when_all_wait(self) -> None:
        """Do the first that applies: poll, end a `wait_idle`, move time, or call a deadlock."""
        waits, cause = self._waits, None
        waits.poll()
        if not waits.ready and id(UNKNOWN) in waits.by_target and not self._is_any_held_up():
            cause = self.outside.wait_for_threads_to_block(waits, lambda: self.ending)
            if not waits.ready:
                waits.end_all_for(UNKNOWN)  # Only `wait_idle` waits for no object in particular.
        elif not waits.ready:
            cause = self.outside.wait(waits, lambda: self.ending)
        if cause:
            self.fail(self.messages.unanswered(self, cause), hit_limit=True)
        if self.ending:
            return
        if not waits.ready and (deadline_nanos := waits.earliest_nanos()) is not None:
            self.time.jump_to(deadline_nanos)
            waits.time_out(deadline_nanos)
            self.polling.on_rest(self.steps)
            return
        if not waits.ready:
            self.outside.wait_before_a_deadlock(waits, lambda: self.ending)
        if not waits.ready:
            self.fail(self.messages.deadlock(self))

    def _is_any_held_up(self) -> bool:
        return any(t.wait and t.wait.action is Action.HELD_UP for t in self.tasks.values())

    def _note_poll(self, action: Action, own_deadline_nanos: int | None) -> None:
        self.outside.admit(self._waits)
        self.polling.on_poll(self.running, action, self.steps, self._waits, own_deadline_nanos)

    # These methods end the simulation.

    def leftovers(self) -> list[Task]:
        return [t for t in self.tasks.values() if t is not self.root and ending.is_left_over(t)]

    def _is_a_library_at_work(self) -> bool:
        return any(task.is_librarys and task.wait is None for task in self.tasks.values())

    def _unwind(self, task: Task) -> None:
        task.must_unwind = False
        task.unwinds += 1
        if task.unwinds > ending.MAX_UNWINDS and task is not self.root:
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
        self._join_ended_thread()
