"""The requests of an Azure store."""

from __future__ import annotations

import contextlib
import errno
import functools
from collections.abc import Mapping
from typing import Any

from tfenv.errors import OpError, PermissionDeniedError, from_errno
from tfenv.fs._clients.activity import Activity, receive
from tfenv.fs._clients.azure import directories, links
from tfenv.fs._clients.azure.blobs import condition_headers, describe, scope_headers
from tfenv.fs._clients.azure.calls import Call, get_properties
from tfenv.fs._clients.azure.client import Client
from tfenv.fs._clients.azure.copies import ServerCopy, tags_of
from tfenv.fs._clients.azure.failures import classify
from tfenv.fs._clients.azure.upload import BlockUpload
from tfenv.fs._clients.client import PerProcess, translating
from tfenv.fs._clients.cloud import CloudStore, Part, bytes_to_take, delete_singly
from tfenv.fs._clients.requests import Requests, Send
from tfenv.fs._interface import Progress
from tfenv.fs._objects.pending import overlap, results
from tfenv.fs._objects.store import NO_ATTRIBUTES, Attributes, Condition, Expect, Link, Object, Page
from tfenv.fs._ops.copies import ignore_progress
from tfenv.fs._retrier import Retrier
from tfenv.fs._schemes import SCHEMES

_REQUESTS_AT_ONCE = 32


class AzureStore(CloudStore):
    key_rules = SCHEMES["az"].key_rules

    def __init__(self, options: Mapping[str, Any], scheme: str, retrier: Retrier) -> None:
        client = PerProcess(functools.partial(Client, options))
        super().__init__(Requests(client, classify, retrier), scheme)

    def bucket_named(self, text: str) -> str:
        with translating(classify):
            client: Client = self.requests.client.get()
            return client.bucket_named(text)

    def head_request(self, name: str) -> Send[Object]:
        async def send(client: Client, activity: Activity) -> Object:
            return describe(name, (await get_properties(name)(client, activity)).headers)

        return send

    def page_request(
        self, prefix: str, *, recursive: bool, limit: int | None, token: str | None
    ) -> Send[Page]:
        if limit == 1 and not recursive and not token and (stem := directories.stem_of(prefix)):
            return directories.probe_request(prefix, stem)
        return directories.list_request(prefix, recursive=recursive, limit=limit, token=token)

    def listing(self, prefix: str, *, recursive: bool, limit: int | None = None) -> list[Object]:
        found = super().listing(prefix, recursive=recursive, limit=limit)
        # A whole tree includes its own marker, whose blob's name does not start with the prefix.
        if recursive and not limit and (stem := directories.stem_of(prefix)):
            with contextlib.suppress(PermissionDeniedError):
                own = self.requests.run(directories.marker_request(stem))
                if own and not (found and found[0].name == prefix):
                    found.insert(0, own)
        return found

    def range_request(self, found: Object, start: int, end: int) -> Send[bytes]:
        pin = {"x-ms-range": f"bytes={start}-{end - 1}", **condition_headers(found)}
        call = Call("GetBlob", "GET", found.name, headers=pin)

        async def send(client: Client, activity: Activity) -> bytes:
            return (await call(client, activity)).body

        return send

    def whole_request(self, name: str, *, splits: bool) -> Send[tuple[Object, bytes]]:
        async def send(client: Client, activity: Activity) -> tuple[Object, bytes]:
            async with Call("GetBlob", "GET", name).opened(client, activity) as response:
                found = describe(name, response.headers)
                if found.is_directory:
                    raise from_errno(errno.EISDIR)
                wanted = bytes_to_take(found.length, splits=splits)
                return found, await receive(response.content.read, activity, wanted)

        return send

    def part_request(self, name: str, span: str) -> Send[Part]:
        call = Call("GetBlob", "GET", name, headers={"x-ms-range": span})

        async def send(client: Client, activity: Activity) -> Part:
            reply = await call(client, activity)
            return reply.headers.get("Content-Range"), reply.body

        return send

    def signed_url(self, name: str, link: Link) -> str:
        return self.requests.run(functools.partial(links.sign, name, link))

    def upload(self, name: str, condition: Condition, attributes: Attributes) -> BlockUpload:
        return BlockUpload(self.requests, name, condition, attributes)

    def send_content(self, source: Object, upload: Any, progress: Progress) -> None:
        upload.tags = tags_of(self.requests, source)
        if upload.keep_blocks(source):
            return
        if not (_in_one_account(source.name, upload.name) and upload.copy_blocks(source, progress)):
            super().send_content(source, upload, progress)

    def copy(self, source: Object, name: str, condition: Condition, progress: Progress) -> None:
        # The server's copy replaces the destination at once, so `progress` could not cancel it.
        is_plain = progress is ignore_progress and _suits_copy_blob(source, name)
        is_plain &= isinstance(condition, Expect)
        if not (is_plain and ServerCopy(self.requests, source, name, condition).result()):
            super().copy(source, name, condition, progress)

    def copy_many(self, moves: list[tuple[Object, str]]) -> None:
        files = [(source, name) for source, name in moves if source.length or name[-1] != "/"]
        plain = [move for move in files if _suits_copy_blob(*move)]
        started = (ServerCopy(self.requests, *move, Expect.ANYTHING) for move in plain)
        is_copied = results(started, _REQUESTS_AT_ONCE)
        left = [move for move, is_done in zip(plain, is_copied, strict=True) if not is_done]
        left += [move for move in files if not _suits_copy_blob(*move)]
        for source, name in left:
            super().copy(source, name, Expect.ANYTHING, ignore_progress)
        # Markers come last, so that a file which shares a directory's name keeps that name.
        markers = (
            self.requests.start(directories.create_request(name, each.attributes or NO_ATTRIBUTES))
            for each, name in moves
            if not each.length and name[-1] == "/"
        )
        for request in overlap(markers, _REQUESTS_AT_ONCE):
            request.result()

    def delete(self, names: list[str], versions: Mapping[str, Object]) -> dict[str, OpError]:
        def request_for(name: str) -> Send[object]:
            if name.endswith("/"):
                return directories.remove_request(name)
            unchanged = condition_headers(versions.get(name, Expect.ANYTHING))
            return Call("DeleteBlob", "DELETE", name, headers=unchanged)

        return delete_singly(self.requests, names, request_for, _REQUESTS_AT_ONCE)


def _suits_copy_blob(source: Object, name: str) -> bool:
    # That request takes no encryption scope, whereas those for blocks do.
    return _in_one_account(source.name, name) and not scope_headers(source.attributes, name)


def _in_one_account(*names: str) -> bool:
    return len({name.partition("/")[0].partition("@")[2] for name in names}) == 1
