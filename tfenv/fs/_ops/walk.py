"""The one walk of a tree, on which every call that visits one is built."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterator
from typing import Generic, NamedTuple, TypeVar, cast

from tfenv import _cancellation
from tfenv.errors import FailedPreconditionError
from tfenv.fs import _paths
from tfenv.fs._interface import ABSENT, UNNAMED, DirEntry

Entries = TypeVar("Entries", bound=Collection[DirEntry])

_LISTED_AT_ONCE = 64


class Folder(NamedTuple, Generic[Entries]):
    """One directory. `name` is its path below the top, with a final slash, or empty for the top.

    The walk goes on into `directories`, which a caller on the way down may cut or reorder.
    """

    path: str
    name: str
    entries: Entries
    directories: list[str]

    @property
    def files(self) -> list[str]:
        return sorted(entry.name for entry in self.entries if not entry.is_directory)


def named(entries: Entries) -> Entries:
    """Return a listing without `UNNAMED`."""
    if UNNAMED not in entries:
        return entries
    if isinstance(entries, dict):
        return cast(Entries, {each: info for each, info in entries.items() if each != UNNAMED})
    return cast(Entries, [each for each in entries if each != UNNAMED])


def keys_left_out(directory: str) -> FailedPreconditionError:
    return FailedPreconditionError(
        "Keys with an empty, '.' or '..' segment cannot be listed folder by folder. `list_files`"
        " shows them, unless a wrapper overrides `list_dir`, `stat` or `file_info`. They are in",
        filename=directory,
    )


def walk(
    list_dir: Callable[[str], Entries | None],
    top: str,
    *,
    top_down: bool = True,
    follows_links: bool = False,
    max_depth: int | None = None,
    must_be_whole: bool = True,
    side_by_side: Callable[..., list[Entries | None]] | None = None,
) -> Iterator[Folder[Entries]]:
    """Yield each directory, depth first and in the order of names. It does not recurse.

    One that `list_dir` gives None for is skipped, as is one below the top that has gone. With
    `side_by_side`, which maps a function over a list, those that are next are listed at once.
    If it `must_be_whole`, it ends with an error for keys that it should reach but cannot name.
    """

    def listed(path: str) -> Entries | None:
        try:
            return list_dir(path)
        except ABSENT:
            if path == top:
                raise
            return None

    pending: list[tuple[str, str] | Folder[Entries]] = [(top, "")]
    ahead: dict[str, Entries | None] = {}
    partly_listed: str | None = None
    while pending:
        _cancellation.check()
        if isinstance(item := pending.pop(), Folder):
            yield item
            continue
        path, name = item
        if side_by_side and path not in ahead:
            waiting = itertools.islice(reversed(pending), _LISTED_AT_ONCE - 1)
            paths = [
                path,
                *(e[0] for e in waiting if not isinstance(e, Folder) and e[0] not in ahead),
            ]
            ahead.update(zip(paths, side_by_side(listed, paths), strict=True))
        if (entries := ahead.pop(path) if side_by_side else listed(path)) is None:
            continue
        goes_deeper = max_depth is None or name.count("/") + 1 < max_depth
        if (shown := named(entries)) is not entries and goes_deeper:
            partly_listed = partly_listed or path
        entries = shown
        folder = Folder(path, name, entries, sorted(e.name for e in entries if e.is_directory))
        if top_down:
            yield folder
        else:
            pending.append(folder)
        if goes_deeper:
            links = () if follows_links else {entry.name for entry in entries if entry.is_link}
            below = (each for each in reversed(folder.directories) if each not in links)
            pending += [(_paths.join(path, each), f"{name}{each}/") for each in below]
    if partly_listed and must_be_whole:
        raise keys_left_out(partly_listed)
