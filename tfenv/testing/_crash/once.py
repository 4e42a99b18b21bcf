"""The iterator of states or trials, which refuses a second loop."""

from __future__ import annotations

import sys
from collections.abc import Generator, Iterator
from typing import TypeVar, cast

from tfenv.errors import FailedPreconditionError

T = TypeVar("T")


class Once(Iterator[T]):
    def __init__(self, generator: Iterator[T]) -> None:
        self._generator, self._is_used_up = cast(Generator[T, None, None], generator), False

    def __iter__(self) -> Once[T]:
        # Code that takes batches with `islice` learns of the end from an empty one.
        if self._is_used_up and "islice" not in sys._getframe(1).f_code.co_names:
            raise FailedPreconditionError(
                "These states or trials are used up, so another loop would check nothing. Call"
                " crash_states() or each_fault() again"
            )
        return self

    def __next__(self) -> T:
        __tracebackhide__ = True
        try:
            return next(self._generator)
        except StopIteration:
            self._is_used_up = True
            raise

    def close(self) -> None:
        self._generator.close()
