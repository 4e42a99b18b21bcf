"""The cache against a plain list that does everything the slow way."""

import math
from collections import Counter

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule

from tfenv.cache import CacheStats, ExpiringLRUCache
from tfenv.testing import FakeClock

pytestmark = pytest.mark.slow

keys = st.integers(0, 4)
sizes = st.integers(0, 7)
ages = st.sampled_from([3, 1, 6, 0, math.inf])


class Model:
    def __init__(self, max_age, max_entries, max_size):
        self.max_age, self.max_entries = max_age, max_entries or math.inf
        self.max_size = max_size or math.inf
        self.now = 0
        self.entries = []  # Of (key, value, deadline), least recently used first.
        self.removed, self.counts = [], Counter()

    def find(self, key):
        return next((entry for entry in self.entries if entry[0] == key), None)

    def drop(self, entry, reason):
        if entry:
            self.entries.remove(entry)
            self.removed.append((*entry[:2], reason))
            self.counts[reason] += 1
        return entry

    def advance(self, seconds):
        self.now += seconds
        for entry in [entry for entry in self.entries if entry[2] < self.now]:
            self.drop(entry, "expired")

    def size(self):
        return sum(len(entry[1]) for entry in self.entries)

    def lookup(self, key):
        entry = self.find(key)
        self.counts["hit" if entry else "miss"] += 1
        self.entries.sort(key=lambda each: each is entry)
        return entry and entry[1]

    def insert(self, key, value, age=None):
        age = self.max_age if age is None else age
        self.drop(self.find(key), "replaced")
        if age and len(value) <= self.max_size:
            self.entries.append((key, value, self.now + age))
        while len(self.entries) > self.max_entries or self.size() > self.max_size:
            self.drop(self.entries[0], "evicted")


class CacheAgainstModel(RuleBasedStateMachine):
    @initialize(age=ages, entries=st.sampled_from([3, 0, 1]), size=st.sampled_from([0, 6, 12]))
    def start(self, age, entries, size):
        self.clock, self.removed, self.made = FakeClock(), [], 0
        self.model = Model(age, entries, size)
        self.cache = ExpiringLRUCache(
            age,
            entries,
            clock=self.clock,
            max_size=size,
            size_of=len,
            on_evict=lambda *removal: self.removed.append(removal),
        )

    def new_value(self, size):
        self.made += 1
        return [self.made] * size

    @rule(seconds=st.integers(1, 3))
    def advance(self, seconds):
        self.clock.advance(seconds)
        self.model.advance(seconds)

    @rule(writes=st.lists(st.tuples(keys, sizes, st.none() | ages)), times=st.sampled_from([1, 40]))
    def insert(self, writes, times):
        for key, size, age in writes * times:
            value = self.new_value(size)
            self.cache.insert(key, value, age)
            self.model.insert(key, value, age)

    @rule(key=keys)
    def lookup(self, key):
        assert self.cache.lookup(key) is self.model.lookup(key)

    @rule(key=keys)
    def contains(self, key):
        assert (key in self.cache) == bool(self.model.find(key))

    @rule(key=keys, size=sizes, fails=st.booleans())
    def compute(self, key, size, fails):
        value, known = self.new_value(size), self.model.lookup(key)
        if known is not None:
            assert self.cache.lookup_or_compute(key, pytest.fail) is known
        elif fails:
            with pytest.raises(KeyError):
                self.cache.lookup_or_compute(key, {}.pop)
        else:
            assert self.cache.lookup_or_compute(key, lambda key: value) is value
            self.model.insert(key, value)

    @rule(key=keys)
    def delete(self, key):
        assert self.cache.delete(key) == bool(self.model.drop(self.model.find(key), "deleted"))

    @rule()
    def popitem(self):
        if self.model.entries:
            assert self.cache.popitem() == self.model.drop(self.model.entries[0], "deleted")[:2]

    @rule()
    def clear(self):
        self.cache.clear()
        for entry in self.model.entries[:]:
            self.model.drop(entry, "deleted")

    # A rule and not an invariant, since looking at everything also drops what has expired.
    @rule()
    def compare(self):
        model, counts = self.model, self.model.counts
        assert dict(self.cache.items()) == dict(entry[:2] for entry in model.entries)
        assert sorted(self.removed) == sorted(model.removed)
        assert self.cache.stats() == CacheStats(
            hits=counts["hit"],
            misses=counts["miss"],
            evictions=counts["evicted"],
            expirations=counts["expired"],
            entries=len(model.entries),
            size=model.size(),
        )

    def teardown(self):
        if hasattr(self, "model"):
            self.compare()


TestCacheAgainstModel = CacheAgainstModel.TestCase
TestCacheAgainstModel.settings = settings(
    max_examples=150, stateful_step_count=40, derandomize=True, deadline=None, database=None
)
