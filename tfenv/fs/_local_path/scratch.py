"""Folders and names on the real disk."""

from __future__ import annotations

import contextlib
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator

from tfenv.errors import (
    OpError,
    from_os_error,
)
from tfenv.fs import _paths
from tfenv.fs._forwarding import backend_of
from tfenv.fs._interface import FileSystem
from tfenv.fs._local import LocalFileSystem
from tfenv.fs._ops.atomic import TEMPORARY_PREFIX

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
        shutil.rmtree(self.folder, ignore_errors=True)


@contextlib.contextmanager
def translating(path: str) -> Iterator[None]:
    try:
        yield
    except OpError:
        raise
    except OSError as error:
        raise from_os_error(error, path) from error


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
