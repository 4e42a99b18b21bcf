"""What the command line gives back: lines, tables, JSON, errors and the exit status."""

import contextlib
import json
import sys
import weakref
from collections.abc import Iterator

from tfenv._text import printable
from tfenv.errors import OpError

PROGRAM = "pytfenv"
OK, FAILED, USAGE, INTERRUPTED, TERMINATED = 0, 1, 2, 130, 143
_WIDEST_ALIGNED_CELL = 48


def for_terminal(text: str) -> str:
    """Escape line breaks, terminal controls, and what the output's encoding lacks."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return printable(text).encode(encoding, "backslashreplace").decode(encoding)


def print_line(line: str) -> None:
    print(for_terminal(line))


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def print_table(rows: list[list[str]]) -> None:
    cells = [[for_terminal(cell) for cell in row] for row in rows]
    # A very long cell does not widen its column, so it pushes only its own row out of line.
    widths = [
        max((len(cell) for cell in column if len(cell) <= _WIDEST_ALIGNED_CELL), default=0)
        for column in zip(*cells, strict=True)
    ]
    for row in cells:
        print("  ".join([*map(str.ljust, row[:-1], widths), row[-1]]))


def print_error(message: str) -> None:
    if sys.stderr:  # With stderr closed, `print` would mix the message into the results.
        print(f"{PROGRAM}: {for_terminal(message)}", file=sys.stderr)


class Failures:
    """Prints each error once, so that a command can go on to its next path."""

    def __init__(self) -> None:
        self.status = OK
        self._printed = weakref.WeakSet[OpError]()

    def add(self, error: OpError) -> None:
        self.status = FAILED
        if error not in self._printed:
            self._printed.add(error)
            print_error(error.message)
        for note in getattr(error, "__notes__", ()):
            print_error(note)

    @contextlib.contextmanager
    def reported(self) -> Iterator[None]:
        try:
            yield
        except OpError as error:
            self.add(error)
