"""The store behind `memory://`: fsspec's in-process store, through its dictionary.

Its own handles share one cursor and publish when opened, so none is handed out.
"""

from __future__ import annotations

import errno
import io
import os
import threading
from collections.abc import Mapping
from typing import Any

from fsspec.implementations.memory import MemoryFile

from tfenv._fork import freed_in_child
from tfenv.clock import signed_nanos
from tfenv.errors import OpError, from_errno
from tfenv.fs._objects.store import Attributes, Condition, Expect, Object, Page, Store, conflict
from tfenv.fs._types import FsInfo

# Every Env shares fsspec's store, and this lock makes a write's check and its effect one step.
# It is re-entrant, since a dropped file's finalizer may write while it is held.
_lock = freed_in_child(threading.RLock())


def _describe(name: str, file: Any) -> Object:
    return Object(name, len(file.getvalue()), signed_nanos(file.modified.timestamp()), file)


def _holds(condition: Condition, current: Any) -> bool:
    if isinstance(condition, Object):
        # fsspec's own append grows a file in place, so the length is compared too.
        is_same = current is condition.version
        return is_same and len(current.getvalue()) == condition.length
    return condition is Expect.ANYTHING or current is None


class MemoryStore(Store):
    has_buckets = False

    def __init__(self, fs: Any, scheme: str) -> None:
        self._fs = fs
        self._scheme = scheme

    def head(self, name: str) -> Object:
        file = self._fs.store.get("/" + name)
        if file is None:
            raise from_errno(errno.ENOENT)
        return _describe(name, file)

    def page(self, prefix: str, *, recursive: bool, limit: int | None, token: object) -> Page:
        start = "/" + prefix
        markers = dict.fromkeys(path + "/" for path in self._fs.pseudo_dirs[:] if path)
        found: dict[str, Object] = {}
        for path, file in (markers | self._fs.store).items():
            if path.startswith(start):
                end = 0 if recursive else path.find("/", len(start)) + 1
                name = path[1 : end or None]
                found[name] = (
                    Object(name, 0, 0, None) if end or file is None else _describe(name, file)
                )
                if len(found) == limit:
                    break
        return Page([*found.values()])

    def read(self, found: Object, start: int, end: int) -> bytes:
        file: Any = found.version
        return bytes(file.getvalue()[start:end])

    def upload(self, name: str, condition: Condition, attributes: Attributes) -> _MemoryUpload:
        return _MemoryUpload(self._fs, name, condition)

    def delete(self, names: list[str], versions: Mapping[str, Object]) -> dict[str, OpError]:
        failures = {}
        with _lock:
            for name in names:
                current = self._fs.store.get("/" + name)
                if current and not _holds(versions.get(name, Expect.ANYTHING), current):
                    failures[name] = conflict(versions[name])
                elif not name.endswith("/"):
                    self._fs.store.pop("/" + name, None)
                elif "/" + name[:-1] in self._fs.pseudo_dirs:
                    self._fs.pseudo_dirs.remove("/" + name[:-1])
        return failures

    def version_text(self, found: Object) -> str:
        # Each write makes a new file, though fsspec's own append grows one in place.
        return (
            f"{vars(found.version).setdefault('tfenv_version', os.urandom(8).hex())}-{found.length}"
        )

    def describe(self) -> FsInfo:
        return FsInfo(type=self._scheme, is_network=False, exclusive_create=True)


class _MemoryUpload:
    def __init__(self, fs: Any, name: str, condition: Condition) -> None:
        self._fs = fs
        self._name = name
        self._condition = condition
        self._content = io.BytesIO()

    def write(self, data: bytes | memoryview) -> None:
        self._content.write(data)

    def commit(self) -> Object:
        path = "/" + self._name.removesuffix("/")
        file = MemoryFile(self._fs, path, self._content.getvalue())
        found = _describe(self._name, file)
        with _lock:
            if not _holds(self._condition, self._fs.store.get(path)):
                raise conflict(self._condition)
            if not self._name.endswith("/"):
                self._fs.store[path] = file
            elif path not in self._fs.pseudo_dirs:
                self._fs.pseudo_dirs.append(path)
        return found

    def abort(self) -> None:
        self._content = io.BytesIO()
