"""Writes down the steps of a run, as an interleaving to read and a fingerprint to compare."""

from __future__ import annotations

import asyncio
import collections
import dataclasses
import itertools
import re
import sys
import zlib
from collections.abc import Callable
from typing import Any

from tfenv._text import printable
from tfenv.testing import _source
from tfenv.testing._sim import packages
from tfenv.testing._sim.core.scheduler import Scheduler
from tfenv.testing._sim.core.steps import Action, Wait
from tfenv.testing._sim.core.task import Task
from tfenv.testing._sim.report import messages
from tfenv.testing._source import Site

# A longer run shows only the rows around each forced switch, each thread's last, and its own last.
_MOST_ROWS_SHOWN_WHOLE, _MOST_ROWS_IN_A_REPLAY = 60, 10_000
_ROWS_AROUND_A_SWITCH, _MOST_SWITCHES, _LAST_ROWS = 5, 20, 20
_MOST_THREADS, _LAST_ROWS_OF_A_THREAD = 10, 8
_MOST_FAULTS = 100
_MAX_SOURCE_WIDTH = 60
_CHOSEN = "<- the next thread goes out of turn"
_VERBS = {Action.ACQUIRE: "acquires", Action.RELEASE: "releases", Action.YIELD: "yields"}
_VERBS[Action.RESUME] = "goes on"
_BEFORE_WHAT_THEY_STAND_FOR = (Action.LINE, Action.OPCODE, Action.ACQUIRE)


@dataclasses.dataclass(eq=False)
class _Row:
    """Consecutive steps of one thread on one line."""

    task: Task
    site: Site | None
    library_site: Site | None
    elapsed_seconds: float
    actions: list[Action]
    coroutine: str = ""  # This names the asyncio task that the thread was running.
    delay_seconds: float = 0
    fault: str = ""  # Its first line is the row's note, and the others come below the row.
    number: int = 0
    is_left: bool = False  # The next row is another thread's.
    is_forced: bool = False  # The schedule chose who was to run next.

    @property
    def line(self) -> object:
        """What consecutive steps must share to make one row."""
        sites = [site and site[:2] for site in (self.site, self.library_site)]
        apart = self if self.fault else self.actions == [Action.END]
        return self.task, self.coroutine, sites, self.elapsed_seconds, apart

    @property
    def is_direct(self) -> bool:
        """The steps are the shown line's own, and not those inside a call that it makes."""
        site = self.library_site or self.site
        return site is not None and not site.call

    @property
    def is_yet_to_happen(self) -> bool:
        return self.is_direct and self.actions[-1] in _BEFORE_WHAT_THEY_STAND_FOR


class Interleaving:
    def __init__(self, count_switches: Callable[[], int], *, is_replay: bool) -> None:
        self._count_switches = count_switches
        self._switches_seen = 0
        self._checksum = 0
        most_rows = _MOST_ROWS_IN_A_REPLAY if is_replay else _MOST_ROWS_SHOWN_WHOLE
        self._rows: collections.deque[_Row] = collections.deque(maxlen=most_rows)
        self._latest: dict[Task, collections.deque[_Row]] = {}
        self._coroutines: dict[int, str] = {}
        # Each list holds the rows around one forced switch, and the last may be filling up still.
        self._surroundings: collections.deque[list[_Row]] = collections.deque(maxlen=_MOST_SWITCHES)
        self._rows_to_keep = 0
        self._faults: collections.deque[_Row] = collections.deque(maxlen=_MOST_FAULTS)

    def on_step(self, scheduler: Scheduler, action: Action, wait: Wait | None) -> None:
        task, elapsed_seconds = scheduler.running, scheduler.time.elapsed_seconds()
        self._checksum = zlib.crc32(f"{task.number}{action.name}".encode(), self._checksum)
        if (switches := self._count_switches()) > self._switches_seen:
            self._switches_seen, self._rows_to_keep = switches, _ROWS_AROUND_A_SWITCH
            latest_first = itertools.islice(reversed(self._rows), _ROWS_AROUND_A_SWITCH)
            self._surroundings.append(list(latest_first))
            if self._rows and action not in (Action.TIMERS, Action.HELD_UP, Action.FAULT):
                self._rows[-1].is_forced = True
        latest = self._latest[task][-1] if task in self._latest else None
        if latest and latest is not self._rows[-1] and latest.is_yet_to_happen:
            sites = latest.site, latest.library_site
            self._add(_Row(task, *sites, elapsed_seconds, latest.actions[-1:], latest.coroutine))
        coroutine: Any = asyncio.current_task() if asyncio._get_running_loop() else None
        if wait and action is Action.RESUME:
            coroutine = wait.target
            site, library_site = _suspended_at(coroutine)
            if not (site or library_site):
                return
        else:
            frame = None if action is Action.END else sys._getframe()
            site, library_site = _source.site_of(frame), packages.library_site(frame)
            del frame  # This cycle would put off finalizers, as no other run does.
        if not (site and site.is_users):
            site, library_site = library_site, None
        row = _Row(task, site, library_site, elapsed_seconds, [action], self._name_of(coroutine))
        if action in (Action.ACQUIRE, Action.RELEASE) and not row.is_direct:
            row.actions = [Action.CALL]  # The lock is not the line's own, but some callee's.
        if action is Action.HELD_UP and wait and wait.deadline_nanos:
            row.delay_seconds = (wait.deadline_nanos - scheduler.time.monotonic_nanos) / 1e9
        self._add(row)
        if action is Action.FAULT and wait:
            self._rows[-1].fault = str(wait.target)
            self._faults.append(self._rows[-1])

    def _name_of(self, coroutine: asyncio.Task[Any] | None) -> str:
        """Count unnamed tasks afresh, since asyncio's numbers run on from one run to the next."""
        if coroutine is None:
            return ""
        if not (number := re.fullmatch(r"Task-(\d+)", coroutine.get_name())):
            return f"/{coroutine.get_name()}"
        return self._coroutines.setdefault(int(number[1]), f"/task-{len(self._coroutines) + 1}")

    def _add(self, row: _Row) -> None:
        last = self._rows[-1] if self._rows else None
        if last and last.line == row.line:
            last.actions = [each for each in last.actions if each not in row.actions] + row.actions
            last.delay_seconds = row.delay_seconds
            return
        if last:
            row.number, last.is_left = last.number + 1, last.task is not row.task
        self._rows.append(row)
        self._latest.setdefault(row.task, collections.deque(maxlen=_LAST_ROWS_OF_A_THREAD)).append(
            row
        )
        if self._rows_to_keep:
            self._rows_to_keep -= 1
            self._surroundings[-1].append(row)

    def fingerprint(self, error: BaseException) -> int:
        return zlib.crc32(type(error).__qualname__.encode(), self._checksum)

    def format(self) -> str:
        """Return a table of thread, place, source, and what happened there."""
        rows = list(self._rows)
        if rows and rows[0].number:
            groups = [*self._surroundings, *list(self._latest.values())[:_MOST_THREADS]]
            kept = {*rows[-_LAST_ROWS:], *self._faults, *itertools.chain(*groups)}
            rows = sorted(kept, key=lambda row: row.number)
        names = messages.distinct_names(self._latest)
        table: list[tuple[str, ...] | str] = []
        previous = None
        for row in rows:
            if skipped := row.number - (previous.number + 1 if previous else 0):
                table.append(f"... {skipped} {'more' if previous else 'earlier'} lines")
                previous = previous and dataclasses.replace(previous, site=None)
            if row.elapsed_seconds != (previous.elapsed_seconds if previous else 0):
                table.append(f"-- at {row.elapsed_seconds:.12g} s --")
            name = printable(names[row.task] + row.coroutine)
            table += [(name, *cells) for cells in _lines(row, previous)]
            table += [f"    {line}" for line in row.fault.splitlines()[1:]]
            previous = row
        if previous and previous.number >= len(rows):
            table.append(f"A replay shows every line, up to {_MOST_ROWS_IN_A_REPLAY:,}.")
        columns = zip(*(each for each in table if isinstance(each, tuple)), strict=True)
        widths = [max(map(len, column)) for column in columns]
        lines = [e if isinstance(e, str) else "  ".join(map(str.ljust, e, widths)) for e in table]
        return "\n".join(f"  {line.rstrip()}" for line in lines)


def _suspended_at(coroutine: asyncio.Task[Any]) -> tuple[Site | None, Site | None]:
    """Return a task's innermost line of the user's, and that of a package which it has called."""
    site = library_site = None
    for each in messages.awaits(coroutine.get_coro()):
        if each.is_users:
            site, library_site = each, None
        elif packages.is_shown(each.filename):
            library_site = each
    return site, library_site


def _lines(row: _Row, previous: _Row | None) -> list[tuple[str, str, str]]:
    if row.actions[-1] is Action.END:
        return [("", "(ends)", _CHOSEN * row.is_forced)]
    if row.site is None:
        return [("", "(in a library)", note)] if (note := _note(row)) else []
    if row.library_site is None:
        return [(row.site.place(), _source_text(row.site), _note(row))]
    inner = f"  {row.library_site.place()}", f"  {_source_text(row.library_site)}", _note(row)
    if (
        previous
        and previous.site
        and (previous.task, previous.site[:2]) == (row.task, row.site[:2])
    ):
        return [inner]
    return [(row.site.place(), _source_text(row.site), ""), inner]


def _note(row: _Row) -> str:
    actions, last = row.actions, row.actions[-1]
    ending = ""
    if row.fault:
        return f"<- {row.fault.splitlines()[0]}"
    if last is Action.HELD_UP:
        actions, ending = [], f"<- held up for {row.delay_seconds:g} s"
    elif Action.TIMERS in actions:
        actions, ending = [], "<- timers that are due together go in another order"
    elif last not in (*_VERBS, Action.CALL, Action.LINE, Action.OPCODE):
        actions, ending = [], f"waits for {last.value}"
    elif row.is_left and last not in (Action.YIELD, Action.RESUME):
        ending = "<- preempted"
        if row.is_yet_to_happen:
            actions = actions[:-1]
            ending += " inside this line" if last is Action.OPCODE else " before this"
    if row.is_forced and "<-" not in ending:
        ending = f"{ending} {_CHOSEN}".strip()
    verbs = ", ".join(_VERBS[each] for each in actions if row.is_direct and each in _VERBS)
    return f"{verbs} {ending}".strip()


def _source_text(site: Site) -> str:
    text = site.text()
    return text if len(text) <= _MAX_SOURCE_WIDTH else f"{text[: _MAX_SOURCE_WIDTH - 3]}..."
