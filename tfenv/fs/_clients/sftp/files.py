"""The SFTP backend's open files."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import TypeVar

from tfenv.errors import AbortedError, UnavailableError, UnimplementedError, naming
from tfenv.fs._clients.client import PerProcess
from tfenv.fs._clients.sftp.protocol import Access, Client
from tfenv.fs._clients.sftp.session import Session

_BLOCK_BYTES = 1 << 15  # Every server must accept this much in one request.
_TURN_BYTES = 1 << 20  # After this much, other threads get the connection.

T = TypeVar("T")
_Spans = list[tuple[int, int]]


def _read_range(read_blocks: Callable[[_Spans], list[bytes]], offset: int, end: int) -> bytes:
    pieces: list[bytes] = []
    while offset < end:
        stop = min(end, offset + _TURN_BYTES)
        spans = [(at, min(_BLOCK_BYTES, stop - at)) for at in range(offset, stop, _BLOCK_BYTES)]
        for (at, _), block in zip(spans, read_blocks(spans), strict=True):
            if at != offset:  # The last block was short, so the rest is asked for again.
                break
            if not block:
                return b"".join(pieces)
            pieces.append(block)
            offset += len(block)
    return b"".join(pieces)


class SftpReader:
    """A `Reader` that carries on over a new connection, if the file is still the same."""

    def __init__(self, sessions: PerProcess[Session], remote: bytes, path: str) -> None:
        self._sessions = sessions
        self._remote = remote
        self._path = path
        with sessions.get().client(path) as client:
            self._client = client
            self._handle = client.open(remote, Access.READ)
            self.attributes = client.fstat(self._handle)

    def _handle_on(self, client: Client) -> bytes:
        if client is not self._client:
            handle = client.open(self._remote, Access.READ)
            now, before = client.fstat(handle), self.attributes
            if (now.size, now.mtime) != (before.size, before.mtime):
                client.close(handle)
                raise AbortedError("The file changed while the connection was lost")
            self._client, self._handle = client, handle
        return self._handle

    def read(self, offset: int, n: int) -> bytes:
        end = offset + n if offset + n <= self.attributes.size else min(offset + n, self.size())
        return _read_range(self._read_blocks, offset, end)

    def _read_blocks(self, spans: _Spans) -> list[bytes]:
        with naming(self._path), self._sessions.get().client(self._path) as client:
            return client.read(self._handle_on(client), spans)

    def size(self) -> int:
        with naming(self._path), self._sessions.get().client(self._path) as client:
            self.attributes = client.fstat(self._handle_on(client))
        return self.attributes.size

    def close(self) -> None:
        self._sessions.get().close_handle(self._client, self._handle, self._path)


class SftpWriter:
    """A `Writer` and `Editor` that changes the file in place, and ends with its connection."""

    staged = False

    def __init__(
        self, session: Session, remote: bytes, path: str, access: Access, permissions: int | None
    ) -> None:
        self._session = session
        self._path = path
        self._position = 0
        self.can_read = Access.READ in access
        with session.client(path) as client:
            self._client, self._handle = client, client.open(remote, access, permissions)
            if Access.APPEND in access:
                self._position = client.fstat(self._handle).size
            if permissions is not None:  # The server's umask may have cleared some bits.
                with contextlib.suppress(UnimplementedError, PermissionError):
                    client.chmod(remote, permissions)

    def _send(self, request: Callable[..., T], *arguments: object) -> T:
        with naming(self._path):
            if self._session.holds(self._client):
                with self._session.client(self._path) as client:
                    if client is self._client:
                        return request(client, self._handle, *arguments)
            raise UnavailableError("The connection was lost during the write")

    def write(self, data: bytes | memoryview) -> None:
        for turn in range(0, len(data), _TURN_BYTES):
            starts = range(turn, min(turn + _TURN_BYTES, len(data)), _BLOCK_BYTES)
            blocks = [(self._position + at, bytes(data[at : at + _BLOCK_BYTES])) for at in starts]
            self._send(Client.write, blocks)
        self._position += len(data)

    def tell(self) -> int:
        return self._position

    @property
    def editor(self) -> SftpWriter:
        return self

    def seek(self, offset: int) -> None:
        self._position = offset

    def truncate(self, length: int) -> None:
        self._send(Client.truncate, length)

    def size(self) -> int:
        return self._send(Client.fstat).size

    def read(self, offset: int, n: int) -> bytes:
        end = min(offset + n, self.size())
        return _read_range(lambda spans: self._send(Client.read, spans), offset, end)

    def sync(self) -> None:
        with contextlib.suppress(UnimplementedError):  # Not every server has this extension.
            self._send(Client.fsync)

    def close(self) -> None:
        try:
            self._send(Client.close)
        finally:
            self._handle = b""

    def abort(self) -> None:
        if self._handle:
            self._session.close_handle(self._client, self._handle, self._path)
