"""The Env inside a block, seeds, and what was there before the block."""

import copy
import dataclasses
import datetime
import importlib
import pickle
import queue
import random
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor, as_completed, wait
from time import monotonic

import pytest
from freezegun import freeze_time

from tfenv import Env, ThreadOptions, errors
from tfenv.cache import ExpiringLRUCache
from tfenv.testing import FakeClock, FakeEnv, simulate

YEAR_2000 = 946_684_800


@pytest.mark.slow
def test_the_env_is_the_default_and_shares_its_time_with_the_standard_library():
    with simulate() as env:
        assert Env.default() is env
        assert isinstance(env, FakeEnv)
        assert isinstance(env.clock, FakeClock)
        cache = ExpiringLRUCache(max_age=5)
        cache.insert("a", 1)
        time.sleep(4)
        env.sleep(2)
        assert cache.lookup("a") is None
        env.write_file("/tmp/file", b"")
        assert env.stat("/tmp/file").mtime_nsec == time.time_ns() == (YEAR_2000 + 6) * 10**9
    assert Env.default() is not env


CLOCK_ARGUMENTS = {
    "advance": [1],
    "call_at": [0, int],
    "set_now_seconds": [YEAR_2000 + 1],
    "sleep_nanos": [1],
    "step_wall_clock": [1],
    "wait_for_sleepers": [0],
}


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in dir(FakeClock) if not name.startswith("_")])
def test_every_public_method_of_a_fake_clock_works(name):
    with simulate() as env:
        getattr(env.clock, name)(*CLOCK_ARGUMENTS.get(name, []))


@pytest.mark.slow
def test_advance_lets_threads_settle_at_each_deadline():
    beats = []

    def heartbeat():
        while True:
            time.sleep(30)
            beats.append(time.time() - YEAR_2000)

    with simulate() as env:
        threading.Thread(target=heartbeat, daemon=True).start()
        env.advance(90)
        assert beats == [30, 60, 90]
        env.set_now_seconds(YEAR_2000 + 120)
        assert beats == [30, 60, 90, 120]


@pytest.mark.slow
def test_wait_idle_passes_no_time():
    with simulate() as env:
        steps = []
        thread = env.start_thread(lambda: (steps.append(1), time.sleep(1), steps.append(2)))
        env.wait_idle()
        assert (steps, env.now_seconds()) == ([1], YEAR_2000)
        env.clock.wait_for_sleepers(1)
        with pytest.raises(errors.FailedPreconditionError, match="only 1 of 2"):
            env.clock.wait_for_sleepers(2)
        thread.join()


@pytest.mark.slow
def test_a_wall_step_leaves_monotonic_time_alone():
    with simulate() as env:
        start = time.monotonic()
        env.step_wall_clock(-datetime.timedelta(days=365))
        assert datetime.datetime.now(datetime.UTC).date() == datetime.date(1999, 1, 1)
        assert time.monotonic() == start


@pytest.mark.slow
@pytest.mark.parametrize("make_env", [Env.default, Env], ids=["simulated", "real"])
def test_timers_fire_at_their_deadlines(make_env):
    fired = []
    with simulate() as simulated:
        env = make_env()
        env.schedule_after(50, lambda: fired.append(env.now_seconds() - YEAR_2000))
        env.schedule_every(60, lambda: fired.append(env.now_seconds() - YEAR_2000))
        simulated.advance(180)
    assert fired == [50, 60, 120, 180]
    afterwards = threading.Event()
    Env().schedule_after(0, afterwards.set)
    assert afterwards.wait(60)


@pytest.mark.slow
def test_thread_options_take_effect():
    with simulate() as env:
        options = ThreadOptions(stack_size=1 << 20, daemon=True)
        assert env.start_thread(lambda: threading.current_thread().daemon, options=options).join()


def history(seed):
    events = []
    lock = threading.Lock()

    def work(number):
        for _ in range(5):
            with lock:
                events.append((threading.current_thread().name, number))
        return number

    with simulate(seed), ThreadPoolExecutor(4) as pool:
        futures = [pool.submit(work, number) for number in range(12)]
        events += [future.result() for future in wait(futures[:6]).done]
        events += [future.result() for future in as_completed(futures)]
    return tuple(events)


@pytest.mark.slow
def test_a_seed_fixes_the_run_and_other_seeds_give_others():
    assert len({history(1) for _ in range(5)}) == 1
    assert len({history(seed) for seed in range(5)}) == 5


@pytest.mark.slow
def test_random_is_seeded_inside_and_undisturbed_outside():
    state = random.getstate()
    draws = []
    for seed in (1, 1, 2):
        with simulate(seed):
            draws.append(random.random())
    assert draws[0] == draws[1] != draws[2]
    assert random.getstate() == state


@pytest.mark.slow
def test_time_functions_from_before_the_block():
    class Plain:
        in_class = time.monotonic
        wrapped = staticmethod(time.monotonic)

        def __init__(self):
            self.in_instance = time.monotonic

    class Slotted:
        __slots__ = ("clock", "unset")

    @dataclasses.dataclass(frozen=True)
    class Stamped:
        clock: object = None
        at: datetime.datetime = dataclasses.field(default_factory=datetime.datetime.now)

    def by_default(clock=time.monotonic, *, by_keyword=time.monotonic):
        return [clock(), by_keyword()]

    enclosed = time.monotonic
    plain, slotted, frozen = Plain(), Slotted(), Stamped(time.monotonic)
    slotted.clock = time.monotonic

    def holders():
        in_objects = [plain.in_class, plain.wrapped, plain.in_instance, slotted.clock, frozen.clock]
        return [monotonic, enclosed, *in_objects]

    local, in_a_tuple, in_c = time.monotonic, (time.sleep,), iter(time.monotonic, None)
    with simulate() as env:
        start = local()
        in_a_tuple[0](3600)
        assert local() == next(in_c) == start + 3600
        assert pickle.loads(pickle.dumps(local))() == local()
        assert {*(clock() for clock in holders()), *by_default()} == {env.monotonic()}
        assert Stamped().at.year <= 2000
    assert {*holders(), *by_default.__defaults__} == {time.monotonic}
    assert Stamped().at.year > 2000
    assert type(local) is type(len)


@pytest.mark.slow
def test_locks_events_and_queues_from_before_the_block_wherever_they_are_held():
    [lock, rlock, event] = [threading.Lock(), threading.RLock(), threading.Event()]
    [condition, items, simple] = [threading.Condition(), queue.Queue(), queue.SimpleQueue()]
    release = lock.release

    def helper():
        lock.acquire()
        with rlock:
            time.sleep(1)
        for signal in (release, event.set, lambda: items.put(1), lambda: simple.put(1)):
            time.sleep(1)
            signal()
        time.sleep(1)
        condition.acquire()
        condition.notify()
        condition.release()

    with simulate() as env, env.start_thread(helper), condition:
        env.wait_idle()
        waits = [rlock.acquire, lock.acquire, event.wait, items.get, simple.get, condition.wait]
        for second, wait_for_it in enumerate(waits, 1):
            assert wait_for_it()
            assert env.now_seconds() == YEAR_2000 + second


@pytest.mark.slow
def test_what_is_made_inside_goes_on_working():
    with simulate(), ThreadPoolExecutor(1) as pool:
        event, items, nap = threading.Event(), queue.Queue(), time.sleep
        by_future = {pool.submit(int): "kept"}
    thread = threading.Thread(target=lambda: (nap(0.001), items.put(1), event.set()))
    thread.start()
    assert (event.wait(60), items.get()) == (True, 1)
    thread.join()
    assert by_future[next(iter(by_future))] == "kept"


@pytest.mark.slow
def test_stand_ins_pickle_and_copy():
    with simulate():
        assert copy.deepcopy(time.time)() == YEAR_2000
        pickled = pickle.dumps([time.time, datetime.datetime.now()])
    assert pickle.loads(pickled)[0] is time.time


@pytest.mark.slow
def test_a_module_imported_inside_may_sleep_and_is_real_afterwards(tmp_path, monkeypatch):
    (tmp_path / "slow_start.py").write_text("from time import sleep\nsleep(60)\nready = True\n")
    monkeypatch.syspath_prepend(tmp_path)
    with simulate() as env, ThreadPoolExecutor(2) as pool:
        ready = pool.map(lambda name: importlib.import_module(name).ready, ["slow_start"] * 2)
        assert (list(ready), env.now_seconds()) == ([True, True], YEAR_2000 + 60)
    assert sys.modules.pop("slow_start").sleep is time.sleep


@pytest.mark.slow
def test_threads_from_before_keep_real_time():
    with ThreadPoolExecutor(1) as outside:
        outside.submit(int).result()
        with simulate() as env:
            assert outside.submit(time.time).result() > YEAR_2000 + 86_400
            assert outside.submit(datetime.datetime.now).result().year > 2000
            outside.submit(env.sleep, 0.01).result()
            with pytest.raises(errors.FailedPreconditionError, match="did not start this thread"):
                outside.submit(env.advance, 1).result()
            assert env.now_seconds() == YEAR_2000


@pytest.mark.slow
def test_a_lock_held_outside_for_a_moment_is_no_deadlock():
    lock, taken = threading.Lock(), threading.Event()
    entered = []

    def hold():
        with lock:
            taken.set()
            while not entered:
                time.sleep(0.01)
            time.sleep(0.3)

    holder = threading.Thread(target=hold)
    holder.start()
    taken.wait()
    with simulate():
        entered.append(True)
        assert lock.acquire()
    holder.join()


@pytest.mark.slow
def test_the_clock_can_be_read_afterwards_but_not_moved():
    with simulate() as env:
        env.sleep(5)
    assert env.now_seconds() == YEAR_2000 + 5
    with pytest.raises(errors.FailedPreconditionError, match="has ended"):
        env.advance(1)


@pytest.mark.slow
def test_a_freeze_around_a_block_survives_it():
    with freeze_time("2020-01-01"):
        with simulate() as env:
            time.sleep(5)
            assert time.time() == env.now_seconds() == YEAR_2000 + 5
        assert time.gmtime().tm_year == 2020
    assert type(time.time) is type(len)


@pytest.mark.parametrize(
    "options", [{"seed": "x"}, {"stuck_after": 0}, {"stuck_after": -1}, {"max_steps": 0}]
)
def test_bad_options_are_refused(options):
    with pytest.raises(errors.InvalidArgumentError, match=next(iter(options))), simulate(**options):
        pass
