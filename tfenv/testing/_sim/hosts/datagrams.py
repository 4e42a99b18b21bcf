"""UDP between machines."""

from __future__ import annotations

import collections
import errno
import functools
import select
import socket

from tfenv.testing._sim.hosts.ends import End, os_error
from tfenv.testing._sim.hosts.links import Links
from tfenv.testing._sim.hosts.machines import Address, Machine

__tracebackhide__ = True

_MOST_BYTES = 65_507


class Datagrams(End):
    """`senders` has the source of each message in the pair. None marks one that only wakes."""

    kind = socket.SOCK_DGRAM
    _kind_of_pair = socket.SOCK_SEQPACKET  # Unlike a pair for datagrams, this tells of a close.

    def __init__(self, links: Links, machine: Machine) -> None:
        super().__init__(links, machine)
        self.senders: collections.deque[Address | None] = collections.deque()

    def send(self, data: bytes, target: Address | None) -> None:
        if (target := target or self.peer_address) is None:
            raise os_error(errno.EDESTADDRREQ)
        if len(data) > _MOST_BYTES:
            raise os_error(errno.EMSGSIZE)
        if self.error:
            raise os_error(self.take_error())
        machine, source = self.route(target)
        arrive = functools.partial(self._arrive, machine, data, source, target)
        self.links.between(self.machine, machine).send_datagram(arrive)

    def _arrive(self, machine: Machine, data: bytes, source: Address, target: Address) -> None:
        receiver = machine.bound.get((self.kind, *target))
        if receiver and receiver.peer_address in (None, source):
            receiver._put(data, source)
        elif self.peer_address == target:  # Only a connected socket hears that a port is closed.
            self.links.between(machine, self.machine).send_datagram(self._on_refusal)

    def _on_refusal(self) -> None:
        if not self.error:
            self.error = errno.ECONNREFUSED
            self._put(b"", None)

    def _put(self, data: bytes, source: Address | None) -> None:
        if self.inner is None:
            return
        try:
            self.inner.send(data, socket.MSG_NOSIGNAL)
        except (BlockingIOError, ConnectionError):  # A full buffer loses it, as on Linux.
            return
        self.senders.append(source)
        self.links.stir(self.machine)

    def _on_change(self, events: int) -> None:
        if events & select.EPOLLHUP:
            self.hang_up()
        elif events & select.EPOLLIN and self.inner:  # Something has written to the descriptor.
            while True:
                try:
                    if not (data := self.inner.recv(_MOST_BYTES)):
                        return
                    self.send(data, None)
                except BlockingIOError:
                    return
                except OSError as error:
                    self.error = error.errno or 0
