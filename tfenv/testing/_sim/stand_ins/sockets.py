"""Stand-ins for the methods of sockets, with TLS or without.

The sockets stay real. A simulated thread tries the real call without blocking, and waits in the
scheduler if that fails. The timeout is virtual if both ends are inside the block.
"""

import _socket
import functools
import socket
from collections.abc import Callable
from typing import Any

from tfenv.testing._sim.core import real
from tfenv.testing._sim.core.active import current_scheduler
from tfenv.testing._sim.core.network import Network
from tfenv.testing._sim.core.scheduler import Scheduler
from tfenv.testing._sim.core.steps import UNKNOWN, WRITES, Action
from tfenv.testing._sim.stand_ins import callers
from tfenv.testing._sim.stand_ins.real_waits import READABLE, WRITABLE
from tfenv.testing._sim.stand_ins.socket_calls import make_call

__tracebackhide__ = True

# Each method has the place of its flags among its arguments.
RECEIVING = {"recv": 1, "recv_into": 2, "recvfrom": 1, "recvfrom_into": 2}
RECEIVING |= {"recvmsg": 2, "recvmsg_into": 2}
_SENDING = {"send": 1, "sendmsg": 2}


def for_sockets() -> dict[str, object]:
    stand_ins: dict[str, object] = {
        name: _transfer(getattr(real.Socket, name), events, place)
        for places, events in ((RECEIVING, READABLE), (_SENDING, WRITABLE))
        for name, place in places.items()
    }
    written_out = (bind, listen, connect, connect_ex, _accept, sendall, sendto, sendfile, shutdown)
    return stand_ins | {each.__name__: each for each in (*written_out, _real_close)}


def for_tls_sockets() -> dict[str, object]:
    """The other methods of `SSLSocket` come down to these."""
    names = ("read", "write", "send", "do_handshake", "unwrap")
    return {n: _tls_call(getattr(real.TlsSocket, n), sends=n in ("write", "send")) for n in names}


def scheduler_of(sock: Any) -> Scheduler | None:
    """Return the scheduler if the calling thread is simulated and the socket is open."""
    return current_scheduler() if sock.fileno() >= 0 else None


def socketpair(*arguments: Any) -> Any:
    pair = real.socketpair(*arguments)
    if network := _network():
        for each in pair:
            network.add(each)
    return pair


def pipe() -> tuple[int, int]:
    ends: tuple[int, int] = real.pipe()
    if scheduler := current_scheduler():
        scheduler.network.add_pipe(ends[0])
        if host := scheduler.running.host:
            host.own_pipe(ends[0])
            host.own_pipe(ends[1])
    return ends


def bind(sock: Any, address: Any, /) -> None:
    real.Socket.bind(sock, address)
    if sock.type == socket.SOCK_DGRAM and (network := _network()):
        network.serves(sock)


def listen(sock: Any, *backlog: int) -> None:
    real.Socket.listen(sock, *backlog)
    if network := _network():
        # A client that finds the queue full would wait a real second for the kernel to retry.
        real.Socket.listen(sock, max(socket.SOMAXCONN, *backlog, 0))
        network.serves(sock)


def connect(sock: Any, address: Any, /) -> None:
    _connect(real.Socket.connect, sock, address)


def connect_ex(sock: Any, address: Any, /) -> Any:
    return _connect(real.Socket.connect_ex, sock, address)


def _accept(listener: Any) -> Any:
    """This stands in below `accept`, since trio keeps that method from the time of its import."""
    if (scheduler := scheduler_of(listener)) is None:
        return real.Socket._accept(listener)
    fd, peer = make_call(scheduler, listener, READABLE, lambda: real.Socket._accept(listener))
    sock = _socket.socket(listener.family, listener.type, listener.proto, fd)
    try:
        scheduler.network.accepted(listener, sock, peer)
    finally:
        sock.detach()
    return fd, peer


def sendto(sock: Any, *arguments: Any) -> Any:
    send = functools.partial(real.Socket.sendto, sock, *arguments)
    scheduler = current_scheduler()
    if scheduler and arguments and sock.type == socket.SOCK_DGRAM:
        network = scheduler.network
        if network.aims(sock, arguments[-1]):
            sent = make_call(scheduler, sock, WRITABLE, send)
            network.serves(sock)  # Sending has given it an address, at which it may be answered.
            return sent
    return send()


def sendall(sock: Any, data: Any, flags: int = 0, /) -> None:
    if (scheduler := scheduler_of(sock)) is None:
        real.Socket.sendall(sock, data, flags)
        return
    rest = memoryview(data).cast("B")

    def send() -> None:
        nonlocal rest
        while rest := rest[real.Socket.send(sock, rest, flags) :]:
            pass

    make_call(scheduler, sock, WRITABLE, send, flags)


def sendfile(sock: Any, file: Any, offset: int = 0, count: int | None = None) -> Any:
    send = real.Socket._sendfile_use_send if scheduler_of(sock) else real.Socket.sendfile
    return send(sock, file, offset, count)


def shutdown(sock: Any, how: int, /) -> None:
    _change(sock, lambda: real.Socket.shutdown(sock, how))


def _real_close(sock: Any) -> None:
    _change(sock, lambda: real.Socket._real_close(sock))


def _network() -> Network | None:
    scheduler = current_scheduler()
    return scheduler.network if scheduler else None


def _connect(original: Callable[..., Any], sock: Any, address: Any) -> Any:
    scheduler = current_scheduler()
    if not (scheduler and scheduler.network.aims(sock, address)):
        return original(sock, address)
    callers.switch_point(Action.CALL, UNKNOWN, WRITES)
    try:
        return original(sock, address)  # The kernel answers for the listener, so it cannot block.
    finally:
        if sock.fileno() >= 0:
            scheduler.network.connected(sock, address)
        scheduler.wake_polled()


def _change(sock: Any, change: Callable[[], object]) -> None:
    scheduler = scheduler_of(sock)
    is_inside = scheduler and scheduler.network.has(sock.fileno())
    if scheduler:
        scheduler.network.unanswered.discard(sock.fileno())
    change()
    if scheduler and is_inside:
        scheduler.touch(UNKNOWN, WRITES)
        scheduler.wake_polled()


def _transfer(original: Callable[..., Any], events: int, place_of_flags: int) -> Callable[..., Any]:
    @functools.wraps(original)
    def transfer(sock: Any, *args: Any, **kwargs: Any) -> Any:
        if (scheduler := scheduler_of(sock)) is None:
            return original(sock, *args, **kwargs)
        flags = args[place_of_flags] if len(args) > place_of_flags else kwargs.get("flags", 0)
        attempt = functools.partial(original, sock, *args, **kwargs)
        is_blocking_stream = sock.type == socket.SOCK_STREAM and sock.gettimeout() is None
        if is_blocking_stream and not flags & socket.MSG_DONTWAIT:
            # Unlike those of a socket with a timeout, these calls move all that is asked.
            if original is real.Socket.send:
                sendall(sock, *args)
                return memoryview(args[0]).nbytes
            if original is real.Socket.recv and flags == socket.MSG_WAITALL:
                return _receive_all(sock, args[0])
        return make_call(scheduler, sock, events, attempt, flags)

    return transfer


def _receive_all(sock: Any, size: int) -> bytes:
    received = bytearray()
    while len(received) < size and (more := sock.recv(size - len(received))):
        received += more
    return bytes(received)


def _tls_call(original: Callable[..., Any], *, sends: bool) -> Callable[..., Any]:
    @functools.wraps(original)
    def call(sock: Any, *args: Any, **kwargs: Any) -> Any:
        attempt = functools.partial(original, sock, *args, **kwargs)
        scheduler = scheduler_of(sock)
        events = WRITABLE if sends else READABLE
        return make_call(scheduler, sock, events, attempt) if scheduler else attempt()

    return call
