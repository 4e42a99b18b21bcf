"""Single calls of GCS's JSON API, with gcsfs's session and credentials but not its retries."""

from __future__ import annotations

import collections
import contextlib
import json
import re
from collections.abc import AsyncIterator, Mapping
from typing import Any, NamedTuple
from urllib.parse import quote

import aiohttp
import gcsfs
import yarl
from gcsfs.core import GCSFileSystem
from google.auth.exceptions import GoogleAuthError
from google.auth.transport import mtls

from tfenv import errors
from tfenv.fs._clients.activity import Activity, Body, Line, new_socket, receive
from tfenv.fs._clients.client import from_status, require, translating
from tfenv.fs._clients.gcs.credentials import Tokens, classify_auth
from tfenv.fs._clients.gcs.options import check_names, settings_from
from tfenv.fs._clients.requests import Requests, translate_aiohttp
from tfenv.fs._clients.web import header_limits, proxy_middlewares

INCOMPLETE = 308
_REMEMBERED_REFUSALS = 256


class Client:
    """What tfenv keeps with one `GCSFileSystem`.

    `unreadable` holds the last few names whose description the server refused to give.
    """

    def __init__(self, fs: Any) -> None:
        self.settings = settings_from(fs.storage_options)
        self.tokens = Tokens(fs.credentials.credentials)
        self.endpoint: str = fs.base.removesuffix("/storage/v1/").rstrip("/")
        self.unreadable = collections.deque[str](maxlen=_REMEMBERED_REFUSALS)
        self.has_folders: dict[str, bool] = {}
        # An old google-auth has neither this function nor such certificates.
        self.may_have_certificate = getattr(mtls, "should_use_client_cert", lambda: False)()
        self.payer: str | None = None
        if fs.requester_pays:
            self.payer = fs.requester_pays if isinstance(fs.requester_pays, str) else fs.project
            if not self.payer:
                raise errors.InvalidArgumentError("requester_pays needs a project to bill")


def connect(options: Mapping[str, Any]) -> Any:
    check_names(options)
    require("gcsfs", GCSFileSystem, "_set_session")
    fs = GCSFileSystem(**{**options, "skip_instance_cache": True, "asynchronous": False})
    fs.tfenv_client = Client(fs)
    if connector := fs.session_kwargs.get("connector"):
        limits = filter(None, (connector.limit, connector.limit_per_host))
        fs.tfenv_line = Line(min(limits, default=0))
    return fs


def client_of(requests: Requests) -> Client:
    with translating(requests.classify):
        client: Client = requests.client.get().tfenv_client
    return client


def classify(error: Exception) -> errors.OpError:
    if isinstance(error, GoogleAuthError):
        return classify_auth(error)
    if isinstance(error, TimeoutError):
        return errors.DeadlineExceededError(
            str(error) or "The request ran past the client's timeout"
        )
    return translate_aiohttp(error)


def path_of(name: str, kind: str = "o") -> str:
    """Return the API's path for an object, or for all the objects of a bucket."""
    bucket, _, key = name.partition("/")
    return f"/b/{quote(bucket, safe='')}/{kind}" + (key and "/" + quote(key, safe=""))


class Reply(NamedTuple):
    status: int
    headers: Mapping[str, str]
    content: bytes


class Call(NamedTuple):
    """One request about `name`. `url` is a path on the endpoint, or an upload's own address."""

    operation: str
    name: str
    method: str
    url: str
    query: Mapping[str, Any] = {}
    headers: Mapping[str, str] = {}
    body: bytes | None = None

    async def send(self, fs: Any, activity: Activity) -> Reply:
        async with self.open(fs, activity) as response:
            content = await receive(response.content.read, activity)
        return Reply(response.status, response.headers, content)

    @contextlib.asynccontextmanager
    async def open(self, fs: Any, activity: Activity) -> AsyncIterator[aiohttp.ClientResponse]:
        """Yield a successful response, whose content is still to be read."""
        client: Client = fs.tfenv_client
        _refuse_generation(fs, self.name)
        session, given = await _session(fs), fs.session_kwargs
        # This header, with no decompression, fetches a gzip-encoded object as it is stored.
        headers = {"Accept-Encoding": "gzip", **self.headers}
        if "User-Agent" not in session.headers:
            headers["User-Agent"] = f"tfenv python-gcsfs/{gcsfs.__version__}"
        await client.tokens.sign(headers, activity.stall_seconds)
        address = client.endpoint + self.url if self.url.startswith("/") else self.url
        url = yarl.URL(address, encoded=True)
        query = {**self.query, "userProject": client.payer}
        activity.describe(self.operation, f"gs://{self.name}")
        bodies_before = activity.bodies_sent
        middlewares = (*(given.get("middlewares") or ()), *proxy_middlewares(given), _send_once)

        async def send() -> aiohttp.ClientResponse:
            # aiohttp never writes an empty body, though the server acts on it.
            activity.bodies_sent = bodies_before + (self.body == b"")
            return await session.request(
                self.method,
                url,
                params={k: v for k, v in query.items() if v is not None and k not in url.query},
                headers=headers,
                data=Body(self.body, activity) if self.body else None,
                auto_decompress=self.query.get("alt") != "media",
                timeout=client.settings.timeout,
                allow_redirects=False,
                raise_for_status=False,
                middlewares=middlewares,
                **header_limits(given),
            )

        for may_renew in (True, False):
            async with await send() as response:
                if response.status < 300 or (self.method, response.status) == ("PUT", INCOMPLETE):
                    yield response
                    return
                refusal = _refusal(response, await receive(response.content.read, activity))
            is_token_refused = may_renew and response.status == 401
            if not (
                is_token_refused and await client.tokens.renew(headers, activity.stall_seconds)
            ):
                try:
                    raise refusal
                finally:
                    del refusal  # Its traceback keeps this frame, which would form a cycle.


def _refuse_generation(fs: Any, name: str) -> None:
    if fs.version_aware and fs.split_path(name)[2]:
        raise errors.InvalidArgumentError(
            "With version_aware this name selects a generation, and tfenv uses only the live one"
        )


async def _session(fs: Any) -> aiohttp.ClientSession:
    # gcsfs presents a client certificate only through a connector of its own making.
    if "connector" not in fs.session_kwargs and not fs.tfenv_client.may_have_certificate:
        connector = aiohttp.TCPConnector(socket_factory=new_socket)
        fs.session_kwargs = {**fs.session_kwargs, "connector": connector}
    session: aiohttp.ClientSession = await fs._set_session()
    return session


async def _send_once(
    request: aiohttp.ClientRequest, handler: aiohttp.ClientHandlerType
) -> aiohttp.ClientResponse:
    """Hide the errors on which aiohttp would send a request again, though it may have arrived."""
    try:
        return await handler(request)
    except aiohttp.ClientConnectorError:
        raise
    except (aiohttp.ClientOSError, aiohttp.ServerDisconnectedError) as error:
        raise aiohttp.ClientConnectionError(str(error)) from error


def _refusal(response: aiohttp.ClientResponse, content: bytes) -> errors.OpError:
    detail = response.reason or ""
    with contextlib.suppress(ValueError, LookupError, TypeError):
        detail = str(json.loads(content)["error"]["message"])
    error = from_status(response.status, detail, retry_after=response.headers.get("Retry-After"))
    # An organization's policy answers with the status, and even the reason, of a broken condition.
    if response.status == 412 and re.search("(?i)constraint|polic|prevention", detail):
        return errors.FailedPreconditionError(error.message)
    # Only its words tell a checksum that does not match from any other bad request.
    if response.status == 400 and "match calculated" in detail:
        return errors.DataLossError(
            f"The upload was damaged on its way, and not stored: {error.strerror}"
        )
    return error
