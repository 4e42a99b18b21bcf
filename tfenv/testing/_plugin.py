"""The pytest plugin. It loads in every run, so the fakes are imported only when asked for."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
import time
import unittest
from collections.abc import Callable, Generator, Iterator
from typing import TYPE_CHECKING, Any, NoReturn

import pytest

from tfenv.errors import InvalidArgumentError
from tfenv.testing._plugin_sealing import (
    EARLY_FAKE,
    ahead_of_the_fake,
    fenced_fixture,
    may_reach_the_cloud,
)
from tfenv.testing._plugin_state import RUN, is_exempt, marked, refuse
from tfenv.testing._sim.failures import Unwind
from tfenv.testing._sim.pytest_link import RunningTest, earlier_tests

if TYPE_CHECKING:
    from tfenv.testing import FakeEnv
    from tfenv.testing._sim.simulation import Run

__tracebackhide__ = True

pytest.register_assert_rewrite("tfenv.testing._contract")

# These two keys are the config's, since what they hold lasts for a row of simulated tests.
_TICKER = pytest.StashKey[contextlib.ExitStack]()
_STAND_INS = pytest.StashKey[contextlib.ExitStack]()
# This key is set until a test that is simulated without `sim_env` has begun its simulation.
_TO_BEGIN = pytest.StashKey[bool]()
# This key is set if fixtures are part of the simulation, which must then outlast their teardown.
_ENDS_AT_TEARDOWN = pytest.StashKey[bool]()
# A test that has failed or was skipped is not blamed for its unfired faults too.
_HAS_PASSED = pytest.StashKey[bool]()
# This is the function as it was written, before a plugin for `async def` tests has wrapped it.
_TEST_FUNCTION = pytest.StashKey[Any]()
_RUNS_MANY_TIMES = (
    "the explore marker runs the test many times and a fixture only once; build what it provides"
    " inside the test"
)


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("tfenv").addoption(
        "--tfenv-replay",
        metavar="TOKEN",
        help="run the one schedule that a failed exploration printed",
    )
    simulate_help = "run every test in the simulator"
    parser.getgroup("tfenv").addoption("--tfenv-simulate", action="store_true", help=simulate_help)
    parser.addini("tfenv_simulate", simulate_help, type="bool", default=False)
    parser.addini(
        "tfenv_fsspec",
        "let other libraries reach fake_env and sim_env through fsspec's URLs",
        type="bool",
        default=False,
    )
    real_cloud_help = "let other clients reach real cloud stores while a FakeEnv is the default Env"
    parser.addini("tfenv_real_cloud", real_cloud_help, type="bool", default=False)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "explore(runs=200, seed=0, ...): run a test under many thread schedules; the arguments"
        " are those of tfenv.testing.explore",
    )
    config.addinivalue_line(
        "markers",
        "tfenv(seed=0, ..., simulate=True): run a test in the simulator, or exempt it; the other"
        " arguments, such as real_cloud, are those of tfenv.testing.simulate",
    )
    for key in _STAND_INS, _TICKER:
        config.stash[key] = contextlib.ExitStack()
        config.add_cleanup(config.stash[key].close)
    if _simulates_all(config):
        _keep_stand_ins(config)  # Test modules then import stand-ins, wherever they keep them.
    if (token := config.getoption("tfenv_replay")) is not None:
        from tfenv.testing._sim.search.tokens import decode

        try:
            decode(token)
        except InvalidArgumentError as error:
            raise pytest.UsageError(f"--tfenv-replay: {error}") from None


@pytest.hookimpl(wrapper=True, specname="pytest_runtest_protocol")
def pytest_lift_the_seal(item: pytest.Item) -> Generator[None, object, object]:
    try:
        if not may_reach_the_cloud(item):
            return (yield)
        from tfenv.testing._seal import sealed

        with sealed(real_cloud=True):
            return (yield)
    finally:
        if seal := sys.modules.get("tfenv.testing._seal"):
            seal.undo_what_mocks_restored()


@pytest.hookimpl(wrapper=True, specname="pytest_runtest_call")
def pytest_fail_for_mistakes(item: pytest.Item) -> Generator[None, None, None]:
    """Let the test itself fail for what its fake has noticed, and not its teardown."""
    env: Any = getattr(item, "funcargs", {}).get("fake_env")
    try:
        yield
    except Exception as error:
        if hasattr(env, "_explain"):
            env._explain(error)
        elif run := item.config.stash.get(RUN, None):
            run.env._explain(error)
            run.env._take_mistakes()  # The teardown would report a refusal again.
        raise
    finally:
        mistakes = env._take_mistakes() if hasattr(env, "_take_mistakes") else []
    if mistakes:
        raise mistakes[0]
    item.stash[_HAS_PASSED] = not getattr(
        item, "_excinfo", None
    )  # unittest leaves its errors there.


@pytest.fixture
def fake_env(request: pytest.FixtureRequest) -> Iterator[FakeEnv]:
    """A fresh `FakeEnv`, which is `Env.default()` for the length of the test.

    Meanwhile, other clients of S3 reach its buckets too, and no client reaches a real store.

    The test fails if it leaves a fault that never fired. In a test that also has `sim_env`, the two
    are one, unless the test has the `explore` marker.
    """
    if _has_one_simulation(request):
        yield request.getfixturevalue("sim_env")
        return
    from tfenv import use_env
    from tfenv.testing import FakeEnv

    env = request.node.stash.get(EARLY_FAKE, None) or FakeEnv()
    with use_env(env, fsspec=request.config.getini("tfenv_fsspec")):
        yield env
    if request.node.stash.get(_HAS_PASSED, False):
        env.faults._check_fired()


@pytest.fixture
def sim_env(request: pytest.FixtureRequest) -> Iterator[FakeEnv | _NoEnv]:
    """The Env of a `simulate` block that holds the test, and the fixtures that take this one."""
    if request.node.get_closest_marker("explore"):
        yield _NoEnv(_RUNS_MANY_TIMES)  # Each schedule passes the test an Env of its own.
    elif is_exempt(request.node):
        yield _NoEnv("the test is marked with simulate=False")
    elif run := request.config.stash.get(RUN, None):
        yield run.env
    else:
        with _simulation(request.node) as run:
            yield run.env


class _NoEnv:
    """What an autouse fixture gets as `sim_env` in a test that has no single simulation."""

    def __init__(self, reason: str) -> None:
        self._reason = reason

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"a fixture cannot use sim_env.{name} here: {self._reason}")


@pytest.hookimpl(wrapper=True)
def pytest_fixture_setup(
    fixturedef: pytest.FixtureDef[Any], request: pytest.FixtureRequest
) -> Generator[None, object, object]:
    item, name = request.node, fixturedef.argname
    if fixturedef.scope != "function":
        # It outlasts the test's simulation, so its threads must be real ones.
        run = request.config.stash.get(RUN, None)
        with run.paused() if run else contextlib.nullcontext(), fenced_fixture(fixturedef, request):
            return (yield)
    _begin_if_due(item)
    if "sim_env" in fixturedef.argnames:
        is_autouse = name in request._fixturemanager._getautousenames(item)
        if item.get_closest_marker("explore") and not is_autouse:
            refuse(f"fixture {name!r} takes sim_env, but {_RUNS_MANY_TIMES}")
        item.stash[_ENDS_AT_TEARDOWN] = True
    elif ("fake_env" in fixturedef.argnames and _has_one_simulation(request)) or (
        (run := request.config.stash.get(RUN, None)) and run.gives_way
    ):
        item.stash[_ENDS_AT_TEARDOWN] = True
    try:
        with ahead_of_the_fake(item, fixturedef, request):
            return (yield)
    except BaseException as error:
        # pytest tears down a fixture that failed only if it raised an ordinary exception.
        if fixturedef.cached_result is None and RUN in request.config.stash:
            outcome = error, error.__traceback__
            fixturedef.cached_result = None, fixturedef.cache_key(request), outcome  # type: ignore[arg-type]
        raise


# The simulation is paused between a test's three phases, so that pytest's own work is real.


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_runtest_setup(item: pytest.Item) -> Generator[None, None, None]:
    earlier_tests.begin_next_test()
    has_fixture = "sim_env" in getattr(item, "fixturenames", ())
    if is_explored := bool(item.get_closest_marker("explore")):
        if not isinstance(item, pytest.Function) or isinstance(item.instance, unittest.TestCase):
            refuse("the explore marker needs a plain test function")
        item.stash[_TEST_FUNCTION] = item.obj
    item.stash[_TO_BEGIN] = _is_asked_to_simulate(item) and not (has_fixture or is_explored)
    # Putting the stand-ins in place scans the heap, so they stay from one such test to the next.
    if item.stash[_TO_BEGIN] or is_explored or (has_fixture and not is_exempt(item)):
        _keep_stand_ins(item.config)
        _keep_the_ticker(item.config)
    else:
        item.config.stash[_TICKER].close()
        if not _simulates_all(item.config):
            item.config.stash[_STAND_INS].close()
    with _simulating(item):
        yield
        _begin_if_due(item)
    if (run := item.config.stash.get(RUN, None)) and len(run.scheduler.tasks) > 1:
        item.stash[_ENDS_AT_TEARDOWN] = True


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    token = item.config.getoption("tfenv_replay")
    outer = RunningTest.current
    RunningTest.current = RunningTest(item.name, lambda: _address(item), token)
    try:
        with _simulating(item, finish=not item.stash.get(_ENDS_AT_TEARDOWN, False)):
            yield
    finally:
        RunningTest.current = outer


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_runtest_teardown(item: pytest.Item) -> Generator[None, None, None]:
    if RUN in item.config.stash and item in item.session._setupstate.stack:
        finalizers = item.session._setupstate.stack[item][0]
        finalizers[:] = [functools.partial(_finalize, each) for each in finalizers]
    with _simulating(item):
        yield


def _finalize(finalizer: Callable[[], object]) -> None:
    """pytest would drop the other finalizers at `Unwind`. The simulation's own raises the cause."""
    try:
        finalizer()
    except* Unwind:
        pass


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> Generator[None, object, object]:
    """Give pytest a plain function to call, which plugins for `async def` tests leave alone."""
    if (marker := pyfuncitem.get_closest_marker("explore")) is None:
        return (yield)
    original = pyfuncitem.obj
    pyfuncitem.obj = functools.partial(_explore, pyfuncitem, marker)
    try:
        return (yield)
    finally:
        pyfuncitem.obj = original


def _explore(item: pytest.Function, marker: pytest.Mark, /, **arguments: object) -> None:
    import asyncio

    from tfenv.testing._sim.exploration import explore

    function, reaching = item.stash[_TEST_FUNCTION], _reaching_through_fsspec(item.config)

    def body(env: FakeEnv) -> object:
        with reaching(env):
            returned = function(**arguments | ({"sim_env": env} if "sim_env" in arguments else {}))
            return asyncio.run(returned) if inspect.iscoroutine(returned) else returned

    if RunningTest.current:
        RunningTest.current.marked_body = body
    exploration = explore(body, *marker.args, **{**_arguments_of_simulate(item), **marker.kwargs})
    if marker.kwargs.get("max_preemptions") is not None and not exploration.exhaustive:
        message = f"the search stopped after {exploration.runs} runs, and was not exhaustive"
        item.warn(pytest.PytestWarning(message))


def _arguments_of_simulate(item: pytest.Item) -> dict[str, Any]:
    from tfenv.testing._sim.simulation import simulate

    arguments = {name: value for name, value in marked(item).items() if name != "simulate"}
    if arguments and (unknown := arguments.keys() - inspect.signature(simulate).parameters.keys()):
        known = ", ".join(inspect.signature(simulate).parameters)
        refuse(f"the tfenv marker has no argument {min(unknown)!r}; it takes {known} and simulate")
    return arguments


def _simulates_all(config: pytest.Config) -> bool:
    return bool(config.getoption("tfenv_simulate") or config.getini("tfenv_simulate"))


def _is_asked_to_simulate(item: pytest.Item) -> bool:
    return bool(marked(item).get("simulate", _simulates_all(item.config)))


def _keep_stand_ins(config: pytest.Config) -> None:
    from tfenv.testing._sim.stand_ins.substitutions import installed

    with config.stash[_STAND_INS].pop_all():
        config.stash[_STAND_INS].enter_context(installed())


def _keep_the_ticker(config: pytest.Config) -> None:
    from tfenv.testing._sim.core import ticker

    with config.stash[_TICKER].pop_all():
        config.stash[_TICKER].enter_context(ticker.kept())


@contextlib.contextmanager
def _simulation(item: pytest.Item, **defaults: Any) -> Iterator[Run]:
    from tfenv.testing._sim.core.active import active
    from tfenv.testing._sim.simulation import simulate

    reaching, stash = _reaching_through_fsspec(item.config), item.config.stash
    with simulate(**defaults | _arguments_of_simulate(item)) as env, reaching(env):
        run = stash[RUN] = active.run
        try:
            yield run
        finally:
            del stash[RUN]
    if item.stash.get(_HAS_PASSED, False):
        run.check_faults_fired()


def _begin_if_due(item: Any) -> None:
    """Begin after the fixtures of wider scopes and before the test's own, and end the other way."""
    if item.stash.get(_TO_BEGIN, False):
        item.stash[_TO_BEGIN] = False
        stack = contextlib.ExitStack()
        item.addfinalizer(stack.close)
        # A suite that knows nothing of the simulator shares its dates with processes and files.
        is_real = _simulates_all(item.config) and "now" not in marked(item)
        run = stack.enter_context(_simulation(item, **{"now": time.time()} if is_real else {}))
        run.gives_way = run.scheduler.time.imitates_real_time = True
        if is_real:
            run.scheduler.time.start_at_the_real_time()


@contextlib.contextmanager
def _simulating(item: pytest.Item, *, finish: bool = False) -> Iterator[None]:
    """Run one phase of a test inside its simulation, if it has one."""
    if run := item.config.stash.get(RUN, None):
        run.resume()
    error = None
    try:
        yield
    except BaseException as raised:
        error = raised
        raise
    finally:
        if run := item.config.stash.get(RUN, None):
            # A failed run is finished now, so that pytest blames the phase in which it failed.
            if finish or run.scheduler.ending:
                _finish(item, run, error)
            else:
                run.explain(error)
            run.pause()


def _finish(item: pytest.Item, run: Run, error: BaseException | None) -> None:
    # `unittest` catches what a test raises, and pytest reports that in place of anything else.
    caught = getattr(item, "_excinfo", None) or []
    try:
        run.finish(error or (caught[0].value if caught else None))
    except BaseException:
        caught.clear()
        raise
    caught[:] = [each for each in caught if not isinstance(each.value, Unwind)]


def _reaching_through_fsspec(
    config: pytest.Config,
) -> Callable[[FakeEnv], contextlib.AbstractContextManager[object]]:
    """Return what puts an Env in fsspec's registry, imported before any simulation begins."""
    if not config.getini("tfenv_fsspec"):
        return contextlib.nullcontext
    from tfenv._view import in_fsspec_registry

    return in_fsspec_registry


def _address(item: pytest.Item) -> str:
    """Return the argument that selects a test, from the directory where pytest was started."""
    path, start = item.path, item.config.invocation_params.dir
    classes = [node.name for node in item.listchain() if isinstance(node, pytest.Class)]
    shown = path.relative_to(start) if path.is_relative_to(start) else path
    return "::".join([str(shown), *classes, item.name])


def _has_one_simulation(request: pytest.FixtureRequest) -> bool:
    is_special = request.node.get_closest_marker("explore") or is_exempt(request.node)
    return "sim_env" in request.fixturenames and not is_special
