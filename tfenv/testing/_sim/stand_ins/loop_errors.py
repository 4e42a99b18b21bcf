"""Fails a run of an exploration with what asyncio would only have logged."""

import asyncio
import functools
import weakref
from collections.abc import Callable, Container
from typing import Any

from tfenv.testing._sim.core import real
from tfenv.testing._sim.core.active import current_scheduler
from tfenv.testing._sim.core.scheduler import Scheduler
from tfenv.testing._sim.failures import Unwind

__tracebackhide__ = True

# asyncio tells of an exception only as its task is freed, and a service keeps its tasks.
_futures: weakref.WeakKeyDictionary[Scheduler, weakref.WeakKeyDictionary[Any, None]]
_futures = weakref.WeakKeyDictionary()


def remembered(create: Callable[..., Any]) -> Callable[..., Any]:
    """Make a stand-in for a loop's method that returns a new task."""

    @functools.wraps(create)
    def stand_in(*args: Any, **kwargs: Any) -> Any:
        task = create(*args, **kwargs)
        if (scheduler := current_scheduler()) and scheduler.settings.is_exploration:
            _futures.setdefault(scheduler, weakref.WeakKeyDictionary())[task] = None
        return task

    return stand_in


def default_exception_handler(loop: Any, context: dict[str, Any]) -> None:
    scheduler, error = current_scheduler(), context.get("exception")
    is_lost = error is not None and ("handle" in context or "future" in context)
    # A loop that does not keep the time of this run is the garbage of an earlier one.
    is_ours = scheduler and getattr(vars(loop).get("time"), "source", None) is scheduler.time
    if scheduler and scheduler.settings.is_exploration and is_lost and is_ours:
        assert error is not None
        error.add_note(f"asyncio would only have logged this: {context['message']}")
        scheduler.logged_errors.append(error)
    else:
        real.BaseLoop.default_exception_handler(loop, context)


def note_failed_tasks(scheduler: Scheduler, loops: Container[object] | None = None) -> None:
    """Call this for loops whose tasks nobody can await any more. None stands for all."""
    task: asyncio.Task[Any]
    for task in list(_futures.pop(scheduler, ()) if loops is None else _futures.get(scheduler, ())):
        if loops is not None and task.get_loop() not in loops:
            continue
        if task._log_traceback and not isinstance(error := task.exception(), Unwind):
            message = "Task exception was never retrieved"
            context = {"message": message, "exception": error, "future": task}
            task.get_loop().call_exception_handler(context)


def raise_first(scheduler: Scheduler) -> None:
    """Call this once the body has returned."""
    note_failed_tasks(scheduler)
    if scheduler.logged_errors:
        raise scheduler.logged_errors[0]
