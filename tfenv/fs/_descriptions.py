"""Describing a directory's entries, with no request for each where its listing has said enough."""

from __future__ import annotations

from tfenv.errors import OpError
from tfenv.fs import _paths
from tfenv.fs._file_info import FileInfo
from tfenv.fs._interface import UNNAMED, DirEntry, FileSystem
from tfenv.fs._ops.listings import details_of, raise_unless_absent


def quick_info(fs: FileSystem, path: str) -> FileInfo:
    """Do as `file_info` does, but give a local file no version, which may take a wait."""
    return fs.file_info(path) if _paths.scheme_of(path) else FileInfo(path, *fs.stat(path))


def describe_children(fs: FileSystem, path: str) -> dict[DirEntry, FileInfo]:
    """List a directory in order. A link to nothing is described as an empty file with no time."""
    details, children = details_of(fs, path), {}
    for entry in sorted(details):
        child = _paths.join(path, entry.name)
        try:
            if entry == UNNAMED or (entry.is_directory and _paths.scheme_of(path)):
                children[entry] = details[entry] or FileInfo(child, 0, None, True)
            else:
                children[entry] = details[entry] or quick_info(fs, child)
        except OpError as error:
            raise_unless_absent(error)
            if entry.is_link:
                children[entry] = FileInfo(child, 0, None, False)
    return children
