"""Carrying pairs: listing them, running their items side by side, and reporting what fails."""

from __future__ import annotations

import collections
import errno
import functools
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from tfenv import _cancellation
from tfenv.errors import FailedPreconditionError, OpError, from_errno
from tfenv.fs import _paths
from tfenv.fs._interface import Progress
from tfenv.fs._local.copying import copy_over
from tfenv.fs._ops.batches import Batch, Begun, NewBatch, map_side_by_side
from tfenv.fs._ops.copies import SMALL_BYTES
from tfenv.fs._transfer import disks, files, plans, threadless
from tfenv.fs._transfer.bits import carry_anew, guard_directory, is_too_open, most_bits
from tfenv.fs._transfer.failures import Failures, error_of
from tfenv.fs._transfer.plans import Item, Pair
from tfenv.fs._transfer.sources import Entry, Excludes, Source, entry_at, into_itself
from tfenv.fs._transfer.targets import Target, target_at
from tfenv.fs._write_options import WriteOptions

# The files under way hold about this much. A larger one goes alone, in parts side by side.
_BYTES_AT_ONCE = 32 << 20
# Between local disks, handing a smaller file to a thread takes longer than copying it.
_LEAST_BYTES_FOR_A_THREAD = 1 << 18
_THREADS_ON_A_DISK = 4
# The destination's listing is held in memory, and saves a request for each file that is copied.
_MOST_PAGES_LISTED = 200
_FILES_WORTH_A_PAGE = 5
_UNCHECKED = WriteOptions(check_conflicts=False)


class Tools(NamedTuple):
    """What a transfer needs of its Env."""

    new_batch: NewBatch
    now_nanos: Callable[[], int]


class _ProgressFailed(BaseException):
    """Carries an error of the caller's function past the code that handles those of files."""


class Copy:
    """Copies pairs. It goes on after failures, and then raises the first.

    `progress(done, total)` counts bytes, and `on_done` hears of each item, on the calling thread.
    """

    keeps_time = False
    creates = True
    only_copies = True  # A mirror or a move does more with each file.
    excludes: Excludes | None = None

    def __init__(
        self,
        tools: Tools,
        *,
        progress: Progress | None = None,
        on_done: Callable[[Item], object] | None = None,
        failures: Failures | None = None,
        overwrite: bool = True,
        options: WriteOptions | None = None,
    ) -> None:
        self._tools = tools
        self._progress, self._on_done = progress, on_done
        self._failures = failures or Failures()
        how = files.How(tools.now_nanos, overwrite, self.keeps_time)
        self._how = how._replace(options=options) if options else how
        self._checked_how = self._how if options else how._replace(options=_UNCHECKED)
        self._done = self._total = 0
        self._is_on_disks = False
        self._threadless_ways: dict[Pair, threadless.Begin | None] = {}
        self._sources: dict[Pair, Source] = {}
        self._failed_paths: set[str] = set()
        self.failed_pairs: set[Pair] = set()

    def run(self, pairs: Sequence[Pair]) -> None:
        self._carry_pairs(pairs)
        self._failures.raise_first()

    def _carry_pairs(self, pairs: Sequence[Pair]) -> None:
        singles = self._single_items([pair for pair in pairs if not pair.is_tree])
        wholes = [pair for pair in pairs if pair.is_tree]
        self._total += sum(item.entry.length for item in singles)
        items = itertools.chain(singles, *map(self._tree_items, wholes))
        self._is_on_disks = all(map(_is_between_disks, [*pairs[:1], *wholes]))
        writes_without_asking = self._how.overwrite and self._checked_how.options is _UNCHECKED
        # Only a file that needs nothing but copying can do without a thread.
        if self.only_copies and writes_without_asking:
            self._threadless_ways = {pair: threadless.way_for(pair) for pair in wholes}
        try:
            # One tree is carried as it is listed, unless it could overwrite a part of itself.
            if len(pairs) == 1 and not (wholes and _is_inside_destination(pairs[0])):
                self._carry_items(items)
            else:
                for turn in plans.in_turns(list(items), self._fail, self._failed_paths):
                    self._carry_items(turn)
        except _ProgressFailed as carrier:
            raise carrier.args[0] from None

    def _keeps_links(self, pair: Pair) -> bool:
        return False

    def _single_items(self, pairs: list[Pair]) -> list[Item]:
        def describe(pair: Pair) -> Entry | OpError:
            try:
                keeps = self._keeps_links(pair)
                is_link = pair.src_fs.read_link(pair.src) is not None
                found = entry_at(pair.src_fs, pair.src, is_link=is_link, keeps_link=keeps)
                if found.kind == "link" and self.only_copies and not pair.name:
                    return entry_at(pair.src_fs, pair.src)  # A copy follows a link that is named.
                return found
            except OpError as error:
                return error

        is_remote = any(_paths.scheme_of(pair.src) for pair in pairs[:1])
        entries = (
            map_side_by_side(describe, pairs, self._tools.new_batch)
            if is_remote
            else map(describe, pairs)
        )
        items, targets = [], dict[tuple[int, str], Target]()
        counts = collections.Counter(pair.dst for pair in pairs)
        for pair, entry in zip(pairs, entries, strict=True):
            try:
                if isinstance(entry, OpError):
                    raise entry
                name, key = plans.tidied(pair.name, pair.src), (id(pair.dst_fs), pair.dst)
                if name and key not in targets:
                    pages = counts[pair.dst] // _FILES_WORTH_A_PAGE
                    targets[key] = target_at(pair.dst_fs, pair.dst, pages)
                target = targets[key] if name else Target(pair.dst_fs, pair.dst)
                items.append(Item(pair, entry, target, name))
            except OpError as error:
                self._fail_pair(pair, error)
        return items

    def _tree_items(self, pair: Pair) -> Iterator[Item]:
        keeps_links, fail = self._keeps_links(pair), functools.partial(self._fail_pair, pair)
        source = Source(pair.src_fs, pair.src, keeps_links=keeps_links, excludes=self.excludes)
        self._sources[pair] = source
        try:
            if self._progress:
                self._total += sum(entry.length for entry in source.entries(lambda error: None))
            entries = plans.named(source, source.entries(fail), fail)
            first = list(itertools.islice(entries, _MOST_PAGES_LISTED * _FILES_WORTH_A_PAGE))
            target = self._tree_target(pair, source, len(first))
            for entry, name in itertools.chain(
                first or [(Entry(pair.src, "", "directory"), "")], entries
            ):
                yield Item(pair, entry, target, name)
        except OpError as error:
            fail(error)

    def _tree_target(self, pair: Pair, source: Source, file_count: int) -> Target:
        fs, top = pair.dst_fs, pair.destination
        Target(fs, pair.dst).refuse_link(pair.name)
        if pair.src_fs is fs and plans.is_inside(fs, top, pair.src):
            raise into_itself(top)
        on_created = functools.partial(guard_directory, pair)
        pages = 1 + file_count // _FILES_WORTH_A_PAGE
        target = target_at(fs, top, pages, creates=self.creates, on_created=on_created)
        if pair.src_fs is fs and not fs.capabilities.is_store and self.creates:
            source.avoided = fs.file_identity(top)
        return target

    def _carry_items(self, items: Iterable[Item]) -> None:
        lookalikes, later = dict[Target, plans.Lookalikes](), []
        new_batch = self._tools.new_batch
        with new_batch(_THREADS_ON_A_DISK) if self._is_on_disks else new_batch() as batch:
            for number, item in enumerate(items):
                if self._failures.is_server_lost:
                    self.failed_pairs.add(item.pair)
                    break
                if not number and not self._done:
                    self._advance(0)
                if item.target not in lookalikes:
                    lookalikes[item.target] = plans.Lookalikes()
                is_disk = not item.target.fs.capabilities.is_store
                if is_disk and item.name and (others := lookalikes[item.target].earlier(item.name)):
                    later.append((item, others))
                else:
                    self._start(item, batch)
        # Whether two names are one shows only once the first has been written.
        with new_batch(1) as batch:
            for item, others in later:
                try:
                    plans.refuse_lookalikes(item.target, others)
                except OpError as error:
                    self._fail(item, error)
                else:
                    self._start(item, batch)

    def _start(self, item: Item, batch: Batch) -> None:
        finish = functools.partial(self._finish, item, next(self._failures.numbers))
        try:
            if item.entry.kind == "directory":
                item.target.make_directory(item.name)
                finish(None)
                return
            is_checked = item.target.prepare_file(item.name)
        except OpError as error:
            finish(error)
            return
        if self._is_on_disks and item.entry.length < _LEAST_BYTES_FOR_A_THREAD:
            _cancellation.check()
            finish(self._attempt(item, is_checked, self._advance))
            return

        def advance(count: int) -> None:
            batch.call_back(functools.partial(self._advance, count))

        share = 0 if self._is_on_disks else min(item.entry.length / _BYTES_AT_ONCE, 1)
        is_small = item.entry.kind == "file" and 0 < item.entry.length <= SMALL_BYTES
        if is_small and (begin := self._threadless_ways.get(item.pair)):
            batch.wait_for_room(share)
            try:
                begun = begin(item, is_checked, self._checked_how)
            except OpError as error:
                finish(error)
                return
            if begun:
                then = functools.partial(self._count, item, finish)
                batch.take_over(Begun(begun.request, lambda: error_of(begun.finish)), then, share)
                return
        batch.start(functools.partial(self._attempt, item, is_checked, advance), finish, share)

    def _count(
        self, item: Item, finish: Callable[[OpError | None], None], error: OpError | None
    ) -> None:
        if not error:
            self._advance(item.entry.length)
        finish(error)

    def _finish(self, item: Item, number: int, error: OpError | None) -> None:
        if error:
            self._fail(item, error, number)
            return
        self._failures.add(None)
        if self._on_done:
            self._on_done(item)

    def _fail(self, item: Item, error: OpError, number: int | None = None) -> None:
        self._failed_paths.add(item.entry.path)
        self._fail_pair(item.pair, error, number)

    def _fail_pair(self, pair: Pair, error: OpError, number: int | None = None) -> None:
        self.failed_pairs.add(pair)
        self._failures.add(error, number)

    def _advance(self, count: int) -> None:
        if self._progress:
            self._done += count
            try:
                self._progress(self._done, max(self._done, self._total))
            except OSError as error:
                raise _ProgressFailed(error) from None

    def _attempt(
        self, item: Item, is_checked: bool, advance: Callable[[int], None]
    ) -> OpError | None:
        counted = 0

        def progress(done: int, total: int) -> None:
            nonlocal counted
            if self._progress and done > counted:  # A retry may go over the same bytes again.
                advance(done - counted)
                counted = done

        if error := error_of(self._carry, item, is_checked, progress):
            return error
        progress(item.entry.length, item.entry.length)
        return None

    def _carry(self, item: Item, is_checked: bool, progress: Progress) -> None:
        """Do the work for a file or a link, on any thread."""
        if item.entry.kind == "file" and not is_checked:
            item.target.refuse_link(item.name)
        self._copy(item, is_checked, progress)

    def _copy(self, item: Item, is_checked: bool, progress: Progress) -> None:
        src_fs, dst_fs = item.pair.src_fs, item.pair.dst_fs
        src, dst = item.entry.path, item.destination
        how = self._how_for(item, is_checked)
        if item.entry.kind == "link":
            self._copy_link(item)
        elif is_checked and self._is_on_disks and how.overwrite and how.most_bits == 0o777:
            copy_over(src, dst, progress, disks.set_times if self.keeps_time else None)
        elif not is_checked and how.overwrite and is_too_open(item, how.most_bits):
            carry_anew(item, how, progress)
        else:
            if item.name and not item.entry.length:
                src_fs.permissions(src)  # This refuses a pipe, which would never end.
            # A server copies by itself only if nobody is watching.
            watcher = None if src_fs is dst_fs and dst_fs.capabilities.is_store else progress
            copy = files.carry if is_checked else files.copy_file
            copy(src_fs, src, dst_fs, dst, how, watcher)

    def _how_for(self, item: Item, is_checked: bool) -> files.How:
        how = self._checked_how if is_checked else self._how
        has_bits = item.entry.is_link and not item.target.fs.capabilities.is_store
        return how._replace(most_bits=most_bits(item)) if has_bits else how

    def _copy_link(self, item: Item, *, keeps_all: bool = False) -> None:
        if not (disks.is_real(item.pair.src_fs) and disks.is_real(item.target.fs)):
            reason = "A link to a directory, or to nothing, can be copied only between local disks"
            raise FailedPreconditionError(reason, filename=item.entry.path)
        if not self._how.overwrite and os.path.lexists(item.destination):
            raise from_errno(errno.EEXIST, item.destination)
        disks.copy_link(item.entry.path, item.destination, keeps_all=keeps_all)


def _is_between_disks(pair: Pair) -> bool:
    return disks.is_a_disk(pair.src_fs, pair.src) and disks.is_a_disk(pair.dst_fs, pair.dst)


def _is_inside_destination(pair: Pair) -> bool:
    return pair.src_fs is pair.dst_fs and plans.is_inside(pair.src_fs, pair.src, pair.destination)
