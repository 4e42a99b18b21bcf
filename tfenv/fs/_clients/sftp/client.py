"""What asyncssh asks of its client: which host keys to trust, and which credentials to offer."""

from __future__ import annotations

import contextlib
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import asyncssh

from tfenv.errors import InvalidArgumentError, OpError, UnauthenticatedError
from tfenv.fs._clients.sftp.config import hosts_from_command, revoked_keys

_USUAL_KEYS = [f"~/.ssh/id_{kind}" for kind in ("rsa", "ecdsa", "ed25519")]
_USUAL_HOSTS = {
    "UserKnownHostsFile": ["~/.ssh/known_hosts", "~/.ssh/known_hosts2"],
    "GlobalKnownHostsFile": ["/etc/ssh/ssh_known_hosts", "/etc/ssh/ssh_known_hosts2"],
}


class Client(asyncssh.SSHClient):
    """The owner of one connection. Building it reads files, so that is done off the loop.

    `doubt` says why a host's key was refused, and `offered` what became of each credential.
    """

    def __init__(self, options: Mapping[str, Any], server: Any) -> None:
        self._options, self._config = options, server.config
        self.doubt, self.offered, self._unusable = "", dict[bytes, str](), list[str]()
        self._failure: type[OpError] = UnauthenticatedError
        self._read_known_hosts(server)
        self.revoked += revoked_keys(self._config)
        self._keys: list[tuple[str, Any]] = []
        self._wanted: list[bytes] = []
        self._agent: Any = None
        if options.get("pkey"):
            self._load("in pkey", os.fsencode(options["pkey"]), is_named=True)
        named = options.get("key_filename") or []
        for name in [named] if isinstance(named, str | os.PathLike) else named:
            self._load(repr(os.fspath(name)), os.fspath(name), is_named=True)
        if options.get("allow_agent", True):
            self._keys.append(("", None))
        usual = _USUAL_KEYS if options.get("look_for_keys", True) else []
        for name in self._config.get("IdentityFile", usual):
            with contextlib.suppress(OSError):
                self._load(repr(name), name, is_named=False)

    def _read_known_hosts(self, server: Any) -> None:
        alias = server.host_key_alias  # As in OpenSSH, it stands for the port too.
        host, port = alias or server.host, 22 if alias else server.port
        self._name = host if port == 22 else f"[{host}]:{port}"
        named, hosts = self._options.get("known_hosts"), asyncssh.SSHKnownHosts()
        usual = [name for pair in _USUAL_HOSTS.items() for name in self._config.get(*pair)]
        files = (Path(name).expanduser() for name in ([named] if named else usual))
        texts = [file.read_text("latin-1") for file in files if named or os.access(file, os.R_OK)]
        texts += [] if named else [hosts_from_command(server, self._name)]
        for words in map(str.split, "\n".join(texts).split("\n")):
            # asyncssh would stop at a damaged line, and miss one with an accent in its comment.
            with contextlib.suppress(ValueError, IndexError):
                hosts.load(" ".join(words[: 3 + words[0].startswith("@")]))
        # A line with no port may vouch for a key, but cannot contradict one.
        self._is_listed = bool(hosts.match(self._name, "", None)[0])
        self.listed, self.signers, revoked, _, cancelled, *_ = hosts.match(
            host, "", None if port == 22 else port
        )
        self.revoked = [*revoked, *(each.key for each in cancelled)]
        self.takes_any = not self._is_listed and self._options["host_key_policy"] != "reject"

    def validate_host_public_key(self, host: str, addr: str, port: int, key: Any) -> bool:
        self.doubt = f"The host key of {self._name} ({key.get_fingerprint()}) " + (
            "does not match the one in known_hosts" if self._is_listed else "is not known"
        )
        if self.takes_any and self._options["host_key_policy"] == "warning":
            warnings.warn(self.doubt, stacklevel=1)
        return self.takes_any

    def _load(self, label: str, source: Any, *, is_named: bool) -> None:
        """Add a key, or else note why not, since another credential may still do."""
        if isinstance(source, str):
            source = source.removesuffix("-cert.pub")
            with contextlib.suppress(OSError, ValueError):  # The agent may hold its private half.
                public = asyncssh.read_public_key(source.removesuffix(".pub") + ".pub")
                self._wanted.append(public.public_data)
        secret = self._options.get("passphrase") or self._options.get("password")
        try:
            pairs = asyncssh.load_keypairs(
                [source], secret, self._config.get("CertificateFile", ())
            )
        except ValueError as error:
            self._unusable.append(f"the key {label} is not usable ({error})")
            if is_named and not _needs_a_passphrase(source):
                self._failure = InvalidArgumentError
        else:
            self._keys += [(f"the key {label}", pair) for pair in pairs]

    async def public_key_auth_requested(self) -> Any:
        # Left to itself, asyncssh would use up the server's patience on the agent's keys first.
        while self._keys:
            label, key = self._keys.pop(0)
            if key and key.public_data not in self.offered:
                self.offered[key.public_data] = label
                return [key]
            if not key and (path := _agent_path(self._config)):
                self._agent = asyncssh.SSHAgentClient(path)
                with contextlib.suppress(ValueError):
                    wanted = self._wanted if self._config.get("IdentitiesOnly") else None
                    keys = await self._agent.get_keys(wanted) if wanted != [] else []
                    self._keys[:0] = [(f"the agent's key {k.get_comment()!r}", k) for k in keys]
        return None

    def password(self) -> str:
        self.offered[b""] = "the password"
        return str(self._options["password"])

    def connection_lost(self, exc: Exception | None) -> None:
        if self._agent:
            self._agent.close()

    def failed_login(self, error: Exception) -> OpError:
        reasons = [*self._unusable, *(f"{it} did not suffice" for it in self.offered.values())]
        detail = "; ".join(reasons) or "there is no password or key that the server takes"
        return self._failure(f"Cannot log in: {detail} ({error})")


def _agent_path(config: Any) -> str:
    given: str = config.get("IdentityAgent", "SSH_AUTH_SOCK") or ""
    if given == "SSH_AUTH_SOCK" or given.startswith("$"):
        return os.getenv(given.removeprefix("$"), "")
    return os.path.expanduser(given)


def _needs_a_passphrase(source: Any) -> bool:
    """Ask with none, since a wrong one sometimes makes a PEM key look damaged."""
    try:
        asyncssh.load_keypairs([source])
    except ValueError as error:
        return "passphrase" in str(error).lower()
    return False
