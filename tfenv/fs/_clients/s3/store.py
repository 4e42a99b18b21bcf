"""The requests of an S3 store."""

from __future__ import annotations

import contextlib
import functools
import urllib.parse
from collections.abc import Mapping
from typing import Any

from botocore.exceptions import ClientError

from tfenv.errors import AbortedError, OpError, PermissionDeniedError, UnimplementedError
from tfenv.fs._clients.activity import Activity, receive
from tfenv.fs._clients.client import PerProcess
from tfenv.fs._clients.cloud import CloudStore, bytes_to_take, expecting
from tfenv.fs._clients.requests import Request, Requests, Send
from tfenv.fs._clients.s3 import deletions
from tfenv.fs._clients.s3.calls import address, call, connect, sender
from tfenv.fs._clients.s3.replies import classify, describe, headers_of, http_status, read_page
from tfenv.fs._clients.s3.upload import COPY_BYTES_PER_SECOND, S3Upload
from tfenv.fs._interface import Progress
from tfenv.fs._objects.pending import overlap
from tfenv.fs._objects.store import (
    NO_ATTRIBUTES,
    Attributes,
    Condition,
    Expect,
    Object,
    Page,
    conflict,
)
from tfenv.fs._ops.copies import ignore_progress
from tfenv.fs._retrier import Retrier
from tfenv.fs._schemes import SCHEMES

_FIRST_BYTES = 1 << 16
_KEYS_PER_PAGE = 1000
_COPIES_AT_ONCE = 32
_LARGEST_SINGLE_COPY = 64 << 20


class S3Store(CloudStore):
    key_rules = SCHEMES["s3"].key_rules

    def __init__(self, options: Mapping[str, Any], scheme: str, retrier: Retrier) -> None:
        client = PerProcess(functools.partial(connect, options))
        super().__init__(Requests(client, classify, retrier), scheme)

    def head_request(self, name: str) -> Send[Object]:
        async def send(fs: Any, activity: Activity) -> Object:
            try:
                reply = await call(fs, activity, "head_object", **address(name))
            except ClientError as error:
                if http_status(error) == 400:  # Only a GET has a body that says what is wrong.
                    reply = await call(fs, activity, "get_object", **address(name))
                    reply["Body"].close()
                else:
                    raise
            return describe(name, headers_of(reply))

        return send

    def page_request(
        self, prefix: str, *, recursive: bool, limit: int | None, token: str | None
    ) -> Send[Page]:
        bucket, _, start = prefix.partition("/")
        query: dict[str, Any] = {"Prefix": start, "MaxKeys": limit or _KEYS_PER_PAGE}
        query |= {} if recursive else {"Delimiter": "/"}
        query |= {"ContinuationToken": token} if token else {}

        async def send(fs: Any, activity: Activity) -> Page:
            xml = (await call(fs, activity, "list_objects_v2", Bucket=bucket, **query))["xml"]
            activity.note(len(xml))
            return read_page(bucket, xml)

        return send

    def range_request(self, found: Object, start: int, end: int) -> Send[bytes]:
        pin = {"Range": f"bytes={start}-{end - 1}", "IfMatch": found.version}

        async def send(fs: Any, activity: Activity) -> bytes:
            reply = await call(fs, activity, "get_object", **address(found.name), **pin)
            with contextlib.closing(reply["Body"]) as body:
                return await receive(body.read, activity, length=end - start)

        return send

    def whole_request(self, name: str, *, splits: bool) -> Send[tuple[Object, bytes]]:
        async def send(fs: Any, activity: Activity) -> tuple[Object, bytes]:
            reply = await call(fs, activity, "get_object", **address(name))
            with contextlib.closing(reply["Body"]) as body:
                found = describe(name, headers_of(reply))
                wanted = bytes_to_take(found.length, splits=splits)
                return found, await receive(body.read, activity, wanted)

        return send

    def open(self, name: str) -> tuple[Object, bytes]:
        async def send(fs: Any, activity: Activity) -> tuple[Object, bytes]:
            span = f"bytes=0-{_FIRST_BYTES - 1}"
            reply = await call(fs, activity, "get_object", **address(name), Range=span)
            with contextlib.closing(reply["Body"]) as body:
                return describe(name, headers_of(reply)), await receive(
                    body.read, activity, _FIRST_BYTES
                )

        # An empty object has no range, and SeaweedFS serves a directory as one, but not to HEAD.
        with contextlib.suppress(AbortedError):
            found, first = self.requests.run(send)
            if first:
                return found, first
        return super().open(name)

    def read_all(self, name: str) -> bytes:
        data = super().read_all(name)
        if not data:
            self.head(name)  # SeaweedFS serves a directory as an empty object, but not to HEAD.
        return data

    def upload(self, name: str, condition: Condition, attributes: Attributes) -> S3Upload:
        return S3Upload(self.requests, name, condition, attributes)

    def copy(self, source: Object, name: str, condition: Condition, progress: Progress) -> None:
        # Few servers check a condition on a one-request copy, and `progress` cannot cancel one.
        is_plain = condition is Expect.ANYTHING and progress is ignore_progress
        if is_plain and source.length <= _LARGEST_SINGLE_COPY:
            with expecting(source):
                self._start_copy(source, name).result()
        else:
            super().copy(source, name, condition, progress)

    def send_content(self, source: Object, upload: Any, progress: Progress) -> None:
        if "Tagging" in (source.attributes or NO_ATTRIBUTES).extras:
            upload.tags = self._tags(source.name)
        if source.length <= _LARGEST_SINGLE_COPY:
            super().send_content(source, upload, progress)
            return
        with expecting(source):
            copied = upload.copy_from(source, progress)
            for chunk in self.chunks(source, copied, source.length):
                upload.write(chunk)
                progress(copied := copied + len(chunk), source.length)
            # The version is checked afterwards, as SeaweedFS misjudges conditions on parts.
            if self.head(source.name).version != source.version:
                raise conflict(source)

    def _tags(self, name: str) -> str:
        with contextlib.suppress(PermissionDeniedError, UnimplementedError):
            tags = self.requests.run(sender("get_object_tagging", **address(name)))["TagSet"]
            return urllib.parse.urlencode([(tag["Key"], tag["Value"]) for tag in tags])
        return ""

    def copy_many(self, moves: list[tuple[Object, str]]) -> None:
        small = []
        for source, name in moves:
            if name.endswith("/") and not source.length:  # Not every server can copy a marker.
                self.upload(name, Expect.ANYTHING, NO_ATTRIBUTES).commit()
            elif source.length > _LARGEST_SINGLE_COPY:
                self.copy(source, name, Expect.ANYTHING, ignore_progress)
            else:
                small.append((source, name))
        for request in overlap((self._start_copy(*move) for move in small), _COPIES_AT_ONCE):
            request.result()

    def _start_copy(self, source: Object, name: str) -> Request[Any]:
        # The server keeps the other headers by itself.
        headers = (source.attributes or NO_ATTRIBUTES).extras
        kept = {
            key: headers[key]
            for key in headers.keys() & {"StorageClass", "WebsiteRedirectLocation"}
        }
        send = sender("copy_object", **address(name), CopySource=address(source.name), **kept)
        return self.requests.start(send, work_seconds=source.length / COPY_BYTES_PER_SECOND)

    def delete(self, names: list[str], versions: Mapping[str, Object]) -> dict[str, OpError]:
        return deletions.delete(self.requests, names, versions)

    def version_text(self, found: Object) -> str | None:
        return str(found.version).strip('"') or None

    def version_named(self, text: str) -> str:
        return f'"{text}"'
