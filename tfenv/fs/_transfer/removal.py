"""The second half of a move: making the copies durable, and deleting just what was carried."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Iterable
from typing import NamedTuple

from tfenv import _cancellation
from tfenv.errors import AbortedError, InvalidArgumentError, NotFoundError, OpError
from tfenv.fs import _paths
from tfenv.fs._file_info import FileInfo
from tfenv.fs._forwarding import backend_of
from tfenv.fs._interface import FileSystem, no_longer_at_version
from tfenv.fs._ops import copies, trees
from tfenv.fs._ops.atomic import temporary_name
from tfenv.fs._ops.checksums import Checksum
from tfenv.fs._transfer import disks
from tfenv.fs._transfer.plans import Item
from tfenv.fs._transfer.sameness import have_same_bytes


class Carried(NamedTuple):
    """An item that has been copied, with what its source was just before.

    `stamp_tells` says that any later change is sure to show in that description. `content` is
    set where a change through a mapping might not.
    """

    item: Item
    before: FileInfo | str | None
    stamp_tells: bool = True
    content: Checksum | None = None


def delete_carried(carried: Carried) -> None:
    item, before, _, content = carried
    fs, path = item.pair.src_fs, item.entry.path
    try:
        if content and not content.matches(fs, path):
            raise no_longer_at_version(path)
        if isinstance(before, FileInfo) and before.version:
            if fs.try_delete_version(path, before.version):
                return
        elif isinstance(before, FileInfo) and _can_set_aside(fs):
            _delete_from_aside(carried)
            return
        if _is_unchanged(carried, path):
            fs.delete_file(path)
            return
    except AbortedError:
        pass
    except NotFoundError:
        if not trees.is_taken(fs, path):
            return
    raise AbortedError("The file has changed since it was copied, so it stays", filename=path)


def _is_unchanged(carried: Carried, path: str) -> bool:
    item, before, stamp_tells, _ = carried
    fs = item.pair.src_fs
    if not isinstance(before, FileInfo):
        return fs.read_link(path) == before
    has_same_bytes = stamp_tells or have_same_bytes(fs, path, item.target.fs, item.destination)
    return has_same_bytes and dataclasses.replace(fs.file_info(path), path=before.path) == before


def _can_set_aside(fs: FileSystem) -> bool:
    # A wrapper that guards deletions must be shown the file's own name.
    is_guarded = backend_of(fs, "delete_file", "rename_file") is not backend_of(fs)
    return not (fs.capabilities.stages_writes or is_guarded)


def _delete_from_aside(carried: Carried) -> None:
    """Rename a file before the last look, so that a newcomer of its name is never deleted."""
    fs, path = carried.item.pair.src_fs, carried.item.entry.path
    aside = _paths.join(_paths.parent(path), temporary_name())
    try:
        fs.rename_file(path, aside, overwrite=False)
        if not _is_unchanged(carried, aside):
            raise no_longer_at_version(path)
        fs.delete_file(aside)
    except BaseException as error:
        try:
            with contextlib.suppress(NotFoundError), _cancellation.shielded():
                fs.rename_file(aside, path, overwrite=False)
        except OpError as failure:
            reason = f"The file may be left as {_paths.split(aside)[1]!r}: {failure.strerror}"
            raise type(failure)(reason, filename=path) from error
        raise


def sync_names(fs: FileSystem, paths: Iterable[str]) -> None:
    """Make these copies survive power loss, with the directories above them."""
    if disks.is_real(fs):
        os.sync()  # One call is quicker than one for each file, and needs no right to write.
    elif not fs.capabilities.stages_writes:
        synced: set[str] = set()
        for path in paths:
            while (parent := _paths.parent(path)) not in synced and not fs.is_root(path):
                with contextlib.suppress(PermissionError):  # This move made no such directory.
                    fs.sync_dir(parent)
                synced.add(path := parent)


def refuse_same_file(fs: FileSystem, old: str, other: FileSystem, new: str) -> None:
    """Look for one directory behind two filesystems, as with a shared home folder over SFTP."""
    if not trees.exists(other, new):
        return
    here, there = _paths.parent(old), _paths.split(_paths.follow_links(other.read_link, new))
    if there[1].casefold() != _paths.split(old)[1].casefold():
        return
    if is_one_directory(fs, here, other, there[0]):
        raise InvalidArgumentError("Cannot move a file onto itself", filename=old)


def is_one_directory(fs: FileSystem, here: str, other: FileSystem, there: str) -> bool:
    """Say whether a file that is made `there` shows `here`."""
    probe = temporary_name()
    copies.write_file(other, _paths.join(there, probe), b"")
    try:
        return trees.exists(fs, _paths.join(here, probe))
    finally:
        other.delete_file(_paths.join(there, probe))
