import gc
import pickle
import subprocess
import sys
import threading
import tracemalloc
import warnings

import fsspec
import pytest

from tests.testing.disk.helpers import contents
from tfenv import Env, errors
from tfenv.testing import FakeClock, FakeEnv


def test_starts_with_root_and_tmp():
    env = FakeEnv(7, cpu_count=2, memory_limit=1 << 30)
    assert isinstance(env, Env)
    assert isinstance(env.clock, FakeClock)
    assert contents(env, "/tmp") == {}
    assert env.get_children("/") == env.crash().get_children("/") == ["tmp"]
    assert env.local_temp_directories() == ["/tmp"]
    assert (env.now_seconds(), env.cpu_count(), env.memory_limit()) == (7, 2, 1 << 30)
    assert (FakeEnv().cpu_count(), FakeEnv().memory_limit()) == (4, None)


@pytest.mark.parametrize(
    "options", [{"cpu_count": 0}, {"memory_limit": -1}, {"seed": "x"}, {"now": float("nan")}]
)
def test_a_bad_option_is_named(options):
    with pytest.raises(errors.InvalidArgumentError, match=next(iter(options))):
        FakeEnv(**options)


@pytest.mark.parametrize("path", ["/tmp/f", "s3://bucket/f"])
def test_files_are_stamped_from_the_clock(path):
    env = FakeEnv(100)
    env.advance(5)
    env.write_file(path, b"1")
    env.set_now_seconds(200)
    assert env.stat(path).mtime_nsec == 105 * 10**9
    env.step_wall_clock(-150)
    env.write_file(path, b"2")
    assert env.stat(path).mtime_nsec == 50 * 10**9


def test_wait_idle_needs_the_simulator():
    with pytest.raises(errors.FailedPreconditionError, match="simulate"):
        FakeEnv().wait_idle()


def test_temporary_names_follow_the_seed():
    def names(seed):
        env = FakeEnv(seed=seed)
        with env.new_writable_file("/tmp/f", atomic=True):
            env.temp_file_name(".txt")
            env.temp_file_name()
            return env.get_children("/tmp")

    assert len(names(1)) == 3
    assert names(1) == names(1)
    assert set(names(1)).isdisjoint(names(2))


def test_nothing_is_shared_with_the_machine_or_another_fake(tmp_path):
    env, other = FakeEnv(), FakeEnv()
    env.recursively_create_dir(tmp_path)
    for path in (tmp_path / "f", "memory://private/f", "https://host.invalid/f", "hdfs:///f"):
        env.write_file(path, b"data")
        assert env.read_file(path) == b"data"
        assert not other.file_exists(path)
    assert list(tmp_path.iterdir()) == []
    assert not fsspec.filesystem("memory").exists("/private/f")


def test_aliases_share_a_store_and_families_do_not():
    env = FakeEnv()
    env.write_file("gcs://b/k", b"g")
    env.write_file("relative", b"r")
    assert env.read_file("gs://b/k") == b"g"
    assert not env.file_exists("s3://b/k")
    assert env.read_file("file:///relative") == b"r"
    assert [env.fs_type(url) for url in ("gcs://b", "s3a://b", "ram://")] == ["gs", "s3", "memory"]


@pytest.mark.parametrize(
    "url",
    ["s3://b/k?versionId=1", "s3://b/" + "é" * 513, "gs://b/a\nb", "s3://b/a/../c", "s3://"],
)
def test_keys_that_the_real_store_refuses(url):
    with pytest.raises(errors.InvalidArgumentError):
        FakeEnv().write_file(url, b"")


def test_listing_an_object_store_skips_whole_directories():
    env = FakeEnv()
    names = ["a.txt", "a/1", "a/b/2", "a0", "ab/3", "k" * 1024]
    for name in names:
        env.write_file(f"s3://b/{name}", b"")
    assert env.get_children("s3://b") == ["a", "a.txt", "a0", "ab", "k" * 1024]
    assert env.get_children("s3://b/a") == ["1", "b"]
    assert env.get_children("s3://any-other-bucket") == []


def test_sftp_has_a_posix_tree_for_each_host():
    env = FakeEnv()
    with pytest.raises(errors.NotFoundError):
        env.write_file("sftp://one/folder/f", b"")
    env.recursively_create_dir("sftp://one/folder")
    env.write_file("sftp://user:secret@one:22/folder/f", b"data", atomic=True)
    assert env.read_file("ssh://one/folder/f") == b"data"
    assert env.get_children("sftp://two") == []
    assert env.fs_type("sftp://one/folder") == "sftp"
    with pytest.raises(errors.UnimplementedError), env.lock_file("sftp://one/lock"):
        pass


def test_an_fsspec_filesystem_can_be_registered():
    env, fs = FakeEnv(), fsspec.filesystem("memory")
    fs.pipe_file("/fake-env-test/f", b"data")
    env.register_file_system("mine", fs)
    try:
        assert env.read_file("mine://fake-env-test/f") == b"data"
    finally:
        fs.rm("/fake-env-test", recursive=True)


@pytest.mark.parametrize("path", ["/", "/tmp/..", "/mnt", "//mnt/", "s3://bucket", "memory://"])
def test_roots_and_mount_points_cannot_be_deleted(path):
    env = FakeEnv()
    env.mount("/mnt")
    env.write_file("/mnt/f", b"")
    with pytest.raises(errors.InvalidArgumentError):
        env.delete_recursively(path)
    assert env.file_exists("/mnt/f")


@pytest.mark.slow
def test_a_deep_tree():
    env, deep = FakeEnv(), "/tmp" + "/d" * 1500
    env.recursively_create_dir(deep)
    with env.record() as run:
        env.write_file(f"{deep}/f", b"")
    assert [state.env.file_exists(f"{deep}/f") for state in run.crash_states()] == [False, True]
    env.delete_recursively("/tmp/d")
    assert env.get_children("/tmp") == []


def test_a_lock_makes_other_threads_wait():
    env, order, asking = FakeEnv(), [], threading.Event()

    def second():
        asking.set()
        with env.lock_file("/tmp/lock"):
            order.append("second")

    with env.lock_file("/tmp/lock"):
        thread = env.start_thread(second)
        asking.wait()
        with pytest.raises(errors.DeadlineExceededError):
            thread.join(0.05)
        order.append("first")
    thread.join()
    assert order == ["first", "second"]


def test_threads_lose_no_appends():
    env = FakeEnv()

    def work(letter):
        for _ in range(300):
            with env.new_appendable_file("/tmp/log") as log:
                log.append(letter)
            env.write_file("/tmp/last", letter * 10, atomic=True)
            assert len(set(env.crash().read_file("/tmp/last"))) == 1

    for thread in [env.start_thread(work, letter) for letter in (b"a", b"b", b"c")]:
        thread.join()
    assert sorted(env.read_file("/tmp/log")) == sorted(b"abc" * 300)


@pytest.mark.slow
@pytest.mark.parametrize("threshold", range(1, 40, 3))
def test_handles_may_be_collected_at_any_moment(threshold):
    env, thresholds = FakeEnv(), gc.get_threshold()
    with warnings.catch_warnings(action="ignore"):
        gc.set_threshold(threshold, 1, 1)
        try:
            for _ in range(30):
                cycle = [env.new_appendable_file("/tmp/log")]
                cycle += [env.new_writable_file("/tmp/dropped", atomic=True), cycle]
                cycle[0].append(b"dropped.")
                del cycle
                with env.new_appendable_file("/tmp/log") as log:
                    log.append(b"kept.")
                env.sync_dir("/tmp")
                env.get_children("/tmp")
                env.crash()
        finally:
            gc.set_threshold(*thresholds)
            gc.collect()
    assert (
        sorted(env.read_file("/tmp/log").split(b".")) == [b""] + [b"dropped"] * 30 + [b"kept"] * 30
    )
    assert env.get_children("/tmp") == ["log"]
    assert gc.isenabled()


@pytest.mark.slow
def test_memory_stays_flat_when_nothing_is_synced():
    env = FakeEnv()
    env.create_dir("/tmp/out")

    def peak_while_churning(rounds):
        tracemalloc.start()
        for number in range(rounds):
            env.write_file(f"/tmp/{number}", bytes(100))
            env.rename_file(f"/tmp/{number}", "/tmp/out/latest")
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak

    assert peak_while_churning(10_000) < 2 * peak_while_churning(2500)


def test_it_refuses_to_be_sent_to_another_process():
    with pytest.raises(TypeError, match="FakeEnv cannot be pickled"):
        pickle.dumps(FakeEnv())


def test_it_needs_no_test_library_and_no_backend():
    program = """
import sys
from tfenv.testing import FakeEnv
env = FakeEnv()
with env.record() as run:
    env.write_file("s3://b/k", b"")
assert len(list(run.crash_states())) == 2
print({"pytest", "freezegun", "fsspec"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"


def test_two_disks_in_use_at_once_leave_the_collector_on(monkeypatch):
    first, second = FakeEnv()._disk.lock, FakeEnv()._disk.lock
    really_enabled = gc.isenabled

    def first_leaves_just_after_the_reading():
        enabled = really_enabled()
        first.__exit__()
        return enabled

    first.__enter__()
    monkeypatch.setattr(gc, "isenabled", first_leaves_just_after_the_reading)
    with second:
        monkeypatch.undo()
    enabled = gc.isenabled()
    gc.enable()
    assert enabled
