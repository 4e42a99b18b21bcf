"""A place on the fake disk, and Linux's rules for its name and for a rename between two."""

from __future__ import annotations

import errno
import os
from typing import NamedTuple

from tfenv.errors import InvalidArgumentError, from_errno
from tfenv.testing._disk.nodes import Directory, File, Node, Slot

_NAME_MAX = 255
NOT_NAMES = ("", ".", "..")


class Place(NamedTuple):
    """A path, resolved up to its last part, which is empty for the root."""

    directory: Directory
    name: str
    path: str

    @property
    def slot(self) -> Slot:
        return self.directory, self.name

    @property
    def has_slash(self) -> bool:
        return self.path.endswith("/")

    def lookup(self) -> Node | None:
        return self.directory.entries.get(self.name) or unlisted_entry(
            self.directory, self.name, self.path
        )

    def check_writable(self) -> None:
        if self.directory.device.mount.read_only:
            raise from_errno(errno.EROFS, self.path)


def byte_length(text: str, path: str) -> int:
    try:
        return len(text) if text.isascii() else len(os.fsencode(text))
    except UnicodeEncodeError as error:
        reason = f"The name cannot be encoded as {error.encoding}"
        raise InvalidArgumentError(reason, filename=path) from error


def unlisted_entry(directory: Directory, name: str, path: str) -> Node | None:
    """Follow a name that is not among a directory's entries."""
    if name in NOT_NAMES:
        return directory.parent if name == ".." else directory
    if byte_length(name, path) > _NAME_MAX:
        raise from_errno(errno.ENAMETOOLONG, path)
    return None


def existing(place: Place) -> Node:
    node = place.lookup()
    if node is None:
        raise from_errno(errno.ENOENT, place.path)
    if isinstance(node, File) and place.has_slash:
        raise from_errno(errno.ENOTDIR, place.path)
    return node


def check_rename(source: Place, target: Place, *, overwrite: bool) -> bool:
    """Raise what `rename(2)` would, or say whether there is anything to do."""
    if source.directory.device is not target.directory.device:
        raise from_errno(errno.EXDEV)
    if source.name in NOT_NAMES:
        raise from_errno(errno.EBUSY)
    if target.name in NOT_NAMES:
        raise from_errno(errno.EBUSY if overwrite else errno.EEXIST)
    source.check_writable()
    node = source.lookup()
    if node is None:
        raise from_errno(errno.ENOENT)
    replaced = target.lookup()
    if replaced and not overwrite:
        raise from_errno(errno.EEXIST)
    if isinstance(node, File) and (source.has_slash or target.has_slash):
        raise from_errno(errno.ENOTDIR)
    if isinstance(node, Directory) and node in target.directory.lineage():
        raise from_errno(errno.EINVAL)
    if isinstance(replaced, Directory) and replaced in source.directory.lineage():
        raise from_errno(errno.ENOTEMPTY)
    if replaced is node:
        return False
    if replaced and type(replaced) is not type(node):
        raise from_errno(errno.EISDIR if isinstance(node, File) else errno.ENOTDIR)
    if any(isinstance(each, Directory) and each.is_mount_point for each in (node, replaced)):
        raise from_errno(errno.EBUSY)
    if isinstance(replaced, Directory) and replaced.entries:
        raise from_errno(errno.ENOTEMPTY)
    return True
