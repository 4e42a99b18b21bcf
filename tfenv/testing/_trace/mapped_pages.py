"""Turns the readings of a mapped file into writes, of the pages that no call has explained."""

from __future__ import annotations

from collections.abc import Iterator

from tfenv.testing._crash.contents import BLOCK_BYTES, Content
from tfenv.testing._crash.tearing import PAGE_BYTES
from tfenv.testing._trace.events import MappingRead
from tfenv.testing._trace.names import Node
from tfenv.testing._trace.unlogged import DiskAtEnd

# As with plain writes, the first mebibyte is kept in single pages and the rest is joined.
_JOINED_BYTES = 1 << 20


class MappedPages:
    def __init__(self, disk: DiskAtEnd) -> None:
        self._disk = disk
        self._last_readings: dict[Node, bytearray] = {}

    def changes(self, reading: MappingRead, known: Content | bytearray) -> list[tuple[int, bytes]]:
        """Return the offset and bytes of each write that takes `known` to what was read."""
        found = self._whole(reading)
        size = min(len(found), len(known))
        spans: list[range] = []
        for count, at in enumerate(_differing_pages(found, known, size)):
            joins = count * PAGE_BYTES > _JOINED_BYTES and at not in reading.edges
            joins = joins and spans[-1].stop == at and len(spans[-1]) < _JOINED_BYTES
            spans.append(range(spans.pop().start if joins else at, min(at + PAGE_BYTES, size)))
        return [(span.start, bytes(found[span.start : span.stop])) for span in spans]

    def _whole(self, reading: MappingRead) -> bytes | bytearray:
        if reading.size is None:
            return self._disk.data(reading.node) or b""
        if reading.is_first or reading.node not in self._last_readings:
            self._last_readings[reading.node] = bytearray()
        whole = self._last_readings[reading.node]
        # The relay compares whole blocks, in which what lies past the file's end counts as zeros.
        length = reading.size + -reading.size % BLOCK_BYTES
        del whole[length:]
        whole += bytes(length - len(whole))
        for offset, page in reading.pages:
            whole[offset : offset + PAGE_BYTES] = page.read()
        return whole[: reading.size]


def _differing_pages(
    one: bytes | bytearray, other: Content | bytearray, size: int
) -> Iterator[int]:
    for start in range(0, size, BLOCK_BYTES):
        stop = min(start + BLOCK_BYTES, size)
        if (ours := one[start:stop]) != (theirs := other[start:stop]):
            for at in range(0, stop - start, PAGE_BYTES):
                if ours[at : at + PAGE_BYTES] != theirs[at : at + PAGE_BYTES]:
                    yield start + at
