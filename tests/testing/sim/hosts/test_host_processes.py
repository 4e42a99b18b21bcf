"""A host acts as a process of its own, though all hosts share one interpreter."""

import os
import platform
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests

from tests.testing.sim.hosting import (
    PORT,
    connect,
    echo,
    forever,
    on,
    serve,
    start,
)
from tfenv import Env, errors
from tfenv.testing import simulate


def test_each_host_has_its_own_copy_of_a_shared_pool(sim_env):
    db, web = sim_env.add_host("db"), sim_env.add_host("web")
    local, done = threading.local(), []
    with ThreadPoolExecutor(1, initializer=setattr, initargs=(local, "n", 7)) as pool:

        def ask():
            return pool.submit(lambda: (Env.default(), local.n)).result()

        assert [on(db, ask), on(web, ask), ask()] == [(db, 7), (web, 7), (sim_env, 7)]
        on(db, pool.shutdown)
        with pytest.raises(RuntimeError, match="after shutdown"):
            on(db, ask)
        on(web, pool.submit, lambda: (time.sleep(5), done.append("web")))
    assert done == ["web"]


def test_a_job_that_was_queued_does_not_outlast_a_kill(sim_env):
    db, ran = sim_env.add_host("db"), []
    pool = on(db, ThreadPoolExecutor, 1)
    on(db, pool.submit, forever)
    on(db, pool.submit, ran.append, "before")
    db.kill()
    on(db, pool.submit, ran.append, "after").result()
    assert ran == ["after"]


def test_a_host_cannot_get_past_a_partition_on_the_socket_of_another():
    refusal = "a socket of 'web' that is used on 'cut'"
    with pytest.raises(errors.UnimplementedError, match=refusal), simulate() as env:
        db, web, cut = map(env.add_host, ["db", "web", "cut"])
        start(db, serve, echo)
        env.network.partition(["cut"], ["db"])
        with on(web, connect, "db") as sock:
            on(cut, sock.sendall, b"x")


@pytest.mark.parametrize("mode", ["w", "a", "w+"])
def test_a_kill_loses_what_a_real_file_had_not_flushed(sim_env, tmp_path, mode):
    db, path = sim_env.add_host("db"), tmp_path / "log"

    def write():
        with open(path, mode) as file:
            print("kept", end="", file=file, flush=True)
            file.write("lost")
            forever()

    start(db, write)
    db.kill()
    assert path.read_text() == "kept"


def test_a_real_file_that_outlasts_a_kill_stays_usable(sim_env, tmp_path):
    db, path = sim_env.add_host("db"), tmp_path / "log"
    with on(db, path.open, "a") as file:
        on(db, file.write, "lost")
        db.kill()
        on(db, file.write, "kept")
    assert path.read_text() == "kept"


def test_uname_gives_the_hosts_name(sim_env):
    def names():
        return os.uname().nodename, platform.node()

    before = names()
    assert on(sim_env.add_host("db"), names) == ("db", "db")
    assert names() == before


def test_os_system_is_refused_like_any_process(sim_env):
    with pytest.raises(errors.UnimplementedError, match="cannot simulate a process"):
        on(sim_env.add_host("db"), os.system, "true")


def test_a_session_that_outlasts_its_hosts_kill_is_refused_by_name():
    def answer(sock):
        while sock.recv(1 << 16):
            sock.sendall(b"HTTP/1.1 204 No Content\r\n\r\n")

    session = requests.Session()
    with pytest.raises(errors.UnimplementedError, match="'web' had open when"), simulate() as env:
        start(env.add_host("db"), serve, answer)
        on(web := env.add_host("web"), session.get, f"http://db:{PORT}")
        web.kill()
        on(web, session.get, f"http://db:{PORT}")
