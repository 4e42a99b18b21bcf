"""Writing one GCS object: a single request, or a resumable session for a larger one.

One request opens a session, and one more sends each chunk, one at a time, with about two in memory.
A failed chunk resumes where it stopped.
"""

from __future__ import annotations

import json
import os
from typing import Any

from tfenv.errors import AbortedError, DataLossError, NotFoundError, UnavailableError
from tfenv.fs._clients.activity import Activity
from tfenv.fs._clients.cloud import Parts
from tfenv.fs._clients.gcs.calls import INCOMPLETE, Call, Reply, client_of, path_of
from tfenv.fs._clients.gcs.checksums import FIELD_OF_CHECKSUM, Digest
from tfenv.fs._clients.gcs.resources import checksums_in, describe, understanding
from tfenv.fs._clients.gcs.target import Target
from tfenv.fs._clients.requests import Requests, Send
from tfenv.fs._objects.store import Object

_JSON = "application/json; charset=UTF-8"


class GcsUpload:
    """An `Upload`."""

    def __init__(self, requests: Requests, target: Target) -> None:
        self._requests = requests
        self._target = target
        self._bucket, _, self._key = target.name.partition("/")
        self._settings = client_of(requests).settings
        self._digest = Digest(self._settings.consistency)
        self._parts = Parts()
        self._session: str | None = None

    def write(self, data: bytes | memoryview) -> None:
        rest = memoryview(data)
        while rest := self._parts.fill(rest, self._settings.chunk_bytes):
            send = self._chunk_request(self._take(), is_last=False)
            with self._target.before_publishing():
                self._requests.run(send)

    def commit(self) -> Object:
        last = self._take()
        if self._session or self._target.needs_session:
            send = self._chunk_request(last, is_last=True)
        else:
            send = self._whole_call(last).send
        item = self._target.outcome(self._requests.start(send))
        self._session = None
        published = describe(self._bucket, item, self._settings.consistency)
        difference = self._digest.difference(published.length, checksums_in(item))
        if difference and self._settings.consistency != "none":
            raise DataLossError(f"The server has stored a damaged upload: {difference}")
        return published

    def abort(self) -> None:
        self._parts.take()
        session, self._session = self._session, None
        if session is not None:
            cancel = Call("upload.cancel", self._target.name, "DELETE", session)
            self._requests.clean_up(cancel.send)

    def _take(self) -> bytes:
        chunk = self._parts.take()
        self._digest.update(chunk)
        return chunk

    def _insert(self, kind: str, headers: dict[str, str], body: bytes) -> Call:
        query = {
            "uploadType": kind,
            "name": self._key,
            "ifGenerationMatch": self._target.generation,
            "kmsKeyName": self._target.encryption_key,
        }
        url = "/upload/storage/v1" + path_of(self._bucket)
        return Call("objects.insert", self._target.name, "POST", url, query, headers, body)

    def _whole_call(self, content: bytes) -> Call:
        checksums = {FIELD_OF_CHECKSUM[kind]: v for kind, v in self._digest.checksums().items()}
        resource = self._target.resource | checksums
        boundary = os.urandom(16).hex()
        before = (
            f"--{boundary}\r\nContent-Type: {_JSON}\r\n\r\n{json.dumps(resource)}\r\n"
            f"--{boundary}\r\nContent-Type: {resource['contentType']}\r\n\r\n"
        )
        body = b"".join([before.encode(), content, f"\r\n--{boundary}--".encode()])
        headers = {"Content-Type": f"multipart/related; boundary={boundary}"}
        return self._insert("multipart", headers, body)

    def _begin_session(self) -> str:
        resource = self._target.resource
        headers = {"Content-Type": _JSON, "X-Upload-Content-Type": resource["contentType"]}
        begin = self._insert("resumable", headers, json.dumps(resource).encode())
        with self._target.before_publishing():
            reply = self._requests.run(begin.send)
        with understanding():
            return reply.headers["Location"]

    def _chunk_request(self, chunk: bytes, *, is_last: bool) -> Send[Reply]:
        session = self._session = self._session or self._begin_session()
        end = self._parts.length
        first = end - len(chunk)
        checksums = self._digest.checksums() if is_last else {}
        repeated = False

        def call_from(start: int) -> Call:
            span = f"{start}-{end - 1}" if start < end else "*"
            headers = {"Content-Range": f"bytes {span}/{end if is_last else '*'}"}
            if checksums:
                headers["X-Goog-Hash"] = ",".join(map("=".join, checksums.items()))
            rest = chunk[start - first :]
            return Call("upload.chunk", self._target.name, "PUT", session, {}, headers, rest)

        async def send(fs: Any, activity: Activity) -> Reply:
            nonlocal repeated
            # A repeat first asks, with an empty request, how much has arrived.
            start, repeated = end if repeated else first, True
            while True:
                try:
                    reply = await call_from(start).send(fs, activity)
                except NotFoundError as error:
                    reason = f"The server has dropped the upload; write it again: {error.strerror}"
                    raise AbortedError(reason) from error
                with understanding():
                    stored = int(reply.headers.get("Range", "0--1").partition("-")[2]) + 1
                if reply.status != INCOMPLETE or (stored == end and not is_last):
                    return reply
                if not first <= stored < end or stored <= start < end:
                    raise UnavailableError("The upload is making no progress")
                start = stored

        return send
