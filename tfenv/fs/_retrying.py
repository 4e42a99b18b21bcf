"""`RetryingFileSystem`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TypeVar, final

from tfenv.clock import Clock, Duration, to_nanos
from tfenv.errors import AbortedError, AlreadyExistsError, InvalidArgumentError, NotFoundError
from tfenv.fs._forwarding import Forwarding
from tfenv.fs._interface import FileSystem, Pacing, Reader, WriteMode, Writer
from tfenv.fs._ops import trees
from tfenv.fs._retrier import DEFAULT_DEADLINE_SECONDS, Retrier

T = TypeVar("T")


@final
class RetryingFileSystem(Forwarding):
    """Repeats what fails with `UnavailableError` or `DeadlineExceededError`.

    Pauses start at 0.1 s and double up to 8 s, with jitter, on `clock` (by default that of
    `Env.default()`). The last error is raised within `deadline` seconds, counted for each
    request and not while a transfer makes progress. A sync is never repeated, nor is a write
    to a file that is changed in place.

    Network backends come wrapped already. Wrapping one again replaces its policy, so there is
    only ever one layer of retries.
    """

    def __init__(
        self,
        fs: FileSystem,
        *,
        clock: Clock | None = None,
        deadline: Duration = DEFAULT_DEADLINE_SECONDS,
    ) -> None:
        super().__init__(fs)
        self._retrier = Retrier(clock, to_nanos(deadline, "deadline"))
        if not self._retrier.deadline_nanos:
            raise InvalidArgumentError("deadline must be more than zero")
        self._inner, self._pacing = fs._paced_by(self._retrier)

    def _paced_by(self, retrier: Retrier) -> tuple[FileSystem, Pacing]:
        return self._inner._paced_by(retrier)

    def _query(self, call: Callable[[], T]) -> T:
        if self._pacing == "retries":
            return call()
        return self._retrier.call(call, ends_stalls=self._pacing == "ends stalls")

    def _change(self, call: Callable[[], T], *paths: str) -> T:
        return self._query(call)

    def _change_once(
        self,
        call: Callable[[], T],
        sign: type[OSError] | tuple[type[OSError], ...],
        settle: Callable[[], T],
    ) -> T:
        """Retry a change whose reply may be lost; `settle` decides when a repeat gives `sign`."""
        repeated = False

        def attempt() -> T:
            nonlocal repeated
            try:
                return call()
            except sign:
                if repeated:
                    return settle()
                raise
            finally:
                repeated = True

        return self._query(attempt)

    def open_read(self, path: str) -> Reader:
        reader = super().open_read(path)
        return reader if self._pacing == "retries" else _RetryingReader(reader, self)

    def open_write(self, path: str, mode: WriteMode, *, permissions: int | None = None) -> Writer:
        def unknown() -> Writer:
            reason = "A reply was lost, so it is unknown who created the file"
            raise AbortedError(reason, filename=path)

        call = functools.partial(self._inner.open_write, path, mode, permissions=permissions)
        return self._change_once(call, AlreadyExistsError, unknown)

    def create_dir(self, path: str) -> None:
        settle = functools.partial(trees.ensure_dir, self._inner, path)
        self._change_once(lambda: self._inner.create_dir(path), AlreadyExistsError, settle)

    def delete_dir(self, path: str) -> None:
        self._change_once(lambda: self._inner.delete_dir(path), NotFoundError, lambda: None)

    def delete_file(self, path: str) -> None:
        self._change_once(lambda: self._inner.delete_file(path), NotFoundError, lambda: None)

    def rename_file(self, src: str, dst: str, *, overwrite: bool) -> None:
        call = functools.partial(self._inner.rename_file, src, dst, overwrite=overwrite)
        if self._pacing == "retries":
            return call()
        had_source = _is_taken(self, src)

        def settle() -> None:
            if not had_source or _is_taken(self._inner, src) or not _is_taken(self._inner, dst):
                call()

        return self._change_once(call, (NotFoundError, AlreadyExistsError), settle)

    def _delete_tree(self, path: str) -> None:
        if self._pacing == "retries":
            self._inner._delete_tree(path)
        else:
            trees.delete_entry_by_entry(self, path)


def _is_taken(fs: FileSystem, path: str) -> bool:
    return fs.read_link(path) is not None or trees.exists(fs, path)


class _RetryingReader:
    def __init__(self, reader: Reader, fs: RetryingFileSystem) -> None:
        self._reader = reader
        self._retry = fs._query

    def read(self, offset: int, n: int) -> bytes:
        return self._retry(lambda: self._reader.read(offset, n))

    def size(self) -> int:
        return self._retry(self._reader.size)

    def close(self) -> None:
        self._reader.close()
