"""The one rule about what lies outside a block: while it may end a wait, time passes for real.

Whatever the block did not make is outside, and so is every process. A *cause* is one such thing
that may yet act. Each gets `stuck_after` real seconds of silence. The clock then jumps, unless that
would time out a wait for an answer that the cause owes, which fails the run instead.
"""

import os
from collections.abc import Callable, Collection

from tfenv.clock import NANOS_PER_SECOND
from tfenv.testing._sim.core import real
from tfenv.testing._sim.core.network import Network
from tfenv.testing._sim.core.outside_threads import OutsideThreads
from tfenv.testing._sim.core.rewrites import Rewrites
from tfenv.testing._sim.core.settings import Settings
from tfenv.testing._sim.core.steps import Action
from tfenv.testing._sim.core.task import Task
from tfenv.testing._sim.core.virtual_time import VirtualTime
from tfenv.testing._sim.core.waits import Waits

_SHORTEST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.0001, 0.002
_MOST_SECONDS_BEFORE_A_DEADLOCK = 1.0

# The key is the words for a cause and a number that tells it from its like. True means it owes.
Causes = dict[tuple[str, int], bool]


class Outside:
    def __init__(
        self, settings: Settings, time: VirtualTime, network: Network, tasks: Collection[Task]
    ) -> None:
        self._settings, self._time, self._network, self._tasks = settings, time, network, tasks
        self.woken: dict[int, object] = {}  # Any thread may add a target here, under its id.
        self.own: set[int] = set()  # These are the ids of the block's conditions and queues.
        self.children: set[int] = set()
        self.unanswered_messages = 0  # `multiprocessing` has sent this many more than it got.
        self.threads = OutsideThreads(tasks)
        self.rewrites = Rewrites(time, self._pause)
        self.pauses = 0  # The watchdog sees by this count that the scheduler is not stuck.
        self.given_up: dict[str, None] = {}  # The clock has jumped past these causes.
        self._silent_seconds: dict[tuple[tuple[str, int], bool], float] = {}
        self.never_blocking: set[str] = set()  # `wait_idle` has stopped waiting for these threads.
        self._next_look, self._pauses_at_last_look = 0.0, 0

    def admit(self, waits: Waits) -> None:
        for key in list(self.woken):  # With no GIL, `list` copies in one step and `tuple` does not.
            waits.end_all_for(self.woken.pop(key))

    def wait_for_threads_to_block(self, waits: Waits, is_ending: Callable[[], bool]) -> str | None:
        """Pass no time, and stop early if a task is ready. Return a thread that forbids going on.

        That is one which will not block, although it was at rest before the block gave it work.
        """
        if not self.threads.have_existed:
            return None
        give_up = real.time.monotonic() + self._settings.stuck_after_seconds
        throughout = stirring = set(self.threads.stirring()) - self.never_blocking
        while True:
            self.admit(waits)
            waits.poll()
            if waits.ready or not stirring or is_ending():
                return None
            if real.time.monotonic() > give_up:
                self.never_blocking |= stirring
                self.given_up |= dict.fromkeys(sorted(stirring))
                at_work = self.threads.at_work(counts_sleepers=False)
                owing = {words for (words, _), owes in at_work.items() if owes}
                return min((throughout & owing).difference(self.threads.restless), default=None)
            self._pause(_SHORTEST_PAUSE_SECONDS)
            stirring = set(self.threads.stirring()) - self.never_blocking
            throughout = throughout & stirring

    def note_rests(self) -> None:
        """Wait again for threads that have come to rest, since the block may give them work."""
        start = real.time.monotonic()
        if self.pauses == self._pauses_at_last_look and start < self._next_look:
            return
        for _ in range(2):  # The first pause lets a thread finish what it has just reported.
            self._pause(_LONGEST_PAUSE_SECONDS)
            stirring = self.threads.stirring()
        self.never_blocking.intersection_update(stirring)
        # To look takes at most a tenth of the time, unless the block has waited for the outside.
        self._next_look = start + 10 * (real.time.monotonic() - start)
        self._pauses_at_last_look = self.pauses

    def wait(self, waits: Waits, is_ending: Callable[[], bool]) -> str | None:
        """Wait until a thread is ready or the clock may jump. Return the cause that forbids it."""
        if self.given_up:  # A silent thread may have been woken since.
            self.wait_for_threads_to_block(waits, is_ending)
        deadline_nanos = waits.earliest_nanos()
        start, pause = real.time.monotonic(), _SHORTEST_PAUSE_SECONDS
        start_nanos = now_nanos = self._time.monotonic_nanos
        forbidding = None
        while True:
            causes = self._causes(waits)
            if causes or self.threads.have_existed:
                # The outside may have acted just before it came to rest.
                self.admit(waits)
                waits.poll()
            if waits.ready:
                self._silent_seconds.clear()
            if waits.ready or not causes or is_ending():
                break
            if not self._listen(causes, pause):
                forbidding = self._give_up(causes, deadline_nanos)
                break
            seconds = real.time.monotonic() - start
            # To look less often in a long wait leaves the CPU to whatever is awaited.
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS * min(1 + 10 * seconds, 10))
            now_nanos = start_nanos + int(seconds * NANOS_PER_SECOND)
            if deadline_nanos and now_nanos >= deadline_nanos:
                now_nanos = deadline_nanos
                break
        if now_nanos != start_nanos:
            self._time.jump_to(now_nanos, keeps_pace=True)
        return forbidding

    def slows_a_tick(self, waits: Waits, nanos: int) -> int:
        """Return how much of a tick may pass for threads that poll, having spent it for real."""
        if causes := self._causes(waits):
            seconds = min(nanos / NANOS_PER_SECOND, 10 * _LONGEST_PAUSE_SECONDS)
            if self._listen(causes, seconds):
                return round(seconds * NANOS_PER_SECOND)
            self.given_up |= {words: None for words, _ in causes}
        return nanos

    def wait_before_a_deadlock(self, waits: Waits, is_ending: Callable[[], bool]) -> None:
        """Give a last moment to what shows no cause, such as a thread that C code started."""
        actions = {task.wait.action for task in self._tasks if task.wait}
        may_be_told = self.threads.exist and actions & {Action.NOTIFICATION, Action.ITEM}
        if self._settings.is_exploration or self.given_up or not (waits.polled or may_be_told):
            return
        seconds = min(_MOST_SECONDS_BEFORE_A_DEADLOCK, self._settings.stuck_after_seconds / 2)
        give_up = real.time.monotonic() + seconds
        while not waits.ready and not is_ending() and real.time.monotonic() < give_up:
            self._pause(_LONGEST_PAUSE_SECONDS)
            self.admit(waits)
            waits.poll()

    def _causes(self, waits: Waits) -> Causes:
        causes: Causes = {}
        # An exploration would pay for that in each run, and could not replay it.
        hears_the_unasked = not self._settings.is_exploration
        if self.children:
            self.children = set(filter(is_running, self.children))
            owes = self.unanswered_messages > 0
            for pid in self.children:
                # One that owes an answer is not silent while it computes, or starts up.
                causes["a process", hash((pid, owes and _cpu_tenths(pid)))] = owes
        for task in waits.polled:
            assert task.wait is not None
            if task.wait.is_outside:
                causes["a process, lock or thread that is not simulated", task.number] = False
            for descriptor in task.wait.descriptors():
                if self._network.is_inside(descriptor) is False:
                    owes = descriptor in self._network.unanswered
                    causes["a socket or pipe that leaves the simulation", descriptor] = owes
                elif hears_the_unasked and self._network.may_be_called_back(descriptor):
                    causes["a connection from outside the simulation", 0] = False
        if self.threads.exist:
            causes |= self.threads.at_work(counts_sleepers=hears_the_unasked)
            if self.threads.may_act_unasked:
                for key, tasks in waits.by_shared.items():
                    if key not in self.own and not all(task.is_idle_in_a_pool for task in tasks):
                        causes["a thread that shares an event, queue or future", key] = False
        return causes

    def _listen(self, causes: Causes, seconds: float) -> bool:
        """Pause, unless every cause has been silent for too long."""
        silent, limit = self._silent_seconds, self._settings.stuck_after_seconds
        if all(silent.get(cause, 0) >= limit for cause in causes.items()):
            return False
        start = real.time.monotonic()
        self._pause(seconds)
        seconds = real.time.monotonic() - start
        for cause in causes.items():
            silent[cause] = silent.get(cause, 0) + seconds
        return True

    def _pause(self, seconds: float) -> None:
        self.pauses += 1
        real.time.sleep(seconds)

    def _give_up(self, causes: Causes, deadline_nanos: int | None) -> str | None:
        waits = [task.wait for task in self._tasks if task.wait]
        due = [wait for wait in waits if wait.deadline_nanos == deadline_nanos]
        is_timeout = not all(wait.is_sleep or wait.action is Action.SLEEP for wait in due)
        is_blocked = deadline_nanos is None and any(wait.is_outside for wait in waits)
        for (words, _), owes in causes.items():
            if (owes and is_timeout) or is_blocked:
                return words
        self.given_up |= {words: None for words, _ in causes}
        return None


def _cpu_tenths(pid: int) -> int:
    """Return the tenths of a second that a child has computed for, by Linux's clock for that."""
    try:
        return int(real.time.clock_gettime(~pid << 3 | 2) * 10)
    except OSError:  # Another thread has just collected its status.
        return 0


def is_running(pid: int) -> bool:
    """Tell whether a child process has yet to end, and leave its status to be collected."""
    try:
        return real.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is None
    except ChildProcessError:
        return False
