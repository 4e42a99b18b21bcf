"""One recording of a real folder, from the first scan to the checked journal."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator
from typing import NamedTuple

from tfenv.errors import FailedPreconditionError, InvalidArgumentError
from tfenv.fs._types._local import local_fs_type
from tfenv.testing._crash.journal import Journal
from tfenv.testing._crash.recording import saw_no_change
from tfenv.testing._source import Origin, Program
from tfenv.testing._trace import notes
from tfenv.testing._trace.check import check_replay
from tfenv.testing._trace.events import Step
from tfenv.testing._trace.follow import TRACED_CALLS, Follower
from tfenv.testing._trace.joining import join_writes
from tfenv.testing._trace.lines import Lines
from tfenv.testing._trace.log import read_calls
from tfenv.testing._trace.machine import Machine
from tfenv.testing._trace.names import Names
from tfenv.testing._trace.printing import Printout
from tfenv.testing._trace.processes import is_running, read_processes, tasks_of
from tfenv.testing._trace.replay import Replay
from tfenv.testing._trace.scan import check_is_one_filesystem, first_change, scan
from tfenv.testing._trace.tracer import Tracer, own_processes
from tfenv.testing._trace.unlogged import DiskAtEnd, all_that_entered

_ATTEMPTS_TO_START = 10


class Outcome(NamedTuple):
    """No state holds more than `most_bytes`. `mapped` has the files mapped for writing."""

    journal: Journal
    most_bytes: int
    mapped: list[str]
    warnings: list[str]


class Session:
    def __init__(self, folder: str, printout: Printout | None) -> None:
        if folder == "/":
            raise InvalidArgumentError("The root directory cannot be recorded", filename=folder)
        check_is_one_filesystem(folder)
        self.folder = folder
        self.notes = notes.Notes()
        self.lines = Lines(self.notes)
        self.marks: dict[int, object] = {}  # The log has the `id` of each.
        self._printout = printout
        self._start = scan(folder)

    def begin(self, tracer: Tracer) -> None:
        """Find a moment at which the folder and the processes are known together."""
        tracer.attach(pids := own_processes(), TRACED_CALLS)
        for attempt in range(_ATTEMPTS_TO_START):
            self._attempt, self._started_at = attempt, time.clock_gettime_ns(time.CLOCK_REALTIME)
            self.notes.send(notes.START, attempt)
            processes = read_processes(pids)
            earlier, self._start = self._start, scan(self.folder, self._start)
            if not (changed := first_change(earlier, self._start)):
                self._names = Names(self.folder, self._start)
                self._tasks = tasks_of(processes.values(), self._names)
                return
        raise FailedPreconditionError(
            "The folder kept changing as the recording began. Start the writer inside the block",
            filename=changed,
        )

    def finish(self, tracer: Tracer) -> Outcome:
        self.notes.send(notes.END)
        tracer.detach()
        tracer.check_room()
        end = scan(self.folder, self._start) if os.path.isdir(self.folder) else {}
        names, printout = self._names, self._printout
        machine = Machine(names, self._tasks, printout.terminal if printout else None)
        follower = Follower(machine, self.notes, self.marks, self.lines)
        if not follower.follow(read_calls(tracer.log), self._attempt):
            raise tracer.early_end()
        disk = DiskAtEnd(end, self._started_at)
        nodes = all_that_entered(names, disk)
        # A folder in memory stands in for a disk, and only Btrfs has rules of its own.
        fs_type = "btrfs" if local_fs_type(self.folder) == "btrfs" else "ext4"
        replay = Replay(nodes, [*join_writes(machine.steps)], disk, fs_type)
        journal = replay.run(self._origin_of, printout)
        mapped = [node for node in nodes if node.is_mapped]
        check_replay(journal, self.folder, end, {p for node in mapped for p in node.paths()})
        most_bytes = sum(len(node.data or b"") for node in nodes) + replay.added_bytes
        paths = sorted({node.path() for node in mapped})
        return Outcome(journal, most_bytes, paths, [*self._warnings(journal, machine, paths)])

    def _warnings(self, journal: Journal, machine: Machine, mapped: list[str]) -> Iterator[str]:
        if saw_no_change(journal):
            yield f"This recording saw no change in {self.folder!r}"
        for path in mapped:
            yield (
                f"{path!r} was mapped for writing. Changes through a mapping are not seen, so"
                " every crash state has lost them"
            )
        for path in sorted(machine.uses_invisible_io):
            yield (
                f"{path!r} was open for writing while io_uring or Linux AIO was in use. A sync made"
                " that way is not seen, so crash states may lose more than a real power cut would"
            )
        # A command should leave nothing running, but a block may well leave the workers of a pool.
        for pid, task in machine.tasks.items() if self._printout else ():
            if task.launch.parent and not task.launch.is_thread and is_running(pid):
                yield f"`{task.launch.command}` still ran as the recording ended"

    def _origin_of(self, step: Step) -> Origin:
        if site := self.lines.site_at(step.task, step.time):
            return site
        launch = step.launch
        while launch.parent and not (site := self.lines.site_at(launch.parent_task, launch.time)):
            launch = launch.parent
        return Program(step.launch.command, site, step.launch.is_thread)
