"""The wrapper that tells `Faults` of each operation on the fake's disk and SFTP servers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from tfenv.errors import OpError
from tfenv.fs._forwarding import InterceptedWriter, Interceptor
from tfenv.fs._interface import FileSystem, WriteMode, Writer
from tfenv.fs._ops import copies
from tfenv.fs._ops.atomic import SiblingWriter
from tfenv.fs._write_options import WriteOptions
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
    "delete": ("delete_file", "delete_dir", "try_delete_version"),
    "mkdir": ("create_dir",),
    "list": ("list_dir",),
    "stat": ("stat", "file_info", "describe"),
}
_OP_OF_METHOD = {method: op for op, methods in _METHODS_OF_OP.items() for method in methods}


class FaultyFileSystem(Interceptor):
    """Lets each step of an operation fail, where files are written in place.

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

    def try_read(self, path: str) -> bytes:
        if not self._faults._active:
            return copies.read_file(self._inner, path)
        self._forward("open", lambda: self._inner.stat(path), path)
        return self._forward("read", lambda: copies.read_file(self._inner, path), path)

    def try_open_atomic(
        self,
        path: str,
        mode: WriteMode,
        *,
        durable: bool,
        permissions: int | None,
        options: WriteOptions | None = None,
    ) -> Writer | None:
        def start() -> Writer:
            steps = FaultyFileSystem(self._inner, self._faults, self._new_token, path)
            token = self._new_token()
            return SiblingWriter(
                steps, path, mode, durable, permissions, options, is_on_disk=False, token=token
            )

        return self._forward("try_open_atomic", start, path)

    def try_copy(self, src: str, dst: str, **details: object) -> bool:
        return False  # Each step of a copy must be able to fail.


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
