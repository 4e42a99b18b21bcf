"""The wrapper that tells `Faults` of each operation on the fake disk."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from tfenv.errors import OpError
from tfenv.fs import _paths
from tfenv.fs._file_info import FileInfo
from tfenv.fs._forwarding import InterceptedReader, InterceptedWriter, Interceptor
from tfenv.fs._interface import FileSystem, Progress, Reader, UpdateMode, WriteMode, Writer
from tfenv.fs._objects import ObjectFileSystem, deletions
from tfenv.fs._ops import copies, trees
from tfenv.fs._ops.atomic import SiblingWriter
from tfenv.testing._disk.faults import Faults, Op
from tfenv.testing._disk.posix_files import PosixWriter

T = TypeVar("T")

# These methods open something, which must be released if a fault comes afterwards.
_RELEASES: dict[str, Callable[[Any], object]] = {
    "open_read": lambda reader: reader.close(),
    "open_write": lambda writer: writer.abort(),
    "try_open_atomic": lambda writer: writer.abort(),
    "try_open_update": lambda writer: writer.abort(),
    "lock": lambda unlock: unlock and unlock(),
}
_METHODS_OF_OP: dict[Op, tuple[str, ...]] = {
    "open": (*_RELEASES, "open"),
    "read": ("read", "read_back"),
    "write": ("write", "truncate"),
    "sync": ("sync", "sync_dir"),
    "close": ("close",),
    "rename": ("rename_file",),
    "delete": ("delete_file", "delete_dir"),
    "mkdir": ("create_dir",),
    "list": ("list_dir", "try_list_page"),
    "stat": ("stat", "file_info", "describe"),
}
_OP_OF_METHOD = {method: op for op, methods in _METHODS_OF_OP.items() for method in methods}


class FaultyFileSystem(Interceptor):
    """Lets each step of an operation fail, on the fake's directories and on its stores.

    `new_token` names the siblings of atomic writes. With a `destination`, this serves the steps
    of one such write, and faults see that path in place of the sibling's.
    """

    def __init__(
        self, fs: FileSystem, faults: Faults, new_token: Callable[[], str], destination: str = ""
    ) -> None:
        super().__init__(fs)
        self._faults = faults
        self._new_token = new_token
        self._destination = destination
        self._objects = fs if isinstance(fs, ObjectFileSystem) else None

    def _forward(
        self,
        method: str,
        call: Callable[[], T],
        *paths: str,
        begin: Callable[[], Callable[[], T]] | None = None,
    ) -> T:
        if not self._faults._active or method not in _OP_OF_METHOD:
            return call()
        if self._destination:
            # The write has counted as one `open` already, and faults spare its cleaning up.
            if method in ("open_write", "lock", "delete_file"):
                return call()
            paths = (self._destination, *(paths if method == "sync_dir" else ()))
        return self._faults._inject(
            _OP_OF_METHOD[method], paths, call, begin, _RELEASES.get(method)
        )

    def _intercepted(self, writer: Writer, path: str) -> Writer:
        return _FaultyWriter(writer, self, path)

    def open_read(self, path: str) -> Reader:
        reader = self._forward("open_read", lambda: self._inner.open_read(path), path)
        return (_FaultyObjectReader if self._objects else InterceptedReader)(reader, self, path)

    def rename_file(self, src: str, dst: str, *, overwrite: bool) -> None:
        begin = None
        if self._objects:
            begin = functools.partial(self._objects.begin_rename, src, dst, overwrite=overwrite)
        rename = functools.partial(self._inner.rename_file, src, dst, overwrite=overwrite)
        self._forward("rename_file", rename, dst, src, begin=begin)

    def try_read(self, path: str) -> bytes:
        if not self._faults._active:
            return copies.read_file(self._inner, path)
        self._forward("open", lambda: self._inner.stat(path), path)
        return self._forward("read", lambda: copies.read_file(self._inner, path), path)

    def try_open_atomic(
        self, path: str, mode: WriteMode, *, durable: bool, permissions: int | None
    ) -> Writer | None:
        if self._objects:
            return super().try_open_atomic(path, mode, durable=durable, permissions=permissions)

        def start() -> Writer:
            steps = FaultyFileSystem(self._inner, self._faults, self._new_token, path)
            return SiblingWriter(steps, path, mode, durable, permissions, self._new_token())

        return self._forward("try_open_atomic", start, path)

    def try_open_update(self, path: str, mode: UpdateMode) -> Writer | None:
        return None if self._objects else super().try_open_update(path, mode)

    def try_copy(self, src: str, dst: str, *, overwrite: bool, progress: Progress | None) -> bool:
        if not self._objects:
            return False
        # A store copies in one request, which stands for all the steps of a copy.
        for method, path in [("open", src), ("open", dst), ("read", src), ("write", dst)]:
            self._forward(method, lambda: None, path)
        copy = functools.partial(self._inner.try_copy, overwrite=overwrite, progress=progress)
        return self._forward("close", lambda: copy(src, dst), dst)

    def try_list_page(self, top: str, after: object) -> tuple[list[FileInfo], object] | None:
        return super().try_list_page(top, after) if self._objects else None

    def try_delete_tree(self, path: str) -> bool:
        if not (objects := self._objects):
            return False
        names, failures = deletions.names_in_tree(objects.store, path), {}
        if names[-1].endswith("/"):
            with trees.leaving_the_top():
                self._forward("list_dir", lambda: None, path)
        for name in names:
            url = _paths.split_scheme(path)[0] + name.rstrip("/")
            try:
                self._forward(
                    "delete_file",
                    functools.partial(deletions.delete_objects, objects.store, [name]),
                    url,
                )
            except OpError as error:
                failures[name] = error
        deletions.finish(objects.store, path, names, failures)
        return True


class _FaultyObjectReader(InterceptedReader):
    def read(self, offset: int, n: int) -> bytes:
        # A store gets no request for an empty range, so no fault can fire.
        return super().read(offset, n) if n and offset < self.size() else b""


class _FaultyWriter(InterceptedWriter):
    _fs: FaultyFileSystem

    def write(self, data: bytes | memoryview) -> None:
        def begin() -> Callable[[], None]:
            self._inner.write(data[: len(data) // 2])
            return lambda: self._inner.write(data[len(data) // 2 :])

        self._fs._forward("write", lambda: self._inner.write(data), self._path, begin=begin)

    def sync(self) -> None:
        try:
            super().sync()
        except OpError:
            if isinstance(self._inner, PosixWriter):
                self._inner.fail_sync()
            raise
