"""Paths and URLs as text."""

from __future__ import annotations

import errno
import os
from collections.abc import Callable, Container

from tfenv._interrupts import import_whole
from tfenv.errors import InvalidArgumentError, from_errno
from tfenv.fs._path_objects import UPath, text_of

PathLike = str | bytes | os.PathLike[str] | os.PathLike[bytes] | UPath

_SCHEME_CHARACTERS = frozenset("abcdefghijklmnopqrstuvwxyz0123456789+-._")
_MAX_LINKS = 40


def to_text(path: PathLike, registered_schemes: Container[str] = ()) -> str:
    """Return a caller's path as a `str`, refusing what no filesystem can name."""
    if type(path) is not str:
        path = text_of(path, registered_schemes)
    if "\0" in path:
        raise InvalidArgumentError("A path cannot hold a NUL character", filename=path)
    return path


def is_scheme(name: str) -> bool:
    return name[:1].isalpha() and _SCHEME_CHARACTERS.issuperset(name.lower())


def split_scheme(path: str) -> tuple[str, str]:
    """Split `s3://b/k` into `s3://` and `b/k`. The first part is empty for a local path."""
    scheme, separator, rest = path.partition("://")
    return (scheme + separator, rest) if separator and is_scheme(scheme) else ("", path)


def scheme_of(path: str) -> str:
    return split_scheme(path)[0][:-3].lower()


def is_web_address(path: str) -> bool:
    """Say whether `path` may have a query and percent escapes, which no other kind has."""
    return scheme_of(path) in ("http", "https")


def join(directory: str, name: str) -> str:
    return directory + name if directory.endswith("/") or not directory else f"{directory}/{name}"


def split(path: str) -> tuple[str, str]:
    """Return the directory that holds `path`, and its last name. A root is its own directory."""
    prefix, rest = split_scheme(path)
    head, _, name = rest.rstrip("/").rpartition("/")
    directory = head.rstrip("/") or ("/" if rest.startswith("/") else "")
    return prefix + directory or ".", name


def last_name(path: str) -> str:
    """Return the name that a copy would get: for a web address, decoded and without its query."""
    if not is_web_address(path):
        return split(path)[1]
    import_whole("urllib.parse")
    from urllib.parse import unquote, urlsplit

    return unquote(split(urlsplit(path).path)[1])


def parent(path: str) -> str:
    return split(path)[0]


def has_one_segment(url: str) -> bool:
    """Say whether nothing follows a URL's first segment, as in `s3://bucket/` or `sftp://host`."""
    return not split_scheme(url)[1].partition("/")[2].strip("/")


def follow_links(read_link: Callable[[str], str | None], path: str) -> str:
    """Return the name that a chain of links ends at, whether or not it exists."""
    current = path
    for _ in range(_MAX_LINKS):
        target = read_link(current)
        if target is None:
            return current
        is_whole = target.startswith("/") or scheme_of(target)
        current = target if is_whole else join(parent(current), target)
    raise from_errno(errno.ELOOP, path)
