"""Listing a tree's directories ahead of a walk, so that it does not wait for each in turn."""

from __future__ import annotations

import itertools

from tfenv.errors import PermissionDeniedError, naming
from tfenv.fs._interface import DirEntry
from tfenv.fs._objects import listings, names
from tfenv.fs._objects.changes import Changes
from tfenv.fs._objects.pending import Pending
from tfenv.fs._objects.store import Object, Page, Store, marker

_PAGES_AHEAD = 16


class Lister:
    """What `FileSystem.try_lister` returns.

    The top is listed plainly, as many walks end there. For each directory after that, and side by
    side for the next few, it asks for the first page of all that is below. If that is the whole
    tree, the directories in it need no request. A directory that is skipped wastes at most a page.
    """

    def __init__(self, store: Store, changes: Changes) -> None:
        self._store = store
        self._top: str | None = None
        self._known: dict[str, dict[str, Object]] = {}
        # This is a stack of the prefixes to come, with the next one last.
        self._upcoming: dict[str, Pending[Page] | None] = {}
        self._changed: set[str] = set()
        self._above_changes: set[str] = set()
        changes.watch(self)

    def __call__(self, path: str) -> list[DirEntry]:
        with naming(path):
            name = names.name_of(self._store, path)
            prefix = names.prefix_of(name)
            if self._top is None:
                self._top = prefix
            elif prefix not in self._known:
                self._fetch_tree(prefix)
            known = self._known.pop(prefix, None)
            if known and not self._is_outdated(name):
                return listings.entries(self._store, path, prefix, list(known.values()))
            listing = listings.children(self._store, name)
            self._expect([each.name for each in listing if each.is_directory], prefix)
            return listings.entries(self._store, path, prefix, listing)

    def outdate(self, name: str) -> None:
        top = self._top or ""
        if name.startswith(top) or top.startswith(name + "/"):
            self._changed.add(name)
            self._above_changes.update(names.ancestors(name))

    def _is_outdated(self, name: str) -> bool:
        lineage = [name, *names.ancestors(name)]
        return name in self._above_changes or not self._changed.isdisjoint(lineage)

    def _start(self, prefix: str) -> Pending[Page]:
        return self._store.start_page(prefix, recursive=True, limit=None, token=None)

    def _fetch_tree(self, prefix: str) -> None:
        request = None
        while prefix in self._upcoming:  # The walk has skipped those that are above it here.
            if request:
                request.cancel()
            request = self._upcoming.popitem()[1]
        request = request or self._start(prefix)
        for each in list(itertools.islice(reversed(self._upcoming), _PAGES_AHEAD)):
            self._upcoming[each] = self._upcoming[each] or self._start(each)
        try:
            page = request.result()
        except PermissionDeniedError:  # A policy may allow listings only folder by folder.
            return
        self._known = _by_directory(prefix, page.objects) if page.token is None else {}

    def _expect(self, inside: list[str], prefix: str) -> None:
        # A walk goes in the order of names, in which `a` comes before `a-b` although `a/` does not.
        for each in sorted(inside, key=lambda name: name[:-1], reverse=True):
            if each[len(prefix) : -1] not in names.NOT_NAMES and each not in self._known:
                self._upcoming.setdefault(each, None)


def _by_directory(top: str, tree: list[Object]) -> dict[str, dict[str, Object]]:
    """Sort the objects of a whole tree into the listings that each directory would give."""
    directories: dict[str, dict[str, Object]] = {}
    for found in tree:
        if found.is_directory:
            directories.setdefault(found.name, {})[found.name] = found
        while len(found.name) > len(top):
            above = found.name[: found.name.rfind("/", 0, -1) + 1]
            directories.setdefault(above, {})[found.name] = found
            found = marker(above)
    return directories
