"""What `run.check` makes of a check's result, and when it has seen enough."""

import subprocess

import pytest

from tfenv import Env, errors
from tfenv.testing import FakeEnv


def recorded(names="f"):
    env = FakeEnv()
    with env.record() as run:
        for name in names:
            env.write_file(f"/tmp/{name}", b"data")
    return run


@pytest.mark.parametrize("result", [False, [], b"", 0, subprocess.CompletedProcess([], 1)])
def test_any_false_result_fails(result):
    with pytest.raises(AssertionError, match=r"(?s)Cause 1.*The check returned"):
        recorded().check(lambda state: not state.env.get_children("/tmp") or result)


@pytest.mark.parametrize("result", [None, True, [0]])
def test_no_result_or_a_true_one_passes(result):
    assert recorded().check(lambda state: result) is None


def test_an_array_is_no_verdict():
    numpy = pytest.importorskip("numpy")
    with pytest.raises(errors.InvalidArgumentError, match="neither true nor false"):
        recorded().check(lambda state: numpy.zeros(2) == 1)


def test_a_check_stops_once_many_states_have_failed():
    with pytest.raises(AssertionError, match=r"failed in 200 of \d+ states. The rest were not"):
        recorded("abc").check(lambda state: not state.env.get_children("/tmp"))


def test_a_report_on_a_bucket_names_no_filesystem():
    env = FakeEnv()
    with env.record() as run:
        env.write_file("s3://b/f", b"data")
    assert {"ext4" in str(state) for state in run.crash_states()} == {False}
    assert {"ext4" in str(state) for state in recorded().crash_states()} == {True}


def rewrite(env):
    env.delete_file("s3://b/f")
    env.write_file("s3://b/f", b"new")


def test_a_check_of_the_original_alone_is_refused(fake_env):
    fake_env.write_file("s3://b/f", b"old")
    with fake_env.record() as run:
        rewrite(fake_env)
    with pytest.raises(errors.FailedPreconditionError, match=r"`state\.env`.*s3://b/f"):
        run.check(lambda state: fake_env.file_exists("s3://b/f"))
    with pytest.raises(errors.FailedPreconditionError, match=r"`trial\.env`"):
        [fake_env.read_file("s3://b/f") for _ in fake_env.each_fault(rewrite)]


def test_a_copy_may_be_compared_with_the_original(fake_env):
    def is_alike(env):
        return env.file_exists("s3://b/f") == fake_env.file_exists("s3://b/f")

    fake_env.write_file("s3://b/f", b"old")
    with fake_env.record() as run:
        rewrite(fake_env)
    assert {is_alike(Env.default()) for _ in run.crash_states()} == {True, False}
    assert {is_alike(trial.env) for trial in fake_env.each_fault(rewrite)} == {True, False}
    states = (state for trial in fake_env.each_fault(rewrite) for state in trial.crash_states())
    assert {is_alike(state.env) for state in states} == {True, False}


def test_work_that_changes_the_original_is_refused(fake_env):
    def work(env):
        env.file_exists("s3://b/f")
        fake_env.write_file("s3://b/f", b"new")

    with pytest.raises(errors.FailedPreconditionError, match="changed the original"):
        next(fake_env.each_fault(work))
