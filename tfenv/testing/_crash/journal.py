"""What a recording holds: the disk as it began, and each step taken since."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import FrameType
from typing import NamedTuple

from tfenv.testing._crash.ordering import Promise
from tfenv.testing._disk.nodes import Content, Directory, File, Mount, Move, Node


class Image(NamedTuple):
    """All that a disk holds. Its nodes only stand for themselves: the functions say what is in."""

    roots: dict[str, Directory]
    mounts: dict[Directory, Mount]
    entries: Callable[[Directory], dict[str, Node]]
    content: Callable[[File], Content]


class Renamed(NamedTuple):
    """A name was made, moved or removed. Syncing the directory at `path` makes that durable."""

    move: Move
    needs: tuple[Move, ...]
    path: str


class Published(NamedTuple):
    """An object was stored or deleted, which is durable at once."""

    move: Move


class Edited(NamedTuple):
    """Bytes were written or, with no `data`, the file was emptied. `length` is the file's after."""

    file: File
    path: str
    offset: int
    data: bytes | None
    length: int


class FileSynced(NamedTuple):
    file: File
    succeeded: bool


class NamesSynced(NamedTuple):
    moves: list[Move]
    promise: Promise | None


class Marked(NamedTuple):
    value: object


Effect = Renamed | Published | Edited | FileSynced | NamesSynced | Marked


class Site(NamedTuple):
    """A line of the user's code."""

    filename: str
    line: int


class Step(NamedTuple):
    effect: Effect | None
    action: str
    site: Site | None
    time: int


class Journal:
    """`entries` and `contents` are the start; a file made later is there as it was made."""

    def __init__(self) -> None:
        self.entries: dict[Directory, dict[str, Node]] = {}
        self.contents: dict[File, Content] = {}
        self.steps: list[Step] = []

    def add(self, effect: Effect | None, action: str, time: int) -> None:
        self.steps.append(Step(effect, action, _calling_site(), time))


def _calling_site() -> Site | None:
    """Find the innermost line that is neither tfenv's nor the standard library's."""
    frame: FrameType | None = sys._getframe()
    while frame:
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package != "tfenv" and package not in sys.stdlib_module_names:
            return Site(frame.f_code.co_filename, frame.f_lineno)
        frame = frame.f_back
    return None
