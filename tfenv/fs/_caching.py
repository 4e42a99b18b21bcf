"""`CachingFileSystem`."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar, final

from tfenv._checks import whole_number
from tfenv._fork import freed_in_child
from tfenv.cache import ExpiringLRUCache
from tfenv.clock import Clock, Duration, default_slot
from tfenv.errors import AbortedError, NotFoundError
from tfenv.fs import _paths
from tfenv.fs._file_info import FileInfo
from tfenv.fs._forwarding import Interceptor
from tfenv.fs._interface import FileStatistics, FileSystem, Reader
from tfenv.fs._ops import copies, ranges
from tfenv.fs._ops.times import is_settled

T = TypeVar("T")

_CHANGES_TREES = ("rename_file", "try_delete_tree")
_CHANGES_FILES = ("open_write", "write", "truncate", "sync", "close", "lock", "delete_file")
_CHANGES = (
    *(*_CHANGES_TREES, *_CHANGES_FILES, "set_times"),
    *("try_open_atomic", "try_open_update", "try_copy", "try_delete_version"),
)


class _Spellings:
    """Stands for all the spellings of one tidied path, until a change is made under any of them.

    They may name different files, as `link/../f` and `f` do, so each is cached by itself.
    """

    def __init__(self, tidied: str) -> None:
        self.tidied = tidied
        self.paths: set[str] = set()


_Key = tuple[_Spellings, str]


def _tidied(path: str) -> str:
    prefix, rest = _paths.split_scheme(path)
    return os.path.normpath("/" + rest.lstrip("/")) if prefix else os.path.abspath(rest)


class _CachedFile:
    """One version of a file. Its blocks are cached under it, so they go out of use with it."""

    def __init__(self, length: int, version: object) -> None:
        self.length = length
        self.version = version


@final
class CachingFileSystem(Interceptor):
    """Remembers files' statistics and blocks for `max_age` seconds on `clock`.

    It holds up to `max_entries` files (0 for no limit) and `max_bytes` of blocks (0 for no block
    cache). A change made through it shows at once, and one made elsewhere or under another name of
    a linked file within `max_age`. A pickled copy starts empty.

    - Listings, directories, absence and `file_info` are never cached, and a read is never older
      than a version that they gave. So `if_version` is safe through a cache.
    - Each spelling of a path is cached by itself, since `link/../f` and `f`, or `?id=a//b` and
      `?id=a/b`, may be different files.
    - Old and new blocks are never mixed: a reader that finds the file replaced behind its cached
      blocks raises `AbortedError`. A file with no version, as on SFTP, is cached only once its time
      is two seconds old.
    """

    __module__ = "tfenv.fs"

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
        block_size = whole_number(block_size, "block_size", at_least=1)
        max_bytes = whole_number(max_bytes, "max_bytes", at_least=0)
        self._settings: dict[str, Any] = {
            "max_age": max_age,
            "max_entries": max_entries,
            "block_size": block_size,
            "max_bytes": max_bytes,
            "clock": clock,
        }
        # This is a guess until a reader has been opened.
        self._readers_are_pinned = fs.capabilities.stages_writes
        self._block_size = min(block_size, max_bytes)
        # Cache keys hold these values, so a lookup that races a change stores under a dead key.
        self._spellings = weakref.WeakValueDictionary[str, _Spellings]()
        self._stats = ExpiringLRUCache[_Key, FileStatistics](max_age, max_entries, clock=clock)
        self._files = ExpiringLRUCache[_Key, _CachedFile](max_age, max_entries, clock=clock)
        self._blocks = ExpiringLRUCache[tuple[_CachedFile, int], bytes](
            max_age, clock=clock, max_size=max_bytes or 1, size_of=len
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(CachingFileSystem, **self._settings), (self._inner,)

    def _key(self, path: str) -> _Key:
        tidied = _tidied(path)
        spellings = self._spellings.setdefault(tidied, _Spellings(tidied))
        is_relative = not os.path.isabs(path) and not _paths.scheme_of(path)
        spellings.paths.add(path := os.path.join(os.getcwd(), path) if is_relative else path)
        return spellings, path

    def _forget(self, path: str, *, and_below: bool = False) -> None:
        tidied = _tidied(path)
        # `valuerefs` copies the values in one step, so it is safe while other threads add some.
        others = [reference() for reference in self._spellings.valuerefs()] if and_below else []
        below = [each.tidied for each in others if each and each.tidied.startswith(tidied + "/")]
        for name in [tidied, *below]:
            if spellings := self._spellings.pop(name, None):
                for key in [(spellings, each) for each in list(spellings.paths)]:
                    self._stats.delete(key)
                    self._files.delete(key)

    def _forward(self, method: str, call: Callable[[], T], *paths: str) -> T:
        try:
            return call()
        finally:
            for path in paths if method in _CHANGES else ():
                self._forget(path, and_below=method in _CHANGES_TREES)

    def stat(self, path: str) -> FileStatistics:
        key = self._key(path)
        found = self._stats.lookup_or_compute(key, lambda _: self._inner.stat(path))
        if found.is_directory:  # A prefix comes and goes with the files below it.
            self._stats.delete(key)
        return found

    def file_info(self, path: str) -> FileInfo:
        info = self._inner.file_info(path)
        self._forget_other_versions(info)
        return info

    def try_info_of_directory(self, path: str) -> FileInfo | None:
        if info := self._inner.try_info_of_directory(path):
            self._forget_other_versions(info)
        return info

    def try_open_listed(self, info: FileInfo) -> Reader | None:
        return None if self._block_size else self._inner.try_open_listed(info)

    def try_list_page(self, top: str, after: object) -> tuple[list[FileInfo], object] | None:
        page = self._inner.try_list_page(top, after)
        for info in page[0] if page else ():
            self._forget_other_versions(info)
        return page

    def _forget_other_versions(self, info: FileInfo) -> None:
        # A caller who has seen a version must not read an older one, and then write `if_version`.
        if _tidied(info.path) in self._spellings:
            cached = self._files.lookup(self._key(info.path))
            if cached is None or cached.version != info.version:
                self._forget(info.path)

    def _version(self, path: str) -> object:
        """Return what differs after any write call, or None while nothing is sure to."""
        info = self._inner.file_info(path)
        now = (self._settings["clock"] or default_slot.clock).now_nanos()
        if info.version or not is_settled(info.mtime_nsec, now):
            return info.version
        return info.length, info.mtime_nsec, self._inner.file_identity(path)

    def open_read(self, path: str) -> Reader:
        if not self._block_size:
            return self._inner.open_read(path)
        return _CachingReader(self, path)

    def try_read(self, path: str) -> bytes:
        if self._block_size:
            with contextlib.suppress(AbortedError):
                return copies.read_through_reader(self, path)
        return copies.read_file(self._inner, path)

    def try_read_range(self, path: str, offset: int, length: int | None) -> bytes | None:
        if self._block_size:
            with (
                contextlib.suppress(AbortedError),
                contextlib.closing(self.open_read(path)) as file,
            ):
                return file.read(offset, sys.maxsize if length is None else length)
        return ranges.read_range(self._inner, path, offset, length)


class _CachingReader:
    """Opens the file itself only when a block is missing."""

    def __init__(self, fs: CachingFileSystem, path: str) -> None:
        self._fs = fs
        self._path = path
        self._reader: Reader | None = None
        self._opening = freed_in_child(threading.Lock())
        self._has_answered = False
        key = fs._key(path)
        self._file = fs._files.lookup_or_compute(key, lambda _: self._open())
        if self._file.version is None:  # Nobody could tell these blocks from another version's.
            fs._files.delete(key)
            self._file = self._file if self._reader else self._open()

    def _open(self) -> _CachedFile:
        fs = self._fs
        before = None if fs._readers_are_pinned else fs._version(self._path)
        reader = fs._inner.open_read(self._path)
        try:
            version = getattr(reader, "pinned_version", None)
            fs._readers_are_pinned = version is not None
            # Only a version that was there both before and after is the one that was opened.
            with contextlib.suppress(NotFoundError):
                version = version or (before if before == fs._version(self._path) else None)
            file = _CachedFile(reader.size(), version)
        except BaseException:
            reader.close()
            raise
        self._reader = reader
        return file

    def _fetch(self, key: tuple[_CachedFile, int]) -> bytes:
        file, start = key
        with self._opening:
            if self._reader is None and (current := self._open()).version != file.version:
                self._fs._forget(self._path)
                if self._has_answered:
                    self.close()
                else:
                    self._file = current
            if self._reader is None or file is not self._file:
                raise AbortedError("The file has changed since it was cached", filename=self._path)
            reader = self._reader
        return reader.read(start, self._fs._block_size)

    def read(self, offset: int, n: int) -> bytes:
        file, size = self._file, self._fs._block_size
        end = min(offset + n, file.length)
        pieces = []
        try:
            for start in range(offset - offset % size, end if offset < end else 0, size):
                block = self._fs._blocks.lookup_or_compute((file, start), self._fetch)
                pieces.append(block[max(offset - start, 0) : end - start])
        except AbortedError:
            if file is self._file:
                raise
            return self.read(offset, n)  # The caller has seen nothing of the old version.
        self._has_answered = True
        return b"".join(pieces)

    def size(self) -> int:
        self._has_answered = True
        return self._file.length

    def close(self) -> None:
        reader, self._reader = self._reader, None
        if reader is not None:
            reader.close()
