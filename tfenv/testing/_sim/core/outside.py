"""Gives real time to whatever outside the simulation may wake one of its threads."""

import contextlib
import sys
from collections.abc import Callable, Collection

import psutil

from tfenv.clock import NANOS_PER_SECOND
from tfenv.testing._sim.core import real
from tfenv.testing._sim.core.settings import Settings
from tfenv.testing._sim.core.steps import Action
from tfenv.testing._sim.core.task import Task
from tfenv.testing._sim.core.waits import Waits

_POLL_SECONDS = 0.002
_MOST_SECONDS_BEFORE_A_DEADLOCK = 1.0


class Outside:
    def __init__(self, settings: Settings) -> None:
        self.woken: dict[int, object] = {}  # Any thread may add a target here, under its id.
        self._seconds_before_a_deadlock = 0.0
        if not settings.is_exploration:
            half = settings.stuck_after_seconds / 2
            self._seconds_before_a_deadlock = min(_MOST_SECONDS_BEFORE_A_DEADLOCK, half)
        # The watchdog must not take a wait for a peer for a stuck thread.
        self._seconds_left_for_peers = self._seconds_for_peers = 0.8 * settings.stuck_after_seconds
        self._older_children: set[psutil.Process] | None = None

    def admit(self, waits: Waits) -> None:
        for key in tuple(self.woken):
            waits.end_all_for(self.woken.pop(key))

    def before_a_process_starts(self) -> None:
        if self._older_children is None:
            self._older_children = _living_children()

    def wait_for_peers(self, waits: Waits, now_nanos: int, is_ending: Callable[[], bool]) -> None:
        """Before time jumps, let it pass for real if a socket's other end may be outside."""
        watching = [task.wait for task in waits.polled if task.wait]
        watching = [wait for wait in watching if wait.action is Action.SOCKET]
        if not watching or self._seconds_left_for_peers <= 0:
            return
        if any(wait.is_partly_outside for wait in watching) or self._has_a_living_child():
            seconds = self._seconds_left_for_peers
            if (deadline_nanos := waits.earliest_nanos()) is not None:
                seconds = min(seconds, (deadline_nanos - now_nanos) / NANOS_PER_SECOND)
            self._wait(waits, seconds, is_ending)
            self._seconds_left_for_peers -= seconds
            if waits.ready:
                self._seconds_left_for_peers = self._seconds_for_peers

    def wait_before_a_deadlock(
        self, waits: Waits, tasks: Collection[Task], is_ending: Callable[[], bool]
    ) -> None:
        # The watchdog's thread is outside too, but wakes nobody.
        has_threads = len(sys._current_frames()) > len(tasks) + 1
        actions = {task.wait.action for task in tasks if task.wait}
        could_help = waits.polled or (has_threads and actions & {Action.NOTIFICATION, Action.ITEM})
        if could_help and self._seconds_left_for_peers > 0:
            self._wait(waits, self._seconds_before_a_deadlock, is_ending)

    def _wait(self, waits: Waits, seconds: float, is_ending: Callable[[], bool]) -> None:
        give_up = real.time.monotonic() + seconds
        while not waits.ready and not is_ending() and real.time.monotonic() < give_up:
            real.time.sleep(_POLL_SECONDS)
            self.admit(waits)
            waits.poll()

    def _has_a_living_child(self) -> bool:
        if self._older_children is not None and _living_children() <= self._older_children:
            self._older_children = None
        return self._older_children is not None


def _living_children() -> set[psutil.Process]:
    living = set()
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if child.status() != psutil.STATUS_ZOMBIE:
                living.add(child)
    return living
