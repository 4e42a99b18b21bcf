"""What the pytest plugin tells `explore` about the running test. It must stay quick to import."""

from __future__ import annotations

import zlib
from collections.abc import Callable
from typing import ClassVar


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
