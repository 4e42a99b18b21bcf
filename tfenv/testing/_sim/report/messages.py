"""The errors that end a block. Each names its cause, the threads and their lines."""

import asyncio
import collections
import sys
import threading
from collections.abc import Collection, Iterator
from types import FrameType
from typing import Any

from tfenv.errors import DeadlineExceededError, FailedPreconditionError
from tfenv.testing import _source
from tfenv.testing._sim import packages
from tfenv.testing._sim.core.scheduler import Scheduler
from tfenv.testing._sim.core.steps import Action
from tfenv.testing._sim.core.task import Task
from tfenv.testing._sim.failures import DeadlockError
from tfenv.testing._source import Site

_MAX_LISTED = 20
_WHERE = "an argument of simulate, explore and @pytest.mark.tfenv"


def deadlock(scheduler: Scheduler) -> DeadlockError:
    return DeadlockError(
        f"deadlock: every thread waits, and no deadline is left\n{_threads(scheduler)}"
    )


def unanswered(scheduler: Scheduler, cause: str) -> DeadlineExceededError:
    return DeadlineExceededError(
        f"the simulation is stuck: it waited stuck_after={scheduler.settings.stuck_after_seconds:g}"
        f" real seconds for {cause}, which keeps real time. If that is just slow, raise stuck_after"
        f" ({_WHERE}); to simulate a thread or a server, start it inside the simulation"
        f"\n{_threads(scheduler)}"
    )


def gave_up(scheduler: Scheduler) -> str:
    return (
        f"The simulation went on without {', and '.join(scheduler.outside.given_up)}, after"
        f" stuck_after={scheduler.settings.stuck_after_seconds:g} real seconds of silence. If that"
        f" was just slow, raise stuck_after ({_WHERE})."
    )


def leftovers(scheduler: Scheduler) -> FailedPreconditionError:
    return FailedPreconditionError(
        "non-daemon threads were left over at the end of the simulation; stop and join them, or"
        f" make them daemons\n{_threads(scheduler, scheduler.leftovers())}"
    )


def out_of_steps(scheduler: Scheduler) -> DeadlineExceededError:
    return DeadlineExceededError(
        f"the simulation ran past max_steps={scheduler.max_steps}, after"
        f" {scheduler.time.elapsed_seconds():g} virtual seconds. A thread may be spinning,"
        " or a periodic one may be hiding a deadlock; if the work is just long, raise max_steps"
        f" ({_WHERE})\n{_threads(scheduler, first=scheduler.running)}"
    )


def stuck(task: Task, seconds: float) -> DeadlineExceededError:
    return DeadlineExceededError(
        f"thread {task.thread.name!r} is stuck: it ran or blocked for stuck_after={seconds:g} real"
        " seconds without a switch. It may be spinning, or blocked in a call that cannot be"
        " simulated, such as a read of a pipe; if the work is just long, raise stuck_after"
        f" ({_WHERE})\n{_lines(task, _source.frame_of(task.ident))}"
    )


def abandoned(task: Task) -> str:
    lines = _lines(task, _source.frame_of(task.ident))
    return f"thread {task.thread.name!r} would not unwind, and was abandoned\n{lines}"


def raised_in(thread: threading.Thread, origin: Site | None) -> str:
    started = f", started at {origin}" if origin else ""
    return f"Raised in simulated thread {thread.name!r}{started}"


def also_raised(thread: threading.Thread, error: BaseException) -> str:
    site = packages.site_of_error(error)
    return f"Simulated thread {thread.name!r} also raised {error!r}" + (
        f" at {site}" if site else ""
    )


def nested(outer: Site | None, inner: Site | None) -> FailedPreconditionError:
    return FailedPreconditionError(
        "simulations cannot be nested, or run side by side in one process"
        f"\n    this one is at {inner}\n    the running one began at {outer}"
    )


def distinct_names(tasks: Collection[Task]) -> dict[Task, str]:
    """Return each thread's name, after its host's, and with its number if another has the same."""
    names = {t: (f"{t.host.name}:" if t.host else "") + t.thread.name for t in tasks}
    uses = collections.Counter(names.values())
    return {t: name + (f"#{t.number}" if uses[name] > 1 else "") for t, name in names.items()}


def _name(scheduler: Scheduler, task: Task) -> str:
    return repr(distinct_names({task, *scheduler.tasks.values()})[task])


def _threads(scheduler: Scheduler, only: Collection[Task] = (), first: Task | None = None) -> str:
    frames = sys._current_frames()
    tasks = sorted(only or scheduler.tasks.values(), key=lambda t: (t is not first, t.number))
    parts = []
    for task in tasks[:_MAX_LISTED]:
        frame = frames.get(task.ident or 0)
        doing = _doing(scheduler, task, _source.site_of(frame))
        parts.append(f"  {_name(scheduler, task)} {doing}\n{_lines(task, frame)}".rstrip())
    if len(tasks) > _MAX_LISTED:
        parts.append(f"  and {len(tasks) - _MAX_LISTED} more")
    return "\n".join(parts)


def _doing(scheduler: Scheduler, task: Task, site: Site | None) -> str:
    if (wait := task.wait) is None:
        return "is running"
    doing = f"waits in {site.call} for" if site and site.call else "waits for"
    if wait.action is Action.JOIN and id(wait.target) in scheduler.tasks:
        return f"{doing} {_name(scheduler, scheduler.tasks[id(wait.target)])} to end"
    if wait.action is Action.LOCK:
        return f"{doing} a lock {_held(scheduler, task, wait.target)}"
    return f"{doing} {wait.action.value}"


def _held(scheduler: Scheduler, waiter: Task, lock: object) -> str:
    if (hold := scheduler.holds.get(lock)) is None:
        return "that was taken outside the simulation"
    holder, code, offset = hold
    held = f"held by {'itself' if holder is waiter else _name(scheduler, holder)}"
    if id(holder.thread) not in scheduler.tasks:
        held += ", which has ended"
    line = next((line for _, end, line in code.co_lines() if offset < end), None)
    site = Site(code.co_filename, line or 0)
    return f"{held} (taken at {site.place()})" if packages.is_shown(site.filename) else held


def _lines(task: Task, frame: FrameType | None) -> str:
    site = _source.site_of(frame)
    lines = [f"at {site}"] if site else []
    if site and site.is_users and (inner := packages.library_site(frame)):
        lines.append(f"in {inner}")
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
                sites += [site for site in awaits(task.get_coro()) if site.is_users][-1:]
    return sorted(sites)


def awaits(coroutine: Any) -> Iterator[Site]:
    """Yield the lines at which a coroutine is suspended, outermost first."""
    while (frame := getattr(coroutine, "cr_frame", None)) is not None:
        yield Site(frame.f_code.co_filename, frame.f_lineno)
        coroutine = coroutine.cr_await
