"""The SFTP backend's open files."""

from __future__ import annotations

import asyncio
import collections
import contextlib
import sys
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import asyncssh

from tfenv.errors import AbortedError, UnavailableError, UnimplementedError, naming
from tfenv.fs._clients.client import PerProcess
from tfenv.fs._clients.sftp.paths import REGULAR, Remote, unless_refused
from tfenv.fs._clients.sftp.session import Link, Session, started
from tfenv.fs._log import logged_request
from tfenv.fs._ops.copies import CHUNK_BYTES

T = TypeVar("T")

_LARGEST_BLOCK_BYTES = 1 << 17
_BLOCKS_AT_ONCE = 64
_NO_BLOCKS = 0  # With this block size, each of asyncssh's reads and writes is one request.


class Handle:
    """A file that is open on one connection, and is closed when it is dropped.

    Servers may state no size or too small a one, so only the end of the file says where that is.
    """

    def __init__(self, remote: Remote, file: Any) -> None:
        self.remote, self.link, self._file = remote, remote.link, file
        self.stated = asyncssh.SFTPAttrs()
        self._size, self._unclosed = 0, [file]

    @staticmethod
    async def open(remote: Remote, flags: int, permissions: int | None = None) -> Handle:
        async def open_it() -> Handle:
            wanted = asyncssh.SFTPAttrs(permissions=permissions)
            return Handle(remote, await remote.ask("open", flags, wanted, None, "", _NO_BLOCKS))

        await asyncio.wait([task := started(open_it())])  # Only the reply says what to close.
        return task.result()

    def release(self) -> None:
        """Close the file from any thread, without waiting. Later requests come after that."""
        if unclosed := self._unclosed:  # Only the loop empties it, where Ctrl-C cannot cut in.
            self.link.soon(lambda: unclosed and started(unclosed.pop().close()))

    def __del__(self) -> None:
        self.release()

    async def ask(self, request: str, *arguments: object) -> Any:
        with logged_request(request.replace("stat", "fstat").upper(), self.remote.url):
            return await self.link.hear(getattr(self._file, request), *arguments)

    async def close(self) -> None:
        self._unclosed.clear()
        reply = started(self.ask("close"))
        await asyncio.sleep(0)
        if reply.done():  # asyncssh calls it a success if there is no connection to send it on.
            raise UnavailableError("The connection was lost during the write")
        await reply

    async def truncate(self, length: int) -> None:
        await self.ask("truncate", length)
        self._size = length

    async def find_end(self) -> int:
        """Find where an append begins. A server may state too small a size for an open file."""
        await self.describe()
        with unless_refused():
            self._size = max(self._size, (await self.remote.stat()).size or 0)
        return self._size

    async def describe(self) -> asyncssh.SFTPAttrs:
        found = None
        with unless_refused():
            found = await self.ask("stat")
        found = await (self.remote.stat() if found is None else self.remote.with_type(found))
        if found.size != self.stated.size:
            self._size = found.size or 0
        self.stated = found
        return found

    async def size(self, can_read: bool = True) -> int:
        known, beyond = self._size, can_read and started(self.read(self._size, 1))
        is_regular = (await self.describe()).type == REGULAR
        if beyond and is_regular and (await beyond or self._size != known):
            while await self.read(self._size, CHUNK_BYTES):
                pass
        return self._size

    async def read(self, offset: int, n: int) -> bytes:
        # asyncssh's own parallel read trusts the size, and fills with zeros if the file changes.
        if offset > self._size + CHUNK_BYTES and offset >= await self.size():
            return b""  # A server may refuse an offset that no file can have.
        block = min(self.link.sftp.limits.max_read_len, _LARGEST_BLOCK_BYTES)
        end, asked, size, pieces = offset + n, offset, self._size, list[bytes]()
        under_way = collections.deque[tuple[int, asyncio.Task[bytes]]]()

        def start(at: int, length: int) -> tuple[int, asyncio.Task[bytes]]:
            return length, started(self.link.hear(self._file.read, length, at))

        with logged_request("READ", self.remote.url) as logged:
            while offset < end:
                # One block is asked for past the known size, and more only if that has bytes.
                stop = end if pieces and offset > size else min(end, max(size, offset) + 1)
                while asked < stop and len(under_way) < _BLOCKS_AT_ONCE:
                    length = min(block, end - asked, size - asked if asked < size else block)
                    under_way.append(start(asked, length))
                    asked += length
                length, reply = under_way.popleft()
                if not (piece := (await reply)[:length]):
                    break
                pieces.append(piece)
                offset, logged.byte_count = offset + len(piece), logged.byte_count + len(piece)
                if len(piece) < length:
                    under_way.appendleft(start(offset, length - len(piece)))
        self._size = max(self._size, offset if pieces else 0)
        return b"".join(pieces)

    async def write(self, offset: int, data: bytes) -> None:
        block = min(self.link.sftp.limits.max_write_len, _LARGEST_BLOCK_BYTES)
        under_way = collections.deque[asyncio.Task[int]]()
        with logged_request("WRITE", self.remote.url, len(data)):
            for at in range(0, len(data), block):
                request = self._file.write, data[at : at + block], offset + at
                under_way.append(started(self.link.hear(*request)))
                if len(under_way) == _BLOCKS_AT_ONCE // 2:
                    await under_way.popleft()
            while under_way:
                await under_way.popleft()
        self._size = max(self._size, offset + len(data))


class SftpReader:
    """A `Reader` that carries on over a new connection, if the file is still the same."""

    def __init__(self, sessions: PerProcess[Session], handle: Handle) -> None:
        self._sessions, self._handle = sessions, handle

    def _run(self, work: Callable[[Handle], Awaitable[T]]) -> T:
        old = self._handle

        async def on_this(link: Link) -> T:
            handle = old
            if link is not old.link:
                handle = await Handle.open(old.remote._replace(link=link), asyncssh.FXF_READ)
                now = await handle.describe()
                if (now.size, now.mtime) != (old.stated.size, old.stated.mtime):
                    raise AbortedError("The file changed while the connection was lost")
                self._handle = handle
            return await work(handle)

        with naming(old.remote.url):
            return self._sessions.get().run(old.remote.url, on_this)

    def read(self, offset: int, n: int) -> bytes:
        return self._run(lambda handle: handle.read(offset, n))

    def size(self) -> int:
        return self._run(Handle.size)

    def close(self) -> None:
        self._handle.release()


class SftpWriter:
    """A `Writer` and `Editor` that changes the file in place, and ends with its connection."""

    staged = False

    def __init__(
        self, sessions: PerProcess[Session], handle: Handle, position: int, *, can_read: bool
    ) -> None:
        self._sessions, self._handle, self._position = sessions, handle, position
        self.can_read = can_read

    def _run(self, work: Callable[..., Awaitable[T]], *arguments: object) -> T:
        session, handle = self._sessions.get(), self._handle
        with naming(handle.remote.url):
            if session.link is not handle.link or not handle.link.is_up:
                raise UnavailableError("The connection was lost during the write")
            return session.run(handle.remote.url, lambda link: work(handle, *arguments))

    def write(self, data: bytes | memoryview) -> None:
        # The loop may outlast an interrupted call, so it never sees a buffer that can change.
        step = sys.maxsize if type(data) is bytes else CHUNK_BYTES
        for at in range(0, len(data), step):
            self._run(Handle.write, self._position + at, bytes(data[at : at + step]))
        self._position += len(data)

    def tell(self) -> int:
        return self._position

    @property
    def editor(self) -> SftpWriter:
        return self

    def seek(self, offset: int) -> None:
        self._position = offset

    def truncate(self, length: int) -> None:
        self._run(Handle.truncate, length)

    def size(self) -> int:
        return self._run(Handle.size, self.can_read)

    def read(self, offset: int, n: int) -> bytes:
        return self._run(Handle.read, offset, n)

    def sync(self) -> None:
        with contextlib.suppress(UnimplementedError):  # Not every server has this extension.
            self._run(Handle.ask, "fsync")

    def close(self) -> None:
        self._run(Handle.close)

    def abort(self) -> None:
        self._handle.release()
