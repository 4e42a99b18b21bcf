"""Makes a failing schedule short enough to read."""

from collections.abc import Callable

from tfenv.testing._sim.core import real
from tfenv.testing._sim.search.policies import ForcedSwitch

_MAX_ATTEMPTS = 500
_MAX_SECONDS = 10


def shrink(
    switches: list[ForcedSwitch],
    still_fails: Callable[[list[ForcedSwitch]], list[ForcedSwitch] | None],
) -> list[ForcedSwitch]:
    """Drop ever smaller spans of switches, for as long as the run fails in the same way.

    `still_fails` runs a script, and returns the switches that took effect, or None.
    """
    give_up = real.time.monotonic() + _MAX_SECONDS
    span, start = len(switches), 0
    shrank_in_this_round = False
    for _ in range(_MAX_ATTEMPTS):
        if not switches or real.time.monotonic() > give_up:
            break
        shorter = still_fails(switches[:start] + switches[start + span :])
        if shorter is not None:
            switches, shrank_in_this_round = shorter, True
        else:
            # A switch away and the switch back may have to go together, so small spans overlap.
            start += 1 if span <= 2 else span
        if start < len(switches):
            continue
        if span > 1:
            span, start = (span + 1) // 2, 0
        elif shrank_in_this_round:
            span, start, shrank_in_this_round = len(switches), 0, False
        else:
            break
    return switches
