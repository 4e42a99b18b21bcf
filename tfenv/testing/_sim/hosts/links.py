"""The links between machines, and the pump that moves what is on them."""

from __future__ import annotations

import collections
import random
import select
from collections.abc import Callable

from tfenv import _cancellation
from tfenv._deadlines import Deadlines
from tfenv.testing._sim.core import real
from tfenv.testing._sim.core.scheduler import Scheduler
from tfenv.testing._sim.core.steps import UNKNOWN, WRITES, Action, Wait
from tfenv.testing._sim.core.task import Task
from tfenv.testing._sim.hosts.machines import Machine

__tracebackhide__ = True

Packet = Callable[[], object]  # To call it is to deliver it.

_EPOLL = real.POLLERS[-1]
_CHANGES = select.EPOLLIN | select.EPOLLOUT | select.EPOLLRDHUP | select.EPOLLET


class Link:
    """One direction between two machines."""

    def __init__(self, links: Links, source: Machine, target: Machine) -> None:
        self._links, self.source, self.target = links, source, target
        self._random = random.Random(f"{links.seed}/latency/{source.name}/{target.name}")
        self.is_cut = False
        self.queue: collections.deque[tuple[int, Packet]] = collections.deque()

    @property
    def is_open(self) -> bool:
        return not self.is_cut and self.target.has_power

    def delay_nanos(self) -> int:
        low, high = (0, 0) if self.source is self.target else self._links.latency_nanos
        return low if low == high else low + int(self._random.random() * (high - low))

    def send(self, packet: Packet) -> None:
        """Deliver a packet after those before it, however long the link is closed."""
        due_nanos = self._links.now_nanos + self.delay_nanos()
        self.queue.append((due_nanos, packet))
        self._links.timers.add(due_nanos, self._deliver)

    def send_datagram(self, packet: Packet) -> None:
        """Deliver a packet by itself, or lose it if the link is closed at either end of its way."""
        if self.is_open:
            self._links.after(self.delay_nanos(), lambda: self.is_open and packet())

    def send_again(self) -> None:
        """Call this when the link may have opened."""
        if self.is_open:
            held, self.queue = self.queue, collections.deque()
            for _, packet in held:
                self.send(packet)
            self._links.waits.end_all_for(self)

    def await_opening(self, deadline_nanos: int | None) -> bool:
        """Block the running thread while the link is closed. Return False at the deadline."""
        scheduler, may_wait = self._links.scheduler, True

        def cancel() -> None:
            nonlocal may_wait
            may_wait = False
            self._links.waits.end_all_for(self)

        with _cancellation.ended_by(cancel):
            while may_wait and not self.is_open:
                may_wait = scheduler.wait(Wait(Action.SOCKET, self, deadline_nanos)) and may_wait
                scheduler.touch(UNKNOWN, WRITES)
        return self.is_open

    def _deliver(self) -> None:
        while self.queue and self.is_open and self.queue[0][0] <= self._links.now_nanos:
            self.queue.popleft()[1]()


class Links:
    """Implements `Traffic`. Its cost follows what moves, and not the number of hosts."""

    def __init__(self, scheduler: Scheduler, seed: str) -> None:
        self.scheduler, self.seed = scheduler, seed
        self.latency_nanos = 0, 0
        self.timers: Deadlines[Packet] = Deadlines()
        self.by_address: dict[str, Machine] = {}
        self.all: dict[tuple[Machine, Machine], Link] = {}
        self._epoll = select.epoll()
        self._handlers: dict[int, Callable[[int], None]] = {}
        self._aside: dict[object, dict[Task, Wait]] = {}  # The key is the tasks' host.
        self.waits = scheduler.carry(self)

    @property
    def now_nanos(self) -> int:
        return self.scheduler.time.monotonic_nanos

    def between(self, source: Machine, target: Machine) -> Link:
        if (source, target) not in self.all:
            self.all[source, target] = Link(self, source, target)
        return self.all[source, target]

    def after(self, nanos: int, action: Packet) -> int:
        """Return a number for `timers.cancel`."""
        return self.timers.add(self.now_nanos + nanos, action)

    def watch(self, descriptor: int, handler: Callable[[int], None]) -> None:
        _EPOLL.register(self._epoll, descriptor, _CHANGES)
        self._handlers[descriptor] = handler

    def unwatch(self, descriptor: int) -> None:
        del self._handlers[descriptor]

    def stir(self, machine: object) -> None:
        """Have the machine's waiting threads polled again, as one of its sockets has changed."""
        for task, wait in self._aside.pop(machine, {}).items():
            if task.wait is wait and wait.poll:
                self.waits.polled[task] = wait.poll

    def earliest_nanos(self) -> int | None:
        return self.timers.earliest_nanos()

    def move(self) -> None:
        self.stir(self.scheduler.running.host)  # It may have changed what another thread watches.
        has_moved = True
        while has_moved:
            changes = _EPOLL.poll(self._epoll, 0)
            for descriptor, events in changes:
                if handler := self._handlers.get(descriptor):
                    handler(events)
            has_moved = bool(changes)
            while due := self.timers.pop_due(self.now_nanos):
                due[1]()
                has_moved = True

    def set_aside(self) -> None:
        for task in tuple(self.waits.polled):
            host, wait = task.host, task.wait
            if not (isinstance(host, Machine) and wait) or wait.is_outside:
                continue
            if wait.action is Action.EVENT_LOOP and self.scheduler.outside.threads.exist:
                continue  # Only a poll shows that such a thread has woken the loop.
            if wait.action is not Action.LOCK and host.descriptors.issuperset(wait.descriptors()):
                del self.waits.polled[task]
                self._aside.setdefault(host, {})[task] = wait

    def close(self) -> None:
        self.waits.traffic = None
        self.timers.clear()
        self._epoll.close()
