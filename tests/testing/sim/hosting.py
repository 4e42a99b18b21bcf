"""Small programs for the tests of hosts, and a guard against the real resolver."""

import contextlib
import re
import socket
import threading
import time
from operator import itemgetter

import pytest

from tfenv.testing._sim.core import real

PORT = 7000


@pytest.fixture(autouse=True)
def no_real_resolver(monkeypatch):
    """Stop any name on its way from a stand-in to the C function that would look it up."""
    asked = []

    def guard(function, name_among, *, takes_numbers=True):
        def guarded(*arguments):
            name = name_among(arguments)
            if takes_numbers and re.fullmatch(r"[\d.]*|.*:.*", name or ""):
                return function(*arguments)
            asked.append(name)
            raise RuntimeError(f"{name!r} was on its way to the real resolver")

        return guarded

    def in_address(arguments):
        return arguments[-1][0] if isinstance(arguments[-1], tuple) else None

    for name in ("getaddrinfo", "gethostbyaddr", "gethostbyname", "gethostbyname_ex"):
        guarded = guard(real.RESOLVER[name], itemgetter(0), takes_numbers=name != "gethostbyaddr")
        monkeypatch.setitem(real.RESOLVER, name, guarded)
    for name in ("bind", "connect", "connect_ex", "sendto"):
        monkeypatch.setattr(real.Socket, name, guard(getattr(real.Socket, name), in_address))
    monkeypatch.setenv("no_proxy", "*")
    yield asked
    assert asked == []


def on(host, function, *arguments):
    return host.start_thread(function, *arguments).join()


def start(host, function, *arguments):
    thread = host.start_thread(function, *arguments)
    host.wait_idle()
    return thread


def forever():
    threading.Event().wait()


def serve(handle, port=PORT):
    with socket.create_server(("", port)) as server:
        while True:
            threading.Thread(target=handle, args=[server.accept()[0]]).start()


def echo(sock):
    with sock, contextlib.suppress(ConnectionError):
        while data := sock.recv(1 << 16):
            sock.sendall(data)


def connect(name, timeout=None):
    return socket.create_connection((name, PORT), timeout)


def read_all(sock):
    return b"".join(iter(lambda: sock.recv(1 << 16), b""))


@contextlib.contextmanager
def taking(seconds):
    began = time.monotonic()
    yield
    assert time.monotonic() - began == pytest.approx(seconds, abs=1e-3)
