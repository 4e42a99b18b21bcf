"""Makes tfenv usable in a forked child, where every other thread has vanished in mid-step.

A child can never import a module that a vanished thread was importing. So tfenv does whatever may
import one inside `held_off`, and a fork happens only between such blocks.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import threading
import time
from _weakref import ref  # The `weakref` module would add to every program's start.
from _weakrefset import WeakSet
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

if not hasattr(os, "register_at_fork"):
    raise ImportError("tfenv needs a POSIX system, such as Linux or macOS. On Windows, use WSL")

T = TypeVar("T")

_PAUSE_SECONDS = 0.002
# Waits are counted in pauses, since the clock may be frozen. These are about 10 and 60 seconds.
_MOST_PAUSES = 5_000
_MOST_PAUSES_FOR_AN_IMPORT = 30_000  # A cloud client loads slowly from a network disk.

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


class _Block:
    """One run of `held_off`."""

    def __init__(self, importing: str | None) -> None:
        self.importing = importing
        self.thread = threading.get_ident()
        self.pauses_left = _MOST_PAUSES_FOR_AN_IMPORT if importing else _MOST_PAUSES


# A thread adds itself to one of these sets before it looks at the other, so a block and a fork
# never both go ahead. A lock would do that too, but the simulator would count it as a step.
_blocks: set[_Block] = set()
_forking_threads: set[int] = set()
_vanished_blocks: set[_Block] = set()  # A fork gave up waiting for these.


@contextlib.contextmanager
def held_off(*, importing: str | None = None) -> Iterator[None]:
    """Make other threads' forks wait for the block, up to a limit that they all share."""
    if importing and any(block.importing == importing for block in _vanished_blocks):
        raise ImportError(  # Python would wait for the vanished thread for ever.
            f"This process was forked while another thread was stuck importing {importing}"
        )
    block = _Block(importing)
    try:
        for _ in range(_MOST_PAUSES):
            _blocks.add(block)
            if _forking_threads <= {block.thread}:
                break
            _blocks.discard(block)
            time.sleep(_PAUSE_SECONDS)
        else:  # Another library's hook is waiting for this thread, or Ctrl-C cut a hook short.
            _forking_threads.clear()
            _blocks.add(block)
        yield
    finally:
        _blocks.discard(block)


_used_clients: WeakSet[object] = WeakSet()


def first_use(client: object) -> contextlib.AbstractContextManager[None]:
    """Hold off forks until one use of a client has ended, since that imports what it needs."""
    return contextlib.nullcontext() if client in _used_clients else _first_use(client)


@contextlib.contextmanager
def _first_use(client: object) -> Iterator[None]:
    with held_off():
        try:
            yield
        finally:
            _used_clients.add(client)


# Each of these modules has a hook that holds a lock across a fork. Python runs the newest hook
# first, so only a module that is imported after this one takes its lock before the wait. A row has
# the module, its lock, and a name that it defines once its hook is in place.
_LATER_HOOKS = [
    row
    for row in [
        ("concurrent.futures.thread", "_global_shutdown_lock", "ThreadPoolExecutor"),
        ("logging", "_lock", "LogRecord"),
    ]
    if row[0] not in sys.modules
]


@contextlib.contextmanager
def _without_the_hooks_locks() -> Iterator[None]:
    """Lend the locks of those hooks, since a first call makes loggers and submits to pools.

    The lock of a module that was imported meanwhile is taken too: Python will release it after the
    fork, although it has not run the half of the hook that takes it.
    """
    for module, lock, _ in _LATER_HOOKS:
        with contextlib.suppress(AttributeError, RuntimeError):  # The hook is not in place yet.
            getattr(sys.modules.get(module), lock).release()
    try:
        yield
    finally:
        for module, lock, later_name in _LATER_HOOKS:
            if hasattr(sys.modules.get(module), later_name):
                getattr(sys.modules[module], lock).acquire()


def _claim_fork() -> list[_Block]:
    """Keep new blocks from starting, or else return the running ones that are in the way."""
    _forking_threads.add(me := threading.get_ident())
    running = [block for block in _blocks.copy() if block.thread != me and block.pauses_left > 0]
    if running:  # They may need a further block to start before they can end.
        _forking_threads.discard(me)
    return running


def _before_fork() -> None:
    if not _claim_fork():
        return
    with _without_the_hooks_locks():
        while running := _claim_fork():
            time.sleep(_PAUSE_SECONDS)
            for block in running:
                block.pauses_left -= 1


def _after_fork_in_parent() -> None:
    _forking_threads.discard(threading.get_ident())


def _repair_child() -> None:
    _forking_threads.clear()
    _vanished_blocks.update(block for block in _blocks if block.thread != threading.get_ident())
    _blocks.difference_update(_vanished_blocks)
    for reference, method in _handlers.copy().values():
        if (owner := reference()) is not None:
            method(owner)
    if inherited:
        import ctypes

        ctypes.pythonapi.Py_IncRef(ctypes.py_object(inherited))  # Now it outlives the exit too.


os.register_at_fork(
    before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_repair_child
)
