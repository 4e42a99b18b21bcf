"""Runs a body under one schedule, and turns a run that failed into a `ScheduleFailure`."""

import inspect
import shlex
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple, NoReturn

from tfenv._text import printable
from tfenv.errors import InvalidArgumentError
from tfenv.testing._fake_env import FakeEnv
from tfenv.testing._sim import packages, simulation
from tfenv.testing._sim.core.policy import Policy
from tfenv.testing._sim.core.scheduler import Scheduler
from tfenv.testing._sim.core.virtual_time import VirtualTime
from tfenv.testing._sim.core.watchdog import Watchdog
from tfenv.testing._sim.failures import ScheduleFailure
from tfenv.testing._sim.pytest_link import RunningTest
from tfenv.testing._sim.report.interleaving import Interleaving
from tfenv.testing._sim.search.policies import ForcedSwitch, ScriptWriter, make_policy
from tfenv.testing._sim.search.shrinking import shrink
from tfenv.testing._sim.search.tokens import Plan, Token
from tfenv.testing._sim.stand_ins import interrupts, lines, loop_errors

__tracebackhide__ = True

Body = Callable[[FakeEnv], object]

# These exceptions are about the test run, not a schedule. Names spare importing their modules.
_NOT_FAILURES = {"BdbQuit", "Exit", "SkipTest", "Skipped", "XFailed"}
# With more switches than this, a token names the policy and its seed, to fit on a command line.
_MAX_SWITCHES_IN_TOKEN = 200
_MOST_DELAYS_MERGED = 20


class Result(NamedTuple):
    error: BaseException | None
    script: ScriptWriter
    scheduler: Scheduler
    interleaving: Interleaving | None


def run(
    watchdog: Watchdog,
    body: Body,
    plan: Plan,
    policy: Policy | None = None,
    *,
    shown: Literal["", "briefly", "whole"] = "",
) -> Result:
    """`policy`, if it is given, must choose as the plan's does. `shown` writes the steps down."""
    interrupts.raise_kept()
    script = ScriptWriter(policy or make_policy(plan.spec))
    time = VirtualTime(plan.settings.now_nanos)
    block = simulation.Run(watchdog, plan.seed, script, plan.settings, time)
    scheduler = block.scheduler
    error = returned = interleaving = None
    if shown:
        interleaving = Interleaving(script.switches.__len__, is_replay=shown == "whole")
        scheduler.on_step = interleaving.on_step
    try:
        with block:
            returned = lines.call(scheduler, body, block.env)
            loop_errors.raise_first(scheduler)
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
    return Result(error, script, scheduler, interleaving)


def _is_failure(error: BaseException) -> bool:
    if any(kind.__name__ in _NOT_FAILURES for kind in type(error).__mro__):
        return False
    return not interrupts.is_interrupt(error)


def report(watchdog: Watchdog, body: Body, token: Token, first: Result, which: str) -> NoReturn:
    """Shrink a failed run, run it once more to write down its steps, and raise."""
    assert first.error is not None
    for plan in _plans_to_show(watchdog, body, token.plan, first):
        error, _, _, interleaving = run(watchdog, body, plan, shown="briefly")
        if error is not None and interleaving and _is_same(error, first.error):
            token = token._replace(plan=plan, fingerprint=interleaving.fingerprint(error))
            failure = failure_of(body, token, error, interleaving)
            failure.add_note(f"Found in {which}.")
            raise failure from error
    raise ScheduleFailure(
        f"a schedule failed with {_summary(first.error)}\n\nFound in {which}, but it did not fail"
        " again under the same schedule, so a replay will diverge. The body depends on something"
        " that the simulator does not fix: state kept between runs, the order of a set, real time"
        " or real I/O.",
        token.encode(),
    ) from first.error


def _plans_to_show(watchdog: Watchdog, body: Body, plan: Plan, first: Result) -> Iterator[Plan]:
    """Yield the shrunk plan if there is one, and then the original."""

    def still_fails(switches: list[ForcedSwitch]) -> list[ForcedSwitch] | None:
        # A candidate that runs far longer than the original has gone some other way.
        max_steps = min(plan.settings.max_steps, 2 * first.scheduler.steps + 1000)
        busy_steps = plan.settings.busy_steps or plan.settings.max_steps // 2
        settings = plan.settings._replace(max_steps=max_steps, busy_steps=busy_steps)
        candidate = Plan(plan.seed, ("script", switches), settings)
        result = run(watchdog, body, candidate)
        return result.script.switches if _is_same(result.error, first.error) else None

    if not first.scheduler.hit_limit:  # Shrinking such a run would wait out the limit each time.
        switches = shrink(first.script.switches, still_fails)
        if plan.settings.jitter_nanos and 1 < len(switches) <= _MOST_DELAYS_MERGED:
            # One delay of the whole jitter, which is choice 1, often does the work of several.
            alone = (still_fails([switch._replace(chosen=1)]) for switch in switches)
            switches = next(filter(None, alone), switches)
        if len(switches) <= _MAX_SWITCHES_IN_TOKEN:
            yield plan._replace(spec=("script", switches))
    yield plan


def _is_same(*errors: BaseException | None) -> bool:
    """Tell whether errors count as one failure, by having the same type and the same line."""
    return len({e and (type(e).__qualname__, packages.site_of_error(e)) for e in errors}) == 1


def failure_of(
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
    site = packages.site_of_error(error)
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
