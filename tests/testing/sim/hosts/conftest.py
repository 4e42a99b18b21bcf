"""Two hosts, and a guard against the real resolver."""

import re
from operator import itemgetter

import pytest

from tfenv.testing._sim.core import real


@pytest.fixture
def db(sim_env):
    return sim_env.add_host("db")


@pytest.fixture
def web(sim_env):
    return sim_env.add_host("web")


@pytest.fixture(autouse=True)
def no_real_resolver(monkeypatch):
    """Stop any name on its way from a stand-in to the C function that would look it up."""
    asked = []

    def guard(function, name_among, *, takes_numbers=True):
        def guarded(*arguments):
            name = name_among(arguments)
            if takes_numbers and re.fullmatch(r"[\d.]*|.*:.*", name or ""):
                return function(*arguments)
            asked.append(name)
            raise RuntimeError(f"{name!r} was on its way to the real resolver")

        return guarded

    def in_address(arguments):
        return arguments[-1][0] if isinstance(arguments[-1], tuple) else None

    for name in ("getaddrinfo", "gethostbyaddr", "gethostbyname", "gethostbyname_ex"):
        guarded = guard(real.RESOLVER[name], itemgetter(0), takes_numbers=name != "gethostbyaddr")
        monkeypatch.setitem(real.RESOLVER, name, guarded)
    for name in ("bind", "connect", "connect_ex", "sendto"):
        monkeypatch.setattr(real.Socket, name, guard(getattr(real.Socket, name), in_address))
    monkeypatch.setenv("no_proxy", "*")
    yield asked
    assert asked == []
