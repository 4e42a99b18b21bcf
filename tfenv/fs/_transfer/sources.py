"""Listing what is to be carried, in bounded memory, and leaving nothing out in silence."""

from __future__ import annotations

import itertools
import urllib.parse
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Literal, NamedTuple

from tfenv.errors import AbortedError, FailedPreconditionError, InvalidArgumentError, OpError
from tfenv.fs import _paths
from tfenv.fs._file_info import FileInfo
from tfenv.fs._forwarding import backend_of
from tfenv.fs._interface import ABSENT, Details, FileSystem
from tfenv.fs._objects.names import ancestors
from tfenv.fs._ops import listings, times, trees
from tfenv.fs._ops.atomic import TEMPORARY_PREFIX
from tfenv.fs._ops.walk import walk

OnFailure = Callable[[OpError], object]
Excludes = Callable[[str, bool], bool]
_FOLDER_TYPE = "application/x-directory"


class Entry(NamedTuple):
    """One thing to carry. `name` is its path below the top, as the source spells it.

    A link that is followed has the kind "file". `kept_time` is the time in an object's metadata,
    if the listing gave that.
    """

    path: str
    name: str
    kind: Literal["file", "directory", "link"] = "file"
    length: int = 0
    mtime_nsec: int | None = None
    version: str | None = None
    kept_time: int | None = None
    is_link: bool = False


def entry_of(info: FileInfo, path: str, name: str) -> Entry:
    if info.is_directory:
        return Entry(path, name, "directory")
    kept = times.stored_time(info.metadata) if info.metadata else None
    return Entry(path, name, "file", info.length, info.mtime_nsec, info.version, kept)


def entry_at(
    fs: FileSystem, path: str, name: str = "", *, is_link: bool = False, keeps_link: bool = False
) -> Entry:
    """Describe one path. Of links, only one to a file is followed, unless it is to be kept."""
    if is_link:
        try:
            if not keeps_link and (found := entry_at(fs, path, name)).kind == "file":
                return found._replace(is_link=True)
        except OpError as error:
            listings.raise_unless_absent(error)
        return Entry(path, name, "link", is_link=True)
    if not _paths.scheme_of(path):  # A local file's version may take a wait.
        length, mtime_nsec, is_directory = fs.stat(path)
        if is_directory:
            return Entry(path, name, "directory")
        if mtime_nsec:
            return Entry(path, name, "file", length, mtime_nsec)
    return entry_of(fs.file_info(path), path, name)


def into_itself(path: str) -> OpError:
    return InvalidArgumentError("Cannot copy a directory into itself", filename=path)


class Source:
    """A directory to list. A directory in it with the identity `avoided` is a failure.

    A listing fills `excluded_from` with the directories in which it left something out, and
    `markers` with the paths of the objects that only stand for directories.
    """

    def __init__(
        self,
        fs: FileSystem,
        top: str,
        *,
        keeps_links: bool = False,
        excludes: Excludes | None = None,
    ) -> None:
        self.fs = fs
        self.top = top
        self._keeps_links = keeps_links
        self._excludes = excludes
        self.avoided: Hashable = None
        self.excluded_from: set[str] = set()
        self.markers: set[str] = set()

    def entries(self, on_failure: OnFailure) -> Iterator[Entry]:
        """Yield the files, the links and the empty directories. A failure at the top is raised."""
        fs = self.fs
        pages = listings.paged_tree(fs, self.top) if fs.capabilities.stages_writes else None
        if pages is None:
            return self._walked(on_failure)
        return (each for each in self._paged(pages, on_failure) if not self._is_left_out(each))

    def _is_left_out(self, entry: Entry) -> bool:
        if self._excludes is None:
            return False
        name = "/".join(part for part in entry.name.split("/") if part not in ("", "."))
        lineage = [(each, True) for each in reversed(ancestors(name))]
        return any(
            self._leaves_out(*each) for each in [*lineage, (name, entry.kind == "directory")]
        )

    def _leaves_out(self, name: str, is_directory: bool) -> bool:
        if not (self._excludes and self._excludes(name, is_directory)):
            return False
        self.excluded_from.update(ancestors(name))
        return True

    def _paged(self, infos: Iterable[FileInfo], on_failure: OnFailure) -> Iterator[Entry]:
        start, before = len(_paths.join(self.top, "")), ""
        # An empty object may be a folder's marker, which shows only when what is in it is listed.
        held: list[Entry] = []
        for info, following in itertools.pairwise(itertools.chain(infos, [None])):
            assert info
            while held and not _may_yet_have_contents(held[-1].path, info.path):
                empty = held.pop()
                if info.path.startswith(empty.path + "/") and self._is_marker(empty.path):
                    self.markers.add(empty.path)
                else:
                    yield empty
            entry = entry_of(info, info.path, info.path[start:])
            # A directory's marker is listed next to what it holds, if that is anything.
            neighbours, before = (before, following.path if following else ""), info.path
            if info.is_directory and info.length:
                if not self._is_left_out(entry):
                    on_failure(_hidden(info))
            elif info.is_directory:
                if not any(each.startswith(info.path + "/") for each in neighbours):
                    yield entry
            elif info.length:
                yield entry
            else:
                held.append(entry)
        yield from reversed(held)

    def _is_marker(self, path: str) -> bool:
        return (self.fs.file_info(path).content_type or "").startswith(_FOLDER_TYPE)

    def _walked(self, on_failure: OnFailure) -> Iterator[Entry]:
        fs = self.fs

        def list_dir(directory: str) -> Details | None:
            if directory == self.top:
                return listings.details_of(fs, directory)
            try:
                if self.avoided and fs.file_identity(directory) == self.avoided:
                    raise into_itself(directory)
                return listings.details_of(fs, directory)
            except OpError as error:
                on_failure(_explained(error, directory))
                return None

        decoded = urllib.parse.unquote if _paths.is_web_address(self.top) else str
        for folder in walk(list_dir, self.top, must_be_whole=False):
            is_empty = True
            for child in sorted(folder.entries):
                path, name = _paths.join(folder.path, child.name), decoded(folder.name + child.name)
                is_directory = child.is_directory and not child.is_link
                if self._excludes and self._leaves_out(name, child.is_directory):
                    if is_directory:
                        folder.directories.remove(child.name)
                    continue
                is_empty = False
                if is_directory:
                    continue
                try:
                    if (info := folder.entries[child]) and not child.is_link:
                        yield entry_of(info, path, name)
                    else:
                        keeps = self._keeps_links
                        yield entry_at(fs, path, name, is_link=child.is_link, keeps_link=keeps)
                except OpError as error:
                    # The sibling of someone's atomic write is meant to go.
                    if not (isinstance(error, ABSENT) and child.name.startswith(TEMPORARY_PREFIX)):
                        on_failure(_explained(error, path))
            if folder.name and is_empty:
                yield Entry(folder.path, decoded(folder.name[:-1]), "directory")
        self._report_unlisted(on_failure)

    def _report_unlisted(self, on_failure: OnFailure) -> None:
        """Name the keys that a wrapper, which is listed folder by folder, has no way to show."""
        backend, start = backend_of(self.fs), len(_paths.join(self.top, ""))
        if backend is not self.fs and backend.capabilities.is_store:
            try:
                for info in listings.paged_tree(backend, self.top) or ():
                    if info.length if info.is_directory else trees.is_untidy(info.path[start:]):
                        on_failure(_hidden(info))
            except ABSENT:
                return


def _may_yet_have_contents(path: str, listed: str) -> bool:
    """Say whether a listing in key order has still to come to what is below `path`."""
    return listed.startswith(path) and listed[len(path) :] < "/"


def _hidden(info: FileInfo) -> OpError:
    reason = "This object cannot be carried, since its key is no file's name"
    return FailedPreconditionError(reason, filename=info.path + "/" * info.is_directory)


def _explained(error: OpError, path: str) -> OpError:
    # What has gone may only have moved, to a place that was listed before it came.
    gone = AbortedError("This went away while its directory was being listed", filename=path)
    return gone if isinstance(error, ABSENT) else error
