"""How large a recording may be."""

MOST_BYTES = 2 << 30  # The folder may hold this much, and the block may write this much to it.
MOST_ENTRIES = 100_000
MOST_LOG_BYTES = 10 << 30  # The log spends four bytes on each byte that is written anywhere.
LONGEST_LOGGED_WRITE = 256 << 20


def in_words(count: int) -> str:
    return f"{count >> 30} GiB" if count >> 30 else f"{count:,} bytes"
