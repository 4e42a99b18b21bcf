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
from collections.abc import Container, Iterable
from typing import NamedTuple

from tfenv.testing._crash.inodes import DirectoryInode, Inode, NameChange, NameChanges, Slot

_LEAST_WORTH_COMPACTING = 2048


class ConditionalSync(NamedTuple):
    """A sync of a directory that may itself be lost: `changes` are kept if all `creations` are."""

    creations: NameChanges
    changes: NameChanges


def parts_of_rename(
    inode: Inode, source: Slot, target: Slot, replaced: Inode | None
) -> dict[NameChange, str]:
    """Return the atomic changes that a rename is made of, each with the words that name it.

    There is just one, except on Btrfs, whose sync log holds single names.
    """
    crosses = source[0] is not target[0]
    creations = _unsynced_creations(target[0]) if crosses else ()
    if crosses and isinstance(inode, DirectoryInode):
        creations += _unsynced_creations(source[0])
    if inode.device.fs_type != "btrfs" or (isinstance(inode, DirectoryInode) and not replaced):
        return {NameChange(inode, source, target, replaced, creations): ""}
    if isinstance(replaced, DirectoryInode):
        return {
            NameChange(replaced, target, None): "the removal of the replaced directory in ",
            NameChange(inode, source, target, None, creations): "the move in ",
        }
    parts = {}
    target_sync = target[0].last_sync if crosses else 0
    if replaced and inode.last_sync <= max(replaced.last_sync, target_sync):
        parts[NameChange(replaced, target, None)] = "the removal of the replaced file in "
        replaced = None
    link = NameChange(inode, None, target, replaced, creations)
    unlink = NameChange(inode, source, None, reached_through=(link,))
    return parts | {link: "the new name in ", unlink: "the removal of the old name in "}


def parts_of_exchange(
    first: Inode, second: Inode, source: Slot, target: Slot
) -> dict[NameChange, str]:
    """Do as `parts_of_rename`, for two names that trade what they hold."""
    crosses = source[0] is not target[0]
    creations = _unsynced_creations(target[0]) + _unsynced_creations(source[0]) if crosses else ()
    if first.device.fs_type != "btrfs" or DirectoryInode in (type(first), type(second)):
        return {NameChange(first, source, target, None, creations, swapped=second): ""}
    return {
        NameChange(first, source, None): "the removal of the first name in ",
        NameChange(second, target, None): "the removal of the second name in ",
        NameChange(second, None, source, None, creations): "the new first name in ",
        NameChange(first, None, target, None, creations): "the new second name in ",
    }


def _unsynced_creations(directory: DirectoryInode) -> NameChanges:
    """Return the unsynced creations of a directory and its ancestors."""
    return tuple(each.unsynced_creation for each in directory.lineage() if each.unsynced_creation)


def _moves_a_directory(change: NameChange) -> bool:
    if not (change.source and change.target) or change.source[0] is change.target[0]:
        return False
    return isinstance(change.inode, DirectoryInode) or isinstance(change.swapped, DirectoryInode)


class PendingNames:
    """The unsynced changes of names on one machine, and the changes that each of them needs."""

    def __init__(self) -> None:
        self.needs: dict[NameChange, NameChanges] = {}  # Every pending change is a key here.
        self._numbers = itertools.count()
        # A conditional sync's changes wait here until all of its creations are durable.
        self._waiting_for: dict[NameChanges, list[NameChange]] = {}
        self._last_directory_move: NameChange | None = None
        self._compact_at = _LEAST_WORTH_COMPACTING

    def add(self, change: NameChange) -> NameChanges:
        """Note a change, and return the changes that it needs."""
        needs = [*change.reached_through]
        for directory, name in change.slots():
            if name in directory.pending:
                needs.append(directory.pending[name])
            directory.pending[name] = change
        removed = change.replaced if change.target else change.inode
        if isinstance(removed, DirectoryInode):
            needs += removed.pending.values()
        if isinstance(change.inode, DirectoryInode) and not change.source:
            change.inode.unsynced_creation = change
        elif _moves_a_directory(change):
            if self._last_directory_move:
                needs.append(self._last_directory_move)
            self._last_directory_move = change
        change.number = next(self._numbers)
        self.needs[change] = tuple(needs)
        return self.needs[change]

    def sync(
        self, directory: DirectoryInode, too_late: Container[object] = ()
    ) -> tuple[list[NameChange], ConditionalSync | None]:
        """Return the changes that this sync makes durable, and those that must wait for another.

        A move into a directory whose own creation is unsynced waits. Settling the move would settle
        that creation too, and no state would then show the missing sync of the parent.
        The changes in `too_late` were made while the sync ran, and it does not cover them.
        """
        unsynced = [*directory.pending.values()]
        if too_late:
            unsynced = [
                change
                for change in self._with_needs(unsynced)
                if change not in too_late and any(d is directory for d, _ in change.slots())
            ]
        if not (creations := _unsynced_creations(directory)):
            return self.settle(unsynced), None
        blocked = {*creations}
        for change in self._with_needs(unsynced):
            if not blocked.isdisjoint(self.needs[change]):
                blocked.add(change)
        ready = [each for each in unsynced if each not in blocked]
        waiting = [each for each in unsynced if each in blocked and not each.is_waiting]
        for change in waiting:
            self._waiting_for.setdefault(creations, []).append(change)
            change.is_waiting = True
        return self.settle(ready), ConditionalSync(creations, tuple(waiting)) if waiting else None

    def settle(self, changes: Iterable[NameChange]) -> list[NameChange]:
        """Make these changes durable, with all that they need. Return them in a valid order."""
        settled = []
        while due := self._with_needs(changes):
            for change in due:
                self._make_durable(change)
            settled += due
            met = [each for each in self._waiting_for if self.needs.keys().isdisjoint(each)]
            changes = [change for creations in met for change in self._waiting_for.pop(creations)]
        return settled

    def compact(self) -> None:
        """Forget files that came and went unsynced, so that a long run keeps its memory flat."""
        if len(self.needs) < self._compact_at:
            return
        changes, self.needs, self._last_directory_move = list(self.needs), {}, None
        lasting: set[Inode | None] = set()
        for change in reversed(changes):
            if change.replaced and change.replaced.had_durable_name:
                lasting.add(change.replaced)
            inode, directories = change.inode, [directory for directory, _ in change.slots()]
            if inode in lasting or inode.is_linked or inode.had_durable_name or change.is_waiting:
                lasting.update([inode], directories)
            for directory in directories:
                directory.pending.clear()
        for change in changes:
            if change.inode in lasting:
                self.add(change)
            elif change.replaced and change.replaced in lasting:
                self.add(NameChange(change.replaced, change.target, None))
        self._compact_at = 2 * len(self.needs) + _LEAST_WORTH_COMPACTING

    def _with_needs(self, changes: Iterable[NameChange]) -> list[NameChange]:
        """Return the pending ones among these changes and all that they need, oldest first."""
        found: dict[NameChange, int] = {}
        unvisited = list(changes)
        while unvisited:
            change = unvisited.pop()
            if change not in found and change in self.needs:
                found[change] = change.number
                unvisited += self.needs[change]
        return sorted(found, key=found.__getitem__)

    def _make_durable(self, change: NameChange) -> None:
        del self.needs[change]
        change.apply(lambda directory: directory.durable)
        if change.target:
            change.inode.had_durable_name = True
        for directory, name in change.slots():
            if directory.pending.get(name) is change:
                del directory.pending[name]
        if isinstance(change.inode, DirectoryInode):
            change.inode.unsynced_creation = None
