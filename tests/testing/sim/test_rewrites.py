"""A process sees that a file was written again after a jump of the clock."""

import os
import py_compile
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tfenv import Env
from tfenv.testing import simulate
from tfenv.testing._sim.core import real
from tfenv.testing._sim.core.active import current_scheduler

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def early_in_a_real_second(tmp_path, monkeypatch):
    """Have a test's writes fall in one real second, as they mostly do."""
    monkeypatch.chdir(tmp_path)
    real.time.sleep(1.02 - real.time.time() % 1)


def number_in_a_process():
    command = [sys.executable, "-ESc", "from app import settings; print(settings.number)"]
    return int(subprocess.check_output(command))


def real_stamp(path):
    return real.Status.st_mtime_ns.__get__(os.stat(path))


def in_place(text):
    os.makedirs("app", exist_ok=True)
    Path("app/settings.py").write_text(text)


def atomically(text):
    os.makedirs("app", exist_ok=True)
    Env().write_file("app/settings.py", text.encode(), atomic=True)


def in_a_new_folder(text):
    os.makedirs("app/__pycache__", exist_ok=True)
    shutil.copytree("app", "new")
    Path("new/settings.py").write_text(text)
    shutil.rmtree("app")
    os.rename("new", "app")


@pytest.mark.parametrize("write", [in_place, atomically, in_a_new_folder])
def test_a_process_runs_a_module_as_it_was_rewritten(write):
    with simulate():
        for number in range(3):
            write(f"number = {number}")
            assert number_in_a_process() == number
            time.sleep(2)


def test_so_does_the_first_process_and_its_wait_is_not_stuck():
    in_place("number = 1")
    py_compile.compile(
        "app/settings.py", invalidation_mode=py_compile.PycInvalidationMode.TIMESTAMP
    )
    with simulate(stuck_after=0.5):
        time.sleep(2)
        in_place("number = 2")
        assert number_in_a_process() == 2


@pytest.mark.parametrize("name", ["posix_spawn", "posix_spawnp"])
def test_a_bare_spawn_is_a_start_too(name):
    with simulate():
        in_place("number = 1")
        assert number_in_a_process() == 1
        time.sleep(2)
        in_place("number = 2")
        code = "from app import settings; raise SystemExit(settings.number)"
        pid = getattr(os, name)(sys.executable, [sys.executable, "-ESc", code], os.environ)
        assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 2


def test_files_keep_their_order_and_the_block_sees_no_change():
    names = ["older", "rewritten", "newer"]

    def look():
        return [(Env().file_info(name), os.stat(name).st_ctime) for name in names]

    with simulate():
        for name in ["rewritten", *names]:
            Path(name).write_text("x")
            time.sleep(60)
        os.link("rewritten", "alias")
        before, stamps, began = look(), [*map(real_stamp, names)], time.time()
        with subprocess.Popen(["touch", "output"]):
            assert time.time() == began
        assert look() == before
        assert real_stamp("older") == stamps[0]
        assert real_stamp("rewritten") // 10**9 == stamps[1] // 10**9 + 1
        assert real_stamp("rewritten") < real_stamp("newer") < real_stamp("output")
        assert os.stat(shutil.copy2("rewritten", "copy")).st_mtime == began - 120
        Path("rewritten").write_text("y")
        assert look()[1][0].version != before[1][0].version


def test_nothing_waits_or_moves_unless_a_process_would_be_misled():
    with simulate():
        for number in range(5):
            with open("log", "a") as log:
                log.write("a longer file")
            for _ in range(2):
                Path(f"twice at once {number}").write_text("x")
            stamps = {name: real_stamp(name) for name in os.listdir()}
            os.system("true")
            assert stamps == {name: real_stamp(name) for name in os.listdir()}
            time.sleep(60)
        for _ in range(5):
            Path("no process follows").write_text("x")
            time.sleep(60)
        assert current_scheduler().outside.pauses == 0


@pytest.mark.parametrize("name", ["a\0b", "missing/file", 1.5])
def test_a_bad_name_fails_as_it_does_outside(name):
    with pytest.raises((ValueError, OSError, TypeError)) as outside:
        os.remove(name)
    with simulate(), pytest.raises(outside.type) as inside:
        os.remove(name)
    assert str(inside.value) == str(outside.value)


def test_a_process_sees_a_file_that_was_given_the_present_time_as_new(sim_env, tmp_path):
    for name in "input", "output", "old":
        (tmp_path / name).write_text("1")
    time.sleep(5.3)
    now = time.time()
    os.utime(tmp_path / "input", (now, now))
    os.utime(tmp_path / "old", (now - 60, now - 60))
    subprocess.run("test input -nt output -a old -ot output", shell=True, cwd=tmp_path, check=True)
    ages = [now - (tmp_path / name).stat().st_mtime for name in ("input", "old")]
    assert ages == pytest.approx([0, 60], abs=1e-6)
