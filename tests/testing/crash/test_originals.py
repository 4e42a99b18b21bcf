"""A test that uses the original fake, where it means a state or a trial, must not pass."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import boto3
import pytest

from tfenv import Env, errors, use_env
from tfenv.testing import FakeEnv

PATH = "s3://b/f"


def rewrite(env, path=PATH):
    env.delete_file(path)
    env.write_file(path, b"new")


def recorded(env, path=PATH):
    env.write_file(path, b"old")
    with env.record() as run:
        rewrite(env, path)
    return run


def refused(match):
    return pytest.raises(errors.FailedPreconditionError, match=match)


@pytest.fixture(params=["state", "trial", "state of a trial"])
def copies(request, fake_env):
    """A function that starts a loop over copies, in some of which the file is missing."""
    if request.param == "state":
        return recorded(fake_env).crash_states
    fake_env.write_file(PATH, b"old")
    if request.param == "trial":
        return lambda: fake_env.each_fault(rewrite)
    return lambda: (s for trial in fake_env.each_fault(rewrite) for s in trial.crash_states())


def test_a_look_at_the_copy_does_not_excuse_one_at_the_original(fake_env, copies):
    with refused(r"`(state|trial)\.env`.*before the loop.*s3://b/f"):
        for copy in copies():
            copy.env.file_exists(PATH)
            assert fake_env.read_file(PATH)


@pytest.mark.parametrize(
    "top",
    ["/tmp", "tmp/../tmp", "file:///tmp", "sftp://me@host", "s3a://b/d", "az://b"],
)
@pytest.mark.parametrize("look", ["read_file", "file_exists", "stat", "get_children"])
def test_only_what_differs_is_refused(fake_env, top, look):
    fake_env.write_file(f"{top}/f-input", b"same")
    run = recorded(fake_env, f"{top}/f")
    run.check(lambda state: fake_env.read_file(f"{top}/f-input") == b"same", model="kill")
    path = top if look == "get_children" else f"{top}/f"
    with refused("current state"):
        run.check(lambda state: state.env and getattr(fake_env, look)(path), model="kill")


def test_a_refusal_outlives_a_handler_on_another_thread(fake_env, copies):
    def load():
        with contextlib.suppress(OSError):
            fake_env.read_file(PATH)

    with ThreadPoolExecutor(1) as pool, refused("original FakeEnv"):
        for copy in copies():
            copy.env.file_exists(PATH)
            pool.submit(load).result()


def test_the_original_is_not_restarted_in_place_of_a_copy(fake_env, copies):
    with refused("original FakeEnv"):
        for _ in copies():
            assert fake_env.crash().file_exists(PATH)


def test_a_trial_is_the_original_of_its_states(fake_env):
    fake_env.write_file("/tmp/f", b"old")
    with refused("current state"):
        for trial in fake_env.each_fault(lambda env: rewrite(env, "/tmp/f")):
            for state in trial.crash_states():
                state.env.file_exists("/tmp/f")
                trial.env.file_exists("/tmp/f")


def exists(*unused):
    return Env.default().file_exists(PATH)


def exists_in(copy):
    return exists(copy.env)


def in_a_loop(kept):
    for number, copy in enumerate(kept):
        assert exists(copy.env), number


def one_by_one(kept):
    copy = next(each for each in kept if not each._env.file_exists(PATH))
    assert exists(), copy


@pytest.mark.parametrize(
    "check",
    [
        in_a_loop,
        one_by_one,
        lambda kept: all(exists() for _ in kept),
        lambda kept: [exists() for _ in [copy.env for copy in kept]],
        lambda kept: [*map(exists_in, kept)],
    ],
)
def test_a_kept_copy_is_not_checked_on_the_original(fake_env, copies, check):
    kept = list(copies())
    with refused(r"with use_env\((state|trial)\.env\)"):
        check(kept)
    assert fake_env._take_mistakes()  # So the test fails even if the error is caught.


@pytest.mark.slow
def test_another_client_is_told_of_a_kept_copy(fake_env, copies):
    s3 = boto3.Session().client("s3")
    kept = list(copies())
    with pytest.raises(s3.exceptions.ClientError, match="use_env"):
        for _ in kept:
            s3.get_object(Bucket="b", Key="f")
    [mistake, *_] = fake_env._take_mistakes()
    assert "use_env" in str(mistake)


@pytest.mark.slow
@pytest.mark.parametrize("look", ["ls", "info"])
def test_s3fs_neither_hides_a_kept_copy_nor_the_reason(look):
    s3fs = pytest.importorskip("s3fs")
    with pytest.raises(PermissionError, match="use_env"), use_env(FakeEnv()) as env:
        env.write_file(PATH, b"old")
        for _ in list(env.each_fault(rewrite)):
            assert getattr(s3fs.S3FileSystem(), look)("b" if look == "ls" else "b/f")


def test_kept_copies_can_be_checked_and_the_original_used_afterwards(fake_env, copies):
    before, found = fake_env.read_file(PATH), set()
    kept = list(copies())
    for copy in kept:
        with use_env(copy.env):
            found.add(exists())
    assert found == {True, False}
    for other in copies():
        if not other.env.file_exists(PATH):
            break
    picked = next(each for each in kept if not each.env.file_exists(PATH))
    assert fake_env.read_file(PATH) == before, picked
    rewrite(fake_env)
    assert fake_env.crash().read_file(PATH) == b"new"


def test_the_original_can_be_recorded_again_and_again(fake_env):
    fake_env.write_file(PATH, b"old")
    for _ in range(2):
        with fake_env.record() as run:
            rewrite(fake_env)
        middle = [*run.crash_states()][1]
        assert "s3://b/f" in str(middle)


def test_a_held_iterator_can_be_closed(fake_env):
    states = recorded(fake_env).crash_states()
    next(states)
    with refused(r"states\.close\(\)"):
        fake_env.read_file(PATH)
    states.close()
    assert fake_env.read_file(PATH)


def test_work_that_changes_the_original_is_refused(fake_env):
    def work(env):
        env.file_exists(PATH)
        fake_env.write_file(PATH, b"new")

    with refused("changed the original"):
        next(fake_env.each_fault(work))


def test_the_original_works_again_after_a_refusal_in_a_comprehension():
    env = FakeEnv()
    with env.record() as run:
        env.write_file("/tmp/f", b"new")
    with pytest.raises(errors.FailedPreconditionError):
        [env.read_file("/tmp/f") for _ in run.crash_states()]
    assert env.read_file("/tmp/f") == b"new"
