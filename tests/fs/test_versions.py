"""Versions and conditional writes on the real disk."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from freezegun import freeze_time

from tests.support.namespace import in_private_namespace, mounted, run_or_skip
from tests.support.wrappers import HandWritten, watching, wrap
from tfenv import Env, errors
from tfenv.fs import CachingFileSystem, ForwardingFileSystem, FsInfo, RetryingFileSystem
from tfenv.fs._local import versions
from tfenv.testing import simulate

MILLISECOND = 1_000_000
NOBODY = 65534
CLOCKS = {"real": contextlib.nullcontext, "frozen": freeze_time, "simulated": simulate}


@pytest.fixture
def env():
    return Env()


@pytest.fixture
def path(tmp_path):
    (tmp_path / "f").write_bytes(b"0")
    return tmp_path / "f"


def replace(env, path, data):
    env.write_file(path, data, if_version=env.file_info(path).version)


def count_up(env, path, times):
    while times:
        with contextlib.suppress(errors.AbortedError):
            version = env.file_info(path).version
            env.write_file(path, b"%d" % (int(env.read_file(path)) + 1), if_version=version)
            times -= 1


def count_versions(path, writes, clock="real"):
    """Write other content of one size as fast as possible, and count the versions given for it."""
    env, seen = Env(), set()
    with CLOCKS[clock]():
        for number in range(writes):
            env.write_file(path, b"%4d" % number, atomic=number % 8 > 3)
            seen.add(env.file_info(path).version)
    return len(seen)


def script(text, *arguments, **options):
    start = "import sys\nfrom tfenv import Env\nenv, path = Env(), sys.argv[1]\n"
    return subprocess.Popen([sys.executable, "-c", start + text, *arguments], **options)


# Versions


def count_versions_on_ramfs(folder, clock):
    with mounted(folder, "-t", "ramfs", "ramfs") as point:
        stamps = set()
        for _ in range(200):
            (point / "f").write_bytes(b"x")
            stamps.add((point / "f").stat().st_ctime_ns)
        if len(stamps) == 200:
            pytest.skip("ramfs does not stamp files by the tick here")
        return count_versions(point / "f", 100, clock)


@pytest.mark.slow
@pytest.mark.parametrize("clock", CLOCKS)
def test_versions_differ_where_files_are_stamped_by_the_tick(tmp_path, clock):
    assert in_private_namespace(count_versions_on_ramfs, tmp_path, clock) == 100


def count_versions_on_small_inodes(folder):
    image = folder / "image"
    run_or_skip("truncate", "-s", "16M", image)
    run_or_skip("mkfs.ext4", "-q", "-I", "128", image)
    with mounted(folder / "disk", "-o", "loop", image) as point:
        count = count_versions(point / "f", 2)
        return count, (point / "f").stat().st_ctime_ns % 10**9


@pytest.mark.slow
def test_versions_differ_on_a_disk_that_keeps_whole_seconds(tmp_path):
    assert in_private_namespace(count_versions_on_small_inodes, tmp_path) == (2, 0)


def coarsen(monkeypatch, step, offset=0):
    """Show every file with one inode number, and with stamps that are rounded down to `step`."""
    kernels_stamp = os.stat_result.st_ctime_ns  # The simulator puts the attribute on its clock.

    def stat(path):
        found = os.stat(path)
        stamp = (kernels_stamp.__get__(found) - offset) // step * step + offset
        fields = {"st_mode": found.st_mode, "st_size": found.st_size, "st_ino": 1}
        return SimpleNamespace(**fields, st_mtime_ns=stamp, st_ctime_ns=stamp)

    monkeypatch.setattr(versions, "os", SimpleNamespace(stat=stat))


@pytest.mark.slow
@pytest.mark.parametrize("clock", CLOCKS)
def test_versions_differ_where_stamps_are_rounded(path, monkeypatch, clock):
    coarsen(monkeypatch, 10 * MILLISECOND)
    assert count_versions(path, 8, clock) == 8


def test_versions_differ_where_a_server_has_a_longer_tick(path, monkeypatch):
    coarsen(monkeypatch, 16 * MILLISECOND, offset=7)
    monkeypatch.setattr(versions._types, "local_fs_type", lambda path: "nfs")
    assert count_versions(path, 16) == 16


@pytest.mark.parametrize("age", [3600, -3600], ids=["old", "from the future"])
def test_only_a_recent_stamp_is_waited_for(env, path, monkeypatch, age):
    monkeypatch.setattr(versions, "_now_nanos", lambda: time.time_ns() + age * 10**9)
    monkeypatch.setattr(versions, "_sleep", lambda seconds: pytest.fail("it waited"))
    assert env.file_info(path).version


def test_the_wait_ends_though_the_clock_stands_still(env, path, monkeypatch):
    pauses, stamp = [], path.stat().st_ctime_ns
    monkeypatch.setattr(versions, "_now_nanos", lambda: stamp)
    monkeypatch.setattr(versions, "_sleep", pauses.append)
    assert env.file_info(path).version
    assert 0 < sum(pauses) < 2.2


def test_a_write_during_the_wait_makes_the_version_stale(env, path, monkeypatch):
    coarsen(monkeypatch, 10 * MILLISECOND)

    def write_in_a_later_tick(path, stamp):
        time.sleep(0.03)
        Path(path).write_bytes(b"1")
        return True

    with monkeypatch.context() as patch:
        patch.setattr(versions, "_wait_out_tick", write_in_a_later_tick)
        version = env.file_info(path).version
    path.write_bytes(b"2")
    with pytest.raises(errors.AbortedError):
        env.write_file(path, b"3", if_version=version)


def test_a_write_that_restores_the_time_has_another_version(env, path):
    version, before = env.file_info(path).version, path.stat()
    path.write_bytes(b"1")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert env.file_info(path).version != version


def test_what_is_no_regular_file_has_no_version(env, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    assert env.file_info(tmp_path / "pipe").version is None
    with pytest.raises(errors.FailedPreconditionError, match="regular"):
        env.write_file(tmp_path / "pipe", b"x", if_version="any")
    assert (tmp_path / "pipe").is_fifo()


# Races


def count_in_threads(env, spellings, times):
    for thread in [env.start_thread(count_up, env, each, times) for each in spellings]:
        thread.join()


@pytest.mark.slow
@pytest.mark.parametrize("clock", CLOCKS)
def test_threads_lose_no_update(env, path, clock):
    with CLOCKS[clock]():
        count_in_threads(env, [path] * 4, 15)
    assert path.read_bytes() == b"60"
    assert os.listdir(path.parent) == ["f"]


@pytest.mark.slow
def test_processes_lose_no_update(path):
    text = "from tests.fs.test_versions import count_up\nprint(flush=True); input()\n"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "cwd": Path(__file__).parents[2]}
    with contextlib.ExitStack() as stack:
        text += "count_up(env, path, 40)"
        workers = [stack.enter_context(script(text, path, **pipes)) for _ in range(3)]
        for worker in workers:
            worker.stdout.readline()
        for worker in workers:
            os.write(worker.stdin.fileno(), b"\n")
    assert path.read_bytes() == b"120"
    assert os.listdir(path.parent) == ["f"]


class SlowToRename(ForwardingFileSystem):
    """Leaves time between the check of a version and the rename, which only the lock protects."""

    def rename_file(self, src, dst, *, overwrite):
        time.sleep(0.01)
        super().rename_file(src, dst, overwrite=overwrite)


def test_every_spelling_of_a_file_shares_its_lock(env, path, tmp_path, monkeypatch):
    (tmp_path / "d").mkdir()
    (tmp_path / "d/link").symlink_to("../f")
    (tmp_path / "d/folder").symlink_to(tmp_path)
    monkeypatch.chdir(tmp_path)
    wrap(env, "file", SlowToRename)
    count_in_threads(env, ["f", f"file://{path}", "d/link", "d/folder/f", "d/../f"], 4)
    assert path.read_bytes() == b"20"
    assert (tmp_path / "d/link").is_symlink()
    assert env.file_info("d/link").version == env.file_info(path).version


@pytest.mark.slow
@pytest.mark.parametrize("wrapper", [watching, CachingFileSystem, RetryingFileSystem])
def test_wrapped_and_plain_writers_exclude_each_other(path, wrapper):
    envs = Env(), Env()
    wrap(envs[0], "file", SlowToRename, wrapper)
    for thread in [env.start_thread(count_up, env, path, 8) for env in envs * 2]:
        thread.join()
    assert path.read_bytes() == b"32"


def test_a_change_while_the_new_content_is_written_is_noticed(env, path):
    class Overtaken(ForwardingFileSystem):
        def lock(self, lock_path, *, blocking):
            path.write_bytes(b"1")
            return super().lock(lock_path, blocking=blocking)

    wrap(env, "file", Overtaken)
    with pytest.raises(errors.AbortedError):
        replace(env, path, b"mine")
    assert path.read_bytes() == b"1"
    assert os.listdir(path.parent) == ["f"]


def test_a_holder_of_lock_file_can_write_and_does_not_hold_others_up(env, path):
    with env.lock_file(path):
        replace(env, path, b"1")
    with env.lock_file(path):
        other = threading.Thread(target=replace, args=(env, path, b"2"), daemon=True)
        other.start()
        other.join(60)
        assert path.read_bytes() == b"2"


KILLED_WRITER = """
import os, signal
version, call = env.file_info(path).version, os.replace
def die(*names):
    if sys.argv[2] == "after":
        call(*names)
    os.kill(os.getpid(), signal.SIGKILL)
os.replace = die
env.write_file(path, b"1", if_version=version)
"""


@pytest.mark.parametrize(("when", "content"), [("before", b"0"), ("after", b"1")])
def test_a_writer_that_is_killed_with_the_lock_harms_nothing(env, path, when, content):
    assert script(KILLED_WRITER, path, when).wait() == -signal.SIGKILL
    assert path.read_bytes() == content
    assert list(path.parent.glob(".tfenv-lock-*"))
    replace(env, path, b"2")
    assert path.read_bytes() == b"2"
    assert not list(path.parent.glob(".tfenv-lock-*"))


# Links and permissions


def test_a_link_to_nothing_is_at_no_version(env, path, tmp_path):
    (tmp_path / "link").symlink_to(path)
    version = env.file_info(tmp_path / "link").version
    path.unlink()
    with pytest.raises(errors.AbortedError):
        env.write_file(tmp_path / "link", b"1", if_version=version)
    assert os.listdir(tmp_path) == ["link"]


def test_a_link_that_now_leads_elsewhere_is_at_another_version(env, path, tmp_path):
    (tmp_path / "twin").write_bytes(b"0")
    (tmp_path / "link").symlink_to("twin")
    with pytest.raises(errors.AbortedError):
        env.write_file(tmp_path / "link", b"1", if_version=env.file_info(path).version)


def test_a_hard_link_keeps_the_old_content(env, path, tmp_path):
    os.link(path, tmp_path / "backup")
    replace(env, path, b"1")
    assert (path.read_bytes(), (tmp_path / "backup").read_bytes()) == (b"1", b"0")


def test_list_files_follows_links_to_files_alone(env, path, tmp_path):
    for name, target in {"file": "f", "folder": ".", "nothing": "absent", "loop": "loop"}.items():
        (tmp_path / name).symlink_to(target)
    listed = {Path(info.path).name: info.version for info in env.list_files(tmp_path)}
    assert listed == dict.fromkeys(["f", "file"], env.file_info(path).version)


@contextlib.contextmanager
def without_privileges():
    is_root = os.geteuid() == 0
    if is_root:
        os.seteuid(NOBODY)
    try:
        yield
    finally:
        if is_root:
            os.seteuid(0)


@pytest.fixture
def shared(env):
    """A file in a folder that every user may change."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o777)
        Path(folder, "f").write_bytes(b"")
        replace(
            env, Path(folder, "f"), b"0"
        )  # Another user might be unable to import what it needs.
        yield Path(folder, "f")


def test_a_read_only_file_is_replaced_and_keeps_its_bits(env, shared):
    shared.chmod(0o444)
    with without_privileges():
        replace(env, shared, b"1")
    assert (shared.read_bytes(), shared.stat().st_mode & 0o777) == (b"1", 0o444)


def test_a_read_only_folder_refuses_the_write(env, shared):
    shared.parent.chmod(0o555)
    with without_privileges(), pytest.raises(errors.PermissionDeniedError) as raised:
        replace(env, shared, b"1")
    assert raised.value.filename == str(shared)
    assert shared.read_bytes() == b"0"


def test_another_users_lock_file_harms_nothing(env, shared):
    script(KILLED_WRITER, shared, "before").wait()
    (lock,) = shared.parent.glob(".tfenv-lock-*")
    lock.chmod(0o444)
    with without_privileges():
        replace(env, shared, b"2")
    assert shared.read_bytes() == b"2"


# Where it cannot be promised


def test_a_wrapper_without_versions_refuses(env, path):
    version = env.file_info(path).version
    wrap(env, "file", HandWritten)
    assert env.file_info(path).version is None
    with pytest.raises(errors.UnimplementedError, match="versions"):
        env.write_file(path, b"1", if_version=version)
    assert (path.read_bytes(), os.listdir(path.parent)) == (b"0", ["f"])


@pytest.mark.parametrize("promise", ["has_locks", "atomic_rename"])
def test_a_filesystem_with_only_one_promise_refuses(env, path, promise):
    class Weak(ForwardingFileSystem):
        def describe(self, path):
            return FsInfo(type="weak", **{promise: True})

    wrap(env, "file", Weak)
    with pytest.raises(errors.UnimplementedError, match="weak"):
        replace(env, path, b"1")
    assert (path.read_bytes(), os.listdir(path.parent)) == (b"0", ["f"])
