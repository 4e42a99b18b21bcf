"""Reading a small object with no thread, which would cost as much as the request does."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable
from typing import cast

from tfenv._aio import calls
from tfenv._aio.pools import Queue
from tfenv.env import Env
from tfenv.fs._objects import ObjectFileSystem
from tfenv.fs._ops.batches import Begun
from tfenv.fs._paths import scheme_of

_READ_FILE = Env.read_file


def begin(env: Env, path: object) -> Begun[bytes] | None:
    """Send the request of `read_file`, unless a subclass, a mock or a wrapper has a part in it."""
    if type(path) is not str or "\0" in path:
        return None
    fs = env._files.built(scheme_of(path))
    is_plain = type(fs) is ObjectFileSystem and getattr(env.read_file, "__func__", 0) is _READ_FILE
    return fs.begin_read(path) if is_plain else None  # type: ignore[union-attr]


async def finish(begun: Begun[bytes], queue: Callable[[], Queue]) -> bytes:
    """Await the answer. A failure, a retry or a large object is left to the blocking call."""
    loop, woken = asyncio.get_running_loop(), asyncio.Event()
    answer = begun.request.first_attempt

    def wake(_: object) -> None:
        with contextlib.suppress(RuntimeError):  # The loop may have been closed meanwhile.
            loop.call_soon_threadsafe(woken.set)

    answer.add_done_callback(wake)
    try:
        while not answer.done() and (seconds := begun.request.patience()) > 0:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await woken.wait()
        if begun.has_succeeded():
            found, first = answer.result()
            if 0 < found.length <= len(first):
                return cast(bytes, first)
        return await calls.call(queue(), begun.finish)
    finally:
        answer.cancel()
