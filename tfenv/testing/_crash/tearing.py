"""What a power cut can make of one file's unsynced writes and truncations.

Each is lost or kept, whatever becomes of the others, and one write may be torn instead.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import NamedTuple

from tfenv.testing._crash.contents import Content, Draft
from tfenv.testing._crash.journal import Edited

_PAGE_BYTES = 4096
_DISK_BLOCK_BYTES = (1024, 4096)
_MOST_PAGE_BOUNDARIES = 8


class Damage(NamedTuple):
    """The range of a write that missed the disk, and whether the new size got there anyway.

    A `start` below zero is in the hole that the write opened before itself. With a `stop`, the
    bytes after the range reached the disk only up to there. For a truncation, the range is of the
    file, which kept its size and has zeros there.
    """

    start: int
    end: int
    resizes: bool
    stop: int | None = None


LOST = Damage(0, 0, False)

# The keys are the numbers of operations. An edit that is not among them is kept whole.
Damages = dict[int, Damage]


class Unsynced(NamedTuple):
    """A file's durable bytes, and its later edits by operation, of which some are `at_risk`."""

    data: Content
    edits: dict[int, Edited]
    at_risk: list[int]

    def after(self, damages: Damages) -> Content:
        draft = Draft(self.data)
        for number, edit in self.edits.items():
            if (damage := damages.get(number)) is not LOST:
                _apply(draft, edit, damage)
        return draft.content()

    def each_distinct(self) -> Iterator[Damages]:
        """Yield one way to reach each content. A route chooses damages for the first edits."""
        edits, at_risk = list(self.edits.items()), set(self.at_risk)
        seen = set()
        # A route's last edit is applied only once it is popped, so waiting routes share bytes.
        routes: list[tuple[int, Content, Damages, bool]] = [(0, self.data, {}, False)]
        while routes:
            done, data, damages, is_torn = routes.pop()
            if done:
                number, edit = edits[done - 1]
                data = Unsynced(data, {number: edit}, []).after(damages)
            key = done, hash(data), is_torn and done < len(edits)  # Equal routes are followed once.
            if key in seen:
                continue
            seen.add(key)
            if done == len(edits):
                yield damages
                continue
            number, edit = edits[done]
            choices: list[Damage | None] = [None]
            if number in at_risk:
                choices = [*(() if is_torn else tears(edit)), LOST, None]
            for damage in choices:
                further = {**damages, number: damage} if damage else damages
                routes.append((done + 1, data, further, is_torn or damage not in (LOST, None)))


def tears(edit: Edited) -> tuple[Damage, ...]:
    if not edit.data:
        return _tears_of_truncation(edit.length, max(edit.old_lengths, default=0))
    ends = tuple(length - edit.offset for length in edit.old_lengths)
    return _tears(edit.offset % _PAGE_BYTES, len(edit.data), ends)


def _tears_of_truncation(length: int, old_length: int) -> tuple[Damage, ...]:
    """The rest of the last block is zeroed, and that may be saved before the new size is."""
    ends = {min(length + -length % size, old_length) for size in _DISK_BLOCK_BYTES}
    return tuple(Damage(length, end, False) for end in sorted(ends) if end > length)


@functools.lru_cache(maxsize=1024)
def _tears(offset: int, size: int, ends: tuple[int, ...]) -> tuple[Damage, ...]:
    """`ends` are the places, from the start of the write, at which the file ended before."""
    boundaries = range(_PAGE_BYTES - offset, size, _PAGE_BYTES)
    boundaries = boundaries[:: -(-len(boundaries) // _MOST_PAGE_BOUNDARIES) or 1]
    splits = sorted({size // 2, *boundaries} - {0})
    # A tear one byte from either end breaks a record even if the middle falls between two.
    stops = sorted({1, size - 1, *splits} - {0, size})
    # Bytes written over old ones need no new size. XFS zeroes a hole and saves its size by pages.
    in_hole = range(-offset, min(ends, default=0), -_PAGE_BYTES)
    stops += sorted({*in_hole[:1], *in_hole[-1:], *(at for at in ends if 0 < at < size)} - {*stops})
    inner_pages = [at for at in boundaries if at + _PAGE_BYTES < size]
    return (
        *(Damage(at, size, False) for at in stops),
        *(Damage(at, size, True) for at in [0, *splits]),
        *(Damage(0, at, True) for at in splits),
        *(Damage(at, at + _PAGE_BYTES, True) for at in inner_pages),
        # Another write's sync takes along the one page that the two share.
        *(Damage(0, at, True, at + _PAGE_BYTES) for at in inner_pages if ends),
    )


def _apply(draft: Draft, edit: Edited, damage: Damage | None) -> None:
    if edit.data is None:
        if not damage:
            draft.resize(edit.length)
        elif (count := min(damage.end, draft.length) - damage.start) > 0:
            draft.write(damage.start, bytes(count), (), 0, count)
        return
    if damage and damage.start < 0:
        draft.resize(max(draft.length, edit.offset + damage.start))
        return
    size = len(edit.data)
    draft.write(edit.offset, edit.data, edit.filled, 0, damage.start if damage else size)
    if damage and damage.resizes:
        draft.write(edit.offset, edit.data, edit.filled, damage.end, damage.stop or size)
        # The new size holds even if an earlier truncation was lost.
        draft.resize(min(draft.length, edit.length))
