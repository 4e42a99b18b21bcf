"""What a recording holds: the disk as it began, and each operation since."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from tfenv.testing._crash.contents import Block
from tfenv.testing._crash.inodes import FileInode, NameChange, NameChanges, Tree
from tfenv.testing._crash.ordering import ConditionalSync
from tfenv.testing._crash.snapshots import FileSnapshot, MountPoints
from tfenv.testing._source import Site


class NameChanged(NamedTuple):
    """A name was made, moved or removed. Syncing the directory at `path` makes that durable."""

    change: NameChange
    needs: NameChanges
    path: str


class Settled(NamedTuple):
    """Changes of names became durable, by a sync, a mount or the publishing of an object."""

    changes: list[NameChange]
    conditional: ConditionalSync | None = None


class Edited(NamedTuple):
    """Bytes were written or, with no `data`, the file was resized. `length` is the file's after."""

    file: FileInode
    path: str
    offset: int
    data: bytes | None
    length: int
    filled: tuple[Block, ...] = ()  # Every state that keeps the write shares these blocks.


class FileSynced(NamedTuple):
    file: FileInode
    succeeded: bool


class Marked(NamedTuple):
    value: object


Effect = NameChanged | Settled | Edited | FileSynced | Marked


class Operation(NamedTuple):
    """One thing that a program did. `text` names it in reports, as in "the sync of '/tmp'"."""

    effect: Effect | None
    text: str
    time: int
    site: Site | None


class Journal:
    """`tree` and `contents` are the start; a file made later is there as it was made."""

    def __init__(self, now: Callable[[], int], site: Callable[[], Site | None]) -> None:
        self.tree: Tree = {}
        self.contents: dict[FileInode, FileSnapshot] = {}
        self.operations: list[Operation] = []
        self.mount_points: MountPoints = {}  # The model lists the mounts when the journal ends.
        self._now, self._site = now, site

    def add(self, effect: Effect | None, text: str) -> None:
        self.operations.append(Operation(effect, text, self._now(), self._site()))
