"""The SFTP backend: real directories, so it follows the local rules."""

from __future__ import annotations

import contextlib
import errno
import functools
import posixpath
import stat
import urllib.parse
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, TypeVar

from tfenv.clock import NANOS_PER_SECOND
from tfenv.errors import (
    FailedPreconditionError,
    InvalidArgumentError,
    NotFoundError,
    OpError,
    PermissionDeniedError,
    UnknownError,
    from_errno,
    naming,
)
from tfenv.fs import _paths
from tfenv.fs._clients.client import PerProcess, translating, warn_of_idle_options
from tfenv.fs._clients.sftp.files import SftpReader, SftpWriter
from tfenv.fs._clients.sftp.protocol import Access, Attributes, Client
from tfenv.fs._clients.sftp.session import Session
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

_ACCESS = {
    "r": Access.WRITE,
    "w": Access.WRITE | Access.CREATE | Access.TRUNCATE,
    "a": Access.WRITE | Access.CREATE | Access.APPEND,
    "x": Access.WRITE | Access.CREATE | Access.EXCLUSIVE,
}


def _info(path: str, found: Attributes) -> FileInfo:
    mtime_nsec = found.mtime * NANOS_PER_SECOND or None
    return FileInfo(path, found.size, mtime_nsec, stat.S_ISDIR(found.mode))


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
        with self._explaining(path, if_directory=errno.EISDIR):
            reader = SftpReader(*self._locate(path), path)
            if stat.S_ISDIR(reader.attributes.mode):
                reader.close()
                raise from_errno(errno.EISDIR)
        return reader

    def open_write(
        self,
        path: str,
        mode: WriteMode,
        *,
        permissions: int | None = None,
        options: WriteOptions | None = None,
    ) -> SftpWriter:
        refuse_condition(options, path)
        return self._open_writer(path, mode, _ACCESS[mode], permissions)

    def try_open_update(self, path: str, mode: UpdateMode) -> SftpWriter:
        return self._open_writer(path, mode, _ACCESS[mode] | Access.READ, None)

    def _open_writer(
        self, path: str, mode: UpdateMode, access: Access, permissions: int | None
    ) -> SftpWriter:
        taken = errno.EEXIST if mode == "x" else 0
        with self._explaining(path, if_directory=taken or errno.EISDIR, if_file=taken):
            if path.endswith("/"):
                raise from_errno(errno.EISDIR)
            sessions, remote = self._locate(path)
            with self._creating_file(path) if mode == "x" else contextlib.nullcontext():
                return SftpWriter(sessions.get(), remote, path, access, permissions)

    def stat(self, path: str) -> FileStatistics:
        with self._explaining(path):
            found = self._run(path, Client.stat)
            is_directory = stat.S_ISDIR(found.mode)
            if path.endswith("/") and not is_directory:
                raise from_errno(errno.ENOTDIR)
        return FileStatistics(found.size, found.mtime * NANOS_PER_SECOND, is_directory)

    def list_dir(self, path: str) -> list[DirEntry]:
        return [entry for entry, _ in self._listing(path)]

    def try_list_details(self, path: str) -> Details:
        return {
            entry: found and _info(_paths.join(path, entry.name), found)
            for entry, found in self._listing(path)
        }

    def create_dir(self, path: str) -> None:
        with self._explaining(path, if_directory=errno.EEXIST, if_file=errno.EEXIST):
            self._refuse_if_taken(path)
            self._run(path, Client.mkdir)

    def delete_dir(self, path: str) -> None:
        explaining = self._explaining(path, if_directory=errno.ENOTEMPTY, if_file=errno.ENOTDIR)
        with explaining, self._deleting(path):
            self._run(path, Client.rmdir)

    def delete_file(self, path: str) -> None:
        with self._explaining(path, if_directory=errno.EISDIR), self._deleting(path):
            self._run(path, Client.remove)

    def rename_file(self, src: str, dst: str, *, overwrite: bool) -> None:
        with self._explaining(src):
            (sessions, old), (other, new) = self._locate(src), self._locate(dst)
            if sessions is not other:
                raise from_errno(errno.EXDEV)
            is_directory = stat.S_ISDIR(self._run(src, Client.lstat).mode)
        if is_directory and posixpath.normpath(new).startswith(posixpath.normpath(old) + b"/"):
            raise InvalidArgumentError("Cannot move a directory into itself", filename=dst)
        onto_directory, onto_file = (
            (errno.ENOTEMPTY, errno.ENOTDIR) if is_directory else (errno.EISDIR, 0)
        )
        if not overwrite:
            onto_directory = onto_file = errno.EEXIST
            # The protocol's rename should refuse a taken name, but some servers replace it.
            if self._mode(dst, Client.lstat):
                raise from_errno(errno.EEXIST, dst)
        with (
            self._explaining(dst, if_directory=onto_directory, if_file=onto_file),
            sessions.get().client(dst) as client,
        ):
            (client.posix_rename if overwrite else client.rename)(old, new)

    def sync_dir(self, path: str) -> None:
        # SFTP has no request to sync a directory, so only the path is checked.
        if not self.stat(path).is_directory:
            raise from_errno(errno.ENOTDIR, path)

    def describe(self, path: str) -> FsInfo:
        return FsInfo(type=self._scheme, is_network=True, atomic_rename=True)

    def read_link(self, path: str) -> str | None:
        with naming(path):
            if not stat.S_ISLNK(self._mode(path, Client.lstat)):
                return None
            target = self._run(path, Client.link_target)
        return self._split(path)[0] + target if target.startswith("/") else target

    def permissions(self, path: str) -> int:
        with naming(path):
            mode = self._run(path, Client.stat).mode
            if not stat.S_ISREG(mode):
                raise FailedPreconditionError("Not a regular file")
        return stat.S_IMODE(mode)

    def file_identity(self, path: str) -> Hashable:
        with naming(path):
            return self._split(path)[0], self._run(path, Client.real_path)

    def is_root(self, path: str) -> bool:
        return not self._split(path)[1].strip("/")

    def try_delete_tree(self, path: str) -> bool:
        deleter = _TreeDeleter({}, self._scheme, self._retrier)
        vars(deleter).update(vars(self))
        trees.delete_recursively(with_retried_calls(deleter, self._retrier), path)
        return True

    def _listing(self, path: str) -> Iterator[tuple[DirEntry, Attributes | None]]:
        """Yield each entry with the attributes of what it leads to, if that is anything."""
        with self._explaining(path, if_file=errno.ENOTDIR):
            listing = self._run(path, Client.entries)
        for name, own in listing:
            if "/" in name or not name:  # Such a name would lead outside the directory.
                raise UnknownError(f"The server listed the name {name!r}", filename=path)
            is_link = stat.S_ISLNK(own.mode)
            found = self._find(_paths.join(path, name), Client.stat) if is_link else own
            yield DirEntry(name, found is not None and stat.S_ISDIR(found.mode), is_link), found

    def _is_taken(self, path: str) -> bool:
        """Look before a change, which also finds out whether the connection still works.

        A request that goes into a dead connection looks like one whose reply was lost, and a
        repeat could not then tell its own work from what was there before.
        """
        with changing_nothing():
            return self._find(path, Client.lstat) is not None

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
                    self._run(path, Client.remove)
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
            options = {**self._options, **_parse_authority(authority)}
            if not options.get("host"):
                raise InvalidArgumentError("The URL names no host")
            connect = functools.partial(Session, options, self._retrier)
            self._sessions.setdefault(authority, PerProcess(connect))
        with translating():
            return self._sessions[authority], remote.encode(errors="surrogateescape")

    def _run(self, path: str, request: Callable[[Client, bytes], T]) -> T:
        sessions, remote = self._locate(path)
        with sessions.get().client(path) as client:
            return request(client, remote)

    def _find(self, path: str, request: Callable[[Client, bytes], T]) -> T | None:
        try:
            return self._run(path, request)
        except (*ABSENT, PermissionDeniedError, UnknownError):
            return None

    def _mode(self, path: str, request: Callable[[Client, bytes], Attributes]) -> int:
        """Return the mode of what is at `path`, or 0 if the server finds nothing."""
        return (self._find(path, request) or Attributes()).mode

    @contextlib.contextmanager
    def _explaining(self, path: str, *, if_directory: int = 0, if_file: int = 0) -> Iterator[None]:
        """Turn the protocol's vague failures into the errno that fits what is at `path`."""
        with naming(path):
            try:
                yield
            except (NotFoundError, UnknownError) as error:
                mode = self._mode(path, Client.stat) or self._mode(path, Client.lstat)
                number = (if_directory if stat.S_ISDIR(mode) else if_file) if mode else 0
                if stat.S_ISLNK(mode) and number != errno.EEXIST:
                    number = 0
                if not mode and stat.S_ISREG(self._mode(_paths.parent(path), Client.stat)):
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


def _parse_authority(authority: str) -> dict[str, Any]:
    try:
        url = urllib.parse.urlsplit("//" + authority)
        given = {"host": url.hostname, "port": url.port}
    except ValueError:
        raise InvalidArgumentError(
            "The URL's host or port is not valid; percent-encode any / ? # in a password"
        ) from None
    for key, text in (("username", url.username), ("password", url.password)):
        given[key] = text and urllib.parse.unquote(text)
    return {key: value for key, value in given.items() if value}
