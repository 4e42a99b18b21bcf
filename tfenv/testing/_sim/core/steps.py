"""What a thread tells the scheduler at a switch point: what it does, and to which object."""

import enum
from collections.abc import Callable, Iterable
from dataclasses import dataclass


class Action(enum.Enum):
    """What a thread is doing when it calls the scheduler."""

    # In these actions the thread could go on, and may be preempted.
    ACQUIRE = "acquire"
    RELEASE = "release"
    CALL = "call"
    LINE = "line"
    OPCODE = "opcode"
    YIELD = "yield"
    # In these actions the thread waits, and the value says for what.
    LOCK = "a lock"
    NOTIFICATION = "a notification"
    ITEM = "an item in a queue"
    JOIN = "a thread to end"
    SLEEP = "time to pass"
    SOCKET = "a socket"
    EVENT_LOOP = "work for its event loop"
    OUTSIDE = "something that is not simulated"
    IDLE = "the other threads to block"
    HELD_UP = "the end of a delay from jitter"
    # After this action the thread is gone.
    END = "end"
    # These actions are no switch points. A loop reorders its timers, or runs an asyncio task.
    TIMERS = "timers"
    RESUME = "resume"
    # Nor is this one. A host or a link fails or recovers, and the wait's target has the words.
    FAULT = "fault"


# A step that may touch anything, such as a turn of an event loop, has this target.
UNKNOWN = object()
READS, WRITES = False, True


@dataclass(slots=True, eq=False)
class Wait:
    """A step that blocks. It ends by a wake-up on `target`, by `poll`, or at the deadline."""

    action: Action
    target: object
    deadline_nanos: int | None = None
    poll: Callable[[], object] | None = None
    descriptors: Callable[[], Iterable[int]] = tuple  # This gives those that `poll` watches.
    is_outside: bool = False  # Only something outside the block can make `poll` true.
    is_sleep: bool = False  # An event loop's deadline is the end of a sleep, and no timeout.
    # This condition or queue is not the block's own, so an outside thread may end the wait by it.
    shared: object = None
    timed_out: bool = False
