"""The SFTP backend: real directories, so it follows the local rules.

`stat` takes one round trip. `create_dir`, `delete_file` and `delete_dir` take two, as they look
first, to tell a dead connection from a lost reply. A listing takes three for each directory, one
for each batch of names (100 on OpenSSH), one for each link, and two more for each entry if the
server sends no file types. Deleting a tree adds one for each entry, and two more. The log has one
line for a listing, a read or a write, whose blocks travel together.

Reading all the lines of a 1 MiB file through `open` takes at most eight.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import posixpath
import sys
from collections.abc import Awaitable, Callable, Hashable, Iterator, Mapping
from typing import Any, TypeVar

from asyncssh import FXF_APPEND, FXF_CREAT, FXF_EXCL, FXF_READ, FXF_TRUNC, FXF_WRITE, SFTPAttrs

from tfenv.clock import NANOS_PER_SECOND
from tfenv.errors import (
    FailedPreconditionError,
    InvalidArgumentError,
    NotFoundError,
    OpError,
    PermissionDeniedError,
    UnimplementedError,
    UnknownError,
    from_errno,
    naming,
)
from tfenv.fs import _paths
from tfenv.fs._clients.client import PerProcess, translating, warn_of_idle_options
from tfenv.fs._clients.sftp.connection import parse_authority
from tfenv.fs._clients.sftp.files import Handle, SftpReader, SftpWriter
from tfenv.fs._clients.sftp.paths import DIRECTORY, LINK, REGULAR, Remote, unless_refused
from tfenv.fs._clients.sftp.session import Link, Session
from tfenv.fs._file_info import FileInfo
from tfenv.fs._interface import (
    ABSENT,
    Details,
    DirEntry,
    FileStatistics,
    FileSystem,
    UpdateMode,
    WriteMode,
    refuse_condition,
)
from tfenv.fs._ops import atomic, trees
from tfenv.fs._retrier import TRANSIENT, Retrier
from tfenv.fs._retrying import changing_nothing, with_retried_calls
from tfenv.fs._types import FsInfo
from tfenv.fs._write_options import WriteOptions

T = TypeVar("T")

_CREATION = {"w": FXF_TRUNC, "a": FXF_APPEND, "x": FXF_EXCL}
_LAST_SECOND = (1 << 32) - 1


class SftpFileSystem(FileSystem):
    """Serves `sftp://user:password@host:port/path`, where the options fill in what is left out.

    Registered under another scheme, all of a URL is the path.
    """

    def __init__(self, options: Mapping[str, Any], scheme: str, retrier: Retrier) -> None:
        warn_of_idle_options("fsspec", options, "temppath")
        self._options = options
        self._scheme = scheme
        self._retrier = retrier
        self._sessions: dict[str, PerProcess[Session]] = {}

    def open_read(self, path: str) -> SftpReader:
        async def begin(remote: Remote) -> Handle:
            handle = await Handle.open(remote, FXF_READ)
            if (await handle.describe()).type == DIRECTORY:
                raise from_errno(errno.EISDIR)
            return handle

        with self._explaining(path, if_directory=errno.EISDIR):
            return SftpReader(self._locate(path)[0], self._run(path, begin))

    def try_read(self, path: str) -> bytes:
        with contextlib.closing(self.open_read(path)) as reader:
            return reader.read(0, sys.maxsize)

    def open_write(
        self,
        path: str,
        mode: WriteMode,
        *,
        permissions: int | None = None,
        options: WriteOptions | None = None,
    ) -> SftpWriter:
        refuse_condition(options, path)
        return self._open_writer(path, mode, FXF_WRITE, permissions)

    def try_open_update(self, path: str, mode: UpdateMode) -> SftpWriter:
        return self._open_writer(path, mode, FXF_WRITE | FXF_READ, None)

    def _open_writer(
        self, path: str, mode: UpdateMode, access: int, permissions: int | None
    ) -> SftpWriter:
        async def begin(remote: Remote) -> SftpWriter:
            flags = access if mode == "r" else access | FXF_CREAT | _CREATION[mode]
            handle = await Handle.open(remote, flags, permissions)
            if permissions is not None:  # The server's umask may have cleared some bits.
                with unless_refused():
                    await remote.ask("chmod", permissions)
            position = await handle.find_end() if mode == "a" else 0
            return SftpWriter(sessions, handle, position, can_read=access != FXF_WRITE)

        taken = errno.EEXIST if mode == "x" else 0
        with self._explaining(path, if_directory=taken or errno.EISDIR, if_file=taken):
            if path.endswith("/"):
                raise from_errno(errno.EISDIR)
            sessions = self._locate(path)[0]
            with self._creating_file(path) if mode == "x" else contextlib.nullcontext():
                return self._run(path, begin)

    def stat(self, path: str) -> FileStatistics:
        with self._explaining(path):
            found = self._run(path, Remote.stat)
            is_directory = found.type == DIRECTORY
            if path.endswith("/") and not is_directory:
                raise from_errno(errno.ENOTDIR)
        return FileStatistics(found.size or 0, (found.mtime or 0) * NANOS_PER_SECOND, is_directory)

    def list_dir(self, path: str) -> list[DirEntry]:
        return list(self.try_list_details(path))

    def try_list_details(self, path: str) -> Details:
        with self._explaining(path, if_file=errno.ENOTDIR):
            listing = self._run(path, Remote.entries)
        details: Details = {}
        for name, own in listing.items():
            is_link, child = own.type == LINK, _paths.join(path, name)
            found = self._find(child, Remote.stat) if is_link else own
            entry = DirEntry(name, found is not None and found.type == DIRECTORY, is_link)
            details[entry] = None
            if found is not None:
                mtime_nsec = (found.mtime or 0) * NANOS_PER_SECOND or None
                details[entry] = FileInfo(child, found.size or 0, mtime_nsec, entry.is_directory)
        return details

    def create_dir(self, path: str) -> None:
        with self._explaining(path, if_directory=errno.EEXIST, if_file=errno.EEXIST):
            self._refuse_if_taken(path)
            self._ask(path, "mkdir", SFTPAttrs(permissions=0o777))

    def delete_dir(self, path: str) -> None:
        explaining = self._explaining(path, if_directory=errno.ENOTEMPTY, if_file=errno.ENOTDIR)
        with explaining, self._deleting(path):
            self._ask(path, "rmdir")

    def delete_file(self, path: str) -> None:
        with self._explaining(path, if_directory=errno.EISDIR), self._deleting(path):
            self._ask(path, "remove")

    def rename_file(self, src: str, dst: str, *, overwrite: bool) -> None:
        with self._explaining(src):
            (sessions, old), (other, new) = self._locate(src), self._locate(dst)
            if sessions is not other:
                raise from_errno(errno.EXDEV)
            is_directory = self._run(src, Remote.lstat).type == DIRECTORY
        if is_directory and posixpath.normpath(new).startswith(posixpath.normpath(old) + b"/"):
            raise InvalidArgumentError("Cannot move a directory into itself", filename=dst)
        onto_directory, onto_file = (
            (errno.ENOTEMPTY, errno.ENOTDIR) if is_directory else (errno.EISDIR, 0)
        )
        if not overwrite:
            onto_directory = onto_file = errno.EEXIST
            # The protocol's rename should refuse a taken name, but some servers replace it.
            if self._type(dst, Remote.lstat):
                raise from_errno(errno.EEXIST, dst)

        async def rename(request: str, remote: Remote) -> None:
            await remote.ask(request, (await Remote.at(remote.link, dst, new)).path)

        with self._explaining(dst, if_directory=onto_directory, if_file=onto_file):
            if overwrite:
                with contextlib.suppress(UnimplementedError):
                    return self._run(src, functools.partial(rename, "posix_rename"))
            try:
                return self._run(src, functools.partial(rename, "rename"))
            except UnknownError as error:
                if overwrite and not is_directory and self._type(dst, Remote.stat) == REGULAR:
                    raise UnimplementedError(
                        "This server cannot replace a file in one step, as it lacks posix-rename;"
                        " delete the file first"
                    ) from error
                raise

    def set_times(self, path: str, mtime_nsec: int) -> None:
        seconds = min(max(mtime_nsec // NANOS_PER_SECOND, 0), _LAST_SECOND)
        # A server that keeps no times may refuse with the protocol's one vague failure.
        with self._explaining(path), contextlib.suppress(UnknownError):
            self._ask(path, "setstat", SFTPAttrs(atime=seconds, mtime=seconds))

    def sync_dir(self, path: str) -> None:
        # SFTP has no request to sync a directory, so only the path is checked.
        if not self.stat(path).is_directory:
            raise from_errno(errno.ENOTDIR, path)

    def describe(self, path: str) -> FsInfo:
        return FsInfo(type=self._scheme, is_network=True, atomic_rename=True)

    def read_link(self, path: str) -> str | None:
        with naming(path):
            if self._type(path, Remote.lstat) != LINK:
                return None
            target: str = self._ask(path, "readlink").decode(errors="surrogateescape")
        return self._split(path)[0] + target if target.startswith("/") else target

    def permissions(self, path: str) -> int | None:
        with naming(path):
            found = self._run(path, Remote.stat)
            if found.type != REGULAR:
                raise FailedPreconditionError("Not a regular file")
        return found.permissions and found.permissions & 0o7777

    def mode(self, path: str) -> int | None:
        """Return the bits of a file or a directory."""
        with naming(path):
            bits = self._run(path, Remote.stat).permissions
        return bits and bits & 0o7777

    def chmod(self, path: str, bits: int) -> None:
        with naming(path):
            self._ask(path, "chmod", bits)

    def list_bits(self, path: str) -> dict[str, int | None]:
        """Return the bits, less the special ones, of the regular files in a directory."""
        with naming(path):
            listing = self._run(path, Remote.entries)
        return {
            name: found.permissions and found.permissions & 0o777
            for name, found in listing.items()
            if found.type == REGULAR
        }

    def real_path(self, path: str) -> str:
        with naming(path):
            found: str = self._ask(path, "realpath").decode(errors="surrogateescape")
        return self._split(path)[0] + found

    def file_identity(self, path: str) -> Hashable:
        return self.real_path(path)

    def is_root(self, path: str) -> bool:
        return self._split(path)[1].strip("/") in ("", "~")

    def try_delete_tree(self, path: str) -> bool:
        deleter = _TreeDeleter({}, self._scheme, self._retrier)
        vars(deleter).update(vars(self))
        trees.delete_recursively(with_retried_calls(deleter, self._retrier), path)
        return True

    def _is_taken(self, path: str) -> bool:
        """Look before a change, which also finds out whether the connection still works.

        A request that goes into a dead connection looks like one whose reply was lost, and a
        repeat could not then tell its own work from what was there before.
        """
        with changing_nothing():
            return self._find(path, Remote.lstat) is not None

    def _refuse_if_taken(self, path: str) -> None:
        if self._is_taken(path):
            raise from_errno(errno.EEXIST)

    @contextlib.contextmanager
    def _creating_file(self, path: str) -> Iterator[None]:
        self._refuse_if_taken(path)
        try:
            yield
        except TRANSIENT:
            # The next try of an atomic write picks a new name, so this one would be left.
            if _paths.split(path)[1].startswith(atomic.TEMPORARY_PREFIX):
                with contextlib.suppress(OpError):
                    self._ask(path, "remove")
            raise

    def _deleting(self, path: str) -> contextlib.AbstractContextManager[None]:
        # The request is sent even if nothing is seen, since some servers hide what they hold.
        return contextlib.nullcontext() if self._is_taken(path) else changing_nothing()

    def _split(self, path: str) -> tuple[str, str]:
        """Return the scheme with the server's address, and the absolute path there."""
        prefix, rest = _paths.split_scheme(path)
        authority, _, remote = rest.partition("/") if self._scheme == "sftp" else ("", "", rest)
        return prefix + authority, "/" + remote.lstrip("/")

    def _locate(self, path: str) -> tuple[PerProcess[Session], bytes]:
        server, remote = self._split(path)
        authority = _paths.split_scheme(server)[1]
        if server == path and not authority and self._scheme == "sftp":
            # A name joined to a bare `sftp://` would be taken for a host.
            raise InvalidArgumentError("The URL names no host; the default host's root is sftp:///")
        if authority not in self._sessions:
            options = {**self._options, **parse_authority(authority)}
            connect = functools.partial(Session, options, self._retrier)
            self._sessions.setdefault(authority, PerProcess(connect))
        with translating():
            return self._sessions[authority], remote.encode(errors="surrogateescape")

    def _run(self, path: str, request: Callable[[Remote], Awaitable[T]]) -> T:
        sessions, remote = self._locate(path)

        async def work(link: Link) -> T:
            return await request(await Remote.at(link, path, remote))

        return sessions.get().run(path, work)

    def _ask(self, path: str, request: str, *arguments: object) -> Any:
        return self._run(path, lambda remote: remote.ask(request, *arguments))

    def _find(self, path: str, request: Callable[[Remote], Awaitable[T]]) -> T | None:
        with contextlib.suppress(*ABSENT, PermissionDeniedError, UnknownError):
            return self._run(path, request)
        return None

    def _type(self, path: str, request: Callable[[Remote], Awaitable[SFTPAttrs]]) -> int:
        """Return the file type of what is at `path`, or 0 if the server finds nothing."""
        return getattr(self._find(path, request), "type", 0)

    @contextlib.contextmanager
    def _explaining(self, path: str, *, if_directory: int = 0, if_file: int = 0) -> Iterator[None]:
        """Turn the protocol's vague failures into the errno that fits what is at `path`."""
        with naming(path):
            try:
                yield
            except (NotFoundError, UnknownError) as error:
                kind = 0
                if if_directory or if_file:
                    kind = self._type(path, Remote.stat) or self._type(path, Remote.lstat)
                number = (if_directory if kind == DIRECTORY else if_file) if kind else 0
                if kind == LINK and number != errno.EEXIST:
                    number = 0
                if not kind and self._type(_paths.parent(path), Remote.stat) == REGULAR:
                    number = errno.ENOTDIR
                if number:
                    raise from_errno(number) from error
                raise


class _TreeDeleter(SftpFileSystem):
    """Deletes without a look at each entry, since in a tree one that is missing is no error."""

    def _is_taken(self, path: str) -> bool:
        return True

    def try_delete_tree(self, path: str) -> bool:
        return False
