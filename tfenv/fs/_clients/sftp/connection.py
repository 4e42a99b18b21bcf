"""Connecting to a server, as the options and OpenSSH's configuration say."""

from __future__ import annotations

import asyncio
import urllib.parse
from collections.abc import Mapping
from typing import Any

import asyncssh

from tfenv.errors import InvalidArgumentError, UnauthenticatedError
from tfenv.fs._clients.sftp.client import Client
from tfenv.fs._clients.sftp.config import SETTLED, read_settings, route

_MOST_JUMPS = 8
_KEEPALIVE_SECONDS = 15  # This finds a dead connection even if every call on it is cancelled.
_ADDRESS = ("host", "port", "username", "password")
_OWN = (
    *("key_filename", "passphrase", "pkey", "allow_agent", "look_for_keys", "known_hosts"),
    *("host_key_policy", "ssh_config", "compress", "disabled_algorithms"),
)
_GSS = ("gss_auth", "gss_kex", "gss_deleg_creds", "gss_host")
# fsspec and paramiko take these. tfenv caches no listings, and `deadline` limits its waits.
_IDLE = (
    *("skip_instance_cache", "use_listings_cache", "listings_expiry_time", "max_paths", "temppath"),
    *("timeout", "banner_timeout", "auth_timeout", "channel_timeout", "gss_trust_dns"),
)
_ALGORITHMS = {
    "ciphers": "encryption_algs",
    "macs": "mac_algs",
    "kex": "kex_algs",
    "keys": "server_host_key_algs",
    "pubkeys": "pubkey_signature_algs",
    "compression": "compression_algs",
}
# A stored Env or a registered filesystem may hold one of paramiko's own three policies.
_POLICIES = {"AutoAddPolicy": "auto_add", "WarningPolicy": "warning", "RejectPolicy": "reject"}


def parse_authority(authority: str) -> dict[str, Any]:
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


def checked(given: Mapping[str, Any]) -> dict[str, Any]:
    options = {key: value for key, value in given.items() if value is not None}
    # None means "auto_add" to fsspec.
    policy = options.get("host_key_policy", "auto_add" if "host_key_policy" in given else "reject")
    kind = policy if isinstance(policy, type) else type(policy)
    policy = _POLICIES.get(kind.__name__) if kind.__module__ == "paramiko.client" else policy
    unknown = sorted(options.keys() - {*_ADDRESS, *_OWN, *_GSS, *_IDLE})
    if policy not in _POLICIES.values():
        fault = "host_key_policy must be 'reject', 'auto_add' or 'warning'"
    elif not isinstance(options.get("pkey", ""), str | bytes):
        fault = "pkey must be the text of a private key, not an object of paramiko's"
    elif unknown:
        fault = f"SFTP has no options {unknown}. For paramiko's sock, set ProxyJump in ssh_config"
    elif not options.get("host"):
        fault = "The URL names no host"
    else:
        options |= {"port": int(options["port"])} if "port" in options else {}
        options |= {"ssh_config": given["ssh_config"]} if "ssh_config" in given else {}
        return options | {"host_key_policy": policy}
    raise InvalidArgumentError(fault)


async def connect(options: Mapping[str, Any], jumps: str = "", depth: int = 0) -> Any:
    """Log in to a server. Jump hosts are judged by the same options, but get no password."""
    server = await read_settings(options)
    if not (jumps := jumps or route(server)[0]):
        return await _log_in(options, server, None)
    if depth == _MOST_JUMPS:
        raise InvalidArgumentError(f"ProxyJump leads through more than {depth} hosts")
    before, _, last = jumps.rpartition(",")
    hop = {key: options[key] for key in options.keys() & _OWN}
    tunnel = await connect(hop | parse_authority(last.removeprefix("ssh://")), before, depth + 1)
    try:
        (connection := await _log_in(options, server, tunnel)).set_tunnel(tunnel)
    except BaseException:
        tunnel.abort()
        raise
    return connection


async def _log_in(options: Mapping[str, Any], server: Any, tunnel: Any, flaw: str = "") -> Any:
    """As OpenSSH does, judge a host by its plain key if its certificate has a `flaw`."""
    client, config = await asyncio.to_thread(Client, options, server), server.config
    signers = [] if flaw else [*client.signers, *client.revoked]
    disabled = {key: [*names] for key, names in options.get("disabled_algorithms", {}).items()}
    if not signers and not config.get("HostKeyAlgorithms"):
        disabled.setdefault("keys", []).append("*-cert-*")
    more: dict[str, Any]
    more = {_ALGORITHMS[key]: "-" + ",".join(names) for key, names in disabled.items() if names}
    if not config.get("Ciphers"):  # In Python, the usual first choice costs twice as much.
        more.setdefault("encryption_algs", "^aes128-gcm@openssh.com")
    # A credential that was given is offered, whatever the configuration turns off.
    more |= {"password_auth": True} if "password" in options else {}
    more |= {"public_key_auth": True} if options.keys() & {"key_filename", "pkey"} else {}
    if options.get("compress"):
        more["compression_algs"] = "zlib@openssh.com,zlib,none"
    more |= {key.replace("deleg_", "delegate_"): options[key] for key in options.keys() & _GSS}
    if not (more.get("gss_auth") or more.get("gss_kex") or config.get("GSSAPIAuthentication")):
        more["gss_host"] = None
    more.setdefault("gss_kex", config.get("GSSAPIKeyExchange", False))  # It skips the host's key.
    try:
        return await asyncssh.connect(
            server.host,
            server.port,
            options=server,
            tunnel=tunnel,
            proxy_command=route(server)[1],
            client_factory=lambda: client,
            known_hosts=([] if client.takes_any else client.listed, signers, client.revoked),
            password=client.password if "password" in options else None,
            keepalive_interval=config.get("ServerAliveInterval", _KEEPALIVE_SECONDS),
            **SETTLED,
            **more,
        )
    except (asyncssh.HostKeyNotVerifiable, asyncssh.KeyExchangeFailed) as error:
        if signers and "revoked" not in error.reason:
            return await _log_in(options, server, tunnel, f" ({error})")
        advice = "; see the storage options known_hosts and host_key_policy"
        raise UnauthenticatedError(f"{client.doubt or error}{flaw}{advice}") from error
    except asyncssh.DisconnectError as error:
        # A lost connection is the network's doing, unless the server has rejected something.
        is_lost = isinstance(error, asyncssh.ConnectionLost)
        if isinstance(error, asyncssh.PermissionDenied) or len(client.offered) > is_lost:
            raise client.failed_login(error) from error
        raise
