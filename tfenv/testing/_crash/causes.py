"""Sorts the states that failed a check by the losses that made them fail."""

from __future__ import annotations

import collections
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

from tfenv.testing._crash.cuts import PowerCut, State
from tfenv.testing._crash.journal import AtRisk, Edited, Journal, NameChanged
from tfenv.testing._crash.report import Report

T = TypeVar("T")

# Files that differ only in a step's number or a hash are written by the same code.
_SERIAL = re.compile(r"\b[\da-f]{2,}\b|\d+")
_MOST_RETRIES_PER_STATE = 60
_MOST_CAUSES_TO_SIMPLIFY = 20

_Part = tuple[type, str]  # This is one file's bytes or permissions, or one directory's names.


@dataclass
class Cause(Generic[T]):
    """`verdict` is what the check said of the `plainest` state."""

    plainest: Report
    verdict: T
    states: int = 0


class Causes(Generic[T]):
    """`retry` runs the check on a state, and returns its verdict if that is a failure.

    A failing state has often lost much that does not matter, so the check is run again with
    losses put back. A later state that lost all that such a plain one did has the same cause.
    """

    def __init__(self, journal: Journal, retry: Callable[[State], T | None]) -> None:
        self._journal, self._retry = journal, retry
        self._found: dict[frozenset[_Part], Cause[T]] = {}
        self._cuts_that_fail_whole: set[int] = set()
        self._retries_left = 0
        effects = (operation.effect for operation in journal.operations)
        # A temporary file has a random name, so it goes by the one that it was given last.
        self._last_paths = {
            effect.change.inode: f"{effect.path}/{effect.change.target[1]}"
            for effect in effects
            if isinstance(effect, NameChanged) and effect.change.target
        }

    def found(self) -> list[Cause[T]]:
        return [self._found[parts] for parts in sorted(self._found, key=len)]

    def add(self, report: Report, verdict: T) -> None:
        cause = Cause(report, verdict)
        if self._known(report) is None and len(self._found) < _MOST_CAUSES_TO_SIMPLIFY:
            self._retries_left = _MOST_RETRIES_PER_STATE
            self._put_back(cause, [*self._by_part(report).values()])
            self._put_back(cause, [[number] for number in cause.plainest.damages])
        if not cause.plainest.damages:
            self._cuts_that_fail_whole.add(report.cut)
        if (parts := self._known(cause.plainest)) is None:
            parts = frozenset(self._by_part(cause.plainest))
        self._found.setdefault(parts, cause).states += 1

    def _known(self, report: Report) -> frozenset[_Part] | None:
        if report.cut in self._cuts_that_fail_whole:
            return frozenset()
        parts = self._by_part(report).keys()
        return next((known for known in self._found if known and known <= parts), None)

    def _by_part(self, report: Report) -> dict[_Part, list[int]]:
        numbers = collections.defaultdict(list)
        for number in report.damages:
            effect = report.operations[number].effect
            assert isinstance(effect, AtRisk)
            path = effect.path
            if isinstance(effect, Edited):
                path = self._last_paths.get(effect.file, path)
            numbers[type(effect), _SERIAL.sub("#", path)].append(number)
        return numbers

    def _put_back(self, cause: Cause[T], losses: list[list[int]]) -> None:
        """Undo all of the losses, then each half, and so on, wherever the check still fails."""
        step = len(losses)
        while step:
            at = 0
            while at < len(losses) and self._retries_left:
                self._retries_left -= 1
                rest = losses[:at] + losses[at + step :]
                state = self._losing_only(cause.plainest, {n for each in rest for n in each})
                if (verdict := self._retry(state)) is None:
                    at += step
                else:
                    losses, cause.plainest, cause.verdict = rest, state.report, verdict
            step //= 2

    def _losing_only(self, report: Report, numbers: set[int]) -> State:
        cut = PowerCut(self._journal)
        cut.advance_to(report.cut)
        changes = {change: number for change, number in cut.changes.items() if number in numbers}
        damages = {number: report.damages[number] for number in numbers - {*changes.values()}}
        return cut.candidate(cut.lose(changes), damages).state()
