"""The one table of what the simulator substitutes in the standard library."""

import _signal  # type: ignore[import-not-found]
import _socket
import _thread
import contextlib
import gc
import logging
import posix
import select
import sys
import threading
import time
from collections.abc import Iterator

from tfenv.clock import SystemClock
from tfenv.fs._files import read_streams
from tfenv.testing._sim.core import internals, real
from tfenv.testing._sim.stand_ins import (
    alarms,
    built_ins,
    callers,
    clock,
    databases,
    event_loop,
    files,
    interrupts,
    locks,
    loop_clock,
    loop_errors,
    processes,
    redirection,
    repeatable,
    resolver,
    selects,
    sockets,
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
            "_counter": repeatable.counter("thread", vars(threading)["_counter"]),
            **interrupts.bookkeeping_locks(),
        },
        _thread: built_ins.for_module(_thread, start_new_thread=threads.start_new_thread),
        real.Queue.cls: {"get": locks.locking_queue_get},
        real.Condition.cls: {"__init__": locks.init_condition},
        real.Event.cls: {"is_set": locks.event_is_set, "wait": locks.event_wait},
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
        _signal: built_ins.for_module(
            _signal, alarm=alarms.alarm, getitimer=alarms.getitimer, setitimer=alarms.setitimer
        ),
        sys: built_ins.for_module(sys, set_asyncgen_hooks=event_loop.set_asyncgen_hooks),
        real.BaseLoop.cls: {
            "__init__": loop_clock.init_loop,
            "time": loop_clock.loop_time,
            "call_soon_threadsafe": event_loop.call_soon_threadsafe,
            "create_task": loop_errors.remembered(real.BaseLoop.create_task),
            "default_exception_handler": loop_errors.default_exception_handler,
        },
        real.Selector.cls: {"select": event_loop.select},
        real.EventLoop.cls: {
            "_run_once": event_loop.run_once,
            "_write_to_self": event_loop.write_to_self,
        },
        real.Handle.cls: {"_run": event_loop.run_callback},
        _socket: built_ins.for_module(
            _socket, socketpair=sockets.socketpair, **resolver.for_socket_module()
        ),
        # `os` takes its functions from this module.
        posix: built_ins.for_module(
            posix,
            pipe=sockets.pipe,
            fork=processes.fork,
            posix_spawn=processes.spawning(real.posix_spawn),
            posix_spawnp=processes.spawning(real.posix_spawnp),
            system=processes.system,
            waitid=processes.waitid,
            waitpid=processes.waitpid,
        ),
        real.Status.cls: files.for_statuses(),
        real.importing: {"_validate_timestamp_pyc": files.check_bytecode},
        real.Socket.cls: sockets.for_sockets(),
        real.TlsSocket.cls: sockets.for_tls_sockets(),
        select: built_ins.for_module(select, select=selects.select),
        **{kind.cls: selects.for_poller(kind) for kind in real.POLLERS},
        real.Popen.cls: {
            "__init__": processes.noticed(real.Popen.__init__),
            "communicate": processes.communicate,
        },
        real.Process.cls: {"start": processes.noticed(real.Process.start)},
        real.Connection.cls: processes.for_connections(),
        real.SemLock.cls: dict.fromkeys(("acquire", "__enter__"), processes.acquire_semaphore),
        **databases.table(),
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


class _Installation:
    """The stand-ins, in place for as long as anybody holds them."""

    def __init__(self) -> None:
        self.holders = 0
        self.rebinding: Rebinding | None = None
        self._undo = contextlib.ExitStack()

    def install(self) -> None:
        internals.check()
        with contextlib.ExitStack() as undo:
            self.rebinding = rebinding = Rebinding(table())
            undo.callback(built_ins.restore_in_new_modules, set(sys.modules))
            undo.callback(rebinding.undo)
            undo.callback(redirection.undo)
            rebinding.apply()
            rebinding.apply_to_aliases(but_of=callers.exempt_coverage_lock())
            for original, stand_in in files.for_changes().items():
                redirection.redirect(original, stand_in)

            gc.callbacks.append(callers.on_collection)
            undo.callback(gc.callbacks.remove, callers.on_collection)

            executor_log = logging.getLogger("concurrent.futures")
            executor_log.addFilter(threads.is_not_about_unwinding)
            undo.callback(executor_log.removeFilter, threads.is_not_about_unwinding)
            self._undo = undo.pop_all()

    def remove(self) -> None:
        self.rebinding = None
        self._undo.close()


_installation = _Installation()


@contextlib.contextmanager
def installed() -> Iterator[None]:
    """Put every stand-in in place, and take them all away afterwards.

    That scans the heap. A caller with many blocks to run holds this around them all.
    """
    if _installation.rebinding is None or _installation.rebinding.has_lost_a_stand_in():
        _installation.remove()
        _installation.install()
    _installation.holders += 1
    try:
        yield
    finally:
        _installation.holders -= 1
        if not _installation.holders:
            _installation.remove()
