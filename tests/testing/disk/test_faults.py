import errno
from pathlib import PurePosixPath

import pytest

from tests.testing.disk.helpers import append, contents, write_synced
from tfenv import errors
from tfenv.fs import RetryingFileSystem
from tfenv.testing import FakeEnv

OPERATIONS = {
    "open": lambda env, top: env.new_random_access_file(f"{top}/f"),
    "read": lambda env, top: env.read_file(f"{top}/f"),
    "write": lambda env, top: env.write_file(f"{top}/f", b"new"),
    "sync": lambda env, top: env.sync_dir(f"{top}/d"),
    "close": lambda env, top: env.write_file(f"{top}/f", b"new"),
    "rename": lambda env, top: env.rename_file(f"{top}/f", f"{top}/g"),
    "delete": lambda env, top: env.delete_file(f"{top}/f"),
    "mkdir": lambda env, top: env.recursively_create_dir(f"{top}/e"),
    "list": lambda env, top: env.get_children(f"{top}/d"),
    "stat": lambda env, top: env.file_exists(f"{top}/f"),
}


@pytest.fixture(params=["/tmp", "s3://bucket"])
def top(request, fake_env):
    fake_env.write_file(f"{request.param}/f", b"old", atomic=True)
    fake_env.create_dir(f"{request.param}/d")
    return request.param


def fails(call, *arguments):
    try:
        call(*arguments)
    except errors.OpError:
        return True
    return False


@pytest.mark.parametrize("when", ["before", "partway", "after"])
@pytest.mark.parametrize("op", OPERATIONS)
def test_each_operation_can_fail(fake_env, top, op, when):
    for name in (op, "*"):
        fault = fake_env.faults.add(name, f"{top}/*", error=errno.EDQUOT, when=when)
        with pytest.raises(errors.ResourceExhaustedError) as caught:
            OPERATIONS[op](fake_env, top)
        assert fault.hits == 1
        assert caught.value.filename.startswith(top)
        fault.remove()
        fault.remove()
        if fake_env.file_exists(f"{top}/e"):
            fake_env.delete_dir(f"{top}/e")
        fake_env.write_file(f"{top}/f", b"old")


def test_other_operations_and_paths_are_left_alone(fake_env, top):
    fault = fake_env.faults.add("delete", "*.wal")
    fake_env.write_file(f"{top}/a.wal", b"")
    fake_env.delete_file(f"{top}/f")
    assert fault.hits == 0
    with pytest.raises(errors.UnknownError) as caught:
        fake_env.delete_file(f"{top}/a.wal")
    assert caught.value.errno == errno.EIO


@pytest.mark.parametrize("pattern", ["/tmp/a[1]", PurePosixPath("/tmp/a[1]"), "file:///tmp/a*"])
def test_a_path_matches_itself(fake_env, pattern):
    fake_env.faults.add("open", pattern)
    assert fails(fake_env.write_file, "file:///tmp/a[1]", b"")


@pytest.mark.parametrize("when, left", [("before", b""), ("partway", b"12"), ("after", b"1234")])
def test_when_decides_how_much_is_written(fake_env, when, left):
    fake_env.faults.add("write", when=when)
    assert fails(fake_env.write_file, "/tmp/f", b"1234")
    assert fake_env.read_file("/tmp/f") == left


@pytest.mark.parametrize("side", ["f", "g"])
@pytest.mark.parametrize("when", ["before", "partway", "after"])
def test_only_an_object_can_be_half_renamed(fake_env, top, when, side):
    fake_env.faults.add("rename", f"*/{side}", when=when)
    assert fails(fake_env.rename_file, f"{top}/f", f"{top}/g")
    halfway = ["f", "g"] if "://" in top else ["f"]
    left = {"before": ["f"], "partway": halfway, "after": ["g"]}[when]
    assert fake_env.get_children(top) == ["d", *left]


@pytest.mark.parametrize("when, left", [("before", b"old"), ("after", b"new")])
def test_an_upload_may_succeed_and_still_report_failure(fake_env, when, left):
    fake_env.write_file("s3://b/k", b"old")
    fake_env.faults.add("close", when=when, error=errno.ETIMEDOUT)
    with pytest.raises(TimeoutError):
        fake_env.write_file("s3://b/k", b"new")
    assert fake_env.read_file("s3://b/k") == left


@pytest.mark.parametrize("when", ["before", "partway", "after"])
def test_an_atomic_write_is_whole_whichever_step_fails(top, when):
    seen = set()
    for nth in range(1, 20):
        env = FakeEnv()
        env.write_file(f"{top}/f", b"old", atomic=True)
        fault = env.faults.add("*", f"{top}/f", nth=nth, when=when)
        try:
            env.write_file(f"{top}/f", b"new", atomic=True)
        except errors.OpError as error:
            assert error.filename == f"{top}/f"
        fault.remove()
        for machine in (env, env.crash()):
            assert contents(machine, top) in ({"f": b"old"}, {"f": b"new"})
            seen.add((fault.hits, machine.read_file(f"{top}/f")))
    assert seen >= {(1, b"old"), (0, b"new")}
    assert (0, b"old") not in seen


@pytest.mark.parametrize("op", ["open", "read", "write", "close"])
def test_a_failed_copy_keeps_the_old_file(fake_env, top, op):
    fake_env.write_file(f"{top}/g", b"new")
    fault = fake_env.faults.add(op)
    assert fails(fake_env.copy_file, f"{top}/g", f"{top}/f")
    fault.remove()
    assert contents(fake_env, top) == {"d": None, "f": b"old", "g": b"new"}


def test_a_recursive_deletion_goes_on_past_a_fault(fake_env, top):
    for name in "abc":
        fake_env.write_file(f"{top}/d/{name}", b"")
    fake_env.faults.add("delete", "*/b", error=errno.EACCES)
    with pytest.raises(PermissionError) as caught:
        fake_env.delete_recursively(f"{top}/d")
    assert (caught.value.undeleted_files, caught.value.undeleted_dirs) == (1, 1)
    assert fake_env.get_children(f"{top}/d") == ["b"]


def test_a_fault_reaches_files_that_are_open_already(fake_env, top):
    with fake_env.new_random_access_file(f"{top}/f") as file:
        fake_env.faults.add("read", nth=2)
        assert [fails(file.read, 0, 1) for _ in range(3)] == [False, True, False]


def test_each_fault_counts_calls_for_itself(fake_env):
    faults = [fake_env.faults.add("stat", nth=nth) for nth in (1, 3)]
    assert [fails(fake_env.stat, "/") for _ in range(4)] == [True, False, True, False]
    assert [fault.hits for fault in faults] == [1, 1]


def test_a_failed_open_or_lock_holds_nothing(fake_env):
    fake_env.mount("/tmp", capacity=3)
    fake_env.write_file("/tmp/f", b"abc")
    fault = fake_env.faults.add("open", when="after")
    assert fails(fake_env.new_random_access_file, "/tmp/f")
    assert fails(fake_env.new_appendable_file, "/tmp/f")
    assert fails(fake_env.lock_file("/tmp/f").__enter__)
    fault.remove()
    with fake_env.lock_file("/tmp/f", timeout=0):
        fake_env.delete_file("/tmp/f")
    assert fake_env.fs_info("/tmp").free_bytes == 3


def test_a_failure_to_open_comes_before_a_fault_in_reading(fake_env):
    fault = fake_env.faults.add("read")
    with pytest.raises(errors.NotFoundError):
        fake_env.read_file("/missing")
    assert fault.hits == 0
    fault.remove()


def test_a_fault_in_an_atomic_write_may_name_its_directory(fake_env):
    fake_env.faults.add("sync", "/tmp")
    assert fails(lambda: fake_env.write_file("/tmp/f", b"new", atomic=True))
    assert contents(fake_env, "/tmp") == {"f": b"new"}
    assert contents(fake_env.crash(), "/tmp") == {}


def test_chance_follows_the_seed_and_no_other_rule():
    def failures(seed, *other_rules):
        env = FakeEnv(seed=seed)
        for op in other_rules:
            env.faults.add(op, probability=0.5, error=None)
        env.faults.add("stat", probability=0.3)
        return [(env.get_children("/"), fails(env.stat, "/"))[1] for _ in range(200)]

    assert failures(1) == failures(1, "list", "*") != failures(2)
    assert 35 < sum(failures(1)) < 85


def test_a_delay_passes_on_the_fake_clock_with_the_disk_free(fake_env):
    fault = fake_env.faults.add("write", "/tmp/slow", error=None, delay=30, when="partway")
    thread = fake_env.start_thread(fake_env.write_file, "/tmp/slow", b"1234")
    fake_env.clock.wait_for_sleepers(1)
    assert fake_env.read_file("/tmp/slow") == b"12"
    fake_env.advance(30)
    thread.join()
    assert (fake_env.read_file("/tmp/slow"), fault.hits) == (b"1234", 1)
    fake_env.write_file("/tmp/slow", b"")
    assert fake_env.now_seconds() == 60


def test_retries_can_be_tested_with_faults(fake_env):
    fake_env.write_file("s3://b/k", b"data")
    fake_env.register_file_system(
        "s3", RetryingFileSystem(fake_env.get_file_system("s3"), clock=fake_env.clock)
    )
    fault = fake_env.faults.add("read", error=errno.ECONNRESET, nth=1)
    assert (fake_env.read_file("s3://b/k"), fault.hits) == (b"data", 1)


@pytest.mark.parametrize("when, durable", [("before", b"one"), ("after", b"onetwo")])
def test_after_a_failed_sync_the_bytes_are_readable_and_not_durable(fake_env, when, durable):
    write_synced(fake_env, "/tmp/log", b"one")
    fake_env.sync_dir("/tmp")
    fake_env.faults.add("sync", nth=1, when=when)
    with pytest.raises(errors.UnknownError):
        append(fake_env, "/tmp/log", b"two", sync=True)
    append(fake_env, "/tmp/log", b"", sync=True)
    assert fake_env.read_file("/tmp/log") == b"onetwo"
    assert fake_env.crash().read_file("/tmp/log") == durable
    append(fake_env, "/tmp/log", b"!", sync=True)
    assert fake_env.crash().read_file("/tmp/log") == durable.ljust(6, b"\0") + b"!"
    write_synced(fake_env, "/tmp/log", b"rewritten")
    assert fake_env.crash().read_file("/tmp/log") == b"rewritten"


@pytest.mark.parametrize(
    "options, named",
    [
        ({"op": "fsync"}, "op must be one of open, read"),
        ({"when": "during"}, "when"),
        ({"error": OSError()}, "errno"),
        ({"error": 0}, "errno"),
        ({"nth": 0}, "nth"),
        ({"probability": 1.5}, "probability"),
        ({"probability": float("nan")}, "probability"),
        ({"nth": 1, "probability": 0.5}, "not both"),
        ({"delay": -1}, "delay"),
    ],
)
def test_a_bad_rule_is_refused(fake_env, options, named):
    with pytest.raises(errors.InvalidArgumentError, match=named):
        fake_env.faults.add(**{"op": "*"} | options)
    fake_env.write_file("/tmp/f", b"")


@pytest.mark.parametrize("top", ["/tmp/d", "s3://bucket/d"])
def test_a_tree_that_cannot_be_listed_is_not_deleted(top):
    env = FakeEnv()
    env.create_dir(top)
    env.write_file(f"{top}/f", b"data")
    env.faults.add("list", top, error=errno.EACCES)
    with pytest.raises(errors.PermissionDeniedError) as caught:
        env.delete_recursively(top)
    assert caught.value.undeleted_dirs == 1
    assert env.read_file(f"{top}/f") == b"data"


@pytest.mark.parametrize(("nth", "failed"), [(None, [1, 2]), (3, [3, 4])])
def test_times_limits_a_fault(fake_env, top, nth, failed):
    fault = fake_env.faults.add("read", nth=nth, times=2)
    assert [call for call in range(1, 8) if fails(fake_env.read_file, f"{top}/f")] == failed
    assert fault.hits == 2


def test_times_keeps_the_first_of_the_calls_that_probability_picks():
    def failed(**limit):
        env = FakeEnv()
        env.faults.add("stat", probability=0.3, **limit)
        return [call for call in range(50) if fails(env.stat, "/tmp")]

    assert len(failed()) > 3 and failed(times=3) == failed()[:3]


def test_times_counts_only_real_firings(fake_env):
    faults = [fake_env.faults.add("stat", times=2) for _ in range(2)]
    assert [fails(fake_env.stat, "/tmp") for _ in range(5)] == [True] * 4 + [False]
    assert [fault.hits for fault in faults] == [2, 2]


def test_times_holds_for_calls_that_overlap(sim_env):
    sim_env.faults.add("stat", error=None, delay=1)
    fault = sim_env.faults.add("stat", when="after", times=2)
    threads = [sim_env.start_thread(fails, sim_env.stat, "/tmp") for _ in range(6)]
    assert sum(thread.join() for thread in threads) == fault.hits == 2


@pytest.mark.parametrize("times", [0, -1, 1.5, "2"])
def test_times_must_be_a_positive_integer(fake_env, times):
    with pytest.raises(errors.InvalidArgumentError, match="times"):
        fake_env.faults.add("read", times=times)
