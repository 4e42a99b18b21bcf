"""The file rules of object stores, written once for S3, GCS, memory and the fake."""

from __future__ import annotations

import contextlib
import errno
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING

from tfenv.errors import (
    InvalidArgumentError,
    NotFoundError,
    OpError,
    PermissionDeniedError,
    about,
    from_errno,
    naming,
)
from tfenv.fs import _paths
from tfenv.fs._interface import DirEntry, FileStatistics, FileSystem, Progress, WriteMode
from tfenv.fs._objects.files import ObjectReader, ObjectWriter
from tfenv.fs._objects.store import Condition, Expect, Object, Store
from tfenv.fs._ops import trees
from tfenv.fs._ops.copies import ignore_progress

if TYPE_CHECKING:
    from tfenv.fs._types import FsInfo


def _prefix(name: str) -> str:
    return name and name + "/"


def _ancestors(name: str) -> list[str]:
    """Return `a/b` and `a` for `a/b/c`."""
    return [name[:end] for end in range(len(name) - 1, 0, -1) if name[end] == "/"]


class ObjectFileSystem(FileSystem):
    """Files and directories over a `Store`. A directory is a prefix in use, or a marker."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def open_read(self, path: str) -> ObjectReader:
        with naming(path):
            return ObjectReader(self._store, self._file(path), path)

    def open_write(
        self, path: str, mode: WriteMode, *, permissions: int | None = None
    ) -> ObjectWriter:
        with naming(path):
            return ObjectWriter(self._store, *self._prepare_write(path, mode), path)

    def stat(self, path: str) -> FileStatistics:
        with naming(path):
            found = self._find(path)
        return FileStatistics(found.length, found.mtime_nsec, _is_directory(found))

    def list_dir(self, path: str) -> list[DirEntry]:
        with naming(path):
            prefix = _prefix(self._name(path))
            listing = self._list(path)
        # Where a file and a directory share a name, the file wins, as it does in `stat`.
        entries: dict[str, bool] = {}
        for found in listing:
            name = found.name[len(prefix) :].rstrip("/")
            if name not in ("", ".", ".."):
                entries[name] = entries.get(name, True) and _is_directory(found)
        return [DirEntry(name, is_directory) for name, is_directory in entries.items()]

    def create_dir(self, path: str) -> None:
        with naming(path):
            name = self._name(path)
            if self._lookup(name):
                raise from_errno(errno.EEXIST)
            self._refuse_file_above(name)
            ObjectWriter(self._store, name + "/", Expect.ANYTHING, path).close()

    def delete_dir(self, path: str) -> None:
        with naming(path):
            marker = _prefix(self._name_below_root(path))
            if any(found.name != marker for found in self._list(path, limit=2)):
                raise from_errno(errno.ENOTEMPTY)
            self.delete_objects([marker])

    def delete_file(self, path: str) -> None:
        with naming(path):
            name = self._name(path)
            self.delete_objects([name if self._store.is_link(name) else self._file(path).name])

    def rename_file(self, src: str, dst: str, *, overwrite: bool) -> None:
        self.begin_rename(src, dst, overwrite=overwrite)()

    def begin_rename(self, src: str, dst: str, *, overwrite: bool) -> Callable[[], None]:
        """Make `dst`, and return the function that completes the rename by deleting `src`."""
        with naming(src):
            old = self._name_below_root(src)
            source = self._find(src)
            is_tree = _is_directory(source) and not self._store.is_link(old)
        with naming(dst):
            new = self._name_below_root(dst)
            target = self._lookup(new)
            if target and not overwrite:
                raise from_errno(errno.EEXIST)
            if new == old:
                return lambda: None
            if is_tree:
                self._refuse_directory_move(old, new, target)
            elif target and _is_directory(target):
                raise from_errno(errno.EISDIR)
            elif dst.endswith("/"):
                raise from_errno(errno.ENOTDIR)
            self._refuse_file_above(new)
            if self._store.move(old, new):
                return lambda: None
            if is_tree:
                moved = self._copy_directory(old, new)
            else:
                condition = Expect.ANYTHING if overwrite else Expect.NOTHING
                self._store.copy(source, new, condition, ignore_progress)
                moved = [old]

        def delete_source() -> None:
            with naming(src):
                self.delete_objects(moved)
                if is_tree:
                    self._delete_hidden_directories(old)

        return delete_source

    def sync_dir(self, path: str) -> None:
        # An object is durable once it is published, so only the path needs checking.
        if not self.stat(path).is_directory:
            raise from_errno(errno.ENOTDIR, path)

    def describe(self, path: str) -> FsInfo:
        return self._store.describe()

    def stages_writes(self) -> bool:
        return True

    def try_read(self, path: str) -> bytes:
        with naming(path):
            name = self._name(path)
            if not path.endswith("/") and not self._is_root_name(name):
                with contextlib.suppress(NotFoundError):
                    return self._store.read_all(name)
            # `_file` raises the error that fits, unless the object has appeared meanwhile.
            return self._store.read_all(self._file(path).name)

    def try_copy(self, src: str, dst: str, *, overwrite: bool, progress: Progress | None) -> bool:
        progress = progress or ignore_progress
        with naming(src):
            source = self._file(src)
        with naming(dst):
            name, condition = self._prepare_write(dst, "w" if overwrite else "x")
            if not source.length:
                progress(0, 0)
            self._store.copy(source, name, condition, progress)
        return True

    def try_delete_tree(self, path: str) -> bool:
        names = self.names_in_tree(path)
        self.finish_deletion(path, names, self._store.delete(names))
        return True

    def names_in_tree(self, path: str) -> list[str]:
        """Name the objects that deleting `path` removes, contents before their markers."""
        with trees.leaving_the_top(), naming(path):
            name = self._name_below_root(path)
            if self._store.is_link(name) or not _is_directory(self._find(path)):
                return [name]
            return _deepest_first(name, self._store.listing(name + "/", recursive=True))

    def finish_deletion(self, path: str, names: list[str], failures: dict[str, OpError]) -> None:
        """Report the `failures` among the `names_in_tree`, or tidy up if there were none."""
        name = names[-1].rstrip("/")
        if failures:
            files = [left for left in failures if not left.endswith("/")]
            directories = {d for left in failures for d in _ancestors(left) if len(d) >= len(name)}
            first = min(files or failures)
            failure = about(failures[first], _paths.split_scheme(path)[0] + first)
            raise trees.incomplete_deletion(failure, len(files), len(directories))
        if names != [name]:
            with naming(path):
                self._delete_hidden_directories(name)

    def file_identity(self, path: str) -> Hashable:
        with naming(path):
            return self._name(path)

    def is_root(self, path: str) -> bool:
        with naming(path):
            return self._is_root_name(self._name(path))

    def _name(self, path: str) -> str:
        parts = [p for p in _paths.split_scheme(path)[1].split("/") if p not in ("", ".")]
        if ".." in parts:
            raise InvalidArgumentError("A key cannot have a '..' segment")
        if not parts and self._store.has_buckets:
            raise InvalidArgumentError("The URL names no bucket")
        if self._store.key_rules:
            self._store.key_rules.check("/".join(parts[1:]))
        return "/".join(parts)

    def _is_root_name(self, name: str) -> bool:
        return "/" not in name if self._store.has_buckets else not name

    def _name_below_root(self, path: str) -> str:
        name = self._name(path)
        if self._is_root_name(name):
            raise InvalidArgumentError("Refusing to move or delete a filesystem root or bucket")
        return name

    def _head(self, name: str) -> Object | None:
        try:
            return None if self._is_root_name(name) else self._store.head(name)
        except NotFoundError:
            return None

    def _directory(self, name: str) -> Object | None:
        """Describe a directory as a marker. Only a missing bucket is `NotFoundError`."""
        listing = self._store.listing(_prefix(name), recursive=False, limit=1)
        return Object(name + "/", 0, 0, None) if listing or self._is_root_name(name) else None

    def _lookup(self, name: str) -> Object | None:
        return self._head(name) or self._directory(name)

    def _find(self, path: str) -> Object:
        found = self._lookup(self._name(path))
        if found is None:
            raise from_errno(errno.ENOENT)
        if path.endswith("/") and not _is_directory(found):
            raise from_errno(errno.ENOTDIR)
        return found

    def _file(self, path: str) -> Object:
        found = self._find(path)
        if _is_directory(found):
            raise from_errno(errno.EISDIR)
        return found

    def _list(self, path: str, *, limit: int | None = None) -> list[Object]:
        name = self._name(path)
        listing = self._store.listing(_prefix(name), recursive=False, limit=limit)
        if not listing and not self._is_root_name(name):
            raise from_errno(errno.ENOTDIR if self._head(name) else errno.ENOENT)
        return listing

    def _prepare_write(self, path: str, mode: WriteMode) -> tuple[str, Condition]:
        """Check that a file may be written here. Return its name, and what it may replace."""
        name = self._name(path)
        if path.endswith("/"):
            raise from_errno(errno.EISDIR)
        current = self._head(name) if mode != "w" else None
        if current is None:
            # Credentials that may only write are refused a listing, and the write goes ahead.
            with contextlib.suppress(PermissionDeniedError):
                if self._directory(name):
                    raise from_errno(errno.EEXIST if mode == "x" else errno.EISDIR)
            self._refuse_file_above(name)
        elif mode == "x":
            raise from_errno(errno.EEXIST)
        return name, Expect.ANYTHING if mode == "w" else current or Expect.NOTHING

    def _refuse_file_above(self, name: str) -> None:
        """Refuse a name below a file, which a store would hide or, like SeaweedFS, destroy."""
        with contextlib.suppress(PermissionDeniedError):
            for ancestor in _ancestors(name):
                if self._head(ancestor):
                    raise from_errno(errno.ENOTDIR)
                # A directory that exists was checked in this way when it was made.
                if self._is_root_name(ancestor.rpartition("/")[0]) or self._directory(ancestor):
                    return

    def _refuse_directory_move(self, old: str, new: str, target: Object | None) -> None:
        if new.startswith(old + "/"):
            raise InvalidArgumentError("Cannot move a directory into itself")
        if target and not _is_directory(target):
            raise from_errno(errno.ENOTDIR)
        if target and any(
            found.name != target.name
            for found in self._store.listing(target.name, recursive=False, limit=2)
        ):
            raise from_errno(errno.ENOTEMPTY)

    def _copy_directory(self, old: str, new: str) -> list[str]:
        """Copy every object before any is deleted. Return the names to delete."""
        listing = sorted(
            self._store.listing(old + "/", recursive=True), key=lambda found: found.name
        )
        self._store.copy_many([(found, new + found.name[len(old) :]) for found in listing])
        return _deepest_first(old, listing)

    def _delete_hidden_directories(self, name: str) -> None:
        """Remove the emptied directories that SeaweedFS keeps, and hides from a flat listing."""
        markers = [name + "/"]
        for marker in markers:  # The loop adds to this list as it runs.
            listing = self._store.listing(marker, recursive=False)
            markers += [f.name for f in listing if _is_directory(f) and f.name != marker]
        if len(markers) > 1:
            self._store.delete(markers[::-1])

    def delete_objects(self, names: list[str]) -> None:
        for failure in self._store.delete(names).values():
            raise failure


def _deepest_first(directory: str, listing: list[Object]) -> list[str]:
    return sorted({found.name for found in listing} | {directory + "/"}, reverse=True)


def _is_directory(found: Object) -> bool:
    return found.name.endswith("/")
