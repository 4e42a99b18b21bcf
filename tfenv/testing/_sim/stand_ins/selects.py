"""Stand-ins for `select`, `poll` and `epoll`."""

import functools
import re
from collections.abc import Callable, Collection
from typing import Any

from tfenv.testing import _source
from tfenv.testing._sim.core import real
from tfenv.testing._sim.core.active import current_scheduler
from tfenv.testing._sim.core.scheduler import Scheduler
from tfenv.testing._sim.core.steps import UNKNOWN, WRITES, Action, Wait
from tfenv.testing._sim.failures import Released, Unwind
from tfenv.testing._sim.stand_ins import callers, real_waits, trio_state

__tracebackhide__ = True


def select(readers: Any, writers: Any, others: Any, timeout: Any = None, /) -> Any:
    scheduler = current_scheduler()
    if scheduler is None or (timeout is not None and timeout < 0):
        return real.select(readers, writers, others, timeout)
    groups = [*readers], [*writers], [*others]
    _check_sockets(*groups[0], *groups[1])
    real.select(*groups, 0)  # This refuses what is not a descriptor.
    descriptors = [_descriptor(each) for group in groups for each in group]

    def ask(seconds: float | None) -> Any:
        found = real.select(*groups, seconds)
        return found if any(found) else None

    return _wait(scheduler, descriptors, timeout, ask) or ([], [], [])


def for_poller(kind: Any) -> dict[str, object]:
    """Return the stand-ins for `poll` objects or for `epoll` objects, by name."""
    is_epoll = kind.cls.__name__ == "epoll"
    units_per_second = 1 if is_epoll else 1000

    def register(poller: object, fd: Any, *args: Any, **kwargs: Any) -> None:
        _check_sockets(fd)
        kind.register(poller, fd, *args, **kwargs)
        _watched_by(poller).add(_descriptor(fd))

    def unregister(poller: object, fd: Any) -> None:
        kind.unregister(poller, fd)
        _watched_by(poller).discard(_descriptor(fd))

    def poll(poller: object, timeout: Any = None, *args: Any, **kwargs: Any) -> Any:
        scheduler = current_scheduler()
        if scheduler is None:
            return kind.poll(poller, timeout, *args, **kwargs)

        def ask(seconds: float | None) -> Any:
            return kind.poll(poller, 0 if seconds == 0 else timeout, *args, **kwargs)

        seconds = None if timeout is None or timeout < 0 else timeout / units_per_second
        return _wait(scheduler, _watched_by(poller), seconds, ask) or []

    return {"register": register, "unregister": unregister, "poll": poll}


def _check_sockets(*files: object) -> None:
    if (scheduler := current_scheduler()) and scheduler.hosts:
        for file in files:
            scheduler.hosts.check_socket(file)


def _descriptor(file: Any) -> int:
    return int(file if isinstance(file, int) else file.fileno())


def _watched_by(poller: Any) -> set[int]:
    if (scheduler := current_scheduler()) is None:
        return set()
    watched = scheduler.network.watched
    if id(poller) not in watched:
        watched[id(poller)] = poller, set()
        if host := scheduler.running.host:
            host.own(poller)
        if hasattr(poller, "fileno"):  # An `epoll` may be older than the block.
            details = real.read_from_proc(f"fdinfo/{poller.fileno()}")
            watched[id(poller)][1].update(map(int, re.findall(rb"tfd: +(\d+)", details)))
    return watched[id(poller)][1]


def _wait(
    scheduler: Scheduler,
    descriptors: Collection[int],
    seconds: float | None,
    ask: Callable[[float | None], Any],
) -> Any:
    """`ask(seconds)` is the real call, and gives something false if nothing is ready."""
    answer: list[Any] = []

    def has_answer() -> bool:
        # An answer is kept, since `epoll` may give an event only once.
        try:
            if not answer and (found := ask(0)):
                answer.append(found)
        except (OSError, ValueError) as error:  # A socket was closed, and the waiter must hear it.
            if isinstance(error, TimeoutError):
                raise
            answer.append(error)
        return bool(answer)

    check = functools.partial(scheduler.unsimulated, has_answer)
    try:
        if not _is_called_on_real_time():
            _wait_in_virtual_time(scheduler, descriptors, seconds, has_answer)
        elif not scheduler.may_block():
            # A pool's thread loops here for as long as another has yet to read a pipe.
            scheduler.wake_polled()
            scheduler.switch(Action.YIELD)
            real_waits.wait(scheduler, has_answer, seconds, descriptors)
        else:
            return ask(0) or (seconds != 0 and real_waits.timed(ask, seconds))
    except Released:
        return answer[0] if answer else ask(seconds)
    except Unwind:
        if not trio_state.cancel_tasks():
            raise
    if not check():
        return None
    if isinstance(answer[0], Exception):
        raise answer[0]
    return answer[0]


def _wait_in_virtual_time(
    scheduler: Scheduler,
    descriptors: Collection[int],
    seconds: float | None,
    has_answer: Callable[[], bool],
) -> None:
    if trio_state.waits_for_ever(callers.find_caller(), seconds):
        seconds = None
    deadline_nanos = None if seconds is None else scheduler.time.deadline_after(seconds)
    callers.switch_point(Action.CALL, UNKNOWN, WRITES)
    has_time = True
    while has_time and not scheduler.unsimulated(has_answer):
        wait = Wait(Action.SOCKET, None, deadline_nanos, has_answer, lambda: descriptors)
        has_time = scheduler.wait(wait)
        scheduler.touch(UNKNOWN, WRITES)


def _is_called_on_real_time() -> bool:
    for frame in _source.stack(callers.find_caller()):
        is_selector = frame.f_globals.get("__name__") == "selectors"
        if not (is_selector or _source.is_simulator(frame.f_code.co_filename)):
            return callers.is_on_real_time(frame)
    return False
