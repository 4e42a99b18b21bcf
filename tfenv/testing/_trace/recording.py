"""`record(folder)`, and what it gives its user."""

from __future__ import annotations

import contextlib
import os
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, final

from tfenv.errors import OpError
from tfenv.testing._crash.cuts import State
from tfenv.testing._crash.journal import Journal
from tfenv.testing._crash.recording import BaseRecording, BaseState
from tfenv.testing._crash.report import Report
from tfenv.testing._crash.snapshots import DirectorySnapshot
from tfenv.testing._trace import notes
from tfenv.testing._trace.printing import Printout
from tfenv.testing._trace.scratch import Scratch
from tfenv.testing._trace.session import Outcome, Session
from tfenv.testing._trace.tracer import Tracer, find_strace


def record(folder: str | os.PathLike[str]) -> contextlib.AbstractContextManager[FolderRecording]:
    """Record a `with` block, to list what any power cut in it could leave in a real folder.

    All code counts: the built-in `open`, C extensions, threads and child processes. What the folder
    holds at the start is durable, and tfenv never changes it. It needs Linux and strace, but no
    root; if it cannot trace, it raises `FailedPreconditionError`.

    As the block ends, the recording is replayed. It raises `DataLossError` if that does not give
    the real folder, `UnimplementedError` for a change that it cannot follow, and
    `ResourceExhaustedError` past a limit. It warns of a file that was mapped for writing, and if it
    saw no change.
    """
    return recording(folder)


@contextlib.contextmanager
def recording(
    folder: str | os.PathLike[str], printout: Printout | None = None
) -> Iterator[FolderRecording]:
    """Do as `record`. Each write to the `printout` is a mark as well."""
    strace = find_strace()
    session = Session(os.path.realpath(os.fsdecode(folder)), printout)
    run, tracer = FolderRecording(session), Tracer(strace)
    try:
        session.begin(tracer)
        try:
            with session.lines.following():
                yield run
        except Exception:
            # The block's error is the one raised, and `crash_states` gives any of the recording's.
            with contextlib.suppress(OpError):
                run._finish(tracer)
            raise
        for warning in run._finish(tracer):
            warnings.warn(warning, stacklevel=3)
    finally:
        if run._is_in_first_process():
            tracer.close()


@final
class FolderState(BaseState):
    """One thing that a power cut could leave in a real folder. `str` says how it came about."""

    def __init__(
        self, top: DirectorySnapshot, scratch: Scratch, report: Report, mapped: list[str]
    ) -> None:
        super().__init__(report)
        self._top, self._scratch, self._mapped = top, scratch, mapped

    def __str__(self) -> str:
        unseen = "\nChanges through the mapping of {!r} are not seen, so they count as lost."
        return super().__str__() + "".join(map(unseen.format, self._mapped))

    @property
    def path(self) -> Path:
        """A real copy of the folder as the cut left it, which a check may change or delete.

        It lasts until the next state's is asked for, or the loop ends. A link that led into the
        folder leads into the copy.
        """
        return self._scratch.path_of(self._top)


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
        self._scratches: list[Scratch] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return _Marker, (self._notes,)

    def _is_in_first_process(self) -> bool:
        return os.getpid() == self._pid

    def _finish(self, tracer: Tracer) -> list[str]:
        """Return what to warn of. A forked child that leaves the block does not end it."""
        if not (self._session and self._is_in_first_process()):
            return []
        session, self._session = self._session, None
        try:
            self._outcome = outcome = session.finish(tracer)
        except OpError as error:
            self._outcome = error
            raise
        return outcome.warnings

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
        with self._restoring() as restore:
            yield from map(restore, states)

    @contextlib.contextmanager
    def _restoring(self) -> Iterator[Callable[[State], FolderState]]:
        assert isinstance(self._outcome, Outcome)
        mapped = self._outcome.mapped
        # The recording holds this too, so that a path outlives the state that gave it.
        self._scratches.append(scratch := Scratch(self._folder, self._outcome.most_bytes))
        try:
            yield lambda state: FolderState(
                state.snapshot[self._folder], scratch, state.report, mapped
            )
        finally:
            scratch.clear()


class _Marker:
    """What a recording becomes when it is sent to another process."""

    def __init__(self, sender: notes.Notes) -> None:
        self._notes = sender

    def mark(self, value: object) -> None:
        self._notes.send(notes.MARK, value)
