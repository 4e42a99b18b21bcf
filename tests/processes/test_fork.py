"""A forked child can use everything, and leaves alone all that its parent holds."""

import array
import os
import pickle
import signal
import subprocess
import sys
import textwrap

import pytest

from tests.support import places, servers
from tfenv import Env

PRELUDE = """
import os, pickle, signal, sys, threading, time, warnings
from tfenv import Env, errors, use_env
warnings.filterwarnings("ignore", ".*multi-threaded")
env, root = pickle.load(sys.stdin.buffer)

def fork():
    if pid := os.fork():
        assert os.waitpid(pid, 0)[1] == 0, "the child failed or hung"
    else:
        signal.alarm(30)
    return pid
"""


def run(script, env=None, root=None, **options):
    done = subprocess.run(
        [sys.executable, "-c", PRELUDE + textwrap.dedent(script)],
        input=pickle.dumps((env, str(root))),
        capture_output=True,
        **options,
    )
    assert (done.returncode, done.stderr.decode()) == (0, "")


FIRST_CALLS = {
    "memory": "env.write_file('memory://f', b'')",
    "types": "env.fs_info('/')",
    "threads": "env.start_thread(int).join()",
    "view": "env.as_fsspec('memory').ls('')",
    "tree": "env.copy_tree(root + '/d', f'{root}/{os.getpid()}')",
    "aio": "env.aio.read_file",
    "s3": "env.file_exists('s3://bucket/absent')",
}

FORKS_ALL_THROUGH = """
{preamble}
def call():
    {call}
sys.setswitchinterval(1e-4)
(thread := threading.Thread(target=call)).start()
children = []
while not children or (thread.is_alive() and len(children) < 4):
    if not (pid := os.fork()):
        signal.alarm(60)
        call()
        os._exit(0)
    children.append(pid)
    time.sleep(0.002 * len(children) ** 3)
assert not any(os.waitpid(pid, 0)[1] for pid in children)
"""


@pytest.mark.slow
@pytest.mark.parametrize("call", FIRST_CALLS)
@pytest.mark.parametrize("preamble", ["pass", "import logging"])
def test_children_forked_all_through_another_threads_first_call(preamble, call, tmp_path, request):
    (tmp_path / "d").mkdir()
    s3 = (
        {"s3": servers.s3_options(request.getfixturevalue("moto_endpoint"))} if call == "s3" else {}
    )
    script = FORKS_ALL_THROUGH.format(preamble=preamble, call=FIRST_CALLS[call])
    run(script, Env(storage_options=s3), tmp_path)


@pytest.mark.slow
@places.on("sftp", "gcs", "azure")
def test_children_forked_all_through_another_threads_first_request(place):
    run(FORKS_ALL_THROUGH.format(preamble="", call="env.file_exists(root + '/absent')"), *place)


def test_a_child_is_free_of_the_lock_on_fsspecs_loop(moto_endpoint):
    script = """
        env.get_file_system("s3")
        import fsspec.asyn
        fsspec.asyn.get_lock().acquire()
        if not fork():
            os._exit(env.file_exists("s3://bucket/absent"))
    """
    run(script, Env(storage_options={"s3": servers.s3_options(moto_endpoint)}))


OPENERS = {
    "plain": "env.new_writable_file(path)",
    "atomic": "env.new_writable_file(path, atomic=True)",
    "stream": "env.open(path, 'wb')",
    "update": "env.open(path, 'w+b', atomic=True)",
    "gfile": "gfile.GFile(path, 'wb')",
}


@pytest.mark.slow
@places.on("local", "sftp", "s3", "gcs", "azure")
def test_a_child_that_exits_inside_with_leaves_the_write_to_its_parent(place):
    script = f"""
        from tfenv import gfile
        with use_env(env):
            for name, opener in {OPENERS!r}.items():
                path = f"{{root}}/{{name}}"
                with eval(opener) as file:
                    write = getattr(file, "write", None) or file.append
                    write(b"x" * (9 << 20 if name == "atomic" else 100_000))
                    write(b"buffered")
                    if not fork():
                        sys.exit()
                    write(b"!")
    """
    run(script, *place)
    lengths = {name: 9 << 20 if name == "atomic" else 100_000 for name in OPENERS}
    assert places.tree(*place) == {name: b"x" * n + b"buffered!" for name, n in lengths.items()}


def test_a_child_neither_publishes_nor_adds_to_an_atomic_write(tmp_path):
    script = """
        with env.open(root + "/f", "w", atomic=True) as file:
            file.write("parent")
            if not (pid := fork()):
                try:
                    file.write("child")
                except errors.FailedPreconditionError as error:
                    assert "forked from" in str(error)
                else:
                    os._exit(1)
            assert not env.file_exists(root + "/f")
        assert env.file_exists(root + "/f") == bool(pid)
    """
    run(script, Env(), tmp_path)
    assert places.tree(Env(), str(tmp_path)) == {"f": b"parent"}


def test_a_child_may_add_its_own_lines_to_a_local_log(tmp_path):
    script = """
        with env.open(root + "/log", "a") as log:
            log.write("before ")
            log.write("parent " if fork() else "child ")
    """
    run(script, Env(), tmp_path)
    assert (tmp_path / "log").read_text() == "child before parent "


def test_a_child_does_not_apply_its_parents_edit_to_a_gfile(tmp_path):
    script = """
        from tfenv import gfile
        with gfile.GFile(root + "/f", "w+b") as file:
            file.write(b"old")
            file.seek(0)
            file.write(b"new")
            if fork():
                assert env.read_file(root + "/f") == b"old"
    """
    run(script, Env(), tmp_path)
    assert (tmp_path / "f").read_bytes() == b"new"


@pytest.mark.slow
def test_a_child_leaves_a_spooled_upload_alone(tmp_path):
    script = """
        import fsspec
        backend = fsspec.filesystem("dir", path=root, target_protocol="file")
        env.register_file_system("mine", backend)
        with env.new_writable_file("mine://f") as file:
            for size in (9 << 20, 10):
                file.append(b"x" * size)
                file.flush()
            if not fork():
                sys.exit()
    """
    run(script, Env(), tmp_path)
    assert (tmp_path / "f").stat().st_size == (9 << 20) + 10


def test_a_lock_is_free_once_its_holder_is_killed_though_a_worker_lives(tmp_path):
    script = """
import os, sys
from tfenv import Env
with Env().lock_file("lock"):
    if not os.fork():
        print(flush=True)
    sys.stdin.read()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], cwd=tmp_path, **pipes) as holder:
        holder.stdout.readline()
        with pytest.raises(TimeoutError), Env().lock_file(tmp_path / "lock", timeout=0):
            pass
        os.kill(holder.pid, signal.SIGKILL)
        holder.wait()
        with Env().lock_file(tmp_path / "lock", timeout=0):
            pass


def test_a_lock_whose_function_is_discarded_stays_held(tmp_path):
    fs, path = Env().get_file_system("file"), str(tmp_path / "lock")
    fs.lock(path, blocking=True)
    assert fs.lock(path, blocking=False) is None


@pytest.mark.slow
@pytest.mark.parametrize("is_cached", [False, True])
@places.on("s3")
def test_a_child_reads_on_where_its_parent_was_reading_ahead(place, is_cached):
    script = f"""
        from tfenv.fs import CachingFileSystem
        chunk = 8 << 20
        env.write_file(root + "/f", b"a" * chunk + b"b" * chunk + b"c")
        if {is_cached}:
            env.register_file_system("s3", CachingFileSystem(env.get_file_system("s3")))
        file = env.new_random_access_file(root + "/f")
        file.read(0, chunk)
        fork()
        signal.alarm(12)  # A request of the parent's would be waited for until it had stalled.
        assert file.read(chunk, chunk) == b"b" * chunk
    """
    run(script, *place)


@pytest.mark.slow
def test_parent_and_child_read_at_once_from_a_web_file_that_was_copied_here(tmp_path):
    (tmp_path / "f").write_bytes(array.array("I", range(3 << 20)))
    script = """
        file = env.new_random_access_file(root + "/f")
        numbers = range((3 << 20) - 1, 0, -97)
        pid = os.fork()
        assert all(int.from_bytes(file.read(4 * n, 4), sys.byteorder) == n for n in numbers)
        assert not pid or os.waitpid(pid, 0)[1] == 0
    """
    with servers.http(tmp_path, ranges=False) as address:
        run(script, Env(), address)


@pytest.mark.slow
def test_a_fake_works_in_a_child_while_other_threads_were_using_it():
    script = """
        from tfenv.testing import FakeEnv
        env, stop = FakeEnv(), threading.Event()

        def use():
            assert not env.file_exists("/tmp/f") and not env.file_exists("memory://f")
            env.advance(1)

        def keep_using():
            while not stop.is_set():
                env.file_exists("/tmp")
                env.advance(1)

        sys.setswitchinterval(1e-5)
        threading.Thread(target=keep_using, daemon=True).start()
        for _ in range(30):
            if not fork():
                use()
                os._exit(0)
        stop.set()
    """
    run(script)


def test_a_child_does_not_move_its_parents_local_stream(tmp_path):
    (tmp_path / "f").write_bytes(b"0123456789")
    script = """
        file = env.open(root, "rb", buffering=2)
        assert file.read(2) == b"01"
        fork()
        assert (file.read(2), file.seek(2, os.SEEK_CUR), file.read()) == (b"23", 6, b"6789")
    """
    run(script, Env(), tmp_path / "f")
