"""One SFTP connection on fsspec's loop: made on demand, and shared by all threads at once."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import os
import queue
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from typing import Any, TypeVar

import asyncssh

from tfenv import _cancellation, errors
from tfenv._fork import first_use
from tfenv.clock import NANOS_PER_SECOND, SYSTEM_CLOCK
from tfenv.fs._clients.client import refuse_if_finalizing, shared_loop, translate_local, translating
from tfenv.fs._clients.sftp.connection import checked, connect
from tfenv.fs._log import logged_request
from tfenv.fs._retrier import Retrier

T = TypeVar("T")

_LOST = errno.ECONNRESET
_ERRNO_OF_STATUS = {2: errno.ENOENT, 3: errno.EACCES, 6: _LOST, 7: _LOST, 8: errno.ENOTSUP}
# The protocol has one code for most failures, but some servers send the system's words with it.
_ERRNO_OF_WORDS = {os.strerror(number): number for number in errno.errorcode}
_ERRNO_OF_WORDS["Bad message"] = errno.EINVAL  # OpenSSH says this of a name that is too long.


def _classify(error: Exception) -> errors.OpError:
    if isinstance(error, asyncssh.SFTPError):
        number = _ERRNO_OF_WORDS.get(error.reason) or _ERRNO_OF_STATUS.get(error.code)
        unknown = errors.UnknownError(f"The server says {error.reason!r:.300}")
        return errors.from_errno(number) if number else unknown
    if isinstance(error, asyncssh.Error) or (isinstance(error, OSError) and not error.filename):
        return errors.UnavailableError(str(error) or type(error).__name__)
    if isinstance(error, IsADirectoryError | PermissionError):
        return errors.InvalidArgumentError(f"The client cannot read a local file ({error})")
    return translate_local(error)


def started(work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """Start work whose failure nobody need look at."""
    task = asyncio.create_task(work)
    task.add_done_callback(lambda done: done.cancelled() or done.exception())
    return task


class Link:
    """An SFTP session, which ends when it is dropped. Only `soon` may be called off the loop."""

    sftp: asyncssh.SFTPClient
    has_tilde: bool | None = None  # Whether something in the server's root is called `~`.

    def __init__(self, connection: Any) -> None:
        self._connection, self._loop = connection, asyncio.get_running_loop()
        self._pid, self.heard_nanos, self.is_up = os.getpid(), 0, True
        # asyncssh hears of a lost socket a turn later, and asyncio would log each write until then.
        with contextlib.suppress(AttributeError):
            transport = connection._transport
            write, is_lost = transport.write, transport.is_closing
            transport.write = lambda *data: is_lost() or write(*data)

    async def hear(self, request: Callable[..., Awaitable[T]], *arguments: object) -> T:
        """Send one request. Its reply is a sign of life for all."""
        try:
            with translating(_classify):
                result = await request(*arguments)
        except errors.OpError as error:
            self.heard_nanos = SYSTEM_CLOCK.monotonic_nanos()
            if isinstance(error, errors.UnavailableError):
                self.end()
            raise
        self.heard_nanos = SYSTEM_CLOCK.monotonic_nanos()
        return result

    def soon(self, call: Callable[[], object], getpid: Callable[[], int] = os.getpid) -> None:
        # A forked child leaves the connection to its parent.
        if getpid() == self._pid and self._loop.is_running():
            self._loop.call_soon_threadsafe(call)

    def end(self) -> None:
        self.is_up = False
        self.soon(self._connection.abort)

    __del__ = end


class Session:
    def __init__(self, options: Mapping[str, Any], retrier: Retrier) -> None:
        with translating():
            self._options, self._retrier, self._loop = checked(options), retrier, shared_loop()
        self._connecting = asyncio.Lock()
        self.link: Link | None = None

    def run(self, url: str, work: Callable[[Link], Awaitable[T]]) -> T:
        """Do some work on the connection. To interrupt it leaves the connection to the others."""
        refuse_if_finalizing()
        ended, tasks = queue.SimpleQueue[object](), list[asyncio.Task[T]]()

        def start() -> None:
            tasks.append(started(self._on_a_link(url, work)))
            tasks[0].add_done_callback(ended.put)

        with first_use(self), _cancellation.ended_by(lambda: ended.put(None)):
            try:
                self._loop.call_soon_threadsafe(start)
                self._wait_for(ended)
            finally:
                if not (tasks and tasks[0].done()):
                    self._loop.call_soon_threadsafe(lambda: tasks and tasks[0].cancel())
        return tasks.pop().result()

    def _wait_for(self, ended: queue.SimpleQueue[object]) -> None:
        left = stall_seconds = self._retrier.current().stall_seconds
        while left > 0:
            with contextlib.suppress(queue.Empty):
                ended.get(timeout=left)
                return
            heard_nanos = self.link.heard_nanos if self.link else 0
            left = stall_seconds - (SYSTEM_CLOCK.monotonic_nanos() - heard_nanos) / NANOS_PER_SECOND
        if self.link:
            self.link.end()
        raise errors.DeadlineExceededError(f"The server was silent for {stall_seconds:.3g} s")

    async def _on_a_link(self, url: str, work: Callable[[Link], Awaitable[T]]) -> T:
        async with self._connecting:
            if not (self.link and self.link.is_up):
                with logged_request("CONNECT", url), translating(_classify):
                    link = Link(connection := await connect(self._options))
                    link.sftp = await link.hear(connection.start_sftp_client)
                self.link = link
        with translating(_classify):
            return await work(self.link)
