"""What `run.check` makes of a check's result, and when it has seen enough."""

import asyncio
import contextlib
import functools
import itertools
import re
import subprocess
import sys

import pytest

from tfenv import errors
from tfenv.testing import FakeEnv


def recorded(names="f"):
    env = FakeEnv()
    with env.record() as run:
        for name in names:
            env.write_file(f"/tmp/{name}", b"data")
    return run


@pytest.mark.parametrize(
    "result",
    [
        False,
        [],
        b"",
        0,
        subprocess.CompletedProcess([], 1),
        (False, "why"),
        [True, False],
        {"f": False},
    ],
)
def test_any_false_result_fails(result):
    with pytest.raises(AssertionError, match=r"(?s)Cause 1.*The check returned"):
        recorded().check(lambda state: not state.env.get_children("/tmp") or result)


@pytest.mark.parametrize("result", [True, [0], [True], {"step": 1, "done": False}])
def test_a_true_result_passes(result):
    assert recorded().check(lambda state: result) is None


def verify(state, *unused):
    if not state.marks:
        return
    assert state.env.is_directory("/tmp")


def assert_in_numpys_way(state):
    if state.marks:
        return verify(state)
    return None


def hands_on(state):
    re.match("a", "a")
    return verify(state, 1)


def hands_on_in_a_block(state, then=verify):
    assert 0 <= len(state.marks) <= 1
    with contextlib.nullcontext():
        return then(state)


async def verify_later(state):
    await asyncio.sleep(0)
    verify(state)


async def search_later(state):
    return re.match("a", "b")


class Verifier:
    def __call__(self, state):
        with pytest.raises(errors.NotFoundError):
            state.env.read_file("/absent")


def forgets_to_fail(state):  # noqa: RET503
    verify(state)
    if not state.env.get_children("/tmp"):
        return True


@pytest.mark.parametrize(
    "check",
    [
        verify,
        hands_on,
        hands_on_in_a_block,
        lambda state: asyncio.run(verify_later(state)),
        lambda state: verify(state) if state.env.get_children("/tmp") else None,
        Verifier(),
        functools.partial(hands_on),
        lambda state: hands_on(state),
        lambda state: verify(*[state]),
        lambda state: assert_in_numpys_way(state),
        lambda state: not state.env.get_children("/tmp") or verify(state),
        lambda state: verify(state) if state.env.get_children("/tmp") else True,
    ],
)
def test_a_check_that_only_asserts_passes(check):
    assert recorded().check(check) is None
    assert sys.getprofile() is None


@pytest.mark.parametrize(
    "check",
    [
        forgets_to_fail,
        functools.partial(forgets_to_fail),
        lambda state: forgets_to_fail(state),
        lambda state: re.match("$", "".join(state.env.get_children("/tmp"))),
        lambda state: {0: "empty"}.get(len(state.env.get_children("/tmp"))),
        lambda state: hands_on_in_a_block(state, forgets_to_fail),
        lambda state: asyncio.run(search_later(state)),
        lambda state: re.match("f", "".join(state.env.get_children("/tmp"))),
        lambda state: {}.get(verify(state)),
        lambda state: next((name for name in state.env.get_children("/tmp") if not name), None),
        lambda state: not state.env.get_children("/tmp") or None,
    ],
)
def test_a_none_that_is_a_result_fails(check):
    with pytest.raises(AssertionError, match="The check returned None"):
        recorded().check(check)


def test_a_generator_is_no_verdict():
    with pytest.raises(errors.InvalidArgumentError, match=r"all\(\)"):
        recorded().check(lambda state: (False for _ in "a"))


def test_a_second_loop_over_the_same_states_is_refused():
    states = recorded().crash_states()
    assert len(list(states)) > 1 and next(states, None) is None
    with pytest.raises(errors.FailedPreconditionError, match="used up"):
        enumerate(states)
    states.close()


def test_states_can_be_taken_in_batches():
    states, count = recorded().crash_states(), 0
    while batch := list(itertools.islice(states, 1000)):
        count += len(batch)
    assert count > 1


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
