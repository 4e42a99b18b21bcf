"""Programs to which the simulator could give a wrong verdict without a word."""

import contextlib
import datetime
import os
import socket
import sqlite3
import subprocess
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest

from tfenv import Env, errors
from tfenv.testing import ScheduleFailure, explore, replay, simulate
from tfenv.testing._sim.core.active import current_scheduler


@pytest.fixture(params=["with the fixture", "as in a suite"])
def any_block(request):
    if request.param == "as in a suite":
        current_scheduler().time.imitates_real_time = True


def test_the_fakes_own_endpoint_takes_no_time(sim_env):
    sim_env.write_file("s3://bucket/key", b"x")
    url, began = sim_env.signed_url("s3://bucket/key"), time.monotonic()
    assert urllib.request.urlopen(url).read() == b"x"
    assert time.monotonic() == began


@pytest.mark.usefixtures("sim_env", "any_block")
@pytest.mark.parametrize(
    "run",
    [
        subprocess.run,
        lambda words: subprocess.Popen(words).wait(9),
        lambda w: os.system(" ".join(w)),
    ],
)
def test_the_clock_counts_the_time_of_a_process(run):
    began = time.monotonic()
    run(["sleep", "0.03"])
    assert time.monotonic() - began > 0.01


@pytest.mark.tfenv
def test_a_suites_clock_never_reads_the_same_twice():
    for clock in (time.time, time.monotonic, datetime.datetime.now, Env.default().now_nanos):
        assert clock() < clock()


@pytest.fixture(scope="module")
def slow_server():
    """Each byte comes back after a real tenth of a second."""
    ours, theirs = socket.socketpair()

    def answer():
        while data := theirs.recv(1):
            time.sleep(0.1)
            theirs.sendall(data)

    thread = threading.Thread(target=answer)
    thread.start()
    yield lambda: (ours.sendall(b"x"), ours.recv(1))[1]
    ours.close()
    thread.join()
    theirs.close()


@pytest.mark.usefixtures("sim_env", "any_block")
def test_the_clock_counts_the_time_of_a_request(slow_server):
    began = time.monotonic()
    assert slow_server() == b"x"
    assert time.monotonic() - began > 0.01


@pytest.mark.usefixtures("sim_env", "any_block")
def test_a_timeout_expires_during_another_threads_request(slow_server):
    with ThreadPoolExecutor() as pool, pytest.raises(TimeoutError):
        pool.submit(slow_server).result(0.005)


@pytest.mark.parametrize(
    ("timeout", "error"), [(0.01, errors.UnimplementedError), (0, sqlite3.OperationalError)]
)
def test_a_wait_for_another_threads_sqlite_lock_is_refused(tmp_path, timeout, error):
    def write():
        with contextlib.closing(sqlite3.connect(tmp_path / "db", timeout=timeout)) as database:
            database.execute("begin immediate")
            time.sleep(0.001)

    with pytest.raises(error, match="lock"), simulate() as env:
        for thread in [env.start_thread(write), env.start_thread(write)]:
            thread.join()


@pytest.mark.slow
def test_the_default_search_finds_a_race_between_two_jobs_of_a_pool():
    def body(env):
        counts = {"n": 0}

        def add(_):
            n = counts["n"]
            counts["n"] = n + 1

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(add, range(2)))
        assert counts["n"] == 2

    with pytest.raises(ScheduleFailure) as found:
        explore(body)
    with pytest.raises(ScheduleFailure):
        replay(body, found.value.token)


def test_neither_a_report_nor_an_outside_thread_puts_off_a_finalizer(slow_server):
    class Thing:
        def __del__(self):
            gone.append(True)

    def hold():
        _thing = Thing()
        time.sleep(1)

    def body(env):
        gone.clear()
        hold()
        assert not gone

    gone = []
    with pytest.raises(ScheduleFailure, match="To replay it"):
        explore(body)
