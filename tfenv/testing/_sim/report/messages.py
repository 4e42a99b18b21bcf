"""The errors that end a block. Each names its cause, the threads and their lines."""

from __future__ import annotations

import asyncio
import collections
import sys
import threading
from collections.abc import Collection, Iterator, Mapping
from types import FrameType
from typing import Any

from tfenv.errors import DeadlineExceededError, FailedPreconditionError
from tfenv.testing import _source
from tfenv.testing._sim.core.task import Action, Hold, Task, Wait
from tfenv.testing._sim.failures import DeadlockError
from tfenv.testing._source import Site

_MAX_LISTED = 20

Holds = Mapping[object, Hold]


def deadlock(tasks: Collection[Task], holds: Holds) -> DeadlockError:
    message = f"deadlock: every thread waits, and no deadline is left\n{_threads(tasks, holds)}"
    if any(task.wait and task.wait.poll for task in tasks):
        message += (
            "\nThe simulation does not wait for sockets, processes or threads from before it."
        )
    return DeadlockError(message)


def leftovers(tasks: Collection[Task], holds: Holds) -> FailedPreconditionError:
    return FailedPreconditionError(
        "non-daemon threads were left over at the end of the simulation; stop and join them, or"
        f" make them daemons\n{_threads(tasks, holds)}"
    )


def out_of_steps(
    running: Task, tasks: Collection[Task], holds: Holds, max_steps: int
) -> DeadlineExceededError:
    return DeadlineExceededError(
        f"the simulation ran past max_steps={max_steps}, after"
        f" {running.scheduler.time.elapsed_seconds():g} virtual seconds. A thread may be spinning,"
        " or a periodic one may be hiding a deadlock; if the work is just long, raise max_steps"
        f"\n{_threads(tasks, holds, first=running)}"
    )


def stuck(task: Task, seconds: float) -> DeadlineExceededError:
    return DeadlineExceededError(
        f"thread {task.thread.name!r} is stuck: it ran or blocked for stuck_after={seconds:g} real"
        " seconds without a switch. It may be spinning, or blocked on something real, such as a"
        " socket, a process or a thread from before the simulation; if the work is just long,"
        f" raise stuck_after\n{_lines(task, _source.frame_of(task.ident))}"
    )


def abandoned(task: Task) -> str:
    lines = _lines(task, _source.frame_of(task.ident))
    return f"thread {task.thread.name!r} would not unwind, and was abandoned\n{lines}"


def raised_in(thread: threading.Thread, origin: Site | None) -> str:
    started = f", started at {origin}" if origin else ""
    return f"Raised in simulated thread {thread.name!r}{started}"


def also_raised(thread: threading.Thread, error: BaseException) -> str:
    site = _source.site_of_error(error)
    return f"Simulated thread {thread.name!r} also raised {error!r}" + (
        f" at {site}" if site else ""
    )


def nested(outer: Site | None, inner: Site | None) -> FailedPreconditionError:
    return FailedPreconditionError(
        "simulations cannot be nested, or run side by side in one process"
        f"\n    this one is at {inner}\n    the running one began at {outer}"
    )


def distinct_names(tasks: Collection[Task]) -> dict[Task, str]:
    """Return each thread's name, with its number if another has the same."""
    uses = collections.Counter(task.thread.name for task in tasks)
    return {t: t.thread.name + (f"#{t.number}" if uses[t.thread.name] > 1 else "") for t in tasks}


def _name(task: Task) -> str:
    return repr(distinct_names({task, *task.scheduler.tasks.values()})[task])


def _threads(tasks: Collection[Task], holds: Holds, first: Task | None = None) -> str:
    frames = sys._current_frames()
    listed = sorted(tasks, key=lambda task: (task is not first, task.number))[:_MAX_LISTED]
    parts = []
    for task in listed:
        frame = frames.get(task.ident or 0)
        doing = "is running" if task.wait is None else _waiting(task, task.wait, holds, frame)
        parts.append(f"  {_name(task)} {doing}\n{_lines(task, frame)}".rstrip())
    if len(tasks) > len(listed):
        parts.append(f"  and {len(tasks) - len(listed)} more")
    return "\n".join(parts)


def _waiting(task: Task, wait: Wait, holds: Holds, frame: FrameType | None) -> str:
    site = _source.site_of(frame)
    doing = f"waits in {site.call} for" if site and site.call else "waits for"
    if wait.action is Action.JOIN:
        return f"{doing} {_name(task.scheduler.tasks[id(wait.resource)])} to end"
    if wait.action is Action.LOCK:
        return f"{doing} a lock {_held(task, holds.get(wait.resource))}"
    return f"{doing} {wait.action.value}"


def _held(waiter: Task, hold: Hold | None) -> str:
    if hold is None:
        return "that was taken outside the simulation"
    holder, code, offset = hold
    held = f"held by {'itself' if holder is waiter else _name(holder)}"
    if id(holder.thread) not in waiter.scheduler.tasks:
        held += ", which has ended"
    line = next((line for _, end, line in code.co_lines() if offset < end), None)
    site = Site(code.co_filename, line or 0)
    return f"{held} (taken at {site.place()})" if site.is_users else held


def _lines(task: Task, frame: FrameType | None) -> str:
    site = _source.site_of(frame)
    lines = [f"at {site}"] if site else []
    if task.wait is not None and task.wait.action is Action.EVENT_LOOP:
        lines += [f"a task awaits at {each}" for each in _awaiting_sites(frame)[:_MAX_LISTED]]
    if task.origin is not None:
        lines.append(f"started at {task.origin}")
    return "\n".join(f"    {line}" for line in lines)


def _awaiting_sites(frame: FrameType | None) -> list[Site]:
    """Return the user's line in each task of the event loop that `frame` is running."""
    sites = []
    for each in _source.stack(frame):
        if each.f_code.co_qualname == "BaseEventLoop._run_once":
            for task in asyncio.all_tasks(each.f_locals["self"]):
                sites += [site for site in _awaits(task.get_coro()) if site.is_users][-1:]
    return sorted(sites)


def _awaits(coroutine: Any) -> Iterator[Site]:
    while (frame := getattr(coroutine, "cr_frame", None)) is not None:
        yield Site(frame.f_code.co_filename, frame.f_lineno)
        coroutine = coroutine.cr_await
