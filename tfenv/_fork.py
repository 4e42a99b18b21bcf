"""Makes tfenv usable in a forked child, where every other thread has vanished in mid-step."""

from __future__ import annotations

import _frozen_importlib
import functools
import os
import sys
import threading
import time
from _weakref import ref  # The `weakref` module would add to every program's start.
from collections.abc import Callable
from typing import Any, TypeVar

if not hasattr(os, "register_at_fork"):
    raise ImportError("tfenv needs a POSIX system, such as Linux or macOS. On Windows, use WSL")

T = TypeVar("T")

_PAUSE_SECONDS, _MOST_PAUSES = 0.002, 5000

_handlers: dict[int, tuple[ref[Any], Callable[[Any], None]]] = {}
# A child keeps its parent's unfinished work alive here, since a finalizer would act on it.
inherited: list[object] = []


def call_after_fork(method: Callable[[T], None], owner: T) -> None:
    """Call `method(owner)` in every forked child, for as long as `owner` lives."""
    key = id(owner)
    _handlers[key] = ref(owner, functools.partial(_handlers.pop, key)), method


def freed_in_child(lock: T) -> T:
    """Return a lock or a condition, which no vanished thread will hold in a forked child."""
    call_after_fork(lambda each: each._at_fork_reinit(), lock)  # type: ignore[attr-defined]
    return lock


# CPython has a lock here, weakly and by name, for each module that is being imported.
_import_locks: dict[str, Callable[[], Any]] = getattr(_frozen_importlib, "_module_locks", {})
# These imports may never end: a program can run inside the one that imported tfenv.
_lasting_imports = {name for name in _import_locks.copy() if name.partition(".")[0] != "tfenv"}
_waited_for_in_vain: set[str] = set()


def _imports_of_other_threads() -> set[str]:
    locks = {name: reference() for name, reference in _import_locks.copy().items()}
    nobody_else = None, threading.get_ident()
    names = {name for name, lock in locks.items() if lock and lock.owner not in nobody_else}
    return names - _lasting_imports


_later_hooks: list[Callable[[], object] | None] = []


@functools.cache
def _begin_noting_hooks() -> None:
    register = os.register_at_fork

    def register_and_note(**hooks: Any) -> None:
        register(**hooks)
        _later_hooks.append(hooks.get("before"))

    os.register_at_fork = register_and_note


def _pause() -> None:
    # The hook of `logging` may have taken its lock already, and most imports make a logger.
    lock = getattr(sys.modules.get("logging"), "_lock", None)
    if lock and lock._is_owned():
        threading.Condition(lock).wait(_PAUSE_SECONDS)
    else:
        time.sleep(_PAUSE_SECONDS)


def _wait_for_imports() -> None:
    """Let a first call on another thread finish loading, so that the child gets whole modules."""
    if _imports_of_other_threads() <= _waited_for_in_vain:
        return
    known = len(_later_hooks)
    _begin_noting_hooks()
    for _ in range(_MOST_PAUSES):
        _pause()
        if _imports_of_other_threads() <= _waited_for_in_vain:
            break
    else:
        _waited_for_in_vain.update(_imports_of_other_threads())
    # `logging`, for one, may have added hooks meanwhile. Python would run only their second half.
    for hook in filter(None, reversed(_later_hooks[known:])):
        hook()


def _forget_unfinished_imports() -> None:
    """Let the child begin again an import that outlasted the wait, or started just after it."""
    for name in _imports_of_other_threads():
        del _import_locks[name]
        if getattr(getattr(sys.modules.get(name), "__spec__", None), "_initializing", False):
            for each in [each for each in sys.modules if f"{each}.".startswith(f"{name}.")]:
                inherited.append(sys.modules.pop(each))


def _repair_child() -> None:
    _forget_unfinished_imports()
    for reference, method in _handlers.copy().values():
        if (owner := reference()) is not None:
            method(owner)
    if inherited:
        import ctypes

        ctypes.pythonapi.Py_IncRef(ctypes.py_object(inherited))  # Now it outlives the exit too.


os.register_at_fork(before=_wait_for_imports, after_in_child=_repair_child)
