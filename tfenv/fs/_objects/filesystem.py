"""The file rules of object stores, written once for S3, GCS, Azure, memory and the fake."""

from __future__ import annotations

import contextlib
import errno
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING

from tfenv import _old_pickles
from tfenv.errors import (
    InvalidArgumentError,
    NotFoundError,
    PermissionDeniedError,
    from_errno,
    naming,
)
from tfenv.fs import _paths
from tfenv.fs._built_in import BuiltIn
from tfenv.fs._interface import Capabilities, Details, DirEntry, FileStatistics, Progress, WriteMode
from tfenv.fs._objects import deletions, listings, names, renames
from tfenv.fs._objects.changes import Changes
from tfenv.fs._objects.checks import ConflictChecks
from tfenv.fs._objects.lister import Lister
from tfenv.fs._objects.reader import ObjectReader
from tfenv.fs._objects.store import (
    NO_ATTRIBUTES,
    Attributes,
    Expect,
    Link,
    Object,
    Store,
    without_time,
)
from tfenv.fs._objects.writer import ObjectWriter
from tfenv.fs._ops.copies import ignore_progress
from tfenv.fs._storage_options import StorageOptions, key_among

if TYPE_CHECKING:
    from tfenv.fs._file_info import FileInfo
    from tfenv.fs._ops.batches import Begun, UnderWay
    from tfenv.fs._types import FsInfo
    from tfenv.fs._write_options import WriteOptions


class ObjectFileSystem(BuiltIn):
    """Files and directories over a `Store`. A directory is a prefix in use, or a marker."""

    def __init__(self, store: Store, checks_conflicts_at: Callable[[str], bool]) -> None:
        self.store = store
        self.own_retrier = store.own_retrier
        self.changes = Changes()
        self._checks = ConflictChecks(store, checks_conflicts_at)
        self._capabilities = Capabilities(
            stages_writes=True,
            checks_versions=store.describe().exclusive_create,
            keeps_attributes=store.key_rules is not None,
            is_store=True,
        )

    __setstate__ = _old_pickles.restore_objects

    @property
    def capabilities(self) -> Capabilities:
        return self._capabilities

    def open_read(self, path: str) -> ObjectReader:
        store, as_directory = self.store, path.endswith("/")
        with naming(path):
            name, opening = names.name_of(store, path), store.for_operation("open", path)
            if not as_directory and not names.is_root(store, name):
                with contextlib.suppress(NotFoundError):
                    found, first = opening.open(name)
                    if not found.is_directory:
                        return ObjectReader(store, found, path, first)
            # This raises the error that fits, unless the object has appeared meanwhile.
            found = names.find_file(opening, name, as_directory=as_directory)
        return ObjectReader(store, found, path, b"")

    def begin_open(self, path: str) -> tuple[UnderWay, Callable[[], ObjectReader]]:
        """Ask a store that `sends_ahead` for a small object. The function ends the `open_read`."""
        with naming(path):
            name = names.name_of(self.store, path)
            request = self.store.store_of(name).begin_read(name).request

        def finish() -> ObjectReader:
            with naming(path), contextlib.suppress(NotFoundError):
                found, content = request.result()
                if content:
                    return ObjectReader(self.store, found, path, content)
            return self.open_read(path)

        return request, finish

    def open_write(
        self,
        path: str,
        mode: WriteMode,
        *,
        permissions: int | None = None,
        options: WriteOptions | None = None,
    ) -> ObjectWriter:
        with naming(path):
            name = self._name_to_write(path)
            condition = self._checks.prepare_write(name, mode, options)
            keeps = mode == "a" or (options and options.keeps_attributes)
            base = condition if keeps and isinstance(condition, Object) else None
            kept = (base and base.attributes) or NO_ATTRIBUTES
            attributes = self._attributes(options, without_time(kept))
            return ObjectWriter(self.store, name, path, condition, attributes, appends=mode == "a")

    def stat(self, path: str) -> FileStatistics:
        with naming(path):
            found = self._find(path)
        return FileStatistics(found.length, found.mtime_nsec, found.is_directory)

    def file_info(self, path: str) -> FileInfo:
        with naming(path):
            return listings.info_of(self.store, self._find(path), path)

    def list_dir(self, path: str) -> list[DirEntry]:
        with naming(path):
            return listings.entries(self.store, path, *self._children(path))

    def create_dir(self, path: str) -> None:
        with naming(path):
            name = names.name_of(self.store, path)
            try:
                is_taken = names.lookup(self.store, name) is not None
            except PermissionDeniedError:
                is_taken = names.is_root(self.store, name)
            if is_taken:
                raise from_errno(errno.EEXIST)
            self._checks.refuse_file_above(name)
            self.changes.note(name)
            upload = self.store.upload(name + "/", Expect.ANYTHING, NO_ATTRIBUTES)
            try:
                self.store.for_operation("mkdir", path).commit(upload)
            finally:
                upload.abort()

    def delete_dir(self, path: str) -> None:
        with naming(path):
            name = names.name_to_remove(self.store, path)
            inside = listings.children(self.store, name, limit=2)
            if any(each.name != name + "/" or each.length for each in inside):
                raise from_errno(errno.ENOTEMPTY)
            self.changes.note(name)
            deletions.delete_objects(self.store.for_operation("delete", path), [name + "/"])

    def delete_file(self, path: str) -> None:
        store, as_directory = self.store, path.endswith("/")
        with naming(path):
            name = names.name_of(store, path)
            names.refuse_other_spelling(store, path, name)
            try:
                if not store.is_link(name):
                    names.find_file(store, name, as_directory=as_directory)
            except PermissionDeniedError:  # Credentials may allow deleting and nothing else.
                if as_directory:
                    raise
            self.changes.note(name)
            deletions.delete_objects(store.for_operation("delete", path), [name])

    def rename_file(self, src: str, dst: str, *, overwrite: bool) -> None:
        renames.rename(self.store, self._checks, self.changes, src, dst, overwrite=overwrite)

    def sync_dir(self, path: str) -> None:
        # An object is durable once it is published, so only the path needs checking.
        with naming(path), contextlib.suppress(PermissionDeniedError):
            name = names.name_of(self.store, path)
            names.find(self.store.for_operation("sync", path), name, as_directory=True)

    def describe(self, path: str) -> FsInfo:
        return self.store.describe()

    def is_root(self, path: str) -> bool:
        with naming(path):
            is_tidied_to_root = names.is_root(self.store, names.tidied_name(self.store, path))
            return is_tidied_to_root and names.is_root(self.store, names.name_of(self.store, path))

    def file_identity(self, path: str) -> Hashable:
        with naming(path):
            return names.name_of(self.store, path)

    def signed_url(self, path: str, *, method: str, expires: int, content_type: str | None) -> str:
        link, rules = Link(method, expires, content_type), self.store.key_rules
        if rules is None:
            return super().signed_url(path, **link._asdict())
        with naming(path):
            name = names.name_of(self.store, path)
            if path.endswith("/") or names.is_root(self.store, name):
                raise from_errno(errno.EISDIR)
            rules.check_link(*link)
            return self.store.signed_url(name, link)

    def try_read(self, path: str) -> bytes:
        return self._read(path, lambda store, name: store.read_all(name))

    def begin_read(self, path: str) -> Begun[bytes] | None:
        """Begin what `try_read` does, for an event loop, if that needs no wait."""
        name = _paths.split_scheme(path)[1]
        bucket, _, key = name.partition("/")
        is_plain = "@" not in bucket and all(
            each not in names.NOT_NAMES for each in name.split("/")
        )
        if not (key and is_plain and self.store.store_of(name).is_ready):
            return None
        with naming(path):
            begun = self.store.store_of(name).begin_read(names.tidied_name(self.store, path))
        unfinished = [begun.finish]

        def read(store: Store, name: str) -> bytes:
            return unfinished.pop()() if unfinished else store.read_all(name)

        return begun._replace(finish=lambda: self._read(path, read))

    def try_read_range(self, path: str, offset: int, length: int | None) -> bytes | None:
        if length == 0:  # No request can ask for nothing.
            return None
        end = None if length is None else offset + length
        return self._read(path, lambda store, name: store.read_range(name, offset, end))

    def _read(self, path: str, read: Callable[[Store, str], bytes]) -> bytes:
        store, as_directory = self.store, path.endswith("/")
        with naming(path):
            name, opening = names.name_of(store, path), store.for_operation("open", path)
            if not as_directory and not names.is_root(store, name):
                with contextlib.suppress(NotFoundError):
                    return read(opening, name)
            # This raises the error that fits, unless the object has appeared meanwhile.
            names.find_file(opening, name, as_directory=as_directory)
            return read(opening, name)

    def try_copy(
        self,
        src: str,
        dst: str,
        *,
        overwrite: bool,
        progress: Progress | None,
        options: WriteOptions | None = None,
    ) -> bool:
        store, progress = self.store, progress or ignore_progress
        with naming(src):
            name = names.name_of(store, src)
            opening = store.for_operation("open", src)
            source = names.find_file(opening, name, as_directory=src.endswith("/"))
        with naming(dst):
            name = self._name_to_write(dst)
            condition = self._checks.prepare_write(name, "w" if overwrite else "x", options)
            if source.attributes is not None:
                attributes = self._attributes(options, source.attributes)
                is_edited = attributes != source.attributes
                source = source._replace(attributes=attributes, is_edited=is_edited)
            if not source.length:
                progress(0, 0)
            store.for_operation("copy", dst, src).copy(source, name, condition, progress)
        return True

    def try_delete_version(self, path: str, version: str) -> bool:
        with naming(path):
            name = names.name_to_remove(self.store, path)
            self.changes.note(name)
            deletions.delete_version(self.store, path, name, version)
        return True

    def try_delete_tree(self, path: str) -> bool:
        deletions.delete_tree(self.store, self.changes, path)
        return True

    def try_list_page(self, top: str, after: object) -> tuple[list[FileInfo], object] | None:
        with naming(top):
            return listings.tree_page(self.store, top, after)

    def try_list_details(self, path: str) -> Details:
        with naming(path):
            return listings.details(self.store, path, *self._children(path))

    def try_open_listed(self, info: FileInfo) -> ObjectReader | None:
        with naming(info.path):
            name = names.name_of(self.store, info.path)
            store = self.store.store_of(name)
            if not (version := info.version and store.version_named(info.version)):
                return None
            found = Object(name, info.length, 0, version)
        return ObjectReader(self.store, found, info.path, b"")

    def try_info_of_directory(self, path: str) -> FileInfo | None:
        if not self.store.is_remote or path.endswith("/"):
            return None
        with naming(path):
            found = names.find_either(self.store, names.name_of(self.store, path))
            return listings.info_of(self.store, found, path)

    def try_lister(self) -> Lister | None:
        return Lister(self.store, self.changes) if self.store.is_remote else None

    def _find(self, path: str) -> Object:
        name, store = names.name_of(self.store, path), self.store.for_operation("stat", path)
        return names.find(store, name, as_directory=path.endswith("/"))

    def _children(self, path: str) -> tuple[str, list[Object]]:
        name, store = names.name_of(self.store, path), self.store.for_operation("list", path)
        return names.prefix_of(name), listings.children(store, name)

    def _name_to_write(self, path: str) -> str:
        name = names.name_of(self.store, path)
        if path.endswith("/"):
            raise from_errno(errno.EISDIR)
        self.changes.note(name)
        return name

    def _attributes(self, options: WriteOptions | None, kept: Attributes) -> Attributes:
        """Lay what the caller gave over what an append keeps."""
        rules = self.store.key_rules
        if rules is None or options is None or not options._attributes():
            return kept
        metadata = rules.metadata.checked(options.metadata, kept.metadata)
        headers = {**kept.headers, **options.headers}
        return Attributes(options.content_type or kept.content_type, metadata, headers, kept.extras)


def object_file_system(store: Store, by_bucket: StorageOptions) -> ObjectFileSystem:
    """Build the filesystem over a store, given each bucket's options, and under "" the rest's."""
    checks = {key: options.get("check_conflicts", True) for key, options in by_bucket.items()}
    for given in checks.values():
        if not isinstance(given, bool):
            raise InvalidArgumentError(f"check_conflicts must be True or False, not {given!r}")
    return ObjectFileSystem(store, lambda name: checks[key_among(checks, name)])
