"""A file's bytes as a row of blocks, so that crash states share what they have in common.

A block keeps its hash, so a state costs little more than the blocks in which it is new.
"""

from __future__ import annotations

BLOCK_BYTES = 1 << 16
ZEROS = bytes(BLOCK_BYTES)

Block = bytes | memoryview


class Blocks:
    """Bytes that fill more than one block. Each block but the last is full."""

    __slots__ = ("blocks",)

    def __init__(self, blocks: tuple[Block, ...]) -> None:
        self.blocks = blocks

    def __len__(self) -> int:
        return (len(self.blocks) - 1) * BLOCK_BYTES + len(self.blocks[-1])

    def __hash__(self) -> int:
        return hash(self.blocks)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Blocks) and self.blocks == other.blocks

    def __bytes__(self) -> bytes:
        return b"".join(self.blocks)

    def __getitem__(self, span: slice) -> bytes:
        start, end, _ = span.indices(len(self))
        starts = range(start - start % BLOCK_BYTES, end, BLOCK_BYTES)
        return b"".join(
            memoryview(self.blocks[at // BLOCK_BYTES])[max(start - at, 0) : end - at]
            for at in starts
        )


# What fits in one block is always `bytes`, so that equal contents have equal hashes.
Content = bytes | Blocks


def as_content(data: Content) -> Content:
    """Cut bytes into blocks, without copying them."""
    if isinstance(data, Blocks) or len(data) <= BLOCK_BYTES:
        return data
    view = memoryview(data)
    return Blocks(tuple(view[at : at + BLOCK_BYTES] for at in range(0, len(view), BLOCK_BYTES)))


def blocks_of(content: Content) -> tuple[Block, ...]:
    if isinstance(content := as_content(content), Blocks):
        return content.blocks
    return (content,) if content else ()


def filled_blocks(offset: int, data: bytes) -> tuple[Block, ...]:
    """Return the blocks that a write fills from end to end."""
    starts = range(-offset % BLOCK_BYTES, len(data) - BLOCK_BYTES + 1, BLOCK_BYTES)
    return tuple(memoryview(data)[at : at + BLOCK_BYTES] for at in starts)


class Draft:
    """Content that is being changed. It copies a block only to change a part of it."""

    def __init__(self, content: Content) -> None:
        self.length = len(content)
        self._blocks: list[Block | bytearray] = [*blocks_of(content)]

    def write(
        self, offset: int, data: bytes, filled: tuple[Block, ...], start: int, end: int
    ) -> None:
        """Make bytes `[start:end]` of a write whose `filled_blocks` are `filled`."""
        low, high = offset + start, offset + end
        if low > self.length:
            self.resize(low)
        first, last = -(-low // BLOCK_BYTES), high // BLOCK_BYTES
        if first > last:
            self._patch(low, data[start:end])
        else:
            skipped = -(-offset // BLOCK_BYTES)
            self._patch(low, data[start : first * BLOCK_BYTES - offset])
            self._blocks[first:last] = filled[first - skipped : last - skipped]
            self._patch(last * BLOCK_BYTES, data[last * BLOCK_BYTES - offset : end])
        if high > self.length:
            self.length = high

    def resize(self, length: int) -> None:
        whole, rest = divmod(length, BLOCK_BYTES)
        if length < self.length:
            self._blocks[whole:] = [self._blocks[whole][:rest]] if rest else []
        else:
            self._patch(self.length, ZEROS[: min(-self.length % BLOCK_BYTES, length - self.length)])
            self._blocks += [ZEROS] * (whole - len(self._blocks))
            if rest and len(self._blocks) == whole:
                self._blocks.append(ZEROS[:rest])
        self.length = length

    def content(self) -> Content:
        if len(self._blocks) <= 1:
            return b"".join(self._blocks)
        return Blocks(tuple([bytes(b) if isinstance(b, bytearray) else b for b in self._blocks]))

    def _patch(self, offset: int, data: bytes) -> None:
        """Write inside one block."""
        if not data:
            return
        index, start = divmod(offset, BLOCK_BYTES)
        if index == len(self._blocks):
            self._blocks.append(bytearray())
        if not isinstance(block := self._blocks[index], bytearray):
            block = self._blocks[index] = bytearray(block)
        block[start : start + len(data)] = data
