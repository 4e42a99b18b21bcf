"""Sorts the states that failed a check by the syncs that they lacked."""

from __future__ import annotations

import collections
import functools
import re
from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

from tfenv.testing._crash.inodes import Inode
from tfenv.testing._crash.journal import AtRisk, Edited, NameChanged
from tfenv.testing._crash.report import Report, due_for_sync

T = TypeVar("T")

# Files that differ only in a step's number or a hash are written by the same code.
_SERIAL = re.compile(r"\b[\da-f]{2,}\b|\d+")

Cause = frozenset[tuple[type, str]]


class Group(NamedTuple, Generic[T]):
    size: int
    plainest: Report
    detail: T


class Causes(Generic[T]):
    """Keeps one report for each cause, with a detail such as what the check said of it."""

    def __init__(self) -> None:
        self._counts: collections.Counter[Cause] = collections.Counter()
        self._plainest: dict[Cause, tuple[Report, T]] = {}

    def __len__(self) -> int:
        return self._counts.total()

    def add(self, report: Report, detail: T) -> None:
        self._operations = report.operations
        effects = (report.operations[number].effect for number in report.damages)
        cause = frozenset(self._part(effect) for effect in effects if isinstance(effect, AtRisk))
        self._counts[cause] += 1
        if cause not in self._plainest or _rank(report) < _rank(self._plainest[cause][0]):
            self._plainest[cause] = report, detail

    def groups(self) -> Sequence[Group[T]]:
        """A state that lost more than a plainer one, which failed too, is put down to that one."""
        sizes: dict[Cause, int] = {}
        for cause in sorted(self._counts, key=lambda c: (len(c), _rank(self._plainest[c][0]))):
            owner = next((each for each in sizes if each and each <= cause), cause)
            sizes[owner] = sizes.get(owner, 0) + self._counts[cause]
        return [Group(size, *self._plainest[cause]) for cause, size in sizes.items()]

    def _part(self, effect: AtRisk) -> tuple[type, str]:
        path = effect.path
        if isinstance(effect, Edited):
            path = self._last_paths.get(due_for_sync(effect), path)
        return type(effect), _SERIAL.sub("#", path)

    @functools.cached_property
    def _last_paths(self) -> dict[Inode, str]:
        """A temporary file has a random name, so it goes by the one that it was given last."""
        effects = (operation.effect for operation in self._operations)
        return {
            effect.change.inode: f"{effect.path}/{effect.change.target[1]}"
            for effect in effects
            if isinstance(effect, NameChanged) and effect.change.target
        }


def _rank(report: Report) -> tuple[int, int, int]:
    torn = sum(damage.end > 0 for damage in report.damages.values())
    return len(report.damages), torn, report.cut
