"""Answers each held call of one run: it counts those in the copy, and fails the one that is due."""

from __future__ import annotations

import contextlib
import errno
import os
import re
import signal
import stat
import struct
import time
from typing import NamedTuple

import psutil

from tfenv.errors import FailedPreconditionError, OpError
from tfenv.testing._crash.tearing import PAGE_BYTES
from tfenv.testing._crash.trials import Call, Counter, Failure
from tfenv.testing._trace.call_table import OPENAT2, PWRITE, PWRITEV2, WRITE, WRITEV, File
from tfenv.testing._trace.scan import Identity, identity, is_within
from tfenv.testing._trace.seccomp import Listener, Request, borrow_descriptor

_AT_FDCWD, _MAP_SHARED, _MS_SYNC, _SA_RESTART = -100, 0x1, 0x4, 0x10000000
_LONGEST_PATH, _MOST_BUFFERS = 4096, 1024
_BUFFER = struct.Struct("QQ")  # An iovec holds an address and a length.
_OWN = re.compile(r"^/(?:proc/(?:self|thread-self)|dev(?=/fd/))")


class Made(NamedTuple):
    """A call in the copy, the error that suits it, and the thread that made it and when.

    `stops_short` tells whether a write could be made to, or in the failed call whether it was.
    """

    call: Call
    error: int
    task: int
    time: int
    stops_short: bool


class Failer:
    """With no `failure`, it only lists the calls. It refuses any change to the real `folder`."""

    def __init__(self, folder: str, copy: str, failure: Failure | None, counter: Counter) -> None:
        self.made: list[Made] = []
        self.failed: Made | None = None
        self.length_after_failed_close: int | None = None
        self.refusal: OpError | None = None
        self._folder, self._copy, self._failure, self._counter = folder, copy, failure, counter
        self._saved_lengths: dict[Identity, int] = {}  # Each file has been written since this.
        self._processes: dict[int, psutil.Process] = {}

    def answer(self, listener: Listener) -> None:
        if not (request := listener.receive()):
            return
        try:
            if request.task not in self._processes:
                self._processes[request.task] = psutil.Process(request.task)
            self._answer(listener, request)
        except PermissionError:
            self.refusal = self.refusal or FailedPreconditionError(
                f"The calls of process {request.task} cannot be read. It has left its parent or"
                " changed its user, so keep it in the foreground, or run as root"
            )
            listener.answer(request, errno.EPERM)
        except (OSError, OverflowError, psutil.Error):  # The kernel will refuse this call too.
            listener.answer(request)

    def kill_all(self) -> None:
        """End every process that has made a call, even one that has left the process group."""
        for process in self._processes.values():
            with contextlib.suppress(psutil.Error):
                process.kill()

    def _answer(self, listener: Listener, request: Request) -> None:
        name, effect = request.call.name, request.call.effect
        if effect == "is never failed":
            self._note(request)
            listener.answer(request)
            return
        flags = _open_flags(request)
        paths = [_path(request, file, follows=flags is not None) for file in request.call.files]
        paths = _mapped_paths(request) if name == "msync" else paths
        # A link to a real file would let later writes in the copy reach it.
        changed = paths if name in ("rename", "link") else paths[-1:]
        is_change = effect in ("changes", "takes space", "writes") or bool(
            (flags or 0) & (os.O_ACCMODE | os.O_CREAT | os.O_TRUNC)
        )
        if is_change and (real := [path for path in changed if is_within(path, self._folder)]):
            self.refusal = self.refusal or FailedPreconditionError(
                "The work tried to change the real folder, and was stopped. It must reach its files"
                " through the path that it is given, or a command through its current directory",
                filename=real[0],
            )
            listener.answer(request, errno.EROFS)
        elif not (self._is_in_copy(name, paths) and _can_fail(request)):
            listener.answer(request)
        else:
            takes_space = is_within(paths[-1], self._copy) and _takes_space(request, paths, flags)
            self._decide(listener, request, paths, errno.ENOSPC if takes_space else errno.EIO)

    def _is_in_copy(self, name: str, paths: list[str]) -> bool:
        # Any shell looks at its directory as it starts, even if it then works elsewhere.
        is_a_glance = name == "stat" and paths == [self._copy]
        return not is_a_glance and any(is_within(path, self._copy) for path in paths)

    def _decide(self, listener: Listener, request: Request, paths: list[str], error: int) -> None:
        names = [self._relative(path) for path in paths]
        call = self._counter.next(request.call.name, names)
        now = time.clock_gettime_ns(time.CLOCK_REALTIME)
        can_stop_short = not self._failure and bool(_bytes_that_fit(request))
        made = Made(call._replace(paths=tuple(names)), error, request.task, now, can_stop_short)
        if not self.failed and self._failure and call == self._failure.call:
            if request.call.effect == "closes":
                self._lose_unsaved_bytes(request)
                listener.release(request, _number(request.arguments[0]))
            count = self._write_what_fits(request) if self._failure.stops_short else 0
            if listener.answer(request, 0 if count else self._failure.error, result=count):
                self.failed = made._replace(stops_short=bool(count))
            return
        if is_within(paths[-1], self._copy):
            self._note(request)
        if listener.answer(request):
            self._counter.count(call)
            self.made.append(made)

    def _relative(self, path: str) -> str:
        if is_within(path, self._copy):
            return os.path.relpath(path, self._copy)
        return path if path.startswith("/") else path.partition(":")[0]  # A pipe has a number.

    def _note(self, request: Request) -> None:
        """Follow which bytes a failing `close` could still lose."""
        name, effect, arguments = request.call.name, request.call.effect, request.arguments
        if name == "sigaction":
            if arguments[0] == signal.SIGCHLD and arguments[1]:
                _restart_after_the_signal(request)
        elif name in ("sync", "syncfs"):
            self._saved_lengths.clear()
        elif effect == "writes":
            status = os.stat(_link(request, request.call.files[-1]))
            self._saved_lengths.setdefault(identity(status), status.st_size)
        elif name in ("fsync", "fdatasync", "close") or (
            name == "mmap" and arguments[3] & _MAP_SHARED
        ):
            self._saved_lengths.pop(identity(os.stat(_link(request, request.call.files[0]))), None)

    def _write_what_fits(self, request: Request) -> int:
        """Make the first part of a write for the process. If this returns 0, it fails whole."""
        data, count = b"", _bytes_that_fit(request)
        for address, length in _buffers(request):
            data += _read(request, address, min(length, count - len(data)))
        try:
            descriptor = borrow_descriptor(request.task, _number(request.arguments[0]))
        except OSError:  # A sandbox may forbid this.
            return 0
        try:
            self._note(request)
            if (offset := _offset(request)) is not None:
                return os.pwrite(descriptor, data, offset)
            return os.write(descriptor, data)
        finally:
            os.close(descriptor)

    def _lose_unsaved_bytes(self, request: Request) -> None:
        """A `close` fails when a delayed write does, as on NFS. What the file grew by is gone."""
        status = os.stat(link := _link(request, File(0)))
        length = self._saved_lengths.get(identity(status), status.st_size)
        if length < status.st_size and not _descriptor_flags(request) & os.O_DSYNC:
            os.chmod(link, status.st_mode | stat.S_IWUSR)
            os.truncate(link, length)
            os.chmod(link, status.st_mode)
            self.length_after_failed_close = length


def _can_fail(request: Request) -> bool:
    """Closing fails only after writing, and a pipe or a socket is on no disk."""
    if request.call.effect == "closes":
        is_writable = _descriptor_flags(request) & os.O_ACCMODE != os.O_RDONLY
        return is_writable and os.path.isfile(_link(request, File(0)))
    return request.call.name not in ("read", "write") or os.path.isfile(_link(request, File(0)))


def _bytes_that_fit(request: Request) -> int:
    """A disk fills a page at a time. Return 0 for a call that could only fail whole."""
    has_flags_of_its_own = request.call is PWRITEV2 and _number(request.arguments[5])
    if request.call.name != "write" or has_flags_of_its_own:
        return 0
    position, flags = _position_and_flags(request)
    if flags & os.O_APPEND:
        position = os.stat(_link(request, File(0))).st_size
    elif (offset := _offset(request)) is not None:
        position = offset
    count, whole = PAGE_BYTES - position % PAGE_BYTES, sum(n for _, n in _buffers(request))
    return count if count < whole and not flags & os.O_DIRECT else 0


def _buffers(request: Request) -> list[tuple[int, ...]]:
    """Return the address and the length of each piece of a write."""
    _, address, count, *_ = request.arguments
    if request.call in (WRITE, PWRITE):
        return [(address, count)]
    table = _read(request, address, _BUFFER.size * min(count, _MOST_BUFFERS))
    return [*_BUFFER.iter_unpack(table[: len(table) - len(table) % _BUFFER.size])]


def _offset(request: Request) -> int | None:
    """Return None for a write at the descriptor's position, for which `pwritev2` takes -1."""
    offset = request.arguments[3]
    return None if request.call in (WRITE, WRITEV) or offset >> 63 else offset


def _takes_space(request: Request, paths: list[str], flags: int | None) -> bool:
    if flags is not None:
        is_unnamed = flags & os.O_TMPFILE == os.O_TMPFILE
        return is_unnamed or (bool(flags & os.O_CREAT) and not os.path.exists(paths[0]))
    if request.call.effect == "syncs":
        return not os.path.isdir(paths[0])
    return request.call.effect in ("takes space", "writes", "closes")


def _path(request: Request, file: File, *, follows: bool) -> str:
    address = 0 if file.path is None else request.arguments[file.path]
    given = (
        os.fsdecode(_read(request, address, _LONGEST_PATH).partition(b"\0")[0]) if address else ""
    )
    if not given:
        return os.readlink(_link(request, file)).removesuffix(" (deleted)")
    whole = os.path.join(_link(request, file), _OWN.sub(f"/proc/{request.task}", given))
    directory, name = os.path.split(whole.rstrip("/"))
    follows |= request.call.name in ("truncation", "chmod")
    if follows or name in ("", ".", ".."):
        return os.path.realpath(whole).removesuffix(" (deleted)")
    return os.path.join(os.path.realpath(directory), name)


def _mapped_paths(request: Request) -> list[str]:
    with open(f"/proc/{request.task}/maps", "rb") as maps:
        for row in (line.rstrip(b"\n").split(None, 5) for line in maps):
            start, end = (int(address, 16) for address in row[0].split(b"-"))
            if start <= request.arguments[0] < end and request.arguments[2] & _MS_SYNC:
                return [os.fsdecode(row[-1])]
    return []


def _open_flags(request: Request) -> int | None:
    if request.call.flags is None:
        return None
    value = request.arguments[request.call.flags]
    return int.from_bytes(_read(request, value, 8), "little") if request.call is OPENAT2 else value


def _descriptor_flags(request: Request) -> int:
    return _position_and_flags(request)[1]


def _position_and_flags(request: Request) -> tuple[int, int]:
    with open(f"/proc/{request.task}/fdinfo/{_number(request.arguments[0])}", "rb", 0) as info:
        words = info.read(100).split()
    return int(words[1]), int(words[3], 8)


def _restart_after_the_signal(request: Request) -> None:
    """A signal can interrupt a held call, which a shell does not expect as its child ends."""
    address = request.arguments[1] + 8  # The flags follow the handler.
    flags = int.from_bytes(_read(request, address, 8), "little") | _SA_RESTART
    with open(f"/proc/{request.task}/mem", "r+b", 0) as memory:
        os.pwrite(memory.fileno(), flags.to_bytes(8, "little"), address)


def _link(request: Request, file: File) -> str:
    number = _AT_FDCWD if file.descriptor is None else _number(request.arguments[file.descriptor])
    return f"/proc/{request.task}/{'cwd' if number == _AT_FDCWD else f'fd/{number}'}"


def _read(request: Request, address: int, count: int) -> bytes:
    with open(f"/proc/{request.task}/mem", "rb", 0) as memory:
        return os.pread(memory.fileno(), count, address)


def _number(argument: int) -> int:
    """Return an argument as the C `int` that it is."""
    return (argument & 0x7FFFFFFF) - (argument & 0x80000000)
