"""The private parts of CPython that the simulator uses, and the check that they are there."""

import _thread
import ctypes
import gc
import platform

from tfenv.errors import UnimplementedError
from tfenv.testing._sim.core import real

_NAMES = {
    "sys": ["_getframe", "_current_frames"],
    "ctypes": ["pythonapi.PyType_Modified", "pythonapi.PyThreadState_SetAsyncExc"],
    "importlib._bootstrap": ["_ModuleLockManager"],
    "importlib._bootstrap_external": ["_validate_timestamp_pyc"],
    "_thread": ["_count", "RLock._is_owned", "RLock._release_save", "RLock._acquire_restore"],
    "threading": ["_counter", "_active_limbo_lock"],
    "concurrent.futures._base": ["_AcquireFutures"],
    "concurrent.futures.thread": ["_threads_queues", "_worker", "ThreadPoolExecutor._counter"],
    "asyncio": ["BaseEventLoop._run_once", "BaseEventLoop._write_to_self", "Handle._run"],
    "multiprocessing.connection": ["Connection._send", "Connection._recv"],
    "asyncio.tasks": ["Task._log_traceback"],
}
# Making instances has side effects, so their attributes are sought in the code of their methods.
_INSTANCE_ATTRIBUTES = {
    "Thread": {"_daemonic", "_ident", "_started"},
    "Event": {"_cond", "_flag"},
    "Condition": {"_lock", "_waiters"},
    "ThreadPoolExecutor": {"_threads", "_idle_semaphore"},
    "AcquireFutures": {"futures"},
    "EventLoop": {"_selector", "_ready", "_scheduled"},
}

_WORD_BYTES = ctypes.sizeof(ctypes.c_void_p)
_WORDS_BEFORE_FLAGS = 19  # In a class, these come between the header of any object and `tp_flags`.


def class_word(instance: object) -> ctypes.c_void_p:
    """Return the word of memory that says which class an object has."""
    return ctypes.c_void_p.from_address(id(instance) + object.__basicsize__ - _WORD_BYTES)


def flags_word(kind: type) -> ctypes.c_ulong:
    offset = object.__basicsize__ + _WORDS_BEFORE_FLAGS * _WORD_BYTES
    return ctypes.c_ulong.from_address(id(kind) + offset)


def check() -> None:
    """Raise `UnimplementedError` if this interpreter lacks anything that the simulator needs."""
    missing = [f"{m}.{name}" for m in _NAMES for name in _NAMES[m] if real.find(m, name) is None]
    for kind, needed in _INSTANCE_ATTRIBUTES.items():
        codes = [getattr(each, "__code__", None) for each in vars(getattr(real, kind)).values()]
        used = {name for code in codes if code for name in code.co_names}
        missing += [f"{kind}.{name}" for name in sorted(needed - used)]
    if [type(each) for each in gc.get_referents(vars(_thread.LockType))] != [dict]:
        missing.append("the dictionary of a built-in type")
    if (class_word(len).value, flags_word(int).value) != (id(type(len)), int.__flags__):
        missing.append("the usual layout of objects")
    if missing:
        raise UnimplementedError(
            f"the simulator cannot run on {platform.python_implementation()}"
            f" {platform.python_version()}, which lacks these internals: {', '.join(missing)}"
        )
