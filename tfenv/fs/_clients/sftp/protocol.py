"""Version 3 of the SFTP protocol, spoken over an SSH channel.

paramiko's own client blurs errors, drops those of pipelined writes, and fails on a name that is
not UTF-8.
"""

from __future__ import annotations

import contextlib
import enum
import errno
import os
import struct
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from paramiko import Channel, Message

from tfenv import _cancellation, errors
from tfenv.fs._log import logged_request

T = TypeVar("T")
U = TypeVar("U")

_VERSION = 3
_SECONDS_BETWEEN_CHECKS = 0.5
_LONGEST_PACKET_BYTES = 1 << 24
_INIT, _VERSION_REPLY, _STATUS_REPLY = 1, 2, 101
_OK, _END_OF_FILE = 0, 1
_HAS_SIZE, _HAS_OWNER, _HAS_MODE, _HAS_TIMES, _HAS_EXTRAS = 1, 2, 4, 8, 1 << 31

_ERRNO_OF_STATUS = {
    2: errno.ENOENT,
    3: errno.EACCES,
    6: errno.ECONNRESET,
    7: errno.ECONNRESET,
    8: errno.ENOTSUP,
}
# The protocol has one code for most failures, but some servers send the system's words with it.
_ERRNO_OF_WORDS = {os.strerror(number): number for number in errno.errorcode}
_ERRNO_OF_WORDS["Bad message"] = errno.EINVAL  # OpenSSH says this of a name that is too long.


class _Command(enum.IntEnum):
    OPEN = 3
    CLOSE = 4
    READ = 5
    WRITE = 6
    LSTAT = 7
    FSTAT = 8
    SETSTAT = 9
    FSETSTAT = 10
    OPENDIR = 11
    READDIR = 12
    REMOVE = 13
    MKDIR = 14
    RMDIR = 15
    REALPATH = 16
    STAT = 17
    RENAME = 18
    READLINK = 19
    EXTENDED = 200


class Access(enum.IntFlag):
    READ = 1
    WRITE = 2
    APPEND = 4
    CREATE = 8
    TRUNCATE = 16
    EXCLUSIVE = 32


class Attributes(NamedTuple):
    """What a server says of a file. What it leaves out is 0."""

    size: int = 0
    mode: int = 0
    mtime: int = 0


class Client:
    """One SFTP session, for one thread at a time. The log says that its requests concern `url`."""

    def __init__(self, channel: Channel) -> None:
        self.sock = channel
        self.url = ""
        self._next_number = 0
        self._send(_INIT, struct.pack(">I", _VERSION))
        if self._receive()[0] != _VERSION_REPLY:
            raise errors.UnavailableError("The server does not speak SFTP")

    def stat(self, path: bytes) -> Attributes:
        return _read_attributes(self._ask(_Command.STAT, _strings(path)))

    def lstat(self, path: bytes) -> Attributes:
        return _read_attributes(self._ask(_Command.LSTAT, _strings(path)))

    def link_target(self, path: bytes) -> str:
        return _read_first_name(self._ask(_Command.READLINK, _strings(path)))

    def real_path(self, path: bytes) -> str:
        return _read_first_name(self._ask(_Command.REALPATH, _strings(path)))

    def entries(self, path: bytes) -> list[tuple[str, Attributes]]:
        """Return each name in a directory, with the attributes of the entry itself."""
        handle, found = self._ask(_Command.OPENDIR, _strings(path)).get_binary(), []
        while page := self._tell(_Command.READDIR, _strings(handle)):
            for _ in range(page.get_int()):
                name, _ = _read_name(page), page.get_binary()
                found.append((name, _read_attributes(page)))
        self.close(handle)
        return [entry for entry in found if entry[0] not in (".", "..")]

    def mkdir(self, path: bytes) -> None:
        self._tell(_Command.MKDIR, _strings(path) + _with_mode(0o777))

    def rmdir(self, path: bytes) -> None:
        self._tell(_Command.RMDIR, _strings(path))

    def remove(self, path: bytes) -> None:
        self._tell(_Command.REMOVE, _strings(path))

    def chmod(self, path: bytes, mode: int) -> None:
        self._tell(_Command.SETSTAT, _strings(path) + _with_mode(mode))

    def rename(self, old: bytes, new: bytes) -> None:
        self._tell(_Command.RENAME, _strings(old, new))

    def posix_rename(self, old: bytes, new: bytes) -> None:
        self._extension("posix-rename", old, new)

    def open(self, path: bytes, access: Access, mode: int | None = None) -> bytes:
        request = _strings(path) + struct.pack(">I", access) + _with_mode(mode)
        return self._ask(_Command.OPEN, request).get_binary()

    def fstat(self, handle: bytes) -> Attributes:
        return _read_attributes(self._ask(_Command.FSTAT, _strings(handle)))

    def read(self, handle: bytes, spans: Sequence[tuple[int, int]]) -> list[bytes]:
        """Ask for each offset and length at once. A block may be short, and is empty at the end."""
        requests = [_strings(handle) + struct.pack(">QI", *span) for span in spans]
        with logged_request("READ", self.url) as logged:
            replies = self._exchange(_Command.READ, requests)
            blocks = [reply.get_binary() if reply else b"" for reply in replies]
            logged.byte_count = sum(map(len, blocks))
        return blocks

    def write(self, handle: bytes, blocks: Sequence[tuple[int, bytes]]) -> None:
        """Send each block for its offset at once."""
        requests = [
            _strings(handle) + struct.pack(">Q", offset) + _strings(data) for offset, data in blocks
        ]
        with logged_request("WRITE", self.url, sum(len(data) for _, data in blocks)):
            self._exchange(_Command.WRITE, requests)

    def truncate(self, handle: bytes, length: int) -> None:
        self._tell(_Command.FSETSTAT, _strings(handle) + struct.pack(">IQ", _HAS_SIZE, length))

    def fsync(self, handle: bytes) -> None:
        self._extension("fsync", handle)

    def close(self, handle: bytes) -> None:
        self._tell(_Command.CLOSE, _strings(handle))

    def _extension(self, name: str, *arguments: bytes) -> None:
        with logged_request(name.upper(), self.url):
            self._exchange(_Command.EXTENDED, [_strings(f"{name}@openssh.com", *arguments)])

    def _tell(self, command: _Command, request: bytes) -> Message | None:
        with logged_request(command.name, self.url):
            return self._exchange(command, [request])[0]

    def _ask(self, command: _Command, request: bytes) -> Message:
        if (reply := self._tell(command, request)) is None:
            raise errors.UnknownError(f"The server's reply to {command.name} is empty")
        return reply

    def _exchange(self, command: _Command, requests: Sequence[bytes]) -> list[Message | None]:
        """Send all the requests, then return their replies: None for success or the file's end."""
        numbers = [(self._next_number + index) % (1 << 32) for index in range(len(requests))]
        self._next_number += len(requests)
        for number, request in zip(numbers, requests, strict=True):
            self._send(command, struct.pack(">I", number) + request)
        # Every reply is read before any error is raised, so that the session stays in step.
        replies = {}
        for _ in numbers:
            kind, message = self._receive()
            replies[message.get_int()] = kind, message
        if replies.keys() != set(numbers):
            raise errors.UnavailableError("The server answered a request that was not made")
        return [_unless_status(*replies[number]) for number in numbers]

    def _send(self, kind: int, body: bytes) -> None:
        packet = struct.pack(">IB", len(body) + 1, kind) + body
        while packet:
            if not (count := self._waiting(self.sock.send, packet)):
                raise errors.UnavailableError("The server closed the connection")
            packet = packet[count:]

    def _receive(self) -> tuple[int, Message]:
        length, kind = struct.unpack(">IB", self._receive_bytes(5))
        if not 0 < length < _LONGEST_PACKET_BYTES:
            raise errors.UnavailableError("The server sent something that is not SFTP")
        return kind, Message(self._receive_bytes(length - 1))

    def _receive_bytes(self, count: int) -> bytes:
        pieces = []
        while count:
            if not (piece := self._waiting(self.sock.recv, count)):
                raise errors.UnavailableError("The server closed the connection")
            pieces.append(piece)
            count -= len(piece)
        return b"".join(pieces)

    def _waiting(self, call: Callable[[T], U], argument: T) -> U:
        """Make a call on the channel, whose timeout is cut into steps if it may be cancelled.

        A cancellation drops the connection that other files share, so only silence heeds it.
        """
        whole = left = self.sock.gettimeout()
        try:
            while left and left > _SECONDS_BETWEEN_CHECKS and _cancellation.is_possible():
                self.sock.settimeout(_SECONDS_BETWEEN_CHECKS)
                with contextlib.suppress(TimeoutError):
                    return call(argument)
                _cancellation.check()
                self.sock.settimeout(left := left - _SECONDS_BETWEEN_CHECKS)
            return call(argument)
        finally:
            self.sock.settimeout(whole)


def _strings(*values: bytes | str) -> bytes:
    message = Message()
    for value in values:
        message.add_string(value)
    return message.asbytes()


def _with_mode(mode: int | None) -> bytes:
    """Encode attributes that hold `mode` alone, or nothing."""
    return struct.pack(">I", 0) if mode is None else struct.pack(">II", _HAS_MODE, mode)


def _unless_status(kind: int, message: Message) -> Message | None:
    if kind != _STATUS_REPLY:
        return message
    status, words = message.get_int(), message.get_binary().decode(errors="replace")
    if status in (_OK, _END_OF_FILE):
        return None
    if number := _ERRNO_OF_WORDS.get(words) or _ERRNO_OF_STATUS.get(status):
        raise errors.from_errno(number)
    raise errors.UnknownError(f"The server says {words!r}")


def _read_name(message: Message) -> str:
    return message.get_binary().decode(errors="surrogateescape")


def _read_first_name(message: Message) -> str:
    return _read_name(message) if message.get_int() else ""


def _read_attributes(message: Message) -> Attributes:
    flags = message.get_int()
    size = message.get_int64() if flags & _HAS_SIZE else 0
    if flags & _HAS_OWNER:
        message.get_bytes(8)
    mode = message.get_int() if flags & _HAS_MODE else 0
    _, mtime = (message.get_int(), message.get_int()) if flags & _HAS_TIMES else (0, 0)
    for _ in range(2 * message.get_int() if flags & _HAS_EXTRAS else 0):
        message.get_binary()
    return Attributes(size, mode, mtime)
