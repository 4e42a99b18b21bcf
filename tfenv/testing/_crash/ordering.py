"""Which changes of names are not durable yet, and which of them must reach the disk in order.

Changes are independent, except where losing one and keeping a later one would tear a rename,
leaving a file with two names or none. So a change needs:

- the earlier changes to the same names;
- if it removes a directory, the changes that emptied it;
- if it moves something to another directory, the creation of that directory;
- if that something is a directory, the previous such move, or the two could form a loop.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import NamedTuple

from tfenv.testing._disk.nodes import Directory, Move, Node

_LEAST_WORTH_COMPACTING = 2048


class Promise(NamedTuple):
    """A sync of a directory that may itself be lost: `moves` are kept if all `anchors` are."""

    anchors: tuple[Move, ...]
    moves: tuple[Move, ...]


class _Entry(NamedTuple):
    number: int
    needs: tuple[Move, ...]


def anchors_of(directory: Directory) -> tuple[Move, ...]:
    """Return the unsynced creations of a directory and its ancestors."""
    return tuple(each.creation for each in directory.lineage() if each.creation)


class Ledger:
    """The unsynced changes of names on one disk. The disk's lock guards it."""

    def __init__(self) -> None:
        self._pending: dict[Move, _Entry] = {}
        self._numbers = itertools.count()
        self._promises: dict[tuple[Move, ...], list[Move]] = {}
        self._promised: set[Move] = set()
        self._last_directory_move: Move | None = None
        self._compact_at = _LEAST_WORTH_COMPACTING

    def add(self, move: Move) -> tuple[Move, ...]:
        """Note a change, and return the changes that it needs."""
        needs = [*move.anchors]
        for directory, name in move.slots():
            if name in directory.pending:
                needs.append(directory.pending[name])
            directory.pending[name] = move
        removed = move.victim if move.target else move.node
        if isinstance(removed, Directory):
            needs += removed.pending.values()
        if isinstance(move.node, Directory):
            if not move.source:
                move.node.creation = move
            elif move.target and move.source[0] is not move.target[0]:
                if self._last_directory_move:
                    needs.append(self._last_directory_move)
                self._last_directory_move = move
        entry = self._pending[move] = _Entry(next(self._numbers), tuple(needs))
        return entry.needs

    def sync(self, directory: Directory) -> tuple[list[Move], Promise | None]:
        """Return the changes that this sync makes durable, and those that it only promises.

        Making a move into a new directory durable would make that directory durable too, and so
        hide that its parent was never synced.
        """
        anchors = anchors_of(directory)
        if not anchors:
            return self.settle(directory.pending.values()), None
        blocked = {*anchors}
        ready, waiting = [], []
        for move in self._with_needs(directory.pending.values()):
            if move in blocked or not blocked.isdisjoint(self._pending[move].needs):
                blocked.add(move)
        for move in directory.pending.values():
            if move not in blocked:
                ready.append(move)
            elif move not in self._promised:
                waiting.append(move)
        if waiting:
            self._promises.setdefault(anchors, []).extend(waiting)
            self._promised.update(waiting)
        return self.settle(ready), Promise(anchors, tuple(waiting)) if waiting else None

    def settle(self, moves: Iterable[Move]) -> list[Move]:
        """Make these changes durable, with all that they need. Return them in a valid order."""
        settled = []
        while due := self._with_needs(moves):
            for move in due:
                self._make_durable(move)
            settled += due
            met = [key for key in self._promises if not any(m in self._pending for m in key)]
            moves = [move for anchors in met for move in self._promises.pop(anchors)]
        return settled

    def settle_all(self) -> None:
        self.settle(self._pending)

    def compact(self) -> None:
        """Forget files that came and went unsynced, so that a long run keeps its memory flat."""
        if len(self._pending) < self._compact_at:
            return
        moves, self._pending, self._last_directory_move = list(self._pending), {}, None
        lasting: set[Node | None] = set()
        for move in reversed(moves):
            if move.victim and move.victim.was_durable:
                lasting.add(move.victim)
            node = move.node
            if node in lasting or node.is_linked or node.was_durable or move in self._promised:
                lasting.update([node], [directory for directory, _ in move.slots()])
            for directory, _ in move.slots():
                directory.pending.clear()
        for move in moves:
            if move.node in lasting:
                self.add(move)
            elif move.victim and move.victim in lasting:
                self.add(Move(move.victim, move.target, None))
        self._compact_at = 2 * len(self._pending) + _LEAST_WORTH_COMPACTING

    def _with_needs(self, moves: Iterable[Move]) -> list[Move]:
        found: dict[Move, int] = {}
        unvisited = list(moves)
        while unvisited:
            move = unvisited.pop()
            if move not in found and (entry := self._pending.get(move)):
                found[move] = entry.number
                unvisited += entry.needs
        return sorted(found, key=found.__getitem__)

    def _make_durable(self, move: Move) -> None:
        del self._pending[move]
        self._promised.discard(move)
        if move.source:
            move.source[0].durable.pop(move.source[1], None)
        if move.target:
            move.target[0].durable[move.target[1]] = move.node
            move.node.was_durable = True
        for directory, name in move.slots():
            if directory.pending.get(name) is move:
                del directory.pending[name]
        if isinstance(move.node, Directory):
            move.node.creation = None
