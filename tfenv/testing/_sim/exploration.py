"""`explore` and `replay`: one body under many schedules, and again under one that failed."""

import inspect
import random
import shlex
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

from tfenv._checks import whole_number
from tfenv._text import printable
from tfenv.clock import Duration
from tfenv.errors import FailedPreconditionError, InvalidArgumentError
from tfenv.testing import _source
from tfenv.testing._fake_env import FakeEnv
from tfenv.testing._sim import simulation
from tfenv.testing._sim.core.scheduler import Scheduler
from tfenv.testing._sim.core.watchdog import Watchdog
from tfenv.testing._sim.failures import ScheduleFailure
from tfenv.testing._sim.pytest_link import RunningTest
from tfenv.testing._sim.report.interleaving import Interleaving
from tfenv.testing._sim.search import tokens
from tfenv.testing._sim.search.policies import ForcedSwitch, PolicySpec, ScriptWriter, make_policy
from tfenv.testing._sim.search.shrinking import shrink
from tfenv.testing._sim.search.tokens import Plan, Token
from tfenv.testing._sim.stand_ins import interrupts, lines

__tracebackhide__ = True

Body = Callable[[FakeEnv], object]

# These exceptions are about the test run, not a schedule. Names spare importing their modules.
_NOT_FAILURES = {"BdbQuit", "Exit", "SkipTest", "Skipped", "XFailed"}
# With more switches than this, a token names the policy and its seed, to fit on a command line.
_MAX_SWITCHES_IN_TOKEN = 200
# Code that sets itself up on first use takes other steps in a new process than it did here.
_REPLAY_ATTEMPTS = 3


def explore(
    body: Body,
    *,
    runs: int = 200,
    seed: int = 0,
    preempt: Literal["sync", "lines"] = "sync",
    stuck_after: Duration = 5,
    max_steps: int = 100_000,
) -> None:
    """Call `body(env)` under `runs` schedules, each as if inside a fresh `simulate`.

    With `preempt="sync"` threads switch at locks, waits, sleeps and file calls; "lines" adds
    every line of the user's code. `stuck_after` and `max_steps` are `simulate`'s, for each run.
    `body` must make its own state, since it is called many times, and more to shrink a failure.

    Raises:
        ScheduleFailure: A run failed. Passing does not prove that none can.
    """
    _check_body(body)
    runs = whole_number(runs, "runs", at_least=1)
    stuck_after_seconds, max_steps = simulation.check_options(seed, stuck_after, max_steps)
    if preempt not in ("sync", "lines"):
        raise InvalidArgumentError(f"preempt must be 'sync' or 'lines', not {preempt!r}")

    test = RunningTest.current
    own_id = test.next_exploration_id() if test else 0
    if test and test.replay_token and tokens.decode(test.replay_token).exploration_id == own_id:
        replay(body, test.replay_token)

    seeds = random.Random(f"{seed}/explore")
    most_choices = 1
    with simulation.set_up(stuck_after_seconds) as watchdog:
        for number in range(runs):
            run_seed = int(seeds.random() * 2**32)
            spec = _policy_for(number, run_seed, most_choices)
            plan = Plan(run_seed, spec, preempt == "lines", max_steps)
            result = _run(watchdog, body, plan)
            if result.error is not None:
                token = Token(plan, stuck_after_seconds, 0, own_id)
                _report(watchdog, body, token, result, f"run {number + 1} of {runs}")
            most_choices = max(most_choices, result.script.choices)


def replay(body: Body, token: str) -> None:
    """Run `body(env)` under the schedule of a `ScheduleFailure.token`, and raise that failure.

    It works in any process that has the same code and versions.

    Raises:
        ScheduleFailure: The same failure as before.
        FailedPreconditionError: The run diverged from the recorded one, or no longer fails.
        InvalidArgumentError: `token` is not a token.
    """
    _check_body(body)
    decoded = tokens.decode(token)
    with simulation.set_up(decoded.stuck_after_seconds) as watchdog:
        for _ in range(_REPLAY_ATTEMPTS):
            interleaving = Interleaving()
            result = _run(watchdog, body, decoded.plan, interleaving)
            if result.error and interleaving.fingerprint(result.error) == decoded.fingerprint:
                raise _failure(body, decoded, result.error, interleaving) from result.error
    outcome = "passed" if result.error is None else "failed in another way"
    raise FailedPreconditionError(
        f"the replay diverged from the recorded run, and {outcome}. Either the code has changed,"
        " so explore again, or it depends on something that the simulator does not fix: state"
        " kept between runs, the order of a set, real time or real I/O"
    ) from result.error


class _Result(NamedTuple):
    error: BaseException | None
    script: ScriptWriter
    scheduler: Scheduler


def _policy_for(number: int, seed: int, most_choices: int) -> PolicySpec:
    """Begin with the plain order, then take turns among random and PCT policies."""
    if number == 0:
        return "script", []
    variant = number // 2 % 3
    if number % 2:
        return "random", seed, (0.5, 0.2, 0.05)[variant]
    return "pct", seed, 1 + variant, most_choices


def _run(
    watchdog: Watchdog, body: Body, plan: Plan, interleaving: Interleaving | None = None
) -> _Result:
    interrupts.raise_kept()
    policy = ScriptWriter(make_policy(plan.spec))
    run = simulation.Run(watchdog, plan.seed, policy, plan.max_steps)
    scheduler = run.scheduler
    scheduler.on_step = interleaving.on_step if interleaving else None
    scheduler.preempts_lines = plan.preempts_lines
    error = returned = None
    try:
        with run:
            returned = lines.call(scheduler, body, run.env)
    except BaseException as raised:
        if scheduler.interrupted or not _is_failure(raised):
            raise
        error = raised
    if inspect.iscoroutine(returned) or inspect.isgenerator(returned):
        returned.close()
        raise InvalidArgumentError(
            "body is an async or generator function, so calling it runs nothing; use a plain"
            " function, which may call asyncio.run"
        )
    return _Result(error, policy, scheduler)


def _is_failure(error: BaseException) -> bool:
    if any(kind.__name__ in _NOT_FAILURES for kind in type(error).__mro__):
        return False
    return not interrupts.is_interrupt(error)


def _report(watchdog: Watchdog, body: Body, token: Token, first: _Result, which: str) -> None:
    """Shrink a failed run, run it once more to write down its steps, and raise."""
    assert first.error is not None
    for plan in _plans_to_show(watchdog, body, token.plan, first):
        interleaving = Interleaving()
        error = _run(watchdog, body, plan, interleaving).error
        if error is not None and _is_same(error, first.error):
            token = token._replace(plan=plan, fingerprint=interleaving.fingerprint(error))
            failure = _failure(body, token, error, interleaving)
            failure.add_note(f"Found in {which}.")
            raise failure from error
    raise ScheduleFailure(
        f"a schedule failed with {_summary(first.error)}\n\nFound in {which}, but it did not fail"
        " again under the same schedule, so a replay will diverge. The body depends on something"
        " that the simulator does not fix: state kept between runs, the order of a set, real time"
        " or real I/O.",
        token.encode(),
    ) from first.error


def _plans_to_show(watchdog: Watchdog, body: Body, plan: Plan, first: _Result) -> Iterator[Plan]:
    """Yield the shrunk plan if there is one, and then the original."""

    def still_fails(switches: list[ForcedSwitch]) -> list[ForcedSwitch] | None:
        # A candidate that runs far longer than the original has gone some other way.
        max_steps = min(plan.max_steps, 2 * first.scheduler.steps + 1000)
        candidate = plan._replace(spec=("script", switches), max_steps=max_steps)
        result = _run(watchdog, body, candidate)
        return result.script.switches if _is_same(result.error, first.error) else None

    if not first.scheduler.hit_limit:  # Shrinking such a run would wait out the limit each time.
        switches = shrink(first.script.switches, still_fails)
        if len(switches) <= _MAX_SWITCHES_IN_TOKEN:
            yield plan._replace(spec=("script", switches))
    yield plan


def _is_same(*errors: BaseException | None) -> bool:
    """Tell whether errors count as one failure, by having the same type and the same line."""
    return len({e and (type(e).__qualname__, _source.site_of_error(e)) for e in errors}) == 1


def _failure(
    body: Body, token: Token, error: BaseException, interleaving: Interleaving
) -> ScheduleFailure:
    parts = [f"a schedule failed with {_summary(error)}"]
    if table := interleaving.format():
        heading = "The interleaving"
        if token.plan.spec[0] == "script":
            count = len(token.plan.spec[1])
            heading += f", shrunk to {count} forced switch{'' if count == 1 else 'es'}"
        parts.append(f"{heading}:\n{table}")
    parts.append(f"To replay it:\n{_replay_commands(body, token.encode())}")
    return ScheduleFailure("\n\n".join(parts), token.encode())


def _summary(error: BaseException) -> str:
    text = "\n".join(map(printable, str(error).split("\n"))).replace("\n", "\n  ")
    site = _source.site_of_error(error)
    return f"{type(error).__name__}: {text}".removesuffix(": ") + (f"\n  at {site}" if site else "")


def _replay_commands(body: Body, token: str) -> str:
    commands = []
    if test := RunningTest.current:
        address = shlex.quote(printable(test.address()))
        commands.append(f"  pytest {address} --tfenv-replay={token}")
    if not (test and body is test.marked_body):
        name = getattr(body, "__name__", "")
        commands.append(f'  replay({name if name.isidentifier() else "body"}, "{token}")')
    return "\n".join(commands)


def _check_body(body: object) -> None:
    if not callable(body):
        raise InvalidArgumentError(f"body must be a function that takes the env, not {body!r}")
