"""`RetryingFileSystem`, which sets the policy, and the retrying of whole calls.

Each backend has one owner of retries. Most network backends are their own, since one call may
take many requests, and each is repeated by itself. Any other gets a `_RetriedCalls` above it.
The owner has a policy of its own, which a `RetryingFileSystem` replaces for the length of a call.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, final

from tfenv import _old_pickles
from tfenv.clock import Clock, Duration
from tfenv.errors import AbortedError, AlreadyExistsError, NotFoundError
from tfenv.fs._built_in import BuiltIn
from tfenv.fs._forwarding import ForwardingFileSystem, Interceptor, overrides
from tfenv.fs._interface import FileSystem, UpdateMode, WriteMode, Writer, passing
from tfenv.fs._ops import trees
from tfenv.fs._retrier import DEFAULT_DEADLINE_SECONDS, TRANSIENT, Retrier, new_retrier
from tfenv.fs._write_options import WriteOptions

T = TypeVar("T")

# After a failed write or sync nobody knows what the file holds, and a file is released only once.
_NEVER_REPEATED = (
    *("write", "truncate", "read_back", "sync", "sync_dir"),
    *("close", "abort", "close_reader"),
)
_METHODS = [
    name for name in vars(FileSystem) if callable(getattr(FileSystem, name)) and name[0] != "_"
]


@final
class RetryingFileSystem(Interceptor):
    """Repeats what fails with `UnavailableError` or `DeadlineExceededError`.

    Pauses start at 0.1 s and double up to 8 s, with jitter, on `clock` (by default that of
    `Env.default()`). The last error is raised within `deadline` seconds, counted for each request
    and not while a transfer makes progress. A sync is never repeated, nor is a write to a file that
    is changed in place.

    Network backends retry already, with their clients' own retries turned off. Wrapping one
    replaces its policy, through any `ForwardingFileSystem` too. The outermost wrapper sets the
    policy, so retries never multiply. Those backends spend the deadline in this way:

    - An attempt in which no byte moves ends after a quarter of the deadline, or after 1,000,000
      seconds if that is sooner. One that moves about 400 KiB in each quarter is never cut off, even
      over TLS.
    - No attempt begins after half of the deadline, which leaves time to clean up.
    - A pause is at least the server's `Retry-After`. If that would pass the deadline, the call
      fails at once.
    - The wait for a free connection is no silence while other requests are moving.
    - An S3 server gets an extra second for each 16 MiB copied, 256 MiB stored or 100 keys deleted.
    """

    __module__ = "tfenv.fs"

    def __init__(
        self,
        fs: FileSystem,
        *,
        clock: Clock | None = None,
        deadline: Duration = DEFAULT_DEADLINE_SECONDS,
    ) -> None:
        self._retrier = new_retrier(clock, deadline)
        self._wrapped = fs
        self._settings: dict[str, Any] = {"clock": clock, "deadline": deadline}
        own, sees_every_failure = _own_retrier(fs)
        self._replaced = own or self._retrier
        super().__init__(
            fs if sees_every_failure else _RetriedCalls(fs, self._replaced, ends_stalls=False)
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(RetryingFileSystem, **self._settings), (self._wrapped,)

    __setstate__ = _old_pickles.restore_retrying

    def _forward(self, method: str, call: Callable[[], T], *paths: str) -> T:
        return self._retrier.call_in_place_of(self._replaced, call)


def with_retried_calls(fs: FileSystem, retrier: Retrier) -> BuiltIn:
    """Repeat each call of a built-in backend, which gives up on a silent server by itself."""
    return _RetriedCalls(fs, retrier, ends_stalls=True)


@contextlib.contextmanager
def changing_nothing() -> Iterator[None]:
    """Vouch that a call which fails in this block has had no effect, so no reply was lost."""
    try:
        yield
    except TRANSIENT as error:
        error._changed_nothing = True
        raise


def _own_retrier(fs: FileSystem) -> tuple[Retrier | None, bool]:
    """Find the policy of the owner of retries, and whether no user's code stands above that."""
    is_plain = True
    while not (isinstance(fs, BuiltIn) and fs.own_retrier):
        if not isinstance(fs, ForwardingFileSystem):
            return None, False
        is_plain, fs = is_plain and not overrides(fs, *_METHODS), fs._inner
    return fs.own_retrier, is_plain


class _RetriedCalls(Interceptor, BuiltIn):
    """Repeats whole calls. `ends_stalls` says that the backend gives up on a silent server."""

    own_retrier: Retrier

    def __init__(self, fs: FileSystem, retrier: Retrier, *, ends_stalls: bool) -> None:
        super().__init__(fs)
        self.own_retrier, self._ends_stalls = retrier, ends_stalls

    def _forward(self, method: str, call: Callable[[], T], *paths: str) -> T:
        if method in _NEVER_REPEATED:
            return call()
        return self.own_retrier.current().call(call, ends_stalls=self._ends_stalls)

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
                may_have_worked |= not error._changed_nothing
                error._changed_nothing = not may_have_worked  # A layer above may ask too.
                raise

        return self.own_retrier.current().call(attempt, ends_stalls=self._ends_stalls)

    def open_write(
        self,
        path: str,
        mode: WriteMode,
        *,
        permissions: int | None = None,
        options: WriteOptions | None = None,
    ) -> Writer:
        more = passing(options, self._inner.open_write, path)
        create = functools.partial(
            self._inner.open_write, path, mode, permissions=permissions, **more
        )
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

    def try_delete_version(self, path: str, version: str) -> bool:
        delete = functools.partial(self._inner.try_delete_version, path, version)
        return self._change_once(delete, NotFoundError, lambda: True)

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
