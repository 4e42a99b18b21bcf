"""Turning pairs into the single things to carry, in an order in which none is lost."""

from __future__ import annotations

import collections
import contextlib
import errno
import os
import unicodedata
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import NamedTuple

from tfenv.errors import (
    AlreadyExistsError,
    FailedPreconditionError,
    InvalidArgumentError,
    OpError,
    PermissionDeniedError,
    from_errno,
)
from tfenv.fs import _paths
from tfenv.fs._interface import ABSENT, FileSystem
from tfenv.fs._objects.names import ancestors
from tfenv.fs._ops import trees
from tfenv.fs._transfer import disks
from tfenv.fs._transfer.sources import Entry, OnFailure, Source
from tfenv.fs._transfer.targets import Target


class Pair(NamedTuple):
    """A source, and where it goes: `dst` itself, or `name` below that.

    With `is_tree`, the source is a directory, and all that is below it goes too.
    """

    src_fs: FileSystem
    src: str
    dst_fs: FileSystem
    dst: str
    name: str = ""
    is_tree: bool = False

    @property
    def destination(self) -> str:
        return _paths.join(self.dst, self.name) if self.name else self.dst


class Item(NamedTuple):
    """One thing to carry, to `name` in `target`."""

    pair: Pair
    entry: Entry
    target: Target
    name: str

    @property
    def destination(self) -> str:
        return self.target.path_of(self.name)


def is_inside(fs: FileSystem, path: str, directory: str) -> bool:
    """Say whether `path` is `directory`, or is or would be below it."""
    with contextlib.suppress(*ABSENT):
        identity = fs.file_identity(directory)
        for each in _lineage(os.path.realpath(path) if path and disks.is_real(fs) else path):
            with contextlib.suppress(*ABSENT, InvalidArgumentError, PermissionDeniedError):
                if fs.file_identity(each) == identity:
                    return True
    return False


def _lineage(path: str) -> Iterator[str]:
    yield path
    while (parts := _paths.split(path))[0] != path and parts[1] != "..":
        yield (path := parts[0])


def tidied(name: str, path: str) -> str:
    """Drop the empty and `.` segments of a name, and refuse one that could leave its target."""
    parts = name.split("/")
    if ".." in parts or "\0" in name:
        reason = "A name with a '..' segment or a NUL character cannot be copied"
        raise InvalidArgumentError(reason, filename=path)
    if "" not in parts and "." not in parts:
        return name
    return "/".join(part for part in parts if part not in ("", "."))


def named(
    source: Source, entries: Iterable[Entry], on_failure: OnFailure
) -> Iterator[tuple[Entry, str]]:
    """Give each entry of a tree a tidy name, unless that would take another file's place."""
    untidy: set[str] = set()
    files: list[str] = []
    for entry in entries:
        try:
            name = tidied(entry.name, entry.path)
            if name != entry.name and entry.kind != "directory":
                twins = {*ancestors(name), name, name + "/"}
                if not name or twins & untidy or _has_twin(source, name):
                    reason = "Without its empty and '.' segments, this name is that of another"
                    raise AlreadyExistsError(reason, filename=entry.path)
                untidy.update([name, *(each + "/" for each in ancestors(name))])
            # A store lists a file before a directory of its name, with only longer names between.
            while files and not name.startswith(files[-1]):
                files.pop()
            if files and any((name + "/").startswith(file + "/") for file in files):
                raise from_errno(errno.ENOTDIR, entry.path, "A file has this directory's name too")
        except OpError as error:
            on_failure(error)
            continue
        if entry.kind != "directory":
            files.append(name)
        yield entry, name


def _has_twin(source: Source, name: str) -> bool:
    """Say whether the source has this tidy name too, or a file where it needs a directory."""
    above = (_paths.join(source.top, each) for each in ancestors(name))
    return trees.exists(source.fs, _paths.join(source.top, name)) or any(
        trees.exists(source.fs, each) and not trees.is_directory(source.fs, each) for each in above
    )


def folded(name: str) -> str:
    """Return what is equal for two names that a disk may take for one."""
    return name.lower() if name.isascii() else unicodedata.normalize("NFD", name).casefold()


class Lookalikes:
    """Finds the names, such as `A` and `a`, that a disk may take for one that came earlier."""

    def __init__(self) -> None:
        # Only the directories around the last name are kept, as a listing leaves each for good.
        self._seen: dict[str, dict[str, str]] = {"": {}}
        self._directory = ""
        self._above: list[tuple[str, str]] = []

    def earlier(self, name: str) -> list[tuple[str, str]]:
        """Return each part of this path that resembles another, with that other."""
        if (directory := name.rpartition("/")[0]) != self._directory:
            lineage = ancestors(name)
            self._seen = {each: self._seen.get(each, {}) for each in ["", *lineage]}
            self._above = [pair for each in lineage for pair in self._resembling(each)]
            self._directory = directory
        return self._above + self._resembling(name)

    def _resembling(self, name: str) -> list[tuple[str, str]]:
        parent, _, last = name.rpartition("/")
        other = self._seen[parent].setdefault(folded(last), name)
        return [] if other == name else [(name, other)]


def refuse_lookalikes(target: Target, lookalikes: Iterable[tuple[str, str]]) -> None:
    for name, other in lookalikes:
        if are_one(target, name, other):
            reason = f"This disk takes the name for {other!r}, where an earlier source has gone"
            raise AlreadyExistsError(reason, filename=target.path_of(name))


def are_one(target: Target, name: str, other: str) -> bool:
    """Say whether two spellings are one entry of a directory, which then lists only one."""
    if not all(trees.is_taken(target.fs, target.path_of(each)) for each in (name, other)):
        return False
    listed = {each.name for each in target.fs.list_dir(target.path_of(name.rpartition("/")[0]))}
    return not {name.rpartition("/")[2], other.rpartition("/")[2]} <= listed


def _place(fs: FileSystem, path: str) -> tuple[int, str]:
    """Return what is equal for all the ways to spell one name."""
    if disks.is_real(fs):
        parent, name = _paths.split(path)
        path = os.path.join(os.path.realpath(parent), name)
    parts = _paths.split_scheme(path)[1].split("/")
    return id(fs), "/".join(part for part in parts if part not in ("", "."))


def in_turns(
    items: list[Item], fail: Callable[[Item, OpError], object], failed: set[str]
) -> Iterator[list[Item]]:
    """Yield the items in groups, each of which overwrites only sources that have been carried.

    The caller carries each group before it asks for the next, and adds to `failed` the path of
    each source that it could not.
    """
    waiting = list(_with_own_places(items, fail))
    readers: dict[Hashable, list[Item]] = collections.defaultdict(list)
    for item in items:
        if item.entry.kind != "directory":
            readers[_place(item.pair.src_fs, item.entry.path)].append(item)
    done: set[int] = set()
    while waiting:
        ready, blocked = [], []
        for item, place in waiting:
            others = [each for each in readers.get(place, ()) if each is not item]
            if any(each.entry.path in failed for each in others):
                fail(item, _still_needed(item))
            elif done.issuperset(map(id, others)):
                ready.append(item)
            else:
                blocked.append((item, place))
        if len(blocked) == len(waiting):  # They wait for each other, as in a swap.
            for item, _ in blocked:
                fail(item, _still_needed(item))
            return
        yield ready
        done.update(map(id, ready))
        waiting = blocked


def _with_own_places(
    items: Iterable[Item], fail: Callable[[Item, OpError], object]
) -> Iterator[tuple[Item, tuple[int, str]]]:
    files, directories = set[tuple[int, str]](), set[tuple[int, str]]()
    for item in items:
        place = _place(item.target.fs, item.destination)
        above = {(place[0], each) for each in ancestors(place[1])}
        is_directory = item.entry.kind == "directory"
        if place in files or above & files or (place in directories and not is_directory):
            reason = "An earlier source has gone to this name"
            fail(item, from_errno(errno.EEXIST, item.destination, reason))
        else:
            directories |= above
            (directories if is_directory else files).add(place)
            yield item, place


def _still_needed(item: Item) -> OpError:
    reason = "This is another source, which could not be carried first, so it is not overwritten"
    return FailedPreconditionError(reason, filename=item.destination)
