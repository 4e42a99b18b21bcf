"""The folders of a bucket with a hierarchical namespace, which exist apart from any object.

They are directories even when empty, but a rename is still a copy and a deletion. A client's first
listing of a bucket asks whether it is hierarchical.
"""

from __future__ import annotations

import contextlib
from typing import Any

from tfenv.errors import AbortedError, NotFoundError, OpError, PermissionDeniedError
from tfenv.fs._clients.activity import Activity
from tfenv.fs._clients.gcs.calls import Call, path_of
from tfenv.fs._clients.gcs.resources import parsed, understanding
from tfenv.fs._objects.store import Object, marker
from tfenv.fs._retrier import TRANSIENT


async def has_folders(name: str, fs: Any, activity: Activity) -> bool:
    """Say whether the bucket of `name` is hierarchical. A client asks about each bucket once."""
    bucket, known = name.partition("/")[0], fs.tfenv_client.has_folders
    if bucket not in known:
        url = "/storage/v1" + path_of(bucket, "storageLayout")
        try:
            reply = await Call("buckets.getStorageLayout", bucket, "GET", url).send(fs, activity)
            layout = parsed(reply.content)
        except TRANSIENT:
            raise
        except OpError:  # An emulator lacks this call, and some credentials may not make it.
            layout = {}
        known[bucket] = bool(layout.get("hierarchicalNamespace", {}).get("enabled"))
    return bool(known[bucket])


async def folders_between(
    prefix: str, start: str, end: str, limit: int | None, fs: Any, activity: Activity
) -> list[Object]:
    """List the folders at or below `prefix`, from the key `start` to just before any key `end`."""
    bucket, _, key = prefix.partition("/")
    query = {"prefix": key, "startOffset": start or None, "endOffset": end or None}
    url, found, token = "/storage/v1" + path_of(bucket, "folders"), list[Object](), None
    with contextlib.suppress(PermissionDeniedError):
        while True:
            paging = {"pageSize": limit, "pageToken": token}
            call = Call("folders.list", prefix, "GET", url, query | paging)
            page = parsed((await call.send(fs, activity)).content)
            with understanding():
                found += [marker(f"{bucket}/{item['name']}") for item in page.get("items") or ()]
            if not (token := page.get("nextPageToken")) or (limit and found):
                break
    return found


async def delete_folder(name: str, fs: Any, activity: Activity) -> None:
    """Delete a folder if it is empty. One that is not stays, as it would in a flat bucket."""
    if name.endswith("/") and await has_folders(name, fs, activity):
        call = Call("folders.delete", name, "DELETE", "/storage/v1" + path_of(name, "folders"))
        with contextlib.suppress(AbortedError, NotFoundError):
            await call.send(fs, activity)
