"""A folder on the real disk that stands for a directory."""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Iterator
from typing import NoReturn

from tfenv import _cancellation
from tfenv.errors import (
    AbortedError,
    NotFoundError,
    OpError,
    PermissionDeniedError,
    from_errno,
    redact,
)
from tfenv.fs import _access, _paths
from tfenv.fs._forwarding import backend_of
from tfenv.fs._interface import ABSENT, FileSystem
from tfenv.fs._local import LocalFileSystem
from tfenv.fs._local.versions import is_in_memory
from tfenv.fs._local_path.scratch import DISK, Scratch, anchored, base_name, refuse_open_files
from tfenv.fs._objects.names import ancestors
from tfenv.fs._ops import trees
from tfenv.fs._ops.atomic import temporary_name
from tfenv.fs._ops.batches import map_side_by_side
from tfenv.fs._ops.checksums import Checksum
from tfenv.fs._transfer import disks, plans
from tfenv.fs._transfer.engine import Copy, Tools
from tfenv.fs._transfer.moves import Move
from tfenv.fs._transfer.plans import Pair
from tfenv.fs._transfer.sources import Entry, Source, entry_at
from tfenv.fs._transfer.targets import Target

# This maps each name in a folder to what differs when that has changed, or to None for a directory.
_Stamps = dict[str, str | None]


@contextlib.contextmanager
def local_directory(fs: FileSystem, path: str, mode: str, tools: Tools) -> Iterator[str]:
    path = anchored(fs, path)
    if mode == "r" and type(backend_of(fs, "open_read", "list_dir")) is LocalFileSystem:
        fs.stat(path)  # With its final slash, this refuses a file too.
        yield path.rstrip("/") or "/"
        return
    if mode != "r":
        _refuse_hopeless_write(fs, path)
    with Scratch(path) as scratch:
        name = os.path.join(scratch.folder, base_name(path))
        edit = _Edit(fs, path, name, tools)
        if mode == "w":
            DISK.create_dir(name)
        else:
            edit.download(remembers=mode == "r+")
        yield name
        if mode != "r" and scratch.is_ours():
            refuse_open_files(name, path)
            edit.publish()


def _refuse_hopeless_write(fs: FileSystem, path: str) -> None:
    """Fail before the block does its work, if the path is a file or nothing can be written."""
    with contextlib.suppress(NotFoundError, PermissionDeniedError):
        fs.stat(path)
    if trees.ask_nearest(fs, path, fs.describe, missing_ok=True).is_read_only:
        raise from_errno(errno.EROFS, path)


def _raise(error: OpError) -> NoReturn:
    raise error


def _stamps(folder: str) -> _Stamps:
    stamps: _Stamps = {}
    hides_stores = is_in_memory(folder)  # A store through a mapping may move no time there.
    for entry in Source(DISK, folder, keeps_links=True).entries(_raise):
        stamps |= dict.fromkeys(ancestors(entry.name))
        if entry.kind != "file":
            stamps[entry.name] = DISK.read_link(entry.path)
        elif (version := DISK.file_info(entry.path).version) and hides_stores:
            stamps[entry.name] = f"{version} {vars(Checksum.of(DISK, entry.path))}"
        else:
            stamps[entry.name] = version or "a special file"
    return stamps


class _Edit:
    """What a block does to `folder`, and the carrying of that to the directory `path`."""

    def __init__(self, fs: FileSystem, path: str, folder: str, tools: Tools) -> None:
        self._fs, self._path, self._folder, self._tools = fs, path, folder, tools
        self._target = Target(fs, path)
        self._originals: dict[str, Entry] | None = None
        self._contents: dict[str, Checksum] = {}
        self._before: _Stamps = {}

    def download(self, *, remembers: bool) -> None:
        fs, source = self._fs, Source(self._fs, self._path)
        if remembers:  # This comes first, so that no change that the copy has missed is overlooked.
            entries = plans.named(source, source.entries(_raise), _raise)
            self._originals = {name: entry for entry, name in entries if entry.kind == "file"}
        Copy(self._tools).run([Pair(fs, self._path, DISK, self._folder, is_tree=True)])
        self._before = _stamps(self._folder) if remembers else {}
        for name, entry in (self._originals or {}).items():
            if entry.version is None and name in self._before:
                self._contents[name] = Checksum.of(DISK, os.path.join(self._folder, name))

    def publish(self) -> None:
        """Send what has changed to a folder of its own, and only then rename it into place."""
        fs, now = self._fs, _stamps(self._folder)
        if not self._before and not (
            trees.is_directory(fs, self._path) and fs.list_dir(self._path)
        ):
            Copy(self._tools).run([Pair(DISK, self._folder, fs, self._path, is_tree=True)])
            return
        before = self._before
        # Writing back a file that the block left alone could undo someone else's change.
        changed = [name for name in now if name not in before or now[name] != before[name]]
        gone = {
            name
            for name in before
            if name not in now or (now[name] is None) != (before[name] is None)
        }
        staging = _paths.join(self._path, temporary_name())
        try:
            self._stage(changed, now, staging)
            names = sorted({*changed, *gone})
            map_side_by_side(
                lambda name: self._check(name, now, gone), names, self._tools.new_batch
            )
            in_the_way = {
                name
                for name in gone
                if name in now or any(now.get(each) for each in ancestors(name))
            }
            self._delete(in_the_way)
        except BaseException:
            with contextlib.suppress(OpError), _cancellation.shielded():
                trees.delete_recursively(fs, staging)
            raise
        if changed:
            try:
                Move(self._tools, merges=True).run(
                    [Pair(fs, staging, fs, self._path, is_tree=True)]
                )
            except OpError as error:
                error.add_note(f"The files that are not yet in place are in {redact(staging)!r}.")
                raise
        self._delete(gone - in_the_way)

    def _stage(self, changed: list[str], now: _Stamps, staging: str) -> None:
        fs, above = self._fs, {each for name in changed for each in ancestors(name)}
        files = [name for name in changed if now[name] is not None]
        # A file that is replaced keeps who may use it, which a rename alone would not see to.
        for name in [] if fs.capabilities.is_store or disks.is_real(fs) else files:
            with contextlib.suppress(OSError):
                if bits := fs.permissions(self._target.path_of(name)):
                    os.chmod(os.path.join(self._folder, name), bits | 0o400, follow_symlinks=False)
        sent = [name for name in changed if name not in above]
        Copy(self._tools).run(
            [Pair(DISK, os.path.join(self._folder, n), fs, staging, n) for n in sent]
        )
        for name in files if disks.is_real(fs) else []:
            new, old = os.path.join(staging, name), self._target.path_of(name)
            if os.path.isfile(old) and not os.path.islink(new):
                _access.inherit(new, old)

    def _check(self, name: str, now: _Stamps, gone: set[str]) -> None:
        """Raise if a rival has changed this name, or if what has it cannot be replaced."""
        fs, original = self._fs, (self._originals or {}).get(name)
        path, found = original.path if original else self._target.path_of(name), None
        with contextlib.suppress(*ABSENT):
            found = entry_at(fs, path)
        is_file = found is not None and found.kind == "file"
        if self._originals is not None and fs.read_link(path) is None and (is_file or original):
            content = self._contents.get(name)
            # Some listings give a coarser time than a request does, so a version is preferred.
            is_same = found and original and _stamp(found) == _stamp(original)
            if (found or name in now) and not (
                is_same and (content is None or content.matches(fs, path))
            ):
                raise AbortedError("The file has changed since it was read", filename=path)
        if name in now and name not in gone and not any(each in gone for each in ancestors(name)):
            if now[name] is None or not self._before.get(name):
                self._target.refuse_link(name)
            if found and is_file == (now[name] is None):
                raise from_errno(errno.ENOTDIR if is_file else errno.EISDIR, path)

    def _delete(self, names: set[str]) -> None:
        fs, originals = self._fs, self._originals or {}

        def delete_file(name: str) -> None:
            original = originals.get(name) or Entry(self._target.path_of(name), name)
            with contextlib.suppress(NotFoundError):
                if not (
                    original.version and fs.try_delete_version(original.path, original.version)
                ):
                    fs.delete_file(original.path)

        files = [name for name in names if self._before[name] is not None]
        map_side_by_side(delete_file, files, self._tools.new_batch)
        for name in sorted(names.difference(files), reverse=True):
            trees.delete_emptied(fs, self._target.path_of(name))


def _stamp(entry: Entry) -> object:
    return entry.version or (entry.length, entry.mtime_nsec)
