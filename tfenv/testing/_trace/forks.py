"""Runs a function in a forked child, and brings back what it returned or raised."""

from __future__ import annotations

import contextlib
import ctypes
import os
import pickle
import re
import select
import signal
import socket
import sys
import traceback
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn, Self

_PR_SET_PDEATHSIG = 1
_OMP_PAUSE_SOFT = 1
_LENGTH_BYTES = 8
_SECONDS_PER_POLL = 0.05


class Ending(NamedTuple):
    """With a `status`, the process ended before the function did. It is negative for a signal."""

    value: Any = None
    error: BaseException | None = None
    status: int | None = None


class Fork:
    """The child has a session of its own, and gives `function` its end of the socket `channel`.

    Closing this kills the child's process group.
    """

    def __init__(self, function: Callable[[socket.socket], object]) -> None:
        self.channel, theirs = socket.socketpair()
        self._received = b""
        self._is_closed = False
        _flush()
        _end_openmp_threads()
        with theirs, warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            if not (pid := os.fork()):
                self.channel.close()
                _be_the_child(function, theirs)
        self.pid = pid

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()

    def close(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            for kill in os.kill, os.killpg:  # It may not have made its group yet.
                with contextlib.suppress(ProcessLookupError):
                    kill(self.pid, signal.SIGKILL)
            self.channel.close()
            os.waitpid(self.pid, 0)

    def poll(self) -> Ending | None:
        """Return how the function ended, if it has."""
        ended = os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        with contextlib.suppress(BlockingIOError, ConnectionError):
            while piece := self.channel.recv(1 << 20, socket.MSG_DONTWAIT):
                self._received += piece
        length, message = self._received[:_LENGTH_BYTES], self._received[_LENGTH_BYTES:]
        if message and len(message) == int.from_bytes(length):
            return Ending(*pickle.loads(message))
        if ended:
            return Ending(status=ended.si_status * (1 if ended.si_code == os.CLD_EXITED else -1))
        return None

    def wait(self) -> Ending:
        poller = select.poll()
        poller.register(self.channel, select.POLLIN)
        while not (ending := self.poll()):
            poller.poll(_SECONDS_PER_POLL * 1000)
        return ending


def in_words(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    return f"was killed by signal {-status} ({signal.strsignal(-status)})"


def _be_the_child(function: Callable[[socket.socket], object], channel: socket.socket) -> NoReturn:
    try:
        pid = os.getpid()
        os.setsid()
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
        try:
            message = pickle.dumps((function(channel), None))
        except BaseException as error:
            message = _pickled(error)
        _flush()
        if os.getpid() == pid:  # A fork of the function's own may return here too.
            channel.sendall(len(message).to_bytes(_LENGTH_BYTES) + message)
    finally:
        os._exit(0)


def _pickled(error: BaseException) -> bytes:
    """An error that does not survive pickling comes back as its nearest class that does."""
    note = "In the child process:\n" + "".join(traceback.format_exception(error)).rstrip()
    error.add_note(note)
    with contextlib.suppress(Exception):
        pickle.loads(message := pickle.dumps((None, error)))
        return message
    for kind in type(error).__mro__[1:]:
        with contextlib.suppress(Exception):
            (plain := kind(f"{type(error).__name__}: {error}")).add_note(note)
            pickle.loads(message := pickle.dumps((None, plain)))
            return message
    return pickle.dumps((None, RuntimeError(note)))


def _end_openmp_threads() -> None:
    """GNU OpenMP, as in torch, would wait in the child for threads that only the parent has.

    It starts new ones when it next needs them. Each wheel may have a copy of the library.
    """
    with open("/proc/self/maps", "rb") as maps:
        paths = set(re.findall(rb"(?m) (/.*/libgomp[^/\n]*)$", maps.read()))
    for path in paths:
        with contextlib.suppress(OSError, AttributeError):  # It is deleted, or from before GCC 9.
            ctypes.CDLL(os.fsdecode(path)).omp_pause_resource_all(_OMP_PAUSE_SOFT)


def _flush() -> None:
    for stream in sys.stdout, sys.stderr:
        with contextlib.suppress(Exception):
            stream.flush()
