"""`ThreadOptions`: how a thread is to be made."""

from dataclasses import dataclass
from typing import final

from tfenv._checks import whole_number
from tfenv.errors import InvalidArgumentError

_SMALLEST_STACK = 32 * 1024  # CPython refuses a smaller stack.


@final
@dataclass(frozen=True)
class ThreadOptions:
    """Options for a thread or a pool's workers. Each is honoured or refused, never ignored.

    A value that is wrong on any machine is an `InvalidArgumentError` here. One that this
    machine cannot honour is an error where the options are used, and then nothing runs.

    CPython has one stack size for the whole process, which tfenv sets under a lock and then
    restores. A plain `threading.Thread` that starts at the same instant may get the same size.

    Attributes:
        stack_size: Bytes of stack, at least 32 KiB, rounded up to whole pages; 0 for the default.
            Less than the interpreter's minimum is an `InvalidArgumentError`, and more than the
            system can map is a `ResourceExhaustedError`.
        guard_size: Bytes of guard below the stack; 0 for the default. CPython always uses the
            system's one page, so more than that is an `UnimplementedError`.
        numa_node: The node on whose CPUs the thread runs; -1 for any. No memory policy is set. An
            unknown node is an `InvalidArgumentError` that lists the known ones, a node with no CPU
            that the process may use is a `FailedPreconditionError`, and a system without nodes
            gives an `UnimplementedError`.
        daemon: Whether the process may exit while the thread runs.
    """

    __module__ = "tfenv.threads"

    stack_size: int = 0
    guard_size: int = 0
    numa_node: int = -1
    daemon: bool = False

    def __post_init__(self) -> None:
        if 0 < whole_number(self.stack_size, "stack_size", at_least=0) < _SMALLEST_STACK:
            raise InvalidArgumentError(
                f"stack_size must be 0 or at least {_SMALLEST_STACK} bytes, not {self.stack_size}"
            )
        whole_number(self.guard_size, "guard_size", at_least=0)
        whole_number(self.numa_node, "numa_node", at_least=-1)
        if not isinstance(self.daemon, bool):
            raise InvalidArgumentError(f"daemon must be True or False, not {self.daemon!r}")
