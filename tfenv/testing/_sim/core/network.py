"""Which sockets have both ends inside the block. They are real sockets, known by their inodes."""

import _socket
import contextlib
import ipaddress
import os
import socket
from typing import Any

_INTERNET = (socket.AF_INET, socket.AF_INET6)


class Network:
    def __init__(self) -> None:
        self._inodes: set[tuple[int, int]] = set()
        self._pipes: set[tuple[int, int] | None] = set()
        self._hosts: dict[object, set[str]] = {}  # These are bound at each port or path.
        self._unaccepted: dict[object, int] = {}
        self.unanswered: set[int] = set()  # These lead outside, and were last used to send.
        self.has_sent_out = False
        self._listeners: set[tuple[int, int] | None] = set()
        # Each `poll` and `epoll` object is kept, under its id, with the descriptors in it.
        self.watched: dict[int, tuple[object, set[int]]] = {}

    def has(self, descriptor: int) -> bool:
        return bool(self._inodes) and _inode(descriptor) in self._inodes

    def is_inside(self, descriptor: int) -> bool | None:
        """Do as `has`, but return None for what is neither inside nor a way out.

        That is a closed descriptor, which is in no `epoll`, or a pipe that was made in the block.
        """
        inode = _inode(descriptor)
        return None if inode is None or inode in self._pipes else inode in self._inodes

    def may_be_called_back(self, descriptor: int) -> bool:
        """Tell whether this is a listener, whose address the block may have sent out."""
        return self.has_sent_out and _inode(descriptor) in self._listeners

    def add_pipe(self, descriptor: int) -> None:
        self._pipes.add(_inode(descriptor))

    def add(self, sock: _socket.socket) -> None:
        if inode := _inode(sock.fileno()):
            self._inodes.add(inode)
        if sock.family in _INTERNET and sock.type == socket.SOCK_STREAM:
            # The kernel would otherwise hold small writes back, for a time that is real.
            with contextlib.suppress(OSError):
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def serves(self, sock: _socket.socket) -> None:
        """Take in a listener, or a datagram socket that has an address."""
        self.add(sock)
        self._listeners.add(_inode(sock.fileno()))
        address = sock.getsockname()
        hosts = self._hosts.setdefault(_key(sock, address), set())
        hosts.add(address[0] if sock.family in _INTERNET else "")

    def aims(self, sock: _socket.socket, address: Any) -> bool:
        """Count a socket as inside or outside by the address that it connects or sends to."""
        if is_inside := self.is_served(sock, address):
            self.add(sock)
        elif inode := _inode(sock.fileno()):
            self._inodes.discard(inode)
        return is_inside

    def connected(self, client: _socket.socket, address: Any) -> None:
        if client.type == socket.SOCK_DGRAM:
            self.serves(client)
        else:
            connection = _key(client, address), _port(client, client.getsockname())
            self._unaccepted[connection] = self._unaccepted.get(connection, 0) + 1

    def accepted(self, listener: _socket.socket, sock: _socket.socket, peer: Any) -> None:
        connection = _key(listener, listener.getsockname()), _port(sock, peer)
        if self._unaccepted.get(connection):
            self._unaccepted[connection] -= 1
            self.add(sock)

    def is_served(self, sock: _socket.socket, address: Any) -> bool:
        try:
            hosts = self._hosts.get(_key(sock, address))
        except (TypeError, IndexError):  # The real call will refuse this address.
            return False
        if hosts is None or sock.family not in _INTERNET:
            return hosts is not None
        host = os.fsdecode(address[0])
        with contextlib.suppress(ValueError):
            ip = ipaddress.ip_address(host)
            return ip.is_loopback or ip.is_unspecified or host in hosts
        return host in ("", "localhost", socket.gethostname())


def _inode(descriptor: int) -> tuple[int, int] | None:
    try:
        status = os.fstat(descriptor)
    except OSError as error:
        if error.errno is None:  # A signal handler's TimeoutError must get out.
            raise
        return None
    return status.st_dev, status.st_ino


def _port(sock: _socket.socket, address: Any) -> int | None:
    return address[1] if sock.family in _INTERNET else None


def _key(sock: _socket.socket, address: Any) -> object:
    return sock.type, address[1] if sock.family in _INTERNET else os.fsencode(address)
