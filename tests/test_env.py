import importlib.util
import io
import pickle
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import fsspec
import pytest

from tests.support.servers import unique_name
from tfenv import Env, ThreadOptions, errors, use_env
from tfenv.fs import RetryingFileSystem
from tfenv.testing import FakeClock, FakeEnv


def test_readings_come_from_one_clock_and_round_down():
    env = Env(clock=FakeClock(now=1.9999999))
    assert (env.now_seconds(), env.now_micros(), env.now_nanos()) == (1, 1_999_999, 1_999_999_900)
    before = time.time_ns()
    assert before <= Env.default().now_nanos() <= time.time_ns()


def test_use_env_reaches_all_threads_and_ends_in_any_order():
    real, first, second = Env.default(), Env(), Env()
    outer, inner = use_env(first), use_env(second)
    outer.__enter__()
    inner.__enter__()
    assert real.start_thread(Env.default).join() is second
    outer.__exit__(None, None, None)
    assert Env.default() is second
    inner.__exit__(None, None, None)
    assert Env.default() is real


def test_pickled_env_keeps_its_options_and_schemes():
    env = Env(thread_options=ThreadOptions(daemon=True))
    env.register_file_system("private", fsspec.filesystem("memory", global_store=False))
    env.write_file("private://f", b"data")
    copy = pickle.loads(pickle.dumps(env))
    assert (copy.thread_options.daemon, copy.clock) == (True, env.clock)
    assert copy.read_file("private://f") == b"data"


@pytest.mark.parametrize(
    "options", [{"clock": time.time}, {"thread_options": {}}, {"storage_options": {"key": "abc"}}]
)
def test_bad_option_names_itself(options):
    with pytest.raises(errors.InvalidArgumentError, match=next(iter(options))):
        Env(**options)


def test_unknown_scheme_says_what_to_do(monkeypatch):
    with pytest.raises(
        errors.UnimplementedError, match=r"'nope'.*file, gs, http, memory, s3, sftp"
    ):
        Env().read_file("nope://f")
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(errors.UnimplementedError, match="'gcs' extra"):
        Env().read_file("gs://bucket/f")
    assert Env().registered_schemes() == ["file", "memory", "ram"]


@pytest.mark.parametrize(("scheme", "fs"), [("a://", fsspec.filesystem("memory")), ("a", "text")])
def test_bad_registration(scheme, fs):
    with pytest.raises(errors.InvalidArgumentError):
        Env().register_file_system(scheme, fs)


def test_type_of_a_url_is_its_family():
    urls = ["ram://a", "s3a://b/k", "gcs://b", "ssh://127.0.0.1/", "https://127.0.0.1/"]
    assert [Env().fs_type(url) for url in urls] == ["memory", "s3", "gs", "sftp", "http"]


def test_missing_ok_answers_for_the_nearest_ancestor(tmp_path):
    env = Env()
    (tmp_path / "link").symlink_to("/proc/absent/deeper")
    with pytest.raises(errors.NotFoundError):
        env.fs_type(tmp_path / "a/b")
    assert env.fs_info(tmp_path / "a/b", missing_ok=True).type == env.fs_type(tmp_path)
    assert env.fs_type(tmp_path / "link/x", missing_ok=True) == "proc"


def test_memory_is_fsspecs_store():
    env, folder = Env(), unique_name()
    env.write_file(f"ram://{folder}/ours", b"1")
    with fsspec.open(f"memory://{folder}/theirs", "wb") as file:
        file.write(b"2")
    assert fsspec.filesystem("memory").cat_file(f"{folder}/ours") == b"1"
    assert env.read_file(f"memory://{folder}/theirs") == b"2"
    env.delete_recursively(f"memory://{folder}")
    assert not fsspec.filesystem("memory").exists(folder)


def test_zip_archive_as_a_filesystem():
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as packed:
        packed.writestr("d/a[1]", b"0123456789")
    env = Env()
    env.register_file_system("zip", fsspec.filesystem("zip", fo=archive))
    assert list(env.walk("zip://")) == [("zip://", ["d"], []), ("zip://d", [], ["a[1]"])]
    assert env.new_random_access_file("zip://d/a[1]").read(2, 3) == b"234"
    with pytest.raises(errors.UnimplementedError):
        env.delete_file("zip://d/a[1]")


def test_local_use_imports_nothing_heavy():
    script = "import sys, tfenv; tfenv.Env.default().stat('.'); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"fsspec", "psutil", "asyncio", "cachetools", "ctypes", "logging"} & set(loaded)


def test_a_system_that_is_not_posix_is_refused_at_import():
    script = "import os; del os.register_at_fork; import tfenv"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "ImportError: tfenv needs a POSIX system" in done.stderr


TYPED = """
import json
from typing import assert_type

from tfenv import use_env
from tfenv.testing import FakeEnv

with use_env(FakeEnv()) as env, env.open("/tmp/f", "w") as file:
    assert_type(env, FakeEnv)
    json.dump({}, file)
    file.sync()
    file.abort()
    assert_type(env.open("/tmp/f").read(), str)
    assert_type(env.open("/tmp/f", "r+b", atomic=True).read(), bytes)
"""


@pytest.mark.slow
def test_mypy_sees_a_writers_methods_and_the_kind_of_env_in_use(tmp_path):
    pytest.importorskip("mypy")
    (tmp_path / "typed.py").write_text(TYPED)
    options = ["--strict", "--follow-imports=silent", "--no-site-packages", "--cache-dir", tmp_path]
    done = subprocess.run(
        [sys.executable, "-m", "mypy", *options, tmp_path / "typed.py"],
        cwd=Path(__file__).parents[1],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_names_of_one_scheme_share_one_backend():
    env, first, second = Env(), FakeEnv().get_file_system("a"), FakeEnv().get_file_system("b")
    env.register_file_system("abfs", first)
    with pytest.raises(errors.InvalidArgumentError, match="az:// and abfs:// are one"):
        env.register_file_system("az", second)
    assert [env.get_file_system(name) for name in ("az", "abfs", "abfss")] == [first] * 3
    env.register_file_system("az", wrapper := RetryingFileSystem(first))
    assert [env.get_file_system(name) for name in ("az", "abfs", "abfss")] == [wrapper] * 3
    assert env.registered_schemes().count("abfs") == 1


def test_a_local_file_can_be_deleted_with_a_final_slash(tmp_path):
    (tmp_path / "f").touch()
    Env().delete_recursively(f"{tmp_path}/f/")
    assert list(tmp_path.iterdir()) == []
