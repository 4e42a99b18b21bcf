"""What a host has to itself, and what a kill and a power cut do to that."""

import asyncio
import contextlib
import datetime
import errno
import gc
import os
import queue
import selectors
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.testing.sim.hosting import (
    PORT,
    connect,
    echo,
    forever,
    on,
    serve,
    start,
    taking,
)
from tfenv import Env, errors, gfile
from tfenv.testing import FakeEnv, ScheduleFailure, explore, simulate

pytestmark = pytest.mark.filterwarnings("error")


def test_a_host_is_the_default_env_of_all_that_it_starts(sim_env, db):
    def in_an_executor():
        with ThreadPoolExecutor() as pool:
            return pool.submit(Env.default).result()

    fired = []
    db.schedule_after(1, lambda: fired.append(Env.default()))
    on(db, sim_env.schedule_after, 2, lambda: fired.append(Env.default()))
    sim_env.advance(2)
    assert fired == [db, sim_env]
    assert on(db, in_an_executor) is db.new_thread_pool().submit(Env.default).result() is db
    assert Env.default() is sim_env


def test_a_host_has_its_own_wall_clock(sim_env, db, web):
    def readings():
        now = datetime.datetime.now(datetime.UTC).timestamp()
        return {
            time.time(),
            now,
            time.clock_gettime(time.CLOCK_REALTIME),
            Env.default().now_seconds(),
        }

    began = time.time()
    db.step_wall_clock(3600)
    sim_env.advance(5)
    db.power_cut()
    assert on(db, readings) == {began + 3605}
    assert on(web, readings) == readings() == {began + 5}
    assert on(db, time.monotonic) == time.monotonic()


def test_disks_are_apart_and_stores_are_shared(sim_env, db, web):
    def write(path):
        with gfile.GFile(path, "w") as file:
            file.write("x")

    for path in ("/tmp/f", "memory://f", "s3://b/f", "gs://b/f", "sftp://server/f"):
        on(db, write, path)
        is_shared = not path.startswith(("/", "memory"))
        assert web.file_exists(path) == sim_env.file_exists(path) == is_shared
    db.kill()
    assert (db.file_exists("/tmp/f"), db.file_exists("memory://f")) == (True, False)
    db.power_cut()
    assert db.read_file("s3://b/f") == b"x"


def test_a_hosts_faults_are_its_own_and_the_blocks_reach_the_stores(sim_env, db, web):
    db.faults.add("open", error=errno.EACCES)
    db.power_cut()
    for path in ("/tmp/f", "s3://b/f"):
        web.write_file(path, b"x")
        with pytest.raises(PermissionError):
            db.write_file(path, b"x")
    sim_env.faults.add("open", error=errno.EACCES)
    web.read_file("/tmp/f")
    with pytest.raises(PermissionError):
        web.read_file("s3://b/f")


@pytest.mark.parametrize("scheme", ["s3", "gs", "az"])
def test_a_host_that_is_cut_off_from_a_store(sim_env, db, web, scheme):
    path = f"{scheme}://b/f"
    sim_env.network.partition("db", scheme)
    web.write_file(path, b"web")
    for call in (lambda: db.read_file(path), lambda: on(db, sim_env.read_file, path)):
        with taking(60), pytest.raises(errors.DeadlineExceededError, match=f"db to {scheme}"):
            call()
    sim_env.schedule_after(9, sim_env.network.heal)
    with taking(9):
        assert db.read_file(path) == b"web"
    sim_env.network.set_latency(1)
    with taking(2):
        db.read_file(path)


def test_a_request_to_a_store_can_be_cancelled_during_a_partition(sim_env, db):
    async def read():
        await asyncio.wait_for(db.aio.read_file("s3://b/f"), 5)

    sim_env.network.partition("db", "s3")
    with taking(5), pytest.raises(TimeoutError):
        on(db, asyncio.run, read())


# Kills


def stubborn(wait, ran):
    @contextlib.contextmanager
    def managed():
        try:
            yield
        finally:
            ran.append("a generator's finally")

    class Dropped:
        def __del__(self):
            ran.append("__del__")

    def work():
        _dropped = Dropped()
        try:
            with managed(), contextlib.suppress(BaseException):
                wait()
            ran.append("the next line")
        except BaseException:
            ran.append("except")
        finally:
            ran.append("finally")

    return work


async def waiting_tasks(ran):
    async def wait():
        try:
            await asyncio.to_thread(forever)
        finally:
            ran.append("a task's finally")

    await asyncio.gather(wait(), wait())


@pytest.mark.parametrize("fault", ["kill", "power_cut"])
def test_killed_threads_never_run_again_and_leave_in_silence(fault, capfd, caplog):
    ran, before = [], threading.enumerate()

    async def block_the_loop():
        try:
            time.sleep(10)
        finally:
            ran.append("a running task's finally")

    with simulate() as env:
        db = env.add_host("db")
        waits = [forever, lambda: time.sleep(10), queue.SimpleQueue().get, lambda: serve(echo)]
        waits += [lambda: asyncio.run(waiting_tasks(ran)), lambda: asyncio.run(block_the_loop())]
        threads = [start(db, stubborn(wait, ran)) for wait in waits]
        getattr(db, fault)()
        for thread in threads:
            assert not thread.is_alive()
            with pytest.raises(errors.AbortedError, match="killed"):
                thread.join()
        env.advance(60)
    del threads, thread, waits
    gc.collect()
    assert (ran, threading.enumerate()) == ([], before)
    assert (capfd.readouterr(), caplog.text) == (("", ""), "")


@pytest.mark.slow
@pytest.mark.parametrize("preempt", ["sync", "lines", "opcodes"])
def test_a_kill_at_any_point_stops_a_thread_there(preempt):
    points = set()

    def body(env):
        db, done, lock = env.add_host("db"), [], threading.Lock()

        def work():
            try:
                for number in range(3):
                    with lock:
                        done.append(number)
                    db.write_file("/tmp/f", b"x", atomic=True)
                forever()
            finally:
                done.append("finally")

        db.start_thread(work)
        time.sleep(0)
        db.kill()
        then = done[:]
        with lock:
            db.write_file("/tmp/f", b"y")
        on(db, time.sleep, 1)
        assert done == then == [0, 1, 2][: len(done)]
        points.add(len(done))

    explore(body, preempt=preempt, runs=30)
    assert len(points) > 1


@pytest.mark.parametrize("has_failed", [False, True])
def test_a_killed_task_is_no_failure_but_a_kill_hides_none(has_failed):
    async def work():
        assert not has_failed, "before the kill"
        time.sleep(60)

    async def main():
        task = asyncio.create_task(work())
        await asyncio.sleep(60)
        await task

    def body(env):
        db = env.add_host("db")
        start(db, lambda: asyncio.run(main()))
        db.kill()

    if has_failed:
        with pytest.raises(ScheduleFailure, match="before the kill"):
            explore(body, runs=4)
    else:
        assert explore(body, runs=4).runs == 4


def test_a_thread_can_kill_its_own_host(sim_env, db):
    ran = []
    db.start_thread(stubborn(forever, ran))
    start(db, stubborn(db.kill, ran))
    assert ran == []
    assert on(db, Env.default) is db


def test_timers_and_pools_stop(sim_env, db):
    ran = []
    db.schedule_every(1, lambda: ran.append("timer"))
    on(db, lambda: threading.Timer(3, ran.append, ["threading"]).start())
    on(db, lambda: Env().schedule_after(3, lambda: ran.append("a real Env's")))
    pool = db.new_thread_pool(1)
    pool.submit(time.sleep, 3)
    pool.submit(ran.append, "queued")
    sim_env.advance(2)
    db.kill()
    db.schedule_after(1, lambda: ran.append("new"))
    sim_env.advance(60)
    assert ran == ["timer", "timer", "new"]
    with pytest.raises(errors.FailedPreconditionError, match="shut down"):
        pool.submit(print)


def test_a_kill_releases_files_and_locks_and_loses_buffers(sim_env, db, caplog):
    db.mount("/data", capacity=100)
    kept = []

    def work():
        with db.lock_file("/data/lock"), db.open("/data/log", "wb") as log:
            log.write(b"flushed")
            log.flush()
            log.write(b" and buffered")
            kept.extend([db.open("s3://b/f", "wb"), db.open("/data/new", "wb", atomic=True)])
            kept[0].write(b"unpublished")
            db.write_file("/data/deleted", bytes(80))
            kept.append(db.new_random_access_file("/data/deleted"))
            db.delete_file("/data/deleted")
            forever()

    start(db, work)
    db.kill()
    names = db.get_children("/data")
    with db.lock_file("/data/lock", timeout=0):
        db.write_file("/data/room", bytes(80))
        kept.clear()
        gc.collect()
    assert db.read_file("/data/log") == b"flushed"
    assert sorted(db.get_children("/data")) == sorted([*names, "room"])
    assert not db.file_exists("s3://b/f")
    assert caplog.text == ""


def test_the_tests_own_handle_on_a_killed_host_says_so(db):
    file = db.new_writable_file("/tmp/f")
    db.kill()
    file.append(b"x")
    with pytest.raises(errors.AbortedError, match="'db' has been killed"):
        file.close()


@pytest.mark.parametrize("kind", [queue.Queue, queue.SimpleQueue])
@pytest.mark.parametrize("is_woken", [False, True])
def test_a_killed_thread_takes_no_wake_up_from_the_living(kind, is_woken):
    def body(env):
        db, web, items = env.add_host("db"), env.add_host("web"), kind()
        start(db, items.get)
        survivor = start(web, items.get)
        if is_woken:
            items.put("item")
        db.kill()
        if not is_woken:
            items.put("item")
        assert survivor.join() == "item"

    explore(body, runs=1)  # The first run preempts nobody.


def test_env_aio_works_after_a_kill_in_the_middle_of_a_call(db):
    async def stat():
        return await db.aio.file_exists("/tmp")

    for _ in range(5):
        slow = db.faults.add("stat", error=None, delay=60)
        start(db, lambda: asyncio.run(stat()))
        db.kill()
        slow.remove()
        assert not sys.modules["tfenv._aio.pools"]._pools
        assert on(db, asyncio.run, stat())


@pytest.mark.slow
def test_a_thousand_kills_leak_no_descriptor_and_no_thread():
    def count():
        return len(os.listdir("/proc/self/fd")), threading.active_count()

    def program():
        selector, server = selectors.DefaultSelector(), socket.create_server(("", PORT))
        selector.register(server, selectors.EVENT_READ)
        kept.append([selector, server, socket.socketpair(), server.accept()])
        if len(kept) <= 66:
            reading, _ = os.pipe()
            kept[-1].append(os.fdopen(reading, "rb"))
        forever()

    with simulate():
        pass  # The first block of a process opens the fake's S3 endpoint.
    gc.collect()
    outside, kept = count(), []
    with simulate() as env:
        db = env.add_host("db")
        inside = count()
        for number in range(1000):
            start(db, program)
            with connect("db"):
                env.wait_idle()
                db.power_cut() if number % 10 == 0 else db.kill()
        assert (len(kept), count()) == (1000, inside)
        start(db, serve, echo)
    assert count() == outside


# Power cuts


@pytest.mark.slow
def test_a_power_cut_leaves_a_crash_state_by_the_seed():
    def left(seed):
        with simulate(seed) as env:
            db = env.add_host("db")
            db.write_file("/tmp/safe", b"safe", atomic=True)
            db.write_file("/tmp/risky", b"risky")
            db.kill()  # This saves nothing.
            db.power_cut()
            assert db.read_file("/tmp/safe") == b"safe"
            found = db.read_file("/tmp/risky") if db.file_exists("/tmp/risky") else None
            db.power_cut()
            assert found is None or db.read_file("/tmp/risky") == found
            return found

    found = [left(seed) for seed in range(6)]
    assert found[:2] == [left(0), left(1)]
    assert len(set(found)) > 2


def test_a_bounded_search_tries_the_crash_states():
    def body(env):
        db = env.add_host("db")
        db.write_file("/tmp/f", b"never synced")
        db.power_cut()
        assert db.file_exists("/tmp/f")

    with pytest.raises(ScheduleFailure, match="lost the creation of '/tmp/f'"):
        explore(body, max_preemptions=1)


def test_a_long_report_keeps_every_fault():
    def body(env):
        db = env.add_host("db")
        for fault in (db.kill, env.network.heal, lambda: db.step_wall_clock(-2)):
            for _ in range(50):
                time.sleep(1)
            fault()
        for _ in range(50):
            time.sleep(1)
        raise AssertionError

    with pytest.raises(ScheduleFailure, match=r"(?s)db is killed.*heals.*db steps by -2 s"):
        explore(body)


# Bad calls


def test_bad_calls_are_named(sim_env, db):
    network = sim_env.network
    for call, words in [
        (lambda: sim_env.add_host("s3"), "means a store"),
        (lambda: sim_env.add_host("localhost"), "means each host itself"),
        *((lambda n=n: sim_env.add_host(n), "small letters") for n in ("", "a b", "10.0.0.1", 5)),
        (lambda: network.partition(["db"], ["bd"]), "no host is named 'bd'; the hosts are db"),
        (lambda: network.partition(["db"], [db]), "both sides"),
        (lambda: network.partition(["db"], []), "needs a host"),
        (lambda: network.partition(["db"], None), "no host is named None"),
        (lambda: network.reset("db", "bd"), "no host is named 'bd'"),
        (lambda: network.reset("db", "s3"), "is a store"),
        (lambda: network.set_latency(-1), "latency must.*-1"),
        (lambda: network.set_latency(2, 1), "at least low"),
    ]:
        with pytest.raises(errors.InvalidArgumentError, match=words):
            call()
    with pytest.raises(errors.AlreadyExistsError, match="'db' already"):
        sim_env.add_host("db")
    with pytest.raises(errors.UnimplementedError, match="use its power_cut"):
        db.crash()
    with pytest.raises(errors.UnimplementedError, match="cannot simulate a process"):
        on(db, subprocess.run, ["true"])


def test_calls_outside_a_simulation_are_named():
    methods = dict(vars(socket.socket))
    with simulate() as env:
        db, network = env.add_host("db"), env.network
    assert vars(socket.socket) == methods
    calls = [lambda: FakeEnv().add_host("db"), lambda: FakeEnv().network, db.kill, network.heal]
    for call in (*calls, lambda: env.add_host("web"), lambda: db.start_thread(print)):
        with pytest.raises(errors.FailedPreconditionError, match=r"running simulate\(\)"):
            call()
