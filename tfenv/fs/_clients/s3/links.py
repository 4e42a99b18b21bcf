"""Signed links, to the address and region that botocore's client would use itself."""

from __future__ import annotations

import contextlib
import contextvars
import logging
from typing import Any
from urllib.parse import urlencode, urlsplit

from botocore.exceptions import ClientError

from tfenv.errors import FailedPreconditionError, UnauthenticatedError
from tfenv.fs._clients.activity import Activity
from tfenv.fs._clients.s3.calls import address, call, client_for
from tfenv.fs._clients.s3.credentials import read_keys_again
from tfenv.fs._clients.s3.rehearsal import rehearse
from tfenv.fs._objects.store import Link

# Whoever follows a link must send each header that was signed. These matter only to botocore.
_LEFT_OUT = ("Expect", "User-Agent", "x-amz-checksum-mode", "x-amz-sdk-checksum-algorithm")
_IN_THE_QUERY = ("x-amz-expected-bucket-owner", "x-amz-request-payer")

# botocore's debug log would show the signature, and so the link.
_is_signing = contextvars.ContextVar("is_signing", default=False)
for _name in ("botocore.auth", "botocore.crt.auth"):
    logging.getLogger(_name).addFilter(lambda record: not _is_signing.get())


async def sign(name: str, link: Link, fs: Any, activity: Activity) -> str:
    bucket = address(name)["Bucket"]
    ours = await client_for(fs, bucket)
    method, type_argument = (
        ("get_object", "ResponseContentType")
        if link.method == "GET"
        else ("put_object", "ContentType")
    )
    arguments = {**ours.added_to(method), **address(name)}
    arguments |= {type_argument: link.content_type} if link.content_type else {}
    if "SSECustomerKey" in arguments:
        raise FailedPreconditionError("A link would be of no use without the SSECustomerKey")
    request, signer, version = await rehearse(ours.client, method, arguments)
    if version is None:
        raise UnauthenticatedError("An anonymous client cannot sign a link")
    if ".amazonaws.com" in urlsplit(request["url"]).netloc and not ours.has_reached(bucket):
        # A link cannot follow a redirect to the bucket's region, so the client learns that first.
        with contextlib.suppress(ClientError):
            await call(fs, activity, "head_bucket", Bucket=bucket)
        request, signer, _ = await rehearse(ours.client, method, arguments)
    _fit_for_a_link(request)
    await read_keys_again(fs, ours.client)  # No refusal would say that they have been replaced.
    operation = ours.client.meta.method_to_api_mapping[method]
    event = f"choose-signer.s3.{operation}"
    ours.client.meta.events.register_first(event, _version_4, unique_id=f"tfenv-{event}")
    _is_signing.set(True)  # Each attempt is a task, with a context of its own.
    return str(await signer.generate_presigned_url(request, operation, link.expires))


def _fit_for_a_link(request: dict[str, Any]) -> None:
    headers = request["headers"]
    for name in _LEFT_OUT:
        headers.pop(name, None)
    if moved := {name: headers.pop(name) for name in _IN_THE_QUERY if name in headers}:
        request["url"] += ("&" if "?" in request["url"] else "?") + urlencode(moved)
    request["context"].pop("checksum", None)


def _version_4(signature_version: object, **details: Any) -> str | None:
    """Keep botocore from signing a link by version 2, which newer buckets refuse."""
    return "s3v4-query" if signature_version == "v4-query" else None
