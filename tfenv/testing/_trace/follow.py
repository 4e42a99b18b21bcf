"""Takes the machine through the log, call by call."""

from __future__ import annotations

import contextlib
import pickle
import struct
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from tfenv.testing._trace import file_calls, mapping_calls, name_calls, notes, task_calls
from tfenv.testing._trace.check import mismatch
from tfenv.testing._trace.events import Marked
from tfenv.testing._trace.lines import Lines
from tfenv.testing._trace.log import Call, Text, damaged
from tfenv.testing._trace.machine import RULES, Machine
from tfenv.testing._trace.names import Contradiction, path_of

TRACED_CALLS = tuple(name for name in RULES if name not in mapping_calls.ADDED_BY_THE_RELAY)

_FCHMODAT2 = "syscall_0x1c4"  # An older strace logs it under its number, without its path.
_WRITES = ("write", "writev", "pwrite64", "pwritev", "pwritev2")
_RESIZES = ("ftruncate", "truncate", "fallocate")


class Follower:
    """The log does not say whether a call took effect if its process was killed in it.

    Each such call is listed in `cut_short` by its line, and counts only if it is `taken_as_done`.
    """

    def __init__(
        self,
        machine: Machine,
        reader: notes.Notes,
        marks: Mapping[int, object],
        lines: Lines | None,
        taken_as_done: Collection[int] = (),
    ) -> None:
        self.cut_short: list[int] = []
        self._taken_as_done = taken_as_done
        self._machine = machine
        self._notes, self._marks, self._lines = reader, marks, lines
        self._done_early: set[Call] = set()

    def follow(self, calls: Iterator[Call], start: object) -> bool:
        """Follow all from the START note with this value. Tell whether the END note was there."""
        has_started = False
        for call in calls:
            try:
                note = self._notes.read(call)
                if not has_started:
                    has_started = note == (notes.START, start)
                elif not note:
                    self._take(call)
                elif note[0] == notes.END:
                    return True
                else:
                    self._take_note(call, *note)
            except (ValueError, LookupError, EOFError, struct.error, pickle.PickleError) as error:
                raise damaged(call.began) from error
        return False

    def _take_note(self, call: Call, kind: int, value: Any) -> None:
        if kind == notes.LINE:
            if self._lines:
                self._lines.add(call.task, call.time, value)
        else:
            self._begin(call)
            mark = self._marks[value] if kind == notes.KEPT_MARK else value
            self._machine.add(call, Marked(mark))

    def _take(self, call: Call) -> None:
        if call in self._done_early:
            self._done_early.remove(call)
            return
        self._begin(call)
        # Of two calls that overlap, the one that ended later may have taken effect first.
        others = [each for each in call.overlapping if _changes_names(each)]
        while True:
            try:
                self._apply(call)
                return
            except Contradiction as contradiction:
                directory = contradiction.slot[0]
                if others:
                    self._take_early(others.pop(0))
                elif directory.is_listed and not directory.is_within(self._machine.names.folder):
                    directory.is_listed = False  # Untraced processes may use what is outside.
                elif directory.is_within(self._machine.names.folder):
                    raise mismatch(path_of(contradiction.slot), "was not as recorded") from None
                else:
                    return

    def _begin(self, call: Call) -> None:
        self._machine.line = call.ended
        for other in call.overlapping:
            if other.name in task_calls.ACT_AT_ONCE:
                self._take_early(other)

    def _take_early(self, call: Call) -> None:
        if call not in self._done_early:
            with contextlib.suppress(Contradiction):
                self._apply(call)
                self._done_early.add(call)

    def _apply(self, call: Call) -> None:
        if call.name == _FCHMODAT2 and call.result == 0:
            self._machine.not_followed.append(
                "called fchmodat2, which this strace does not know. Install strace 6.6 or later"
            )
        if call.result is None and "ERESTART" not in call.remark and _may_change_files(call):
            self.cut_short.append(call.began)
            if call.began in self._taken_as_done:
                _take_as_done(call)
        if not ((rule := RULES.get(call.name)) and _took_effect(call)):
            return
        arguments = call.arguments.split(", ")
        if rule.form:
            arguments = rule.form.format(*arguments, all=call.arguments).split(", ")
        rule.handler(self._machine, call, arguments)


def _changes_names(call: Call) -> bool:
    return call.name in RULES and RULES[call.name].handler.__module__ == name_calls.__name__


def _may_change_files(call: Call) -> bool:
    if call.name in _WRITES:
        return "<\\x2f" in call.arguments  # The descriptor has a path, so it is no pipe or socket.
    if call.name.startswith("open"):
        return "O_CREAT" in call.arguments or "O_TRUNC" in call.arguments
    return call.name in _RESIZES or _changes_names(call)


def _take_as_done(call: Call) -> None:
    call.arguments = call.arguments.removesuffix(" <unfinished ...>")
    call.result = sum(map(Text.size, call.texts)) if call.name in _WRITES else 0
    if call.name.startswith(("open", "creat")):  # The file is then found by the path in the call.
        call.remark = "<\\x2f>(deleted)"


def _took_effect(call: Call) -> bool:
    if call.name == "msync" or (
        call.name in ("fsync", "fdatasync") and call.remark.startswith(file_calls.SYNC_ERRORS)
    ):
        return True
    return call.name == "close" or (call.result is not None and call.result >= 0)
