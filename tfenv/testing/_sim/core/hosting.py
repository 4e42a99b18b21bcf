"""What the scheduler and the stand-ins know of hosts. A block that adds none has none of these."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

from tfenv.clock import Clock


class Place(Protocol):
    """The host that a thread is on."""

    name: str
    clock: Clock
    wall_offset_nanos: int

    def own(self, thing: object) -> None:
        """Note something that a kill must release."""

    def own_pipe(self, descriptor: int) -> None: ...

    def note_real_file(self, path: str) -> None:
        """Note a file on the real disk that the running thread writes."""


class Death(Protocol):
    """How a killed thread leaves. It calls these itself."""

    def begin(self) -> BaseException:
        """Return what to raise. No handler runs from now on."""

    def finish(self) -> None: ...


class Traffic(Protocol):
    """What is on its way between hosts, and has no thread to move it."""

    def earliest_nanos(self) -> int | None: ...

    def move(self) -> None:
        """Deliver what is due."""

    def set_aside(self) -> None:
        """Stop polling the waits that only a delivery can end."""


class Hosts(Protocol):
    def look_up(self, function: str, original: Callable[..., Any], *args: Any, **more: Any) -> Any:
        """Answer in the place of a function of the resolver."""

    def check_socket(self, sock: object) -> None:
        """Fail the block if a host is about to use a socket that a kill has closed."""

    def explain(self, error: BaseException) -> None: ...

    def check_faults_fired(self) -> None: ...

    def close(self) -> None: ...
