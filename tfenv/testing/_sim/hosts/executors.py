"""Gives each host its own copy of a `ThreadPoolExecutor` that it did not make.

A real process has its own copy of a module's pool. With one for all, a job would run on whichever
host had started the worker, with that host's disk and links, and a queued job would outlast a kill.
"""

import functools
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from tfenv.testing._sim.core.scheduler import Scheduler
from tfenv.testing._sim.hosts.machines import Machine
from tfenv.testing._sim.stand_ins.threads import starting_on

__tracebackhide__ = True

# A pool keeps its initializer in the first two, or from Python 3.14 in the third.
_INITIALIZER = ("_initializer", "_initargs", "_create_worker_context")


def table(
    scheduler: Scheduler, here: Callable[[], Machine | None]
) -> dict[object, dict[str, object]]:
    copies: weakref.WeakKeyDictionary[Any, dict[Machine, Any]] = weakref.WeakKeyDictionary()
    submit_below: Any = ThreadPoolExecutor.submit
    shutdown_below = ThreadPoolExecutor.shutdown

    def own(pool: Any) -> Any:
        if (host := here()) is None or host.owns(pool):
            return pool
        with starting_on(scheduler.running, host):  # No other thread may make a copy meanwhile.
            by_host = copies.setdefault(pool, {})
            if not (host in by_host and host.owns(by_host[host])):  # A kill ends the owning.
                if pool._shutdown:
                    return pool
                by_host[host] = ThreadPoolExecutor(pool._max_workers, pool._thread_name_prefix)
                vars(by_host[host]).update(
                    (k, v) for k, v in vars(pool).items() if k in _INITIALIZER
                )
            return by_host[host]

    @functools.wraps(submit_below)
    def submit(pool: Any, /, *args: Any, **kwargs: Any) -> Any:
        return submit_below(own(pool), *args, **kwargs)

    @functools.wraps(shutdown_below)
    def shutdown(pool: Any, /, *args: Any, **kwargs: Any) -> None:
        if here() is None:
            for host, copy in list(copies.get(pool, {}).items()):
                if host.owns(copy):
                    shutdown_below(copy, *args, **kwargs)
        shutdown_below(own(pool), *args, **kwargs)

    return {ThreadPoolExecutor: {"submit": submit, "shutdown": shutdown}}
