"""Joins the small writes of a long, unbroken row, so that states can share their bytes."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator

from tfenv.testing._trace.events import Sought, Step, Wrote
from tfenv.testing._trace.log import Text

# A row's first mebibyte is left as it was written. It has more states than any limit already.
_JOINED_BYTES = 1 << 20


def join_writes(steps: Iterable[Step]) -> Iterator[Step]:
    """Every state of a joined write is a state of its parts too."""
    row: Wrote | None = None
    row_bytes, held_bytes = 0, 0
    held: list[Step] = []
    for step in steps:
        event = step.event
        if isinstance(event, Sought) and not (row and event.opening is row.opening):
            yield step  # A program that copies reads between its writes.
            continue
        write = event if isinstance(event, Wrote) and _is_plain(event) else None
        continues = bool(
            row and write and write.opening is row.opening and write.flags == row.flags
        )
        if held and (not continues or held_bytes >= _JOINED_BYTES):
            yield _joined(held, held_bytes)
            held, held_bytes = [], 0
        row, row_bytes = write, row_bytes * continues
        if write and row_bytes >= _JOINED_BYTES:
            held.append(step)
            held_bytes += write.size or 0
        else:
            row_bytes += write.size or 0 if write else 0
            yield step
    if held:
        yield _joined(held, held_bytes)


def _is_plain(write: Wrote) -> bool:
    """A write that overlaps another call may have to be put before or after it."""
    if write.offset is not None or write.overlapping or write.flags & os.O_DSYNC:
        return False
    return isinstance(write.source, list) and sum(map(Text.size, write.source)) == write.size


def _joined(steps: list[Step], size: int) -> Step:
    writes = [step.event for step in steps if isinstance(step.event, Wrote)]
    texts = [text for write in writes if isinstance(write.source, list) for text in write.source]
    return steps[-1]._replace(event=writes[0]._replace(size=size, source=texts, calls=len(writes)))
