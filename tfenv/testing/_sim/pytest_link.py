"""What the pytest plugin tells the simulator about the tests. It must stay quick to import."""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable
from typing import ClassVar

# Past this reading, a float is too coarse for the timers of an event loop.
_MOST_SECONDS_CARRIED = 2**28


class _EarlierTests:
    """The time that they passed, where monotonic time goes on so that no cache sees it go back.

    The blocks of one test all begin at the same reading, since a seed must give the same run.
    """

    def __init__(self) -> None:
        self.nanos = self._seconds = self._longest_block_seconds = 0

    def note_block(self, seconds: float) -> None:
        self._longest_block_seconds = max(self._longest_block_seconds, math.ceil(seconds))

    def begin_next_test(self) -> None:
        seconds, self._longest_block_seconds = self._seconds + self._longest_block_seconds, 0
        self._seconds = seconds if seconds < _MOST_SECONDS_CARRIED else 0
        self.nanos = self._seconds * 10**9


earlier_tests = _EarlierTests()


class RunningTest:
    current: ClassVar[RunningTest | None] = None

    def __init__(self, name: str, address: Callable[[], str], replay_token: str | None) -> None:
        self.address = address  # The address selects the test on a command line.
        self.replay_token = replay_token
        self.marked_body: object = None  # The `explore` marker runs the test as this body.
        self._name = name
        self._explorations = 0

    def next_exploration_id(self) -> int:
        """Name the test's next exploration, so that a token is replayed only where it belongs."""
        self._explorations += 1
        return zlib.crc32(f"{self._name!r}/{self._explorations}".encode())
