"""Connecting to a server: the options, the check of its key, and a limit on the wait."""

from __future__ import annotations

import contextlib
import socket
import threading
from collections.abc import Mapping
from typing import Any, NamedTuple

import paramiko

from tfenv import _cancellation, errors
from tfenv.fs._clients.client import translate_local
from tfenv.fs._clients.sftp import login
from tfenv.fs._clients.sftp.known_hosts import KnownHosts
from tfenv.fs._clients.sftp.protocol import Client
from tfenv.fs._ops.finalizers import holding_up_requests

# These are fsspec's options for its caches and transactions, and tfenv uses neither.
_FSSPEC_OPTIONS = (
    "skip_instance_cache",
    "use_listings_cache",
    "listings_expiry_time",
    "max_paths",
    "temppath",
)
_POLICIES = {
    None: paramiko.AutoAddPolicy,  # This is what None means to fsspec.
    "auto_add": paramiko.AutoAddPolicy,
    "warning": paramiko.WarningPolicy,
    "reject": paramiko.RejectPolicy,
}


class Connection(NamedTuple):
    client: paramiko.SSHClient
    ftp: Client


class _Transport(paramiko.Transport):
    def run(self) -> None:
        with holding_up_requests():
            super().run()


class _HostCheck(paramiko.MissingHostKeyPolicy):
    """Judges every server's key, since paramiko is given no keys of its own to know."""

    def __init__(self, known_hosts: KnownHosts, policy: Any) -> None:
        if isinstance(policy, str | None):
            policy = _POLICIES.get(policy, policy)
        if isinstance(policy, type) and issubclass(policy, paramiko.MissingHostKeyPolicy):
            policy = policy()
        if not isinstance(policy, paramiko.MissingHostKeyPolicy):
            raise errors.InvalidArgumentError(
                "host_key_policy must be 'reject', 'auto_add', 'warning' or a"
                f" paramiko.MissingHostKeyPolicy, not {policy!r}"
            )
        self._known_hosts, self._policy = known_hosts, policy

    def missing_host_key(self, client: Any, hostname: str, key: paramiko.PKey) -> None:
        if (reason := self._known_hosts.why_unknown(key)) is None:
            return
        try:
            self._policy.missing_host_key(client, hostname, key)
        except errors.OpError:
            raise
        except Exception as error:  # A policy refuses a key by raising whatever it likes.
            raise errors.UnauthenticatedError(
                f"{reason}: add it to ~/.ssh/known_hosts, or set the storage option known_hosts"
                " or host_key_policy"
            ) from error


def connect(given: Mapping[str, Any], seconds: float) -> Connection:
    """Open an SFTP session within `seconds`. The options are those of `Session`."""
    options = {key: value for key, value in given.items() if key not in _FSSPEC_OPTIONS}
    host, port = options.pop("host"), int(options.pop("port", 22))
    known_hosts = KnownHosts(host, port, options.pop("known_hosts", None) or None)
    ssh = paramiko.SSHClient()
    policy = options.pop("host_key_policy", "reject")
    ssh.set_missing_host_key_policy(_HostCheck(known_hosts, policy))
    factory = options.get("transport_factory") or _Transport

    handshake = contextlib.ExitStack()

    def make_transport(*arguments: Any, **keywords: Any) -> Any:
        transport = factory(*arguments, **keywords)
        handshake.push(lambda failure, *_: failure and transport.sock.close())
        handshake.enter_context(_cancellation.ended_by(transport.sock.close))
        transport.get_security_options().key_types = known_hosts.preferred(transport.preferred_keys)
        return transport

    options = {"timeout": seconds, **options, "transport_factory": make_transport}
    if not any(options.get(name) for name in ("auth_strategy", "gss_auth", "gss_kex")):
        credentials = {name: options[name] for name in login.OPTIONS if name in options}
        options["auth_strategy"] = login.Login(**credentials)
    watchdog = threading.Timer(seconds, ssh.close)
    watchdog.daemon = True
    watchdog.start()
    try:
        with handshake:
            ssh.connect(host, port, **options)
            return Connection(ssh, _start_sftp(ssh.get_transport(), seconds))
    except BaseException as error:
        timed_out = watchdog.finished.is_set()
        ssh.close()
        if timed_out and isinstance(error, Exception):
            reason = f"No SFTP session with {host} after {seconds:.3g} s"
            raise errors.DeadlineExceededError(reason) from error
        raise
    finally:
        watchdog.cancel()


def _start_sftp(transport: Any, seconds: float) -> Client:
    if isinstance(transport.sock, socket.socket):
        transport.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    channel = transport.open_session()
    channel.settimeout(seconds)
    channel.invoke_subsystem("sftp")
    return Client(channel)


def classify(error: Exception) -> errors.OpError:
    reason = str(error) or type(error).__name__
    if isinstance(error, paramiko.AuthenticationException):
        return errors.UnauthenticatedError(reason)
    if isinstance(error, TimeoutError):
        return errors.DeadlineExceededError("The server has stopped answering")
    is_socket_error = isinstance(error, OSError) and error.filename is None
    if is_socket_error or isinstance(error, paramiko.SSHException):
        return errors.UnavailableError(reason)
    if isinstance(error, IsADirectoryError | PermissionError):
        return errors.InvalidArgumentError(f"The client cannot read a local file ({error})")
    return translate_local(error)
