"""Keeps what trio remembers in its modules from passing between a run and the rest of the process.

It has a pool of idle threads, which the end of a run would leave dead, and it shuffles its tasks.
"""

import functools
import random
import sys
from collections.abc import Callable
from typing import Any


def set_aside(seed: int) -> Callable[[], None]:
    """Give trio, if it is loaded, new state for one run. Return what ends that."""
    return functools.partial(_put_back, _swap(_fresh(seed)))


def _put_back(earlier: dict[tuple[str, str], object]) -> None:
    if not earlier:  # If the run imported trio, only its threads must go.
        earlier = {key: value for key, value in _fresh(0).items() if key[1] == "THREAD_CACHE"}
    _swap(earlier)


def _fresh(seed: int) -> dict[tuple[str, str], object]:
    pools: Any = sys.modules.get("trio._core._thread_cache")
    if not hasattr(pools, "ThreadCache") or "trio._core._run" not in sys.modules:
        return {}
    return {
        ("trio._core._thread_cache", "THREAD_CACHE"): pools.ThreadCache(),
        ("trio._core._run", "_r"): random.Random(seed),
        ("trio._core._run", "_ALLOW_DETERMINISTIC_SCHEDULING"): True,
    }


def _swap(values: dict[tuple[str, str], object]) -> dict[tuple[str, str], object]:
    earlier = {(module, name): vars(sys.modules[module]).get(name) for module, name in values}
    for (module, name), value in values.items():
        setattr(sys.modules[module], name, value)
    return earlier
