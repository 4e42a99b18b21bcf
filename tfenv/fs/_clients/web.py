"""What `urllib` does unasked, and aiohttp does not."""

from __future__ import annotations

import urllib.request
from collections.abc import Mapping
from typing import Any

import aiohttp
from yarl import URL

_LIMITS = {"max_line_size": 1 << 16, "max_field_size": 1 << 16}


def header_limits(*given: Mapping[str, Any]) -> dict[str, Any]:
    """Return a request's options for headers as long as `urllib` takes, less any `given`."""
    return {name: most for name, most in _LIMITS.items() if all(name not in each for each in given)}


def proxy_middlewares(*given: Mapping[str, Any]) -> list[Any]:
    """Follow `http_proxy` and its kin, unless the `given` options have a word on proxies."""
    is_settled = any(name in each for each in given for name in ("proxy", "trust_env"))
    return [] if is_settled else [_through_proxy]


async def _through_proxy(
    request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
) -> aiohttp.ClientResponse:
    # aiohttp's own `trust_env` would also send the passwords in `~/.netrc`.
    proxy = urllib.request.getproxies().get(request.url.scheme)
    if proxy and not urllib.request.proxy_bypass(request.url.host_port_subcomponent or ""):
        request.proxy = URL(proxy if "://" in proxy else f"http://{proxy}")
    return await send(request)
