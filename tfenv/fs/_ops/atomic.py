"""The atomic write: fill a sibling file, sync it, rename it into place, sync the directory."""

from __future__ import annotations

import contextlib
import errno
import os

from tfenv.errors import NotFoundError, OpError, from_errno, naming
from tfenv.fs import _paths
from tfenv.fs._interface import FileSystem, Writer

TEMPORARY_PREFIX = ".tfenv-"


def open_atomic(
    fs: FileSystem, path: str, *, exclusive: bool, durable: bool, permissions: int | None = None
) -> Writer:
    """Do what `FileSystem.try_open_atomic` describes, on any filesystem."""
    writer = fs.try_open_atomic(path, exclusive=exclusive, durable=durable, permissions=permissions)
    if writer is not None:
        return writer
    if fs.stages_writes():
        return _PublishedOnClose(fs.open_write(path, "x" if exclusive else "w"))
    return SiblingWriter(fs, path, exclusive, durable, permissions)


class _PublishedOnClose:
    """A `Writer` over a staged one, whose own `sync` would publish half of the file."""

    staged = True

    def __init__(self, writer: Writer) -> None:
        self.write, self.tell = writer.write, writer.tell
        self.close, self.abort = writer.close, writer.abort

    def sync(self) -> None:
        pass


class SiblingWriter:
    """A `Writer` that replaces `path` on `close`. Without `durable` it skips both syncs."""

    staged = True

    def __init__(
        self,
        fs: FileSystem,
        path: str,
        exclusive: bool,
        durable: bool,
        permissions: int | None,
        token: str = "",
    ) -> None:
        self._fs = fs
        self._path = path
        self._exclusive = exclusive
        self._durable = durable
        with naming(path):
            self._target = _paths.follow_links(fs.read_link, path)
            replaces, old_permissions = self._inspect_target()
            self._directory = _paths.parent(self._target)
            name = TEMPORARY_PREFIX + (token or os.urandom(8).hex())
            self._temporary = _paths.join(self._directory, name)
            permissions = old_permissions if replaces else permissions
            self.sibling = fs.open_write(self._temporary, "x", permissions=permissions)
        self._sibling_is_open = True

    def _inspect_target(self) -> tuple[bool, int | None]:
        """Refuse now what the rename would later. Return whether the file exists, and its bits."""
        try:
            is_directory = self._fs.stat(self._target).is_directory
            permissions = None if is_directory else self._fs.permissions(self._target)
        except NotFoundError:
            if not self._path:
                raise
            exists, is_directory, permissions = False, self._target.endswith("/"), None
        else:
            exists = True
        if self._exclusive and (exists or self._target != self._path):
            raise from_errno(errno.EEXIST)
        if is_directory:
            raise from_errno(errno.EISDIR)
        return exists, permissions

    def write(self, data: bytes | memoryview) -> None:
        with naming(self._path):
            self.sibling.write(data)

    def tell(self) -> int:
        return self.sibling.tell()

    def sync(self) -> None:
        with naming(self._path):
            self.sibling.sync()

    def close(self) -> None:
        with naming(self._path):
            if self._durable:
                self.sibling.sync()
            self.sibling.close()
            self._sibling_is_open = False
            self._fs.rename_file(self._temporary, self._target, overwrite=not self._exclusive)
            if self._durable:
                self._fs.sync_dir(self._directory)

    def abort(self) -> None:
        if self._sibling_is_open:
            self.sibling.abort()
        with contextlib.suppress(OpError):
            self._fs.delete_file(self._temporary)
