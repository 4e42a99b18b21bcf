"""`each_fault`: runs the work on a copy of a folder, once for each call that can fail."""

from __future__ import annotations

import contextlib
import os
import select
import socket
import stat
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple, final

from tfenv.errors import OpError
from tfenv.testing._crash.contents import as_content
from tfenv.testing._crash.once import Once
from tfenv.testing._crash.snapshots import DirectorySnapshot, FileSnapshot
from tfenv.testing._crash.trials import (
    DEFAULT_SECONDS,
    DEFAULT_TRIALS,
    BaseTrial,
    Counter,
    Failure,
    Plan,
    check_arguments,
    check_has_run,
    check_untouched_run,
    mishap,
)
from tfenv.testing._source import Site
from tfenv.testing._trace import notes
from tfenv.testing._trace.failing import Failer
from tfenv.testing._trace.follow import TRACED_CALLS
from tfenv.testing._trace.forks import Ending, Fork, in_words
from tfenv.testing._trace.kept import (
    CopyPath,
    check_is_there,
    forget_those_kept,
    guarding_those_kept,
)
from tfenv.testing._trace.real_folder import Guard, forget_guards
from tfenv.testing._trace.recording import FolderRecording, FolderState
from tfenv.testing._trace.scan import Identity, Kind, Scan, behind_links, identity, owner_of, scan
from tfenv.testing._trace.scratch import Scratch
from tfenv.testing._trace.seccomp import Listener, hold_my_calls, this_processor
from tfenv.testing._trace.session import Outcome, Session, first_scan
from tfenv.testing._trace.tracer import Tracer, allow_tracer, find_strace

_ROOM_TO_WRITE = 256 << 20
_MILLISECONDS_PER_POLL = 50
_REMEDY = "It must use the path that it is given, or a command its current directory"


def each_fault(
    folder: str | os.PathLike[str],
    work: Callable[[Path], object],
    *,
    limit: int = DEFAULT_TRIALS,
    timeout: float = DEFAULT_SECONDS,
) -> Iterator[FolderTrial]:
    """Run `work(path)` on a fresh copy of a folder once for each call that it makes there.

    In each trial that one call fails: with ENOSPC where a full disk can cause it, and otherwise
    with EIO. The next call succeeds, whereas a disk may stay full. All code counts, with its
    threads and child processes, but writes through a mapping or io_uring never fail. If there are
    more than `limit` trials, they are a seeded sample that has each kind of call from each line.

    A `close` that fails loses what its file has grown by since its last sync, as on NFS. A write
    that crosses a 4,096-byte boundary has a second trial, in which it stops there and returns its
    count. One with `O_DIRECT` or flags of its own has none, and where a sandbox forbids
    `pidfd_getfd` it fails whole.

    The work runs in a forked child, so its changes to variables are not seen here, and whatever it
    leaves running is killed. A signal whose handler lacks SA_RESTART can interrupt a file call
    there, as on a network disk. It needs what `record` does, and Linux 5.5.

    Work that crashes, or outlasts `timeout` seconds, raises `AssertionError`. It raises
    `FailedPreconditionError` if the work fails untouched, makes no call in the copy, tries to
    change the real folder, or never repeats some call; and if the loop reads a file in the real
    folder that the trial has changed in its copy.
    """
    check_arguments(work, limit, timeout)
    return Once(_trials(Runs(folder, work, timeout), limit))


@final
class FolderTrial(BaseTrial[FolderState]):
    """One run of the work on a copy of a folder, in which one call failed.

    `str` names the call and your line.
    """

    def __init__(self, run: Run) -> None:
        assert run.failure and run.ending
        super().__init__(run.failure, run.ending.error, run.recording)
        self._path = run.path

    @property
    def path(self) -> Path:
        """The copy as the work left it. It lasts until the next trial, or the end of the loop.

        After that, this raises `FailedPreconditionError`, as do `exists` and `glob` on a kept path.
        """
        check_is_there(self._path)
        return CopyPath(self._path)


class Run(NamedTuple):
    """`failure` is what was done, and `ending` is None if the work hung."""

    path: Path
    failure: Failure | None
    ending: Ending | None
    recording: FolderRecording


class Runs:
    """Runs the work again and again, each time on a new copy."""

    def __init__(
        self, folder: str | os.PathLike[str], work: Callable[[Path], object], timeout: float
    ) -> None:
        self._strace, _ = find_strace(), this_processor()
        self.folder = os.path.realpath(os.fsdecode(folder))
        self.timeout, self._work, self._guard = timeout, work, Guard()
        self._entries = entries = first_scan(self.folder)
        self._files = {p for p, entry in entries.items() if not stat.S_ISDIR(entry.status.st_mode)}
        self._top = _as_snapshot(self.folder, entries)
        self.has_other_owners = any(owner_of(entry.status) for entry in entries.values())
        most_bytes = sum(len(entry.data) for entry in entries.values()) + _ROOM_TO_WRITE
        self._scratch = Scratch(
            self.folder, most_bytes, has_other_owners=self.has_other_owners, is_for_work=True
        )

    def close(self) -> None:
        self._guard.close()
        self._scratch.clear()

    def untouched(self) -> tuple[Run, list[Failure]]:
        """Run with no call failing, and return each failure that could be tried."""
        run, failer, session = self._run(None, Counter())
        possible = []
        for made in failer.made:
            failure = Failure(made.call, made.error, session.origin_at(made.task, made.time))
            possible += [failure, *[failure._replace(stops_short=True)] * made.stops_short]
        return run, possible

    def failing(self, failure: Failure, counter: Counter) -> Run | None:
        """Return None if the work ended and never made the call."""
        run, failer, session = self._run(failure, counter)
        if not (made := failer.failed):
            if what := self.mishap_in(run):
                raise mishap(None, what)
            return None
        # Work that hangs or crashes in a line never gets to say that it was on it.
        origin = session.origin_at(made.task, made.time)
        is_lost = self.mishap_in(run) and not isinstance(origin, Site)
        origin = (failure.origin or origin) if is_lost else origin
        done = Failure(made.call, failure.error, origin, stops_short=made.stops_short)
        return run._replace(failure=done)

    @contextlib.contextmanager
    def guarding(self, run: Run) -> Iterator[set[str]]:
        """Raise if the block reads a real file whose twin the run has changed. Give those files."""
        outcome, copy = run.recording._outcome, str(run.path)
        if isinstance(outcome, Outcome):
            changed = {self.folder + path.removeprefix(copy) for path in outcome.differ}
        else:
            changed = self._files | {self.folder + path.removeprefix(copy) for path in scan(copy)}
        files = changed & self._files
        self._guard.start(changed | behind_links(changed, self._entries), files)
        try:
            yield files
            self._guard.check()
        finally:
            self._guard.stop()

    def mishap_in(self, run: Run) -> str | None:
        if not run.ending:
            return f"hung: it had not ended after {self.timeout:g} seconds"
        status = run.ending.status
        return None if status is None else f"crashed: its process {in_words(status)}"

    def _run(self, failure: Failure | None, counter: Counter) -> tuple[Run, Failer, Session]:
        copy = self._scratch.path_of(self._top._replace())  # A new object is built anew.
        failer = Failer(self.folder, str(copy), failure, counter)
        with contextlib.closing(Tracer(self._strace, str(copy))) as tracer:
            tracer.launch(TRACED_CALLS)
            session = Session(str(copy))
            recording = FolderRecording(session)
            with Fork(lambda channel: self._be_the_work(channel, session, copy)) as child:
                try:
                    child.channel.recv(1)
                    session.begin_in(tracer, child.pid)
                    ending = self._serve(child, failer)
                finally:
                    failer.kill_all()
            if failer.refusal:
                raise failer.refusal
            # A trial does without its recording until its crash states are asked for.
            with contextlib.suppress(OpError):
                recording._keep(
                    lambda: session.finish_in_child(tracer, failer.length_after_failed_close)
                )
        return Run(copy, None, ending, recording), failer, session

    def _be_the_work(self, channel: socket.socket, session: Session, copy: Path) -> object:
        # Guards that came with the fork would read links, and those calls are not the work's.
        forget_guards()
        forget_those_kept()
        allow_tracer(os.getppid())
        channel.send(b".")
        (poller := select.poll()).register(channel, select.POLLIN)
        while not poller.poll(1):
            session.notes.send(notes.LINE)  # This shows in the log once strace has attached.
        channel.recv(1)
        session.notes.send(notes.START, 0)
        try:
            listener = hold_my_calls()
        except OpError:
            channel.send(b".")
            raise
        socket.send_fds(channel, [b"."], [listener])
        os.close(listener)
        with session.lines.following():
            result = self._work(copy)
        check_has_run(result)
        return result if isinstance(result, int) else None

    def _serve(self, child: Fork, failer: Failer) -> Ending | None:
        child.channel.send(b".")
        if not (descriptors := socket.recv_fds(child.channel, 1, 1)[1]):
            _, error, status = child.wait()
            raise error or mishap(None, f"crashed: it {in_words(status or 0)}")
        try:
            listener, poller = Listener(descriptors[0]), select.poll()
            for descriptor in listener.descriptor, child.channel.fileno():
                poller.register(descriptor, select.POLLIN)
            deadline, look_at = _now() + self.timeout, 0.0
            while _now() < deadline:
                ready = dict(poller.poll(_MILLISECONDS_PER_POLL))
                if is_asked := ready.get(listener.descriptor, 0) & select.POLLIN:
                    failer.answer(listener)
                if len(ready) > bool(is_asked) or _now() > look_at:
                    look_at = _now() + _MILLISECONDS_PER_POLL / 1000
                    if ending := child.poll():
                        return ending
            return None
        finally:
            # Without a listener each call would fail, and the work would go on to handle that.
            failer.kill_all()
            child.close()
            os.close(descriptors[0])


def _trials(runs: Runs, limit: int) -> Iterator[FolderTrial]:
    with contextlib.closing(runs), guarding_those_kept() as note:
        run, possible = runs.untouched()
        if what := runs.mishap_in(run):
            raise mishap(None, what)
        check_untouched_run(run.ending and run.ending.error, len(possible), _REMEDY)
        for run in Plan(possible, limit).trials(runs.failing):
            if what := runs.mishap_in(run):
                raise mishap(run.failure, what)
            try:
                with runs.guarding(run) as files:
                    yield note(FolderTrial(run), files)
            finally:
                run.recording._drop_copies()


def _as_snapshot(folder: str, entries: Scan) -> DirectorySnapshot:
    directories: dict[str, DirectorySnapshot] = {}
    files: dict[Identity, FileSnapshot] = {}
    for path, (status, data) in entries.items():
        mtime, mode, owner = status.st_mtime_ns, stat.S_IMODE(status.st_mode), owner_of(status)
        found: DirectorySnapshot | FileSnapshot
        if stat.S_ISDIR(status.st_mode):
            found = directories[path] = DirectorySnapshot({}, mtime, None, mode, owner)
        else:
            kind = Kind(stat.S_IFMT(status.st_mode), owner)
            found = files.setdefault(
                identity(status), FileSnapshot(as_content(data), mtime, mode, kind)
            )
        if path != folder:
            directories[os.path.dirname(path)].entries[os.path.basename(path)] = found
    return directories[folder]


def _now() -> float:
    return time.clock_gettime(time.CLOCK_MONOTONIC)  # freezegun leaves this one real.
