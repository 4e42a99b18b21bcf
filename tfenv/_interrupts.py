"""Taking a resource so that Ctrl-C cannot come between the call and the variable that keeps it."""

import itertools
from collections.abc import Callable, Iterator
from typing import TypeVar

T = TypeVar("T")


def unpacked_call(built_in: Callable[..., T], *arguments: object) -> Iterator[T]:
    """Use as `[fd] = unpacked_call(os.open, path, flags)`, which either raises or sets `fd`.

    Python looks for signals after a call, and would drop its result, but not after unpacking.
    """
    return itertools.starmap(built_in, [arguments])
