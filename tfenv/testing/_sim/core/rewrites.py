"""Lets a process see that a real file was written again after a jump of the clock.

Python's bytecode and rsync know a file by its size and the whole second of its real stamp, and a
block fits hours in one such second. So before a process starts, a file that has the size and second
of its content at another second on the block's clock is moved to the next real second. The files
that the block has changed since move with it, to keep their order.
"""

import contextlib
import dataclasses
import os
import stat
from collections.abc import Callable

from tfenv.clock import NANOS_PER_SECOND
from tfenv.testing._sim.core import real
from tfenv.testing._sim.core.file_times import LONGEST_TICK_NANOS, earliest_stamp
from tfenv.testing._sim.core.virtual_time import VirtualTime

_PAUSE_SECONDS = 0.002


@dataclasses.dataclass(slots=True)
class _History:
    clock_second: int  # The present content is from this second on the block's clock, or later.
    real_second: int = 0
    # These are the sizes that the file has had in `real_second`, each with its first clock second.
    sizes: dict[int, int] = dataclasses.field(default_factory=dict)


class Rewrites:
    """`note_change` and `show` need real stamps, so they are to be called unsimulated."""

    def __init__(self, time: VirtualTime, pause: Callable[[float], None]) -> None:
        self._time, self._pause = time, pause
        self._histories: dict[str, _History] = {}
        # These files have changed since the last process started. Each has its stamp from before.
        self._unseen: dict[str, int] = {}
        # These lead from a moved stamp to the first. Copies share an mtime, and strangers a ctime.
        self._mtimes: dict[int, int] = {}
        self._ctimes: dict[tuple[int, int], int] = {}

    def note_change(self, name: str | bytes | os.PathLike[str], folder: int | None) -> None:
        """The block is about to change what has this name, in an open folder or the current one."""
        if (path := _absolute(name, folder)) is None:
            return
        if (history := self._histories.get(path)) is None:
            first_nanos = self._time.files.first_wall_nanos
            history = self._histories[path] = _History(first_nanos // NANOS_PER_SECOND)
        if (found := _status(path)) and stat.S_ISREG(found.st_mode):
            self._unseen.setdefault(path, found.st_mtime_ns)
            if (second := found.st_mtime_ns // NANOS_PER_SECOND) != history.real_second:
                history.real_second, history.sizes = second, {}
            history.sizes.setdefault(found.st_size, history.clock_second)
        history.clock_second = self._clock_second()

    def show(self) -> None:
        """A process is about to start. This takes up to a real second if a file has to move."""
        unseen, self._unseen = self._unseen, {}
        stamps = [self._hidden_stamp(path, before) for path, before in unseen.items()]
        if hidden := [each for each in stamps if each is not None]:
            # With one more nanosecond, a moved stamp is like no other, and is no round number.
            nanos = NANOS_PER_SECOND + 1 - min(each % NANOS_PER_SECOND for each in hidden)
            self._move_all(range(min(hidden), real.time.time_ns()), nanos)

    def unmoved(self, status: os.stat_result, stamp: int) -> int:
        """Return one of a file's stamps as it was before any move."""
        return self._ctimes.get((status.st_ino, stamp)) or self._mtimes.get(stamp, stamp)

    def _clock_second(self) -> int:
        return self._time.wall_nanos() // NANOS_PER_SECOND

    def _hidden_stamp(self, path: str, stamp_before: int) -> int | None:
        """Return the file's stamp, if a process would take it for an earlier content."""
        history, found, now = self._histories[path], _status(path), self._clock_second()
        if found is None or not stamp_before < found.st_mtime_ns <= real.time.time_ns():
            return None
        if found.st_mtime_ns // NANOS_PER_SECOND != history.real_second:
            return None
        return None if history.sizes.get(found.st_size, now) == now else found.st_mtime_ns

    def _move_all(self, stamps: range, nanos: int) -> None:
        statuses = {path: found for path in self._histories if (found := _status(path))}
        due = {path: found for path, found in statuses.items() if found.st_mtime_ns in stamps}
        # No stamp may lie in the future, or what the process writes would seem older.
        self._wait_until_past(max((each.st_mtime_ns for each in due.values()), default=0) + nanos)
        for path, found in due.items():
            # Another name of the file may have moved it, or a running process have changed it.
            if (again := _status(path)) and again.st_ctime_ns == found.st_ctime_ns:
                self._move(path, found, nanos)
        self._wait_until_past(real.time.time_ns())  # The next change must get a stamp of its own.

    def _move(self, path: str, old: os.stat_result, nanos: int) -> None:
        if not (stat.S_ISREG(old.st_mode) or stat.S_ISDIR(old.st_mode)):
            return
        with contextlib.suppress(FileNotFoundError, PermissionError):
            real.utime(path, ns=(old.st_atime_ns, old.st_mtime_ns + nanos))
            new = real.stat(path)
            self._ctimes[new.st_ino, new.st_ctime_ns] = self.unmoved(old, old.st_ctime_ns)
            self._mtimes[new.st_mtime_ns] = self.unmoved(old, old.st_mtime_ns)

    def _wait_until_past(self, stamp: int) -> None:
        # The limit holds if the real clock is set back meanwhile.
        while 0 <= stamp - earliest_stamp() <= NANOS_PER_SECOND + LONGEST_TICK_NANOS:
            self._pause(_PAUSE_SECONDS)


def _absolute(name: str | bytes | os.PathLike[str], folder: int | None) -> str | None:
    """Return None for a bad name, which the program's own call goes on to report."""
    try:
        if (path := os.fsdecode(name)).startswith("/"):
            return path
        parent = real.getcwd() if folder is None else real.readlink(f"/proc/self/fd/{folder}")
        return f"{parent}/{path}"
    except TypeError:
        return None
    except OSError as error:
        if error.errno is None:  # A signal handler's TimeoutError must get out.
            raise
        return None


def _status(path: str) -> os.stat_result | None:
    try:
        found: os.stat_result = real.stat(path)
    except ValueError:
        return None
    except OSError as error:
        if error.errno is None:
            raise
        return None
    return found
