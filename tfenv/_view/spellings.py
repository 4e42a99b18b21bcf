"""How fsspec's own filesystem for each scheme spells a path, and which URL that stands for.

`UPath` keeps the first class that it finds in the registry for good, to parse paths with. So the
class methods here must answer as those of the class that a view stands in for.
"""

from __future__ import annotations

import os
import posixpath
import urllib.parse
from collections.abc import Mapping
from typing import Any

from tfenv.fs import _paths
from tfenv.fs._path_objects import authority_of


class Spelling:
    """For `bucket/key`, and for the schemes that users register. `options` are fsspec's."""

    root_marker = ""
    address_options: tuple[str, ...] = ()
    lists_details = False  # This is the default of `ls`, on which fsspec's classes differ.

    def __init__(self, protocols: tuple[str, ...], options: Mapping[str, Any]) -> None:
        self._protocols = protocols
        self._prefix = f"{protocols[0]}://"
        self._options = options

    @staticmethod
    def options_in(url: str) -> dict[str, Any]:
        """Return the part of a URL that fsspec keeps in a filesystem, and not in its paths."""
        return {}

    def bare(self, path: str) -> str:
        """Return fsspec's name for a path or URL, whichever server it leads to."""
        return self._without_scheme(path).rstrip("/") or self.root_marker

    def name(self, path: str) -> str:
        """Do as `bare` does, but keep a URL whole if it leads to another server than this one."""
        is_url = _paths.scheme_of(path) in self._protocols
        own = self._options.items()
        if is_url and not all(option in own for option in self.options_in(path).items()):
            return path.rstrip("/")
        return self.bare(path)

    def url(self, name: str) -> str:
        """Return the Env's path for a result of `name`."""
        return name if _paths.scheme_of(name) in self._protocols else self._url_of_bare(name)

    def _url_of_bare(self, name: str) -> str:
        return self._prefix + name

    def _without_scheme(self, path: str) -> str:
        return _paths.split_scheme(path)[1] if _paths.scheme_of(path) in self._protocols else path


class _Memory(Spelling):
    lists_details = True
    root_marker = "/"

    def bare(self, path: str) -> str:
        return "/" + self._without_scheme(path).strip("/")

    def _url_of_bare(self, name: str) -> str:
        return self._prefix + name[1:]


class _Local(Spelling):
    """The option `is_real` says that relative paths begin at this process's working directory."""

    root_marker = "/"

    def bare(self, path: str) -> str:
        path = self._without_scheme(path)
        if self._options.get("is_real") and not os.path.isabs(path := os.path.expanduser(path)):
            path = posixpath.join(os.getcwd(), path)
        # A `..` stays, since it leads elsewhere when it follows a link.
        return "/" + "/".join(part for part in path.split("/") if part not in ("", "."))

    def _url_of_bare(self, name: str) -> str:
        return name


class _Web(Spelling):
    lists_details = True

    def bare(self, path: str) -> str:
        return path


class _Sftp(Spelling):
    address_options = ("host", "port", "username", "password")

    @staticmethod
    def options_in(url: str) -> dict[str, Any]:
        parts = urllib.parse.urlsplit("//" + _paths.split_scheme(url)[1].partition("/")[0])
        login = [each and urllib.parse.unquote(each) for each in (parts.username, parts.password)]
        found = zip(_Sftp.address_options, (parts.hostname, parts.port, *login), strict=True)
        return {name: value for name, value in found if value} if _paths.scheme_of(url) else {}

    def bare(self, path: str) -> str:
        if _paths.scheme_of(path) in self._protocols:
            path = "/" + self._without_scheme(path).partition("/")[2]
        return path.rstrip("/") or path[:1]

    def _url_of_bare(self, name: str) -> str:
        return f"{self._prefix}{authority_of(self._options)}/{name.lstrip('/')}"


class _Azure(Spelling):
    address_options = ("account_name",)

    @staticmethod
    def options_in(url: str) -> dict[str, Any]:
        host = _paths.split_scheme(url)[1].partition("/")[0].partition("@")[2]
        return {"account_name": host.partition(".")[0]} if host else {}

    def bare(self, path: str) -> str:
        container, slash, key = self._without_scheme(path).strip("/").partition("/")
        return container.partition("@")[0] + slash + key

    def _url_of_bare(self, name: str) -> str:
        container, slash, key = name.partition("/")
        account = self._options.get("account_name")
        return self._prefix + container + (f"@{account}" if account else "") + slash + key


SPELLINGS: dict[str, type[Spelling]] = {
    "az": _Azure,
    "file": _Local,
    "http": _Web,
    "memory": _Memory,
    "sftp": _Sftp,
}
