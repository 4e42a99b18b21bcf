"""Checks of arguments that threads, pools and timers share."""

import inspect

from tfenv.errors import InvalidArgumentError


def check_callable(fn: object) -> None:
    if not callable(fn):
        raise InvalidArgumentError(f"fn must be callable, but its type is {type(fn).__name__}")


def check_not_async(fn: object) -> None:
    """Refuse an `async def` where the result is thrown away, since it would quietly never run."""
    check_callable(fn)
    if inspect.iscoroutinefunction(fn):
        raise InvalidArgumentError("fn must not be an `async def`, since nothing would await it")


def check_name(name: object) -> None:
    if name is not None and (not isinstance(name, str) or "\0" in name):
        raise InvalidArgumentError(f"name must be a string without NUL, not {name!r}")
