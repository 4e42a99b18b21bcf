"""Stops a test that uses the original fake where it means a trial's or a crash state's copy.

A call on the original is refused if a copy is in hand, and holds something else at that path. To
lead the call to the copy instead would make every comparison of the two come out equal.
"""

from __future__ import annotations

import contextlib
import sys
import threading
import weakref
from collections.abc import Callable, Container, Iterator
from typing import NoReturn

from tfenv.errors import FailedPreconditionError, OpError, PermissionDeniedError
from tfenv.testing import _endpoint_threads
from tfenv.testing._crash.variables import Variable, variables_holding
from tfenv.testing._disk.backends import FakeBackends
from tfenv.testing._disk.faults import Fault, Faults
from tfenv.testing._disk.sights import sight
from tfenv.testing._source import frame_of

# These finish what an `open` began, and a finalizer may make them at any moment.
_ON_AN_OPEN_WRITER = ("write", "sync", "close")
_IN_ITS_TURN = (
    "The test used the original FakeEnv where the current {0} differs from it, so it could pass"
    " wrongly. Use `{0}.env`, also in objects that hold an Env. To compare with the original, read"
    " it before the loop, and stop any thread that still uses it. If you have finished with an"
    " iterator of {0}s that you still hold, call `{0}s.close()`"
)
_AFTER_ITS_TURN = (
    "The test used the original FakeEnv where a kept {0} (`{1}`) differs, so it could pass"
    " wrongly. A {0} is the default Env only until the next is drawn: check it in the loop that"
    " draws it, or inside `with use_env({0}.env):`, and give `{0}.env` to objects that hold an Env."
    " If you mean the original, read it earlier, or `del {1}`"
)


class _Listener(Fault):  # type: ignore[misc]  # Only users are kept from subclassing it.
    def __init__(self, faults: Faults, hear: Callable[[str, tuple[str, ...]], object]) -> None:
        super().__init__(faults, "*", "*", None, "before", 0, bool, 0, _was_asked=True)
        self._hear = hear

    def listen(self) -> None:
        with self._faults._lock:
            if self not in self._faults._active:
                self._faults._active += (self,)

    def _fires_on(self, op: str, paths: tuple[str, ...]) -> bool:
        self._hear(op, paths)
        return False


@contextlib.contextmanager
def calls_on(faults: Faults) -> Iterator[dict[str, str]]:
    """Collect the first path of each kind of call on a fake."""
    calls: dict[str, str] = {}
    (listener := _Listener(faults, lambda op, paths: calls.setdefault(op, paths[0]))).listen()
    try:
        yield calls
    finally:
        listener.remove()


class Kin:
    """A fake's place among its copies. It adds to `mistakes` what must fail the test at its end."""

    def __init__(self, backends: FakeBackends, mistakes: list[BaseException]) -> None:
        self.was_asked_for = False
        self._backends, self._mistakes, self._kind = backends, mistakes, ""
        self._originals: tuple[Kin, ...] = ()
        self._thread = threading.get_ident()
        self._refusal: OpError | None = None
        self._current: list[Kin] = []
        self._holders = weakref.WeakValueDictionary[int, object]()
        self._listener: _Listener | None = None

    def descend_from(self, original: Kin, kind: str) -> None:
        self._originals, self._kind = (original, *original._originals), kind

    @contextlib.contextmanager
    def turn(self, *holders: object) -> Iterator[None]:
        """Make this copy current for a block. Later it is in hand while a variable has a holder.

        Each of the `holders` has this as its `_kin`.
        """
        for original in self._originals:
            with original._backends._disk.lock:
                original._current.append(self)
                original._holders.update({id(each): each for each in holders})
                original._thread = threading.get_ident()
                original._listen()
        try:
            yield
        finally:
            for original in self._originals:
                original._current.remove(self)
        if self._refusal:  # The code under test may have taken it for a missing file.
            raise self._refusal

    def check_restart(self) -> None:
        """Refuse to restart this fake in place of its current copy."""
        for copy in self._current:
            self._refuse(copy, _IN_ITS_TURN.format(copy._kind), None)

    def _listen(self) -> None:
        self._listener = self._listener or _Listener(self._backends._faults, self._hear)
        self._listener.listen()

    def _hear(self, op: str, paths: tuple[str, ...]) -> None:
        if self._listener and not self._holders:
            self._listener.remove()
        elif op not in _ON_AN_OPEN_WRITER:
            for copy, message in self._in_hand():
                for path in paths:
                    if sight(self._backends, op, path) != sight(copy._backends, op, path):
                        self._refuse(copy, message, path)

    def _refuse(self, copy: Kin, message: str, path: str | None) -> NoReturn:
        copy._refusal = FailedPreconditionError(message, filename=path)
        is_current = copy in self._current
        if not is_current:  # No turn will end and raise it again.
            self._mistakes.append(copy._refusal)
        if _endpoint_threads.is_current():  # Its client would repeat a request after other errors.
            raise PermissionDeniedError(message)
        # A traceback in the one that is kept would hold the loop, whose turn would never end.
        raise FailedPreconditionError(message, filename=path) if is_current else copy._refusal

    def _in_hand(self) -> Iterator[tuple[Kin, str]]:
        for copy in [*self._current]:
            yield copy, _IN_ITS_TURN.format(copy._kind)
        if self._backends._disk.model.journal:  # This is new work, and no check of an older copy.
            return
        is_served = _endpoint_threads.is_current()
        for name, holder, is_in_turn in _callers_variables(self._holders, self._thread):
            copies = [vars(holder)["_kin"]]
            if is_in_turn and is_served:
                # s3fs keeps a listing, and would not ask again for the loop's later copies.
                copies += {vars(each)["_kin"] for each in [*self._holders.values()]}
            for copy in copies:
                # A test may pick one state, look into it, and then go on with the original.
                if is_in_turn or is_served or not copy.was_asked_for:
                    yield copy, _AFTER_ITS_TURN.format(copy._kind, name)


def _callers_variables(ids: Container[int], test_thread: int) -> Iterator[Variable]:
    """A worker, or the endpoint's thread, makes its call for the test's thread."""
    if threading.get_ident() != test_thread:
        yield from variables_holding(ids, frame_of(test_thread))
    yield from variables_holding(ids, sys._getframe())
