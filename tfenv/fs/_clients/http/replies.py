"""A successful reply: what its headers say of the resource, and the ways to take its body."""

from __future__ import annotations

import re
import sys
from typing import IO, NamedTuple

import aiohttp

from tfenv.clock import NANOS_PER_SECOND
from tfenv.errors import UnavailableError
from tfenv.fs._clients.activity import Activity, receive, receive_into
from tfenv.fs._clients.client import nanos_of_date

_PARTIAL = 206
_CONTENT_RANGE = re.compile(r"(?ai)(?:bytes)?[ =]*(\d{1,20})-\d+/(?:(\d{1,20})|\*)")
_SKIP_BYTES = 1 << 20


class Resource(NamedTuple):
    """What one reply says of a file or an index. What it leaves out is None."""

    length: int | None
    mtime_nsec: int | None
    etag: str | None
    content_type: str | None
    encoding: str
    is_directory: bool

    @property
    def version(self) -> str | None:
        """The ETag, unless it may stay the same when the content changes."""
        if not self.etag or self.etag.startswith("W/") or self.is_directory:
            return None
        if self.mtime_nsec is not None:
            # nginx, among others, makes its tag of the size and the time in whole seconds.
            seconds = self.mtime_nsec // NANOS_PER_SECOND
            times = {f"{seconds * 1000**unit:{base}}" for unit in range(4) for base in "dx"}
            if times.intersection(re.findall("[0-9a-z]+", self.etag.lower())):
                return None
        return self.etag

    def matches(self, later: Resource) -> bool:
        """Say whether a later reply is of the same content, by all that both replies tell."""
        if self.encoding != later.encoding:
            return False
        if None not in (self.length, later.length) and self.length != later.length:
            return False
        if self.version and later.version:
            return self.version == later.version
        mine, theirs = self._validators(), later._validators()
        shared = mine.keys() & theirs.keys()
        return all(mine[name] == theirs[name] for name in shared) if shared else not mine

    def _validators(self) -> dict[str, object]:
        # A cache may pass a strong tag on as a weak one.
        found = {"tag": self.etag and self.etag.removeprefix("W/"), "time": self.mtime_nsec}
        return {name: value for name, value in found.items() if value is not None}


class Reply:
    """`start` is where in the resource the body begins. Its methods run on the event loop."""

    def __init__(
        self, response: aiohttp.ClientResponse, activity: Activity, *, decodes: bool
    ) -> None:
        self._read = response.content.read
        self._activity = activity
        headers = response.headers
        self.url = response.url
        self.is_partial = response.status == _PARTIAL
        self.offers_ranges = self.is_partial or headers.get("Accept-Ranges", "").lower() == "bytes"
        self.start, length = 0, response.content_length
        if self.is_partial:
            if not (span := _CONTENT_RANGE.fullmatch(headers.get("Content-Range", ""))):
                raise UnavailableError("The server sent a part of the file, and did not say which")
            self.start, length = int(span[1]), int(span[2]) if span[2] else None
        encoding = headers.get("Content-Encoding", "").lower() or "identity"
        self.needs_decoding = decodes and encoding != "identity"
        self.resource = Resource(
            length=None if self.needs_decoding else length,
            mtime_nsec=nanos_of_date(headers.get("Last-Modified", "")),
            etag=headers.get("ETag") or None,
            content_type=headers.get("Content-Type") or None,
            encoding=encoding,
            is_directory=self.url.path.endswith("/") and response.content_type == "text/html",
        )

    async def read(self, at_most: int = sys.maxsize) -> bytes:
        return await receive(self._read, self._activity, at_most)

    async def skip(self, at_most: int = sys.maxsize) -> int:
        """Drop bytes of the body, and return how many there were."""
        count = 0
        while piece := await self.read(min(_SKIP_BYTES, at_most - count)):
            count += len(piece)
        return count

    async def save(self, file: IO[bytes]) -> int:
        """Write the body to an empty file, and return its length."""
        await receive_into(file, self._read, self._activity)
        return file.tell()
