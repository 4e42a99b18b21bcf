"""Requests that have been started, so that several can be under way at once."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, Generic, Protocol, TypeVar

T = TypeVar("T", covariant=True)


class Pending(Protocol[T]):
    """A request that may be under way. It ends with one call of either method."""

    @property
    def result(self) -> Callable[[], T]:
        """Wait for the answer, with any retries."""

    @property
    def cancel(self) -> Callable[[], None]:
        """Give up on the answer."""


class Later(Generic[T]):
    """A `Pending` whose `result` does the rest of the work, and perhaps all of it."""

    def __init__(self, result: Callable[[], T], cancel: Callable[[], None] = lambda: None) -> None:
        self.result, self.cancel = result, cancel


AnyPending = TypeVar("AnyPending", bound=Pending[Any])


def overlap(requests: Iterable[AnyPending], window: int) -> Generator[AnyPending, None, None]:
    """Yield lazily started requests in order, with up to `window` of them under way."""
    under_way: collections.deque[AnyPending] = collections.deque()
    try:
        for request in requests:
            under_way.append(request)
            if len(under_way) == window:
                yield under_way.popleft()
        while under_way:
            yield under_way.popleft()
    finally:
        for request in under_way:
            request.cancel()


def results(requests: Iterable[Pending[T]], window: int) -> Iterator[T]:
    """Yield each answer in order. After a failure, the requests under way are cancelled."""
    with contextlib.closing(overlap(requests, window)) as started:
        for request in started:
            yield request.result()
