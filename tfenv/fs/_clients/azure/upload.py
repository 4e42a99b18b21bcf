"""Writing one blob: a single PUT, or blocks with a few in flight and then their list.

Azurite counts an abandoned upload's blocks as an existing blob, so there a small write in mode `x`
that follows one raises `AlreadyExistsError`.
"""

from __future__ import annotations

import base64
import collections
import contextlib
import os
from collections.abc import Mapping
from typing import NamedTuple

from tfenv.errors import (
    AbortedError,
    FailedPreconditionError,
    InvalidArgumentError,
    NotFoundError,
    OpError,
    OutOfRangeError,
    PermissionDeniedError,
)
from tfenv.fs._clients.activity import Activity
from tfenv.fs._clients.azure import blobs, directories
from tfenv.fs._clients.azure.calls import Call, Reply, get_properties
from tfenv.fs._clients.azure.client import Client
from tfenv.fs._clients.client import translating
from tfenv.fs._clients.cloud import Parts, expecting
from tfenv.fs._clients.requests import Request, Requests, Send
from tfenv.fs._interface import Progress
from tfenv.fs._objects.store import Attributes, Condition, Expect, Object, marker, unknown_outcome
from tfenv.fs._retrier import TRANSIENT

_FIRST_BLOCK_BYTES = 8 << 20
_BYTES_IN_FLIGHT = 32 << 20
_COPIED_BLOCK_BYTES = 64 << 20
_COPIES_IN_FLIGHT = 8
_COPY_RATE = 8 << 20  # The server is expected to copy at least this many bytes in a second.
_JOINED_BLOCKS_PER_SECOND = 1000
_USUAL_ID_BYTES = 32
# An ID ends with the block's number, in two bytes. The rest is random, to tell writers apart.
_SHORTEST_ID_BYTES = 10
# These limits are Azure's, and together they make its largest blob.
_LONGEST_ID_BYTES = 64
_MAX_BLOCK_BYTES = 4000 << 20
_MAX_BLOCKS = 50_000


def block_bytes(blocks_sent: int, first_bytes: int = _FIRST_BLOCK_BYTES) -> int:
    """Size a block of a stream of unknown length: they double after every 2,500."""
    return min(first_bytes << blocks_sent // 2500, _MAX_BLOCK_BYTES)


def new_token() -> str:
    return os.urandom(12).hex()


def own_write(requests: Requests, name: str, token: str) -> Mapping[str, str] | None:
    """Return the blob's headers if it is the one that was written with `token`."""
    with contextlib.suppress(NotFoundError, PermissionDeniedError):
        headers = requests.run(get_properties(name)).headers
        if headers.get(blobs.TOKEN_HEADER) == token:
            return headers
    return None


class _Block(NamedTuple):
    id: str
    length: int


class BlockUpload:
    """An `Upload`. `tags` may be set before the commit.

    A blob has one pool of uncommitted blocks, which all its writers share and any commit empties.
    Each upload's IDs are its own, so a writer whose blocks were discarded fails at its commit.
    """

    def __init__(
        self, requests: Requests, name: str, condition: Condition, attributes: Attributes
    ) -> None:
        self._requests = requests
        self.name = name
        self._condition = condition
        self._attributes = attributes
        self._scope = blobs.scope_headers(attributes, name)
        self.tags = ""
        with translating(requests.classify):
            client: Client = requests.client.get()
        self._first_block_bytes = client.block_bytes or _FIRST_BLOCK_BYTES
        self._blocks_in_flight = client.blocks_in_flight
        self._parts = Parts()
        self._copied = 0
        self._kept: list[_Block] = []
        self._sent: list[str] = []
        self._in_flight: collections.deque[Request[str]] = collections.deque()
        self._id_start = os.urandom(_LONGEST_ID_BYTES)
        self._id_bytes = _USUAL_ID_BYTES

    def keep_blocks(self, base: Object) -> bool:
        """Begin with the blocks of the very version that this will replace, if that is possible."""
        if base == self._condition and blobs.OTHER_KIND in self._attributes.extras:
            raise FailedPreconditionError(
                "This is an append blob or a page blob, which appending here would turn into a"
                " block blob that its other writers could not use"
            )
        if base != self._condition or base.length <= self._first_block_bytes:
            return False
        try:
            reply = self._requests.run(self._block_list("committed"))
        except (FailedPreconditionError, NotFoundError, PermissionDeniedError):
            return False
        blocks = _blocks_in(reply)
        # A blob from one PUT has no blocks, and one from many appends is better written afresh.
        is_usable = (
            blobs.etag_in(reply.headers) == base.version
            and sum(block.length for block in blocks) == base.length
            and len(blocks) <= _MAX_BLOCKS // 2
            and self._match_ids(blocks)
        )
        self._kept = blocks if is_usable else []
        return is_usable

    def copy_blocks(self, source: Object, progress: Progress) -> bool:
        """Begin with a large blob's bytes, which the server copies. Return False if it will not."""
        if source.length <= self._first_block_bytes:
            return False
        size = max(_COPIED_BLOCK_BYTES, -(-source.length // (_MAX_BLOCKS // 2)))
        spans = [range(at, min(at + size, source.length)) for at in range(0, source.length, size)]
        for number, span in enumerate(spans):
            send = self._block_request(number, (source, span))
            self._in_flight.append(self._requests.start(send, work_seconds=len(span) / _COPY_RATE))
            try:  # The first block goes alone, to learn whether the server makes such copies.
                self._wait_until(_COPIES_IN_FLIGHT if 0 < number < len(spans) - 1 else 0)
            except TRANSIENT:
                raise
            except OpError:  # The way through the client will meet any real fault, and name it.
                self.abort()
                self._sent = []
                return False
            progress(spans[len(self._sent) - 1].stop, source.length)
        self._copied = source.length
        return True

    def write(self, data: bytes | memoryview) -> None:
        rest = memoryview(data)
        while rest := self._parts.fill(rest, self._next_block_bytes()):
            self._start_block(self._parts.take())

    def commit(self) -> Object:
        length = self._copied + self._parts.length + sum(block.length for block in self._kept)
        if self.name.endswith("/") and not length:
            self._requests.run(directories.create_request(self.name, self._attributes))
            return marker(self.name)
        token = new_token()
        seconds = (len(self._kept) + self._blocks_sent) / _JOINED_BLOCKS_PER_SECOND
        request = self._requests.start(self._publication(token), work_seconds=seconds)
        headers: Mapping[str, str] | None
        try:
            headers = request.result().headers
        except (AbortedError, NotFoundError) as error:
            # Even a first attempt may be a repeat: aiohttp resends on a dropped connection.
            if (headers := own_write(self._requests, self.name, token)) is None:
                with expecting(self._condition, may_have_landed=request.may_have_landed):
                    if error._reply.code != "InvalidBlockList":
                        raise
                if request.may_have_landed:
                    raise unknown_outcome() from error
                reason = "Another client wrote the object during the upload; write it again"
                raise AbortedError(reason) from error
        return Object(self.name, length, 0, blobs.etag_in(headers))

    def abort(self) -> None:
        # Azure drops uncommitted blocks after a week. Doing that now would drop a rival's too.
        while self._in_flight:
            self._in_flight.pop().cancel()
        self._parts.take()

    @property
    def _blocks_sent(self) -> int:
        return len(self._sent) + len(self._in_flight)

    def _next_block_bytes(self) -> int:
        return block_bytes(self._blocks_sent, self._first_block_bytes)

    def _publication(self, token: str) -> Call:
        """Send any blocks that are left, and build the request that publishes the blob."""
        headers = blobs.headers_for(self._attributes) | blobs.condition_headers(self._condition)
        headers |= self._scope
        if self.tags:
            headers[blobs.TAGS_HEADER] = self.tags
        has_blocks, last = bool(self._kept or self._blocks_sent), self._parts.take()
        if has_blocks or self._condition is not Expect.ANYTHING:
            headers[blobs.TOKEN_HEADER] = token
        if not has_blocks:
            headers["x-ms-blob-type"] = "BlockBlob"
            return Call("PutBlob", "PUT", self.name, {}, headers, last)
        if last:
            self._start_block(last)
        self._wait_until(0)
        items = [f"<Committed>{block.id}</Committed>" for block in self._kept]
        items += [f"<Uncommitted>{each}</Uncommitted>" for each in self._sent]
        xml = f'<?xml version="1.0" encoding="utf-8"?><BlockList>{"".join(items)}</BlockList>'
        return Call("PutBlockList", "PUT", self.name, {"comp": "blocklist"}, headers, xml.encode())

    def _start_block(self, data: bytes) -> None:
        if len(self._kept) + self._blocks_sent == _MAX_BLOCKS:
            raise OutOfRangeError(
                f"A blob may have at most {_MAX_BLOCKS:,} blocks;"
                " the storage option blocksize makes them larger, up to 4,000 MiB"
            )
        self._wait_until((self._blocks_in_flight or max(_BYTES_IN_FLIGHT // len(data), 1)) - 1)
        self._in_flight.append(self._requests.start(self._block_request(self._blocks_sent, data)))

    def _block_request(self, number: int, data: bytes | tuple[Object, range]) -> Send[str]:
        async def put(client: Client, activity: Activity) -> str:
            raw_id = self._id_start[: self._id_bytes - 2] + number.to_bytes(2)
            query = {"comp": "block", "blockid": base64.b64encode(raw_id).decode()}
            if isinstance(data, bytes):
                call = Call("PutBlock", "PUT", self.name, query, self._scope, data)
            else:
                source, span = data
                headers = await client.account_of(source.name).as_source(source.name)
                headers["x-ms-source-range"] = f"bytes={span[0]}-{span[-1]}"
                headers["x-ms-source-if-match"] = str(source.version)
                call = Call("PutBlockFromURL", "PUT", self.name, query, headers | self._scope)
            await call(client, activity)
            return query["blockid"]

        async def send(client: Client, activity: Activity) -> str:
            try:
                return await put(client, activity)
            except InvalidArgumentError as error:
                if error._reply.code != "InvalidBlobOrBlock":
                    raise
            with contextlib.suppress(NotFoundError, PermissionDeniedError):
                if self._match_ids(_blocks_in(await self._block_list("all")(client, activity))):
                    return await put(client, activity)
            raise FailedPreconditionError(
                "The blob has another client's blocks, whose kind of ID cannot be matched;"
                " writing an empty file there discards them"
            )

        return send

    def _match_ids(self, blocks: list[_Block]) -> bool:
        """Use IDs as long as those that the blob has, since Azure allows only one length."""
        id_bytes = len(base64.b64decode(blocks[-1].id)) if blocks else self._id_bytes
        if id_bytes < _SHORTEST_ID_BYTES:
            return False
        self._id_bytes = id_bytes
        return True

    def _block_list(self, kind: str) -> Call:
        return Call("GetBlockList", "GET", self.name, {"comp": "blocklist", "blocklisttype": kind})

    def _wait_until(self, in_flight: int) -> None:
        while len(self._in_flight) > in_flight:
            self._sent.append(self._in_flight.popleft().result())


def _blocks_in(reply: Reply) -> list[_Block]:
    """Read a block list, with any uncommitted blocks last."""
    root = blobs.parsed(reply.body, "BlockList")
    return [
        _Block(block.findtext("Name", ""), int(block.findtext("Size") or 0))
        for kind in ("CommittedBlocks", "UncommittedBlocks")
        for block in root.iterfind(f"{kind}/Block")
    ]
