"""Reaching into a local tree by descriptors, so that a deletion cannot be led out of it.

A path would follow a link that has taken a directory's place since the listing. Wrappers must
still be shown each path, so the tree is handed past them to the local backend in a thread-local.
"""

from __future__ import annotations

import _thread
import contextlib
import os
from collections.abc import Callable, Iterator
from typing import TypeVar

from tfenv.fs._descriptors import Descriptor

T = TypeVar("T")

# Directories further up are opened again from the top, so that depth needs no more descriptors.
_MOST_HELD = 16
_DIRECTORY = os.O_RDONLY | os.O_DIRECTORY
_UNREAD = getattr(os, "O_PATH", os.O_RDONLY) | os.O_DIRECTORY  # It needs no right to list.


class _OfThisThread(_thread._local):
    tree: _Tree | None = None


_thread_state = _OfThisThread()


@contextlib.contextmanager
def holding(top: str | None = None) -> Iterator[None]:
    """In the block, the local backend deletes through no link that is below `top`.

    By default the top is the first directory that it lists after saying that it is no link, which
    is the right one even beneath a wrapper that changes paths. Listings then follow no link either.
    """
    outer, tree = _thread_state.tree, _Tree(top)
    try:
        _thread_state.tree = tree
        yield
    finally:
        _thread_state.tree = outer
        tree.release()


def note_no_link(path: str) -> None:
    if (tree := _thread_state.tree) and tree.prefix is None:
        tree.no_links.add(path.rstrip("/"))


def scan(read: Callable[[str | int], T], path: str) -> T:
    """Call `read` with a directory's descriptor if it is in the tree, and else with its path."""
    if (tree := _thread_state.tree) is None or not tree.no_links:
        return read(path)
    try:
        _thread_state.tree = None  # A finalizer that runs meanwhile must not move the descriptors.
        if tree.prefix is None and path.rstrip("/") in tree.no_links:
            tree.begin_at(path.rstrip("/"))
        names = tree.names_in(path)
        return read(path if names is None else tree.descend(names))
    finally:
        _thread_state.tree = tree


def remove(unlink: Callable[..., None], path: str) -> None:
    """Call the like of `os.unlink`, with the parent's descriptor if that is in the tree."""
    if (tree := _thread_state.tree) is None or not (names := tree.names_in(path)):
        return unlink(path)
    try:
        _thread_state.tree = None
        unlink(names[-1], dir_fd=tree.descend(names[:-1]))
    finally:
        _thread_state.tree = tree


class _Tree:
    def __init__(self, top: str | None) -> None:
        self.prefix = None if top is None else os.path.join(top, "")
        self.no_links: set[str] = set()
        # These are the top and the directories from there down to the last one that was used.
        self._held: list[Descriptor] = []
        self._names: list[str] = []

    def begin_at(self, top: str) -> None:
        self._held.append(Descriptor(top, _DIRECTORY | os.O_NOFOLLOW))
        self.prefix = top + "/"

    def names_in(self, path: str) -> list[str] | None:
        """Return the names that lead from the top to `path`, or None if it is elsewhere."""
        if self.prefix is None or not (path + "/").startswith(self.prefix):
            return None
        if not self.prefix and os.path.isabs(path):  # The top is the working directory.
            return None
        return list(filter(None, path[len(self.prefix) :].split("/")))

    def descend(self, names: list[str]) -> int:
        held = self._held
        if not held:
            held.append(Descriptor(self.prefix or ".", _UNREAD))
        while self._names != names[: len(self._names)] or held[-1].fd < 0:
            self._names.pop()
            held.pop().release()
        for name in names[len(self._names) :]:
            held.append(Descriptor(name, _DIRECTORY | os.O_NOFOLLOW, dir_fd=held[-1].fd))
            self._names.append(name)
            if len(held) > _MOST_HELD:
                held[-_MOST_HELD].release()
        return held[-1].fd

    def release(self) -> None:
        for each in self._held:
            each.release()
