"""Makes the journal that the same work would have made on another type of filesystem."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tfenv.testing._crash.inodes import Device, DirectoryInode, FileInode, Inode
from tfenv.testing._crash.journal import Journal, NameChanged
from tfenv.testing._crash.model import CrashModel


def journal_for(model: str, journal: Journal) -> Journal:
    """Most rules apply at the cut. These are the few that shape the journal itself."""
    types = {point.device.fs_type for point in journal.mount_points}
    if model == "kill" and not types.isdisjoint(("btrfs", "tmpfs", "ramfs", "hugetlbfs")):
        # Only a process's own memory goes with it.
        return _retold(journal, lambda each: "memory" if each.fs_type == "memory" else "ext4")
    effects = (operation.effect for operation in journal.operations)
    has_renames = any(isinstance(e, NameChanged) and len(e.change.slots()) == 2 for e in effects)
    if model in ("btrfs", "linux") and has_renames:
        return _retold(journal, lambda each: each.fs_type if each.is_volatile else "btrfs")
    return journal


def _retold(journal: Journal, type_of: Callable[[Device], str]) -> Journal:
    twins = _Twins(journal, type_of)
    points = [twins.of(directory) for directory in journal.tree if directory.parent is directory]
    operation = journal.operations[0]
    model = CrashModel(points, lambda: operation.time, edits_anywhere=journal.edits_anywhere)
    for directory, entries in journal.tree.items():
        for name, inode in entries.items():
            model.existed(slot := (twins.of(directory), name), twin := twins.of(inode))
            if isinstance(twin, DirectoryInode):
                twin.parent, twin.name = slot
    retold = model.start_journal(lambda: operation.origin)
    counts: dict[int, int] = {}  # The number of operations so far, in the old journal and the new.
    for count, method, arguments, options in journal.tellings:
        operation = journal.operations[min(count, len(journal.operations) - 1)]
        counts[count] = len(retold.operations)
        if options.get("began") is not None:
            options = {**options, "began": counts[max(options["began"], 1)]}
        getattr(model, method)(
            *(arguments if method == "marked" else twins.of(arguments)), **options
        )
    points[:] = map(twins.of, journal.mount_points)
    model.end_journal()
    retold.is_cut_only_at_end = journal.is_cut_only_at_end
    return retold


class _Twins:
    """Each inode has a twin, as it was when the journal began or when it was made."""

    def __init__(self, journal: Journal, type_of: Callable[[Device], str]) -> None:
        self._journal, self._type_of = journal, type_of
        self._made: dict[Inode | Device, Inode | Device] = {}

    def of(self, value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(self.of, value))
        if not isinstance(value, FileInode | DirectoryInode | Device):
            return value
        if value not in self._made:
            self._made[value] = self._new(value)
        return self._made[value]

    def _new(self, old: Inode | Device) -> Inode | Device:
        if isinstance(old, Device):
            return Device(self._type_of(old))
        device = self.of(old.device)
        if isinstance(old, FileInode):
            return FileInode(device, *self._journal.contents.get(old, (b"", 0, 0)))
        parent = None if old.parent is old else self.of(old.parent)
        return DirectoryInode(device, parent, old.name, old.mtime, old.permissions, old.owner)
