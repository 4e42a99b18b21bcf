"""Replacing a file that was read, unless someone else has changed it since."""

from __future__ import annotations

import contextlib
from dataclasses import replace

from tfenv.errors import AbortedError, UnimplementedError
from tfenv.fs._file_info import FileInfo
from tfenv.fs._interface import FileSystem, Writer
from tfenv.fs._ops import trees
from tfenv.fs._ops.atomic import open_atomic
from tfenv.fs._write_options import WriteOptions

# A store gives one of these to an object that was written with no type.
_NO_TYPE = ("application/octet-stream", "binary/octet-stream")


def open_replacement(
    fs: FileSystem, path: str, original: FileInfo, given: WriteOptions | None = None
) -> Writer:
    """Start an atomic write that replaces only `original`, and lays `given` over its attributes."""
    given = given or WriteOptions()
    if original.version is not None:
        options = replace(given, if_version=original.version, keeps_attributes=True)
        with contextlib.suppress(UnimplementedError):
            return open_atomic(fs, path, "w", durable=True, options=options)
    kept_type = None if original.content_type in _NO_TYPE else original.content_type
    options = WriteOptions(
        content_type=given.content_type or kept_type,
        metadata={**original.metadata, **given.metadata},
        headers={**original.headers, **given.headers},
    )
    return _CheckedLast(
        open_atomic(fs, path, "w", durable=True, options=options), fs, path, original
    )


class _CheckedLast:
    """A `Writer` for where no condition can be sent, which looks just before it publishes."""

    staged = True

    def __init__(self, writer: Writer, fs: FileSystem, path: str, original: FileInfo) -> None:
        self._writer, self._fs, self._path, self._original = writer, fs, path, original
        self.write, self.tell = writer.write, writer.tell
        self.sync, self.abort = writer.sync, writer.abort

    def close(self) -> None:
        fs, path = self._fs, self._path
        if not trees.exists(fs, path) or fs.file_info(path) != self._original:
            raise AbortedError("The file has changed since it was read", filename=path)
        self._writer.close()
