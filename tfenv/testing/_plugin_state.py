"""What the pytest plugin knows of a test: its `tfenv` markers, and the simulation that it is in."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NoReturn

import pytest

if TYPE_CHECKING:
    from tfenv.testing._sim.simulation import Run

__tracebackhide__ = True

# This key is the config's, since a fixture of a wider scope is not told of its test.
RUN: pytest.StashKey[Run] = pytest.StashKey()


def marked(item: pytest.Item) -> dict[str, Any]:
    """Return the arguments of the `tfenv` markers. A test's own go over its class's or module's."""
    arguments: dict[str, Any] = {}
    for marker in reversed(list(item.iter_markers("tfenv"))):
        if len(marker.args) > 1:
            refuse("the tfenv marker takes only the seed by position")
        arguments |= dict(zip(["seed"], marker.args, strict=False)) | dict(marker.kwargs)
        # That argument alone is about the fake, which a test may have without the simulator.
        if marker.args or marker.kwargs.keys() != {"real_cloud"}:
            arguments["simulate"] = marker.kwargs.get("simulate", True)
    if not isinstance(arguments.get("simulate", True), bool):
        refuse(f"the tfenv marker's simulate must be True or False, not {arguments['simulate']!r}")
    return arguments


def is_exempt(item: Any) -> bool:
    """A test that takes `sim_env` itself is simulated, whatever its module says."""
    return not marked(item).get("simulate", True) and "sim_env" not in item._fixtureinfo.argnames


def refuse(reason: str) -> NoReturn:
    pytest.fail(reason, pytrace=False)
