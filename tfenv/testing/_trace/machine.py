"""The traced machine as the log goes by, and the table of what each call does to it."""

from __future__ import annotations

import collections
import os
import re
from collections.abc import Callable
from typing import NamedTuple

from tfenv.testing._trace.events import Event, Step
from tfenv.testing._trace.log import Call, Descriptor
from tfenv.testing._trace.names import Names, Node, Slot
from tfenv.testing._trace.scan import Identity
from tfenv.testing._trace.tasks import Handle, Launch, Opening, Surroundings, Task

_THROUGH_DESCRIPTOR = re.compile(
    r"/(?:proc/(?:self|thread-self|(\d+))|dev)/fd/(\d+)(?:/+(.*))?", re.S
)

Handler = Callable[["Machine", Call, list[str]], None]


class Rule(NamedTuple):
    """`form` rewrites an old call's arguments as those of the newest of its family."""

    handler: Handler
    form: str | None


RULES: dict[str, Rule] = {}


def handles(*names: str, **forms: str) -> Callable[[Handler], Handler]:
    """Have these calls traced, and give the function each that succeeds, with its arguments.

    The function must raise any `Contradiction` before it changes anything.
    """

    def register(handler: Handler) -> Handler:
        RULES.update({name: Rule(handler, forms.get(name)) for name in (*names, *forms)})
        return handler

    return register


class Machine:
    """`terminal` is the path of a device whose output is to be noted, if there is one."""

    def __init__(self, names: Names, tasks: dict[int, Task], terminal: str | None) -> None:
        self.names = names
        self.terminal = terminal
        self.tasks = collections.defaultdict(_unknown_task, tasks)
        self.steps: list[Step] = []
        self.line = 0
        self.writers: dict[Node, list[Opening]] = collections.defaultdict(list)
        self.uses_invisible_io: set[str] = set()
        self.mapped: dict[Identity, Node] = {}
        self.last_mapped: dict[Node, Step] = {}
        self.spans_being_synced: dict[int, list[tuple[Node, range]]] = collections.defaultdict(list)
        self.launches = collections.defaultdict(
            list, {n: [(0, t.launch)] for n, t in tasks.items()}
        )
        self.not_followed: list[str] = []  # Each says what the program did, and what to do.
        self.length_after_failed_close: int | None = None

    def add(self, call: Call, event: Event) -> None:
        self.steps.append(self.step(call, event))

    def step(self, call: Call, event: Event) -> Step:
        launch = self.tasks[call.task].launch
        return Step(event, call.task, launch, call.time, call.began, self.line)

    def launch_at(self, task: int, time: int) -> Launch:
        earlier = (launch for since, launch in reversed(self.launches[task]) if since <= time)
        return next(earlier, self.tasks[task].launch)

    def opening(self, call: Call, argument: str) -> Opening | None:
        """Return what a descriptor stands for, or None if that is a pipe, a socket or the like."""
        number, target, is_deleted = Descriptor.parse(argument)
        handles = self.tasks[call.task].handles
        if number is None or not target.startswith("/"):
            return None
        if number not in handles:
            # It came over a socket, so it is one of the openings that some other process made.
            node = Node() if is_deleted else self.names.at_real_path(target)
            known = self.writers.get(node, [])
            handles[number] = Handle(known[0] if len(known) == 1 else Opening(node, None), False)
        return handles[number].opening

    def node(self, call: Call, argument: str) -> Node:
        if argument.startswith("AT_FDCWD"):
            return self.tasks[call.task].surroundings.directory
        opening = self.opening(call, argument)
        return opening.node if opening else Node()

    def slot(self, call: Call, directory: str, index: int, *, follows: bool = False) -> Slot:
        """Find the call's path of this index, from the descriptor `directory` if it is relative."""
        path = call.path(index) if index < len(call.texts) else ""
        if through := _THROUGH_DESCRIPTOR.fullmatch(path):
            handle = self.tasks[int(through[1] or call.task)].handles.get(int(through[2]))
            start, path = handle.opening.node if handle else Node(), through[3] or ""
        else:
            start = self.names.root if os.path.isabs(path) else self.node(call, directory)
        return self.names.locate(start, path, follows=follows)

    def found(self, call: Call, directory: str, flags: str = "") -> Node:
        """Return what the call's first path, or else the descriptor itself, leads to."""
        follows = "AT_SYMLINK_NOFOLLOW" not in flags
        return self.names.find(self.slot(call, directory, 0, follows=follows))


def _unknown_task() -> Task:
    """A process that started or ended just as the recording began was not seen in /proc."""
    return Task(Launch("?"), Surroundings(Node(), 0))
