"""Writing one S3 object: a single PUT, or a multipart upload with a few parts in flight."""

from __future__ import annotations

import asyncio
import collections
import contextlib
import os
from typing import Any

from botocore.exceptions import ClientError

from tfenv._checks import whole_number
from tfenv.errors import (
    AbortedError,
    InvalidArgumentError,
    NotFoundError,
    OutOfRangeError,
    PermissionDeniedError,
    UnimplementedError,
)
from tfenv.fs._clients.activity import Activity
from tfenv.fs._clients.client import translating
from tfenv.fs._clients.cloud import Parts, expecting, metadata_as_headers
from tfenv.fs._clients.requests import Request, Requests, Send
from tfenv.fs._clients.s3.calls import address, sender
from tfenv.fs._clients.s3.conditions import conditional
from tfenv.fs._clients.s3.replies import headers_of, quoted, raw_metadata
from tfenv.fs._interface import Progress
from tfenv.fs._objects.store import Attributes, Condition, Expect, Object
from tfenv.fs._write_options import TOKEN_KEY

# A server is expected to copy, and to join parts, at least this fast.
COPY_BYTES_PER_SECOND = 16 << 20
_JOIN_BYTES_PER_SECOND = 256 << 20

_FIRST_PART_BYTES = 8 << 20
_COPY_PART_BYTES = 64 << 20
_BYTES_IN_FLIGHT = 32 << 20
_SHARED_BYTES_IN_FLIGHT = 80 << 20
_COPIES_IN_FLIGHT = 4
# These limits are AWS's, and together they make its largest object.
_MIN_PART_BYTES = 5 << 20
_MAX_PART_BYTES = 5 << 30
_MAX_PARTS = 10_000
_SECONDS_FOR_A_LATE_REPLY = 1


def part_bytes(parts_sent: int, first_bytes: int = _FIRST_PART_BYTES) -> int:
    """Size a part of a stream of unknown length: after a thousand, they double every 500."""
    return min(first_bytes << max(parts_sent // 500 - 1, 0), _MAX_PART_BYTES)


def copy_part_bytes(length: int) -> int:
    """Size the parts of a copy: all equal but for a slightly smaller last, and few if possible."""
    count = min(-(-length // _COPY_PART_BYTES), _MAX_PARTS // 5)  # This leaves room to append.
    return min(-(-length // count), _MAX_PART_BYTES)


def arguments_for(attributes: Attributes) -> dict[str, Any]:
    """Return what gives a new object these attributes, but for its tags."""
    content_type, metadata, headers, extras = attributes
    arguments = {**extras, "Tagging": "", "ContentType": content_type}
    arguments |= {name.replace("-", ""): value for name, value in headers.items()}
    arguments["Metadata"] = metadata_as_headers(metadata)
    return {name: value for name, value in arguments.items() if value}


class _StartAgainError(AbortedError):
    """Stands for a 409 on completing an upload, which AWS says not to complete again."""


class _Creation:
    """Starts a multipart upload. Only the reply names it, so that outlasts an interrupted caller.

    An upload whose creation gets no reply is left, empty: it cannot be told from a rival's.
    """

    def __init__(self, address: dict[str, str], headers: dict[str, Any]) -> None:
        self._address = address
        self._create = sender("create_multipart_upload", **address, **headers)
        self._task: asyncio.Task[Any] | None = None

    async def send(self, fs: Any, activity: Activity) -> str:
        task = self._task = asyncio.create_task(self._create(fs, activity))
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError:
            task.get_loop().call_later(_SECONDS_FOR_A_LATE_REPLY, task.cancel)
            raise
        return str(task.result()["UploadId"])

    async def undo(self, fs: Any, activity: Activity) -> None:
        if (task := self._task) is None:
            return
        await asyncio.wait([task])
        if not task.cancelled() and not task.exception():
            upload = {**self._address, "UploadId": task.result()["UploadId"]}
            await sender("abort_multipart_upload", **upload)(fs, activity)


class S3Upload:
    """An `Upload`. `tags` may be set before the first byte is written."""

    def __init__(
        self, requests: Requests, name: str, condition: Condition, attributes: Attributes
    ) -> None:
        self._requests = requests
        self._name = name
        self._address = address(name)
        self._condition = condition
        self._attributes = attributes
        self.tags = ""
        with translating(requests.classify):
            fs = requests.client.get()
        self._has_equal_parts = bool(fs.fixed_upload_size)
        self._has_checksums = "ChecksumAlgorithm" in fs.s3_additional_kwargs
        self._first_part_bytes = _chosen_part_bytes(fs)
        self._parts_in_flight = fs.storage_options.get("max_concurrency")
        self._parts = Parts()
        self._upload_id: str | None = None
        self._creation: _Creation | None = None
        self._in_flight: collections.deque[Request[Any]] = collections.deque()
        self._sent: list[dict[str, Any]] = []
        self._commit: Request[Any] | None = None
        self._copied = 0
        self._token: str | None = None

    def write(self, data: bytes | memoryview) -> None:
        rest = memoryview(data)
        while rest := self._parts.fill(rest, size := self._next_part_bytes()):
            self._start_part("upload_part", Body=self._parts.take_view())
            # Parts that are views of the caller's own bytes take no memory, so more may fly.
            shared = min(len(rest), _SHARED_BYTES_IN_FLIGHT) if type(rest.obj) is bytes else 0
            room = max(_BYTES_IN_FLIGHT, shared) // size
            self._wait_until(self._parts_in_flight - 1 if self._parts_in_flight else max(room, 1))

    def copy_from(self, source: Object, progress: Progress) -> int:
        """Begin with a large object's bytes, which the server copies. Return how many it did."""
        try:
            self._copy_parts(source, progress)
        except InvalidArgumentError:
            if not self._has_checksums or self._sent:
                raise
            self.abort()  # MinIO cannot copy a part of an upload that has checksums.
            self._copied = 0
        return self._copied

    def _copy_parts(self, source: Object, progress: Progress) -> None:
        size = copy_part_bytes(source.length)
        self._copied = source.length
        if self._has_equal_parts:  # A shorter part must stay last, though more may be written.
            self._first_part_bytes = size
            self._copied -= source.length % size
        for start in range(0, self._copied, size):
            end = min(start + size, self._copied)
            self._start_part(
                "upload_part_copy",
                work_seconds=size / COPY_BYTES_PER_SECOND,
                CopySource=address(source.name),
                CopySourceRange=f"bytes={start}-{end - 1}",
            )
            self._wait_until(_COPIES_IN_FLIGHT if end < self._copied else 0)
            if self._sent:
                progress(min(len(self._sent) * size, self._copied), source.length)

    def begin_commit(self) -> Request[Any]:
        last = self._parts.take_view()
        if self._upload_id is None:
            headers = self._headers(with_token=self._condition is not Expect.ANYTHING)
            send = conditional("put_object", self._name, self._condition, Body=last, **headers)
        else:
            if last:
                self._start_part("upload_part", Body=last)
            self._wait_until(0)
            send = self._completion()
        work_seconds = self._length / _JOIN_BYTES_PER_SECOND
        self._commit = self._requests.start(send, work_seconds=work_seconds)
        return self._commit

    def commit(self) -> Object:
        request, self._commit = self._commit or self.begin_commit(), None
        try:
            etag = request.result()["ETag"]
            self._upload_id = self._creation = None
        except UnimplementedError as error:
            if self._condition is Expect.ANYTHING:
                raise
            if self._name.endswith("/") and not self._length:  # One marker is as good as another.
                self._condition = Expect.ANYTHING
                return self.commit()
            raise UnimplementedError(
                "This server has no conditional writes, which appending, updating, if_version and"
                f" creating without overwriting need; nothing was written. {error.strerror}"
            ) from error
        except (AbortedError, NotFoundError) as error:
            # Even a first attempt may be a repeat: aiohttp resends on a dropped connection.
            if (etag := self._own_etag()) is None:
                if isinstance(error, _StartAgainError) and not request.may_have_landed:
                    raise
                with expecting(self._condition, may_have_landed=request.may_have_landed):
                    raise
        self.abort()
        return Object(self._name, self._length, 0, quoted(etag))

    def abort(self) -> None:
        if self._commit:
            self._commit.cancel()
        while self._in_flight:
            self._in_flight.pop().cancel()
        self._parts.take()
        creation, self._creation, self._upload_id = self._creation, None, None
        if creation is not None:
            self._requests.clean_up(creation.undo)

    @property
    def _length(self) -> int:
        return self._copied + self._parts.length

    @property
    def _parts_sent(self) -> int:
        return len(self._sent) + len(self._in_flight)

    def _next_part_bytes(self) -> int:
        return part_bytes(0 if self._has_equal_parts else self._parts_sent, self._first_part_bytes)

    def _headers(self, *, with_token: bool) -> dict[str, Any]:
        headers = arguments_for(self._attributes)
        headers |= {"Tagging": self.tags} if self.tags else {}
        if with_token:
            self._token = self._token or os.urandom(12).hex()
            headers["Metadata"] = {**headers.get("Metadata", {}), TOKEN_KEY: self._token}
        return headers

    def _start_part(self, method: str, *, work_seconds: float = 0, **content: Any) -> None:
        if self._parts_sent == _MAX_PARTS:
            raise OutOfRangeError(
                f"An object may have at most {_MAX_PARTS:,} parts;"
                " the storage option default_block_size makes them larger, up to 5 GiB"
            )
        if self._upload_id is None:
            self._creation = _Creation(self._address, self._headers(with_token=True))
            self._upload_id = self._requests.run(self._creation.send)
        part = {"UploadId": self._upload_id, "PartNumber": self._parts_sent + 1}
        send = sender(method, **self._address, **part, **content)
        self._in_flight.append(self._requests.start(send, work_seconds=work_seconds))

    def _wait_until(self, in_flight: int) -> None:
        while len(self._in_flight) > in_flight:
            reply = self._in_flight.popleft().result()
            reply = reply.get("CopyPartResult", reply)
            part = {"PartNumber": len(self._sent) + 1, "ETag": reply["ETag"]}
            if self._has_checksums:
                part |= {name: reply[name] for name in reply if name.startswith("Checksum")}
            self._sent.append(part)

    def _completion(self) -> Send[Any]:
        upload = {"UploadId": self._upload_id, "MultipartUpload": {"Parts": self._sent}}
        complete = conditional("complete_multipart_upload", self._name, self._condition, **upload)

        async def send(fs: Any, activity: Activity) -> Any:
            try:
                return await complete(fs, activity)
            except ClientError as error:
                if error.response.get("Error", {}).get("Code") != "ConditionalRequestConflict":
                    raise
                reason = "Another client changed the object during the upload; write it again"
                raise _StartAgainError(reason) from error

        return send

    def _own_etag(self) -> str | None:
        with contextlib.suppress(NotFoundError, PermissionDeniedError):
            headers = headers_of(self._requests.run(sender("head_object", **self._address)))
            if self._token in raw_metadata(headers).values():
                return headers["etag"]
        return None


def _chosen_part_bytes(fs: Any) -> int:
    if not (fs.fixed_upload_size or fs.storage_options.get("default_block_size")):
        return _FIRST_PART_BYTES
    size = whole_number(fs.default_block_size, "default_block_size", at_least=1)
    return min(max(size, _MIN_PART_BYTES), _MAX_PART_BYTES)
