"""A file descriptor with an owner, so that an interrupted call leaves none open."""

from __future__ import annotations

import functools
import os
from typing import Self

from tfenv._interrupts import unpacked_call


class Descriptor:
    """Is closed by `release`, by `with`, or when it is dropped. Closing again does nothing."""

    fd = -1
    _closer: _Closer | None = None

    def __init__(
        self, path: str | bytes, flags: int, permissions: int = 0o666, dir_fd: int | None = None
    ) -> None:
        open_it = os.open if dir_fd is None else functools.partial(os.open, dir_fd=dir_fd)
        [self.fd] = unpacked_call(open_it, path, flags, permissions)

    def release(self) -> None:
        if self._closer:
            self._closer.fd = -1
        fd, self.fd = self.fd, -1  # A descriptor is released even by a close that fails.
        if fd >= 0:
            os.close(fd)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()

    def __del__(self) -> None:
        # In a cycle, the finalizer of a handle may yet write its buffer here. A new object is
        # finalized only after the whole cycle.
        if self.fd >= 0:
            self._closer = _Closer(self.fd)


class _Closer:
    def __init__(self, fd: int) -> None:
        self.fd, self._close = fd, os.close

    def __del__(self) -> None:
        if self.fd >= 0:
            self._close(self.fd)
