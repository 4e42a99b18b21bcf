"""The standard library's own primitives, in a form that substitution cannot reach."""

import _multiprocessing  # type: ignore[import-not-found]
import _socket
import _thread
import asyncio.selector_events
import concurrent.futures
import datetime as datetime_module
import functools
import gc
import multiprocessing.connection
import multiprocessing.process
import os
import pkgutil
import posix
import queue
import select as select_module
import selectors
import signal
import socket
import ssl
import subprocess
import sys
import threading
import time as time_module
from types import BuiltinFunctionType, ModuleType, SimpleNamespace
from typing import Any


def find(module: str, name: str) -> Any:
    """Return a private part of a module, or None if it is missing, for `internals` to report."""
    try:
        return pkgutil.resolve_name(f"{module}:{name}")
    except (AttributeError, ImportError):
        return None


def _snapshot(kind: type) -> Any:
    """Return the present attributes of a class, and the class itself as `cls`."""
    attributes = {name: v for base in kind.__mro__[::-1] for name, v in vars(base).items()}
    return SimpleNamespace(cls=kind, **attributes)


def _own_class(kind: type) -> type:
    # freezegun may have put a subclass in the place of the class.
    return next(base for base in kind.__mro__ if base.__module__ == "datetime")


# The methods of these snapshots are unbound, so call them as in `real.Lock.acquire(lock)`.
Lock = _snapshot(_thread.LockType)
RLock = _snapshot(_thread.RLock)
SimpleQueue = _snapshot(queue.SimpleQueue)
Queue = _snapshot(queue.Queue)
Thread = _snapshot(threading.Thread)
Event = _snapshot(threading.Event)
Condition = _snapshot(threading.Condition)
AcquireFutures = _snapshot(find("concurrent.futures._base", "_AcquireFutures") or object)
Future = _snapshot(concurrent.futures.Future)
ThreadPoolExecutor = _snapshot(concurrent.futures.ThreadPoolExecutor)
BaseLoop = _snapshot(asyncio.BaseEventLoop)
EventLoop = _snapshot(asyncio.selector_events.BaseSelectorEventLoop)
Handle = _snapshot(asyncio.Handle)
Selector = _snapshot(selectors.DefaultSelector)
Socket = _snapshot(socket.socket)
TlsSocket = _snapshot(ssl.SSLSocket)
Popen = _snapshot(subprocess.Popen)
Process = _snapshot(multiprocessing.process.BaseProcess)
Connection = _snapshot(multiprocessing.connection.Connection)
SemLock = _snapshot(_multiprocessing.SemLock)
Status = _snapshot(os.stat_result)
Poll = _snapshot(type(select_module.poll()))
POLLERS = [Poll]
POLLERS += [_snapshot(select_module.epoll)] if hasattr(select_module, "epoll") else []
ImportLock = _snapshot(find("importlib._bootstrap", "_ModuleLockManager") or object)
importing = sys.modules["_frozen_importlib_external"]
check_bytecode = find(importing.__name__, "_validate_timestamp_pyc")
date = _snapshot(_own_class(datetime_module.date))
datetime = _snapshot(_own_class(datetime_module.datetime))


def hidden(function: Any) -> Any:
    """Return what calls a built-in itself, even while that is redirected to its stand-in."""
    if isinstance(function, BuiltinFunctionType):
        return functools.partial(BuiltinFunctionType.__call__, function)
    return function


io = sys.modules["_io"]
# A built-in function refers to its module, so it is found even while a mock has its name.
_BUILT_INS = {
    (each.__self__, each.__name__): each
    for each in gc.get_referrers(io, posix, time_module)
    if type(each) is BuiltinFunctionType
}


def built_in(module: ModuleType, name: str) -> Any:
    return _BUILT_INS[module, name]


open_file, open_descriptor = hidden(built_in(io, "open")), hidden(built_in(posix, "open"))
close, fstat, utime = (hidden(built_in(posix, name)) for name in ("close", "fstat", "utime"))
stat, getcwd, readlink = (hidden(built_in(posix, name)) for name in ("stat", "getcwd", "readlink"))
select = hidden(select_module.select)
socketpair = hidden(vars(_socket)["socketpair"])
pipe, fork, waitpid = hidden(os.pipe), hidden(os.fork), hidden(os.waitpid)
waitid, system = hidden(os.waitid), hidden(os.system)
posix_spawn, posix_spawnp = hidden(os.posix_spawn), hidden(os.posix_spawnp)
alarm = hidden(signal.alarm)
getitimer, setitimer = hidden(signal.getitimer), hidden(signal.setitimer)
set_asyncgen_hooks = hidden(sys.set_asyncgen_hooks)
start_new_thread = hidden(_thread.start_new_thread)
_LOOKUPS = "getaddrinfo gethostbyaddr gethostbyname gethostbyname_ex gethostname getnameinfo"
RESOLVER = {name: hidden(vars(_socket)[name]) for name in _LOOKUPS.split()}
time: Any = SimpleNamespace(
    **{name: hidden(each) for (module, name), each in _BUILT_INS.items() if module is time_module}
)


def read_from_proc(path: str) -> bytes:
    """Read a file of this process, unseen by tools that forbid blocking calls in an event loop."""
    loop = asyncio._get_running_loop()
    asyncio._set_running_loop(None)
    try:
        with open_file(f"/proc/self/{path}", "rb", buffering=0) as file:
            return bytes(file.read())
    finally:
        asyncio._set_running_loop(loop)


def held_lock() -> _thread.LockType:
    """Return a new lock that is already taken: one thread waits on it and another releases it."""
    lock = _thread.allocate_lock()
    Lock.acquire(lock)
    return lock
