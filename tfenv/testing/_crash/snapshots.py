"""What a restart finds on disk, as plain data from which a producer builds its own copy."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from typing import NamedTuple

from tfenv.testing._crash.contents import Content, as_content
from tfenv.testing._crash.inodes import DirectoryInode, Entries, FileInode, Inode, Owner, Tree

MountPoints = dict[DirectoryInode, bool]  # The value says whether the mount is only memory.


class FileSnapshot(NamedTuple):
    """The names of one file all hold the same object."""

    data: Content
    mtime: int
    permissions: int
    attributes: Hashable = None


class DirectorySnapshot(NamedTuple):
    """`mtime` may be later than the cut. `mount` is an index into the model's mount points."""

    entries: dict[str, FileSnapshot | DirectorySnapshot]
    mtime: int
    mount: int | None
    permissions: int = 0o755
    owner: Owner | None = None


Snapshot = dict[str, DirectorySnapshot]  # Each root is listed under its name.


def durable_content(file: FileInode) -> FileSnapshot:
    data = bytes(file.durable) if isinstance(file.durable, bytearray) else file.durable
    return FileSnapshot(as_content(data), file.durable_mtime, file.permissions, file.attributes)


def present_content(file: FileInode) -> FileSnapshot:
    data = bytes(file.data) if isinstance(file.data, bytearray) else file.data
    return FileSnapshot(as_content(data), file.mtime, file.permissions, file.attributes)


class SurvivingNames:
    """All that can be reached from the roots through `entries_of`, less what was only in memory.

    `outline` spells out the names and their kinds in a fixed order, and `files` lists the files.
    """

    def __init__(
        self, mount_points: MountPoints, entries_of: Callable[[DirectoryInode], Entries]
    ) -> None:
        self.outline: list[object] = []
        self.files: list[FileInode] = []
        self.tree: Tree = {}
        self._mount_points = mount_points
        directories = [(point, False) for point in mount_points if point.parent is point]
        for directory, is_volatile in directories:
            entries = entries_of(directory)
            if is_volatile := mount_points.get(directory, is_volatile):
                # Memory keeps only the paths to other mounts, which a restart must find.
                kept = {each for point in mount_points for each in point.lineage()}
                entries = {name: inode for name, inode in entries.items() if inode in kept}
            self.tree[directory] = entries
            self.outline.append(len(entries))
            for name in sorted(entries):
                if isinstance(inode := entries[name], FileInode):
                    self.files.append(inode)
                else:
                    directories.append((inode, is_volatile))
                self.outline += (name, type(inode))

    def snapshot(
        self, content_of: Callable[[FileInode], FileSnapshot], permissions: Mapping[Inode, int]
    ) -> Snapshot:
        """`permissions` has the bits of each directory that no longer has its first ones."""
        mounts = {point: index for index, point in enumerate(self._mount_points)}
        made = {
            each: DirectorySnapshot(
                {},
                each.mtime,
                mounts.get(each),
                permissions.get(each, each.permissions),
                each.owner,
            )
            for each in self.tree
        }
        for directory, entries in self.tree.items():
            copies = made[directory].entries
            for name, inode in entries.items():
                copies[name] = content_of(inode) if isinstance(inode, FileInode) else made[inode]
        return {point.name: made[point] for point in mounts if point.parent is point}
