"""Small programs for the tests of hosts, and a guard against the real resolver."""

import contextlib
import ipaddress
import socket
import sys
import threading
import time

import pytest

PORT = 7000
_watching = []


def _refuse_names(event, arguments):
    """Each function of the resolver, and each socket call, tells this hook before it acts."""
    if not (_watching and event.startswith("socket.")):
        return
    if event in ("socket.bind", "socket.connect", "socket.sendto", "socket.sendmsg"):
        name = arguments[1][0] if isinstance(arguments[1], tuple) else None
    elif event in ("socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr"):
        name = arguments[0]
    else:
        return
    with contextlib.suppress(ValueError):
        if name is None or (event != "socket.gethostbyaddr" and ipaddress.ip_address(name)):
            return
    _watching.append(name)
    raise RuntimeError(f"{name!r} was on its way to the real resolver")


sys.addaudithook(_refuse_names)


@pytest.fixture(autouse=True)
def no_real_resolver(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    _watching[:] = [None]
    yield _watching
    asked, _watching[:] = _watching[1:], []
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
