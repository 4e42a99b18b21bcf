"""A heap of deadlines from which any item can be cancelled cheaply."""

import heapq
from typing import Generic, TypeVar, final

T = TypeVar("T")

_SMALL_HEAP = 64


@final
class Deadlines(Generic[T]):
    """Items in order of deadline, and then of arrival. Callers do their own locking.

    A finalizer may add or cancel an item while its thread is inside any of these methods.
    """

    def __init__(self) -> None:
        self._last_serial = 0
        self.clear()

    def clear(self) -> None:
        """Drop every item. Serial numbers are not used again, so an old one cancels nothing."""
        # The heap holds only numbers, so what is cancelled can stay in it and keep nothing alive.
        self._heap: list[tuple[int, int]] = []
        self._items: dict[int, T] = {}

    def __len__(self) -> int:
        return len(self._items)

    def add(self, deadline_nanos: int, item: T) -> int:
        """Return the serial number that cancels the item."""
        self._last_serial = serial = self._last_serial + 1
        # The pair is made first, since allocating it may run a finalizer that replaces the heap.
        pair = deadline_nanos, serial
        self._items[serial] = item
        heapq.heappush(self._heap, pair)
        return serial

    def cancel(self, serial: int) -> T | None:
        """Take an item out and return it, or None if it has left already."""
        item = self._items.pop(serial, None)
        if len(self._heap) > 2 * len(self._items) + _SMALL_HEAP:
            self._compact()
        elif not self._items:
            self._heap.clear()
        return item

    def earliest_nanos(self) -> int | None:
        while self._heap and self._heap[0][1] not in self._items:
            heapq.heappop(self._heap)
        return self._heap[0][0] if self._heap else None

    def pop_due(self, now_nanos: int) -> tuple[int, T] | None:
        """Take out the earliest item, with its deadline, unless that is after `now_nanos`."""
        while self._heap and self._heap[0][0] <= now_nanos:
            deadline_nanos, serial = heapq.heappop(self._heap)
            if serial in self._items:
                return deadline_nanos, self._items.pop(serial)
        return None

    def _compact(self) -> None:
        last_serial, items = self._last_serial, self._items
        live = [each for each in self._heap.copy() if each[1] in items]
        heapq.heapify(live)
        if last_serial == self._last_serial:  # `live` lacks any item a finalizer has just added.
            self._heap = live
