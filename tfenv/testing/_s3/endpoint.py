"""A port on loopback, and the threads that answer there for whichever store it is given."""

from __future__ import annotations

import _socket
import contextlib
import functools
import http
import io
import itertools
import os
import socket
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from tfenv._fork import call_after_fork
from tfenv.errors import OpError
from tfenv.fs._log import logger
from tfenv.fs._objects.store import Link
from tfenv.testing import _endpoint_threads
from tfenv.testing._disk.backends import FakeBackends
from tfenv.testing._disk.store import FakeStore
from tfenv.testing._s3 import links, replies, routes, wire
from tfenv.testing._s3.replies import Refusal, Reply

# No bucket's name begins with an underscore, so these paths are free.
_ONE_STORE = "/_store/"
OTHER_CLOUD = "/_sealed"
SILENCE_SECONDS = 10.0
_DRAINING_SECONDS = 1.0
_JOINED_BYTES = 1 << 16
_BUFFER_BYTES = 1 << 16

_Socket = socket.socket  # A plugin that forbids sockets replaces this name.

_NOTHING_SERVED = (
    "No FakeEnv is served here now. This client was made while one was the default Env, or inside"
    " serve_s3(), and has outlived that block; make a new client. A fixture that needs the"
    " simulator's buckets must take sim_env"
)
_SEALED = (
    b'{"error": {"code": 403, "message": "A FakeEnv is the default Env, so GCS and Azure are out of'
    b' reach. Use gs:// or az:// through that Env or fsspec, or pass real_cloud=True"}}'
)


class Served(NamedTuple):
    """A fake's stores, and whom to tell of a request, and of an exception that is no S3 error."""

    backends: FakeBackends
    report: Callable[[BaseException], object]
    note_request: Callable[[], object]

    @property
    def store(self) -> FakeStore:
        return self.backends.store("s3")


class Endpoint:
    """Listens until the process ends, since clients keep an address from test to test."""

    def __init__(self) -> None:
        self.served: Served | None = None
        self.pid = os.getpid()
        self._stores = weakref.WeakValueDictionary[str, FakeStore]()
        self._numbers = weakref.WeakKeyDictionary[FakeStore, str]()
        self._serials = itertools.count(1)
        # The simulator would take a `socket.socket` for one of its own.
        listener = _socket.socket()
        listener.settimeout(None)
        listener.bind(("127.0.0.1", 0))
        listener.listen(socket.SOMAXCONN)
        self._sockets = {listener}
        _endpoint_threads.addresses.add(listener.getsockname())
        self.host = f"127.0.0.1:{listener.getsockname()[1]}"
        self.url = f"http://{self.host}"
        self._own_names = (self.host, self.host.replace("127.0.0.1", "localhost"))
        _endpoint_threads.start(functools.partial(self._accept, listener))
        call_after_fork(Endpoint._leave_to_parent, self)

    def signed_url(self, store: FakeStore, name: str, link: Link) -> str:
        """Return a link into a store of any scheme, which expires on that store's clock."""
        number = self._numbers.setdefault(store, str(next(self._serials)))
        self._stores[number] = store
        return links.signed(f"{self.url}{_ONE_STORE}{number}", store, name, link)

    def _leave_to_parent(self) -> None:
        while self._sockets:
            with contextlib.suppress(OSError):
                _socket.socket.close(self._sockets.pop())

    def _accept(self, listener: _socket.socket) -> None:
        while listener.fileno() >= 0:
            with contextlib.suppress(OSError, RuntimeError):  # Descriptors or threads ran out.
                descriptor, _ = listener._accept()  # type: ignore[attr-defined]
                _endpoint_threads.start(functools.partial(self._converse, descriptor))

    def _converse(self, descriptor: int) -> None:
        with (
            contextlib.suppress(OSError),
            _Socket(fileno=descriptor) as connection,
            io.BufferedReader(connection.makefile("rb", 0), _BUFFER_BYTES) as stream,
        ):
            self._sockets.add(connection)
            try:
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                while self._exchange(connection, stream):
                    pass
            finally:
                self._sockets.discard(connection)

    def _exchange(self, connection: socket.socket, stream: io.BufferedReader[Any]) -> bool:
        """Answer one request, and say whether another may follow."""
        connection.settimeout(None)
        if not stream.peek(1):
            return False
        connection.settimeout(SILENCE_SECONDS)
        method = ""
        try:
            head = wire.read_head(stream)
            method = head.method
            if head.headers.get("host", "").lower() not in self._own_names:
                raise Refusal("AccessDenied", f"This is {self.host}, and the Host is another")
            invite = functools.partial(connection.sendall, b"HTTP/1.1 100 Continue\r\n\r\n")
            request = wire.read_body(stream, head, invite)
        except TimeoutError:
            return _refuse(connection, method, Refusal("RequestTimeout", "The request stopped"))
        except Refusal as refusal:
            return _refuse(connection, method, refusal)
        if (reply := self._answer(request)) is None:
            return False
        connection.settimeout(None)  # A client may read a large object at its leisure.
        is_last = request.headers.get("connection", "").lower() == "close"
        _send(connection, method, reply, is_last=is_last)
        return not is_last

    def _answer(self, request: wire.Request) -> Reply | None:
        served, path = self.served, request.path[1:]
        store = served.store if served else None
        try:
            if request.path.startswith(OTHER_CLOUD):
                return Reply(403, {"Content-Type": "application/json"}, _SEALED)
            if request.path.startswith(_ONE_STORE):
                number, _, path = request.path.removeprefix(_ONE_STORE).partition("/")
                if store := self._stores.get(number):
                    links.check(self.url, store, request)
            if store is None:
                raise Refusal("AccessDenied", _NOTHING_SERVED)
            if served:
                served.note_request()
            return routes.answer(store, request, path)
        except Refusal as refusal:
            return refusal.reply()
        except OpError as error:
            nearest = replies.refusal_for(error)
            return nearest.reply() if nearest else None
        except BaseException as error:  # A delay runs the timers that fall due, and one may raise.
            logger.exception("The fake's S3 endpoint failed")
            if served:
                served.report(error)
            return Refusal("InternalError", repr(error)).reply()


def _send(connection: socket.socket, method: str, reply: Reply, *, is_last: bool) -> None:
    status, given, body = reply
    headers = {} if status in (204, 304) else {"Content-Length": str(len(body))}
    headers |= {**given, "Connection": "close"} if is_last else given
    lines = [
        f"HTTP/1.1 {status} {http.HTTPStatus(status).phrase}",
        *map(": ".join, headers.items()),
    ]
    head = "\r\n".join([*lines, "", ""]).encode("latin-1")
    if method == "HEAD":
        body = b""
    for piece in [head + body] if len(body) <= _JOINED_BYTES else [head, body]:
        connection.sendall(piece)


def _refuse(connection: socket.socket, method: str, refusal: Refusal) -> bool:
    """Answer a request that was not read to its end, after which no other can be found."""
    _send(connection, method, refusal.reply(), is_last=True)
    connection.shutdown(socket.SHUT_WR)
    # To close with bytes unread would reset the connection, and the reply could be lost.
    connection.settimeout(_DRAINING_SECONDS)
    for _ in range(wire.MOST_BODY_BYTES // _BUFFER_BYTES):
        if not connection.recv(_BUFFER_BYTES):
            break
    return False
