"""The entries that a cache holds for one clock, in order of use and of expiry."""

from __future__ import annotations

import contextlib
import heapq
import math
import sys
import threading
import weakref
from dataclasses import dataclass
from types import MethodType
from typing import Any, Literal, final

import cachetools

from tfenv.cache._computation import MISSING, Computation
from tfenv.cache._stale import CANCELLATIONS, Grace, StaleValue, StaleValues
from tfenv.clock import Clock

Reason = Literal["expired", "evicted", "replaced", "deleted"]
Removal = tuple[Any, Any, Reason]  # A removal is the key, the value and why it left.
# An entry is a value, its last valid nanosecond, its serial number and its size.
Entry = tuple[Any, float, int, int]

_SMALL_HEAP = 64
# Signal handlers raise these. They empty a table that is half changed, or later calls would fail.
INTERRUPTS = KeyboardInterrupt, SystemExit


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

    __module__ = "tfenv.cache"

    hits: int
    misses: int
    evictions: int
    expirations: int
    entries: int
    size: int


@final
class EntryTable:
    """One clock's entries, counts and running computations.

    Callers hold `lock`, except around the methods that take it themselves. A value that leaves is
    added to `removed`, so that the caller can release it outside the lock.

    With a grace, an expired value moves to `stale`, where only `fall_back` sees it. It counts
    towards the limits there, and is the first to make room.
    """

    def __init__(self, clock: Clock, max_entries: int, max_size: int, grace: Grace) -> None:
        self.clock = weakref.ref(clock)
        # The lock is reentrant, since a key's `__eq__` or a finalizer may use the cache.
        self.lock = threading.RLock()
        self.computations: dict[Any, Computation] = {}
        self.hits = self.misses = self.evictions = self.expirations = 0
        self._max_entries = max_entries or sys.maxsize
        self._max_size = max_size or math.inf
        self._grace, self._grace_nanos = grace, grace.nanos
        self._serial = 0
        self.start_empty()

    def start_empty(self) -> None:
        # The LRUCache has no limit, because `put` enforces two and must report what it evicts.
        self.entries: cachetools.LRUCache[Any, Entry] = cachetools.LRUCache(sys.maxsize)
        # Bound methods cost much less than operators. `use` renews recency, and `peek` does not.
        self.has = self.entries.__contains__
        self.use = self.entries.__getitem__
        self.peek = MethodType(cachetools.Cache.__getitem__, self.entries)
        self._set = self.entries.__setitem__
        self.size = 0
        self.stale = StaleValues()
        # This heap is not a `Deadlines`, because calling one makes every insert 5% slower.
        # It holds only numbers, so an unused item in it keeps no key or value alive.
        self._deadlines: list[tuple[float, int]] = []
        self._longest_heap = _SMALL_HEAP
        self._key_of_serial: dict[int, Any] = {}

    def after_fork(self) -> None:
        """Forget the parent's computations, and the entries too if it was changing them."""
        self.computations = {}
        if self.lock.acquire(blocking=False):
            self.lock.release()
        else:
            self.lock = threading.RLock()
            self.start_empty()

    def value_or_computation(
        self, key: Any, now: int, new: Computation
    ) -> tuple[Any, Computation | None]:
        """Return the key's live value, or else `MISSING` and its computation, or else `new`."""
        with self.lock:
            if self.has(key) and now <= (entry := self.use(key))[1]:
                self.hits += 1
                return entry[0], None
            computation = self.computations.get(key)
            if computation is not None and computation.is_worth_waiting_for():
                self.hits += 1
                computation.add_caller()
            else:
                self.misses += 1
                computation = self.computations[key] = new
            return MISSING, computation

    def stop_sharing(self, key: Any, computation: Computation) -> bool:
        """Let no new caller share a computation, and return whether its result is still wanted."""
        if self.computations.get(key) is not computation:
            return False
        del self.computations[key]
        return True

    def fall_back(self, key: Any, computation: Computation, removed: list[Removal]) -> None:
        """Put the key's stale value, if it has one, in the place of a computation's error."""
        error, clock = computation.error, self.clock()
        if error is None or clock is None or not self._grace_nanos:
            return
        now = clock.monotonic_nanos()
        with self.lock:
            try:
                self.expire(now, removed)
            except INTERRUPTS:
                self.start_empty()
                raise
            stale = self.stale.by_key.get(key)
        if stale is not None and not isinstance(error, CANCELLATIONS):
            computation.value, computation.error = stale.value, None
            self._grace.log_use(error, now - stale.expired_at)

    def end(self, key: Any, computation: Computation, _task: object = None) -> None:
        """Wake a computation's callers, whether or not it has an outcome."""
        with self.lock:
            computation.is_over = True
            self.stop_sharing(key, computation)
        if computation.ended is not None:
            computation.ended.set_result(None)

    def remove_caller(self, key: Any, computation: Computation) -> None:
        """Count one caller fewer, and cancel a running computation's task if none is left."""
        with self.lock:
            computation.callers -= 1
            if computation.callers or computation.is_over:
                return
            self.stop_sharing(key, computation)
        if (task := computation.task) is not None:
            with contextlib.suppress(RuntimeError):  # The task's loop may be closed already.
                task.get_loop().call_soon_threadsafe(task.cancel)

    def put(
        self, key: Any, value: Any, now: int, age: float, size: int, removed: list[Removal]
    ) -> None:
        """Replace a key's value. One that cannot be kept only takes the old one away."""
        keys, deadlines, grace = self._key_of_serial, self._deadlines, self._grace_nanos
        is_kept = (age > 0 or grace > 0) and (not size or size <= self._max_size)
        is_present = self.has(key)  # An unhashable key must fail before anything changes.
        try:
            if grace or (deadlines and deadlines[0][0] < now):
                self.expire(now, removed)
                self.stale.drop(key, removed)
                is_present = self.has(key)
            if is_present:
                self.remove(key, "replaced", removed)
                if is_kept and removed[-1][1] is value:
                    removed.pop()  # The same value stays, so `on_evict` must not close it.
            if not is_kept:
                return
            if grace:
                self._drop_stale_to_fit(size, removed)
            while len(keys) >= self._max_entries or (size and self.size + size > self._max_size):
                # This is `remove_least_recent`, whose call would slow each insert in a full cache.
                old_key, (old_value, _, serial, old_size) = self.entries.popitem()
                del keys[serial]
                self.size -= old_size
                removed.append((old_key, old_value, "evicted"))
                self.evictions += 1
            if not age:
                self.stale.add(StaleValue(key, value, now, size))
                return
            self._serial = serial = self._serial + 1
            deadline = now + age
            self._set(key, (value, deadline, serial, size))
            keys[serial] = key
            self.size += size
            heapq.heappush(deadlines, (deadline, serial))
            if len(deadlines) > self._longest_heap:
                self._drop_unused_deadlines()
        except INTERRUPTS:
            self.start_empty()
            raise

    def _drop_stale_to_fit(self, size: int, removed: list[Removal]) -> None:
        stale = self.stale
        while stale.by_key and (
            self._max_entries <= len(self.entries) + len(stale.by_key)
            or self._max_size < self.size + stale.size + size
        ):
            stale.drop(stale.oldest().key, removed)

    def _drop_unused_deadlines(self) -> None:
        keys = self._key_of_serial
        self._deadlines[:] = [each for each in self._deadlines if each[1] in keys]
        heapq.heapify(self._deadlines)
        self._longest_heap = 2 * len(keys) + _SMALL_HEAP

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
                key = self._key_of_serial[serial]
                if self._grace_nanos:
                    value, deadline, _, size = self.peek(key)
                    self.remove(key, "expired", [])
                    self.stale.add(StaleValue(key, value, deadline, size))
                else:
                    self.remove(key, "expired", removed)
                self.expirations += 1
        while self.stale.by_key and self.stale.oldest().expired_at + self._grace_nanos < now:
            self.stale.drop(self.stale.oldest().key, removed)

    def clear(self, removed: list[Removal]) -> None:
        removed += [(key, value, "deleted") for key, value in self.snapshot().items()]
        removed += [(each.key, each.value, "expired") for each in self.stale.by_key.values()]
        self.start_empty()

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
