"""Tells the None of a function that only asserts from the None of a search that found nothing."""

from __future__ import annotations

import dis
import functools
import inspect
import itertools
import sys
from collections.abc import Callable
from types import CodeType, CoroutineType, FrameType
from typing import NamedTuple, TypeVar

T = TypeVar("T")

NOTHING = object()
_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class _Returns(NamedTuple):
    """`tail_calls` has the offsets of the calls whose result is returned as it is."""

    has_a_value: bool
    tail_calls: frozenset[int]


def result_of(function: Callable[[T], object], argument: T) -> object:
    """Call a function. Give `NOTHING` in place of a None from code that never returns a value.

    That code may be the function's own, or that of one whose result it hands on, as a lambda does.
    """
    own = getattr(inspect.unwrap(function), "__code__", None)
    # A profiler that is running could not be put back, so its user gets the benefit of the doubt.
    returns_nothing = bool(sys.getprofile() or (own and not _returns(own).has_a_value))
    caller: FrameType | None = sys._getframe()

    def follow(frame: FrameType, event: str, _: object) -> None:
        nonlocal caller, returns_nothing
        if event != "call" or not caller or frame.f_back is not caller:
            return
        is_first = caller.f_code is result_of.__code__
        if not (is_first or caller.f_lasti in _returns(caller.f_code).tail_calls):
            return
        if frame.f_code.co_flags & _RESUMABLE or frame.f_code.co_name == "__del__":
            return
        caller, returns = frame, _returns(frame.f_code)
        # A runner such as `asyncio.run` hands on the result of the coroutine that it is given.
        given = [each.cr_code for each in frame.f_locals.values() if type(each) is CoroutineType]
        returns_nothing = not all(_returns(code).has_a_value for code in [frame.f_code, *given])
        if returns_nothing or not returns.tail_calls:
            sys.setprofile(None)  # The answer is known, so the rest runs at full speed.

    try:
        if not returns_nothing:
            sys.setprofile(follow)
        result = function(argument)
    finally:
        if sys.getprofile() is follow:
            sys.setprofile(None)
        caller = None
    return NOTHING if result is None and returns_nothing else result


@functools.lru_cache(maxsize=256)
def _returns(code: CodeType) -> _Returns:
    steps = [each for each in dis.get_instructions(code) if each.opname != "NOP"]
    has_a_value, tail_calls = False, set[int]()
    ends = {step.offset for step in steps if step.opname == "RETURN_VALUE"}
    ends |= {step.offset for step in steps if step.opname == "JUMP_FORWARD" and step.argval in ends}
    # A result is swapped out of the way while a `with` block or a loop is left.
    leaving = ("SWAP", "LOAD_CO", "POP_")
    pairs = itertools.pairwise(steps)
    ends |= {a.offset for a, b in pairs if a.opname == "SWAP" and b.opname.startswith(leaving)}
    for before, step in zip([steps[0], *steps], steps, strict=False):
        if step.opname == "RETURN_CONST":
            has_a_value |= step.argval is not None
        elif step.opname == "RETURN_VALUE":
            is_none = before.opname.startswith("LOAD_CO") and before.argrepr == "None"
            has_a_value |= not is_none or _is_reached_with_a_value(step, steps)
        if step.offset in ends and before.opname.startswith("CALL"):
            tail_calls.update(range(before.offset, step.offset))
    # NumPy's assertions return each other's results in some branches, and nothing in the rest.
    is_an_assertion = code.co_name.startswith("assert")
    return _Returns(has_a_value and not is_an_assertion, frozenset(tail_calls))


def _is_reached_with_a_value(end: dis.Instruction, steps: list[dis.Instruction]) -> bool:
    """In `return x or None`, a jump passes over the None."""
    return any(step.opcode in dis.hasjrel and step.argval == end.offset for step in steps)
