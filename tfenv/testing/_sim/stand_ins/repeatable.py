"""Stand-ins that make the standard library act the same in every run of a schedule.

It iterates over sets of threads and of futures, whose order follows their addresses, and it
numbers threads from counters that run on from one run to the next.
"""

import concurrent.futures
import threading
from collections.abc import Callable, Iterable
from typing import Any

from tfenv.testing._sim.core import real
from tfenv.testing._sim.core.active import current_scheduler


class Future(concurrent.futures.Future[Any]):
    """A future that hashes by its order of creation. It keeps that hash after the block."""

    _serial: int

    def __hash__(self) -> int:
        return self._serial


class ThreadsInOrder(dict[threading.Thread, None]):
    """As much of a set as an executor needs."""

    def add(self, thread: threading.Thread) -> None:
        self[thread] = None


def init_future(future: Any) -> None:
    real.Future.__init__(future)
    if (scheduler := current_scheduler()) and type(future) is concurrent.futures.Future:
        vars(future)["_serial"] = scheduler.next_serial("future")
        future.__class__ = Future


def init_future_locker(locker: Any, futures: Iterable[object]) -> None:
    """Order the futures that `wait` and `as_completed` lock; the original goes by address."""
    locker.futures = sorted(futures, key=lambda future: (hash(future), id(future)))


def init_executor(executor: Any, *args: Any, **kwargs: Any) -> None:
    real.ThreadPoolExecutor.__init__(executor, *args, **kwargs)
    if current_scheduler():
        executor._threads = ThreadsInOrder()


def counter(kind: str, original: Callable[[], int]) -> Callable[[], int]:
    """Make a stand-in for a counter that supplies default names."""

    def count() -> int:
        scheduler = current_scheduler()
        return original() if scheduler is None else scheduler.next_serial(kind)

    return count
