"""Stand-ins for the methods of sockets, laid over the usual ones while a block has hosts.

They lead a socket onto the links, and give its addresses and errors. None of them knows of a
fault. `below` is the stand-in that would otherwise have had the call.
"""

from __future__ import annotations

import errno
import functools
import ipaddress
import os
import socket
import ssl
import sys
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

from tfenv.errors import UnimplementedError
from tfenv.testing import _source
from tfenv.testing._sim.core import real
from tfenv.testing._sim.core.active import active, current_scheduler
from tfenv.testing._sim.core.steps import UNKNOWN, WRITES, Action
from tfenv.testing._sim.hosts.datagrams import Datagrams
from tfenv.testing._sim.hosts.ends import TIMEOUTS, End, inode_of, os_error
from tfenv.testing._sim.hosts.links import Links
from tfenv.testing._sim.hosts.machines import LOCALHOST, Address, Machine
from tfenv.testing._sim.hosts.names import Names
from tfenv.testing._sim.hosts.storage import Stores
from tfenv.testing._sim.hosts.streams import State, Stream
from tfenv.testing._sim.stand_ins import callers
from tfenv.testing._sim.stand_ins.real_waits import READABLE, WRITABLE
from tfenv.testing._sim.stand_ins.socket_calls import make_call
from tfenv.testing._sim.stand_ins.sockets import RECEIVING

__tracebackhide__ = True

_Below = Callable[..., Any]
_INTERNET = (socket.AF_INET, socket.AF_INET6)
_FOREIGN_SERVER = "a server that was bound before it came to its host; make it on the host's thread"
_family_of = real.Socket.cls.__base__.family.__get__  # The usual property is slow.


class Calls:
    def __init__(self, links: Links, names: Names, stores: Stores) -> None:
        self._links, self._names, self._stores = links, names, stores
        self._scheduler = links.scheduler
        self._ends: dict[int | None, End] = {}  # The key is the outer socket's inode.
        self._killed: weakref.WeakKeyDictionary[object, Machine] = weakref.WeakKeyDictionary()

    def table(self) -> dict[object, dict[str, object]]:
        methods: dict[str, _Below] = {
            name: getattr(self, f"_{name.lstrip('_')}")
            for name in (
                *("bind", "listen", "_accept", "connect", "connect_ex", "shutdown"),
                *("getsockname", "getpeername", "setsockopt", "getsockopt"),
            )
        }
        for name in ("send", "sendall", "sendto", "sendmsg"):
            methods[name] = functools.partial(self._send, name)
        methods |= {name: functools.partial(self._receive, name) for name in RECEIVING}
        for_tls = dict.fromkeys(("read", "write", "send", "do_handshake"), self._transfer)
        return {
            kind: {name: self._over(getattr(kind, name), each) for name, each in chosen.items()}
            for kind, chosen in ((real.Socket.cls, methods), (real.TlsSocket.cls, for_tls))
        }

    def _over(self, below: _Below, method: _Below) -> _Below:
        @functools.wraps(below)
        def stand_in(sock: Any, *args: Any, **kwargs: Any) -> Any:
            is_ours = active.scheduler is self._scheduler and sock.fileno() >= 0
            if not (is_ours and _family_of(sock) in _INTERNET):
                if self._killed and method != self._shutdown:
                    self.check_socket(sock)
                return below(sock, *args, **kwargs)
            end = self._ends.get(inode_of(sock.fileno()))
            if end and end.descriptor != sock.fileno():
                end.give_out(sock.fileno())
            return method(below, sock, end, *args, **kwargs)

        return stand_in

    def note_kill(self, machine: Machine, owned: list[Any]) -> None:
        sockets = [each for each in owned if isinstance(each, real.Socket.cls)]
        self._killed.update({sock: machine for sock in sockets if sock.fileno() >= 0})

    def check_socket(self, sock: object) -> None:
        """No new process would have it, and a client's own error would not tell why it is bad."""
        if isinstance(sock, real.Socket.cls) and sock in self._killed and self._host():
            self._refuse(
                f"a socket that {self._killed[sock].name!r} had open when it was killed, and that"
                " is used again, as by a client in a module's globals; make the client on the"
                " host's thread"
            )

    # Addresses

    def _host(self) -> Machine | None:
        host = self._scheduler.running.host if current_scheduler() else None
        return host if isinstance(host, Machine) else None

    def _resolved(self, sock: Any, address: Any) -> Any:
        """The kernel's call would give a name to the real resolver."""
        if not (isinstance(address, tuple) and len(address) > 1):
            raise TypeError(f"AF_INET address must be a pair (host, port), not {address!r}")
        if not 0 <= address[1] <= 0xFFFF:
            raise OverflowError("port must be 0-65535.")
        ip = self._names.address_of(address[0])
        if sock.family == socket.AF_INET6:
            ip = {"0.0.0.0": "::", LOCALHOST: "::1"}.get(ip, ip)
        return ip, *address[1:]

    def _target(self, sock: Any, end: End | None, address: Any) -> Address | None:
        """Return where on the links a resolved address is, or None if the kernel serves it."""
        host, ip = self._host(), ipaddress.ip_address(address[0])
        if sock.family == socket.AF_INET and address[0] in self._links.by_address:
            if not current_scheduler():
                self._refuse("a thread from outside the block that calls a host")
            return address[0], address[1]
        if not (host or end):
            return None
        if sock.family != socket.AF_INET or not (ip.is_loopback or ip.is_unspecified):
            raise os_error(errno.ENETUNREACH, f"hosts reach only each other, by IPv4, and not {ip}")
        if host and (sock.type, LOCALHOST, address[1]) in host.bound:
            return LOCALHOST, address[1]
        is_shared = self._stores.is_endpoint(address) or self._scheduler.network.is_served(
            sock, address
        )
        if end and (is_shared or not host):
            self._refuse("a socket that is used both for hosts and for the test's own loopback")
        return None if is_shared else (LOCALHOST, address[1])

    def _open(self, sock: Any, ip: str | None = None, port: int = 0) -> End:
        """Lead a socket onto the links."""
        if sock.type not in (socket.SOCK_STREAM, socket.SOCK_DGRAM):
            self._refuse(f"a socket of type {sock.type!r}")
        is_stream = sock.type == socket.SOCK_STREAM
        frames = () if is_stream else _source.stack(sys._getframe())
        if any(frame.f_globals.get("__name__") == "trio._socket" for frame in frames):
            self._refuse("trio's UDP sockets")
        self._scheduler.wake_polled()  # A socket that was merely dropped may have had the port.
        end = (Stream if is_stream else Datagrams)(self._links, self._host() or self._names.tester)
        try:
            end.bind(ip, port)
        except OSError:
            if sock.getsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT):
                self._refuse("a port that is shared with SO_REUSEPORT")
            raise
        self._scheduler.unsimulated(end.take_over, sock)
        self._ends[end.inode] = end
        return end

    def _open_to_call(self, sock: Any) -> End:
        """A socket of the test's keeps the port that the kernel has given it."""
        address = real.Socket.getsockname(sock)
        return self._open(sock, None, address[1] if isinstance(address, tuple) else 0)

    def _refuse(self, what: str) -> NoReturn:
        """This fails the block too, since a program takes any OSError for a bad network."""
        error = UnimplementedError(f"Hosts cannot simulate {what}")
        self._scheduler.fail(error)
        raise error

    def _check_owner(self, end: End | None) -> None:
        """Its bytes would take the owner's links, and so get past the caller's partitions."""
        if end and (host := self._host()) and host is not end.machine:
            self._refuse(
                f"a socket of {end.machine.name!r} that is used on {host.name!r}, as through a"
                " client in a module's globals; make a client on each host"
            )

    def _bind(self, below: _Below, sock: Any, end: End | None, address: Any) -> None:
        address, host = self._resolved(sock, address), self._host()
        ip = address[0]
        if end:
            raise os_error(errno.EINVAL)
        if host and sock.family == socket.AF_INET and ip in ("0.0.0.0", LOCALHOST, host.address):
            callers.switch_point(Action.CALL, UNKNOWN, WRITES)
            self._open(sock, None if ip == "0.0.0.0" else ip, address[1])
        elif host:
            reason = f"the host {host.name!r} has only {host.address} and {LOCALHOST}"
            raise os_error(errno.EADDRNOTAVAIL, reason)
        elif owner := self._links.by_address.get(ip):
            reason = f"only a thread that was started on {owner.name!r} can bind its address"
            raise os_error(errno.EADDRNOTAVAIL, reason)
        else:
            below(sock, address)

    def _getsockname(self, below: _Below, sock: Any, end: End | None) -> Any:
        return end.address if end else below(sock)

    def _getpeername(self, below: _Below, sock: Any, end: End | None) -> Any:
        if end is None:
            return below(sock)
        is_gone = isinstance(end, Stream) and not end.is_connected
        if end.peer_address is None or is_gone:
            raise os_error(errno.ENOTCONN)
        return end.peer_address

    def _setsockopt(self, below: _Below, sock: Any, end: End | None, *args: Any) -> None:
        if end is None or args[:2] in TIMEOUTS:
            below(sock, *args)
        if end:
            end.set_option(*args)

    def _getsockopt(self, below: _Below, sock: Any, end: End | None, *args: Any) -> Any:
        if end and args[:2] == (socket.SOL_SOCKET, socket.SO_ERROR) and end.error:
            below(sock, *args)  # The pair has an error of its own to forget.
        return end.get_option(*args) if end else below(sock, *args)

    # Connections

    def _listen(self, below: _Below, sock: Any, end: End | None, *backlog: int) -> None:
        if end is None and not self._host():
            below(sock, *backlog)
            return
        if end is None and real.Socket.getsockname(sock)[1]:
            self._refuse(_FOREIGN_SERVER)
        if not isinstance(end := end or self._open(sock), Stream):
            raise os_error(errno.EOPNOTSUPP)
        callers.switch_point(Action.CALL, UNKNOWN, WRITES)
        end.listen()

    def _accept(self, below: _Below, sock: Any, end: End | None) -> Any:
        if end is None:
            return self._refuse(_FOREIGN_SERVER) if self._host() else below(sock)
        self._check_owner(end)

        def attempt() -> Any:
            is_listening = isinstance(end, Stream) and end.state is State.LISTENING
            if not (is_listening and real.Socket.recv(sock, 1) and isinstance(end, Stream)):
                raise os_error(errno.EINVAL)
            descriptor, stream = end.accept()
            self._ends[stream.inode] = stream
            return descriptor, stream.peer_address

        return self._call(sock, READABLE, attempt)

    def _connect(self, below: _Below, sock: Any, end: End | None, address: Any) -> Any:
        if (target := self._target(sock, end, address := self._resolved(sock, address))) is None:
            self._stores.await_endpoint(self._host(), sock, address)
            return below(sock, address)
        callers.switch_point(Action.CALL, UNKNOWN, WRITES)
        if isinstance(end, Stream) and end.state is State.FAILED and not end.error:
            end = None
        end = end or self._open_to_call(sock)
        if not isinstance(end, Stream):
            end.peer_address = target
            return None
        is_new = end.state is State.NEW
        if is_new:
            self._scheduler.unsimulated(end.connect, target)
            self._scheduler.wake_polled()
        elif end.state not in (State.CONNECTING, State.FAILED):
            raise os_error(errno.EISCONN)
        if is_new and sock.gettimeout() == 0:
            raise os_error(errno.EINPROGRESS)

        def attempt() -> None:
            if end.state is State.CONNECTING:
                raise os_error(errno.EALREADY)
            if end.state is State.FAILED:
                raise os_error(end.take_error() or errno.ECONNABORTED)

        return self._call(sock, WRITABLE, attempt)

    def _connect_ex(self, below: _Below, sock: Any, end: End | None, address: Any) -> Any:
        try:
            return self._connect(below, sock, end, address) or 0
        except (socket.gaierror, UnimplementedError):
            raise
        except OSError as error:
            return error.errno or errno.EAGAIN  # Python's own timeout has no errno.

    def _shutdown(self, below: _Below, sock: Any, end: End | None, how: int) -> None:
        if isinstance(end, Stream):
            if end.state is State.NEW:
                raise os_error(errno.ENOTCONN)
            if how in (socket.SHUT_WR, socket.SHUT_RDWR):
                end.end_writing()
        if end:
            self._links.stir(end.machine)
        below(sock, how)

    def _call(self, sock: Any, events: int, attempt: Callable[[], Any]) -> Any:
        if current_scheduler() is None:
            self._refuse("a thread from outside the block that uses a host's socket")
        return make_call(self._scheduler, sock, events, attempt)

    # Data

    def _transfer(self, below: _Below, sock: Any, end: End | None, *args: Any, **more: Any) -> Any:
        """A pair knows only resets and broken pipes, so this gives the error that TCP would."""
        self._check_owner(end)
        if end is None:
            self._stores.await_endpoint(self._host(), sock)
        elif isinstance(end, Stream) and end.state in (State.NEW, State.LISTENING):
            raise os_error(errno.ENOTCONN)
        try:
            return below(sock, *args, **more)
        except (ConnectionError, ssl.SSLEOFError, ssl.SSLSyscallError):
            if not (end and end.error):
                raise
        raise os_error(sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR))

    def _send(
        self, name: str, below: _Below, sock: Any, end: End | None, *args: Any, **more: Any
    ) -> Any:
        has_address = (name == "sendto" and args[1:]) or (name == "sendmsg" and any(args[3:]))
        if has_address:
            args = *args[:-1], self._resolved(sock, args[-1])
        if sock.type != socket.SOCK_DGRAM or not args:
            if end and name in ("send", "sendall") and args[1:] and args[1] & socket.MSG_OOB:
                self._refuse("urgent data, which is sent with MSG_OOB")
            return self._transfer(below, sock, end, *args, **more)
        if target := self._target(sock, end, args[-1]) if has_address else None:
            end = end or self._open_to_call(sock)
        if not isinstance(end, Datagrams):
            return below(sock, *args, **more)
        self._check_owner(end)
        data = b"".join(args[0] if name == "sendmsg" else args[:1])
        self._call(sock, WRITABLE, functools.partial(end.send, data, target))
        return None if name == "sendall" else len(data)

    def _receive(
        self, name: str, below: _Below, sock: Any, end: End | None, *args: Any, **more: Any
    ) -> Any:
        if end is None and sock.type == socket.SOCK_DGRAM and (host := self._host()):
            if not real.Socket.getsockname(sock)[1]:  # Another thread may yet send from it.
                end = self._open(sock)
            elif not host.owns(sock):
                self._refuse(_FOREIGN_SERVER)
        if not isinstance(end, Datagrams):
            return self._transfer(below, sock, end, *args, **more)
        self._check_owner(end)
        flags = args[RECEIVING[name]] if len(args) > RECEIVING[name] else more.get("flags", 0)
        while True:
            result = below(sock, *args, **more)
            if not end.senders:  # It has been shut down.
                return result
            sender = end.senders[0]
            if not flags & socket.MSG_PEEK:
                end.senders.popleft()
            elif sender is None:
                end.senders.popleft()
                os.read(sock.fileno(), 1)
            if sender:
                return (*result[:-1], sender) if isinstance(result, tuple) else result
            if end.error:
                raise os_error(end.take_error())
