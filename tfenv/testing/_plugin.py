"""The pytest plugin. It loads in every run, so the fakes are imported only when asked for."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Generator, Iterator
from typing import TYPE_CHECKING, Any, NoReturn

import pytest

from tfenv.errors import InvalidArgumentError
from tfenv.testing._sim.pytest_link import RunningTest

if TYPE_CHECKING:
    from tfenv.testing import FakeEnv
    from tfenv.testing._sim.simulation import Run

__tracebackhide__ = True

pytest.register_assert_rewrite("tfenv.testing._contract")

_RUN: pytest.StashKey[Run] = pytest.StashKey()
# This key is set if fixtures are part of the simulation, which must then outlast their teardown.
_ENDS_AT_TEARDOWN = pytest.StashKey[bool]()
# This is the function as it was written, before a plugin for `async def` tests has wrapped it.
_TEST_FUNCTION = pytest.StashKey[Any]()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("tfenv").addoption(
        "--tfenv-replay",
        metavar="TOKEN",
        help="run the one schedule that a failed exploration printed",
    )
    parser.addini(
        "tfenv_fsspec",
        "let other libraries reach fake_env and sim_env through fsspec's URLs",
        type="bool",
        default=False,
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "explore(runs=200, seed=0, preempt='sync'): run a test that takes sim_env under many"
        " thread schedules; the arguments are those of tfenv.testing.explore",
    )
    if (token := config.getoption("tfenv_replay")) is not None:
        from tfenv.testing._sim.search.tokens import decode

        try:
            decode(token)
        except InvalidArgumentError as error:
            raise pytest.UsageError(f"--tfenv-replay: {error}") from None


@pytest.fixture
def fake_env(request: pytest.FixtureRequest) -> Iterator[FakeEnv]:
    """A fresh `FakeEnv`, which is `Env.default()` for the length of the test.

    In a test that also has `sim_env`, the two are one, unless the test has the `explore` marker.
    """
    if _has_one_simulation(request):
        yield request.getfixturevalue("sim_env")
        return
    from tfenv import use_env
    from tfenv.testing import FakeEnv

    env = FakeEnv()
    with use_env(env, fsspec=request.config.getini("tfenv_fsspec")):
        yield env
    env.faults._warn_unfired()


@pytest.fixture
def sim_env(request: pytest.FixtureRequest) -> Iterator[FakeEnv | None]:
    """The Env of a `simulate` block that holds the test, and the fixtures that take this one."""
    if request.node.get_closest_marker("explore"):
        yield None  # Each schedule passes the test an Env of its own.
        return
    from tfenv.testing._sim.core.active import active
    from tfenv.testing._sim.simulation import simulate

    reaching = _reaching_through_fsspec(request.config)
    try:
        with simulate() as env, reaching(env):
            request.node.stash[_RUN] = active.run
            yield env
    finally:
        if _RUN in request.node.stash:
            del request.node.stash[_RUN]
    env.faults._warn_unfired()


def pytest_fixture_setup(
    fixturedef: pytest.FixtureDef[Any], request: pytest.FixtureRequest
) -> None:
    if "sim_env" in fixturedef.argnames:
        if request.node.get_closest_marker("explore"):
            _refuse(
                f"fixture {fixturedef.argname!r} takes sim_env, but the explore marker runs the"
                " test many times and a fixture only once; build what it provides inside the test"
            )
        request.node.stash[_ENDS_AT_TEARDOWN] = True
    elif "fake_env" in fixturedef.argnames and _has_one_simulation(request):
        request.node.stash[_ENDS_AT_TEARDOWN] = True


# The simulation is paused between a test's three phases, so that pytest's own work is real.


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_runtest_setup(item: pytest.Item) -> Generator[None, None, None]:
    if item.get_closest_marker("explore"):
        if not (isinstance(item, pytest.Function) and "sim_env" in item._fixtureinfo.argnames):
            _refuse("the explore marker needs a plain test function that takes the sim_env fixture")
        item.stash[_TEST_FUNCTION] = item.obj
    with _simulating(item):
        yield
    if (run := item.stash.get(_RUN, None)) and len(run.scheduler.tasks) > 1:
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
    try:
        with _simulating(item):
            yield
    finally:
        if "sim_env" in getattr(item, "fixturenames", ()):
            from tfenv.testing._sim.stand_ins.rebinding import undo_what_mocks_restored

            undo_what_mocks_restored()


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
    from tfenv.testing._sim.exploration import explore
    from tfenv.testing._sim.stand_ins.event_loop import run_strictly

    function, reaching = item.stash[_TEST_FUNCTION], _reaching_through_fsspec(item.config)

    def body(env: FakeEnv) -> object:
        with reaching(env):
            returned = function(**arguments | {"sim_env": env})
            return run_strictly(returned) if inspect.iscoroutine(returned) else returned

    if RunningTest.current:
        RunningTest.current.marked_body = body
    exploration = explore(body, *marker.args, **marker.kwargs)
    if marker.kwargs.get("max_preemptions") is not None and not exploration.exhaustive:
        message = f"the search stopped after {exploration.runs} runs, and was not exhaustive"
        item.warn(pytest.PytestWarning(message))


@contextlib.contextmanager
def _simulating(item: pytest.Item, *, finish: bool = False) -> Iterator[None]:
    """Run one phase of a test inside its simulation, if it has one."""
    if run := item.stash.get(_RUN, None):
        run.resume()
    error = None
    try:
        yield
    except BaseException as raised:
        error = raised
        raise
    finally:
        if run := item.stash.get(_RUN, None):
            # A failed run is finished now, so that pytest blames the phase in which it failed.
            if finish or run.scheduler.ending:
                run.finish(error)
            run.pause()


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
    return "sim_env" in request.fixturenames and not request.node.get_closest_marker("explore")


def _refuse(reason: str) -> NoReturn:
    pytest.fail(reason, pytrace=False)
