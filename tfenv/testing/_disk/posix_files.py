"""The fake disk's open files. Like descriptors, they hold an inode and not its name."""

from __future__ import annotations

from tfenv.testing._disk.disk import Disk
from tfenv.testing._disk.nodes import File


class _Handle:
    """Made while the disk's lock is held."""

    def __init__(self, disk: Disk, file: File) -> None:
        self._disk = disk
        self._file = file
        self._is_open = True
        file.handles += 1

    def close(self) -> None:
        with self._disk.lock:
            if self._is_open:
                self._is_open = False
                self._file.handles -= 1
                self._file.free_if_unused()


class PosixReader(_Handle):
    """A `Reader`."""

    def read(self, offset: int, n: int) -> bytes:
        with self._disk.lock:
            return bytes(self._file.data[offset : offset + n])

    def size(self) -> int:
        with self._disk.lock:
            return len(self._file.data)


class PosixWriter(PosixReader):
    """A `Writer` that changes the file in place, and is its own `Editor`."""

    staged = False
    can_read = True

    def __init__(self, disk: Disk, file: File, path: str, *, appends: bool) -> None:
        super().__init__(disk, file)
        self._path = path
        self._appends = appends
        self._position = len(file.data)

    def write(self, data: bytes | memoryview) -> None:
        with self._disk.lock:
            offset = len(self._file.data) if self._appends else self._position
            self._disk.write(self._file, offset, bytes(data), self._path)
            self._position += len(data)

    def tell(self) -> int:
        return self._position

    @property
    def editor(self) -> PosixWriter:
        return self

    def seek(self, offset: int) -> None:
        self._position = offset

    def truncate(self, length: int) -> None:
        with self._disk.lock:
            self._disk.truncate(self._file, self._path, length)

    def sync(self) -> None:
        with self._disk.lock:
            self._disk.sync_file(self._file, self._path, succeeds=True)

    def fail_sync(self) -> None:
        """Leave the unsynced bytes readable, and out of reach of any later sync."""
        with self._disk.lock:
            self._disk.sync_file(self._file, self._path, succeeds=False)

    abort = _Handle.close
