"""Looking at one web file, and reading it by ranges or from a local copy.

A reader first requests the file's first byte, and then the ranges that are read. If the server

- sends less or more of a range than was requested, it takes what it needs, and requests the rest;
- answers a range request with the whole file, it skips to the range, and keeps a local copy once
  the skipped bytes add up to more than the file's size;
- shows no support for ranges at the start, or states no length, it downloads a local copy;
- decompresses a stored file because no compression in transit was asked for, it gives the
  decompressed bytes.
"""

from __future__ import annotations

import errno
import functools
import mmap
import tempfile
from collections.abc import Awaitable, Callable
from typing import TypeVar

from tfenv.errors import AbortedError, UnavailableError, from_errno
from tfenv.fs._clients.http.calls import get
from tfenv.fs._clients.http.replies import Reply, Resource
from tfenv.fs._clients.requests import Requests

T = TypeVar("T")

_NO_SUCH_RANGE = 416
_COPY_IN_MEMORY_BYTES = 1 << 20
_Copy = bytes | mmap.mmap


def _probe(requests: Requests, url: str, use: Callable[[Reply], Awaitable[T | None]]) -> T:
    """Ask for the first byte, and then for the whole file if there is none or `use` gives None.

    This is a GET, since signed addresses refuse HEAD, and HEAD cannot show whether ranges work.
    """

    async def use_first_byte(reply: Reply) -> T | None:
        if reply.is_partial:
            await reply.skip(2)  # Only a connection whose reply was read to its end is used again.
        # A reply to a range is never decoded, so it cannot stand for a file that has to be.
        return None if reply.needs_decoding else await use(reply)

    async def use_whole(reply: Reply) -> T:
        if (result := await use(reply)) is None:
            raise UnavailableError("The server sent a part of the file in place of the whole")
        return result

    try:
        if (result := get(requests, url, use_first_byte, span=range(1))) is not None:
            return result
    except AbortedError as error:
        if error._reply.status != _NO_SUCH_RANGE:
            raise
    return get(requests, url, use_whole)


def look_up(requests: Requests, url: str) -> Resource:
    """Describe a resource. A file whose length the server does not state is read to count it."""

    async def measure(reply: Reply) -> Resource | None:
        if reply.resource.length is not None or reply.resource.is_directory:
            return reply.resource
        return None if reply.is_partial else reply.resource._replace(length=await reply.skip())

    return _probe(requests, url, measure)


def read_whole(requests: Requests, url: str) -> bytes | None:
    """Return a file, or None if the server insists on sending it in parts."""

    async def take(reply: Reply) -> bytes | None:
        _refuse_directory(reply)
        return None if reply.is_partial else await reply.read()

    return get(requests, url, take)


def _refuse_directory(reply: Reply) -> None:
    if reply.resource.is_directory:
        raise from_errno(errno.EISDIR)


class WebReader:
    """Reads by ranges, and checks that each reply is of the version that was opened.

    A server may answer any range with the whole file. From one that makes a habit of it, the
    reader takes one local copy.
    """

    def __init__(self, requests: Requests, url: str) -> None:
        self._requests = requests
        self._url = url
        self._copy: _Copy | None = None
        self._wasted_bytes = 0
        self._resource = resource = _probe(requests, url, self._open)
        self.pinned_version = resource.version or resource

    async def _open(self, reply: Reply) -> Resource | None:
        _refuse_directory(reply)
        if reply.offers_ranges and reply.resource.length is not None:
            return reply.resource
        if reply.is_partial:
            return None
        self._copy, resource = await _download(reply)
        return resource

    def read(self, offset: int, n: int) -> bytes:
        end, pieces = min(offset + n, self.size()), []
        while offset < end:
            if self._copy is not None:
                pieces.append(self._copy[offset:end])
                break
            span = range(offset, end)
            take = functools.partial(self._take, span)
            pieces.append(get(self._requests, self._url, take, span=span))
            offset += len(pieces[-1])
        return b"".join(pieces)

    async def _take(self, span: range, reply: Reply) -> bytes:
        """Return as much of `span` as the reply holds, or nothing after making a local copy."""
        self._check_version(reply.resource)
        if not reply.is_partial:
            self._wasted_bytes += span.start
            # Skipping has cost more than a copy would, or only counting can confirm the length.
            if self._wasted_bytes > self.size() or reply.resource.length is None:
                await self._keep_copy(reply)
                return b""
        if reply.start <= span.start:
            await reply.skip(span.start - reply.start)
            if piece := await reply.read(len(span)):
                return piece
        raise UnavailableError(f"The server's reply lacks byte {span.start}, which was asked for")

    async def _keep_copy(self, reply: Reply) -> None:
        copy, resource = await _download(reply)
        self._check_version(resource)
        self._copy = copy

    def _check_version(self, later: Resource) -> None:
        if not self._resource.matches(later):
            raise AbortedError("The file has changed on the server")

    def size(self) -> int:
        return self._resource.length or 0

    def close(self) -> None:
        self._copy = None


async def _download(reply: Reply) -> tuple[_Copy, Resource]:
    """Keep a large copy mapped, since threads and forked children would share a file's position."""
    with tempfile.SpooledTemporaryFile(_COPY_IN_MEMORY_BYTES) as file:
        length = await reply.save(file)
        resource = reply.resource._replace(length=length)
        file.seek(0)
        if length <= _COPY_IN_MEMORY_BYTES:
            return file.read(), resource
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), resource
