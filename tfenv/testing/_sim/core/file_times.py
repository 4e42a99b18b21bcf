"""Reads the kernel's stamp on a real file as the time that the block's clock showed then.

The real time from one move of the clock to the next is a *span*. The kernel's stamps are coarse,
and many spans fit in one of its ticks. So when a span has changed files, the next one begins only
once the stamps have moved on. Since Linux 6.13 that needs no wait.
"""

import bisect
import dataclasses
import operator
import os

from tfenv.clock import NANOS_PER_SECOND
from tfenv.testing._sim.core import real

_CLOCK_REALTIME_COARSE = 5  # No stamp is earlier than this clock, which `time` has no name for.
_O_TMPFILE = 0o20000000 | os.O_DIRECTORY  # Some builds of Python have no name for it.
LONGEST_TICK_NANOS = 20_000_000
_PAUSE_SECONDS = 0.0005
# A block looks for writes at so many jumps, and after that only if it is known to use files.
_SPARE_LOOKS = 1000
# Most blocks never read a file's time. Until one does, it waits for only so many ticks.
_SPARE_PAUSES = 250


@dataclasses.dataclass(slots=True)
class _Span:
    first_stamp: int
    last_stamp: int
    wall_nanos: int  # This is the clock's reading at the span's last known change of a file.
    may_have_changes: bool
    blur_nanos: int = 0  # It stands for several spans, between which the clock moved this far.
    paced_nanos: int = 0  # The clock kept pace with so much real time at its end.


class FileTimes:
    def __init__(self, wall_nanos: int) -> None:
        self._start_stamp, self._began_at = earliest_stamp(), real.time.time_ns()
        # Older files keep their age. A block that starts at the real time leaves them as they are.
        shift_nanos = wall_nanos - self._began_at
        self._shift_nanos = shift_nanos if abs(shift_nanos) > NANOS_PER_SECOND else 0
        self.first_wall_nanos = wall_nanos
        self._spans: list[_Span] = []
        self._first_stamp, self._wall_nanos = self._start_stamp, wall_nanos
        self._has_changes = self._uses_files = self._reads_times = False
        self._writes: bytes | None = None  # This was the count as the current span began.
        self._looks = self._pauses = 0
        self._known: dict[int, int] = {}  # A stamp reads the same each time.
        self._stamps_read: list[int] = []  # These are in order.

    def note_change(self, wall_nanos: int) -> None:
        """A thread of the block is about to make, change or remove a file."""
        if not self._uses_files:
            self._uses_files = True
            if self._spans:
                self._first_stamp = self._stamp_after(self._spans[-1].last_stamp)
        self._has_changes, self._wall_nanos = True, wall_nanos

    def keep(self, stamp: int, wall_nanos: int) -> None:
        """The block has given a file this time on its own clock, and the file has this stamp."""
        self._known[stamp] = wall_nanos

    def end_span(self, wall_nanos: int, paced_nanos: int = 0) -> None:
        """The clock has moved to `wall_nanos`, after waiting `paced_nanos` for the outside."""
        writes = _count_of_writes() if self._may_look() else None
        span, last = self._current_span(writes), self._spans[-1] if self._spans else None
        if paced_nanos:
            span.may_have_changes, span.paced_nanos = True, paced_nanos
            self._uses_files = True
        if last and not (paced_nanos or last.paced_nanos) and _are_alike(last, span):
            last.last_stamp = span.last_stamp
            last.blur_nanos = max(last.blur_nanos, abs(span.wall_nanos - last.wall_nanos))
        else:
            self._spans.append(span)
        # The outside may have changed a file just before the wait for it ended.
        self._has_changes, self._wall_nanos = bool(paced_nanos), wall_nanos
        self._first_stamp = max(self._first_stamp, earliest_stamp())
        if span.may_have_changes and not paced_nanos and self._may_look():
            self._first_stamp = self._stamp_after(span.last_stamp)
        self._looks += 1
        self._writes = writes

    def wall_nanos_of(self, stamp: int) -> int | None:
        """Return None if the stamp may be from before a jump of the clock, or from after it."""
        self._reads_times = True
        if stamp in self._known:
            return self._known[stamp]
        if not self._start_stamp <= stamp <= real.time.time_ns():
            return stamp + self._shift_nanos
        current = self._current_span(_count_of_writes())
        index = bisect.bisect_left(self._spans, stamp, key=operator.attrgetter("last_stamp"))
        later = [*self._spans[index:], current]
        spans = [span for span in later if span.first_stamp <= stamp] or later[:1]
        spans = [span for span in spans if span.may_have_changes] or spans
        times = [_reading(span, stamp) for span in spans]
        if max(times) - min(times) + max(span.blur_nanos for span in spans) > LONGEST_TICK_NANOS:
            return None
        self._has_changes |= current.first_stamp <= stamp
        if stamp <= self._began_at and abs(times[0] - stamp) < LONGEST_TICK_NANOS:
            times = [stamp]  # It may be from just before the block, and have been read then.
        place = bisect.bisect(self._stamps_read, stamp)
        self._stamps_read.insert(place, stamp)
        # No file may seem newer than a later one of its span, whose time has been read already.
        newer = [s for s in self._stamps_read[place + 1 : place + 2] if s <= spans[0].last_stamp]
        self._known[stamp] = min([times[0], *(self._known[each] for each in newer)])
        return self._known[stamp]

    def may_hide_a_jump(self, stamp_seconds: int) -> bool:
        """Tell whether the clock may have moved during this real second."""
        return bool(self._spans) and stamp_seconds >= self._start_stamp // NANOS_PER_SECOND

    def _may_look(self) -> bool:
        return self._reads_times or self._uses_files or self._looks < _SPARE_LOOKS

    def _current_span(self, writes: bytes | None) -> _Span:
        may_have_changes = self._has_changes or writes is None or writes != self._writes
        return _Span(self._first_stamp, real.time.time_ns(), self._wall_nanos, may_have_changes)

    def _stamp_after(self, stamp: int) -> int:
        """Return the earliest stamp that is still to be given, past `stamp` if that is cheap."""
        may_pause = self._reads_times or (self._uses_files and self._pauses < _SPARE_PAUSES)
        earliest = _fresh_stamp()
        self._pauses += may_pause and earliest <= stamp
        while may_pause and 0 <= stamp - earliest < LONGEST_TICK_NANOS:
            real.time.sleep(_PAUSE_SECONDS)
            earliest = earliest_stamp()
        return earliest


def _are_alike(one: _Span, other: _Span) -> bool:
    return (one.first_stamp, one.may_have_changes) == (other.first_stamp, other.may_have_changes)


def _reading(span: _Span, stamp: int) -> int:
    return span.wall_nanos + max(span.paced_nanos - (span.last_stamp - stamp), 0)


def earliest_stamp() -> int:
    return int(real.time.clock_gettime_ns(_CLOCK_REALTIME_COARSE))


def _fresh_stamp() -> int:
    """A recent kernel gives a fine stamp to a file that was looked at, and then none earlier."""
    try:
        probe = real.open_descriptor("/dev/shm", _O_TMPFILE | os.O_WRONLY)
    except OSError as error:
        if error.errno is None:  # A signal handler's TimeoutError must get out.
            raise
        return earliest_stamp()
    try:
        real.fstat(probe)
        real.utime(probe)
        return int(real.Status.st_ctime_ns.__get__(real.fstat(probe)))
    finally:
        real.close(probe)


def _count_of_writes() -> bytes | None:
    """Return the kernel's line for the bytes that this process has written, if it keeps one."""
    try:
        return real.read_from_proc("io").split(b"\n")[1]
    except OSError as error:
        if error.errno is None:
            raise
        return None
