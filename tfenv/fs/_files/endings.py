"""Whether a stream's writing ran to its end, when its user does not say.

An object is published whole, so half of one must never be. But `TextIOWrapper`, pandas and pyarrow
close a file even when their `with` block has failed, and `json.dump(x, open(...))` closes none.
Python tells a file neither, so this reads it from the caller's frames.
"""

from __future__ import annotations

import dis
import itertools
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple

_LEAVING_WITH_AN_EXCEPTION = dis.opmap["WITH_EXCEPT_START"]
_PLUMBING = ("tfenv", "fsspec", "upath", "contextlib")
_FRAMES_KEPT = 4
_AWAIT_BYTES = 8
_SWALLOWERS = ("suppress", "raises", "assertRaises", "assertRaisesRegex")
_RESUMABLE = 0x20 | 0x80 | 0x200  # These flags mark the code of generators and coroutines.


def _callers() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame := frame and frame.f_back:
        yield frame


def _package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _users_frames() -> Iterator[FrameType]:
    return (frame for frame in _callers() if _package_of(frame) not in _PLUMBING)


def is_error_swallowed() -> bool:
    """Say whether the caller is soundfile, whose C code takes a failed read for the file's end."""
    return any(_package_of(frame) == "soundfile" for frame in itertools.islice(_users_frames(), 1))


def failing_block() -> list[FrameType] | None:
    """If a `with` block is being left for an exception, return the frames that it has called."""
    called: list[FrameType] = []
    for frame in _callers():
        # An `async with` awaits its exit a few instructions after it has called it.
        reach = _AWAIT_BYTES if frame.f_code.co_flags & _RESUMABLE else 0
        recent = frame.f_code.co_code[max(frame.f_lasti - reach, 0) : frame.f_lasti + 1 : 2]
        if _LEAVING_WITH_AN_EXCEPTION in recent:
            return called
        called.append(frame)
    return None


def is_failing_block_of_fsspec() -> bool:
    """Say whether the innermost `with` block that is ending is fsspec's own, and has failed."""
    exits = (frame for frame in failing_block() or () if frame.f_code.co_name == "__exit__")
    if (frame := next(exits, None)) is None or _package_of(frame) != "fsspec":
        return False
    given = frame.f_locals
    return any(each is sys.exception() for each in (*given.values(), *given.get("args", ())))


def is_handlers_own_write() -> bool:
    """Say whether a failing block's handler makes this write, and no library that is closing."""
    called = [each for each in failing_block() or () if _package_of(each) != "tfenv"]
    frames = [each for each in called if _package_of(each) not in _PLUMBING]
    if not frames or any(word in f.f_code.co_name for f in called for word in ("close", "flush")):
        return False
    # A buffer that is flushed by a handler's `close()` holds only what the block had written.
    return not {"close", "flush", "__exit__"} & _names_in_call(frames[0])


def _names_in_call(frame: FrameType) -> set[object]:
    instructions = list(dis.get_instructions(frame.f_code))
    call = _span(instructions[_index_at(instructions, frame.f_lasti)])
    return {
        each.argval
        for each in instructions
        if _encloses(call, _span(each)) and each.opcode in dis.hasname
    }


_Span = tuple[tuple[int, int], tuple[int, int]]


def _index_at(instructions: list[dis.Instruction], offset: int) -> int:
    return max(number for number, each in enumerate(instructions) if each.offset <= offset)


def _span(instruction: dis.Instruction) -> _Span:
    line, end_line, column, end_column = (each or 0 for each in instruction.positions or (0,) * 4)
    return (line, column), (end_line, end_column)


def _encloses(outer: _Span, inner: _Span) -> bool:
    return outer[0] <= inner[0] and inner[1] <= outer[1]


class _Call(NamedTuple):
    """Where a frame stood. The frame itself is not kept, since it may refer to the file."""

    frame_id: int
    code: CodeType
    offset: int

    def may_have_caught(self) -> bool:
        """Say whether the function could have gone on after an exception from here on."""
        steps = [each for each in dis.get_instructions(self.code) if each.offset > self.offset]
        has_bare_except = any(
            (first.opname, second.opname) == ("PUSH_EXC_INFO", "POP_TOP")
            for first, second in itertools.pairwise(steps)
        )
        return (
            has_bare_except
            or any(each.opname in ("CHECK_EXC_MATCH", "CHECK_EG_MATCH") for each in steps)
            or not set(self.code.co_names).isdisjoint(_SWALLOWERS)
            or bool(self.code.co_flags & _RESUMABLE)
        )


class Opening:
    """Where a stream was opened, from which its drop shows whether all went well.

    An exception keeps the frames that it has left alive, so it delays the drop to some other place.
    """

    def __init__(self) -> None:
        frames = itertools.islice(_users_frames(), _FRAMES_KEPT)
        self._calls = [_Call(id(each), each.f_code, each.f_lasti) for each in frames]
        self._exception_at_opening = id(sys.exception())
        self._writer_id: int | None = None

    def note_first_write(self) -> None:
        self._writer_id = id(next(_users_frames(), None))

    def settle(self, publish: Callable[[], object], discard: Callable[[], object]) -> None:
        """Call one of the two for a file that has just lost its last reference."""
        known = [(call.frame_id, call.code) for call in self._calls]
        frames = list(_users_frames())
        frame = next((each for each in frames if (id(each), each.f_code) in known), None)
        if frame is None or id(sys.exception()) not in (id(None), self._exception_at_opening):
            discard()
            return
        depth = known.index((id(frame), frame.f_code))
        call, steps = self._calls[depth], list(dis.get_instructions(frame.f_code))
        then, now = (_index_at(steps, offset) for offset in (call.offset, frame.f_lasti))
        following = steps[then + 1]
        if then == now:  # The function that held the file has returned.
            ended = self._calls[:depth] if frame is frames[0] else []
            is_whole = bool(ended) and not any(each.may_have_caught() for each in ended)
        elif "CALL" in steps[now].opname and _encloses(_span(steps[now]), _span(steps[then])):
            if frame is frames[0] and not sys.gettrace():
                _after_compiled_call(frame, publish, discard)
                return
            # A debugger has the one place for that. Python code that failed would hold the file.
            is_by_python = self._writer_id != id(frame) or following.argval == "write"
            is_whole = self._writer_id is not None and is_by_python
        else:  # The variable that got the file may have been given another value.
            is_rebound = steps[now].opname.startswith(("STORE", "DELETE"))
            is_same = following.opname.startswith("STORE") and steps[now].argval == following.argval
            is_whole = is_rebound and is_same and not call.may_have_caught()
        (publish if is_whole else discard)()


def _after_compiled_call(
    frame: FrameType, publish: Callable[[], object], discard: Callable[[], object]
) -> None:
    """Wait for the frame's next step. `pickle.dump` drops its file before its error can be seen."""

    def on_next_step(_: FrameType, event: str, argument: Any) -> None:
        sys.settrace(None)
        frame.f_trace, frame.f_trace_opcodes = None, False
        (discard if event == "exception" else publish)()

    frame.f_trace, frame.f_trace_opcodes = on_next_step, True
    sys.settrace(lambda *call: None)
