"""What a real filesystem can make of one file's unsynced edits, on a disk with whole sectors.

Linux writes a page back whenever it likes, as the page is then. So each sector holds what it held
at some moment since the last sync, whatever the others hold. The size is one that the file had, or
the end of a page on the way up to one.
"""

from __future__ import annotations

import bisect
import itertools
import random
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tfenv.testing._crash.contents import Content
from tfenv.testing._crash.journal import Edited
from tfenv.testing._crash.tearing import (
    LOST,
    PAGE_BYTES,
    SECTOR_BYTES,
    Damages,
    Landed,
    Span,
    Unsynced,
    page_boundaries,
    sector_near_middle,
)


class _Size(NamedTuple):
    """The size on disk is `length`, and comes from the edit `number`, or from none with 0."""

    number: int
    length: int
    keeps_old_bytes: bool = False


class Sectors:
    """The ways to damage a file. It is cut into cells: runs of sectors that share one fate.

    Unless it is `ordered`, a new size may reach the disk without the truncation before it.
    """

    def __init__(self, file: Unsynced, *, ordered: bool) -> None:
        self._file, self._ordered = file, ordered
        self._old_lengths = _old_lengths(file)
        self._sizes = [*self._each_size()]
        extents = {n: _extent(file.edits[n], self._old_lengths[n]) for n in file.at_risk}
        extents = {n: (start, end) for n, (start, end) in extents.items() if start < end}
        points = sorted({point for extent in extents.values() for point in _cuts_in(*extent)})
        self._cells: list[tuple[Span, list[int]]] = [(s, []) for s in itertools.pairwise(points)]
        for number, (start, end) in extents.items():
            for index in range(bisect.bisect(points, start) - 1, bisect.bisect_left(points, end)):
                self._cells[index][1].append(number)
        self._cells = [cell for cell in self._cells if cell[1]]

    def each_way(self) -> Iterator[Damages]:
        """Yield every way, the least harmful first. Several may give the same bytes."""
        for size in reversed(self._sizes):
            counts = [
                range(len(numbers) if start < size.length else 0, -1, -1)
                for (start, _), numbers in self._cells
            ]
            for kept in itertools.product(*counts):
                yield self._damages(size, kept)

    def draw(self, chance: random.Random, horizon: int, odds: float) -> Damages:
        """Lose all edits after `horizon`, and let each cell lag behind with these odds."""
        sizes = [size for size in self._sizes if size.number <= horizon]
        size = chance.choice(sizes) if chance.random() < max(odds, 0.25) else sizes[-1]
        # The sectors at the tail, where the surviving writes end, are the likeliest to lag.
        tail = max((n for n in self._file.at_risk if n <= horizon), default=0)
        tail_odds = chance.choice((odds, 0.5))
        kept = []
        for _, numbers in self._cells:
            count = bisect.bisect(numbers, horizon)
            is_tail = count and numbers[count - 1] == tail
            lags = count and chance.random() < (tail_odds if is_tail else odds)
            kept.append(chance.randrange(count) if lags else count)
        return self._damages(size, kept)

    def _each_size(self) -> Iterator[_Size]:
        yield _Size(0, len(self._file.data))
        has_shrunk = False
        for number in self._file.at_risk:
            edit, old = self._file.edits[number], self._old_lengths[number]
            on_the_way = page_boundaries(old, edit.length - old) if edit.data else ()
            if edit.length != old:
                for length in (*(old + at for at in on_the_way), edit.length):
                    if has_shrunk and not self._ordered:
                        yield _Size(number, length, keeps_old_bytes=True)
                    yield _Size(number, length)
            has_shrunk |= edit.length < old

    def _damages(self, size: _Size, kept: Sequence[int]) -> Damages:
        """`kept` says for each cell how many of its edits reached the disk."""
        landed: dict[int, list[Span]] = {number: [] for number in self._file.at_risk}
        for ((start, end), numbers), count in zip(self._cells, kept, strict=True):
            for spans in map(landed.__getitem__, numbers[:count]):
                spans.append((spans.pop()[0] if spans and spans[-1][1] == start else start, end))
        damages: Damages = {}
        reach = size.length  # From the edit that gave the size on, no byte lands beyond this.
        for number, spans in landed.items():
            edit, old = self._file.edits[number], self._old_lengths[number]
            start, end = _extent(edit, old)
            stop = end if number < size.number else min(end, reach)
            inside = [(max(a, start), min(b, stop)) for a, b in spans]
            there = tuple([(a, b) for a, b in inside if a < b])
            if edit.data is None:
                if number > size.number:
                    damages[number] = Landed(there, None) if there else LOST
                    if self._ordered and edit.length < old:
                        # Later writes went to new blocks, to which nothing leads.
                        reach = min(reach, _round_up(edit.length, PAGE_BYTES))
                elif size.keeps_old_bytes and number < size.number and edit.length < old:
                    damages[number] = LOST
            elif number == size.number:
                if there != ((start, end),) or size.keeps_old_bytes:
                    damages[number] = Landed(there, size.length)
            elif there != ((start, end),):
                length = edit.length if number < size.number and edit.length != old else None
                damages[number] = Landed(there, length) if there or length else LOST
        return damages


def has_whole_sectors(file: Unsynced, damages: Damages, content: Content) -> bool:
    """Tell whether `content`, which `damages` make of the file, follows this module's rule."""
    damaged = [number for number in file.at_risk if number in damages]
    last = itertools.islice(reversed(file.edits), len(damaged))
    if all(damages.get(number) is LOST for number in last):
        return True
    safe = {number: file.edits[number] for number in file.edits.keys() - file.at_risk}
    lengths = {len(file.data), *(edit.length for edit in file.edits.values())}
    lengths.update(edit.offset + len(edit.data) for edit in safe.values() if edit.data)
    size = len(content)
    if size not in lengths and (size % PAGE_BYTES or not min(lengths) < size < max(lengths)):
        return False
    starts = _doubtful_sectors(file, damages, damaged, size)
    wanted = {at: content[at : at + SECTOR_BYTES] for at in starts}
    held = {at: bytearray(file.data[at : at + SECTOR_BYTES]) for at in starts}
    for at, sector in held.items():
        sector += bytes(SECTOR_BYTES - len(sector))
        if sector.startswith(wanted[at]):
            del wanted[at]
    for number, edit in file.edits.items():
        start, end = (
            (edit.offset, edit.offset + len(edit.data)) if edit.data else (edit.length, size)
        )
        first, stop = bisect.bisect(starts, start - SECTOR_BYTES), bisect.bisect_left(starts, end)
        for at in filter(wanted.__contains__, starts[first:stop]):
            low, high = max(start, at), min(end, at + SECTOR_BYTES)
            part = edit.data[low - start : high - start] if edit.data else bytes(max(high - low, 0))
            held[at][low - at : low - at + len(part)] = part
            # What a sync saves of a sector's other bytes is not promised, so anything goes there.
            if number in safe or held[at].startswith(wanted[at]):
                del wanted[at]
    return not wanted


def overtakes_a_truncation(file: Unsynced, damages: Damages) -> bool:
    """Tell whether a truncation was lost, and something that needs it was kept."""
    old_lengths, reach = _old_lengths(file), None
    for number in file.at_risk:
        edit, damage = file.edits[number], damages.get(number)
        if edit.data is None and damage is not None:
            if reach is None and edit.length < old_lengths[number]:
                reach = _round_up(edit.length, PAGE_BYTES)
        elif reach is None or damage is LOST:
            continue
        elif isinstance(damage, Landed):
            if damage.length is not None or damage.spans[-1][1] > reach:
                return True
        elif edit.data is None or edit.offset + len(edit.data) > reach:
            return True
    return False


def _doubtful_sectors(file: Unsynced, damages: Damages, damaged: list[int], size: int) -> list[int]:
    """Return where each sector starts in which an edit or a tear begins or ends.

    Any other is covered by each edit wholly or not at all, and so holds what one of them left.
    """
    points, low = {len(file.data)}, size
    for edit in file.edits.values():
        points.update((edit.length, edit.offset, edit.offset + len(edit.data or b"")))
    for number in damaged:
        edit, damage = file.edits[number], damages[number]
        low = min(low, edit.offset if edit.data else min(edit.length, len(file.data)))
        if not isinstance(damage, Landed):
            points.update(edit.offset + at for at in (damage.start, damage.end, damage.stop or 0))
    starts = {point - point % SECTOR_BYTES for point in points if point % SECTOR_BYTES}
    return sorted(at for at in starts if low - SECTOR_BYTES < at < size)


def _old_lengths(file: Unsynced) -> dict[int, int]:
    lengths = [len(file.data), *(edit.length for edit in file.edits.values())]
    return dict(zip(file.edits, lengths, strict=False))


def _extent(edit: Edited, old_length: int) -> Span:
    """Return the bytes that an edit changes in place. A truncation zeroes the rest of its page."""
    if edit.data is None:
        return edit.length, min(_round_up(edit.length, PAGE_BYTES), old_length)
    return edit.offset, edit.offset + len(edit.data)


def _cuts_in(start: int, end: int) -> Iterator[int]:
    yield start - start % SECTOR_BYTES
    yield _round_up(end, SECTOR_BYTES)
    yield from (start + at for at in page_boundaries(start, end - start))
    if middle := sector_near_middle(start, end - start):
        yield start + middle


def _round_up(offset: int, unit: int) -> int:
    return offset + -offset % unit
