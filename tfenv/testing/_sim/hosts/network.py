"""`Network`, by which a test cuts, slows and heals the links."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import final

from tfenv.clock import NANOS_PER_SECOND, Duration, to_nanos
from tfenv.env import Env
from tfenv.errors import InvalidArgumentError
from tfenv.testing._sim.hosts.links import Links
from tfenv.testing._sim.hosts.machines import Machine
from tfenv.testing._sim.hosts.names import Names
from tfenv.testing._sim.hosts.streams import State, Stream

__tracebackhide__ = True

Side = str | Env | Iterable[str | Env]
# This makes a change as one step of the simulation, under these words.
Change = Callable[[str, Callable[[], object]], None]


@final
class Network:
    """The links of a simulation, as its Env's `network`.

    A host is given by its name or its Env. An unknown one is an `InvalidArgumentError`, and any
    call from outside the simulation a `FailedPreconditionError`.

    A silent connection lasts until the program's own timeout, `SO_KEEPALIVE` or `TCP_USER_TIMEOUT`
    ends it. A writer blocks before 1 MiB is unread. There is no limit on bandwidth or on a backlog,
    and no `TIME_WAIT`.
    """

    __module__ = "tfenv.testing"

    def __init__(self, links: Links, names: Names, change: Change) -> None:
        self._links, self._names, self._change = links, names, change

    def partition(self, these: Side, those: Side, *, one_way: bool = False) -> None:
        """Cut the links between two groups of hosts, or with `one_way` those from first to second.

        TCP bytes are held until `heal`, a connect fails after at most 127 seconds, and datagrams
        are lost. Links that were cut before stay cut.

        "s3", "gs" and "az" name the stores. A request through the Env waits for the healing, and
        raises `DeadlineExceededError` after 60 seconds. If only the way back is cut, it takes
        effect and its reply is lost. boto3 meets its own timeout, and has no latency. On a host
        that is cut off from "s3", s3fs and any client that is asynchronous or in C fail the block
        with `UnimplementedError`.
        """
        first, second = self._machines(these), self._machines(those)
        if both := [machine.name for machine in first if machine in second]:
            raise InvalidArgumentError(f"{both[0]!r} cannot be on both sides of a partition")

        def cut() -> None:
            for source in first:
                for target in second:
                    self._links.between(source, target).is_cut = True
                    self._links.between(target, source).is_cut |= not one_way
            for machine in first + second:
                for stream in streams_of(machine):
                    stream.keep_alive()

        sides = [", ".join(machine.name for machine in side) for side in (first, second)]
        words = "partition from {} to {}" if one_way else "partition between {} and {}"
        self._change(words.format(*sides), cut)

    def heal(self) -> None:
        """End every partition. The bytes that were held then arrive, in order."""

        def mend() -> None:
            for link in self._links.all.values():
                if link.is_cut:
                    link.is_cut = False
                    link.send_again()

        self._change("the network heals", mend)

    def set_latency(self, low: Duration, high: Duration | None = None) -> None:
        """Delay all that is sent from now on by `low` seconds, or by a seeded time up to `high`.

        That is for each direction, between any two machines. Only datagrams overtake each other.
        A negative time is an `InvalidArgumentError`.
        """
        nanos = to_nanos(low, "latency"), to_nanos(low if high is None else high, "latency")
        if nanos[1] < nanos[0]:
            raise InvalidArgumentError(f"high must be at least low, but {high!r} is below {low!r}")
        span = " to ".join(f"{each / NANOS_PER_SECOND:g}" for each in dict.fromkeys(nanos))
        self._change(f"latency of {span} s", lambda: setattr(self._links, "latency_nanos", nanos))

    def reset(self, a: str | Env, b: str | Env) -> None:
        """Reset both ends of each TCP connection between two hosts, at once. New ones work."""
        pair = self._machine(a), self._machine(b)
        if stores := [machine.name for machine in pair if not machine.address]:
            raise InvalidArgumentError(
                f"{stores[0]!r} is a store, which has no connections; use"
                " faults.add(..., error=errno.ECONNRESET)"
            )

        def reset() -> None:
            for machine, other in (pair, pair[::-1]):
                for stream in streams_of(machine):
                    if stream.link.target is other:
                        stream.reset()

        self._change(f"reset between {pair[0].name} and {pair[1].name}", reset)

    def _machines(self, side: Side) -> list[Machine]:
        is_one = isinstance(side, str) or not isinstance(side, Iterable)
        machines = [self._machine(each) for each in ([side] if is_one else side)]  # type: ignore[union-attr]
        if not machines:
            raise InvalidArgumentError("Each side of a partition needs a host or a store")
        return machines

    def _machine(self, host: object) -> Machine:
        name = getattr(host, "name", None) if isinstance(host, Env) else host
        known = self._names.hosts | self._names.stores
        if not (isinstance(name, str) and name in known):
            raise InvalidArgumentError(f"Unknown host: {self._names.no_such_host(name or host)}")
        return known[name]


def streams_of(machine: Machine) -> list[Stream]:
    return [end for end in machine.ends if isinstance(end, Stream) and end.state is State.OPEN]
