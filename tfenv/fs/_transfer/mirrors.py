"""Copying only what differs: an update, which spares later edits, and a mirror."""

from __future__ import annotations

import errno
import functools
import os
from collections.abc import Iterable
from typing import Any, NamedTuple, final

from tfenv.errors import (
    AbortedError,
    FailedPreconditionError,
    InvalidArgumentError,
    OpError,
    from_errno,
    redact,
)
from tfenv.fs import _paths
from tfenv.fs._forwarding import backend_of
from tfenv.fs._interface import Progress
from tfenv.fs._objects.names import ancestors
from tfenv.fs._ops import held_trees, trees
from tfenv.fs._ops.atomic import keep_time
from tfenv.fs._ops.batches import Batch, map_side_by_side
from tfenv.fs._ops.copies import SMALL_BYTES
from tfenv.fs._ops.patterns import name_matcher
from tfenv.fs._transfer import disks, files, plans, sameness
from tfenv.fs._transfer.bits import Bits, carry_anew, changed_bits, has_other_names
from tfenv.fs._transfer.engine import Copy, Tools
from tfenv.fs._transfer.plans import Item, Pair
from tfenv.fs._transfer.removal import is_one_directory
from tfenv.fs._transfer.sameness import Side
from tfenv.fs._transfer.sources import Entry, Source, entry_at
from tfenv.fs._transfer.targets import Target

_IN_THE_WAY = (errno.EISDIR, errno.ENOTDIR, errno.ELOOP)


@final
class MirrorResult(NamedTuple):
    """What `Env.mirror_tree` did, or in a dry run would do.

    Attributes:
        copied: The files and links that it copied, as sorted relative paths.
        deleted: Those that it deleted, likewise.
    """

    copied: list[str]
    deleted: list[str]


MirrorResult.__module__ = "tfenv.fs"


class Update(Copy):
    """Skips what is the same, and keeps a destination that was changed later than its source."""

    keeps_time = True
    only_copies = False
    _spares_later = True

    def _copy(self, item: Item, is_checked: bool, progress: Progress) -> None:
        is_new = is_checked and not item.target.fs.capabilities.is_store
        if is_new or self._differs(item):
            self._replace(item, is_checked, progress)

    def _replace(self, item: Item, is_checked: bool, progress: Progress) -> None:
        super()._copy(item, is_checked, progress)

    def _differs(self, item: Item) -> bool:
        fs, path = item.target.fs, item.destination
        if item.entry.kind == "link":
            if not (
                disks.is_real(fs) and disks.is_real(item.pair.src_fs) and os.path.lexists(path)
            ):
                return True
            if fs.read_link(path) == item.pair.src_fs.read_link(item.entry.path):
                return False
            with disks.translating(path):
                self._spare_if_later(
                    os.lstat(path).st_mtime_ns, os.lstat(item.entry.path).st_mtime_ns, path
                )
            return True
        if not item.entry.length:
            item.pair.src_fs.permissions(item.entry.path)  # To compare a pipe would never end.
        if (found := item.target.existing(item.name)) is None:
            return True
        if found.kind == "directory":
            raise from_errno(errno.EISDIR, path)
        if not found.length:
            fs.permissions(path)
        source, copy = Side(item.pair.src_fs, item.entry), Side(fs, found)
        if sameness.is_same(source, copy):
            if self.creates and not fs.capabilities.is_store:
                self._mend_time(source, copy)
            return False
        if self._spares_later:
            self._spare_if_later(copy.time(), source.time(), path)
        return True

    def _spare_if_later(self, copys: int | None, sources: int | None, path: str) -> None:
        if self._spares_later and copys is not None and sources is not None and copys > sources:
            reason = "This differs from its source and was changed later, so it is kept"
            raise AbortedError(reason, filename=path)

    def _mend_time(self, source: Side, copy: Side) -> None:
        """Give a large file that had to be read its source's time, so that it is not read again."""
        entry = copy.entry
        if entry.length <= SMALL_BYTES or (time := source.time()) is None:
            return
        is_guarded = backend_of(copy.fs, "open_write") is not backend_of(copy.fs)
        if not copy.was_read or is_guarded or has_other_names(copy.fs, entry.path):
            return
        if entry_at(copy.fs, entry.path, entry.name) == entry:
            now = self._tools.now_nanos()
            keep_time(copy.fs, entry.path, files.time_to_keep(time, entry.length, entry.path, now))


class Mirror(Update):
    """Makes one directory hold what another holds. `result` grows as it goes."""

    _spares_later = False

    def __init__(
        self, tools: Tools, *, delete: bool, exclude: Iterable[str], dry_run: bool, **details: Any
    ) -> None:
        super().__init__(tools, **details)
        patterns = [exclude] if isinstance(exclude, str) else list(exclude)
        self.excludes = name_matcher(patterns) if patterns else None
        self.creates, self._deletes = not dry_run, delete
        self.result = MirrorResult([], [])
        self._files: set[str] = set()
        self._directories: set[str] = set()
        self._bits: Bits | None = None
        # These have something of another kind in their way, which only the deletions can remove.
        self._blocked: list[Item] | None = [] if delete else None

    def mirror(self, pair: Pair) -> MirrorResult:
        self._refuse_unsafe(pair)
        if self.creates and not any(fs.capabilities.is_store for fs in (pair.src_fs, pair.dst_fs)):
            self._bits = Bits(pair)
        self.run([pair])
        if self._deletes:
            self._delete_extras(pair)
            self._carry_blocked(pair)
        self.result.copied.sort()
        return self.result

    def _refuse_unsafe(self, pair: Pair) -> None:
        fs, top = pair.src_fs, pair.src
        if not fs.stat(_paths.join(top, "") if top else top).is_directory:
            raise from_errno(errno.ENOTDIR, top)
        if fs is pair.dst_fs and plans.is_inside(fs, top, pair.dst):
            raise _holds_its_source(pair)
        if self._deletes:
            entries = Source(fs, top, excludes=self.excludes).entries(self._failures.add)
            if all(entry.kind == "directory" for entry in entries):
                self._failures.raise_first()
                reason = "The source has no files, so a mirror that deletes would remove everything"
                raise FailedPreconditionError(reason, filename=top)

    def _start(self, item: Item, batch: Batch) -> None:
        if self._deletes:
            (self._directories if item.entry.kind == "directory" else self._files).add(item.name)
            self._directories.update(ancestors(item.name))
        super()._start(item, batch)

    def _differs(self, item: Item) -> bool:
        return super()._differs(item) or not (self._bits is None or self._bits.follow(item))

    def _copy(self, item: Item, is_checked: bool, progress: Progress) -> None:
        if self._bits:
            self._bits.guard_directories(item.name)
        super()._copy(item, is_checked, progress)

    def _replace(self, item: Item, is_checked: bool, progress: Progress) -> None:
        if not is_checked and self._bits and changed_bits(item) is not None:
            carry_anew(item, self._how_for(item, is_checked), progress)
        elif self.creates:
            super()._replace(item, is_checked, progress)
        elif item.entry.kind == "link" and all(
            map(disks.is_real, (item.pair.src_fs, item.target.fs))
        ):
            disks.refuse_link_over_file(item.entry.path, item.destination)
        self.result.copied.append(item.name)

    def _finish(self, item: Item, number: int, error: OpError | None) -> None:
        is_blocked = (
            error is not None
            and error.errno in _IN_THE_WAY
            and (error.filename or "").startswith(redact(_paths.join(item.target.top, "")))
        )
        if is_blocked and self._blocked is not None:
            self._blocked.append(item)
        else:
            super()._finish(item, number, error)

    def _carry_blocked(self, pair: Pair) -> None:
        blocked, self._blocked = self._blocked or [], None
        if not self.creates:
            for item in blocked:
                self.result.copied.extend([item.name] * (item.entry.kind != "directory"))
                self._finish(item, 0, None)
        elif blocked:
            target = self._tree_target(pair, self._sources[pair], 0)
            self._carry_items([item._replace(target=target) for item in blocked])
            self._failures.raise_first()

    def _delete_extras(self, pair: Pair) -> None:
        """List all of the destination, and only then delete what the source lacks."""
        fs, target = pair.dst_fs, Target(pair.dst_fs, pair.dst)
        if not trees.is_directory(fs, _paths.join(pair.dst, "")):
            return
        listing = Source(fs, pair.dst, keeps_links=True, excludes=self.excludes)
        blocked = {item.name for item in self._blocked or ()}
        extras, directories = [], set[str]()
        for entry in listing.entries(self._failures.add):
            is_directory = entry.kind == "directory"
            directories.update(set(ancestors(entry.name + "/." * is_directory)) - self._directories)
            is_wanted = entry.name in self._files and not (entry.is_link and entry.name in blocked)
            if not is_directory and not is_wanted:
                extras.append(entry)
        self._failures.raise_first()
        directories -= listing.excluded_from
        if not fs.capabilities.is_store and (extras or directories):
            spared = self._other_spellings(target, [each.name for each in extras], directories)
            extras, directories = [e for e in extras if e.name not in spared], directories - spared
        if self.creates:
            self._refuse_source_among(pair, directories)
            map_side_by_side(functools.partial(self._delete, target), extras, self._tools.new_batch)
            with held_trees.holding(target.top):
                for name in sorted(directories, reverse=True):
                    self._delete_directory(target, name, listing)
        else:
            self.result.deleted.extend(each.name for each in extras)
        self.result.deleted.sort()

    def _refuse_source_among(self, pair: Pair, directories: set[str]) -> None:
        """Look for the source under another name, such as a second one of its SFTP server."""
        is_real = disks.is_real(pair.src_fs)
        last = _paths.split(os.path.realpath(pair.src) if is_real else pair.src)[1]
        for name in directories:
            there = _paths.join(pair.dst, name)
            if _paths.split(name)[1] == last and is_one_directory(*pair[:3], there):
                raise _holds_its_source(pair)

    def _other_spellings(self, target: Target, names: list[str], directories: set[str]) -> set[str]:
        """Find the names under which a disk that ignores case shows what the source has."""
        wanted = {plans.folded(each): each for each in (*self._files, *self._directories)}

        def is_wanted(name: str) -> bool:
            if (other := wanted.get(plans.folded(name))) in (None, name):
                return False
            assert other
            lineages = ([each, *ancestors(each)] for each in (name, other))
            parts = zip(*lineages, strict=True)
            return all(
                _paths.split(ours)[1] == _paths.split(theirs)[1]
                or plans.are_one(target, ours, theirs)
                for ours, theirs in parts
            )

        return set(filter(is_wanted, (*names, *directories)))

    def _delete(self, target: Target, entry: Entry) -> None:
        with held_trees.holding(target.top):
            trees.delete(target.fs, entry.path, target.fs.delete_file, missing_ok=True)
        self.result.deleted.append(entry.name)

    def _delete_directory(self, target: Target, name: str, listing: Source) -> None:
        fs, path = target.fs, target.path_of(name)
        if path in listing.markers:
            fs.delete_file(path)
        trees.delete_emptied(fs, path)


def _holds_its_source(pair: Pair) -> OpError:
    return InvalidArgumentError("A mirror cannot hold its own source", filename=pair.dst)
