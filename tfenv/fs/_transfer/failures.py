"""Gathering the failures of one transfer, which goes on after them."""

from __future__ import annotations

import itertools
from collections.abc import Callable

from tfenv.errors import OpError
from tfenv.fs._retrier import TRANSIENT
from tfenv.fs._transfer.sources import OnFailure

# Waiting out a lost server once for each file would take for ever.
_MOST_TIMEOUTS_IN_A_ROW = 16


class Failures:
    """Counts them, and keeps the one whose file was listed first. The `ignored` kinds are none."""

    def __init__(
        self, on_failure: OnFailure | None = None, ignored: tuple[type[OpError], ...] = ()
    ) -> None:
        self._on_failure = on_failure
        self._ignored = ignored
        self._first: tuple[int, OpError] | None = None
        self._timeouts_in_a_row = 0
        self.count = 0
        self.numbers = itertools.count()

    @property
    def is_server_lost(self) -> bool:
        return self._timeouts_in_a_row >= _MOST_TIMEOUTS_IN_A_ROW

    def add(self, error: OpError | None, number: int | None = None) -> None:
        """Take the outcome of the work that drew this one of `numbers`. None is a success."""
        if not self.is_server_lost:  # Some work was never started, which no success may hide.
            is_timeout = isinstance(error, TRANSIENT)
            self._timeouts_in_a_row = self._timeouts_in_a_row + 1 if is_timeout else 0
        if error is not None and not isinstance(error, self._ignored):
            number = next(self.numbers) if number is None else number
            if self._first is None or number < self._first[0]:
                self._first = number, error
            self.count += 1
            if self._on_failure:
                self._on_failure(error)

    def raise_first(self) -> None:
        if self._first:
            error = self._first[1]
            if self.count > 1:
                error.add_note(f"In all, {self.count} could not be copied.")
            if self.is_server_lost:
                error.add_note("The rest was not tried, since the server seems to be lost.")
            raise error


def error_of(work: Callable[..., object], *arguments: object) -> OpError | None:
    try:
        work(*arguments)
    except OpError as error:
        return error
    return None
