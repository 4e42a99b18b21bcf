"""Other people's programs, and the examples, on hosts."""

import asyncio
import contextlib
import gc
import http.server
import logging
import re
import socket
import ssl
import subprocess
import sys
import time
from pathlib import Path

import pytest

from examples import replicated_store
from examples.lease import Lease
from tests.testing.sim.hosting import (
    PORT,
    echo,
    forever,
    on,
    serve,
    start,
    taking,
)
from tfenv import Env, errors
from tfenv.testing import ScheduleFailure, explore, simulate

pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")


@pytest.fixture(scope="module")
def tls(tmp_path_factory):
    """A server's context for the name db, and the file of the authority that signed it."""
    authority = pytest.importorskip("trustme").CA()
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("db").configure_cert(context)
    authority.cert_pem.write_to_path(path := str(tmp_path_factory.mktemp("tls") / "ca.pem"))
    return context, path


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        time.sleep(int(self.path[1:]))
        self.send_response(200)
        self.send_header("Content-Length", "2")
        self.end_headers()
        self.wfile.write(socket.gethostname().encode())

    def log_message(self, *arguments):
        pass


def http_server(context):
    server = http.server.ThreadingHTTPServer(("", 443 if context else 80), Handler)
    if context:
        server.socket = context.wrap_socket(server.socket, server_side=True)
    server.serve_forever(poll_interval=60)


def asyncio_server(context):
    async def answer(reader, writer):
        with contextlib.suppress(EOFError, OSError):
            while True:
                await asyncio.sleep(int((await reader.readuntil(b"\r\n\r\n")).split()[1][1:]))
                writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\ndb")
        writer.close()
        with contextlib.suppress(OSError):
            await writer.wait_closed()

    async def main():
        server = await asyncio.start_server(answer, port=443 if context else 80, ssl=context)
        await server.serve_forever()

    asyncio.run(main())


def with_requests(authority):
    requests = pytest.importorskip("requests")
    session = requests.Session()
    return lambda url: session.get(url, timeout=30, verify=authority).text


def with_httpx(authority):
    httpx = pytest.importorskip("httpx")
    context = ssl.create_default_context(cafile=authority)

    async def get(url):
        async with httpx.AsyncClient(timeout=30, verify=context) as client:
            return (await client.get(url)).text

    return lambda url: asyncio.run(get(url))


def causes(error):
    """Return the text of an error, and of all that led to it."""
    parts = [error.__cause__ or error.__context__, *getattr(error, "exceptions", ())]
    return " ".join([repr(error), *(causes(part) for part in parts if part)])


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["http", "https"])
@pytest.mark.parametrize(
    ("server", "client"), [(http_server, with_requests), (asyncio_server, with_httpx)]
)
def test_a_web_server_and_its_client_under_each_fault(server, client, scheme, tls, caplog):
    get, context = client(tls[1]), tls[0] if scheme == "https" else None

    def fails(seconds, words, path=0):
        with taking(seconds), pytest.raises(Exception) as caught:
            on(web, get, f"{scheme}://db/{path}")
        assert re.search(words, causes(caught.value))

    def works(seconds, path=0):
        with taking(seconds):
            assert on(web, get, f"{scheme}://db/{path}") == "db"

    with simulate(now=time.time()) as env:
        db, web = env.add_host("db"), env.add_host("web")
        start(db, server, context)
        works(0)

        env.network.partition(["db"], ["web"])
        fails(30, "Timeout")
        env.schedule_after(10, env.network.heal)
        works(10)

        env.schedule_after(1, lambda: env.network.partition(["db"], ["web"]))
        env.schedule_after(20, env.network.heal)
        works(20, path=5)

        env.schedule_after(1, lambda: env.network.reset("db", "web"))
        # The `ssl` of Python 3.11 takes a reset for the end of the stream.
        fails(1, "ConnectionResetError" + "|Disconnected" * bool(context), path=3600)

        env.schedule_after(1, db.kill)
        fails(1, "[dD]isconnected", path=5)
        fails(0, "ConnectionRefusedError")

        start(db, server, context)
        env.schedule_after(1, db.power_cut)
        fails(30, "ReadTimeout", path=5)
        fails(30, "ConnectTimeout")
        start(db, server, context)
        works(0)
        db.kill()
    gc.collect()
    assert [record for record in caplog.records if record.levelno >= logging.WARNING] == []


def test_trio_between_hosts():
    trio = pytest.importorskip("trio")

    async def ask():
        async with await trio.open_tcp_stream("db", PORT) as stream:
            await stream.send_all(b"ping")
            return await stream.receive_some()

    with simulate() as env:
        start(env.add_host("db"), serve, echo)
        env.network.set_latency(1)
        with taking(4):
            assert on(env.add_host("web"), trio.run, ask) == b"ping"


# Other clients of S3


@pytest.mark.slow
def test_boto3_shares_the_buckets_and_meets_a_partition():
    boto3, config = pytest.importorskip("boto3"), pytest.importorskip("botocore.config")
    settings = config.Config(connect_timeout=7, read_timeout=7, retries={"total_max_attempts": 1})
    with simulate() as env:
        db, client = env.add_host("db"), boto3.Session().client("s3", config=settings)

        def put(data):
            client.put_object(Bucket="bucket", Key="f", Body=data)

        on(db, put, b"first")
        env.network.partition("db", "s3")
        with taking(7), pytest.raises(Exception, match=r"[tT]imeout|closed"):
            on(db, put, b"second")
        assert env.read_file("s3://bucket/f") == b"first"
        env.schedule_after(3, env.network.heal)
        on(db, put, b"third")
        assert env.read_file("s3://bucket/f") == b"third"


@pytest.mark.slow
def test_a_client_in_c_cannot_get_round_a_partition():
    store = pytest.importorskip("obstore.store")
    with pytest.raises(errors.UnimplementedError, match="requests in C"), simulate() as env:
        db, bucket = env.add_host("db"), store.S3Store("bucket", retry_config={"max_retries": 0})
        on(db, bucket.put, "f", b"first")
        env.network.partition("db", "s3")
        with contextlib.suppress(Exception):
            on(db, bucket.put, "f", b"second")
    assert env.read_file("s3://bucket/f") == b"first"


@pytest.mark.slow
def test_s3fs_outlasts_a_kill_and_cannot_get_round_a_partition():
    s3fs = pytest.importorskip("s3fs")

    def write():
        s3fs.S3FileSystem().pipe("bucket/f", b"x")

    with pytest.raises(errors.UnimplementedError, match="s3fs"), simulate() as env:
        db = env.add_host("db")
        on(db, write)
        db.kill()
        on(db, write)
        env.network.partition("db", "s3")
        on(db, write)
    assert env.read_file("s3://bucket/f") == b"x"


# A Raft cluster


def raft_history(seed):
    pysyncobj, names, nodes, history = sys.modules["pysyncobj"], ["a", "b", "c"], {}, []

    class Log(pysyncobj.SyncObj):
        def __init__(self, name):
            super().__init__(f"{name}:{PORT}", [f"{n}:{PORT}" for n in names if n != name])
            self.entries = []

        @pysyncobj.replicated_sync
        def add(self, entry):
            self.entries.append(entry)
            history.append((time.time(), socket.gethostname(), entry))

    def run_node(name):
        nodes[name] = Log(name)
        forever()

    def settle(*, without=None):
        """Return the leader of the others, once it has committed an entry."""
        time.sleep(8)
        [leader] = {nodes[name].getStatus()["leader"].host for name in names if name != without}
        assert leader != without
        on(hosts[leader], lambda: nodes[leader].add(len(nodes[leader].entries), timeout=5))
        return leader

    with simulate(seed) as env:
        hosts = {name: env.add_host(name) for name in names}
        env.network.set_latency(0.001, 0.005)
        for name in names:
            hosts[name].start_thread(run_node, name)
        first = settle()
        env.network.partition([first], [name for name in names if name != first])
        settle(without=first)
        assert nodes[first].entries == [0]
        env.network.heal()
        second = settle()
        hosts[second].kill()
        settle(without=second)
        hosts[second].start_thread(run_node, second)
        settle()
        time.sleep(1)
        assert [node.entries for node in nodes.values()] == [[0, 1, 2, 3, 4]] * 3
    return history


@pytest.mark.slow
def test_a_raft_cluster_survives_and_each_seed_has_one_history():
    pytest.importorskip("pysyncobj")
    histories = [raft_history(seed) for seed in (1, 2, 1)]
    assert histories[0] == histories[2] != histories[1]


# The examples


@pytest.mark.slow
def test_the_stores_lost_write_is_found_shown_and_replayed():
    with pytest.raises(ScheduleFailure) as caught:
        explore(replicated_store.first_version)
    in_order = [
        "an acknowledged write is in neither log",
        r'primary:serve +\S*replicated_store.py:\d+ +client.sendall\(b"ok',
        r"MainThread +\S*replicated_store.py:\d+ +primary.power_cut\(\) +<- primary loses power",
        "the file '/tmp/log' was never synced",
    ]
    assert re.search("(?s)" + ".*".join(in_order), str(caught.value))
    command = [sys.executable, Path(replicated_store.__file__), caught.value.token]
    replayed = subprocess.check_output(command, text=True)
    assert re.search("(?s)" + ".*".join(in_order), replayed)
    assert caught.value.token in replayed


@pytest.mark.slow
def test_the_mended_store_passes():
    assert explore(replicated_store.mended_version, runs=60).runs == 60


class WithoutCondition(Lease):
    def _replace(self, data, version):
        self.env.write_file(self.path, data)


def contest(env, trouble, kind=Lease):
    """Three candidates want the lease, and each notes the terms that it is given or keeps."""
    held = []

    def campaign():
        host = Env.default()
        lease = kind(host, "s3://bucket/leader", host.name)
        while True:
            with contextlib.suppress(errors.DeadlineExceededError):
                if (lease.term and lease.renew()) or lease.acquire():
                    held.append((lease.term, host))
            time.sleep(3)

    env.network.set_latency(0.01, 0.1)
    for name in ("a", "b", "c"):
        env.add_host(name).start_thread(campaign)
    time.sleep(4)
    _, leader = held[-1]
    trouble(env, leader)
    time.sleep(18)
    env.network.heal()
    time.sleep(4)
    holders = {*held}
    assert len(holders) == len(dict(holders)), f"two holders of one term: {holders}"
    assert {host for _, host in held} != {leader}


@pytest.mark.slow
@pytest.mark.parametrize(
    "trouble",
    [
        lambda env, leader: env.network.partition([leader], ["s3"]),
        lambda env, leader: env.network.partition(["s3"], [leader], one_way=True),
        lambda env, leader: leader.step_wall_clock(-3600),
    ],
    ids=["cut off", "hears no reply", "clock steps back"],
)
def test_the_lease_never_has_two_holders(trouble):
    explore(lambda env: contest(env, trouble), runs=12)
    with pytest.raises(ScheduleFailure, match="two holders"):
        explore(lambda env: contest(env, trouble, WithoutCondition), runs=100, preempt="sync")
