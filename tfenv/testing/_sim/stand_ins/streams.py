"""A stand-in for the buffered reader that `Env.open` returns."""

from __future__ import annotations

import functools
import io
import threading
from collections.abc import Callable
from typing import Any


def _with_lock(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(reader: BufferedReader, *arguments: object) -> Any:
        with reader._simulated_lock:
            return method(reader, *arguments)

    return call


class BufferedReader(io.BufferedReader):
    """`io` holds a lock in C while it reads the fake disk, where threads switch.

    A second thread would block on that for real, so it first waits for a lock that is simulated.
    """

    def __init__(self, raw: io.RawIOBase, buffer_size: int) -> None:
        self._simulated_lock = threading.RLock()
        super().__init__(raw, buffer_size)

    read = _with_lock(io.BufferedReader.read)
    read1 = _with_lock(io.BufferedReader.read1)
    readinto = _with_lock(io.BufferedReader.readinto)
    readinto1 = _with_lock(io.BufferedReader.readinto1)
    readline = _with_lock(io.BufferedReader.readline)
    peek = _with_lock(io.BufferedReader.peek)
    seek = _with_lock(io.BufferedReader.seek)
    close = _with_lock(io.BufferedReader.close)
