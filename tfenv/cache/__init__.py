"""A thread-safe cache whose entries expire on an injected clock, and its decorator."""

from tfenv.cache._decorator import CachedFunction, cached
from tfenv.cache._mapping import ExpiringLRUCache
from tfenv.cache._table import CacheStats

__all__ = ["CacheStats", "CachedFunction", "ExpiringLRUCache", "cached"]
