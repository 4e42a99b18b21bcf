"""One SFTP connection: made on demand, its host checked, and lent to one thread at a time."""

from __future__ import annotations

import contextlib
import errno
import os
import socket
import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import paramiko
from fsspec.implementations.sftp import SFTPFileSystem
from paramiko import sftp as protocol

from tfenv import errors
from tfenv.errors import OpError
from tfenv.fs._files.finalizers import holding_up_requests
from tfenv.fs._fsspec.client import refuse_if_finalizing, translate_local, translating
from tfenv.fs._retrier import current_retrier

_ERRNO_OF_STATUS = {
    protocol.SFTP_NO_SUCH_FILE: errno.ENOENT,
    protocol.SFTP_PERMISSION_DENIED: errno.EACCES,
    protocol.SFTP_NO_CONNECTION: errno.ECONNRESET,
    protocol.SFTP_CONNECTION_LOST: errno.ECONNRESET,
    protocol.SFTP_OP_UNSUPPORTED: errno.ENOTSUP,
}
# The protocol has one code for most failures, but some servers send the system's words with it.
_ERRNO_OF_WORDS = {os.strerror(number): number for number in errno.errorcode}
_ERRNO_OF_WORDS["Bad message"] = errno.EINVAL  # OpenSSH says this of a name that is too long.


def _read_name(message: Any) -> str:
    return bytes(message.get_string()).decode(errors="surrogateescape")


def read_attributes(message: Any) -> Any:
    attributes: Any = paramiko.SFTPAttributes
    return attributes._from_msg(message)


class _RejectUnknownHost(paramiko.MissingHostKeyPolicy):
    def missing_host_key(self, client: Any, hostname: str, key: Any) -> None:
        raise errors.UnauthenticatedError(
            f"The host key of {hostname} ({key.fingerprint}) is not known: add it to"
            " ~/.ssh/known_hosts, or set the storage option known_hosts or host_key_policy"
        )


class _Transport(paramiko.Transport):
    def run(self) -> None:
        with holding_up_requests():
            super().run()


class Client(paramiko.SFTPClient):
    """paramiko's client, with exact errors and with pipelining that loses none."""

    def _convert_status(self, message: Any) -> None:
        status, words = message.get_int(), message.get_text()
        if status == protocol.SFTP_EOF:
            raise EOFError(words)
        if status != protocol.SFTP_OK:
            number = _ERRNO_OF_WORDS.get(words) or _ERRNO_OF_STATUS.get(status)
            if number is None:
                raise errors.UnknownError(f"The server says {words!r}")
            raise errors.from_errno(number)

    def request(self, command: int, *arguments: Any) -> Any:
        return self.pipeline(command, [arguments])[0]

    def pipeline(self, command: int, requests: Sequence[Sequence[Any]]) -> list[Any]:
        """Send all the requests, then return their replies: None for a status or the file's end."""
        inside: Any = self
        self._replies: dict[int, tuple[int, Any]] = {}
        numbers = [inside._async_request(self, command, *arguments) for arguments in requests]
        while len(self._replies) < len(numbers):
            inside._read_response()
        replies = [self._replies.pop(number) for number in numbers]
        for kind, message in replies:
            if kind == protocol.CMD_STATUS:
                with contextlib.suppress(EOFError):
                    self._convert_status(message)
        return [None if kind == protocol.CMD_STATUS else message for kind, message in replies]

    # paramiko's own versions of the next three methods fail on a name that is not UTF-8.

    def entries(self, path: bytes) -> list[tuple[str, int]]:
        """Return each name in a directory, with its mode."""
        handle, found = self.request(protocol.CMD_OPENDIR, path).get_binary(), []
        while page := self.request(protocol.CMD_READDIR, handle):
            for _ in range(page.get_int()):
                name, _ = _read_name(page), page.get_string()
                found.append((name, read_attributes(page).st_mode or 0))
        self.request(protocol.CMD_CLOSE, handle)
        return [entry for entry in found if entry[0] not in (".", "..")]

    def link_target(self, path: bytes) -> str:
        return self._ask_for_name(protocol.CMD_READLINK, path)

    def real_path(self, path: bytes) -> str:
        return self._ask_for_name(protocol.CMD_REALPATH, path)

    def _ask_for_name(self, command: int, path: bytes) -> str:
        reply = self.request(command, path)
        return _read_name(reply) if reply.get_int() else ""

    def _async_response(self, kind: int, message: Any, number: int) -> None:
        self._replies[number] = kind, message


class _Connected(SFTPFileSystem):  # type: ignore[misc]
    """fsspec's own `_connect` reads no known hosts, and can wait for ever."""

    cachable = False

    def _connect(self) -> None:
        options = dict(self.ssh_kwargs)
        seconds = options.pop("stall_seconds")
        defaults = {"timeout": seconds, "transport_factory": _Transport}
        known_hosts = options.pop("known_hosts", None)
        options.pop("skip_instance_cache", None)
        self.client = paramiko.SSHClient()
        self.client.load_system_host_keys(known_hosts and os.fspath(known_hosts))
        self.client.set_missing_host_key_policy(self.host_key_policy)
        watchdog = threading.Timer(seconds, self.client.close)
        watchdog.daemon = True
        watchdog.start()
        try:
            self.client.connect(self.host, **{**defaults, **options})
            transport: Any = self.client.get_transport()
            if isinstance(transport.sock, socket.socket):
                transport.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            channel = transport.open_session()
            channel.settimeout(seconds)
            channel.invoke_subsystem("sftp")
            self.ftp = Client(channel)
        except BaseException as error:
            timed_out = watchdog.finished.is_set()
            self.client.close()
            if timed_out and isinstance(error, Exception):
                reason = f"No SFTP session with {self.host} after {seconds:.3g} s"
                raise errors.DeadlineExceededError(reason) from error
            raise
        finally:
            watchdog.cancel()


def _classify(error: Exception) -> OpError:
    reason = str(error) or type(error).__name__
    if isinstance(error, paramiko.AuthenticationException | paramiko.BadHostKeyException):
        return errors.UnauthenticatedError(reason)
    if reason == "No authentication methods available":
        return errors.UnauthenticatedError(reason)
    if isinstance(error, TimeoutError):
        return errors.DeadlineExceededError("The server has stopped answering")
    is_socket_error = isinstance(error, OSError) and error.filename is None
    if is_socket_error or isinstance(error, paramiko.SSHException | paramiko.SFTPError):
        return errors.UnavailableError(reason)
    return translate_local(error)


def _disconnect(ssh: Any, pid: int) -> None:
    if os.getpid() == pid:
        ssh.close()


class Session:
    """`options` are those of fsspec's `SFTPFileSystem`, and `known_hosts`."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self._options = {"host_key_policy": _RejectUnknownHost(), **options}
        self._lock = threading.Lock()
        self._fs: Any = None
        self._turns = 0

    @contextlib.contextmanager
    def client(self) -> Iterator[Client]:
        """Lend the connection for one short exchange. A broken one is replaced the next time."""
        refuse_if_finalizing()
        turns, stall_seconds = self._turns, current_retrier().stall_seconds
        while not self._lock.acquire(timeout=stall_seconds):
            if turns == self._turns:
                raise errors.DeadlineExceededError("The server has stopped answering")
            turns = self._turns
        try:
            with holding_up_requests(), translating(_classify):
                yield self._connected(stall_seconds)
            self._turns += 1
        except BaseException as error:
            # After any error but a refusal, a reply may be unread, so the connection is dropped.
            lost = isinstance(error, errors.UnavailableError | errors.DeadlineExceededError)
            if self._fs is not None and (lost or not isinstance(error, OpError)):
                self._fs = None
                self._disconnect()
            raise
        finally:
            self._lock.release()

    def _connected(self, stall_seconds: float) -> Any:
        if self._fs is None:
            self._fs = _Connected(**self._options, stall_seconds=stall_seconds)
            self._disconnect = weakref.finalize(self, _disconnect, self._fs.client, os.getpid())
            self._disconnect.atexit = False  # Other exit handlers may still have files to close.
        self._fs.ftp.sock.settimeout(stall_seconds)
        return self._fs.ftp

    def close_handle(self, owner: Client, handle: bytes) -> None:
        """Release a handle if its connection is still up. Never raises an `OSError`."""
        if self._fs is not None and self._fs.ftp is owner:
            with contextlib.suppress(OpError), self.client() as client:
                if client is owner:
                    client.request(protocol.CMD_CLOSE, handle)
