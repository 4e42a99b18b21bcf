"""Waiting for a file lock, on a clock."""

import contextlib
from collections.abc import Iterator

from tfenv.clock import Clock, Duration, to_nanos
from tfenv.errors import DeadlineExceededError
from tfenv.fs._interface import FileSystem

_FIRST_POLL_NANOS = 1_000_000
_LONGEST_POLL_NANOS = 50_000_000


@contextlib.contextmanager
def locked(fs: FileSystem, path: str, clock: Clock, timeout: Duration | None) -> Iterator[None]:
    deadline = clock.monotonic_nanos() + to_nanos(timeout or 0, "timeout")
    pause = _FIRST_POLL_NANOS
    while (unlock := fs.lock(path, blocking=timeout is None)) is None:
        left = deadline - clock.monotonic_nanos()
        if left <= 0:
            raise DeadlineExceededError(f"Still locked after {timeout} s", filename=path)
        clock.sleep_nanos(min(pause, left))
        pause = min(2 * pause, _LONGEST_POLL_NANOS)
    try:
        yield
    finally:
        unlock()
