"""Finding out from a file's bytes whether it has changed, where its time cannot tell."""

from __future__ import annotations

import contextlib
import sys
import zlib

from tfenv.fs._interface import FileSystem
from tfenv.fs._ops.copies import chunks_of


class Checksum:
    """Stands for the bytes that were read. It is quick, and no defence against a forger."""

    def __init__(self) -> None:
        self.length = self._value = 0

    def add(self, chunk: bytes) -> None:
        self.length, self._value = self.length + len(chunk), zlib.crc32(chunk, self._value)

    @staticmethod
    def of(fs: FileSystem, path: str, most_bytes: int = sys.maxsize) -> Checksum:
        found = Checksum()
        fs.file_info(path)  # This makes a cache drop what it has of an older version.
        with contextlib.closing(fs.open_read(path)) as reader:
            for chunk in chunks_of(reader, most_bytes):
                found.add(chunk)
        return found

    def matches(self, fs: FileSystem, path: str, *, may_have_grown: bool = False) -> bool:
        """Read a file, and say whether it holds the same bytes."""
        return vars(self) == vars(self.of(fs, path, self.length if may_have_grown else sys.maxsize))
