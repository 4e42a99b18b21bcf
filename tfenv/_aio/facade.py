"""Which of an Env's calls can be awaited, and on which threads each waits its turn."""

from __future__ import annotations

import asyncio
import functools
import inspect
from collections.abc import AsyncGenerator, Callable, Coroutine
from typing import (
    TYPE_CHECKING,
    Any,
    Concatenate,
    ParamSpec,
    TypeVar,
    Unpack,
    cast,
    final,
    overload,
)

from tfenv import _cancellation
from tfenv._aio import calls, reads
from tfenv._aio.files import AsyncFile, Opening
from tfenv._aio.pools import Queue
from tfenv.clock import NANOS_PER_SECOND, SYSTEM_CLOCK, Duration, signed_nanos
from tfenv.env import Env
from tfenv.fs._paths import PathLike, scheme_of, to_text

if TYPE_CHECKING:
    from tfenv.fs import FileInfo
    from tfenv.fs._files.annotations import BinaryMode, OpenOptions, TextMode

P = ParamSpec("P")
T = TypeVar("T")

_PATH_PARAMETERS = ("path", "src", "dst", "pattern")
_FILES_IN_A_BATCH = 512


def _awaitable(
    method: Callable[Concatenate[Env, P], T],
) -> Callable[Concatenate[AsyncEnv, P], Coroutine[Any, Any, T]]:
    """Make the awaitable form of one of Env's methods, with its signature and its docstring."""
    names = list(inspect.signature(method).parameters)[1:]

    @functools.wraps(method)
    async def awaited(self: AsyncEnv, /, *args: P.args, **kwargs: P.kwargs) -> T:
        given: dict[str, Any] = dict(zip(names, args, strict=False)) | kwargs
        if method is Env.read_file and len(args) + len(kwargs) == 1 and "path" in given:
            path = given["path"]
            if begun := reads.begin(self._env, path):
                return cast(T, await reads.finish(begun, lambda: self._queue(path)))
        queue = self._queue(*(given[name] for name in _PATH_PARAMETERS if name in given))
        # The method is looked up on the Env, so that a subclass's or a mock's is the one to run.
        work: Callable[[], T] = functools.partial(
            getattr(self._env, method.__name__), *args, **kwargs
        )
        if method is Env.write_file and not given.get("atomic") and "if_version" not in given:
            return await self._write_plainly(queue, work, given.get("path", ""))
        return await calls.call(queue, work)

    return awaited


@final
class AsyncEnv:
    """What `Env.aio` returns, whose docstring is the contract. Each call is as on the Env."""

    def __init__(self, env: Env) -> None:
        self._env = env

    read_file = _awaitable(Env.read_file)
    map_file = _awaitable(Env.map_file)
    write_file = _awaitable(Env.write_file)
    copy_file = _awaitable(Env.copy_file)
    copy_tree = _awaitable(Env.copy_tree)
    mirror_tree = _awaitable(Env.mirror_tree)
    rename_file = _awaitable(Env.rename_file)
    delete_file = _awaitable(Env.delete_file)
    file_exists = _awaitable(Env.file_exists)
    is_directory = _awaitable(Env.is_directory)
    stat = _awaitable(Env.stat)
    file_info = _awaitable(Env.file_info)
    signed_url = _awaitable(Env.signed_url)
    temp_file_name = _awaitable(Env.temp_file_name)
    get_children = _awaitable(Env.get_children)
    get_matching_paths = _awaitable(Env.get_matching_paths)
    create_dir = _awaitable(Env.create_dir)
    recursively_create_dir = _awaitable(Env.recursively_create_dir)
    sync_dir = _awaitable(Env.sync_dir)
    delete_dir = _awaitable(Env.delete_dir)
    delete_recursively = _awaitable(Env.delete_recursively)
    local_temp_directories = _awaitable(Env.local_temp_directories)
    fs_type = _awaitable(Env.fs_type)
    fs_info = _awaitable(Env.fs_info)
    mounts = _awaitable(Env.mounts)

    @overload
    def open(
        self, path: PathLike, mode: TextMode = "r", **options: Unpack[OpenOptions]
    ) -> Opening[str]: ...
    @overload
    def open(
        self, path: PathLike, mode: BinaryMode, **options: Unpack[OpenOptions]
    ) -> Opening[bytes]: ...
    @overload
    def open(self, path: PathLike, mode: str, **options: Unpack[OpenOptions]) -> Opening[Any]: ...
    def open(self, path: PathLike, mode: str = "r", **options: Unpack[OpenOptions]) -> Opening[Any]:
        """Do as `Env.open` does, for `async with` or `await`. The file's calls are awaitable.

        On a store, an exception or a cancellation in the block publishes nothing.
        """
        return Opening(functools.partial(self._open, path, mode, options))

    async def _open(self, path: PathLike, mode: str, options: OpenOptions) -> AsyncFile[Any]:
        env, queue, opened = self._env, self._queue(path), list[AsyncFile[Any]]()

        def work() -> None:
            stages_writes = env._files.resolve(path)[0].capabilities.stages_writes
            file = AsyncFile(
                env.open(path, mode, **options),
                queue,
                newline=options.get("newline"),
                is_buffered=options.get("buffering", -1) == -1,
                is_staged=stages_writes or options.get("atomic", False),
            )
            opened.append(file)

        try:
            await calls.call(queue, work)
        except asyncio.CancelledError as error:
            for file in opened:  # One that opens any later is dropped, and so aborted too.
                await file._release(error)
            raise
        return opened.pop()

    def list_files(self, top: PathLike) -> AsyncGenerator[FileInfo, None]:
        """Do as `Env.list_files` does, for `async for`."""
        start = functools.partial(self._env.list_files, top)
        return calls.iterate(self._queue(top), start, largest_batch=_FILES_IN_A_BATCH)

    def walk(self, top: PathLike) -> AsyncGenerator[tuple[str, list[str], list[str]], None]:
        """Do as `Env.walk` does, for `async for`."""
        # The caller may prune each list of directories, so nothing is fetched ahead of it.
        start = functools.partial(self._env.walk, top)
        return calls.iterate(self._queue(top), start, largest_batch=1)

    async def sleep(self, seconds: Duration) -> None:
        """Wait on the Env's clock."""
        env = self._env
        if env.clock is SYSTEM_CLOCK:
            await asyncio.sleep(signed_nanos(seconds, "the time to sleep") / NANOS_PER_SECOND)
        else:  # No sleeper may wait for another's thread, so each has a queue of its own.
            await calls.call(Queue(object(), 1, env.thread_options), lambda: env.sleep(seconds))

    def _queue(self, *paths: PathLike) -> Queue:
        env = self._env
        threads = env._calls_at_once()
        # Each scheme has its own threads, so that a silent server does not hold up the disk.
        schemes = {scheme_of(to_text(path)) for path in paths if threads > 1}
        return Queue((id(env), frozenset(schemes)), threads, env.thread_options)

    async def _write_plainly(self, queue: Queue, write: Callable[[], T], path: PathLike) -> T:
        """Write a whole file. One that is changed in place cannot go back, so it goes on."""
        is_under_way = False

        def work() -> T:
            nonlocal is_under_way
            if self._env._files.resolve(path)[0].capabilities.stages_writes:
                return write()
            is_under_way = True
            _cancellation.check()
            with _cancellation.shielded():
                return write()

        return await calls.call(queue, work, must_finish=lambda: is_under_way)
