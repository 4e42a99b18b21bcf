"""Alarms, threads that never rest, and what passes from one block to the next."""

import asyncio
import functools
import queue
import re
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest
import trio

from tests.testing.sim.failures import failure_of, replayed
from tests.testing.sim.test_endings import run_python
from tfenv import errors
from tfenv.testing import DeadlockError, explore, simulate
from tfenv.testing._sim.pytest_link import earlier_tests

pytestmark = pytest.mark.slow


class Rang(Exception):
    pass


@pytest.fixture
def on_alarm():
    previous = signal.getsignal(signal.SIGALRM)
    yield lambda handle: signal.signal(signal.SIGALRM, lambda number, frame: handle())
    signal.signal(signal.SIGALRM, previous)


def ring():
    raise Rang


@pytest.mark.parametrize(
    "wait",
    [
        lambda: time.sleep(3600),
        lambda: threading.Event().wait(),
        lambda: asyncio.run(asyncio.sleep(3600)),
    ],
)
def test_an_alarm_ends_a_wait_after_a_virtual_second(on_alarm, wait):
    on_alarm(ring)
    with simulate():
        start = time.monotonic()
        signal.alarm(1)
        with pytest.raises(Rang):
            wait()
        assert time.monotonic() - start == 1


def test_an_interval_timer_repeats_and_a_sleep_goes_on(on_alarm):
    rings = []
    on_alarm(lambda: rings.append(time.monotonic() - start))
    with simulate():
        start = time.monotonic()
        signal.setitimer(signal.ITIMER_REAL, 10, 60)
        time.sleep(150)
        assert signal.getitimer(signal.ITIMER_REAL) == (40, 60)
        assert signal.alarm(0) == 40
        time.sleep(150)
        assert (rings, time.monotonic() - start) == ([10, 70, 130], 300)


@pytest.mark.parametrize(
    "compute", [lambda: any(False for _ in iter(int, 1)), lambda: re.match("(a+)+b", "a" * 28)]
)
def test_an_alarm_ends_a_computation_even_one_that_holds_the_gil(on_alarm, compute):
    on_alarm(ring)
    with simulate(stuck_after=60), pytest.raises(Rang):
        signal.setitimer(signal.ITIMER_REAL, 0.1)
        compute()
    assert signal.getitimer(signal.ITIMER_VIRTUAL) == (0, 0)
    assert signal.getsignal(signal.SIGVTALRM) is signal.SIG_DFL


def waits_beside_a_busy_worker(env):
    lock, stop = threading.Lock(), []

    def work():
        while not stop:
            with lock:
                pass

    with env.start_thread(work), env.start_thread(work):
        start = time.monotonic()
        threading.Event().wait(1)
        stop.append(True)
        assert 1 <= time.monotonic() - start < 2


def test_a_wait_ends_while_workers_loop_on_a_lock():
    with simulate(max_steps=100_000) as env:
        waits_beside_a_busy_worker(env)
    explore(waits_beside_a_busy_worker, runs=4)


def test_a_loop_that_only_watches_the_clock_ends():
    with simulate(stuck_after=60):
        end = time.monotonic() + 0.01
        while time.monotonic() < end:
            pass
        assert time.monotonic() - end < 0.002


@pytest.mark.parametrize("first", [simulate, threading.Lock], ids=["simulated", "real"])
def test_a_loops_timer_keeps_its_time_from_block_to_block_and_afterwards(first):
    fired = []
    with asyncio.Runner() as runner:
        with first():
            loop = runner.get_loop()
            for delay in (100, 200.2):
                loop.call_later(delay, fired.append, delay)
        with simulate():
            runner.run(asyncio.sleep(60))
            assert fired == []
        with simulate():
            runner.run(asyncio.sleep(140))
            assert fired[0] == 100
        runner.run(asyncio.sleep(0.3))
    assert fired == [100, 200.2]


def test_time_functions_in_a_list_or_a_partial_are_simulated():
    in_list, in_partial = [time.time], functools.partial(time.time)
    with simulate() as env:
        assert in_list[0]() == in_partial() == env.now_seconds()
    assert in_list[0] is in_partial.func is time.time


def test_a_pool_that_outlasts_a_block_is_simulated_in_the_next_and_then_real():
    with ThreadPoolExecutor(1) as pool:
        for _ in range(2):
            with simulate():
                start = time.monotonic()
                pool.submit(time.sleep, 3600).result()
                assert time.monotonic() - start == 3600
        assert pool.submit(time.time).result(timeout=60) > 1_500_000_000


def test_a_pool_that_is_still_at_work_is_left_over():
    with pytest.raises(errors.FailedPreconditionError, match="left over"), simulate():
        ThreadPoolExecutor().submit(time.sleep, 3600)


@pytest.mark.parametrize("ending", ["pass", "threading.Event().wait()"])
def test_a_librarys_thread_that_began_in_a_block_serves_on(ending):
    result = run_python(f"""
        import asyncio, contextlib, fsspec.asyn
        from tfenv.testing import DeadlockError
        def call():
            return fsspec.asyn.sync(fsspec.asyn.get_loop(), asyncio.sleep, 0.05, "served")
        with contextlib.suppress(DeadlockError), simulate(stuck_after=1):
            call()
            {ending}
        with simulate():
            print(call())
        print(call())
    """)
    assert (result.stdout.split(), result.stderr) == (["served"] * 2, "")


@pytest.mark.parametrize(
    "run",
    [
        lambda: trio.run(trio.sleep_forever),
        lambda: anyio.run(anyio.sleep_forever),
        lambda: anyio.run(anyio.sleep_forever, backend="trio"),
    ],
)
def test_sleeping_for_ever_is_a_deadlock(run):
    with pytest.raises(DeadlockError), simulate(stuck_after=0.4, max_steps=5000):
        run()


def unlocked_counter(env):
    counter = [0]

    def add():
        value = counter[0]
        counter[0] = value + 1

    with env.start_thread(add), env.start_thread(add):
        pass
    assert counter == [2]


@pytest.mark.parametrize("options", [{"seed": n} for n in range(5)] + [{"max_preemptions": 1}])
def test_the_default_search_finds_an_unlocked_counter_and_shrinks_and_replays_it(options):
    failure = failure_of(unlocked_counter, **options)
    assert "counter[0] = value + 1" in str(failure)
    assert "shrunk to 1 forced switch" in str(failure) or "shrunk to 2" in str(failure)
    assert replayed(unlocked_counter, failure.token).token == failure.token


def test_a_long_computation_does_not_use_up_the_default_searchs_steps():
    def compute():
        total = 0
        for number in range(20_000):
            total += number

    def body(env):
        with env.start_thread(compute), env.start_thread(compute):
            pass

    assert explore(body, runs=4, max_steps=500).runs == 4


@pytest.mark.parametrize("is_kept", [False, True])
def test_a_task_that_nobody_awaits_fails_an_exploration(is_kept):
    kept = []

    async def crash():
        raise KeyError("lost")

    async def main():
        kept.append(asyncio.create_task(crash()))
        if not is_kept:
            kept.clear()
        await asyncio.sleep(1)

    def body(env):
        asyncio.run(main())

    failure = failure_of(body)
    assert isinstance(failure.__cause__, KeyError)
    assert replayed(body, failure.token).token == failure.token


@pytest.mark.parametrize("power", range(19, 28))
def test_timeouts_are_exact_however_long_earlier_tests_slept(power, monkeypatch):
    monkeypatch.setattr(earlier_tests, "nanos", 2**power * 10**9)
    with simulate():
        start = time.time_ns()
        for _ in range(100):
            with pytest.raises(queue.Empty):
                queue.Queue().get(timeout=0.07)
        assert time.time_ns() - start == 7 * 10**9
