"""The fake disk's files and directories: the crash model's, with space, handles and locks."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

from tfenv.testing._crash.contents import Content
from tfenv.testing._crash.inodes import Device, DirectoryInode, FileInode

DEFAULT_PERMISSIONS = 0o644


class Mount(NamedTuple):
    """The settings of one filesystem."""

    type: str
    capacity: int | None = None
    read_only: bool = False


class FakeDevice(Device):
    """A device with its settings, and the bytes that its files take."""

    def __init__(self, mount: Mount) -> None:
        super().__init__(mount.type)
        self.mount = mount
        self.used = 0


class File(FileInode):
    __slots__ = ("changed_at", "handles", "is_locked")
    device: FakeDevice

    def __init__(
        self,
        device: FakeDevice,
        data: Content,
        mtime: int,
        permissions: int,
        attributes: Hashable = None,
    ) -> None:
        FileInode.__init__(self, device, data, mtime, permissions, attributes)
        self.handles = 0
        self.is_locked = False
        self.changed_at: int | None = None  # A rename or a new time sets this, and a write ends it.
        device.used += len(data)

    def free_if_unused(self) -> None:
        if not self.is_linked and not self.handles:
            self.device.used -= len(self.data)
            self.truncate(self.mtime)


class Directory(DirectoryInode):
    entries: dict[str, Node]  # type: ignore[assignment]  # The disk adds only its own nodes.
    device: FakeDevice


Node = File | Directory
Slot = tuple[Directory, str]
