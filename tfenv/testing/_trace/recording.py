"""`record(folder)`, and what it gives its user."""

from __future__ import annotations

import contextlib
import functools
import os
import socket
import warnings
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, final

from tfenv.errors import FailedPreconditionError, OpError
from tfenv.testing._crash.cuts import State
from tfenv.testing._crash.journal import Journal
from tfenv.testing._crash.recording import (
    DEFAULT_LIMIT,
    BaseRecording,
    BaseState,
    check_saw_a_change,
    verdict_of,
)
from tfenv.testing._crash.results import NOTHING
from tfenv.testing._crash.sampling import Model
from tfenv.testing._trace import notes
from tfenv.testing._trace.follow import TRACED_CALLS
from tfenv.testing._trace.forks import Fork, in_words
from tfenv.testing._trace.kept import CopyPath, guarding_those_kept
from tfenv.testing._trace.printing import Printout
from tfenv.testing._trace.real_folder import Guard, mount_over
from tfenv.testing._trace.scratch import Scratch, is_in_a_copy
from tfenv.testing._trace.session import Outcome, Session
from tfenv.testing._trace.tracer import Tracer, find_strace


def record(folder: str | os.PathLike[str]) -> contextlib.AbstractContextManager[FolderRecording]:
    """Record a `with` block, to list what any power cut in it could leave in a real folder.

    All code in this process and its descendants counts. What the folder holds at the start is
    durable, and tfenv never changes it. Beyond the rules of `FolderRecording.crash_states`:

    - A write at any offset, a truncation, `fallocate` and a copy by the kernel are all writes. The
      size may lag behind the bytes, and a lost truncation may leave zeros in the page where it cut.
      After the first MiB of an unbroken series, writes are lost or torn a MiB at a time.
    - A write through a mapping is lost page by page, until an `msync` or a sync. The file is read
      whole whenever the program syncs, marks, unmaps, copies or changes a file's name, and pages
      that have changed count as written at that moment.
    - A link, or an exchange of two names, is like any creation or rename. A file that is written
      outside and moved in may lose what was not synced there.
    - A `chmod` may be lost until an `fsync`, since `fdatasync` saves only bytes and size. Changes
      of owners and extended attributes are not modelled.
    - A write with `O_SYNC` or `O_DSYNC` may be lost or torn while it runs, and saves no other
      write. `sync_file_range` and `O_DIRECT` save nothing.
    - A sync covers only the calls that had ended when it began. One made through io_uring or Linux
      AIO is not seen, so states may lose too much, and a warning says so.

    As the block ends, the calls are replayed and compared with the real folder. It raises:

    - `FailedPreconditionError` if strace is missing or may not trace. A container may need
      `--cap-add SYS_PTRACE`, and `kernel.yama.ptrace_scope` must be 0 or 1. With 1, only root can
      trace a child from before the block.
    - `FailedPreconditionError` if it saw no change, except in a state's copy, whose recovery may
      have nothing to do.
    - `DataLossError` if a process that is no descendant changed the folder, or a writer outlasted
      the block.
    - `UnimplementedError` for what it cannot follow, such as a moved folder, a mount namespace, or
      a write over 256 MiB that was later overwritten.
    - `ResourceExhaustedError` if the folder holds over 2 GiB or 100,000 entries, the block writes
      over 2 GiB to it, or the log in `TMPDIR` exceeds 10 GiB, at four bytes for each byte written
      anywhere.

    A report quotes your innermost line, in the block's thread and in threads and forks that start
    there. Otherwise it gives the command. `sudo` gains no privileges in the block. The folder and
    all that is written to it are held in memory. strace's log holds all that the program writes,
    but has no name on disk.
    """
    return recording(folder)


@contextlib.contextmanager
def recording(
    folder: str | os.PathLike[str], printout: Printout | None = None
) -> Iterator[FolderRecording]:
    """Do as `record`. Each write to the `printout` is a mark as well."""
    strace = find_strace()
    session = Session(os.path.realpath(os.fsdecode(folder)), printout)
    run = FolderRecording(session)
    tracer = Tracer(strace, session.folder, printout.terminal if printout else None)
    try:
        tracer.launch(TRACED_CALLS)
        session.begin(tracer)
        try:
            with session.lines.following():
                yield run
        except Exception:
            # The block's error is the one raised, and `crash_states` gives any of the recording's.
            with contextlib.suppress(OpError):
                run._finish(tracer)
            raise
        if outcome := run._finish(tracer):
            for warning in outcome.warnings:
                warnings.warn(warning, stacklevel=3)
            if not is_in_a_copy(session.folder):
                check_saw_a_change(outcome.journal, f"The work must write in {session.folder!r}")
    finally:
        if run._is_in_first_process():
            tracer.close()


@final
class FolderState(BaseState):
    """One thing that a power cut could leave in a real folder. `str` says how it came about."""

    def __init__(self, state: State, folder: str, place: Callable[[], Path]) -> None:
        super().__init__(state.report)
        self._top, self._place = state.snapshot[folder], place

    @property
    def path(self) -> Path:
        """A real copy of the folder as the cut left it, which a check may change or delete.

        It lasts until the next state's is asked for, or the loop ends. It has the links,
        permissions and times, and the owners if root made the recording. A link that led into the
        folder leads into the copy. A killed test leaves its last copy in `/dev/shm` or `TMPDIR`, as
        `tfenv-state-*`. Asking again builds the copy anew, but on a path whose copy has gone,
        `exists`, `glob` and their like raise `FailedPreconditionError`.

        To read a changed file in the real folder instead is an error, and so is one that a changed
        link leads to. Any `open` of it is noticed, but a bare `stat` only from Python in the test's
        process. For states kept in a list, while a loop's variable or a parameter holds one,
        Python's own `open` and `sqlite3` are refused.
        """
        return CopyPath(self._place())


class Copies:
    """Builds states as real folders, one at a time, and watches that the real one is left alone."""

    def __init__(self, folder: str, outcome: Outcome) -> None:
        self._folder, self._outcome = folder, outcome
        self.has_other_owners = outcome.has_other_owners
        self._guard: Guard | None = None
        self.files = outcome.differ - outcome.always_directories
        self._scratch = self.new_scratch()

    def new_scratch(self) -> Scratch:
        outcome = self._outcome
        return Scratch(self._folder, outcome.most_bytes, has_other_owners=outcome.has_other_owners)

    def present(self, state: State) -> FolderState:
        def place() -> Path:
            self.watch()
            return self._scratch.path_of(state.snapshot[self._folder])

        return FolderState(state, self._folder, place)

    def watch(self) -> None:
        """Raise if the real folder has been read since the first call."""
        if not self._guard:
            (guard := Guard()).start(self._outcome.differ | self._outcome.behind_links, self.files)
            self._guard = guard
            self._close_guard = weakref.finalize(self, self._guard.close)
        self._guard.check()

    def close(self) -> None:
        if self._guard:
            self._guard = None
            self._close_guard()
        self._scratch.clear()


@final
class FolderRecording(BaseRecording[FolderState]):
    """The changes that a `with record(folder)` block made.

    A child process that is given this object may call `mark`, with a value that can be pickled.
    """

    def __init__(self, session: Session) -> None:
        super().__init__("folder", is_mostly_writes=True)
        self._folder, self._notes = session.folder, session.notes
        self._session: Session | None = session
        self._pid = os.getpid()
        self._outcome: Outcome | OpError | None = None
        self._copies: list[Copies] = []

    def check(
        self,
        check: Callable[[FolderState], object],
        *,
        limit: int = DEFAULT_LIMIT,
        model: Model = "posix",
        at_real_path: bool = False,
    ) -> None:
        """Call `check(state)` on each of `crash_states`. Raise one `AssertionError` if any fail.

        A check fails by raising, or by returning a process that failed, any false value, a list,
        tuple or set that holds False, or a dict of booleans that does. None passes from a Python
        function that never returns a value, or whose name begins with `assert`. So
        `lambda state: verify(state)` passes if `verify` only asserts, whereas a None from
        `re.match` or `dict.get` fails. A check may also skip states with None, from the untouched
        start on, if it hands all the others to such a function.

        The error lists the causes, each reduced to the losses that matter, for which the check is
        called on further states. This stops once 200 states have failed, or at once if the
        untouched start does.

        `at_real_path` is for a program that stores absolute paths. Each check then runs in a forked
        child, in which the state is mounted over the folder. That needs root or user namespaces.
        """
        __tracebackhide__ = True
        if at_real_path and callable(check):
            if reason := why_mounting_fails(self._folder):
                raise FailedPreconditionError(
                    f"A state cannot be mounted over the folder ({reason}). That needs root with"
                    " CAP_SYS_ADMIN, or user namespaces",
                    filename=self._folder,
                )
            check = _at_real_path(check, self._folder)
        super().check(check, limit=limit, model=model)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Marker, (self._notes,)

    def _is_in_first_process(self) -> bool:
        return os.getpid() == self._pid

    def _finish(self, tracer: Tracer) -> Outcome | None:
        """A forked child that leaves the block does not end it."""
        if not (self._session and self._is_in_first_process()):
            return None
        return self._keep(functools.partial(self._session.finish, tracer))

    def _keep(self, finish: Callable[[], Outcome]) -> Outcome:
        self._session = None
        try:
            self._outcome = outcome = finish()
        except OpError as error:
            self._outcome = error
            raise
        return outcome

    def _drop_copies(self) -> None:
        while self._copies:
            self._copies.pop().close()

    def _try_mark(self, value: object) -> bool:
        if not (self._session and self._session.lines.is_following):
            return False
        if self._is_in_first_process():
            self._session.marks[id(value)] = value
            self._notes.send(notes.KEPT_MARK, id(value))
        else:
            self._notes.send(notes.MARK, value)
        return True

    def _finished_journal(self) -> Journal | None:
        if isinstance(self._outcome, OpError):
            raise self._outcome
        return self._outcome.journal if self._outcome else None

    def _states(self, states: Iterator[State]) -> Iterator[FolderState]:
        with contextlib.closing(self._new_copies()) as copies, guarding_those_kept() as note:
            copies.watch()
            for state in states:
                yield note(copies.present(state), copies.files)
                copies.watch()

    def _new_copies(self) -> Copies:
        assert isinstance(self._outcome, Outcome)
        # The recording holds this too, so that a path outlives the state that gave it.
        self._copies.append(copies := Copies(self._folder, self._outcome))
        return copies


def why_mounting_fails(folder: str) -> str | None:
    with Fork(lambda _: mount_over(folder, folder)) as child:
        error = child.wait().error
    return (getattr(error, "strerror", None) or repr(error)) if error else None


def _at_real_path(
    check: Callable[[FolderState], object], folder: str
) -> Callable[[FolderState], object]:
    passes = True, None, NOTHING

    def check_in_a_child(state: FolderState) -> object:
        def in_the_child(_: socket.socket) -> int:
            mount_over(folder, copy)
            state._place = lambda: Path(folder)
            if isinstance(verdict := verdict_of(check, state), Exception):
                raise verdict
            return passes.index(verdict)

        copy = str(state.path)
        with Fork(in_the_child) as child:
            ending = child.wait()
        if ending.status is not None:
            raise AssertionError(f"The check {in_words(ending.status)}")
        if ending.error:
            raise ending.error
        return passes[ending.value]

    return check_in_a_child


class _Marker:
    """What a recording becomes when it is sent to another process."""

    def __init__(self, sender: notes.Notes) -> None:
        self._notes = sender

    def mark(self, value: object) -> None:
        self._notes.send(notes.MARK, value)
