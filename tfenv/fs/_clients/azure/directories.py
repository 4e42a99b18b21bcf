"""Listings, and the blobs that stand for directories.

The marker `d/` is stored as an empty blob `d` with the metadata `hdi_isfolder`. Hadoop and adlfs
read that as a directory, and with a hierarchical namespace it is one. A blob `d/` counts too.

An empty blob with `is_directory=true` is also a directory. Once a marked directory holds files,
adlfs's `ls(detail=True)` lists it twice. With a hierarchical namespace, a directory's blob is
deleted only after its contents.
"""

from __future__ import annotations

import contextlib

from tfenv.errors import (
    AbortedError,
    FailedPreconditionError,
    NotFoundError,
    OpError,
    PermissionDeniedError,
)
from tfenv.fs._clients.activity import Activity
from tfenv.fs._clients.azure.blobs import describe, headers_for, read_page
from tfenv.fs._clients.azure.calls import Call, get_properties
from tfenv.fs._clients.azure.client import Client
from tfenv.fs._clients.requests import Send
from tfenv.fs._objects.store import Attributes, Object, Page, marker

_BLOBS_PER_PAGE = 1000
_NEIGHBOURS = 32


def stem_of(directory: str) -> str | None:
    """Return the name less its final slash, if a blob of that name could stand for it."""
    stem = directory.removesuffix("/")
    return stem if stem != directory and "/" in stem and not stem.endswith("/") else None


def list_request(
    prefix: str, *, recursive: bool, limit: int | None, token: str | None = None
) -> Send[Page]:
    bucket, _, start = prefix.partition("/")
    query = {
        "restype": "container",
        "comp": "list",
        "include": "metadata",
        "maxresults": min(limit or _BLOBS_PER_PAGE, _BLOBS_PER_PAGE),
        "prefix": start,
        "delimiter": None if recursive else "/",
        "marker": token,
    }
    call = Call("ListBlobs", "GET", bucket, {name: each for name, each in query.items() if each})

    async def send(client: Client, activity: Activity) -> Page:
        try:
            return read_page(bucket, (await call(client, activity)).body)
        except NotADirectoryError:  # A hierarchical namespace will not list below a file.
            return Page([])

    return send


def probe_request(directory: str, stem: str) -> Send[Page]:
    """List one entry of a directory, which is its own marker even if that has no final slash.

    One listing of the names that begin with `stem` nearly always shows whether it exists.
    """

    async def send(client: Client, activity: Activity) -> Page:
        with contextlib.suppress(PermissionDeniedError):  # Its parent may be out of bounds.
            near = await list_request(stem, recursive=False, limit=_NEIGHBOURS)(client, activity)
            if any(found.name == directory for found in near.objects):
                return Page([marker(directory)])
            if near.token is None:
                return Page([])
        return await list_request(directory, recursive=False, limit=1)(client, activity)

    return send


def marker_request(stem: str) -> Send[Object | None]:
    """Describe the blob `stem` if it stands for a directory."""

    async def send(client: Client, activity: Activity) -> Object | None:
        try:
            found = [describe(stem, (await get_properties(stem)(client, activity)).headers)]
        except NotFoundError:
            return None
        except PermissionDeniedError:
            found = (await list_request(stem, recursive=True, limit=1)(client, activity)).objects
        return next((each for each in found if each.name == stem + "/"), None)

    return send


def create_request(directory: str, attributes: Attributes) -> Send[None]:
    """Make a directory's marker, without replacing a file of the same name."""
    flags = {"x-ms-blob-type": "BlockBlob", "x-ms-meta-hdi_isfolder": "true"}
    headers = headers_for(Attributes(metadata=attributes.metadata)) | flags

    async def send(client: Client, activity: Activity) -> None:
        if stem := stem_of(directory):
            with contextlib.suppress(AbortedError, FailedPreconditionError):
                only_new = {**headers, "If-None-Match": "*"}
                await Call("PutBlob", "PUT", stem, headers=only_new)(client, activity)
                return
            with contextlib.suppress(PermissionDeniedError):
                if await marker_request(stem)(client, activity):
                    return
        await Call("PutBlob", "PUT", directory, headers=headers)(client, activity)

    return send


def remove_request(directory: str) -> Send[None]:
    """Delete a directory's markers of both spellings, but never a file of the same name."""

    async def send(client: Client, activity: Activity) -> None:
        try:
            await Call("DeleteBlob", "DELETE", directory)(client, activity)
        except OpError as error:
            # A hierarchical namespace has no names that end in a slash.
            if not isinstance(error, NotFoundError) and error._reply.code != "InvalidUri":
                raise
        if (stem := stem_of(directory)) and (found := await marker_request(stem)(client, activity)):
            unchanged = {"If-Match": str(found.version)}
            with contextlib.suppress(AbortedError):  # The name is now another client's.
                await Call("DeleteBlob", "DELETE", stem, headers=unchanged)(client, activity)

    return send
