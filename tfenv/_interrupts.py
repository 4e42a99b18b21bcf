"""Steps that must not be cut in two: taking a resource, and loading a library."""

import contextlib
import importlib
import itertools
import os
import sys
import time
from collections.abc import Callable, Iterator
from types import FrameType, ModuleType
from typing import TypeVar

from tfenv import _fork

T = TypeVar("T")

_ROOM_FOR_A_SIGACTION = 512
# A Ctrl-C that comes this long after the first is not held, since the import may be stuck.
_SECONDS_OF_PATIENCE = 5

_whole_modules: dict[str, ModuleType] = {}


def unpacked_call(built_in: Callable[..., T], *arguments: object) -> Iterator[T]:
    """Use as `[fd] = unpacked_call(os.open, path, flags)`, which either raises or sets `fd`.

    Python looks for signals after a call, and would drop its result, but not after unpacking.
    """
    return itertools.starmap(built_in, [arguments])


def import_whole(name: str) -> ModuleType:
    """Load a module while forks and Ctrl-C wait. Call it before any import in a function.

    After an interrupted import of asyncio, fsspec or aiohttp, Python can never import it again.
    """
    if name not in _whole_modules:
        ctrl_c_held = contextlib.nullcontext() if name in sys.modules else _ctrl_c_held()
        with _fork.held_off(importing=name), ctrl_c_held:
            _whole_modules[name] = importlib.import_module(name)
    return _whole_modules[name]


@contextlib.contextmanager
def _ctrl_c_held() -> Iterator[None]:
    import ctypes
    import signal

    handler, pid = signal.getsignal(signal.SIGINT), os.getpid()
    if not callable(handler):
        yield
        return
    is_holding = True
    pressed_at: list[float] = []

    def hold(number: int, frame: FrameType | None) -> None:
        nonlocal is_holding
        pressed_at.append(time.clock_gettime(time.CLOCK_MONOTONIC))
        is_stuck = pressed_at[-1] - pressed_at[0] >= _SECONDS_OF_PATIENCE
        # In a child that another thread has forked, nothing would pass the signal on later.
        if is_stuck or not is_holding or os.getpid() != pid:
            is_holding = False
            pressed_at.clear()
            handler(number, frame)

    # `signal.signal` also displaces a handler that C code has set, as polars does, so it is saved.
    sigaction = ctypes.CDLL(None).sigaction
    saved = ctypes.create_string_buffer(_ROOM_FOR_A_SIGACTION)
    sigaction(signal.SIGINT, None, saved)
    with contextlib.suppress(ValueError):  # This is another thread, which Ctrl-C never reaches.
        signal.signal(signal.SIGINT, hold)
    try:
        yield
    finally:
        is_holding = False
        if signal.getsignal(signal.SIGINT) is hold:
            signal.signal(signal.SIGINT, handler)
            sigaction(signal.SIGINT, saved, None)
        if pressed_at:
            handler(signal.SIGINT, sys._getframe())
