"""Where files go: what is there already, and whether a name may be written."""

from __future__ import annotations

import contextlib
import errno
from collections.abc import Callable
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
from tfenv.fs._transfer.sources import Entry, entry_at, entry_of

OnCreated = Callable[[str], object]


def target_at(
    fs: FileSystem,
    top: str,
    most_pages: int,
    *,
    creates: bool = True,
    on_created: OnCreated | None = None,
) -> Target:
    if fs.capabilities.is_store and _store_with_links(fs) is None:
        return StoreTarget(fs, top, most_pages, creates=creates)
    return DirectoryTarget(fs, top, creates=creates, on_created=on_created)


def _store_with_links(fs: FileSystem) -> Store | None:
    backend = backend_of(fs)
    has_links = isinstance(backend, ObjectFileSystem) and backend.store.may_have_links
    return cast(ObjectFileSystem, backend).store if has_links else None


class Target:
    """A place to carry to. Names are tidy paths below it, and the empty one is itself.

    This base serves a path that the caller has given in full, so a link there is followed.
    Without `creates`, nothing is changed.
    """

    def __init__(self, fs: FileSystem, top: str, *, creates: bool = True) -> None:
        self.fs = fs
        self.top = top
        self._creates = creates

    def path_of(self, name: str) -> str:
        return _paths.join(self.top, name) if name else self.top

    def prepare_file(self, name: str) -> bool:
        """Make way for a file. Return True if nothing more need be checked before it is written."""
        return False

    def make_directory(self, name: str) -> None:
        """Make a directory that may hold nothing, unless it is there."""
        if self._creates:
            trees.create_dirs(self.fs, self.path_of(name))

    def existing(self, name: str) -> Entry | None:
        """Describe what has this name, if anything does. Any thread may ask."""
        with contextlib.suppress(*ABSENT):
            return entry_at(self.fs, self.path_of(name), name)
        return None

    def refuse_link(self, name: str) -> None:
        store, path = _store_with_links(self.fs), self.path_of(name)
        if name and (
            self.fs.read_link(path) is not None or (store and store.is_link(name_of(store, path)))
        ):
            reason = "A link is in the way, and may lead out of the destination"
            raise FailedPreconditionError(reason, errno=errno.ELOOP, filename=path)


class DirectoryTarget(Target):
    """Has real directories, which are made on the way down, and may have links."""

    def __init__(
        self, fs: FileSystem, top: str, *, creates: bool, on_created: OnCreated | None
    ) -> None:
        super().__init__(fs, top, creates=creates)
        self._on_created = on_created or len
        is_new = not trees.is_directory(fs, top)
        if is_new and creates:
            trees.create_dirs(fs, top)
            self._on_created("")
        elif is_new and trees.exists(fs, top):
            raise from_errno(errno.ENOTDIR, top)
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
                self._entered[each] = self._create(each)
        return self._entered[name]

    def _create(self, name: str) -> bool:
        path = self.path_of(name)
        if self._creates:
            with contextlib.suppress(AlreadyExistsError):
                self.fs.create_dir(path)
                self._on_created(name)
                return True
        elif not trees.is_taken(self.fs, path):
            return True
        self.refuse_link(name)
        if not trees.is_directory(self.fs, path):
            raise from_errno(errno.ENOTDIR, path)
        return False


class StoreTarget(Target):
    """A store, which is listed once so that no write needs a check of its own.

    If that takes more than `most_pages`, or is refused, each write is checked as usual.
    """

    def __init__(self, fs: FileSystem, top: str, most_pages: int, *, creates: bool) -> None:
        super().__init__(fs, top, creates=creates)
        self._files: dict[str, Entry] = {}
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
                    self._files[name] = entry_of(info, "", "")  # Paths would double the memory.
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
            super().make_directory(name)

    def existing(self, name: str) -> Entry | None:
        if not self._is_listed:
            return super().existing(name)
        if found := self._files.get(name):
            return found._replace(path=self.path_of(name), name=name)
        return Entry(self.path_of(name), name, "directory") if name in self._directories else None
