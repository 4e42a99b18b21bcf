"""What asyncssh leaves undone in reading `~/.ssh/config`."""

from __future__ import annotations

import getpass
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import asyncssh
from asyncssh.config import SSHClientConfig

from tfenv.errors import InvalidArgumentError


class _WithRevocations(SSHClientConfig):
    _handlers = {  # noqa: RUF012
        **SSHClientConfig._handlers,
        "revokedhostkeys": ("RevokedHostKeys", SSHClientConfig._set_string),
    }


def config_files(options: Mapping[str, Any]) -> list[Path]:
    """Name even the usual file, which asyncssh would otherwise forget after a `Match final`."""
    usual = os.path.expanduser("~/.ssh/config")
    names = options.get("ssh_config", usual if os.access(usual, os.R_OK) else None) or []
    names = [names] if isinstance(names, str | os.PathLike) else names
    return [Path(name).expanduser() for name in names]


def revoked_keys(options: Mapping[str, Any], *, is_final: bool) -> list[Any]:
    """Read the file that `RevokedHostKeys` names, since asyncssh skips that line."""
    address = options.get("username", ()), options["host"], options.get("port", ())
    config = _WithRevocations.load(
        None, config_files(options), False, False, is_final, getpass.getuser(), *address
    )
    if not (name := config.get("RevokedHostKeys")):
        return []
    text = Path(str(name)).expanduser().read_text("latin-1")
    if text.startswith("SSHKRL"):
        raise InvalidArgumentError(
            f"RevokedHostKeys names a binary list, {name!r}; tfenv needs a file of public keys"
        )
    lines = [words for words in map(str.split, text.split("\n")) if words and words[0][0] != "#"]
    return [asyncssh.import_public_key(" ".join(words[:2])) for words in lines]
