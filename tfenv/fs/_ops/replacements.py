"""Replacing a file that was read, unless someone else has changed it since."""

from __future__ import annotations

import contextlib
from dataclasses import replace

from tfenv.errors import AbortedError, UnimplementedError
from tfenv.fs import _paths
from tfenv.fs._file_info import FileInfo
from tfenv.fs._interface import ABSENT, Editor, FileSystem, Writer, editor_of
from tfenv.fs._ops import copies, times
from tfenv.fs._ops.atomic import open_atomic
from tfenv.fs._ops.checksums import Checksum
from tfenv.fs._write_options import NO_TYPES, WriteOptions


class Original:
    """A file as it was read. `content` is set where `info` alone could miss a rival's change."""

    def __init__(self, fs: FileSystem, path: str) -> None:
        self._fs, self._path = fs, path
        self.info: FileInfo = fs.file_info(path)
        self.content: Checksum | None = None
        # A store through a mapping need not move a local file's version.
        self._version_tells = bool(self.info.version and _paths.scheme_of(path))

    def read_into(self, writer: Writer) -> None:
        self.content = None if self._version_tells else Checksum()
        with contextlib.closing(self._fs.open_read(self._path)) as reader:
            copies.pump(reader, writer, see=self.content.add if self.content else len)

    def check(self) -> None:
        fs, path = self._fs, self._path
        with contextlib.suppress(*ABSENT):
            has_same_bytes = self.content is None or self.content.matches(fs, path)
            if has_same_bytes and fs.file_info(path) == self.info:
                return
        raise AbortedError("The file has changed since it was read", filename=path)

    def open_replacement(self, given: WriteOptions | None = None) -> Writer:
        """Start an atomic write that replaces only this, and lays `given` over its attributes."""
        fs, path, info, given = self._fs, self._path, self.info, given or WriteOptions()
        if info.version is not None:
            options = replace(given, if_version=info.version, keeps_attributes=True)
            with contextlib.suppress(UnimplementedError):
                writer = open_atomic(fs, path, "w", durable=True, options=options)
                is_enough = self._version_tells and self.content is None
                return writer if is_enough else CheckedLast(writer, self)
        kept_type = None if info.content_type in NO_TYPES else info.content_type
        options = WriteOptions(
            content_type=given.content_type or kept_type,
            metadata={**times.without_time(info.metadata), **given.metadata},
            headers={**info.headers, **given.headers},
        )
        return CheckedLast(open_atomic(fs, path, "w", durable=True, options=options), self)


class CheckedLast:
    """A `Writer` for where no condition is enough, which looks just before it publishes."""

    staged = True

    def __init__(self, writer: Writer, original: Original) -> None:
        self.inner, self._original = writer, original
        self.write, self.tell = writer.write, writer.tell
        self.sync, self.abort = writer.sync, writer.abort

    @property
    def editor(self) -> Editor | None:
        return editor_of(self.inner)

    def close(self) -> None:
        self._original.check()
        self.inner.close()
