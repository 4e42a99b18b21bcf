"""The requests of a GCS store."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Mapping
from typing import Any

from tfenv.errors import NotFoundError, OpError, PermissionDeniedError
from tfenv.fs._clients.activity import Activity
from tfenv.fs._clients.client import PerProcess
from tfenv.fs._clients.cloud import CloudStore, Part, delete_singly
from tfenv.fs._clients.gcs import downloads, folders, links
from tfenv.fs._clients.gcs.calls import Call, classify, client_of, connect, path_of
from tfenv.fs._clients.gcs.resources import Version, describe, parsed, read_page
from tfenv.fs._clients.gcs.rewrite import BYTES_PER_CALL, Rewrite
from tfenv.fs._clients.gcs.target import Target, head_call
from tfenv.fs._clients.gcs.upload import GcsUpload
from tfenv.fs._clients.requests import Requests, Send
from tfenv.fs._interface import Progress
from tfenv.fs._objects.pending import Later, Pending, results
from tfenv.fs._objects.store import NO_ATTRIBUTES, Attributes, Condition, Expect, Link, Object, Page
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
        # A cursor has the last key of the page before, and then the server's token.
        after, _, token = (token or "").rpartition("\n")
        query = {"prefix": start, "maxResults": limit, "pageToken": token or None}
        query |= {} if recursive else {"delimiter": "/"}

        async def send(fs: Any, activity: Activity) -> Page:
            is_hierarchical = await folders.has_folders(bucket, fs, activity)
            more = {"includeFoldersAsPrefixes": "true"} if is_hierarchical and not recursive else {}
            call = Call(
                "objects.list", prefix, "GET", "/storage/v1" + path_of(bucket), query | more
            )
            reply = parsed((await call.send(fs, activity)).content)
            found, following = read_page(bucket, reply, fs.tfenv_client.settings.consistency)
            # Objects say nothing of an empty folder, whether that is the prefix or far below it.
            if not is_hierarchical or (not recursive and (found or token or following)):
                return Page(found, following)
            last = found[-1].name.partition("/")[2] if found else after
            if found or not following:
                end = last if following else ""
                empty = await folders.folders_between(prefix, after, end, limit, fs, activity)
                by_name = {each.name: each for each in empty + found}
                by_name.pop(f"{bucket}/{after}", None)
                found = [by_name[name] for name in sorted(by_name)]
            return Page(found, following and f"{last}\n{following}")

        return send

    def range_request(self, found: Object, start: int, end: int) -> Send[bytes]:
        return downloads.range_request(found, start, end)

    def whole_request(self, name: str, *, splits: bool) -> Send[tuple[Object, bytes]]:
        return downloads.whole_request(name, splits=splits)

    def part_request(self, name: str, span: str) -> Send[Part]:
        return downloads.part_request(name, span)

    def signed_url(self, name: str, link: Link) -> str:
        return self.requests.run(functools.partial(links.sign, name, link))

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
        async def delete_one(name: str, fs: Any, activity: Activity) -> None:
            query = {"ifGenerationMatch": str(versions[name].version)} if name in versions else {}
            call = Call("objects.delete", name, "DELETE", "/storage/v1" + path_of(name), query)
            with contextlib.suppress(NotFoundError):
                await call.send(fs, activity)
            await folders.delete_folder(name, fs, activity)

        at_once = client_of(self.requests).settings.requests_at_once
        return delete_singly(
            self.requests, names, lambda name: functools.partial(delete_one, name), at_once
        )
