"""The file rules of object stores, written once for S3, GCS, Azure, memory and the fake."""

from __future__ import annotations

import contextlib
import errno
import functools
from collections.abc import Callable, Hashable, Mapping
from typing import TYPE_CHECKING, Any

from tfenv.errors import (
    AbortedError,
    InvalidArgumentError,
    NotFoundError,
    PermissionDeniedError,
    UnimplementedError,
    from_errno,
    naming,
)
from tfenv.fs._interface import DirEntry, FileStatistics, FileSystem, Progress
from tfenv.fs._objects import deletions, listings, names, renames
from tfenv.fs._objects.checks import ConflictChecks
from tfenv.fs._objects.hints import already_checked, expecting_directory, listed_objects
from tfenv.fs._objects.lister import Lister, note_change
from tfenv.fs._objects.reader import ObjectReader
from tfenv.fs._objects.store import NO_ATTRIBUTES, Attributes, Condition, Expect, Object, Store
from tfenv.fs._objects.writer import ObjectWriter
from tfenv.fs._ops.copies import ignore_progress
from tfenv.fs._ops.listings import DescribedEntries
from tfenv.fs._write_options import WriteMode, WriteOptions

if TYPE_CHECKING:
    from tfenv.fs._file_info import FileInfo
    from tfenv.fs._types import FsInfo


class ObjectFileSystem(FileSystem):
    """Files and directories over a `Store`. A directory is a prefix in use, or a marker."""

    def __init__(self, store: Store) -> None:
        self._store = store

    @property
    def store(self) -> Store:
        return self._store

    @property
    def _checks(self) -> ConflictChecks:
        # Python 3.11's `cached_property` has a lock for all instances, which a fork can leave held.
        checks: ConflictChecks | None = vars(self).get("_checks")
        return checks or vars(self).setdefault("_checks", ConflictChecks(self._store))

    def __getstate__(self) -> dict[str, Any]:
        return {"_store": self._store}

    def open_read(self, path: str) -> ObjectReader:
        store, as_directory = self._store, path.endswith("/")
        with naming(path):
            name = names.name_of(store, path)
            if listed := (listed_objects.get() or {}).get((store, name)):
                return ObjectReader(store, listed, path, b"")
            if not as_directory and not names.is_root(store, name):
                with contextlib.suppress(NotFoundError):
                    found, first = store.open(name)
                    if not found.is_directory:
                        return ObjectReader(store, found, path, first)
            # This raises the error that fits, unless the object has appeared meanwhile.
            found = names.find_file(store, name, as_directory=as_directory)
        return ObjectReader(store, found, path, b"")

    def open_write(
        self, path: str, mode: WriteMode, *, permissions: int | None = None
    ) -> ObjectWriter:
        options = WriteOptions.take(mode)
        with naming(path):
            name, condition = self._prepare_write(path, mode, options.if_version)
            keeps = mode == "a" or options._keeps_attributes
            base = condition if keeps and isinstance(condition, Object) else None
            attributes = self._attributes(options, (base and base.attributes) or NO_ATTRIBUTES)
        return ObjectWriter(self._store, name, path, condition, attributes, appends=mode == "a")

    def stat(self, path: str) -> FileStatistics:
        with naming(path):
            found = self._find(path)
        return FileStatistics(found.length, found.mtime_nsec, found.is_directory)

    def file_info(self, path: str) -> FileInfo:
        with naming(path):
            return listings.info_of(self._store, self._find(path), path)

    def list_dir(self, path: str) -> list[DirEntry]:
        with naming(path):
            name = names.name_of(self._store, path)
            listing = listings.children(self._store, name)
            prefix = names.prefix_of(name)
            entries = DescribedEntries(listings.entries(self._store, path, prefix, listing))
        entries.backend = self
        entries.describe = functools.partial(listings.infos, self._store, path, prefix, listing)
        return entries

    def create_dir(self, path: str) -> None:
        with naming(path):
            name = names.name_of(self._store, path)
            try:
                is_taken = names.lookup(self._store, name) is not None
            except PermissionDeniedError:
                is_taken = names.is_root(self._store, name)
            if is_taken:
                raise from_errno(errno.EEXIST)
            self._checks.refuse_file_above(name)
            note_change(name)
            ObjectWriter(self._store, name + "/", path, Expect.ANYTHING, NO_ATTRIBUTES).close()

    def delete_dir(self, path: str) -> None:
        with naming(path):
            name = names.name_below_root(self._store, path)
            if any(f.name != name + "/" for f in listings.children(self._store, name, limit=2)):
                raise from_errno(errno.ENOTEMPTY)
            deletions.delete_objects(self._store, [name + "/"])

    def delete_file(self, path: str) -> None:
        store, as_directory = self._store, path.endswith("/")
        with naming(path):
            name = names.name_of(store, path)
            try:
                if not store.is_link(name):
                    names.find_file(store, name, as_directory=as_directory)
            except PermissionDeniedError:  # Credentials may allow deleting and nothing else.
                if as_directory:
                    raise
            deletions.delete_objects(store, [name])

    def rename_file(self, src: str, dst: str, *, overwrite: bool) -> None:
        self.begin_rename(src, dst, overwrite=overwrite)()

    def begin_rename(self, src: str, dst: str, *, overwrite: bool) -> Callable[[], None]:
        """Make `dst`, and return the function that completes the rename by deleting `src`."""
        return renames.begin_rename(self._store, self._checks, src, dst, overwrite=overwrite)

    def sync_dir(self, path: str) -> None:
        # An object is durable once it is published, so only the path needs checking.
        with naming(path), contextlib.suppress(PermissionDeniedError):
            names.find(self._store, names.name_of(self._store, path), as_directory=True)

    def describe(self, path: str) -> FsInfo:
        return self._store.describe()

    def is_root(self, path: str) -> bool:
        with naming(path):
            is_tidied_to_root = names.is_root(self._store, names.tidied_name(self._store, path))
            return is_tidied_to_root and names.is_root(
                self._store, names.name_of(self._store, path)
            )

    def file_identity(self, path: str) -> Hashable:
        with naming(path):
            return names.name_of(self._store, path)

    def stages_writes(self) -> bool:
        return True

    def try_read(self, path: str) -> bytes:
        store, as_directory = self._store, path.endswith("/")
        with naming(path):
            name = names.name_of(store, path)
            if not as_directory and not names.is_root(store, name):
                with contextlib.suppress(NotFoundError):
                    return store.read_all(name)
            # This raises the error that fits, unless the object has appeared meanwhile.
            names.find_file(store, name, as_directory=as_directory)
            return store.read_all(name)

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
        doomed = deletions.names_in_tree(self._store, path)
        deletions.finish(self._store, path, doomed, self._store.delete(doomed, {}))
        return True

    def try_list_page(self, top: str, after: object) -> tuple[list[FileInfo], object] | None:
        with naming(top):
            return listings.tree_page(self._store, top, after)

    def try_lister(self) -> Lister | None:
        return Lister(self._store) if self._store.is_remote else None

    def _find(self, path: str) -> Object:
        name = names.name_of(self._store, path)
        if expecting_directory.get() == path and not path.endswith("/"):
            return names.find_either(self._store, name)
        return names.find(self._store, name, as_directory=path.endswith("/"))

    def _file(self, path: str) -> Object:
        name = names.name_of(self._store, path)
        return names.find_file(self._store, name, as_directory=path.endswith("/"))

    def _prepare_write(
        self, path: str, mode: WriteMode, if_version: str | None = None
    ) -> tuple[str, Condition]:
        """Check that a file may be written here. Return its name, and what it may replace."""
        store = self._store
        name = names.name_of(store, path)
        if path.endswith("/"):
            raise from_errno(errno.EISDIR)
        note_change(name)
        if if_version is None and mode == "w" and already_checked.get() == path:
            self._checks.forget(name)
            return name, Expect.ANYTHING
        if if_version is None:
            return name, self._checks.prepare_write(name, mode)
        if not store.describe().exclusive_create:
            raise UnimplementedError("This filesystem cannot write on a condition")
        # The server checks the version again. Only what it has sent itself goes in that header.
        current = names.object_at(store, name)
        if current is None:
            with contextlib.suppress(PermissionDeniedError):  # This also finds a missing bucket.
                current = names.directory_at(store, name)
        if current and current.is_directory:
            raise from_errno(errno.EISDIR)
        if current and store.version_text(current) == if_version:
            return name, current
        raise AbortedError("The file is no longer at that version")

    def _attributes(self, options: WriteOptions, kept: Attributes) -> Attributes:
        """Lay what the caller gave over what an append keeps."""
        rules = self._store.key_rules
        if rules is None or not (options.content_type or options.metadata):
            return kept
        metadata = rules.metadata.checked(options.metadata, kept.metadata)
        return Attributes(options.content_type or kept.content_type, metadata, kept.headers)


def object_file_system(store: Store, options: Mapping[str, Any]) -> ObjectFileSystem:
    """Build the filesystem over a new store, given the storage options of its scheme."""
    store.checks_conflicts = options.get("check_conflicts", True)
    if not isinstance(store.checks_conflicts, bool):
        reason = f"check_conflicts must be True or False, not {store.checks_conflicts!r}"
        raise InvalidArgumentError(reason)
    return ObjectFileSystem(store)
