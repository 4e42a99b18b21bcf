"""What `run.check` makes of a check's result, and when it has seen enough."""

import pytest

from tfenv import errors
from tfenv.testing import FakeEnv


def recorded(names="f"):
    env = FakeEnv()
    with env.record() as run:
        for name in names:
            env.write_file(f"/tmp/{name}", b"data")
    return run


@pytest.mark.parametrize("result", [False, [], b"", 0])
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
