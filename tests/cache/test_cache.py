import asyncio
import copy
import gc
import math
import pickle
import sys
import weakref
from collections.abc import MutableMapping
from datetime import timedelta

import pytest
from freezegun import freeze_time

from tfenv import Env, use_env
from tfenv.cache import CacheStats, ExpiringLRUCache
from tfenv.errors import InvalidArgumentError
from tfenv.testing import FakeClock

MADE_AT_IMPORT = ExpiringLRUCache(max_age=60)


class Value:
    pass


@pytest.fixture
def clock():
    return FakeClock(now=0)


@pytest.fixture
def removed():
    return []


@pytest.fixture
def make(clock, removed):
    def make(*args, **settings):
        settings.setdefault("on_evict", lambda *removal: removed.append(removal))
        return ExpiringLRUCache(*args, clock=clock, **settings)

    return make


@pytest.mark.parametrize("max_age", [1, 1.0, timedelta(seconds=1)])
def test_an_entry_is_valid_at_exactly_max_age_and_a_hit_does_not_renew_it(make, clock, max_age):
    cache = make(max_age)
    clock.set_now_seconds(2)
    cache.insert("a", 42)
    clock.set_now_seconds(3)
    assert cache.lookup("a") == 42
    clock.advance(1e-9)
    assert (cache.lookup("a"), cache.lookup("a", "gone"), "a" in cache) == (None, "gone", False)


def test_an_age_of_zero_caches_nothing_and_infinity_never_expires(make, clock):
    off, endless = make(0), make(math.inf)
    off["a"] = endless["a"] = 1
    assert "a" not in off
    clock.advance(10**12)
    assert endless["a"] == 1


def test_a_wall_clock_step_changes_nothing(make, clock):
    cache = make(5)
    cache["a"] = 1
    for step in 10**6, -(10**8):
        clock.step_wall_clock(step)
        assert cache["a"] == 1


def test_freezegun_does_not_disturb_a_cache_on_the_real_clock():
    cache = ExpiringLRUCache(3600)
    cache["a"] = 1
    with freeze_time("2999-01-01"):
        assert cache["a"] == 1


def test_expired_entries_go_before_the_least_recently_used(make, clock, removed):
    cache = make(100, 3)
    cache.update(a=1, b=2)
    cache.insert("brief", 3, max_age=1)
    cache.lookup("a")
    clock.advance(2)
    cache.update(c=4, d=5)
    assert removed == [("brief", 3, "expired"), ("b", 2, "evicted")]
    assert cache.stats() == CacheStats(
        hits=1, misses=0, evictions=1, expirations=1, entries=3, size=0
    )


def test_a_value_larger_than_max_size_takes_only_its_own_keys_old_value(make, removed):
    cache = make(9, max_size=5)
    cache.update(a=b"12", b=b"345")
    cache["a"] = b"123456"
    assert cache.lookup_or_compute("big", lambda key: key * 9) == "big" * 9
    assert (dict(cache), cache.stats().size) == ({"b": b"345"}, 3)
    assert removed == [("a", b"12", "replaced")]


@pytest.mark.parametrize("size", [-1, math.nan, 1.5, None])
def test_a_bad_size_is_refused_and_changes_nothing(make, size):
    cache = make(9, max_size=5, size_of=lambda value: value)
    cache["a"] = 2
    with pytest.raises(InvalidArgumentError, match="size"):
        cache["a"] = size
    with pytest.raises(InvalidArgumentError, match="size"):
        cache.lookup_or_compute("b", lambda key: size)
    assert dict(cache) == {"a": 2}


def test_a_value_with_no_length_needs_size_of(make):
    with pytest.raises(InvalidArgumentError, match="size_of"):
        make(9, max_size=5).insert("a", Value())


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("max_age", -1),
        ("max_age", math.nan),
        ("max_age", None),
        ("max_entries", -1),
        ("max_entries", None),
        ("max_size", -1),
        ("clock", Env()),
        ("size_of", 3),
        ("on_evict", 3),
        ("on_evict", asyncio.sleep),
    ],
)
def test_a_bad_setting_is_named(name, value):
    with pytest.raises(InvalidArgumentError, match=name):
        ExpiringLRUCache(**{"max_age": 1, name: value})


def test_a_bad_age_or_key_changes_nothing(make, clock, removed):
    cache = make(5)
    cache["a"] = 1
    with pytest.raises(InvalidArgumentError, match="max_age"):
        cache.insert("a", 2, max_age=math.nan)
    clock.advance(6)
    with pytest.raises(TypeError, match="unhashable"):
        cache.insert([], 2)
    assert (cache.expire(), removed) == (1, [("a", 1, "expired")])


@pytest.mark.parametrize("survives", range(4))
def test_ctrl_c_in_the_middle_of_a_write_leaves_a_working_cache(make, survives):
    class Interrupted:
        hashes = iter(range(survives))

        def __hash__(self):
            for _ in self.hashes:
                return 0
            raise KeyboardInterrupt

    cache = make(5, 1)
    cache["old"] = 0
    with pytest.raises(KeyboardInterrupt):
        cache.insert(Interrupted(), 1)
    cache.update(a=1, b=2)
    assert dict(cache.items()) == {"b": 2}


def test_the_mapping_protocol(make):
    cache = make(5)
    cache.update({None: None, "a": 1, "b": 2})
    assert isinstance(cache, MutableMapping)
    assert cache == {None: None, "a": 1, "b": 2}
    assert (cache[None], cache.get("x", 7), cache.pop("a"), cache.pop("a", 0)) == (None, 7, 1, 0)
    assert (cache.setdefault("c", 3), cache.setdefault("c", 4)) == (3, 3)
    assert cache.popitem() == ("b", 2)
    del cache[None], cache["c"]
    for missing in lambda: cache["a"], lambda: cache.pop("a"), cache.popitem:
        with pytest.raises(KeyError):
            missing()


def test_views_are_snapshots(make, clock):
    cache = make(5)
    cache.update(a=1, b=2)
    views = iter(cache), cache.keys(), cache.values(), cache.items()
    clock.advance(6)
    cache["c"] = 3
    assert [list(view) for view in views] == [["a", "b"], ["a", "b"], [1, 2], [("a", 1), ("b", 2)]]


def test_putting_the_same_value_back_is_no_removal(make, removed):
    cache, value = make(5), Value()
    cache["a"] = cache["a"] = value
    assert removed == []
    cache.insert("a", value, max_age=0)
    assert removed == [("a", value, "replaced")]


def test_on_evict_and_finalizers_run_outside_the_lock(make):
    sizes = []

    def look_from_another_thread(*_):
        sizes.append(Env().start_thread(len, cache).join(60))

    cache, value = make(5, 1, on_evict=look_from_another_thread), Value()
    weakref.finalize(value, look_from_another_thread)
    cache["a"] = value
    del value
    cache["b"] = 2
    assert sizes == [1, 1]


def test_a_failing_on_evict_still_hears_of_every_value(make, removed):
    cache = make(5, on_evict=lambda key, *_: (removed.append(key), {}[key]))
    cache.update(a=1, b=2)
    with pytest.raises(KeyError, match="a"):
        cache.clear()
    assert (removed, len(cache)) == (["a", "b"], 0)


def test_the_next_write_releases_expired_keys_and_values(clock):
    cache, held = ExpiringLRUCache(5, clock=clock), Value()
    reference = weakref.ref(held)
    cache[held] = held
    del held
    clock.advance(6)
    cache["other"] = 1
    assert reference() is None


@pytest.mark.slow
def test_memory_stays_flat_over_a_million_writes_to_a_few_keys(clock):
    cache = ExpiringLRUCache(3600, clock=clock)
    gc.collect()
    before = sys.getallocatedblocks()
    for number in range(1_000_000):
        cache.insert(number % 4, number)
    assert sys.getallocatedblocks() - before < 10_000


def test_a_cache_made_at_import_keeps_each_clocks_entries_apart():
    cache, outer = MADE_AT_IMPORT, Env(clock=FakeClock())
    cache["who"] = "real"
    with use_env(outer):
        assert (len(cache), cache.stats().hits) == (0, 0)
        cache["who"] = "outer"
        with use_env(Env(clock=FakeClock())):
            assert cache.lookup_or_compute("who", lambda key: "inner") == "inner"
        assert cache["who"] == "outer"
        outer.clock.advance(61)
        assert "who" not in cache
    assert cache.pop("who") == "real"


def test_a_result_stays_with_the_clock_that_its_computation_began_on():
    cache, swap = ExpiringLRUCache(60), use_env(Env(clock=FakeClock()))
    try:
        cache.lookup_or_compute("a", lambda key: swap.__enter__())
        assert "a" not in cache
    finally:
        swap.__exit__(None, None, None)


@pytest.mark.slow
def test_the_entries_of_past_tests_do_not_pile_up():
    cache, references = ExpiringLRUCache(60), []
    for _ in range(50):
        with use_env(Env(clock=FakeClock())) as env:
            cache["holds its clock"] = env.clock
            references.append(weakref.ref(env.clock))
    gc.collect()
    assert sum(reference() is not None for reference in references) <= 8


@pytest.mark.parametrize("duplicate", [copy.copy, lambda cache: pickle.loads(pickle.dumps(cache))])
def test_a_copy_has_the_settings_and_no_entries(duplicate):
    cache = ExpiringLRUCache(60, 2, max_size=3)
    cache["a"] = "x"
    twin = duplicate(cache)
    assert (len(twin), repr(twin)) == (0, "ExpiringLRUCache(max_age=60, max_entries=2, max_size=3)")
