"""The checks of gcsfs's option `consistency`.

GCS has a checksum only for a whole object, so only a complete download is checked: `read_file`, a
copy, an append, or an open file that is read from start to end, whose last read raises the
`DataLossError`. An object with no MD5, such as a composite one, is checked by its CRC32C.
"""

from __future__ import annotations

import base64
import hashlib
import threading
from collections.abc import Mapping
from typing import Any

from tfenv._interrupts import import_whole
from tfenv.errors import DataLossError, UnimplementedError

# An object's description and the header `X-Goog-Hash` have different names for a checksum.
FIELD_OF_CHECKSUM = {"md5": "md5Hash", "crc32c": "crc32c"}


class Digest:
    """The length of some bytes, and their checksum if `kind` names one."""

    def __init__(self, kind: str) -> None:
        self.kind = kind
        self.length = 0
        self._hash: Any = None
        if kind == "md5":
            self._hash = hashlib.md5(usedforsecurity=False)
        elif kind == "crc32c":
            import_whole("google_crc32c")
            import google_crc32c  # It warns on import where it has no compiled part.

            self._hash = google_crc32c.Checksum()  # type: ignore[no-untyped-call]

    def update(self, data: bytes) -> None:
        self.length += len(data)
        if self._hash:
            self._hash.update(data)

    def checksums(self) -> dict[str, str]:
        return {self.kind: base64.b64encode(self._hash.digest()).decode()} if self._hash else {}

    def difference(self, length: int, checksums: Mapping[str, str]) -> str | None:
        """Say how these bytes differ from those that the server describes, if they do."""
        if length != self.length:
            return f"{self.length} bytes here and {length} on the server"
        for kind, ours in self.checksums().items():
            if checksums.get(kind, ours) != ours:
                return f"{kind} {ours} here and {checksums[kind]!r} on the server"
        return None


class ReadCheck:
    """Checks one reader's ranges of an object, once they have covered it all in order.

    GCS has no checksum for a part of an object. A failed check fails every later read.
    """

    def __init__(self, consistency: str, length: int, checksums: Mapping[str, str]) -> None:
        # A composite object has no MD5, and every object has a CRC32C.
        self._kind = "crc32c" if consistency == "md5" and "md5" not in checksums else consistency
        self._length = length
        self._checksums = checksums
        self._lock = threading.Lock()
        self._digest: Digest | None = None
        self._difference: str | None = None

    def add(self, start: int, data: bytes) -> None:
        if self._kind in FIELD_OF_CHECKSUM and self._kind not in self._checksums:
            raise UnimplementedError("The server gave no checksum, which consistency needs")
        with self._lock:
            digest = self._digest = self._digest or Digest(self._kind)
            if start <= digest.length and not self._difference:
                digest.update(data[digest.length - start :])
                if digest.length >= self._length:
                    self._difference = digest.difference(self._length, self._checksums)
                    self._digest = None
        if self._difference:
            raise DataLossError(f"The download was damaged on its way: {self._difference}")
