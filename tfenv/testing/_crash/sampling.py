"""The order in which a journal's states are tried: plain ones, random ones, then the rest.

A small journal runs through all three. A large one reaches its limit on the way, with a sample
that is spread over all its cuts. Only fingerprints are remembered.
"""

from __future__ import annotations

import itertools
import random
from collections.abc import Iterable, Iterator

from tfenv.testing._crash.cuts import Candidate, NameLoss, PowerCut
from tfenv.testing._crash.inodes import Change, NameChange
from tfenv.testing._crash.journal import AtRisk, Journal, Marked, NameChanged
from tfenv.testing._crash.tearing import LOST, Damages, tears

# After this many repeats in a row, the sampler stops drawing at a cut and leaves it to the listing.
_REPEATS_PER_CUT = 8
# The sampler gives up after this many repeats for each state of the limit, so that it always ends.
_PATIENCE = 20
_LEAST_PATIENCE = 50_000
_MOST_DRAWS_PER_VISIT = 64
_MOST_LOST_ALONE = 2

_Losses = dict[tuple[Change, ...], NameLoss]


class StateSampler:
    """Yields at most `limit` distinct states of a journal, then says if they were all there are.

    A real program makes thousands of writes for each rename or mark. With `is_mostly_writes`, the
    cuts after those few are tried first.
    """

    def __init__(
        self, journal: Journal, limit: int, seed: str, *, is_mostly_writes: bool = False
    ) -> None:
        self.is_exhaustive: bool | None = None
        self._journal = journal
        self._limit = limit
        self._is_mostly_writes = is_mostly_writes
        self._random = random.Random(seed)
        self._seen: set[int] = set()
        self._repeats_in_a_row = 0

    def candidates(self) -> Iterator[Candidate]:
        patience = max(_PATIENCE * self._limit, _LEAST_PATIENCE)
        rare = self._at_rare_cuts() if self._is_mostly_writes else ()
        for candidate in itertools.chain(rare, self._plain(), self._drawn(), self._listed()):
            fingerprint = candidate.fingerprint()
            if fingerprint in self._seen:
                self._repeats_in_a_row += 1
                patience -= 1
                if patience > 0:
                    continue
            if len(self._seen) == self._limit or patience <= 0:
                self.is_exhaustive = False
                return
            self._repeats_in_a_row = 0
            self._seen.add(fingerprint)
            yield candidate
        self.is_exhaustive = True

    def _visit(self, numbers: Iterable[int]) -> Iterator[PowerCut]:
        cut = PowerCut(self._journal)
        for number in numbers:
            cut.advance_to(number)
            yield cut

    def _spread(self, numbers: list[int], count: int) -> list[int]:
        """Choose at most `count` cuts, among them the last, in order."""
        if len(numbers) <= count:
            return numbers
        return [*sorted(self._random.sample(numbers[:-1], max(count - 1, 0))), numbers[-1]]

    def _plain(self) -> Iterator[Candidate]:
        """Lose nothing, or everything, and then one thing. These are the easiest to read."""
        numbers = self._spread(list(range(len(self._journal.operations))), self._limit // 4)
        for cut in self._visit(numbers):
            yield cut.candidate(cut.lose(()), {})
            yield _without_edits(cut, cut.lose(cut.changes))
        risks = sum(
            len(cut.changes) + 8 * sum(len(file.at_risk) for file in cut.unsynced.values())
            for cut in self._visit(numbers)
        )
        if risks <= self._limit // 2:
            for cut in self._visit(numbers):
                yield from _single_losses(cut)

    def _at_rare_cuts(self) -> Iterator[Candidate]:
        """Lose nothing; all of one file or directory, of those changed last; and all bytes."""
        effects = [operation.effect for operation in self._journal.operations]
        numbers = [
            n for n, each in enumerate(effects[:-1]) if isinstance(each, NameChanged | Marked)
        ]
        for cut in self._visit([0, *self._spread([*numbers, len(effects) - 1], self._limit // 12)]):
            yield cut.candidate(whole := cut.lose(()), {})
            files = [file.at_risk for file in cut.at_risk_after(whole) if file.at_risk]
            for edits in sorted(files, key=max)[-_MOST_LOST_ALONE:]:
                yield cut.candidate(whole, dict.fromkeys(edits, LOST))
            names = [change for change in cut.changes if isinstance(change, NameChange)]
            directories = dict.fromkeys(change.slots()[-1][0] for change in reversed(names))
            for directory in itertools.islice(directories, _MOST_LOST_ALONE):
                lost = [change for change in names if change.slots()[-1][0] is directory]
                yield cut.candidate(cut.lose(lost), {})
            yield _without_edits(cut, whole)

    def _drawn(self) -> Iterator[Candidate]:
        numbers = list(range(len(self._journal.operations)))
        while numbers:
            wanted = (self._limit - len(self._seen)) // 2 + 1
            draws = min(wanted // len(numbers) + 1, _MOST_DRAWS_PER_VISIT)
            spent = set()
            for cut in self._visit(self._spread(numbers, max(wanted, _MOST_DRAWS_PER_VISIT))):
                found = len(self._seen)
                losses: _Losses = {}  # Draws often lose the same names again.
                self._repeats_in_a_row = 0
                while len(self._seen) < found + draws:
                    is_certain = not (cut.changes or cut.unsynced)
                    if is_certain or self._repeats_in_a_row == _REPEATS_PER_CUT:
                        spent.add(cut.number)
                        break
                    yield self._draw(cut, losses)
            numbers = [number for number in numbers if number not in spent]

    def _draw(self, cut: PowerCut, losses: _Losses) -> Candidate:
        """Keep all up to some operation and lose the rest, or lose each thing by chance."""
        chance = self._random.random
        if chance() < 0.25:
            horizon, odds = self._random.randint(0, cut.number), 0.0
        else:
            horizon, odds = cut.number, self._random.choice((0.5, 0.2, 1 / (cut.number + 1)))
        changes = tuple([c for c, n in cut.changes.items() if n > horizon or chance() < odds])
        loss = losses[changes] = losses.get(changes) or cut.lose(changes)
        damages: Damages = {}
        for file in cut.at_risk_after(loss):
            lost = [n for n in file.at_risk if n > horizon or chance() < odds]
            damages.update(dict.fromkeys(lost, LOST))
            if file.at_risk and chance() < 0.5:
                # Draws favour a tear at the tail, where the surviving writes end.
                tail = lost[0] if lost and not odds else file.at_risk[-1]
                number = tail if chance() < 0.5 else self._random.choice(file.at_risk)
                if ways := tears(file.edits[number]):
                    damages[number] = self._random.choice(ways)
        return cut.candidate(loss, damages)

    def _listed(self) -> Iterator[Candidate]:
        # A cut just before an unsynced change is skipped, as the next cut has all of its states.
        effects = enumerate(operation.effect for operation in self._journal.operations[1:])
        numbers = [n for n, effect in effects if not isinstance(effect, AtRisk)]
        for cut in self._visit([*numbers, len(self._journal.operations) - 1]):
            ways: dict[int, list[Damages]] = {}
            for loss in cut.each_loss():
                files = cut.at_risk_after(loss)
                for file in files:
                    if id(file) not in ways:
                        ways[id(file)] = [*itertools.islice(file.each_distinct(), self._limit + 1)]
                for choice in itertools.product(*(ways[id(file)] for file in files)):
                    yield cut.candidate(loss, {n: each[n] for each in choice for n in each})


def _without_edits(cut: PowerCut, loss: NameLoss) -> Candidate:
    at_risk = [number for file in cut.at_risk_after(loss) for number in file.at_risk]
    return cut.candidate(loss, dict.fromkeys(at_risk, LOST))


def _single_losses(cut: PowerCut) -> Iterator[Candidate]:
    for change in cut.changes:
        yield cut.candidate(cut.lose([change]), {})
    loss = cut.lose(())
    for file in cut.at_risk_after(loss):
        for number in file.at_risk:
            for damage in (LOST, *tears(file.edits[number])):
                yield cut.candidate(loss, {number: damage})
