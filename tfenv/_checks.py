"""Checks of integer arguments."""

import operator
from typing import Any

from tfenv.errors import InvalidArgumentError


def whole_number(value: Any, what: str, *, at_least: int) -> int:
    """Return a count or a size as an `int`. numpy's integers are accepted, and a `bool` is not."""
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < at_least:
        raise InvalidArgumentError(
            f"{what} must be an integer of {at_least} or more, not {value!r}"
        )
    return operator.index(value)


def check_seed(seed: object) -> None:
    if not isinstance(seed, int):
        raise InvalidArgumentError(f"seed must be an int, not {seed!r}")
