"""`HostEnv`, and the `Cluster` that joins one simulation's hosts."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar, TypeVarTuple, final

from tfenv.clock import NANOS_PER_SECOND
from tfenv.errors import FailedPreconditionError, UnimplementedError
from tfenv.fs._files.handles import WritableFile
from tfenv.fs._registry import Registry
from tfenv.testing import _source
from tfenv.testing._crash.snapshots import Snapshot
from tfenv.testing._disk.nodes import Mount
from tfenv.testing._fake_env import FakeEnv, _FakeHost
from tfenv.testing._s3.endpoint import Served
from tfenv.testing._sim.core import real
from tfenv.testing._sim.core.active import active, current_scheduler
from tfenv.testing._sim.core.scheduler import Scheduler
from tfenv.testing._sim.core.steps import UNKNOWN, WRITES, Action, Wait
from tfenv.testing._sim.hosts import executors, killing, process, storage
from tfenv.testing._sim.hosts.calls import Calls
from tfenv.testing._sim.hosts.links import Links
from tfenv.testing._sim.hosts.machines import Machine, fsspecs_loop
from tfenv.testing._sim.hosts.names import Names
from tfenv.testing._sim.hosts.network import Network, streams_of
from tfenv.testing._sim.stand_ins import loop_errors
from tfenv.testing._sim.stand_ins.clock import SimulatedClock
from tfenv.testing._sim.stand_ins.rebinding import Rebinding
from tfenv.testing._sim.stand_ins.threads import starting_on
from tfenv.threads import Thread, ThreadOptions, ThreadPool
from tfenv.threads._launch import Launcher

__tracebackhide__ = True

T = TypeVar("T")
Args = TypeVarTuple("Args")

_MOST_FAULTS_SHOWN = 30
# Pipes lead to no other host and are slow to close, so those of several kills are closed together.
_MOST_PIPE_ENDS_LEFT = 64


def cluster_of(env: FakeEnv, purpose: str) -> Cluster:
    scheduler, clock = current_scheduler(), env.clock
    if not (scheduler and isinstance(clock, SimulatedClock) and clock._scheduler is scheduler):
        raise _outside(purpose)
    if not isinstance(scheduler.hosts, Cluster):
        with starting_on(scheduler.running, None):  # No other thread may make one meanwhile.
            scheduler.hosts = Cluster(scheduler, active.run.env)
    return scheduler.hosts


def _outside(purpose: str) -> FailedPreconditionError:
    return FailedPreconditionError(
        f"{purpose} works only on the Env of a running simulate() or explore(), and on a thread of"
        " that simulation"
    )


class Cluster:
    """Implements `Hosts`. Its stand-ins are in place from its making to the end of the run."""

    def __init__(self, scheduler: Scheduler, env: FakeEnv) -> None:
        self.scheduler, self.env = scheduler, env
        self.links = Links(scheduler, env._host.seed)
        self.names = Names(self.links, self._here)
        self.stores = storage.Stores(self.links, self.names, env._backends)
        self.network = Network(self.links, self.names, self.change)
        self._envs: dict[object, HostEnv] = {}  # The key is the machine.
        self._history: list[str] = []
        self.calls = Calls(self.links, self.names, self.stores)
        self._stand_ins = Rebinding(self._table())
        self._stand_ins.apply()
        env._for_this_thread = lambda: self._envs.get(self._here(), env)

    def add_host(self, name: str) -> HostEnv:
        self.scheduler.touch(UNKNOWN, WRITES)
        machine = self.names.add(name)
        self._envs[machine] = host = HostEnv(self, machine)
        return host

    def change(self, words: str, make: Callable[[], object]) -> None:
        """Make a change to hosts or links as one step. `make` may return more words."""
        scheduler = self.check_thread("A change to hosts or links")
        scheduler.switch(Action.CALL, UNKNOWN, WRITES)
        with starting_on(scheduler.running, None):
            scheduler.wake_polled()
            details = make()
            site, seconds = _source.site_of(sys._getframe()), scheduler.time.elapsed_seconds()
            words += f"\n{details}" if details else ""
            first, *rest = words.splitlines()
            first = f"  at {seconds:g} s, {first}" + (f": {site}" if site else "")
            self._history.append("\n    ".join([first, *rest]))
            if scheduler.on_step and not scheduler.ending:
                step = Action.FAULT, Wait(Action.FAULT, words)
                scheduler.unsimulated(scheduler.on_step, scheduler, *step)
            scheduler.wake_polled()

    def check_thread(self, purpose: str) -> Scheduler:
        if current_scheduler() is not self.scheduler:
            raise _outside(purpose)
        return self.scheduler

    def look_up(self, function: str, original: Callable[..., Any], *args: Any, **more: Any) -> Any:
        return getattr(self.names, function)(original, *args, **more)

    def check_socket(self, sock: object) -> None:
        self.calls.check_socket(sock)

    def explain(self, error: BaseException) -> None:
        if self._history and not self.scheduler.settings.is_exploration:
            lines = ["  ..."] * (len(self._history) > _MOST_FAULTS_SHOWN)
            lines += self._history[-_MOST_FAULTS_SHOWN:]
            error.add_note("\n".join(["The faults so far:", *lines]))

    def check_faults_fired(self) -> None:
        for host in self._envs.values():
            host.faults._check_fired()

    def close(self) -> None:
        self._stand_ins.undo()
        self.env._for_this_thread = None
        for machine in self.links.by_address.values():
            for end in list(machine.ends):
                end.vanish()
            killing.release(machine.take_owned())
            killing.close_pipes(machine)
            machine.real_files.close()
        self.links.close()

    def _here(self) -> Machine | None:
        host = self.scheduler.running.host if current_scheduler() is self.scheduler else None
        return host if isinstance(host, Machine) else None

    def _table(self) -> dict[object, dict[str, object]]:
        def after(kind: type, name: str, then: Callable[..., None]) -> None:
            below = getattr(kind, name)

            @functools.wraps(below)
            def stand_in(*args: Any, **kwargs: Any) -> Any:
                result = below(*args, **kwargs)
                if host := self._here():
                    then(host, args[0])
                return result

            table.setdefault(kind, {})[name] = stand_in

        table = self.calls.table()
        table |= process.table(self._here) | executors.table(self.scheduler, self._here)
        for kind in (real.Socket.cls, real.BaseLoop.cls, real.ThreadPoolExecutor.cls, WritableFile):
            after(kind, "__init__", Machine.own)
        after(real.BaseLoop.cls, "call_soon_threadsafe", self._check_shared_loop)
        return table

    def _check_shared_loop(self, host: Machine, loop: object) -> None:
        if loop is fsspecs_loop():
            self.stores.check_client("s3", "s3fs, whose one thread serves all hosts")


class _HostClock(SimulatedClock):  # type: ignore[misc]  # FakeClock is final only to users.
    """The simulation's monotonic time, with a wall time and timers of the host's own."""

    _place: Machine

    def __init__(self, cluster: Cluster, machine: Machine) -> None:
        super().__init__(cluster.scheduler)
        self._cluster, self._place = cluster, machine
        machine.clock, machine.wall_offset_nanos = self, self._time.wall_offset_nanos

    def now_nanos(self) -> int:
        return self.monotonic_nanos() + self._place.wall_offset_nanos

    def call_at(self, deadline_nanos: int, callback: Callable[[], None]) -> Callable[[], None]:
        self._cluster._envs[self._place]._power_on()
        return super().call_at(deadline_nanos, callback)

    def _step_wall_nanos(self, nanos: int) -> None:
        def step() -> None:
            self._place.wall_offset_nanos += nanos

        words = f"the clock of {self._place.name} steps by {nanos / NANOS_PER_SECOND:+g} s"
        self._cluster.change(words, step)


class _HostLauncher:
    """Starts a pool's workers on its host, whoever submits the work."""

    def __init__(self, host: HostEnv, launcher: Launcher) -> None:
        self._host, self._launcher = host, launcher

    def launch(self, *arguments: Any) -> Any:
        with self._host._starting():
            return self._launcher.launch(*arguments)


@final
class HostEnv(FakeEnv):  # type: ignore[misc]  # FakeEnv is final only to users.
    """One machine of a simulation, as `add_host` returns it.

    Its threads, pools and timers belong to it, and so does every thread that they start. On those:

    - It is `Env.default()`. Its disk, `memory://` and `faults` are its own, and buckets and
      `sftp://` are shared. Under `sim_env`, a fault that never fires fails the test.
    - `time.time()` is its wall clock. Monotonic time, `os.getpid` and real files are shared.
    - `socket.gethostname`, `os.uname` and `platform.node` give its name. Only the hosts' names and
      `localhost` resolve, and Python's sockets never ask the real resolver.
    - A bind to `""` or `0.0.0.0` means its own addresses. `localhost` also has the servers that
      the test started in the block, and the fake's S3 endpoint.
    - A `ThreadPoolExecutor` that it did not make, such as a module's, sends jobs to the host's own
      copy, which a kill empties. The test's `shutdown` reaches every copy.

    IPv6, multicast and outside addresses raise `OSError`, as on a machine with no such network.
    Starting a process, `record`, `crash` and `each_fault` raise `UnimplementedError`. So do these,
    which also fail the block: a server that the test bound and a host runs; a socket of another
    host's, or one that a kill has closed; a call to a host from a thread older than the block; a
    port shared by `SO_REUSEPORT`; `MSG_OOB`; and trio's UDP.

    A repeated name is an `AlreadyExistsError`, and a call from outside the simulation a
    `FailedPreconditionError`.
    """

    __module__ = "tfenv.testing"

    _backends: storage.Backends

    def __init__(self, cluster: Cluster, machine: Machine) -> None:
        self._hosts, self._machine = cluster, machine
        self._clock = _HostClock(cluster, machine)
        self._start_up(_FakeHost(f"{cluster.env._host.seed}/{machine.name}", 4, None))

    def __repr__(self) -> str:
        return f"<HostEnv {self.name!r} at {self.address}>"

    @property
    def name(self) -> str:
        """The name that resolves to `address`, and that `socket.gethostname` gives here."""
        return self._machine.name

    @property
    def address(self) -> str:
        """The host's IPv4 address. It is on loopback, and follows from the name."""
        return self._machine.address

    def start_thread(
        self,
        fn: Callable[[*Args], T],
        *args: *Args,
        name: str | None = None,
        options: ThreadOptions | None = None,
    ) -> Thread[T]:
        """Run `fn(*args)` on this host. If that is killed first, `join` raises `AbortedError`."""
        with self._starting():
            thread = super().start_thread(fn, *args, name=name, options=options)
        self._hosts.scheduler.switch(Action.CALL)
        return thread

    @functools.wraps(FakeEnv.new_thread_pool)
    def new_thread_pool(self, *args: Any, **kwargs: Any) -> ThreadPool:
        pool = super().new_thread_pool(*args, **kwargs)
        workers: Any = pool._workers
        workers._launcher = _HostLauncher(self, workers._launcher)
        self._machine.own(workers)
        return pool

    def kill(self) -> None:
        """End the host's threads, timers and pools where they are, as SIGKILL would.

        No `finally` runs. Its sockets, files and locks are released, though a shared semaphore
        keeps its count. Its disk stays as it is. A peer gets a reset if bytes were unread, or else
        the end of the stream and a reset at its next write.

        New threads may then be started on it, and must register its filesystems again. A thread
        that kills its own host never returns. An object that the test still holds, or that is in a
        cycle, is finalized later, and cannot change the host's files then.
        """
        self._stop(f"{self.name} is killed", cuts_power=False)

    def power_cut(self) -> None:
        """Do as `kill`, but tell no peer, and leave the disk in one of its crash states.

        The seed chooses the state. The host is silent until a thread or a timer is started on it.
        It then resets any old connection on which something arrives.

        A cut cannot reach the real disk. So it raises `UnimplementedError`, and fails the block, if
        the host has put data there with the built-in `open`, `os` or `sqlite3`. The files that
        `logging`, loguru or `local_path` opens do not count, nor does an empty file or a plain
        `NamedTemporaryFile()`. Other C code goes unseen, and so does a file that the test opened.
        """
        self._stop(f"{self.name} loses power", cuts_power=True)

    def _stop(self, words: str, *, cuts_power: bool) -> None:
        scheduler, machine = self._hosts.scheduler, self._machine

        def stop() -> str:
            check = machine.real_files.refusal_of_a_cut
            if cuts_power and (refusal := scheduler.unsimulated(check, self.name)):
                scheduler.fail(refusal)
                raise refusal
            owned = machine.take_owned()
            self._hosts.calls.note_kill(machine, owned)
            loop_errors.note_failed_tasks(scheduler, owned)
            tasks = scheduler.unsimulated(killing.stop_threads, scheduler, machine, owned)
            for end in list(machine.ends) if cuts_power else ():
                end.vanish()
            for key in map(id, owned):
                scheduler.network.watched.pop(key, None)
            scheduler.unsimulated(killing.lose_buffers, owned)
            scheduler.unsimulated(killing.release, owned)
            for end in list(machine.ends):
                end.hang_up()
            self._backends.end()
            others = [task for task in tasks if task is not scheduler.running]
            scheduler.unsimulated(killing.end_threads, others)
            if len(machine.pipes) > _MOST_PIPE_ENDS_LEFT:
                killing.close_pipes(machine)
            self._clock._timer_thread = None  # type: ignore[attr-defined]
            if cuts_power:
                return self._lose_power()
            self._serve_afresh()
            return ""

        self._hosts.change(words, stop)
        if death := (task := scheduler.running).death:
            task.simulated = False
            raise death.begin()

    def _lose_power(self) -> str:
        """Return the words for what the disk has lost."""
        machine, links, scheduler = self._machine, self._hosts.links, self._hosts.scheduler
        machine.has_power = False
        for link in links.all.values():
            if link.source is machine and not link.is_open:
                link.queue.clear()  # These bytes had not left the host.
            elif link.target is machine:
                for stream in streams_of(link.source):
                    stream.keep_alive()
        mounts, faults = [*self._disk.mounts().values()], self._faults
        states = storage.crash_states(self._disk, f"{self._host.seed}/crash")
        state = states[scheduler.choose(Action.FAULT, len(states))]
        self._start_up(self._host.rebooted(), (state.snapshot, mounts), faults)
        _, because, losses = state.report.in_full().partition("Because ")
        return because + losses

    def _start_up(
        self,
        host: _FakeHost,
        saved: tuple[Snapshot, list[Mount]] | None = None,
        faults: Any = None,
    ) -> None:
        self._boot(self._clock, host, {}, saved)
        self._mistakes = self._hosts.env._mistakes
        if faults:  # They are the test's, which may hold them.
            self._faults = self._backends._faults = faults
        self._first_backends = self._backends
        storage.start_journal(self._disk)
        self._serve_afresh()

    def _serve_afresh(self) -> None:
        self._backends = storage.Backends(self._first_backends, self._hosts.stores, self._machine)
        self._files = Registry(self._backends)

    def _starting(self) -> contextlib.AbstractContextManager[None]:
        scheduler = self._hosts.check_thread("Starting a thread on a host")
        self._power_on()
        return starting_on(scheduler.running, self._machine)

    def _power_on(self) -> None:
        def resume() -> None:
            self._machine.has_power = True
            for link in self._hosts.links.all.values():
                if link.target is self._machine:
                    link.send_again()

        if not self._machine.has_power:
            self._hosts.change(f"{self.name} is back", resume)

    def _served(self) -> Served:
        return self._hosts.env._served()

    def _refuse(self, *arguments: object, **options: object) -> NoReturn:
        """A host cannot do this, and raises `UnimplementedError`. Use `power_cut` or `faults`."""
        raise UnimplementedError(
            "A host has no record(), crash() or each_fault(); use its power_cut() or its faults"
        )

    record = crash = each_fault = _refuse
