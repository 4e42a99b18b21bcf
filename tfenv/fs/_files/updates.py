"""The writers behind the `+` modes: in place where that can be done, or else on a scratch file."""

from __future__ import annotations

import errno
from collections.abc import Callable

from tfenv.errors import InvalidArgumentError, NotFoundError, from_errno
from tfenv.fs._interface import (
    Editor,
    FileSystem,
    UpdateMode,
    WriteMode,
    Writer,
    editor_of,
    passing,
)
from tfenv.fs._ops import copies
from tfenv.fs._ops.atomic import open_atomic
from tfenv.fs._ops.checksums import Checksum
from tfenv.fs._ops.replacements import Original
from tfenv.fs._write_options import WriteOptions


def open_update(
    fs: FileSystem,
    path: str,
    action: UpdateMode,
    options: WriteOptions | None,
    new_scratch_file: Callable[[], Writer],
    *,
    atomic: bool,
) -> Writer:
    """Return a writer with an `Editor` that can read, over the content that `action` keeps."""
    if atomic and action == "a":
        raise InvalidArgumentError("An append cannot be atomic", filename=path)
    has_attributes = options is not None and fs.capabilities.keeps_attributes
    if (
        not (atomic or has_attributes)
        and (in_place := fs.try_open_update(path, action)) is not None
    ):
        return in_place
    destination = _Destination(fs, path, action, options, atomic=atomic)
    writer = destination.open()
    try:
        editor = editor_of(writer)
        if not (atomic and editor and editor.can_read):
            writer = _ScratchWriter(new_scratch_file(), destination, writer)
        if destination.original:
            content = writer.scratch if isinstance(writer, _ScratchWriter) else writer
            destination.original.read_into(content)
    except BaseException:
        writer.abort()
        raise
    return writer


class _Destination:
    """Opens the writers that publish. A file that was read is replaced only if it is unchanged."""

    def __init__(
        self,
        fs: FileSystem,
        path: str,
        action: UpdateMode,
        options: WriteOptions | None,
        *,
        atomic: bool,
    ) -> None:
        self._fs, self._path, self._options = fs, path, options
        self._keeps_content = action in "ra"
        self._mode: WriteMode = "w" if action == "r" else action
        self.is_atomic = atomic
        self.original: Original | None = None
        try:
            self.original = Original(fs, path) if self._keeps_content else None
        except NotFoundError:
            if action == "r":
                raise
        if self.original and self.original.info.is_directory:
            raise from_errno(errno.EISDIR, path)

    def open(self) -> Writer:
        fs, path, options = self._fs, self._path, self._options
        if self.original:
            return self.original.open_replacement(options)
        if self.is_atomic:
            return open_atomic(fs, path, self._mode, durable=True, options=options)
        return fs.open_write(path, self._mode, **passing(options, fs.open_write, path))

    def note_published(self, writer: Writer, content: Checksum) -> None:
        self._mode, self.is_atomic = "w", True
        if self._keeps_content:
            self.original = Original(self._fs, self._path)
            # A rival may have come since, so only the writer knows which version is its own.
            version = getattr(writer, "published_version", None)
            if version is None or version != self.original.info.version:
                self.original.content = content

    @property
    def changes_attributes(self) -> bool:
        return bool(self._options and self._options._attributes())


class _ScratchWriter:
    """A `Writer` and `Editor` on a scratch file, all of which is published by `sync` and `close`.

    `opened` is a writer from `destination`, which has shown that the write can begin.
    """

    staged = True
    can_read = True

    def __init__(self, scratch: Writer, destination: _Destination, opened: Writer) -> None:
        editor = editor_of(scratch)
        assert editor
        self.scratch, self._content = scratch, editor
        self.tell, self.seek, self.size, self.read = (
            scratch.tell,
            editor.seek,
            editor.size,
            editor.read,
        )
        self._destination = destination
        self._publishes_on_sync = not destination.is_atomic
        self._has_changed = destination.original is None or destination.changes_attributes
        self._opened: Writer | None = opened
        if destination.original:  # A later writer checks again that nobody has changed the file.
            self._abort_opened()

    @property
    def editor(self) -> Editor:
        return self

    def write(self, data: bytes | memoryview) -> None:
        self._has_changed = True
        self.scratch.write(data)

    def truncate(self, length: int) -> None:
        self._has_changed = True
        self._content.truncate(length)

    def sync(self) -> None:
        if self._publishes_on_sync and self._has_changed:
            content = Checksum()
            self._destination.note_published(self._publish(content), content)

    def close(self) -> None:
        if self._has_changed:
            self._publish(None)
        self.scratch.abort()

    def abort(self) -> None:
        self._abort_opened()
        self.scratch.abort()

    def _publish(self, synced: Checksum | None) -> Writer:
        """Upload it all. For a sync, which more writes may follow, add it to `synced` too."""
        writer, self._opened = self._opened or self._destination.open(), None
        with copies.completing(writer):
            copies.pump(self._content, writer, see=synced.add if synced else len)
            if synced:
                writer.sync()
        self._has_changed = False
        return writer

    def _abort_opened(self) -> None:
        opened, self._opened = self._opened, None
        if opened:
            opened.abort()
