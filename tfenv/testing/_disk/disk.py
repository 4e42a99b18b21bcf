"""The state of one fake machine's storage, and the few changes that can be made to it."""

from __future__ import annotations

import errno
import gc
import threading

from tfenv._fork import call_after_fork, freed_in_child
from tfenv.clock import Clock
from tfenv.errors import FailedPreconditionError, from_errno
from tfenv.testing._crash.model import CrashModel
from tfenv.testing._crash.snapshots import FileSnapshot, Snapshot
from tfenv.testing._disk.nodes import Directory, FakeDevice, File, Mount, Node, Slot

LOCAL_ROOT = ""


class DiskLock:
    """Makes an operation atomic, for other threads and for finalizers alike.

    The collector may drop a handle at any allocation, and that handle then writes and deletes.
    So the lock pauses the collector, and is re-entrant because it is still held at the resume.
    """

    def __init__(self) -> None:
        self.mutex = freed_in_child(threading.RLock())
        self._collecting: list[bool] = []

    def __enter__(self) -> None:
        self.mutex.acquire()
        self._collecting.append(gc.isenabled())
        # A collector found off is left alone, since another disk's thread may be resuming it.
        if self._collecting[-1]:
            gc.disable()

    def __exit__(self, *exception: object) -> None:
        if self._collecting.pop():
            gc.enable()
        self.mutex.release()


class Disk:
    """Trees of nodes, named by the URL prefix that they serve. Callers hold `lock`.

    An object store is one flat directory. Nothing here checks a path: it counts the space in
    use, and makes each change through the crash model, which knows what is durable.
    """

    def __init__(self, clock: Clock) -> None:
        self.lock = DiskLock()
        self.now = clock.now_nanos
        self.roots: dict[str, Directory] = {}
        self.mount_points: list[Directory] = []
        self.model = CrashModel(self.mount_points, self.now)
        # These changes neither take nor free space, so they go straight to the model.
        self.create = self.model.created
        self.sync_file = self.model.synced_file
        self.sync_dir = self.model.synced_directory
        self.publish = self.model.published
        call_after_fork(Disk._refuse_changes, self)

    def _refuse_changes(self) -> None:
        """A forked child has a copy, whose changes would vanish with it."""

        def refuse(*arguments: object) -> None:
            raise FailedPreconditionError(
                "A forked process cannot change its parent's FakeEnv, of which it has only a copy."
                " Use a thread, or write to s3:// with a client of the child's own, such as Env()"
            )

        changes = ("create", "publish", "remove", "rename", "truncate", "write")
        vars(self).update(dict.fromkeys(changes, refuse))

    def root(self, prefix: str, type_name: str) -> Directory:
        if prefix not in self.roots:
            root = Directory(FakeDevice(Mount(type_name)), None, prefix, self.now())
            self.roots[prefix] = root
            self.mount_points.append(root)
        return self.roots[prefix]

    def remove(self, slot: Slot, path: str) -> None:
        node = slot[0].entries[slot[1]]
        self.model.removed(slot, path)
        if isinstance(node, File):
            node.free_if_unused()

    def rename(self, source: Slot, target: Slot, src: str, dst: str) -> None:
        replaced = target[0].entries.get(target[1])
        self.model.renamed(source, target, src, dst)
        if isinstance(moved := target[0].entries[target[1]], File):
            moved.changed_at = self.now()
        if isinstance(replaced, File):
            replaced.free_if_unused()

    def write(self, file: File, offset: int, data: bytes, path: str) -> None:
        """Write as much as fits, and fail if that is not all."""
        mount, wanted, length = file.device.mount, len(data), len(file.data)
        if mount.read_only:
            raise from_errno(errno.EROFS, path)
        if mount.capacity is not None:
            room = length + max(mount.capacity - file.device.used, 0) - offset
            data = data[: max(room, 0)]
        if data:
            self.model.wrote(file, offset, data, path)
            file.changed_at = None
            file.device.used += len(file.data) - length
        if len(data) < wanted:
            raise from_errno(errno.ENOSPC, path)

    def truncate(self, file: File, path: str, length: int = 0) -> None:
        mount, growth = file.device.mount, length - len(file.data)
        if mount.read_only:
            raise from_errno(errno.EROFS, path)
        if growth > 0 and mount.capacity is not None and file.device.used + growth > mount.capacity:
            raise from_errno(errno.ENOSPC, path)
        self.model.truncated(file, path, length)
        file.changed_at = None
        file.device.used += growth

    def mount(self, point: Directory, mount: Mount) -> None:
        """Give a directory, with what it holds, these settings, and make its path durable."""
        if point.is_mount_point:
            point.device.mount, point.device.fs_type = mount, mount.type
        else:
            old, new = point.device, FakeDevice(mount)
            nodes: list[Node] = [point]
            for node in nodes:
                node.device = new
                if isinstance(node, File):
                    old.used -= len(node.data)
                    new.used += len(node.data)
                else:
                    nodes += [child for child in node.entries.values() if child.device is old]
            self.mount_points.append(point)
        self.model.mounted(point)

    def mounts(self) -> dict[Directory, Mount]:
        return {point: point.device.mount for point in self.mount_points}

    def load(self, snapshot: Snapshot, mounts: list[Mount]) -> None:
        """Fill this new disk from a snapshot of another, whose mounts had these settings."""
        directories = [(saved, self.root(prefix, "")) for prefix, saved in snapshot.items()]
        points = {}
        for saved, directory in directories:
            if saved.mount is not None:
                directory.device = FakeDevice(mounts[saved.mount])
                points[saved.mount] = directory
            for name, entry in saved.entries.items():
                node: Node
                if isinstance(entry, FileSnapshot):
                    node = File(directory.device, *entry)
                else:
                    mtime = min(entry.mtime, self.now())
                    node = Directory(directory.device, directory, name, mtime)
                    directories.append((entry, node))
                self.model.existed((directory, name), node)
        self.mount_points[:] = [points[index] for index in sorted(points)]
