"""Hosts: a minute of a Raft cluster, and the cost of a message among ten times the hosts."""

import socket
import statistics
import threading
import time

from pysyncobj import SyncObj

from benchmarks.bench_simulator import pinned
from benchmarks.harness import Row, median_ratio, seconds, show_seconds
from tfenv.testing import simulate
from tfenv.testing._sim.core import real

PORT = 7000
MESSAGES = 2000
ROUNDS = 5


def raft_minute():
    names, nodes = ["a", "b", "c"], []

    def run_node(name):
        nodes.append(SyncObj(f"{name}:{PORT}", [f"{n}:{PORT}" for n in names if n != name]))
        threading.Event().wait()

    with simulate() as env:
        for name in names:
            env.add_host(name).start_thread(run_node, name)
        env.network.set_latency(0.001, 0.005)
        time.sleep(60)
        assert len({node.getStatus()["leader"].id for node in nodes}) == 1


def seconds_of_a_message(count):
    """Pass a byte around a ring of hosts, with latency. Setting the ring up is not timed."""
    done, passed = threading.Event(), [0]

    def relay(number):
        with socket.create_server(("", PORT)) as server:
            time.sleep(1)
            onward = socket.create_connection((f"host-{(number + 1) % count}", PORT))
            inward, _ = server.accept()
        with inward, onward:
            if number == 0:
                time.sleep(2)
                onward.sendall(b"x")
            while passed[0] < MESSAGES:
                onward.sendall(inward.recv(1))
                passed[0] += 1
            done.set()

    with simulate() as env:
        for number in range(count):
            env.add_host(f"host-{number}").start_thread(relay, number)
        env.network.set_latency(0.001, 0.005)
        time.sleep(2)
        start = real.time.perf_counter()
        done.wait()
        return (real.time.perf_counter() - start) / MESSAGES


def rows():
    taken = statistics.median(seconds(pinned(raft_minute)) for _ in range(ROUNDS))
    yield Row("hosts: a virtual minute of three pysyncobj nodes", taken, "s", at_most=3)
    measure = pinned(seconds_of_a_message)
    many, few = zip(*((measure(50), measure(5)) for _ in range(ROUNDS)), strict=True)
    detail = " against ".join(show_seconds(statistics.median(side)) for side in (many, few))
    yield Row("hosts: a message among 50 hosts", median_ratio(many, few), "x among 5", detail, 2)
