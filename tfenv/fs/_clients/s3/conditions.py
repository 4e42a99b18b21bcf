"""Changing an object only if it is still at one version, in the spelling that the server takes."""

from __future__ import annotations

import contextlib
from typing import Any

from botocore.exceptions import ClientError

from tfenv.fs._clients.activity import Activity
from tfenv.fs._clients.requests import Send
from tfenv.fs._clients.s3.calls import address, call
from tfenv.fs._clients.s3.replies import headers_of, http_status, quoted
from tfenv.fs._objects.store import Condition, Expect, Object


def conditional(method: str, name: str, condition: Condition, **arguments: Any) -> Send[Any]:
    """Build a request about `name`, which fails with a 412 if the condition does not hold."""
    arguments |= address(name) | ({"IfNoneMatch": "*"} if condition is Expect.NOTHING else {})

    async def send(fs: Any, activity: Activity) -> Any:
        if not isinstance(condition, Object):
            return await call(fs, activity, method, **arguments)
        etag = str(condition.version)
        # HTTP wants an ETag in quotes, but with them Ceph and DigitalOcean never find a match.
        if not vars(fs).get("tfenv_takes_bare_etags"):
            try:
                return await call(fs, activity, method, **arguments, IfMatch=etag)
            except ClientError as error:
                if http_status(error) != 412 or await _etag_of(name, fs, activity) != etag:
                    raise
            activity.bodies_sent = 0  # The object is as it was, so nothing has landed.
        reply = await call(fs, activity, method, **arguments, IfMatch=etag.strip('"'))
        fs.tfenv_takes_bare_etags = True
        return reply

    return send


async def _etag_of(name: str, fs: Any, activity: Activity) -> str | None:
    with contextlib.suppress(ClientError):
        return quoted(headers_of(await call(fs, activity, "head_object", **address(name)))["etag"])
    return None
