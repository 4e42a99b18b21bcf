"""Reads strace's log as a row of whole calls, in the order that they ended."""

from __future__ import annotations

import binascii
import collections
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, NamedTuple

from tfenv.errors import DataLossError

# The log has their arguments as bare numbers, or it would hold all that they read.
RAW_CALLS = ("read", "readv", "preadv2", "io_submit", "io_uring_enter")

_PIECE_BYTES = 1 << 20
_LINE = re.compile(r"(\d+) +(\d+)\.(\d{6}) (?:<\.\.\. ([\w?]+) resumed>|([\w?]+)\(|[-+]{3} )(.*)\n")
_INTERRUPTED = re.compile(r"(.*) <(?:unfinished|detached|pid changed to \d+) \.\.\.>")
_ENDED = re.compile(r"(.*)\) += (\?|0x[\da-f]+|-?\d+)(.*)")
_SUPERSEDED = re.compile(r"superseded by execve in pid (\d+)")
_DESCRIPTOR = re.compile(r"(\w*|-\d+)(?:<([\\x\da-f]*)>(\(deleted\))?)?")


class Text(NamedTuple):
    """A quoted string. It stays in the log until it is needed, since most never are."""

    log: int
    start: int
    stop: int

    def size(self) -> int:
        return (self.stop - self.start) // len(r"\x00")

    def read(self) -> bytes:
        starts = range(self.start, self.stop, _PIECE_BYTES)
        pieces = (os.pread(self.log, min(_PIECE_BYTES, self.stop - at), at) for at in starts)
        return b"".join(map(_from_hex, pieces))


class Descriptor(NamedTuple):
    """A file descriptor, with the path that the kernel gave for it. AT_FDCWD has no `number`."""

    number: int | None
    target: str
    is_deleted: bool

    @classmethod
    def parse(cls, argument: str) -> Descriptor:
        if not (match := _DESCRIPTOR.fullmatch(argument)):
            raise ValueError(f"{argument!r} is no descriptor")
        number = None if match[1] == "AT_FDCWD" else int(match[1], 0)
        return cls(number, os.fsdecode(_from_hex((match[2] or "").encode())), bool(match[3]))


@dataclass(eq=False, slots=True)
class Call:
    """One system call. `began` and `ended` are numbers of lines, and `time` is in nanoseconds.

    `arguments` has `""` for each of the `texts`. `result` is None if the call never returned, and
    `remark` is what follows it. `overlapping` are the calls that still ran when this one ended.
    """

    task: int
    name: str
    time: int
    began: int
    arguments: str
    texts: list[Text]
    ended: int = 0
    result: int | None = None
    remark: str = ""
    overlapping: tuple[Call, ...] = ()

    def path(self, index: int) -> str:
        return os.fsdecode(self.texts[index].read())


def read_calls(log: IO[bytes]) -> Iterator[Call]:
    """Yield each call once those that overlap it have ended too. A last, cut line is left out."""
    running: dict[int, Call] = {}
    waiting: collections.deque[Call] = collections.deque()
    for number, (line, texts) in enumerate(_lines(log), 1):
        if not (match := _LINE.fullmatch(line)):
            raise damaged(number)
        task, resumed, name, rest = int(match[1]), match[4], match[5], match[6]
        call = running.pop(task, None)
        if call and not resumed:
            call.ended = number
            if rest.startswith("killed by"):  # strace may not have seen the call end.
                waiting.append(call)
        if name:
            call = Call(task, name, int(match[2] + match[3]) * 1000, number, "", [])
        elif not resumed:
            # A thread that starts a new program takes the number of its process.
            if (superseded := _SUPERSEDED.match(rest)) and int(superseded[1]) in running:
                running[task] = running.pop(int(superseded[1]))
                running[task].task = task
            continue
        elif not call or call.name != resumed:
            raise damaged(number)
        call.texts += texts
        if interrupted := _INTERRUPTED.fullmatch(rest):
            call.arguments += interrupted[1]
            running[task] = call
            continue
        if not (ended := _ENDED.fullmatch(rest)):
            raise damaged(number)
        call.arguments += ended[1]
        call.ended, call.remark = number, ended[3]
        if ended[2] != "?":
            call.result = int(ended[2], 16 if "x" in ended[2] else 10)
        call.overlapping = tuple(filter(_may_matter, running.values()))
        waiting.append(call)
        while waiting and all(each.ended for each in waiting[0].overlapping):
            yield waiting.popleft()
    yield from waiting


def _may_matter(call: Call) -> bool:
    """The idle threads of libraries such as polars keep waking each other through an eventfd."""
    if call.name == "write" and (found := _DESCRIPTOR.match(call.arguments)):
        return not _from_hex((found[2] or "").encode()).startswith(b"anon_inode:")
    return call.name not in RAW_CALLS


def damaged(line: int) -> DataLossError:
    """The line itself is not shown, since it may hold a secret that the program wrote."""
    return DataLossError(f"Line {line} of strace's log is damaged, or in a form that is not known")


def _lines(log: IO[bytes]) -> Iterator[tuple[str, list[Text]]]:
    """Yield each line with its strings emptied. One write makes one line, however long it is."""
    log.seek(0)
    descriptor, at = log.fileno(), 0
    parts: list[bytes] = []
    texts: list[Text] = []
    opened_at: int | None = None
    while piece := log.readline(_PIECE_BYTES):
        for follows_quote, part in enumerate(piece.split(b'"')):
            if follows_quote:
                at += 1
                parts.append(b'"')
                if opened_at is not None:
                    texts.append(Text(descriptor, opened_at, at - 1))
                opened_at = at if opened_at is None else None
            if opened_at is None:
                parts.append(part)
            at += len(part)
        if piece.endswith(b"\n"):
            yield b"".join(parts).decode("latin-1"), texts
            parts, texts, opened_at = [], [], None


def _from_hex(escaped: bytes) -> bytes:
    return binascii.a2b_hex(escaped.translate(None, b"\\x"))
