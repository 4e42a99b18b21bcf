"""Writes down the steps of a run, as an interleaving to read and a fingerprint to compare."""

import collections
import dataclasses
import sys
import zlib
from collections.abc import Callable

from tfenv._text import printable
from tfenv.testing import _source
from tfenv.testing._sim import packages
from tfenv.testing._sim.core.scheduler import Scheduler
from tfenv.testing._sim.core.steps import Action, Wait
from tfenv.testing._sim.core.task import Task
from tfenv.testing._sim.report import messages
from tfenv.testing._source import Site

# A longer run shows only the rows around each forced switch, and its last ones.
_MOST_ROWS_SHOWN_WHOLE = 60
_ROWS_AROUND_A_SWITCH, _MOST_SWITCHES, _LAST_ROWS = 5, 20, 20
_MAX_SOURCE_WIDTH = 60
_VERBS = {Action.ACQUIRE: "acquires", Action.RELEASE: "releases", Action.YIELD: "yields"}
_BEFORE_WHAT_THEY_STAND_FOR = (Action.LINE, Action.OPCODE, Action.ACQUIRE)


@dataclasses.dataclass(eq=False)
class _Row:
    """Consecutive steps of one thread on one line."""

    task: Task
    site: Site | None
    library_site: Site | None
    elapsed_seconds: float
    actions: list[Action]
    delay_seconds: float = 0
    number: int = 0
    is_left: bool = False  # The next row is another thread's.

    @property
    def line(self) -> object:
        """What consecutive steps must share to make one row."""
        sites = [site and site[:2] for site in (self.site, self.library_site)]
        return self.task, sites, self.elapsed_seconds, self.actions == [Action.END]

    @property
    def is_direct(self) -> bool:
        """The steps are the shown line's own, and not those inside a call that it makes."""
        site = self.library_site or self.site
        return site is not None and not site.call

    @property
    def is_yet_to_happen(self) -> bool:
        return self.is_direct and self.actions[-1] in _BEFORE_WHAT_THEY_STAND_FOR


class Interleaving:
    def __init__(self, count_switches: Callable[[], int]) -> None:
        self._count_switches = count_switches
        self._switches_seen = 0
        self._checksum = 0
        self._rows: collections.deque[_Row] = collections.deque(maxlen=_MOST_ROWS_SHOWN_WHOLE)
        self._latest: dict[Task, _Row] = {}
        # Each list holds the rows around one forced switch, and the last may be filling up still.
        self._surroundings: collections.deque[list[_Row]] = collections.deque(maxlen=_MOST_SWITCHES)
        self._rows_to_keep = 0

    def on_step(self, scheduler: Scheduler, action: Action, wait: Wait | None) -> None:
        task, elapsed_seconds = scheduler.running, scheduler.time.elapsed_seconds()
        self._checksum = zlib.crc32(f"{task.number}{action.name}".encode(), self._checksum)
        if (switches := self._count_switches()) > self._switches_seen:
            self._switches_seen, self._rows_to_keep = switches, _ROWS_AROUND_A_SWITCH
            self._surroundings.append(list(self._rows)[-_ROWS_AROUND_A_SWITCH:])
        latest = self._latest.get(task)
        if latest and latest is not self._rows[-1] and latest.is_yet_to_happen:
            sites = latest.site, latest.library_site
            self._add(_Row(task, *sites, elapsed_seconds, latest.actions[-1:]))
        frame = None if action is Action.END else sys._getframe()
        site, library_site = _source.site_of(frame), packages.library_site(frame)
        if not (site and site.is_users):
            site, library_site = library_site, None
        row = _Row(task, site, library_site, elapsed_seconds, [action])
        if action is Action.HELD_UP and wait and wait.deadline_nanos:
            row.delay_seconds = (wait.deadline_nanos - scheduler.time.monotonic_nanos) / 1e9
        self._add(row)

    def _add(self, row: _Row) -> None:
        last = self._rows[-1] if self._rows else None
        if last and last.line == row.line:
            last.actions = [each for each in last.actions if each not in row.actions] + row.actions
            last.delay_seconds = row.delay_seconds
            return
        if last:
            row.number, last.is_left = last.number + 1, last.task is not row.task
        self._rows.append(row)
        self._latest[row.task] = row
        if self._rows_to_keep:
            self._rows_to_keep -= 1
            self._surroundings[-1].append(row)

    def fingerprint(self, error: BaseException) -> int:
        return zlib.crc32(type(error).__qualname__.encode(), self._checksum)

    def format(self) -> str:
        """Return a table of thread, place, source, and what happened there."""
        rows = list(self._rows)
        if rows and rows[0].number:
            kept = {*rows[-_LAST_ROWS:], *(row for each in self._surroundings for row in each)}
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
            table += [(printable(names[row.task]), *cells) for cells in _lines(row, previous)]
            previous = row
        columns = zip(*(each for each in table if isinstance(each, tuple)), strict=True)
        widths = [max(map(len, column)) for column in columns]
        lines = [e if isinstance(e, str) else "  ".join(map(str.ljust, e, widths)) for e in table]
        return "\n".join(f"  {line.rstrip()}" for line in lines)


def _lines(row: _Row, previous: _Row | None) -> list[tuple[str, str, str]]:
    if row.actions[-1] is Action.END:
        return [("", "(ends)", "")]
    if row.site is None:
        return [("", "(in a library)", _note(row))]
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
    if last is Action.HELD_UP:
        actions, ending = [], f"<- held up for {row.delay_seconds:g} s"
    elif Action.TIMERS in actions:
        actions, ending = [], "<- timers that are due together go in another order"
    elif last not in (*_VERBS, Action.CALL, Action.LINE, Action.OPCODE):
        actions, ending = [], f"waits for {last.value}"
    elif row.is_left and last is not Action.YIELD:
        ending = "<- preempted"
        if row.is_yet_to_happen:
            actions = actions[:-1]
            ending += " inside this line" if last is Action.OPCODE else " before this"
    verbs = ", ".join(_VERBS[each] for each in actions if row.is_direct and each in _VERBS)
    return f"{verbs} {ending}".strip()


def _source_text(site: Site) -> str:
    text = site.text()
    return text if len(text) <= _MAX_SOURCE_WIDTH else f"{text[: _MAX_SOURCE_WIDTH - 3]}..."
