"""Directories: fetching an HTML index, and finding the entries in it.

An entry is a directory if its link or the link's text ends in a slash, or if the server redirects
it to one. That takes a request, which `list_files` and copies make for each entry, and other
listings for each name with no extension, until 32 in a row have proved to be files.
"""

from __future__ import annotations

import collections
import contextlib
import errno
import html
import itertools
import re
from collections.abc import Iterable, Iterator
from urllib.parse import SplitResult, unquote, urljoin, urlsplit

from tfenv.errors import (
    FailedPreconditionError,
    ResourceExhaustedError,
    UnavailableError,
    from_errno,
)
from tfenv.fs._clients.http.calls import client_of, get
from tfenv.fs._clients.http.replies import Reply
from tfenv.fs._clients.requests import Requests
from tfenv.fs._interface import DirEntry

_MAX_PAGE_BYTES = 32 << 20
_MAX_DEPTH = 128
_MAX_REPEATS = 16
_DEFAULT_PORTS = {"http": 80, "https": 443}

# `html.parser` takes quadratic time on some broken pages. Here, whatever has begun to match runs
# on to its end or the page's, so nothing is scanned twice.
_MARKUP = re.compile(
    r"""<!--.*?(?:-->|\Z)
    | <(?P<raw>script|style)(?=[\s/>]).*?(?:</(?P=raw)|\Z)
    | <(?P<tag>/?[a-z][^\s/>]*+)
      (?P<attributes>(?:[^>=]++|=\s*+"[^"]*+"?|=\s*+'[^']*+'?|=)*+)
      >?(?P<text>[^<]*+)""",
    re.ASCII | re.DOTALL | re.IGNORECASE | re.VERBOSE,
)
_ATTRIBUTE = re.compile(r"""(?a)([^\s=/]++)(?:\s*+=\s*+(?:"([^"]*+)"?|'([^']*+)'?|(\S*+)))?""")
_BARE_ADDRESS = re.compile(r"""https?://[^\s<>"']++""")


def list_index(requests: Requests, url: str) -> list[DirEntry]:
    _refuse_endless_path(url)
    # The page is parsed on the caller's thread, since every client shares the event loop.
    base, page = get(requests, url, _take_page, decode=True)
    options = client_of(requests).storage_options
    text = page.decode(errors="replace")
    bare = _BARE_ADDRESS.finditer(text) if options.get("simple_links") else ()
    links = itertools.chain(((found[0], "") for found in bare), _links(text))
    return _entries(base, links, options.get("same_scheme", True))


def _refuse_endless_path(url: str) -> None:
    """End a walk that an index leads ever deeper. Nothing in HTTP marks a link as a loop."""
    names = collections.Counter(filter(None, url.split("/")[3:]))
    if names.total() > _MAX_DEPTH or max(names.values(), default=0) > _MAX_REPEATS:
        raise FailedPreconditionError(
            f"The index seems to link to itself: a directory may be {_MAX_DEPTH} levels deep,"
            f" with one name at {_MAX_REPEATS} of them",
            filename=url,
        )


async def _take_page(reply: Reply) -> tuple[str, bytes]:
    length = reply.resource.length
    if not reply.resource.is_directory:
        raise from_errno(errno.ENOTDIR)
    if (length or 0) <= _MAX_PAGE_BYTES:
        page = await reply.read(_MAX_PAGE_BYTES + 1)
        if len(page) <= _MAX_PAGE_BYTES:
            if reply.is_partial and len(page) != length:
                raise UnavailableError("The server sent a part of the index in place of the whole")
            return str(reply.url.with_query(None)), page
    raise ResourceExhaustedError(f"An index page may have at most {_MAX_PAGE_BYTES >> 20} MiB")


def _links(page: str) -> Iterator[tuple[str, str]]:
    """Yield the target of each link, and the last piece of its text."""
    target = text = ""
    for found in _MARKUP.finditer(page):
        tag = found["tag"] or ""
        if tag in ("a", "A") or tag.startswith("/"):
            if target:
                yield target, text
            target, text = "" if tag.startswith("/") else _href(found["attributes"]), ""
        text = found["text"] or text
    if target:
        yield target, text


def _href(attributes: str) -> str:
    for found in _ATTRIBUTE.finditer(attributes):
        if found[1].lower() == "href":
            return found[2] or found[3] or found[4] or ""
    return ""


def _entries(base: str, links: Iterable[tuple[str, str]], same_scheme: bool) -> list[DirEntry]:
    """Find the links that lead one level down. Their names stay percent-encoded."""

    def place(url: SplitResult, directory: str) -> object:
        # A page may escape its own path otherwise than the caller did.
        port = None if url.port == _DEFAULT_PORTS.get(url.scheme) else url.port
        scheme = url.scheme if same_scheme else url.scheme in _DEFAULT_PORTS
        return scheme, url.hostname, port, unquote(directory)

    base = base.rstrip("/") + "/"
    here = place(urlsplit(base), urlsplit(base).path[:-1])
    entries = {}
    for target, text in links:
        with contextlib.suppress(ValueError):
            url = urlsplit(urljoin(base, html.unescape(target)))
            directory, _, name = url.path.removesuffix("/").rpartition("/")
            is_name = unquote(name) not in ("", ".", "..") and not (url.query or url.fragment)
            if is_name and place(url, directory) == here:
                entries[name] = url.path.endswith("/") or text.endswith("/")
    return [DirEntry(*entry) for entry in entries.items()]
