import dataclasses
import math
import random
import sys
import threading

import pytest

from tests.threads.helpers import PATIENCE, run_script, wait_until
from tfenv import Env
from tfenv.cache import ExpiringLRUCache
from tfenv.errors import FailedPreconditionError, InvalidArgumentError
from tfenv.testing import FakeClock

env = Env()


@pytest.fixture
def cache():
    return ExpiringLRUCache(math.inf)


@pytest.fixture
def tiny_switch_interval():
    usual = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield
    sys.setswitchinterval(usual)


class SlowLoad:
    """Callers of key "k" that are all held up by the first one's computation."""

    def __init__(self, cache, outcome, callers):
        self.gate, self.loads, self.outcome = threading.Event(), 0, outcome
        self.callers = [env.start_thread(self.ask, cache) for _ in range(callers)]
        wait_until(lambda: self.loads and cache.stats().hits == callers - 1)

    def ask(self, cache):
        try:
            return cache.lookup_or_compute("k", self.load)
        except BaseException as error:
            return type(error)

    def load(self, key):
        self.loads += 1
        self.gate.wait(PATIENCE)
        return self.outcome()

    def finish(self):
        self.gate.set()
        return [caller.join(PATIENCE) for caller in self.callers]


def test_eight_misses_load_once_and_hold_up_no_other_key(cache):
    slow = SlowLoad(cache, lambda: "value", 8)
    assert (cache.lookup_or_compute("other", str.upper), cache.lookup("k")) == ("OTHER", None)
    assert (slow.finish(), slow.loads, cache["k"]) == (["value"] * 8, 1, "value")


def test_an_error_is_shared_and_not_cached(cache):
    slow = SlowLoad(cache, lambda: 1 / 0, 4)
    assert (slow.finish(), slow.loads) == ([ZeroDivisionError] * 4, 1)
    assert cache.lookup_or_compute("k", str.upper) == "K"


def test_an_interrupt_is_the_computing_callers_alone(cache):
    outcomes = [lambda: "second try", sys.exit]
    slow = SlowLoad(cache, lambda: outcomes.pop()(), 4)
    assert sorted(slow.finish(), key=str) == [SystemExit, *["second try"] * 3]


@pytest.mark.parametrize(
    ("change", "left"),
    [
        (lambda cache: cache.clear(), {}),
        (lambda cache: cache.delete("k"), {}),
        (lambda cache: cache.insert("k", "new"), {"k": "new"}),
        (lambda cache: (cache.clear(), cache.lookup_or_compute("k", str.upper)), {"k": "K"}),
        (lambda cache: cache.insert("other", 1), {"k": "stale", "other": 1}),
    ],
)
def test_a_change_during_a_load_keeps_its_result_out(cache, change, left):
    slow = SlowLoad(cache, lambda: "stale", 2)
    change(cache)
    assert (slow.finish(), dict(cache)) == (["stale", "stale"], left)


def test_age_starts_when_the_computation_ends():
    clock = FakeClock()
    cache = ExpiringLRUCache(5, clock=clock)
    cache.lookup_or_compute("k", lambda key: clock.advance(100))
    clock.advance(5)
    assert "k" in cache


@pytest.mark.parametrize("route", ["directly", "through another key", "from its own thread"])
def test_a_computation_that_needs_its_own_key_raises(cache, route):
    def load(key):
        if route == "from its own thread":
            return env.start_thread(cache.lookup_or_compute, key, load).join(PATIENCE)
        return cache.lookup_or_compute(key if route == "directly" else not key, load)

    with pytest.raises(FailedPreconditionError, match="key True asks for its own"):
        cache.lookup_or_compute(True, load)
    assert cache.lookup_or_compute(True, str) == "True"


def test_two_threads_that_need_each_others_keys_do_not_hang(cache):
    barrier = threading.Barrier(2, timeout=PATIENCE)

    def load(key):
        barrier.wait()
        return cache.lookup_or_compute(-key, pytest.fail)

    for thread in [env.start_thread(cache.lookup_or_compute, key, load) for key in (1, -1)]:
        with pytest.raises(FailedPreconditionError):
            thread.join(PATIENCE)


def test_two_computations_may_need_the_same_third(cache):
    def load(key):
        return key if key < 2 else sum(cache.lookup_or_compute(key - n, load) for n in (1, 2))

    threads = [env.start_thread(cache.lookup_or_compute, 30 - n, load) for n in range(3)]
    assert [thread.join(PATIENCE) for thread in threads] == [832040, 514229, 317811]
    assert cache.stats().misses == 31


@pytest.mark.parametrize("padding", range(8))
def test_hitting_the_recursion_limit_leaves_no_key_stuck(cache, padding):
    def endless(key):
        return cache.lookup_or_compute(key + 1, endless)

    def padded(depth):
        return padded(depth - 1) if depth else endless(0)

    with pytest.raises(RecursionError):
        padded(padding)
    asked = range(sys.getrecursionlimit())
    assert [cache.lookup_or_compute(key, abs) for key in asked] == list(asked)


def test_an_exception_comes_through_untouched(cache):
    @dataclasses.dataclass(frozen=True)
    class Refusal(Exception):
        key: str

    def load(key):
        raise Refusal(key)

    with pytest.raises(Refusal):
        cache.lookup_or_compute("k", load)


def test_a_coroutine_is_never_cached(cache):
    async def load(key):
        pass

    with pytest.raises(InvalidArgumentError, match="coroutine"):
        cache.lookup_or_compute("k", load)
    assert "k" not in cache


@pytest.mark.slow
@pytest.mark.usefixtures("tiny_switch_interval")
def test_sixteen_threads_see_no_error_no_excess_and_nothing_expired():
    clock, stored, removed = FakeClock(), [], []
    cache = ExpiringLRUCache(3, 8, clock=clock, max_size=12, on_evict=lambda *x: removed.append(x))

    def hammer(seed):
        rng = random.Random(seed)
        for _ in range(1500):
            key, action = rng.randrange(14), rng.random()
            if action < 0.35:
                # The stamp is taken afterwards, so it is never earlier than the cache's own.
                value = [math.inf] * rng.randint(1, 2)
                cache.insert(key, value)
                value[0] = clock.now_nanos()
                stored.append(id(value))
            elif action < 0.75:
                asked_at = clock.now_nanos()
                assert asked_at - cache.lookup(key, [math.inf])[0] <= 3 * 10**9
            elif action < 0.85:
                assert cache.lookup_or_compute(str(key), str) == str(key)
            elif action < 0.9:
                clock.advance(1)
            elif action < 0.93:
                cache.delete(key)
            else:
                values = cache.values()
                assert len(values) <= 8 and sum(map(len, values)) <= 12

    for thread in [env.start_thread(hammer, seed) for seed in range(16)]:
        thread.join()
    stats = cache.stats()
    assert min(stats.hits, stats.evictions, stats.expirations) > 0
    cache.clear()
    assert sorted(stored) == sorted(id(value) for key, value, _ in removed if isinstance(key, int))


@pytest.mark.usefixtures("tiny_switch_interval")
def test_four_writers_with_a_millisecond_age_on_the_real_clock():
    cache = ExpiringLRUCache(0.001, 50)

    def write():
        for number in range(3000):
            cache[number % 97] = number % 97
            assert cache.get(number % 89, number % 89) == number % 89

    for thread in [env.start_thread(write) for _ in range(4)]:
        thread.join()


def test_a_forked_child_keeps_the_entries_and_does_not_wait_for_the_parents_load():
    script = """
        from tfenv.cache import ExpiringLRUCache
        cache, began, gate = ExpiringLRUCache(3600), threading.Event(), threading.Event()
        cache["warm"] = "kept"
        env.start_thread(cache.lookup_or_compute, "k", lambda key: (began.set(), gate.wait()))
        began.wait()
        if child := os.fork():
            os.waitpid(child, 0)
            gate.set()
        else:
            print(cache["warm"], cache.lookup_or_compute("k", str.upper))
    """
    assert run_script(script).stdout == "kept K\n"


def test_a_child_forked_in_the_middle_of_a_write_has_a_working_cache():
    script = """
        from tfenv.cache import ExpiringLRUCache
        cache, began, gate = ExpiringLRUCache(3600, 1), threading.Event(), threading.Event()
        class SlowKey:
            def __hash__(self):
                began.set()
                return gate.wait()
        env.start_thread(cache.insert, SlowKey(), 1)
        began.wait()
        if child := os.fork():
            os.waitpid(child, 0)
            gate.set()
        else:
            cache.update(a=1, b=2)
            print(dict(cache))
    """
    assert run_script(script).stdout == "{'b': 2}\n"
