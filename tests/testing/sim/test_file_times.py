"""The times of real files, as a block's threads read them."""

import importlib.util
import logging.handlers
import os
import random
import shutil
import stat
import subprocess
import sys
import time

import pytest

from tfenv import Env, errors
from tfenv.testing import simulate
from tfenv.testing._sim.core import file_times


@pytest.fixture(params=["fine stamps", "coarse stamps"])
def any_kernel(request, monkeypatch):
    if request.param == "coarse stamps":
        monkeypatch.setattr(file_times, "_fresh_stamp", file_times.earliest_stamp)


def age_of(path):
    return time.time() - os.path.getmtime(path)


def test_every_way_to_ask_gives_the_virtual_time(tmp_path, any_kernel, sim_env):
    time.sleep(100)
    (path := tmp_path / "file").write_text("x")
    written = time.time()
    time.sleep(7200)
    with open(path) as file, os.scandir(tmp_path) as entries:
        statuses = [path.stat(), os.fstat(file.fileno()), next(entries).stat()]
    for each in statuses:
        times = each.st_mtime, each.st_ctime_ns / 1e9, each[stat.ST_MTIME], [*each][-1]
        assert set(times) == {written}
    for found in (Env().stat(str(path)), Env().file_info(str(path))):
        assert found.mtime_nsec == written * 10**9
    assert age_of(shutil.copy2(path, tmp_path / "copy")) == 7200
    os.utime(path)
    assert age_of(path) == 0
    os.utime(path, (5, time.time() - 60.5))
    assert (age_of(path), path.stat().st_atime) == (60.5, 5)


def test_random_writes_and_sleeps(tmp_path, any_kernel, sim_env):
    chance, written = random.Random(1), {}
    with open(tmp_path / "held", "wb", buffering=0) as held:
        written["held"] = time.time()
        for _ in range(60):
            if (name := chance.choice(["a", "b", "c", "held", None, None, None])) is None:
                time.sleep(chance.choice([1, 3600]))
                continue
            held.write(b"x") if name == "held" else (tmp_path / name).touch()
            written[name] = time.time()
    assert {each.name: each.stat().st_mtime for each in tmp_path.iterdir()} == written


def test_an_older_file_keeps_its_age_and_its_version_and_none_is_changed(tmp_path):
    (old := tmp_path / "old").touch()
    os.utime(old, (0, time.time() - 600))
    version = Env().file_info(str(old)).version
    with simulate():
        time.sleep(60)
        assert age_of(old) == pytest.approx(660, abs=30)
        assert Env().file_info(str(old)).version == version
        (tmp_path / "new").touch()
    assert 0 <= age_of(tmp_path / "new") < 30


def test_a_file_that_a_process_writes(tmp_path, any_kernel, sim_env):
    time.sleep(3600)
    subprocess.run(["touch", tmp_path / "file"])
    time.sleep(60)
    assert age_of(tmp_path / "file") == pytest.approx(60, abs=5)


def test_a_stamp_that_may_be_from_either_side_of_a_jump_is_refused(tmp_path, monkeypatch):
    with open(tmp_path / "file", "wb", buffering=0) as file:
        tick = file_times.earliest_stamp()  # This stands for a kernel whose tick lasts.
        monkeypatch.setattr(file_times, "earliest_stamp", lambda: tick - 10**9)
        monkeypatch.setattr(file_times, "_fresh_stamp", file_times.earliest_stamp)
        with pytest.raises(errors.UnimplementedError, match="before a jump"), simulate():
            for _ in range(2):
                file.write(b"x")
                time.sleep(60)
            age_of(tmp_path / "file")


def test_the_clock_jumps_while_os_is_mocked(monkeypatch, sim_env):
    with monkeypatch.context() as mocks:
        for name in ("open", "fstat", "utime", "close"):
            mocks.setattr(os, name, None)
        began = time.time()
        time.sleep(60)
    assert time.time() == began + 60


def test_a_module_that_is_rewritten_later_is_compiled_again(tmp_path, monkeypatch, sim_env):
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    for number in range(4):
        (tmp_path / "settings.py").write_text(f"number = {number}")
        spec = importlib.util.spec_from_file_location("settings", tmp_path / "settings.py")
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        assert module.number == number
        time.sleep(2)


def test_a_log_rotates(tmp_path):
    (tmp_path / "log").touch()
    with simulate():
        handler = logging.handlers.TimedRotatingFileHandler(tmp_path / "log", "H")
        for _ in range(3):
            time.sleep(3601)
            handler.emit(logging.makeLogRecord({"msg": "an hour has passed"}))
        handler.close()
    assert len(list(tmp_path.iterdir())) == 4
