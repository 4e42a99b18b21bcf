"""Content in blocks behaves as plain bytes do."""

import random

import pytest

from tfenv.testing._crash.contents import BLOCK_BYTES, Draft, as_content, blocks_of, filled_blocks


@pytest.mark.parametrize("seed", range(100))
def test_a_draft_matches_a_bytearray(seed):
    chance = random.Random(seed)

    def size():
        return max(chance.randrange(4) * BLOCK_BYTES + chance.choice([-1, 0, 0, 1, 777]), 0)

    expected = bytearray(chance.randbytes(size()))
    draft = Draft(as_content(bytes(expected)))
    for _ in range(6):
        if chance.random() < 0.3:
            draft.resize(length := size())
            expected[:] = expected[:length].ljust(length, b"\0")
        else:
            offset, data = size(), chance.randbytes(size() + 1)
            start, end = sorted(min(size(), len(data)) for _ in "se")
            draft.write(offset, data, filled_blocks(offset, data), start, end)
            expected[:] = expected.ljust(offset + start, b"\0")
            expected[offset + start : offset + end] = data[start:end]
        content, span = draft.content(), slice(size(), size())
        assert (bytes(content), content[span]) == (expected, expected[span])
        assert hash(content) == hash(as_content(bytes(expected)))


def test_a_draft_shares_the_blocks_that_it_did_not_change():
    before = as_content(bytes(3 * BLOCK_BYTES))
    draft = Draft(before)
    draft.write(BLOCK_BYTES + 1, b"x", (), 0, 1)
    pairs = zip(blocks_of(before), blocks_of(draft.content()), strict=True)
    assert [old is new for old, new in pairs] == [True, False, True]
