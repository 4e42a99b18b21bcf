"""Holds a process at each of its file calls, until this one lets the call through or fails it.

strace can fail calls too, but it counts them for each thread apart and wherever they lead. It would
fail the same call in every process of a script, and calls outside the folder.
"""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import os
import struct
from typing import NamedTuple

from tfenv.errors import FailedPreconditionError
from tfenv.testing._trace.call_table import CALLS, PROCESSORS, Processor, SystemCall

_LOAD, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_ALLOW, _NOTIFY = 0x7FFF0000, 0x7FC00000
_PR_SET_NO_NEW_PRIVS, _SET_MODE_FILTER, _NEW_LISTENER, _WAIT_KILLABLE = 38, 1, 0x08, 0x20
_RECEIVE, _SEND, _ADD_DESCRIPTOR = 0xC0502100, 0xC0182101, 0x40182103
_CONTINUE = _SET_DESCRIPTOR = 1
_PIDFD_GETFD = 438
_REQUEST = struct.Struct("QIIiIQ6Q")


class Request(NamedTuple):
    number: int
    task: int
    call: SystemCall
    arguments: tuple[int, ...]


def this_processor() -> Processor:
    if not (processor := PROCESSORS.get(machine := os.uname().machine)):
        raise FailedPreconditionError(f"Calls cannot be failed on {machine}")
    return processor


def hold_my_calls() -> int:
    """Have this process and its descendants ask before each call. Return where to answer."""
    column, audit, seccomp = this_processor()
    numbers = [number for call in CALLS if (number := call.numbers[column]) is not None]
    rows = [(_LOAD, 0, 0, 4), (_JUMP_IF_EQUAL, 0, len(numbers) + 1, audit), (_LOAD, 0, 0, 0)]
    rows += [(_JUMP_IF_EQUAL, len(numbers) - at, 0, number) for at, number in enumerate(numbers)]
    rows += [(_RETURN, 0, 0, _ALLOW), (_RETURN, 0, 0, _NOTIFY)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *row) for row in rows))
    program = struct.pack("HP", len(rows), ctypes.addressof(code))
    libc = ctypes.CDLL(None, use_errno=True)
    libc.prctl(_PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    for flags in _NEW_LISTENER | _WAIT_KILLABLE, _NEW_LISTENER:  # The first needs Linux 5.19.
        words = map(ctypes.c_long, (seccomp, _SET_MODE_FILTER, flags))
        if (listener := libc.syscall(*words, program)) >= 0:
            return int(listener)
    raise FailedPreconditionError(
        f"Calls cannot be failed here ({os.strerror(ctypes.get_errno())}). That needs seccomp's"
        " user notifications, from Linux 5.5, which no sandbox around this process may be using"
    )


def borrow_descriptor(task: int, descriptor: int) -> int:
    """Return a duplicate of another process's descriptor, with the same position."""
    with open(f"/proc/{task}/status", "rb") as status:
        process = os.pidfd_open(int(status.read().split(b"\nTgid:")[1].split()[0]))
    try:
        words = map(ctypes.c_long, (_PIDFD_GETFD, process, descriptor, 0))
        if (borrowed := ctypes.CDLL(None, use_errno=True).syscall(*words)) < 0:
            raise OSError(number := ctypes.get_errno(), os.strerror(number))
        return int(borrowed)
    finally:
        os.close(process)


class Listener:
    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        column = this_processor().column
        self._calls = {call.numbers[column]: call for call in CALLS}

    def receive(self) -> Request | None:
        """Return the call that waits, or None if a signal has withdrawn it."""
        try:
            fields = _REQUEST.unpack(fcntl.ioctl(self.descriptor, _RECEIVE, bytes(_REQUEST.size)))
        except (FileNotFoundError, InterruptedError):
            return None
        return Request(fields[0], fields[1], self._calls[fields[3]], fields[6:])

    def answer(self, request: Request, error: int = 0, *, result: int = 0) -> bool:
        """Let a call go on, or end it with an error or a result. Tell whether it still waited."""
        flags = 0 if error or result else _CONTINUE
        reply = struct.pack("QqiI", request.number, result, -error, flags)
        try:
            fcntl.ioctl(self.descriptor, _SEND, reply)
        except FileNotFoundError:
            return False
        return True

    def release(self, request: Request, descriptor: int) -> None:
        """Put /dev/null in a descriptor's place, since even a failed `close` drops its locks."""
        with open(os.devnull) as null, contextlib.suppress(OSError):  # This needs Linux 5.9.
            fields = request.number, _SET_DESCRIPTOR, null.fileno(), descriptor, os.O_CLOEXEC
            fcntl.ioctl(self.descriptor, _ADD_DESCRIPTOR, struct.pack("QIIII", *fields))
