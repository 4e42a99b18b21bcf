"""The directories that `makedirs` has been asked for in a bucket, where it writes nothing.

Lightning, for one, makes a directory and at once insists that it is there.
"""

from __future__ import annotations

import weakref

from tfenv.cache import ExpiringLRUCache
from tfenv.clock import Clock
from tfenv.fs._forwarding import backend_of
from tfenv.fs._interface import FileSystem
from tfenv.fs._objects import ObjectFileSystem
from tfenv.fs._objects.names import tidied_name

_SECONDS = 60
_MOST_NAMES = 16


class _Promises:
    def __init__(self, backend: ObjectFileSystem, clock: Clock) -> None:
        self.names = ExpiringLRUCache[str, bool](_SECONDS, _MOST_NAMES, clock=clock)
        backend.changes.watch(self)

    def outdate(self, name: str) -> None:
        for each in self.names.keys():  # noqa: SIM118
            if f"{each}/".startswith(f"{name}/"):
                self.names.delete(each)


_promises = weakref.WeakKeyDictionary[FileSystem, _Promises]()


def promise(fs: FileSystem, path: str, clock: Clock) -> None:
    if isinstance(backend := backend_of(fs), ObjectFileSystem):
        found = _promises.get(backend) or _promises.setdefault(backend, _Promises(backend, clock))
        found.names.insert(tidied_name(backend.store, path), True)


def is_promised(fs: FileSystem, path: str) -> bool:
    if not isinstance(backend := backend_of(fs), ObjectFileSystem) or backend not in _promises:
        return False
    return bool(_promises[backend].names.lookup(tidied_name(backend.store, path)))
