"""`explore` and `replay`: one body under many schedules, and again under one that failed."""

import datetime
import itertools
import random
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal, final

from tfenv._checks import whole_number
from tfenv.clock import Duration
from tfenv.errors import FailedPreconditionError, InvalidArgumentError
from tfenv.testing._seal import sealed
from tfenv.testing._sim import schedules, simulation
from tfenv.testing._sim.core.polling import SHORT_BUSY_STEPS, SHORT_PATIENCE_STEPS
from tfenv.testing._sim.pytest_link import RunningTest
from tfenv.testing._sim.schedules import Body
from tfenv.testing._sim.search import tokens
from tfenv.testing._sim.search.bounded import BoundedSearch
from tfenv.testing._sim.search.policies import PolicySpec
from tfenv.testing._sim.search.tokens import Plan, Token

__tracebackhide__ = True

# Code that sets itself up on first use takes other steps in a new process than it did here.
_REPLAY_ATTEMPTS = 3
# The default search switches at so many lines of a run, so that a long computation stays quick.
_SPARE_LINES = 10_000
# A race that so many runs have missed is likely to lie between two lines, among many other steps.
_FIRST_RUN_BY_LINES = 20


@final
@dataclass(frozen=True)
class Exploration:
    """What `explore` did, when no schedule failed.

    `runs` is the number of schedules that it ran, which may be fewer than it was allowed.
    `exhaustive` is True only if `max_preemptions` was given, and no schedule within it is left.
    """

    __module__ = "tfenv.testing"

    runs: int
    exhaustive: bool


def explore(
    body: Body,
    *,
    runs: int = 200,
    seed: int = 0,
    preempt: Literal["sync", "lines", "opcodes"] | None = None,
    stuck_after: Duration = 5,
    max_steps: int = 100_000,
    packages: Iterable[str] = (),
    jitter: Duration = 0,
    max_preemptions: int | None = None,
    now: Duration | datetime.datetime = simulation.START,
    real_cloud: bool = False,
) -> Exploration:
    """Call `body(env)` under up to `runs` schedules, each as if inside a fresh `simulate`.

    `body` must make its own state, since it is called many times, and more to shrink a failure.
    `stuck_after`, `max_steps`, `jitter`, `now` and `real_cloud` are `simulate`'s. A fault that
    never fires is no failure here, since that may depend on the schedule.

    **Switch points.** With `preempt="sync"` threads switch at locks, waits, sleeps, sockets and
    file calls. "lines" adds every line of the user's code, and "opcodes" each use of shared data
    inside a line. By default half the runs take "sync", and half take "lines" for the first 10,000
    lines that run beside another thread. With `max_preemptions` the default is "lines". Runs that
    switch at lines take over the trace function, so coverage does not count them. No thread is
    preempted in an import or at a lock in `logging`, so a log line changes no "sync" schedule.

    `packages` are import names, also of the standard library, that count as the user's code. An
    unknown one is an error. With "sync" they change only which line a failure is blamed on.

    **The schedules** are a sample that `seed` fixes. The first never preempts. The others are
    random, or use probabilistic concurrency testing (PCT), which holds one thread back for long.
    After 20 runs, some hold threads back only at the user's lines. Of timeouts, events and an event
    loop's timers that are due together, any may come first, though `call_soon` keeps its order. So
    that a schedule repeats, other threads stand still during a request that leaves the simulation,
    for half a second at most and not past a deadline.

    **With `max_preemptions`** they are all those with at most that many forced switches, fewest
    first. A preemption counts as one, and so does a delay under `jitter` or a change in the order
    of a loop's timers. Choosing the next thread is free when one waits or ends, and at its first
    three yields. A schedule that only reorders statements that surely share nothing is skipped,
    except across library code that cannot be read, under `jitter`, or where a thread spins. If a
    run takes other steps than before, as when code sets itself up on first use, the search
    restarts. After three restarts it goes on, but is no longer exhaustive.

    Under the pytest marker, an autouse fixture may take `sim_env`, but cannot use it.

    Raises:
        ScheduleFailure: A run failed, or asyncio would have logged the exception of a callback or
            of a task that nobody awaited.
    """
    _check_body(body)
    runs = whole_number(runs, "runs", at_least=1)
    if preempt not in (None, "sync", "lines", "opcodes"):
        raise InvalidArgumentError(f"preempt must be 'sync', 'lines' or 'opcodes', not {preempt!r}")
    is_one_name = isinstance(packages, str) or not isinstance(packages, Iterable)
    names: list[Any] = [packages] if is_one_name else list(packages)
    settings = simulation.checked_settings(seed, stuck_after, max_steps, jitter, now)
    is_mixed = preempt is None and max_preemptions is None
    settings = settings._replace(preempt=preempt or "lines", packages=names, is_exploration=True)
    search = None
    if max_preemptions is not None:
        search = BoundedSearch(whole_number(max_preemptions, "max_preemptions", at_least=0))

    test = RunningTest.current
    own_id = test.next_exploration_id() if test else 0
    if test and test.replay_token and tokens.decode(test.replay_token).exploration_id == own_id:
        with sealed(real_cloud):
            replay(body, test.replay_token)

    seeds = random.Random(f"{seed}/explore")
    done = 0
    most_choices: dict[str, int] = {}  # The key is a value of `preempt`.
    with sealed(real_cloud), simulation.set_up(settings) as watchdog:
        for trial in search or itertools.repeat(None):
            if done == runs:
                return Exploration(done, exhaustive=False)
            if is_mixed:
                # Pairs of runs take turns, so that each kind meets every policy.
                kind, spare_lines = ("lines", _SPARE_LINES) if done // 2 % 2 else ("sync", None)
                settings = settings._replace(preempt=kind, spare_lines=spare_lines)
            length = most_choices.get(settings.preempt, 1)
            if trial:
                plan = Plan(seed, ("script", trial.script), settings)
            else:
                run_seed = int(seeds.random() * 2**32)
                plan = Plan(
                    run_seed, _policy_for(done, run_seed, length, settings.preempt), settings
                )
            result = schedules.run(watchdog, body, plan, trial)
            done += 1
            if result.error is not None:
                token = Token(plan, 0, own_id)
                schedules.report(watchdog, body, token, result, f"run {done} of {runs}")
            most_choices[settings.preempt] = max(length, result.script.choices)
            if result.scheduler.polling.was_busy and settings.busy_steps is None:
                settings = settings._replace(busy_steps=min(SHORT_BUSY_STEPS, max_steps // 2))
                most_choices.clear()
            if (
                result.scheduler.polling.lost_patience
                and settings.patience_steps > SHORT_PATIENCE_STEPS
            ):
                # The body has shown that it polls, so the later runs need not wait to learn that.
                settings = settings._replace(patience_steps=SHORT_PATIENCE_STEPS)
                most_choices.clear()
    return Exploration(done, exhaustive=search is not None and search.kept_its_way)


def replay(body: Body, token: str) -> None:
    """Run `body(env)` under the schedule of a `ScheduleFailure.token`, and raise that failure.

    It works in any process that has the same code and versions. It tries three times, since code
    that sets itself up on first use takes extra steps in a new process.

    Raises:
        ScheduleFailure: The same failure as before.
        FailedPreconditionError: The run diverged from the recorded one, or no longer fails.
        InvalidArgumentError: `token` is not a token.
    """
    _check_body(body)
    decoded = tokens.decode(token)
    with sealed(), simulation.set_up(decoded.plan.settings) as watchdog:
        for _attempt in range(_REPLAY_ATTEMPTS):
            error, _, _, steps = schedules.run(watchdog, body, decoded.plan, shown="whole")
            if error and steps and steps.fingerprint(error) == decoded.fingerprint:
                raise schedules.failure_of(body, decoded, error, steps) from error
    outcome = "passed" if error is None else "failed in another way"
    raise FailedPreconditionError(
        f"the replay diverged from the recorded run, and {outcome}. Either the code has changed,"
        " so explore again, or it depends on something that the simulator does not fix: state"
        " kept between runs, real time, real I/O, or the order of a set (for strings, set"
        " PYTHONHASHSEED)"
    ) from error


def _policy_for(number: int, seed: int, most_choices: int, preempt: str) -> PolicySpec:
    """Begin with the plain order, then take turns among the other policies."""
    if number == 0:
        return "script", []
    variant = number // 2 % 3
    if number % 2 and variant and preempt != "sync" and number >= _FIRST_RUN_BY_LINES:
        return "line", seed, (0.3, 0.15)[variant - 1], most_choices
    if number % 2:
        return "random", seed, (0.5, 0.2, 0.05)[variant]
    return "pct", seed, 1 + variant, most_choices


def _check_body(body: object) -> None:
    if not callable(body):
        raise InvalidArgumentError(f"body must be a function that takes the env, not {body!r}")
