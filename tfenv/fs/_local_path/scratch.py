"""Folders and names on the real disk."""

from __future__ import annotations

import contextlib
import os
import shutil
import sys
import tempfile

from tfenv._interrupts import import_whole
from tfenv.errors import (
    FailedPreconditionError,
)
from tfenv.fs import _paths
from tfenv.fs._forwarding import backend_of
from tfenv.fs._interface import FileSystem
from tfenv.fs._local import LocalFileSystem
from tfenv.fs._ops.atomic import TEMPORARY_PREFIX
from tfenv.fs._transfer.disks import translating

DISK = LocalFileSystem()
# A name may have 255 bytes, and libraries make side files by adding to it, as in `-journal`.
_MAX_NAME_BYTES = 200


class Scratch:
    """A folder that only this user may enter, for a `with` block. A forked child leaves it be."""

    def __init__(self, path: str, parent: str | None = None) -> None:
        self._pid = os.getpid()
        with translating(parent or path):
            self.folder = tempfile.mkdtemp(prefix=TEMPORARY_PREFIX, dir=parent)

    def is_ours(self) -> bool:
        return os.getpid() == self._pid

    def __enter__(self) -> Scratch:
        return self

    def __exit__(self, *details: object) -> None:
        if not self.is_ours():
            return
        for folder, directories, _ in os.walk(self.folder):  # The block may have locked some.
            for directory in (os.path.join(folder, name) for name in directories):
                if not os.path.islink(directory):
                    with contextlib.suppress(OSError):
                        os.chmod(directory, 0o700)
        for _ in range(2):  # One failed call must not leave a copy of the user's data behind.
            with contextlib.suppress(OSError):
                shutil.rmtree(self.folder, ignore_errors=True)


def anchored(fs: FileSystem, path: str) -> str:
    """Make a path on the real disk absolute, since the block may change the working directory."""
    if not isinstance(backend_of(fs), LocalFileSystem) or not path or os.path.isabs(path):
        return path
    with translating(path):
        return os.path.join(os.getcwd(), path)


def base_name(path: str) -> str:
    """Return the last name in `path`, or as much of its end as a name on a disk can hold."""
    name = _paths.last_name(path)
    encoding = sys.getfilesystemencoding()
    encoded = os.path.basename(name).replace("\0", "_").encode(encoding, "replace")
    name = encoded[-_MAX_NAME_BYTES:].decode(encoding, "ignore")
    return "file" if name in ("", ".", "..") else name


def refuse_open_files(folder: str, path: str) -> None:
    """Raise if this process still writes to a file below `folder`, whose buffer may hold more."""
    import_whole("psutil")
    import psutil

    start, found = os.path.join(os.path.realpath(folder), ""), []
    with contextlib.suppress(psutil.Error, OSError):
        found = psutil.Process().open_files()
    for each in found:
        if each.path.startswith(start) and getattr(each, "mode", "r") != "r":
            name = os.path.basename(each.path)
            reason = f"Nothing is published, as {name!r} is still open; close it inside the block"
            raise FailedPreconditionError(reason, filename=path)
