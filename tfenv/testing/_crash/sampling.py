"""The order in which a recording's outcomes are tried: plain ones, random ones, then the rest.

A small recording runs through all three. A large one reaches its limit on the way, with a sample
that is spread over all its cuts. Only fingerprints are remembered.
"""

from __future__ import annotations

import itertools
import random
from collections.abc import Callable, Iterable, Iterator

from tfenv.testing._crash.cuts import Cut, Outcome
from tfenv.testing._crash.journal import Edited, Renamed
from tfenv.testing._crash.tearing import LOST, Damages, Unsynced, tears

# After this many repeats in a row, drawing at a cut gives way to listing what is left of it.
_REPEATS_PER_CUT = 8
# How many repeats, for each state of the limit, the listing may wade through.
_PATIENCE = 20
_LEAST_PATIENCE = 50_000
_MOST_DRAWS_PER_VISIT = 64


class Search:
    """Yields at most `limit` distinct outcomes, and then says if they were all there are."""

    def __init__(self, new_cut: Callable[[], Cut], steps: int, limit: int, seed: str) -> None:
        self.is_exhaustive: bool | None = None
        self._new_cut = new_cut
        self._steps = steps
        self._limit = limit
        self._random = random.Random(seed)
        self._seen: set[int] = set()
        self._repeats = 0  # Since the last new outcome.

    def outcomes(self) -> Iterator[Outcome]:
        patience = max(_PATIENCE * self._limit, _LEAST_PATIENCE)
        for outcome in itertools.chain(self._plain(), self._drawn(), self._listed()):
            fingerprint = outcome.fingerprint()
            if fingerprint in self._seen:
                self._repeats += 1
                patience -= 1
                if patience > 0:
                    continue
            if len(self._seen) == self._limit or patience <= 0:
                self.is_exhaustive = False
                return
            self._repeats = 0
            self._seen.add(fingerprint)
            yield outcome
        self.is_exhaustive = True

    def _visit(self, numbers: Iterable[int]) -> Iterator[Cut]:
        cut = self._new_cut()
        for number in numbers:
            cut.advance_to(number)
            yield cut

    def _spread(self, numbers: list[int], count: int) -> list[int]:
        """Choose at most `count` cuts, among them the last, in order."""
        if len(numbers) <= count:
            return numbers
        return [*sorted(self._random.sample(numbers[:-1], max(count - 1, 0))), numbers[-1]]

    def _plain(self) -> Iterator[Outcome]:
        """Lose nothing, or everything, and then one thing. These are the easiest to read."""
        numbers = self._spread(list(range(self._steps)), self._limit // 4)
        for cut in self._visit(numbers):
            yield cut.outcome(cut.tree(()), {})
            tree = cut.tree(cut.moves)
            at_risk = [number for file in cut.at_risk_in(tree) for number in file.at_risk]
            yield cut.outcome(tree, dict.fromkeys(at_risk, LOST))
        risks = sum(
            len(cut.moves) + 8 * sum(len(file.at_risk) for file in cut.unsynced.values())
            for cut in self._visit(numbers)
        )
        if risks <= self._limit // 2:
            for cut in self._visit(numbers):
                yield from _single_losses(cut)

    def _drawn(self) -> Iterator[Outcome]:
        numbers = list(range(self._steps))
        while numbers:
            wanted = (self._limit - len(self._seen)) // 2 + 1
            draws = min(wanted // len(numbers) + 1, _MOST_DRAWS_PER_VISIT)
            spent = set()
            for cut in self._visit(self._spread(numbers, max(wanted, _MOST_DRAWS_PER_VISIT))):
                found = len(self._seen)
                self._repeats = 0
                while len(self._seen) < found + draws:
                    if self._repeats == _REPEATS_PER_CUT or not (cut.moves or cut.unsynced):
                        spent.add(cut.number)
                        break
                    yield self._draw(cut)
            numbers = [number for number in numbers if number not in spent]

    def _draw(self, cut: Cut) -> Outcome:
        """Keep all up to some step and lose the rest, or lose each thing by chance."""
        chance = self._random.random
        if chance() < 0.25:
            horizon, odds = self._random.randint(0, cut.number), 0.0
        else:
            horizon, odds = cut.number, self._random.choice((0.5, 0.2, 1 / (cut.number + 1)))
        tree = cut.tree([move for move, n in cut.moves.items() if n > horizon or chance() < odds])
        damages: Damages = {}
        for file in cut.at_risk_in(tree):
            lost = [n for n in file.at_risk if n > horizon or chance() < odds]
            damages.update(dict.fromkeys(lost, LOST))
            if file.at_risk and chance() < 0.5:
                # Most often the tear is at the tail, where the surviving writes end.
                tail = lost[0] if lost and not odds else file.at_risk[-1]
                number = tail if chance() < 0.5 else self._random.choice(file.at_risk)
                if ways := tears(file.edits[number]):
                    damages[number] = self._random.choice(ways)
        return cut.outcome(tree, damages)

    def _listed(self) -> Iterator[Outcome]:
        # A cut just before an unsynced change leaves nothing that one just after it cannot.
        following = self._new_cut().journal.steps[1 : self._steps]
        numbers = [
            n for n, step in enumerate(following) if not isinstance(step.effect, Renamed | Edited)
        ]
        for cut in self._visit([*numbers, self._steps - 1]):
            ways: dict[int, list[Damages]] = {}
            for tree in cut.each_tree():
                files = cut.at_risk_in(tree)
                for file in files:
                    if id(file) not in ways:
                        ways[id(file)] = self._ways(file)
                for choice in itertools.product(*(ways[id(file)] for file in files)):
                    yield cut.outcome(tree, {n: each[n] for each in choice for n in each})

    def _ways(self, file: Unsynced) -> list[Damages]:
        return list(itertools.islice(file.each_distinct(), self._limit + 1))


def _single_losses(cut: Cut) -> Iterator[Outcome]:
    for move in cut.moves:
        yield cut.outcome(cut.tree([move]), {})
    tree = cut.tree(())
    for file in cut.at_risk_in(tree):
        for number in file.at_risk:
            for damage in (LOST, *tears(file.edits[number])):
                yield cut.outcome(tree, {number: damage})
