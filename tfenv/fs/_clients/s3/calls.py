"""Single S3 calls, with s3fs's session and options but neither its retries nor botocore's."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import botocore
import s3fs
from botocore.exceptions import ClientError

from tfenv.errors import InvalidArgumentError, UnavailableError
from tfenv.fs._clients.activity import Activity, Line
from tfenv.fs._clients.client import warn_of_idle_options
from tfenv.fs._clients.requests import Send
from tfenv.fs._clients.s3 import direct
from tfenv.fs._clients.s3.credentials import with_current_keys
from tfenv.fs._clients.s3.direct import Template
from tfenv.fs._clients.s3.replies import http_status
from tfenv.fs._clients.s3.session import ViewFile, WatchedSession

_CONNECTIONS = 64
_IDLE_OPTIONS = ("default_cache_type", "default_fill_cache", "local_expiry_check")
_CUSTOMER_KEY = ("SSECustomerAlgorithm", "SSECustomerKey", "SSECustomerKeyMD5")
_ANSWERED_WITH_AN_ETAG = ("put_object", "upload_part", "complete_multipart_upload")


def connect(options: Mapping[str, Any]) -> Any:
    warn_of_idle_options("s3fs", options, *_IDLE_OPTIONS)
    config = {
        "read_timeout": None,  # `Request` knows better when a server has reason to be slow.
        "max_pool_connections": _CONNECTIONS,
        "http_session_cls": WatchedSession,
        **(options.get("config_kwargs") or {}),
    }
    if "user_agent_appid" not in config:  # botocore spends a tenth of a request on its own header.
        config.setdefault("user_agent", f"tfenv Botocore/{botocore.__version__}")
    retries, config["retries"] = config.get("retries") or {}, {"total_max_attempts": 1}
    ours = {"config_kwargs": config, "skip_instance_cache": True, "asynchronous": False}
    fs = s3fs.S3FileSystem(**{**options, **ours})
    # botocore's `max_attempts` leaves the first one out.
    attempts = retries.get("total_max_attempts") or retries.get("max_attempts", -1) + 1
    fs.tfenv_line = Line(config["max_pool_connections"], attempts or None)
    return fs


class _Client:
    """A botocore client, with the arguments that s3fs's options add to each of its methods."""

    def __init__(self, client: Any, fs: Any) -> None:
        self.client = client
        self._added = {**fs.req_kw, **fs.s3_additional_kwargs}
        for name in self._added.keys() & _CUSTOMER_KEY:  # A copy must decrypt its source too.
            self._added.setdefault("CopySource" + name, self._added[name])
        # A bucket is here once the client has had an answer from it, and so knows its region.
        self._templates: dict[str, dict[str, Template | None]] = {}
        self.added_to = functools.cache(self._added_to)
        if unknown := [name for name in self._added if not self._is_an_argument(name)]:
            raise InvalidArgumentError(f"No S3 request takes the s3_additional_kwargs {unknown}")
        for operation in ("GetObject", "HeadObject", "ListObjectsV2"):
            client.meta.events.register_last(f"before-parse.s3.{operation}", _leave_unparsed)

    def has_reached(self, bucket: str) -> bool:
        return bucket in self._templates

    async def send(self, method: str, arguments: dict[str, Any], activity: Activity) -> Any:
        bucket, added = arguments["Bucket"], self.added_to(method)
        templates = self._templates.get(bucket)
        if templates is not None and direct.may_send(self.client, method, arguments):
            if method not in templates:
                templates[method] = await direct.template_for(self.client, method, bucket, added)
            if template := templates[method]:
                if (reply := await template.send(arguments, activity)) is not None:
                    return reply
                self._templates.pop(bucket, None)
        file = {"Body": ViewFile(arguments["Body"])} if "Body" in arguments else {}
        try:
            reply = await getattr(self.client, method)(**{**added, **arguments, **file})
        except ClientError as error:
            if http_status(error) in (403, 404):
                self._templates.setdefault(bucket, {})
            raise
        self._templates.setdefault(bucket, {})
        return reply

    def _is_an_argument(self, name: str) -> bool:
        methods = ["put_object", *self.client.meta.method_to_api_mapping]
        return self._added[name] is None or any(name in self.added_to(each) for each in methods)

    def _added_to(self, method: str) -> dict[str, Any]:
        meta = self.client.meta
        shape = meta.service_model.operation_model(meta.method_to_api_mapping[method]).input_shape
        names = shape.members if shape else ()
        return {k: v for k, v in self._added.items() if k in names and v is not None}


def _leave_unparsed(
    response_dict: dict[str, Any], customized_response_dict: dict[str, Any], **details: Any
) -> None:
    """Keep botocore from parsing what `replies` reads far more quickly from headers and XML."""
    if response_dict["status_code"] < 300:
        headers = {name.lower(): value for name, value in response_dict["headers"].items()}
        status = response_dict["status_code"]
        customized_response_dict["ResponseMetadata"] = {
            "HTTPHeaders": headers,
            "HTTPStatusCode": status,
        }
        response_dict["headers"] = {}
        if details["operation_model"].name == "ListObjectsV2":
            customized_response_dict["xml"], response_dict["body"] = response_dict["body"], b""


async def client_for(fs: Any, bucket: str) -> _Client:
    await fs.set_session()
    client = await fs.get_s3(bucket)
    ours: _Client | None = vars(client).get("tfenv_client")
    return ours or vars(client).setdefault("tfenv_client", _Client(client, fs))


async def call(fs: Any, activity: Activity, method: str, **arguments: Any) -> Any:
    bucket = arguments["Bucket"]
    ours = await client_for(fs, bucket)
    added = ours.added_to(method)
    if "Metadata" in arguments:
        arguments["Metadata"] = {**added.get("Metadata", {}), **arguments["Metadata"]}
    key = arguments.get("Key", arguments.get("Prefix", ""))

    async def send() -> Any:
        activity.describe(ours.client.meta.method_to_api_mapping[method], f"s3://{bucket}/{key}")
        return await ours.send(method, arguments, activity)

    reply = await with_current_keys(fs, ours.client, send)
    if method in _ANSWERED_WITH_AN_ETAG and "ETag" not in reply:
        raise UnavailableError("The reply to a write has no ETag, so a gateway may have sent it")
    return reply


def sender(method: str, /, **arguments: Any) -> Send[Any]:
    async def send(fs: Any, activity: Activity) -> Any:
        return await call(fs, activity, method, **arguments)

    return send


def address(name: str) -> dict[str, Any]:
    bucket, _, key = name.partition("/")
    return {"Bucket": bucket, "Key": key}
