"""What a caller knows already, which saves a store time. It passes through any wrapper."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Generic, TypeVar

from tfenv.fs._objects.store import Object, Store

T = TypeVar("T")
ListedObjects = dict[tuple[Store, str], Object]


class Hint(Generic[T]):
    """A value that holds for the length of a `with` block, in this context."""

    def __init__(self, name: str) -> None:
        self._value: contextvars.ContextVar[T | None] = contextvars.ContextVar(name, default=None)
        self.get = self._value.get

    @contextlib.contextmanager
    def __call__(self, value: T | None) -> Iterator[None]:
        token = self._value.set(value)
        try:
            yield
        finally:
            self._value.reset(token)


# This path is no directory and lies below no file, so a write needs no check.
already_checked = Hint[str]("already_checked")
# This path is likely a directory, so that is asked along with whether it is a file.
expecting_directory = Hint[str]("expecting_directory")
# The listing of a tree adds its objects to these, and a reader then opens one with no request.
listed_objects = Hint[ListedObjects]("listed_objects")
