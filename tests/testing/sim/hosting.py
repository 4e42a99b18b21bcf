"""Small programs for the tests of hosts."""

import contextlib
import socket
import threading
import time

import pytest

PORT = 7000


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
