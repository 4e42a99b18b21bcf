"""The atomic write: fill a sibling file, sync it, rename it into place, sync the directory."""

from __future__ import annotations

import contextlib
import errno
from collections.abc import Iterator
from typing import TYPE_CHECKING

from tfenv.errors import NotFoundError, OpError, about, from_errno
from tfenv.fs import _paths

if TYPE_CHECKING:
    from tfenv.fs._interface import FileSystem

TEMPORARY_PREFIX = ".tfenv-"
_MAX_LINKS = 40


def follow_links(fs: FileSystem, path: str) -> str:
    """Return the name that a chain of links ends at, whether or not it exists."""
    current = path
    for _ in range(_MAX_LINKS):
        target = fs.read_link(current)
        if target is None:
            return current
        is_whole = target.startswith("/") or _paths.scheme_of(target)
        current = target if is_whole else _paths.join(_paths.parent(current), target)
    raise from_errno(errno.ELOOP, path)


@contextlib.contextmanager
def naming(path: str) -> Iterator[None]:
    """Make any error in the block name `path`."""
    try:
        yield
    except OpError as error:
        about(error, path)
        raise


class SiblingWriter:
    """A `Writer` that replaces `path` on `close`. Without `durable` it skips both syncs."""

    staged = True

    def __init__(
        self, fs: FileSystem, path: str, token: str, *, exclusive: bool, durable: bool
    ) -> None:
        self._fs = fs
        self._path = path
        self._exclusive = exclusive
        self._durable = durable
        with naming(path):
            self._target = follow_links(fs, path)
            self.replaces, permissions = self._inspect_target()
            self._directory = _paths.parent(self._target)
            self._temporary = _paths.join(self._directory, TEMPORARY_PREFIX + token)
            self.sibling = fs.open_write(self._temporary, "x", permissions=permissions)
        self._sibling_is_open = True

    def _inspect_target(self) -> tuple[bool, int | None]:
        """Refuse now what the rename would refuse later. Return: does it exist, and its bits."""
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
