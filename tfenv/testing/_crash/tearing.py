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
_MOST_PAGE_BOUNDARIES = 8


class Damage(NamedTuple):
    """The range of a write that missed the disk, and whether the new size got there anyway.

    A `start` below zero is in the hole that the write opened before itself.
    """

    start: int
    end: int
    resizes: bool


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
    return _tears(edit.offset % _PAGE_BYTES, len(edit.data), edit.hole) if edit.data else ()


@functools.lru_cache(maxsize=1024)
def _tears(offset: int, size: int, hole: int) -> tuple[Damage, ...]:
    boundaries = range(_PAGE_BYTES - offset, size, _PAGE_BYTES)
    boundaries = boundaries[:: -(-len(boundaries) // _MOST_PAGE_BOUNDARIES) or 1]
    splits = sorted({size // 2, *boundaries} - {0})
    # A tear one byte from either end breaks a record even if the middle falls between two.
    stops = sorted({1, size - 1, *splits} - {0, size})
    # XFS zeroes the pages of a hole, and saves each new size as it writes them back.
    in_hole = range(-offset, -hole, -_PAGE_BYTES)
    stops += sorted({*in_hole[:1], *in_hole[-1:]})
    return (
        *(Damage(at, size, False) for at in stops),
        *(Damage(at, size, True) for at in [0, *splits]),
        *(Damage(0, at, True) for at in splits),
        *(Damage(at, at + _PAGE_BYTES, True) for at in boundaries if at + _PAGE_BYTES < size),
    )


def _apply(draft: Draft, edit: Edited, damage: Damage | None) -> None:
    if edit.data is None:
        draft.resize(edit.length)
        return
    if damage and damage.start < 0:
        draft.resize(max(draft.length, edit.offset + damage.start))
        return
    size = len(edit.data)
    draft.write(edit.offset, edit.data, edit.filled, 0, damage.start if damage else size)
    if damage and damage.resizes:
        draft.write(edit.offset, edit.data, edit.filled, damage.end, size)
        # The new size holds even if an earlier truncation was lost.
        draft.resize(min(draft.length, edit.length))
