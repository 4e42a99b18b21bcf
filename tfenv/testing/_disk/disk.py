"""The state of one fake machine's storage, and the few changes that can be made to it."""

from __future__ import annotations

import errno
import gc
import itertools
import threading

from tfenv.clock import Clock
from tfenv.errors import FailedPreconditionError, from_errno
from tfenv.testing._crash.journal import (
    Edited,
    FileSynced,
    Image,
    Journal,
    NamesSynced,
    Published,
    Renamed,
)
from tfenv.testing._crash.ordering import Ledger, anchors_of
from tfenv.testing._disk.nodes import Directory, File, Mount, Move, Node, Slot, Volume

LOCAL_ROOT = ""


class DiskLock:
    """Makes an operation one step, for other threads and for finalizers alike.

    The collector may drop a handle at any allocation, and that handle then writes and deletes.
    So it is paused meanwhile, and the lock is re-entrant for when it resumes.
    """

    __slots__ = ("_collecting", "mutex")

    def __init__(self) -> None:
        self.mutex = threading.RLock()
        self._collecting: list[bool] = []

    def __enter__(self) -> None:
        self.mutex.acquire()
        self._collecting.append(gc.isenabled())
        if self._collecting[-1]:  # Otherwise another disk's thread may have just resumed it.
            gc.disable()

    def __exit__(self, *exception: object) -> None:
        if self._collecting.pop():
            gc.enable()
        self.mutex.release()


class Disk:
    """Trees of nodes, named by the URL prefix that they serve. Callers hold `lock`.

    An object store is one flat directory. Nothing here checks a path: it only keeps the live
    state, the durable state and any recording in step.
    """

    def __init__(self, clock: Clock) -> None:
        self.lock = DiskLock()
        self.now = clock.now_nanos
        self.roots: dict[str, Directory] = {}
        self.mount_points: list[Directory] = []
        self.journal: Journal | None = None
        self._ledger = Ledger()
        self._syncs = itertools.count(1)

    def root(self, prefix: str, type_name: str) -> Directory:
        if prefix not in self.roots:
            root = Directory(Volume(Mount(type_name)), None, prefix, self.now())
            self.roots[prefix] = root
            self.mount_points.append(root)
        return self.roots[prefix]

    # Names

    def create(self, slot: Slot, node: Node, path: str) -> None:
        self._link(slot, node)
        if self.journal and isinstance(node, File):
            self.journal.contents[node] = node.durable_content()
        self._ledger_add(Move(node, None, slot), "the creation of {!r}", path)

    def remove(self, slot: Slot, path: str) -> None:
        node = self._take(slot)
        _release(node)
        self._ledger_add(Move(node, slot, None), "the deletion of {!r}", path)

    def rename(self, source: Slot, target: Slot, src: str, dst: str) -> None:
        anchors: tuple[Move, ...] = ()
        node = self._take(source)
        if source[0] is not target[0]:
            anchors = anchors_of(target[0])
            if isinstance(node, Directory):
                anchors += anchors_of(source[0])
        if victim := target[0].entries.get(target[1]):
            _release(victim)
        self._link(target, node)
        whole = Move(node, source, target, victim, anchors)
        is_logged = isinstance(node, File) and node.volume.mount.type == "btrfs"
        for move, part in _btrfs_steps(whole) if is_logged else [(whole, "")]:
            self._ledger_add(move, part + "the rename of {!r} to {!r}", src, dst)

    def sync_dir(self, directory: Directory, path: str) -> None:
        directory.synced_at = next(self._syncs)
        settled, promise = self._ledger.sync(directory)
        if self.journal:
            self.journal.add(NamesSynced(settled, promise), f"the sync of {path!r}", self.now())

    def publish(self, slot: Slot, file: File | None) -> None:
        """Store or delete an object."""
        store, name = slot
        if file:
            store.entries[name] = store.durable[name] = file
            move = Move(file, None, slot)
        else:
            move = Move(store.entries.pop(name), slot, None)
            del store.durable[name]
        if self.journal:
            if file:
                self.journal.contents[file] = file.durable_content()
            action = f"the {'upload' if file else 'deletion'} of {store.name + name!r}"
            self.journal.add(Published(move), action, self.now())

    def _take(self, slot: Slot) -> Node:
        slot[0].mtime = self.now()
        return slot[0].entries.pop(slot[1])

    def _link(self, slot: Slot, node: Node) -> None:
        slot[0].mtime = self.now()
        slot[0].entries[slot[1]] = node
        if isinstance(node, Directory):
            node.parent, node.name = slot

    def _ledger_add(self, move: Move, action: str, *paths: str) -> None:
        needs = self._ledger.add(move)
        if not self.journal:
            self._ledger.compact()
            return
        effect = Renamed(move, needs, move.slots()[-1][0].path())
        self.journal.add(effect, action.format(*paths), self.now())

    # Bytes

    def write(self, file: File, offset: int, data: bytes, path: str) -> None:
        """Write as much as fits, and fail if that is not all."""
        mount, wanted = file.volume.mount, len(data)
        if mount.read_only:
            raise from_errno(errno.EROFS, path)
        if mount.capacity is not None:
            room = len(file.data) + max(mount.capacity - file.volume.used, 0) - offset
            data = data[: max(room, 0)]
        if data:
            file.write(offset, data, self.now())
            if self.journal:
                action = f"the {len(data)}-byte write at offset {offset} of {path!r}"
                edit = Edited(file, path, offset, data, len(file.data))
                self.journal.add(edit, action, self.now())
        if len(data) < wanted:
            raise from_errno(errno.ENOSPC, path)

    def truncate(self, file: File, path: str) -> None:
        if self.journal and file.data:
            edit = Edited(file, path, 0, None, 0)
            self.journal.add(edit, f"the truncation of {path!r}", self.now())
        file.truncate(self.now())

    def sync_file(self, file: File, path: str, *, succeeds: bool) -> None:
        if succeeds:
            file.sync()
            file.synced_at = next(self._syncs)
        else:
            file.fail_sync()
        if self.journal:
            action = f"the {'sync' if succeeds else 'failed sync'} of {path!r}"
            self.journal.add(FileSynced(file, succeeds), action, self.now())

    # The whole disk

    def mount(self, point: Directory, mount: Mount) -> None:
        """Give a directory, with what it holds, these settings, and make its path durable."""
        if point.is_mount_point:
            point.volume.mount = mount
        else:
            old, new = point.volume, Volume(mount)
            nodes: list[Node] = [point]
            for node in nodes:
                node.volume = new
                if isinstance(node, File):
                    old.used -= len(node.data)
                    new.used += len(node.data)
                else:
                    nodes += [child for child in node.entries.values() if child.volume is old]
            self.mount_points.append(point)
        namings = [each.parent.pending.get(each.name) for each in point.lineage()]
        settled = self._ledger.settle(filter(None, namings))
        if self.journal:
            action = f"the mount of {point.path()!r}"
            self.journal.add(NamesSynced(settled, None), action, self.now())

    def start_journal(self) -> Journal:
        """Make everything durable, and note each change from here on."""
        if self.journal:
            raise FailedPreconditionError("This FakeEnv is being recorded already")
        self._ledger.settle_all()
        journal = self.journal = Journal()
        nodes: list[Node] = [*self.roots.values()]
        for node in nodes:
            if isinstance(node, File):
                node.force_durable()
                journal.contents[node] = node.durable_content()
            else:
                journal.entries[node] = dict(node.entries)
                nodes += node.entries.values()
        journal.add(None, "the start of the recording", self.now())
        return journal

    def mounts(self) -> dict[Directory, Mount]:
        return {point: point.volume.mount for point in self.mount_points}

    def durable_image(self) -> Image:
        return Image(self.roots, self.mounts(), lambda node: node.durable, File.durable_content)

    def load(self, image: Image) -> None:
        """Fill this new disk with a durable copy of `image`, less what was only in memory."""
        directories = [(old, self.root(prefix, "")) for prefix, old in image.roots.items()]
        points = {}
        for old, new in directories:
            if mount := image.mounts.get(old):
                new.volume, points[old] = Volume(mount), new
            for name, node in image.entries(old).items():
                copy: Node
                if new.volume.mount.is_volatile and not node.leads_to_any(image.mounts):
                    continue
                if isinstance(node, File):
                    content = image.content(node)
                    copy = File(new.volume, content.data, content.mtime, node.permissions)
                else:
                    copy = Directory(new.volume, new, name, min(node.mtime, self.now()))
                    directories.append((node, copy))
                copy.was_durable = True
                new.entries[name] = new.durable[name] = copy
        self.mount_points = [points[old] for old in image.mounts if old in points]


def _btrfs_steps(rename: Move) -> list[tuple[Move, str]]:
    """Split a file's rename as real power cuts do on Btrfs, whose sync log holds single names."""
    node, source, target, victim = rename.node, rename.source, rename.target, rename.victim
    assert source and target
    crosses = source[0] is not target[0]
    steps = []
    if victim and node.synced_at <= max(victim.synced_at, target[0].synced_at * crosses):
        steps.append((Move(victim, target, None), "the removal of the replaced file in "))
        victim = None
    link = Move(node, None, target, victim, rename.anchors)
    unlink = Move(node, source, None, anchors=(link,))
    return [*steps, (link, "the new name in "), (unlink, "the removal of the old name in ")]


def _release(node: Node) -> None:
    node.is_linked = False
    if isinstance(node, File):
        node.free_if_unused()
