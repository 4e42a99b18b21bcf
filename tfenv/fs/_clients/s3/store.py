"""The requests of an S3 store."""

from __future__ import annotations

import contextlib
import functools
import urllib.parse
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from botocore.exceptions import ClientError

from tfenv.errors import AbortedError, OpError, PermissionDeniedError, UnimplementedError
from tfenv.fs._clients.activity import Activity, receive
from tfenv.fs._clients.client import PerProcess
from tfenv.fs._clients.cloud import CloudStore, Part, bytes_to_take, expecting
from tfenv.fs._clients.requests import Request, Requests, Send
from tfenv.fs._clients.s3 import deletions, links
from tfenv.fs._clients.s3.calls import address, call, connect, sender
from tfenv.fs._clients.s3.download import Download, range_of
from tfenv.fs._clients.s3.replies import (
    KEY_ARGUMENTS,
    classify,
    describe,
    headers_of,
    http_status,
    read_page,
)
from tfenv.fs._clients.s3.upload import COPY_BYTES_PER_SECOND, S3Upload, arguments_for
from tfenv.fs._interface import Progress
from tfenv.fs._objects.pending import overlap, results
from tfenv.fs._objects.store import (
    NO_ATTRIBUTES,
    Attributes,
    Condition,
    Expect,
    Link,
    Object,
    Page,
    conflict,
)
from tfenv.fs._ops.copies import ignore_progress
from tfenv.fs._retrier import Retrier
from tfenv.fs._schemes import SCHEMES

_Begin = Callable[[Object, Any, Activity], Awaitable[None]]

_FIRST_BYTES = 1 << 16
_KEYS_PER_PAGE = 1000
_COPIES_AT_ONCE = 32
_LARGEST_SINGLE_COPY = 64 << 20
_LARGEST_COPY_ON_AWS = 5 << 30


class S3Store(CloudStore):
    key_rules = SCHEMES["s3"].key_rules
    sends_ahead = True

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
        async def send(fs: Any, activity: Activity) -> bytes:
            reply = await call(fs, activity, "get_object", **range_of(found, start, end))
            with contextlib.closing(reply["Body"]) as body:
                return await receive(body.read, activity, length=end - start)

        return send

    def read_in_parts(self, found: Object, start: int, end: int) -> bytes:
        return Download(self.requests, found, start, end).result()

    def read_all(self, name: str) -> bytes:
        downloads: list[Download] = []

        async def begin(found: Object, body: Any, activity: Activity) -> None:
            downloads[:] = [download := Download(self.requests, found, 0, found.length)]
            try:
                await download.begin_with(body, activity)
            except BaseException:
                download.close()
                raise

        try:
            request = self.requests.start(self.whole_request(name, splits=True, if_large=begin))
            return self.finish_read(name, request, lambda: downloads[0].result())
        finally:
            for download in downloads:
                download.close()

    def whole_request(
        self, name: str, *, splits: bool, if_large: _Begin | None = None
    ) -> Send[tuple[Object, bytes]]:
        async def send(fs: Any, activity: Activity) -> tuple[Object, bytes]:
            reply = await call(fs, activity, "get_object", **address(name))
            with contextlib.closing(reply["Body"]) as body:
                found = describe(name, headers_of(reply))
                if not (wanted := bytes_to_take(found.length, splits=splits)) and if_large:
                    await if_large(found, body, activity)
                return found, await receive(body.read, activity, wanted)

        return send

    def part_request(self, name: str, span: str) -> Send[Part]:
        async def send(fs: Any, activity: Activity) -> Part:
            reply = await call(fs, activity, "get_object", **address(name), Range=span)
            with contextlib.closing(reply["Body"]) as body:
                return headers_of(reply).get("content-range"), await receive(body.read, activity)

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

    def finish_read(
        self,
        name: str,
        request: Request[tuple[Object, bytes]],
        in_parts: Callable[[], bytes] | None = None,
    ) -> bytes:
        data = super().finish_read(name, request, in_parts)
        if not data:
            self.head(name)  # SeaweedFS serves a directory as an empty object, but not to HEAD.
        return data

    def signed_url(self, name: str, link: Link) -> str:
        return self.requests.run(functools.partial(links.sign, name, link))

    def upload(self, name: str, condition: Condition, attributes: Attributes) -> S3Upload:
        return S3Upload(self.requests, name, condition, attributes)

    def copy(self, source: Object, name: str, condition: Condition, progress: Progress) -> None:
        # Few servers check a condition on a one-request copy, and `progress` cannot cancel one.
        is_plain = condition is Expect.ANYTHING and progress is ignore_progress
        source = _as_kept_at(name, source)
        if is_plain and source.length <= _LARGEST_SINGLE_COPY:
            with expecting(source):
                self._start_copy(source, name).result()
        else:
            super().copy(source, name, condition, progress)

    def copy_to_move(self, source: Object, name: str, condition: Condition) -> None:
        if condition is Expect.ANYTHING and source.length <= _LARGEST_SINGLE_COPY:
            self.copy(source, name, condition, ignore_progress)
            return
        headers = headers_of(self.requests.run(sender("head_object", **address(source.name))))
        source = describe(source.name, headers) if source.attributes is None else source
        if headers.get("server") == "AmazonS3" and not _is_in_directory_bucket(source.name):
            # Only a copy in one request keeps annotations, and AWS does check its condition.
            if source.length <= _LARGEST_COPY_ON_AWS:
                only_new = {"IfNoneMatch": "*"} if condition is Expect.NOTHING else {}
                with expecting(condition):
                    self._start_copy(source, name, **only_new).result()
                return
            self._refuse_annotated(source.name)
        # A client that may not read tags is not told that there are any, so it has to ask.
        attributes = source.attributes or NO_ATTRIBUTES
        tagged = attributes._replace(extras={**attributes.extras, "Tagging": "unknown"})
        self.copy(source._replace(attributes=tagged), name, condition, ignore_progress)

    def _refuse_annotated(self, name: str) -> None:
        send = sender("list_object_annotations", **address(name), MaxAnnotationResults=1)
        if self.requests.run(send).get("Annotations"):
            raise UnimplementedError("An object of over 5 GiB cannot be moved with its annotations")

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
        try:
            tags = self.requests.run(sender("get_object_tagging", **address(name)))["TagSet"]
        except UnimplementedError:
            return ""
        except PermissionDeniedError as error:
            reason = "The object's tags would be lost, since s3:GetObjectTagging is denied"
            raise PermissionDeniedError(reason) from error
        return urllib.parse.urlencode([(tag["Key"], tag["Value"]) for tag in tags])

    def copy_many(self, moves: list[tuple[Object, str]]) -> None:
        small = []
        for source, name in moves:
            if name.endswith("/") and not source.length:  # Not every server can copy a marker.
                self.upload(name, Expect.ANYTHING, NO_ATTRIBUTES).commit()
            elif source.length > _LARGEST_SINGLE_COPY:
                self.copy_to_move(source, name, Expect.ANYTHING)
            else:
                small.append((source.name, name))
        # A listing does not say how an object is encrypted.
        heads = results((self.start_head(old) for old, _ in small), _COPIES_AT_ONCE)
        copies = (
            self._start_copy(found, new) for found, (_, new) in zip(heads, small, strict=True)
        )
        for request in overlap(copies, _COPIES_AT_ONCE):
            request.result()

    def _start_copy(self, source: Object, name: str, **condition: str) -> Request[Any]:
        attributes = _as_kept_at(name, source).attributes or NO_ATTRIBUTES
        if source.is_edited:
            kept = {**arguments_for(attributes), "MetadataDirective": "REPLACE"}
        else:  # The server keeps the rest by itself.
            kept = arguments_for(Attributes(extras={**attributes.extras, "Expires": ""}))
        origin = address(source.name)
        send = sender("copy_object", **address(name), CopySource=origin, **kept, **condition)
        return self.requests.start(send, work_seconds=source.length / COPY_BYTES_PER_SECOND)

    def delete(self, names: list[str], versions: Mapping[str, Object]) -> dict[str, OpError]:
        return deletions.delete(self.requests, names, versions)


def _is_in_directory_bucket(name: str) -> bool:
    return name.partition("/")[0].endswith("--x-s3")


def _as_kept_at(name: str, source: Object) -> Object:
    """Leave out of an object's attributes what only its own bucket is sure to take."""
    if source.attributes is None or name.partition("/")[0] == source.name.partition("/")[0]:
        return source
    dropped = {*KEY_ARGUMENTS.values()}
    if _is_in_directory_bucket(name) != _is_in_directory_bucket(source.name):
        dropped.add("StorageClass")
    extras = {key: value for key, value in source.attributes.extras.items() if key not in dropped}
    return source._replace(attributes=source.attributes._replace(extras=extras))
