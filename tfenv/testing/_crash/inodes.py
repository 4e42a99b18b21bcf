"""Files and directories, each as a program sees it and as syncs have made it durable."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Self

from tfenv.testing._crash.contents import Content

_TYPES_IN_MEMORY = ("hugetlbfs", "memory", "ramfs", "tmpfs")

Owner = tuple[int, int]  # A user and a group.


@dataclass(eq=False)
class Device:
    """One mounted filesystem. Its type, such as "ext4", decides what a power cut does to it."""

    fs_type: str

    @property
    def is_volatile(self) -> bool:
        return self.fs_type in _TYPES_IN_MEMORY


def _as_buffer(data: Content | bytearray) -> bytearray:
    return data if isinstance(data, bytearray) else bytearray(bytes(data))


def _overlay(buffer: bytearray, offset: int, data: bytes | bytearray) -> None:
    """Write at `offset`, leaving zeros in any gap before it."""
    if offset > len(buffer):
        buffer += bytes(offset - len(buffer))
    buffer[offset : offset + len(data)] = data


def _resize(buffer: bytearray, length: int) -> None:
    del buffer[length:]
    buffer += bytes(length - len(buffer))


@dataclass(eq=False, slots=True)
class FileInode:
    """A file, whatever its names. Its bytes are shared until they are added to."""

    device: Device
    data: Content | bytearray
    mtime: int
    permissions: int
    attributes: Hashable = None  # The producer keeps here what else a state must have.
    is_linked: bool = True
    had_durable_name: bool = False
    last_sync: int = 0  # Syncs are numbered from 1, across all files and directories.
    durable: Content | bytearray = field(init=False)
    durable_mtime: int = field(init=False)
    _dirty: list[tuple[int, int]] = field(default_factory=list)  # The next sync saves these ranges.
    _truncations: tuple[int, ...] = ()  # These are the shortest unsynced length, and the last.

    def __post_init__(self) -> None:
        self.durable, self.durable_mtime = self.data, self.mtime

    def write(self, offset: int, data: bytes, now: int) -> None:
        end = offset + len(data)
        if not self.data and not offset:
            self.data = data
        else:
            self.data = _as_buffer(self.data)
            _overlay(self.data, offset, data)
        self.mtime = now
        if self._dirty and self._dirty[-1][1] == offset:
            offset = self._dirty.pop()[0]
        self._dirty.append((offset, end))

    def truncate(self, now: int, length: int = 0) -> None:
        self.data, self.mtime = self.data[:length].ljust(length, b"\0") if length else b"", now
        self._dirty = [(start, min(end, length)) for start, end in self._dirty if start < length]
        self._truncations = min((length, *self._truncations)), length

    def sync(self) -> None:
        if self._dirty == [(0, len(self.data))]:
            self.durable = bytes(self.data)
        elif self._dirty or self._truncations:
            self.durable = _as_buffer(self.durable)
            for length in self._truncations:
                _resize(self.durable, length)
            for start, end in self._dirty:
                _overlay(self.durable, start, self.data[start:end])
        self._dirty, self._truncations, self.durable_mtime = [], (), self.mtime

    def forget_unsynced(self) -> None:
        """Keep any later sync from saving the writes so far, as Linux does after a failed one."""
        self._dirty = []

    def force_durable(self) -> None:
        """Save every byte, even those that a failed sync gave up on."""
        self._dirty = [(0, len(self.data))]
        self.sync()


class DirectoryInode:
    """A directory. A root is its own parent, and its `name` begins every path below it."""

    def __init__(
        self,
        device: Device,
        parent: Self | None,
        name: str,
        mtime: int,
        permissions: int = 0o755,
        owner: Owner | None = None,
    ) -> None:
        self.device = device
        self.parent: Self = parent or self
        self.name = name
        self.mtime = mtime
        self.permissions = permissions
        self.owner = owner
        self.is_linked = True
        self.had_durable_name = False
        self.last_sync = 0
        self.entries: Entries = {}
        self.durable: Entries = {}
        self.pending: dict[str, NameChange] = {}  # Each name maps to its last unsynced change.
        self.unsynced_creation: NameChange | None = None

    @property
    def is_mount_point(self) -> bool:
        return self.parent is self or self.device is not self.parent.device

    def lineage(self) -> list[Self]:
        """Return this directory and its ancestors, the root last."""
        found = [self]
        while found[-1].parent is not found[-1]:
            found.append(found[-1].parent)
        return found

    def path(self) -> str:
        return "/".join(each.name for each in reversed(self.lineage())) or "/"


Inode = FileInode | DirectoryInode
Entries = dict[str, Inode]
Tree = dict[DirectoryInode, Entries]
Slot = tuple[DirectoryInode, str]


@dataclass(eq=False, slots=True)
class NameChange:
    """One atomic change of names: a creation has no `source`, and a deletion no `target`.

    `replaced` is what `target` held, unless that is `swapped` to `source`. `reached_through` are
    the unsynced changes, such as the creation of a directory, without which no path would lead to
    the inode after this change.
    """

    inode: Inode
    source: Slot | None
    target: Slot | None
    replaced: Inode | None = None
    reached_through: NameChanges = ()
    swapped: Inode | None = None
    number: int = 0  # `PendingNames` numbers the changes in the order that they were made.
    is_waiting: bool = False  # `PendingNames` sets this once a conditional sync covers it.

    def slots(self) -> list[Slot]:
        return [*filter(None, (self.source, self.target))]

    def apply(self, entries_of: Callable[[DirectoryInode], Entries]) -> None:
        if self.source and self.swapped:
            entries_of(self.source[0])[self.source[1]] = self.swapped
        elif self.source:
            entries_of(self.source[0]).pop(self.source[1], None)
        if self.target:
            entries_of(self.target[0])[self.target[1]] = self.inode


NameChanges = tuple[NameChange, ...]


@dataclass(eq=False, slots=True)
class PermissionChange:
    inode: Inode
    permissions: int


Change = NameChange | PermissionChange
