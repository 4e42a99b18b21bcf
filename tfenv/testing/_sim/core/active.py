"""The run in progress, and whether the calling thread is part of it."""

from __future__ import annotations

from _thread import get_ident
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tfenv.testing._sim.core.scheduler import Scheduler


class _Active:
    """Setting attributes of a class instead of this object's would slow that class."""

    def __init__(self) -> None:
        self.scheduler: Scheduler | None = None
        self.run: Any = None  # The pytest plugin finds the scheduler's `Run` here.
        self.tracer_lock: object = None  # It stays real, as coverage takes it in the scheduler too.


active = _Active()


def current_scheduler() -> Scheduler | None:
    """Return the scheduler that runs the calling thread, or None if real primitives serve it."""
    scheduler = active.scheduler
    if scheduler is None:
        return None
    task = scheduler.running
    return scheduler if task.simulated and task.ident == get_ident() else None
