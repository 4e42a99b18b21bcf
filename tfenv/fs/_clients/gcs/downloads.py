"""Reading an object's bytes, as they are stored."""

from __future__ import annotations

import asyncio
import gzip
from typing import Any

import aiohttp

from tfenv.errors import DataLossError
from tfenv.fs._clients.activity import Activity, receive
from tfenv.fs._clients.cloud import Part, bytes_to_take
from tfenv.fs._clients.gcs.calls import Call, path_of
from tfenv.fs._clients.gcs.checksums import ReadCheck
from tfenv.fs._clients.gcs.resources import Version, understanding
from tfenv.fs._clients.requests import Send
from tfenv.fs._objects.store import Object

_PARTIAL = 206


def _download(name: str, generation: str | None, headers: dict[str, str]) -> Call:
    query = {"alt": "media", "generation": generation}
    return Call("download", name, "GET", "/download/storage/v1" + path_of(name), query, headers)


def range_request(found: Object, start: int, end: int) -> Send[bytes]:
    call = _download(found.name, str(found.version), {"Range": f"bytes={start}-{end - 1}"})

    async def send(fs: Any, activity: Activity) -> bytes:
        async with call.open(fs, activity) as response:
            content = await _stored_bytes(response, activity)
        # GCS answers with the whole of some gzip-encoded objects, whatever the range.
        is_whole = response.status != _PARTIAL and len(content) == found.length
        return content[start:end] if is_whole else content

    return send


def part_request(name: str, span: str) -> Send[Part]:
    async def send(fs: Any, activity: Activity) -> Part:
        async with _download(name, None, {"Range": span}).open(fs, activity) as response:
            return response.headers.get("Content-Range"), await _stored_bytes(response, activity)

    return send


def whole_request(name: str, *, splits: bool) -> Send[tuple[Object, bytes]]:
    async def send(fs: Any, activity: Activity) -> tuple[Object, bytes]:
        async with _download(name, None, {}).open(fs, activity) as response:
            headers, length = response.headers, response.content_length or 0
            generation = headers.get("X-Goog-Generation", "")
            can_split = bool(generation) and "Content-Encoding" not in headers
            wanted = bytes_to_take(length, splits=splits and can_split)
            if wanted < length:
                content = await receive(response.content.read, activity, wanted)
            else:
                content = await _stored_bytes(response, activity)
                length = len(content)
        check, consistency = None, fs.tfenv_client.settings.consistency
        if consistency != "none":
            with understanding():
                stored = int(headers.get("X-Goog-Stored-Content-Length", length))
            if stored != length:
                raise DataLossError(f"The server sent {length} bytes of an object of {stored}")
            check = ReadCheck(consistency, length, _checksums(response))
            await asyncio.to_thread(check.add, 0, content)
        return Object(name, length, 0, Version(generation, check)), content

    return send


async def _stored_bytes(response: aiohttp.ClientResponse, activity: Activity) -> bytes:
    content = await receive(response.content.read, activity)
    sent, stored = map(response.headers.get, ("Content-Encoding", "X-Goog-Stored-Content-Encoding"))
    if (sent, stored) == ("gzip", "identity"):  # It was compressed only for the journey.
        return await asyncio.to_thread(gzip.decompress, content)
    return content


def _checksums(response: aiohttp.ClientResponse) -> dict[str, str]:
    listed = ",".join(response.headers.getall("X-Goog-Hash", ())).split(",")
    return {kind: value for kind, _, value in (each.strip().partition("=") for each in listed)}
