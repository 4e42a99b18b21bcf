"""Watches a run, to tell where letting another thread go first could change the outcome."""

import ast
import functools
from types import FrameType
from typing import Any, NamedTuple

from tfenv.testing import _source
from tfenv.testing._sim.core.policy import TraceFunction
from tfenv.testing._sim.core.steps import READS, UNKNOWN, WRITES
from tfenv.testing._sim.core.task import Task
from tfenv.testing._sim.search import effects, statements
from tfenv.testing._sim.search.footprint import Footprint

# `effects` accounts for what these modules do when the user's code calls them.
_ACCOUNTED_FOR = ("_weakrefset", "contextlib", "queue", "tfenv.env", "tfenv.threads.", "threading")
# These modules call a thread's function, and share nothing else until it is joined.
_RUNNERS = ("threading", "tfenv.threads._thread", "tfenv.threads._launch")


class _Thread:
    def __init__(self, parent: "_Thread | None", after: "dict[_Thread, int]") -> None:
        self.parent = parent
        # Whatever this thread does next follows each of those threads' strides up to that index.
        self.after = after
        self.calls: list[_Call] = []
        self.outermost_calls = 0
        # The thread runs one function of the user's, with no library of any other kind around it.
        self.is_plain = False


class _Call(NamedTuple):
    frame: FrameType
    # A statement goes on using values that it has loaded, so its footprint only ever grows.
    footprints: dict[ast.AST | None, Footprint]


class _Stride:
    def __init__(self, thread: _Thread, moment_nanos: int) -> None:
        self.thread = thread
        self.after = thread.after
        self.moment_nanos = moment_nanos
        self.footprint = Footprint()


class Strides:
    """An `Observer`."""

    def __init__(self) -> None:
        self._strides: list[_Stride] = []
        self._threads: dict[int, _Thread] = {}  # The key is the id of a `threading.Thread`.
        self._task: Task | None = None

    def next_index(self) -> int:
        return len(self._strides)

    def contested(self) -> set[int]:
        """Return the strides that conflict with a later one which could have come first."""
        found: set[int] = set()
        later: dict[tuple[_Thread, int], _Stride] = {}
        for index, stride in reversed(list(enumerate(self._strides))):
            if any(other.moment_nanos != stride.moment_nanos for other in later.values()):
                later.clear()
            if any(
                other.thread is not stride.thread
                and other.after.get(stride.thread, -1) < index
                and other.footprint.conflicts_with(stride.footprint)
                for other in later.values()
            ):
                found.add(index)
            merged = later.setdefault((stride.thread, id(stride.after)), stride)
            merged.footprint.add(stride.footprint)
        return found

    def begin_stride(self, task: Task, moment_nanos: int) -> None:
        if self._task is None:
            self._threads[id(task.thread)] = _Thread(None, {})
        self._task = task
        self._strides.append(_Stride(self._threads[id(task.thread)], moment_nanos))
        self._note_statement()

    def touch(self, target: object, writes: bool) -> None:
        footprint = self._strides[-1].footprint
        if target is UNKNOWN:
            footprint.is_unknown = True
        elif target is not None:
            footprint.touch(id(target), writes)

    def started(self, child: Task) -> None:
        parent = self._strides[-1].thread
        self._threads[id(child.thread)] = _Thread(
            parent, parent.after | {parent: self.next_index() - 1}
        )
        self.touch(child.thread, WRITES)

    def joins(self, thread: object, *, is_timed: bool) -> None:
        # Any other join goes differently if it comes before the thread's start, or its end.
        if is_timed or not self._is_own_child(thread):
            self.touch(thread, READS)

    def joined(self, thread: object) -> None:
        stride = self._strides[-1]
        if self._task and not self._task.no_preempt_depth and self._is_own_child(thread):
            child, own = self._threads[id(thread)], stride.thread.after
            latest = {key: max(index, own.get(key, -1)) for key, index in child.after.items()}
            stride.after = stride.thread.after = own | latest | {child: self.next_index()}
        else:
            self.touch(thread, READS)

    def trace(self, frame: FrameType, switch: TraceFunction | None) -> TraceFunction | None:
        stride = self._strides[-1]
        thread = stride.thread
        if _source.runs_users_code(frame):
            if not thread.calls:
                thread.outermost_calls += 1
                thread.is_plain = thread.outermost_calls == 1 and _is_called_by_runner(frame)
                if thread.is_plain and thread.parent:
                    stride.footprint = Footprint()  # Nothing but starting up has come before.
            thread.calls.append(_Call(frame, {}))
            return functools.partial(self._on_event, thread, switch)
        # A finalizer may run at any statement.
        is_called_by_user = thread.calls and frame.f_back is thread.calls[-1].frame
        if is_called_by_user and not _is_in(frame, _ACCOUNTED_FOR):
            stride.footprint.is_unknown = True
        return switch

    def _on_event(
        self, thread: _Thread, switch: TraceFunction | None, frame: FrameType, event: str, _: Any
    ) -> None:
        if switch:
            switch(frame, event, None)
        # Before Python 3.13, a copy of the locals that is older than the switch is written back.
        frame.f_locals  # noqa: B018
        if thread is self._strides[-1].thread and event in ("line", "return"):
            if event == "return":
                thread.calls.pop()
            self._note_statement()

    def _note_statement(self) -> None:
        stride = self._strides[-1]
        if not stride.thread.calls:
            stride.footprint.is_unknown |= not stride.thread.is_plain
            return
        frame, footprints = stride.thread.calls[-1]
        statement = statements.by_line(frame.f_code, frame.f_code.co_filename).get(frame.f_lineno)
        footprint = footprints.setdefault(statement, Footprint())
        if not footprint.is_unknown:
            effects.note(statement, frame, footprint)
        stride.footprint.add(footprint)

    def _is_own_child(self, thread: object) -> bool:
        child = self._threads.get(id(thread))
        return child is not None and child.parent is self._strides[-1].thread


def _is_in(frame: FrameType, modules: tuple[str, ...]) -> bool:
    module = str(frame.f_globals.get("__name__"))
    return _source.is_simulator(frame.f_code.co_filename) or module.startswith(modules)


def _is_called_by_runner(frame: FrameType) -> bool:
    return all(_is_in(each, _RUNNERS) for each in _source.stack(frame.f_back))
