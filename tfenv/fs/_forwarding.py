"""The base of wrappers: a `FileSystem` that passes every call to another."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, TypeVar

from tfenv.errors import InvalidArgumentError, PermissionDeniedError, UnimplementedError
from tfenv.fs._interface import ABSENT, FileSystem, editor_of, passing
from tfenv.fs._ops import atomic, copies

if TYPE_CHECKING:
    from tfenv.fs._file_info import FileInfo
    from tfenv.fs._interface import (
        Capabilities,
        Details,
        DirEntry,
        Editor,
        FileStatistics,
        Progress,
        Reader,
        UpdateMode,
        WriteMode,
        Writer,
    )
    from tfenv.fs._types import FsInfo
    from tfenv.fs._write_options import WriteOptions

T = TypeVar("T")

# `Env` uses these primitives to replace a file by its sibling, and to delete a tree.
_SIBLING_USES = ("stat", "read_link", "permissions", "rename_file", "sync_dir", "delete_file")
_DELETION_USES = ("stat", "read_link", "list_dir", "delete_file", "delete_dir")
_VERSION_USES = ("file_info", "describe", "lock")
_LISTING_USES = ("list_dir", "stat", "file_info")


class ForwardingFileSystem(FileSystem):
    """Passes every call to `fs`. Subclass it, override some methods, and call `super()` in them.

    An overridden primitive sees every use of it, because each shortcut that would go round it
    declines. The other shortcuts, the guard against deleting a root, and the retries of `fs` are
    all kept. To keep a shortcut in spite of an override, store `fs` in your `__init__`, override
    the shortcut too, and call it on `fs`. This is what each override gives up:

    - `open_read`: download links, reading a file or a range in one request, mapping it, and copying
      on the server or in the kernel.
    - `open_write`: upload links, and copying on the server or in the kernel.
    - Either of those: changing a file in place in the `+` modes, which then use a temporary file.
    - `stat`, `read_link`, `list_dir`, `delete_file` or `delete_dir`: deleting a tree in batches.
    - `stat`, `file_info` or `delete_file`: deleting a moved file on a condition, which becomes a
      look and then a deletion.
    - `stat`, `file_info` or `list_dir`: listing a tree by pages, and so seeing keys such as `d//x`.
    - `list_dir`: reading ahead in a walk.
    - `stat`, `read_link`, `permissions`, `rename_file`, `sync_dir` or `delete_file`: copying in the
      kernel. A store still copies on the server.

    A few wrappers need more care:

    - `lock` creates its file, so a read-only guard overrides that too.
    - If some of your writers are not `staged` while those of `fs` are, say so in `capabilities`.
    - On a disk, a wrapper that overrides a step of an atomic write gets a relative path as it was
      given, so the working directory must not change before the write is closed. On the fake,
      faults then match the temporary file's name, and can stop its removal.
    - If a wrapper overrides anything, a `RetryingFileSystem` above it checks the source before each
      rename, which is one more request.
    """

    __module__ = "tfenv.fs"

    def __init__(self, fs: FileSystem) -> None:
        if not isinstance(fs, FileSystem):
            raise InvalidArgumentError(
                f"Expected a tfenv.fs.FileSystem, such as env.get_file_system('s3'),"
                f" not {type(fs).__name__}"
            )
        self._inner = fs

    @property
    def capabilities(self) -> Capabilities:
        return self._inner.capabilities

    def _forward(self, method: str, call: Callable[[], T], *paths: str) -> T:
        """Make one `call` on the inner filesystem. A change lists its destination first."""
        return call()

    def open_read(self, path: str) -> Reader:
        return self._forward("open_read", lambda: self._inner.open_read(path), path)

    def open_write(
        self,
        path: str,
        mode: WriteMode,
        *,
        permissions: int | None = None,
        options: WriteOptions | None = None,
    ) -> Writer:
        more = passing(options, self._inner.open_write, path)
        call = functools.partial(
            self._inner.open_write, path, mode, permissions=permissions, **more
        )
        return self._forward("open_write", call, path)

    def stat(self, path: str) -> FileStatistics:
        return self._forward("stat", lambda: self._inner.stat(path), path)

    def list_dir(self, path: str) -> list[DirEntry]:
        return self._forward("list_dir", lambda: self._inner.list_dir(path), path)

    def create_dir(self, path: str) -> None:
        self._forward("create_dir", lambda: self._inner.create_dir(path), path)

    def delete_dir(self, path: str) -> None:
        self._forward("delete_dir", lambda: self._inner.delete_dir(path), path)

    def delete_file(self, path: str) -> None:
        self._forward("delete_file", lambda: self._inner.delete_file(path), path)

    def rename_file(self, src: str, dst: str, *, overwrite: bool) -> None:
        call = functools.partial(self._inner.rename_file, src, dst, overwrite=overwrite)
        self._forward("rename_file", call, dst, src)

    def sync_dir(self, path: str) -> None:
        self._forward("sync_dir", lambda: self._inner.sync_dir(path), path)

    def describe(self, path: str) -> FsInfo:
        return self._forward("describe", lambda: self._inner.describe(path), path)

    def lock(self, path: str, *, blocking: bool) -> Callable[[], None] | None:
        return self._forward("lock", lambda: self._inner.lock(path, blocking=blocking), path)

    def signed_url(self, path: str, *, method: str, expires: int, content_type: str | None) -> str:
        if overrides(self, passed := "open_read" if method == "GET" else "open_write"):
            raise UnimplementedError(
                f"A link would go round {type(self).__name__}.{passed}; to allow that, override"
                " signed_url too, and call it on the inner filesystem",
                filename=path,
            )
        call = functools.partial(
            self._inner.signed_url, path, method=method, expires=expires, content_type=content_type
        )
        return self._forward("signed_url", call, path)

    def read_link(self, path: str) -> str | None:
        return self._forward("read_link", lambda: self._inner.read_link(path), path)

    def permissions(self, path: str) -> int | None:
        return self._forward("permissions", lambda: self._inner.permissions(path), path)

    def set_times(self, path: str, mtime_nsec: int) -> None:
        self._forward("set_times", lambda: self._inner.set_times(path, mtime_nsec), path)

    def file_info(self, path: str) -> FileInfo:
        if not overrides(self, "stat"):
            return self._forward("file_info", lambda: self._inner.file_info(path), path)
        # A subclass may show another length, or another file, whose version this would not be.
        inner = self._inner_info(path)
        shown = super().file_info(path)
        if inner is None:
            return shown
        is_same_file = (inner.mtime_nsec or None) == shown.mtime_nsec
        # If the file changed between the two calls, its old version is harmless: no write meets it.
        if is_same_file or self._inner_info(path) != inner:
            return dataclasses.replace(inner, length=shown.length, is_directory=shown.is_directory)
        return shown

    def _inner_info(self, path: str) -> FileInfo | None:
        try:
            return self._inner.file_info(path)
        except (*ABSENT, InvalidArgumentError, PermissionDeniedError):
            return None

    def is_root(self, path: str) -> bool:
        # A subclass may show other directories than the inner ones, so either may say yes.
        return self._forward("is_root", lambda: self._inner.is_root(path), path) or (
            overrides(self, "stat", "read_link", "describe") and super().is_root(path)
        )

    def file_identity(self, path: str) -> Hashable:
        try:
            return self._forward("file_identity", lambda: self._inner.file_identity(path), path)
        except ABSENT:  # A subclass may show files that the inner filesystem does not have.
            return super().file_identity(path)

    def try_read(self, path: str) -> bytes | None:
        if overrides(self, "open_read"):
            return None
        return self._forward("try_read", lambda: copies.read_file(self._inner, path), path)

    def try_read_range(self, path: str, offset: int, length: int | None) -> bytes | None:
        if overrides(self, "open_read", "try_read"):
            return None
        call = functools.partial(self._inner.try_read_range, path, offset, length)
        return self._forward("try_read_range", call, path)

    def try_map(self, path: str) -> memoryview | None:
        if overrides(self, "open_read", "try_read"):
            return None
        return self._forward("try_map", lambda: self._inner.try_map(path), path)

    def try_open_atomic(
        self,
        path: str,
        mode: WriteMode,
        *,
        durable: bool,
        permissions: int | None,
        options: WriteOptions | None = None,
    ) -> Writer | None:
        is_conditional = options is not None and options.if_version is not None
        if _overrides_writing(self, *(_VERSION_USES if is_conditional else ())):
            return None
        call = functools.partial(
            atomic.open_atomic,
            self._inner,
            path,
            mode,
            durable=durable,
            permissions=permissions,
            options=options,
        )
        return self._forward("try_open_atomic", call, path)

    def try_open_update(self, path: str, mode: UpdateMode) -> Writer | None:
        if overrides(self, "open_read", "open_write"):
            return None
        call = functools.partial(self._inner.try_open_update, path, mode)
        return self._forward("try_open_update", call, path)

    def try_copy(
        self,
        src: str,
        dst: str,
        *,
        overwrite: bool,
        progress: Progress | None,
        options: WriteOptions | None = None,
    ) -> bool:
        if overrides(self, "open_read", "try_open_atomic") or _overrides_writing(self):
            return False
        more = passing(options, self._inner.try_copy, dst)
        call = functools.partial(self._inner.try_copy, overwrite=overwrite, progress=progress)
        return self._forward("try_copy", lambda: call(src, dst, **more), dst)

    def try_delete_version(self, path: str, version: str) -> bool:
        if overrides(self, "stat", "file_info", "delete_file"):
            return False
        call = functools.partial(self._inner.try_delete_version, path, version)
        return self._forward("try_delete_version", call, path)

    def try_delete_tree(self, path: str) -> bool:
        if overrides(self, *_DELETION_USES):
            return False
        return self._forward("try_delete_tree", lambda: self._inner.try_delete_tree(path), path)

    def try_list_page(self, top: str, after: object) -> tuple[list[FileInfo], object] | None:
        if overrides(self, *_LISTING_USES):
            return None
        return self._forward("try_list_page", lambda: self._inner.try_list_page(top, after), top)

    def try_list_details(self, path: str) -> Details | None:
        if overrides(self, "stat", "file_info"):
            return None
        details = self._forward(
            "try_list_details", lambda: self._inner.try_list_details(path), path
        )
        if details is None or not overrides(self, "list_dir"):
            return details
        # A second listing costs less than a request for each entry.
        return {entry: details.get(entry) for entry in self.list_dir(path)}

    def try_open_listed(self, info: FileInfo) -> Reader | None:
        return None if overrides(self, "open_read") else self._inner.try_open_listed(info)

    def try_info_of_directory(self, path: str) -> FileInfo | None:
        if overrides(self, "stat", "file_info"):
            return None
        call = functools.partial(self._inner.try_info_of_directory, path)
        return self._forward("try_info_of_directory", call, path)

    def try_lister(self) -> Callable[[str], list[DirEntry]] | None:
        if overrides(self, "list_dir") or (lister := self._inner.try_lister()) is None:
            return None
        return lambda path: self._forward("list_dir", lambda: lister(path), path)


def backend_of(fs: FileSystem, *methods: str) -> FileSystem:
    """Return what is inside the forwarding wrappers, or the first that overrides one of these."""
    while isinstance(fs, ForwardingFileSystem) and not (methods and overrides(fs, *methods)):
        fs = fs._inner
    return fs


def overrides(fs: ForwardingFileSystem, *methods: str) -> bool:
    """Say whether a user's subclass, or a mock on the instance, replaces one of these methods."""
    return not isinstance(fs, Interceptor) and any(
        getattr(getattr(fs, name), "__func__", None) is not vars(ForwardingFileSystem)[name]
        for name in methods
    )


def _overrides_writing(fs: ForwardingFileSystem, *more_steps: str) -> bool:
    overrides_a_step = overrides(fs, *_SIBLING_USES, *more_steps)
    return overrides(fs, "open_write") or (overrides_a_step and not fs.capabilities.stages_writes)


class Interceptor(ForwardingFileSystem):
    """The base of tfenv's own wrappers, which do their work in `_forward`.

    It sees the shortcuts and the calls of open files too, so no shortcut needs to decline.
    """

    def open_read(self, path: str) -> Reader:
        return InterceptedReader(super().open_read(path), self, path)

    def open_write(
        self,
        path: str,
        mode: WriteMode,
        *,
        permissions: int | None = None,
        options: WriteOptions | None = None,
    ) -> Writer:
        writer = super().open_write(path, mode, permissions=permissions, options=options)
        return self._intercepted(writer, path)

    def try_open_atomic(
        self,
        path: str,
        mode: WriteMode,
        *,
        durable: bool,
        permissions: int | None,
        options: WriteOptions | None = None,
    ) -> Writer | None:
        writer = super().try_open_atomic(
            path, mode, durable=durable, permissions=permissions, options=options
        )
        return None if writer is None else self._intercepted(writer, path)

    def try_open_update(self, path: str, mode: UpdateMode) -> Writer | None:
        writer = super().try_open_update(path, mode)
        return None if writer is None else self._intercepted(writer, path)

    def try_open_listed(self, info: FileInfo) -> Reader | None:
        reader = super().try_open_listed(info)
        return None if reader is None else InterceptedReader(reader, self, info.path)

    def _intercepted(self, writer: Writer, path: str) -> Writer:
        return InterceptedWriter(writer, self, path)


class InterceptedReader:
    def __init__(self, inner: Reader, fs: Interceptor, path: str) -> None:
        self._inner, self._fs, self._path = inner, fs, path
        self.pinned_version = getattr(inner, "pinned_version", None)
        self.pinned_info = getattr(inner, "pinned_info", None)

    def read(self, offset: int, n: int) -> bytes:
        return self._fs._forward("read", lambda: self._inner.read(offset, n), self._path)

    def size(self) -> int:
        return self._fs._forward("size", self._inner.size, self._path)

    def close(self) -> None:
        self._fs._forward("close_reader", self._inner.close, self._path)


class InterceptedWriter:
    def __init__(self, inner: Writer, fs: Interceptor, path: str) -> None:
        self._inner, self._fs, self._path = inner, fs, path
        self.staged = inner.staged

    def write(self, data: bytes | memoryview) -> None:
        self._fs._forward("write", lambda: self._inner.write(data), self._path)

    def tell(self) -> int:
        return self._inner.tell()

    def sync(self) -> None:
        self._fs._forward("sync", self._inner.sync, self._path)

    def close(self) -> None:
        self._fs._forward("close", self._inner.close, self._path)

    def abort(self) -> None:
        self._fs._forward("abort", self._inner.abort, self._path)

    @property
    def published_version(self) -> str | None:
        return getattr(self._inner, "published_version", None)

    @property
    def editor(self) -> Editor | None:
        inner = editor_of(self._inner)
        return None if inner is None else _InterceptedEditor(inner, self._fs, self._path)


class _InterceptedEditor:
    def __init__(self, inner: Editor, fs: Interceptor, path: str) -> None:
        self._inner, self._fs, self._path = inner, fs, path
        self.can_read, self.seek, self.size = inner.can_read, inner.seek, inner.size

    def truncate(self, length: int) -> None:
        self._fs._forward("truncate", lambda: self._inner.truncate(length), self._path)

    def read(self, offset: int, n: int) -> bytes:
        return self._fs._forward("read_back", lambda: self._inner.read(offset, n), self._path)
