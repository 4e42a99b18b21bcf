"""`@cached`: an `ExpiringLRUCache` in front of a function, a method or an `async def`."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Hashable
from typing import Any, Concatenate, ParamSpec, Protocol, Self, TypeVar, overload

from cachetools.keys import hashkey

from tfenv.cache._mapping import ExpiringLRUCache, Uncounted
from tfenv.cache._stale import Grace
from tfenv.cache._table import CacheStats
from tfenv.clock import Clock, Duration, to_nanos_or_inf
from tfenv.errors import InvalidArgumentError

P = ParamSpec("P")
R_co = TypeVar("R_co", covariant=True)
Owner = TypeVar("Owner", contravariant=True)


class CachedFunction(Protocol[P, R_co]):
    """The type of what `@cached` returns: the function's own signature, and three additions."""

    __name__: str
    __qualname__: str

    @property
    def cache(self) -> ExpiringLRUCache[Any, Any]:
        """The cache. The default key for positional arguments is the tuple of them."""

    def cache_clear(self) -> None:
        """Forget every result."""

    def cache_info(self) -> CacheStats:
        """Return the cache's statistics."""

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R_co: ...

    # The bound signature is unknown: the function may be static, or its `self` positional-only.
    @overload
    def __get__(self, instance: None, owner: type[Any], /) -> Self: ...
    @overload
    def __get__(self, instance: object, owner: type[Any], /) -> CachedFunction[..., R_co]: ...


# mypy misjudges the variance of a parameter inside `Concatenate`.
class _Method(CachedFunction[Concatenate[Owner, P], R_co], Protocol[Owner, P, R_co]):  # type: ignore[misc]
    @overload
    def __get__(self, instance: None, owner: type[Any], /) -> Self: ...
    @overload
    def __get__(self, instance: object, owner: type[Any], /) -> CachedFunction[P, R_co]: ...


class _ClassMethod(CachedFunction[Concatenate[Owner, P], R_co], Protocol[Owner, P, R_co]):  # type: ignore[misc]
    def __get__(self, instance: object, owner: type[Any], /) -> CachedFunction[P, R_co]: ...  # type: ignore[override]


class _TakesSelf(Protocol[Owner, P, R_co]):
    def __call__(this, /, self: Owner, *args: P.args, **kwargs: P.kwargs) -> R_co: ...


class _TakesCls(Protocol[Owner, P, R_co]):
    def __call__(self, /, cls: Owner, *args: P.args, **kwargs: P.kwargs) -> R_co: ...


class _Decorator(Protocol):
    """A type checker can tell a method from a function only by its first parameter's name."""

    @overload
    def __call__(self, fn: _TakesSelf[Owner, P, R_co], /) -> _Method[Owner, P, R_co]: ...
    @overload
    def __call__(self, fn: _TakesCls[Owner, P, R_co], /) -> _ClassMethod[Owner, P, R_co]: ...
    @overload
    def __call__(self, fn: Callable[P, R_co], /) -> CachedFunction[P, R_co]: ...


def cached(
    max_age: Duration,
    max_entries: int = 0,
    *,
    clock: Clock | None = None,
    key: Callable[..., Hashable] | None = None,
    max_size: int = 0,
    size_of: Callable[[Any], int] | None = None,
    stale_if_error: Duration = 0,
) -> _Decorator:
    """Cache a function's results, by the rules of `ExpiringLRUCache.lookup_or_compute`.

    The settings that `ExpiringLRUCache` has too mean the same. By default the key is the arguments
    as they were passed, so `f(1)` and `f(x=1)` are two entries, while `f(1)` and `f(1.0)` are one.
    `key` takes the same arguments, and returns something hashable to use instead.

    - All instances share a method's cache, with `self` in the key. So an instance must be hashable,
      unless you give `key`, and lives as long as its entries. Put `@classmethod`, `@staticmethod`
      and `@property` above `@cached`.
    - An `async def` runs as an asyncio task of its own, and its result is cached. Cancelling one
      caller does not disturb the others, and cancelling the last cancels the task.
    - A generator function is refused, and so is a coroutine that a plain function returns, since
      neither result could be used twice.

    With `stale_if_error`, a value stands in for a recomputation that raises, if it had expired at
    most that long before the failure.

    - Its age is not renewed, so each call tries again. With `max_age=0`, every call computes, and
      the last good result is kept only for errors.
    - Everyone who waited gets it. The `tfenv` logger gets one warning, which names the function and
      the error but not the arguments.
    - Ctrl-C, `SystemExit` and cancellations are raised as usual, so put any timeout inside the
      function.
    - Lookups, `len`, and the statistics' `entries` and `size` never see it. `cache_clear()` drops
      it, and so does deleting or replacing its key.
    - It counts towards `max_entries` and `max_size`, and goes first to make room, oldest first.
    """
    if callable(max_age):
        raise InvalidArgumentError("@cached needs an age, as in @cached(max_age=60)")
    if key is not None and not callable(key):
        raise InvalidArgumentError(f"key must be callable, not {key!r}")
    grace_nanos = to_nanos_or_inf(stale_if_error, "stale_if_error")

    def new_cache() -> ExpiringLRUCache[Any, Any]:
        return ExpiringLRUCache(
            max_age, max_entries, clock=clock, max_size=max_size, size_of=size_of
        )

    new_cache()  # This one is thrown away. It reports bad settings on the line that gives them.

    def decorate(fn: Callable[..., Any]) -> Any:
        _check_cacheable(fn)
        cache = new_cache()
        cache._start(Grace(grace_nanos, getattr(fn, "__qualname__", type(fn).__qualname__)))
        wrapper = functools.wraps(fn)(_wrap(fn, cache, key))
        vars(wrapper).update(cache=cache, cache_clear=cache.clear, cache_info=cache.stats)
        return wrapper

    return decorate


def _check_cacheable(fn: object) -> None:
    if isinstance(fn, classmethod | staticmethod | property):
        raise InvalidArgumentError(f"put @{type(fn).__name__} above @cached, not below it")
    if not callable(fn):
        raise InvalidArgumentError(f"@cached needs a function, not {fn!r}")
    if inspect.isgeneratorfunction(fn) or inspect.isasyncgenfunction(fn):
        raise InvalidArgumentError(
            "@cached cannot wrap a generator, which can be read only once; return a tuple"
        )


def _wrap(
    fn: Callable[..., Any], cache: ExpiringLRUCache[Any, Any], key: Callable[..., Hashable] | None
) -> Callable[..., Any]:
    make_key = key or hashkey

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        found = make_key(*args, **kwargs) if key or kwargs else args
        value = cache.lookup(found, Uncounted)
        if value is Uncounted:
            return cache._compute_once(found, _bind(fn, args, kwargs))
        return value

    async def async_wrapper(*args: Any, **kwargs: Any) -> Any:
        found = make_key(*args, **kwargs) if key or kwargs else args
        value = cache.lookup(found, Uncounted)
        if value is Uncounted:
            return await cache._await_once(found, _bind(fn, args, kwargs))
        return value

    is_async = inspect.iscoroutinefunction(fn) or inspect.iscoroutinefunction(type(fn).__call__)
    return async_wrapper if is_async else wrapper


def _bind(fn: Callable[..., Any], args: Any, kwargs: Any) -> Callable[[object], Any]:
    # The closure is made here, since one inside the wrappers would slow every hit.
    return lambda _key: fn(*args, **kwargs)
