"""Reading one range of a file."""

from __future__ import annotations

import contextlib

from tfenv._checks import whole_number
from tfenv.fs._interface import FileSystem

# No file is this long, and a server can still read the number.
_FARTHEST = 1 << 62


def read_range(fs: FileSystem, path: str, offset: int, length: int | None) -> bytes:
    """Do what `Env.read_file` does with an offset or a length."""
    offset = min(whole_number(offset, "offset", at_least=0), _FARTHEST)
    if length is not None:
        length = min(whole_number(length, "length", at_least=0), _FARTHEST - offset)
    if (data := fs.try_read_range(path, offset, length)) is not None:
        return data
    with contextlib.closing(fs.open_read(path)) as reader:
        # The stated size is not trusted, since a file in /proc holds more than that.
        return reader.read(offset, _FARTHEST - offset if length is None else length)
