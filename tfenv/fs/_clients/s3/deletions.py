"""Deleting S3 objects, in batches."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from botocore.exceptions import ClientError

from tfenv.errors import OpError, UnavailableError
from tfenv.fs._clients.activity import Activity
from tfenv.fs._clients.requests import Request, Requests
from tfenv.fs._clients.s3.calls import address, call
from tfenv.fs._clients.s3.replies import classify, from_code, http_status
from tfenv.fs._objects.pending import overlap
from tfenv.fs._objects.store import Object
from tfenv.fs._retrier import TRANSIENT

_KEYS_PER_DELETE = 1000
_DELETES_AT_ONCE = 4
# A server that does not know of conditions on a deletion answers with one of these.
_NOT_UNDERSTOOD = (400, 501)


def delete(
    requests: Requests, names: list[str], versions: Mapping[str, Object]
) -> dict[str, OpError]:
    """Do what `Store.delete` describes."""
    failures: dict[str, OpError] = {}
    # Markers go last, since a server with real directories deletes only empty ones.
    for are_markers in (False, True):
        some = [name for name in names if name.endswith("/") == are_markers]
        batches = [some[i : i + _KEYS_PER_DELETE] for i in range(0, len(some), _KEYS_PER_DELETE)]
        started = (_start(requests, batch, versions) for batch in batches)
        for number, request in enumerate(overlap(started, _DELETES_AT_ONCE)):
            try:
                failures.update(request.result())
            except TRANSIENT as error:
                failures.update(dict.fromkeys(some[number * _KEYS_PER_DELETE :], error))
                break
            except OpError as error:
                failures.update(dict.fromkeys(batches[number], error))
    return failures


def _start(
    requests: Requests, names: list[str], versions: Mapping[str, Object]
) -> Request[dict[str, OpError]]:
    etags = {name: versions[name].version for name in names if name in versions}

    async def send(fs: Any, activity: Activity) -> dict[str, OpError]:
        try:
            return await _delete(fs, activity, names, etags)
        except ClientError as error:
            if not etags or http_status(error) not in _NOT_UNDERSTOOD:
                raise
        return await _delete(fs, activity, names, {})

    return requests.start(send, work_seconds=len(names) / 100)


async def _delete(
    fs: Any, activity: Activity, names: list[str], etags: Mapping[str, object]
) -> dict[str, OpError]:
    # A batch is XML, which cannot carry control characters. A URL's dots may be tidied away.
    is_single = len(names) == 1 and {".", ".."}.isdisjoint(names[0].split("/"))
    alone = [name for name in names if is_single or min(name) < " "]
    failures = {}
    for name in alone:
        condition = {"IfMatch": etags[name]} if name in etags else {}
        try:
            await call(fs, activity, "delete_object", **address(name), **condition)
        except ClientError as error:
            if http_status(error) not in (403, 404, 412):
                raise
            if http_status(error) != 404:
                failures[name] = classify(error)
        activity.note()
    keys = [
        {"Key": address(name)["Key"], **({"ETag": etags[name]} if name in etags else {})}
        for name in names
        if name not in alone
    ]
    if keys:
        bucket, batch = address(names[0])["Bucket"], {"Objects": keys, "Quiet": True}
        reply = await call(fs, activity, "delete_objects", Bucket=bucket, Delete=batch)
        failures.update(_key_failures(bucket, reply))
    return failures


def _key_failures(bucket: str, reply: Mapping[str, Any]) -> Iterator[tuple[str, OpError]]:
    for item in reply.get("Errors", []):
        if item.get("Code") != "NoSuchKey":
            error = from_code(item, 403 if item.get("Code") == "AccessDenied" else 409)
            if isinstance(error, UnavailableError):
                raise error
            yield f"{bucket}/{item['Key']}", error
