"""What the links and sockets know of a host."""

from __future__ import annotations

import os
import socket
import sys
import weakref
from typing import TYPE_CHECKING, Any

from tfenv.clock import Clock
from tfenv.testing._sim.hosts.real_files import RealFiles

LOCALHOST = "127.0.0.1"
_EPHEMERAL_PORTS = range(32768, 61000)

Address = tuple[str, int]


def fsspecs_loop() -> Any:
    """Return the event loop of s3fs and its like, or None if there is none of asyncio's own."""
    loop = getattr(sys.modules.get("fsspec.asyn"), "loop", [None])[0]
    return loop if hasattr(loop, "_ssock") else None


class Machine:
    """A host, a store, or the test's own threads. It outlasts kills and power cuts."""

    if TYPE_CHECKING:
        clock: Clock  # Only a host has one.

    def __init__(self, name: str, address: str) -> None:
        self.name, self.address = name, address
        self.wall_offset_nanos = 0
        self.has_power = True
        self.bound: dict[tuple[socket.SocketKind, str, int], Any] = {}
        self.ends: dict[Any, None] = {}  # These are its open sockets, in order.
        self.descriptors: set[int] = set()  # The program has those sockets under these numbers.
        self.pipes: list[tuple[int, int]] = []  # Each is a descriptor and its inode.
        self.real_files = RealFiles()
        self._owned: weakref.WeakKeyDictionary[object, None] = weakref.WeakKeyDictionary()
        self._pollers: list[object] = []
        self._ports_given = 0

    def own(self, thing: object) -> None:
        try:
            self._owned[thing] = None
        except TypeError:  # Nothing can refer weakly to an `epoll`.
            self._pollers.append(thing)

    def own_pipe(self, descriptor: int) -> None:
        self.pipes.append((descriptor, os.fstat(descriptor).st_ino))

    def note_real_file(self, path: str) -> None:
        self.real_files.note(path)

    def owns(self, thing: object) -> bool:
        return thing in self._owned

    def take_owned(self) -> list[Any]:
        owned = [*self._owned, *self._pollers]
        self._owned.clear()
        self._pollers.clear()
        if loop := fsspecs_loop():  # It serves the whole process, whichever host has made it.
            parts = loop, loop._ssock, loop._csock, getattr(loop._selector, "_selector", None)
            owned = [each for each in owned if not any(each is part for part in parts)]
        return owned

    def free_port(self, kind: socket.SocketKind) -> int | None:
        for _ in _EPHEMERAL_PORTS:
            port = _EPHEMERAL_PORTS[self._ports_given % len(_EPHEMERAL_PORTS)]
            self._ports_given += 1
            if not any((kind, ip, port) in self.bound for ip in (self.address, LOCALHOST)):
                return port
        return None
