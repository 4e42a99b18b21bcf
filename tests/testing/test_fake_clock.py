import math
import random
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

from tfenv import Env, errors
from tfenv.testing import FakeClock


@pytest.fixture
def clock():
    return FakeClock(now=100)


@pytest.fixture
def env(clock):
    return Env(clock=clock)


def test_time_moves_only_when_told(env, clock):
    start = env.monotonic()
    assert env.now_nanos() == 100 * 10**9
    clock.advance(1.5)
    clock.advance(timedelta(microseconds=1))
    assert env.now_micros() == 101_500_001
    assert env.monotonic() - start == pytest.approx(1.500001)


def test_monotonic_time_is_far_from_wall_time():
    assert FakeClock().monotonic_nanos() - FakeClock().now_nanos() > 86_400 * 10**9


def test_a_timer_sees_its_own_deadline(env, clock):
    seen = []
    env.schedule_after(60, lambda: seen.append((env.now_seconds(), threading.current_thread())))
    clock.advance(3600)
    assert seen == [(160, threading.current_thread())]
    assert env.now_seconds() == 3700


@pytest.mark.parametrize("seed", range(5))
def test_timers_run_in_deadline_order_and_ties_in_order_of_setting(env, clock, seed):
    chance = random.Random(seed)
    delays = [chance.randrange(20) for _ in range(200)]
    fired = []
    timers = [
        env.schedule_after(delay, lambda n=n: fired.append((env.now_seconds() - 100, n)))
        for n, delay in enumerate(delays)
    ]
    cancelled = set(chance.sample(range(200), 150))
    for n in cancelled:
        timers[n].cancel()
    assert fired == []
    while env.now_seconds() < 120:
        clock.advance(chance.randrange(4))
    assert fired == sorted((delay, n) for n, delay in enumerate(delays) if n not in cancelled)


def test_a_timers_exception_stops_the_advance_at_its_deadline(env, clock):
    later = []
    env.schedule_after(1, lambda: 1 / 0)
    env.schedule_after(2, lambda: later.append(env.now_seconds()))
    with pytest.raises(ZeroDivisionError):
        clock.advance(10)
    assert (env.now_seconds(), later) == (101, [])
    clock.advance(10)
    assert later == [102]


def test_a_callback_that_sleeps_delays_the_next_and_does_not_nest(env, clock):
    events = []

    def slow():
        env.sleep(5)
        events.append(("slow", env.now_seconds()))

    env.schedule_after(1, slow)
    env.schedule_after(2, lambda: events.append(("next", env.now_seconds())))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(clock.advance, 3).result()
    assert events == [("slow", 106), ("next", 106)]


def test_cancelled_timers_are_released(clock):
    def callback():
        pass

    reference = weakref.ref(callback)
    for _ in range(1000):
        clock.call_at(clock.monotonic_nanos() + 1, callback)()
    del callback
    assert reference() is None
    assert clock._timers._heap == []


def test_wall_steps_move_neither_monotonic_time_nor_timers(env, clock):
    fired = []
    env.schedule_after(10, lambda: fired.append(True))
    start = env.monotonic()
    clock.step_wall_clock(-timedelta(days=365))
    assert env.now_seconds() == 100 - 365 * 86_400
    clock.step_wall_clock(timedelta(days=730))
    clock.set_now_seconds(50)
    assert (env.now_seconds(), env.monotonic(), fired) == (50, start, [])
    clock.set_now_seconds(60)
    assert (env.monotonic(), fired) == (start + 10, [True])


def test_sleep_on_the_owning_thread_advances(env):
    fired = []
    env.schedule_after(3, lambda: fired.append(env.now_seconds()))
    env.sleep(86_400)
    assert (env.now_seconds(), fired) == (86_500, [103])


def test_sleep_on_another_thread_waits_for_the_clock(env, clock):
    def work():
        env.sleep(60)
        first = env.now_seconds()
        env.sleep(60)
        return first, env.now_seconds()

    with env.start_thread(work) as thread:
        for step in (59, 1, 60):
            clock.wait_for_sleepers(1)
            clock.advance(step)
    assert thread.join() == (160, 220)


def test_a_sleeper_on_a_clock_that_stands_still_raises():
    env = Env(clock=FakeClock(stall_timeout=0.05))
    with pytest.raises(errors.DeadlineExceededError, match=r"'napper'.*advance.*simulate"):
        env.start_thread(env.sleep, 1, name="napper").join()


@pytest.mark.parametrize("forever", [math.inf, timedelta.max])
def test_the_stall_timeout_can_be_lifted(forever):
    env = Env(clock=FakeClock(stall_timeout=forever))
    with env.start_thread(env.sleep, 60):
        env.clock.wait_for_sleepers(1)
        env.clock.advance(60)
    assert env.now_seconds() == 60


def test_waiting_for_sleepers_that_never_come_raises():
    with pytest.raises(errors.DeadlineExceededError, match="only 0 of 2"):
        FakeClock(stall_timeout=0.01).wait_for_sleepers(2)


def test_wait_idle_names_simulate(clock):
    with pytest.raises(errors.FailedPreconditionError, match="simulate"):
        clock.wait_idle()


@pytest.mark.parametrize(
    "call",
    [
        lambda clock: clock.advance(-1),
        lambda clock: clock.advance(float("nan")),
        lambda clock: clock.advance("1"),
        lambda clock: clock.set_now_seconds(float("inf")),
        lambda clock: clock.step_wall_clock(None),
        lambda clock: clock.wait_for_sleepers(-1),
        lambda clock: FakeClock(now="today"),
        lambda clock: FakeClock(stall_timeout=-1),
    ],
)
def test_bad_arguments_change_nothing(clock, call):
    with pytest.raises(errors.InvalidArgumentError):
        call(clock)
    assert clock.now_nanos() == 100 * 10**9


@pytest.mark.slow
def test_the_fakes_need_neither_pytest_nor_freezegun():
    code = """if True:
        import sys
        sys.modules["pytest"] = sys.modules["freezegun"] = None
        from tfenv.testing import FakeEnv, simulate
        FakeEnv().sleep(5)
        with simulate() as env:
            env.sleep(5)
    """
    subprocess.run([sys.executable, "-c", code], check=True)
