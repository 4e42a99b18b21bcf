"""`simulate`, which is one `set_up` and one `Run`. `explore` makes many runs in one set-up."""

from __future__ import annotations

import contextlib
import datetime
import gc
import random
import sys
from collections.abc import Iterator

from tfenv._checks import check_seed, whole_number
from tfenv.clock import NANOS_PER_SECOND, Duration, signed_nanos, to_nanos
from tfenv.env import use_env
from tfenv.errors import FailedPreconditionError, InvalidArgumentError
from tfenv.testing import _source
from tfenv.testing._fake_clock import MONOTONIC_ORIGIN_NANOS
from tfenv.testing._fake_env import FakeEnv
from tfenv.testing._seal import sealed
from tfenv.testing._sim import packages
from tfenv.testing._sim.core.active import active, current_scheduler
from tfenv.testing._sim.core.policy import Policy
from tfenv.testing._sim.core.scheduler import Scheduler
from tfenv.testing._sim.core.settings import Settings
from tfenv.testing._sim.core.virtual_time import VirtualTime
from tfenv.testing._sim.core.watchdog import Watchdog
from tfenv.testing._sim.failures import Unwind
from tfenv.testing._sim.pytest_link import earlier_tests
from tfenv.testing._sim.report import messages
from tfenv.testing._sim.search.policies import RandomPolicy
from tfenv.testing._sim.stand_ins import (
    callers,
    interrupts,
    substitutions,
    threads,
    times,
    trio_state,
)
from tfenv.testing._sim.stand_ins.clock import SimulatedClock

__tracebackhide__ = True

# Preemption is frequent enough for seeds to differ, and rare enough to keep long simulations quick.
_PREEMPT_PROBABILITY = 0.05
START = 946_684_800  # This is 2000-01-01 UTC.

# While the simulator is set up, the one entry here is the line that did it. `setdefault` is atomic.
_claim: dict[str, list[_source.Site | None]] = {}


@contextlib.contextmanager
def simulate(
    seed: int = 0,
    *,
    stuck_after: Duration = 5,
    max_steps: int = 1_000_000,
    jitter: Duration = 0,
    now: Duration | datetime.datetime = START,
    real_cloud: bool = False,
) -> Iterator[FakeEnv]:
    """Run a `with` block, and every thread started from it, on virtual time and one at a time.

    It yields a `FakeEnv` that is `Env.default()`. Time jumps when every thread waits. `seed` fixes
    the order of threads, which are preempted at one in twenty of `explore`'s "sync" points, and
    seeds `random`. `real_cloud` is as for `use_env`.

    The clock starts at `now`, a `datetime` or seconds since the Unix epoch, which is 2000-01-01
    UTC by default. With `jitter`, work takes time: between two waits, a thread or an event loop may
    be held up for that many virtual seconds in all, at switch points and where it reads the clock.

    **What is simulated.** Code that uses these needs no change:

    - `time`: `sleep`, `time`, `monotonic`, `perf_counter`, `clock_gettime`, their `_ns` forms, and
      the default time of `gmtime`, `localtime`, `strftime`, `ctime` and `asctime`.
    - `datetime`: `now`, `utcnow` and `today`, except inside a `freeze_time`.
    - `threading`, `_thread`, `queue`, `concurrent.futures`, asyncio's own event loop, and trio,
      which gets a new pool of threads and a seeded order of tasks.
    - Waits on a socket with both ends in the block, also in `select`, `poll` and `epoll`: a
      listener that was made there, a connection to it, or a `socketpair`. To keep the kernel's
      timers out of the way, `TCP_NODELAY` is set and a listener's backlog is raised.
    - `signal.alarm`, and `setitimer` with `ITIMER_REAL`. An alarm also ends a computation that has
      really taken so long.

    `os.times().elapsed` stays real. Under pytest, monotonic time goes on from one test to the next,
    until they have passed eight years in all. An event loop that outlasts a block keeps its timers.

    **Threads that never wait** look like threads at work, so time moves for them late, in small
    ticks. That is after a tenth of `max_steps` for one that polls, as with `sleep(0)`; after half
    for one that loops on a lock or on `is_set` while another awaits a deadline; and after 100,000
    readings for one that only reads the clock.

    **Real files** keep their real times on the disk, and the block's threads read those on its own
    clock. A time that the block gives to `os.utime` reads as given. Any other from before the block
    keeps its age, so a fixed date reads the same only with `now=time.time()`. Before Linux 6.13, a
    jump of the clock after a change of a file waits for a tick of the kernel's, of up to 10 ms.

    A process sees the real times, which are in the right order but close together. Bytecode and
    rsync know a file by its size and whole second. So if the block has rewritten a file at a later
    second of its clock and left both the same, the start of a process waits for the next real
    second, and moves that file and the block's newer ones there. The block reads their times and
    versions as before. This covers what Python code in the block changes by name, and not what a
    process or C code writes.

    **The outside.** The clock keeps pace with real time while a thread waits on a socket or pipe
    that leaves the block, while a process that the block started runs, and while an older thread is
    at work, sleeps in your code, or could signal an older event, queue or future that is awaited.
    The timeouts of `subprocess`, `multiprocessing` and blocking calls on outside sockets are real.

    **The ending.** However the block ends, by Ctrl-C and pytest-timeout too, its threads are
    unwound by `SystemExit`. One that keeps catching that, or is stuck in a system call, is
    abandoned and named in the error. A library's thread that waits for work, such as fsspec's loop,
    goes on in real time. An interrupt just as a `with lock:` begins or ends can leave it taken.

    **What changes meanwhile.** Classes such as locks get new methods, and one scan of the heap
    finds older references to built-in functions. The pytest plugin scans once for a row of tests.
    The state of `random` is put back afterwards. Automatic garbage collection is off, as it would
    not repeat; young objects are collected every 10,000 switch points, and `gc.collect()` works.
    A watchdog frees a stuck main thread with `SIGURG`, and uses `ITIMER_VIRTUAL` once an alarm is
    set. If the block is on another thread that is stuck in a system call, it can only print the
    error. On a free-threaded build, too, one thread runs at a time.

    Raises:
        DeadlockError: Every thread waits, and no deadline is left.
        DeadlineExceededError: A thread ran or blocked for `stuck_after` real seconds without a
            switch point, other than in a debugger; the outside owed an answer for that long; or the
            threads passed more than `max_steps` switch points.
        FailedPreconditionError: A non-daemon thread was left over, other than a pool's or a
            library's idle worker; a thread would not unwind; or another simulation is running in
            this process.
        UnimplementedError: The block runs uvloop or time-machine; a thread waits for another's
            SQLite lock; a real file's time may be from either side of a jump of the clock; or this
            interpreter lacks an internal of CPython's that the simulator patches.
        BaseException: Whatever a thread or a timer raised, if nothing caught or joined it. A note
            names the thread.
    """
    settings = checked_settings(seed, stuck_after, max_steps, jitter, now)
    policy = RandomPolicy(seed, _PREEMPT_PROBABILITY)
    with sealed(real_cloud), set_up(settings) as watchdog:
        time = VirtualTime(settings.now_nanos, MONOTONIC_ORIGIN_NANOS + earlier_tests.nanos)
        try:
            with Run(watchdog, seed, policy, settings, time) as run:
                yield run.env
        finally:
            earlier_tests.note_block(time.elapsed_seconds())


@contextlib.contextmanager
def set_up(settings: Settings) -> Iterator[Watchdog]:
    """Set up what any number of runs can share: the stand-ins, and a watchdog."""
    with _suites_run_set_aside(), _set_up(settings) as watchdog:
        yield watchdog


@contextlib.contextmanager
def _suites_run_set_aside() -> Iterator[None]:
    """Let a test have blocks of its own, though the whole suite runs in the simulator."""
    run, scheduler = active.run, current_scheduler()
    if not (scheduler and run.gives_way and scheduler.running is scheduler.root):
        yield
        return
    claim = _claim.pop("holder")
    run.pause()
    active.scheduler = active.run = None
    try:
        yield
    finally:
        _claim["holder"] = claim
        active.scheduler, active.run = scheduler, run
        run.resume()


@contextlib.contextmanager
def _set_up(settings: Settings) -> Iterator[Watchdog]:
    paths = packages.paths_of(settings.packages)
    claim = [_source.site_of(sys._getframe())]
    if (holder := _claim.setdefault("holder", claim)) is not claim:
        raise messages.nested(outer=holder[0], inner=claim[0])
    random_state = random.getstate()
    callers.exempt_coverage_lock()
    try:
        with (
            interrupts.kept_from_finalizers(),
            substitutions.installed(),
            threads.except_hook(),
            times.uuid_times_apart(),
            packages.following(paths),
            Watchdog(settings.stuck_after_seconds).watching() as watchdog,
        ):
            yield watchdog
    finally:
        random.setstate(random_state)
        _claim.clear()


class Run:
    """A `with` block on one schedule, with a fresh Env. Leaving it raises the run's failure."""

    def __init__(
        self, watchdog: Watchdog, seed: int, policy: Policy, settings: Settings, time: VirtualTime
    ) -> None:
        self.watchdog = watchdog
        self._seed = seed
        self.scheduler = Scheduler(policy, messages, settings, time)
        self.env = FakeEnv._on_clock(SimulatedClock(self.scheduler), seed=seed)
        self._default_env = use_env(self.env)
        self.is_finished = False
        self.gives_way = False  # A block that begins inside this one pauses it, and is not refused.

    def __enter__(self) -> Run:
        self._default_env.__enter__()
        random.seed(self._seed)
        self._trio_state = trio_state.set_aside(self._seed, self.scheduler)
        self.scheduler.collects_garbage = gc.isenabled()
        gc.disable()
        self.scheduler.outside.threads.note_places()
        active.scheduler, active.run = self.scheduler, self
        self.resume()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            self.finish(error)
        finally:
            self.env._take_mistakes()  # To unwind a thread drops its files.
            self._default_env.__exit__(None, None, None)

    def pause(self) -> None:
        """Let the root do real work, unwatched, while the other threads stand still."""
        self.scheduler.root.simulated = False
        self.watchdog.scheduler = None

    def resume(self) -> None:
        if not self.is_finished:
            self.scheduler.root.simulated = True
            self.watchdog.scheduler = self.scheduler

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        was_running = current_scheduler() is self.scheduler
        self.pause()
        try:
            yield
        finally:
            if was_running:
                self.scheduler.outside.threads.note_places()
                self.resume()

    def explain(self, error: BaseException | None) -> None:
        """Add to a failure what may be its cause: an outside that was not awaited, and faults."""
        if error is not None and self.scheduler.outside.given_up:
            error.add_note(messages.gave_up(self.scheduler))
        if error is not None and self.scheduler.hosts:
            self.scheduler.hosts.explain(error)

    def check_faults_fired(self) -> None:
        self.env.faults._check_fired()
        if self.scheduler.hosts:
            self.scheduler.hosts.check_faults_fired()

    def finish(self, error: BaseException | None) -> None:
        """End the threads. Raise the run's failure, unless `error`, the root's, should go on."""
        if self.is_finished:
            return
        self.is_finished = True
        scheduler = self.scheduler
        if error is not None and not isinstance(error, Unwind):
            scheduler.fail(error)
        for mistake in self.env._take_mistakes():
            scheduler.fail(mistake)
        try:
            if active.scheduler is scheduler:  # A forked child has no threads to end.
                self.watchdog.scheduler = scheduler
                scheduler.finish()
                threads.report_unjoined_failures(scheduler)
        finally:
            self.pause()
            active.scheduler = active.run = None
            if scheduler.hosts:
                scheduler.hosts.close()
            trio_state.put_back(self._trio_state, scheduler)
            if scheduler.collects_garbage:
                gc.enable()
        outcome = _outcome(scheduler, error)
        self.explain(outcome)
        if outcome is not None and outcome is not error:
            context = outcome.__context__
            try:
                raise outcome
            finally:
                outcome.__context__ = context  # Raising made an Unwind the context.


def _outcome(scheduler: Scheduler, root_error: BaseException | None) -> BaseException | None:
    """Choose what the block raises."""
    # The root may have been cleaning up after an exception of its own when it was unwound.
    own_error = root_error
    while isinstance(own_error, Unwind):
        own_error = own_error.__context__
    outcome = own_error if isinstance(own_error, KeyboardInterrupt) else scheduler.failure
    if outcome is None:
        abandoned = "\n".join(scheduler.abandoned)
        return FailedPreconditionError(abandoned) if abandoned else None
    if isinstance(root_error, Unwind) and outcome is not own_error and not outcome.__context__:
        outcome.__context__ = own_error
    for note in scheduler.abandoned:
        outcome.add_note(note)
    return outcome


def checked_settings(
    seed: int,
    stuck_after: Duration,
    max_steps: int,
    jitter: Duration,
    now: Duration | datetime.datetime,
) -> Settings:
    """Check the arguments that `simulate` and `explore` share."""
    check_seed(seed)
    if not (nanos := to_nanos(stuck_after, "stuck_after")):
        raise InvalidArgumentError(f"stuck_after must be more than 0, not {stuck_after!r}")
    max_steps = whole_number(max_steps, "max_steps", at_least=1)
    if isinstance(now, datetime.datetime):
        now = now.astimezone(datetime.UTC) - datetime.datetime.fromtimestamp(0, datetime.UTC)
    return Settings(
        max_steps,
        stuck_after_seconds=nanos / NANOS_PER_SECOND,
        now_nanos=signed_nanos(now, "now"),
        jitter_nanos=to_nanos(jitter, "jitter"),
        patience_steps=max_steps // 10,
    )
