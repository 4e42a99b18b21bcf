"""Which part of the fake disk serves which scheme."""

from __future__ import annotations

from collections.abc import Callable

from tfenv.clock import Clock
from tfenv.fs._interface import FileSystem
from tfenv.fs._schemes import SCHEMES
from tfenv.testing._disk.disk import Disk
from tfenv.testing._disk.faults import Faults
from tfenv.testing._disk.faulty import FaultyObjects, FaultyPosix
from tfenv.testing._disk.posix import PosixFileSystem, SftpFileSystem
from tfenv.testing._disk.store import FakeStore


class FakeBackends:
    """Implements `Backends`. Every scheme is served, and none leaves the process."""

    def __init__(
        self, disk: Disk, faults: Faults, clock: Clock, new_token: Callable[[], str]
    ) -> None:
        self._disk = disk
        self._faults = faults
        self._clock = clock
        self._new_token = new_token
        self.posix = PosixFileSystem(disk)
        self.local = FaultyPosix(self.posix, faults, new_token)

    def open(self, scheme: str) -> FileSystem:
        if scheme == "sftp":
            return FaultyPosix(SftpFileSystem(self._disk), self._faults, self._new_token)
        return FaultyObjects(FakeStore(self._disk, scheme), self._faults)

    def adapt(self, scheme: str, fs: object) -> FileSystem:
        from tfenv.fs import _fsspec

        return _fsspec.adapt(scheme, fs, {}, self._clock)

    def schemes(self) -> list[str]:
        return list(SCHEMES)
