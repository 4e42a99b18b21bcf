"""The atomic write: fill a sibling file, sync it, rename it into place, sync the directory."""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Iterator

from tfenv._interrupts import import_whole
from tfenv.errors import (
    AbortedError,
    NotFoundError,
    OpError,
    UnimplementedError,
    from_errno,
    naming,
)
from tfenv.fs import _paths
from tfenv.fs._interface import ABSENT, Editor, FileSystem, Writer, editor_of
from tfenv.fs._ops.finalizers import clean_up
from tfenv.fs._ops.locks import HeldLock
from tfenv.fs._write_options import WriteMode, WriteOptions, mode_with

TEMPORARY_PREFIX = ".tfenv-"


def open_atomic(
    fs: FileSystem, path: str, mode: WriteMode, *, durable: bool, permissions: int | None = None
) -> Writer:
    """Do what `FileSystem.try_open_atomic` describes, on any filesystem."""
    writer = fs.try_open_atomic(path, mode, durable=durable, permissions=permissions)
    if writer is not None:
        return writer
    if fs.stages_writes():
        return _PublishedOnClose(fs.open_write(path, mode))
    return SiblingWriter(fs, path, mode, durable, permissions)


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
    _owner = 0  # This process must remove the sibling, from before it is made until it is gone.
    _sibling_is_open = False

    def __init__(
        self,
        fs: FileSystem,
        path: str,
        mode: WriteMode,
        durable: bool,
        permissions: int | None,
        token: str = "",
    ) -> None:
        self._fs = fs
        self._path = path
        self._exclusive = mode == "x"
        options = WriteOptions.take(mode)
        self._if_version = options.if_version
        self._durable = durable
        with naming(path):
            self._target = _paths.follow_links(fs.read_link, path)
            replaces, old_permissions = self._inspect_target()
            self._directory = _paths.parent(self._target)
            if self._if_version is not None:
                self._check_promises()
                self._check_version()
            name = TEMPORARY_PREFIX + (token or os.urandom(8).hex())
            self._temporary = _paths.join(self._directory, name)
            permissions = old_permissions if replaces else permissions
            create = mode_with("x", options.content_type, options.metadata or None)
            self._owner = os.getpid()
            try:
                self.sibling = fs.open_write(self._temporary, create, permissions=permissions)
            except Exception:
                self._owner = 0
                raise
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

    def _check_promises(self) -> None:
        with contextlib.suppress(*ABSENT):  # Then the file is missing too, and at no version.
            promises = self._fs.describe(self._directory)
            if not (promises.has_locks and promises.atomic_rename):
                raise UnimplementedError(
                    f"if_version needs locks and atomic renames, which {promises.type} may lack"
                )

    def _check_version(self) -> None:
        try:
            version = self._fs.file_info(self._target).version
        except ABSENT:
            raise AbortedError("The file is no longer at that version") from None
        if version is None:
            raise UnimplementedError("if_version needs versions, which this filesystem lacks")
        if version != self._if_version:
            raise AbortedError("The file is no longer at that version")

    @contextlib.contextmanager
    def _at_expected_version(self) -> Iterator[None]:
        """Check the version, and keep others who check it waiting until the block has ended."""
        import_whole("zlib")
        import zlib

        # The lock has a file of its own, since the caller may hold one on the target. A disk may
        # ignore the case of names, so the lock does too.
        key = zlib.crc32(os.fsencode(_paths.split(self._target)[1].casefold()))
        lock = _paths.join(self._directory, f"{TEMPORARY_PREFIX}lock-{key:08x}")
        (hold := HeldLock()).take(self._fs, lock, blocking=True)
        try:
            self._check_version()
            yield
        finally:
            try:
                with contextlib.suppress(OpError):
                    self._fs.delete_file(lock)
            finally:
                hold.release()

    def write(self, data: bytes | memoryview) -> None:
        with naming(self._path):
            self.sibling.write(data)

    def tell(self) -> int:
        return self.sibling.tell()

    @property
    def editor(self) -> Editor | None:
        return editor_of(self.sibling)

    def sync(self) -> None:
        with naming(self._path):
            self.sibling.sync()

    def close(self) -> None:
        with naming(self._path):
            if self._durable:
                self.sibling.sync()
            self.sibling.close()
            self._sibling_is_open = False
            is_plain = self._if_version is None
            with contextlib.nullcontext() if is_plain else self._at_expected_version():
                self._fs.rename_file(self._temporary, self._target, overwrite=not self._exclusive)
            self._owner = 0
            if self._durable:
                self._fs.sync_dir(self._directory)

    def abort(self) -> None:
        if self._owner != os.getpid():
            return
        if self._sibling_is_open:
            self.sibling.abort()
            self._sibling_is_open = False
        with contextlib.suppress(OpError):
            self._fs.delete_file(self._temporary)
        self._owner = 0

    def __del__(self) -> None:
        if self._owner:
            clean_up(self.abort)
