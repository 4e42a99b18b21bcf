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

    It yields a `FakeEnv` that is `Env.default()`. Code that uses `time`, `datetime`, `threading`,
    `queue`, `concurrent.futures`, `asyncio` or sockets between its own threads needs no change.
    Time jumps when every thread waits. `seed` fixes the order of threads, and seeds `random`.
    `real_cloud` is as for `use_env`.

    The clock starts at `now`, a `datetime` or seconds since the Unix epoch, which is 2000-01-01
    UTC by default. With `jitter`, work takes time: between two waits, a thread or an event loop may
    be held up for that many virtual seconds in all. Nothing happens early.

    While something outside the block may end a wait, such as an older thread or server or a
    process, the clock keeps pace with real time. Under pytest, monotonic time goes on from one
    test to the next, and begins afresh only once the tests have passed eight years in all.

    However the block ends, its threads are unwound and the standard library is put back.

    Raises:
        DeadlockError: Every thread waits, and no deadline is left.
        DeadlineExceededError: A thread ran or blocked for `stuck_after` real seconds without a
            switch point, the outside owed an answer for that long, or the threads passed more than
            `max_steps` switch points.
        FailedPreconditionError: A non-daemon thread was left over, a thread would not unwind,
            or another simulation is running in this process.
        UnimplementedError: This interpreter lacks an internal that the simulator patches.
        BaseException: Whatever a thread or a timer raised and did not catch.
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
            Watchdog(settings.stuck_after_seconds) as watchdog,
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
        self._watchdog = watchdog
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
        self._watchdog.scheduler = None

    def resume(self) -> None:
        if not self.is_finished:
            self.scheduler.root.simulated = True
            self._watchdog.scheduler = self.scheduler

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
                self._watchdog.scheduler = scheduler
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
