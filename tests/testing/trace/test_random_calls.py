"""Random real calls replay to the real folder. TFENV_RECORDINGS sets the number of seeds."""

import os

import pytest

from tests.support.tracing import modes, tree
from tests.testing.trace.workloads import RandomCalls
from tfenv.testing import record

pytestmark = pytest.mark.slow


def described(top):
    """A link into the folder leads into a copy by the shortest way, so only its kind is kept."""
    kinds = modes(top)
    return {n: (kinds[n], None if isinstance(d, str) else d) for n, d in tree(top).items()}


@pytest.mark.parametrize("seed", range(int(os.environ.get("TFENV_RECORDINGS", "25"))))
def test_each_moment_of_a_recording_is_a_state(folder, seed, monkeypatch):
    monkeypatch.chdir(folder)
    calls, expected = RandomCalls(folder, seed), []
    calls.run(30)
    try:
        with record(folder) as run:
            for moment in range(3):
                calls.run(60)
                expected.append(described(folder))
                run.mark(moment)
    finally:
        calls.close()
    found = {}
    for state in run.crash_states(limit=4000):
        if str(state).startswith("Power cut after mark(") and "Because" not in str(state):
            found[len(state.marks)] = described(state.path)
        if len(found) == 3:
            break
    assert [found.get(moment) for moment in (1, 2, 3)] == expected
