"""A TCP relay on loopback that loses connections, for protocols that `Proxy` cannot read."""

import contextlib
import select
import socket
import socketserver
import threading


class Link(socketserver.BaseRequestHandler):
    def handle(self):
        client, relay = self.request, self.server
        self.is_forgotten = self.is_dead = False
        relay.links.append(self)
        with contextlib.suppress(OSError), socket.create_connection(relay.target) as server:
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while True:
                source = select.select([client, server], [], [])[0][0]
                data = source.recv(1 << 16)
                if not data or self.is_forgotten or (source is server and relay.loses_reply()):
                    return
                if not self.is_dead:
                    (server if source is client else client).sendall(data)


class Relay(socketserver.ThreadingTCPServer):
    """Passes connections on to a port. `links` has an item for each that was made."""

    daemon_threads = True

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), Link)
        self.target, self.port = ("127.0.0.1", port), self.server_address[1]
        self.links = []
        self.lost_replies = 0
        self._condition = None

    def hang_up(self):
        for link in self.links:
            with contextlib.suppress(OSError):
                link.request.shutdown(socket.SHUT_RDWR)

    def forget(self):
        """Do as a router does with idle connections: the client learns of it when it next sends."""
        for link in self.links:
            link.is_forgotten = True

    def lose_reply_once(self, condition):
        """Hang up in place of the first reply that comes while `condition()` holds."""
        self._condition = condition

    def loses_reply(self):
        if not (self._condition and self._condition()):
            return False
        self._condition = None
        self.lost_replies += 1
        return True

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.shutdown()
        self.hang_up()
        self.server_close()
