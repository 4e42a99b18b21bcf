"""What each thread holds: descriptors, a current directory and a umask."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from typing import NamedTuple

from tfenv.testing._trace.names import Node

_LONGEST_COMMAND = 100


@dataclass(eq=False, slots=True)
class Opening:
    """An open file description, which `dup` and `fork` share. `flags` is None if not known."""

    node: Node
    flags: int | None
    position: int = 0

    @property
    def is_writable(self) -> bool:
        return self.flags is None or self.flags & os.O_ACCMODE != os.O_RDONLY


class Handle(NamedTuple):
    opening: Opening
    closes_on_exec: bool


@dataclass(slots=True)
class Surroundings:
    """Threads of one process share this."""

    directory: Node
    umask: int


class Launch(NamedTuple):
    """A thread's command, and the moment at which another thread started it.

    `main_task` is the thread for which the others in its process work.
    """

    command: str
    main_task: int = 0
    parent: Launch | None = None
    parent_task: int = 0
    time: int = 0
    is_thread: bool = False


@dataclass(slots=True)
class Task:
    launch: Launch
    surroundings: Surroundings
    handles: dict[int, Handle] = field(default_factory=dict)


def command_of(words: list[str]) -> str:
    """The result is for people to read, so the quotes in a word are not escaped."""
    shown = [
        word if word.split() == [word] else f"'{' '.join(word.split())}'" for word in words[1:]
    ]
    text = " ".join([os.path.basename(words[0]), *shown]) if words else "?"
    return text if len(text) <= _LONGEST_COMMAND else text[: _LONGEST_COMMAND - 3] + "..."
