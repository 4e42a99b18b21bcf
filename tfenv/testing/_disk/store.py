"""The fake disk's object stores. `ObjectFileSystem` gives them the production file rules."""

from __future__ import annotations

import bisect
import errno
from typing import TYPE_CHECKING

from tfenv.errors import OpError, from_errno
from tfenv.fs._objects.store import Condition, Expect, Object, Store, conflict
from tfenv.fs._schemes import SCHEMES
from tfenv.testing._disk.disk import Disk
from tfenv.testing._disk.nodes import DEFAULT_PERMISSIONS, File

if TYPE_CHECKING:
    from tfenv.fs import FsInfo

_AFTER_SLASH = chr(ord("/") + 1)


class FakeStore(Store):
    """The objects of one scheme. Every bucket exists, and an object's version is its inode."""

    def __init__(self, disk: Disk, scheme: str) -> None:
        self.key_rules = SCHEMES[scheme].key_rules if scheme in SCHEMES else None
        self.has_buckets = self.key_rules is not None
        self._disk = disk
        self._scheme = scheme
        with disk.lock:
            self._root = disk.root(f"{scheme}://", scheme)
            self._names = sorted(self._root.entries)

    def head(self, name: str) -> Object:
        with self._disk.lock.for_use(None, writes=False):
            return _described(name, self._existing(name))

    def listing(self, prefix: str, *, recursive: bool, limit: int | None = None) -> list[Object]:
        found: list[Object] = []
        with self._disk.lock.for_use(None, writes=False):
            names = self._names
            index = bisect.bisect_left(names, prefix)
            while index < len(names) and names[index].startswith(prefix) and len(found) != limit:
                name = names[index]
                slash = -1 if recursive else name.find("/", len(prefix))
                if slash < 0:
                    found.append(_described(name, self._existing(name)))
                    index += 1
                else:
                    found.append(Object(name[: slash + 1], 0, 0, None))
                    index = bisect.bisect_left(names, name[:slash] + _AFTER_SLASH)
        return found

    def read(self, found: Object, start: int, end: int) -> bytes:
        with self._disk.lock.for_use(None, writes=False):
            self._check(found.name, found)
            return bytes(self._existing(found.name).data[start:end])

    def read_all(self, name: str) -> bytes:
        with self._disk.lock.for_use(None, writes=False):
            return bytes(self._existing(name).data)

    def upload(self, name: str, condition: Condition) -> _Upload:
        return _Upload(self, name, condition)

    def put(self, name: str, data: bytes, condition: Condition) -> Object:
        with self._disk.lock:
            self._check(name, condition)
            if name not in self._root.entries:
                bisect.insort(self._names, name)
            file = File(self._root.device, data, self._disk.now(), DEFAULT_PERMISSIONS)
            self._disk.publish((self._root, name), file)
            return _described(name, file)

    def delete(self, names: list[str]) -> dict[str, OpError]:
        for name in names:
            with self._disk.lock:
                if name in self._root.entries:
                    del self._names[bisect.bisect_left(self._names, name)]
                    self._disk.publish((self._root, name), None)
        return {}

    def describe(self) -> FsInfo:
        from tfenv.fs import FsInfo

        is_remote = not self._root.device.is_volatile
        return FsInfo(
            type=self._scheme, is_network=is_remote, durable_sync=is_remote, exclusive_create=True
        )

    def _existing(self, name: str) -> File:
        file = self._root.entries.get(name)
        if not isinstance(file, File):
            raise from_errno(errno.ENOENT)
        return file

    def _check(self, name: str, condition: Condition) -> None:
        expected = condition.version if isinstance(condition, Object) else None
        if condition is not Expect.ANYTHING and self._root.entries.get(name) is not expected:
            raise conflict(condition)


def _described(name: str, file: File) -> Object:
    return Object(name, len(file.data), file.mtime, file)


class _Upload:
    def __init__(self, store: FakeStore, name: str, condition: Condition) -> None:
        self._store = store
        self._name = name
        self._condition = condition
        self._pieces: list[bytes] = []

    def write(self, data: bytes | memoryview) -> None:
        self._pieces.append(bytes(data))

    def commit(self) -> Object:
        return self._store.put(self._name, b"".join(self._pieces), self._condition)

    def abort(self) -> None:
        self._pieces = []
