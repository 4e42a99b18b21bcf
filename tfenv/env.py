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
from tfenv.fs._ops.walk import named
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
    """Time, threads and files. It is thread-safe, and a real one pickles and works after `fork`.

    `clock` is the system's by default, and `thread_options` are used for threads that are given
    none.

    A duration is seconds or a `timedelta`. A path is a `str`, `bytes` or `os.PathLike`, local or a
    URL, and a `UPath`, `CloudPath` or `epath.Path` means its URL. Names are literal: `* ? [ ] # ::
    % ~` have no special meaning, except in `get_matching_paths` and web addresses. In a `file://`
    URL, `a%20b` means `a b`, unless a file is named `a%20b`. Every failure is a
    `tfenv.errors.OpError`.

    `storage_options` maps a scheme to the options of its fsspec client, and to two of tfenv's own:

    - `deadline` is the seconds that a request may go without success, 60 by default.
    - `check_conflicts=False` skips a store's checks before a write, so a file and a directory may
      come to share a name, and mode `x` reports a taken name only on `close`.

    A key such as `s3://bucket`, `az://container` or `abfs://container@account.dfs.core.windows.net`
    gives the options of one bucket, laid over its scheme's. Mappings such as `client_kwargs` are
    combined name by name, but a bucket with any credentials uses none of the scheme's. An unknown
    scheme is an error, unless it has only those two options, for a filesystem that will be
    registered.

    `atexit` handlers, and threads that outlive the main one, can use any scheme that was used or
    passed to `get_file_system` before the main thread ended.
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
        """Awaitable forms of `sleep`, `open`, the listings, and the calls that return no handle.

        A call runs on a worker thread, with the task's context variables. A loop has up to 64 such
        threads for each scheme, which end with the last call. Reading a small object needs none,
        unless its store is wrapped. Use `async for` with `list_files` and `walk`.

        An open file has awaitable `read`, `readline`, `write`, `seek`, `tell`, `truncate`, `flush`,
        `sync`, `close` and `abort`, and `async for` gives its lines. It buffers up to 1 MiB on the
        loop, so a write's error may come from a later call. One that is dropped is aborted.

        Cancelling a call stops its request and frees what it held. The task waits up to a second
        for that, and the rest goes on in the background.

        - `copy_file`, and a `write_file` that is atomic or to a store, leave the file wholly old or
          wholly new. A request that the server has received may still take effect.
        - Any other `write_file` cannot be undone once it has begun, so the task waits for its end.
        - An `async with aio.open(...)` block publishes no object and no atomic write.
        - `copy_tree` and `mirror_tree` leave each file whole. An update or a mirror finishes the
          job.
        - `delete_recursively`, and `rename_file` on a store, leave part of the work done. A rename
          deletes nothing that it has not copied.
        - A system call, or one call of a registered fsspec filesystem, cannot be interrupted. If it
          hangs, as on a lost NFS mount, the task is released but the thread stays blocked.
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
        """The clock behind every reading, sleep and timer of this Env.

        A duration is rounded to its nearest nanosecond. One that is negative, infinite or NaN is an
        `InvalidArgumentError`, unless the call says otherwise.
        """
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
        """Run `fn(*args)` on a new thread, in a copy of the caller's context variables.

        The handle's `join` gives the result or the exception. `name` defaults to the function's,
        and `options` to the Env's `thread_options`.
        """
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
        """Call `fn()` once, when monotonic time has moved on by `delay`.

        It runs in a copy of the caller's context variables, as `Timer` describes. An `async def` is
        refused.
        """
        import_whole("tfenv.threads")
        from tfenv import threads

        return threads.schedule_after(self._clock, delay, fn)

    def schedule_every(self, period: Duration, fn: Callable[[], object]) -> Timer:
        """Call `fn()` at each multiple of `period` from now, without drift.

        Ticks that pass during a slow call are skipped. Otherwise it is as `schedule_after`.
        """
        import_whole("tfenv.threads")
        from tfenv import threads

        return threads.schedule_every(self._clock, period, fn)

    def cpu_count(self) -> int:
        """Return how many CPUs this process may use, which is at least 1.

        It is the least of the process's affinity and each cgroup's CPU quota, rounded up. Cgroups
        v1 and v2 are read afresh at each call, up to the highest group that is mounted, so a
        container cannot see a quota above that. Outside Linux, it is the machine's total.
        """
        return self._host.cpu_count()

    def memory_limit(self) -> int | None:
        """Return how many bytes of memory this process may use, or None if nothing can be read.

        It is the least of physical memory and each cgroup's hard limit, so swap and `memory.high`
        do not count. Cgroups are read as for `cpu_count`, but in v1 a limit above the mount is seen
        too.
        """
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
        """Create or replace a file, and return it open for writing.

        With `atomic`, readers see the whole old content until `close`, and then the whole new,
        which survives power loss. Except on a store, the write fills a temporary `.tfenv-*` file
        beside the file, syncs and renames that, and then syncs the directory. A killed process can
        leave the temporary file.

        - The new file keeps the old one's permission bits, access list, extended attributes and, if
          the user may set it, its owner. Other hard links keep the old content.
        - For a symbolic link, the link's target is replaced. A device or a pipe is refused.

        `content_type`, `metadata` and `headers` are stored with an object, in place of all that it
        had, and are ignored where files have none. The headers are `Cache-Control`,
        `Content-Disposition`, `Content-Encoding` and `Content-Language`, and each is one line of
        ASCII. The metadata key `tfenv-write` is reserved and hidden. Other keys follow the store's
        rules:

        - On S3, a key is ASCII with no space or separator, and comes back in lower case. Keys and
          values together have at most 2,000 bytes.
        - On GCS, a key is any printable text, and the limit is 8,000 bytes.
        - On Azure, a key is ASCII letters, digits and `_`, with no digit first, and the limit is
          8,000 bytes. `hdi_isfolder` and `is_directory` mark directories, so they are reserved and
          hidden.

        A value is any text. On S3 and Azure, one that an HTTP header cannot carry is stored in the
        encoding of RFC 2047, in which other clients may show it. That takes a third more room,
        which MinIO and Azure count towards the limit.
        """
        options = write_options(content_type, metadata, headers=headers)
        return open_writable(*self._files.resolve(path), "w", options, atomic=atomic)

    def new_appendable_file(self, path: PathLike) -> WritableFile:
        """Open a file at its end, creating it if need be.

        An object is rewritten whole by each `sync` and by `close`, and keeps its attributes. If two
        clients append to it at once, the later one gets `AbortedError`.

        On Azure, a large blob that was written in blocks keeps them, so only the new bytes are
        sent. An append blob or a page blob, such as adlfs makes in mode `ab`, is a
        `FailedPreconditionError`.
        """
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

        The arguments are those of the built-in `open` and of `new_writable_file`. A writer
        publishes as a `WritableFile` does, and has its `sync` and `abort`. An append keeps an
        object's type, metadata and headers, and lays any given over them. Only a reader of a real
        local file has a `fileno`.

        **Seeking.** A writer can seek and truncate on a local disk, on SFTP, and on any backend
        that edits in place. On a store, only the `+` modes can.

        - On a store, a `+` mode writes to a nameless file in the first of
          `local_temp_directories()`, or in memory on a fake. `sync` and `close` upload it whole.
        - With `atomic`, `r+`, `w+` and `x+` write to a copy, which only `close` publishes.
        - `r+` and `a+` on a store, and an atomic `r+` anywhere, first read the whole file, and keep
          its attributes. If someone else changes it meanwhile, they raise `AbortedError`.
        - A writer that cannot seek, and is asked to, fails for good, so that a library which
          swallows the error cannot publish a damaged file. A seek to the current position is
          refused harmlessly, which is how `zipfile` learns that it must stream.
        - In `a` and `a+`, every write goes to the end, even after a seek, as with the built-in. So
          these do not suit a library that goes back to change what it wrote.

        **Reading over a network.** A reader fetches 64 KiB ahead at the start, and 16 KiB after a
        seek. As reading goes on, the amount grows sixteenfold each time (faster for text), up to
        eight blocks of 8 MiB, which all readers share. `buffering=n` fixes the amount at `n` bytes.

        **Ending without `with`.** Half of an object is never published.

        - If a library closes the stream as its own `with` block fails, as `TextIOWrapper` does,
          nothing is published. A handler that wants its last words kept calls `sync` first, or else
          `close` raises `AbortedError`.
        - A stream that is never closed, as in `json.dump(x, env.open(url, "w"))`, is published when
          the statement or function that opened it ends well.
        - If an exception may have cut such a stream short, as when it outlives that function or the
          function has an `except`, it is discarded. So is an atomic one. Python lets no error be
          raised there, so the `tfenv` log gets a warning, and a test on the fake fails.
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
        """Give a `with` block a name on the real disk that stands for `path`, with its suffix.

        - In mode `r`, the file has the content. A local file is not copied, so do not change it.
        - In mode `w`, the file does not exist yet. What the block leaves there is published as by
          an atomic write, and leaving nothing is an error.
        - In mode `r+`, the file is a copy, which is published with the original's attributes. If
          someone else has changed the original meanwhile, that raises `AbortedError`.

        An exception publishes nothing. Neither does a block that leaves the file open, or leaves
        data beside it, such as SQLite's `-wal` or ONNX's `.data`: both are errors. Side files are
        not fetched either, so use a directory for such formats.

        A `str` that ends in a slash means a directory. Nothing is replaced until every file has
        been sent, and then the files appear one by one. Mode `w` deletes nothing that was there.
        Mode `r+` applies only the block's changes and deletions, and raises `AbortedError` if
        someone else has changed those files.

        A local file is written in a folder beside its destination, and then renamed. Anything else
        goes in Python's temporary directory, which `TMPDIR` sets. All of it is removed afterwards.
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

        On a store, a range takes one request, and so does an object of up to 32 MiB. A larger one
        comes 8 MiB at a time, several at once, all from one version. A file with `Content-Encoding:
        gzip` gives its stored bytes, which are still compressed, and its length and ranges refer to
        those.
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
        still at that version. Otherwise it raises `AbortedError`, and nothing changes.

        - On a store, the server checks the condition, so it holds against every writer. If the
          reply is lost, and another write replaces the object before tfenv can look, the outcome is
          an `UnknownError`. Read the object before you write again.
        - On a local disk, it holds against all threads and processes that use `if_version`, if the
          mount has locks and atomic renames. They take turns by locking a `.tfenv-lock-*` file. A
          killed process can leave that file, which is harmless. Do not delete it while writers run.
        - Where the condition cannot be promised, the write raises `UnimplementedError`. So does a
          version of None, which never means "no condition".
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

        The copy is one whole version of `src`. If that is written meanwhile, other than by growing,
        the call raises `AbortedError`. If the call fails, `dst` is as it was. Nothing is synced.
        Copying a file onto itself is an `InvalidArgumentError`.

        - A store through a memory mapping need not move a file's times. So a local source is read
          twice if it is on tmpfs or has changed in the last five minutes. Such a store goes unseen
          only if it is undone between the reads, or if the source is on an SFTP server.
        - A new file gets its source's permission bits, less the set-ID bits, and one that is
          replaced keeps its own. Between local disks on Linux, holes stay holes.
        - An object keeps its type, headers and metadata, and the copy fails if the other store
          refuses a metadata key. A file with no type gets one from its name.
        - Within a bucket, an object also keeps its tags, and its KMS key or encryption scope. It
          never keeps an access control list, a lock, a hold or a retention setting.
        - Between buckets with different options, the bytes pass through the client, with no tags.
        """
        import_whole("tfenv.fs._transfer.files")
        from tfenv.fs._transfer.files import How, copy_file

        resolve = self._files.resolve
        copy_file(*resolve(src), *resolve(dst), How(self._clock.now_nanos, overwrite), progress)

    def rename_file(self, src: PathLike, dst: PathLike, *, overwrite: bool = True) -> None:
        """Move a file or directory within one filesystem, by the rules of POSIX `rename`.

        A store copies each object, with its attributes, and then deletes the version that it
        copied. If another client has written to the source meanwhile, that write stays, and the
        call raises `AbortedError`. After any failure there, both names may exist. A rename that
        would lose tags which the user may not read is refused.
        """
        resolve = self._files.resolve
        copies.rename(*resolve(src), *resolve(dst), overwrite=overwrite)

    def delete_file(self, path: PathLike, *, missing_ok: bool = False) -> None:
        """Remove a file, or a link itself. With `missing_ok`, there need be nothing there."""
        fs, name = self._files.resolve(path)
        trees.delete(fs, name, fs.delete_file, missing_ok=missing_ok)

    def file_exists(self, path: PathLike) -> bool:
        """Say whether a file or directory is there.

        Denied access or a lost server is an error, and is never taken for absence. So on a store, a
        user who may not list gets `PermissionDeniedError` for a missing name, which might be a
        directory.
        """
        return trees.exists(*self._files.resolve(path))

    def is_directory(self, path: PathLike) -> bool:
        """Say whether a directory is there. A failure to find out is an error."""
        return trees.is_directory(*self._files.resolve(path))

    def stat(self, path: PathLike) -> FileStatistics:
        """Describe a file or directory, following links."""
        fs, name = self._files.resolve(path)
        return fs.stat(name)

    def file_info(self, path: PathLike) -> FileInfo:
        """Describe a file or directory as `stat` does, with its version, type and metadata.

        A local version comes from the inode and its times, which the kernel records in clock ticks.
        So for a file that has only just been written, this waits for the tick to pass: some
        milliseconds, or up to two seconds on a filesystem that keeps whole seconds. On NFS, that
        relies on the server's clock agreeing with this machine's.

        For a web file, the length comes from the headers, or else from a download. The time, the
        type and the version are its `Last-Modified`, `Content-Type` and ETag. An ETag that is weak,
        or that holds the time in whole seconds as nginx's does, gives no version, since it may stay
        the same when the content changes. One that hashes the size and the second cannot be told
        from a good one.
        """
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
        exist, and an upload skips the checks before a write. Errors and logs never show a link.

        - On S3, any keys can sign, for up to 7 days, and a link from temporary ones ends when they
          do. An upload must send the headers that `s3_additional_kwargs` adds. A customer key is
          refused.
        - On GCS, a service account can sign, by its key or by `iam.serviceAccounts.signBlob`, for
          up to 7 days.
        - On Azure, the account's key can sign, or a token credential for up to 7 days. An upload
          must send `x-ms-blob-type: BlockBlob`. It cannot be held to a `content_type`, so that is
          refused.
        - On the fake, a link leads to loopback and expires on the fake clock, in at most 7 days
          except on `az://`.

        Credentials that cannot sign are an `UnauthenticatedError`, and any other backend is an
        `UnimplementedError`.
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
        """Return the sorted bare names in a directory.

        Another client may have made a key such as `d//x` on a store. A name that is empty, `.` or
        `..` cannot be shown, so the `tfenv` log gets a warning that names the key.
        `list_files`, `**`, copies and `delete_recursively` see every key.
        """
        fs, name = self._files.resolve(path)
        return sorted({entry.name for entry in named(fs.list_dir(name))})

    def get_matching_paths(self, pattern: PathLike) -> list[str]:
        """Return the sorted paths that match a pattern, which has at most 8,192 characters.

        A pattern may use `*`, `?`, `[a-z]`, `[!a]`, `[[:upper:]]` (ASCII only), a backslash to
        escape, and `**` for any depth, which follows no link. Dot files match too, and a final
        slash asks for directories. Denied access or a lost server is an error.
        """
        import_whole("tfenv.fs._ops.patterns")
        from tfenv.fs._ops.patterns import matching_paths

        return matching_paths(*self._files.resolve(pattern), to_text(pattern))

    def walk(self, top: PathLike) -> Iterator[tuple[str, list[str], list[str]]]:
        """Yield sorted `os.walk` tuples from the top down, without following links.

        Unlike `os.walk` it hides no error, not even a missing `top`. A tree may have any depth that
        fits the system's limit on a path, which is 4,096 bytes on Linux, or 2,048 segments on a
        store that has no shorter limit of its own.

        On a store it lists ahead, so it may miss other clients' changes below a directory that it
        has already yielded. It does see those that are made through this Env. No row can show a key
        such as `d//x`, so a walk that has passed one ends with `FailedPreconditionError`.
        """
        return listings.rows(*self._files.resolve(top), to_text(top))

    def list_files(self, top: PathLike) -> Iterator[FileInfo]:
        """Yield a `FileInfo` for every file below a directory, in no set order.

        A link to a file is listed as that file, and a link to a directory is not followed. Errors
        are as in `walk`. It holds one page of a store's listing at a time, or elsewhere the names
        in the directories that it is inside. A listing on S3 lacks types, metadata and headers.
        """
        return listings.list_files(*self._files.resolve(top), to_text(top))

    def create_dir(self, path: PathLike) -> None:
        """Make one directory. A name that is taken is an `AlreadyExistsError`.

        On a store it writes a marker, and a missing parent is no error. It never creates a bucket.
        """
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
        """Copy what is below `src` to below `dst`, up to 64 files at once, each as by `copy_file`.

        It deletes nothing. It goes on after failures, and then raises the first, with a note of how
        many there were. After 16 timeouts in a row it stops.

        - Nothing is written outside `dst`, so a key with `..`, or a link in the way, is a failure.
        - A link to a file is copied as that file. Any other is copied as a link between local
          disks, and is a failure elsewhere. A link to nothing never replaces a file.
        - On local disks and SFTP, a new directory shuts out whom its source does, and a link's copy
          whom the directories on the way to its file do.
        - A pipe, a device, or an object `d/` that has content is a failure.
        - A key such as `t//x` is copied as `t/x`, unless another file has that name. Two sources
          never share a destination, even on a disk that ignores case.

        `progress(done, total)` counts bytes, skipped ones too, on the calling thread. Finding the
        total costs a second listing. An exception from it, or Ctrl-C, cancels the files under way.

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

        A pattern in `exclude` matches the path below the top, or with no slash a name at any depth.
        A final slash asks for a directory. What is excluded is neither copied nor deleted. `delete`
        removes the rest of `dst`, but only after all else has succeeded, and refuses a source with
        no files. With `dry_run` nothing changes, and the result says what would.

        Even a file that is skipped gets its source's permission bits, where both ends have any. One
        that is another user's, has hard links, or is on SFTP is copied again for that, which a dry
        run does not foresee. On local disks and SFTP, a subdirectory with files in it shuts out
        whom its source does, if its bits may be set.

        Each copy gets its source's time, which an object keeps in its metadata as `mtime`, as with
        rclone. Two files of one size are the same if any of these holds:

        - Their S3 ETags match, or the ETag of one matches the bytes of the other.
        - One has been given the other's time. This is tried for files above 128 KiB, and for
          objects on GCS and Azure. A copy on SFTP cannot show that its time was given, so its first
          and last 16 KiB must match too.
        - Their bytes match.

        A time counts for nothing if the source has been renamed or given a time since it was
        copied, if the source was given a whole second, as by an archive, or if either file is on
        tmpfs. Such files are read on each run, as is a local copy with hard links and another time.
        A large local source that changed in the last five minutes is synced before it is read,
        since only then does a store through a mapping move its time.

        A difference can therefore go unseen only between files of one size and one exact time: if
        the copy was edited and its time put back, if either is on SFTP, or if two sources got that
        time by chance. `copy_tree` without `update` skips nothing.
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
        """Remove a file or a tree, never following a link. `missing_ok` is as for `delete_file`.

        It goes on after failures, and then raises the first, with `undeleted_files` and
        `undeleted_dirs`. An empty path, a root, a mount point, a bare bucket and a path that ends
        in `.` or `..` are an `InvalidArgumentError`. On a store, a final slash names only a
        directory.

        On a local disk it works by descriptors, as `shutil.rmtree` does, so a link that takes a
        directory's place meanwhile is not followed either. SFTP has only requests by path.
        """
        fs, name = self._files.resolve(path)
        trees.delete(fs, name, lambda top: trees.delete_recursively(fs, top), missing_ok=missing_ok)

    def local_temp_directories(self) -> list[str]:
        """Return the temporary directories that can be written to, best first."""
        return list(filter(self._files.can_write_in, self._host.temp_directory_candidates()))

    # Filesystems

    def register_file_system(self, scheme: str, fs: object) -> None:
        """Serve a scheme and its aliases from a `FileSystem` or any fsspec filesystem.

        For an s3fs, gcsfs, adlfs, SFTP or HTTP filesystem, tfenv builds its own backend from that
        filesystem's options. fsspec's SFTP filesystem keeps its own policy for host keys, which by
        default accepts unlisted hosts, and reads no `~/.ssh/config`.

        Any other fsspec filesystem follows the rules of a store, and the part of a URL after `://`
        is the path on it. A write waits in a local temporary file, which `close` uploads beside the
        destination and then moves into place. These limits apply:

        - One that can neither move nor copy a file, such as a zip or tar archive, is read-only.
        - Its own rename is used if it has one. A write to a symbolic link replaces the link.
        - Conflicts are checked just before the move, so a close race can go unseen.
        - A replaced file is detected by its size and time. Over FTP, a reader or an appender misses
          one of the same size within the same second.
        - Timeouts and errors are its own. For example, fsspec's FTP client reports some refusals as
          missing files. One that has a `host` is reconnected after a lost connection.
        """
        self._files.register(scheme, fs)

    def get_file_system(self, scheme: str) -> FileSystem:
        """Return what serves a scheme, to wrap and register again. `file` is the local one."""
        return self._files.get(scheme)

    def as_fsspec(self, scheme: str = "file") -> AbstractFileSystem:
        """Return a view: one scheme as an fsspec filesystem that works through this Env.

        Its paths are fsspec's usual ones, such as `bucket/key`, or URLs. `open` has all the modes
        of `Env.open`, and a write creates its missing parents. `open`, `pipe` and `put` take
        `content_type`, `metadata` and `headers`. `cat`, `cat_ranges`, `pipe`, `get`, `put`, `copy`
        and `rm` work on many paths at once. `with fs.transaction:` holds writes, copies, moves and
        deletions back until the block ends.

        It differs from s3fs and most other filesystems in these ways:

        - If a `with` block fails while writing an object, the old object stays, even if a library
          closes the file on its way out.
        - `exists`, `isdir`, `walk` and `find` raise an error for denied access or a lost server.
        - `data[1].csv` means that file, and never `data1.csv`. `rm` and `mv` take a pattern only if
          it has `*` or `?`.
        - `get`, `put`, `copy` and `mv` follow the rules of `copy_tree`, so one file never replaces
          another of the same call. The local end of `get` and `put` is the real disk, even on a
          fake.
        - `rm(recursive=True)` checks each path as `delete_recursively` does, and follows no link.
        - In a bucket, `mkdir` writes a marker. `makedirs(exist_ok=True)`, which fsspec calls before
          each write, only makes `isdir` true for a minute.
        - Listings are not cached. Only pyarrow opens a file on the word of the last `find` in a
          bucket, which speeds up its scans. That ends at `invalidate_cache`, when this process
          changes anything there, or after ten seconds in which no further listed file is opened.
          Content is never cached, so a file that has changed gives its new content or an error.
        - A library's `storage_options` are laid over the Env's. If the scheme's filesystem has been
          wrapped or replaced, any that differ are refused. Other options of one call, such as
          `ACL`, are refused unless they only tune buffers. A fake accepts all options.
        - It cannot list buckets, and lacks `to_json` and a client's own methods. It does not work
          under `fsspec.generic`, so use `mirror_tree` for `rsync`.

        A view, or a file that it opened for reading, pickles if this Env does. A `FakeEnv`'s view
        can be unpickled only in its own process.
        """
        import_whole("tfenv._view")
        from tfenv._view import view_of

        return view_of(self, scheme)

    def registered_schemes(self) -> list[str]:
        """Return the sorted schemes that can be used now."""
        return self._files.schemes()

    def fs_type(self, path: PathLike, *, missing_ok: bool = False) -> str:
        """Name the filesystem that holds a path, such as `ext4`, `nfs` or, for a URL, `s3`.

        It follows links, and is right for bind, stacked and hidden mounts. A missing path is a
        `NotFoundError`, or with `missing_ok` gets the answer of its nearest existing ancestor. It
        asks the filesystem, so on a dead NFS mount it hangs as any other call would.

        Schemes that are aliases share one name. A local name comes from the magic number, so every
        NFS version is `nfs` and every SMB version is `cifs`. Where that is not enough, it comes
        from the mount table, which on systems other than Linux is psutil's and the only source:

        - `0xEF53` is `ext2`, `ext3` or `ext4`, as mounted, and an unknown number has the table's
          name.
        - FUSE is `fuse.sshfs`, `fuse.gcsfuse`, `fuseblk`, `virtiofs` and so on.
        - A plain `fuse` mount is recognised by its source. `mountpoint-s3`, `blobfuse`, `blobfuse2`
          and `cvmfs2` give `fuse.mountpoint-s3` and so on, a familiar program before a `#` gives a
          name such as `fuse.curlftpfs`, and a web address gives `fuse.davfs`. If the source is only
          a bucket or a folder, the name stays `fuse`.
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
        """Describe every mount, hidden ones too, from the mount table alone.

        It touches no mount, so it never hangs. The sizes are None, and so is `magic` for a type
        that has several numbers.
        """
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
