"""What a caller knows about a path, which saves a store time. It passes through any wrapper."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Iterator


class Hint:
    """Holds for one path, for the length of a `with` block in this context."""

    def __init__(self, name: str) -> None:
        self._path = contextvars.ContextVar[str | None](name, default=None)

    @contextlib.contextmanager
    def __call__(self, path: str | None) -> Iterator[None]:
        token = self._path.set(path)
        try:
            yield
        finally:
            self._path.reset(token)

    def holds_for(self, path: str) -> bool:
        return self._path.get() == path


# The path is no directory and lies below no file, so a write needs no check.
already_checked = Hint("already_checked")
# The path is likely a directory, so that is asked along with whether it is a file.
expecting_directory = Hint("expecting_directory")
