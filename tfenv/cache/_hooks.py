"""The functions that a cache is given: `size_of` and `on_evict`."""

from __future__ import annotations

import inspect
from typing import Any

from tfenv.errors import InvalidArgumentError


def check_hooks(**hooks: object) -> None:
    for name, function in hooks.items():
        if function is not None and not callable(function):
            raise InvalidArgumentError(f"{name} must be callable, not {function!r}")
        if inspect.iscoroutinefunction(function):
            raise InvalidArgumentError(f"{name} must not be an `async def`: nothing awaits it")


def length(value: Any) -> int:
    """The default `size_of`."""
    if not hasattr(value, "__len__"):
        raise InvalidArgumentError(
            f"max_size needs size_of, since a value of type {type(value).__name__} has no len()"
        )
    return len(value)
