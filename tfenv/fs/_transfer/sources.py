"""Listing the tree to be copied, in bounded memory."""

from __future__ import annotations

import itertools
import urllib.parse
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import NamedTuple

from tfenv.errors import FailedPreconditionError, InvalidArgumentError, OpError, redact
from tfenv.fs import _paths
from tfenv.fs._file_info import FileInfo
from tfenv.fs._interface import ABSENT, DirEntry, FileSystem
from tfenv.fs._log import logger
from tfenv.fs._ops import listings
from tfenv.fs._ops.walk import walk


class Entry(NamedTuple):
    """A file or an empty directory. `name` is its path below the top, as the source spells it."""

    path: str
    name: str
    length: int = 0
    mtime_nsec: int | None = None
    is_directory: bool = False


def stat_with_time(fs: FileSystem, path: str) -> tuple[int, int | None, bool]:
    """Do as `stat` does, but give None for a time that is not kept."""
    length, mtime_nsec, is_directory = fs.stat(path)
    # `file_info` is slower, and only needed to tell a missing time from the fake's first instant.
    return length, mtime_nsec or fs.file_info(path).mtime_nsec, is_directory


def into_itself(path: str) -> OpError:
    return InvalidArgumentError("Cannot copy a directory into itself", filename=path)


class Source:
    """A directory to copy. A directory in it with the identity `avoided` is the destination."""

    def __init__(self, fs: FileSystem, top: str, *, fails_on_links: bool = False) -> None:
        self._fails_on_links = fails_on_links
        self.fs = fs
        self.top = top
        self.avoided: Hashable = None

    def entries(self, on_failure: Callable[[OpError], object] | None) -> Iterator[Entry]:
        """List the tree. What cannot be copied is reported, unless `on_failure` is None."""
        pages = (
            listings.paged_tree(self.fs, self.top) if self.fs.capabilities.stages_writes else None
        )
        return self._walked(on_failure) if pages is None else self._paged(pages)

    def _paged(self, infos: Iterable[FileInfo]) -> Iterator[Entry]:
        start = len(_paths.join(self.top, ""))
        # A directory's marker is listed next to what it holds, if that is anything.
        before = ""
        for info, following in itertools.pairwise(itertools.chain(infos, [None])):
            assert info
            neighbours = before, following.path if following else ""
            if not (info.is_directory and any(n.startswith(info.path + "/") for n in neighbours)):
                name = info.path[start:]
                yield Entry(info.path, name, info.length, info.mtime_nsec, info.is_directory)
            before = info.path

    def _walked(self, on_failure: Callable[[OpError], object] | None) -> Iterator[Entry]:
        fs, report = self.fs, on_failure or (lambda error: None)
        lister = fs.try_lister() or fs.list_dir

        def list_dir(directory: str) -> list[DirEntry] | None:
            if directory == self.top:
                return lister(directory)
            try:
                if self.avoided and fs.file_identity(directory) == self.avoided:
                    raise into_itself(directory)
                return lister(directory)
            except OpError as error:
                if not isinstance(error, ABSENT):  # What has just been deleted needs no copy.
                    report(error)
                return None

        decoded = urllib.parse.unquote if _paths.is_web_address(self.top) else str
        for folder in walk(list_dir, self.top):
            if folder.name and not folder.entries:
                yield Entry(folder.path, decoded(folder.name[:-1]), is_directory=True)
            for name, is_directory, is_link in sorted(folder.entries):
                path = _paths.join(folder.path, name)
                if is_directory and not is_link:
                    continue
                try:
                    length, mtime_nsec, is_directory = stat_with_time(fs, path)
                except OpError as error:
                    if not listings.is_absence(error):
                        report(error)
                        continue
                else:
                    if not is_directory:
                        yield Entry(path, decoded(folder.name + name), length, mtime_nsec)
                        continue
                if is_link and on_failure:
                    reason = (
                        f"A link to {'a directory' if is_directory else 'nothing'} is not copied"
                    )
                    if self._fails_on_links:
                        on_failure(FailedPreconditionError(reason, filename=path))
                    else:
                        logger.warning("%s: %r", reason, redact(path))
