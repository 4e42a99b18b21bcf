"""Keeps what trio remembers in its modules from passing between a run and the rest of the process.

It has a pool of idle threads, which the end of a run would leave dead, and it shuffles its tasks.
"""

import random
import sys
from typing import Any

_POOL, _LOOP = "trio._core._thread_cache", "trio._core._run"

State = dict[tuple[str, str], object]


def set_aside(seed: int) -> State:
    """Give trio, if it is loaded, new state for one run, and return what it had."""
    if _LOOP not in sys.modules:
        return {}
    order = {(_LOOP, "_r"): random.Random(seed), (_LOOP, "_ALLOW_DETERMINISTIC_SCHEDULING"): True}
    return _swap(order | _new_pool())


def put_back(earlier: State) -> None:
    if _LOOP in sys.modules:
        _swap(earlier or _new_pool())  # The run itself may have imported trio.


def _new_pool() -> State:
    kind: Any = getattr(sys.modules.get(_POOL), "ThreadCache", None)
    return {(_POOL, "THREAD_CACHE"): kind()} if kind else {}


def _swap(values: State) -> State:
    earlier = {(module, name): vars(sys.modules[module]).get(name) for module, name in values}
    for (module, name), value in values.items():
        setattr(sys.modules[module], name, value)
    return earlier
