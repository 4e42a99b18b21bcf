"""Reading OpenSSH's configuration once, so that tfenv and asyncssh act on one result."""

from __future__ import annotations

import asyncio
import os
import re
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import asyncssh
from asyncssh.config import SSHClientConfig

from tfenv.errors import InvalidArgumentError, UnauthenticatedError

_SYSTEM_FOLDER = Path("/etc/ssh")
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


def _include(config: Any, keyword: str, patterns: list[str]) -> None:
    """asyncssh would look in `~/.ssh` even for what the system's files include."""
    if config._path.is_relative_to(_SYSTEM_FOLDER):
        patterns[:] = [str(_SYSTEM_FOLDER / os.path.expanduser(each)) for each in patterns]
    SSHClientConfig._include(config, keyword, patterns)


# asyncssh skips a line that it does not know, and has no public way to learn one.
SSHClientConfig._handlers = {
    "revokedhostkeys": ("RevokedHostKeys", SSHClientConfig._set_string),
    "knownhostscommand": ("KnownHostsCommand", SSHClientConfig._set_string_list),
    **SSHClientConfig._handlers,
    "include": ("Include", _include),
}


async def read_settings(options: Mapping[str, Any]) -> Any:
    """Return asyncssh's options for a server, after the second pass that OpenSSH would make."""
    server = await asyncio.to_thread(_first_pass, options)
    is_canonical, host = bool(server.canonicalize_hostname), None
    is_direct = not any(route(server))
    if server.canonical_domains and (is_direct or server.canonicalize_hostname == "always"):
        host = await asyncssh.connection._canonicalize_host(asyncio.get_running_loop(), server)
    if is_canonical or server.config.has_match_final():
        again = {"reload": True, "final": True, "canonical": is_canonical}
        return await server.construct(server, host=host or server.host, **again)
    return server


def _first_pass(options: Mapping[str, Any]) -> Any:
    usual = os.path.expanduser("~/.ssh/config"), _SYSTEM_FOLDER / "ssh_config"
    names = options.get("ssh_config", [name for name in usual if os.access(name, os.R_OK)]) or []
    names = [names] if isinstance(names, str | os.PathLike) else names
    files = [Path(name).expanduser() for name in names]
    given = {name: options[name] for name in ("host", "port", "username") if name in options}
    return asyncssh.SSHClientConnectionOptions(config=files, **_FIXED, **given)


def route(server: Any) -> tuple[str, list[str]]:
    """Return the jump hosts and the proxy command. As in OpenSSH, only the first one set counts."""
    keywords = [key for key in server.config.get_options(False) if key.startswith("Proxy")]
    if server.tunnel and keywords[0] == "ProxyJump":
        return server.tunnel, []
    return "", [os.path.expandvars(os.path.expanduser(word)) for word in server.proxy_command or ()]


def hosts_from_command(server: Any, name: str) -> str:
    """Run the `KnownHostsCommand`, as OpenSSH does before it has seen the server's key."""
    if not (words := server.config.get("KnownHostsCommand")):
        return ""
    tokens = {"%H": name, "%h": server.host, "%p": server.port, "%r": server.username}
    tokens |= {"%I": "ORDER", "%%": "%"}
    try:
        command = [re.sub("%.", lambda found: str(tokens[found[0]]), word) for word in words]
    except KeyError as error:
        raise InvalidArgumentError(
            f"tfenv cannot fill in {error} in KnownHostsCommand; give the option known_hosts"
        ) from None
    ran = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, encoding="latin-1")
    if ran.returncode:
        raise UnauthenticatedError(f"KnownHostsCommand ended with {ran.returncode}: {ran.stderr!r}")
    return ran.stdout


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
