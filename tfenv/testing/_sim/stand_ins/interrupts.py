"""Ctrl-C and pytest-timeout, which must end a simulation wherever their signal lands."""

from __future__ import annotations

import contextlib
import sys
import threading
import traceback
from _thread import get_ident
from collections.abc import Iterator
from functools import partial

from tfenv.testing._sim.core import real
from tfenv.testing._sim.core.active import active

__tracebackhide__ = True

_kept: list[BaseException] = []


def is_interrupt(error: BaseException) -> bool:
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    return isinstance(error, KeyboardInterrupt) or any(
        frame.f_globals.get("__name__") == "pytest_timeout" for frame in frames
    )


@contextlib.contextmanager
def kept_from_finalizers() -> Iterator[None]:
    """Keep an interrupt that is raised in a finalizer, where Python would discard it."""
    previous_hook, root_ident = sys.unraisablehook, get_ident()

    def hook(details: sys.UnraisableHookArgs) -> None:
        error = details.exc_value
        if error is None or get_ident() != root_ident or not is_interrupt(error):
            previous_hook(details)
            return
        _kept.append(error)
        if scheduler := active.scheduler:
            scheduler.fail(error)

    sys.unraisablehook = hook
    try:
        yield
    finally:
        sys.unraisablehook = previous_hook
        raise_kept()


def raise_kept() -> None:
    if _kept:
        error = _kept[0]
        _kept.clear()
        raise error


def bookkeeping_locks() -> dict[str, object]:
    """Return stand-ins, by name, that keep the locks on `threading`'s own tables real.

    A simulated `with` runs Python code, so an interrupt could leave one taken, and then no thread
    could start or end.
    """
    names = vars(threading).keys() & {"_active_limbo_lock", "_shutdown_locks_lock"}
    return {name: _entered_in_c(vars(threading)[name]) for name in names}


def _entered_in_c(lock: object) -> object:
    kind = real.RLock if isinstance(lock, real.RLock.cls) else real.Lock
    methods = {n: staticmethod(partial(getattr(kind, n), lock)) for n in ("__enter__", "__exit__")}
    return type("BookkeepingLock", (), methods)()
