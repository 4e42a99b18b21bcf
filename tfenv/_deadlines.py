"""A heap of deadlines from which any item can be cancelled cheaply."""

import heapq
import itertools
from typing import Generic, TypeVar, final

T = TypeVar("T")

_SMALL_HEAP = 64


@final
class Deadlines(Generic[T]):
    """Items in order of deadline, and then of arrival. Callers do their own locking."""

    def __init__(self) -> None:
        # The heap holds only numbers, so what is cancelled can stay in it and keep nothing alive.
        self._heap: list[tuple[int, int]] = []
        self._items: dict[int, T] = {}
        self._serials = itertools.count()

    def __len__(self) -> int:
        return len(self._items)

    def add(self, deadline_nanos: int, item: T) -> int:
        """Return the serial number that cancels the item."""
        serial = next(self._serials)
        self._items[serial] = item
        heapq.heappush(self._heap, (deadline_nanos, serial))
        return serial

    def cancel(self, serial: int) -> T | None:
        """Take an item out and return it, or None if it has left already."""
        item = self._items.pop(serial, None)
        if len(self._heap) > 2 * len(self._items) + _SMALL_HEAP:
            self._heap = sorted([each for each in self._heap if each[1] in self._items])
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
