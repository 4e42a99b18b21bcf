import asyncio
import functools
import itertools
import logging
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

import pytest

from tests.testing.sim import races
from tests.testing.sim.failures import failure_of, replayed
from tfenv import errors
from tfenv.testing import DeadlockError, explore, replay
from tfenv.testing._sim.stand_ins import substitutions

RACES = [
    (races.lost_update, "sync", AssertionError),
    (races.unlocked_increment, "lines", AssertionError),
    (races.lock_order, "sync", DeadlockError),
    (races.if_for_while, "sync", IndexError),
    (races.dropped_job, "sync", AssertionError),
    (races.check_then_create, "sync", AssertionError),
]
each_race = pytest.mark.parametrize(("body", "preempt", "cause"), RACES)


@pytest.mark.slow
@each_race
@pytest.mark.parametrize("seed", range(3))
def test_the_race_is_found(body, preempt, cause, seed):
    assert type(failure_of(body, runs=500, preempt=preempt, seed=seed).__cause__) is cause


@pytest.mark.slow
@each_race
def test_the_mended_form_passes(body, preempt, cause):
    explore(functools.partial(body, mended=True), runs=500, preempt=preempt)


@pytest.mark.slow
def test_a_failure_shows_a_shrunk_interleaving_and_how_to_replay_it():
    failure = failure_of(races.lost_update)
    assert isinstance(failure, AssertionError)
    rows = [line.split(maxsplit=2) for line in str(failure).splitlines() if "with lock:" in line]
    first, second = rows[0][0], ({"ann", "bob"} - {rows[0][0]}).pop()
    assert [name for name, _ in itertools.groupby(row[0] for row in rows)][:2] == [first, second]
    assert all("races.py:" in row[1] for row in rows)
    assert "shrunk to 1 forced switch:" in str(failure)
    assert str(failure).count("<- preempted") == 1
    assert f'replay(lost_update, "{failure.token}")' in str(failure)


@pytest.mark.slow
def test_noise_is_shrunk_away():
    def noisy(env):
        lock = threading.Lock()

        def chatter():
            for _ in range(20):
                with lock:
                    pass

        races.run_all(a=chatter, b=chatter, c=chatter)
        races.lost_update(env)

    assert "shrunk to 1 forced switch:" in str(failure_of(noisy))


@pytest.mark.slow
def test_it_replays_a_hundred_times_out_of_a_hundred():
    failure = failure_of(races.lock_order)
    assert {str(replayed(races.lock_order, failure.token)) for _ in range(100)} == {str(failure)}


LAZY = []


def racy_service(env):
    """It imports, logs, sets itself up on first use, and iterates over sets of futures."""
    lock, total = threading.Lock(), [0]

    def add(amount):
        import colorsys  # noqa: F401

        logging.getLogger("service").info("adding %d", amount)
        if not LAZY:
            with lock:
                LAZY.append(True)
        with lock:
            value = total[0]
        with lock:
            total[0] = value + amount

    with ThreadPoolExecutor(3) as pool:
        for future in as_completed([pool.submit(add, 1) for _ in range(4)]):
            future.result()
    assert total == [4]


@pytest.mark.slow
@pytest.mark.parametrize("hash_seed", ["1", "2"])
def test_it_replays_in_a_new_process(hash_seed):
    code = """if True:
        import sys
        from tests.testing.sim.test_explore import RACES, racy_service, replayed
        for body, token in zip([racy_service, *(race[0] for race in RACES)], sys.argv[1:]):
            print(replayed(body, token).token)
    """
    tokens = [failure_of(racy_service).token]
    tokens += [failure_of(body, preempt=preempt, runs=500).token for body, preempt, _ in RACES]
    output = subprocess.check_output(
        [sys.executable, "-c", code, *tokens],
        env={**os.environ, "PYTHONHASHSEED": hash_seed},
        cwd=Path(__file__).parents[3],
        text=True,
    )
    assert output.split() == tokens


@pytest.mark.slow
def test_a_timeout_and_an_event_at_the_same_instant_go_either_way():
    outcomes = set()

    def body(env):
        event = threading.Event()
        with env.start_thread(lambda: (time.sleep(0.3), event.set())):
            outcomes.add((event.wait(0.3), event.is_set()))

    explore(body)
    assert outcomes == {(True, True), (False, True), (False, False)}


@pytest.mark.slow
def test_any_waiter_may_get_a_lock():
    orders = set()

    def body(env):
        lock, order = threading.Lock(), []

        def take(delay):
            time.sleep(delay)
            with lock:
                order.append(delay)

        with lock:
            threads = [env.start_thread(take, delay) for delay in (1, 2)]
            time.sleep(3)
        for thread in threads:
            thread.join()
        orders.add(tuple(order))

    explore(body, runs=50)
    assert orders == {(1, 2), (2, 1)}


@pytest.mark.slow
def test_a_race_that_needs_one_thread_to_stand_still_for_long():
    def body(env):
        lock, progress = threading.Lock(), []

        def long():
            for step in range(60):
                with lock:
                    progress.append(step)

        def short():
            with lock:
                before = len(progress)
            with lock:
                assert (before, len(progress)) != (0, 60)

        races.run_all(short=short, long=long)

    assert type(failure_of(body, runs=2000).__cause__) is AssertionError


@pytest.mark.slow
def test_a_race_between_asyncio_and_its_threads():
    def body(env):
        order = []

        async def main():
            await asyncio.gather(*[asyncio.to_thread(order.append, n) for n in range(2)])

        asyncio.run(main())
        assert order == [0, 1]

    replayed(body, failure_of(body).token)


@pytest.mark.slow
@pytest.mark.parametrize("preempt", ["sync", "lines"])
def test_polling_is_no_failure_under_any_policy(preempt):
    def body(env):
        lock, flag = threading.Lock(), []

        def poll():
            while True:
                with lock:
                    if flag:
                        return

        races.run_all(ann=poll, bob=poll, setter=lambda: flag.append(True))

    explore(body, runs=40, preempt=preempt)


@pytest.mark.slow
def test_a_livelock_fails_with_a_short_token():
    def body(env):
        def spin():
            while True:
                time.sleep(0)

        races.run_all(ann=spin, bob=spin)

    failure = failure_of(body, max_steps=2000)
    assert "max_steps=2000" in str(failure)
    assert len(failure.token) < 200
    assert str(replayed(body, failure.token).__cause__) == str(failure.__cause__)


@pytest.mark.slow
def test_a_replay_that_diverges_says_so():
    token = failure_of(races.lost_update).token
    with pytest.raises(errors.FailedPreconditionError, match=r"diverged.*passed"):
        replay(functools.partial(races.lost_update, mended=True), token)
    with pytest.raises(errors.FailedPreconditionError, match=r"diverged.*another way"):
        replay(lambda env: 1 / 0, token)


@pytest.mark.slow
def test_a_failure_that_comes_from_state_kept_between_runs_says_so():
    calls = itertools.count()

    def body(env):
        assert next(calls) != 3

    assert "state kept between runs" in str(failure_of(body))


@pytest.mark.slow
def test_each_run_has_a_fresh_env_and_the_stand_ins_are_set_up_once(monkeypatch):
    installs, runs = [], []
    installed = substitutions.installed
    monkeypatch.setattr(substitutions, "installed", lambda: installs.append(1) or installed())

    def body(env):
        runs.append((env.now_seconds(), env.file_exists("/tmp/file")))
        env.write_file("/tmp/file", b"")
        time.sleep(5)

    explore(body, runs=7)
    assert (runs, installs) == ([(946_684_800, False)] * 7, [1])


@pytest.mark.slow
def test_pytests_failures_are_failures_and_its_skips_are_not():
    assert "nope" in str(failure_of(lambda env: pytest.fail("nope")))
    with pytest.raises(pytest.skip.Exception):
        explore(lambda env: pytest.skip())


@pytest.mark.slow
def test_names_and_messages_cannot_smuggle_in_terminal_controls():
    def body(env):
        races.run_all(**{"a\x1b[2J\nb": lambda: time.sleep(1)})
        raise ValueError("\x1b[31m")

    assert "\x1b" not in str(failure_of(body))


async def async_body(env):
    pass


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: explore(races.lock_order, runs=0), "runs"),
        (lambda: explore(races.lock_order, preempt="bytes"), "preempt"),
        (lambda: explore(races.lock_order, seed=None), "seed"),
        (lambda: explore(races.lock_order, packages=["no_such_package"]), "'no_such_package'"),
        (lambda: explore(races.lock_order, packages=["no_such.module"]), "'no_such.module'"),
        (lambda: explore(races.lock_order, packages=[threading]), "packages"),
        (lambda: explore(races.lock_order, packages=None), "packages"),
        (lambda: explore(races.lock_order, packages=["_thread"]), "no Python source"),
        (lambda: explore(races.lock_order, jitter=-1), "jitter"),
        (lambda: explore(races.lock_order, jitter="1s"), "jitter"),
        (lambda: explore(races.lock_order, max_preemptions=-1), "max_preemptions"),
        (lambda: explore(races.lock_order, now="today"), "now"),
        (lambda: explore(None), "body"),
        (lambda: explore(async_body), "asyncio.run"),
        (lambda: replay(races.lock_order, "nonsense"), "token"),
        (lambda: replay(races.lock_order, None), "token"),
        (lambda: replay(races.lock_order, failure_of(races.lock_order).token[:-3]), "cut short"),
    ],
)
def test_bad_arguments_are_refused(call, cause):
    with pytest.raises(errors.InvalidArgumentError, match=cause):
        call()
