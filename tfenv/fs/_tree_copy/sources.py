"""Listing the tree to be copied, in bounded memory."""

from __future__ import annotations

import itertools
import urllib.parse
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import NamedTuple

from tfenv import _cancellation
from tfenv.errors import FailedPreconditionError, InvalidArgumentError, OpError, redact
from tfenv.fs import _paths
from tfenv.fs._file_info import FileInfo
from tfenv.fs._interface import ABSENT, FileSystem
from tfenv.fs._log import logger
from tfenv.fs._ops import listings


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
        pages = listings.paged_tree(self.fs, self.top) if self.fs.stages_writes() else None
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
        list_dir = fs.try_lister() or fs.list_dir
        is_web_address = _paths.is_web_address(self.top)
        pending = [(self.top, "")]
        while pending:
            directory, above = pending.pop()
            _cancellation.check()
            try:
                if above and self.avoided and fs.file_identity(directory) == self.avoided:
                    raise into_itself(directory)
                listing = sorted(list_dir(directory))
            except OpError as error:
                if not above:
                    raise
                if not isinstance(error, ABSENT):  # What has just been deleted needs no copy.
                    report(error)
                continue
            if above and not listing:
                yield Entry(directory, above[:-1], is_directory=True)
            below = []
            for name, is_directory, is_link in listing:
                path = _paths.join(directory, name)
                name = urllib.parse.unquote(name) if is_web_address else name
                if is_directory and not is_link:
                    below.append((path, f"{above}{name}/"))
                    continue
                try:
                    length, mtime_nsec, is_directory = stat_with_time(fs, path)
                except OpError as error:
                    if not listings.is_absence(error):
                        report(error)
                        continue
                else:
                    if not is_directory:
                        yield Entry(path, above + name, length, mtime_nsec)
                        continue
                if is_link and on_failure:
                    reason = (
                        f"A link to {'a directory' if is_directory else 'nothing'} is not copied"
                    )
                    if self._fails_on_links:
                        on_failure(FailedPreconditionError(reason, filename=path))
                    else:
                        logger.warning("%s: %r", reason, redact(path))
            pending += reversed(below)
