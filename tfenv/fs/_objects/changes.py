"""Telling those who hold a store's listing that their own Env is changing it."""

from __future__ import annotations

import weakref
from typing import Protocol


class Watcher(Protocol):
    def outdate(self, name: str) -> None: ...


class Changes:
    """The changes that are made through one filesystem. Thread-safe."""

    def __init__(self) -> None:
        self._watchers = weakref.WeakValueDictionary[int, Watcher]()

    def watch(self, watcher: Watcher) -> None:
        """Tell `watcher` of each change, for as long as it lives."""
        self._watchers[id(watcher)] = watcher

    def note(self, name: str) -> None:
        """Say that `name`, or the tree there, is being changed."""
        # `valuerefs` copies the values in one step, so it is safe while other threads add some.
        for reference in self._watchers.valuerefs():
            if watcher := reference():
                watcher.outdate(name)
