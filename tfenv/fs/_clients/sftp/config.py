"""Reading `~/.ssh/config` before connecting, so that tfenv and asyncssh act on one result."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import asyncssh
from asyncssh.config import SSHClientConfig

from tfenv.errors import InvalidArgumentError

_FIXED: dict[str, Any] = {
    "client_keys": None,
    "agent_forwarding": False,
    "command": None,
    "request_pty": False,
    "utf8_decode_errors": "replace",
    "window": 16 << 20,
}
# With these, `asyncssh.connect` takes the settings as they are, and reads no file again.
SETTLED: dict[str, Any] = {
    "config": None,
    "reload": False,
    "final": False,
    "canonicalize_hostname": False,
}

# asyncssh skips a line that it does not know, and has no public way to learn one.
SSHClientConfig._handlers.setdefault(
    "revokedhostkeys", ("RevokedHostKeys", SSHClientConfig._set_string)
)


async def read_settings(options: Mapping[str, Any]) -> Any:
    """Return asyncssh's options for a server, after the second pass that OpenSSH would make."""
    server = await asyncio.to_thread(_first_pass, options)
    is_canonical, host = bool(server.canonicalize_hostname), None
    is_direct = not (server.tunnel or server.proxy_command)
    if server.canonical_domains and (is_direct or server.canonicalize_hostname == "always"):
        host = await asyncssh.connection._canonicalize_host(asyncio.get_running_loop(), server)
    if is_canonical or server.config.has_match_final():
        again = {"reload": True, "final": True, "canonical": is_canonical}
        return await server.construct(server, host=host or server.host, **again)
    return server


def _first_pass(options: Mapping[str, Any]) -> Any:
    usual = os.path.expanduser("~/.ssh/config")
    names = options.get("ssh_config", usual if os.access(usual, os.R_OK) else None) or []
    names = [names] if isinstance(names, str | os.PathLike) else names
    files = [Path(name).expanduser() for name in names]
    given = {name: options[name] for name in ("host", "port", "username") if name in options}
    return asyncssh.SSHClientConnectionOptions(config=files, **_FIXED, **given)


def revoked_keys(config: Any) -> list[Any]:
    """Read the file that `RevokedHostKeys` names."""
    if not (name := config.get("RevokedHostKeys")):
        return []
    text = Path(name).expanduser().read_text("latin-1")
    if text.startswith("SSHKRL"):
        raise InvalidArgumentError(
            f"RevokedHostKeys names a binary list, {name!r}; tfenv needs a file of public keys"
        )
    lines = [words for words in map(str.split, text.split("\n")) if words and words[0][0] != "#"]
    return [asyncssh.import_public_key(" ".join(words[:2])) for words in lines]
