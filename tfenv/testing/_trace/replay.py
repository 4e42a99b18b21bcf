"""Tells the crash model of each event that bears on the folder."""

from __future__ import annotations

import bisect
import os
import stat
from collections.abc import Callable, Sequence

from tfenv.testing._crash import inodes
from tfenv.testing._crash.contents import as_content
from tfenv.testing._crash.inodes import Device, DirectoryInode, FileInode, Inode
from tfenv.testing._crash.journal import Journal
from tfenv.testing._crash.model import CrashModel
from tfenv.testing._source import Origin
from tfenv.testing._trace import events
from tfenv.testing._trace.contents import Contents
from tfenv.testing._trace.events import Copied, Step, Wrote
from tfenv.testing._trace.mapped_pages import MappedPages
from tfenv.testing._trace.names import Node, Slot
from tfenv.testing._trace.printing import Printout
from tfenv.testing._trace.scan import Kind
from tfenv.testing._trace.unlogged import DiskAtEnd


class Replay:
    """`nodes` are the folder, first, and all that was ever in it.

    The model follows each of them while it is outside too, since what was not synced there is
    still at risk after it has moved in.
    """

    def __init__(
        self, nodes: Sequence[Node], steps: Sequence[Step], disk: DiskAtEnd, fs_type: str
    ) -> None:
        self._steps = steps
        self._step: Step | None = None
        self._device = Device(fs_type)
        self._inodes = {node: self._new_inode(node) for node in nodes}
        self._outside: dict[Node, DirectoryInode] = {}
        self._left_at: dict[Node, inodes.Slot] = {}
        self._mode_of: dict[Node, int] = {}
        self._files = {n: each for n, each in self._inodes.items() if isinstance(each, FileInode)}
        self._follow_sources_of_copies()
        self._contents = Contents(self._files, disk)
        self._mapped = MappedPages(disk)
        self._writes = {step.began: step for step in steps if isinstance(step.event, Wrote)}
        self._roots = [self._directory(nodes[0]), DirectoryInode(self._device, None, "", 0)]
        self._model = CrashModel(
            self._roots, lambda: self._step.time if self._step else 0, edits_anywhere=True
        )
        self._ends: list[int] = []  # Each operation was done by this line of the log.
        self._describe_start(nodes)

    @property
    def added_bytes(self) -> int:
        return self._contents.added_bytes

    def run(self, origin_of: Callable[[Step], Origin], printout: Printout | None) -> Journal:
        journal = self._model.start_journal(lambda: self._step and origin_of(self._step))
        self._ends.append(0)
        for step in self._steps:
            self._step = step
            if isinstance(step.event, events.Printed) and printout:
                printed = printout.take(step.event.size)
                self._model.marked(printed, f"printing {printed!r}")
            else:
                self._take(step)
            self._ends += [step.ended] * (len(journal.operations) - len(self._ends))
        self._roots.pop()
        self._model.end_journal()
        for file in self._files.values():
            file.data = file.durable = b""  # The journal has its own copies of these.
        return journal

    def _new_inode(self, node: Node) -> Inode:
        if node.kind == stat.S_IFDIR:
            permissions = 0o755 if node.permissions is None else node.permissions
            return DirectoryInode(
                self._device, None, node.path(), node.mtime, permissions, node.owner
            )
        permissions = 0o644 if node.permissions is None else node.permissions
        data = as_content(node.data or b"")
        return FileInode(self._device, data, node.mtime, permissions, Kind(node.kind, node.owner))

    def _follow_sources_of_copies(self) -> None:
        """A file that was written outside, copied in and removed has its bytes only in the log."""
        sources: dict[Node, list[Node]] = {}
        for step in self._steps:
            match step.event:
                case Wrote(opening, source=Copied(source)) if source:
                    sources.setdefault(opening.node, []).append(source.node)
        followed = [*self._files]
        for target in followed:
            for node in sources.get(target, ()):
                if node.data is not None and node not in self._files:
                    self._files[node] = FileInode(self._device, node.data, 0, 0)
                    followed.append(node)

    def _describe_start(self, nodes: Sequence[Node]) -> None:
        """What is not in the folder yet waits under a second root, which no state shows."""
        waiting = dict.fromkeys(nodes[1:])
        for node in nodes:
            for name, held in node.first_entries.items():
                waiting.pop(held, None)
                slot = self._directory(node), name
                self._model.existed(slot, inode := self._inodes[held])
                if isinstance(inode, DirectoryInode):
                    inode.parent, inode.name = slot
        for number, node in enumerate(waiting):
            self._model.existed((self._roots[1], str(number)), self._inodes[node])

    def _take(self, step: Step) -> None:
        model, modelled, files = self._model, self._inodes, self._files
        match step.event:
            case events.Sought(opening, offset, is_relative):
                opening.position = offset + opening.position * is_relative
            case Wrote() as write if write.opening.node in files:
                self._write_in_order(step, write)
            case events.Named(node, slot, path, is_new) if slot[0] in modelled:
                if is_new or node not in files:
                    model.created(self._slot(slot), modelled[node], path)
                else:
                    model.linked(self._slot(slot), files[node], path)
            case events.Removed(slot, path) if slot[0] in modelled:
                model.removed(self._slot(slot), path)
            case events.Renamed() as move if (
                move.source[0] in modelled or move.target[0] in modelled
            ):
                self._rename(move)
            case events.Resized(node, path, length, only_grows) if node in files:
                self._resize(node, path, max(length, len(files[node].data) * only_grows))
            case events.Zeroed(node, path, offset, count) if node in files:
                span = range(offset, min(offset + count, len(files[node].data)))
                if span:
                    self._contents.note_change(node, path, span)
                    self._write(node, path, offset, bytes(len(span)))
            case events.PermissionsSet(node, path, permissions) if node in modelled:
                if permissions != self._mode_of.get(node, modelled[node].permissions):
                    self._mode_of[node] = permissions
                    model.changed_permissions(modelled[node], permissions, path)
            case events.TimeSet(node, path, mtime) if node in modelled and node in files:
                model.stamped(files[node], mtime, path)
            case events.MappingRead(node, path) as reading if node in modelled and node in files:
                self._contents.were_read.add(node)
                for offset, data in self._mapped.changes(reading, files[node].data):
                    self._contents.note_change(node, path, range(offset, offset + len(data)))
                    model.wrote(files[node], offset, data, path, is_mapped=True)
            case events.Synced() as sync:
                self._sync(sync, began=bisect.bisect_left(self._ends, step.began))
            case events.Marked(value):
                model.marked(value)

    def _write_in_order(self, step: Step, write: Wrote) -> None:
        """The log does not say which of two overlapping appends came first, but the file does."""
        node = write.opening.node
        while step.began in self._writes:
            first = step
            if write.offset is None and write.overlapping:
                others = filter(None, map(self._writes.get, write.overlapping))
                rivals = {id(s.event): s for s in (step, *others)}
                writes = [s.event for s in rivals.values() if isinstance(s.event, Wrote)]
                if len(writes := [each for each in writes if each.opening.node is node]) > 1:
                    first = rivals[id(self._contents.first_of(writes))]
            self._step = self._writes.pop(first.began)
            assert isinstance(first.event, Wrote)
            self._place(first.event)

    def _place(self, write: Wrote) -> None:
        offset, node = self._contents.offset_of(write), write.opening.node
        if data := self._contents.data_of(write, offset):
            self._write(node, write.path, offset, data, write.calls)
            if write.flags & os.O_DSYNC and node in self._inodes:
                self._model.synced_last_write(self._files[node], write.path)
        if write.offset is None:
            write.opening.position = offset + len(data)

    def _write(self, node: Node, path: str, offset: int, data: bytes, calls: int = 1) -> None:
        if node in self._inodes:
            self._model.wrote(self._files[node], offset, data, path, calls)
        else:
            self._files[node].write(offset, data, 0)

    def _resize(self, node: Node, path: str, length: int) -> None:
        file = self._files[node]
        self._contents.note_resize(node, path, length)
        if node in self._inodes:
            self._model.truncated(file, path, length)
        else:
            file.truncate(0, length)

    def _rename(self, move: events.Renamed) -> None:
        source = self._holding(move.source, move.node)
        if move.swapped:
            target = self._holding(move.target, move.swapped)
            self._model.exchanged(source, target, move.src, move.dst)
            self._left_at[move.swapped] = source
        else:
            target = self._slot(move.target)
            if move.target[0] not in self._inodes:
                target[0].entries.pop(target[1], None)
            self._model.renamed(source, target, move.src, move.dst)
        self._left_at[move.node] = target

    def _holding(self, slot: Slot, node: Node) -> inodes.Slot:
        """Return the model's slot. Moves outside are not followed, so it has the node put there."""
        if slot[0] in self._inodes:
            return self._slot(slot)
        last = self._left_at.get(node)
        found = last if last and last[0] in self._outside.values() else self._slot(slot)
        self._model.existed(found, self._inodes[node])
        return found

    def _sync(self, sync: events.Synced, began: int) -> None:
        if not sync.node:
            self._model.synced_everything(began=began)
            return
        inode = self._inodes.get(sync.node) or self._outside.get(sync.node)
        if isinstance(inode, FileInode) and sync.span is not None:
            self._model.synced_span(
                inode, sync.span, sync.path, succeeds=sync.succeeded, began=began
            )
        elif isinstance(inode, FileInode):
            self._model.synced_file(
                inode, sync.path, succeeds=sync.succeeded, only_data=sync.only_data, began=began
            )
        elif inode and sync.succeeded:
            self._model.synced_directory(inode, sync.path, began=began)

    def _slot(self, slot: Slot) -> inodes.Slot:
        return self._directory(slot[0]), slot[1]

    def _directory(self, node: Node) -> DirectoryInode:
        inode = self._inodes.get(node) or self._outside.get(node)
        if not isinstance(inode, DirectoryInode):
            inode = self._outside[node] = DirectoryInode(self._device, None, node.path(), 0)
        return inode
