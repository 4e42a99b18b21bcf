"""Pools of processes, whose workers may be older than the block and know nothing of it."""

from __future__ import annotations

import functools
import pickle
from collections.abc import Callable
from typing import Any

from tfenv.testing._seal.patches import Patches

_EXECUTORS = (
    "concurrent.futures.process",
    "joblib.externals.loky.process_executor",
    "loky.process_executor",
)


class _UnlessSealed:
    """Unpickles as a plain call in a worker that has the seal's variables already.

    Any function of tfenv's would make a new worker import tfenv, which can double its start-up.
    """

    def __init__(self, run: Callable[..., Any], url: str) -> None:
        self._run, self._url = run, url

    def __call__(self, /, *args: Any, **more: Any) -> Any:
        return self._run(*args, **more)

    def __reduce__(self) -> tuple[Any, ...]:
        choice = (
            "__import__('operator').call if __import__('os').getenv('AWS_ENDPOINT_URL') == url"
            " else __import__('pickle').loads(run)"
        )
        return eval, (choice, {"url": self._url, "run": pickle.dumps(self._run)})


def install(patches: Patches, run: Callable[..., Any], url: str) -> None:
    """Have each task go as `run(function, *arguments)` to a worker that is not led to `url`."""
    run = _UnlessSealed(run, url)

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
