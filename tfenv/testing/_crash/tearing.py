"""What a power cut can make of one file's unsynced writes and truncations.

Each is lost or kept, whatever becomes of the others, and one write may be torn instead.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import NamedTuple

from tfenv.testing._crash.contents import Content, Draft
from tfenv.testing._crash.journal import Edited

PAGE_BYTES, SECTOR_BYTES = 4096, 512
_MOST_PAGE_BOUNDARIES = 8


class Damage(NamedTuple):
    """The range of a write that missed the disk, and whether the new size got there anyway.

    With a `stop`, the size and any bytes after the range got only that far, which may be short of
    the write's start. For a truncation, the range is of the file, which kept its size and has
    zeros there.
    """

    start: int
    end: int
    resizes: bool
    stop: int | None = None


LOST = Damage(0, 0, False)

Span = tuple[int, int]


class Landed(NamedTuple):
    """The ranges of the file in which an edit reached the disk, and any size that it got there."""

    spans: tuple[Span, ...]
    length: int | None


# The keys are the numbers of operations. An edit that is not among them is kept whole.
Damages = dict[int, Damage | Landed]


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

    def beyond_the_saved_size(self, covered: set[int]) -> set[int]:
        """Return the writes that a sync of just the `covered` edits can leave past the file's end.

        ext4 saves a larger size as it gives the file a new block. So after an unsynced write that
        skipped the rest of the last page, a sync of that page alone saves no size.
        """
        length, unsaved = len(self.data), set(self.at_risk) - covered
        ends = {n: e.offset + len(e.data) for n, e in self.edits.items() if e.data}
        reach = max((end for number, end in ends.items() if number not in unsaved), default=0)
        for number, edit in self.edits.items():
            page_end = length + -length % PAGE_BYTES
            if number in unsaved and edit.data and reach <= page_end <= edit.offset:
                return {n for n in covered if n > number and ends.get(n, 0) > length}
            length = edit.length
        return set()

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
            untorn: list[Damage | None] = [*_with_old_sizes(edit), LOST, None]
            if number in at_risk:
                choices = untorn if is_torn else [*tears(edit), LOST, None]
            for damage in choices:
                further = {**damages, number: damage} if damage else damages
                routes.append((done + 1, data, further, is_torn or damage not in untorn))


def tears(edit: Edited) -> tuple[Damage, ...]:
    if not edit.data:
        # The rest of the last page is zeroed, and that may be saved before the new size is.
        end = min(edit.length + -edit.length % PAGE_BYTES, max(edit.old_lengths, default=0))
        return (Damage(edit.length, end, False),) if end > edit.length else ()
    found = _tears(edit.offset % PAGE_BYTES, len(edit.data))
    if edit.is_mapped:  # No call wrote these bytes, so there is none to stop short.
        size = len(edit.data)
        return tuple(e for e in found if e.resizes and (e.start, e.end) != (0, size))
    if not edit.old_lengths:
        return found
    return tuple(dict.fromkeys((*found, *_with_old_sizes(edit), *_with_partial_sizes(edit))))


def page_boundaries(offset: int, size: int) -> range:
    found = range(PAGE_BYTES - offset % PAGE_BYTES, size, PAGE_BYTES)
    return found[:: -(-len(found) // _MOST_PAGE_BOUNDARIES) or 1]


def sector_near_middle(offset: int, size: int) -> int:
    """Return how far into a write the sector nearest to its middle starts, or 0 if none does."""
    starts = range(SECTOR_BYTES - offset % SECTOR_BYTES, size, SECTOR_BYTES)
    return starts[len(starts) // 2] if starts else 0


@functools.lru_cache(maxsize=1024)
def _tears(offset: int, size: int) -> tuple[Damage, ...]:
    boundaries = page_boundaries(offset, size)
    # A write that a real disk can tear is torn as that would, in at least one place.
    middle = size // 2 if boundaries else sector_near_middle(offset, size) or size // 2
    splits = sorted({middle, *boundaries} - {0})
    # A tear one byte from either end breaks a record even if the middle falls between two.
    stops = sorted({1, size - 1, *splits} - {0, size})
    return (
        *(Damage(at, size, False) for at in stops),
        *(Damage(at, size, True) for at in [0, *splits]),
        *(Damage(0, at, True) for at in splits),
        *(Damage(at, at + PAGE_BYTES, True) for at in boundaries if at + PAGE_BYTES < size),
    )


def _with_old_sizes(edit: Edited) -> list[Damage]:
    """Bytes written over old ones need no new size. So this can go along with a real tear."""
    size, ends = len(edit.data or b""), (length - edit.offset for length in edit.old_lengths)
    return [Damage(at, size, False) for at in sorted({*ends}) if 0 < at < size]


def _with_partial_sizes(edit: Edited) -> Iterator[Damage]:
    """A size is saved page by page, in a hole too, and need not wait for the pages before."""
    size, old_end = len(edit.data or b""), min(edit.old_lengths) - edit.offset
    in_hole = range(-(edit.offset % PAGE_BYTES), old_end, -PAGE_BYTES)
    for at in (*in_hole[:1], *in_hole[-1:], *page_boundaries(edit.offset, size)):
        if at > old_end:
            yield Damage(0, at, True, stop=at)
        if at > 0 and at + PAGE_BYTES < size:
            yield Damage(0, at, True, stop=at + PAGE_BYTES)
        for old_size in _with_old_sizes(edit):
            if 0 < at < old_size.start:
                yield Damage(0, at, True, stop=old_size.start)


def _apply(draft: Draft, edit: Edited, damage: Damage | Landed | None) -> None:
    if isinstance(damage, Landed):
        for start, end in damage.spans:
            if edit.data:
                at = edit.offset
                draft.write(at, edit.data, edit.filled, start - at, end - at)
            elif (count := min(end, draft.length) - start) > 0:
                draft.write(start, bytes(count), (), 0, count)
        if damage.length is not None:
            draft.resize(damage.length)
        return
    if edit.data is None:
        if not damage:
            draft.resize(edit.length)
        elif (count := min(damage.end, draft.length) - damage.start) > 0:
            draft.write(damage.start, bytes(count), (), 0, count)
        return
    if damage and damage.stop == damage.end:
        draft.resize(max(draft.length, edit.offset + damage.end))
        return
    size = len(edit.data)
    draft.write(edit.offset, edit.data, edit.filled, 0, damage.start if damage else size)
    if damage and damage.resizes:
        draft.write(edit.offset, edit.data, edit.filled, damage.end, damage.stop or size)
        # The new size holds even if an earlier truncation was lost.
        draft.resize(min(draft.length, edit.length))
