"""Ends a host's threads where they stand, and releases what the kernel would.

Python can end a thread only by an exception, which would run its `except` and `finally` blocks. So
the thread first gets a trace function that raises again before any line of them can run.
"""

from __future__ import annotations

import asyncio
import contextlib
import ctypes
import gc
import io
import os
import select
import socket
import sys
from _thread import get_ident
from multiprocessing.connection import Connection
from typing import Any

from tfenv._aio import pools
from tfenv.fs._files.handles import WritableFile
from tfenv.testing import _source
from tfenv.testing._sim.core import real
from tfenv.testing._sim.core.scheduler import Scheduler
from tfenv.testing._sim.core.task import Task
from tfenv.testing._sim.hosts.ends import inode_of
from tfenv.testing._sim.hosts.machines import Machine
from tfenv.threads._workers import Workers

__tracebackhide__ = True

# This code still runs on a killed thread. It only keeps the records of threads and of references.
_SPARED_MODULES = frozenset({__name__, "_weakrefset", "weakref"})
_SPARED_FUNCTIONS = frozenset(
    {
        ("tfenv.testing._sim.stand_ins.threads", "_run"),
        ("tfenv.threads._launch", "_JoinableThread.run"),
        ("threading", "Thread.run"),
    }
)
_set_trace = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.py_object)(
    ("PyEval_SetTrace", ctypes.pythonapi)
)
_set_handled_exception = ctypes.PYFUNCTYPE(None, ctypes.py_object)(
    ("PyErr_SetHandledException", ctypes.pythonapi)
)
# Python removes a trace function of `sys.settrace` when it raises, but not one in C. This function
# takes the same first argument as one of those, and returns 0, or -1 if `__bool__` raises.
_ASK_TRUTH = ctypes.cast(ctypes.pythonapi["PyObject_IsTrue"], ctypes.c_void_p)


class Killed(SystemExit):
    """No code ever catches this."""


class _Barrier:
    """The trace function's argument, which is asked at each call and each line."""

    def __bool__(self) -> bool:
        frame = sys._getframe(1)
        module = frame.f_globals.get("__name__")
        if module in _SPARED_MODULES or (module, frame.f_code.co_qualname) in _SPARED_FUNCTIONS:
            return False
        raise Killed


class _Death:
    """Implements `Death`."""

    def __init__(self, task: Task, loops: list[Any]) -> None:
        self._ident: int | None = task.ident
        own = [loop for loop in loops if loop._thread_id == task.ident]
        tasks: list[Any] = [each for loop in own for each in asyncio.all_tasks(loop)]
        # The collector would otherwise run what is left in coroutines and frames, on a live thread.
        self._disposals = [each.get_coro().close for each in tasks]

    def begin(self) -> BaseException:
        self._hook, sys.unraisablehook = sys.unraisablehook, id  # Finalizers are stopped too.
        for frame in _source.stack(sys._getframe()):
            self._disposals.append(frame.clear)
            if frame.f_trace is not None:
                frame.f_trace = _WhenCleared(self)  # type: ignore[assignment]
        self.stop_all_lines()
        return Killed()

    def stop_all_lines(self) -> None:
        if get_ident() == self._ident:
            _set_trace(_ASK_TRUTH, _Barrier())

    def finish(self) -> None:
        while self._disposals:
            try:  # noqa: SIM105
                self._disposals.pop()()
            except BaseException:  # It has met the barrier, or is a frame that still runs.
                pass
        # A handler that was cut short has left its exception, which holds the thread's frames.
        _set_handled_exception(None)
        self._ident = None
        sys.settrace(None)
        sys.unraisablehook = self._hook


class _WhenCleared:
    """A thread may stand inside a trace function. As that raises, Python ends all tracing.

    It then clears the frame's `f_trace`, which is the one chance to begin again before a handler.
    """

    def __init__(self, death: _Death) -> None:
        self._death = death

    def __del__(self) -> None:
        self._death.stop_all_lines()


def stop_threads(scheduler: Scheduler, host: Machine, owned: list[Any]) -> list[Task]:
    """Take the host's threads from the scheduler, and return them. The caller may be among them."""
    tasks = [task for task in scheduler.tasks.values() if task.host is host]
    loops = [each for each in owned if isinstance(each, asyncio.BaseEventLoop)]
    for task in tasks:
        task.death = _Death(task, loops)
        _stop_waiting(scheduler, task)
    # Hosts share the locks of modules and of the test, which would otherwise stay taken.
    for lock, (holder, _, _) in list(scheduler.holds.items()):
        if holder.host is host:
            del scheduler.holds[lock]
            lock._at_fork_reinit()  # type: ignore[attr-defined]
    scheduler.remove([task for task in tasks if task is not scheduler.running])
    return tasks


def _stop_waiting(scheduler: Scheduler, task: Task) -> None:
    """Keep a thread from using up a notification of a condition that others wait on too."""
    for frame in _source.stack(_source.frame_of(task.ident)):
        if frame.f_code.co_qualname == "Condition.wait" and "waiter" in frame.f_locals:
            waiters, own = frame.f_locals["self"]._waiters, frame.f_locals["waiter"]
            if own in waiters:
                waiters.remove(own)
            elif waiters and real.Lock.locked(waiters[0]):  # It has had one, and passes that on.
                real.Lock.release(waiter := waiters.popleft())
                scheduler.outside.woken[id(waiter)] = waiter
            return


def end_threads(tasks: list[Task]) -> None:
    """Have each of these parked threads leave, and wait for that."""
    for task in tasks:
        task.is_released = True
        real.Lock.release(task.baton)
        real.Thread.join(task.thread)


def release(owned: list[Any]) -> None:
    """Close a host's descriptors, and leave their owners nothing to do or say when dropped."""
    while owned:
        thing = owned.pop()
        if isinstance(thing, real.Socket.cls):
            with contextlib.suppress(OSError):
                socket.SocketType.close(thing)
        elif isinstance(thing, select.epoll):
            thing.close()
        elif isinstance(thing, WritableFile):
            # The writer is kept, since to drop it would run its own finalizer now.
            vars(thing).update(_writer=None, _killed_writer=thing._writer)
        elif isinstance(thing, Workers):
            thing._is_shut_down = True
        elif isinstance(thing, asyncio.BaseEventLoop):
            _silence(thing)


def lose_buffers(owned: list[Any]) -> None:
    """Empty the buffers of real files into nothing, or their finalizers would write them out.

    The files stay open, since a module may keep one for all hosts, as `logging` does.
    """
    for file in [each for each in owned if isinstance(each, io.IOBase)]:
        with contextlib.suppress(OSError, ValueError), contextlib.ExitStack() as undo:
            descriptor = file.fileno()  # This fails if the file is closed.
            is_inheritable = os.get_inheritable(descriptor)
            undo.callback(os.close, nothing := os.open(os.devnull, os.O_RDWR))
            undo.callback(os.close, kept := os.dup(descriptor))
            undo.callback(os.dup2, kept, descriptor, is_inheritable)
            os.dup2(nothing, descriptor, is_inheritable)
            file.flush()


def close_pipes(host: Machine) -> None:
    """This scans the heap, for objects that would close a number again once it is another's."""
    pipes = {descriptor for descriptor, inode in host.pipes if inode_of(descriptor) == inode}
    host.pipes.clear()
    kinds = {io.FileIO, Connection}
    for owner in [each for each in gc.get_objects() if type(each) in kinds] if pipes else ():
        if not owner.closed and owner.fileno() in pipes:
            pipes.remove(owner.fileno())
            owner.close()
    for descriptor in pipes:
        os.close(descriptor)


def _silence(loop: Any) -> None:
    loop.call_exception_handler = lambda context: None
    for transport in list(getattr(loop, "_transports", {}).values()):
        transport._sock, transport._closing = None, True
        if secure := getattr(transport._protocol, "_app_transport", None):
            secure._closed = True
    loop._closed, loop._thread_id = True, None
    pools.forget(loop)
