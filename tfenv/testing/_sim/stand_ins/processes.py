"""Stand-ins for starting child processes, and for waiting on them and on what they share."""

import _thread
import contextlib
import functools
import os
import select
import warnings
from collections.abc import Callable
from typing import Any

from tfenv.errors import UnimplementedError
from tfenv.testing import _endpoint_threads
from tfenv.testing._sim.core import real, ticker
from tfenv.testing._sim.core.active import active, current_scheduler
from tfenv.testing._sim.core.outside import is_running
from tfenv.testing._sim.core.scheduler import Scheduler
from tfenv.testing._sim.failures import Released
from tfenv.testing._sim.stand_ins import files, real_waits
from tfenv.testing._sim.stand_ins.callers import hold_off_preemption
from tfenv.testing._sim.stand_ins.real_waits import READABLE, WRITABLE, timed

__tracebackhide__ = True


def noticed(start: Callable[..., None]) -> Callable[..., None]:
    """Make a stand-in for a method that starts a process, and gives its object a `pid`."""

    @functools.wraps(start)
    def stand_in(process: Any, /, *args: Any, **kwargs: Any) -> None:
        _before_a_start()
        start(process, *args, **kwargs)
        _notice(getattr(process, "pid", None))

    return stand_in


def fork() -> int:
    _before_a_start()
    if _thread._count() > len(ticker.running) + len(_endpoint_threads.idents):
        pid: int = real.fork()
    else:
        # Python would blame the program for tfenv's own threads, which a child does not need.
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "This process .* is multi-threaded")
            pid = real.fork()
    _notice(pid)
    return pid


def spawning(spawn: Callable[..., int]) -> Callable[..., int]:
    """Make a stand-in for a function that starts a process, and returns its id."""

    def stand_in(*args: Any, **kwargs: Any) -> int:
        _before_a_start()
        _notice(pid := spawn(*args, **kwargs))
        return pid

    return stand_in


def system(command: Any) -> Any:
    _before_a_start()
    return timed(real.system, command)


@functools.wraps(real.Popen.communicate)
def communicate(process: Any, /, *args: Any, **kwargs: Any) -> Any:
    return timed(real.Popen.communicate, process, *args, **kwargs)


def waitpid(pid: int, options: int, /) -> Any:
    if (scheduler := _scheduler_to_wait_in()) and options == 0 and pid > 0:
        real_waits.wait(scheduler, lambda: not is_running(pid))
    return real.waitpid(pid, options) if options & os.WNOHANG else timed(real.waitpid, pid, options)


def waitid(kind: int, pid: int, options: int, /) -> Any:
    if options & os.WNOHANG:
        return real.waitid(kind, pid, options)
    is_for_the_end = kind == os.P_PID and options & ~os.WNOWAIT == os.WEXITED
    if (scheduler := _scheduler_to_wait_in()) and is_for_the_end:
        real_waits.wait(scheduler, lambda: not is_running(pid))
    return timed(real.waitid, kind, pid, options)


def for_connections() -> dict[str, object]:
    """Return stand-ins for the pipes of `multiprocessing`, which its pools read on threads."""
    kind = real.Connection

    def _send(connection: Any, data: Any) -> None:
        kind._send(connection, data, _write)

    def _recv(connection: Any, size: int) -> Any:
        return kind._recv(connection, size, _read)

    def _send_bytes(connection: Any, data: Any) -> None:
        kind._send_bytes(connection, data)
        # A pool wakes its own threads with empty messages, which ask for nothing.
        if (scheduler := current_scheduler()) and len(data):
            scheduler.outside.unanswered_messages += 1

    def _recv_bytes(connection: Any, maxsize: int | None = None) -> Any:
        message = kind._recv_bytes(connection, maxsize)
        if (scheduler := current_scheduler()) and message and message.tell():
            scheduler.outside.unanswered_messages -= 1
        return message

    return {each.__name__: each for each in (_send, _recv, _send_bytes, _recv_bytes)}


def acquire_semaphore(lock: Any, block: bool = True, timeout: float | None = None) -> Any:
    """Stand in for the lock of `multiprocessing`, which a parked thread or a process may hold."""
    if (is_taken := real.SemLock.acquire(lock, False)) or not block:
        return is_taken
    if (scheduler := _scheduler_to_wait_in()) is None:
        return timed(real.SemLock.acquire, lock, block, timeout)
    end = None if timeout is None else real.time.monotonic() + timeout
    while not real.SemLock.acquire(lock, False):
        seconds = None if end is None else end - real.time.monotonic()
        if not real_waits.wait(scheduler, lambda: not lock._is_zero(), seconds):
            return False
    return True


def _read(descriptor: int, size: int) -> bytes:
    is_ready = _await(descriptor, READABLE) or real_waits.is_ready(descriptor, READABLE)
    return os.read(descriptor, size) if is_ready else bytes(timed(os.read, descriptor, size))


def _write(descriptor: int, data: Any) -> int:
    # A pipe that is writable has room only for so much.
    return os.write(descriptor, data[: select.PIPE_BUF] if _await(descriptor, WRITABLE) else data)


def _await(descriptor: int, events: int) -> bool:
    if scheduler := _scheduler_to_wait_in():
        is_ready = functools.partial(real_waits.is_ready, descriptor, events)
        with contextlib.suppress(Released):
            return real_waits.wait(scheduler, is_ready, None, [descriptor])
    return False


def _scheduler_to_wait_in() -> Scheduler | None:
    scheduler = current_scheduler()
    return scheduler if scheduler and not scheduler.may_block() else None


def _before_a_start() -> None:
    """Refuse on a host, but not in an import: libraries run programs then, to look around."""
    scheduler = current_scheduler()
    if scheduler and (host := scheduler.running.host) and not scheduler.running.no_preempt_depth:
        raise UnimplementedError(
            f"Hosts cannot simulate a process, which the host {host.name!r} has tried to start"
        )
    if scheduler:
        scheduler.unsimulated(scheduler.outside.rewrites.show)
    files.note_change()


def _notice(pid: object) -> None:
    if (scheduler := current_scheduler()) and isinstance(pid, int):
        scheduler.outside.children.add(pid)


def _after_fork_in_child() -> None:
    """Put a forked child on real time, since the other threads do not exist there."""
    active.scheduler = None


# Fork hooks cannot be removed, so they are added once, and do nothing outside a simulation.
os.register_at_fork(
    before=functools.partial(hold_off_preemption, 1),
    after_in_parent=functools.partial(hold_off_preemption, -1),
    after_in_child=_after_fork_in_child,
)
