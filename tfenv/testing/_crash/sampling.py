"""The order in which a journal's states are tried: plain ones, random ones, then the rest.

A small journal runs through all three. A large one reaches its limit on the way, with a sample
that is spread over all its cuts. Only fingerprints are remembered. Under "posix" the order is gone
through twice, first for the states that a real filesystem can leave, and then for the others.
"""

from __future__ import annotations

import itertools
import random
from collections.abc import Collection, Iterable, Iterator
from typing import Literal

from tfenv.testing._crash.cuts import Candidate, NameLoss, PowerCut, State
from tfenv.testing._crash.inodes import Change, NameChange
from tfenv.testing._crash.journal import AtRisk, Journal, Marked, NameChanged
from tfenv.testing._crash.sectors import Sectors
from tfenv.testing._crash.tearing import LOST, Damages, Unsynced, tears

Model = Literal["posix", "linux", "ext4", "xfs", "btrfs", "kill"]

# After this many repeats in a row, the sampler stops drawing at a cut and leaves it to the listing.
_REPEATS_PER_CUT = 8
# The sampler gives up after this many repeats for each state of the limit, so that it always ends.
_PATIENCE = 20
_LEAST_PATIENCE = 50_000
_MOST_DRAWS_PER_VISIT = 64
_MOST_LOST_ALONE = 2
_WAYS_PER_STATE = 4

_Losses = dict[frozenset[Change], NameLoss]


class StateSampler:
    """Yields at most `limit` distinct states of a journal, then says if they were all there are.

    A real program makes thousands of writes for each rename or mark. With `is_mostly_writes`, the
    cuts after those few are tried first.
    """

    def __init__(
        self,
        journal: Journal,
        limit: int,
        seed: str,
        model: Model = "posix",
        *,
        is_mostly_writes: bool = False,
    ) -> None:
        self.journal, self.model = journal, model
        self.is_exhaustive: bool | None = None
        self._limit, self._seed = limit, seed
        self._is_mostly_writes = is_mostly_writes
        self._is_ordered = model in ("ext4", "xfs")
        self._has_listed_all = True
        self._last = len(journal.operations) - 1
        self._cuts = [*range(self._last if journal.is_cut_only_at_end else 0, self._last + 1)]

    def states(self) -> Iterator[State]:
        unreal: set[int] = set()
        for candidate, fingerprint, is_new in self._tried():
            if not (is_new or fingerprint in unreal):
                continue
            # What no filesystem leaves at one cut, it may yet leave at another.
            if filesystems := candidate.filesystems():
                unreal.discard(fingerprint)
                state = candidate.state(filesystems)
                if self.model == "kill":
                    state = state._replace(report=state.report._replace(event="Killed"))
                yield state
            else:
                unreal.add(fingerprint)
        for candidate, fingerprint, _ in self._tried() if unreal else ():
            if fingerprint in unreal:
                unreal.remove(fingerprint)
                yield candidate.state(())
                if not unreal:
                    return

    def settle(self) -> bool:
        """Return `is_exhaustive`, without building any state."""
        for _ in self._tried():
            pass
        return bool(self.is_exhaustive)

    def allows(self, filesystems: Collection[str]) -> bool:
        """Tell whether the model has a state that just these filesystems can leave."""
        if self.model in ("posix", "kill"):
            return True
        return bool(filesystems) if self.model == "linux" else self.model in filesystems

    def _tried(self) -> Iterator[tuple[Candidate, int, bool]]:
        """Yield each candidate, its fingerprint, and whether it is new. Each run is the same."""
        self._random = random.Random(self._seed)
        self._seen: set[int] = set()
        self._repeats_in_a_row = 0
        patience = max(_PATIENCE * self._limit, _LEAST_PATIENCE)
        for candidate in self._candidates():
            fingerprint = candidate.fingerprint()
            is_new = fingerprint not in self._seen
            if not is_new or not (self.model == "posix" or self.allows(candidate.filesystems())):
                self._repeats_in_a_row += 1
                patience -= 1
                if patience > 0:
                    yield candidate, fingerprint, False
                    continue
            if len(self._seen) == self._limit or patience <= 0:
                self.is_exhaustive = False
                return
            self._repeats_in_a_row = 0
            self._seen.add(fingerprint)
            yield candidate, fingerprint, True
        self.is_exhaustive = self._has_listed_all

    def _candidates(self) -> Iterator[Candidate]:
        if self.model == "kill":
            for numbers in self._spread(self._cuts, self._limit), self._cuts:
                yield from (cut.candidate(cut.lose(()), {}) for cut in self._visit(numbers))
            return
        rare = self._at_rare_cuts() if self._is_mostly_writes else ()
        yield from itertools.chain(rare, self._plain(), self._drawn(), self._listed())

    def _lose(self, cut: PowerCut, changes: Collection[Change]) -> NameLoss:
        """Lose these changes, or the nearest to them that the model allows."""
        if self._is_ordered:
            return cut.lose(cut.commits.in_order({*changes}))
        return cut.lose(changes if self.model == "posix" else {*changes} - cut.commits.logged)

    def _visit(self, numbers: Iterable[int]) -> Iterator[PowerCut]:
        cut = PowerCut(self.journal)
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
        # With the rare cuts, these take at most half of a sample: many bugs need a mixed loss.
        numbers = self._spread(self._cuts, self._limit // (8 if self._is_mostly_writes else 4))
        for cut in self._visit(numbers):
            yield cut.candidate(cut.lose(()), {})
            yield _without_edits(cut, self._lose(cut, cut.changes))
        risks = sum(
            len(cut.changes) + 8 * sum(len(file.at_risk) for file in cut.unsynced.values())
            for cut in self._visit(numbers)
        )
        if risks <= self._limit // 2:
            for cut in self._visit(numbers):
                for change in cut.changes:
                    yield cut.candidate(self._lose(cut, [change]), {})
                yield from _single_damages(cut)

    def _at_rare_cuts(self) -> Iterator[Candidate]:
        """Lose nothing; all of one file or directory, of those changed last; and all bytes."""
        effects = [operation.effect for operation in self.journal.operations]
        numbers = [n for n in self._cuts[:-1] if isinstance(effects[n], NameChanged | Marked)]
        spread = self._spread([*numbers, self._last], self._limit // 24)
        for cut in self._visit([self._cuts[0], *spread]):
            yield cut.candidate(whole := cut.lose(()), {})
            files = [file.at_risk for file in cut.at_risk_after(whole) if file.at_risk]
            for edits in sorted(files, key=max)[-_MOST_LOST_ALONE:]:
                yield cut.candidate(whole, dict.fromkeys(edits, LOST))
            names = [change for change in cut.changes if isinstance(change, NameChange)]
            directories = dict.fromkeys(change.slots()[-1][0] for change in reversed(names))
            for directory in itertools.islice(directories, _MOST_LOST_ALONE):
                lost = [change for change in names if change.slots()[-1][0] is directory]
                yield cut.candidate(self._lose(cut, lost), {})
            yield _without_edits(cut, whole)

    def _drawn(self) -> Iterator[Candidate]:
        numbers = self._cuts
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
        changes = frozenset([c for c, n in cut.changes.items() if n > horizon or chance() < odds])
        is_ordered = self._is_ordered or (self.model == "linux" and chance() < 0.5)
        if is_ordered:
            firsts = map(self._random.choice, cut.commits.tails()) if odds else [changes]
            changes = frozenset(cut.commits.in_order(set().union(*firsts)))
        loss = losses[changes] = losses.get(changes) or self._lose(cut, changes)
        damages: Damages = {}
        for file in cut.at_risk_after(loss):
            if self.model != "posix":
                damages |= Sectors(file, ordered=is_ordered).draw(self._random, horizon, odds)
                continue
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
        operations = self.journal.operations
        numbers = [n for n in self._cuts[:-1] if not isinstance(operations[n + 1].effect, AtRisk)]
        for cut in self._visit([*numbers, self._last]):
            ways: dict[int, list[Damages]] = {}
            for loss in self.each_loss(cut):
                files = cut.at_risk_after(loss)
                for file in files:
                    if id(file) not in ways:
                        ways[id(file)] = self.each_way(file)
                for choice in itertools.product(*(ways[id(file)] for file in files)):
                    yield cut.candidate(loss, {n: each[n] for each in choice for n in each})

    def each_loss(self, cut: PowerCut) -> Iterator[NameLoss]:
        if self._is_ordered:
            return cut.each_loss_in_order()
        return cut.each_loss(() if self.model == "posix" else cut.commits.logged)

    def each_way(self, file: Unsynced) -> list[Damages]:
        """Return one way to reach each of a file's contents, up to more than the limit."""
        if self.model == "posix":
            return [*itertools.islice(file.each_distinct(), self._limit + 1)]
        ways, found = Sectors(file, ordered=self._is_ordered).each_way(), dict[int, Damages]()
        for way in itertools.islice(ways, _WAYS_PER_STATE * self._limit):
            found.setdefault(hash(file.after(way)), way)
            if len(found) > self._limit:
                break
        self._has_listed_all &= next(ways, None) is None
        return [*found.values()]


def _without_edits(cut: PowerCut, loss: NameLoss) -> Candidate:
    at_risk = [number for file in cut.at_risk_after(loss) for number in file.at_risk]
    return cut.candidate(loss, dict.fromkeys(at_risk, LOST))


def _single_damages(cut: PowerCut) -> Iterator[Candidate]:
    loss = cut.lose(())
    for file in cut.at_risk_after(loss):
        for number in file.at_risk:
            for damage in (LOST, *tears(file.edits[number])):
                yield cut.candidate(loss, {number: damage})
