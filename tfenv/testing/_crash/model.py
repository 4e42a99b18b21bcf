"""The crash model's way in: a producer says what a program did, and needs to know no rules."""

from __future__ import annotations

import functools
import itertools
import reprlib
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

from tfenv.testing._crash.contents import filled_blocks
from tfenv.testing._crash.inodes import (
    Change,
    DirectoryInode,
    FileInode,
    Inode,
    NameChange,
    PermissionChange,
    Slot,
)
from tfenv.testing._crash.journal import (
    Edited,
    FileSynced,
    Journal,
    Marked,
    NameChanged,
    PermissionsChanged,
    Settled,
    Stamped,
    Telling,
)
from tfenv.testing._crash.ordering import PendingNames, parts_of_exchange, parts_of_rename
from tfenv.testing._crash.snapshots import (
    MountPoints,
    Snapshot,
    SurvivingNames,
    durable_content,
    present_content,
)
from tfenv.testing._source import Origin

_Method = TypeVar("_Method", bound=Callable[..., None])


def _kept(method: _Method) -> _Method:
    """Keep each call in the journal, so that it can be told again of another filesystem."""

    @functools.wraps(method)
    def tell(model: CrashModel, *arguments: Any, **options: Any) -> None:
        if journal := model.journal:
            count = len(journal.operations)
            journal.tellings.append(Telling(count, method.__name__, arguments, options))
        method(model, *arguments, **options)

    return cast(_Method, tell)


class CrashModel:
    """Follows one machine's files, and knows at each moment what is durable.

    The producer lists the top of each filesystem in `mount_points`, and may add to that list.
    It describes the starting tree with `existed`, and then tells of each change that succeeds.
    Calls come one at a time, nothing in them is checked, and a `path` is only for reports.
    `now` gives the time of the change being told, in nanoseconds.

    A sync covers all that came before it. If others worked while it ran, `began` is the number
    of operations that the journal had when it was called, and it covers only those.

    A program that `edits_anywhere`, and not only at a file's end, has more ways to be torn.
    """

    def __init__(
        self,
        mount_points: Sequence[DirectoryInode],
        now: Callable[[], int] = lambda: 0,
        *,
        edits_anywhere: bool = False,
    ) -> None:
        self._edits_anywhere = edits_anywhere
        self.journal: Journal | None = None
        self._mount_points = mount_points
        self._now = now
        self._pending = PendingNames()
        self._pending_permissions: dict[Inode, list[PermissionChange]] = {}
        self._syncs = itertools.count(1)

    @_kept
    def existed(self, slot: Slot, inode: Inode) -> None:
        """Put a file or an empty directory in the starting tree, where it is durable."""
        slot[0].entries[slot[1]] = slot[0].durable[slot[1]] = inode
        inode.had_durable_name = True

    @_kept
    def created(self, slot: Slot, inode: Inode, path: str) -> None:
        self._link(slot, inode)
        if self.journal and isinstance(inode, FileInode):
            self.journal.contents[inode] = durable_content(inode)
        self._change_names({NameChange(inode, None, slot): ""}, "the creation of {!r}", path)

    @_kept
    def linked(self, slot: Slot, file: FileInode, path: str) -> None:
        """Give a file one more name, or its first."""
        self._link(slot, file)
        self._change_names({NameChange(file, None, slot): ""}, "the new link {!r}", path)

    @_kept
    def removed(self, slot: Slot, path: str) -> None:
        inode = self._unlink(slot)
        inode.is_linked = False
        self._change_names({NameChange(inode, slot, None): ""}, "the deletion of {!r}", path)

    @_kept
    def renamed(self, source: Slot, target: Slot, src: str, dst: str) -> None:
        inode = self._unlink(source)
        if replaced := target[0].entries.get(target[1]):
            replaced.is_linked = False
        self._link(target, inode)
        parts = parts_of_rename(inode, source, target, replaced)
        self._change_names(parts, "the rename of {!r} to {!r}", src, dst)

    @_kept
    def exchanged(self, source: Slot, target: Slot, src: str, dst: str) -> None:
        first, second = (directory.entries[name] for directory, name in (source, target))
        parts = parts_of_exchange(first, second, source, target)
        self._link(source, second)
        self._link(target, first)
        self._change_names(parts, "the exchange of {!r} and {!r}", src, dst)

    @_kept
    def wrote(
        self,
        file: FileInode,
        offset: int,
        data: bytes,
        path: str,
        calls: int = 1,
        *,
        is_mapped: bool = False,
    ) -> None:
        old_lengths = self._old_lengths(file)
        file.write(offset, data, self._now())
        if self.journal:
            text = f"the {len(data)}-byte write at offset {offset} of {path!r}"
            text += f", made in {calls} calls" * (calls > 1)
            text += ", made through a mapping" * is_mapped
            filled = filled_blocks(offset, data)
            edit = Edited(file, path, offset, data, len(file.data), filled, old_lengths, is_mapped)
            self.journal.add(edit, text)

    @_kept
    def truncated(self, file: FileInode, path: str, length: int = 0) -> None:
        if self.journal and len(file.data) != length:
            text = f"the truncation of {path!r}" + (f" to {length} bytes" if length else "")
            self.journal.add(Edited(file, path, 0, None, length, (), self._old_lengths(file)), text)
        file.truncate(self._now(), length)

    @_kept
    def changed_permissions(self, inode: Inode, permissions: int, path: str) -> None:
        """Only the journal follows this: the inode keeps the bits that it began with."""
        assert self.journal
        change = PermissionChange(inode, permissions)
        pending = self._pending_permissions.setdefault(inode, [])
        effect = PermissionsChanged(change, tuple(pending[-1:]), path)
        self.journal.add(effect, f"the change of {path!r} to mode {permissions:o}")
        pending.append(change)

    @_kept
    def stamped(self, file: FileInode, mtime: int, path: str) -> None:
        file.mtime = mtime
        if self.journal:
            self.journal.add(Stamped(file, mtime), f"the change of the time of {path!r}")

    @_kept
    def synced_file(
        self,
        file: FileInode,
        path: str,
        *,
        succeeds: bool = True,
        only_data: bool = False,
        began: int | None = None,
    ) -> None:
        """With `only_data` this is an fdatasync, which saves bytes and size but no permissions."""
        if succeeds:
            file.sync()
            file.last_sync = next(self._syncs)
        else:
            file.forget_unsynced()
        if self.journal:
            numbers = range(len(self.journal.operations) if began is None else began)
            changes = self._settle_permissions(file, began) if succeeds and not only_data else []
            text = f"the {'sync' if succeeds else 'failed sync'} of {path!r}"
            self.journal.add(FileSynced(file, succeeds, numbers, changes, only_data), text)

    @_kept
    def synced_span(
        self, file: FileInode, span: range, path: str, *, succeeds: bool, began: int
    ) -> None:
        """Save some of a file's bytes, as `msync` does. Only the journal follows this."""
        assert self.journal
        effect = FileSynced(file, succeeds, range(began), only_data=True, span=span)
        self.journal.add(effect, f"the {'msync' if succeeds else 'failed msync'} of {path!r}")

    @_kept
    def synced_last_write(self, file: FileInode, path: str) -> None:
        """Save the operation just told, as O_DSYNC does, but not the file's earlier writes."""
        assert self.journal
        end = len(self.journal.operations)
        effect = FileSynced(file, True, range(end - 1, end), only_data=True)
        self.journal.add(effect, f"the synchronous write to {path!r}")

    @_kept
    def synced_directory(
        self, directory: DirectoryInode, path: str, *, began: int | None = None
    ) -> None:
        directory.last_sync = next(self._syncs)
        settled, conditional = self._pending.sync(directory, self._changes_since(began))
        if self.journal:
            changes: list[Change] = [*settled, *self._settle_permissions(directory, began)]
            count = len(self.journal.operations) if began is None else began
            effect = Settled(changes, conditional, directory, count)
            self.journal.add(effect, f"the sync of {path!r}")

    @_kept
    def synced_everything(self, *, began: int | None = None) -> None:
        """Only the journal follows this for files, whose inodes go on as if unsynced."""
        assert self.journal
        too_late = self._changes_since(began)
        names = [change for change in self._pending.needs if change not in too_late]
        changes: list[Change] = [*self._pending.settle(names)]
        for inode in [*self._pending_permissions]:
            changes += self._settle_permissions(inode, began)
        numbers = range(len(self.journal.operations) if began is None else began)
        self.journal.add(FileSynced(None, True, numbers, changes), "the sync of the whole disk")

    @_kept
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

    @_kept
    def mounted(self, point: DirectoryInode) -> None:
        """Make the path to a mount point durable, since a restart must find it."""
        changes = [each.parent.pending.get(each.name) for each in point.lineage()]
        settled = self._pending.settle(filter(None, changes))
        if self.journal:
            self.journal.add(Settled(settled), f"the mount of {point.path()!r}")

    @_kept
    def marked(self, value: object, text: str | None = None) -> None:
        if self.journal:
            self.journal.add(Marked(value), text or f"mark({reprlib.repr(value)})")

    def start_journal(self, origin: Callable[[], Origin | None] = lambda: None) -> Journal:
        """Make everything durable, and note each later change with the `origin` that made it."""
        self._pending.settle(self._pending.needs.keys())
        journal = self.journal = Journal(self._now, origin, self._edits_anywhere)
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
        return names.snapshot(durable_content, {})

    def whole_snapshot(self) -> Snapshot:
        """Return all that is there now, synced or not."""
        names = SurvivingNames(dict.fromkeys(self._mount_points, False), lambda d: d.entries)
        return names.snapshot(present_content, {})

    def _old_lengths(self, file: FileInode) -> tuple[int, ...]:
        return (len(file.data), len(file.durable)) if self._edits_anywhere else ()

    def _mount_points_now(self) -> MountPoints:
        return {point: point.device.is_volatile for point in self._mount_points}

    def _changes_since(self, began: int | None) -> set[Change]:
        later = self.journal.operations[began:] if self.journal and began is not None else ()
        effects = (operation.effect for operation in later)
        return {e.change for e in effects if isinstance(e, NameChanged | PermissionsChanged)}

    def _settle_permissions(self, inode: Inode, began: int | None) -> list[PermissionChange]:
        if not (pending := self._pending_permissions.pop(inode, [])):
            return pending
        too_late = self._changes_since(began)
        if left := [change for change in pending if change in too_late]:
            self._pending_permissions[inode] = left
        return pending[: len(pending) - len(left)]

    def _link(self, slot: Slot, inode: Inode) -> None:
        slot[0].mtime = self._now()
        slot[0].entries[slot[1]] = inode
        if isinstance(inode, DirectoryInode):
            inode.parent, inode.name = slot

    def _unlink(self, slot: Slot) -> Inode:
        slot[0].mtime = self._now()
        return slot[0].entries.pop(slot[1])

    def _change_names(self, parts: dict[NameChange, str], text: str, *paths: str) -> None:
        """Note one call's changes, each with the words that set it apart from the others."""
        first = len(self.journal.operations) if self.journal else 0
        for change, part in parts.items():
            needs = self._pending.add(change)
            if self.journal:
                path = change.slots()[-1][0].path()
                whole = range(first, first + len(parts)) if part else None
                self.journal.add(
                    NameChanged(change, needs, path, whole), part + text.format(*paths)
                )
            else:
                self._pending.compact()
