"""A power cut after one operation of a journal: what is durable there, and what is at risk."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from tfenv.testing._crash.commits import Commits
from tfenv.testing._crash.contents import Content
from tfenv.testing._crash.inodes import Change, FileInode, Inode, NameChange, PermissionChange
from tfenv.testing._crash.journal import (
    Edited,
    FileSynced,
    Journal,
    Marked,
    NameChanged,
    PermissionsChanged,
    Settled,
    Stamped,
)
from tfenv.testing._crash.ordering import ConditionalSync
from tfenv.testing._crash.report import Report
from tfenv.testing._crash.sectors import has_whole_sectors, overtakes_a_truncation
from tfenv.testing._crash.snapshots import FileSnapshot, Snapshot, SurvivingNames
from tfenv.testing._crash.tearing import LOST, Damages, Unsynced

# ext4 and XFS have the same rules, and Btrfs can leave all that they can.
_ALL, _ONLY_BTRFS = ("ext4", "xfs", "btrfs"), ("btrfs",)


class State(NamedTuple):
    """One thing that a power cut could leave. `time` is that of the last operation before it."""

    snapshot: Snapshot
    marks: tuple[object, ...]
    time: int
    report: Report


class NameLoss(NamedTuple):
    """Changes that a cut may lose together, and the names and new bits that are then left."""

    lost: Collection[Change]
    names: SurvivingNames
    permissions: Mapping[Inode, int]


class Candidate(NamedTuple):
    """A state that is not built yet, since it may be a repeat. It is valid until the cut moves."""

    cut: PowerCut
    loss: NameLoss
    damages: Damages
    contents: dict[FileInode, FileSnapshot]

    def filesystems(self) -> tuple[str, ...]:
        """Return the real filesystems that can leave this state at this cut."""
        found = self.cut.filesystems_that_lose(self.loss)
        for inode, content in self.contents.items() if found and self.damages else ():
            file = self.cut.unsynced.get(inode)
            if not file or self.damages.keys().isdisjoint(file.at_risk):
                continue
            if not has_whole_sectors(file, self.damages, content.data):
                return ()
            if overtakes_a_truncation(file, self.damages):
                found = _ONLY_BTRFS
        return found

    def fingerprint(self) -> int:
        names, changed = self.loss.names, self.loss.permissions
        files = map(self.contents.__getitem__, names.files)
        data = [(file.data, file.permissions, file.attributes) for file in files]
        bits = [changed.get(directory, directory.permissions) for directory in names.tree]
        return hash((len(self.cut.marks), *names.outline, *data, *bits))

    def state(self, filesystems: tuple[str, ...] | None = None) -> State:
        """A caller that has the `filesystems` already may pass them."""
        filesystems = self.filesystems() if filesystems is None else filesystems
        cut, marks = self.cut, tuple(self.cut.marks)
        damages: Damages = {cut.changes[change]: LOST for change in self.loss.lost}
        report = Report(cut.operations, cut.number, damages | self.damages, marks, filesystems)
        snapshot = self.loss.names.snapshot(self.contents.__getitem__, self.loss.permissions)
        return State(snapshot, marks, cut.operations[cut.number].time, report)


class PowerCut:
    """Moves forward through a journal. `number` is that of the last operation before the cut."""

    def __init__(self, journal: Journal) -> None:
        self.operations = journal.operations
        self.number = -1
        self.marks: list[object] = []
        self.changes: dict[Change, int] = {}  # Each change at risk maps to its operation.
        self.unsynced: dict[FileInode, Unsynced] = {}
        self.commits = Commits(journal, self.changes)
        self._verdicts: dict[frozenset[Change], tuple[str, ...]] = {}
        self._mount_points = journal.mount_points
        self._needs: dict[Change, tuple[Change, ...]] = {}
        self._old_name_removals: dict[Inode | None, NameChange] = {}  # Only Btrfs has these.
        self._conditional_syncs: list[ConditionalSync] = []
        self._tree = defaultdict(dict, {d: dict(names) for d, names in journal.tree.items()})
        self._contents = dict(journal.contents)
        self._permissions: dict[Inode, int] = {}
        self._stamps: dict[FileInode, tuple[int, int]] = {}  # Each is an operation and its mtime.
        self._given_up: set[int] = set()  # A sync failed after these writes, so none can save them.

    def advance_to(self, number: int) -> None:
        while self.number < number:
            self.number += 1
            self._verdicts.clear()
            self.commits.note(self.number, effect := self.operations[self.number].effect)
            match effect:
                case NameChanged(change, needs) if not change.inode.device.is_volatile:
                    self._put_at_risk(change, needs)
                case PermissionsChanged(new_bits, earlier_bits):
                    self.changes[new_bits], self._needs[new_bits] = self.number, earlier_bits
                case Settled(changes, conditional):
                    self._settle(changes)
                    self._conditional_syncs += [conditional] if conditional else []
                # A file that was deleted before the journal began is in no state, so it is skipped.
                case Edited() as edit if edit.file in self._contents:
                    fresh = Unsynced(self._contents[edit.file].data, {}, [])
                    file = self.unsynced.setdefault(edit.file, fresh)
                    file.edits[self.number] = edit
                    file.at_risk.append(self.number)
                case FileSynced() as sync:
                    self._settle(sync.changes)
                    for synced in [sync.file] if sync.file else [*self.unsynced]:
                        if synced in self.unsynced:
                            self._sync_file(synced, sync)
                case Stamped(stamped, mtime) if stamped in self._contents:
                    self._stamps[stamped] = self.number, mtime
                    self._contents[stamped] = self._contents[stamped]._replace(mtime=mtime)
                case Marked(value):
                    self.marks.append(value)

    def lose(self, changes: Collection[Change]) -> NameLoss:
        """Lose these changes, with all that need them, except what a conditional sync saves."""
        lost = set(changes)
        for change, needs in self._needs.items() if lost else ():
            if needs and not lost.isdisjoint(needs):
                lost.add(change)
        while lost and (saved := self._saved_among(lost)):
            while saved:
                if (change := saved.pop()) in lost:
                    lost.remove(change)
                    saved += self._needs[change]
        kept, permissions = [], dict(self._permissions)
        for change in self.changes:
            if change in lost:
                continue
            if isinstance(change, PermissionChange):
                permissions[change.inode] = change.permissions
            else:
                kept.append(change)
        touched = {directory for change in kept for directory, _ in change.slots()}
        tree = self._tree | {directory: dict(self._tree[directory]) for directory in touched}
        for change in kept:
            change.apply(tree.__getitem__)
        return NameLoss(lost, SurvivingNames(self._mount_points, tree.__getitem__), permissions)

    def filesystems_that_lose(self, loss: NameLoss) -> tuple[str, ...]:
        """Return those that can lose these changes, or others that leave the same names."""

        def is_like(other: Collection[Change]) -> bool:
            if other == lost:
                return True
            _, names, permissions = self.lose(other)
            return names.tree == loss.names.tree and permissions == loss.permissions

        if (lost := frozenset(loss.lost)) not in self._verdicts:
            last = {*itertools.takewhile(lost.__contains__, reversed(self.changes))}
            if any(is_like(self.commits.in_order(each)) for each in (lost, last)):
                self._verdicts[lost] = _ALL
            else:
                self._verdicts[lost] = _ONLY_BTRFS if is_like(lost - self.commits.logged) else ()
        return self._verdicts[lost]

    def each_loss_in_order(self) -> Iterator[NameLoss]:
        """Yield every set of changes that ext4 and XFS may lose together."""
        for firsts in itertools.product(*self.commits.tails()):
            yield self.lose(self.commits.in_order(set().union(*firsts)))

    def each_loss(self, saved: Collection[Change] = ()) -> Iterator[NameLoss]:
        """Yield every set of changes, but for the `saved`, that may be lost together."""
        changes = [change for change in self.changes if change not in saved]
        choices: list[tuple[int, frozenset[Change]]] = [(0, frozenset())]
        while choices:
            decided, lost = choices.pop()
            if decided == len(changes):
                yield self.lose(lost)
                continue
            choices.append((decided + 1, lost | {changes[decided]}))
            if lost.isdisjoint(self._needs[changes[decided]]):
                choices.append((decided + 1, lost))

    def at_risk_after(self, loss: NameLoss) -> list[Unsynced]:
        """Return the unsynced edits of each file that still has a name."""
        files = dict.fromkeys(loss.names.files)
        return [self.unsynced[file] for file in files if file in self.unsynced]

    def candidate(self, loss: NameLoss, damages: Damages) -> Candidate:
        contents = {}
        for file in loss.names.files:
            contents[file] = self._contents[file]
            if unsynced := self.unsynced.get(file):
                kept = (n for n in reversed(unsynced.edits) if damages.get(n) is not LOST)
                if last := next(kept, None):
                    contents[file] = self._content(file, unsynced.after(damages), last)
            if file in loss.permissions:
                contents[file] = contents[file]._replace(permissions=loss.permissions[file])
        return Candidate(self, loss, damages, contents)

    def _content(self, file: FileInode, data: Content, last_edit: int) -> FileSnapshot:
        _, mtime = max(self._stamps.get(file, (0, 0)), (last_edit, self.operations[last_edit].time))
        return FileSnapshot(data, mtime, file.permissions, file.attributes)

    def _settle(self, changes: Sequence[Change]) -> None:
        for change in changes:
            self.changes.pop(change, None)
            self._needs.pop(change, None)
            if isinstance(change, PermissionChange):
                self._permissions[change.inode] = change.permissions
            else:
                change.apply(self._tree.__getitem__)

    def _saved_among(self, lost: set[Change]) -> list[Change]:
        holding = (sync for sync in self._conditional_syncs if lost.isdisjoint(sync.creations))
        return [change for sync in holding for change in sync.changes if change in lost]

    def _put_at_risk(self, change: NameChange, needs: tuple[Change, ...]) -> None:
        self.changes[change], self._needs[change] = self.number, needs
        for inode in (change.inode, change.replaced):
            # Btrfs may skip a name that the file has left again, and still drop the one before.
            if (removal := self._old_name_removals.pop(inode, None)) and removal in self._needs:
                self._let_new_name_be_skipped(removal)
        for need in filter(self._needs.__contains__, needs):
            # A name that never reached the disk can go to a new file, with no trace of the old one.
            if isinstance(need, NameChange) and need.source == change.target and not need.target:
                earlier = {*self._needs[need]}.difference(need.reached_through, self.commits.logged)
                if not self.changes.keys().isdisjoint(earlier):
                    self._let_new_name_be_skipped(need)
        if change.reached_through and not change.target:
            self._old_name_removals[change.inode] = change

    def _let_new_name_be_skipped(self, removal: NameChange) -> None:
        """The removal of the old name in a rename on Btrfs no longer needs the new name."""
        skipped = removal.reached_through
        self._needs[removal] = tuple(n for n in self._needs[removal] if n not in skipped)

    def _sync_file(self, file: FileInode, sync: FileSynced) -> None:
        data, edits, at_risk = self.unsynced[file]
        covered = {number for number in at_risk if sync.covers(number, edits[number])}
        if not sync.succeeded:
            self._given_up.update(number for number in covered if edits[number].data)
            return
        beyond_the_size = self.unsynced[file].beyond_the_saved_size(covered)
        emptied_at = max((number for number in covered if not edits[number].length), default=0)
        edits = {number: edit for number, edit in edits.items() if number >= emptied_at}
        saved = covered - self._given_up - beyond_the_size
        at_risk = [number for number in at_risk if number in edits and number not in saved]
        # Edits after a write that is still at risk stay unmerged, so that they go on top of it.
        settled = {n: edits.pop(n) for n in list(edits) if not at_risk or n < at_risk[0]}
        if settled:
            data = Unsynced(data, settled, []).after({})
            self._contents[file] = self._content(file, data, max(settled))
        if edits:
            self.unsynced[file] = Unsynced(data, edits, at_risk)
        else:
            del self.unsynced[file]


def whole_state(journal: Journal, number: int | None = None) -> State:
    """Return what a cut after an operation, or else at the end, leaves if it loses nothing."""
    cut = PowerCut(journal)
    cut.advance_to(len(journal.operations) - 1 if number is None else number)
    return cut.candidate(cut.lose(()), {}).state()
