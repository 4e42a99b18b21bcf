"""Checks that a recording, replayed whole, gives the real folder."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator

from tfenv.errors import DataLossError
from tfenv.testing._crash.cuts import whole_state
from tfenv.testing._crash.journal import Journal
from tfenv.testing._crash.snapshots import DirectorySnapshot, FileSnapshot
from tfenv.testing._trace.scan import Scan, kind_of


def mismatch(path: str, how: str) -> DataLossError:
    return DataLossError(
        f"The recording does not match the real folder: {path!r} {how}. It may have been changed"
        " by a process that this one did not start, by one that still ran as the"
        " block ended, by two at the same moment, or through io_uring",
    )


def check_replay(journal: Journal, folder: str, end: Scan) -> None:
    replayed = dict(_walk(folder, whole_state(journal).snapshot[folder]))
    for path in replayed.keys() - end.keys():
        raise mismatch(path, "is gone, but its removal was not seen")
    for path, (status, data) in end.items():
        if not (found := replayed.get(path)):
            raise mismatch(path, "is there, but its creation was not seen")
        if isinstance(found, DirectorySnapshot):
            is_same = stat.S_ISDIR(status.st_mode)
        else:
            is_same = kind_of(found).format == stat.S_IFMT(status.st_mode)
            is_same &= _is_equal(found, data)
        if not is_same:
            raise mismatch(path, "does not hold what the recorded calls put there")
        # The kernel drops the higher bits on its own, as when a file is written.
        if (found.permissions ^ status.st_mode) & 0o777:
            raise mismatch(path, "has other permissions than were recorded")


def _is_equal(file: FileSnapshot, data: bytes) -> bool:
    """Compare a mebibyte at a time, since memoryviews compare slowly and whole copies are large."""
    content, step = file.data, 1 << 20
    spans = (slice(at, at + step) for at in range(0, len(data), step))
    return len(content) == len(data) and all(content[span] == data[span] for span in spans)


def _walk(
    path: str, found: FileSnapshot | DirectorySnapshot
) -> Iterator[tuple[str, FileSnapshot | DirectorySnapshot]]:
    yield path, found
    if isinstance(found, DirectorySnapshot):
        for name, each in found.entries.items():
            yield from _walk(os.path.join(path, name), each)
