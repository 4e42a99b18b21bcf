"""A thread whose result, or exception, comes back from `join`."""

from __future__ import annotations

import atexit
import contextvars
import math
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, Generic, Self, TypeVar, final

from tfenv.clock import NANOS_PER_SECOND, Duration, to_nanos
from tfenv.errors import AbortedError, DeadlineExceededError, FailedPreconditionError
from tfenv.threads._checks import check_callable, check_name
from tfenv.threads._launch import Launcher
from tfenv.threads._options import ThreadOptions

T = TypeVar("T")

# These handles hold an exception, which is reported at exit if nobody has seen it by then.
_unjoined_failures: weakref.WeakValueDictionary[int, Thread[Any]] = weakref.WeakValueDictionary()


@final
class Thread(Generic[T]):
    """The handle that `Env.start_thread` returns. Leaving `with` joins it.

    An exception that nobody joins goes to `threading.excepthook`, when the handle is dropped or
    else when `atexit` handlers run. Before Python 3.13, a `multiprocessing` child skips those
    handlers, so there join a handle that you keep. If a `with` block and its thread both fail, the
    block's exception propagates, and the thread's goes to the hook.

    If Ctrl-C interrupts `join`, or a pool's `shutdown`, call it again to finish the wait.
    Otherwise, before Python 3.13, the process exits without waiting for that thread.
    """

    _thread: threading.Thread
    _result: T
    _error: BaseException | None = None
    _returned = False
    _was_joined = False
    _error_is_unseen = False

    def __init__(self) -> None:
        self._process = os.getpid()

    @property
    def name(self) -> str:
        """The thread's name, whose first 15 bytes show in `top -H`."""
        return self._thread.name

    def is_alive(self) -> bool:
        """Return whether the thread is still running."""
        return self._thread.is_alive()

    def join(self, timeout: Duration | None = None) -> T:
        """Wait for the thread, then return its function's result or raise its exception.

        Any thread may join, any number of times. After `timeout` the error is
        `DeadlineExceededError`, and the thread runs on. The timeout is `threading`'s, which the
        simulator drives but a `FakeClock` alone does not. A thread that joins itself, or one that
        was running in the parent of a forked process, gives `FailedPreconditionError`.
        """
        self._wait(timeout)
        if self._error is not None:
            self._was_joined, self._error_is_unseen = True, False
            raise self._error
        if not self._returned and self._process == os.getpid():
            raise AbortedError(f"thread {self.name!r} was killed before it returned")
        if not self._returned:
            raise FailedPreconditionError(f"thread {self.name!r} belongs to the parent process")
        return self._result

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._wait(None)
        if self._error is None or self._was_joined:
            return
        if error is None:
            self.join()
        self._report()  # The block's own exception propagates, so the thread's is only reported.

    def __repr__(self) -> str:
        return f"<Thread {self.name!r} {'running' if self.is_alive() else 'finished'}>"

    def __del__(self) -> None:
        self._report()

    def _wait(self, timeout: Duration | None) -> None:
        seconds = None
        if timeout is not None and timeout != math.inf:
            seconds = min(to_nanos(timeout, "timeout") / NANOS_PER_SECOND, threading.TIMEOUT_MAX)
        if self._thread is threading.current_thread():
            raise FailedPreconditionError(f"thread {self.name!r} cannot join itself")
        self._thread.join(seconds)
        if self._thread.is_alive():
            raise DeadlineExceededError(f"thread {self.name!r} is still running after {seconds} s")

    def _report(self) -> None:
        error = self._error
        if error is not None and self._error_is_unseen and self._process == os.getpid():
            self._error_is_unseen = False
            details = (type(error), error, error.__traceback__, getattr(self, "_thread", None))
            threading.excepthook(threading.ExceptHookArgs(details))


def start_thread(
    fn: Callable[..., T],
    args: tuple[Any, ...] = (),
    *,
    name: str | None = None,
    options: ThreadOptions | None = None,
) -> Thread[T]:
    """Call `fn(*args)` on a new thread, in a copy of the caller's context."""
    check_callable(fn)
    check_name(name)
    launcher = Launcher(options)
    handle: Thread[T] = Thread()
    # The thread holds its handle weakly, so that it can tell when nobody is left to join it.
    find_handle = weakref.ref(handle)
    context = contextvars.copy_context()

    def run() -> None:
        try:
            result = context.run(fn, *args)
        except BaseException as error:
            if not _keep_for_join(error, find_handle()):
                raise
        else:
            if (owner := find_handle()) is not None:
                owner._result, owner._returned = result, True

    handle._thread = launcher.launch(run, name or getattr(fn, "__name__", "tfenv-thread"))
    return handle


def _keep_for_join(error: BaseException, handle: Thread[Any] | None) -> bool:
    """Give a thread's exception to its handle. Return False if the thread must also raise it."""
    # This is not inside `run`, since the traceback keeps that frame and must not keep the handle.
    if handle is not None:
        handle._error = error
        if isinstance(error, Exception):
            handle._error_is_unseen = True
            _unjoined_failures[id(handle)] = handle
            return True
    # An exit is no failure. Any other exception has no handle, or may be tearing the thread down.
    return isinstance(error, SystemExit)


@atexit.register
def _report_unjoined_failures() -> None:
    for handle in list(_unjoined_failures.values()):
        handle._report()
