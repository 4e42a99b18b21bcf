"""TCP between machines.

The kernel does the rest by itself. A pair whose outer socket is full of filler is not writable, as
one that is connecting is not. And to close the inner socket with a byte unread resets the outer.
"""

from __future__ import annotations

import _socket
import collections
import contextlib
import enum
import errno
import functools
import select
import socket
import sys

from tfenv.clock import NANOS_PER_SECOND
from tfenv.testing._sim.hosts.ends import End, os_error
from tfenv.testing._sim.hosts.links import Link, Links
from tfenv.testing._sim.hosts.machines import Address, Machine

__tracebackhide__ = True

_WINDOW_BYTES = 1 << 18  # A stream takes no more from its writer while so much is on its way.
_PIECE_BYTES = 1 << 16
_FILLER = bytes(1 << 18)
_CONNECT_NANOS = 127 * NANOS_PER_SECOND  # Linux gives up after so long, by default.
_SOCKET, _TCP = socket.SOL_SOCKET, socket.IPPROTO_TCP

State = enum.Enum("State", "NEW LISTENING CONNECTING OPEN FAILED CLOSED")


class Stream(End):
    """A listener, or one end of a connection. Each `_on_` method handles a packet of the peer's."""

    kind = _kind_of_pair = socket.SOCK_STREAM
    link: Link
    _peer: Stream

    def __init__(self, links: Links, machine: Machine) -> None:
        super().__init__(links, machine)
        self.state = State.NEW
        self.backlog: collections.deque[tuple[Stream, _socket.socket]] = collections.deque()
        # The pair has no room for these bytes yet. A listener gets one for each connection.
        self._arrived = bytearray()
        self._bytes_on_their_way = 0
        self._has_sent_fin = self._has_got_fin = self._has_left_data = self._is_forgotten = False
        self._heard_nanos = self._timer = 0

    # The program calls these methods.

    @property
    def is_connected(self) -> bool:
        """After an orderly end this stays true, as there may be bytes left to read."""
        return self.state is State.OPEN or (self.state is State.CLOSED and not self._is_forgotten)

    def listen(self) -> None:
        if self.state not in (State.NEW, State.LISTENING):
            raise os_error(errno.EINVAL)
        self.state = State.LISTENING
        self.options[_SOCKET, socket.SO_ACCEPTCONN] = (1).to_bytes(4, sys.byteorder)

    def accept(self) -> tuple[int, Stream]:
        stream, outer = self.backlog.popleft()
        stream.give_out(outer.fileno())
        return outer.detach(), stream

    def connect(self, target: Address) -> None:
        machine, self.address = self.route(target)
        self.state, self.peer_address = State.CONNECTING, target
        while self._write_as_the_program(_FILLER):
            pass
        self.link = self.links.between(self.machine, machine)
        self.link.send(functools.partial(self._knock, target))
        self._timer = self.links.after(_CONNECT_NANOS, lambda: self.reset(errno.ETIMEDOUT))

    def end_writing(self) -> None:
        """Call this just before a `shutdown`, after which no byte could be left for a reset."""
        if self.state is State.OPEN and not self._has_sent_fin:
            self._send_fin()
            self._write_as_the_program(b"\0")

    def set_option(self, level: int, name: int, *value: object) -> None:
        super().set_option(level, name, *value)
        self.keep_alive()

    # These methods end a connection.

    def hang_up(self) -> None:
        if self.state is State.OPEN and self.inner:
            self._collect(everything=True)
            linger = self.options[_SOCKET, socket.SO_LINGER]
            is_abrupt = any(linger[:4]) and not any(linger[4:])
            self._has_left_data |= bool(self.inner.getsockopt(_SOCKET, socket.SO_ERROR))
            if is_abrupt or self._has_left_data or self._arrived:
                self.link.send(self._peer.reset)
            elif not self._has_sent_fin:
                self._send_fin()
            self._discard_unread()
        elif self.state is State.CONNECTING:
            self._is_forgotten = True
        self.close()

    def vanish(self) -> None:
        self._is_forgotten = True
        for stream, _ in self.backlog:
            stream.vanish()
        self.close()

    def reset(self, number: int = errno.ECONNRESET) -> None:
        if self.state is State.CONNECTING:
            self.error = errno.ECONNREFUSED if number == errno.ECONNRESET else number
            self.vanish()
            self.state = State.FAILED
        elif self.state is State.OPEN:
            if self._has_got_fin and not self._arrived:  # Its reader has a clean end already.
                self._discard_unread()
            else:
                self.error = number
                self._write_as_the_program(b"\0")
            self.vanish()

    def close(self) -> None:
        self.state, self._arrived = State.CLOSED, bytearray()
        self.links.timers.cancel(self._timer)
        while self.backlog:
            stream, outer = self.backlog.popleft()
            if stream.state is State.OPEN:
                stream.link.send(stream._peer.reset)
            stream.vanish()
            outer.close()
        super().close()

    # These methods notice a silent peer, if the program has asked for that.

    def keep_alive(self) -> None:
        """Plan one probe. While both links are open none is needed, so that a deadlock shows."""
        if self.state is not State.OPEN or not self.number(_SOCKET, socket.SO_KEEPALIVE):
            return
        if self.link.is_open and self._peer.link.is_open and not self._peer._is_forgotten:
            return
        idle, interval, count = (
            self.number(_TCP, name)
            for name in (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL, socket.TCP_KEEPCNT)
        )
        self.links.timers.cancel(self._timer)
        quiet_nanos = self.links.now_nanos - self._heard_nanos
        if (left_nanos := idle * NANOS_PER_SECOND - quiet_nanos) > 0:
            self._timer = self.links.after(left_nanos, self.keep_alive)
        else:
            self._probe(interval * count * NANOS_PER_SECOND)

    def _probe(self, patience_nanos: int) -> None:
        timer = self.links.after(patience_nanos, lambda: self.reset(errno.ETIMEDOUT))

        def on_answer() -> None:
            self.links.timers.cancel(timer)
            self._heard_nanos = self.links.now_nanos
            self.keep_alive()

        def on_probe() -> None:
            peer = self._peer
            peer.link.send(on_answer if peer.state is State.OPEN else self.reset)

        self.link.send(on_probe)

    # These methods make a connection, in TCP's three steps.

    def _knock(self, target: Address) -> None:
        machine = self.link.target
        back = self.links.between(machine, self.machine)
        listener = machine.bound.get((self.kind, *target))
        if listener is None or listener.state is not State.LISTENING:
            back.send(self.reset)
            return
        self._peer = peer = Stream(self.links, machine)
        peer._peer, peer.link, peer.address, peer.peer_address = self, back, target, self.address
        peer.options = dict(listener.options)
        del peer.options[_SOCKET, socket.SO_ACCEPTCONN]
        back.send(functools.partial(self._on_welcome, listener))

    def _on_welcome(self, listener: Stream) -> None:
        if self.state is State.CONNECTING:
            self.links.timers.cancel(self._timer)
            self._discard_unread()
            self.link.send(functools.partial(listener._on_connection, self._peer))
            self._begin()

    def _on_connection(self, stream: Stream) -> None:
        if self.state is State.LISTENING:
            self.backlog.append((stream, stream.open()))
            stream._begin()
            self._arrived += b"\0"
            self._deliver()
        else:
            stream.link.send(stream._peer.reset)

    def _begin(self) -> None:
        self.state, self._heard_nanos = State.OPEN, self.links.now_nanos
        self.links.stir(self.machine)
        self.keep_alive()

    # These methods carry the bytes.

    def _on_change(self, events: int) -> None:
        if events & select.EPOLLHUP:
            self.hang_up()
            return
        self._deliver()
        if self.state is State.OPEN and not self._has_sent_fin and events & select.EPOLLRDHUP:
            self._send_fin()
        elif events & select.EPOLLIN:
            self._collect()

    def _collect(self, *, everything: bool = False) -> None:
        while self.inner and self.state is State.OPEN and not self._has_sent_fin:
            if self._bytes_on_their_way >= _WINDOW_BYTES and not everything:
                return
            if not (data := self._read()):
                return
            self._bytes_on_their_way += len(data)
            self.link.send(functools.partial(self._peer._on_data, data))
            if millis := self.number(_TCP, socket.TCP_USER_TIMEOUT):
                self._probe(millis * 1_000_000)
            self.links.stir(self.machine)

    def _send_fin(self) -> None:
        self._collect(everything=True)
        self._has_sent_fin = True
        self.link.send(self._peer._on_fin)

    def _on_data(self, data: bytes) -> None:
        if self.state is State.OPEN:
            self._heard_nanos = self.links.now_nanos
            self._arrived += data
            self._deliver()
        else:
            self.link.send(self._peer.reset)

    def _on_fin(self) -> None:
        if self.state is State.OPEN and self.inner:
            self._has_got_fin = True
            if not self._arrived:
                self.inner.shutdown(socket.SHUT_WR)
                self.links.stir(self.machine)
        elif self._is_forgotten:
            self.link.send(self._peer.reset)

    def _deliver(self) -> None:
        if not (self._arrived and self.inner):
            return
        try:
            count = self.inner.send(self._arrived, socket.MSG_NOSIGNAL)
        except BlockingIOError:
            return
        except ConnectionError:  # The program has stopped reading.
            count, self._has_left_data = len(self._arrived), True
        del self._arrived[:count]
        self.links.stir(self.machine)
        if self.state is State.OPEN:
            self._peer._bytes_on_their_way -= count
            self._peer._collect()
            if self._has_got_fin:
                self._on_fin()

    def _read(self) -> bytes:
        assert self.inner
        with contextlib.suppress(BlockingIOError):
            try:
                return self.inner.recv(_PIECE_BYTES)
            except ConnectionResetError:
                self._has_left_data = True
        return b""

    def _discard_unread(self) -> None:
        while self._read():
            pass
