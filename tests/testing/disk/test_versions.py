"""Versions, attributes and conditional writes on the fake, under faults and power cuts."""

import contextlib
import errno

import pytest

from tests.support.wrappers import Unchanged, watching, wrap
from tfenv import errors
from tfenv.testing import FakeEnv, explore

STORES = ["s3://b", "gs://b", "az://b"]


def replace(env, path, data, **attributes):
    env.write_file(path, data, if_version=env.file_info(path).version, **attributes)


def described(env, path):
    info = env.file_info(path)
    return env.read_file(path), info.content_type, dict(info.metadata)


@pytest.mark.parametrize("top", ["/tmp", *STORES])
def test_a_durable_file_is_the_same_after_a_crash(fake_env, top):
    path = f"{top}/f"
    fake_env.advance(5)
    fake_env.write_file(path, b"old", atomic=True, content_type="a/b", metadata={"k": "é"})
    before = fake_env.file_info(path)
    fake_env.advance(5)
    with fake_env.record() as run:
        fake_env.write_file(f"{top}/other", b"")
    for env in [fake_env.crash().crash(), *(state.env for state in run.crash_states())]:
        assert env.file_info(path) == before
        env.write_file(path, b"new", if_version=before.version)
        assert env.file_info(path).version != before.version
    assert fake_env.file_info(path) == before


@pytest.mark.parametrize("top", ["/tmp", "memory://d", *STORES])
def test_no_version_is_given_to_other_content_after_a_crash(top):
    env, versions = FakeEnv(), set()
    for number in range(3):
        env.write_file(f"{top}/f", b"%d" % number)
        versions.add(env.file_info(f"{top}/f").version)
        env.delete_file(f"{top}/f")
        env = env.crash()
    assert len(versions) == 3


def test_each_torn_content_has_its_own_version(fake_env):
    fake_env.write_file("/tmp/f", b"old old")
    with fake_env.record() as run:
        fake_env.write_file("/tmp/f", b"new new")
    envs = [state.env for state in run.crash_states()]
    assert len({env.file_info("/tmp/f").version for env in envs}) == len(envs) > 3


@pytest.mark.parametrize("top", STORES)
def test_only_on_s3_does_equal_content_have_an_equal_version(fake_env, top):
    path = f"{top}/f"
    fake_env.write_file(path, b"same")
    version = fake_env.file_info(path).version
    # The other write comes after the client's own check, so it is the store that decides.
    fake_env.faults.add("close", error=None, delay=2, nth=1)
    fake_env.schedule_after(1, lambda: fake_env.put_object(path, b"same"))
    with contextlib.suppress(errors.AbortedError):
        fake_env.write_file(path, b"mine", if_version=version)
    assert fake_env.read_file(path) == (b"mine" if top == "s3://b" else b"same")


@pytest.mark.parametrize("top", STORES)
def test_states_that_differ_only_in_attributes_are_distinct(fake_env, top):
    with fake_env.record() as run:
        for step in "1221":
            fake_env.write_file(f"{top}/f", b"x", metadata={"step": step})
        fake_env.write_file(f"{top}/f", b"x", metadata={"step": "1"}, content_type="a/b")
    envs = [state.env for state in run.crash_states() if state.env.file_exists(f"{top}/f")]
    assert [described(env, f"{top}/f")[1:] for env in envs] == [
        (None, {"step": "1"}),
        (None, {"step": "2"}),
        ("a/b", {"step": "1"}),
    ]


@pytest.mark.parametrize("top", STORES)
def test_attributes_are_in_every_state_of_an_append_a_copy_and_a_rename(fake_env, top):
    fake_env.write_file(f"{top}/d/f", b"x", content_type="a/b", metadata={"k": "v"})
    with fake_env.record() as run:
        fake_env.open(f"{top}/d/f", "ab").close()
        with fake_env.new_appendable_file(f"{top}/d/f") as file:
            file.append(b"y")
        fake_env.copy_file(f"{top}/d/f", f"{top}/d/g")
        fake_env.rename_file(f"{top}/d", f"{top}/e")
    states = list(run.crash_states())
    assert len(states) == 7
    for state in states:
        found = [described(state.env, info.path)[1:] for info in state.env.list_files(top)]
        assert found == [("a/b", {"k": "v"})] * max(len(found), 1), str(state)


@pytest.mark.parametrize("top", ["/tmp", "/btrfs", *STORES])
def test_a_conditional_write_is_wholly_old_or_new_in_every_state(fake_env, top):
    path, seen = f"{top}/f", set()
    fake_env.mount("/btrfs", type="btrfs")
    fake_env.write_file(path, b"old", metadata={"of": "old"})
    old_version = fake_env.file_info(path).version
    with fake_env.record() as run:
        fake_env.write_file(path, b"new", if_version=old_version, metadata={"of": "new"})
        run.mark("written")
    for state in run.crash_states():
        content, _, metadata = described(state.env, path)
        assert content in ([b"new"] if state.marks else [b"old", b"new"]), str(state)
        assert metadata == ({"of": content.decode()} if top in STORES else {})
        assert (state.env.file_info(path).version == old_version) == (content == b"old")
        has_lock = bool(state.env.get_matching_paths(f"{top}/.tfenv-lock-*"))
        seen.add((content, has_lock))
        replace(state.env, path, b"next")
        assert state.env.read_file(path) == b"next"
        assert not state.env.get_matching_paths(f"{top}/.tfenv-lock-*")
    assert run.exhaustive
    assert len(seen) == (2 if top in STORES else 4)


@pytest.mark.parametrize("top", ["/tmp", "s3://b"])
@pytest.mark.parametrize("wrapper", [Unchanged, watching])
@pytest.mark.parametrize("when", ["before", "partway", "after"])
def test_a_conditional_write_is_wholly_old_or_new_whichever_step_fails(top, wrapper, when):
    path, left_by_failures = f"{top}/f", set()
    for nth in range(1, 100):
        env = FakeEnv()
        wrap(env, "s3" if top in STORES else "file", wrapper)
        env.write_file(path, b"old old")
        version = env.file_info(path).version
        fault, allowed = env.faults.add("*", nth=nth, when=when), [b"new new"]
        with env.record() as run:
            env.put_object("s3://other/a", b"")  # The write may fail before it changes anything.
            try:
                env.write_file(path, b"new new", if_version=version)
            except errors.OpError as error:
                assert (error.errno, error.filename) == (errno.EIO, path)
                allowed.append(b"old old")
        fault.remove()
        assert env.read_file(path) in allowed
        if len(allowed) > 1:
            left_by_failures.add(env.read_file(path))
        for state in run.crash_states():
            assert state.env.read_file(path) in (b"old old", b"new new"), str(state)
        replace(env, path, b"next")  # This would hang if the lock were still held.
        if not fault.hits:
            break
    assert not fault.hits
    can_fail_late = when == "after" or top == "/tmp"
    assert left_by_failures == {b"old old", *[b"new new"] * can_fail_late}


def test_a_full_disk_fails_a_conditional_write_and_keeps_the_version(fake_env):
    fake_env.mount("/small", capacity=5)
    fake_env.write_file("/small/f", b"old")
    before = fake_env.file_info("/small/f")
    with pytest.raises(errors.ResourceExhaustedError):
        replace(fake_env, "/small/f", b"new")
    assert list(fake_env.list_files("/small")) == [before]


@pytest.mark.parametrize("top", ["/sshfs", "sftp://host"])
def test_a_conditional_write_is_refused_without_locks(fake_env, top):
    fake_env.mount("/sshfs", type="fuse.sshfs")
    fake_env.write_file(f"{top}/f", b"old")
    with pytest.raises(errors.UnimplementedError, match="locks"):
        fake_env.write_file(f"{top}/f", b"new", if_version="any")
    assert fake_env.get_children(top) == ["f"]


@pytest.mark.slow
@pytest.mark.parametrize("path", ["/tmp/f", "s3://b/f", "gs://b/f", "memory://f"])
def test_no_order_of_threads_loses_an_update(path):
    def body(env):
        def add(letter):
            while True:
                with contextlib.suppress(errors.AbortedError):
                    version = env.file_info(path).version
                    return env.write_file(path, env.read_file(path) + letter, if_version=version)

        env.write_file(path, b"")
        for thread in [env.start_thread(add, letter) for letter in (b"a", b"b", b"c")]:
            thread.join()
        assert sorted(env.read_file(path)) == sorted(b"abc")

    explore(body, runs=100)
