"""What a host's TCP and UDP sockets share: a socket pair, an address and options."""

from __future__ import annotations

import _socket
import contextlib
import errno
import os
import re
import select
import socket
import sys
from typing import Any, ClassVar

from tfenv.testing._sim.core import real
from tfenv.testing._sim.hosts.links import Links
from tfenv.testing._sim.hosts.machines import LOCALHOST, Address, Machine

__tracebackhide__ = True

Option = tuple[int, int]

# Linux doubles this. It is fixed, so that a run does not depend on the machine's settings.
_BUFFER_BYTES = 106_496
_MOST_OPTION_BYTES = 256
_SOCKET, _TCP = socket.SOL_SOCKET, socket.IPPROTO_TCP
TIMEOUTS = [(_SOCKET, socket.SO_RCVTIMEO), (_SOCKET, socket.SO_SNDTIMEO)]
# A socket keeps these options from before it was bound or connected.
_KEPT = [
    *TIMEOUTS,
    *((_SOCKET, getattr(socket, f"SO_{name}")) for name in ("KEEPALIVE", "LINGER", "SNDBUF")),
    *((_SOCKET, getattr(socket, f"SO_{name}")) for name in ("REUSEADDR", "REUSEPORT", "RCVBUF")),
    *((_TCP, getattr(socket, f"TCP_KEEP{name}")) for name in ("IDLE", "INTVL", "CNT")),
    *((_TCP, getattr(socket, f"TCP_{name}")) for name in ("NODELAY", "USER_TIMEOUT")),
]


def os_error(number: int, reason: str = "") -> OSError:
    return OSError(number, os.strerror(number) + (f": {reason}" if reason else ""))


def inode_of(descriptor: int) -> int | None:
    try:
        return os.fstat(descriptor).st_ino
    except OSError as error:
        if error.errno is None:  # A signal handler's TimeoutError must get out.
            raise
        return None


class End:
    """The program has the outer socket of the pair, and this has the `inner` one."""

    kind: ClassVar[socket.SocketKind]
    _kind_of_pair: ClassVar[socket.SocketKind]

    def __init__(self, links: Links, machine: Machine) -> None:
        self.links, self.machine = links, machine
        self.address: Address = (machine.address, 0)
        self.peer_address: Address | None = None
        self.options: dict[Option, bytes] = {}
        self.error = 0  # The program has yet to be told of this errno.
        self.inner: _socket.socket | None = None
        self.descriptor = self.inode = -1
        self._keys: list[tuple[socket.SocketKind, str, int]] = []

    def open(self) -> _socket.socket:
        """Make the pair, and return its outer socket."""
        pair: tuple[_socket.socket, ...] = real.socketpair(socket.AF_UNIX, self._kind_of_pair)
        outer, inner = pair
        inner.setblocking(False)
        for each in (outer, inner):
            each.setsockopt(_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES)
        for option in self.options.keys() & TIMEOUTS:
            outer.setsockopt(*option, self.options[option])
        self.inner, self.inode = inner, os.fstat(outer.fileno()).st_ino
        self.descriptor = outer.fileno()
        self.links.scheduler.network.add(outer)
        self.links.watch(inner.fileno(), self._on_change)
        self.machine.ends[self] = None
        return outer

    def take_over(self, sock: Any) -> None:
        """Put the outer socket under the descriptor of the program's own."""
        for option in _KEPT:
            if option[0] == _SOCKET or self.kind == socket.SOCK_STREAM:
                self.options[option] = sock.getsockopt(*option, _MOST_OPTION_BYTES)
        descriptor = sock.fileno()
        watchers = [
            (poller, _events_watched(poller, descriptor))
            for poller, watched in self.links.scheduler.network.watched.values()
            if descriptor in watched and isinstance(poller, select.epoll) and not poller.closed
        ]
        with contextlib.closing(self.open()) as outer:
            os.set_blocking(outer.fileno(), os.get_blocking(descriptor))
            os.dup2(outer.fileno(), descriptor, inheritable=False)
        self.give_out(descriptor)
        for poller, events in watchers:  # An `epoll` knows the socket, and not its number.
            if events is not None:
                poller.register(descriptor, events)

    def give_out(self, descriptor: int) -> None:
        """Note the number under which the program has the socket, which a `dup` changes."""
        if self.inner:
            self.machine.descriptors.discard(self.descriptor)
            self.machine.descriptors.add(descriptor)
        self.descriptor = descriptor

    def bind(self, ip: str | None, port: int) -> None:
        """An `ip` of None stands for every address of the machine."""
        machine = self.machine
        if not (port := port or machine.free_port(self.kind) or 0):
            raise os_error(errno.EADDRINUSE)
        keys = [(self.kind, each, port) for each in ([ip] if ip else [machine.address, LOCALHOST])]
        if any(key in machine.bound for key in keys):
            raise os_error(errno.EADDRINUSE)
        self.address, self._keys = (ip or machine.address, port), keys
        machine.bound |= dict.fromkeys(keys, self)

    def route(self, target: Address) -> tuple[Machine, Address]:
        """Return the machine at an address, and the address that it sees this socket at."""
        if target[0] == LOCALHOST:
            return self.machine, (LOCALHOST, self.address[1])
        machine = self.links.by_address[target[0]]
        if self.address[0] == LOCALHOST and machine is not self.machine:
            raise os_error(errno.EINVAL, "a socket that is bound to localhost cannot leave it")
        return machine, self.address

    def take_error(self) -> int:
        number, self.error = self.error, 0
        return number

    def set_option(self, level: int, name: int, *value: Any) -> None:
        """A spare socket of the kernel's checks the value."""
        with contextlib.closing(_socket.socket(socket.AF_INET, self.kind)) as spare:
            spare.setsockopt(level, name, *value)
            with contextlib.suppress(OSError):  # Some options cannot be read.
                self.options[level, name] = spare.getsockopt(level, name, _MOST_OPTION_BYTES)

    def get_option(self, level: int, name: int, size: int = 0) -> int | bytes:
        if (level, name) == (_SOCKET, socket.SO_ERROR):
            value = self.take_error().to_bytes(4, sys.byteorder)
        elif (level, name) in self.options:
            value = self.options[level, name]
        else:
            with contextlib.closing(_socket.socket(socket.AF_INET, self.kind)) as spare:
                return spare.getsockopt(level, name, size)
        return value[:size] if size else int.from_bytes(value[:4], sys.byteorder, signed=True)

    def number(self, level: int, name: int) -> int:
        return int.from_bytes(self.options.get((level, name), b"")[:4], sys.byteorder)

    def hang_up(self) -> None:
        """Do what the kernel does once the program has closed the socket."""
        self.close()

    def vanish(self) -> None:
        """Close without a word to anyone."""
        self.close()

    def close(self) -> None:
        if self.inner is not None:
            self.links.unwatch(self.inner.fileno())
            self.inner.close()
            self.inner = None
            del self.machine.ends[self]
            self.machine.descriptors.discard(self.descriptor)
            while self._keys:
                del self.machine.bound[self._keys.pop()]
            self.links.stir(self.machine)

    def _on_change(self, events: int) -> None:
        if events & select.EPOLLHUP:
            self.hang_up()

    def _write_as_the_program(self, data: bytes) -> bool:
        """Leave bytes for `inner` to read. Return False if there was no room."""
        if inode_of(self.descriptor) != self.inode:
            return False
        was_blocking = os.get_blocking(self.descriptor)
        os.set_blocking(self.descriptor, False)
        try:
            return bool(os.write(self.descriptor, data))
        except (BlockingIOError, ConnectionError):
            return False
        finally:
            os.set_blocking(self.descriptor, was_blocking)


def _events_watched(poller: select.epoll, descriptor: int) -> int | None:
    details = real.read_from_proc(f"fdinfo/{poller.fileno()}")
    found = re.search(rb"tfd: +%d events: +(\w+)" % descriptor, details)
    return int(found[1], 16) if found else None
