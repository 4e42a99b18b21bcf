"""The wrappers that put faults in the way of the fake disk's operations."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, TypeVar

from tfenv.errors import OpError
from tfenv.fs import _paths
from tfenv.fs._interface import (
    DirEntry,
    FileStatistics,
    FileSystem,
    Progress,
    Reader,
    WriteMode,
    Writer,
)
from tfenv.fs._objects import ObjectFileSystem
from tfenv.fs._objects.store import Names, Object
from tfenv.fs._ops.atomic import SiblingWriter
from tfenv.testing._disk.faults import Faults, Op
from tfenv.testing._disk.posix_files import PosixWriter
from tfenv.testing._disk.store import FakeStore

if TYPE_CHECKING:
    from tfenv.fs import FsInfo

T = TypeVar("T")


def _guarded(faults: Faults, op: Op, path: str, effect: Callable[[], T]) -> T:
    strike = faults._strike(op, path)
    return strike.around(effect) if strike else effect()


class _Faulty(FileSystem):
    """Passes each primitive on, between its faults."""

    def __init__(self, inner: FileSystem, faults: Faults) -> None:
        self._inner = inner
        self._faults = faults

    def open_read(self, path: str) -> Reader:
        reader = self._open(path, lambda: self._inner.open_read(path), lambda it: it.close())
        return _FaultyReader(reader, self._faults, path)

    def open_write(self, path: str, mode: WriteMode, *, permissions: int | None = None) -> Writer:
        return self._open_writer(
            path, lambda: self._inner.open_write(path, mode, permissions=permissions)
        )

    def stat(self, path: str) -> FileStatistics:
        return self._call("stat", self._inner.stat, path)

    def list_dir(self, path: str) -> list[DirEntry]:
        return self._call("list", self._inner.list_dir, path)

    def create_dir(self, path: str) -> None:
        self._call("mkdir", self._inner.create_dir, path)

    def delete_dir(self, path: str) -> None:
        self._call("delete", self._inner.delete_dir, path)

    def delete_file(self, path: str) -> None:
        self._call("delete", self._inner.delete_file, path)

    def rename_file(self, src: str, dst: str, *, overwrite: bool) -> None:
        rename = functools.partial(self._inner.rename_file, src, dst, overwrite=overwrite)
        strike = self._faults._strike("rename", dst, src)
        return strike.around(rename) if strike else rename()

    def sync_dir(self, path: str) -> None:
        self._call("sync", self._inner.sync_dir, path)

    def describe(self, path: str) -> FsInfo:
        return self._call("stat", self._inner.describe, path)

    def lock(self, path: str, *, blocking: bool) -> Callable[[], None] | None:
        take = functools.partial(self._inner.lock, path, blocking=blocking)
        return self._open(path, take, lambda unlock: unlock and unlock())

    def permissions(self, path: str) -> int | None:
        return self._inner.permissions(path)

    def _read_file(self, path: str) -> bytes:
        if not self._faults._active:
            return self._inner._read_file(path)
        self._call("open", self._inner.stat, path)
        return self._call("read", self._inner._read_file, path)

    def _identity(self, path: str) -> Hashable:
        return self._inner._identity(path)

    def _is_root(self, path: str) -> bool:
        return self._inner._is_root(path)

    def _is_writable_dir(self, path: str) -> bool:
        return self._inner._is_writable_dir(path)

    def _mounts(self) -> list[FsInfo]:
        return self._inner._mounts()

    def _call(self, op: Op, primitive: Callable[[str], T], path: str) -> T:
        strike = self._faults._strike(op, path)
        return strike.around(lambda: primitive(path)) if strike else primitive(path)

    def _open(self, path: str, effect: Callable[[], T], release: Callable[[T], object]) -> T:
        strike = self._faults._strike("open", path)
        if not strike:
            return effect()
        strike.fire("before", "partway")
        handle = effect()
        try:
            strike.fire("after")
        except BaseException:
            release(handle)
            raise
        return handle

    def _open_writer(self, path: str, effect: Callable[[], Writer]) -> Writer:
        return _FaultyWriter(self._open(path, effect, lambda it: it.abort()), self._faults, path)


class FaultyPosix(_Faulty):
    """The recipes run on top of this, so each of their steps can fail."""

    def __init__(self, inner: FileSystem, faults: Faults, new_token: Callable[[], str]) -> None:
        super().__init__(inner, faults)
        self._new_token = new_token

    def _open_atomic(self, path: str, *, exclusive: bool, durable: bool) -> Writer:
        def start() -> Writer:
            steps = _AtomicSteps(self._inner, self._faults, path)
            token = self._new_token()
            return SiblingWriter(steps, path, token, exclusive=exclusive, durable=durable)

        return self._open(path, start, lambda it: it.abort())


class _AtomicSteps(_Faulty):
    """What one atomic write runs on. Faults see its destination in place of its temporary."""

    def __init__(self, inner: FileSystem, faults: Faults, destination: str) -> None:
        super().__init__(inner, faults)
        self._destination = destination

    def open_write(self, path: str, mode: WriteMode, *, permissions: int | None = None) -> Writer:
        writer = self._inner.open_write(path, mode, permissions=permissions)
        return _FaultyWriter(writer, self._faults, self._destination)

    def rename_file(self, src: str, dst: str, *, overwrite: bool) -> None:
        rename = functools.partial(self._inner.rename_file, src, dst, overwrite=overwrite)
        _guarded(self._faults, "rename", self._destination, rename)

    def sync_dir(self, path: str) -> None:
        sync = functools.partial(self._inner.sync_dir, path)
        strike = self._faults._strike("sync", self._destination, path)
        return strike.around(sync) if strike else sync()

    def delete_file(self, path: str) -> None:
        self._inner.delete_file(path)


class FaultyObjects(_Faulty):
    """The recipes of `ObjectFileSystem` run below this, over the store."""

    def __init__(self, store: FakeStore, faults: Faults) -> None:
        super().__init__(ObjectFileSystem(store), faults)
        self._store = store

    def open_read(self, path: str) -> Reader:
        def read(found: Object, start: int, end: int) -> bytes:
            return _guarded(self._faults, "read", path, lambda: self._store.read(found, start, end))

        # Not wrapped: a cache asks an object's reader for its version.
        return self._call("open", self._with(read=read).open_read, path)

    def rename_file(self, src: str, dst: str, *, overwrite: bool) -> None:
        strike = self._faults._strike("rename", dst, src)
        if not strike:
            self._inner.rename_file(src, dst, overwrite=overwrite)
            return

        def delete_sources(names: Names) -> dict[str, OpError]:
            strike.fire("partway")
            return self._store.delete(names)

        strike.fire("before")
        self._with(delete=delete_sources).rename_file(src, dst, overwrite=overwrite)
        strike.fire("after")

    def _open_atomic(self, path: str, *, exclusive: bool, durable: bool) -> Writer:
        return self._open_writer(
            path, lambda: self._inner._open_atomic(path, exclusive=exclusive, durable=durable)
        )

    def _copy_file(self, src: str, dst: str, *, overwrite: bool, progress: Progress) -> None:
        # The store does it in one request, which stands for all the steps of a copy.
        steps: list[tuple[Op, str]] = [("open", src), ("open", dst), ("read", src), ("write", dst)]
        for op, path in steps:
            _guarded(self._faults, op, path, lambda: None)
        request = functools.partial(
            self._inner._copy_file, src, dst, overwrite=overwrite, progress=progress
        )
        _guarded(self._faults, "close", dst, request)

    def _create_dirs(self, path: str) -> None:
        self._call("mkdir", self._inner._create_dirs, path)

    def _delete_tree(self, path: str) -> None:
        def delete_each(names: Names) -> dict[str, OpError]:
            failures = {}
            for name in names:
                url = _paths.split_scheme(path)[0] + name.rstrip("/")
                try:
                    delete = functools.partial(self._store.delete, [name])
                    _guarded(self._faults, "delete", url, delete)
                except OpError as error:
                    failures[name] = error
            return failures

        def list_tree(prefix: str, *, recursive: bool, limit: int | None = None) -> list[Object]:
            listing = functools.partial(self._store.list, prefix, recursive=recursive, limit=limit)
            # A listing with a limit only asks whether the directory is there.
            return listing() if limit else _guarded(self._faults, "list", path, listing)

        self._with(delete=delete_each, list=list_tree)._delete_tree(path)

    def _with(self, **requests: object) -> FileSystem:
        """Return the filesystem for one call, with some of the store's requests replaced."""
        store = copy.copy(self._store)
        vars(store).update(requests)
        return ObjectFileSystem(store)


class _FaultyReader:
    def __init__(self, inner: Reader, faults: Faults, path: str) -> None:
        self._inner = inner
        self._faults = faults
        self._path = path

    def read(self, offset: int, n: int) -> bytes:
        return _guarded(self._faults, "read", self._path, lambda: self._inner.read(offset, n))

    def size(self) -> int:
        return self._inner.size()

    def close(self) -> None:
        self._inner.close()


class _FaultyWriter:
    def __init__(self, inner: Writer, faults: Faults, path: str) -> None:
        self._inner = inner
        self._faults = faults
        self._path = path
        self.staged = inner.staged

    def write(self, data: bytes | memoryview) -> None:
        strike = self._faults._strike("write", self._path)
        if not strike:
            self._inner.write(data)
            return
        strike.fire("before")
        if strike.comes("partway"):
            half = len(data) // 2
            self._inner.write(data[:half])
            strike.fire("partway")
            data = data[half:]
        self._inner.write(data)
        strike.fire("after")

    def tell(self) -> int:
        return self._inner.tell()

    def sync(self) -> None:
        strike = self._faults._strike("sync", self._path)
        if not strike:
            self._inner.sync()
            return
        try:
            strike.around(self._inner.sync)
        except OpError:
            if isinstance(self._inner, PosixWriter):
                self._inner.fail_sync()
            raise

    def close(self) -> None:
        _guarded(self._faults, "close", self._path, self._inner.close)

    def abort(self) -> None:
        self._inner.abort()
