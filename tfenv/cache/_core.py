"""Beneath the cache's public methods: its settings, a store per clock, and shared computations."""

from __future__ import annotations

import contextlib
import functools
import inspect
import math
import threading
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future
from types import CoroutineType
from typing import Any, Generic, TypeVar

from tfenv._checks import whole_number
from tfenv._fork import call_after_fork
from tfenv.cache._computation import ABANDONED, Flight
from tfenv.cache._table import Reason, Removal, Store
from tfenv.clock import Clock, ClockSlot, Duration, default_slot, to_nanos
from tfenv.errors import InvalidArgumentError

K = TypeVar("K")
V = TypeVar("V")

MISSING: Any = object()

# A value that refers to its clock keeps it alive, so weak references alone would not bound these.
_MOST_CLOCKS = 8


class Uncounted:
    """As `lookup`'s default, it leaves a miss to be counted by the computation that follows.

    It is a class so that it stays itself when cloudpickle copies a `@cached` function.
    """


class CacheCore(Generic[K, V]):
    """The contract is on `ExpiringLRUCache`, its one subclass."""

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
        self._max_age_nanos = age_in_nanos(max_age)
        self._max_entries = whole_number(max_entries, "max_entries", at_least=0)
        self._max_size = whole_number(max_size, "max_size", at_least=0)
        if clock is not None and not isinstance(clock, Clock):
            raise InvalidArgumentError(f"clock must be a Clock, such as env.clock, not {clock!r}")
        for name, function in ("size_of", size_of), ("on_evict", on_evict):
            if function is not None and not callable(function):
                raise InvalidArgumentError(f"{name} must be callable, not {function!r}")
            if inspect.iscoroutinefunction(function):
                raise InvalidArgumentError(f"{name} must not be an `async def`: nothing awaits it")
        self._size_of = _length if size_of is None and max_size else size_of
        self._on_evict = on_evict
        self._slot = default_slot if clock is None else ClockSlot(clock)
        self._store = Store(self._slot.clock, self._max_entries, self._max_size)
        self._stores = [self._store]  # The one used last comes last.
        self._stores_lock = threading.RLock()
        call_after_fork(CacheCore._after_fork, self)

    def _store_and_time(self) -> tuple[Store, int]:
        clock, store = self._slot.clock, self._store
        if store.clock() is not clock:
            store = self._store_for(clock)
        return store, clock.monotonic_nanos()

    def _store_for(self, clock: Clock) -> Store:
        with self._stores_lock:
            before = self._stores  # Keeps any dropped values until the lock is free.
            store = next((each for each in before if each.clock() is clock), None)
            store = store or Store(clock, self._max_entries, self._max_size)
            others = [each for each in before if each is not store and each.clock() is not None]
            self._store, self._stores = store, [*others, store][-_MOST_CLOCKS:]
        return store

    def _after_fork(self) -> None:
        self._stores_lock = threading.RLock()
        for store in self._stores:
            store.after_fork()

    @contextlib.contextmanager
    def _tidied(self) -> Iterator[tuple[Store, list[Removal]]]:
        """Lock the store and drop what has expired. Afterwards, announce all that was removed."""
        store, now = self._store_and_time()
        removed: list[Removal] = []
        try:
            with store.lock:
                store.expire(now, removed)
                yield store, removed
        finally:
            self._announce(removed)

    def _announce(self, removed: list[Removal]) -> None:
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
        value: V = ABANDONED
        while value is ABANDONED:
            store, value, flight, ended = self._find_or_board(key)
            if flight is None:
                break
            removed: list[Removal] = []
            try:
                flight.begin_wait(key)
                if ended is not None:
                    ended.result()
                else:
                    with flight:
                        self._land(store, key, flight, compute(key), removed)
            finally:
                if ended is None:
                    flight.is_over = True  # At the recursion limit, the next call may fail.
                    _end(store, key, flight)
                flight.end_wait()
            self._announce(removed)
            value = flight.outcome()
        return value

    async def _await_once(self, key: K, compute: Callable[[K], Awaitable[V]]) -> V:
        """The computation is a task of its own, which is cancelled only with its last caller."""
        import asyncio

        loop = asyncio.get_running_loop()
        value: V = ABANDONED
        while value is ABANDONED:
            store, value, flight, ended = self._find_or_board(key)
            if flight is None:
                break
            try:
                flight.begin_wait(key)
                if ended is not None:
                    await asyncio.wrap_future(ended)
                else:
                    flight.task = loop.create_task(self._lead(store, key, flight, compute))
                    flight.task.add_done_callback(functools.partial(_end, store, key, flight))
                    await asyncio.shield(flight.task)
            finally:
                flight.end_wait()
                _leave(store, key, flight)
            value = flight.outcome()
        return value

    async def _lead(
        self, store: Store, key: K, flight: Flight, compute: Callable[[K], Awaitable[V]]
    ) -> None:
        removed: list[Removal] = []
        with flight:
            self._land(store, key, flight, await compute(key), removed)
        self._announce(removed)

    def _find_or_board(self, key: K) -> tuple[Store, Any, Flight | None, Future[None] | None]:
        """Return a live value, or else the key's computation.

        With that comes a future to wait for, or None if the caller is the one to compute.
        """
        store, now = self._store_and_time()
        with store.lock:
            if store.has(key) and now <= (entry := store.use(key))[1]:
                store.hits += 1
                return store, entry[0], None, None
            flight = store.flights.get(key)
            if flight is not None and not flight.is_stranded():
                store.hits += 1
                flight.board()
            else:
                store.misses += 1
                flight = store.flights[key] = Flight()
            return store, ABANDONED, flight, flight.ended

    def _land(self, store: Store, key: K, flight: Flight, value: V, removed: list[Removal]) -> None:
        """Give the flight its value, and store that unless the key has changed meanwhile."""
        _refuse_coroutine(value)
        size = self._measure(value)
        clock = store.clock()
        now = 0 if clock is None else clock.monotonic_nanos()
        with store.lock:
            if store.end_flight(key, flight):
                store.put(key, value, now, self._max_age_nanos, size, removed)
        flight.value = value


def _end(store: Store, key: object, flight: Flight, _task: object = None) -> None:
    """Wake a flight's callers to whatever it has by now."""
    with store.lock:
        flight.is_over = True
        store.end_flight(key, flight)
    if flight.ended is not None:
        flight.ended.set_result(None)


def _leave(store: Store, key: object, flight: Flight) -> None:
    with store.lock:
        flight.callers -= 1
        if flight.callers or flight.is_over:
            return
        store.end_flight(key, flight)
    if flight.task is not None:
        with contextlib.suppress(RuntimeError):  # Its loop is closed.
            flight.task.get_loop().call_soon_threadsafe(flight.task.cancel)


def _refuse_coroutine(value: object) -> None:
    if isinstance(value, CoroutineType):
        value.close()
        raise InvalidArgumentError(
            "the computation returned a coroutine, which can be awaited only once;"
            " put @cached on the `async def` itself"
        )


def age_in_nanos(max_age: Duration) -> float:
    return math.inf if max_age == math.inf else to_nanos(max_age, "max_age")


def _length(value: Any) -> int:
    if not hasattr(value, "__len__"):
        raise InvalidArgumentError(
            f"max_size needs size_of, since a value of type {type(value).__name__} has no len()"
        )
    return len(value)
