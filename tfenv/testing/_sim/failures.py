"""The simulator's exceptions."""

import errno
from typing import final

from tfenv.errors import AbortedError


@final
class DeadlockError(AbortedError):
    """Every simulated thread is waiting, and no deadline is left.

    The message names each thread, what it waits for, who holds that, and the line.
    """

    __module__ = "tfenv.testing"

    _usual_errno = errno.EDEADLK


@final
class ScheduleFailure(AssertionError):
    """One of the schedules that `explore` tried has failed, with the error in `__cause__`.

    Pass `token` to `replay` to run it again. The schedule has been shrunk, by dropping forced
    switches for as long as it still failed, for up to 500 runs or 10 seconds. To find the very
    fewest, use `max_preemptions`.

    The message has a row for each line at which a thread could be switched, and for each `await`
    from which an asyncio task went on. `preempt="lines"` shows the lines in between too. Where your
    line called into a package, the package's own stands beneath it. Of more than 60 rows, only
    those around the forced switches and each thread's last are shown. A replay shows them all.
    """

    __module__ = "tfenv.testing"

    def __init__(self, message: str = "", token: str = "") -> None:
        super().__init__(message)
        self.token = token


class Released(Exception):
    """Raised from the wait of a thread that outlives the simulation, to wait for real instead."""


class Unwind(SystemExit):
    """Raised in a thread to end it, because the simulation is over.

    It is a `SystemExit` so that `except Exception` misses it, and asyncio lets it leave the loop.
    """

    def __init__(self) -> None:
        super().__init__("the simulation is over")
