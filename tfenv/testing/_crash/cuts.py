"""A power cut at one step of a recording: what is durable there, and what is at risk."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import NamedTuple

from tfenv.testing._crash.journal import (
    Edited,
    FileSynced,
    Image,
    Journal,
    Marked,
    NamesSynced,
    Published,
    Renamed,
)
from tfenv.testing._crash.ordering import Promise
from tfenv.testing._crash.tearing import LOST, Damages, Unsynced
from tfenv.testing._disk.nodes import Content, Directory, File, Mount, Move, Node

Entries = dict[Directory, dict[str, Node]]


class Tree(NamedTuple):
    """The names that survive one choice of lost changes.

    `outline` spells them out in a fixed order, and `files` are all the files among them.
    """

    lost: Collection[Move]
    entries: Entries
    outline: list[str | int]
    files: list[File]


class Outcome(NamedTuple):
    """One disk that a cut can leave. It is valid until the cut moves on."""

    cut: Cut
    tree: Tree
    damages: Damages
    contents: dict[File, Content]

    def fingerprint(self) -> int:
        data = [self.contents[file].data for file in self.tree.files]
        return hash((len(self.cut.marks), *self.tree.outline, *data))

    def image(self) -> Image:
        cut = self.cut
        return Image(
            cut.roots, cut.mounts, self.tree.entries.__getitem__, self.contents.__getitem__
        )

    def lost_steps(self) -> list[int]:
        return [self.cut.moves[move] for move in self.tree.lost]


class Cut:
    """Moves forward through a journal. `number` is the last step that was taken."""

    def __init__(
        self, journal: Journal, roots: dict[str, Directory], mounts: dict[Directory, Mount]
    ) -> None:
        self.journal = journal
        self.roots = roots
        self.mounts = mounts
        self.number = -1
        self.marks: list[object] = []
        self.moves: dict[Move, int] = {}  # The changes of names at risk, with their steps.
        self.unsynced: dict[File, Unsynced] = {}
        self._needs: dict[Move, tuple[Move, ...]] = {}
        self._half_renames: dict[Node | None, Move] = {}  # Removals of an old name, on Btrfs.
        self._promises: list[Promise] = []
        self._entries = {directory: dict(names) for directory, names in journal.entries.items()}
        self._contents = dict(journal.contents)
        self._given_up: set[int] = set()  # The writes of failed syncs.
        self._volatile = {point for point, mount in mounts.items() if mount.is_volatile}

    def advance_to(self, number: int) -> None:
        while self.number < number:
            self.number += 1
            match self.journal.steps[self.number].effect:
                case Renamed(move, needs) if not move.node.volume.mount.is_volatile:
                    self._add_move(move, needs)
                case Published(move):
                    self._settle(move)
                case NamesSynced(moves, promise):
                    for move in moves:
                        self._settle(move)
                    self._promises += [promise] if promise else []
                case Edited() as edit:
                    fresh = Unsynced(self._contents[edit.file].data, {}, [])
                    file = self.unsynced.setdefault(edit.file, fresh)
                    file.edits[self.number] = edit
                    file.at_risk.append(self.number)
                case FileSynced(synced, succeeded) if synced in self.unsynced:
                    self._sync_file(synced, succeeded=succeeded)
                case Marked(value):
                    self.marks.append(value)

    def tree(self, doomed: Collection[Move]) -> Tree:
        """Lose these changes, with all that need them, unless a sync promised otherwise."""
        lost = set(doomed)
        for move, needs in self._needs.items() if lost else ():
            if needs and not lost.isdisjoint(needs):
                lost.add(move)
        while saved := self._promised_among(lost):
            while saved:
                if (move := saved.pop()) in lost:
                    lost.remove(move)
                    saved += self._needs[move]
        changed: Entries = {}
        for move in self.moves:
            if move not in lost:
                for directory, _ in move.slots():
                    if directory not in changed:
                        changed[directory] = dict(self._entries.get(directory, ()))
                _apply(move, changed)
        return self._walk(lost, changed)

    def each_tree(self) -> Iterator[Tree]:
        """Yield the tree of every set of changes that may be lost together."""
        moves = list(self.moves)
        choices: list[tuple[int, frozenset[Move]]] = [(0, frozenset())]
        while choices:
            decided, lost = choices.pop()
            if decided == len(moves):
                yield self.tree(lost)
                continue
            choices.append((decided + 1, lost | {moves[decided]}))
            if lost.isdisjoint(self._needs[moves[decided]]):
                choices.append((decided + 1, lost))

    def at_risk_in(self, tree: Tree) -> list[Unsynced]:
        return [self.unsynced[file] for file in dict.fromkeys(tree.files) if file in self.unsynced]

    def outcome(self, tree: Tree, damages: Damages) -> Outcome:
        contents = {}
        for file in tree.files:
            content = self._contents[file]
            if unsynced := self.unsynced.get(file):
                kept = (n for n in reversed(unsynced.edits) if damages.get(n) is not LOST)
                if last := next(kept, None):
                    content = Content(unsynced.after(damages), self.journal.steps[last].time)
            contents[file] = content
        return Outcome(self, tree, damages, contents)

    def _promised_among(self, lost: set[Move]) -> list[Move]:
        return [
            move
            for anchors, moves in self._promises
            if lost.isdisjoint(anchors)
            for move in moves
            if move in lost
        ]

    def _walk(self, lost: set[Move], changed: Entries) -> Tree:
        tree = Tree(lost, {}, [], [])
        directories = [(root, False) for root in self.roots.values()]
        for directory, is_volatile in directories:
            if directory in self.mounts:
                is_volatile = directory in self._volatile
            entries = changed if directory in changed else self._entries
            names = tree.entries[directory] = entries.get(directory, {})
            for name in sorted(names):
                node = names[name]
                if is_volatile and not node.leads_to_any(self.mounts):
                    continue
                if isinstance(node, File):
                    tree.outline.append(name)
                    tree.files.append(node)
                else:
                    tree.outline.extend((1, name))
                    directories.append((node, is_volatile))
            tree.outline.append(2)
        return tree

    def _add_move(self, move: Move, needs: tuple[Move, ...]) -> None:
        self.moves[move], self._needs[move] = self.number, needs
        for node in (move.node, move.victim):
            # Btrfs may skip a name that the file has left again, and still drop the one before.
            if (half := self._half_renames.pop(node, None)) and half in self._needs:
                self._needs[half] = tuple(n for n in self._needs[half] if n not in half.anchors)
        if move.anchors and not move.target:
            self._half_renames[move.node] = move

    def _settle(self, move: Move) -> None:
        self.moves.pop(move, None)
        self._needs.pop(move, None)
        _apply(move, self._entries)

    def _sync_file(self, file: File, *, succeeded: bool) -> None:
        data, edits, at_risk = self.unsynced[file]
        if not succeeded:
            self._given_up.update(number for number in at_risk if edits[number].data)
            return
        truncated_at = max((n for n, edit in edits.items() if edit.data is None), default=0)
        edits = {number: edit for number, edit in edits.items() if number >= truncated_at}
        at_risk = [number for number in edits if number in self._given_up]
        # Whatever follows a write that is still at risk must stay on top of it.
        settled = {n: edits.pop(n) for n in list(edits) if not at_risk or n < at_risk[0]}
        if settled:
            data = Unsynced(data, settled, []).after({})
            self._contents[file] = Content(data, self.journal.steps[max(settled)].time)
        if edits:
            self.unsynced[file] = Unsynced(data, edits, at_risk)
        else:
            del self.unsynced[file]


def _apply(move: Move, entries: Entries) -> None:
    if move.source:
        entries.setdefault(move.source[0], {}).pop(move.source[1], None)
    if move.target:
        entries.setdefault(move.target[0], {})[move.target[1]] = move.node
