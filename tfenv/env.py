"""`Env`: holds a clock, a host and filesystems, and delegates to them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, TypeVar, TypeVarTuple, Unpack, overload

from tfenv import _old_pickles
from tfenv import clock as clocks
from tfenv._interrupts import import_whole
from tfenv.clock import NANOS_PER_SECOND, SYSTEM_CLOCK, Clock, Duration
from tfenv.errors import InvalidArgumentError, UnimplementedError
from tfenv.fs._backends import RealBackends, built_from
from tfenv.fs._built_in import BuiltIn
from tfenv.fs._files.handles import RandomAccessFile, WritableFile, open_writable
from tfenv.fs._files.streams import open_stream
from tfenv.fs._interface import FileStatistics, FileSystem, Progress, write_options
from tfenv.fs._local import LocalFileSystem
from tfenv.fs._ops import copies, listings, locks, ranges, temporaries, trees
from tfenv.fs._paths import PathLike, to_text
from tfenv.fs._registry import Backends, Registry
from tfenv.fs._storage_options import StorageOptions
from tfenv.host import Host

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem
    from typing_extensions import Buffer

    from tfenv._aio import AsyncEnv
    from tfenv.fs import FileInfo, FsInfo, MirrorResult
    from tfenv.fs._files.annotations import BinaryMode, OpenOptions, Stream, TextMode
    from tfenv.fs._ops.batches import Batch
    from tfenv.fs._transfer.engine import Tools
    from tfenv.fs._transfer.plans import Pair
    from tfenv.threads import Thread, ThreadOptions, ThreadPool, Timer


T = TypeVar("T")
AnyEnv = TypeVar("AnyEnv", bound="Env")
Args = TypeVarTuple("Args")
_ANY_VERSION: Any = object()
_CALLS_AT_ONCE = 64
_PARTS = ("_clock", "_host", "_files", "_thread_options")


class Env:
    """Time, threads and files. Thread-safe; a real one pickles, and keeps working after `fork`.

    `thread_options` are used for threads that are given none. `storage_options` maps a scheme
    to its fsspec options, plus `deadline`, the seconds that a request may go without success,
    and `check_conflicts`, which if False lets a store's file and directory share a name.
    A key such as `s3://bucket` gives the options of one bucket, laid over its scheme's.

    Durations are seconds or `timedelta`. Paths are `str`, `bytes` or `os.PathLike`, local or
    URLs, and literal. A `UPath`, `CloudPath` or `epath.Path` means its URL. Failures are
    `tfenv.errors`.
    """

    __module__ = "tfenv"
    # A default Env that stands for several machines has this, to say which one is calling.
    _for_this_thread: Callable[[], Env] | None = None

    def __init__(
        self,
        *,
        clock: Clock | None = None,
        thread_options: ThreadOptions | None = None,
        storage_options: StorageOptions | None = None,
    ) -> None:
        clock = SYSTEM_CLOCK if clock is None else _checked("clock", clock, Clock)
        self._assemble(clock, Host(), RealBackends(clock, storage_options or {}))
        if thread_options is not None:
            import_whole("tfenv.threads")
            from tfenv.threads import ThreadOptions

            self._thread_options: ThreadOptions | None = _checked(
                "thread_options", thread_options, ThreadOptions
            )

    def _assemble(self, clock: Clock, host: Host, backends: Backends) -> None:
        self._clock = clock
        self._host = host
        self._files = Registry(backends)
        self._thread_options = None

    def __getstate__(self) -> dict[str, Any]:
        backends = self._files._backends
        assert isinstance(backends, RealBackends)
        return {
            "clock": None if self._clock is SYSTEM_CLOCK else self._clock,
            "thread_options": self._thread_options,
            "storage_options": backends.options,
            "registered": {
                scheme: fs.settings if isinstance(fs, BuiltIn) and fs.settings else fs
                for scheme, fs in self._files.given().items()
            },
            "attributes": {name: value for name, value in vars(self).items() if name not in _PARTS},
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = _old_pickles.settings_of_env(state) if "_files" in state else state
        arguments = ("clock", "thread_options", "storage_options")
        Env.__init__(self, **{name: state[name] for name in arguments})
        vars(self).update(state["attributes"])
        for scheme, fs in state["registered"].items():
            self._files.restore(scheme, built_from(fs) if isinstance(fs, dict) else fs)

    @staticmethod
    def default() -> Env:
        """Return the process's shared real Env, or the one that `use_env` put in its place."""
        env = _defaults[-1][0]
        return env._for_this_thread() if env._for_this_thread else env

    @property
    def aio(self) -> AsyncEnv:
        """Awaitable forms of `open` and the calls that return no handle, and `async for` listings.

        They run on worker threads, 64 at a time for each scheme, so they never block the loop.
        Cancelling one stops its request and frees what it held. A cancelled write leaves the
        whole old content or the whole new.
        """
        import_whole("tfenv._aio")
        from tfenv._aio import AsyncEnv

        return AsyncEnv(self)

    def _as_default(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def _calls_at_once(self) -> int:
        return _CALLS_AT_ONCE

    def _new_batch(self, most_threads: int = _CALLS_AT_ONCE) -> Batch:
        import_whole("tfenv.fs._ops.batches")
        from tfenv.fs._ops.batches import Batch

        return Batch(min(most_threads, self._calls_at_once()), self.thread_options)

    # Time

    @property
    def clock(self) -> Clock:
        """The clock behind every reading, sleep and timer of this Env."""
        return self._clock

    def now_nanos(self) -> int:
        """Return nanoseconds since the Unix epoch."""
        return self._clock.now_nanos()

    def now_micros(self) -> int:
        """Return microseconds since the Unix epoch, rounded down."""
        return self._clock.now_nanos() // 1000

    def now_seconds(self) -> int:
        """Return seconds since the Unix epoch, rounded down."""
        return self._clock.now_nanos() // NANOS_PER_SECOND

    def monotonic(self) -> float:
        """Return seconds from an arbitrary origin, which never go back."""
        return self._clock.monotonic_nanos() / NANOS_PER_SECOND

    def sleep(self, seconds: Duration) -> None:
        """Wait on the clock. A time of zero or less returns at once."""
        clocks.sleep(self._clock, seconds)

    # Threads

    @property
    def thread_options(self) -> ThreadOptions:
        """The options of threads and pools that are given none."""
        import_whole("tfenv.threads")
        from tfenv.threads import ThreadOptions

        return self._thread_options or ThreadOptions()

    def start_thread(
        self,
        fn: Callable[[*Args], T],
        *args: *Args,
        name: str | None = None,
        options: ThreadOptions | None = None,
    ) -> Thread[T]:
        """Run `fn(*args)` on a new thread, with the caller's context variables."""
        import_whole("tfenv.threads")
        from tfenv import threads

        return threads.start_thread(fn, args, name=name, options=options or self.thread_options)

    def new_thread_pool(
        self,
        num_threads: int | None = None,
        *,
        name: str | None = None,
        options: ThreadOptions | None = None,
        max_queued: int | None = None,
    ) -> ThreadPool:
        """Make an `Executor` of `cpu_count()` threads, unless `num_threads` says otherwise.

        Its `submit` waits while `max_queued` tasks are waiting.
        """
        import_whole("tfenv.threads")
        from tfenv import threads

        return threads.ThreadPool(
            self.cpu_count() if num_threads is None else num_threads,
            name=name,
            options=options or self.thread_options,
            max_queued=max_queued,
        )

    def schedule_after(self, delay: Duration, fn: Callable[[], object]) -> Timer:
        """Call `fn` once, when the clock has moved on by `delay`."""
        import_whole("tfenv.threads")
        from tfenv import threads

        return threads.schedule_after(self._clock, delay, fn)

    def schedule_every(self, period: Duration, fn: Callable[[], object]) -> Timer:
        """Call `fn` after each `period`, without drift, skipping ticks that were missed."""
        import_whole("tfenv.threads")
        from tfenv import threads

        return threads.schedule_every(self._clock, period, fn)

    def cpu_count(self) -> int:
        """Return how many CPUs this process may use, given its affinity and cgroups."""
        return self._host.cpu_count()

    def memory_limit(self) -> int | None:
        """Return how many bytes of memory this process may use, or None if that is unknown."""
        return self._host.memory_limit()

    # Open files

    def new_writable_file(
        self,
        path: PathLike,
        *,
        atomic: bool = False,
        content_type: str | None = None,
        metadata: Mapping[str, str] | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> WritableFile:
        """Create or replace a file.

        With `atomic`, readers see the whole old content until `close`, and then the whole new,
        which survives power loss. The file keeps its permission bits, and a link its target.

        `content_type`, `metadata` and `headers` are stored with an object, and ignored where files
        have none. The headers are `Cache-Control`, `Content-Disposition`, `Content-Encoding` and
        `Content-Language`, and each is one line of ASCII.
        """
        options = write_options(content_type, metadata, headers=headers)
        return open_writable(*self._files.resolve(path), "w", options, atomic=atomic)

    def new_appendable_file(self, path: PathLike) -> WritableFile:
        """Open a file at its end, creating it if need be. An object is rewritten whole."""
        return open_writable(*self._files.resolve(path), "a", None, atomic=False)

    def new_random_access_file(self, path: PathLike) -> RandomAccessFile:
        """Open a file for reads at any offset."""
        fs, name = self._files.resolve(path)
        return RandomAccessFile(fs.open_read(name), name)

    def map_file(self, path: PathLike) -> memoryview:
        """Return a read-only view of a file: mapped if it is local, and otherwise read whole."""
        return copies.map_file(*self._files.resolve(path))

    @overload
    def open(
        self, path: PathLike, mode: TextMode = "r", **options: Unpack[OpenOptions]
    ) -> Stream[str]: ...
    @overload
    def open(
        self, path: PathLike, mode: BinaryMode, **options: Unpack[OpenOptions]
    ) -> Stream[bytes]: ...
    @overload
    def open(self, path: PathLike, mode: str, **options: Unpack[OpenOptions]) -> Stream[Any]: ...
    def open(
        self,
        path: PathLike,
        mode: str = "r",
        *,
        encoding: str = "utf-8",
        errors: str | None = None,
        newline: str | None = None,
        buffering: int = -1,
        atomic: bool = False,
        content_type: str | None = None,
        metadata: Mapping[str, str] | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> Stream[Any]:
        """Open a standard `io` object, in mode `r`, `w`, `a` or `x`, with `+`, and `b` or `t`.

        A writer publishes as a `WritableFile` does, and has its `sync` and `abort`. It can seek
        and truncate wherever files are written in place. On a store only the `+` modes can,
        through a temporary file, and any other writer that is asked to move fails for good.
        An append keeps an object's type, metadata and headers, and lays any given over them.
        """
        fs, name = self._files.resolve(path)
        return open_stream(
            fs,
            name,
            mode,
            self._files.new_scratch_file,
            encoding=encoding,
            errors=errors,
            newline=newline,
            buffering=buffering,
            atomic=atomic,
            content_type=content_type,
            metadata=metadata,
            headers=headers,
        )

    def local_path(self, path: PathLike, mode: str = "r") -> contextlib.AbstractContextManager[str]:
        """Give a `with` block a path on the real disk, with the same suffix, that stands for this.

        In mode `r` it has the content, in `w` what the block leaves there is published atomically,
        and `r+` does both. An exception publishes nothing, and nothing is left behind. A final
        slash means a directory, moved as by `copy_tree`. Reading a local file copies nothing.
        """
        import_whole("tfenv.fs._local_path")
        from tfenv.fs._local_path import local_path

        return local_path(*self._files.resolve(path), mode, self._transfer_tools())

    def lock_file(
        self, path: PathLike, *, timeout: Duration | None = None
    ) -> contextlib.AbstractContextManager[None]:
        """Exclude other threads and processes for a `with` block. It is not re-entrant.

        The file is created if need be, and stays. Past `timeout` it is `DeadlineExceededError`,
        and on a backend without locks `UnimplementedError`.
        """
        return locks.locked(*self._files.resolve(path), self._clock, timeout)

    # Whole files

    def read_file(self, path: PathLike, *, offset: int = 0, length: int | None = None) -> bytes:
        """Return all of a file, or `length` bytes from `offset`, and fewer only at the end.

        On a store, a range takes one request.
        """
        fs, name = self._files.resolve(path)
        if length is None and type(offset) is int and not offset:
            return copies.read_file(fs, name)
        return ranges.read_range(fs, name, offset, length)

    def write_file(
        self,
        path: PathLike,
        data: Buffer,
        *,
        atomic: bool = False,
        if_version: str | None = _ANY_VERSION,
        content_type: str | None = None,
        metadata: Mapping[str, str] | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        """Create or replace a file with `data`. The options are as for `new_writable_file`.

        With `if_version`, from `file_info`, the write is atomic, and happens only if the file is
        still at that version. Otherwise it is `AbortedError`, and nothing changes. Locally this
        holds against all who use `if_version`. Where it cannot be promised, as for a version of
        None, it is `UnimplementedError`.
        """
        fs, name = self._files.resolve(path)
        if if_version is None:
            raise UnimplementedError(
                "if_version is None, as a version is where the filesystem has none;"
                " leave it out to write whatever is there",
                filename=name,
            )
        version = None if if_version is _ANY_VERSION else if_version
        options = write_options(content_type, metadata, version, headers)
        copies.write_file(fs, name, data, "w", options, atomic=atomic or version is not None)

    def copy_file(
        self,
        src: PathLike,
        dst: PathLike,
        *,
        overwrite: bool = True,
        progress: Progress | None = None,
    ) -> None:
        """Copy a file, across schemes too, in bounded memory, calling `progress(done, total)`.

        The copy is one whole version of `src`: if that changes meanwhile, other than by growing,
        it is `AbortedError`. If it fails, `dst` is as it was. Nothing is synced. An object keeps
        its type, headers and metadata, and a file with no type gets one from its name. Copying a
        file onto itself is `InvalidArgumentError`.
        """
        import_whole("tfenv.fs._transfer.files")
        from tfenv.fs._transfer.files import How, copy_file

        resolve = self._files.resolve
        copy_file(*resolve(src), *resolve(dst), How(self._clock.now_nanos, overwrite), progress)

    def rename_file(self, src: PathLike, dst: PathLike, *, overwrite: bool = True) -> None:
        """Move a file or directory within one filesystem, by the rules of POSIX `rename`."""
        resolve = self._files.resolve
        copies.rename(*resolve(src), *resolve(dst), overwrite=overwrite)

    def delete_file(self, path: PathLike, *, missing_ok: bool = False) -> None:
        """Remove a file, or a link itself. With `missing_ok`, there need be nothing there."""
        fs, name = self._files.resolve(path)
        trees.delete(fs, name, fs.delete_file, missing_ok=missing_ok)

    def file_exists(self, path: PathLike) -> bool:
        """Say whether a file or directory is there. A failure to find out is an error."""
        return trees.exists(*self._files.resolve(path))

    def is_directory(self, path: PathLike) -> bool:
        """Say whether a directory is there. A failure to find out is an error."""
        return trees.is_directory(*self._files.resolve(path))

    def stat(self, path: PathLike) -> FileStatistics:
        """Describe a file or directory, following links."""
        fs, name = self._files.resolve(path)
        return fs.stat(name)

    def file_info(self, path: PathLike) -> FileInfo:
        """Describe a file or directory as `stat` does, with its version, type and metadata."""
        return listings.file_info(*self._files.resolve(path), to_text(path))

    def signed_url(
        self,
        path: PathLike,
        *,
        method: str = "GET",
        expires: Duration = 3600,
        content_type: str | None = None,
    ) -> str:
        """Return a link with which anyone may `GET` or `PUT` one object, until it `expires`.

        A download is served with `content_type`, and an upload must send it. The object need not
        exist, and an upload skips the checks before a write. A link from temporary credentials
        ends when they do. Credentials that cannot sign are `UnauthenticatedError`, and a backend
        other than S3, GCS or Azure is `UnimplementedError`.
        """
        fs, name = self._files.resolve(path)
        if method not in ("GET", "PUT"):
            raise InvalidArgumentError(f"method must be 'GET' or 'PUT', not {method!r}")
        if not (seconds := clocks.to_nanos(expires, "expires") // NANOS_PER_SECOND):
            raise InvalidArgumentError(f"expires must be a second or more, not {expires!r}")
        write_options(content_type, None)  # This checks the type.
        return fs.signed_url(name, method=method, expires=seconds, content_type=content_type)

    def temp_file_name(self, suffix: str = "") -> str:
        """Create an empty file that only this user may open, and return its name.

        On the fake it is on the fake disk, so other libraries need `local_path` instead.
        """
        files = self._files
        return temporaries.create_temp_file(files.local, self._host, files.can_write_in, suffix)

    # Directories

    def get_children(self, path: PathLike) -> list[str]:
        """Return the sorted bare names in a directory."""
        fs, name = self._files.resolve(path)
        return sorted({entry.name for entry in fs.list_dir(name)})

    def get_matching_paths(self, pattern: PathLike) -> list[str]:
        """Return the sorted paths that match `*`, `?`, `[]`, and `**` for any depth.

        Dot files match too. A backslash escapes, and a final slash asks for directories.
        `**` does not follow links.
        """
        import_whole("tfenv.fs._ops.patterns")
        from tfenv.fs._ops.patterns import matching_paths

        return matching_paths(*self._files.resolve(pattern), to_text(pattern))

    def walk(self, top: PathLike) -> Iterator[tuple[str, list[str], list[str]]]:
        """Yield sorted `os.walk` tuples from the top down, without following links.

        Unlike `os.walk` it hides no error, not even a missing `top`.
        """
        return listings.rows(*self._files.resolve(top), to_text(top))

    def list_files(self, top: PathLike) -> Iterator[FileInfo]:
        """Yield every file below a directory, in no set order, following no link to another.

        It holds one page of a store's listing at a time, or the names in the directories that it
        is inside. Errors are as in `walk`. A store's listing may lack types and metadata.
        """
        return listings.list_files(*self._files.resolve(top), to_text(top))

    def create_dir(self, path: PathLike) -> None:
        """Make one directory. A name that is taken is `AlreadyExistsError`."""
        fs, name = self._files.resolve(path)
        fs.create_dir(name)

    def recursively_create_dir(self, path: PathLike) -> None:
        """Make a directory and its missing parents. It may exist already."""
        trees.create_dirs(*self._files.resolve(path))

    def copy_tree(
        self,
        src: PathLike,
        dst: PathLike,
        *,
        update: bool = False,
        progress: Progress | None = None,
    ) -> None:
        """Copy what is below `src` to below `dst`, several files at once, each as by `copy_file`.

        `progress(done, total)` counts bytes, on the calling thread. It deletes nothing, and writes
        nothing outside `dst`, so a link in the way is a failure. A link to a file is copied as
        that file. Any other is copied as a link between local disks, and is a failure elsewhere.
        It goes on after failures, then raises the first. After 16 timeouts in a row it stops.

        `update` skips what is the same, and keeps times, as `mirror_tree` does. A file in `dst`
        that differs and was changed later than its source is kept, and is an `AbortedError`.
        """
        import_whole("tfenv.fs._transfer.engine")
        from tfenv.fs._transfer.engine import Copy

        import_whole("tfenv.fs._transfer.mirrors")
        from tfenv.fs._transfer.mirrors import Update

        copy = (Update if update else Copy)(self._transfer_tools(), progress=progress)
        copy.run([self._pair(src, dst, is_tree=True)])

    def mirror_tree(
        self,
        src: PathLike,
        dst: PathLike,
        *,
        delete: bool = False,
        exclude: Iterable[str] = (),
        dry_run: bool = False,
        progress: Progress | None = None,
    ) -> MirrorResult:
        """Make `dst` hold what `src` holds, whichever is newer, copying as `copy_tree` does.

        A file is skipped only if its bytes or digest match, or if it has the same size and has
        been given its source's time. An object keeps that time in its metadata, under `mtime`.

        A pattern in `exclude` matches the path below the top, or with no slash a name at any
        depth. A final slash asks for a directory. What is excluded is neither copied nor deleted.
        `delete` removes the rest of `dst`, but only after all else has succeeded, and refuses a
        source with no files. With `dry_run` nothing changes, and the result says what would.
        """
        import_whole("tfenv.fs._transfer.mirrors")
        from tfenv.fs._transfer.mirrors import Mirror

        tools = self._transfer_tools()
        mirror = Mirror(tools, delete=delete, exclude=exclude, dry_run=dry_run, progress=progress)
        return mirror.mirror(self._pair(src, dst, is_tree=True))

    def _transfer_tools(self) -> Tools:
        import_whole("tfenv.fs._transfer.engine")
        from tfenv.fs._transfer.engine import Tools

        return Tools(self._new_batch, self._clock.now_nanos)

    def _pair(self, src: PathLike, dst: PathLike, name: str = "", *, is_tree: bool) -> Pair:
        import_whole("tfenv.fs._transfer.plans")
        from tfenv.fs._transfer.plans import Pair

        return Pair(*self._files.resolve(src), *self._files.resolve(dst), name, is_tree)

    def sync_dir(self, path: PathLike) -> None:
        """Make a directory's entries, but not their bytes, survive power loss."""
        fs, name = self._files.resolve(path)
        fs.sync_dir(name)

    def delete_dir(self, path: PathLike, *, missing_ok: bool = False) -> None:
        """Remove an empty directory. `missing_ok` is as for `delete_file`."""
        fs, name = self._files.resolve(path)
        trees.delete(fs, name, fs.delete_dir, missing_ok=missing_ok)

    def delete_recursively(self, path: PathLike, *, missing_ok: bool = False) -> None:
        """Remove a file or a tree, never following a link.

        It goes on after failures, then raises the first, with `undeleted_files` and
        `undeleted_dirs`. An empty path, a root, a mount point, a bare bucket and a path that
        ends in `.` or `..` are `InvalidArgumentError`. On a store, a final slash names only a
        directory. `missing_ok` is as for `delete_file`.
        """
        fs, name = self._files.resolve(path)
        trees.delete(fs, name, lambda top: trees.delete_recursively(fs, top), missing_ok=missing_ok)

    def local_temp_directories(self) -> list[str]:
        """Return the temporary directories that can be written to, best first."""
        return list(filter(self._files.can_write_in, self._host.temp_directory_candidates()))

    # Filesystems

    def register_file_system(self, scheme: str, fs: object) -> None:
        """Serve a scheme and its aliases from a `FileSystem` or any fsspec filesystem."""
        self._files.register(scheme, fs)

    def get_file_system(self, scheme: str) -> FileSystem:
        """Return what serves a scheme, to wrap and register again. `file` is the local one."""
        return self._files.get(scheme)

    def as_fsspec(self, scheme: str = "file") -> AbstractFileSystem:
        """Return one scheme as an fsspec filesystem, for the libraries that take one.

        Its paths are fsspec's usual ones, such as `bucket/key`, or URLs. Every call goes through
        this Env, and a failed write publishes nothing on a store. It pickles if this Env does.
        """
        import_whole("tfenv._view")
        from tfenv._view import view_of

        return view_of(self, scheme)

    def registered_schemes(self) -> list[str]:
        """Return the sorted schemes that can be used now."""
        return self._files.schemes()

    def fs_type(self, path: PathLike, *, missing_ok: bool = False) -> str:
        """Name the filesystem that holds a path, such as `ext4`, `nfs` or, for a URL, `s3`.

        With `missing_ok`, a missing path gets the answer of its nearest existing ancestor.
        """
        fs, name = self._files.resolve(path)
        if type(fs) is LocalFileSystem:  # Its type is far cheaper than its whole description.
            return trees.ask_nearest(fs, name, fs.type_name, missing_ok=missing_ok)
        return self.fs_info(path, missing_ok=missing_ok).type

    def fs_info(self, path: PathLike, *, missing_ok: bool = False) -> FsInfo:
        """Describe the filesystem that holds a path. `missing_ok` is as for `fs_type`."""
        fs, name = self._files.resolve(path)
        return trees.ask_nearest(fs, name, fs.describe, missing_ok=missing_ok)

    def mounts(self) -> list[FsInfo]:
        """Describe every mount without touching any, so sizes are None."""
        return self._files.mounts()


def _checked(name: str, value: T, kind: type) -> T:
    if not isinstance(value, kind):
        raise InvalidArgumentError(f"{name} must be a {kind.__name__}, not {type(value).__name__}")
    return value


# Each `use_env` block owns one entry, so blocks on different threads may end in any order.
_defaults: list[tuple[Env, object]] = [(Env(), None)]


@contextlib.contextmanager
def use_env(env: AnyEnv, *, fsspec: bool = False, real_cloud: bool = False) -> Iterator[AnyEnv]:
    """Make `env` what `Env.default()` returns, on all threads, for a `with` block.

    With `fsspec`, the URLs that other libraries open through fsspec reach `env` too, by way of
    `as_fsspec`. Their local paths stay on the real disk.

    A `FakeEnv` also seals the process: other clients of S3 reach the fake's buckets, and those of
    GCS and Azure reach them or fail. `real_cloud` lifts that, for the blocks inside this one too.
    """
    entry = _checked("env", env, Env), object()
    with contextlib.ExitStack() as undo:
        if real_cloud is not False:
            import_whole("tfenv.testing._seal")
            from tfenv.testing._seal import sealed

            undo.enter_context(sealed(real_cloud))
        undo.callback(lambda: setattr(clocks.default_slot, "clock", _defaults[-1][0].clock))
        _defaults.append(entry)
        undo.callback(_defaults.remove, entry)
        clocks.default_slot.clock = env.clock
        undo.enter_context(env._as_default())
        if fsspec:
            import_whole("tfenv._view")
            from tfenv._view import in_fsspec_registry

            undo.enter_context(in_fsspec_registry(env))
        yield env
