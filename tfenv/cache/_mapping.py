"""`ExpiringLRUCache`."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import (
    Awaitable,
    Callable,
    ItemsView,
    Iterator,
    KeysView,
    MutableMapping,
    ValuesView,
)
from types import CoroutineType
from typing import Any, Generic, TypeVar, final, overload

from tfenv._checks import whole_number
from tfenv._fork import call_after_fork
from tfenv._interrupts import import_whole
from tfenv.cache._computation import MISSING, Computation
from tfenv.cache._hooks import check_hooks, length
from tfenv.cache._stale import NO_GRACE, Grace
from tfenv.cache._table import INTERRUPTS, CacheStats, EntryTable, Reason, Removal
from tfenv.clock import Clock, ClockSlot, Duration, default_slot, to_nanos_or_inf
from tfenv.errors import InvalidArgumentError

K = TypeVar("K")
V = TypeVar("V")
T = TypeVar("T")

# A cached value may refer to its clock, so weak references alone would not bound the tables.
_MOST_CLOCKS = 8


class Uncounted:
    """As `lookup`'s default, this leaves a miss to be counted by the computation that follows.

    It is a class so that it stays itself when cloudpickle copies a `@cached` function.
    """


@final
class ExpiringLRUCache(Generic[K, V], MutableMapping[K, V]):
    """A thread-safe mapping whose entries expire, and which drops the least recently used.

    An expired entry is never seen, and goes first to make room. It stays in memory until the next
    write, `expire()`, `len()`, `stats()` or snapshot.

    Iteration, `keys()`, `items()` and `values()` give snapshots. Neither they nor `in` count as a
    hit or a use. Copy the entries with `dict(cache.items())`, since `dict(cache)` looks up each key
    again, when it may have expired. `pop`, `popitem` and `setdefault` are atomic.

    A negative or NaN age, a negative limit, and an `async def` as a hook are each an
    `InvalidArgumentError`. An unhashable key is a `TypeError`, as in a `dict`.

    A pickle or a copy has only the settings. A forked child keeps the entries, unless another
    thread held the cache's lock at the fork.

    Args:
        max_age: How long an entry is valid, in monotonic time; at exactly that age it still is.
            0 caches nothing, and `math.inf` never expires. A hit renews recency, not age.
        max_entries: The most entries; 0 for no limit.
        clock: With None, the clock of `Env.default()` at each use. Each clock then has its own
            entries and statistics, which are kept for the eight clocks that were used last.
        max_size: The most that the values' sizes add up to; 0 for no limit.
        size_of: Gives a value's size as an integer. With a `max_size` it defaults to `len`.
        on_evict: Called as `on_evict(key, value, reason)` once for each stored value that leaves,
            outside the lock, on the thread that removed it. The reason is "expired", "evicted" to
            make room, "replaced" by a different object, or "deleted" by `delete`, `pop`, `popitem`
            or `clear`. If it raises, the other removals are still reported, and then the call
            that caused them raises the first exception. It is not called for a value that was
            never stored, nor for the contents of a cache that is discarded.
    """

    __module__ = "tfenv.cache"

    def __init__(
        self,
        max_age: Duration,
        max_entries: int = 0,
        *,
        clock: Clock | None = None,
        max_size: int = 0,
        size_of: Callable[[V], int] | None = None,
        on_evict: Callable[[K, V, Reason], object] | None = None,
    ) -> None:
        self._max_age = max_age
        self._max_age_nanos = to_nanos_or_inf(max_age, "max_age")
        self._max_entries = whole_number(max_entries, "max_entries", at_least=0)
        self._max_size = whole_number(max_size, "max_size", at_least=0)
        if clock is not None and not isinstance(clock, Clock):
            raise InvalidArgumentError(f"clock must be a Clock, such as env.clock, not {clock!r}")
        check_hooks(size_of=size_of, on_evict=on_evict)
        self._size_of = length if size_of is None and max_size else size_of
        self._on_evict = on_evict
        self._slot = default_slot if clock is None else ClockSlot(clock)
        self._start(NO_GRACE)
        self._tables_lock = threading.RLock()
        call_after_fork(ExpiringLRUCache._after_fork, self)

    def _start(self, grace: Grace) -> None:
        """Begin with no entries. Only `@cached` gives a grace, which is also a pickle's state."""
        self._grace = grace
        self._table = EntryTable(self._slot.clock, self._max_entries, self._max_size, grace)
        self._tables = [self._table]  # Each clock has a table, and the one used last comes last.

    def __setstate__(self, grace: tuple[float, str]) -> None:
        self._start(Grace(*grace))

    @overload
    def lookup(self, key: K) -> V | None: ...
    @overload
    def lookup(self, key: K, default: T) -> V | T: ...
    def lookup(self, key: K, default: Any = None) -> Any:
        """Return the key's live value, or `default`."""
        clock, table = self._slot.clock, self._table
        if table.clock() is not clock:
            table = self._table_for(clock)
        now = clock.monotonic_nanos()
        lock = table.lock
        try:  # This is the hottest path, and `with lock` would be slower.
            lock.acquire()
            try:
                entry = table.use(key)
                if now <= entry[1]:
                    table.hits += 1
                    return entry[0]
            except KeyError:
                pass
            table.misses += default is not Uncounted
            return default
        finally:
            try:  # noqa: SIM105
                lock.release()
            except RuntimeError:  # An interrupt came before the lock was acquired.
                pass

    get = lookup

    def insert(self, key: K, value: V, max_age: Duration | None = None) -> None:
        """Store a value, valid from now for `max_age`, or for the cache's own if that is None.

        A value larger than `max_size`, or with an age of 0, is not stored and evicts no other
        key, but the key's old value goes. A size that is negative or not an integer is an
        `InvalidArgumentError`, and changes nothing.
        """
        age = self._max_age_nanos if max_age is None else to_nanos_or_inf(max_age, "max_age")
        size = 0 if self._size_of is None else self._measure(value)
        clock, table = self._slot.clock, self._table
        if table.clock() is not clock:
            table = self._table_for(clock)
        now = clock.monotonic_nanos()
        removed: list[Removal] = []
        lock = table.lock
        try:  # As in `lookup`, `with lock` would be slower.
            lock.acquire()
            if table.computations:
                table.computations.pop(key, None)
            table.put(key, value, now, age, size, removed)
        finally:
            try:  # noqa: SIM105
                lock.release()
            except RuntimeError:
                pass
        if self._on_evict is not None:
            self._call_on_evict(removed)

    def lookup_or_compute(self, key: K, compute: Callable[[K], V]) -> V:
        """Return the key's live value, or else call `compute(key)`, store that and return it.

        Concurrent callers of a key share one computation, and count as hits. Other keys are not
        held up. The entry's age starts when the computation ends.

        - An exception goes to every waiting caller, and is not cached. After a `KeyboardInterrupt`
          or `SystemExit` in the computing thread, a waiting caller computes instead.
        - After a `delete`, `clear` or `insert` meanwhile, the result goes to those who were already
          waiting, and is not stored. Later callers do not wait for it.
        - A computation that needs its own key gets a `FailedPreconditionError`, even if the circle
          runs through other keys and threads. While it runs, so do the asyncio tasks and tfenv
          threads that it started, whether or not it waits for them.
        """
        value: Any = self.lookup(key, Uncounted)
        found: V = self._compute_once(key, compute) if value is Uncounted else value
        return found

    def delete(self, key: K) -> bool:
        """Remove a key, and return whether it had a live value."""
        absent = object()
        return self.pop(key, absent) is not absent

    def clear(self) -> None:
        """Remove every entry. The statistics stay."""
        with self._live_table() as (table, removed):
            table.computations.clear()
            table.clear(removed)

    def expire(self) -> int:
        """Release the expired entries now, and return how many there were."""
        with self._live_table() as (_, removed):
            return len(removed)

    def stats(self) -> CacheStats:
        """Return the counts so far."""
        with self._live_table() as (table, _):
            return table.stats()

    def __getitem__(self, key: K) -> V:
        value: V = self.lookup(key, MISSING)
        if value is MISSING:
            raise KeyError(key)
        return value

    __setitem__ = insert

    def __delitem__(self, key: K) -> None:
        self.pop(key)

    def __contains__(self, key: object) -> bool:
        table, now = self._table_and_time()
        with table.lock:
            return table.has(key) and now <= table.peek(key)[1]

    def __len__(self) -> int:
        with self._live_table() as (table, _):
            return len(table.entries)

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
        with self._live_table() as (table, removed):
            table.computations.pop(key, None)
            table.stale.drop(key, removed)
            if table.has(key):
                table.remove(key, "deleted", removed)
                return removed[-1][1]
        if default is MISSING:
            raise KeyError(key)
        return default

    def popitem(self) -> tuple[K, V]:
        """Remove and return the least recently used live entry, or raise `KeyError`."""
        with self._live_table() as (table, removed):
            if not table.entries:
                raise KeyError("the cache is empty")
            table.remove_least_recent("deleted", removed)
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
            size_of=None if self._size_of is length else self._size_of,
            on_evict=self._on_evict,
        )
        return (
            remake,
            (self._max_age, self._max_entries),
            tuple(self._grace) if self._grace.nanos else None,
        )

    def _snapshot(self) -> dict[K, V]:
        with self._live_table() as (table, _):
            return table.snapshot()

    def _table_and_time(self) -> tuple[EntryTable, int]:
        """Return the current clock's table and time. `lookup` and `insert` inline it for speed."""
        clock, table = self._slot.clock, self._table
        if table.clock() is not clock:
            table = self._table_for(clock)
        return table, clock.monotonic_nanos()

    def _table_for(self, clock: Clock) -> EntryTable:
        with self._tables_lock:
            before = self._tables  # `before` delays dropped values' finalizers past the lock.
            table = next((each for each in before if each.clock() is clock), None)
            table = table or EntryTable(clock, self._max_entries, self._max_size, self._grace)
            others = [each for each in before if each is not table and each.clock() is not None]
            self._table, self._tables = table, [*others, table][-_MOST_CLOCKS:]
        return table

    def _after_fork(self) -> None:
        self._tables_lock = threading.RLock()
        for table in self._tables:
            table.after_fork()

    @contextlib.contextmanager
    def _live_table(self) -> Iterator[tuple[EntryTable, list[Removal]]]:
        """Lock the table and drop what has expired. Afterwards, tell `on_evict` what left."""
        table, now = self._table_and_time()
        removed: list[Removal] = []
        try:
            with table.lock:
                try:
                    table.expire(now, removed)
                    yield table, removed
                except INTERRUPTS:
                    table.start_empty()
                    raise
        finally:
            self._call_on_evict(removed)

    def _call_on_evict(self, removed: list[Removal]) -> None:
        if self._on_evict is None:
            return
        errors = []
        for removal in removed:
            try:
                self._on_evict(*removal)
            except Exception as error:
                errors.append(error)
        if errors:
            raise errors[0]

    def _measure(self, value: V) -> int:
        if self._size_of is None:
            return 0
        return whole_number(self._size_of(value), "a value's size", at_least=0)

    def _compute_once(self, key: K, compute: Callable[[K], V]) -> V:
        value: V = MISSING
        while value is MISSING:  # A caller tries again if the computation was abandoned.
            table, now = self._table_and_time()
            removed: list[Removal] = []
            mine, computation = Computation(running := threading.Lock()), None
            try:
                with running:
                    try:
                        value, computation = table.value_or_computation(key, now, mine)
                        if computation is mine:
                            mine.begin_wait(key)
                            with mine:
                                self._keep_result(table, key, mine, compute(key), removed)
                            table.fall_back(key, mine, removed)
                    finally:
                        mine.is_over = True  # A call here could be interrupted, or hit a limit.
                if computation is None:
                    break
                if computation is not mine:
                    computation.begin_wait(key)
                    computation.wait()
            finally:
                if computation is mine:
                    table.end(key, mine)
                if computation is not None:
                    computation.end_wait()
            self._call_on_evict(removed)
            value = computation.outcome()
        return value

    async def _await_once(self, key: K, compute: Callable[[K], Awaitable[V]]) -> V:
        """The computation is a task of its own, which is cancelled only with its last caller."""
        import_whole("asyncio")
        import asyncio

        loop = asyncio.get_running_loop()
        value: V = MISSING
        while value is MISSING:  # A caller tries again if the computation was abandoned.
            table, now = self._table_and_time()
            value, computation = table.value_or_computation(key, now, mine := Computation())
            if computation is None:
                break
            try:
                computation.begin_wait(key)
                if computation is not mine and computation.ended:
                    await asyncio.wrap_future(computation.ended)
                else:
                    work = self._compute_in_task(table, key, computation, compute)
                    task = computation.task = loop.create_task(work)
                    task.add_done_callback(functools.partial(table.end, key, computation))
                    await asyncio.shield(task)
            finally:
                computation.end_wait()
                table.remove_caller(key, computation)
            value = computation.outcome()
        return value

    async def _compute_in_task(
        self, table: EntryTable, key: K, computation: Computation, fn: Callable[[K], Awaitable[V]]
    ) -> None:
        removed: list[Removal] = []
        with computation:
            self._keep_result(table, key, computation, await fn(key), removed)
        table.fall_back(key, computation, removed)
        self._call_on_evict(removed)

    def _keep_result(
        self, table: EntryTable, key: K, computation: Computation, value: V, removed: list[Removal]
    ) -> None:
        """Give the computation its value, and store that unless the key has changed meanwhile."""
        if isinstance(value, CoroutineType):
            value.close()
            raise InvalidArgumentError(
                "the computation returned a coroutine, which can be awaited only once;"
                " put @cached on the `async def` itself"
            )
        size = self._measure(value)
        clock = table.clock()
        now = 0 if clock is None else clock.monotonic_nanos()
        with table.lock:
            if table.stop_sharing(key, computation):
                table.put(key, value, now, self._max_age_nanos, size, removed)
        computation.value = value
