"""What TCP and UDP sockets see between hosts, under each fault."""

import asyncio
import contextlib
import errno
import random
import select
import socket
import struct
import threading
import time
from socket import gethostbyname

import pytest

from tests.testing.sim.hosting import (
    PORT,
    connect,
    echo,
    forever,
    on,
    read_all,
    serve,
    start,
    taking,
)
from tfenv.errors import UnimplementedError
from tfenv.testing import DeadlockError, simulate
from tfenv.testing._sim.core.waits import Waits


@pytest.fixture
def client(db, web):
    """A connection from web to an echo server on db."""
    start(db, serve, echo)
    sock = on(web, connect, "db")
    sock.sendall(b"hello")
    assert sock.recv(9) == b"hello"
    return sock


def udp(port=0):
    sock = socket.socket(type=socket.SOCK_DGRAM)
    sock.bind(("", port))
    return sock


def udp_echo():
    sock = udp(PORT)
    while True:
        sock.sendto(*sock.recvfrom(100))


# Names and addresses


def test_the_guard_of_these_tests_stops_a_lookup(no_real_resolver):
    with pytest.raises(RuntimeError, match="real resolver"), simulate():
        socket.getaddrinfo("localhost", 80)
    assert no_real_resolver.pop() == "localhost"


def test_names_resolve_without_the_resolver(db, web):
    assert db.address.startswith("127.")
    assert gethostbyname("db") == socket.gethostbyname("DB.") == db.address != web.address
    assert {each[4] for each in socket.getaddrinfo(b"db", "80")} == {(db.address, 80)}
    assert socket.gethostbyname_ex("db") == socket.gethostbyaddr(db.address)
    assert socket.getnameinfo((db.address, 80), socket.NI_NUMERICSERV) == ("db", "80")
    assert on(db, socket.gethostname) == on(db, socket.getfqdn) == "db"
    for call in (connect, gethostbyname, lambda name: udp().sendto(b"", (name, 1))):
        with pytest.raises(socket.gaierror, match="no host is named 'bd'; the hosts are db, web"):
            on(web, call, "bd")


def test_hosts_share_a_port_and_each_has_its_own_localhost(db, web):
    def tell(sock):
        with sock:
            sock.sendall(f"{sock.getsockname()} {sock.getpeername()[0]}".encode())

    def ask(name):
        with connect(name) as sock:
            assert sock.getpeername() == (gethostbyname(name), PORT)
            return read_all(sock).decode()

    start(db, serve, tell)
    assert on(web, ask, "db") == f"{db.address, PORT} {web.address}"
    with pytest.raises(ConnectionRefusedError):
        on(web, ask, "localhost")
    start(web, serve, tell)
    assert on(db, ask, "web") == f"{web.address, PORT} {db.address}"
    assert on(db, ask, "localhost") == f"{'127.0.0.1', PORT} 127.0.0.1"
    with pytest.raises(OSError, match="in use"):
        on(db, serve, tell)


def test_a_server_on_localhost_is_hidden_from_other_hosts(db, web):
    with on(db, socket.create_server, ("127.0.0.1", PORT)), pytest.raises(ConnectionRefusedError):
        on(web, connect, "db")


def test_a_host_reaches_a_server_of_the_tests_and_nothing_else(db):
    with socket.create_server(("127.0.0.1", 0)) as server:
        on(db, socket.create_connection, server.getsockname()).sendall(b"x")
        with server.accept()[0] as sock:
            assert sock.recv(1) == b"x"
    with pytest.raises(OSError, match="reach only each other"):
        on(db, lambda: socket.socket(socket.AF_INET6).connect(("::1", PORT)))
    with pytest.raises(OSError, match="started on 'db'"):
        socket.create_server(("db", PORT))


def test_options_are_kept_and_checked(client):
    client.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 7)
    assert client.getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE) == 7
    assert client.getsockopt(socket.SOL_SOCKET, socket.SO_DOMAIN) == socket.AF_INET
    with pytest.raises(OSError, match="Invalid argument"):
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, -1)
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", 30, 0))
    with taking(30), pytest.raises(BlockingIOError):
        client.recv(1)


# Kills and power cuts


def test_a_kill_ends_an_idle_connection_and_then_refuses(db, web, client):
    db.kill()
    assert client.recv(1) == b""
    client.sendall(b"this one is answered by a reset")
    with pytest.raises(BrokenPipeError):
        client.sendall(b"x")
    with pytest.raises(ConnectionRefusedError):
        on(web, connect, "db")
    start(db, serve, echo)
    on(web, connect, "db")


@pytest.mark.parametrize("call", ["recv", "send", "recv after shutdown"])
@pytest.mark.parametrize("is_accepted", [True, False])
def test_a_kill_resets_a_connection_with_unread_bytes(db, web, call, is_accepted):
    def neglect():
        with socket.create_server(("", PORT)) as server:
            _kept = is_accepted and server.accept()
            forever()

    start(db, neglect)
    sock = on(web, connect, "db")
    sock.sendall(b"unread")
    if "shutdown" in call:
        sock.shutdown(socket.SHUT_WR)
    db.wait_idle()
    db.kill()
    with pytest.raises(ConnectionResetError):
        sock.send(b"x") if call == "send" else sock.recv(1)
    assert sock.recv(1) == b""


def test_a_copy_of_a_socket_is_reset_too(sim_env, client):
    with client.dup() as copy:
        client.close()
        copy.sendall(b"x")
        assert copy.recv(1) == b"x"
        sim_env.network.reset("db", "web")
        with pytest.raises(ConnectionResetError):
            copy.recv(1)


def test_a_power_cut_is_silent_until_the_host_is_back(db, web, client):
    db.power_cut()
    client.settimeout(600)
    client.sendall(b"anyone?")
    with taking(600), pytest.raises(TimeoutError):
        client.recv(1)
    with taking(5), pytest.raises(TimeoutError):
        on(web, connect, "db", 5)
    start(db, forever)
    with taking(0), pytest.raises(ConnectionResetError):
        client.recv(1)
    with pytest.raises(ConnectionRefusedError):
        on(web, connect, "db")


def test_an_idle_peer_never_learns_of_a_power_cut():
    with pytest.raises(DeadlockError, match="web:recv") as caught, simulate() as env:
        db, web = env.add_host("db"), env.add_host("web")
        start(db, serve, echo)
        sock = on(web, connect, "db")
        db.power_cut()
        start(db, serve, echo)
        web.start_thread(sock.recv, 1).join()
    assert "at 0 s, db loses power" in caught.value.__notes__[0]


@pytest.mark.parametrize("is_back", [False, True])
def test_keepalive_finds_a_dead_peer(db, client, is_back):
    client.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in (("IDLE", 10), ("INTVL", 2), ("CNT", 3)):
        client.setsockopt(socket.IPPROTO_TCP, getattr(socket, f"TCP_KEEP{name}"), value)
    db.power_cut()
    if is_back:
        start(db, forever)
    seconds, number = (10, errno.ECONNRESET) if is_back else (16, errno.ETIMEDOUT)
    with taking(seconds), pytest.raises(OSError) as caught:
        client.recv(1)
    assert caught.value.errno == number


def test_a_user_timeout_ends_a_connection_whose_bytes_are_held(sim_env, client):
    client.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 3000)
    client.sendall(b"a")
    sim_env.advance(60)
    assert client.recv(1) == b"a"
    sim_env.network.partition("db", "web")
    client.sendall(b"b")
    with taking(3), pytest.raises(TimeoutError):
        client.recv(1)


def test_held_bytes_outlast_a_kill_of_their_sender_but_not_a_power_cut(sim_env, db, web):
    server = on(db, socket.create_server, ("", PORT))
    for fault in (web.kill, web.power_cut):
        sock = on(web, connect, "db")
        sim_env.network.partition(db, web)
        sock.sendall(b"last words")
        fault()
        sim_env.network.heal()
        with server.accept()[0] as peer:
            peer.settimeout(60)
            if fault == web.kill:
                assert read_all(peer) == b"last words"
            else:
                with pytest.raises(TimeoutError):
                    peer.recv(1)


# Partitions, latency and resets


def test_a_partition_holds_bytes_until_the_healing(sim_env, client):
    sim_env.network.partition(["db"], ["web"])
    client.settimeout(100)
    for word in (b"one ", b"two ", b"three"):
        client.sendall(word)
    client.shutdown(socket.SHUT_WR)
    with taking(100), pytest.raises(TimeoutError):
        client.recv(1)
    sim_env.schedule_after(7, sim_env.network.heal)
    with taking(7):
        assert read_all(client) == b"one two three"


def test_a_connect_across_a_partition(sim_env, web, client):
    sim_env.network.partition("web", "db")
    with taking(127), pytest.raises(TimeoutError):
        on(web, connect, "db")
    pending, refused = on(web, socket.socket), on(web, socket.socket)
    for sock, port in ((pending, PORT), (refused, PORT + 1)):
        sock.setblocking(False)
        assert on(web, sock.connect_ex, ("db", port)) == errno.EINPROGRESS
    assert select.select([pending], [pending, refused], [], 50) == ([], [], [])
    assert pending.connect_ex(("db", PORT)) == errno.EALREADY
    sim_env.network.heal()
    assert select.select([], [pending, refused], [], 0)[1] == [pending, refused]
    errors = [each.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR) for each in (pending, refused)]
    assert errors == [0, errno.ECONNREFUSED]


def test_a_refused_socket_can_try_again(db):
    with socket.socket() as sock:
        assert sock.connect_ex(("db", PORT)) == errno.ECONNREFUSED
        start(db, serve, echo)
        sock.connect(("db", PORT))
        sock.sendall(b"x")
        assert sock.recv(1) == b"x"


def test_a_one_way_partition(sim_env, db, web):
    server = on(db, socket.create_server, ("", PORT))
    near, far = on(web, connect, "db", 1), server.accept()[0]
    sim_env.network.partition("db", "web", one_way=True)
    near.sendall(b"there")
    far.sendall(b"back")
    assert far.recv(9) == b"there"
    with pytest.raises(TimeoutError):
        near.recv(9)
    sim_env.network.heal()
    assert near.recv(9) == b"back"
    far.close()


def test_latency_is_for_each_direction(sim_env, web, client):
    sim_env.network.set_latency(0.25)
    with taking(0.5):
        client.sendall(b"x")
        client.recv(1)
    with taking(0.5):
        on(web, connect, "db")


def test_a_range_of_latency_follows_the_seed_and_reorders_only_datagrams():
    def arrivals(seed):
        with simulate(seed) as env:
            start(env.add_host("db"), udp_echo)
            env.network.set_latency(0.1, 0.2)
            with socket.socket(type=socket.SOCK_DGRAM) as sock:
                for number in range(20):
                    sock.sendto(bytes([number]), ("db", PORT))
                began = time.time()
                return [(sock.recv(1)[0], time.time() - began) for _ in range(20)]

    first = arrivals(1)
    assert first == arrivals(1) != arrivals(2)
    assert sorted(first) != first
    assert all(0.2 <= seconds <= 0.4 for _, seconds in first)


def test_a_reset_ends_connections_and_allows_new_ones(sim_env, web, client):
    bystander = connect("db")
    sim_env.network.reset("db", "web")
    with pytest.raises(ConnectionResetError):
        client.recv(1)
    for sock in (bystander, on(web, connect, "db")):
        with sock:
            sock.sendall(b"x")
            assert sock.recv(1) == b"x"


@pytest.mark.parametrize("cause", ["slow reader", "partition"])
def test_a_writer_is_held_up_in_bounded_memory(sim_env, db, web, cause):
    data, sent = random.Random(0).randbytes(8 << 20), [0]

    def write():
        with sock:
            for offset in range(0, len(data), 1 << 14):
                sock.sendall(data[offset : offset + (1 << 14)])
                sent[0] = offset

    server = on(db, socket.create_server, ("", PORT))
    sock = on(web, connect, "db")
    if cause == "partition":
        sim_env.network.partition("db", "web")
    web.start_thread(write)
    sim_env.advance(3600)
    assert 0 < sent[0] < 1 << 20
    sim_env.network.heal()
    with server.accept()[0] as peer:
        assert read_all(peer) == data


@pytest.mark.parametrize("seed", range(4))
def test_any_faults_of_a_link_keep_a_stream_whole(seed):
    chance = random.Random(seed)
    pieces = [chance.randbytes(chance.choice([1, 100, 300_000])) for _ in range(30)]

    def write(sock):
        for piece in pieces:
            sock.sendall(piece)
            time.sleep(chance.random())
        sock.shutdown(socket.SHUT_WR)

    def trouble():
        env.network.heal()
        env.network.set_latency(0, chance.random())
        if chance.random() < 0.5:
            env.network.partition(*chance.sample(["db", "web"], 2), one_way=chance.random() < 0.5)

    with simulate(seed) as env:
        db, web = env.add_host("db"), env.add_host("web")
        start(db, serve, echo)
        sock = on(web, connect, "db")
        env.schedule_every(0.7, trouble)
        web.start_thread(write, sock)
        assert on(web, read_all, sock) == b"".join(pieces)


def test_a_message_polls_no_idle_host(sim_env, client, monkeypatch):
    for number in range(20):
        start(sim_env.add_host(f"idle-{number}"), serve, echo)
    polled, poll = [], Waits.poll
    monkeypatch.setattr(Waits, "poll", lambda w: (polled.extend(w.polled), poll(w)))
    client.sendall(b"x")
    assert client.recv(1) == b"x"
    assert polled
    assert [task for task in polled if task.host and task.host.name != "db"] == []


# UDP


def test_udp_under_each_fault(sim_env, db, web):
    start(db, udp_echo)
    sock = on(web, udp)
    sock.settimeout(3)
    for message in (b"", b"ping"):
        sock.sendto(message, ("db", PORT))
        assert (
            sock.recvfrom(9, socket.MSG_PEEK) == sock.recvfrom(9) == (message, (db.address, PORT))
        )
    sim_env.network.partition("db", "web")
    sock.sendto(b"lost", ("db", PORT))
    sim_env.network.heal()
    with pytest.raises(TimeoutError):
        sock.recv(9)
    db.kill()
    sock.sendto(b"only a connected socket is told", ("db", PORT))
    with pytest.raises(TimeoutError):
        sock.recv(9)
    sock.connect(("db", PORT))
    sock.send(b"refused")
    with pytest.raises(ConnectionRefusedError):
        sock.recv(9)
    db.power_cut()
    sock.send(b"lost")
    with pytest.raises(TimeoutError):
        sock.recv(9)
    start(db, udp_echo)
    sock.send(b"again")
    assert sock.recv(9) == b"again"
    with pytest.raises(OSError, match="too long"):
        sock.send(bytes(65_508))


def test_asyncio_datagrams_from_a_socket_that_is_watched_before_it_is_bound(db, web):
    async def ask():
        loop = asyncio.get_running_loop()
        answer = loop.create_future()

        class Asker(asyncio.DatagramProtocol):
            def datagram_received(self, *datagram):
                answer.set_result(datagram)

        transport, _ = await loop.create_datagram_endpoint(Asker, family=socket.AF_INET)
        with contextlib.closing(transport):
            transport.sendto(b"ping", (db.address, PORT))
            return await answer

    start(db, udp_echo)
    assert on(web, asyncio.run, ask()) == (b"ping", (db.address, PORT))


# Refusals


def share_a_port(db):
    on(db, lambda: [socket.create_server(("", PORT), reuse_port=True) for _ in range(2)])


def send_urgent_data(db):
    start(db, serve, echo)
    on(db, connect, "db").send(b"!", socket.MSG_OOB)


def serve_the_tests_socket(db):
    with socket.create_server(("127.0.0.1", 0)) as server:
        on(db, server.accept)


def use_trios_udp(db):
    trio = pytest.importorskip("trio")

    async def bind():
        with trio.socket.socket(type=socket.SOCK_DGRAM) as sock:
            await sock.bind(("0.0.0.0", PORT))

    on(db, trio.run, bind)


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (use_trios_udp, "trio's UDP"),
        (share_a_port, "SO_REUSEPORT"),
        (send_urgent_data, "MSG_OOB"),
        (serve_the_tests_socket, "make it on the host's thread"),
    ],
)
def test_a_refusal_fails_the_block_even_if_it_is_swallowed(body, words):
    with (
        pytest.raises(UnimplementedError, match=words),
        simulate() as env,
        contextlib.suppress(OSError),
    ):
        body(env.add_host("db"))


def test_an_older_thread_cannot_call_a_host():
    asked, done = threading.Event(), threading.Event()

    def call():
        asked.wait()
        with contextlib.suppress(UnimplementedError):
            connect("db")
        done.set()

    (thread := threading.Thread(target=call)).start()
    with pytest.raises(UnimplementedError, match="from outside the block"), simulate() as env:
        env.add_host("db")
        asked.set()
        done.wait()
    thread.join()
