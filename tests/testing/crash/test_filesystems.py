"""The models of real filesystems, on the fake. The kernel has its say in `test_real_power_cuts`."""

import random

import pytest

from tests.testing.disk.helpers import contents, populate, random_step
from tfenv import errors
from tfenv.testing import FakeEnv

KINDS = "append append write rename rename rename move delete mkdir sync sync_dir"


def recorded(work, fs_type="ext4"):
    env = FakeEnv()
    env.mount("/", type=fs_type)
    populate(env, "/w")
    with env.record() as run:
        work(env)
        run.mark("end")
    return run


def disks(run, model, limit=20_000):
    states = run.crash_states(limit, model=model)
    return {frozenset(contents(state.env, "/w").items()) for state in states if state.marks}


def new_names(run, model):
    return {"".join(sorted(n for n, _ in disk if n in ("p", "q"))) for disk in disks(run, model)}


def two_directories(env):
    env.create_dir("/w/p"), env.create_dir("/w/q")


def a_synced_file_after_a_directory(env):
    env.create_dir("/w/p")
    with env.new_writable_file("/w/q") as file:
        file.sync()


@pytest.mark.parametrize(
    ("model", "unsynced", "synced"),
    [
        ("posix", {"", "p", "q", "pq"}, {"", "p", "q", "pq"}),
        ("btrfs", {"", "p", "q", "pq"}, {"q", "pq"}),
        ("linux", {"", "p", "q", "pq"}, {"q", "pq"}),
        ("ext4", {"", "p", "pq"}, {"pq"}),
        ("xfs", {"", "p", "pq"}, {"pq"}),
        ("kill", {"pq"}, {"pq"}),
    ],
)
def test_the_order_of_names_and_what_a_files_sync_saves(model, unsynced, synced):
    assert new_names(recorded(two_directories), model) == unsynced
    assert new_names(recorded(a_synced_file_after_a_directory), model) == synced


@pytest.mark.parametrize("is_synced", [False, True])
def test_btrfs_may_give_a_name_that_it_never_saved_to_a_new_file(is_synced):
    def work(env):
        with env.new_writable_file("/w/p") as file:
            file.append(b"first")
            if is_synced:
                file.sync()
        env.rename_file("/w/p", "/w/q")
        with env.new_writable_file("/w/p") as file:
            file.append(b"second"), file.sync()

    def loses_the_first(model):
        found = map(dict, disks(recorded(work), model))
        return any(disk.get("p") == b"second" and "q" not in disk for disk in found)

    assert (loses_the_first("btrfs"), loses_the_first("ext4")) == (not is_synced, False)


def test_a_real_disk_tears_only_between_sectors():
    def log(env):
        with env.new_writable_file("/w/p") as file:
            for _ in range(3):
                file.append(b"r" * 400), file.flush()

    found = {dict(disk).get("p") for disk in disks(recorded(log), "ext4")} - {None}
    assert {len(data) for data in found} == {0, 400, 800, 1200}
    assert b"r" * 512 + bytes(512) + b"r" * 176 in found
    assert not any(b"\0r" in data[at : at + 512] for data in found for at in (0, 512, 1024))


def test_real_states_come_first_and_each_says_who_can_leave_it():
    def work(env):
        two_directories(env)
        env.write_file("/w/z", b"header")

    states = [*recorded(work).crash_states()]
    is_real = [bool(state.filesystems) for state in states]
    assert is_real == sorted(is_real, reverse=True)
    assert {(state.filesystems, str(state).splitlines()[-1]) for state in states} == {
        (("ext4", "xfs", "btrfs"), "ext4, XFS and Btrfs can leave this state."),
        (("btrfs",), "Btrfs can leave this state, but ext4 and XFS cannot."),
        ((), "POSIX allows this state, but ext4, XFS and Btrfs cannot leave it."),
    }


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_the_models_agree_with_each_other_and_with_the_labels(seed):
    def work(env):
        chance = random.Random(seed)
        for _ in range(3):
            random_step(env, "/w", chance, KINDS)

    run, on_btrfs = recorded(work), recorded(work, "btrfs")
    found = {model: disks(run, model) for model in ("kill", "ext4", "btrfs", "linux")}
    assert run.exhaustive and len(found["kill"]) == 1
    assert found["kill"] <= found["ext4"] <= found["btrfs"] == found["linux"]
    for model in "kill", "ext4", "btrfs":  # The disk that the work ran on makes no difference.
        assert disks(on_btrfs, model) == found[model], model


def test_a_kill_keeps_tmpfs_but_not_the_processs_memory():
    (env := FakeEnv()).mount("/run", type="tmpfs")
    with env.record() as run:
        env.write_file("/run/f", b"x"), env.write_file("memory://f", b"x")
        run.mark(1)
    [state] = [state for state in run.crash_states(model="kill") if state.marks]
    assert state.env.read_file("/run/f") == b"x" and not state.env.file_exists("memory://f")
    assert str(state).startswith("Killed after mark(1)")


def test_check_reduces_each_cause_and_refuses_what_would_never_run():
    def save(env):
        env.write_file("/w/noise", b"noise")
        env.write_file("/w/t", b"new")
        env.rename_file("/w/t", "/w/p")

    async def never_run(state):
        pass

    run = recorded(save)
    with pytest.raises(AssertionError) as caught:
        run.check(lambda state: not state.marks or state.env.read_file("/w/p") == b"new")
    _, *causes = str(caught.value).split("\n\n")
    reasons = [[line for line in cause.splitlines() if "Because" in line] for cause in causes]
    assert sorted(reasons) == [
        ["  Because the directory '/w' was never synced:"],
        ["  Because the file '/w/t' was never synced:"],
    ]
    for check, model in (never_run, "posix"), (None, "posix"), (print, "ntfs"):
        with pytest.raises(errors.InvalidArgumentError):
            run.check(check, model=model)
