"""Wakes each thread on the CPU of the thread before it.

Linux would choose an idle CPU, which gains nothing when one thread runs at a time, and doubles the
cost of a switch. A thread gets its affinity back before its turn begins, so neither the user's code
nor a child process sees the change.
"""

import ctypes
import sys

from tfenv.testing._sim.core.task import Task

if sys.platform == "linux":
    from os import sched_getaffinity, sched_setaffinity  # Mocks of `os` do not reach these names.

    _current_cpu = ctypes.PyDLL(None).sched_getcpu

    def confine(task: Task) -> None:
        """Allow a thread only the caller's CPU, until it calls `release`."""
        task.own_cpus = task.own_cpus or sched_getaffinity(task.native_id)
        cpu = _current_cpu()
        _try_to_allow(task.native_id, {cpu if cpu > 0 else 0})

    def release(task: Task) -> None:
        """Give the calling thread its own affinity back."""
        if task.own_cpus:
            _try_to_allow(0, task.own_cpus)
            task.own_cpus = None

    def _try_to_allow(native_id: int, cpus: set[int]) -> None:
        try:
            sched_setaffinity(native_id, cpus)
        except OSError as error:  # A sandbox may refuse, which only costs speed.
            if error.errno is None:  # A signal handler's TimeoutError must get out.
                raise

else:

    def confine(task: Task) -> None: ...

    def release(task: Task) -> None: ...
