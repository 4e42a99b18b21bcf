"""A computation in progress, which other callers of its key wait for."""

from __future__ import annotations

import contextvars
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, final

from tfenv.errors import FailedPreconditionError

if TYPE_CHECKING:
    import asyncio

ABANDONED: Any = object()


@final
class _Needs:
    """The computations that one waits for. It holds no result, as a context may keep it long."""

    __slots__ = ("others",)

    def __init__(self) -> None:
        self.others: list[_Needs] = []

    def leads_to(self, target: _Needs) -> bool:
        seen, unvisited = {self}, [self]
        while unvisited:
            for other in unvisited.pop().others[:]:
                if other not in seen:
                    seen.add(other)
                    unvisited.append(other)
        return target in seen


# A context variable, so that it follows a computation into the tasks and threads that it starts.
_computing: contextvars.ContextVar[_Needs | None] = contextvars.ContextVar(
    "tfenv.cache.computing", default=None
)


@final
class Flight:
    """It ends with a value, an error, or neither if it was abandoned.

    `with flight:` marks a block as the computation, and keeps the block's error for its callers.
    """

    def __init__(self) -> None:
        self.value: Any = ABANDONED
        self.error: Exception | None = None
        self.callers = 1
        self.is_over = False
        self.task: asyncio.Task[None] | None = None
        self.ended: Future[None] | None = None  # Made only if someone comes to wait.
        self._needs = _Needs()

    def board(self) -> None:
        """Add a caller, who is to wait for `ended`. The store's lock is held."""
        self.callers += 1
        if self.ended is None:
            self.ended = Future()
            self.ended.set_running_or_notify_cancel()  # Now no waiter can cancel it.

    def is_stranded(self) -> bool:
        """Return whether waiting is no use, as when its event loop has stopped."""
        return self.is_over or (self.task is not None and not self.task.get_loop().is_running())

    def outcome(self) -> Any:
        """Return the value or `ABANDONED`, or raise the error."""
        if self.error is not None:
            raise self.error
        return self.value

    def begin_wait(self, key: object) -> None:
        """Note that the caller needs this result, and raise if that is a wait for itself.

        Call `end_wait` afterwards, even if this raises.
        """
        if (caller := _computing.get()) is None:
            return
        # Noted before the search, so that of two who close a circle at once, one must see it.
        caller.others.append(self._needs)
        if self._needs.leads_to(caller):
            raise FailedPreconditionError(
                f"the computation of key {key!r} asks for its own result, directly or through"
                " other keys"
            )

    def end_wait(self) -> None:
        if (caller := _computing.get()) is not None and self._needs in caller.others:
            caller.others.remove(self._needs)

    def __enter__(self) -> None:
        self._outer = _computing.get()
        _computing.set(self._needs)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        # Not `reset`, which fails when the collector closes a coroutine in another context.
        if _computing.get() is self._needs:
            _computing.set(self._outer)
        # An interrupt or a cancellation is the leader's alone: the others try again.
        if isinstance(error, Exception):
            self.error = error
        return self.error is not None
