"""The crash model's way in: a producer says what a program did, and needs to know no rules."""

from __future__ import annotations

import itertools
import reprlib
from collections.abc import Callable, Sequence

from tfenv.testing._crash.contents import filled_blocks
from tfenv.testing._crash.inodes import DirectoryInode, FileInode, Inode, NameChange, Slot
from tfenv.testing._crash.journal import Edited, FileSynced, Journal, Marked, NameChanged, Settled
from tfenv.testing._crash.ordering import PendingNames, parts_of_rename
from tfenv.testing._crash.snapshots import MountPoints, Snapshot, SurvivingNames, durable_content
from tfenv.testing._source import Site


class CrashModel:
    """Follows one machine's files, and knows at each moment what is durable.

    The producer lists the top of each filesystem in `mount_points`, and may add to that list.
    It describes the starting tree with `existed`, and then tells of each change that succeeds.
    Calls come one at a time, nothing in them is checked, and a `path` is only for reports.
    `now` gives the time of the change being told, in nanoseconds.
    """

    def __init__(
        self, mount_points: Sequence[DirectoryInode], now: Callable[[], int] = lambda: 0
    ) -> None:
        self.journal: Journal | None = None
        self._mount_points = mount_points
        self._now = now
        self._pending = PendingNames()
        self._syncs = itertools.count(1)

    def existed(self, slot: Slot, inode: Inode) -> None:
        """Put a file or an empty directory in the starting tree, where it is durable."""
        slot[0].entries[slot[1]] = slot[0].durable[slot[1]] = inode
        inode.had_durable_name = True

    def created(self, slot: Slot, inode: Inode, path: str) -> None:
        self._link(slot, inode)
        if self.journal and isinstance(inode, FileInode):
            self.journal.contents[inode] = durable_content(inode)
        self._change_name(NameChange(inode, None, slot), "the creation of {!r}", path)

    def removed(self, slot: Slot, path: str) -> None:
        inode = self._unlink(slot)
        inode.is_linked = False
        self._change_name(NameChange(inode, slot, None), "the deletion of {!r}", path)

    def renamed(self, source: Slot, target: Slot, src: str, dst: str) -> None:
        inode = self._unlink(source)
        if replaced := target[0].entries.get(target[1]):
            replaced.is_linked = False
        self._link(target, inode)
        for change, part in parts_of_rename(inode, source, target, replaced).items():
            self._change_name(change, part + "the rename of {!r} to {!r}", src, dst)

    def wrote(self, file: FileInode, offset: int, data: bytes, path: str) -> None:
        file.write(offset, data, self._now())
        if self.journal:
            text = f"the {len(data)}-byte write at offset {offset} of {path!r}"
            edit = Edited(file, path, offset, data, len(file.data), filled_blocks(offset, data))
            self.journal.add(edit, text)

    def truncated(self, file: FileInode, path: str, length: int = 0) -> None:
        if self.journal and len(file.data) != length:
            text = f"the truncation of {path!r}" + (f" to {length} bytes" if length else "")
            self.journal.add(Edited(file, path, 0, None, length), text)
        file.truncate(self._now(), length)

    def synced_file(self, file: FileInode, path: str, *, succeeds: bool = True) -> None:
        if succeeds:
            file.sync()
            file.last_sync = next(self._syncs)
        else:
            file.forget_unsynced()
        if self.journal:
            text = f"the {'sync' if succeeds else 'failed sync'} of {path!r}"
            self.journal.add(FileSynced(file, succeeds), text)

    def synced_directory(self, directory: DirectoryInode, path: str) -> None:
        directory.last_sync = next(self._syncs)
        settled, conditional = self._pending.sync(directory)
        if self.journal:
            self.journal.add(Settled(settled, conditional), f"the sync of {path!r}")

    def published(self, slot: Slot, file: FileInode | None) -> None:
        """Store an object or, given None, delete one. Either is whole and durable at once."""
        store, name = slot
        if file:
            self.existed(slot, file)
            change = NameChange(file, None, slot)
        else:
            change = NameChange(store.entries.pop(name), slot, None)
            del store.durable[name]
        if self.journal:
            if file:
                self.journal.contents[file] = durable_content(file)
            text = f"the {'upload' if file else 'deletion'} of {store.name + name!r}"
            self.journal.add(Settled([change]), text)

    def mounted(self, point: DirectoryInode) -> None:
        """Make the path to a mount point durable, since a restart must find it."""
        changes = [each.parent.pending.get(each.name) for each in point.lineage()]
        settled = self._pending.settle(filter(None, changes))
        if self.journal:
            self.journal.add(Settled(settled), f"the mount of {point.path()!r}")

    def marked(self, value: object) -> None:
        if self.journal:
            self.journal.add(Marked(value), f"mark({reprlib.repr(value)})")

    def start_journal(self, site: Callable[[], Site | None] = lambda: None) -> Journal:
        """Make everything durable, and note each later change with the line that `site` gives."""
        self._pending.settle(self._pending.needs.keys())
        journal = self.journal = Journal(self._now, site)
        # No mount counts as memory here, since it may be mounted as another type before the end.
        names = SurvivingNames(dict.fromkeys(self._mount_points, False), lambda d: dict(d.entries))
        journal.tree = names.tree
        for file in names.files:
            file.force_durable()
            journal.contents[file] = durable_content(file)
        journal.add(None, "the start of the recording")
        return journal

    def end_journal(self) -> None:
        """Stop noting changes. Only after this can the journal's states be listed."""
        assert self.journal
        self.journal.mount_points, self.journal = self._mount_points_now(), None

    def durable_snapshot(self) -> Snapshot:
        """Return what a power cut would leave now, if it lost everything that it could."""
        names = SurvivingNames(self._mount_points_now(), lambda directory: directory.durable)
        return names.snapshot(durable_content)

    def _mount_points_now(self) -> MountPoints:
        return {point: point.device.is_volatile for point in self._mount_points}

    def _link(self, slot: Slot, inode: Inode) -> None:
        slot[0].mtime = self._now()
        slot[0].entries[slot[1]] = inode
        if isinstance(inode, DirectoryInode):
            inode.parent, inode.name = slot

    def _unlink(self, slot: Slot) -> Inode:
        slot[0].mtime = self._now()
        return slot[0].entries.pop(slot[1])

    def _change_name(self, change: NameChange, text: str, *paths: str) -> None:
        needs = self._pending.add(change)
        if self.journal:
            path = change.slots()[-1][0].path()
            self.journal.add(NameChanged(change, needs, path), text.format(*paths))
        else:
            self._pending.compact()
