"""Writes down the steps of a run, as an interleaving to read and a fingerprint to compare."""

import collections
import itertools
import sys
import zlib
from typing import NamedTuple

from tfenv._text import printable
from tfenv.testing import _source
from tfenv.testing._sim.core.scheduler import Scheduler
from tfenv.testing._sim.core.steps import Action
from tfenv.testing._sim.core.task import Task
from tfenv.testing._sim.report import messages

_MAX_ROWS = 60
_MAX_SOURCE_WIDTH = 60
_VERBS = {Action.ACQUIRE: "acquires", Action.RELEASE: "releases", Action.YIELD: "yields"}


class _Row(NamedTuple):
    """Consecutive steps of one thread on one line."""

    task: Task
    site: _source.Site | None
    elapsed_seconds: float
    actions: list[Action]


class Interleaving:
    def __init__(self) -> None:
        self._checksum = 0
        self._rows: collections.deque[_Row] = collections.deque(maxlen=_MAX_ROWS)
        self._row_count = 0
        self._latest: dict[Task, _Row] = {}

    def on_step(self, scheduler: Scheduler, action: Action) -> None:
        task, elapsed_seconds = scheduler.running, scheduler.time.elapsed_seconds()
        self._checksum = zlib.crc32(f"{task.number}{action.name}".encode(), self._checksum)
        latest = self._latest.get(task)
        if latest and latest is not self._rows[-1] and _is_yet_to_happen(latest):
            self._add(_Row(task, latest.site, elapsed_seconds, latest.actions[-1:]))
        site = None if action is Action.END else _source.site_of(sys._getframe())
        self._add(_Row(task, site, elapsed_seconds, [action]))

    def _add(self, row: _Row) -> None:
        if self._rows and _line_of(self._rows[-1]) == _line_of(row):
            earlier = self._rows.pop()
            row.actions[:0] = [each for each in earlier.actions if each not in row.actions]
        else:
            self._row_count += 1
        self._rows.append(row)
        self._latest[row.task] = row

    def fingerprint(self, error: BaseException) -> int:
        return zlib.crc32(type(error).__qualname__.encode(), self._checksum)

    def format(self) -> str:
        """Return the last rows as a table: thread, place, source, and what happened there."""
        rows = list(self._rows)
        names = messages.distinct_names(self._latest)
        table = [
            (printable(names[row.task]), *_cells(row, following))
            for row, following in itertools.zip_longest(rows, rows[1:])
        ]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = []
        if self._row_count > len(rows):
            lines.append(f"... {self._row_count - len(rows)} earlier lines")
        elapsed_seconds = 0.0
        for row, cells in zip(rows, table, strict=True):
            if row.elapsed_seconds != elapsed_seconds:
                elapsed_seconds = row.elapsed_seconds
                lines.append(f"-- at {elapsed_seconds:.12g} s --")
            lines.append("  ".join(map(str.ljust, cells, widths)).rstrip())
        return "\n".join(f"  {line}" for line in lines)


def _line_of(row: _Row) -> object:
    """Return what consecutive steps must share to make one row."""
    return row.task, row.site and row.site[:2], row.elapsed_seconds, row.actions == [Action.END]


def _is_direct(row: _Row) -> bool:
    """Tell whether the steps are the reader's own, and not those inside a library call."""
    return row.site is not None and not row.site.call


def _is_yet_to_happen(row: _Row) -> bool:
    """Tell whether the row ends on a switch point that comes before what it stands for."""
    return _is_direct(row) and row.actions[-1] in (Action.LINE, Action.ACQUIRE)


def _cells(row: _Row, following: _Row | None) -> tuple[str, str, str]:
    actions, last = row.actions, row.actions[-1]
    if last is Action.END:
        return "", "(ends)", ""
    ending = ""
    if last not in (*_VERBS, Action.CALL, Action.LINE):
        actions, ending = [], f"waits for {last.value}"
    elif following is not None and following.task is not row.task and last is not Action.YIELD:
        ending = "<- preempted"
        if _is_yet_to_happen(row):
            actions, ending = actions[:-1], "<- preempted before this"
    verbs = ", ".join(_VERBS[each] for each in actions if _is_direct(row) and each in _VERBS)
    note = f"{verbs} {ending}".strip()
    if row.site is None:
        return "", "(in a library)", note
    text = row.site.text()
    if len(text) > _MAX_SOURCE_WIDTH:
        text = f"{text[: _MAX_SOURCE_WIDTH - 3]}..."
    return row.site.place(), text, note
