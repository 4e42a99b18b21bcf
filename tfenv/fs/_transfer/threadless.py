"""Copying a small file between a disk and a store with no thread of its own, which is dear."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, cast

from tfenv.fs._interface import FileSystem
from tfenv.fs._objects import ObjectFileSystem
from tfenv.fs._ops import copies
from tfenv.fs._ops.batches import Begun
from tfenv.fs._transfer import disks, files
from tfenv.fs._transfer.plans import Item, Pair

# This takes whether the item's name has been checked, and may decline with None.
Begin = Callable[[Item, bool, files.How], Begun[None] | None]


def way_for(pair: Pair) -> Begin | None:
    if _sends_ahead(pair.dst_fs) and disks.is_a_disk(pair.src_fs, pair.src):
        return _begin_upload
    if _sends_ahead(pair.src_fs) and disks.is_a_disk(pair.dst_fs, pair.dst):
        return _begin_download
    return None


def _sends_ahead(fs: FileSystem) -> bool:
    return type(fs) is ObjectFileSystem and fs.store.sends_ahead


def _begin_upload(item: Item, is_checked: bool, how: files.How) -> Begun[None] | None:
    if not is_checked:  # The write would first wait for the store's checks.
        return None
    pair = item.pair
    writer: Any = files.filled(pair.src_fs, item.entry.path, pair.dst_fs, item.destination, how)[0]
    if writer.tell() > copies.SMALL_BYTES:  # It has grown, and parts must not be left unwatched.
        writer.abort()
        return None
    return Begun(writer.begin_close(), writer.close)


def _begin_download(item: Item, is_checked: bool, how: files.How) -> Begun[None] | None:
    src_fs, src = cast(ObjectFileSystem, item.pair.src_fs), item.entry.path
    if src.endswith("/"):
        return None
    if not is_checked:
        item.target.refuse_link(item.name)
    request, open_read = src_fs.begin_open(src)

    def finish() -> None:
        dst_fs, reader = item.pair.dst_fs, open_read()
        writer, _ = files.filled(src_fs, src, dst_fs, item.destination, how, reader=reader)
        with copies.completing(writer):
            pass

    return Begun(request, finish)
