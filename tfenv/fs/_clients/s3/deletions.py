"""Deleting S3 objects: in batches, or one by one where a batch will not do."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

from botocore.exceptions import ClientError

from tfenv.errors import InvalidArgumentError, OpError, UnavailableError, UnimplementedError
from tfenv.fs._clients.activity import Activity
from tfenv.fs._clients.cloud import delete_singly
from tfenv.fs._clients.requests import Request, Requests, Send
from tfenv.fs._clients.s3.calls import address, call
from tfenv.fs._clients.s3.conditions import conditional
from tfenv.fs._clients.s3.replies import classify, from_code
from tfenv.fs._objects.pending import overlap
from tfenv.fs._objects.store import Expect, Object
from tfenv.fs._retrier import TRANSIENT

_KEYS_PER_BATCH = 1000
_BATCHES_AT_ONCE = 4
_SINGLES_AT_ONCE = 32
# With these a server refuses the form of a batch, as GCS refuses any.
_NOT_UNDERSTOOD = (InvalidArgumentError, UnimplementedError)


def delete(
    requests: Requests, names: list[str], versions: Mapping[str, Object]
) -> dict[str, OpError]:
    """Do what `Store.delete` describes."""
    failures: dict[str, OpError] = {}
    # Markers go last, since a server with real directories deletes only empty ones.
    for are_markers in (False, True):
        some = [name for name in names if name.endswith("/") == are_markers]
        alone = {name for name in some if _must_go_alone(name, len(some))}
        failed = _in_batches(requests, [name for name in some if name not in alone], versions)
        alone |= {name for name, error in failed.items() if isinstance(error, _NOT_UNDERSTOOD)}
        failures |= {name: error for name, error in failed.items() if name not in alone}
        single = functools.partial(_single, versions)
        failures |= delete_singly(requests, sorted(alone), single, _SINGLES_AT_ONCE)
    return failures


def _must_go_alone(name: str, count: int) -> bool:
    # A batch is XML, which cannot carry control characters. A URL's dots may be tidied away.
    return min(name) < " " or (count == 1 and {".", ".."}.isdisjoint(name.split("/")))


def _single(versions: Mapping[str, Object], name: str) -> Send[object]:
    version = versions.get(name)

    async def send(fs: Any, activity: Activity) -> object:
        try:
            return await conditional("delete_object", name, version or Expect.ANYTHING)(
                fs, activity
            )
        except ClientError as error:
            # The condition goes only if the server has plainly said that it knows of none.
            if not version or not isinstance(classify(error), UnimplementedError):
                raise
        return await call(fs, activity, "delete_object", **address(name))

    return send


def _in_batches(
    requests: Requests, names: list[str], versions: Mapping[str, Object]
) -> dict[str, OpError]:
    failures: dict[str, OpError] = {}
    batches = [names[i : i + _KEYS_PER_BATCH] for i in range(0, len(names), _KEYS_PER_BATCH)]
    started = (_start_batch(requests, batch, versions) for batch in batches)
    for number, request in enumerate(overlap(started, _BATCHES_AT_ONCE)):
        try:
            failures.update(request.result())
        except TRANSIENT as error:
            return failures | dict.fromkeys(names[number * _KEYS_PER_BATCH :], error)
        except OpError as error:
            failures.update(dict.fromkeys(batches[number], error))
    return failures


def _start_batch(
    requests: Requests, names: list[str], versions: Mapping[str, Object]
) -> Request[dict[str, OpError]]:
    bucket = address(names[0])["Bucket"]
    keys = [
        {"Key": address(name)["Key"]}
        | ({"ETag": versions[name].version} if name in versions else {})
        for name in names
    ]

    async def send(fs: Any, activity: Activity) -> dict[str, OpError]:
        batch, failures = {"Objects": keys, "Quiet": True}, {}
        reply = await call(fs, activity, "delete_objects", Bucket=bucket, Delete=batch)
        for item in reply.get("Errors", []):
            if item.get("Code") != "NoSuchKey":
                error = from_code(item, 403 if item.get("Code") == "AccessDenied" else 409)
                if isinstance(error, UnavailableError):
                    raise error
                failures[f"{bucket}/{item['Key']}"] = error
        return failures

    return requests.start(send, work_seconds=len(names) / 100)
