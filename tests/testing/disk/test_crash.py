import random

import pytest

from tests.testing.disk.helpers import append, contents, populate, random_step, write_synced
from tfenv.testing import FakeEnv, simulate
from tfenv.testing._crash import ordering


def test_bytes_and_names_become_durable_separately(fake_env):
    fake_env.write_file("/tmp/named", b"closed")
    fake_env.sync_dir("/tmp")
    write_synced(fake_env, "/tmp/synced", b"synced")
    assert contents(fake_env.crash(), "/tmp") == {"named": b""}
    append(fake_env, "/tmp/synced", b" and more")
    fake_env.sync_dir("/tmp")
    assert contents(fake_env.crash(), "/tmp") == {"named": b"", "synced": b"synced"}


def test_unsynced_changes_are_undone(fake_env):
    populate(fake_env, "/w")
    with pytest.raises(OSError, match=r"record\(folder\)"), fake_env.record():
        before = contents(fake_env, "/w")
    fake_env.write_file("/w/x", b"overwritten")
    fake_env.rename_file("/w/a/x", "/w/b/y")
    fake_env.delete_recursively("/w/b")
    assert contents(fake_env.crash(), "/w") == before


@pytest.mark.parametrize("synced", ["/w/a", "/w/b"])
def test_a_sync_of_either_directory_saves_the_whole_rename(fake_env, synced):
    populate(fake_env, "/w")
    with fake_env.record():
        fake_env.rename_file("/w/a/x", "/w/b/z")
        fake_env.write_file("/w/a/new", b"")
        fake_env.write_file("/w/b/new", b"")
        fake_env.sync_dir(synced)
    files = fake_env.crash().get_matching_paths("/w/*/*")
    assert files == sorted(["/w/b/y", "/w/b/z", f"{synced}/new"])


def test_a_file_moved_into_an_unsynced_directory_stays_where_it_was(fake_env):
    fake_env.write_file("/f", b"data", atomic=True)
    fake_env.create_dir("/tmp/new")
    fake_env.rename_file("/f", "/tmp/new/f")
    fake_env.sync_dir("/tmp/new")
    assert fake_env.crash().get_matching_paths("/**") == ["/f", "/tmp"]
    fake_env.sync_dir("/tmp")
    assert fake_env.crash().get_matching_paths("/**") == ["/tmp", "/tmp/new", "/tmp/new/f"]


def test_published_objects_survive_and_memory_does_not(fake_env):
    fake_env.write_file("s3://b/closed", b"whole")
    fake_env.write_file("memory://f", b"gone")
    with fake_env.new_writable_file("s3://b/open") as file:
        file.append(b"synced")
        file.sync()
        file.append(b" flushed")
        file.flush()
        after = fake_env.crash()
    assert contents(after, "s3://b") == {"closed": b"whole", "open": b"synced"}
    assert not after.file_exists("memory://f")


def test_the_two_machines_go_their_own_ways():
    env = FakeEnv(5, cpu_count=9)
    env.write_file("/tmp/f", b"old", atomic=True)
    env.advance(1.5)
    survivor = env.new_appendable_file("/tmp/f")
    env.faults.add("read")
    with env.lock_file("/tmp/f"):
        after = env.crash()
        with after.lock_file("/tmp/f", timeout=0):
            after.write_file("/tmp/g", b"")
    with survivor:
        survivor.append(b" and late")
        survivor.sync()
    env.advance(10)
    assert after.read_file("/tmp/f") == b"old"
    assert after.stat("/tmp/f").mtime_nsec == 5 * 10**9
    assert (after.now_micros(), after.cpu_count()) == (6_500_000, 9)
    assert env.get_children("/tmp") == ["f"]
    assert contents(after.crash(), "/tmp") == {"f": b"old"}


def test_a_leftover_temporary_does_not_block_the_next_run(fake_env):
    with fake_env.new_writable_file("/tmp/f", atomic=True):
        fake_env.sync_dir("/tmp")
        after = fake_env.crash()
    after.write_file("/tmp/f", b"new", atomic=True)
    assert len(after.get_children("/tmp")) == 2


@pytest.mark.slow
def test_in_the_simulator_the_restarted_machine_stays_on_its_clock():
    with simulate() as env:
        after, start = env.crash(), env.now_seconds()
        after.start_thread(after.sleep, 60).join()
        assert env.now_seconds() == after.now_seconds() == start + 60


@pytest.mark.parametrize("seed", range(30))
def test_forgetting_passing_files_loses_nothing(seed, monkeypatch):
    monkeypatch.setattr(ordering, "_LEAST_WORTH_COMPACTING", 1)
    env, chance = FakeEnv(), random.Random(seed)
    populate(env, "/w")
    for _ in range(4):
        for _ in range(40):
            env._disk.model._pending._compact_at = 0
            random_step(
                env, "/w", chance, "write rename rename move delete mkdir rmdir " * 3 + "sync_dir"
            )
        folders = ["/", *(folder for folder, _, _ in env.walk("/w"))]
        chance.shuffle(folders)
        for folder in folders:
            env.sync_dir(folder)
        assert contents(env.crash(), "/w").keys() == contents(env, "/w").keys()
