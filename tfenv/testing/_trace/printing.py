"""Gives a program a terminal to print to, so that each print can be a mark."""

from __future__ import annotations

import contextlib
import io
import os
import reprlib
import termios
import tty
from collections.abc import Iterable, Iterator
from typing import NamedTuple, Self

# These keep colours and pagers off, which a program would otherwise turn on for a terminal.
PLAIN_TERMINAL = {"TERM": "dumb", "NO_COLOR": "1", "PAGER": "cat", "GIT_PAGER": "cat"}


class Print(NamedTuple):
    data: bytes

    def __repr__(self) -> str:
        shortener = reprlib.Repr()
        shortener.maxstring = 60
        return shortener.repr(self.data.decode(errors="replace").rstrip("\n"))


def printed_before(marks: Iterable[object]) -> bytes:
    return b"".join(mark.data for mark in marks if isinstance(mark, Print))


class Printout:
    """On a pipe a program would hold its lines back, and they would say nothing of its progress."""

    def __init__(self) -> None:
        self._reader, self.writer = map(io.FileIO, os.openpty(), "rw")
        tty.setraw(self.writer.fileno())
        termios.tcsetwinsize(self.writer.fileno(), (24, 80))
        self.terminal = os.ttyname(self.writer.fileno())
        self._data = bytearray()
        self._taken = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.writer.close()
        self._reader.close()

    def read(self) -> Iterator[bytes]:
        """Once the program has `writer`, yield what it prints until all have closed that."""
        self.writer.close()
        with contextlib.suppress(OSError):  # A terminal ends with an error, not an empty read.
            while piece := self._reader.read(1 << 16):
                self._data += piece
                yield piece

    def take(self, size: int) -> Print:
        self._taken += size
        return Print(bytes(self._data[self._taken - size : self._taken]))
