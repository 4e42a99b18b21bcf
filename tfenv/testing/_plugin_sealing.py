"""Keeps a test's other fixtures from real stores, for the pytest plugin."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import pytest

from tfenv.testing._plugin_state import RUN, is_exempt

if TYPE_CHECKING:
    from tfenv.testing import FakeEnv

__tracebackhide__ = True

_PLUGIN = "tfenv.testing._plugin"
# This key is set once a test is sealed ahead of its fake's fixture. `fake_env` takes up the value.
EARLY_FAKE: pytest.StashKey[FakeEnv | None] = pytest.StashKey()


@contextlib.contextmanager
def fenced_fixture(
    fixturedef: pytest.FixtureDef[Any], request: pytest.FixtureRequest
) -> Iterator[None]:
    """Keep a fixture of a wider scope from real stores, if only sealed tests use it."""
    users = (i for i in request.session.items if fixturedef in _fixtures(i, fixturedef.argname))
    if not (_is_sealed(request._pyfuncitem) and all(map(_is_sealed, users))):
        yield
        return
    from tfenv.testing._seal import fenced

    # Finalizers run in reverse, so these two enclose the fixture's own.
    teardown = contextlib.ExitStack()
    fixturedef.addfinalizer(teardown.close)
    try:
        with fenced():
            yield
    finally:
        fixturedef.addfinalizer(lambda: teardown.enter_context(fenced()))


@contextlib.contextmanager
def ahead_of_the_fake(
    item: Any, fixturedef: pytest.FixtureDef[Any], request: pytest.FixtureRequest
) -> Iterator[None]:
    """Seal a fixture that pytest runs before the fake's, since it may fill or empty a bucket."""
    if fixturedef.func.__module__ == _PLUGIN or not _has_a_fake_to_come(item):
        yield
        return
    from tfenv.testing import FakeEnv, _seal

    if EARLY_FAKE not in item.stash:
        stack = contextlib.ExitStack()
        item.addfinalizer(stack.close)
        # A simulation's fake does not exist yet, so until then each request is refused.
        env = item.stash[EARLY_FAKE] = None if "sim_env" in request.fixturenames else FakeEnv()
        stack.callback(item.stash.__delitem__, EARLY_FAKE)
        stack.enter_context(_seal.serving(env, env._served()) if env else _seal.sealed())
    try:
        yield
    finally:
        _seal.steer_again()


def _fixtures(item: Any, name: str) -> Sequence[pytest.FixtureDef[Any]]:
    """Return a test's fixtures of this name, each before those that override it."""
    known = getattr(getattr(item, "_fixtureinfo", None), "name2fixturedefs", {})
    return known.get(name) or ()


def _fakes(item: Any) -> Iterator[pytest.FixtureDef[Any]]:
    """A suite's own fixture may have the name of one of ours, and then need not be a fake."""
    for name in "fake_env", "sim_env":
        if found := _fixtures(item, name):
            first, *overrides = found
            is_ours = first.func.__module__ == _PLUGIN
            is_passed_on = all(name in each.argnames for each in overrides)
            if is_ours and is_passed_on and (name == "fake_env" or not is_exempt(item)):
                yield first


def _has_a_fake_to_come(item: Any) -> bool:
    return RUN not in item.config.stash and any(f.cached_result is None for f in _fakes(item))


def _is_sealed(item: pytest.Item) -> bool:
    return any(_fakes(item)) and not may_reach_the_cloud(item)


def may_reach_the_cloud(item: pytest.Item) -> bool:
    marked = (
        m.kwargs["real_cloud"] for m in item.iter_markers("tfenv") if "real_cloud" in m.kwargs
    )
    return next(marked, item.config.getini("tfenv_real_cloud")) is True
