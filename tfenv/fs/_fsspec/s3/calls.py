"""Single S3 calls, with s3fs's session and options but neither its retries nor botocore's."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import s3fs
from botocore import exceptions as boto

from tfenv import errors
from tfenv.clock import signed_nanos
from tfenv.errors import OpError
from tfenv.fs._fsspec.client import from_status
from tfenv.fs._fsspec.requests import Activity, Body, Send, new_socket, translate_aiohttp
from tfenv.fs._objects.store import Object

# These codes mean something other than the HTTP status that comes with them.
_STATUS_OF_CODE = {
    "BadDigest": 503,
    "ConditionalRequestConflict": 503,
    "EntityTooLarge": 413,
    "ExpiredToken": 401,
    "IncompleteBody": 503,
    "InternalError": 500,
    "InvalidToken": 401,
    "NoSuchUpload": 409,
    "OperationAborted": 503,
    "PreconditionFailed": 412,
    "RequestTimeout": 408,
    "ServiceUnavailable": 503,
    "SlowDown": 503,
    "XAmzContentSHA256Mismatch": 503,
}


def connect(options: Mapping[str, Any]) -> Any:
    # The read timeout is off, since `Request` knows when a server has reason to be slow.
    config = {"read_timeout": None, **(options.get("config_kwargs") or {})}
    config["connector_args"] = {"socket_factory": new_socket, **config.get("connector_args", {})}
    config["retries"] = {"total_max_attempts": 1}
    ours = {"config_kwargs": config, "skip_instance_cache": True, "asynchronous": False}
    return s3fs.S3FileSystem(**{**options, **ours})


async def call(fs: Any, method: str, **arguments: Any) -> Any:
    await fs.set_session()
    function = getattr(await fs.get_s3(arguments["Bucket"]), method)
    # This adds `s3_additional_kwargs`, such as encryption settings, where they apply.
    merged = fs._get_s3_method_kwargs(function, **arguments)
    if "Metadata" in arguments:
        merged["Metadata"] = {**fs.s3_additional_kwargs.get("Metadata", {}), **merged["Metadata"]}
    return await function(**merged)


def sender(method: str, body: bytes | None = None, /, **arguments: Any) -> Send[Any]:
    async def send(fs: Any, activity: Activity) -> Any:
        content = {} if body is None else {"Body": Body(body, activity)}
        return await call(fs, method, **arguments, **content)

    return send


def address(name: str) -> dict[str, Any]:
    bucket, _, key = name.partition("/")
    return {"Bucket": bucket, "Key": key}


def describe(name: str, reply: Mapping[str, Any]) -> Object:
    """Read a HEAD reply or an entry of a listing."""
    modified = reply.get("LastModified")
    mtime_nsec = signed_nanos(modified.timestamp()) if modified else 0
    return Object(
        name, reply.get("Size", reply.get("ContentLength", 0)), mtime_nsec, reply.get("ETag")
    )


def from_code(detail: Mapping[str, Any], status: int) -> OpError:
    code = str(detail.get("Code", ""))
    words = detail.get("Message") or ""
    return from_status(
        _STATUS_OF_CODE.get(code, status), words if code.isdigit() else f"{code}: {words}"
    )


def classify(error: Exception) -> OpError:
    if isinstance(error, boto.ClientError):
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 500)
        return from_code(error.response.get("Error", {}), status)
    if isinstance(error, boto.NoCredentialsError | boto.PartialCredentialsError | boto.SSLError):
        return errors.UnauthenticatedError(str(error))
    if isinstance(error, boto.ConnectionError | boto.HTTPClientError | boto.IncompleteReadError):
        return errors.UnavailableError(str(error))
    if isinstance(error, boto.ParamValidationError | boto.ProfileNotFound):
        return errors.InvalidArgumentError(" ".join(str(error).split()))
    if type(error).__name__ == "ResponseParserError":  # The reply was cut short.
        return errors.UnavailableError("The server's reply could not be parsed")
    return translate_aiohttp(error)
