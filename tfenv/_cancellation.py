"""Stopping work that runs on another thread, as Ctrl-C would stop it on the main one."""

from __future__ import annotations

import _thread
import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import TypeVar, final

T = TypeVar("T")


class Cancelled(BaseException):
    """Unwinds cancelled work. It is raised once, so that the work can still clean up."""


@final
class Cancellation:
    """Lets any thread stop the one thread that is inside `run`, where that next waits or checks.

    `caller` is the thread that the work is done for.
    """

    def __init__(self) -> None:
        self.caller: threading.Thread = calling_thread()
        self._lock = threading.RLock()
        self._is_wanted = self._is_raised = False
        self._wakers: list[Callable[[], object]] = []

    def run(self, work: Callable[[], T]) -> T:
        before, _this_thread.cancellation = _this_thread.cancellation, self
        try:
            check()
            return work()
        finally:
            _this_thread.cancellation = before

    def cancel(self) -> None:
        with self._lock:
            self._is_wanted = True
            while self._wakers:
                self._wakers.pop()()


class _ThisThread(_thread._local):
    cancellation: Cancellation | None = None
    is_shielded = False


_this_thread = _ThisThread()


@contextlib.contextmanager
def shielded() -> Iterator[None]:
    """Let the block run to its end. A cancellation takes effect after it."""
    before, _this_thread.is_shielded = _this_thread.is_shielded, True
    try:
        yield
    finally:
        _this_thread.is_shielded = before


def _pending() -> Cancellation | None:
    current = _this_thread.cancellation
    return None if current is None or current._is_raised or _this_thread.is_shielded else current


def is_possible() -> bool:
    """Say whether this thread's work may yet be cancelled."""
    return _pending() is not None


def calling_thread() -> threading.Thread:
    """Return the thread that this one works for, which may be itself."""
    current = _this_thread.cancellation
    return threading.current_thread() if current is None else current.caller


def check() -> None:
    """Raise `Cancelled` if this thread's work has been cancelled."""
    if (current := _this_thread.cancellation) and current._is_wanted and _pending():
        current._is_raised = True
        raise Cancelled


class ended_by:
    """Has a cancellation call `wake`, which ends the wait in the block, and then raises there."""

    def __init__(self, wake: Callable[[], object]) -> None:
        self._wake, self._current = wake, _pending()

    def __enter__(self) -> None:
        if self._current:
            with self._current._lock:
                check()
                self._current._wakers.append(self._wake)

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if self._current:
            with self._current._lock:
                if self._wake in self._current._wakers:
                    self._current._wakers.remove(self._wake)
            # A wait that is cut short may fail in its own way.
            if kind is None or issubclass(kind, Exception):
                check()


def sleep(seconds: float) -> None:
    """Sleep until the time has passed, or this thread's work is cancelled."""
    woken = threading.Event()
    with ended_by(woken.set):
        woken.wait(seconds)
