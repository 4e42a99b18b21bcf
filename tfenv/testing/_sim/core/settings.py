"""The options of one run, as plain data that fits in a token."""

from collections.abc import Sequence
from typing import NamedTuple


class Settings(NamedTuple):
    max_steps: int
    stuck_after_seconds: float
    now_nanos: int
    jitter_nanos: int
    patience_steps: int  # A thread must poll for this many steps before time moves for it.
    preempt: str = "sync"
    packages: Sequence[str] = ()
    is_exploration: bool = False
    busy_steps: int | None = None  # After so many steps in one instant, time moves regardless.
    # If this is given, lines are switch points only so often, and `max_steps` does not count them.
    spare_lines: int | None = None
