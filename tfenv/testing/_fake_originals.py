"""Notices a test that uses the original fake where it means a trial's or a crash state's copy."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator

from tfenv.errors import FailedPreconditionError
from tfenv.testing._disk.faults import Fault, Faults


class _Listener(Fault):  # type: ignore[misc]  # Only users are kept from subclassing it.
    def __init__(self, faults: Faults, thread: int | None) -> None:
        super().__init__(faults, "*", "*", None, "before", 0, bool, 0, _was_asked=True)
        self.calls: dict[str, str] = {}
        self._thread = thread

    def _fires_on(self, op: str, paths: tuple[str, ...]) -> bool:
        if self._thread in (None, threading.get_ident()):
            self.calls.setdefault(op, paths[0])
        return False


@contextlib.contextmanager
def calls_on(faults: Faults, thread: int | None = None) -> Iterator[dict[str, str]]:
    """Collect the first path of each kind of call on a fake, by one thread or by all."""
    listener = _Listener(faults, thread)
    with faults._lock:
        faults._active += (listener,)
    try:
        yield listener.calls
    finally:
        listener.remove()


class Looks:
    """What the body of a loop has looked at. If that is only the original, it would always pass."""

    def __init__(self, original: Faults) -> None:
        self.has_seen_a_copy = False
        self._original = original
        self._path_in_original: str | None = None

    @contextlib.contextmanager
    def during_a_turn(self, copy: Faults) -> Iterator[None]:
        with calls_on(self._original, threading.get_ident()) as astray, calls_on(copy) as calls:
            yield
        self.has_seen_a_copy |= bool(calls)
        self._path_in_original = self._path_in_original or next(iter(astray.values()), None)

    def check(self, name: str) -> None:
        if self._path_in_original and not self.has_seen_a_copy:
            raise FailedPreconditionError(
                f"The test looked at the original FakeEnv and at no {name}'s copy, so it would"
                f" always pass. Use `{name}.env`, also in objects that hold an Env",
                filename=self._path_in_original,
            )
