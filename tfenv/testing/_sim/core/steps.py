"""What a thread tells the scheduler at a switch point: what it does, and to which object."""

import enum
from collections.abc import Callable
from dataclasses import dataclass, field


class Action(enum.Enum):
    """What a thread is doing when it calls the scheduler."""

    # In these actions the thread could go on, and may be preempted.
    ACQUIRE = "acquire"
    RELEASE = "release"
    CALL = "call"
    LINE = "line"
    YIELD = "yield"
    # In these actions the thread waits, and the value says for what.
    LOCK = "a lock"
    NOTIFICATION = "a notification"
    ITEM = "an item in a queue"
    JOIN = "a thread to end"
    SLEEP = "time to pass"
    EVENT_LOOP = "work for its event loop"
    IDLE = "the other threads to block"
    # After this action the thread is gone.
    END = "end"


# A step that may touch anything, such as a line of the user's code, has this target.
UNKNOWN = object()
READS, WRITES = False, True


@dataclass(slots=True, eq=False)
class Step:
    """An action, and the lock, queue, thread or other object that it touches.

    The order of two steps can matter only if either target is `UNKNOWN`, or if they have the very
    same target, one of them writes it, and they do not name two different files.
    """

    action: Action
    target: object  # The target is None if the step touches nothing, as a sleep does.
    writes: bool
    # If the target is the lock of a fake disk, the step may keep to this one of its files.
    file: object = field(default=None, kw_only=True)


@dataclass(slots=True, eq=False)
class Wait(Step):
    """A step that blocks. It ends by a wake-up on `target`, by `poll`, or at the deadline."""

    deadline_nanos: int | None = None
    poll: Callable[[], object] | None = None
    timed_out: bool = False
