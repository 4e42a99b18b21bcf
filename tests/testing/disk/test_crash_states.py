import contextlib
import gc
import itertools
import os
import random
import subprocess
import sys
import tracemalloc

import pytest

from tests.support.namespace import ROOT
from tests.testing.disk.helpers import append, contents, populate, random_step, write_synced
from tfenv import errors
from tfenv.testing import FakeEnv
from tfenv.testing._crash.sampling import StateSampler


def disks(run, top="/tmp", **options):
    return [contents(state.env, top) for state in run.crash_states(**options)]


def frozen(tree):
    return frozenset(tree.items())


def test_what_exists_at_the_start_is_durable(fake_env):
    fake_env.write_file("/tmp/f", b"never synced")
    with pytest.raises(errors.FailedPreconditionError, match="no change"), fake_env.record() as run:
        pass
    assert disks(run) == [{"f": b"never synced"}]
    with fake_env.crash().record():
        pass  # A recovery may have nothing to do.
    assert run.exhaustive


def test_an_append_may_be_lost_torn_or_hold_zeros(fake_env):
    fake_env.write_file("/tmp/f", b"old:")
    with fake_env.record() as run:
        append(fake_env, "/tmp/f", b"123456")
    tails = {b"", b"1", b"123", b"12345", b"123456", bytes(6), b"123\0\0\0", b"\0\0\x00456"}
    assert sorted(disk["f"] for disk in disks(run)) == sorted(b"old:" + tail for tail in tails)


def test_a_large_write_tears_at_blocks(fake_env):
    fake_env.write_file("/tmp/f", b"o" * 96)
    with fake_env.record() as run:
        append(fake_env, "/tmp/f", b"n" * 10_000)
    found = {disk["f"][96:] for disk in disks(run)}
    assert {b"n" * 4000, b"n" * 8096, b"n" * 4000 + bytes(4096) + b"n" * 1904} <= found


def test_writes_and_truncations_are_reordered(fake_env):
    fake_env.write_file("/tmp/f", b"old!")
    with fake_env.record() as run, fake_env.new_writable_file("/tmp/f") as file:
        for byte in (b"1", b"2"):
            file.append(byte)
            file.flush()
    assert {b"old!", b"", b"12", b"\x002", b"12d!", b"o2d!", b"ol"} <= {
        disk["f"] for disk in disks(run)
    }


def test_changes_to_different_names_are_independent(fake_env):
    for name in "ab":
        fake_env.write_file(f"/tmp/{name}", b"")
    with fake_env.record() as run:
        fake_env.delete_file("/tmp/a")
        fake_env.rename_file("/tmp/b", "/tmp/c")
        fake_env.create_dir("/tmp/d")
    expected = map("".join, itertools.product(["a", ""], "bc", ["d", ""]))
    assert sorted("".join(sorted(disk)) for disk in disks(run)) == sorted(expected)


@pytest.mark.parametrize("kind", ["ext4", "btrfs"])
def test_only_btrfs_tears_a_rename(fake_env, kind):
    fake_env.mount("/", type=kind)
    fake_env.write_file("/old", b"moved")
    fake_env.write_file("/tmp/new", b"replaced")
    with fake_env.record() as run:
        fake_env.rename_file("/old", "/tmp/new")
    found = {
        (s.env.file_exists("/old"), contents(s.env, "/tmp").get("new")) for s in run.crash_states()
    }
    torn = {(True, None), (True, b"moved")} if kind == "btrfs" else set()
    assert found == {(True, b"replaced"), (False, b"moved")} | torn


def test_marks_are_those_before_the_cut_and_each_pair_comes_once(fake_env):
    with fake_env.record() as run:
        run.mark(["unhashable"])
        fake_env.create_dir("/tmp/d")
        fake_env.sync_dir("/tmp")
        fake_env.advance(5)
        run.mark(2)
    found = [
        (s.marks, s.env.file_exists("/tmp/d"), s.env.now_seconds()) for s in run.crash_states()
    ]
    first = ["unhashable"]
    assert found == [
        ((), False, 0),
        ((first,), False, 0),
        ((first,), True, 0),
        ((first, 2), True, 5),
    ]


def test_objects_are_whole_and_their_rename_has_two_steps(fake_env):
    fake_env.write_file("s3://b/k", b"old")
    with fake_env.record() as run:
        fake_env.write_file("s3://b/k", b"new")
        fake_env.rename_file("s3://b/k", "s3://b/l")
    steps = [{"k": b"old"}, {"k": b"new"}, {"k": b"new", "l": b"new"}, {"l": b"new"}]
    assert disks(run, "s3://b") == steps


@pytest.mark.parametrize("top", ["memory://d", "/run"])
def test_memory_keeps_nothing_and_the_state_says_so(fake_env, top):
    fake_env.mount("/run", type="tmpfs")
    with fake_env.record() as run:
        for number in range(50):
            fake_env.write_file(f"{top}/{number}", b"data", atomic=True)
        run.mark("saved")
    assert disks(run, top) == [{}, {}]
    assert "only memory" in str(list(run.crash_states())[-1])


def test_a_failed_sync_leaves_its_bytes_at_risk_for_good(fake_env):
    fake_env.write_file("/tmp/log", b"")
    fake_env.faults.add("sync", nth=1)
    with fake_env.record() as run:
        with pytest.raises(errors.UnknownError):
            append(fake_env, "/tmp/log", b"a", sync=True)
        append(fake_env, "/tmp/log", b"b", sync=True)
        run.mark("retried")
        write_synced(fake_env, "/tmp/log", b"cd")
        run.mark("rewritten")
    states = {(s.marks[-1], s.env.read_file("/tmp/log")): s for s in run.crash_states() if s.marks}
    assert "the sync of the file '/tmp/log' failed" in str(states["retried", b"\0b"])
    assert [data for mark, data in states if mark == "rewritten"] == [b"cd"]


def test_a_file_that_was_deleted_before_the_block_may_still_be_written(fake_env):
    with fake_env.new_writable_file("/tmp/scratch") as file:
        fake_env.delete_file("/tmp/scratch")
        with fake_env.record() as run:
            file.append(b"data")
            file.sync()
    assert disks(run) == [{}]


def test_states_are_private_and_outlast_later_changes(fake_env):
    with fake_env.record() as run:
        fake_env.write_file("/tmp/f", b"data")
    before = disks(run)
    for state in run.crash_states():
        append(state.env, "/tmp/f", b"scribble", sync=True)
    append(fake_env, "/tmp/f", b"later", sync=True)
    fake_env.sync_dir("/tmp")
    assert disks(run) == before


def test_recovery_can_be_recorded_in_its_turn(fake_env):
    with fake_env.record() as run:
        fake_env.write_file("/tmp/f", b"one", atomic=True)
    for state in run.crash_states():
        with state.env.record() as again:
            state.env.write_file("/tmp/f", b"two", atomic=True)
        assert {b"two"} <= {disk.get("f") for disk in disks(again)} <= {None, b"one", b"two"}


def test_misuse_is_refused(fake_env):
    with pytest.raises(KeyError), fake_env.record() as run:
        with pytest.raises(errors.FailedPreconditionError, match="already"), fake_env.record():
            pass
        with pytest.raises(errors.FailedPreconditionError, match="after the record"):
            run.crash_states()
        fake_env.create_dir("/tmp/d")
        raise KeyError
    with pytest.raises(errors.FailedPreconditionError, match="inside the record"):
        run.mark(1)
    with pytest.raises(errors.InvalidArgumentError, match="limit"):
        run.crash_states(limit=0)
    assert disks(run) == [{}, {"d": None}]


def test_a_description_names_the_cut_the_line_and_the_missing_sync(fake_env, monkeypatch):
    monkeypatch.chdir(ROOT)
    with fake_env.record() as run:
        line = sys._getframe().f_lineno
        fake_env.create_dir("/tmp/a\n\x1b")
        run.mark("saved")
    (state,) = (s for s in run.crash_states() if s.marks and not s.env.get_children("/tmp"))
    here = os.path.relpath(__file__)
    assert str(state).splitlines() == [
        "Power cut after mark('saved')",
        f'  {here}:{line + 2}: run.mark("saved")',
        "Marks passed: 'saved'",
        "Because the directory '/tmp' was never synced:",
        r"  lost the creation of '/tmp/a\n\x1b'",
        rf'    {here}:{line + 1}: fake_env.create_dir("/tmp/a\n\x1b")',
        "ext4, XFS and Btrfs can leave this state.",
    ]
    assert "'/tmp' was never synced" in repr(state)
    assert f"test_crash_states.py:{line + 1}" in repr(state)


def test_a_description_says_when_a_sync_came_too_early_and_stays_short(fake_env):
    with fake_env.record() as run, fake_env.new_writable_file("/tmp/log") as log:
        log.append(b"synced")
        log.sync()
        fake_env.sync_dir("/tmp")
        for _ in range(30):
            log.append(b"more")
            log.flush()
        run.mark("done")
    states = (state for state in run.crash_states() if state.marks)
    text = str(next(state for state in states if state.env.read_file("/tmp/log") == b"synced"))
    assert "Because the file '/tmp/log' was never synced afterwards:" in text
    assert "  lost the 4-byte write at offset 6 of '/tmp/log'" in text
    assert text.splitlines()[-2] == "And 18 more changes were lost."


def test_a_description_hides_passwords(fake_env):
    with fake_env.record() as run:
        fake_env.write_file("sftp://user:" + "secret@host/f", b"data")
        fake_env.write_file("https://host/f?token=" + "secret", b"data")
    for state in run.crash_states():
        assert "secret" not in repr(state)
        assert not any("secret" in line and ".py:" not in line for line in str(state).splitlines())


def careless(env, files=4):
    with env.record() as run:
        for number in range(files):
            env.write_file(f"/tmp/{number}", b"contents")
            run.mark(number)
    return run


def test_the_limit_is_exact_and_exhaustive_says_whether_it_cut_in(fake_env):
    run = careless(fake_env, files=2)
    assert run.exhaustive
    total = len(disks(run))
    assert total == 9 + 9**2 + 9**2
    for limit in (1, 2, 7, total - 1, total, total + 1):
        states = run.crash_states(limit)
        assert run.exhaustive == (limit >= total)
        assert len(list(states)) == min(limit, total)


@pytest.mark.slow
def test_a_sample_is_lazy_spread_and_small(fake_env):
    run = careless(fake_env, files=60)
    assert next(run.crash_states(limit=10**12)).marks == ()
    tracemalloc.start()
    cuts = {len(state.marks) for state in run.crash_states(limit=1000)}
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert cuts == set(range(61))
    assert not run.exhaustive
    assert peak < 5 << 20


@pytest.mark.slow
def test_many_routes_to_few_states_are_still_exhausted(fake_env):
    with fake_env.record() as run:
        for _ in range(40):
            fake_env.write_file("/tmp/f", b"same")
            fake_env.create_dir("/tmp/d")
            fake_env.delete_dir("/tmp/d")
    assert len(disks(run)) == 2 * 9
    assert run.exhaustive


@pytest.mark.slow
def test_the_seed_fixes_the_sample_in_any_process():
    program = """
import hashlib, sys
from tests.testing.disk.test_crash_states import FakeEnv, careless, disks
sample = disks(careless(FakeEnv(seed=int(sys.argv[1])), 12), limit=300)
print(hashlib.sha256(repr(sample).encode()).hexdigest())
"""

    def digest(seed, hash_seed):
        environment = os.environ | {"PYTHONHASHSEED": hash_seed}
        command = [sys.executable, "-c", program, seed]
        return subprocess.check_output(command, env=environment, cwd=ROOT)

    assert digest("1", "1") == digest("1", "2") != digest("2", "1")


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(40))
def test_a_kill_and_a_crash_at_each_step_are_among_the_states(seed):
    env, chance, expected = FakeEnv(), random.Random(seed), set()
    populate(env, "/w")
    with env.record() as run:
        for step in range(1, 5):
            random_step(env, "/w", chance)
            run.mark(step)
            expected |= {(step, frozen(contents(each, "/w"))) for each in (env, env.crash())}
    found = [(len(s.marks), frozen(contents(s.env, "/w"))) for s in run.crash_states(50_000)]
    assert run.exhaustive
    assert len(found) == len(set(found))
    assert expected <= set(found)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["ext4", "btrfs"])
@pytest.mark.parametrize("seed", range(15))
def test_the_listing_alone_finds_all_that_chance_does(seed, kind, monkeypatch):
    env, chance = FakeEnv(), random.Random(f"listing/{seed}")
    env.mount("/", type=kind)
    populate(env, "/w")
    with env.record() as run:
        for _ in range(4):
            random_step(env, "/w", chance)
    everything = set(map(frozen, disks(run, "/w", limit=50_000)))
    for stage in ("_plain", "_drawn"):
        monkeypatch.setattr(StateSampler, stage, lambda self: ())
    assert set(map(frozen, disks(run, "/w", limit=50_000))) == everything


def move_something(env, chance):
    """Rename, make, remove or sync, and never replace a file."""
    paths = ["/w", *(f"/w/{path}" for path in contents(env, "/w"))]
    old, new = chance.choice(paths[1:]), f"{chance.choice(paths)}/{chance.choice('xab')}"
    match chance.randrange(6):
        case 0:
            env.create_dir(new)
        case 1:
            env.delete_dir(old)
        case 2:
            env.sync_dir(chance.choice(paths))
        case _:
            env.rename_file(old, new, overwrite=env.is_directory(new))


@pytest.mark.parametrize("seed", range(60))
def test_moves_never_lose_or_double_a_durable_file(seed):
    def files_of(env):
        return sorted(filter(None, contents(env, "/w").values()))

    env, chance, crashes = FakeEnv(), random.Random(seed), set()
    populate(env, "/w")
    with env.record() as run:
        for _ in range(40):
            with contextlib.suppress(errors.OpError):
                move_something(env, chance)
            crashes.add(frozen(contents(env.crash(), "/w")))
    at_the_end = files_of(env)
    for state in run.crash_states():
        assert files_of(state.env) == at_the_end, str(state)
        crashes.discard(frozen(contents(state.env, "/w")))
    assert not crashes


@pytest.mark.slow
def test_the_tears_of_a_large_write_are_not_all_in_memory_at_once():
    env, size = FakeEnv(), 1 << 20
    with env.record() as run:
        env.write_file("/tmp/f", b"x" * size)
    tracemalloc.start()
    try:
        collecting = (gc.collect() for _ in run.crash_states())
        assert len(list(collecting)) > 30
        assert tracemalloc.get_traced_memory()[1] < 10 * size
    finally:
        tracemalloc.stop()
