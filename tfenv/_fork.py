"""Lets an object repair itself in a forked child, without being kept alive for that."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")

_fork_handlers: dict[int, tuple[weakref.ref[Any], Callable[[Any], None]]] = {}


def call_after_fork(method: Callable[[T], None], owner: T) -> None:
    """Call `method(owner)` in every forked child, for as long as `owner` lives."""
    key, forget = id(owner), _fork_handlers.pop
    _fork_handlers[key] = weakref.ref(owner, lambda _: forget(key, None)), method


def _run_fork_handlers() -> None:
    for reference, method in _fork_handlers.copy().values():
        if (owner := reference()) is not None:
            method(owner)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_run_fork_handlers)
