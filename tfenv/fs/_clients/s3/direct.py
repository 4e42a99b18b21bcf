"""The common small requests, sent without botocore's client, which costs most of their time.

The client rehearses each kind of request once for each bucket. That settles the endpoint, the
region, the checksums and the headers that the options add. Each real request then only fills in
its own arguments, and uses botocore's checksums, keys, signer, connections and parser of errors.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from types import FunctionType, SimpleNamespace
from typing import Any
from urllib.parse import quote

import yarl
from aiobotocore.endpoint import convert_to_response_dict
from aiobotocore.httpchecksum import apply_request_checksum, handle_checksum_body
from aiobotocore.httpsession import AIOHTTPSession
from aiobotocore.parsers import AioResponseParserFactory
from botocore.auth import SIGNED_HEADERS_BLACKLIST, S3SigV4Auth
from botocore.handlers import add_recursion_detection_header
from multidict import CIMultiDict

from tfenv.fs._clients.activity import Activity, Body
from tfenv.fs._clients.s3.rehearsal import Rehearsal, rehearse
from tfenv.fs._clients.s3.session import LARGEST_UNANNOUNCED_BODY, WatchedSession

METHODS = ("get_object", "head_object", "put_object", "delete_object", "list_objects_v2")
_IN_A_LISTINGS_QUERY = {"Prefix", "Delimiter", "MaxKeys", "ContinuationToken"}
# botocore sends each of these arguments as it is. A request with any other goes through its client.
_PLAIN_ARGUMENTS = frozenset(
    {"Bucket", "Key", "Body", "Metadata", "Range", "IfMatch", "IfNoneMatch", "ContentType"}
    | {"CacheControl", "ContentDisposition", "ContentEncoding", "ContentLanguage"}
    | _IN_A_LISTINGS_QUERY
)
_EVENTS = (
    *("provide-client-params", "before-parameter-build", "before-endpoint-resolution"),
    *("before-call", "request-created", "choose-signer", "before-sign", "before-send"),
    *("before-parse", "response-received", "needs-retry", "after-call", "after-call-error"),
)
_KNOWN = ("botocore.", "aiobotocore.", f"{__package__}.")
_WRONG_REGION = ("AuthorizationHeaderMalformed", "IllegalLocationConstraintException")
_NEVER_SIGNED = frozenset(SIGNED_HEADERS_BLACKLIST)
_STEPS_TO_A_KEY = 4
_ANY_KEY = "k"


class _Signer(S3SigV4Auth):  # type: ignore[misc]
    """Signs one request. Its base lists the headers twice, and derives the day's key each time."""

    def __init__(self, credentials: Any, region: str, host: str, derive: Any) -> None:
        super().__init__(credentials, "s3", region)
        self._host, self._derive = host, derive
        self._signed: dict[str, str] = {}

    def _sign(self, key: bytes, msg: str, hex: bool = False) -> Any:
        return super()._sign(key, msg, hex) if hex else self._derive(key, msg)

    def headers_to_sign(self, request: Any) -> dict[str, str]:
        if not self._signed:
            given = [(name.lower(), value) for name, value in request.headers.items()]
            given = sorted([("host", self._host), *given])
            self._signed = {name: value for name, value in given if name not in _NEVER_SIGNED}
        return self._signed

    def canonical_headers(self, headers: dict[str, str]) -> str:
        return "\n".join([f"{name}:{' '.join(value.split())}" for name, value in headers.items()])

    def signed_headers(self, headers: dict[str, str]) -> str:
        return ";".join(headers)


class Template:
    """One kind of request to one bucket, as botocore's client would send it."""

    def __init__(self, client: Any, method: str, rehearsal: Rehearsal) -> None:
        self._client, self._model = client, _model_of(client, method)
        request, self._signer, self._version = rehearsal
        self._method, self._context = request["method"], request["context"]
        self._region = self._context.get("signing", {}).get("region") or self._signer.region_name
        signer = S3SigV4Auth(None, "s3", self._region)
        self._host = signer.headers_to_sign(SimpleNamespace(**request))["host"]
        self._derive = functools.lru_cache(_STEPS_TO_A_KEY)(signer._sign)
        self._headers = CIMultiDict[str](request["headers"])
        self._headers.pop("X-Amzn-Trace-Id", None)  # It changes with each invocation of a Lambda.
        self._address, _, self._query = request["url"].partition("?")
        self._members = {
            name: (shape.serialization.get("location"), shape.serialization.get("name"))
            for name, shape in self._model.input_shape.members.items()
            if name != "Bucket"
        }
        if "Key" in self._members:
            self._address = self._address.removesuffix(_ANY_KEY)

    async def send(self, arguments: Mapping[str, Any], activity: Activity) -> dict[str, Any] | None:
        """Return what the client would, or None if the bucket is elsewhere, which it must find."""
        content = bytes(arguments["Body"]) if "Body" in arguments else None
        request = self._filled_in(arguments, content)
        if self._version:
            keys = self._client._get_credentials()
            keys = keys and await keys.get_frozen_credentials()
            _Signer(keys, self._region, self._host, self._derive).add_auth(request)
        elif "X-Amz-Trailer" in request.headers:
            await self._signer.sign(self._model.name, request)  # This adds a header, unsigned.
        response = await self._exchange(request, content, activity)
        status, headers = response.status_code, response.headers
        reply = {"ResponseMetadata": {"HTTPHeaders": headers, "HTTPStatusCode": status}}
        if status < 300 and self._method != "GET" and not await response.content:
            return {**reply, "ETag": headers["etag"]} if "etag" in headers else reply
        raw = await convert_to_response_dict(response, self._model)
        await handle_checksum_body(response, raw, self._context, self._model)
        if status < 300 and self._method == "GET":
            if not isinstance(body := raw["body"], bytes):
                return {**reply, "Body": body}
            if b"<ListBucketResult" in body[:200]:
                return {**reply, "xml": body}
        return await self._parsed(raw)

    def _filled_in(self, arguments: Mapping[str, Any], body: bytes | None) -> SimpleNamespace:
        """Return what botocore's signer needs of a request, whose own class is slow."""
        url, query = self._address, [self._query] if self._query else []
        headers = self._headers.copy()
        for argument, value in arguments.items():
            location, name = self._members.get(argument, ("", ""))
            if location == "uri":
                url += quote(value, safe="/~")
            elif location == "querystring":
                query.append(f"{name}={quote(str(value), safe='~')}")
            elif location == "header":
                headers[name] = value
            elif location == "headers":
                headers.update({name + key: text for key, text in value.items()})
        url += "?" * bool(query) + "&".join(query)
        request = {"url": url, "headers": headers, "body": body, "context": self._context.copy()}
        add_recursion_detection_header(request)
        apply_request_checksum(request)
        return SimpleNamespace(**request, method=self._method, params={}, auth_path=None)

    async def _exchange(
        self, request: SimpleNamespace, content: bytes | None, activity: Activity
    ) -> _Response:
        headers = request.headers
        headers["Accept-Encoding"] = "identity"
        is_chunked = headers.pop("Transfer-Encoding", None) is not None
        if self._method in ("PUT", "DELETE") and not is_chunked:
            headers["Content-Length"] = str(len(content or b""))
        session = await self._client._endpoint.http_session._get_session(None)
        response = await session.request(
            self._method,
            yarl.URL(request.url, encoded=True),
            headers=headers,
            data=None if content is None else Body(request.body, activity),
            chunked=is_chunked or None,
            allow_redirects=False,
        )
        return _Response(response)

    async def _parsed(self, raw: dict[str, Any]) -> dict[str, Any] | None:
        """Read an unusual reply as the client does, which also knows of errors sent with a 200."""
        ours: dict[str, Any] = {}
        await self._client.meta.events.emit(
            f"before-parse.s3.{self._model.name}",
            operation_model=self._model,
            response_dict=raw,
            customized_response_dict=ours,
        )
        parser = AioResponseParserFactory().create_parser("rest-xml")
        parsed: dict[str, Any] = await parser.parse(raw, self._model.output_shape) | ours
        if (status := raw["status_code"]) < 300:
            return parsed
        if status < 400 or (code := parsed.get("Error", {}).get("Code")) in _WRONG_REGION:
            return None
        raise self._client.exceptions.from_code(code)(parsed, self._model.name)


class _Response:
    """What aiobotocore needs of a reply. The headers of its own class are slow to look up."""

    def __init__(self, raw: Any) -> None:
        self.raw, self.status_code = raw, raw.status
        self.headers = {name.lower(): value for name, value in raw.headers.items()}

    @property
    def content(self) -> Any:
        return self.raw.read()


def may_send(client: Any, method: str, arguments: Mapping[str, Any]) -> bool:
    """Say whether a request is a common one, which no tracer or mock is waiting to see."""
    endpoint = type(client._endpoint)
    steps = (type(client)._make_api_call, endpoint.make_request, endpoint.create_request)
    for step in (*steps, endpoint._send, AIOHTTPSession.send):
        if type(step) is not FunctionType or not step.__globals__["__name__"].startswith(_KNOWN):
            return False
    return (
        method in METHODS
        and arguments.keys() <= _PLAIN_ARGUMENTS
        and arguments.get("Key") != ""
        and len(arguments.get("Body", b"")) <= LARGEST_UNANNOUNCED_BODY
    )


async def template_for(
    client: Any, method: str, bucket: str, added: Mapping[str, Any]
) -> Template | None:
    """Rehearse a request with the arguments that the options add. None means that it is unusual."""
    is_special = ":" in bucket or bucket.endswith(("-s3alias", "-s3"))  # AWS reserves these names.
    if is_special or not _IN_A_LISTINGS_QUERY.isdisjoint(added):
        return None
    try:
        if _has_other_hooks(client, method) or not _has_plain_connections(client):
            return None
    except AttributeError:  # This version keeps its insides elsewhere.
        return None
    key = {} if method == "list_objects_v2" else {"Key": _ANY_KEY}
    rehearsal = await rehearse(client, method, {**added, "Bucket": bucket, **key})
    service = rehearsal.request["context"].get("signing", {}).get("signing_name", "s3")
    is_plain = rehearsal.version in ("s3v4", None) and service == "s3"
    return Template(client, method, rehearsal) if is_plain else None


def _model_of(client: Any, method: str) -> Any:
    return client.meta.service_model.operation_model(client.meta.method_to_api_mapping[method])


def _has_plain_connections(client: Any) -> bool:
    session = client._endpoint.http_session
    proxy = session._proxy_config.proxy_url_for(client.meta.endpoint_url)
    return type(session) is WatchedSession and not proxy and callable(session._get_session)


def _has_other_hooks(client: Any, method: str) -> bool:
    find, name = client.meta.events._emitter._handlers.prefix_search, _model_of(client, method).name
    hooks = (hook for event in _EVENTS for hook in find(f"{event}.s3.{name}"))
    return not all((getattr(hook, "__module__", None) or "").startswith(_KNOWN) for hook in hooks)
