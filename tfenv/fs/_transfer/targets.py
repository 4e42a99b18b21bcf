"""The destination of a tree: what is there already, and whether a name may be written."""

from __future__ import annotations

import contextlib
import errno
from abc import ABC, abstractmethod
from typing import cast

from tfenv.errors import (
    AlreadyExistsError,
    FailedPreconditionError,
    NotFoundError,
    PermissionDeniedError,
    from_errno,
)
from tfenv.fs import _paths
from tfenv.fs._forwarding import backend_of
from tfenv.fs._interface import ABSENT, FileSystem
from tfenv.fs._objects import ObjectFileSystem
from tfenv.fs._objects.names import ancestors, name_of
from tfenv.fs._objects.store import Store
from tfenv.fs._ops import trees
from tfenv.fs._transfer.sources import stat_with_time

# This is a file's length and time.
Existing = tuple[int, int | None]


def target_at(fs: FileSystem, top: str, most_pages: int) -> Target:
    is_flat = fs.capabilities.is_store and _store_with_links(fs) is None
    return StoreTarget(fs, top, most_pages) if is_flat else DirectoryTarget(fs, top)


def _store_with_links(fs: FileSystem) -> Store | None:
    backend = backend_of(fs)
    has_links = isinstance(backend, ObjectFileSystem) and backend.store.may_have_links
    return cast(ObjectFileSystem, backend).store if has_links else None


class Target(ABC):
    """A directory to copy into. Names are tidy paths below it."""

    def __init__(self, fs: FileSystem, top: str) -> None:
        self.fs = fs
        self.top = top

    @abstractmethod
    def prepare_file(self, name: str) -> bool:
        """Make way for a file. Return True if nothing more need be checked before it is written."""

    @abstractmethod
    def make_directory(self, name: str) -> None:
        """Make a directory that will hold nothing, unless it is there."""

    def existing(self, name: str) -> Existing | None:
        """Describe the file of this name, if there is one. Any thread may ask."""
        with contextlib.suppress(*ABSENT):
            length, mtime_nsec, is_directory = stat_with_time(self.fs, _paths.join(self.top, name))
            return None if is_directory else (length, mtime_nsec)
        return None

    def refuse_link(self, path: str) -> None:
        store = _store_with_links(self.fs)
        if self.fs.read_link(path) is not None or (store and store.is_link(name_of(store, path))):
            reason = "A link is in the way, and may lead out of the destination"
            raise FailedPreconditionError(reason, filename=path)


class DirectoryTarget(Target):
    """Has real directories, which are made on the way down, and may have links."""

    def __init__(self, fs: FileSystem, top: str) -> None:
        super().__init__(fs, top)
        is_new = not trees.is_directory(fs, top)
        if is_new:
            trees.create_dirs(fs, top)
        # These are the directories around the last file, each with whether this copy made it.
        self._entered = {"": is_new}

    def prepare_file(self, name: str) -> bool:
        return self._enter(name.rpartition("/")[0])

    def make_directory(self, name: str) -> None:
        self._enter(name)

    def _enter(self, name: str) -> bool:
        if name not in self._entered:
            lineage = ["", *reversed(ancestors(name)), name]
            known = self._entered
            self._entered = {each: known[each] for each in lineage if each in known}
            for each in lineage[len(self._entered) :]:
                self._entered[each] = self._create(_paths.join(self.top, each))
        return self._entered[name]

    def _create(self, path: str) -> bool:
        try:
            self.fs.create_dir(path)
        except AlreadyExistsError:
            self.refuse_link(path)
            if not trees.is_directory(self.fs, path):
                raise from_errno(errno.ENOTDIR, path) from None
            return False
        return True


class StoreTarget(Target):
    """A store, which is listed once so that no write needs a check of its own.

    If that takes more than `most_pages`, or is refused, each write is checked as usual.
    """

    def __init__(self, fs: FileSystem, top: str, most_pages: int) -> None:
        super().__init__(fs, top)
        self._files: dict[str, Existing] = {}
        self._directories: set[str] = set()
        self._is_listed = False
        with contextlib.suppress(PermissionDeniedError):
            self._is_listed = self._list(most_pages)
        if not self._is_listed:
            self._files, self._directories = {}, set()

    def _list(self, most_pages: int) -> bool:
        start, after = len(_paths.join(self.top, "")), None
        for _ in range(most_pages):
            try:
                page = self.fs.try_list_page(self.top, after)
            except NotFoundError:
                # Opening a write checks the bucket, and that no file is above. It sends nothing.
                self.fs.open_write(self.top.rstrip("/"), "w").abort()
                return True
            if page is None:
                return False
            infos, after = page
            for info in infos:
                name = info.path[start:]
                if not info.is_directory:
                    self._files[name] = info.length, info.mtime_nsec
                self._directories.update(ancestors(name + "/" * info.is_directory + "."))
            if after is None:
                return True
        return False

    def prepare_file(self, name: str) -> bool:
        is_in_doubt = name in self._directories or not self._files.keys().isdisjoint(
            ancestors(name)
        )
        return self._is_listed and not is_in_doubt

    def make_directory(self, name: str) -> None:
        if name not in self._directories:
            trees.create_dirs(self.fs, _paths.join(self.top, name))

    def existing(self, name: str) -> Existing | None:
        return self._files.get(name) if self._is_listed else super().existing(name)
