"""Waiting for a file lock, on a clock."""

import contextlib
from collections.abc import Callable, Iterator

from tfenv.clock import Clock, Duration, to_nanos
from tfenv.errors import DeadlineExceededError
from tfenv.fs._interface import FileSystem

_FIRST_POLL_NANOS = 1_000_000
_LONGEST_POLL_NANOS = 50_000_000


class HeldLock:
    """A lock on a file, which is also released if Ctrl-C makes its holder drop it."""

    _unlock: Callable[[], None] | None = None

    def take(self, fs: FileSystem, path: str, *, blocking: bool) -> bool:
        self._unlock = fs.lock(path, blocking=blocking)
        return self._unlock is not None

    def release(self) -> None:
        try:
            if self._unlock:
                self._unlock()
        except Exception:
            self._unlock = None
            raise
        self._unlock = None

    def __del__(self) -> None:
        self.release()


@contextlib.contextmanager
def locked(fs: FileSystem, path: str, clock: Clock, timeout: Duration | None) -> Iterator[None]:
    deadline = clock.monotonic_nanos() + to_nanos(timeout or 0, "timeout")
    pause, hold = _FIRST_POLL_NANOS, HeldLock()
    while not hold.take(fs, path, blocking=timeout is None):
        left = deadline - clock.monotonic_nanos()
        if left <= 0:
            raise DeadlineExceededError(f"Still locked after {timeout} s", filename=path)
        clock.sleep_nanos(min(pause, left))
        pause = min(2 * pause, _LONGEST_POLL_NANOS)
    try:
        yield
    finally:
        hold.release()
