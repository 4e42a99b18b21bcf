"""Deleting blobs, side by side."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Mapping

from tfenv.errors import OpError
from tfenv.fs._clients.azure.blobs import condition_headers
from tfenv.fs._clients.azure.calls import Call
from tfenv.fs._clients.azure.directories import remove_request
from tfenv.fs._clients.requests import Requests, Send
from tfenv.fs._objects.pending import overlap
from tfenv.fs._objects.store import Expect, Object, failures_of
from tfenv.fs._retrier import TRANSIENT

_DELETES_AT_ONCE = 32


def delete(
    requests: Requests, names: list[str], versions: Mapping[str, Object]
) -> dict[str, OpError]:
    """Do what `Store.delete` describes."""
    failures: dict[str, OpError] = {}
    ordered, done = sorted(names, key=_round), 0
    for _, group in itertools.groupby(ordered, _round):
        some = list(group)
        started = (requests.start(_request(name, versions.get(name))) for name in some)
        with contextlib.closing(overlap(started, _DELETES_AT_ONCE)) as under_way:
            failures |= failures_of(some, (request.result for request in under_way))
        done += len(some)
        if isinstance(last := failures.get(some[-1]), TRANSIENT):
            return failures | dict.fromkeys(ordered[done:], last)
    return failures


def _round(name: str) -> tuple[bool, int]:
    """Put files first and then directories from the deepest up, as only an empty one may go."""
    return (True, -name.count("/")) if name.endswith("/") else (False, 0)


def _request(name: str, version: Object | None) -> Send[object]:
    if name.endswith("/"):
        return remove_request(name)
    return Call("DeleteBlob", "DELETE", name, headers=condition_headers(version or Expect.ANYTHING))
