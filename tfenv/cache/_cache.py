"""`ExpiringLRUCache`."""

from __future__ import annotations

import functools
from collections.abc import Callable, ItemsView, Iterator, KeysView, MutableMapping, ValuesView
from typing import Any, TypeVar, final, overload

from tfenv.cache._core import MISSING, CacheCore, K, Uncounted, V, age_in_nanos
from tfenv.cache._table import CacheStats, Removal
from tfenv.clock import Duration, default_slot

T = TypeVar("T")


@final
class ExpiringLRUCache(CacheCore[K, V], MutableMapping[K, V]):
    """A thread-safe mapping whose entries expire, and which drops the least recently used.

    Args:
        max_age: How long an entry is valid, in monotonic time; at exactly that age it still is.
            0 caches nothing, and `math.inf` never expires. A hit renews recency, not age.
        max_entries: The most entries; 0 for no limit.
        clock: With None, the clock of `Env.default()` at each use. Each clock then has its own
            entries and statistics.
        max_size: The most that the values' sizes add up to; 0 for no limit.
        size_of: Gives a value's size as an integer. With a `max_size` it defaults to `len`.
        on_evict: Called as `on_evict(key, value, reason)`, outside the lock, for each stored
            value that leaves: "expired", "evicted", "replaced" or "deleted". Its first exception
            is raised by the call that removed the value, once that call's work is done.

    Expired entries are never seen, go before live ones, and are released by the next write.
    Iteration, `keys()`, `items()` and `values()` are snapshots. They and `in` do not count as use.
    A forked child keeps the entries. A pickle or a copy has only the settings.
    """

    @overload
    def lookup(self, key: K) -> V | None: ...
    @overload
    def lookup(self, key: K, default: T) -> V | T: ...
    def lookup(self, key: K, default: Any = None) -> Any:
        """Return the key's live value, or `default`."""
        clock, store = self._slot.clock, self._store
        if store.clock() is not clock:
            store = self._store_for(clock)
        now = clock.monotonic_nanos()
        lock = store.lock
        try:  # `with lock` is slower, and this is the hottest path.
            lock.acquire()
            try:
                entry = store.use(key)
                if now <= entry[1]:
                    store.hits += 1
                    return entry[0]
            except KeyError:
                pass
            store.misses += default is not Uncounted
            return default
        finally:
            try:  # noqa: SIM105
                lock.release()
            except RuntimeError:  # The wait for it was interrupted.
                pass

    get = lookup

    def insert(self, key: K, value: V, max_age: Duration | None = None) -> None:
        """Store a value, valid from now for `max_age`, or for the cache's own if that is None.

        A value larger than `max_size`, or with an age of 0, is not stored and evicts no other
        key, but the key's old value goes. A size that is negative or not an integer is an
        `InvalidArgumentError`, and changes nothing.
        """
        age = self._max_age_nanos if max_age is None else age_in_nanos(max_age)
        size = 0 if self._size_of is None else self._measure(value)
        clock, store = self._slot.clock, self._store
        if store.clock() is not clock:
            store = self._store_for(clock)
        now = clock.monotonic_nanos()
        removed: list[Removal] = []
        with store.lock:
            if store.flights:
                store.flights.pop(key, None)
            store.put(key, value, now, age, size, removed)
        if self._on_evict is not None:
            self._announce(removed)

    def lookup_or_compute(self, key: K, compute: Callable[[K], V]) -> V:
        """Return the key's live value, or else call `compute(key)`, store that and return it.

        Concurrent callers of a key share one computation, and its exception, which is not cached.
        Other keys are not held up. After a `delete`, `clear` or `insert` meanwhile, the result
        goes to those who were waiting but is not stored. Age starts when the computation ends.
        A computation that needs its own key, even by way of other keys or of work that it
        starts, gets a `FailedPreconditionError`.
        """
        value: Any = self.lookup(key, Uncounted)
        found: V = self._compute_once(key, compute) if value is Uncounted else value
        return found

    def delete(self, key: K) -> bool:
        """Remove a key, and return whether it had a live value."""
        return self._take(key) is not MISSING

    def clear(self) -> None:
        """Remove every entry. The statistics stay."""
        with self._tidied() as (store, removed):
            store.flights.clear()
            store.clear(removed)

    def expire(self) -> int:
        """Release the expired entries now, and return how many there were."""
        with self._tidied() as (_, removed):
            return len(removed)

    def stats(self) -> CacheStats:
        """Return the counts so far."""
        with self._tidied() as (store, _):
            return store.stats()

    def __getitem__(self, key: K) -> V:
        value: V = self.lookup(key, MISSING)
        if value is MISSING:
            raise KeyError(key)
        return value

    def __setitem__(self, key: K, value: V) -> None:
        self.insert(key, value)

    def __delitem__(self, key: K) -> None:
        self.pop(key)

    def __contains__(self, key: object) -> bool:
        store, now = self._store_and_time()
        with store.lock:
            return store.has(key) and now <= store.peek(key)[1]

    def __len__(self) -> int:
        with self._tidied() as (store, _):
            return len(store.entries)

    def __iter__(self) -> Iterator[K]:
        return iter(self._snapshot())

    def keys(self) -> KeysView[K]:
        """Return a snapshot of the live keys."""
        return self._snapshot().keys()

    def values(self) -> ValuesView[V]:
        """Return a snapshot of the live values."""
        return self._snapshot().values()

    def items(self) -> ItemsView[K, V]:
        """Return a snapshot of the live entries."""
        return self._snapshot().items()

    @overload
    def pop(self, key: K) -> V: ...
    @overload
    def pop(self, key: K, default: V) -> V: ...
    @overload
    def pop(self, key: K, default: T) -> V | T: ...
    def pop(self, key: K, default: Any = MISSING) -> Any:
        """Remove a key and return its live value, or `default`, or raise `KeyError`."""
        value = self._take(key)
        if value is MISSING and default is MISSING:
            raise KeyError(key)
        return default if value is MISSING else value

    def popitem(self) -> tuple[K, V]:
        """Remove and return the least recently used live entry, or raise `KeyError`."""
        with self._tidied() as (store, removed):
            if not store.entries:
                raise KeyError("the cache is empty")
            store.remove_least_recent("deleted", removed)
            return removed[-1][:2]

    def setdefault(self, key: K, default: V = None) -> V:  # type: ignore[assignment]
        """Return the key's live value, or else store `default`, as `lookup_or_compute` would."""
        return self._compute_once(key, lambda _: default)

    def __repr__(self) -> str:
        limits = f"max_entries={self._max_entries}, max_size={self._max_size}"
        return f"ExpiringLRUCache(max_age={self._max_age!r}, {limits})"

    def __reduce__(self) -> tuple[Any, ...]:
        remake = functools.partial(
            ExpiringLRUCache,
            clock=None if self._slot is default_slot else self._slot.clock,
            max_size=self._max_size,
            size_of=self._size_of,
            on_evict=self._on_evict,
        )
        return remake, (self._max_age, self._max_entries)

    def _take(self, key: K) -> Any:
        with self._tidied() as (store, removed):
            store.flights.pop(key, None)
            if not store.has(key):
                return MISSING
            store.remove(key, "deleted", removed)
            return removed[-1][1]

    def _snapshot(self) -> dict[K, V]:
        with self._tidied() as (store, _):
            return store.snapshot()
