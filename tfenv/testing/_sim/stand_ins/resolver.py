"""Stand-ins for the resolver, which is never asked in a block that has hosts."""

import functools
from collections.abc import Callable
from typing import Any

from tfenv.testing._sim.core import real
from tfenv.testing._sim.core.active import active

__tracebackhide__ = True


def for_socket_module() -> dict[str, Callable[..., Any]]:
    return {name: functools.partial(_look_up, name) for name in real.RESOLVER}


def _look_up(name: str, /, *args: Any, **kwargs: Any) -> Any:
    scheduler = active.scheduler  # A thread from outside the block must not ask for a host either.
    if scheduler is None or scheduler.hosts is None:
        return real.RESOLVER[name](*args, **kwargs)
    return scheduler.hosts.look_up(name, real.RESOLVER[name], *args, **kwargs)
