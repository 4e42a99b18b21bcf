"""Which changes of names and permissions a real filesystem saves, beyond what POSIX promises.

The rules are for default options, and come from Linux's own documentation and source.

ext4 and XFS put all such changes in one log, which is committed and replayed in order. So a cut
loses only the last ones. A sync commits the log as far as the last change to its inode, though an
`fdatasync` counts only a change of size. See `ext4_sync_file` in fs/ext4/fsync.c, `xfs_file_fsync`
and `xfs_dir_fsync` in fs/xfs/xfs_file.c, and the "XFS Logging Design".

Btrfs promises no order, since a sync logs single inodes ahead of the rest. It logs a new file with
its name, and with any new directories above it. See `btrfs_log_inode_parent` in
fs/btrfs/tree-log.c.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

from tfenv.testing._crash.inodes import Change, Device, FileInode, Inode, NameChange
from tfenv.testing._crash.journal import (
    Edited,
    Effect,
    FileSynced,
    Journal,
    NameChanged,
    PermissionsChanged,
    Settled,
)


class Commits:
    """Follows a journal beside a `PowerCut`, whose changes that are still at risk are `pending`."""

    def __init__(self, journal: Journal, pending: Mapping[Change, int]) -> None:
        self.logged: set[Change] = set()  # Btrfs has saved these.
        self._journal, self._pending = journal, pending
        self._committed: dict[Device, int] = defaultdict(int)  # ext4 and XFS have got this far.
        self._steps: dict[Change, range] = {}  # The operations of the call that made each change.
        self._touches: dict[Inode, list[int]] = defaultdict(list)
        self._names: dict[Inode, list[NameChanged]] = defaultdict(list)
        self._lengths: dict[FileInode, int] = {}
        self._number = 0

    def note(self, number: int, effect: Effect | None) -> None:
        self._number = number
        match effect:
            case Edited(file) if start := self._journal.contents.get(file):
                if effect.length != self._lengths.get(file, len(start.data)):
                    self._touches[file].append(number)
                self._lengths[file] = effect.length
            case NameChanged(change):
                self._steps[change] = effect.whole or range(number, number + 1)
                for inode in change.inode, *(directory for directory, _ in change.slots()):
                    self._touches[inode].append(self._steps[change][-1])
                for moved in filter(None, (change.inode, change.swapped, change.replaced)):
                    self._names[moved].append(effect)
            case PermissionsChanged(bits):
                self._steps[bits] = range(number, number + 1)
                self._touches[bits.inode].append(number)
            case Settled(changes, _, directory, began):
                self._commit_changes(changes)
                if directory:
                    touches = reversed(self._touches[directory])
                    self._commit(directory, next((n for n in touches if n < began), 0))
            case FileSynced(synced, True) as sync:
                self._commit_changes(sync.changes)
                if synced:
                    touches = reversed(self._touches[synced])
                    self._commit(synced, next((n for n in touches if self._is_due(n, sync)), 0))

    def in_order(self, changes: Collection[Change]) -> set[Change]:
        """Return what ext4 and XFS lose, if they lose all that they can of these changes."""
        first: dict[Device, int] = {}
        for change in self._pending:
            steps, device = self._steps[change], change.inode.device
            is_lost = change in changes or steps[-1] > self._number  # Half a rename is none.
            if is_lost and steps.start > self._committed[device]:
                first.setdefault(device, steps.start)
        return {c for c, n in self._pending.items() if n >= first.get(c.inode.device, n + 1)}

    def tails(self) -> list[list[set[Change]]]:
        """Return for each device the changes that ext4 and XFS could lose first, each in a set."""
        found: dict[Device, list[set[Change]]] = defaultdict(lambda: [set()])
        for change, number in reversed([*self._pending.items()]):
            if number == self._steps[change].start > self._committed[change.inode.device]:
                found[change.inode.device].append({change})
        return [*found.values()]

    def _is_due(self, number: int, sync: FileSynced) -> bool:
        if isinstance(edit := self._journal.operations[number].effect, Edited):
            return sync.covers(number, edit)
        return not sync.only_data and number < sync.numbers.stop

    def _commit_changes(self, changes: Iterable[Change]) -> None:
        for change in filter(self._steps.__contains__, changes):
            device = change.inode.device
            self._committed[device] = max(self._committed[device], self._steps[change][-1])

    def _commit(self, inode: Inode, number: int) -> None:
        self._committed[inode.device] = max(self._committed[inode.device], number)
        while creation := self._plain_creation(inode):
            assert creation.target
            if self._pending[creation] > number or creation in self.logged:
                return
            self.logged.add(creation)
            inode = creation.target[0]

    def _plain_creation(self, inode: Inode) -> NameChange | None:
        """Return an inode's unsynced creation, unless it or its name has changed in other ways."""
        match self._names.get(inode):
            case [NameChanged(change, needs)] if not change.source and change in self._pending:
                is_plain = change.inode is inode and self._pending.keys().isdisjoint(needs)
                return change if is_plain else None
        return None
