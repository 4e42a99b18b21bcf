"""Listing a whole tree: by directory, or file by file."""

from __future__ import annotations

import errno
from collections.abc import Iterator
from typing import TYPE_CHECKING

from tfenv._interrupts import import_whole
from tfenv.errors import OpError
from tfenv.fs import _paths
from tfenv.fs._interface import ABSENT, Details, DirEntry, FileSystem
from tfenv.fs._ops.walk import walk

if TYPE_CHECKING:
    from tfenv.fs._file_info import FileInfo


def rows(fs: FileSystem, top: str, shown_top: str) -> Iterator[tuple[str, list[str], list[str]]]:
    """Walk from `top` as `os.walk` does, spelling each directory from `shown_top`."""
    for folder in walk(fs.try_lister() or fs.list_dir, top):
        shown = _paths.join(shown_top, folder.name[:-1]) if folder.name else shown_top
        yield shown, folder.directories, folder.files


def paged_tree(fs: FileSystem, top: str) -> Iterator[FileInfo] | None:
    """Iterate over all the pages of `try_list_page`, or return None if that declines."""

    def rest(page: tuple[list[FileInfo], object] | None) -> Iterator[FileInfo]:
        while page is not None:
            yield from page[0]
            page = None if page[1] is None else fs.try_list_page(top, page[1])

    first = fs.try_list_page(top, None)
    return None if first is None else rest(first)


def file_info(fs: FileSystem, path: str, shown_path: str) -> FileInfo:
    return _renamed(fs.file_info(path), shown_path)


def _renamed(info: FileInfo, shown_path: str) -> FileInfo:
    if info.path == shown_path:
        return info
    import_whole("dataclasses")
    import dataclasses

    return dataclasses.replace(info, path=shown_path)


def list_files(fs: FileSystem, top: str, shown_top: str) -> Iterator[FileInfo]:
    if top == shown_top and (tree := paged_tree(fs, top)) is not None:
        yield from (info for info in tree if not info.is_directory)
        return
    for folder in walk(lambda path: details_of(fs, path), top):
        for name in folder.files:
            info = folder.entries.get(DirEntry(name, False))
            path = _paths.join(folder.path, name)
            try:
                info = _renamed(
                    info or fs.file_info(path), _paths.join(shown_top, folder.name + name)
                )
            except OpError as error:  # The file may have gone, or be a link to nothing.
                raise_unless_absent(error)
            else:
                if not info.is_directory:
                    yield info


def details_of(fs: FileSystem, path: str) -> Details:
    details = fs.try_list_details(path)
    return dict.fromkeys(fs.list_dir(path)) if details is None else details


def is_absence(error: OpError) -> bool:
    return isinstance(error, ABSENT) or error.errno == errno.ELOOP


def raise_unless_absent(error: OpError) -> None:
    if not is_absence(error):
        raise error
