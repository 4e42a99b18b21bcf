"""The entries that a cache holds for one clock, in order of use and of expiry."""

from __future__ import annotations

import heapq
import math
import threading
import weakref
from dataclasses import dataclass
from typing import Any, Literal, final

import cachetools

from tfenv.cache._computation import Flight
from tfenv.clock import Clock

Reason = Literal["expired", "evicted", "replaced", "deleted"]
Removal = tuple[Any, Any, Reason]  # The key, the value and why it left.
Entry = tuple[Any, float, int, int]  # The value, its last valid nanosecond, a serial and its size.

_SMALL_HEAP = 64


@final
@dataclass(frozen=True, kw_only=True)
class CacheStats:
    """A cache's counts since it was made, and what it holds now.

    Attributes:
        hits: Lookups that found a value, or shared another caller's computation.
        misses: Lookups that found none. Each computation is one.
        evictions: Live entries dropped to make room.
        expirations: Entries dropped for their age.
        entries: The live entries.
        size: The sum of their sizes, or 0 if the cache does not measure values.
    """

    hits: int
    misses: int
    evictions: int
    expirations: int
    entries: int
    size: int


@final
class Store:
    """Callers hold `lock`. What leaves is added to `removed`, to be let go of outside the lock."""

    def __init__(self, clock: Clock, max_entries: int, max_size: int) -> None:
        self.clock = weakref.ref(clock)
        # Reentrant, since a key's `__eq__` or a finalizer may use the cache.
        self.lock = threading.RLock()
        self.flights: dict[Any, Flight] = {}
        self.hits = self.misses = self.evictions = self.expirations = 0
        self._max_entries = max_entries
        self._max_size = max_size
        self._serial = 0
        self._start_empty()

    def _start_empty(self) -> None:
        # Unbounded, because `put` makes room itself: there are two limits, and it reports who left.
        self.entries: cachetools.LRUCache[Any, Entry] = cachetools.LRUCache(math.inf)
        # Bound methods cost much less than the operators. `use` renews an entry's recency.
        self.has = self.entries.__contains__
        self.use = self.entries.__getitem__
        self._set = self.entries.__setitem__
        self.size = 0
        # The heap holds only numbers, so a stale item in it keeps no key or value alive.
        self._deadlines: list[tuple[float, int]] = []
        self._key_of_serial: dict[int, Any] = {}

    def after_fork(self) -> None:
        """Forget the parent's computations, and the entries too if it was changing them."""
        self.flights = {}
        if self.lock.acquire(blocking=False):
            self.lock.release()
        else:
            self.lock = threading.RLock()
            self._start_empty()

    def end_flight(self, key: Any, flight: Flight) -> bool:
        """Let nobody else join a computation, and return whether its result is still wanted."""
        if self.flights.get(key) is not flight:
            return False
        del self.flights[key]
        return True

    def peek(self, key: Any) -> Entry:
        """Return an entry, live or not, without renewing its recency."""
        entry: Entry = cachetools.Cache.__getitem__(self.entries, key)
        return entry

    def put(
        self, key: Any, value: Any, now: int, age: float, size: int, removed: list[Removal]
    ) -> None:
        """Replace a key's value. One that cannot be kept only takes the old one away."""
        keys = self._key_of_serial
        is_kept = age > 0 and not 0 < self._max_size < size
        is_present = self.has(key)  # First, so that an unhashable key changes nothing.
        try:
            if self._deadlines and self._deadlines[0][0] < now:
                self.expire(now, removed)
                is_present = self.has(key)
            if is_present:
                self.remove(key, "replaced", removed)
                if is_kept and removed[-1][1] is value:  # It has not left, so nobody must close it.
                    removed.pop()
            if not is_kept:
                return
            while 0 < self._max_entries <= len(keys) or 0 < self._max_size < self.size + size:
                self.remove_least_recent("evicted", removed)
                self.evictions += 1
            self._serial = serial = self._serial + 1
            deadline = now + age
            self._set(key, (value, deadline, serial, size))
            keys[serial] = key
            self.size += size
            if len(self._deadlines) > 2 * len(keys) + _SMALL_HEAP:
                self._drop_stale_deadlines()
            heapq.heappush(self._deadlines, (deadline, serial))
        except KeyboardInterrupt:  # Half a write would fail every later one.
            self._start_empty()
            raise

    def _drop_stale_deadlines(self) -> None:
        keys = self._key_of_serial
        self._deadlines = [each for each in self._deadlines if each[1] in keys]
        heapq.heapify(self._deadlines)

    def remove(self, key: Any, reason: Reason, removed: list[Removal]) -> None:
        """Drop an entry that is there."""
        value, _, serial, size = self.peek(key)
        del self.entries[key]
        self.size -= size
        removed.append((self._key_of_serial.pop(serial), value, reason))

    def remove_least_recent(self, reason: Reason, removed: list[Removal]) -> None:
        key, (value, _, serial, size) = self.entries.popitem()
        del self._key_of_serial[serial]
        self.size -= size
        removed.append((key, value, reason))

    def expire(self, now: int, removed: list[Removal]) -> None:
        while self._deadlines and self._deadlines[0][0] < now:
            serial = heapq.heappop(self._deadlines)[1]
            if serial in self._key_of_serial:
                self.remove(self._key_of_serial[serial], "expired", removed)
                self.expirations += 1

    def clear(self, removed: list[Removal]) -> None:
        removed += [(key, value, "deleted") for key, value in self.snapshot().items()]
        self._start_empty()

    def snapshot(self) -> dict[Any, Any]:
        return {key: self.peek(key)[0] for key in list(self.entries)}

    def stats(self) -> CacheStats:
        return CacheStats(
            hits=self.hits,
            misses=self.misses,
            evictions=self.evictions,
            expirations=self.expirations,
            entries=len(self.entries),
            size=self.size,
        )
