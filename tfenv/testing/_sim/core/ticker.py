"""The one real thread that all watchdogs share, which `threading` does not list."""

import _thread
import contextlib
import os
from collections.abc import Callable, Iterator

from tfenv.testing._sim.core import real

__tracebackhide__ = True

LONGEST_TICK_SECONDS = 0.05


class Ticker:
    def __init__(self) -> None:
        # Each is told the length of every tick, and has as its value the longest that suits it.
        self.listeners: dict[Callable[[float], None], float] = {}
        self.holders = 0
        self.stop, self.stopped = real.held_lock(), real.held_lock()

    def start(self) -> None:
        started = real.held_lock()
        try:
            real.start_new_thread(self._run, (started,))
            real.Lock.acquire(started)
        except BaseException:
            real.Lock.release(self.stop)
            raise

    def _run(self, started: _thread.LockType) -> None:
        running.append(self)
        real.Lock.release(started)
        try:
            while True:
                seconds = min(self.listeners.copy().values(), default=LONGEST_TICK_SECONDS)
                if real.Lock.acquire(self.stop, True, seconds):
                    return
                for listener in self.listeners.copy():
                    listener(seconds)
        finally:
            running.remove(self)
            real.Lock.release(self.stopped)


running: list[Ticker] = []
os.register_at_fork(after_in_child=running.clear)


@contextlib.contextmanager
def kept() -> Iterator[Ticker]:
    """Have the thread run. A caller with many blocks to run holds this around them all."""
    if not (ticker := next((each for each in running if each.holders), None)):
        (ticker := Ticker()).start()
    ticker.holders += 1
    try:
        yield ticker
    finally:
        ticker.holders -= 1
        if not ticker.holders and ticker in running:
            real.Lock.release(ticker.stop)
            real.Lock.acquire(ticker.stopped)
