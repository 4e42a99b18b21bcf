"""What a piece of a thread's work touches, and whether its order with another piece matters."""

from collections.abc import Hashable

_ALL_PARTS = object()


class Footprint:
    """Objects are known by their ids. One that is used again only adds a needless conflict."""

    __slots__ = ("_edits", "_reads", "_writes", "is_unknown")

    def __init__(self) -> None:
        self.is_unknown = False  # The work may have touched anything.
        self._reads: set[Hashable] = set()
        self._writes: set[Hashable] = set()
        self._edits: set[Hashable] = set()  # These conflict with reads, and not with each other.

    def touch(self, place: Hashable, writes: bool) -> None:
        (self._writes if writes else self._reads).add(place)

    def touch_part(self, container: object, key: Hashable, writes: bool) -> None:
        """Use one item, and leave the container's size and order as they are."""
        self._reads.add(id(container))
        self.touch((id(container), key), writes)
        if writes:
            self._edits.add((id(container), _ALL_PARTS))

    def read_all_parts(self, container: object) -> None:
        self.touch_part(container, _ALL_PARTS, False)

    def add(self, other: "Footprint") -> None:
        self.is_unknown |= other.is_unknown
        self._reads |= other._reads
        self._writes |= other._writes
        self._edits |= other._edits

    def conflicts_with(self, other: "Footprint") -> bool:
        return self._changes_for(other) or other._changes_for(self)

    def _changes_for(self, other: "Footprint") -> bool:
        return self.is_unknown or not (
            self._writes.isdisjoint(other._reads)
            and self._writes.isdisjoint(other._writes)
            and self._edits.isdisjoint(other._reads)
        )
