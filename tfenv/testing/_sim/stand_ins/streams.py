"""A stand-in for the buffered reader that `Env.open` returns."""

from __future__ import annotations

import functools
import io
import threading
from collections.abc import Callable
from typing import Any


def _in_turn(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(reader: BufferedReader, *arguments: object) -> Any:
        with reader._turn:
            return method(reader, *arguments)

    return call


class BufferedReader(io.BufferedReader):
    """`io` holds a lock in C while it reads the fake disk, where threads switch.

    A second thread would block on that for real, so it first waits for one that is simulated.
    """

    def __init__(self, raw: io.RawIOBase, buffer_size: int) -> None:
        self._turn = threading.RLock()
        super().__init__(raw, buffer_size)

    read = _in_turn(io.BufferedReader.read)
    read1 = _in_turn(io.BufferedReader.read1)
    readinto = _in_turn(io.BufferedReader.readinto)
    readinto1 = _in_turn(io.BufferedReader.readinto1)
    readline = _in_turn(io.BufferedReader.readline)
    peek = _in_turn(io.BufferedReader.peek)
    seek = _in_turn(io.BufferedReader.seek)
    close = _in_turn(io.BufferedReader.close)
