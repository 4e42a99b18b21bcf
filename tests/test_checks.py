"""Every public count or size goes through one check, so all of them agree on what an integer is."""

import numpy as np
import pytest

from tfenv import Env, ThreadOptions
from tfenv.cache import ExpiringLRUCache, cached
from tfenv.errors import InvalidArgumentError
from tfenv.fs import CachingFileSystem
from tfenv.testing import FakeClock, FakeEnv, explore, simulate

pytestmark = pytest.mark.slow


def start_thread(**options):
    assert Env().start_thread(abs, -1, options=ThreadOptions(**options)).join() == 1


def use_pool(**settings):
    with Env().new_thread_pool(**settings) as pool:
        assert pool.submit(abs, -1).result() == 1


def parallel_for(total=6, block_size=None):
    covered = []
    with Env().new_thread_pool(2) as pool:
        pool.parallel_for(total, lambda begin, end: covered.extend(range(begin, end)), block_size)
    assert sorted(covered) == list(range(total))


def use_cache(**settings):
    cache = ExpiringLRUCache(60, **settings)
    cache["key"] = "x"
    assert cache["key"] == "x"


def measure_value(size):
    use_cache(size_of=lambda value: size)


def decorate(max_entries):
    assert cached(60, max_entries)(abs)(-1) == 1


def mount(capacity):
    FakeEnv().mount("/data", capacity=capacity)


def add_fault(nth):
    FakeEnv().faults.add("write", nth=nth)


def crash_states(limit):
    env = FakeEnv()
    with env.record() as recording:
        env.write_file("/tmp/file", b"data")
    assert len(list(recording.crash_states(limit))) == limit


def wait_for_sleepers(count):
    FakeClock().wait_for_sleepers(count)


def cache_files(**settings):
    CachingFileSystem(FakeEnv().get_file_system("file"), **settings)


def explore_nothing(**settings):
    explore(lambda env: None, **{"runs": 1, **settings})


def simulate_nothing(max_steps):
    with simulate(max_steps=max_steps):
        pass


@pytest.mark.filterwarnings("error")  # numpy warns when arithmetic on its integers overflows.
@pytest.mark.parametrize(
    ("call", "argument", "valid"),
    [
        (start_thread, "stack_size", 1 << 20),
        (start_thread, "guard_size", 1),
        (ThreadOptions, "numa_node", 0),
        (use_pool, "num_threads", 2),
        (use_pool, "max_queued", 2),
        (parallel_for, "total", 5),
        (parallel_for, "block_size", 2),
        (use_cache, "max_entries", 2),
        (use_cache, "max_size", 2),
        (measure_value, "size", 2),
        (decorate, "max_entries", 2),
        (cache_files, "block_size", 2),
        (cache_files, "max_bytes", 2),
        (FakeEnv, "cpu_count", 2),
        (FakeEnv, "memory_limit", 2),
        (mount, "capacity", 2),
        (add_fault, "nth", 2),
        (crash_states, "limit", 2),
        (wait_for_sleepers, "count", 0),
        (explore_nothing, "runs", 2),
        (explore_nothing, "max_steps", 100),
        (simulate_nothing, "max_steps", 100),
    ],
)
def test_a_count_is_any_integer_but_no_bool_or_float(call, argument, valid):
    for wrong in True, False, float(valid):
        with pytest.raises(InvalidArgumentError, match=f"{argument} must be an integer"):
            call(**{argument: wrong})
    for kind in np.int64, np.uint32:
        call(**{argument: kind(valid)})
