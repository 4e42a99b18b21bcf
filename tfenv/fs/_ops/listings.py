"""Listing a whole tree: by directory, or file by file."""

from __future__ import annotations

import errno
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from tfenv import _cancellation
from tfenv._interrupts import import_whole
from tfenv.errors import OpError
from tfenv.fs import _paths
from tfenv.fs._interface import ABSENT, DirEntry, FileSystem

if TYPE_CHECKING:
    from tfenv.fs._file_info import FileInfo


class DescribedEntries(list[DirEntry]):
    """A result of `list_dir` that can also `describe` its entries, as `backend` sees them."""

    backend: FileSystem
    describe: Callable[[], dict[DirEntry, FileInfo]]


def walk(fs: FileSystem, top: str, shown_top: str) -> Iterator[tuple[str, list[str], list[str]]]:
    """Walk from `top`, spelling each directory from `shown_top`, as the caller did."""
    for _, shown, directories, files in _walk(fs.try_lister() or fs.list_dir, top, shown_top):
        yield shown, directories, files


def _walk(
    list_dir: Callable[[str], list[DirEntry]], top: str, shown_top: str
) -> Iterator[tuple[str, str, list[str], list[str]]]:
    pending = [(top, shown_top)]
    while pending:
        _cancellation.check()
        path, shown = pending.pop()
        try:
            entries = sorted(list_dir(path))
        except ABSENT:
            if path == top:
                raise
            continue
        directories = [entry.name for entry in entries if entry.is_directory]
        yield path, shown, directories, [entry.name for entry in entries if not entry.is_directory]
        links = {entry.name for entry in entries if entry.is_link}
        pending += [
            (_paths.join(path, name), _paths.join(shown, name))
            for name in reversed(directories)
            if name not in links
        ]


def paged_tree(fs: FileSystem, top: str) -> Iterator[FileInfo] | None:
    """Iterate over all the pages of `try_list_page`, or return None if that declines."""

    def rest(page: tuple[list[FileInfo], object] | None) -> Iterator[FileInfo]:
        while page is not None:
            yield from page[0]
            page = None if page[1] is None else fs.try_list_page(top, page[1])

    first = fs.try_list_page(top, None)
    return None if first is None else rest(first)


def file_info(fs: FileSystem, path: str, shown_path: str) -> FileInfo:
    info = fs.file_info(path)
    if info.path == shown_path:
        return info
    import_whole("dataclasses")
    import dataclasses

    return dataclasses.replace(info, path=shown_path)


def list_files(fs: FileSystem, top: str, shown_top: str) -> Iterator[FileInfo]:
    if top == shown_top and (tree := paged_tree(fs, top)) is not None:
        yield from (info for info in tree if not info.is_directory)
        return
    for path, shown, _, files in _walk(fs.list_dir, top, shown_top):
        for name in files:
            try:
                info = file_info(fs, _paths.join(path, name), _paths.join(shown, name))
            except OpError as error:  # The file may have gone, or be a link to nothing.
                raise_unless_absent(error)
            else:
                if not info.is_directory:
                    yield info


def is_absence(error: OpError) -> bool:
    return isinstance(error, ABSENT) or error.errno == errno.ELOOP


def raise_unless_absent(error: OpError) -> None:
    if not is_absence(error):
        raise error
