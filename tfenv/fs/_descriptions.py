"""Describing a directory's entries, with no request for each where its listing has said enough."""

from __future__ import annotations

from tfenv.errors import OpError
from tfenv.fs import _paths
from tfenv.fs._file_info import FileInfo
from tfenv.fs._forwarding import backend_of
from tfenv.fs._interface import DirEntry, FileSystem
from tfenv.fs._ops.listings import DescribedEntries, raise_unless_absent


def quick_info(fs: FileSystem, path: str) -> FileInfo:
    """Do as `file_info` does, but give a local file no version, which may take a wait."""
    return fs.file_info(path) if _paths.scheme_of(path) else FileInfo(path, *fs.stat(path))


def describe_children(fs: FileSystem, path: str) -> list[tuple[DirEntry, FileInfo]]:
    """List a directory in order. A link to nothing is described as an empty file with no time."""
    listing, inner = fs.list_dir(path), backend_of(fs, "stat", "file_info")
    known = {}
    if isinstance(listing, DescribedEntries) and listing.backend is inner:
        known = listing.describe()
    children = []
    for entry in sorted(listing):
        child = _paths.join(path, entry.name)
        try:
            if entry.is_directory and _paths.scheme_of(path):
                children.append((entry, known.get(entry) or FileInfo(child, 0, None, True)))
            else:
                children.append((entry, known.get(entry) or quick_info(fs, child)))
        except OpError as error:
            raise_unless_absent(error)
            if entry.is_link:
                children.append((entry, FileInfo(child, 0, None, False)))
    return children
