"""What a recording holds: the disk as it began, and each operation since."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tfenv.testing._crash.contents import Block
from tfenv.testing._crash.inodes import (
    Change,
    DirectoryInode,
    FileInode,
    NameChange,
    NameChanges,
    PermissionChange,
    Tree,
)
from tfenv.testing._crash.ordering import ConditionalSync
from tfenv.testing._crash.snapshots import FileSnapshot, MountPoints
from tfenv.testing._source import Origin


class NameChanged(NamedTuple):
    """A name was made, moved or removed. Syncing the directory at `path` makes that durable.

    If it is one part of a rename, `whole` has the numbers of all the parts' operations.
    """

    change: NameChange
    needs: NameChanges
    path: str
    whole: range | None = None


class PermissionsChanged(NamedTuple):
    """The bits of what is at `path` were set. Only a full sync of that makes them durable."""

    change: PermissionChange
    needs: tuple[PermissionChange, ...]
    path: str


class Settled(NamedTuple):
    """Changes became durable, by a directory's sync, a mount or the publishing of an object."""

    changes: Sequence[Change]
    conditional: ConditionalSync | None = None
    directory: DirectoryInode | None = None
    began: int = 0  # The journal had this many operations when the directory's sync was called.


class Edited(NamedTuple):
    """Bytes were written or, with no `data`, the file was resized. `length` is the file's after."""

    file: FileInode
    path: str
    offset: int
    data: bytes | None
    length: int
    filled: tuple[Block, ...] = ()  # Every state that keeps the write shares these blocks.
    old_lengths: tuple[int, ...] = ()  # The disk may still have one of these for the file.
    is_mapped: bool = False  # These are whole pages, in which a mapping changed something.


class FileSynced(NamedTuple):
    """One file was synced or, with no `file`, all of them. `changes` became durable with it."""

    file: FileInode | None
    succeeded: bool
    numbers: range = range(sys.maxsize)
    changes: Sequence[Change] = ()
    only_data: bool = False
    span: range | None = None  # An `msync` saves only these bytes.

    def covers(self, number: int, edit: Edited) -> bool:
        """Tell whether an edit is among `numbers`, or is a change of size that they rest on."""
        if edit.data and self.span is not None:
            last = edit.offset + len(edit.data) - 1
            if edit.offset not in self.span or last not in self.span:
                return False
        is_due = number in self.numbers or (edit.data is None and number < self.numbers.stop)
        return is_due and self.file in (None, edit.file)


class Stamped(NamedTuple):
    """A file's time was set. States differ only in what they hold, so this is never lost."""

    file: FileInode
    mtime: int


class Marked(NamedTuple):
    value: object


AtRisk = NameChanged | PermissionsChanged | Edited
Effect = AtRisk | Settled | FileSynced | Stamped | Marked


class Operation(NamedTuple):
    """One thing that a program did. `text` names it in reports, as in "the sync of '/tmp'"."""

    effect: Effect | None
    text: str
    time: int
    origin: Origin | None


class Telling(NamedTuple):
    """One call of a method of the model, made when the journal had `operations` operations."""

    operations: int
    method: str
    arguments: tuple[Any, ...]
    options: dict[str, Any]


class Journal:
    """`tree` and `contents` are the start; a file made later is there as it was made."""

    def __init__(
        self, now: Callable[[], int], origin: Callable[[], Origin | None], edits_anywhere: bool
    ) -> None:
        self.edits_anywhere = edits_anywhere
        self.is_cut_only_at_end = False
        self.tellings: list[Telling] = []
        self.tree: Tree = {}
        self.contents: dict[FileInode, FileSnapshot] = {}
        self.operations: list[Operation] = []
        self.mount_points: MountPoints = {}  # The model lists the mounts when the journal ends.
        self._now, self._origin = now, origin

    def add(self, effect: Effect | None, text: str) -> None:
        self.operations.append(Operation(effect, text, self._now(), self._origin()))
