"""Finds what the variables of the user's running code hold, and how they came to hold it."""

from __future__ import annotations

import dis
import functools
import itertools
from collections.abc import Container, Iterator
from types import CodeType, FrameType
from typing import NamedTuple

from tfenv.testing._source import runs_users_code, stack


class Variable(NamedTuple):
    """One that `is_in_turn` is a parameter, or the target of a `for` loop that is still running."""

    name: str
    value: object
    is_in_turn: bool


class _Store(NamedTuple):
    """A place that sets a variable, with the offsets of the `for` loops around it."""

    loops: list[range]
    is_a_target: bool


def variables_holding(ids: Container[int], innermost: FrameType | None) -> Iterator[Variable]:
    """Leave out those that a finished loop has merely left behind, and pytest's temporaries."""
    for frame in filter(runs_users_code, stack(innermost)):
        for name, value in [*frame.f_locals.items()]:
            if id(value) not in ids or not name.isidentifier():
                continue
            stores = _stores(frame.f_code, name)
            live = [each for each in stores if all(frame.f_lasti in loop for loop in each.loops)]
            if not stores:
                yield Variable(name, value, name in frame.f_code.co_varnames)
            elif live:
                yield Variable(name, value, any(each.is_a_target for each in live))


@functools.lru_cache(maxsize=256)
def _stores(code: CodeType, name: str) -> list[_Store]:
    loops: list[range] = []
    stores, is_a_target = [], False
    for step, following in itertools.pairwise(dis.get_instructions(code)):
        if name in _set_by(step):
            stores.append(_Store([loop for loop in loops if step.offset in loop], is_a_target))
        if step.opname == "FOR_ITER":
            loops.append(range(following.offset, step.argval))
        is_a_target &= step.opname.startswith(("STORE_", "UNPACK_", "EXTENDED_ARG"))
        is_a_target |= step.opname == "FOR_ITER"
    return stores


def _set_by(step: dis.Instruction) -> tuple[object, ...]:
    if not step.opname.startswith(("STORE_FAST", "STORE_NAME", "STORE_DEREF", "STORE_GLOBAL")):
        return ()
    names = step.argval if isinstance(step.argval, tuple) else (step.argval,)
    return names[: step.opname.count("STORE")]
