"""A computation in progress, which other callers of its key wait for."""

from __future__ import annotations

import contextvars
import threading
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, final

from tfenv.errors import FailedPreconditionError

if TYPE_CHECKING:
    import asyncio

MISSING: Any = object()


@final
class _Dependencies:
    """What a computation waits for. It holds no result, since a context may keep it for long."""

    __slots__ = ("others",)

    def __init__(self) -> None:
        self.others: list[_Dependencies] = []

    def leads_to(self, target: _Dependencies) -> bool:
        seen, unvisited = {self}, [self]
        while unvisited:
            for other in unvisited.pop().others[:]:
                if other not in seen:
                    seen.add(other)
                    unvisited.append(other)
        return target in seen


# A context variable follows a computation into the tasks and threads that it starts.
_computing: contextvars.ContextVar[_Dependencies | None] = contextvars.ContextVar(
    "tfenv.cache.computing", default=None
)


@final
class Computation:
    """A computation ends with a value, an error, or neither if it was abandoned.

    `with computation:` marks the block that computes, and keeps its error for the callers.

    A thread computes inside `with computation.running:`, and other threads wait for that lock.
    Python releases it wherever Ctrl-C lands, so they cannot be left waiting.
    """

    def __init__(self, running: threading.Lock | None = None) -> None:
        self.running = running
        self.value: Any = MISSING
        self.error: Exception | None = None
        self.callers = 1
        self.is_over = False
        self.task: asyncio.Task[None] | None = None
        self.ended: Future[None] | None = None  # Only a second caller needs this future.
        self._dependencies = _Dependencies()

    def add_caller(self) -> None:
        """Add a caller, who is to `wait` or to await `ended`. The table's lock is held."""
        self.callers += 1
        if self.ended is None:
            self.ended = Future()
            self.ended.set_running_or_notify_cancel()  # No caller can cancel a running future.

    def wait(self) -> None:
        """Block until the computation has ended, after `add_caller`."""
        if self.running:
            with self.running:
                return
        assert self.ended
        self.ended.result()

    def is_worth_waiting_for(self) -> bool:
        """Return False if the computation is over, or its task's event loop has stopped."""
        return not self.is_over and (self.task is None or self.task.get_loop().is_running())

    def outcome(self) -> Any:
        """Return the value, or `MISSING` if the computation was abandoned, or raise the error."""
        if self.error is not None:
            raise self.error
        return self.value

    def begin_wait(self, key: object) -> None:
        """Note that the caller needs this result, and raise if that is a wait for itself.

        Call `end_wait` afterwards, even if this raises.
        """
        if (caller := _computing.get()) is None:
            return
        # The wait is noted before the search, so that two threads cannot close a circle unseen.
        caller.others.append(self._dependencies)
        if self._dependencies.leads_to(caller):
            raise FailedPreconditionError(
                f"the computation of key {key!r} asks for its own result, directly or through"
                " other keys"
            )

    def end_wait(self) -> None:
        if (caller := _computing.get()) is not None and self._dependencies in caller.others:
            caller.others.remove(self._dependencies)

    def __enter__(self) -> None:
        self._outer = _computing.get()
        _computing.set(self._dependencies)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        # `ContextVar.reset` would fail when the collector closes a coroutine in another context.
        if _computing.get() is self._dependencies:
            _computing.set(self._outer)
        # An interrupt or a cancellation is not shared, so that the other callers try again.
        if isinstance(error, Exception):
            self.error = error
        return self.error is not None
