"""The text that the path objects of pathlib and other libraries stand for."""

from __future__ import annotations

import functools
import os
from collections.abc import Container, Mapping
from typing import Any, Protocol

from tfenv._interrupts import import_whole
from tfenv.errors import InvalidArgumentError
from tfenv.fs._schemes import row_of


class UPath(Protocol):
    """universal-pathlib's class, which is no `os.PathLike` unless it is local."""

    @property
    def protocol(self) -> str: ...
    @property
    def storage_options(self) -> Mapping[str, Any]: ...


def text_of(path: Any, registered_schemes: Container[str]) -> str:
    kind: type = type(path)
    libraries = _libraries_of(kind)
    if "upath" in libraries and path.protocol:
        return _upath_text(path)
    if "cloudpathlib" in libraries:  # Its `__fspath__` would download it to a cache.
        return str(path)
    text = os.fsdecode(path)  # An `epath.Path` gives its URL, although its parts are `/gs/b/k`.
    if ":" in text and "pathlib" in libraries and "://" not in text:
        first = text.partition("/")[0]
        scheme = first.removesuffix(":").lower()
        if first.endswith(":") and (
            row_of(scheme) or scheme == "file" or scheme in registered_schemes
        ):
            # The rest of the path is left out, because a password in it would not be recognized.
            raise InvalidArgumentError(
                f"pathlib has turned a URL that began with '{first}//' into a local path that"
                f" begins with '{first}/'; keep the URL in a str or a UPath. For a local folder"
                f" of that name, pass a str that begins with './{first}'"
            )
    return text


@functools.lru_cache(maxsize=64)
def _libraries_of(kind: type) -> frozenset[str]:
    """Name the packages that a class and its bases come from, so that none need be imported."""
    return frozenset(base.__module__.partition(".")[0] for base in kind.__mro__)


def _upath_text(path: Any) -> str:
    scheme, text, options = path.protocol, str(path), path.storage_options
    if scheme in ("file", "local"):
        return str(path.path)
    if "target_protocol" in options or not text.startswith(f"{scheme}://"):
        raise InvalidArgumentError(
            f"This {scheme!r} UPath is chained or relative, so no URL says where it leads;"
            " pass a plain URL, or give its fs to register_file_system",
            filename=text,
        )
    # A `UPath` moves the server and the account from its URL to its options.
    if scheme in ("sftp", "ssh") and options.get("host"):
        return f"{scheme}://{authority_of(options)}/{path.path.lstrip('/')}"
    if scheme in ("az", "abfs", "abfss") and options.get("account_name"):
        container, slash, key = text.partition("://")[2].partition("/")
        return f"{scheme}://{container.partition('@')[0]}@{options['account_name']}{slash}{key}"
    return text


def authority_of(options: Mapping[str, Any]) -> str:
    """Spell the `user:password@host:port` that fsspec's options for SFTP stand for."""
    import_whole("urllib.parse")
    from urllib.parse import quote

    user, password, host, port = (
        options.get(name) or "" for name in ("username", "password", "host", "port")
    )
    login = quote(user, safe="") + (password and ":" + quote(password, safe=""))
    return (login and login + "@") + (f"[{host}]" if ":" in host else host) + (port and f":{port}")
