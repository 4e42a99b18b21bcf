"""The atomic write: fill a sibling file, sync it, rename it into place, sync the directory."""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

from tfenv._interrupts import import_whole
from tfenv.errors import (
    NotFoundError,
    OpError,
    PermissionDeniedError,
    UnimplementedError,
    from_errno,
    naming,
)
from tfenv.fs import _access, _paths
from tfenv.fs._interface import (
    ABSENT,
    Editor,
    FileSystem,
    WriteMode,
    Writer,
    editor_of,
    no_longer_at_version,
    passing,
    refuse_condition,
)
from tfenv.fs._ops.finalizers import clean_up
from tfenv.fs._ops.locks import HeldLock

if TYPE_CHECKING:
    from tfenv.fs._write_options import WriteOptions

TEMPORARY_PREFIX = ".tfenv-"


def temporary_name() -> str:
    return TEMPORARY_PREFIX + os.urandom(8).hex()


def open_atomic(
    fs: FileSystem,
    path: str,
    mode: WriteMode,
    *,
    durable: bool,
    permissions: int | None = None,
    options: WriteOptions | None = None,
) -> Writer:
    """Do what `FileSystem.try_open_atomic` describes, on any filesystem."""
    if fs.capabilities.stages_writes:
        if not fs.capabilities.checks_versions:
            refuse_condition(options, path)
        return _PublishedOnClose(fs.open_write(path, mode, **passing(options, fs.open_write, path)))
    more = passing(options, fs.try_open_atomic, path)
    writer = fs.try_open_atomic(path, mode, durable=durable, permissions=permissions, **more)
    return (
        SiblingWriter(fs, path, mode, durable, permissions, options) if writer is None else writer
    )


def keep_time(fs: FileSystem, path: str, mtime_nsec: int) -> None:
    """Set a file's time, unless that is refused. Its content is then compared the next time."""
    with contextlib.suppress(PermissionDeniedError, UnimplementedError):
        fs.set_times(path, mtime_nsec)


class _PublishedOnClose:
    """A `Writer` over a staged one, whose own `sync` would publish half of the file."""

    staged = True

    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self.write, self.tell = writer.write, writer.tell
        self.close, self.abort = writer.close, writer.abort
        self.begin_close = getattr(writer, "begin_close", None)

    @property
    def published_version(self) -> str | None:
        return getattr(self._writer, "published_version", None)

    def sync(self) -> None:
        pass


class SiblingWriter:
    """A `Writer` that replaces `path` on `close`. Without `durable` it skips both syncs.

    `is_on_disk` says whether `fs` is the real disk, or is None if wrappers hide that.
    """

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
        options: WriteOptions | None = None,
        *,
        is_on_disk: bool | None = None,
        token: str = "",
    ) -> None:
        self._fs = fs
        self._path = path
        self._exclusive = mode == "x"
        self._if_version = options.if_version if options else None
        self._mtime_nsec = options.mtime_nsec if options else None
        self._durable = durable
        with naming(path):
            self._target = _paths.follow_links(fs.read_link, path)
            replaces, old_permissions = self._inspect_target()
            self._directory = _paths.parent(self._target)
            if self._if_version is not None:
                self._check_promises()
                self._check_version()
            name = TEMPORARY_PREFIX + token if token else temporary_name()
            self._temporary = _paths.join(self._directory, name)
            permissions = old_permissions if replaces else permissions
            # Until a file has the old one's group and access list, only its owner may open it.
            first_bits = 0o600 if replaces and is_on_disk else permissions
            more = passing(options and options._attributes(), fs.open_write, path)
            self._owner = os.getpid()
            try:
                self.sibling = fs.open_write(self._temporary, "x", permissions=first_bits, **more)
            except Exception:
                self._owner = 0
                raise
            self._sibling_is_open = True
            if replaces and is_on_disk is not False:
                self._inherit_access(permissions)

    def _inherit_access(self, permissions: int | None) -> None:
        # A wrapper may have changed the path, or the writer, but is unlikely to change both.
        is_local = hasattr(type(self.sibling), "path_on_disk")
        new = self.sibling.path_on_disk if is_local else self._temporary  # type: ignore[attr-defined]
        if _paths.scheme_of(new) or not os.path.lexists(new):
            return
        old = os.path.join(os.path.dirname(new), _paths.split(self._target)[1])
        try:
            try:
                _access.inherit(new, old, permissions)
            except NotFoundError:  # The old file has just gone, so only its bits are left.
                _access.inherit(new, new, permissions)
        except BaseException:
            self.abort()
            raise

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
            raise no_longer_at_version() from None
        if version is None:
            raise UnimplementedError("if_version needs versions, which this filesystem lacks")
        if version != self._if_version:
            raise no_longer_at_version()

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
            if self._mtime_nsec is not None:
                keep_time(self._fs, self._temporary, self._mtime_nsec)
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
