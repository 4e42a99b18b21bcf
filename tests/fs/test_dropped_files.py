"""Files that are left to the garbage collector, or still in use when the program ends."""

import gc
import subprocess
import sys
import threading

import fsspec.asyn
import pytest

from tests.support.servers import s3_options, unique_name
from tfenv import Env, gfile, use_env


def run(script, options=None):
    """Return what a program wrote to stderr. A function keeps its globals alive to the very end."""
    start = f"""
import atexit, threading
from tfenv import Env, gfile, use_env
env = Env(storage_options={options!r})
def function(): pass
"""
    command = [sys.executable, "-c", start + script]
    return subprocess.run(command, check=True, capture_output=True, text=True, timeout=60).stderr


def warning(name):
    return f"<WritableFile {name!r}> was never closed, so its bytes were discarded\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    "script",
    [
        "with use_env(env): log = gfile.GFile(url, 'w')\nlog.write('last words')",
        "atexit.register(env.write_file, url, b'last words')",
        "late = lambda: (threading.main_thread().join(), env.write_file(url, b'last words'))\n"
        "threading.Thread(target=late).start()",
    ],
    ids=["gfile", "atexit", "thread"],
)
def test_server_is_reached_by_name_after_the_main_thread_ends(moto_endpoint, script):
    options = {"s3": s3_options(moto_endpoint.replace("127.0.0.1", "localhost"), deadline=20)}
    options["s3"]["config_kwargs"] = {
        "connector_args": {"force_close": True, "keepalive_timeout": None, "use_dns_cache": False}
    }
    url = f"s3://bucket/{unique_name()}"
    assert run(f"url = {url!r}\nenv.get_file_system('s3')\n{script}", options) == ""
    assert Env(storage_options={"s3": s3_options(moto_endpoint)}).read_file(url) == b"last words"


def test_first_url_after_the_main_thread_ends_says_what_to_do():
    script = "import sys; sys.modules.pop('concurrent.futures.thread', None)\n"
    script += "atexit.register(env.write_file, 'memory://f', b'')"
    assert "call get_file_system('memory') before then" in run(script)


def test_local_files_open_at_exit(tmp_path):
    atomic = str(tmp_path / "atomic")
    script = f"""
plain, atomic = env.open({str(tmp_path / "plain")!r}, "w"), env.open({atomic!r}, "w", atomic=True)
plain.write("kept"), atomic.write("lost")
"""
    assert run(script) == warning(atomic)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"plain": "kept"}


@pytest.mark.slow
@pytest.mark.parametrize("atomic", [False, True])
def test_sftp_files_open_at_exit_do_not_hang_it(sftp_server, atomic):
    folder = f"sftp://test@127.0.0.1/{unique_name()}"
    script = f"""
env.create_dir({folder!r})
env.write_file("{folder}/f", b"")
reader, writer = env.open("{folder}/f"), env.open("{folder}/f", "w", atomic={atomic})
writer.write("lost")
"""
    assert run(script, {"sftp": sftp_server[0]}) == warning(folder.replace("test", "***") + "/f")


@pytest.fixture
def drop_in_a_cycle():
    """Leaves the files that `make` returns for the next `gc.collect()`, and for no sooner one."""

    def drop(env, make):
        with use_env(env):
            cycle = [make()]
        cycle.append(cycle)

    gc.collect()
    gc.disable()
    yield drop
    gc.enable()


def written(url):
    file = gfile.GFile(url, "w")
    file.write("kept")
    return file


def wait_for_clean_up():
    for thread in threading.enumerate():
        if thread.name == "tfenv-clean-up":
            thread.join()


@pytest.mark.slow
def test_gfile_collected_on_the_clients_own_thread(moto_endpoint, drop_in_a_cycle):
    async def collect():
        gc.collect()

    env = Env(storage_options={"s3": s3_options(moto_endpoint, deadline=8)})
    url = f"s3://bucket/{unique_name()}"
    drop_in_a_cycle(env, lambda: written(url))
    fsspec.asyn.sync(fsspec.asyn.get_loop(), collect)
    wait_for_clean_up()
    assert env.read_file(url) == b"kept"


@pytest.mark.slow
def test_sftp_files_collected_on_the_clients_own_thread(sftp_server, drop_in_a_cycle):
    async def collect():
        gc.collect()

    env = Env(storage_options={"sftp": {**sftp_server[0], "deadline": 8}})
    url = f"sftp:///{unique_name()}"
    drop_in_a_cycle(env, lambda: (written(url), env.open(url)))
    fsspec.asyn.sync(fsspec.asyn.get_loop(), collect)
    wait_for_clean_up()
    assert env.read_file(url) == b"kept"
