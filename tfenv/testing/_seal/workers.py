"""Pools of processes, whose workers may be older than the block and know nothing of it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from tfenv.testing._seal.patches import Patches

_EXECUTORS = (
    "concurrent.futures.process",
    "joblib.externals.loky.process_executor",
    "loky.process_executor",
)


def install(patches: Patches, run: Callable[..., Any]) -> None:
    """Have each task go to its worker as `run(function, *arguments)`."""

    def submit(original: Any, pool: Any, /, fn: Any, *args: Any, **more: Any) -> Any:
        return original(pool, functools.partial(run, fn), *args, **more)

    def apply_async(original: Any, pool: Any, func: Any, *args: Any, **more: Any) -> Any:
        return original(pool, functools.partial(run, func), *args, **more)

    def make_tasks(original: Any, pool: Any, job: Any, func: Any, *args: Any) -> Any:
        return original(pool, job, functools.partial(run, func), *args)

    for module in _EXECUTORS:
        patches.wrap(module, "ProcessPoolExecutor.submit", submit)
    patches.wrap("multiprocessing.pool", "Pool.apply_async", apply_async)
    # Every kind of `map` comes here, with a function that takes a whole chunk.
    patches.wrap("multiprocessing.pool", "Pool._guarded_task_generation", make_tasks)
