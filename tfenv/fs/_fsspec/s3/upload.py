"""Writing one S3 object: a single PUT, or a multipart upload with a few parts in flight."""

from __future__ import annotations

import collections
import contextlib
import os
from typing import Any

from tfenv.errors import AbortedError, NotFoundError, OutOfRangeError, PermissionDeniedError
from tfenv.fs._fsspec.cloud import Parts, expecting
from tfenv.fs._fsspec.requests import Activity, Request, Requests
from tfenv.fs._fsspec.s3.calls import address, call, sender
from tfenv.fs._interface import Progress
from tfenv.fs._objects.store import Condition, Expect, Object

# A server is expected to copy, and to join parts, at least this fast.
COPY_BYTES_PER_SECOND = 16 << 20
_JOIN_BYTES_PER_SECOND = 256 << 20

_FIRST_PART_BYTES = 8 << 20
_COPY_PART_BYTES = 64 << 20
_BYTES_IN_FLIGHT = 32 << 20
_COPIES_IN_FLIGHT = 4
_MAX_PARTS = 10_000
_MAX_OBJECT_BYTES = 5 << 40
_TOKEN_KEY = "tfenv-write"


def part_bytes(parts_sent: int) -> int:
    """Parts double every thousand, so that 10,000 of them hold more than the largest object."""
    return _FIRST_PART_BYTES << (parts_sent // 1000)


class S3Upload:
    """An `Upload`."""

    def __init__(self, requests: Requests, name: str, condition: Condition) -> None:
        self._requests = requests
        self._name = name
        self._address = address(name)
        self._condition = condition
        self._parts = Parts()
        self._upload_id: str | None = None
        self._in_flight: collections.deque[Request[Any]] = collections.deque()
        self._etags: list[str] = []
        self._copied = 0
        self._lost_creations = 0
        # After a lost reply, this tells the caller's own write from a rival's.
        self._token = {_TOKEN_KEY: os.urandom(12).hex()}

    def write(self, data: bytes | memoryview) -> None:
        if self._length + len(data) > _MAX_OBJECT_BYTES:
            raise OutOfRangeError("An object may have at most 5 TiB")
        rest = memoryview(data)
        while rest := self._parts.fill(rest, size := part_bytes(self._parts_sent)):
            self._start_part("upload_part", self._parts.take())
            self._wait_until(max(_BYTES_IN_FLIGHT // size, 1))

    def copy_from(self, source: Object, progress: Progress) -> None:
        """Begin with a large object's bytes, which the server copies by itself."""
        # Parts are equal, since only a final one may be small, and few, so appends have room.
        count = min(-(-source.length // _COPY_PART_BYTES), _MAX_PARTS // 5)
        ends = [source.length * number // count for number in range(count + 1)]
        for number in range(count):
            self._start_part(
                "upload_part_copy",
                work_seconds=source.length / count / COPY_BYTES_PER_SECOND,
                CopySource=address(source.name),
                CopySourceRange=f"bytes={ends[number]}-{ends[number + 1] - 1}",
            )
            self._wait_until(_COPIES_IN_FLIGHT if number + 1 < count else 0)
            if self._etags:
                progress(ends[len(self._etags)], source.length)
        self._copied = source.length

    def commit(self) -> Object:
        condition: dict[str, Any] = {}
        if self._condition is Expect.NOTHING:
            condition["IfNoneMatch"] = "*"
        elif isinstance(self._condition, Object):
            condition["IfMatch"] = self._condition.version
        last = self._parts.take()
        if self._upload_id is None:
            if condition:
                condition["Metadata"] = self._token
            send = sender("put_object", last, **self._address, **condition)
        else:
            if last:
                self._start_part("upload_part", last)
            self._wait_until(0)
            parts = [{"PartNumber": n, "ETag": etag} for n, etag in enumerate(self._etags, 1)]
            upload = {"UploadId": self._upload_id, "MultipartUpload": {"Parts": parts}}
            send = sender("complete_multipart_upload", **self._address, **upload, **condition)
        request = self._requests.start(send, work_seconds=self._length / _JOIN_BYTES_PER_SECOND)
        with expecting(self._condition):
            try:
                reply = request.result()
                self._upload_id = None
            except (AbortedError, NotFoundError):
                # Even a first attempt may be a repeat: aiohttp resends on a dropped connection.
                reply = self._own_object()
                if reply is None:
                    raise
        self.abort()
        return Object(self._name, self._length, 0, reply["ETag"])

    def abort(self) -> None:
        while self._in_flight:
            self._in_flight.pop().cancel()
        self._parts.take()
        if self._upload_id is not None or self._lost_creations:
            self._requests.clean_up(self._discard_uploads)
            self._upload_id, self._lost_creations = None, 0

    @property
    def _length(self) -> int:
        return self._copied + self._parts.length

    @property
    def _parts_sent(self) -> int:
        return len(self._etags) + len(self._in_flight)

    def _create(self) -> str:
        send = sender("create_multipart_upload", **self._address, Metadata=self._token)
        request = self._requests.start(send)
        try:
            return str(request.result()["UploadId"])
        finally:
            self._lost_creations = request.attempts - 1

    def _start_part(
        self, method: str, body: bytes | None = None, *, work_seconds: float = 0, **origin: Any
    ) -> None:
        self._upload_id = self._upload_id or self._create()
        part = {"UploadId": self._upload_id, "PartNumber": self._parts_sent + 1}
        send = sender(method, body, **self._address, **part, **origin)
        self._in_flight.append(self._requests.start(send, work_seconds=work_seconds))

    def _wait_until(self, in_flight: int) -> None:
        while len(self._in_flight) > in_flight:
            reply = self._in_flight.popleft().result()
            self._etags.append(reply.get("CopyPartResult", reply)["ETag"])

    def _own_object(self) -> Any:
        with contextlib.suppress(NotFoundError, PermissionDeniedError):
            reply = self._requests.run(sender("head_object", **self._address))
            if self._token[_TOKEN_KEY] in reply.get("Metadata", {}).values():
                return reply
        return None

    async def _discard_uploads(self, fs: Any, activity: Activity) -> None:
        async def discard(upload_id: str) -> None:
            with contextlib.suppress(fs.s3.exceptions.NoSuchUpload):
                await call(fs, "abort_multipart_upload", **self._address, UploadId=upload_id)
            activity.note()

        if self._upload_id is not None:
            await discard(self._upload_id)
        if not self._lost_creations:
            return
        # A request whose reply was lost may have begun an upload with an unknown id. It is taken
        # to be any that has no parts, since a live writer sends its first part at once.
        bucket, key = self._address["Bucket"], self._address["Key"]
        listing = await call(fs, "list_multipart_uploads", Bucket=bucket, Prefix=key)
        for upload in listing.get("Uploads", []):
            if upload["Key"] == key:
                parts = await call(fs, "list_parts", **self._address, UploadId=upload["UploadId"])
                if not parts.get("Parts"):
                    await discard(upload["UploadId"])
