"""Copying each entry of a source to its target, several at once."""

from __future__ import annotations

import contextlib
import errno
import functools
import itertools
from collections.abc import Callable, Container, Iterator

from tfenv import _cancellation
from tfenv.clock import NANOS_PER_SECOND
from tfenv.errors import (
    AlreadyExistsError,
    InvalidArgumentError,
    OpError,
    PermissionDeniedError,
    from_errno,
)
from tfenv.fs import _paths
from tfenv.fs._interface import ABSENT, FileSystem, Progress
from tfenv.fs._local import LocalFileSystem
from tfenv.fs._local.copying import copy_to_free_name
from tfenv.fs._ops import copies, trees
from tfenv.fs._ops.batches import Batch, NewBatch
from tfenv.fs._retrier import TRANSIENT
from tfenv.fs._transfer.sources import Entry, Source, into_itself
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
# Waiting out a lost server once for each file would take for ever.
_MOST_TIMEOUTS_IN_A_ROW = 16


def copy_tree(
    src_fs: FileSystem,
    src: str,
    dst_fs: FileSystem,
    dst: str,
    new_batch: NewBatch,
    *,
    update: bool = False,
    progress: Progress | None = None,
    left_out: Container[str] = (),
    fails_on_links: bool = False,
    on_failure: Callable[[OpError], object] = lambda error: None,
) -> None:
    """Do what `Env.copy_tree` describes, less the paths `left_out`. Report every failure."""
    source, failures = Source(src_fs, src, fails_on_links=fails_on_links), _Failures(on_failure)
    total = sum(entry.length for entry in source.entries(None)) if progress else 0
    entries = source.entries(failures.add)
    first = list(itertools.islice(entries, _MOST_PAGES_LISTED * _FILES_WORTH_A_PAGE))
    if src_fs is dst_fs:
        _refuse_copy_into_itself(src_fs, src, dst)
    target = target_at(dst_fs, dst, 1 + len(first) // _FILES_WORTH_A_PAGE)
    if src_fs is dst_fs and not dst_fs.capabilities.is_store:
        source.avoided = dst_fs.file_identity(dst)
    is_on_disks = _is_a_disk(src_fs, src) and _is_a_disk(dst_fs, dst)
    try:
        with new_batch(_THREADS_ON_A_DISK) if is_on_disks else new_batch() as batch:
            copier = _Copier(
                source, target, batch, failures, update=update, is_on_disks=is_on_disks
            )
            if progress:
                copier.report_to(progress, total)
            if not first:
                target.make_directory("")
            for entry in itertools.chain(first, entries):
                if failures.timeouts_in_a_row >= _MOST_TIMEOUTS_IN_A_ROW:
                    break
                if entry.path not in left_out:
                    copier.start(entry)
    except _ProgressFailed as carrier:
        raise carrier.args[0] from None
    failures.raise_first()


def _is_a_disk(fs: FileSystem, path: str) -> bool:
    return type(fs) is LocalFileSystem and not fs.describe(path).is_network


def _refuse_copy_into_itself(fs: FileSystem, src: str, dst: str) -> None:
    identity = fs.file_identity(src)
    for directory in _lineage(dst):
        with contextlib.suppress(*ABSENT, InvalidArgumentError, PermissionDeniedError):
            if fs.file_identity(directory) == identity:
                break
    else:
        return
    raise into_itself(dst)


def _lineage(path: str) -> Iterator[str]:
    """Yield a path and the directories that it is surely inside."""
    yield path
    while (parts := _paths.split(path))[0] != path and parts[1] != "..":
        yield (path := parts[0])


class _ProgressFailed(BaseException):
    """Carries an error of the caller's function past the code that handles those of files."""


class _Failures:
    """Counts the failures of one copy, and keeps the one whose file was listed first."""

    def __init__(self, on_failure: Callable[[OpError], object]) -> None:
        self._on_failure = on_failure
        self._first: tuple[int, OpError] | None = None
        self._count = 0
        self.numbers = itertools.count()
        self.timeouts_in_a_row = 0

    def add(self, error: OpError | None, number: int | None = None) -> None:
        self.timeouts_in_a_row = self.timeouts_in_a_row + 1 if isinstance(error, TRANSIENT) else 0
        if error is not None:
            number = next(self.numbers) if number is None else number
            if self._first is None or number < self._first[0]:
                self._first = number, error
            self._count += 1
            self._on_failure(error)

    def raise_first(self) -> None:
        if self._first:
            error = self._first[1]
            if self._count > 1:
                error.add_note(f"In all, {self._count} could not be copied.")
            if self.timeouts_in_a_row >= _MOST_TIMEOUTS_IN_A_ROW:
                error.add_note("The rest was not tried, since the server seems to be lost.")
            raise error


class _Copier:
    def __init__(
        self,
        source: Source,
        target: Target,
        batch: Batch,
        failures: _Failures,
        *,
        update: bool,
        is_on_disks: bool,
    ) -> None:
        self._source, self._target = source, target
        self._batch, self._failures = batch, failures
        self._updates, self._is_on_disks = update, is_on_disks
        self._progress: Progress | None = None
        self._done = self._total = 0
        self._files_before: list[str] = []
        self._tidied: set[str] = set()

    def report_to(self, progress: Progress, total: int) -> None:
        self._progress, self._total = progress, total
        progress(0, total)

    def start(self, entry: Entry) -> None:
        number = next(self._failures.numbers)
        try:
            name = self._name_for(entry)
            if entry.is_directory:
                self._target.make_directory(name)
                return
            is_checked = self._target.prepare_file(name)
        except OpError as error:
            self._failures.add(error, number)
            return
        if self._is_on_disks and entry.length < _LEAST_BYTES_FOR_A_THREAD:
            _cancellation.check()
            self._failures.add(self._attempt(entry, name, is_checked, self._advance), number)
            return

        def advance(count: int) -> None:
            self._batch.call_back(functools.partial(self._advance, count))

        self._batch.start(
            functools.partial(self._attempt, entry, name, is_checked, advance),
            functools.partial(self._failures.add, number=number),
            0 if self._is_on_disks else min(entry.length / _BYTES_AT_ONCE, 1),
        )

    def _name_for(self, entry: Entry) -> str:
        """Tidy a name, and refuse one that would leave the target or take another file's place."""
        parts = [part for part in entry.name.split("/") if part not in ("", ".")]
        if ".." in entry.name.split("/") or "\0" in entry.name:
            reason = "A name with a '..' segment or a NUL character cannot be copied"
            raise InvalidArgumentError(reason, filename=entry.path)
        name = "/".join(parts)
        if name != entry.name and not entry.is_directory:
            twin = _paths.join(self._source.top, name)
            if not name or name in self._tidied or trees.exists(self._source.fs, twin):
                reason = "Without its empty and '.' segments, this name is that of another"
                raise AlreadyExistsError(reason, filename=entry.path)
            self._tidied.add(name)
        # A store lists a file before a directory of its name, with only longer names between.
        files = self._files_before
        while files and not name.startswith(files[-1]):
            files.pop()
        if any((name + "/").startswith(file + "/") for file in files):
            raise from_errno(errno.ENOTDIR, entry.path, "A file has this directory's name too")
        if not entry.is_directory:
            files.append(name)
        return name

    def _advance(self, count: int) -> None:
        if self._progress and count > 0:
            self._done += count
            try:
                self._progress(self._done, max(self._done, self._total))
            except OSError as error:
                raise _ProgressFailed(error) from None

    def _attempt(
        self, entry: Entry, name: str, is_checked: bool, advance: Callable[[int], None]
    ) -> OpError | None:
        counted = 0

        def progress(done: int, total: int) -> None:
            nonlocal counted
            if self._progress and done > counted:  # A retry may go over the same bytes again.
                advance(done - counted)
                counted = done

        try:
            self._copy(entry, name, is_checked, progress)
        except OpError as error:
            return error
        progress(entry.length, entry.length)
        return None

    def _copy(self, entry: Entry, name: str, is_checked: bool, progress: Progress) -> None:
        src_fs, target = self._source.fs, self._target
        path = _paths.join(target.top, name)
        if is_checked and self._is_on_disks:
            copy_to_free_name(entry.path, path, progress)
            return
        if not is_checked:
            target.refuse_link(path)
        if self._updates and is_current(entry, target.existing(name)):
            return
        src_fs.permissions(entry.path)  # This refuses a pipe, which would never end.
        options = WriteOptions(check_conflicts=False) if is_checked else None
        copies.copy_to_another(src_fs, entry.path, target.fs, path, True, progress, options)


def is_current(entry: Entry, existing: tuple[int, int | None] | None) -> bool:
    length, mtime_nsec = existing or (None, None)
    if length != entry.length or mtime_nsec is None or entry.mtime_nsec is None:
        return False
    # A server that keeps whole seconds may have changed its file at any point in that second.
    is_rounded = mtime_nsec % NANOS_PER_SECOND and not entry.mtime_nsec % NANOS_PER_SECOND
    return mtime_nsec >= entry.mtime_nsec + (NANOS_PER_SECOND if is_rounded else 0)
