"""One recording of a real folder, from the first scan to the checked journal."""

from __future__ import annotations

import contextlib
import itertools
import os
import stat
import time
from collections.abc import Collection, Iterator
from typing import NamedTuple

from tfenv.errors import (
    DataLossError,
    FailedPreconditionError,
    InvalidArgumentError,
    UnimplementedError,
)
from tfenv.fs._types._local import local_fs_type
from tfenv.testing._crash.journal import Journal
from tfenv.testing._source import Origin, Program
from tfenv.testing._trace import notes
from tfenv.testing._trace.check import check_replay
from tfenv.testing._trace.events import MappingRead, Step
from tfenv.testing._trace.follow import Follower
from tfenv.testing._trace.joining import join_writes
from tfenv.testing._trace.lines import Lines
from tfenv.testing._trace.log import read_calls
from tfenv.testing._trace.machine import Machine
from tfenv.testing._trace.names import Names, Node
from tfenv.testing._trace.printing import Printout
from tfenv.testing._trace.processes import is_running, read_processes, tasks_of
from tfenv.testing._trace.replay import Replay
from tfenv.testing._trace.scan import (
    Scan,
    behind_links,
    check_is_one_filesystem,
    first_change,
    scan,
    version,
)
from tfenv.testing._trace.tasks import Launch
from tfenv.testing._trace.tracer import Tracer, own_processes
from tfenv.testing._trace.unlogged import DiskAtEnd, all_that_entered

_ATTEMPTS_TO_START = 10
_MOST_GUESSES = 15


class Outcome(NamedTuple):
    """No state holds more than `most_bytes`.

    The paths in `differ` are not the same in every state, and `always_directories` always exist.
    Those in `behind_links` can be reached through a link that differs.
    """

    journal: Journal
    most_bytes: int
    has_other_owners: bool
    differ: set[str]
    behind_links: set[str]
    always_directories: set[str]
    warnings: list[str]


def first_scan(folder: str) -> Scan:
    if folder == "/":
        raise InvalidArgumentError("The root directory cannot be recorded", filename=folder)
    check_is_one_filesystem(folder)
    return scan(folder)


class Session:
    def __init__(self, folder: str, printout: Printout | None = None) -> None:
        self.folder = folder
        self.notes = notes.Notes()
        self.lines = Lines(self.notes)
        self.marks: dict[int, object] = {}  # The log has the `id` of each.
        self._printout = printout
        self._start = first_scan(folder)
        self._attempt = 0

    def begin(self, tracer: Tracer) -> None:
        """Record this process. Find a moment at which it and the folder are known together."""
        tracer.attach(pids := [pid for pid in own_processes() if pid != tracer.pid])
        for attempt in range(_ATTEMPTS_TO_START):
            self._attempt = attempt
            self.notes.send(notes.START, attempt)
            self._note_processes(pids)
            earlier, self._start = self._start, scan(self.folder, self._start)
            if not (changed := first_change(earlier, self._start)):
                self._machine = self._new_machine()
                return
        raise FailedPreconditionError(
            "The folder kept changing as the recording began. Start the writer inside the block",
            filename=changed,
        )

    def begin_in(self, tracer: Tracer, child: int) -> None:
        """Record a child that has the folder to itself. It sends the START note after this."""
        tracer.attach([child])
        self._note_processes([child])
        self._machine = self._new_machine()

    def finish(self, tracer: Tracer) -> Outcome:
        self.notes.send(notes.END)
        tracer.detach()
        return self._outcome(tracer, needs_end=True)

    def finish_in_child(self, tracer: Tracer, length_after_failed_close: int | None) -> Outcome:
        """Call this once the child and all that it started have been ended."""
        tracer.await_end()
        self._machine.length_after_failed_close = length_after_failed_close
        return self._outcome(tracer, needs_end=tracer.status != 0)

    def origin_at(self, task: int, moment: int) -> Origin:
        """Say where a thread was at some time, once the recording has finished."""
        return self._origin(task, moment, self._machine.launch_at(task, moment))

    def _note_processes(self, pids: list[int]) -> None:
        self._started_at = time.clock_gettime_ns(time.CLOCK_REALTIME)
        self._processes = read_processes(pids)

    def _new_machine(self) -> Machine:
        names, terminal = (
            Names(self.folder, self._start),
            self._printout and self._printout.terminal,
        )
        return Machine(names, tasks_of(self._processes.values(), names), terminal or None)

    def _outcome(self, tracer: Tracer, *, needs_end: bool) -> Outcome:
        tracer.check_room()
        end = scan(self.folder, self._start) if os.path.isdir(self.folder) else {}
        follower = Follower(self._machine, self.notes, self.marks, self.lines)
        try:
            if not follower.follow(read_calls(tracer.log), self._attempt) and needs_end:
                raise tracer.early_end()
            return self._replay(self._machine, end)
        except DataLossError as error:
            for guess in itertools.islice(_subsets(follower.cut_short), _MOST_GUESSES):
                with contextlib.suppress(OSError):
                    machine = self._new_machine()
                    machine.length_after_failed_close = self._machine.length_after_failed_close
                    again = Follower(machine, self.notes, self.marks, None, guess)
                    again.follow(read_calls(tracer.log), self._attempt)
                    return self._replay(machine, end)
            if reasons := self._machine.not_followed:
                message = f"The recording does not match the real folder. The program {reasons[-1]}"
                raise UnimplementedError(message) from error
            raise

    def _replay(self, machine: Machine, end: Scan) -> Outcome:
        disk = DiskAtEnd(end, self._started_at)
        nodes = all_that_entered(machine.names, disk)
        mapped = [node for node in nodes if node.is_mapped or node in machine.last_mapped]
        steps = [*join_writes(machine.steps), *(_last_reading(machine, node) for node in mapped)]
        # A folder in memory stands in for a disk, and only Btrfs has a journal of its own.
        fs_type = "btrfs" if local_fs_type(self.folder) == "btrfs" else "ext4"
        replay = Replay(nodes, steps, disk, fs_type)
        journal = replay.run(lambda s: self._origin(s.task, s.time, s.launch), self._printout)
        check_replay(journal, self.folder, end)
        before, after = ({(p, version(e.status)) for p, e in s.items()} for s in (self._start, end))
        differ = {path for path, _ in before ^ after}.union(*map(Node.paths, mapped))
        both = self._start.keys() & end.keys()
        return Outcome(
            journal,
            most_bytes=sum(len(node.data or b"") for node in nodes) + replay.added_bytes,
            has_other_owners=any(node.owner for node in nodes),
            differ=differ,
            behind_links=behind_links(differ, end),
            always_directories={path for path in both if stat.S_ISDIR(end[path].status.st_mode)},
            warnings=[*self._warnings(machine)],
        )

    def _warnings(self, machine: Machine) -> Iterator[str]:
        for path in sorted(machine.uses_invisible_io):
            yield (
                f"{path!r} was open for writing while io_uring or Linux AIO was in use. A sync made"
                " that way is not seen, so crash states may lose more than a real power cut would"
            )
        # A command should leave nothing running, but a block may well leave the workers of a pool.
        for pid, task in machine.tasks.items() if self._printout else ():
            if task.launch.parent and not task.launch.is_thread and is_running(pid):
                yield f"`{task.launch.command}` still ran as the recording ended"

    def _origin(self, task: int, moment: int, launch: Launch) -> Origin:
        if site := self.lines.site_at(task, moment):
            return site
        if during := self.lines.site_at(launch.main_task, moment):
            return Program(launch.command, is_thread=True, during=during)
        above = launch
        while above.parent and not (site := self.lines.site_at(above.parent_task, above.time)):
            above = above.parent
        return Program(launch.command, site, launch.is_thread)


def _last_reading(machine: Machine, node: Node) -> Step:
    """What was written since a mapped file was last read is put down to the line that mapped it."""
    reading = MappingRead(node, node.path(), None, [], ())
    step = machine.last_mapped.get(node) or Step(reading, 0, Launch("a mapping"), 0, 0, 0)
    return step._replace(event=reading, began=machine.line + 1, ended=machine.line + 1)


def _subsets(items: Collection[int]) -> Iterator[tuple[int, ...]]:
    for count in range(1, len(items) + 1):
        yield from itertools.combinations(items, count)
