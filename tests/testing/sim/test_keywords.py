"""Each keyword of `explore` finds a race that is missed without it."""

import datetime
import functools
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from tests.testing.sim import races
from tests.testing.sim.failures import failure_of
from tfenv.testing import Exploration, explore, simulate

# Each row has a race, the options that miss it, and what must be added to find it.
NEED_A_KEYWORD = [
    (races.inside_a_package, {"preempt": "lines"}, {"packages": ["cachetools"]}),
    (races.inside_a_line, {"preempt": "lines"}, {"preempt": "opcodes"}),
    (races.sleep_for_join, {"preempt": "lines"}, {"jitter": 1}),
    (races.slow_callback, {}, {"jitter": datetime.timedelta(milliseconds=50)}),
    (races.one_moment_in_many, {"seed": 1, "preempt": "sync"}, {"max_preemptions": 1}),
]
FOUND = [(body, options | more) for body, options, more in NEED_A_KEYWORD]
FOUND += [(races.tied_timers, {}), (races.short_read, {})]
FOUND += [(races.sleep_for_join, {"jitter": 1, "max_preemptions": 1})]
FOUND += [(races.tied_timers, {"max_preemptions": 1})]
FOUND += [(races.inside_a_line, {"preempt": "opcodes", "max_preemptions": 1})]
each_race = pytest.mark.parametrize(("body", "options"), FOUND)


@pytest.mark.slow
@pytest.mark.parametrize(("body", "options"), [row[:2] for row in NEED_A_KEYWORD])
def test_the_race_is_missed_without_its_keyword(body, options):
    assert explore(body, **options) == Exploration(runs=200, exhaustive=False)


@pytest.mark.slow
@each_race
def test_the_race_is_found_and_shrunk(body, options):
    assert "shrunk to 1 forced switch:" in str(failure_of(body, **options))


@pytest.mark.slow
@each_race
def test_the_mended_form_passes(body, options):
    exploration = explore(functools.partial(body, mended=True), **options)
    assert exploration.exhaustive == ("max_preemptions" in options)


@pytest.mark.slow
def test_each_replays_a_hundred_times_out_of_a_hundred_in_a_new_process():
    code = """if True:
        import gc, sys
        from tests.testing.sim import races
        from tfenv.testing import ScheduleFailure, replay
        for name, token in zip(sys.argv[1::2], sys.argv[2::2]):
            for _ in range(100):
                try:
                    replay(getattr(races, name), token)
                except ScheduleFailure as failure:
                    print(failure.token)
                gc.freeze()  # Each replay then has less of the heap to search.
    """
    found = [(body.__name__, failure_of(body, **options).token) for body, options in FOUND]
    output = subprocess.check_output(
        [sys.executable, "-c", code, *(part for pair in found for part in pair)],
        env={**os.environ, "PYTHONHASHSEED": "7"},
        cwd=Path(__file__).parents[3],
        text=True,
    )
    assert output.split() == [token for _, token in found for _ in range(100)]


@pytest.mark.slow
def test_one_package_may_be_named_without_a_list():
    failure_of(races.inside_a_package, preempt="lines", packages="cachetools")


@pytest.mark.slow
def test_a_package_counts_only_for_the_exploration_that_names_it():
    failure_of(races.inside_a_package, preempt="lines", packages=["cachetools"])
    explore(races.inside_a_package, preempt="lines")


@pytest.mark.slow
def test_a_thread_may_stand_still_while_another_runs_hundreds_of_new_lines():
    source = "def work(state):\n" + "    state[0] += 1\n" * 500
    exec(compile(source, "long.py", "exec"), names := {})

    def body(env):
        state, seen = [0], []
        races.run_all(worker=lambda: names["work"](state), reader=lambda: seen.append(state[0]))
        assert not 300 < seen[0] < 400

    failure_of(body, preempt="lines")


TOTAL = 0


def add_to_a_global(box):
    global TOTAL
    TOTAL += 1
    return TOTAL


def add_to_an_attribute(box):
    box.total += 1
    return box.total


def add_to_a_cell():
    total = 0

    def add(box):
        nonlocal total
        total += 1
        return total

    return add


@pytest.mark.slow
@pytest.mark.parametrize(
    "make", [lambda: add_to_a_global, lambda: add_to_an_attribute, add_to_a_cell]
)
@pytest.mark.parametrize("max_preemptions", [None, 1])
def test_opcodes_split_an_update_of_each_kind_of_place(make, max_preemptions):
    def body(env):
        global TOTAL
        TOTAL, add, box = 0, make(), type("Box", (), {"total": 0})()
        races.run_all(ann=lambda: add(box), bob=lambda: add(box))
        assert add(box) == 3

    explore(body, preempt="lines", max_preemptions=max_preemptions)
    failure = failure_of(body, preempt="opcodes", max_preemptions=max_preemptions)
    assert "<- preempted inside this line" in str(failure)


@pytest.mark.slow
def test_jitter_makes_waits_late_by_at_most_itself_and_never_early():
    lateness = []

    def body(env):
        start = time.monotonic()
        threading.Event().wait(10)
        lateness.append(round(time.monotonic() - start - 10, 6))

    explore(body, jitter=2)
    # The thread may be held up both before its wait and after it.
    assert min(lateness) == 0 and 2 <= max(lateness) <= 4
    assert len(set(lateness)) > 4


@pytest.mark.slow
def test_simulate_takes_jitter_and_a_seed_fixes_it():
    def times(seed):
        with simulate(seed, jitter=0.5):
            return [(time.sleep(1), time.monotonic())[1] for _ in range(200)]

    assert times(1) == times(1) != times(2)


@pytest.mark.slow
def test_a_loop_that_watches_the_clock_ends_under_jitter():
    with simulate(jitter=0.1):
        deadline = time.monotonic() + 5
        while time.monotonic() < deadline:
            pass
        assert time.monotonic() < deadline + 0.2


@pytest.mark.slow
def test_wait_idle_waits_for_a_thread_that_is_held_up():
    def body(env):
        done = []
        with env.start_thread(done.append, True):
            env.wait_idle()
            assert done

    explore(body, jitter=1)


@pytest.mark.slow
@pytest.mark.parametrize(
    "now",
    [
        1_700_000_000,
        datetime.timedelta(seconds=1_700_000_000),
        datetime.datetime.fromtimestamp(1_700_000_000, datetime.UTC),
        datetime.datetime.fromtimestamp(1_700_000_000),
    ],
)
def test_now_is_the_start_time(now):
    seen = set()
    explore(lambda env: seen.add((time.time(), env.now_seconds())), runs=2, now=now)
    with simulate(now=now) as env:
        seen.add((time.time(), env.now_seconds()))
    assert seen == {(1_700_000_000, 1_700_000_000)}
