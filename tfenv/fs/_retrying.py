"""`RetryingFileSystem`, which sets the policy, and the retrying of whole calls.

Each backend has one owner of retries. Most network backends are their own, since one call may
take many requests, and each is repeated by itself. Any other gets a `_RetriedCalls` above it.
The owner takes its policy from `current_retrier`.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, final

from tfenv.clock import Clock, Duration, to_nanos
from tfenv.errors import AbortedError, AlreadyExistsError, InvalidArgumentError, NotFoundError
from tfenv.fs._forwarding import ForwardingFileSystem, Interceptor, backend_of, overrides
from tfenv.fs._interface import FileSystem, UpdateMode, WriteMode, Writer
from tfenv.fs._ops import trees
from tfenv.fs._retrier import (
    DEFAULT_DEADLINE_SECONDS,
    TRANSIENT,
    Retrier,
    call_with,
    current_retrier,
)

T = TypeVar("T")

# After a failed write or sync nobody knows what the file holds, and a file is released only once.
_NEVER_REPEATED = (
    *("write", "truncate", "read_back", "sync", "sync_dir"),
    *("close", "abort", "close_reader"),
)
_METHODS = [name for name in vars(FileSystem) if not name.startswith("_")]


@final
class RetryingFileSystem(Interceptor):
    """Repeats what fails with `UnavailableError` or `DeadlineExceededError`.

    Pauses start at 0.1 s and double up to 8 s, with jitter, on `clock` (by default that of
    `Env.default()`). The last error is raised within `deadline` seconds, counted for each
    request and not while a transfer makes progress. A sync is never repeated, nor is a write
    to a file that is changed in place.

    Network backends come wrapped already. Wrapping one again replaces its policy, through any
    `ForwardingFileSystem` too, so there is only one layer of retries.
    """

    def __init__(
        self,
        fs: FileSystem,
        *,
        clock: Clock | None = None,
        deadline: Duration = DEFAULT_DEADLINE_SECONDS,
    ) -> None:
        super().__init__(fs if _is_retried(fs) else _RetriedCalls(fs, ends_stalls=False))
        self._retrier = Retrier(clock, to_nanos(deadline, "deadline"))
        if not self._retrier.deadline_nanos:
            raise InvalidArgumentError("deadline must be more than zero")

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Release 1.0 repeated whole calls in this class, unless `_pacing` was "retries".
        if (pacing := state.pop("_pacing", "retries")) != "retries":
            state["_inner"] = _RetriedCalls(state["_inner"], ends_stalls=pacing == "ends stalls")
        vars(self).update(state)

    def _forward(self, method: str, call: Callable[[], T], *paths: str) -> T:
        return call_with(self._retrier, backend_of(self._inner), call)


def retried_backend(
    fs: FileSystem, clock: Clock, deadline: Duration, *, retries_requests: bool
) -> RetryingFileSystem:
    """Put the policy around a built-in backend, which gives up on a silent server by itself."""
    retrying = RetryingFileSystem(fs, clock=clock, deadline=deadline)
    retrying._inner = fs if retries_requests else _RetriedCalls(fs, ends_stalls=True)
    return retrying


def with_retried_calls(fs: FileSystem) -> FileSystem:
    """Repeat each call of a built-in backend, under whatever policy is current."""
    return _RetriedCalls(fs, ends_stalls=True)


@contextlib.contextmanager
def changing_nothing() -> Iterator[None]:
    """Vouch that a call which fails in this block has had no effect, so no reply was lost."""
    try:
        yield
    except TRANSIENT as error:
        vars(error)["_changed_nothing"] = True
        raise


def _is_retried(fs: FileSystem) -> bool:
    """Say whether `fs` has an owner of retries, with no user's code above that could fail."""
    while not isinstance(fs, RetryingFileSystem):
        if not isinstance(fs, ForwardingFileSystem) or overrides(fs, *_METHODS):
            return False
        fs = fs._inner
    return True


class _RetriedCalls(Interceptor):
    """Repeats whole calls. `ends_stalls` says that the backend gives up on a silent server."""

    def __init__(self, fs: FileSystem, *, ends_stalls: bool) -> None:
        super().__init__(fs)
        self._ends_stalls = ends_stalls

    def _forward(self, method: str, call: Callable[[], T], *paths: str) -> T:
        if method in _NEVER_REPEATED:
            return call()
        return current_retrier().call(call, ends_stalls=self._ends_stalls)

    def _change_once(
        self,
        change: Callable[[], T],
        error_if_done: type[OSError] | tuple[type[OSError], ...],
        settle: Callable[[], T],
    ) -> T:
        """Retry a change whose reply may be lost.

        If a repeat raises `error_if_done`, and an earlier try may have worked, `settle` decides.
        """
        may_have_worked = False

        def attempt() -> T:
            nonlocal may_have_worked
            try:
                return change()
            except error_if_done:
                if may_have_worked:
                    return settle()
                raise
            except TRANSIENT as error:
                may_have_worked |= not vars(error).get("_changed_nothing")
                vars(error)["_changed_nothing"] = not may_have_worked  # A layer above may ask too.
                raise

        return current_retrier().call(attempt, ends_stalls=self._ends_stalls)

    def open_write(self, path: str, mode: WriteMode, *, permissions: int | None = None) -> Writer:
        create = functools.partial(self._inner.open_write, path, mode, permissions=permissions)
        return self._create_once(create, path)

    def try_open_update(self, path: str, mode: UpdateMode) -> Writer | None:
        return self._create_once(lambda: self._inner.try_open_update(path, mode), path)

    def _create_once(self, create: Callable[[], T], path: str) -> T:
        def unknown() -> T:
            reason = "A reply was lost, so it is unknown who created the file"
            raise AbortedError(reason, filename=path)

        return self._change_once(create, AlreadyExistsError, unknown)

    def create_dir(self, path: str) -> None:
        settle = functools.partial(trees.ensure_dir, self._inner, path)
        self._change_once(lambda: self._inner.create_dir(path), AlreadyExistsError, settle)

    def delete_dir(self, path: str) -> None:
        self._change_once(lambda: self._inner.delete_dir(path), NotFoundError, lambda: None)

    def delete_file(self, path: str) -> None:
        self._change_once(lambda: self._inner.delete_file(path), NotFoundError, lambda: None)

    def rename_file(self, src: str, dst: str, *, overwrite: bool) -> None:
        rename = functools.partial(self._inner.rename_file, src, dst, overwrite=overwrite)
        had_source = trees.is_taken(self, src)

        def settle() -> None:
            has_moved = had_source and not trees.is_taken(self._inner, src)
            if not has_moved or not trees.is_taken(self._inner, dst):
                rename()

        self._change_once(rename, (NotFoundError, AlreadyExistsError), settle)

    def try_delete_tree(self, path: str) -> bool:
        delete = functools.partial(self._inner.try_delete_tree, path)
        return self._change_once(delete, NotFoundError, lambda: True)
