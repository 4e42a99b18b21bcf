"""The requests of a GCS store."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Mapping
from typing import Any

from tfenv.errors import OpError, PermissionDeniedError
from tfenv.fs._clients.activity import Activity
from tfenv.fs._clients.client import PerProcess
from tfenv.fs._clients.cloud import CloudStore
from tfenv.fs._clients.gcs import downloads
from tfenv.fs._clients.gcs.calls import Call, classify, client_of, connect, path_of
from tfenv.fs._clients.gcs.resources import Version, describe, parsed, read_page
from tfenv.fs._clients.gcs.rewrite import BYTES_PER_CALL, Rewrite
from tfenv.fs._clients.gcs.target import Target, head_call
from tfenv.fs._clients.gcs.upload import GcsUpload
from tfenv.fs._clients.requests import Requests, Send
from tfenv.fs._interface import Progress
from tfenv.fs._objects.pending import Later, Pending, overlap, results
from tfenv.fs._objects.store import (
    NO_ATTRIBUTES,
    Attributes,
    Condition,
    Expect,
    Object,
    Page,
    failures_of,
)
from tfenv.fs._ops.copies import ignore_progress
from tfenv.fs._retrier import Retrier
from tfenv.fs._schemes import SCHEMES


class GcsStore(CloudStore):
    key_rules = SCHEMES["gs"].key_rules

    def __init__(self, options: Mapping[str, Any], scheme: str, retrier: Retrier) -> None:
        client = PerProcess(functools.partial(connect, options))
        super().__init__(Requests(client, classify, retrier), scheme)

    def version_named(self, text: str) -> Version | None:
        is_checked = client_of(self.requests).settings.consistency != "none"
        return None if is_checked else Version(text)  # A check needs the object's own checksums.

    def head_request(self, name: str) -> Send[Object]:
        async def send(fs: Any, activity: Activity) -> Object:
            try:
                item = parsed((await head_call(name).send(fs, activity)).content)
            except PermissionDeniedError:
                fs.tfenv_client.unreadable.append(name)
                raise
            return describe(name.partition("/")[0], item, fs.tfenv_client.settings.consistency)

        return send

    def page_request(
        self, prefix: str, *, recursive: bool, limit: int | None, token: str | None
    ) -> Send[Page]:
        bucket, _, start = prefix.partition("/")
        query = {"prefix": start, "maxResults": limit, "pageToken": token}
        query |= {} if recursive else {"delimiter": "/"}
        call = Call("objects.list", prefix, "GET", "/storage/v1" + path_of(bucket), query)

        async def send(fs: Any, activity: Activity) -> Page:
            page = parsed((await call.send(fs, activity)).content)
            return read_page(bucket, page, fs.tfenv_client.settings.consistency)

        return send

    def range_request(self, found: Object, start: int, end: int) -> Send[bytes]:
        return downloads.range_request(found, start, end)

    def whole_request(self, name: str, *, splits: bool) -> Send[tuple[Object, bytes]]:
        return downloads.whole_request(name, splits=splits)

    def start_read(self, found: Object, start: int, end: int) -> Pending[bytes]:
        request = super().start_read(found, start, end)

        def finish() -> bytes:
            data = request.result()
            if check := Version.of(found).check:
                check.add(start, data)
            return data

        return Later(finish, request.cancel)

    def upload(self, name: str, condition: Condition, attributes: Attributes) -> GcsUpload:
        return GcsUpload(self.requests, Target(self.requests, name, condition, attributes))

    def copy(self, source: Object, name: str, condition: Condition, progress: Progress) -> None:
        target = self._target_of(source, name, condition)
        # The server may finish a copy in one step, which `progress` could not cancel. Only a large
        # and plain copy is worth that loss.
        is_worth_it = source.length > BYTES_PER_CALL and condition is Expect.ANYTHING
        if (progress is ignore_progress or is_worth_it) and not target.needs_session:
            self._start_copy(source, target, progress).result()
        else:
            super().copy(source, name, condition, progress)

    def copy_many(self, moves: list[tuple[Object, str]]) -> None:
        copies = (
            self._start_copy(each, self._target_of(each, name, Expect.ANYTHING), ignore_progress)
            for each, name in moves
        )
        for _ in results(copies, client_of(self.requests).settings.requests_at_once):
            pass

    def _target_of(self, source: Object, name: str, condition: Condition) -> Target:
        return Target(self.requests, name, condition, source.attributes or NO_ATTRIBUTES)

    def _start_copy(self, source: Object, target: Target, progress: Progress) -> Pending[object]:
        if source.version is None:  # This directory has no marker to copy.
            return Later(GcsUpload(self.requests, target).commit)
        return Rewrite(self.requests, source, target, progress)

    def delete(self, names: list[str], versions: Mapping[str, Object]) -> dict[str, OpError]:
        started = (self._start_deletion(name, versions.get(name)) for name in names)
        at_once = client_of(self.requests).settings.requests_at_once
        with contextlib.closing(overlap(started, at_once)) as deletions:
            return failures_of(names, (deletion.result for deletion in deletions))

    def _start_deletion(self, name: str, expected: Object | None) -> Pending[object]:
        query = {"ifGenerationMatch": str(expected.version)} if expected else {}
        call = Call("objects.delete", name, "DELETE", "/storage/v1" + path_of(name), query)
        return self.requests.start(call.send)
