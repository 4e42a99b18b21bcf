"""The SFTP backend's open files."""

from __future__ import annotations

import contextlib
from typing import Any

import paramiko
from paramiko import sftp as protocol

from tfenv.errors import AbortedError, UnavailableError, UnimplementedError, naming
from tfenv.fs._fsspec.client import PerProcess
from tfenv.fs._fsspec.sftp.session import Client, Session, read_attributes

_BLOCK_BYTES = 1 << 15  # Every server must accept this much in one request.
_TURN_BYTES = 1 << 20  # After this much, other threads get the connection.
_offset = protocol.int64


def open_handle(client: Client, remote: bytes, flags: int, permissions: int | None = None) -> bytes:
    attributes = paramiko.SFTPAttributes()
    attributes.st_mode = permissions
    return bytes(client.request(protocol.CMD_OPEN, remote, flags, attributes).get_binary())


def stat_handle(client: Client, handle: bytes) -> Any:
    return read_attributes(client.request(protocol.CMD_FSTAT, handle))


class SftpReader:
    """A `Reader` that carries on over a new connection, if the file is still the same."""

    def __init__(self, sessions: PerProcess[Session], remote: bytes, path: str) -> None:
        self._sessions = sessions
        self._remote = remote
        self._path = path
        with sessions.get().client() as client:
            self._client = client
            self._handle = open_handle(client, remote, protocol.SFTP_FLAG_READ)
            self.attributes = stat_handle(client, self._handle)

    def _handle_on(self, client: Client) -> bytes:
        if client is not self._client:
            handle = open_handle(client, self._remote, protocol.SFTP_FLAG_READ)
            now, before = stat_handle(client, handle), self.attributes
            if (now.st_size, now.st_mtime) != (before.st_size, before.st_mtime):
                client.request(protocol.CMD_CLOSE, handle)
                raise AbortedError("The file changed while the connection was lost")
            self._client, self._handle = client, handle
        return self._handle

    def read(self, offset: int, n: int) -> bytes:
        end = offset + n if offset + n <= self.attributes.st_size else min(offset + n, self.size())
        pieces = []
        while offset < end:
            stop = min(end, offset + _TURN_BYTES)
            spans = [(at, min(_BLOCK_BYTES, stop - at)) for at in range(offset, stop, _BLOCK_BYTES)]
            with naming(self._path), self._sessions.get().client() as client:
                handle = self._handle_on(client)
                requests = [(handle, _offset(at), length) for at, length in spans]
                replies = client.pipeline(protocol.CMD_READ, requests)
            for (at, _), reply in zip(spans, replies, strict=True):
                if at != offset:  # The last block was short, so the rest is asked for again.
                    break
                pieces.append(reply.get_binary() if reply else b"")
                if not pieces[-1]:
                    return b"".join(pieces)
                offset += len(pieces[-1])
        return b"".join(pieces)

    def size(self) -> int:
        with naming(self._path), self._sessions.get().client() as client:
            self.attributes = stat_handle(client, self._handle_on(client))
        return int(self.attributes.st_size)

    def close(self) -> None:
        self._sessions.get().close_handle(self._client, self._handle)


class SftpWriter:
    """A `Writer` that changes the file in place, and does not outlive its connection."""

    staged = False

    def __init__(
        self, session: Session, remote: bytes, path: str, flags: int, permissions: int | None
    ) -> None:
        self._session = session
        self._path = path
        self._length = 0
        with session.client() as client:
            self._client, self._handle = client, open_handle(client, remote, flags, permissions)
            if flags & protocol.SFTP_FLAG_APPEND:
                self._length = stat_handle(client, self._handle).st_size
            if permissions is not None:  # The server's umask may have cleared some bits.
                with contextlib.suppress(UnimplementedError, PermissionError):
                    client.chmod(remote, permissions)

    def _send(self, command: int, requests: list[tuple[Any, ...]]) -> None:
        with naming(self._path):
            with self._session.client() as client:
                if client is self._client:
                    client.pipeline(command, requests)
                    return
            raise UnavailableError("The connection was lost during the write")

    def write(self, data: bytes | memoryview) -> None:
        for turn in range(0, len(data), _TURN_BYTES):
            blocks = range(turn, min(turn + _TURN_BYTES, len(data)), _BLOCK_BYTES)
            self._send(
                protocol.CMD_WRITE,
                [
                    (self._handle, _offset(self._length + at), bytes(data[at : at + _BLOCK_BYTES]))
                    for at in blocks
                ],
            )
        self._length += len(data)

    def tell(self) -> int:
        return self._length

    def sync(self) -> None:
        with contextlib.suppress(UnimplementedError):  # Not every server has this extension.
            self._send(protocol.CMD_EXTENDED, [("fsync@openssh.com", self._handle)])

    def close(self) -> None:
        try:
            self._send(protocol.CMD_CLOSE, [(self._handle,)])
        finally:
            self._handle = b""

    def abort(self) -> None:
        if self._handle:
            self._session.close_handle(self._client, self._handle)
