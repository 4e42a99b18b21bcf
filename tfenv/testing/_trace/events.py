"""What calls did, in terms of nodes. Positions and bytes are worked out later, in the replay."""

from __future__ import annotations

from typing import NamedTuple

from tfenv.testing._trace.log import Text
from tfenv.testing._trace.names import Node, Slot
from tfenv.testing._trace.tasks import Launch, Opening


class Named(NamedTuple):
    node: Node
    slot: Slot
    path: str
    is_new: bool


class Removed(NamedTuple):
    slot: Slot
    path: str


class Renamed(NamedTuple):
    """With `swapped`, that node goes the other way."""

    node: Node
    source: Slot
    target: Slot
    src: str
    dst: str
    swapped: Node | None


class Copied(NamedTuple):
    """The kernel took the bytes from `opening`: at `offset` or, with None, at its position."""

    opening: Opening | None
    offset: int | None
    was_mapped: bool  # The file had been mapped for writing by then.

    @classmethod
    def of(cls, opening: Opening | None, offset: int | None) -> Copied:
        return cls(opening, offset, bool(opening and opening.node.is_mapped))


class Wrote(NamedTuple):
    """An `offset` of None is the opening's position, and a `size` of None is all of the source."""

    opening: Opening
    path: str
    offset: int | None
    size: int | None
    source: list[Text] | Copied
    flags: int
    overlapping: tuple[int, ...]  # These are the lines on which overlapping calls began.
    calls: int = 1


class Sought(NamedTuple):
    opening: Opening
    offset: int
    is_relative: bool


class Resized(NamedTuple):
    node: Node
    path: str
    length: int
    only_grows: bool = False


class Zeroed(NamedTuple):
    """The part of this range that the file has became zeros."""

    node: Node
    path: str
    offset: int
    size: int


class PermissionsSet(NamedTuple):
    node: Node
    path: str
    permissions: int


class TimeSet(NamedTuple):
    node: Node
    path: str
    mtime: int


class Synced(NamedTuple):
    """With no `node`, the whole disk was."""

    node: Node | None
    path: str = ""
    only_data: bool = False
    succeeded: bool = True
    span: range | None = None


class MappingRead(NamedTuple):
    """A mapped file was read. `pages` are those that differ from the last reading, by offset.

    With no `size`, the file is to be taken as the block left it. A sync is about to save the bytes
    between `edges`.
    """

    node: Node
    path: str
    size: int | None
    pages: list[tuple[int, Text]]
    edges: tuple[int, ...]
    is_first: bool = False


class Marked(NamedTuple):
    value: object


class Printed(NamedTuple):
    size: int


Event = (
    Named
    | Removed
    | Renamed
    | Wrote
    | Sought
    | Resized
    | Zeroed
    | PermissionsSet
    | TimeSet
    | Synced
    | MappingRead
    | Marked
    | Printed
)


class Step(NamedTuple):
    """An event, from a call that began on the log's line `began` and was done by line `ended`."""

    event: Event
    task: int
    launch: Launch
    time: int
    began: int
    ended: int
