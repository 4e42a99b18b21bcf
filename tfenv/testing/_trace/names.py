"""The machine's names as the traced calls leave them.

The folder is known in full from a scan. What is outside it is learnt as calls touch it, since it
may lead into the folder, or move there.
"""

from __future__ import annotations

import contextlib
import os
import stat
from dataclasses import dataclass, field

from tfenv.testing._crash.inodes import Owner
from tfenv.testing._trace.scan import Identity, Scan, identity, owner_of

MOST_LINKS_FOLLOWED = 40


@dataclass(eq=False, slots=True)
class Node:
    """A file, directory or link, whatever its names. What is not known is 0 or None.

    `data`, `permissions` and `mtime` are as it began. `slots` are its names now.
    """

    kind: int = 0  # This is one of `stat.S_IFREG` and its kin.
    data: bytes | None = None
    permissions: int | None = None
    mtime: int = 0
    owner: Owner | None = None
    slots: list[Slot] = field(default_factory=list)
    last_slot: Slot | None = None
    may_be_new: bool = False  # It is outside, and was opened with a flag that would create it.
    is_edited: bool = False
    is_mapped: bool = False
    has_new_permissions: bool = False
    # The rest is for directories. None in `entries` is a name that is known to be free.
    entries: dict[str, Node | None] = field(default_factory=dict)
    first_entries: dict[str, Node] = field(default_factory=dict)
    ever_held: list[Node] = field(default_factory=list)
    is_listed: bool = False
    doubtful_name: str | None = None  # A call gave this name, which it may have had already.

    def lineage(self) -> list[Slot]:
        """Return the names that lead to it or last led to it, the nearest first."""
        found, node = [], self
        while slot := node.slots[-1] if node.slots else node.last_slot:
            found.append(slot)
            node = slot[0]
        return found

    def path(self) -> str:
        return "/" + "/".join(name for _, name in reversed(self.lineage()))

    def paths(self) -> list[str]:
        return [*map(path_of, self.slots)]

    def is_within(self, directory: Node) -> bool:
        return self is directory or any(each is directory for each, _ in self.lineage())

    def has_path(self) -> bool:
        return bool(self.slots) and all(d.entries[n] for d, n in self.lineage())


Slot = tuple[Node, str]  # The name "." stands for the node itself.


class Contradiction(Exception):
    """A call succeeded that could not have, if the names were as they are believed to be."""

    def __init__(self, slot: Slot) -> None:
        self.slot = slot


def path_of(slot: Slot) -> str:
    return os.path.join(slot[0].path(), slot[1])


class Names:
    def __init__(self, folder: str, start: Scan) -> None:
        self.root = Node(stat.S_IFDIR)
        self.by_identity: dict[Identity, Node] = {}
        by_path: dict[str, Node] = {}
        for path, (status, data) in start.items():
            mode = status.st_mode
            node = Node(stat.S_IFMT(mode), data, stat.S_IMODE(mode), status.st_mtime_ns)
            node.is_listed, node.owner = stat.S_ISDIR(mode), owner_of(status)
            node = by_path[path] = self.by_identity.setdefault(identity(status), node)
            parent, name = os.path.split(path)
            above = by_path.get(parent) or self.at_real_path(parent)
            self._add_first((above, name), node)
        self.folder = by_path[folder]
        self.scanned = {*by_path.values()}

    def find(self, slot: Slot) -> Node:
        """Return what a call has shown to be there."""
        directory, name = slot
        if name == ".":
            return directory
        if node := directory.entries.get(name):
            return node
        if directory.is_listed:
            raise Contradiction(slot)
        return self._discover(slot)

    def check_is_free(self, slot: Slot) -> None:
        if slot[1] == "." or (slot[0].is_listed and slot[0].entries.get(slot[1])):
            raise Contradiction(slot)

    def locate(self, start: Node, path: str, *, follows: bool) -> Slot:
        """Walk a path as the kernel did. `follows` says whether a link at its end is followed."""
        here = self.root if path.startswith("/") else start
        ahead = [part for part in reversed(path.split("/")) if part]
        links = 0
        while ahead:
            name = ahead.pop()
            if name == "..":
                here = here.slots[0][0] if here.slots else here
                continue
            if not ahead and not (follows and (here.entries.get(name) or not here.is_listed)):
                return here, name
            node = self.find((here, name))
            if node.kind != stat.S_IFLNK or node.data is None:
                if not ahead:
                    return here, name
                here = node
            elif (links := links + 1) > MOST_LINKS_FOLLOWED:
                raise Contradiction((here, name))
            else:
                ahead += [part for part in reversed(os.fsdecode(node.data).split("/")) if part]
                here = self.root if node.data.startswith(b"/") else here
        return here, "."

    def slot_of_real_path(self, path: str) -> Slot:
        """Walk a path that the kernel gave, which has no links in it."""
        parent, name = os.path.split(path)
        return self.at_real_path(parent), name or "."

    def at_real_path(self, path: str) -> Node:
        here = self.root
        for name in filter(None, path.split("/")):
            here = self.find((here, name))
        return here

    def link(self, slot: Slot, node: Node) -> None:
        self.unlink(slot)
        slot[0].entries[slot[1]] = node
        slot[0].ever_held.append(node)
        node.slots.append(slot)

    def unlink(self, slot: Slot) -> None:
        if node := slot[0].entries.get(slot[1]):
            node.slots.remove(slot)
            node.last_slot = slot
        slot[0].entries[slot[1]] = None

    def _discover(self, slot: Slot) -> Node:
        """The disk is seen as the block left it, which is right for all that no call changed."""
        node, path = Node(), path_of(slot)
        with contextlib.suppress(OSError):
            status = os.lstat(path)
            if stat.S_ISLNK(status.st_mode):
                node.kind, node.data = stat.S_IFLNK, os.readlink(os.fsencode(path))
            elif stat.S_ISREG(status.st_mode) and status.st_nlink > 1:
                node = self._other_name_of(status) or node
        self._add_first(slot, node)
        return node

    def _other_name_of(self, status: os.stat_result) -> Node | None:
        """A file that has lost all its names may have passed its number on to another."""
        node = self.by_identity.get(identity(status))
        return node if node and node.slots else None

    def _add_first(self, slot: Slot, node: Node) -> None:
        if slot[1] not in slot[0].entries:
            slot[0].first_entries[slot[1]] = node
        self.link(slot, node)
