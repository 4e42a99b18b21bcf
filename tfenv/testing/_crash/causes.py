"""Runs a check on each state, and sorts the states that fail by the losses that made them fail."""

from __future__ import annotations

import collections
import math
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from tfenv.testing._crash.cuts import PowerCut, State, whole_state
from tfenv.testing._crash.journal import AtRisk, Edited, NameChanged
from tfenv.testing._crash.report import Report
from tfenv.testing._crash.sampling import StateSampler
from tfenv.testing._crash.tearing import LOST, Damage, Damages, sector_near_middle

T = TypeVar("T")

# Files that differ only in a step's number or a hash are written by the same code.
_SERIAL = re.compile(r"\b[\da-f]{2,}\b|\d+")
_MOST_RETRIES_PER_STATE = 60
_MOST_CAUSES_TO_SIMPLIFY = 20
MOST_CAUSES_SHOWN = 10


class _Part(NamedTuple):
    """One file's bytes or permissions, or one directory's names."""

    kind: type
    path: str
    splits_a_sector: bool  # No disk does this, so it must not hide what a disk does to the file.


_Parts = frozenset[_Part]


@dataclass
class Cause(Generic[T]):
    """`verdict` is what the check said of the `plainest` state."""

    plainest: Report
    verdict: T
    states: int = 0


class Findings(NamedTuple, Generic[T]):
    """With a verdict `at_start`, the check failed before anything was done, and no more was run."""

    states: int
    causes: list[Cause[T]]
    at_start: T | None = None
    has_stopped_early: bool = False

    @property
    def failed(self) -> int:
        return sum(cause.states for cause in self.causes)

    def heading(self, number: int) -> list[str]:
        """Return the lines that describe a cause, up to what the check said of it."""
        cause = self.causes[number]
        lines = cause.plainest.in_full().splitlines()
        if not cause.plainest.damages:
            lines.append("No sync can mend this: the work is not atomic, or the check is wrong.")
        title = f"Cause {number + 1} of {len(self.causes)}, in {_states(cause.states)}."
        return [f"{title} The plainest:", *(f"  {line}" for line in lines)]

    def summary(self) -> str:
        verdict = f"failed in {self.failed:,} of" if self.failed else "passed in"
        rest = " The rest were not tried." * self.has_stopped_early
        return f"The check {verdict} {_states(self.states)}.{rest}"


def check_each(
    sampler: StateSampler,
    check: Callable[[State], T | None],
    check_all: Callable[[Iterable[State]], Iterator[tuple[State, T | None]]] | None = None,
    *,
    most_failures: float = math.inf,
) -> Findings[T]:
    """`check` returns its verdict if that is a failure. `check_all` may run several at once."""
    if (verdict := check(whole_state(sampler.journal, 0))) is not None:
        return Findings(0, [], verdict)
    causes, count, failed = _Causes(sampler, check), 1, 0
    states = (state for state in sampler.states() if state.report.cut)
    for state, verdict in check_all(states) if check_all else ((s, check(s)) for s in states):
        count += 1
        if verdict is not None:
            causes.add(state.report, verdict)
            if (failed := failed + 1) >= most_failures and next(states, None):
                return Findings(count, causes.found(), has_stopped_early=True)
    return Findings(count, causes.found())


class _Causes(Generic[T]):
    """A failing state has often lost much that does not matter, so the check is run again with
    losses put back. A later state that lost all that such a plain one did has the same cause,
    unless more filesystems can leave it.
    """

    def __init__(self, sampler: StateSampler, retry: Callable[[State], T | None]) -> None:
        self._journal, self._retry = sampler.journal, retry
        self._causes: list[Cause[T]] = []
        self._by_parts: dict[_Parts, Cause[T]] = {}
        self._cuts_that_fail_whole: set[int] = set()
        self._retries_left = 0.0
        self._cut = PowerCut(self._journal)
        effects = (operation.effect for operation in self._journal.operations)
        # A temporary file has a random name, so it goes by the one that it was given last.
        self._last_paths = {
            effect.change.inode: f"{effect.path}/{effect.change.target[1]}"
            for effect in effects
            if isinstance(effect, NameChanged) and effect.change.target
        }

    def found(self) -> list[Cause[T]]:
        """Return the causes: first those that most filesystems have, and of those the plainest."""

        def rank(cause: Cause[T]) -> tuple[int, int]:
            return -len(cause.plainest.filesystems), len(self._by_part(cause.plainest))

        return sorted(self._causes, key=rank)

    def add(self, report: Report, verdict: T) -> None:
        if not (known := self._known(report)):
            cause, needed = Cause(report, verdict), report
            if len(self._causes) < _MOST_CAUSES_TO_SIMPLIFY:
                needed = self._simplify(cause)
            if not needed.damages:
                self._cuts_that_fail_whole.add(report.cut)
            parts = frozenset(self._by_part(needed))
            if not (known := self._known(needed, cause.plainest) or self._by_parts.get(parts)):
                self._causes.append(known := self._by_parts.setdefault(parts, cause))
            elif len(cause.plainest.filesystems) > len(known.plainest.filesystems):
                known.plainest, known.verdict = cause.plainest, cause.verdict
        known.states += 1

    def _known(self, report: Report, as_real_as: Report | None = None) -> Cause[T] | None:
        parts, least = self._by_part(report).keys(), len((as_real_as or report).filesystems)
        for known, cause in self._by_parts.items():
            is_same = known <= parts if known else report.cut in self._cuts_that_fail_whole
            if is_same and len(cause.plainest.filesystems) >= least:
                return cause
        return None

    def _by_part(self, report: Report) -> dict[_Part, list[int]]:
        numbers = collections.defaultdict(list)
        for number, damage in report.damages.items():
            effect = report.operations[number].effect
            assert isinstance(effect, AtRisk)
            path, splits = effect.path, False
            if isinstance(effect, Edited):
                path = self._last_paths.get(effect.file, path)
                splits = isinstance(damage, Damage) and _splits_its_sector(effect, damage)
            numbers[_Part(type(effect), _SERIAL.sub("#", path), splits)].append(number)
        return numbers

    def _simplify(self, cause: Cause[T]) -> Report:
        """Make a cause as plain as it can be and stay as real. Return the losses that it needs.

        Those may be fewer, since ext4 cannot lose one name and keep the later ones.
        """
        if self._cut.number > cause.plainest.cut:
            self._cut = PowerCut(self._journal)
        self._cut.advance_to(cause.plainest.cut)
        self._retries_left = _MOST_RETRIES_PER_STATE
        was_held_back = self._put_back(cause, stays_real=True)
        found = frozenset(by_part := self._by_part(cause.plainest))
        # If a write that is lost whole fails too, then its tearing is not the cause.
        if torn := [n for part in found if part.splits_a_sector for n in by_part[part]]:
            self._try(cause, cause.plainest.damages | dict.fromkeys(torn, LOST), stays_real=True)
            if same := self._known(cause.plainest):
                self._by_parts[found] = same
        needed = Cause(cause.plainest, cause.verdict)
        if was_held_back:
            self._put_back(needed, stays_real=False)
        return needed.plainest

    def _put_back(self, cause: Cause[T], *, stays_real: bool) -> bool:
        """Undo all of the losses, then each half, and so on, wherever the check still fails.

        This goes by parts first, and then by single losses. Tell whether any try was unreal.
        """
        was_held_back = False
        for by_parts in True, False:
            singles = [[number] for number in sorted(cause.plainest.damages)]
            losses = [*self._by_part(cause.plainest).values()] if by_parts else singles
            step = len(losses)
            while step:
                at = 0
                while at < len(losses) and self._retries_left > 0:
                    rest, damages = losses[:at] + losses[at + step :], cause.plainest.damages
                    fewer = {n: damages[n] for each in rest for n in each if n in damages}
                    if fails := self._try(cause, fewer, stays_real=stays_real):
                        losses = rest
                    else:
                        was_held_back |= fails is None
                        at += step
                step //= 2
        return was_held_back

    def _try(self, cause: Cause[T], damages: Damages, *, stays_real: bool) -> bool | None:
        """Take the state with just these damages if it fails. Return None if it is less real."""
        cut = self._cut
        changes = {change: number for change, number in cut.changes.items() if number in damages}
        edits = {number: damages[number] for number in damages.keys() - changes.values()}
        state = cut.candidate(cut.lose(changes), edits).state()
        if state.report.damages == cause.plainest.damages:
            return False
        if stays_real and len(state.report.filesystems) < len(cause.plainest.filesystems):
            self._retries_left -= 0.1  # This ran no check, but thousands of them would take long.
            return None
        self._retries_left -= 1
        if (verdict := self._retry(state)) is not None:
            cause.plainest = state.report._replace(event=cause.plainest.event)
            cause.verdict = verdict
        return verdict is not None


def _splits_its_sector(edit: Edited, damage: Damage) -> bool:
    size = len(edit.data or b"")
    is_torn = 0 < damage.start < size or 0 < damage.end < size
    return is_torn and not sector_near_middle(edit.offset, size)


def _states(count: int) -> str:
    return f"{count:,} state{'s' * (count != 1)}"
