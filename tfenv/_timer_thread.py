"""The thread behind real timers, which lives only while a call is pending."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import final

from tfenv._deadlines import Deadlines
from tfenv._interrupts import import_whole
from tfenv.errors import ResourceExhaustedError


@final
class TimerThread:
    """Implements `Clock.call_at` for a clock that keeps pace with `threading`'s timeouts.

    The thread is a daemon. It logs a callback's exception to the "tfenv" logger and goes on.
    """

    def __init__(self, monotonic_nanos: Callable[[], int]) -> None:
        self._monotonic_nanos = monotonic_nanos
        self._calls: Deadlines[Callable[[], None]] = Deadlines()
        self._wakes_at_nanos = 0
        self.reset()

    def reset(self) -> None:
        """Drop every pending call, in a forked child: they are the parent's to make."""
        # The lock is reentrant, since a finalizer may cancel while its thread holds it.
        self._changed = threading.Condition()
        self._calls.clear()
        self._thread: threading.Thread | None = None

    def call_at(self, deadline_nanos: int, callback: Callable[[], None]) -> Callable[[], None]:
        """See `Clock.call_at`."""
        with self._changed:
            if self._thread is None:
                self._start()
            serial = self._calls.add(deadline_nanos, callback)
            if deadline_nanos < self._wakes_at_nanos:
                self._changed.notify()
        return lambda: self._cancel(serial)

    def _cancel(self, serial: int) -> None:
        with self._changed:
            # The variable keeps the callback, and so its finalizers, until the lock is free.
            callback = self._calls.cancel(serial)
            if callback is not None and not self._calls:
                self._changed.notify()

    def _start(self) -> None:
        thread = threading.Thread(target=self._serve, name="tfenv-timers", daemon=True)
        try:
            thread.start()
        except RuntimeError as error:
            raise ResourceExhaustedError(f"cannot start the timer thread: {error}") from error
        self._thread = thread

    def _serve(self) -> None:
        try:
            while (callback := self._wait_for_due_call()) is not None:
                try:
                    callback()
                except SystemExit:
                    pass  # An exit is no failure in a thread, and it must not end the other timers.
                except BaseException:
                    import_whole("logging")
                    import logging

                    logging.getLogger("tfenv").exception("a timer's callback failed")
                del callback  # The waiting thread must not keep a finished callback alive.
        finally:
            if self._thread is threading.current_thread():
                self._thread = None

    def _wait_for_due_call(self) -> Callable[[], None] | None:
        with self._changed:
            if self._thread is not threading.current_thread():
                return None  # A callback forked, and the child's timers get a thread of their own.
            while (deadline_nanos := self._calls.earliest_nanos()) is not None:
                now_nanos = self._monotonic_nanos()
                if due := self._calls.pop_due(now_nanos):
                    return due[1]
                self._wakes_at_nanos = deadline_nanos
                self._changed.wait(min(deadline_nanos - now_nanos, 10**18) / 1e9)
            self._calls.clear()  # An emptied dict keeps its memory until it is replaced.
            self._thread = None
            return None
