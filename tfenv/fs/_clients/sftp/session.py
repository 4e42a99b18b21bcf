"""One SFTP connection: made on demand, and lent to one thread at a time."""

from __future__ import annotations

import contextlib
import os
import threading
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

from tfenv import _cancellation, errors
from tfenv._fork import first_use
from tfenv._interrupts import unpacked_call
from tfenv.errors import OpError
from tfenv.fs._clients.client import refuse_if_finalizing, translating
from tfenv.fs._clients.sftp.connection import Connection, classify, connect
from tfenv.fs._clients.sftp.protocol import Client
from tfenv.fs._log import logged_request
from tfenv.fs._ops.finalizers import holding_up_requests
from tfenv.fs._retrier import TRANSIENT, Retrier

_SECONDS_BETWEEN_CHECKS = 0.05


def _disconnect(ssh: Any, pid: int) -> None:
    if os.getpid() == pid:
        ssh.close()


class Session:
    """`options` are those of fsspec's `SFTPFileSystem`, and `known_hosts`."""

    def __init__(self, options: Mapping[str, Any], retrier: Retrier) -> None:
        self._retrier = retrier
        self._options = options
        self._lock = threading.Lock()
        self._fs: Connection | None = None
        self._turns = 0
        self._pid = os.getpid()

    @contextlib.contextmanager
    def client(self, url: str = "") -> Iterator[Client]:
        """Lend the connection for one short exchange about `url`. A broken one is replaced."""
        refuse_if_finalizing()
        turns, stall_seconds, has_turn = self._turns, self._retrier.current().stall_seconds, False
        try:
            while not has_turn:
                for step in _cancellation.in_steps(stall_seconds, _SECONDS_BETWEEN_CHECKS):
                    [has_turn] = unpacked_call(self._lock.acquire, True, step)
                    if has_turn:
                        break
                if not has_turn and turns == self._turns:
                    raise errors.DeadlineExceededError("The server has stopped answering")
                turns = self._turns
            with holding_up_requests(), translating(classify):
                yield self._connected(url, stall_seconds)
            self._turns += 1
        except BaseException as error:
            # After any error but a refusal, a reply may be unread, so the connection is dropped.
            if has_turn and (isinstance(error, TRANSIENT) or not isinstance(error, OpError)):
                self._drop()
            raise
        finally:
            if has_turn:
                self._lock.release()

    def _connected(self, url: str, stall_seconds: float) -> Client:
        if self._fs is None or self._fs.ftp.sock.closed:
            self._drop()
            with first_use(self), logged_request("CONNECT", url):
                self._fs = connect(self._options, stall_seconds)
            self._disconnect = weakref.finalize(self, _disconnect, self._fs.client, os.getpid())
            self._disconnect.atexit = False  # Other exit handlers may still have files to close.
        self._fs.ftp.sock.settimeout(stall_seconds)
        self._fs.ftp.url = url
        return self._fs.ftp

    def _drop(self) -> None:
        if self._fs is not None:
            self._fs = None
            self._disconnect()

    def holds(self, client: Client) -> bool:
        """Say whether `client` is still connected, as far as is known, and is this process's."""
        connection = self._fs if self._pid == os.getpid() else None
        return connection is not None and connection.ftp is client and not client.sock.closed

    def close_handle(self, owner: Client, handle: bytes, url: str) -> None:
        """Release a handle if its connection is still up. Never raises an `OSError`."""
        if self.holds(owner):
            with contextlib.suppress(OpError), _cancellation.shielded(), self.client(url) as client:
                if client is owner:
                    client.close(handle)
