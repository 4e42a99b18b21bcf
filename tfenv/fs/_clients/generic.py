"""Any other fsspec filesystem, through only those calls that take names literally."""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import posixpath
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from datetime import datetime
from typing import Any, TypeVar

import fsspec

from tfenv import _cancellation
from tfenv.clock import signed_nanos
from tfenv.errors import OpError, UnimplementedError, from_errno
from tfenv.fs._clients.client import PerProcess, translating
from tfenv.fs._interface import ABSENT, Progress
from tfenv.fs._log import logged_request
from tfenv.fs._objects.store import (
    Attributes,
    Condition,
    Expect,
    Object,
    Page,
    Store,
    conflict,
    failures_of,
)
from tfenv.fs._ops.atomic import temporary_name
from tfenv.fs._ops.copies import CHUNK_BYTES
from tfenv.fs._ops.finalizers import holding_up_requests
from tfenv.fs._retrier import TRANSIENT, Retrier
from tfenv.fs._types import FsInfo

T = TypeVar("T")

_TIME_KEYS = ("mtime", "LastModified", "last_modified", "updated", "modified")
_TAG_KEYS = ("ETag", "etag", "generation")
_VERSION_KEYS = (*_TAG_KEYS, "size", "ino", "modify", "created", *_TIME_KEYS)


def _innermost(fs: Any) -> Any:
    while isinstance(getattr(fs, "fs", None), fsspec.AbstractFileSystem):
        fs = fs.fs
    return fs


def _reconnected(fs: Any) -> Any:
    options = {
        key: _reconnected(value) if isinstance(value, fsspec.AbstractFileSystem) else value
        for key, value in fs.storage_options.items()
    }
    args = [
        _reconnected(a) if isinstance(a, fsspec.AbstractFileSystem) else a for a in fs.storage_args
    ]
    return type(fs)(*args, **{**options, "skip_instance_cache": True})


class _Connection:
    """A filesystem, as one process uses it."""

    def __init__(self, fs: Any, first_pid: int) -> None:
        inner = _innermost(fs)
        self._fs = fs
        self._has_one_socket = hasattr(inner, "host") and not inner.async_impl
        self._is_stale = (inner.async_impl or self._has_one_socket) and os.getpid() != first_pid
        self._exclusion = contextlib.nullcontext() if inner.async_impl else threading.RLock()

    @contextlib.contextmanager
    def lend(self) -> Iterator[Any]:
        _cancellation.check()
        with self._exclusion, holding_up_requests():
            try:
                with translating():
                    if self._is_stale:
                        self._fs, self._is_stale = _reconnected(self._fs), False
                    _innermost(self._fs).invalidate_cache()
                    yield self._fs
            except (*TRANSIENT, KeyboardInterrupt):
                self._is_stale |= self._has_one_socket
                raise


def _describe(name: str, info: Mapping[str, Any]) -> Object:
    if info["type"] == "directory" and not info.get("islink"):
        return Object(name + "/", 0, 0, None)
    time = next((info[key] for key in _TIME_KEYS if key in info), 0)
    seconds = time.timestamp() if isinstance(time, datetime) else time
    mtime_nsec = signed_nanos(seconds) if isinstance(seconds, int | float) else 0
    version = [info.get(key) for key in _VERSION_KEYS]
    return Object(name, int(info.get("size") or 0), mtime_nsec, version)


class GenericStore(Store):
    """Works whether directories are real or not. Conditions are checked, but not race-free."""

    keeps_times = False

    def __init__(self, fs: Any, scheme: str, retrier: Retrier) -> None:
        self.own_retrier: Retrier = retrier
        self._connection = PerProcess(functools.partial(_Connection, fs, os.getpid()))
        self._scheme = scheme
        self._root = str(fs.root_marker)
        inner = _innermost(fs)
        self.has_buckets = bool(fs is inner and fs.async_impl and not fs.root_marker)
        # fsspec's default `mv` expands globs, so only a filesystem's own is used.
        self._has_rename = type(inner).mv is not fsspec.AbstractFileSystem.mv
        self._renames_trees = self._has_rename and not inner.async_impl
        has_copy = inner.async_impl or type(inner).cp_file is not fsspec.AbstractFileSystem.cp_file
        self._can_publish = self._has_rename or has_copy

    def _fs(self) -> contextlib.AbstractContextManager[Any]:
        return self._connection.get().lend()

    def _run(self, operation: str, name: str, request: Callable[[Any], T]) -> T:
        def attempt() -> T:
            with self._fs() as fs, logged_request(operation, f"{self._scheme}://{name}") as entry:
                result = request(fs)
                entry.byte_count = len(result) if isinstance(result, bytes) else 0
                return result

        return self.own_retrier.current().call(attempt)

    def _info(self, name: str) -> Any:
        try:
            return self._run("info", name, lambda fs: fs.info(self._root + name))
        except ABSENT:
            return None

    def head(self, name: str) -> Object:
        info = self._info(name)
        if info is None or info["type"] == "directory":
            raise from_errno(errno.ENOENT)
        return _describe(name, info)

    @property
    def may_have_links(self) -> bool:
        return not self.has_buckets

    def is_link(self, name: str) -> bool:
        return bool((self._info(name) or {}).get("islink"))

    def page(self, prefix: str, *, recursive: bool, limit: int | None, token: object) -> Page:
        """Give one directory as a page. The token holds the directories that are still to come."""
        found, pending = [], [*token] if isinstance(token, tuple) else [prefix]
        if token is None:
            if not self._is_directory(prefix):
                return Page([])
            found.append(Object(prefix, 0, 0, None))
            if limit == 1:
                return Page(found)
        children = self._children(pending.pop())
        pending += [child.name for child in children if recursive and child.is_directory]
        return Page(found + children, tuple(pending) or None)

    def _is_directory(self, prefix: str) -> bool:
        info = self._info(prefix[:-1]) if prefix else {"type": "directory"}
        if info is None and self.has_buckets:
            bucket = prefix.partition("/")[0]
            self._run("info", bucket, lambda fs: fs.info(bucket))
        return info is not None and info["type"] == "directory"

    def _children(self, prefix: str) -> list[Object]:
        path = self._root + prefix[:-1]
        entries = self._run("ls", prefix, lambda fs: fs.ls(path, detail=True))
        return [
            _describe(prefix + posixpath.basename(entry["name"].rstrip("/")), entry)
            for entry in entries
            if entry["name"].strip("/") != path.strip("/")
        ]

    def read(self, found: Object, start: int, end: int) -> bytes:
        data = self._run(
            "cat_file",
            found.name,
            lambda fs: fs.cat_file(self._root + found.name, start=start, end=end),
        )
        self._check(found.name, found)
        return bytes(data)

    def read_all(self, name: str) -> bytes:
        self.head(name)  # Some filesystems would read a directory as an empty file.
        return bytes(self._run("cat_file", name, lambda fs: fs.cat_file(self._root + name)))

    def upload(self, name: str, condition: Condition, attributes: Attributes) -> _SpooledUpload:
        if not self._can_publish:
            raise UnimplementedError("A write needs a filesystem that can move or copy a file")
        return _SpooledUpload(functools.partial(self._publish, name, condition))

    def send_content(self, source: Object, upload: Any, progress: Progress) -> None:
        upload.source = source.name
        super().send_content(source, upload, progress)

    def move(self, old: str, new: str) -> bool:
        # A link or letter case can give a file both names, and a copy and delete would lose it.
        if self._renames_trees:
            self._make_dirs(posixpath.dirname(new))
            with self._fs() as fs:
                if (self._info(new) or {}).get("type") == "directory":
                    fs.rmdir(self._root + new)  # `mv` would move into this empty directory.
                fs.mv(self._root + old, self._root + new)
        return self._renames_trees

    def copy_many(self, moves: list[tuple[Object, str]]) -> None:
        # A listing may give other fields than `info` does, so each version is read again.
        super().copy_many(
            [(old if old.name.endswith("/") else self.head(old.name), new) for old, new in moves]
        )

    def delete(self, names: list[str], versions: Mapping[str, Object]) -> dict[str, OpError]:
        def delete_one(name: str) -> None:
            self._run("delete", name, functools.partial(self._delete_one, name))

        return failures_of(names, (functools.partial(delete_one, name) for name in names))

    def describe(self) -> FsInfo:
        return FsInfo(type=self._scheme)

    def version_text(self, found: Object) -> str | None:
        fields: Any = found.version
        return next((str(tag).strip('"') for tag in fields[: len(_TAG_KEYS)] if tag), None)

    def _delete_one(self, name: str, fs: Any) -> None:
        if not name.endswith("/"):
            fs.rm_file(self._root + name)
            return
        fs.rmdir(self._root + name[:-1])
        if self._info(name[:-1]) is not None:  # Where `rmdir` does nothing, there is a marker.
            fs.rm_file(self._root + name)

    def _check(self, name: str, condition: Condition) -> None:
        if condition is not Expect.ANYTHING:
            info = self._info(name)
            expected = None if condition is Expect.NOTHING else condition.version
            if (info and _describe(name, info).version) != expected:
                raise conflict(condition)

    def _make_dirs(self, name: str) -> None:
        if name and self._info(name) is None:
            self._run("makedirs", name, lambda fs: fs.makedirs(self._root + name, exist_ok=True))

    def _publish(self, name: str, condition: Condition, content: Any, source: str) -> Object:
        directory = posixpath.dirname(name)
        self._make_dirs(directory)
        if name.endswith("/"):
            if self._info(directory) is None:
                self._run("pipe_file", name, lambda fs: fs.pipe_file(self._root + name, b""))
            return Object(name, 0, 0, None)
        sibling = self._root + posixpath.join(directory, temporary_name())

        def fill(fs: Any) -> None:
            content.seek(0)
            with fs.open(sibling, "wb") as file:
                shutil.copyfileobj(content, file, CHUNK_BYTES)

        try:
            self._run("write", name, fill)
            self._check(name, condition)
            # A file that is replaced keeps its permissions, and a new copy gets its source's.
            mode = (self._info(name) or (source and self._info(source)) or {}).get("mode")
            with self._fs() as fs:
                if isinstance(mode, int) and hasattr(fs, "chmod"):
                    fs.chmod(sibling, mode & 0o777)
                (fs.mv if self._has_rename else fs.cp_file)(sibling, self._root + name)
        finally:
            with contextlib.suppress(OpError), _cancellation.shielded(), self._fs() as fs:
                fs.rm_file(sibling)
        return self.head(name)


class _SpooledUpload:
    """An `Upload` that waits in a local temporary file, since any fsspec writer may publish."""

    def __init__(self, publish: Callable[[Any, str], Object]) -> None:
        self.source = ""  # A copy sets this to the name of its source.
        self._publish = publish
        self._spool = tempfile.SpooledTemporaryFile(CHUNK_BYTES)  # noqa: SIM115

    def write(self, data: bytes | memoryview) -> None:
        with translating():
            self._spool.write(data)
            self._spool.flush()  # A forked child would write the buffer again as it exits.

    def commit(self) -> Object:
        with translating(), self._spool:
            return self._publish(self._spool, self.source)

    def abort(self) -> None:
        with contextlib.suppress(OSError):
            self._spool.close()
