"""`FakeEnv`, an Env on virtual time whose disk can fail and lose power."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, NoReturn, cast, final

from tfenv._checks import check_seed, whole_number
from tfenv._interrupts import import_whole
from tfenv.clock import Clock, Duration
from tfenv.env import Env, use_env
from tfenv.errors import FailedPreconditionError, InvalidArgumentError, naming
from tfenv.fs._interface import write_options
from tfenv.fs._ops import finalizers
from tfenv.fs._ops.copies import as_bytes
from tfenv.fs._paths import PathLike, to_text
from tfenv.fs._storage_options import StorageOptions, checked
from tfenv.fs._write_options import WriteOptions
from tfenv.host import Host
from tfenv.testing._crash.recording import check_saw_a_change
from tfenv.testing._crash.snapshots import Snapshot
from tfenv.testing._crash.trials import DEFAULT_SECONDS, DEFAULT_TRIALS, check_arguments
from tfenv.testing._disk.backends import FakeBackends
from tfenv.testing._disk.disk import LOCAL_ROOT, Disk
from tfenv.testing._disk.faults import Faults
from tfenv.testing._disk.nodes import Directory, Mount
from tfenv.testing._fake_clock import FakeClock
from tfenv.testing._fake_originals import Kin
from tfenv.testing._fake_recording import Recording
from tfenv.testing._source import site_of

if TYPE_CHECKING:
    from typing_extensions import Buffer

    from tfenv.fs._objects.store import Link
    from tfenv.testing._disk.store import FakeStore
    from tfenv.testing._fake_trials import Trial
    from tfenv.testing._s3.endpoint import Served
    from tfenv.testing._s3.serving import S3Server
    from tfenv.testing._sim.hosts.cluster import Cluster, HostEnv
    from tfenv.testing._sim.hosts.network import Network

_TEMP_DIRECTORY = "/tmp"
_WHAT_IS_SEEN = (
    "A FakeEnv sees only the calls that go through it: for the built-in open, other libraries or"
    " child processes, use tfenv.testing.record(folder)"
)
_UNUSED_RESTART = (
    "The result of crash() was never used, at {}. It returns the restarted machine, and leaves this"
    " one unharmed: read from the result, or run the recovery inside `with use_env(env.crash()):`"
)


def _signed_url(store: FakeStore, name: str, link: Link) -> str:
    import_whole("tfenv.testing._s3.serving")
    from tfenv.testing._s3.serving import main_endpoint

    return main_endpoint().signed_url(store, name, link)


class _UntilFirstUse:
    """Stands for a part that has been withheld from an Env, to learn when that is first used."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    @staticmethod
    def withhold(env: FakeEnv, mistakes: list[BaseException], mistake: BaseException) -> None:
        parts = {name: vars(env).pop(name) for name in ("_backends", "_clock", "_disk", "_files")}
        vars(env)["_withheld"] = parts, mistakes, mistake
        mistakes.append(mistake)

    def __get__(self, env: FakeEnv | None, owner: type) -> object:
        if env is None:
            return self
        parts, mistakes, mistake = vars(env)["_withheld"]
        vars(env).update(parts)
        with contextlib.suppress(ValueError):
            mistakes.remove(mistake)
        return parts[self._name]


class _FakeHost(Host):
    """A machine of a stated size, whose unique names follow from a seed."""

    def __init__(self, seed: str, cpu_count: int, memory_limit: int | None, boot: int = 0) -> None:
        self.seed = seed
        self.boot = boot
        self._cpu_count = cpu_count
        self._memory_limit = memory_limit
        self._tokens = itertools.count()

    def cpu_count(self) -> int:
        return self._cpu_count

    def memory_limit(self) -> int | None:
        return self._memory_limit

    def temp_directory_candidates(self) -> list[str]:
        return [_TEMP_DIRECTORY]

    def unique_token(self) -> str:
        text = f"{self.seed}/token/{next(self._tokens)}"
        return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()

    def rebooted(self) -> _FakeHost:
        # The new host gets a new seed, or it would repeat the names of leftover temporaries.
        return _FakeHost(self.seed + "+", self._cpu_count, self._memory_limit, self.boot + 1)


@final
class FakeEnv(Env):
    """An Env for tests, with a clock that the test moves and a private disk in memory.

    The clock starts `now` seconds after the Unix epoch, and gives files their times. `seed` fixes
    temporary names, random faults and samples of crash states. Threads are ordinary ones. It needs
    neither pytest nor freezegun.

    It serves every path, and never touches the real disk or network:

    - Local paths and `file://` follow Linux's rules. The disk starts with `/` and `/tmp`, and a
      relative path starts at `/`. There are no links, owners or permission checks, so use a fault
      to deny access. A file's version follows from its content and its time.
    - `sftp://` follows the same rules in a separate tree for each host, without locks or versions.
    - `s3://`, `gs://`, `az://` and their aliases are object stores in which every bucket exists.
      They refuse the bucket names, keys and metadata that the service does, but allow a name as
      short as `b`.
    - `memory://` and any other scheme are stores without buckets, content types or metadata.

    On S3, equal content has an equal version, metadata keys are put in lower case, and listings
    give neither type nor metadata. On GCS and Azure, each write makes a new version. An object that
    was given no type has None, whereas a service fills one in. A page of a listing has 1,000 keys.
    An operation on many objects takes them in one order, whereas a real store takes several at
    once.

    Of a real Env's `storage_options`, it heeds only `check_conflicts` and the Azure account.
    `abfs://container@account.dfs.core.windows.net/key` names its own account. `az://container/key`
    is in the one that `account_name` or `connection_string` names, or else in a separate, unnamed
    one.

    The `tfenv` logger records each request to a store, and each call to `sftp://`, at DEBUG. They
    differ in name and number from a real backend's: a copy is a read and a write.

    It cannot be pickled, and a forked child can read it but not change it. While it is the default
    Env, a test fails if it drops a writer whose bytes are then discarded, unless a fault has
    already made a call fail.
    """

    _host: _FakeHost
    if not TYPE_CHECKING:
        _backends, _clock, _disk, _files = (_UntilFirstUse() for _ in range(4))

    def __init__(
        self,
        now: Duration = 0,
        *,
        seed: int = 0,
        cpu_count: int = 4,
        memory_limit: int | None = None,
        storage_options: StorageOptions | None = None,
    ) -> None:
        check_seed(seed)
        cpu_count = whole_number(cpu_count, "cpu_count", at_least=1)
        if memory_limit is not None:
            memory_limit = whole_number(memory_limit, "memory_limit", at_least=1)
        host = _FakeHost(str(seed), cpu_count, memory_limit)
        self._boot(FakeClock(now), host, checked(storage_options or {}))

    @classmethod
    def _on_clock(cls, clock: Clock, *, seed: int) -> FakeEnv:
        """Make one on the simulator's clock, which its restarted machines share with it."""
        return cls.__new__(cls)._boot(clock, _FakeHost(str(seed), 4, None), {})

    def _boot(
        self,
        clock: Clock,
        host: _FakeHost,
        options: StorageOptions,
        saved: tuple[Snapshot, list[Mount]] | None = None,
    ) -> FakeEnv:
        # These fail a test at its end, since nobody could be told when they were made.
        self._mistakes: list[BaseException] = []
        self._unused_restarts: list[BaseException] = []
        self._current_states: list[contextlib.ExitStack[bool | None]] = []
        self._disk = disk = Disk(clock)
        if saved:
            disk.load(*saved)
        else:
            root = disk.root(LOCAL_ROOT, "ext4")
            temp = Directory(root.device, root, _TEMP_DIRECTORY[1:], disk.now())
            disk.model.existed((root, temp.name), temp)
        self._faults = Faults(disk.lock, clock, host.seed)
        self._backends = FakeBackends(
            disk, self._faults, clock, host.unique_token, options, host.boot, _signed_url
        )
        self._kin = Kin(self._backends, self._mistakes)
        self._assemble(clock, host, self._backends)
        return self

    def _reboot(self, snapshot: Snapshot, mounts: list[Mount], now_nanos: int) -> FakeEnv:
        clock = self._clock
        if type(clock) is FakeClock:  # Any other clock is the simulator's, which all Envs share.
            clock = FakeClock(stall_timeout=clock.stall_timeout)
            clock._step_wall_nanos(now_nanos)
        restarted = FakeEnv.__new__(FakeEnv)._boot(
            clock, self._host.rebooted(), self._backends.options, (snapshot, mounts)
        )
        restarted._backends.inherit_buckets(self._backends)
        return restarted

    def _copy(self, kind: str, snapshot: Snapshot, mounts: list[Mount], now_nanos: int) -> FakeEnv:
        """Make the Env of a state or a trial, which a test must not mistake this one for."""
        copy = self._reboot(snapshot, mounts, now_nanos)
        copy._kin.descend_from(self._kin, kind)
        return copy

    @contextlib.contextmanager
    def _as_default(self) -> Iterator[None]:
        import_whole("tfenv.testing._seal")
        from tfenv.testing._seal import serving

        older_states = len(self._current_states)
        with serving(self, self._served()), finalizers.witnessing(self._note_lost_work):
            try:
                yield
            except Exception as error:
                self._explain(error)
                raise
            finally:
                while self._current_states[older_states:]:  # A loop over them was left unfinished.
                    self._current_states.pop().close()
        self._raise_mistakes()

    @contextlib.contextmanager
    def _making_way_for(self, restarted: FakeEnv) -> Iterator[None]:
        """If this is the default Env, let another be that for a block, but not beyond its own."""
        with contextlib.ExitStack() as state:
            if Env.default() is self:
                import_whole("tfenv._view.fsspec_registry")
                from tfenv._view.fsspec_registry import is_in_fsspec_registry

                state.enter_context(use_env(restarted, fsspec=is_in_fsspec_registry(self)))
                self._current_states.append(state)
            try:
                yield
            finally:
                self._mistakes += restarted._take_mistakes()
                with contextlib.suppress(ValueError):
                    self._current_states.remove(state)

    def _note_lost_work(self, message: str, is_whole: bool) -> None:
        # Libraries such as pyarrow drop their unfinished files when one call fails.
        if is_whole or not self.faults._has_raised:
            self._mistakes.append(AssertionError(f"{message}; use `with`, or call close or abort"))

    def _explain(self, error: Exception) -> None:
        """Add a refusal to the error that it led to, since a reply to HEAD cannot carry text."""
        refusals = [each for each in self._mistakes if isinstance(each, FailedPreconditionError)]
        if refusals and error not in refusals:
            error.add_note(str(refusals[0]))

    def _take_mistakes(self) -> list[BaseException]:
        taken = self._mistakes + self._unused_restarts
        del self._mistakes[:], self._unused_restarts[:]
        return taken

    def _raise_mistakes(self) -> None:
        __tracebackhide__ = True
        if mistakes := self._take_mistakes():
            raise mistakes[0]

    def _calls_at_once(self) -> int:
        # Nothing here waits for a server, so calls take turns and a test repeats exactly. The
        # simulator orders its threads itself, and a registered filesystem may be a real one.
        is_in_step = type(self._clock) is FakeClock and not self._files.has_registered()
        return 1 if is_in_step else super()._calls_at_once()

    def __reduce__(self) -> NoReturn:
        raise TypeError("A FakeEnv cannot be pickled or copied: its disk is in this process alone")

    # Time

    @property
    def clock(self) -> FakeClock:
        """The `FakeClock` behind every reading, sleep, timer and file time of this Env."""
        return cast(FakeClock, self._clock)

    def advance(self, seconds: Duration) -> None:
        """Pass time, and run the timers that fall due, as `FakeClock.advance` does."""
        self.clock.advance(seconds)

    def set_now_seconds(self, seconds: Duration) -> None:
        """Advance to a wall time, or, if it is in the past, step only the wall clock to it."""
        self.clock.set_now_seconds(seconds)

    def step_wall_clock(self, seconds: Duration) -> None:
        """Step the wall clock either way. Monotonic time, timers and sleepers do not notice."""
        self.clock.step_wall_clock(seconds)

    def wait_idle(self) -> None:
        """Inside `simulate`, return once all other threads are blocked. No time passes."""
        self.clock.wait_idle()

    # Hosts

    def add_host(self, name: str) -> HostEnv:
        """Inside `simulate` or `explore`, add a machine with its own disk, wall clock and address.

        `name` is a host name that no other host has. It resolves to the host's `address`.
        """
        return self._cluster("add_host()").add_host(name)

    @property
    def network(self) -> Network:
        """Inside `simulate` or `explore`, the links between the hosts, and to the stores."""
        return self._cluster("network").network

    def _cluster(self, purpose: str) -> Cluster:
        import_whole("tfenv.testing._sim.hosts.cluster")
        from tfenv.testing._sim.hosts.cluster import cluster_of

        return cluster_of(self, purpose)

    # The disk

    @property
    def faults(self) -> Faults:
        """The rules that make this Env's file operations fail or take time."""
        return self._faults

    def mount(
        self,
        path: PathLike,
        *,
        type: str = "ext4",
        capacity: int | None = None,
        read_only: bool = False,
    ) -> None:
        """Make a local directory, and any missing parents, and make it a filesystem of its own.

        What the directory holds stays. Mounting it again replaces the settings, and `/` can be
        mounted too. A rename into or out of it raises `UnimplementedError` (EXDEV).

        - `type` is what `fs_type`, `fs_info` and `mounts` report. A `tmpfs` is empty after a crash,
          and `btrfs` tears renames, as `Recording.crash_states` describes.
        - `capacity` is the bytes that files may hold; names take no space. A write past it is cut
          short and raises `ResourceExhaustedError` (ENOSPC). A deleted file's space is freed when
          its last handle closes.
        - With `read_only`, any change raises `PermissionDeniedError` (EROFS).
        """
        fs, name = self._files.resolve(path)
        if fs is not self._files.local:
            raise InvalidArgumentError("Only a local path can be mounted", filename=name)
        if not isinstance(type, str) or not type:
            raise InvalidArgumentError(f"type must be a name, such as 'nfs', not {type!r}")
        if capacity is not None:
            capacity = whole_number(capacity, "capacity", at_least=0)
        self._backends.posix.mount(name, Mount(type, capacity, bool(read_only)))

    def put_object(
        self,
        url: PathLike,
        data: Buffer,
        *,
        content_type: str | None = None,
        metadata: Mapping[str, str] | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        """Store an object under that very key, as another client of the bucket would.

        The key may hold `//` or `/./`, end in a slash, or be a directory's name too. Any object
        with that key is replaced, and only what the service itself refuses is refused. Faults,
        wrappers and the log are bypassed, but a recording sees it.
        """
        url = to_text(url)
        options = write_options(content_type, metadata, headers=headers) or WriteOptions()
        with naming(url):
            self._backends.put_object(url, bytes(as_bytes(data)), options)

    def serve_s3(self) -> contextlib.AbstractContextManager[S3Server]:
        """Serve this Env's `s3://` on loopback for a `with` block, to clients in any process.

        The default Env is served already. The endpoint accepts any keys, so it listens only on
        127.0.0.1 and refuses another `Host`. A request may have 64 KiB of headers, 1 GiB of body or
        8 MiB of XML, and may pause for 10 seconds.

        It speaks get, head, put, copy and delete, with ranges, conditions and checksums; both
        listings; multipart; tags; signed URLs; and making, listing and deleting buckets. Anything
        else, such as versions or policies, is `NotImplemented`. Every bucket exists until a client
        deletes it, and those that were made or hold objects are listed. botocore's signed URLs
        expire on the fake clock, and another signer's on the clock that it read.

        `record` sees each request. Faults match it by its `s3://` URL, and a delay advances the
        fake clock:

        - A get meets `open` and `read`, and a head meets `stat`.
        - A put meets `open`, `write` and `close`, or `mkdir` for a directory's marker. A copy first
          meets the faults of a get.
        - A multipart upload meets `open` at its start, `write` for each part, and `close` at its
          completion.
        - A listing meets `list` for each page, and a deletion `delete` for each key.

        The client gets 500 for EIO, 503 for EAGAIN, 504 for ETIMEDOUT, 403 for EACCES, 404 for
        ENOENT, 412 for EEXIST and 507 for ENOSPC. ECONNRESET, or any error with `when="after"`,
        drops the connection.
        """
        import_whole("tfenv.testing._s3.serving")
        from tfenv.testing._s3.serving import serving

        return serving(self._served())

    def _served(self) -> Served:
        import_whole("tfenv.testing._s3.endpoint")
        from tfenv.testing._s3.endpoint import Served

        return Served(self._backends, self._mistakes.append, self.clock._note_request)

    def crash(self) -> FakeEnv:
        """Return the machine as it would restart after a power cut now, with only what was durable.

        A file's bytes are durable after its `sync`, a name after `sync_dir` of its directory, and
        an object once published; `memory://` and tmpfs come back empty. The new Env has the same
        time and mounts, and no faults, timers, locks or registered filesystems. This one goes on
        unharmed, and neither sees the other's later changes. So if this is the default Env, a test
        that never uses the result fails. In the simulator, the two share one clock.
        """
        self._kin.check_restart()
        with self._disk.lock:
            mounts = [*self._disk.mounts().values()]
            restarted = self._reboot(self._disk.model.durable_snapshot(), mounts, self.now_nanos())
        if Env.default() is self:
            mistake = AssertionError(_UNUSED_RESTART.format(site_of(sys._getframe())))
            _UntilFirstUse.withhold(restarted, self._unused_restarts, mistake)
        return restarted

    @contextlib.contextmanager
    def record(self) -> Iterator[Recording]:
        """Record a `with` block, on all threads, to list what any power cut in it could leave.

        All that exists when it begins becomes durable. Recordings of one Env cannot overlap. One
        that saw no change raises `FailedPreconditionError`, except on a restarted machine, whose
        recovery may have nothing to do.

        Backends that you register are not recorded, but wrappers around the fake's are. `sftp://`
        and mounts of other types, such as NFS, count as local disks that honour a sync. A local
        write with `if_version` leaves the whole old file or the whole new one, and perhaps a
        `.tfenv-lock-*` file, which the next such write removes.

        A recording holds every byte written, though states share their common blocks. Kilobytes are
        enough for a test, since no write is torn in more than about 40 ways.
        """
        recording = Recording(self)
        try:
            yield recording
        finally:
            recording._stop()
        if not self._host.boot:
            check_saw_a_change(recording._journal, _WHAT_IS_SEEN)

    def each_fault(
        self,
        work: Callable[[FakeEnv], object],
        *,
        limit: int = DEFAULT_TRIALS,
        timeout: float = DEFAULT_SECONDS,
    ) -> Iterator[Trial]:
        """Run `work(env)` on a fresh copy of this Env once for each call, with that call failing.

        The error is ENOSPC where a full disk can cause it, and otherwise EIO. Each change to a
        server gets a second trial, in which it takes effect and its reply is lost. A copy has this
        Env's files, mounts and time, but no faults, timers or locks, and is the default Env until
        the next trial. If there are more than `limit` trials, these are a seeded sample.

        Other clients' requests count too. They fail with EACCES, since a client would retry a
        server's error unseen.

        On the main thread, work that outlasts `timeout` real seconds raises `AssertionError`. It
        raises `FailedPreconditionError` if the work fails untouched, makes no call, changes this
        Env, or never repeats some call; and if the test uses this Env where a trial differs from
        it, as `CrashState.env` describes.
        """
        check_arguments(work, limit, timeout)
        import_whole("tfenv.testing._fake_trials")
        from tfenv.testing._fake_trials import trials

        return trials(self, work, limit, timeout)
