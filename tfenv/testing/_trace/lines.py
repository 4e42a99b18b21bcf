"""Notes when each thread was on each of the user's lines, to match with the times in the log."""

from __future__ import annotations

import array
import bisect
import collections
import contextlib
import mmap
import sys
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from tfenv._fork import call_after_fork
from tfenv.testing._source import Site, runs_users_code, stack
from tfenv.testing._trace.notes import LINE, Notes

Line = tuple[str, int]
_TraceFunction = Callable[..., Any]

# A traced call stops twice for strace, so a line that took less than this made none.
_SHORTEST_CALL_NANOS = 5_000
_now = time.clock_gettime_ns  # freezegun leaves this one real.


class _Spans:
    def __init__(self) -> None:
        self.ends = array.array("q")
        self.lines: list[Line | None] = []


class Lines:
    """Follows the calling thread, and the threads and forks that start while it does."""

    def __init__(self, notes: Notes) -> None:
        self._notes = notes
        self._spans: dict[int, _Spans] = collections.defaultdict(_Spans)
        self._known: dict[Line | None, Line | None] = {}
        self._is_forked = False
        self._flag = mmap.mmap(-1, 1)  # Forked children share this, and so learn of the end.
        call_after_fork(Lines._forked, self)

    @property
    def is_following(self) -> bool:
        return bool(self._flag[0])

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        """Any trace function that is set already, such as coverage's, goes on getting events."""
        for_threads = threading.gettrace()
        here = _Thread(self, sys.gettrace())
        frames = {each: each.f_trace for each in stack(sys._getframe()) if runs_users_code(each)}

        def start_thread(frame: FrameType, event: str, argument: Any) -> Any:
            thread = _Thread(self, for_threads)
            sys.settrace(thread.trace)
            return thread.trace(frame, event, argument)

        self._flag[0] = 1
        try:
            here.move_to(sys._getframe())
            for frame, theirs in frames.items():
                frame.f_trace = here.trace_of(frame, theirs)
            threading.settrace(start_thread)
            sys.settrace(here.trace)
            yield
        finally:
            if threading.gettrace() is start_thread:
                threading.settrace(for_threads)
            if sys.gettrace() is here.trace:  # A debugger may have taken over.
                sys.settrace(here.theirs)
                here.move_to(None)
                for frame, theirs in frames.items():
                    frame.f_trace = theirs
            if not self._is_forked:
                self._flag[0] = 0

    def add(self, task: int, end: int, line: Line | None) -> None:
        """Note that a thread was on a line from the end of its last span until `end`."""
        if self._is_forked:
            self._notes.send(LINE, line)
            return
        spans = self._spans[task]
        if spans.lines and spans.lines[-1] == line:
            spans.ends[-1] = end
        else:
            spans.lines.append(self._known.setdefault(line, line))
            spans.ends.append(end)

    def site_at(self, task: int, moment: int) -> Site | None:
        spans = self._spans[task]
        index = bisect.bisect_left(spans.ends, moment)
        line = spans.lines[index] if index < len(spans.ends) else None
        return Site(*line) if line else None

    def _forked(self) -> None:
        self._is_forked = True


class _Thread:
    def __init__(self, lines: Lines, theirs: _TraceFunction | None) -> None:
        self.theirs = theirs
        self.trace = self._on_call  # One bound method, so that it can be compared by identity.
        self._lines = lines
        self._task = threading.get_native_id()
        self._line: Line | None = None
        self._since = 0

    def move_to(self, frame: FrameType | None) -> None:
        """End the span of the last line, and begin that of the user's line nearest `frame`."""
        while frame and not runs_users_code(frame):
            frame = frame.f_back
        self._begin((frame.f_code.co_filename, frame.f_lineno) if frame else None)

    def trace_of(self, frame: FrameType, theirs: _TraceFunction | None) -> _TraceFunction:
        def on_event(frame: FrameType, event: str, argument: Any) -> Any:
            nonlocal theirs
            if theirs:
                theirs = theirs(frame, event, argument) or theirs
            if not self._lines.is_following:
                return theirs
            if event == "line":
                self._begin((frame.f_code.co_filename, frame.f_lineno))
            elif event == "return":
                self.move_to(frame.f_back)
            return None  # The frame then keeps the trace function that it has.

        frame.f_trace_lines = True
        return on_event

    def _begin(self, line: Line | None) -> None:
        now = _now(time.CLOCK_REALTIME)
        if now - self._since >= _SHORTEST_CALL_NANOS:
            self._lines.add(self._task, now, self._line)
            now = _now(time.CLOCK_REALTIME)
        self._line, self._since = line, now

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        for_frame = None
        if self.theirs:
            for_frame = self.theirs(frame, event, argument)
            if (installed := sys.gettrace()) is not self.trace:  # Coverage installs itself anew.
                self.theirs = installed
                sys.settrace(self.trace)
        if not runs_users_code(frame):
            return for_frame
        if not self._lines.is_following:
            sys.settrace(self.theirs)
            return for_frame
        self.move_to(frame)
        return self.trace_of(frame, for_frame)
