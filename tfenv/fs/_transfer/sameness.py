"""Whether a file that is there already is known to be the same as its source."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import re

from tfenv.fs import _paths
from tfenv.fs._forwarding import backend_of
from tfenv.fs._interface import FileSystem
from tfenv.fs._local.versions import is_in_memory
from tfenv.fs._ops import copies, times
from tfenv.fs._ops.copies import SMALL_BYTES
from tfenv.fs._transfer import disks
from tfenv.fs._transfer.sources import Entry, entry_at

# An S3 version is the MD5 of the content, or that of its parts' MD5s with their number. Under some
# kinds of encryption it only looks so, so only a match means anything.
_DIGEST = re.compile(r"[0-9a-f]{32}(-\d+)?")
_SAMPLE_BYTES = 1 << 14


class Side:
    """One of the two files."""

    def __init__(self, fs: FileSystem, entry: Entry) -> None:
        self.fs, self.entry = fs, entry
        self.was_read = False
        self._may_have_kept_time = fs.capabilities.keeps_attributes and entry.kept_time is None
        # A wrapper that sees reads may show other bytes than the stored ones.
        is_plain = fs.capabilities.is_store and backend_of(fs, "open_read") is backend_of(fs)
        is_digest = is_plain and _DIGEST.fullmatch(entry.version or "")
        self.digest = entry.version if is_digest else None

    def time(self) -> int | None:
        """Return when the content last changed, which may take a request."""
        if self._may_have_kept_time:
            self.entry, self._may_have_kept_time = entry_at(self.fs, self.entry.path), False
        return self.entry.mtime_nsec if self.entry.kept_time is None else self.entry.kept_time

    def changed_at(self) -> int | None:
        """Return when the file was last written, renamed or given a time, if that shows."""
        if self.fs.capabilities.is_store:
            return self.entry.mtime_nsec
        ask = getattr(backend_of(self.fs, "stat", "file_info"), "changed_at", None)
        return ask and ask(self.entry.path)

    def has_set_time(self) -> bool:
        """Say whether `time` may have been put there, and is not simply that of the last write."""
        if self.fs.capabilities.is_store:
            return self.entry.kept_time is not None
        return self.changed_at() not in (None, self.entry.mtime_nsec)


def is_same(source: Side, copy: Side) -> bool:
    if source.entry.length != copy.entry.length:
        return False
    if source.digest and source.digest == copy.digest:
        return True
    kept = source.entry.kept_time, copy.entry.kept_time
    is_worth_asking = source.entry.length > SMALL_BYTES or kept != (None, None)
    if is_worth_asking and _have_one_time(source, copy):
        return True
    copy.was_read = True
    disks.make_time_tell(source.fs, source.entry.path, source.entry.length)
    for known, other in (copy, source), (source, copy):
        digest = None if other.fs.capabilities.is_store else known.digest
        if digest and digest == _digest(other, in_parts="-" in digest):
            return True
    return have_same_bytes(source.fs, source.entry.path, copy.fs, copy.entry.path)


def _have_one_time(source: Side, copy: Side) -> bool:
    """Say whether the one has been given the other's time. Equal times may also be chance."""
    if (time := source.time()) is None or not _is_kept_as(time, copy):
        return False
    if any(disks.is_real(side.fs) and is_in_memory(side.entry.path) for side in (source, copy)):
        return False
    # Archives and repeatable builds give many different files one whole second.
    if source.has_set_time() and time == times.whole_seconds(time):
        return False
    if (made := copy.changed_at()) is None:
        # Two files that only share a second will differ at their ends.
        sets_times = type(backend_of(copy.fs)).set_times is not FileSystem.set_times
        return sets_times and _ends(source) == _ends(copy)
    # A file that has been renamed since may be another, which had the same size and time.
    if source.has_set_time() and (source.changed_at() or 0) >= made:
        return False
    return copy.has_set_time() or source.has_set_time()


def _ends(side: Side) -> tuple[bytes, bytes]:
    with contextlib.closing(side.fs.open_read(side.entry.path)) as reader:
        last = max(side.entry.length - _SAMPLE_BYTES, 0)
        return reader.read(0, _SAMPLE_BYTES), reader.read(last, _SAMPLE_BYTES)


def _is_kept_as(time: int, copy: Side) -> bool:
    rounds = _paths.scheme_of(copy.entry.path) and not copy.fs.capabilities.is_store
    return copy.time() in (time, times.whole_seconds(time) if rounds else time)


def _digest(side: Side, *, in_parts: bool) -> str:
    """Work out an S3 version, for parts of the size that tfenv and the AWS tools send."""
    whole, count = hashlib.md5(usedforsecurity=False), 0
    with contextlib.closing(side.fs.open_read(side.entry.path)) as reader:
        for chunk in filter(None, copies.chunks_of(reader)):
            whole.update(hashlib.md5(chunk, usedforsecurity=False).digest() if in_parts else chunk)
            count += 1
    return whole.hexdigest() + f"-{count}" * in_parts


def have_same_bytes(fs: FileSystem, path: str, other_fs: FileSystem, other: str) -> bool:
    with (
        contextlib.closing(fs.open_read(path)) as first,
        contextlib.closing(other_fs.open_read(other)) as second,
    ):
        pairs = itertools.zip_longest(copies.chunks_of(first), copies.chunks_of(second))
        return all(ours == theirs for ours, theirs in pairs)
