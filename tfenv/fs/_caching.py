"""`CachingFileSystem`."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
from collections.abc import Callable
from typing import Any, TypeVar, final

from tfenv.cache import ExpiringLRUCache
from tfenv.clock import Clock, Duration
from tfenv.errors import AbortedError, InvalidArgumentError
from tfenv.fs import _paths
from tfenv.fs._forwarding import Forwarding
from tfenv.fs._interface import FileStatistics, FileSystem, Pacing, Reader, WriteMode, Writer
from tfenv.fs._objects.files import ObjectReader
from tfenv.fs._retrier import Retrier

T = TypeVar("T")


class _Edition:
    """One content of a file. Blocks are cached under it, so they go out of use with it."""

    def __init__(self, length: int, version: object) -> None:
        self.length = length
        self.version = version


def _key(path: str) -> str:
    prefix, rest = _paths.split_scheme(path)
    return os.path.normpath("/" + rest.lstrip("/")) if prefix else os.path.abspath(rest)


@final
class CachingFileSystem(Forwarding):
    """Remembers files' statistics and blocks for `max_age` seconds on `clock`.

    It holds up to `max_entries` files (0 for no limit) and `max_bytes` of blocks (0 for no block
    cache). A change made through it shows at once, and one made elsewhere or under a link's name
    within `max_age`. Listings, directories and absence are never cached. A reader that finds the
    file replaced behind its cached blocks raises `AbortedError`. A pickled copy starts empty.
    """

    def __init__(
        self,
        fs: FileSystem,
        *,
        max_age: Duration = 5,
        max_entries: int = 1024,
        block_size: int = 1 << 20,
        max_bytes: int = 64 << 20,
        clock: Clock | None = None,
    ) -> None:
        super().__init__(fs)
        if block_size <= 0 or max_bytes < 0:
            raise InvalidArgumentError(
                f"block_size must be positive and max_bytes not negative,"
                f" but they are {block_size} and {max_bytes}"
            )
        self._settings: dict[str, Any] = {
            "max_age": max_age,
            "max_entries": max_entries,
            "block_size": block_size,
            "max_bytes": max_bytes,
            "clock": clock,
        }
        self._block_size = min(block_size, max_bytes)
        self._stats = ExpiringLRUCache[str, FileStatistics](max_age, max_entries, clock=clock)
        self._editions = ExpiringLRUCache[str, _Edition](max_age, max_entries, clock=clock)
        self._blocks = ExpiringLRUCache[tuple[_Edition, int], bytes](
            max_age, clock=clock, max_size=max_bytes or 1, size_of=len
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(CachingFileSystem, **self._settings), (self._inner,)

    def _paced_by(self, retrier: Retrier) -> tuple[FileSystem, Pacing]:
        inner, pacing = self._inner._paced_by(retrier)
        return self if inner is self._inner else CachingFileSystem(inner, **self._settings), pacing

    def _forget(self, path: str) -> None:
        self._stats.delete(_key(path))
        self._editions.delete(_key(path))

    def _forget_tree(self, path: str) -> None:
        prefix = _paths.join(_key(path), "")
        for cache in (self._stats, self._editions):
            for key in cache:
                if key.startswith(prefix):
                    cache.delete(key)

    def _change(self, call: Callable[[], T], *paths: str) -> T:
        try:
            return call()
        finally:
            for path in paths:
                self._forget(path)

    def stat(self, path: str) -> FileStatistics:
        if path.endswith("/"):
            return self._inner.stat(path)
        found = self._stats.lookup_or_compute(_key(path), lambda _: self._inner.stat(path))
        if found.is_directory:  # A prefix comes and goes with the files below it.
            self._stats.delete(_key(path))
        return found

    def open_read(self, path: str) -> Reader:
        if not self._block_size or path.endswith("/"):
            return self._inner.open_read(path)
        return _CachingReader(self, path)

    def open_write(self, path: str, mode: WriteMode, *, permissions: int | None = None) -> Writer:
        return _ForgettingWriter(
            super().open_write(path, mode, permissions=permissions), self, path
        )

    def rename_file(self, src: str, dst: str, *, overwrite: bool) -> None:
        try:
            super().rename_file(src, dst, overwrite=overwrite)
        finally:
            self._forget_tree(src)
            self._forget_tree(dst)

    def _delete_tree(self, path: str) -> None:
        try:
            super()._delete_tree(path)
        finally:
            self._forget_tree(path)

    def _open_atomic(self, path: str, *, exclusive: bool, durable: bool) -> Writer:
        writer = super()._open_atomic(path, exclusive=exclusive, durable=durable)
        return _ForgettingWriter(writer, self, path)

    def _read_file(self, path: str) -> bytes:
        if self._block_size:
            with contextlib.suppress(AbortedError):
                return FileSystem._read_file(self, path)
        return self._inner._read_file(path)


class _CachingReader:
    """Opens the file itself only when a block is missing."""

    def __init__(self, fs: CachingFileSystem, path: str) -> None:
        self._fs = fs
        self._path = path
        self._reader: Reader | None = None
        self._opening = threading.Lock()
        self._has_answered = False
        self._edition = fs._editions.lookup_or_compute(_key(path), lambda _: self._open())

    def _open(self) -> _Edition:
        inner = self._fs._inner
        reader = inner.open_read(self._path)
        try:
            version: object
            if isinstance(reader, ObjectReader):
                version = reader.version
            else:
                version = inner.stat(self._path), inner._identity(self._path)
            edition = _Edition(reader.size(), version)
        except BaseException:
            reader.close()
            raise
        self._reader = reader
        return edition

    def _fetch(self, key: tuple[_Edition, int]) -> bytes:
        edition, start = key
        with self._opening:
            if self._reader is None and (current := self._open()).version != edition.version:
                self._fs._forget(self._path)
                if self._has_answered:
                    self.close()
                else:
                    self._edition = current
            if self._reader is None or edition is not self._edition:
                raise AbortedError("The file has changed since it was cached", filename=self._path)
            reader = self._reader
        return reader.read(start, self._fs._block_size)

    def read(self, offset: int, n: int) -> bytes:
        edition, size = self._edition, self._fs._block_size
        end = min(offset + n, edition.length)
        pieces = []
        try:
            for start in range(offset - offset % size, end if offset < end else 0, size):
                block = self._fs._blocks.lookup_or_compute((edition, start), self._fetch)
                pieces.append(block[max(offset - start, 0) : end - start])
        except AbortedError:
            if edition is self._edition:
                raise
            return self.read(offset, n)  # Nothing of the old edition has been handed out.
        self._has_answered = True
        return b"".join(pieces)

    def size(self) -> int:
        self._has_answered = True
        return self._edition.length

    def close(self) -> None:
        reader, self._reader = self._reader, None
        if reader is not None:
            reader.close()


class _ForgettingWriter:
    def __init__(self, writer: Writer, fs: CachingFileSystem, path: str) -> None:
        self._writer = writer
        self._change = fs._change
        self._path = path
        self.staged = writer.staged

    def write(self, data: bytes | memoryview) -> None:
        self._change(lambda: self._writer.write(data), self._path)

    def tell(self) -> int:
        return self._writer.tell()

    def sync(self) -> None:
        self._change(self._writer.sync, self._path)

    def close(self) -> None:
        self._change(self._writer.close, self._path)

    def abort(self) -> None:
        self._writer.abort()
