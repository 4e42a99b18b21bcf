"""`ThreadPool`: an `Executor` with thread options, a bounded queue and `parallel_for`."""

from __future__ import annotations

import concurrent.futures
import contextlib
import contextvars
import threading
from collections.abc import Callable
from concurrent.futures import Executor, Future
from typing import ParamSpec, TypeVar, final

from tfenv._checks import whole_number
from tfenv.errors import CancelledError
from tfenv.threads._checks import check_callable, check_name, check_not_async
from tfenv.threads._launch import Launcher
from tfenv.threads._options import ThreadOptions
from tfenv.threads._workers import PoolShutDownError, Workers

P = ParamSpec("P")
T = TypeVar("T")

# Each thread gets several blocks, so that one slow block does not leave the other threads idle.
_BLOCKS_PER_THREAD = 4


@final
class ThreadPool(Executor):
    """The `Executor` that `Env.new_thread_pool` returns. Every method is thread-safe.

    Workers start on demand, and end after 30 idle seconds, with their thread-local data. When the
    main thread returns, the process waits for queued work, unless the options say `daemon`, and
    other threads may still submit.

    In a forked child the pool starts afresh, and the futures of the parent's unfinished tasks never
    finish.
    """

    def __init__(
        self,
        num_threads: int,
        *,
        name: str | None = None,
        options: ThreadOptions | None = None,
        max_queued: int | None = None,
    ) -> None:
        self._num_threads = whole_number(num_threads, "num_threads", at_least=1)
        if max_queued is not None:
            max_queued = whole_number(max_queued, "max_queued", at_least=1)
        check_name(name)
        self._launcher = Launcher(options)
        self._workers = Workers(self._num_threads, name or "tfenv-pool", self._launcher, max_queued)

    @property
    def num_threads(self) -> int:
        """The most workers that run at once."""
        return self._num_threads

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        """Queue `fn(*args, **kwargs)`, to run in a copy of the caller's context variables.

        The task's exception goes to its future, and nowhere else. While `max_queued` tasks are
        waiting, this waits for room, which cancelling a task also makes. The pool's own workers
        exceed the limit instead, since they could otherwise all end up waiting.

        After `shutdown`, this raises a `FailedPreconditionError` that is also a `RuntimeError`,
        even if it was already waiting.
        """
        check_callable(fn)
        return self._workers.submit(fn, args, kwargs, bounded=True)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Refuse new tasks. `cancel_futures` cancels the queued ones; `wait` waits for the rest.

        The pool's own workers never wait here.
        """
        self._workers.shut_down(wait=wait, cancel_futures=cancel_futures)

    def parallel_for(
        self, total: int, fn: Callable[[int, int], object], block_size: int | None = None
    ) -> None:
        """Call `fn(begin, end)` on blocks that cover `range(total)` once, and wait for them all.

        By default there are four blocks for each thread, and at most `num_threads` run at once.
        After an exception no block starts, and the first is raised once the running ones have
        ended.

        The caller runs blocks too, which makes nesting safe. If it lacks the pool's `stack_size` or
        `numa_node` it only waits, so two pools that differ in these must not call each other's
        `parallel_for` in a circle.
        """
        total = whole_number(total, "total", at_least=0)
        check_not_async(fn)
        if block_size is None:
            block_size = max(1, -(-total // (self._num_threads * _BLOCKS_PER_THREAD)))
        block_size = whole_number(block_size, "block_size", at_least=1)
        on_worker = self._workers.is_worker()
        if not on_worker:
            self._workers.check_open()
        caller_helps = on_worker or self._launcher.suits_this_thread()
        blocks = _Blocks(total, fn, block_size)
        helpers: list[Future[None]] = []
        try:
            # A shutdown is no error yet, since the threads already at work can finish the blocks.
            with contextlib.suppress(PoolShutDownError):
                for _ in range(min(self._num_threads, -(-total // block_size)) - caller_helps):
                    helpers.append(self._workers.submit(blocks.run, (), {}, bounded=False))
            if caller_helps:
                contextvars.copy_context().run(blocks.run)
            elif helpers:
                _wait_for(helpers[0])
        finally:
            is_complete = blocks.stop()
            for helper in helpers:
                if helper.cancel():
                    self._workers.forget_if_cancelled(helper)
            for helper in helpers:
                _wait_for(helper)
        if blocks.errors:
            raise blocks.errors[0]
        if not is_complete:
            raise CancelledError("the pool was shut down before parallel_for could run")

    def __del__(self) -> None:
        if hasattr(self, "_workers"):  # `__init__` may have refused its arguments.
            self._workers.dismiss_idle_workers()


def _wait_for(future: Future[None]) -> None:
    with contextlib.suppress(concurrent.futures.CancelledError):
        future.result()


@final
class _Blocks:
    """The blocks of one `parallel_for`, which each thread claims one at a time."""

    def __init__(self, total: int, fn: Callable[[int, int], object], block_size: int) -> None:
        self._total = total
        self._fn = fn
        self._block_size = block_size
        self._lock = threading.Lock()
        self._next_begin = 0
        self.errors: list[BaseException] = []

    def run(self) -> None:
        while (begin := self._claim()) < self._total:
            try:
                self._fn(begin, min(begin + self._block_size, self._total))
            except BaseException as error:
                self.errors.append(error)
                self.stop()

    def stop(self) -> bool:
        """Let no more blocks start, and return whether none was left."""
        with self._lock:
            begin, self._next_begin = self._next_begin, self._total
        return begin >= self._total

    def _claim(self) -> int:
        with self._lock:
            begin = self._next_begin
            self._next_begin += self._block_size
        return begin
