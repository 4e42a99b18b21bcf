"""Reading a long range of one S3 object, in parts side by side."""

from __future__ import annotations

import contextlib
import functools
import io
import itertools
from typing import Any

from tfenv.fs._clients.activity import Activity
from tfenv.fs._clients.cloud import expecting, wrong_length
from tfenv.fs._clients.requests import Request, Requests
from tfenv.fs._clients.s3.calls import address, call
from tfenv.fs._objects.pending import results
from tfenv.fs._objects.store import Object
from tfenv.fs._ops.copies import CHUNK_BYTES

_PARTS_AT_ONCE = 16


def range_of(found: Object, start: int, end: int) -> dict[str, Any]:
    return {**address(found.name), "Range": f"bytes={start}-{end - 1}", "IfMatch": found.version}


class Download:
    """Each part goes straight to its place, so the parts under way take no memory of their own."""

    def __init__(self, requests: Requests, found: Object, start: int, end: int) -> None:
        self._requests, self._found, self._start, self._end = requests, found, start, end
        self._whole = io.BytesIO(bytes(end - start))
        self._offsets = iter(range(start, end, CHUNK_BYTES))
        self._begun: list[Request[None]] = []

    async def begin_with(self, body: Any, activity: Activity) -> None:
        """Take the first part from a reply that is on its way, while the next are asked for."""
        first = next(self._offsets)
        self._begun += map(self._start_part, itertools.islice(self._offsets, _PARTS_AT_ONCE - 1))
        await self._receive(body, first, activity)

    def result(self) -> bytes:
        parts = itertools.chain(self._begun, map(self._start_part, self._offsets))
        with expecting(self._found):
            list(results(parts, _PARTS_AT_ONCE))
        return self._whole.getvalue()

    def close(self) -> None:
        """Cancel the parts that `begin_with` has asked for. Any thread may call this."""
        begun, self._begun = self._begun, []
        for part in begun:
            part.cancel()

    def _start_part(self, first: int) -> Request[None]:
        return self._requests.start(functools.partial(self._send, first))

    async def _send(self, first: int, fs: Any, activity: Activity) -> None:
        last = min(first + CHUNK_BYTES, self._end)
        reply = await call(fs, activity, "get_object", **range_of(self._found, first, last))
        with contextlib.closing(reply["Body"]) as body:
            await self._receive(body, first, activity)
            if more := await body.read(CHUNK_BYTES):
                raise wrong_length(last - first + len(more), last - first)

    async def _receive(self, body: Any, first: int, activity: Activity) -> None:
        at, last = first, min(first + CHUNK_BYTES, self._end)
        while at < last and (piece := await body.read(last - at)):
            self._whole.seek(at - self._start)
            at += self._whole.write(piece)
            activity.note(len(piece))
        if at < last:
            raise wrong_length(at - first, last - first)
