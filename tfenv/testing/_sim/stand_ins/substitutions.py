"""The one table of what the simulator substitutes in the standard library."""

import contextlib
import functools
import gc
import logging
import os
import sys
import threading
import time
from collections.abc import Iterator

from tfenv.clock import SystemClock
from tfenv.fs._files import read_streams
from tfenv.testing._disk.disk import DiskLock
from tfenv.testing._sim.core import real
from tfenv.testing._sim.stand_ins import (
    callers,
    clock,
    event_loop,
    interrupts,
    locks,
    repeatable,
    streams,
    threads,
    times,
)
from tfenv.testing._sim.stand_ins.rebinding import Rebinding


def table() -> dict[object, dict[str, object]]:
    """Return the stand-ins, by the module or class that gets them and then by name.

    Locks, queues and datetimes get new methods, not new classes. So those made before the block
    are covered wherever they are held, and those made inside it are ordinary afterwards.
    """
    return {
        real.Lock.cls: {
            "acquire": locks.lock_acquire,
            "release": locks.lock_release,
            "__enter__": locks.lock_acquire,
            "__exit__": locks.lock_release,
            **locks.reading(real.Lock, "locked"),
        },
        real.RLock.cls: {
            "acquire": locks.rlock_acquire,
            "release": locks.rlock_release,
            "__enter__": locks.rlock_acquire,
            "__exit__": locks.rlock_release,
            "_release_save": locks.rlock_release_save,
            "_acquire_restore": locks.rlock_acquire_restore,
            **locks.reading(real.RLock, "locked"),
        },
        real.SimpleQueue.cls: {
            "put": locks.queue_put,
            "put_nowait": locks.queue_put,
            "get": locks.queue_get,
            "get_nowait": locks.queue_get_nowait,
            "empty": locks.queue_empty,
            **locks.reading(real.SimpleQueue, "qsize"),
        },
        threading: {
            "excepthook": threads.except_hook(threading.excepthook),
            "_counter": repeatable.counter("thread", vars(threading)["_counter"]),
            **interrupts.bookkeeping_locks(),
        },
        real.Event.cls: {"is_set": locks.event_is_set},
        real.Thread.cls: {
            "start": threads.start,
            "join": threads.join,
            "is_alive": threads.is_alive,
        },
        time: times.for_time_module(),
        real.date.cls: {"today": classmethod(times.date_today)},
        real.datetime.cls: {
            "now": classmethod(times.datetime_now),
            "utcnow": classmethod(times.datetime_utcnow),
        },
        real.Selector.cls: {"select": event_loop.select},
        real.EventLoop.cls: {"_write_to_self": event_loop.write_to_self},
        DiskLock: {"for_use": locks.declare_use},
        SystemClock: {"call_at": clock.system_call_at},
        read_streams: {"BufferedReader": streams.BufferedReader},
        # The remaining stand-ins exist only to make a schedule repeat.
        real.ImportLock.cls: {"__enter__": callers.begin_import, "__exit__": callers.end_import},
        real.ThreadPoolExecutor.cls: {
            "__init__": repeatable.init_executor,
            "_counter": staticmethod(repeatable.counter("pool", real.ThreadPoolExecutor._counter)),
        },
        real.Future.cls: {"__init__": repeatable.init_future},
        real.AcquireFutures.cls: {"__init__": repeatable.init_future_locker},
    }


# Fork hooks cannot be removed, so they are added once, and do nothing outside a simulation.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=functools.partial(callers.hold_off_preemption, 1),
        after_in_parent=functools.partial(callers.hold_off_preemption, -1),
        after_in_child=callers.after_fork_in_child,
    )


@contextlib.contextmanager
def installed() -> Iterator[None]:
    """Put every stand-in in place, and take them all away afterwards."""
    callers.exempt_coverage_lock()
    with contextlib.ExitStack() as undo:
        rebinding = Rebinding(table(), ignored=vars(real.time))
        undo.callback(rebinding.undo)
        undo.callback(times.restore_in_new_modules, set(sys.modules))
        rebinding.apply()

        gc.callbacks.append(callers.on_collection)
        undo.callback(gc.callbacks.remove, callers.on_collection)

        executor_log = logging.getLogger("concurrent.futures")
        executor_log.addFilter(threads.is_not_about_unwinding)
        undo.callback(executor_log.removeFilter, threads.is_not_about_unwinding)
        yield
