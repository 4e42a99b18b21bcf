"""A folder on the real disk that stands for a directory."""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Iterator

from tfenv.errors import NotFoundError, PermissionDeniedError, from_errno
from tfenv.fs._forwarding import backend_of
from tfenv.fs._interface import FileSystem
from tfenv.fs._local import LocalFileSystem
from tfenv.fs._local_path.scratch import DISK, Scratch, anchored, base_name
from tfenv.fs._ops import listings, trees
from tfenv.fs._ops.batches import NewBatch
from tfenv.fs._transfer import copy_tree


@contextlib.contextmanager
def local_directory(fs: FileSystem, path: str, mode: str, new_batch: NewBatch) -> Iterator[str]:
    path = anchored(fs, path)
    if mode == "r" and type(backend_of(fs, "open_read", "list_dir")) is LocalFileSystem:
        fs.stat(path)  # With its final slash, this refuses a file too.
        yield path.rstrip("/") or "/"
        return
    if mode != "r":
        _refuse_hopeless_write(fs, path)
    with Scratch(path) as scratch:
        name = os.path.join(scratch.folder, base_name(path))
        if mode == "w":
            DISK.create_dir(name)
        else:
            copy_tree(fs, path, DISK, name, new_batch)
        before = _versions(name) if mode == "r+" else set()
        yield name
        if mode != "r" and scratch.is_ours():
            # Writing back a file that the block left alone could undo someone else's change.
            unchanged = {each for each, _ in before & _versions(name)} if before else set()
            copy_tree(DISK, name, fs, path, new_batch, left_out=unchanged)


def _refuse_hopeless_write(fs: FileSystem, path: str) -> None:
    """Fail before the block does its work, if the path is a file or nothing can be written."""
    with contextlib.suppress(NotFoundError, PermissionDeniedError):
        fs.stat(path)
    if trees.ask_nearest(fs, path, fs.describe, missing_ok=True).is_read_only:
        raise from_errno(errno.EROFS, path)


def _versions(top: str) -> set[tuple[str, str | None]]:
    return {(info.path, info.version) for info in listings.list_files(DISK, top, top)}
