"""A `threading.Thread` that can still be waited for after Ctrl-C."""

from __future__ import annotations

import math
import os
import threading
import time
from typing import final

_POLL_SECONDS = 0.005


@final
class JoinableThread(threading.Thread):
    """Before Python 3.13, an interrupted `join` marks a running thread as ended, for good."""

    _running_in: int | None = None  # A process id tells a forked child that it lacks the thread.

    def run(self) -> None:
        self._running_in = os.getpid()
        try:
            super().run()
        finally:
            self._running_in = None

    def is_alive(self) -> bool:
        return super().is_alive() or self._running_in == os.getpid()

    def join(self, timeout: float | None = None) -> None:
        super().join(timeout)
        left = math.inf if timeout is None else timeout
        # This polls, since an event would cost every thread something for the sake of a rare case.
        while left > 0 and self._running_in and not super().is_alive() and self.is_alive():
            time.sleep(min(left, _POLL_SECONDS))
            left -= _POLL_SECONDS
