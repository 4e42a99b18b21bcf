"""One call on a socket that might block, and the wait for it."""

import _socket
import errno
import functools
import os
import socket
import ssl
import struct
from collections.abc import Callable
from typing import Any

from tfenv.testing import _endpoint_threads
from tfenv.testing._sim.core import real
from tfenv.testing._sim.core.scheduler import Scheduler
from tfenv.testing._sim.core.steps import UNKNOWN, WRITES, Action, Wait
from tfenv.testing._sim.failures import Released
from tfenv.testing._sim.stand_ins import callers, real_waits
from tfenv.testing._sim.stand_ins.real_waits import READABLE, WRITABLE

__tracebackhide__ = True

# The other threads stand still for so long after a request to the fake, or any in an exploration.
# They would otherwise run or not by how quick the answer is, and a schedule would not repeat.
_SECONDS_FOR_AN_ANSWER = 0.5
_WANTED: dict[type, int] = {ssl.SSLWantReadError: READABLE, ssl.SSLWantWriteError: WRITABLE}
_TIMEVAL = struct.Struct("ll")
_set_timeout = _socket.socket.settimeout


def make_call(
    scheduler: Scheduler, sock: Any, events: int, attempt: Callable[[], Any], flags: int = 0
) -> Any:
    """Repeat a call until it would not block, within the socket's timeout."""
    timeout = 0 if flags & socket.MSG_DONTWAIT else sock.gettimeout()
    limit = _kernels_timeout(sock, events) if timeout is None else timeout
    kind = _CallInside if scheduler.network.has(sock.fileno()) else _CallOutside
    call, has_time = kind(scheduler, sock, limit), True
    while True:
        try:
            return call.try_once(attempt, events)
        except (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError) as error:
            if timeout == 0:
                callers.poll_point(Action.SOCKET)
                raise
            if timeout is None and not has_time:
                raise
            wanted = _WANTED.get(type(error), events)
        if not has_time:
            raise TimeoutError("timed out")
        try:
            has_time = call.wait(functools.partial(_is_ready, sock, wanted))
        except Released:
            return attempt()


class _CallInside:
    def __init__(self, scheduler: Scheduler, sock: Any, seconds: float | None) -> None:
        self._scheduler, self._sock = scheduler, sock
        self._deadline_nanos = None if seconds is None else scheduler.time.deadline_after(seconds)
        callers.switch_point(Action.CALL, UNKNOWN, WRITES)

    def try_once(self, attempt: Callable[[], Any], events: int) -> Any:
        try:
            return self._scheduler.unsimulated(_without_blocking, self._sock, attempt)
        finally:
            self._scheduler.wake_polled()

    def wait(self, is_ready: Callable[..., bool]) -> bool:
        sock = self._sock
        wait = Wait(Action.SOCKET, sock, self._deadline_nanos, is_ready, lambda: [sock.fileno()])
        has_time = self._scheduler.wait(wait)
        self._scheduler.touch(UNKNOWN, WRITES)
        return has_time


class _CallOutside:
    """Its timeout is real, and it is no switch point unless it has to wait."""

    def __init__(self, scheduler: Scheduler, sock: Any, seconds: float | None) -> None:
        self._scheduler, self._sock, self._seconds = scheduler, sock, seconds
        self._start = real.time.monotonic()

    def try_once(self, attempt: Callable[[], Any], events: int) -> Any:
        sock, network = self._sock, self._scheduler.network
        # An outside thread may use the socket too, and must not find it non-blocking. Only with
        # TLS does readiness not tell whether a read would block.
        if events == READABLE and isinstance(sock, ssl.SSLSocket):
            attempt = functools.partial(_without_blocking, sock, attempt)
        elif events == READABLE and self._seconds != 0 and not _is_ready(sock, events):
            raise BlockingIOError(errno.EAGAIN, os.strerror(errno.EAGAIN))
        result = self._scheduler.unsimulated(attempt)
        if events == READABLE:
            network.unanswered.discard(sock.fileno())
        elif sock.type == socket.SOCK_STREAM:
            network.unanswered.add(sock.fileno())
            network.has_sent_out = True
        return result

    def wait(self, is_ready: Callable[..., bool]) -> bool:
        scheduler, descriptor = self._scheduler, self._sock.fileno()
        # The fake's own endpoint takes only the time that the test gives it.
        is_fake = _is_connected_to_the_fake(self._sock)
        block = is_ready if is_fake else functools.partial(real_waits.timed, is_ready)
        if scheduler.may_block():
            return bool(block(self._seconds_left()))
        is_owed = descriptor in scheduler.network.unanswered
        if (is_owed and is_fake) or scheduler.settings.is_exploration:
            seconds = min(_SECONDS_FOR_AN_ANSWER, scheduler.settings.stuck_after_seconds / 2)
            if not is_fake:
                seconds = min(seconds, scheduler.seconds_to_a_deadline())
            left = self._seconds_left()
            if block(seconds if left is None else min(seconds, left)):
                return True
        return real_waits.wait(scheduler, is_ready, self._seconds_left(), [descriptor])

    def _seconds_left(self) -> float | None:
        if self._seconds is None:
            return None
        return max(self._seconds - float(real.time.monotonic() - self._start), 0)


def _is_connected_to_the_fake(sock: Any) -> bool:
    try:
        return real.Socket.getpeername(sock) in _endpoint_threads.addresses
    except OSError as error:
        if error.errno is None:  # A signal handler's TimeoutError must get out.
            raise
        return False


def _kernels_timeout(sock: Any, events: int) -> float | None:
    """Return the limit that `setsockopt` has put on a blocking socket, if any."""
    option = socket.SO_RCVTIMEO if events == READABLE else socket.SO_SNDTIMEO
    seconds, microseconds = _TIMEVAL.unpack(
        sock.getsockopt(socket.SOL_SOCKET, option, _TIMEVAL.size)
    )
    return float(seconds + microseconds / 1e6) or None


def _without_blocking(sock: Any, attempt: Callable[[], Any]) -> Any:
    timeout = sock.gettimeout()
    if sock.fileno() < 0:
        raise OSError(errno.EBADF, os.strerror(errno.EBADF))
    _set_timeout(sock, 0)
    try:
        return attempt()
    finally:
        if sock.fileno() >= 0:
            _set_timeout(sock, timeout)


def _is_ready(sock: Any, events: int, seconds: float | None = 0) -> bool:
    return real_waits.is_ready(sock.fileno(), events, seconds)
