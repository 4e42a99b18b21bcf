"""Moving: a rename where that works, and otherwise a copy and then a deletion."""

from __future__ import annotations

import contextlib
import errno
import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

from tfenv.errors import (
    FailedPreconditionError,
    InvalidArgumentError,
    OpError,
    from_errno,
)
from tfenv.fs import _paths
from tfenv.fs._interface import Progress
from tfenv.fs._objects.names import ancestors
from tfenv.fs._ops import held_trees, times, trees
from tfenv.fs._ops.checksums import Checksum
from tfenv.fs._transfer import disks, files, removal
from tfenv.fs._transfer.bits import carry_anew, changed_bits
from tfenv.fs._transfer.engine import Copy, Tools
from tfenv.fs._transfer.failures import error_of
from tfenv.fs._transfer.plans import Item, Pair
from tfenv.fs._transfer.removal import Carried


class Move(Copy):
    """Moves pairs. What has to be copied is deleted only once all of its pair is durable.

    With `merges`, a tree may go into a directory that holds something. `unfinished` has the trees
    whose copy has begun, and of which nothing has been deleted.
    """

    only_copies = False

    def __init__(self, tools: Tools, *, merges: bool = False, **details: Any) -> None:
        super().__init__(tools, **details)
        self._merges = merges
        self._mover = disks.Mover()
        self._carried: list[Carried] = []
        self._arrived: list[Item] = []
        self._merged: set[Pair] = set()
        self.unfinished: set[Pair] = set()

    def run(self, pairs: Sequence[Pair]) -> None:
        if left := [pair for pair in pairs if self._needs_items(pair)]:
            self._carry_pairs(left)
        if not self._failures.is_server_lost:
            self._delete_sources()
        self._failures.raise_first()

    def _needs_items(self, pair: Pair) -> bool:
        """Rename a whole tree if that can be done, and refuse a pair that cannot be moved."""
        fs, top, dst = pair.src_fs, pair.src, pair.destination
        try:
            if fs is not pair.dst_fs and fs.describe(top).is_read_only:
                raise from_errno(errno.EROFS, top)
            if not pair.is_tree:
                return True
            if fs.is_root(top) or _paths.split(top)[1] in (".", ".."):
                reason = "Refusing to move a root, a bucket, or a path that ends in . or .."
                raise InvalidArgumentError(reason, filename=top)
            if self._merges and not pair.dst_fs.capabilities.is_store:
                trees.create_dirs(pair.dst_fs, _paths.parent(dst))
            is_filled = trees.is_directory(pair.dst_fs, dst) and pair.dst_fs.list_dir(dst)
            if not (is_filled and self._merges) and _is_renamed(pair, top, dst):
                return False
            if is_filled and not self._merges:
                raise from_errno(errno.ENOTEMPTY, dst)
            self.unfinished.add(pair)
            if is_filled:
                self._merged.add(pair)
        except OpError as error:
            self._fail_pair(pair, error)
            return False
        return True

    def _keeps_links(self, pair: Pair) -> bool:
        return pair.src_fs is pair.dst_fs or _is_on_disks(pair)

    def _finish(self, item: Item, number: int, error: OpError | None) -> None:
        if not error:
            self._arrived.append(item)
        super()._finish(item, number, error)

    def _carry(self, item: Item, is_checked: bool, progress: Progress) -> None:
        fs, src, dst = item.pair.src_fs, item.entry.path, item.destination
        if _is_renamed(item.pair, src, dst):
            return
        if not item.pair.is_tree or item.pair in self._merged:
            removal.refuse_same_file(fs, src, item.target.fs, dst)
        link, info, tells = fs.read_link(src) if item.entry.is_link else None, None, True
        content = None
        if item.entry.kind == "link":
            self._copy_link(item, keeps_all=True)
        else:
            info = fs.file_info(src)
            tells = info.version is not None or times.is_settled(
                info.mtime_nsec, self._how.now_nanos()
            )
            if info.version and not link and disks.may_hide_stores(fs, src):
                content = Checksum.of(fs, src)
            if _is_on_disks(item.pair):
                self._mover.copy(src, dst, info.version, progress)
            else:
                if not is_checked:
                    item.target.refuse_link(item.name)
                fs.permissions(src)  # This refuses a pipe or a device.
                is_disk = not item.target.fs.capabilities.is_store
                how = self._how_for(item, is_checked)._replace(is_move=True, keeps_time=is_disk)
                if is_disk and not is_checked and _needs_a_new_file(item):
                    carry_anew(item, how, progress)
                else:
                    files.carry(fs, src, item.target.fs, dst, how, progress)
        self._carried.append(Carried(item, link or info, tells, content))

    def _delete_sources(self) -> None:
        carried = [each for each in self._carried if each.item.pair not in self.failed_pairs]
        arrived = [item for item in self._arrived if item.pair not in self.failed_pairs]
        directories = _directories(arrived)
        for (pair, old), new in directories.items():
            if _is_on_disks(pair) and pair.is_tree and pair not in self._merged:
                with disks.translating(old):
                    disks.keep_all(old, new, os.stat(old))
        copied = [each.item for each in carried]
        copied += [
            item
            for item in arrived
            if item.entry.kind == "directory" and item.pair not in self._merged
        ]
        for fs in {item.target.fs for item in copied}:
            removal.sync_names(fs, (item.destination for item in copied if item.target.fs is fs))
        self.unfinished &= self.failed_pairs
        with self._tools.new_batch() as batch:
            for each in carried:
                if self._failures.is_server_lost:
                    return
                pair = each.item.pair
                delete = functools.partial(_in_its_tree, pair, removal.delete_carried, each)
                batch.start(delete, functools.partial(self._note_deletion, pair))
        # A tree that has moved up into its own parent may have filled its old directories again.
        filled = {each for item in arrived for each in ancestors(item.destination + "/.")}
        for pair, old in directories:
            if pair not in self.failed_pairs and old.rstrip("/") not in filled:
                self._note_deletion(pair, _in_its_tree(pair, self._remove_directory, pair, old))

    def _note_deletion(self, pair: Pair, error: OpError | None) -> None:
        if error:
            self.failed_pairs.add(pair)
        self._failures.add(error)

    def _remove_directory(self, pair: Pair, path: str) -> None:
        if pair.is_tree and path in self._sources[pair].markers:
            pair.src_fs.delete_file(path)
        # A directory that is named by itself may hold more than was to be moved.
        with contextlib.suppress(*[FailedPreconditionError] * (not pair.is_tree)):
            trees.delete_emptied(pair.src_fs, path)


def _in_its_tree(pair: Pair, delete: Callable[..., None], *args: object) -> OpError | None:
    # The top may become a link too, so the hold begins above it.
    with held_trees.holding(os.path.dirname(pair.src.rstrip("/"))):
        return error_of(delete, *args)


def _needs_a_new_file(item: Item) -> bool:
    """Say whether a write in the usual way would go through a link, or keep other bits."""
    return item.target.fs.read_link(item.destination) is not None or changed_bits(item) is not None


def _is_on_disks(pair: Pair) -> bool:
    return disks.is_real(pair.src_fs) and disks.is_real(pair.dst_fs)


def _is_renamed(pair: Pair, src: str, dst: str) -> bool:
    if pair.src_fs is not pair.dst_fs:
        return False
    try:
        pair.src_fs.rename_file(src, dst, overwrite=True)
    except OpError as error:
        if error.errno != errno.EXDEV:
            raise
        return False
    return True


def _directories(items: list[Item]) -> dict[tuple[Pair, str], str]:
    """Map each directory that these items came from to its new path, the deepest first."""
    found = {}
    for item in items:
        pair, name = item.pair, item.entry.name
        if pair.is_tree:
            for each in ["", *ancestors(name + "/." * (item.entry.kind == "directory"))]:
                old = _paths.join(pair.src, each) if each else pair.src
                found[pair, old] = item.target.path_of(each)
        elif item.entry.kind == "directory":
            found[pair, pair.src] = item.destination
    return dict(sorted(found.items(), key=lambda each: each[0][1], reverse=True))
