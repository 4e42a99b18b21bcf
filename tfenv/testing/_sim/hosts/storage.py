"""A host's own disk, and its way to the stores that all hosts share."""

from __future__ import annotations

import contextlib
import copy
import errno
import functools
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, cast

from tfenv.clock import NANOS_PER_SECOND
from tfenv.errors import AbortedError, DeadlineExceededError, OpError, UnimplementedError
from tfenv.fs._interface import FileSystem
from tfenv.fs._retrier import DEFAULT_DEADLINE_SECONDS
from tfenv.testing import _endpoint_threads, _source
from tfenv.testing._crash.cuts import State
from tfenv.testing._crash.sampling import StateSampler
from tfenv.testing._disk.backends import FakeBackends
from tfenv.testing._disk.disk import Disk
from tfenv.testing._disk.faults import Fault, Faults
from tfenv.testing._disk.faulty import FaultyFileSystem
from tfenv.testing._disk.posix import PosixFileSystem
from tfenv.testing._disk.store import FakeStore, Request
from tfenv.testing._sim.core import real
from tfenv.testing._sim.core.active import current_scheduler
from tfenv.testing._sim.core.steps import UNKNOWN, WRITES
from tfenv.testing._sim.hosts.links import Link, Links
from tfenv.testing._sim.hosts.machines import Machine
from tfenv.testing._sim.hosts.names import STORES, Names

__tracebackhide__ = True

# A power cut chooses among so many states, of which the first loses nothing.
_MOST_STATES = 16
_CHANGES = ("create", "publish", "remove", "rename", "sync_dir", "sync_file", "truncate", "write")


class Stores:
    """Puts a link between each host and each store of the block's Env."""

    def __init__(self, links: Links, names: Names, backends: FakeBackends) -> None:
        self._links, self._names, self.backends = links, names, backends
        self._scheduler, self._clock = links.scheduler, backends._clock
        for scheme in STORES:
            backends.store(scheme).route = functools.partial(self.route, None, scheme)

    def _ways(self, host: object, scheme: str) -> list[Link]:
        """Return the links there and back, or none for what is not a host."""
        if not isinstance(host, Machine):
            return []
        store = self._names.stores[scheme]
        return [self._links.between(host, store), self._links.between(store, host)]

    def route(self, host: Machine | None, scheme: str, request: Request) -> Request:
        """With no `host`, it is the running thread's."""
        if _endpoint_threads.is_current():
            self.check_client(scheme, "a client that makes its requests in C")
        if current_scheduler() is not self._scheduler:
            return request
        ways = self._ways(host or self._scheduler.running.host, scheme)
        return self._there_and_back(request, *ways) if ways else request

    @contextlib.contextmanager
    def _there_and_back(self, request: Request, there: Link, back: Link) -> Iterator[Any]:
        deadline_nanos = self._links.now_nanos + DEFAULT_DEADLINE_SECONDS * NANOS_PER_SECOND
        self._cross(there, deadline_nanos)
        try:
            with request as entry:
                yield entry
        except OpError:
            self._cross(back, deadline_nanos)
            raise
        self._cross(back, deadline_nanos)

    def _cross(self, link: Link, deadline_nanos: int) -> None:
        self._scheduler.touch(UNKNOWN, WRITES)
        if nanos := link.delay_nanos():
            self._clock.sleep_nanos(nanos)
        if link.is_cut and not link.await_opening(deadline_nanos):
            raise DeadlineExceededError(
                f"No answer in {DEFAULT_DEADLINE_SECONDS} s, since the link from"
                f" {link.source.name} to {link.target.name} is cut"
            )

    # These methods are for other clients, which reach the fake's S3 endpoint by a real socket.

    def is_endpoint(self, address: Any) -> bool:
        return tuple(address) in _endpoint_threads.addresses

    def await_endpoint(self, host: Machine | None, sock: Any, address: Any = None) -> None:
        """Hold up a socket that leads to the endpoint, while its host is cut off from S3."""
        if not (cut := [link for link in self._ways(host, "s3") if link.is_cut]):
            return
        try:
            if not self.is_endpoint(address or real.Socket.getpeername(sock)):
                return
        except OSError:  # It is not connected.
            return
        if (seconds := sock.gettimeout()) == 0:
            self.check_client("s3", "a client that does not block")
        deadline_nanos = seconds and self._scheduler.time.deadline_after(seconds)
        if not all(link.await_opening(deadline_nanos) for link in cut):
            raise TimeoutError("timed out")

    def check_client(self, scheme: str, client: str) -> None:
        """Fail the block if the running thread is about to get round a partition."""
        host = self._scheduler.running.host
        if host and any(link.is_cut for link in self._ways(host, scheme)):
            error = UnimplementedError(
                f"Hosts cannot simulate a partition between {host.name!r} and {scheme!r} for"
                f" {client}; use the Env, or a client with blocking sockets, such as boto3"
            )
            self._scheduler.fail(error)
            raise error


class _Files(PosixFileSystem):
    """Knows its open files and its locks, as the kernel does a process's."""

    def __init__(self, disk: Disk) -> None:
        super().__init__(disk)
        self._handles: weakref.WeakKeyDictionary[Any, None] = weakref.WeakKeyDictionary()
        self._unlocks: dict[Callable[[], None], None] = {}
        for name in ("open_read", "open_write", "try_open_update"):
            setattr(self, name, functools.partial(self._open, getattr(self, name)))

    def _open(self, opener: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._handles[handle := opener(*args, **kwargs)] = None
        return handle

    def lock(self, path: str, *, blocking: bool) -> Callable[[], None] | None:
        if (unlock := super().lock(path, blocking=blocking)) is None:
            return None
        self._unlocks[unlock] = None
        return functools.partial(self._unlock, unlock)

    def _unlock(self, unlock: Callable[[], None]) -> None:
        if unlock in self._unlocks:
            unlock()
            self._unlocks.pop(unlock, None)

    def release(self) -> None:
        for handle in list(self._handles):
            handle.close()
        for unlock in list(self._unlocks):
            self._unlock(unlock)


class _BothFaults(Faults):  # type: ignore[misc]  # Faults is final only to users.
    """A host's request to a store meets the host's faults, and the block's."""

    def __init__(self, own: Faults, shared: Faults) -> None:
        self._lock, self._clock, self._both = shared._lock, shared._clock, (own, shared)

    @property
    def _active(self) -> tuple[Fault, ...]:  # type: ignore[override]
        return self._both[0]._active + self._both[1]._active


class Backends(FakeBackends):
    """What a host's Env is served by from one kill to the next.

    What is left of the killed program keeps the old one, through which it can change nothing.
    """

    def __init__(self, first: FakeBackends, stores: Stores, host: Machine) -> None:
        vars(self).update(vars(first), _stores={})
        self._shared, self._host, self._is_over = stores, host, False
        self._disk = copy.copy(first._disk)
        self._files = self.posix = _Files(self._disk)
        self.local = FaultyFileSystem(self.posix, self._faults, self._new_token)
        self._memory = FakeBackends(
            Disk(self._clock), self._faults, self._clock, self._new_token, {}, 0, self._sign
        )

    def open(self, scheme: str) -> FileSystem:
        return self._shared.backends.open(scheme) if scheme == "sftp" else super().open(scheme)

    def store(self, scheme: str) -> FakeStore:
        if scheme == "memory":
            return self._memory.store(scheme)
        if scheme not in self._stores:
            store = self._stores[scheme] = copy.copy(self._shared.backends.store(scheme))
            store.faults = _BothFaults(self._faults, store.faults)
            store.route = functools.partial(self._route, scheme)
        return self._stores[scheme]

    def put_object(self, *arguments: Any) -> None:
        self._shared.backends.put_object(*arguments)

    def _route(self, scheme: str, request: Request) -> Request:
        if self._is_over:
            self._refuse()
        return self._shared.route(self._host, scheme, request) if scheme in STORES else request

    def end(self) -> None:
        self._files.release()
        self._is_over = True
        vars(self._disk).update(dict.fromkeys(_CHANGES, self._refuse))

    def _refuse(self, *arguments: object, **options: object) -> NoReturn:
        raise AbortedError(
            f"The host {self._host.name!r} has been killed since this was opened", errno=errno.EBADF
        )


def start_journal(disk: Disk) -> None:
    disk.model.start_journal(lambda: _source.site_of(sys._getframe()))


def crash_states(disk: Disk, seed: str) -> list[State]:
    """End the disk's journal, and return a sample of what a power cut leaves now."""
    journal = cast(Any, disk.model.journal)
    disk.model.end_journal()
    journal.is_cut_only_at_end = True
    return list(StateSampler(journal, _MOST_STATES, seed).states())
