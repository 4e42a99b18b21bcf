"""The block's one alarm, as `signal.alarm` and `setitimer` set it, and how it is delivered."""

import signal
import threading
from collections.abc import Callable
from typing import NamedTuple

from tfenv.testing._sim.core.task import Task
from tfenv.testing._sim.core.waits import Waits

__tracebackhide__ = True


class Setting(NamedTuple):
    deadline_nanos: int
    interval_seconds: float
    cancel: Callable[[], None]


class Alarm:
    def __init__(self, root: Task) -> None:
        self._root = root
        self.setting: Setting | None = None
        self.is_ringing = False

    def ring(self, waits: Waits) -> None:
        """Have the main thread handle SIGALRM, at once if it waits."""
        if self._root.thread is not threading.main_thread():
            _signal_the_main_thread()
            return
        self.is_ringing = True
        if self._root.wait is not None:
            waits.end(self._root)

    def ring_if_due(self, monotonic_nanos: float) -> None:
        """Ring from any thread, to end a computation or a system call, in which no time passes."""
        if (setting := self.setting) is not None and monotonic_nanos >= setting.deadline_nanos:
            if not setting.interval_seconds:
                self.setting = None
            _signal_the_main_thread()

    def is_heard_by(self, task: Task) -> bool:
        """Run the handler of an alarm that is ringing, if the running thread is the one for it."""
        if task is not self._root:
            return False
        self.is_ringing = False
        signal.raise_signal(signal.SIGALRM)
        return True


def _signal_the_main_thread() -> None:
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGALRM)
