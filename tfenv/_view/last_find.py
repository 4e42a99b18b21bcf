"""What a view remembers of its last `find` on a server.

pyarrow lists a dataset, and then checks and opens its files one after another, while it reads
them side by side. So a request for each check or opening would make a scan several times slower.
It reads whatever it opens, and the read finds any change. Other callers may act on the answer
alone, so they are never answered from here.
"""

from __future__ import annotations

import sys
from types import FrameType

from tfenv.clock import NANOS_PER_SECOND, Clock
from tfenv.errors import AbortedError
from tfenv.fs._file_info import FileInfo
from tfenv.fs._interface import FileSystem, Reader
from tfenv.fs._objects.changes import Changes
from tfenv.fs._ops import copies

_TRUSTED_NANOS = 10 * NANOS_PER_SECOND
# Reading this much takes about as long as one more request would.
_LARGEST_FILE_READ_WHOLE = 2 << 20
# This leaves room for a few of fsspec's wrappers between pyarrow and the view.
_MOST_CALLERS = 12


class LastFind:
    """The files below `top`, a store's name, until they are old or it is changed."""

    def __init__(self, top: str, clock: Clock, changes: Changes) -> None:
        self.files: dict[str, FileInfo] = {}
        self._top = top + "/"
        self._clock = clock
        self._trusted_until = clock.monotonic_nanos() + _TRUSTED_NANOS
        self._opened: set[str] = set()
        self._is_outdated = False
        changes.watch(self)

    def outdate(self, name: str) -> None:
        if name.startswith(self._top) or self._top.startswith(name + "/"):
            self._is_outdated = True

    def info_of(self, name: str, *, is_opening: bool = False) -> FileInfo | None:
        now, info = self._clock.monotonic_nanos(), self.files.get(name)
        if info is None or self._is_outdated or now >= self._trusted_until:
            return None
        if not _is_pyarrow_opening():
            return None
        if is_opening and name not in self._opened:  # A long scan is trusted while it moves on.
            self._opened.add(name)
            self._trusted_until = now + _TRUSTED_NANOS
        return info


def _is_pyarrow_opening() -> bool:
    """Look among the callers, since pyarrow asks with the same arguments as anyone else."""
    frame: FrameType | None = sys._getframe()
    for _ in range(_MOST_CALLERS):
        if not (frame := frame and frame.f_back):
            break
        if frame.f_globals.get("__name__") == "pyarrow.fs":
            return frame.f_code.co_name in ("open_input_file", "open_input_stream")
    return False


def open_reader(fs: FileSystem, path: str, name: str, found: LastFind | None) -> Reader:
    """Open a file, which the view calls `name`, with no request if `found` can describe it."""
    info = found.info_of(name, is_opening=True) if found else None
    if not (info and info.length):  # An empty file is never read, so a change would go unnoticed.
        return fs.open_read(path)
    if info.length <= _LARGEST_FILE_READ_WHOLE:
        return _SmallFile(fs, path, info.length)
    return fs.try_open_listed(info) or fs.open_read(path)


class _SmallFile:
    """A `Reader` that fetches all of its file at the first read."""

    def __init__(self, fs: FileSystem, path: str, size: int) -> None:
        self._fs, self._path, self._size = fs, path, size
        self._content: bytes | None = None

    def read(self, offset: int, n: int) -> bytes:
        if self._content is None:
            self._content = copies.read_file(self._fs, self._path)
        if len(self._content) != self._size:
            raise AbortedError("The file has changed since it was listed", filename=self._path)
        return self._content[offset : offset + n]

    def size(self) -> int:
        return self._size

    def close(self) -> None:
        self._content = None
