"""Copying a blob on the server, and waiting until the server has finished.

A queued copy is waited for as long as Azure calls it pending. The destination is an empty blob
meanwhile, which is deleted if the copy fails.

Any other copy makes a block blob, which appears only when it is complete: one that replaces a blob,
has a `progress` function, or keeps an encryption scope. The server copies the blocks of a large
one. Between accounts, or if the server refuses, the data passes through the client.
"""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from urllib.parse import quote, urlencode

from tfenv.clock import NANOS_PER_SECOND, default_slot
from tfenv.errors import (
    AbortedError,
    NotFoundError,
    OpError,
    UnimplementedError,
)
from tfenv.fs._clients.activity import Activity
from tfenv.fs._clients.azure import blobs
from tfenv.fs._clients.azure.calls import Call, Reply, get_properties
from tfenv.fs._clients.azure.client import Client
from tfenv.fs._clients.azure.upload import new_token, own_write
from tfenv.fs._clients.requests import Requests
from tfenv.fs._objects.store import NO_ATTRIBUTES, Condition, Expect, Object
from tfenv.fs._retrier import TRANSIENT

_FIRST_POLL_NANOS = NANOS_PER_SECOND // 20
_LONGEST_POLL_NANOS = 2 * NANOS_PER_SECOND
# The server is expected to copy at least this fast, when it does so before it replies.
_BYTES_PER_SECOND = 64 << 20


def tags_of(requests: Requests, source: Object) -> str:
    """Return a blob's index tags as a header's value, if it has any."""
    if blobs.TAGS_HEADER in (source.attributes or NO_ATTRIBUTES).extras:
        with contextlib.suppress(NotFoundError, UnimplementedError):
            reply = requests.run(Call("GetBlobTags", "GET", source.name, {"comp": "tags"}))
            tags = blobs.parsed(reply.body, "Tags").iterfind("TagSet/Tag")
            pairs = [(tag.findtext("Key", ""), tag.findtext("Value", "")) for tag in tags]
            return urlencode(pairs, quote_via=quote)
    return ""


class ServerCopy:
    """A `Pending` copy within one account. Its result says whether the server would make it.

    The server empties the destination first, and may fail later, so this takes only a free name.
    """

    def __init__(self, requests: Requests, source: Object, name: str, condition: Condition) -> None:
        self._requests = requests
        self._source = source
        self._name = name
        self._condition = condition
        self._token = new_token()
        self._headers = self._chosen_headers()
        self._request = requests.start(self._send, work_seconds=source.length / _BYTES_PER_SECOND)

    def result(self) -> bool:
        headers: Mapping[str, str] | None
        try:
            headers = self._request.result().headers
        except TRANSIENT:
            raise
        except OpError:  # An upload can replace a blob, and will meet any real fault and name it.
            is_marked = self._condition is Expect.NOTHING
            if not is_marked or not (headers := own_write(self._requests, self._name, self._token)):
                return False
        if headers.get("x-ms-copy-status") != "success":
            copy_id = headers.get("x-ms-copy-id", "")
            try:
                self._wait_for(copy_id, headers)
            except BaseException:
                self._requests.clean_up(lambda *details: self._undo(copy_id, *details))
                raise
        return True

    def cancel(self) -> None:
        self._request.cancel()

    def _chosen_headers(self) -> dict[str, str]:
        # The server keeps the content's headers by itself, and the metadata unless any is given.
        kept = blobs.headers_for(self._source.attributes or NO_ATTRIBUTES)
        headers = {name: value for name, value in kept.items() if name == "x-ms-access-tier"}
        if self._condition is not Expect.ANYTHING or self._source.is_edited:
            headers |= {name: kept[name] for name in kept if name.startswith("x-ms-meta-")}
            headers[blobs.TOKEN_HEADER] = self._token
        if tags := tags_of(self._requests, self._source):
            headers[blobs.TAGS_HEADER] = tags
        return headers | {"x-ms-source-if-match": str(self._source.version), "If-None-Match": "*"}

    async def _send(self, client: Client, activity: Activity) -> Reply:
        url = client.account_of(self._source.name).url(self._source.name, {})
        headers = {**self._headers, "x-ms-copy-source": url}
        return await Call("CopyBlob", "PUT", self._name, headers=headers)(client, activity)

    def _wait_for(self, copy_id: str, headers: Mapping[str, str]) -> None:
        clock = self._requests.retrier.current().clock or default_slot.clock
        pause = _FIRST_POLL_NANOS
        # A copy may stand still in Azure's queue for long, so only Azure's verdict ends the wait.
        while headers.get("x-ms-copy-status") == "pending":
            clock.sleep_nanos(pause)
            pause = min(2 * pause, _LONGEST_POLL_NANOS)
            headers = self._requests.run(get_properties(self._name)).headers
            if headers.get("x-ms-copy-id") != copy_id:
                raise AbortedError("Another client replaced the object during the copy")
        if (status := headers.get("x-ms-copy-status")) != "success":
            why = headers.get("x-ms-copy-status-description", status)
            raise AbortedError(f"The server did not finish the copy ({why!r:.200})")

    async def _undo(self, copy_id: str, client: Client, activity: Activity) -> None:
        """Stop the copy, and delete the empty blob that it leaves, which would pass for a file."""
        query, action = {"comp": "copy", "copyid": copy_id}, {"x-ms-copy-action": "abort"}
        with contextlib.suppress(OSError):  # The copy may have ended already.
            await Call("AbortCopyBlob", "PUT", self._name, query, action)(client, activity)
        now = (await get_properties(self._name)(client, activity)).headers
        if now.get("x-ms-copy-id") == copy_id and now.get("x-ms-copy-status") != "success":
            unchanged = {"If-Match": blobs.etag_in(now)}
            await Call("DeleteBlob", "DELETE", self._name, headers=unchanged)(client, activity)
