"""Clients and servers that share a block, and those that do not."""

import asyncio
import contextlib
import http.server
import os
import select
import selectors
import socket
import ssl
import struct
import subprocess
import sys
import threading
import time

import anyio
import pytest
import requests
import trio
import trustme

from tests.testing.sim import races
from tests.testing.sim.failures import failure_of, replayed
from tfenv.testing import DeadlockError, explore, simulate


class Handler(http.server.BaseHTTPRequestHandler):
    """Waits for as many seconds as the path says, and sends the request's body back."""

    protocol_version = "HTTP/1.1"

    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        time.sleep(float(self.path[1:]))
        with contextlib.suppress(OSError):
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def serving(tls=None):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        thread = threading.Thread(target=server.serve_forever)
        thread.start()
        try:
            yield f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
            thread.join()


def post(url, data=b"", **options):
    with requests.Session() as session:
        session.trust_env = False
        return session.post(url, data, **options).content


@pytest.mark.slow
@pytest.mark.parametrize("size", [5, 20 << 20])
def test_requests_talks_to_http_server(size):
    data = os.urandom(size)
    with simulate(), serving() as url:
        start = time.monotonic()
        assert post(f"{url}/300", data, timeout=600) == data
        assert time.monotonic() - start == 300


@pytest.mark.slow
def test_a_ten_minute_timeout_passes():
    with simulate(), serving() as url:
        start = time.monotonic()
        with pytest.raises(requests.ReadTimeout):
            post(f"{url}/3600", timeout=600)
        assert time.monotonic() - start == 600


@pytest.mark.slow
def test_over_tls(tmp_path):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(trusted := str(tmp_path / "ca.pem"))
    data = os.urandom(4 << 20)
    with simulate(now=time.time()), serving(context) as url:
        assert post(f"{url}/60", data, verify=trusted, timeout=61) == data
        with pytest.raises(requests.ReadTimeout):
            post(f"{url}/60", verify=trusted, timeout=59)


@pytest.mark.slow
def test_clients_and_a_server_under_many_schedules():
    def body(env):
        with serving() as url:
            start = time.monotonic()
            clients = [env.start_thread(post, f"{url}/5", b"%d" % n) for n in range(3)]
            assert [client.join() for client in clients] == [b"0", b"1", b"2"]
            assert time.monotonic() - start == 5

    explore(body, runs=25)


@pytest.mark.slow
def test_an_asyncio_server_with_a_threaded_client():
    async def shout(reader, writer):
        line = await reader.readline()
        await asyncio.sleep(120)
        writer.write(line.upper())
        writer.close()

    def ask(address):
        with socket.create_connection(address, timeout=600) as sock:
            sock.sendall(b"hello\n")
            return sock.recv(100)

    async def main():
        async with await asyncio.start_server(shout, "127.0.0.1", 0) as server:
            start = time.monotonic()
            assert await asyncio.to_thread(ask, server.sockets[0].getsockname()) == b"HELLO\n"
            assert time.monotonic() - start == pytest.approx(120)

    explore(lambda env: asyncio.run(main()), runs=25)


@pytest.mark.slow
def test_trio():
    async def main():
        ours, theirs = map(trio.SocketStream, trio.socket.socketpair())

        async def send_later():
            await trio.sleep(3600)
            await theirs.send_all(b"late")

        async with ours, theirs, trio.open_nursery() as nursery:
            nursery.start_soon(send_later)
            with trio.move_on_after(600) as timeout:
                await ours.receive_some()
            assert timeout.cancelled_caught
            return await ours.receive_some()

    with simulate():
        start = time.monotonic()
        assert trio.run(main) == b"late"
        assert time.monotonic() - start == pytest.approx(3600, abs=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_worker_threads_of_anyio_in_one_block_after_another(backend):
    async def main():
        await anyio.to_thread.run_sync(time.sleep, 3600)

    for _ in range(2):
        with simulate():
            start = time.monotonic()
            anyio.run(main, backend=backend)
            assert time.monotonic() - start == pytest.approx(3600, abs=0.01)


@pytest.mark.slow
def test_the_order_of_trios_tasks_is_explored_and_replays():
    async def main():
        order = []

        async def note(number):
            order.append(number)

        async with trio.open_nursery() as nursery:
            for number in range(3):
                nursery.start_soon(note, number)
        assert order != [1, 2, 0]

    def body(env):
        trio.run(main)

    token = failure_of(body).token
    assert {replayed(body, token).token for _ in range(5)} == {token}


@pytest.mark.slow
def test_a_server_from_before_the_block_still_answers():
    with serving() as url, simulate():
        start = time.monotonic()
        assert post(f"{url}/0.2", b"outside", timeout=60) == b"outside"
        assert 0.1 < time.monotonic() - start < 60


@pytest.mark.slow
def test_a_server_in_the_block_answers_a_child_process():
    code = "import sys, urllib.request as u; print(u.build_opener(u.ProxyHandler({}))"
    code += ".open(sys.argv[1], b'child').read().decode())"
    with (
        simulate(stuck_after=60),
        serving() as url,
        subprocess.Popen([sys.executable, "-c", code, f"{url}/0"], stdout=subprocess.PIPE) as child,
    ):
        while child.poll() is None:
            time.sleep(0.01)
        assert child.stdout.read() == b"child\n"


SELECTORS = ["SelectSelector", "PollSelector", "EpollSelector"]


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in SELECTORS if hasattr(selectors, name)])
def test_a_selector_waits_in_virtual_time(name):
    with simulate(), getattr(selectors, name)() as selector:
        ours, theirs = socket.socketpair()
        with ours, theirs:
            selector.register(ours, selectors.EVENT_READ)
            start = time.monotonic()
            threading.Timer(900, theirs.send, [b"x"]).start()
            assert selector.select(600) == []
            assert time.monotonic() - start == pytest.approx(600)
            assert [key.fileobj for key, _ in selector.select()] == [ours]
            assert time.monotonic() - start == pytest.approx(900)


@pytest.mark.slow
def test_a_select_that_also_watches_the_outside_hears_it():
    pipe, writer = os.pipe()
    outsider = threading.Timer(0.3, os.write, [writer, b"x"])
    outsider.start()
    with simulate(stuck_after=60):
        ours, theirs = socket.socketpair()
        with ours, theirs:
            assert select.select([ours, pipe], [], [], 600) == ([pipe], [], [])
    outsider.join()
    os.close(pipe)
    os.close(writer)


@pytest.mark.slow
def test_datagrams():
    with (
        simulate() as env,
        socket.socket(type=socket.SOCK_DGRAM) as server,
        socket.socket(type=socket.SOCK_DGRAM) as client,
    ):
        server.bind(("127.0.0.1", 0))
        with env.start_thread(lambda: server.sendto(*server.recvfrom(100))):
            client.settimeout(600)
            client.sendto(b"ping", server.getsockname())
            assert client.recv(100) == b"ping"
        with pytest.raises(TimeoutError):
            client.recv(100)


@pytest.mark.slow
def test_a_unix_socket_with_more_clients_than_its_backlog(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def ask():
        with socket.socket(socket.AF_UNIX) as sock:
            sock.connect("s")
            return sock.recv(10)

    with simulate() as env, socket.socket(socket.AF_UNIX) as listener:
        listener.bind("s")
        listener.listen(1)
        clients = [env.start_thread(ask) for _ in range(20)]
        time.sleep(60)
        for _ in clients:
            with listener.accept()[0] as connection:
                connection.sendall(b"hi")
        assert [client.join() for client in clients] == [b"hi"] * 20


@pytest.mark.slow
def test_two_ends_that_both_read_are_a_deadlock():
    def body(env):
        ours, theirs = socket.socketpair()
        with ours, theirs:
            races.run_all(ann=lambda: ours.recv(1), bob=lambda: theirs.recv(1))

    with pytest.raises(DeadlockError, match="'ann' waits for a socket"):
        with simulate(stuck_after=0.5) as env:
            body(env)
        pytest.fail("the block must raise")


@pytest.mark.slow
def test_sockets_from_a_block_are_ordinary_afterwards():
    with simulate():
        ours, theirs = socket.socketpair()
        ours.settimeout(0.01)
        theirs.sendall(b"x")
    with ours, theirs:
        assert (ours.gettimeout(), theirs.gettimeout(), ours.recv(1)) == (0.01, None, b"x")
        with pytest.raises(TimeoutError):
            ours.recv(1)


@pytest.fixture
def no_real_waits(monkeypatch):
    from tfenv.testing._sim.core.outside import Outside

    monkeypatch.setattr(Outside, "_pause", lambda *_: pytest.fail("real time was spent"))


@pytest.mark.slow
def test_an_idle_connection_to_a_trio_server_takes_no_real_time(no_real_waits):
    async def main():
        [listener] = await trio.open_tcp_listeners(0, host="127.0.0.1")
        client = await trio.open_tcp_stream(*listener.socket.getsockname())
        async with listener, client, await listener.accept() as served:
            with trio.move_on_after(600) as scope:
                await served.receive_some()
        return scope.cancelled_caught

    with simulate():
        assert trio.run(main)


@pytest.mark.slow
def test_a_pipe_that_wakes_a_server_is_no_way_out_of_the_block(no_real_waits):
    with simulate(), socket.create_server(("127.0.0.1", 0)) as listener:
        pipe, writer = os.pipe()
        threading.Timer(600, os.write, [writer, b"x"]).start()
        assert select.select([listener, pipe], [], [], 3600) == ([pipe], [], [])
    os.close(pipe)
    os.close(writer)


@pytest.mark.slow
def test_a_timeout_that_was_set_in_the_kernel_is_virtual():
    with simulate():
        ours, theirs = socket.socketpair()
        ours.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", 600, 0))
        start = time.monotonic()
        with ours, theirs, pytest.raises(BlockingIOError):
            ours.recv(1)
        assert time.monotonic() - start == pytest.approx(600)
