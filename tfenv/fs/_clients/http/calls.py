"""The client with its options, and the one request that the backend sends: a GET.

Up to 100 requests run at once. With a user's connector, the number is the lower of its `limit` and
`limit_per_host`, over all servers together. Others wait for as long as those make progress. If
`get_client` returns a wrapper and no `ClientSession`, the wrapped session decides how redirects are
escaped.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping
from typing import Any, TypeVar

import aiohttp
from fsspec.implementations.http import HTTPFileSystem
from multidict import CIMultiDict
from yarl import URL

from tfenv.errors import FailedPreconditionError, InvalidArgumentError, OpError, naming
from tfenv.fs._clients.activity import Activity, Line
from tfenv.fs._clients.client import from_status, require, translating, warn_of_idle_options
from tfenv.fs._clients.http.addresses import as_given, without_secrets
from tfenv.fs._clients.http.replies import Reply
from tfenv.fs._clients.requests import Requests
from tfenv.fs._clients.web import header_limits, proxy_middlewares

T = TypeVar("T")

_WITH_THE_RESOURCE = (200, 203, 206)


def connect(options: Mapping[str, Any]) -> Any:
    fs = HTTPFileSystem(**{**options, "skip_instance_cache": True, "asynchronous": False})
    idle = "block_size", "cache_type", "cache_options", "size_policy"
    warn_of_idle_options("fsspec", fs.storage_options, *idle)
    if "Range" in _users_headers(fs):
        raise InvalidArgumentError("The headers cannot include Range, which tfenv sets itself")
    fs.tfenv_session = None
    fs.tfenv_line = Line(1)  # Threads take turns until there is a session, so only one is made.
    return fs


def client_of(requests: Requests) -> Any:
    with translating(requests.classify):
        return requests.client.get()


def get(
    requests: Requests,
    address: str,
    use: Callable[[Reply], Awaitable[T]],
    *,
    span: range | None = None,
    decode: bool = False,
) -> T:
    """Ask for a resource, or a `span` of its bytes, and `use` a successful reply on the loop.

    `decode` undoes a content encoding such as gzip, whatever the options say.
    """

    async def send(fs: Any, activity: Activity) -> T:
        url = fs.encode_url(address) if fs.encoded else as_given(address)
        options = _request_options(fs, activity, span, decode)
        activity.describe("GET", without_secrets(url))
        try:
            async with fs.tfenv_session.get(url, **options) as response:
                activity.note()
                if response.status not in _WITH_THE_RESOURCE:
                    raise _refusal(response.status, response.reason, response.headers)
                return await use(Reply(response, activity, decodes=_wants_decoding(fs) or decode))
        except aiohttp.ClientResponseError as error:
            # The option `raise_for_status` gives this class, with no parser's error as its cause.
            if type(error) is aiohttp.ClientResponseError and not error.__cause__:
                raise _refusal(error.status, error.message, error.headers) from None
            raise

    with naming(address):
        if client_of(requests).tfenv_session is None:
            requests.run(_open_session)
        return requests.run(send)


async def _open_session(fs: Any, activity: Activity) -> None:
    if fs.tfenv_session is None:
        session = await fs.set_session()
        # A wait inside the connector would look like silence, so requests wait on the line instead.
        connector = getattr(session, "connector", None)
        limits = (connector.limit, connector.limit_per_host) if connector else (100,)
        fs.tfenv_line = Line(min(filter(None, limits), default=0))
        fs.tfenv_session = session


def _refusal(status: int, reason: str | None, headers: Mapping[str, str] | None) -> OpError:
    if status < 300:
        return FailedPreconditionError(
            f"The server answered HTTP {status} in place of the file, as a bot filter may"
        )
    return from_status(status, reason or "", retry_after=(headers or {}).get("Retry-After"))


def _users_headers(fs: Any) -> set[str]:
    given = (CIMultiDict[str](each.get("headers") or {}) for each in (fs.kwargs, fs.client_kwargs))
    return {name.title() for headers in given for name in headers}


def _wants_decoding(fs: Any) -> bool:
    return bool(fs.kwargs.get("auto_decompress", fs.client_kwargs.get("auto_decompress")))


def _request_options(
    fs: Any, activity: Activity, span: range | None, decode: bool
) -> dict[str, Any]:
    session, options = fs.tfenv_session, {**fs.kwargs, **header_limits(fs.kwargs, fs.client_kwargs)}
    headers = options["headers"] = CIMultiDict[str](options.get("headers") or {})
    if "Accept-Encoding" not in _users_headers(fs):
        # Compression is refused, so that sizes and ranges count the stored bytes.
        headers["Accept-Encoding"] = "identity"
    if span:
        headers["Range"] = f"bytes={span[0]}-{span[-1]}"
    options["auto_decompress"] = not span and (decode or _wants_decoding(fs))
    # `get_client` may give a wrapper, which shows none of the session's settings.
    is_plain = isinstance(session, aiohttp.ClientSession)
    timeout = session.timeout if is_plain else fs.client_kwargs.get("timeout")
    if timeout is None or timeout is aiohttp.client.DEFAULT_TIMEOUT:
        # aiohttp's default would end a healthy download after five minutes.
        options.setdefault("timeout", aiohttp.ClientTimeout())
    if is_plain:
        if (theirs := options.get("middlewares")) is None:
            # A request's middlewares replace the session's, which have no public name.
            require("aiohttp", session, "_middlewares")
            theirs = session._middlewares or ()
        keeps_escapes = "requote_redirect_url" not in fs.client_kwargs
        proxies = [] if session.trust_env else proxy_middlewares(fs.kwargs, fs.client_kwargs)
        options["middlewares"] = (_Redirects(activity, keeps_escapes), *theirs, *proxies)
    return options


class _Redirects:
    """A middleware that logs each redirect, and sends its address as the server gave it.

    aiohttp still follows them, and so keeps credentials from going to another server.
    """

    def __init__(self, activity: Activity, keeps_escapes: bool) -> None:
        self._activity = activity
        self._keeps_escapes = keeps_escapes
        self._previous: aiohttp.ClientResponse | None = None

    async def __call__(
        self, request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
    ) -> aiohttp.ClientResponse:
        if self._previous is not None:
            if self._keeps_escapes and (location := self._previous.headers.get("Location")):
                target = as_given(location, self._previous.url)
                request.url = request.original_url = URL.build(
                    scheme=request.url.scheme,
                    authority=request.url.raw_authority,
                    path=target.raw_path,
                    query_string=target.raw_query_string,
                    encoded=True,
                )
            self._activity.note()
            self._activity.describe("GET", without_secrets(request.url))
        self._previous = await send(request)
        return self._previous
