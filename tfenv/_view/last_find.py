"""What a view remembers of its last `find` on a server.

pyarrow lists a dataset, and then checks and opens its files one after another, while it reads
them side by side. So a request for each check or opening would make a scan several times slower.
"""

from __future__ import annotations

from tfenv.clock import NANOS_PER_SECOND, Clock
from tfenv.fs._objects.lister import watch_changes

_TRUSTED_NANOS = 10 * NANOS_PER_SECOND


class LastFind:
    """The sizes of the files below `top`, a store's name, until they are old or it is changed."""

    def __init__(self, top: str, clock: Clock) -> None:
        self.sizes: dict[str, int] = {}
        self._top = top + "/"
        self._clock = clock
        self._trusted_until = clock.monotonic_nanos() + _TRUSTED_NANOS
        self._opened: set[str] = set()
        self._is_outdated = False
        watch_changes(self)

    def outdate(self, name: str) -> None:
        if name.startswith(self._top) or self._top.startswith(name + "/"):
            self._is_outdated = True

    def size_of(self, name: str, *, is_opening: bool = False) -> int | None:
        now, size = self._clock.monotonic_nanos(), self.sizes.get(name)
        if size is None or self._is_outdated or now >= self._trusted_until:
            return None
        if is_opening and name not in self._opened:  # A long scan is trusted while it moves on.
            self._opened.add(name)
            self._trusted_until = now + _TRUSTED_NANOS
        return size
