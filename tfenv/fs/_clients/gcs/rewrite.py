"""Copying an object on the server.

A copy with a `progress` function passes through the client instead, so that an exception can cancel
it. The server still makes one of over 64 MiB if overwriting is allowed, and the last call of
`progress` then comes after the object is published.
"""

from __future__ import annotations

import json

from tfenv.errors import NotFoundError
from tfenv.fs._clients.cloud import expecting
from tfenv.fs._clients.gcs.calls import Call, Reply, path_of
from tfenv.fs._clients.gcs.resources import understanding
from tfenv.fs._clients.gcs.target import Target, head_call
from tfenv.fs._clients.requests import Request, Requests
from tfenv.fs._interface import Progress
from tfenv.fs._objects.store import Object

BYTES_PER_CALL = 64 << 20
# A server is expected to copy at least this fast.
_BYTES_PER_SECOND = 4 << 20


class Rewrite:
    """A `Pending` copy. Between locations or storage classes it may take several calls."""

    def __init__(
        self, requests: Requests, source: Object, target: Target, progress: Progress
    ) -> None:
        self._requests = requests
        self._source = source
        self._target = target
        self._progress = progress
        self._request = self._start(None)

    def result(self) -> None:
        length = self._source.length
        while True:
            try:
                reply = self._target.outcome(self._request, lambda item: {"done": True})
            except NotFoundError:
                self._check_source()  # What is missing may be the destination's bucket instead.
                raise
            if reply.get("done"):
                self._progress(length, length)
                return
            with understanding():
                done, token = int(reply.get("totalBytesRewritten", 0)), reply["rewriteToken"]
            self._progress(done, length)
            self._request = self._start(token)

    def cancel(self) -> None:
        self._request.cancel()

    def _start(self, token: str | None) -> Request[Reply]:
        source, target = self._source, self._target
        query = {
            "sourceGeneration": str(source.version),
            "ifGenerationMatch": target.generation,
            "destinationKmsKeyName": target.encryption_key,
            "maxBytesRewrittenPerCall": BYTES_PER_CALL,
            "rewriteToken": token,
        }
        url = f"/storage/v1{path_of(source.name)}/rewriteTo{path_of(target.name)}"
        # A body replaces all of the source's attributes, so it repeats each one that is kept.
        headers, body = {"Content-Type": "application/json"}, json.dumps(target.resource).encode()
        call = Call("objects.rewrite", target.name, "POST", url, query, headers, body)
        work_seconds = min(source.length, BYTES_PER_CALL) / _BYTES_PER_SECOND
        return self._requests.start(call.send, work_seconds=work_seconds)

    def _check_source(self) -> None:
        call = head_call(self._source.name)._replace(
            query={"generation": str(self._source.version)}
        )
        with expecting(self._source):
            self._requests.run(call.send)
