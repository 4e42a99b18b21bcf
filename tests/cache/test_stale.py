import asyncio
import concurrent.futures
import gc
import math
import pickle
import random
import threading
import weakref

import cloudpickle
import pytest

from tests.threads.helpers import PATIENCE, wait_until
from tfenv import errors
from tfenv.cache import cached


class Source:
    """Counts its calls, and raises `error` while there is one."""

    def __init__(self):
        self.calls, self.error = 0, None

    def __call__(self, key="key"):
        self.calls += 1
        if self.error:
            raise self.error
        return f"{key}{self.calls}"


@pytest.fixture
def source():
    return Source()


@pytest.fixture
def failing(fake_env, source):
    """A function whose value `key1` has just expired, and which now fails."""
    fetch = cached(10, stale_if_error=5)(source)
    fetch("key")
    source.error = OSError("down at https://host/x?token=hunter2\n")
    fake_env.advance(11)
    return fetch


def test_sizes_bound_the_results(fake_env):
    text = cached(10, max_size=5)(lambda n: "x" * n)
    number = cached(10, max_size=5, size_of=abs)(lambda n: n)
    for function in text, number:
        for n in 2, 3, 1, 6:
            function(n)
        assert (set(function.cache), function.cache_info().size) == ({(3,), (1,)}, 4)


@pytest.mark.parametrize(
    "bad",
    [{"max_size": -1}, {"size_of": 3}, {"stale_if_error": -1}, {"stale_if_error": math.nan}],
)
def test_a_bad_setting_is_named_at_once(bad):
    with pytest.raises(errors.InvalidArgumentError, match=next(iter(bad))):
        cached(10, **bad)


def test_the_age_is_not_renewed_and_each_use_is_logged(fake_env, source, failing, caplog):
    assert failing("key") == "key1"
    fake_env.advance(4)
    assert (failing("key"), source.calls) == ("key1", 3)
    assert (len(failing.cache), failing.cache.lookup(("key",))) == (0, None)
    fake_env.advance(0.001)
    with pytest.raises(OSError, match="down"):
        failing("key")
    assert caplog.messages == [
        f"Source failed, so a value that expired {late} s ago is served:"
        r" OSError: down at https://host/x?***\n"
        for late in ("1.0", "5.0")
    ]


def test_the_time_that_counts_is_that_of_the_failure(fake_env):
    pauses = [None, 100]

    @cached(10, stale_if_error=5)
    def fetch():
        if pause := pauses.pop(0):
            fake_env.sleep(pause)
            raise TimeoutError

    fetch()
    fake_env.advance(11)
    with pytest.raises(TimeoutError):
        fetch()


@pytest.mark.parametrize(
    "kind",
    [
        KeyboardInterrupt,
        SystemExit,
        asyncio.CancelledError,
        concurrent.futures.CancelledError,
        errors.CancelledError,
    ],
)
def test_interrupts_and_cancellations_are_raised(source, failing, kind):
    source.error = kind()
    with pytest.raises(kind):
        failing("key")
    source.error = ValueError()
    assert failing("key") == "key1"


@pytest.mark.parametrize("meanwhile", [False, True])
@pytest.mark.parametrize(
    "invalidate", [lambda f: f.cache_clear(), lambda f: f.cache.delete(())], ids=["clear", "delete"]
)
def test_invalidation_drops_the_stale_value(fake_env, source, invalidate, meanwhile):
    @cached(10, stale_if_error=math.inf)
    def fetch():
        if source.error and meanwhile:
            invalidate(fetch)
        return source()

    fetch()
    fake_env.advance(11)
    source.error = KeyError()
    if not meanwhile:
        assert fetch() == "key1"
        invalidate(fetch)
    with pytest.raises(KeyError):
        fetch()


def test_waiters_on_a_method_get_the_stale_value_too(fake_env, source, caplog):
    may_end = threading.Event()

    class Client:
        @cached(10, stale_if_error=5)
        def fetch(self):
            assert not source.error or may_end.wait(PATIENCE)
            return source()

    client = Client()
    client.fetch()
    fake_env.advance(11)
    source.error = OSError()
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = [pool.submit(client.fetch) for _ in range(4)]
        wait_until(lambda: Client.fetch.cache_info().hits == 3)
        may_end.set()
    assert [each.result() for each in results] == ["key1"] * 4
    assert (source.calls, len(caplog.messages)) == (2, 1)


def test_async_callers_share_it_and_a_cancelled_one_gets_nothing(fake_env, source):
    @cached(10, stale_if_error=5)
    async def fetch():
        await asyncio.sleep(0)
        return source()

    async def main():
        await fetch()
        fake_env.advance(11)
        source.error = OSError()
        tasks = [asyncio.create_task(fetch()) for _ in range(3)]
        await asyncio.sleep(0)
        tasks[0].cancel()
        return await asyncio.gather(*tasks, return_exceptions=True)

    cancelled, *rest = asyncio.run(main())
    assert isinstance(cancelled, asyncio.CancelledError)
    assert (rest, source.calls) == (["key1", "key1"], 2)


def test_a_copy_for_another_process_keeps_the_setting(fake_env):
    @cached(10, stale_if_error=5, key=lambda divisor: "one key")
    def invert(divisor):
        return 1 / divisor

    copy = pickle.loads(cloudpickle.dumps(invert))
    assert copy(2) == 0.5
    fake_env.advance(11)
    assert copy(0) == 0.5


class Value:
    def __init__(self, size):
        self.size = size


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(20))
def test_against_a_model_and_within_the_limits(fake_env, seed):
    rng, alive = random.Random(seed), weakref.WeakSet()
    age, grace = rng.choice([0, 3]), 6
    most, most_size = rng.choice([(0, 0), (3, 0), (0, 7)])

    @cached(age, most, max_size=most_size, size_of=lambda v: v.size, stale_if_error=grace)
    def fetch(key):
        if fails:
            raise LookupError
        alive.add(value := Value(rng.randint(1, 4)))
        value.made = key, now
        return value

    made, now = {}, 0
    for _ in range(300):
        fake_env.advance(step := rng.choice([0, 0, 1, 2]))
        now, key, fails = now + step, rng.randrange(6), rng.random() < 0.4
        if rng.random() < 0.1:
            fetch.cache.delete((key,))
            made.pop(key, None)
        may_serve = key in made and now <= made[key] + age + grace
        try:
            found = fetch(key).made
        except LookupError:
            assert fails and (not may_serve or most or most_size)
        else:
            if found != (key, now) or fails:
                assert may_serve and found == (key, made[key])
                assert fails or now <= made[key] + age
            made[key] = found[1]
        if len(alive) > (most or 6) or sum(value.size for value in alive) > (most_size or 24):
            gc.collect()  # The traceback of a failure keeps what was dropped during that call.
        assert len(alive) <= (most or 6)
        assert sum(value.size for value in alive) <= (most_size or math.inf)
    fake_env.advance(age + grace + 1)
    fetch.cache.expire()
    gc.collect()
    assert not alive
