"""A thread-safe cache whose entries expire on an injected clock, and its decorator."""

import sys

from tfenv.cache._cache import ExpiringLRUCache
from tfenv.cache._decorator import CachedFunction, cached
from tfenv.cache._table import CacheStats

__all__ = ["CacheStats", "CachedFunction", "ExpiringLRUCache", "cached"]

# Pickles from release 1.0.0 look for `CacheStats` and `Uncounted` under former module names.
sys.modules[f"{__name__}._core"] = sys.modules[f"{__name__}._cache"]
sys.modules[f"{__name__}._store"] = sys.modules[f"{__name__}._table"]
