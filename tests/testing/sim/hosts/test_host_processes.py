"""A host acts as a process of its own, though all hosts share one interpreter."""

import contextlib
import importlib
import logging
import os
import platform
import sqlite3
import sys
import tempfile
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


def save_by_renaming(path):
    descriptor, name = tempfile.mkstemp(dir=path.parent)
    os.write(descriptor, b"data")
    os.close(descriptor)
    os.replace(name, path)


def save_in_sqlite(path):
    with contextlib.closing(sqlite3.connect(path)) as connection, connection:
        connection.row_factory, connection.text_factory = sqlite3.Row, bytes
        connection.executescript("create table t (n); insert into t values (1)")


def save_a_schema(path):
    with contextlib.closing(sqlite3.connect(path)) as connection:
        connection.execute("CREATE TABLE t AS SELECT 1")


def save_a_backup(path):
    with contextlib.closing(sqlite3.connect(":memory:")) as memory:
        memory.execute("create table t (n)")
        with contextlib.closing(sqlite3.connect(path)) as disk:
            memory.backup(disk)


def save_among_many_locks(path):
    for number in range(100):
        path.with_name(f"lock-{number}").touch()
        if number == 50:
            path.write_text("data")


@pytest.mark.parametrize(
    "save",
    [
        lambda path: path.write_text("data"),
        lambda path: Env().write_file(path, b"data"),
        save_by_renaming,
        save_in_sqlite,
        save_a_schema,
        save_a_backup,
        lambda path: path.with_name("older").replace(path),
        save_among_many_locks,
    ],
)
def test_a_power_cut_that_cannot_reach_the_hosts_data_is_refused(tmp_path, save):
    (tmp_path / "older").write_text("data")
    with (
        pytest.raises(errors.UnimplementedError, match="cut of 'db'") as refusal,
        simulate() as env,
    ):
        db, web = env.add_host("db"), env.add_host("web")
        on(db, save, tmp_path / "saved")
        web.power_cut()
        db.kill()
        with contextlib.suppress(errors.UnimplementedError):
            db.power_cut()
    assert refusal.value.filename == str(tmp_path / "saved")
    assert "test_host_processes.py:" in refusal.value.message


def test_logs_locks_and_scratch_files_do_not_stand_in_the_way_of_a_power_cut(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    save_in_sqlite(tmp_path / "constants")
    (tmp_path / "compiled_on_a_host.py").write_text("number = 1")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", False)

    def work():
        with (
            contextlib.closing(logging.FileHandler(tmp_path / "log")) as handler,
            contextlib.closing(sqlite3.connect(tmp_path / "constants")) as constants,
            contextlib.closing(sqlite3.connect(":memory:")) as memory,
        ):
            handler.emit(logging.makeLogRecord({"msg": "started"}))
            constants.execute("select * from t")
            memory.executescript("create table t (n); insert into t values (1)")
        importlib.import_module("compiled_on_a_host")
        (tmp_path / "lock").touch()
        (tmp_path / "gone").write_text("data")
        (tmp_path / "gone").unlink()
        with (
            tempfile.NamedTemporaryFile(buffering=0) as scratch,
            Env.default().local_path("s3://b/f", "w") as name,
            open(name, "wb", buffering=0) as staged,
        ):
            scratch.write(b"data")
            staged.write(b"data")
            opened.append(name)
            forever()

    opened = []
    with simulate() as env:
        thread = start(db := env.add_host("db"), work)
        db.power_cut()
        with pytest.raises(errors.AbortedError):
            thread.join()
    assert os.path.getsize(*opened) == 4
    links = [os.path.realpath(each.path) for each in os.scandir("/proc/self/fd")]
    assert str(tmp_path / "lock") not in links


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
