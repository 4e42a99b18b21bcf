"""A store's keys as directory entries and as `FileInfo`."""

from __future__ import annotations

import contextlib
from typing import NamedTuple

from tfenv.errors import OpError, PermissionDeniedError, redact
from tfenv.fs import _paths
from tfenv.fs._file_info import FileInfo
from tfenv.fs._interface import UNNAMED, Details, DirEntry
from tfenv.fs._log import logger
from tfenv.fs._objects import names
from tfenv.fs._objects.store import NO_ATTRIBUTES, Object, Store


def children(store: Store, name: str, *, limit: int | None = None) -> list[Object]:
    """List one directory, which must exist."""
    listing = store.listing(names.prefix_of(name), recursive=False, limit=limit)
    if not listing and not names.is_root(store, name):
        names.instead_of_directory(store, name)
    return listing


def entries(store: Store, path: str, prefix: str, listing: list[Object]) -> list[DirEntry]:
    """Name what is in the directory at `path`. A file and a directory may share a name."""
    found: dict[DirEntry, None] = {}
    for each in listing:
        name = each.name[len(prefix) :].removesuffix("/")
        if name not in names.NOT_NAMES:
            found[DirEntry(name, each.is_directory)] = None
        elif each.name != prefix:
            found[UNNAMED] = None
            _warn_of_hidden_key(store, path, each)
    return list(found)


def details(store: Store, path: str, prefix: str, listing: list[Object]) -> Details:
    """Map the `entries` of a listing to their descriptions."""
    files = {each.name[len(prefix) :]: each for each in listing if not each.is_directory}
    return {
        entry: None
        if entry.is_directory or entry == UNNAMED
        else info_of(store, files[entry.name], _paths.join(path, entry.name))
        for entry in entries(store, path, prefix, listing)
    }


def _warn_of_hidden_key(store: Store, path: str, hidden: Object) -> None:
    keys = []
    with contextlib.suppress(OpError):
        keys = store.listing(hidden.name, recursive=True, limit=2) if hidden.is_directory else []
    scheme = _paths.split_scheme(path)[0]
    logger.warning(
        "The listing of %r leaves out %r%s, since a name cannot be empty, '.' or '..'",
        redact(path),
        redact(scheme + (keys[-1] if keys else hidden).name),
        " and others like it" * (len(keys) > 1),
    )


def info_of(store: Store, found: Object, path: str) -> FileInfo:
    if found.is_directory:
        return FileInfo(path, found.length, None, True)
    content_type, metadata, headers, _ = found.attributes or NO_ATTRIBUTES
    mtime_nsec = found.mtime_nsec if found.mtime_nsec or store.keeps_times else None
    version = store.version_text(found)
    return FileInfo(
        path, found.length, mtime_nsec, False, version, content_type, dict(metadata), dict(headers)
    )


class _Place(NamedTuple):
    """How far the listing of a tree has come."""

    name: str
    token: object


def tree_page(store: Store, top: str, after: object) -> tuple[list[FileInfo], object] | None:
    """Do what `FileSystem.try_list_page` describes."""
    name, token = after if isinstance(after, _Place) else (names.name_of(store, top), None)
    prefix = names.prefix_of(name)
    try:
        page = store.for_operation("list", top).page(
            prefix, recursive=True, limit=None, token=token
        )
    except PermissionDeniedError:
        if after is None:  # A policy may allow listings only folder by folder.
            return None
        raise
    if after is None and page.token is None and not page.objects:
        children(store, name, limit=1)
    scheme, rest = _paths.split_scheme(top)
    shown = top if name.endswith("/") else scheme + names.prefix_of(rest.rstrip("/"))
    # Below a top that had to be tidied, an untidy key would be taken for another.
    is_exact = shown[len(scheme) :].partition("/")[2] == prefix.partition("/")[2]
    described = []
    for found in page.objects:
        if found.is_directory and found.length:
            logger.warning(
                "%r holds %d bytes, but its name makes it a directory and no file",
                redact(scheme + found.name),
                found.length,
            )
        if (below := found.name[len(prefix) :]) or found.length:
            keeps_top = is_exact or not any(p in names.NOT_NAMES for p in below.split("/"))
            path = shown + below if keeps_top else scheme + found.name
            described.append(info_of(store, found, path.removesuffix("/")))
    return described, None if page.token is None else _Place(name, page.token)
