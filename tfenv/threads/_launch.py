"""Start a `threading.Thread` on which the options and the name take effect."""

from __future__ import annotations

import contextlib
import math
import mmap
import os
import queue
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import final

from tfenv._fork import call_after_fork
from tfenv.errors import (
    FailedPreconditionError,
    InvalidArgumentError,
    ResourceExhaustedError,
    UnimplementedError,
    from_os_error,
)
from tfenv.threads._options import ThreadOptions

NUMA_NODES = "/sys/devices/system/node"
_KERNEL_NAME_BYTES = 15
_POLL_SECONDS = 0.005
_DEFAULT_OPTIONS = ThreadOptions()
_launched = threading.local()


@final
class Launcher:
    """Starts threads with options that it has checked against this machine."""

    def __init__(self, options: ThreadOptions | None) -> None:
        if options is None:
            options = _DEFAULT_OPTIONS
        elif not isinstance(options, ThreadOptions):
            raise InvalidArgumentError(f"options must be a ThreadOptions, not {options!r}")
        if options.guard_size > mmap.PAGESIZE:
            raise UnimplementedError(
                f"guard_size is {options.guard_size}, but CPython cannot set a guard larger than"
                f" the system's {mmap.PAGESIZE} bytes"
            )
        self._daemon = options.daemon
        self._stack_size = -(-int(options.stack_size) // mmap.PAGESIZE) * mmap.PAGESIZE
        self._cpus = _cpus_of_node(options.numa_node) if options.numa_node >= 0 else None

    def suits_this_thread(self) -> bool:
        """Return whether the calling thread has the stack and the CPUs that the options ask for."""
        has_stack = getattr(_launched, "stack_size", 0) >= self._stack_size
        return has_stack and (self._cpus is None or os.sched_getaffinity(0) <= self._cpus)

    def launch(self, target: Callable[[], None], name: str) -> threading.Thread:
        """Run `target` on a new thread. After an error it does not run."""
        cpus = self._cpus
        pinned: queue.SimpleQueue[OSError | None] | None = queue.SimpleQueue() if cpus else None

        def run() -> None:
            if cpus and pinned:
                try:
                    os.sched_setaffinity(0, cpus)
                except OSError as error:
                    pinned.put(error)
                    return
                pinned.put(None)
            _launched.stack_size = self._stack_size
            _set_kernel_name(name)
            target()

        thread = _JoinableThread(target=run, name=name, daemon=self._daemon)
        with _stack_size.set_to(self._stack_size):
            try:
                thread.start()
            except RuntimeError as error:
                stack = f" with a stack of {self._stack_size} bytes" if self._stack_size else ""
                raise ResourceExhaustedError(
                    f"cannot start thread {name!r}{stack}: {error}"
                ) from error
        if pinned and (refusal := pinned.get()):
            thread.join()
            raise from_os_error(refusal, "sched_setaffinity") from refusal
        return thread


@final
class _JoinableThread(threading.Thread):
    """Before Python 3.13, an interrupted `join` marks a running thread as ended, for good."""

    _running_in: int | None = None  # A process id tells a forked child that it lacks the thread.

    def run(self) -> None:
        self._running_in = os.getpid()
        try:
            super().run()
        finally:
            self._running_in = None

    def is_alive(self) -> bool:
        return super().is_alive() or self._running_in == os.getpid()

    def join(self, timeout: float | None = None) -> None:
        super().join(timeout)
        left = math.inf if timeout is None else timeout
        # A thread wrongly marked as ended is polled, since an event would slow every other thread.
        while left > 0 and self._running_in and not super().is_alive() and self.is_alive():
            time.sleep(min(left, _POLL_SECONDS))
            left -= _POLL_SECONDS


@final
class _ProcessStackSize:
    """CPython's one stack size, which applies to whichever thread starts next."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._to_restore: int | None = None
        call_after_fork(_ProcessStackSize._after_fork, self)

    @contextlib.contextmanager
    def set_to(self, size: int) -> Iterator[None]:
        # A default-sized thread takes the lock too, or it might start with another thread's size.
        with self._lock:
            if not size:
                yield
                return
            try:
                self._to_restore = threading.stack_size(size)
            except (ValueError, OverflowError) as error:
                raise InvalidArgumentError(f"stack_size {size} is refused: {error}") from error
            try:
                yield
            finally:
                self._restore()

    def _after_fork(self) -> None:
        self._lock = threading.RLock()
        self._restore()

    def _restore(self) -> None:
        if self._to_restore is not None:
            threading.stack_size(self._to_restore)
            self._to_restore = None


_stack_size = _ProcessStackSize()


def _set_kernel_name(name: str) -> None:
    if sys.platform != "linux":
        return
    shown = "".join(letter if letter.isprintable() else "?" for letter in name)
    whole_letters = shown.encode()[:_KERNEL_NAME_BYTES].decode(errors="ignore")
    with contextlib.suppress(OSError), open("/proc/thread-self/comm", "wb", buffering=0) as comm:
        comm.write(whole_letters.encode())


def _cpus_of_node(node: int) -> set[int]:
    if not hasattr(os, "sched_setaffinity") or not os.path.isdir(NUMA_NODES):
        raise UnimplementedError(f"numa_node is {node}, but this system shows no NUMA nodes")
    try:
        with open(f"{NUMA_NODES}/node{node}/cpulist") as file:
            spans = [span.split("-") for span in file.read().replace(",", " ").split()]
    except OSError:
        known = [name[4:] for name in os.listdir(NUMA_NODES) if name.startswith("node")]
        raise InvalidArgumentError(
            f"there is no NUMA node {node}; this machine has {', '.join(sorted(known, key=int))}"
        ) from None
    on_node = {cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1)}
    usable = on_node & os.sched_getaffinity(os.getpid())
    if not usable:
        raise FailedPreconditionError(f"NUMA node {node} has no CPU that this process may use")
    return usable
