"""The requests of an S3 store."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from tfenv.errors import OpError, UnavailableError
from tfenv.fs._fsspec.client import PerProcess
from tfenv.fs._fsspec.cloud import CloudStore, expecting, whole_range
from tfenv.fs._fsspec.requests import Activity, Request, Requests, receive
from tfenv.fs._fsspec.s3.calls import address, call, classify, connect, describe, from_code, sender
from tfenv.fs._fsspec.s3.upload import COPY_BYTES_PER_SECOND, S3Upload
from tfenv.fs._interface import Progress
from tfenv.fs._objects.store import Condition, Expect, Object, conflict
from tfenv.fs._ops.copies import ignore_progress
from tfenv.fs._retrier import TRANSIENT
from tfenv.fs._schemes import SCHEMES

_KEYS_PER_DELETE = 1000
_DELETES_AT_ONCE = 4
_COPIES_AT_ONCE = 10
_LARGEST_SINGLE_COPY = 64 << 20


class S3Store(CloudStore):
    key_rules = SCHEMES["s3"].key_rules

    def __init__(self, options: Mapping[str, Any], scheme: str) -> None:
        client = PerProcess(functools.partial(connect, options))
        super().__init__(Requests(client, classify), scheme)

    def head(self, name: str) -> Object:
        return describe(name, self.requests.run(sender("head_object", **address(name))))

    def listing(self, prefix: str, *, recursive: bool, limit: int | None = None) -> list[Object]:
        bucket, _, start = prefix.partition("/")
        query: dict[str, Any] = {"Bucket": bucket, "Prefix": start, "MaxKeys": limit or 1000}
        if not recursive:
            query["Delimiter"] = "/"
        found = []
        while True:
            page = self.requests.run(sender("list_objects_v2", **query))
            found += [
                describe(f"{bucket}/{item['Key']}", item) for item in page.get("Contents", [])
            ]
            found += [
                Object(f"{bucket}/{item['Prefix']}", 0, 0, None)
                for item in page.get("CommonPrefixes", [])
            ]
            # A page may be short, even empty, and still not be the last.
            if not page.get("IsTruncated") or (limit and len(found) >= limit):
                return found
            query["ContinuationToken"] = page["NextContinuationToken"]

    def read(self, found: Object, start: int, end: int) -> bytes:
        async def send(fs: Any, activity: Activity) -> bytes:
            pin = {"Range": f"bytes={start}-{end - 1}", "IfMatch": found.version}
            return whole_range(await _get(fs, activity, **address(found.name), **pin), start, end)

        with expecting(found):
            return self.requests.run(send)

    def read_all(self, name: str) -> bytes:
        data = self.requests.run(functools.partial(_get, **address(name)))
        if not data:
            self.head(name)  # SeaweedFS serves a directory as an empty object, but not to HEAD.
        return data

    def upload(self, name: str, condition: Condition) -> S3Upload:
        return S3Upload(self.requests, name, condition)

    def copy(self, source: Object, name: str, condition: Condition, progress: Progress) -> None:
        # Few servers check a condition on a one-request copy, and `progress` cannot cancel one.
        is_plain = condition is Expect.ANYTHING and progress is ignore_progress
        if is_plain and source.length <= _LARGEST_SINGLE_COPY:
            with expecting(source):
                self._start_copy(source, name).result()
        else:
            super().copy(source, name, condition, progress)

    def send_content(self, source: Object, upload: Any, progress: Progress) -> None:
        if source.length <= _LARGEST_SINGLE_COPY:
            super().send_content(source, upload, progress)
        else:
            with expecting(source):
                upload.copy_from(source, progress)
                # The version is checked afterwards, as SeaweedFS misjudges conditions on parts.
                if self.head(source.name).version != source.version:
                    raise conflict(source)

    def copy_many(self, moves: list[tuple[Object, str]]) -> None:
        small = []
        for source, name in moves:
            if name.endswith("/") and not source.length:  # Not every server can copy a marker.
                self.upload(name, Expect.ANYTHING).commit()
            elif source.length > _LARGEST_SINGLE_COPY:
                self.copy(source, name, Expect.ANYTHING, ignore_progress)
            else:
                small.append((source, name))
        for request in self.requests.overlap(
            itertools.starmap(self._start_copy, small), _COPIES_AT_ONCE
        ):
            request.result()

    def _start_copy(self, source: Object, name: str) -> Request[Any]:
        send = sender("copy_object", **address(name), CopySource=address(source.name))
        return self.requests.start(send, work_seconds=source.length / COPY_BYTES_PER_SECOND)

    def delete(self, names: list[str]) -> dict[str, OpError]:
        failures = self._delete_batches([name for name in names if not name.endswith("/")])
        # Markers go last, since a server with real directories deletes only empty ones.
        return failures | self._delete_batches([name for name in names if name.endswith("/")])

    def _delete_batches(self, names: list[str]) -> dict[str, OpError]:
        batches = [names[i : i + _KEYS_PER_DELETE] for i in range(0, len(names), _KEYS_PER_DELETE)]
        failures: dict[str, OpError] = {}
        requests = self.requests.overlap(map(self._start_delete, batches), _DELETES_AT_ONCE)
        for number, request in enumerate(requests):
            try:
                failures.update(request.result())
            except TRANSIENT as error:
                return failures | dict.fromkeys(names[number * _KEYS_PER_DELETE :], error)
            except OpError as error:
                failures.update(dict.fromkeys(batches[number], error))
        return failures

    def _start_delete(self, names: list[str]) -> Request[dict[str, OpError]]:
        async def send(fs: Any, activity: Activity) -> dict[str, OpError]:
            # A batch is XML, which cannot carry control characters.
            alone = names if len(names) == 1 else [n for n in names if min(n) < " "]
            for name in alone:
                await call(fs, "delete_object", **address(name))
                activity.note()
            keys = [{"Key": address(name)["Key"]} for name in names if name not in alone]
            if not keys:
                return {}
            bucket = address(names[0])["Bucket"]
            reply = await call(
                fs, "delete_objects", Bucket=bucket, Delete={"Objects": keys, "Quiet": True}
            )
            return dict(_key_failures(bucket, reply))

        return self.requests.start(send, work_seconds=len(names) / 100)


def _key_failures(bucket: str, reply: Mapping[str, Any]) -> Iterator[tuple[str, OpError]]:
    for item in reply.get("Errors", []):
        if item.get("Code") != "NoSuchKey":
            error = from_code(item, 403 if item.get("Code") == "AccessDenied" else 409)
            if isinstance(error, UnavailableError):
                raise error
            yield f"{bucket}/{item['Key']}", error


async def _get(fs: Any, activity: Activity, **arguments: Any) -> bytes:
    body = (await call(fs, "get_object", **arguments))["Body"]
    try:
        return await receive(body.read, activity)
    finally:
        body.close()
