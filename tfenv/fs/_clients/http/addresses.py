"""Web addresses as they go on the wire, and as they go in the log."""

from __future__ import annotations

import re
import urllib.parse

from yarl import URL

_PARTS = re.compile(r"(?i)(?:https?:(?!//))?((?:[a-z]+:)?//[^/?#]*)?([^?#]*)\??([^#]*)")
_LONE_PERCENT = re.compile("%(?![0-9a-fA-F]{2})")
# RFC 3986 allows these in a path or a query, beside letters, digits and `-._~`.
_ALLOWED = "%/?:@!$&'()*+,;="


def as_given(address: str, base: URL | None = None) -> URL:
    """Escape only what a URL cannot hold. A relative address starts from `base`.

    aiohttp would also undo escapes such as `%3D`, and so break a signature that covers them.
    """
    parts = _PARTS.match(address)
    assert parts
    server, path, query = parts[1], _escaped(parts[2]), _escaped(parts[3])
    start = (base or URL()).join(URL(server or ""))
    if server:
        path = path or "/"
    elif path and not path.startswith("/"):
        path = f"{start.raw_path.rpartition('/')[0]}/{path}"
    return start.join(URL.build(path=path, query_string=query, encoded=True))


def _escaped(text: str) -> str:
    return urllib.parse.quote(_LONE_PERCENT.sub("%25", text), _ALLOWED, errors="surrogateescape")


def without_secrets(url: URL) -> str:
    query = "?***" if url.raw_query_string else ""
    return f"{url.scheme}://{url.host_port_subcomponent or ''}{url.raw_path}{query}"
