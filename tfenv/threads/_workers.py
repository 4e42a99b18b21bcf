"""A pool's queue and threads. The threads do not refer to the pool, so that it can be dropped."""

from __future__ import annotations

import contextvars
import itertools
import logging
import queue
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, ClassVar, TypeVar, final

from tfenv._fork import call_after_fork
from tfenv.errors import FailedPreconditionError, ResourceExhaustedError
from tfenv.threads._launch import Launcher

T = TypeVar("T")
_Call = tuple[contextvars.Context, Callable[..., Any], tuple[Any, ...], dict[str, Any]]

IDLE_SECONDS = 30.0
_all_workers: weakref.WeakValueDictionary[int, Workers] = weakref.WeakValueDictionary()


class PoolShutDownError(FailedPreconditionError, RuntimeError):
    """This is also a `RuntimeError`, because that is what every other `Executor` raises."""


@final
class Workers:
    """Workers start when there is work for them, and leave when there has been none for a while."""

    exit_has_begun: ClassVar[bool] = False

    def __init__(self, size: int, name: str, launcher: Launcher, max_queued: int | None) -> None:
        self._size = size
        self._name = name
        self._launcher = launcher
        self._max_queued = max_queued
        self._is_shut_down = False
        self._keeps_idle_workers = True
        self._start_empty()
        _all_workers[id(self)] = self
        # A forked child has none of the parent's threads, and must not run its tasks again.
        call_after_fork(Workers._start_empty, self)

    def _start_empty(self) -> None:
        # The lock is reentrant, since the pool's finalizer may run on a worker that holds it.
        self._lock = threading.RLock()
        # Idle workers wait on a SimpleQueue, which is in C and so wakes sooner than a Condition.
        self._wake_ups: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._has_room = threading.Condition(self._lock)
        self._queue: OrderedDict[Future[Any], _Call] = OrderedDict()
        self._number_of_worker: dict[threading.Thread, int] = {}
        self._departed: list[threading.Thread] = []
        self._idle = 0
        self._busy: set[threading.Thread] = set()

    def is_worker(self) -> bool:
        return threading.current_thread() in self._number_of_worker

    def check_open(self) -> None:
        if self._is_shut_down:
            raise PoolShutDownError(f"pool {self._name!r} has been shut down")

    def submit(
        self, fn: Callable[..., T], args: tuple[Any, ...], kwargs: dict[str, Any], *, bounded: bool
    ) -> Future[T]:
        # A worker is woken first, since waking takes longer than queuing the task does.
        self._wake_a_worker()
        future: Future[T] = Future()
        if self._max_queued is not None:
            future.add_done_callback(self.forget_if_cancelled)
        with self._lock:
            if bounded and self._max_queued is not None:
                self._wait_for_room(self._size + self._max_queued)
            self.check_open()
            if len(self._queue) >= self._idle and len(self._number_of_worker) < self._size:
                self._add_worker()
            self._wake_a_worker()
            self._queue[future] = (contextvars.copy_context(), fn, args, kwargs)
        return future

    def forget_if_cancelled(self, future: Future[Any]) -> None:
        """Free a cancelled task's place in the queue without waiting for a worker to reach it."""
        if not future.cancelled():
            return
        with self._lock:
            call = self._queue.pop(future, None)
            self._has_room.notify()
        if call is not None:
            future.set_running_or_notify_cancel()

    def shut_down(self, *, wait: bool, cancel_futures: bool) -> None:
        unwanted: dict[Future[Any], _Call] = {}
        with self._lock:
            self._is_shut_down = True
            if cancel_futures:
                unwanted, self._queue = self._queue, OrderedDict()
            self.dismiss_idle_workers()
            self._has_room.notify_all()
            threads = [*self._departed, *self._number_of_worker]
        for future in unwanted:
            future.cancel()
            future.set_running_or_notify_cancel()
        if wait and threading.current_thread() not in threads:
            for thread in threads:
                thread.join()

    def dismiss_idle_workers(self) -> None:
        """From now on, let each worker leave as soon as the queue is empty."""
        with self._lock:
            self._keeps_idle_workers = False
            for _ in range(self._idle):
                self._wake_ups.put(None)

    def _wait_for_room(self, most_unfinished: int) -> None:
        # A worker never waits for room, since if all of them did, none would be left to make any.
        while (
            len(self._queue) + len(self._busy) >= most_unfinished
            and not self._is_shut_down
            and not self.is_worker()
        ):
            self._has_room.wait()

    def _wake_a_worker(self) -> None:
        """Wake a worker for a task about to be queued, unless enough are waking already."""
        if self._idle and self._wake_ups.qsize() < min(self._idle, len(self._queue) + 1):
            self._wake_ups.put(None)

    def _add_worker(self) -> None:
        taken = set(self._number_of_worker.values())
        number = next(each for each in itertools.count() if each not in taken)
        try:
            thread = self._launcher.launch(self._work, f"{self._name}-{number}")
        except ResourceExhaustedError:
            if not self._number_of_worker:  # Any existing worker will reach the task.
                raise
        else:
            self._number_of_worker[thread] = number

    def _work(self) -> None:
        worker = threading.current_thread()
        try:
            while task := self._next_task(worker):
                try:
                    run_task(*task)
                except SystemExit:  # A done-callback that exits must not strand the queue.
                    pass
                except BaseException:
                    logging.getLogger("tfenv").exception("a task's future could not be completed")
                del task  # An idle worker must not keep arguments or results alive.
        finally:
            self._number_of_worker.pop(worker, None)
            self._busy.discard(worker)

    def _next_task(self, worker: threading.Thread) -> tuple[Future[Any], _Call] | None:
        with self._lock:
            if worker not in self._number_of_worker:
                return None  # The last task forked, and the child's pool gets new workers.
            self._busy.discard(worker)
            if self._max_queued is not None:
                self._has_room.notify()
            may_wait = True
            while not self._queue:
                if not (may_wait and self._keeps_idle_workers and not self.exit_has_begun):
                    del self._number_of_worker[worker]
                    self._departed = [*(each for each in self._departed if each.is_alive()), worker]
                    return None
                may_wait = self._wait_to_be_woken()
            self._busy.add(worker)
            return self._queue.popitem(last=False)

    def _wait_to_be_woken(self) -> bool:
        """Give up the lock while idle. Return False if nothing came in time."""
        self._idle += 1
        self._lock.release()
        try:
            self._wake_ups.get(timeout=IDLE_SECONDS)
        except queue.Empty:
            return False
        finally:
            self._lock.acquire()
            self._idle -= 1
        return True


def run_task(future: Future[Any], call: _Call) -> None:
    if not future.set_running_or_notify_cancel():
        return
    context, fn, args, kwargs = call
    try:
        result = context.run(fn, *args, **kwargs)
    except BaseException as error:
        future.set_exception(error)
        del future  # The traceback keeps this frame, so the future here would form a cycle.
    else:
        future.set_result(result)


def _begin_exit() -> None:
    """Keep idle workers from holding up the process's exit. Pools still take work afterwards."""
    Workers.exit_has_begun = True
    for reference in _all_workers.valuerefs():
        if workers := reference():
            workers.dismiss_idle_workers()


try:
    # `atexit` runs only after threads are joined, so this uses the hook of `concurrent.futures`.
    threading._register_atexit(_begin_exit)  # type: ignore[attr-defined]
except RuntimeError:  # The hook is refused once the process is exiting.
    _begin_exit()
