"""Time pieces of work in interleaved rounds, so that all meet the same noise."""

import gc
import importlib
import statistics
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple


class Row(NamedTuple):
    """One line of the table. `at_most` and `at_least` are targets for `value`."""

    name: str
    value: float
    unit: str
    detail: str = ""
    at_most: float | None = None
    at_least: float | None = None


def seconds(work: Callable[[], object]) -> float:
    gc.collect()
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def show_seconds(value: float) -> str:
    for unit, scale in (("s", 1), ("ms", 1e-3), ("us", 1e-6)):
        if value >= scale:
            return f"{value / scale:.3g} {unit}"
    return f"{value * 1e9:.3g} ns"


def take_turns(
    sides: Sequence[Callable[[], object]], rounds: int, before: Callable[[], object]
) -> list[list[float]]:
    """Return each side's seconds in each round. A first round warms all up and is dropped.

    `before` runs, untimed, ahead of every call. A different side begins each round.
    """
    taken: list[list[float]] = [[] for _ in sides]
    for number in range(rounds + 1):
        for turn in range(len(sides)):
            side = (number + turn + 1) % len(sides)
            before()
            taken[side].append(seconds(sides[side]))
    return [each[1:] for each in taken]


def median_ratio(ours: list[float], theirs: list[float]) -> float:
    return statistics.median(mine / peer for mine, peer in zip(ours, theirs, strict=True))


def ratio(
    name: str,
    ours: Callable[[], object],
    peer_name: str,
    peer: Callable[[], object],
    *,
    at_most: float | None = None,
    items: int = 1,
    rounds: int = 9,
    before: Callable[[], object] = lambda: None,
) -> Row:
    """Give the median of the rounds' ratios. Each call does `items` operations."""
    taken = take_turns((ours, peer), rounds, before)
    each = [show_seconds(statistics.median(side) / items) for side in taken]
    return Row(name, median_ratio(*taken), f"x {peer_name}", " against ".join(each), at_most)


def verdict(row: Row) -> str:
    if row.at_most is not None:
        return f"<= {row.at_most:g}" + ("" if row.value <= row.at_most else " MISSED")
    if row.at_least is not None:
        return f">= {row.at_least:g}" + ("" if row.value >= row.at_least else " MISSED")
    return ""


def print_rows(area: str) -> None:
    for row in importlib.import_module(f"benchmarks.bench_{area}").rows():
        value = f"{row.value:,.0f}" if row.value >= 100 else f"{row.value:.2f}"
        print(f"| {row.name} | {value} {row.unit} | {verdict(row)} | {row.detail} |", flush=True)
