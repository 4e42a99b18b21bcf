"""Asking botocore's client how it would send a request, without sending it."""

from __future__ import annotations

import contextvars
from collections.abc import Awaitable, Mapping
from typing import Any, NamedTuple

import botocore
from botocore.awsrequest import create_request_object

from tfenv.errors import UnimplementedError

# A hook has no other way to learn which call it is in.
_is_rehearsal = contextvars.ContextVar("is_rehearsal", default=False)


class Rehearsal(NamedTuple):
    """botocore's dictionary of a request that has no checksum or signature yet, and its signer.

    `version` names the kind of signature, or is None for an anonymous client.
    """

    request: dict[str, Any]
    signer: Any
    version: str | None


class _Stopped(Exception):
    pass


def _stop(**details: Any) -> None:
    if _is_rehearsal.get():
        raise _Stopped(details)


async def rehearse(client: Any, method: str, arguments: Mapping[str, Any]) -> Rehearsal:
    for event in ("before-call", "before-sign"):
        client.meta.events.register_last(event, _stop, unique_id=f"tfenv-{event}")
    built = await _until_stopped(getattr(client, method)(**arguments))
    request, signer = built["params"], built["request_signer"]
    signing = await _until_stopped(signer.sign(built["model"].name, create_request_object(request)))
    version = signing["signature_version"]
    return Rehearsal(request, signer, None if version is botocore.UNSIGNED else version)


async def _until_stopped(call: Awaitable[object]) -> dict[str, Any]:
    """Return what botocore tells the first of those hooks that the call reaches."""
    token = _is_rehearsal.set(True)
    try:
        await call
    except _Stopped as stopped:
        return dict(stopped.args[0])
    finally:
        _is_rehearsal.reset(token)
    raise UnimplementedError("A hook in the session answers S3's requests by itself")
