"""What a policy learns about the objects that threads touch."""

import asyncio
import collections
import contextlib
import itertools
import queue
import threading
import time
from concurrent.futures import Future

import pytest

from tests.testing.sim.races import run_all
from tfenv.testing._sim import simulation
from tfenv.testing._sim.core.steps import UNKNOWN, Action
from tfenv.testing._sim.search.policies import RandomPolicy, ScriptWriter
from tfenv.testing._sim.stand_ins import lines, locks

Touch = collections.namedtuple("Touch", "target writes file")


class Listener(RandomPolicy):
    """Keeps every touch, and the step of every thread that it was asked to choose among."""

    def __init__(self, seed=0):
        super().__init__(seed, 0.5)
        self.touches, self.offered = [], []

    def on_touch(self, task, *touch):
        self.touches.append((task.number, Touch(*touch)))

    def preempt(self, task, others):
        self.offered += [each.step for each in (task, *others)]
        return super().preempt(task, others)

    def pick(self, task, candidates):
        self.offered += [each.step for each in candidates]
        return super().pick(task, candidates)

    def writes_to(self, target):
        return [touch.writes for _, touch in self.touches if touch.target is target]


def runs(body, count=1, preempts_lines=False):
    """Return the listener and the body's result, for each of `count` schedules."""
    results = []
    with simulation.set_up(60) as watchdog:
        for seed in range(count):
            listener = Listener(seed)
            with simulation.Run(watchdog, 0, ScriptWriter(listener), 10_000) as run:
                run.scheduler.preempts_lines = preempts_lines
                results.append((listener, lines.call(run.scheduler, body, run.env)))
    return results


def order_can_matter(first, second):
    if UNKNOWN in (first.target, second.target):
        return True
    return (
        first.target is second.target is not None
        and (first.writes or second.writes)
        and (None in (first.file, second.file) or first.file is second.file)
    )


def orders_that_matter(listener):
    counts = collections.defaultdict(itertools.count)
    touches = [(thread, next(counts[thread]), step) for thread, step in listener.touches]
    return frozenset(
        (first[:2], second[:2])
        for first, second in itertools.combinations(touches, 2)
        if first[0] != second[0] and order_can_matter(first[2], second[2])
    )


def test_a_lock_and_a_queue_are_named_with_whether_they_are_written():
    lock, items = threading.Lock(), queue.SimpleQueue()

    def body(env):
        with lock:
            items.put(1)
        items.empty()

    [(listener, _)] = runs(body)
    assert set(listener.writes_to(lock)) == {True}
    assert (listener.writes_to(items)[0], listener.writes_to(items)[-1]) == (True, False)


def test_a_policy_sees_the_step_of_each_thread_that_it_may_choose():
    mine, yours = threading.Lock(), threading.Lock()

    def take(lock):
        with lock:
            time.sleep(1)

    results = runs(lambda env: run_all(a=lambda: take(mine), b=lambda: take(yours)), 20)
    offered = {(step.action, step.target) for each, _ in results for step in each.offered}
    assert {(Action.ACQUIRE, mine), (Action.RELEASE, yours), (Action.SLEEP, None)} <= offered


def test_a_line_of_the_users_may_touch_anything():
    lock = threading.RLock()

    def body(env):
        run_all(a=lambda: (lock.acquire(), lock.release()), b=lambda: None)

    [(by_sync, _)], [(by_lines, _)] = runs(body), runs(body, preempts_lines=True)
    assert not by_sync.writes_to(UNKNOWN)
    assert {step.target for step in by_lines.offered if step.action is Action.LINE} == {UNKNOWN}
    pairs = itertools.pairwise(touch.target for _, touch in by_lines.touches)
    assert {then for first, then in pairs if first is lock} == {UNKNOWN}  # The line goes on.


def an_event(env):
    event = threading.Event()
    return event.set, event.is_set


def a_try_of_a_lock(env):
    lock = threading.Lock()
    lock.acquire()
    return lock.release, lambda: lock.acquire(blocking=False)


def a_look_at_a_lock(env):
    lock = threading.Lock()
    return lock.acquire, lock.locked


def the_size_of_a_queue(env):
    items = queue.SimpleQueue()
    return lambda: items.put(1), items.qsize


def a_wait_that_times_out(env):
    event = threading.Event()
    return lambda: (time.sleep(1), event.set()), lambda: event.wait(1)


def the_release_inside_a_wait(env):
    lock = threading.Lock()
    lock.acquire()
    return lambda: threading.Condition(lock).wait(1), lock.locked


def the_end_of_a_thread(env):
    thread = threading.Thread(target=time.sleep, args=[1])
    thread.start()
    return int, lambda: (time.sleep(1), thread.is_alive())


def the_numbers_of_futures(env):
    return Future, lambda: hash(Future())


def a_step_of_the_wall_clock(env):
    return lambda: env.step_wall_clock(5), time.time


def a_file_by_another_name(env):
    env.write_file("/tmp/old", b"")
    return lambda: env.rename_file("/tmp/old", "/tmp/new"), lambda: env.file_exists("/tmp/./new")


def a_file_that_is_open(env):
    env.write_file("/tmp/file", b"a")
    reader = env.open("/tmp/file", "rb")

    def append():
        with env.open("/tmp/file", "ab") as writer:
            writer.write(b"b")

    return append, reader.read


def the_room_on_a_mount(env):
    env.mount("/small", capacity=1)
    mine, yours = env.new_writable_file("/small/mine"), env.new_writable_file("/small/yours")

    def fill(writer):
        with contextlib.suppress(OSError), writer:
            writer.append(b"x")
            writer.flush()
            return True

    return lambda: fill(mine), lambda: fill(yours)


def a_shared_reader(env):
    env.write_file("/tmp/file", b"abc")
    reader = env.open("/tmp/file", "rb")
    reader.peek()
    return lambda: reader.read(1), lambda: reader.read(1)


def a_call_into_an_event_loop(env):
    loop, calls = asyncio.new_event_loop(), []

    def call():
        with contextlib.suppress(RuntimeError):  # The loop may be closed already.
            loop.call_soon_threadsafe(calls.append, 1)

    def turn():
        with contextlib.closing(loop):
            loop.stop()
            loop.run_forever()
        return len(calls)

    return call, turn


@pytest.mark.parametrize(
    "race",
    [
        an_event,
        a_try_of_a_lock,
        a_look_at_a_lock,
        the_size_of_a_queue,
        a_wait_that_times_out,
        the_release_inside_a_wait,
        the_end_of_a_thread,
        the_numbers_of_futures,
        a_step_of_the_wall_clock,
        a_file_by_another_name,
        a_file_that_is_open,
        the_room_on_a_mount,
        a_shared_reader,
        a_call_into_an_event_loop,
    ],
)
def test_schedules_that_only_reorder_independent_steps_have_one_outcome(race):
    def body(env):
        (change, look), seen = race(env), []
        run_all(changer=change, looker=lambda: seen.append(look()))
        return seen[0]

    outcomes = collections.defaultdict(set)
    for listener, outcome in runs(body, 150):
        outcomes[orders_that_matter(listener)].add(outcome)
    assert len(set.union(*outcomes.values())) > 1
    assert all(len(each) == 1 for each in outcomes.values())


class DiskLock:
    def __init__(self):
        self.mutex = threading.RLock()


@pytest.mark.parametrize(
    ("first", "second", "independent"),
    [
        (("a", True), ("b", True), True),
        (("a", False), ("a", False), True),
        ((None, False), ("a", False), True),
        (("a", True), ("a", False), False),
        ((None, False), ("a", True), False),
        (None, ("a", False), False),
    ],
)
def test_a_hold_of_a_disks_lock_touches_what_was_declared(first, second, independent):
    disk = DiskLock()

    def hold(use):
        if use:
            locks.declare_use(disk, use[0], writes=use[1])
        with disk.mutex:
            pass
        time.sleep(1)
        with disk.mutex:
            pass

    for listener, _ in runs(lambda env: run_all(a=lambda: hold(first), b=lambda: hold(second)), 5):
        by_thread = [
            [step for thread, step in listener.touches if thread == n and step.target is disk.mutex]
            for n in (1, 2)
        ]
        declared = itertools.product(*(steps[: len(steps) // 2] for steps in by_thread))
        assert {order_can_matter(*pair) for pair in declared} == {not independent}
        assert {(steps[-1].file, steps[-1].writes) for steps in by_thread} == {(None, True)}


def test_a_declaration_inside_a_hold_adds_to_that_hold_alone():
    disk = DiskLock()

    def body(env):
        with locks.declare_use(disk, "a", writes=False).mutex:
            locks.declare_use(disk, "b", writes=True)
        with disk.mutex:
            pass

    [(listener, _)] = runs(body)
    uses = [use for use, _ in itertools.groupby(touch[1:] for _, touch in listener.touches)]
    assert uses == [(False, "a"), (True, "b"), (False, "a"), (True, None)]


def test_a_write_and_a_read_name_their_file():
    def body(env):
        for name in ("/tmp/a", "/tmp/b"):
            with env.open(name, "wb") as writer:
                writer.write(b"x")
        with env.open("/tmp/b", "rb") as reader:
            reader.read(1)

    [(listener, _)] = runs(body)
    uses = list(dict.fromkeys(touch[1:] for _, touch in listener.touches if touch.file))
    assert [writes for writes, _ in uses] == [True, True, False]
    assert uses[0][1] is not uses[1][1] is uses[2][1]


def test_threads_with_separate_locks_are_independent():
    def take():
        with threading.Lock(), threading.RLock():
            time.sleep(0)

    results = runs(lambda env: run_all(a=take, b=take, c=take), 30)
    assert len({tuple(thread for thread, _ in each.touches) for each, _ in results}) > 20
    for listener, _ in results:
        assert all(0 in (first[0], then[0]) for first, then in orders_that_matter(listener))
