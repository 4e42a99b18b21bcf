"""`max_preemptions`, against a plain enumeration that skips nothing."""

import functools
import itertools
import linecache
import random
import threading
import time

import pytest

from tests.testing.sim import races
from tests.testing.sim.failures import failure_of
from tfenv.testing import Exploration, explore
from tfenv.testing._sim import schedules, simulation
from tfenv.testing._sim.core.policy import Policy
from tfenv.testing._sim.search.tokens import Plan

pytestmark = pytest.mark.slow


class Odometer(Policy):
    """Makes the choices that it is given, and then the first of each."""

    def __init__(self, choices, preemptions):
        self.choices, self.preemptions, self.counts = choices, preemptions, []

    def next_of(self, count):
        self.counts.append(count)
        if len(self.choices) < len(self.counts):
            self.choices.append(0)
        return self.choices[len(self.counts) - 1]

    def preempt(self, task, others):
        if self.preemptions and (choice := self.next_of(len(others) + 1)):
            self.preemptions -= 1
            return choice - 1
        return None

    def pick(self, task, candidates):
        return self.next_of(len(candidates))

    def choose(self, task, what, count):
        raise AssertionError("these programs have no jitter and no event loop")


def enumerate_plainly(body, preemptions, preempt="sync"):
    """Run every schedule, and return how many there are."""
    settings = simulation.checked_settings(0, 5, 100_000, 0, 0)
    plan = Plan(0, ("script", []), settings._replace(preempt=preempt, is_exploration=True))
    choices, runs = [], 0
    with simulation.set_up(settings) as watchdog:
        while True:
            runs += 1
            policy = Odometer(choices, preemptions)
            assert schedules.run(watchdog, body, plan, policy).error is None
            while choices and choices[-1] + 1 == policy.counts[len(choices) - 1]:
                choices.pop()
            if not choices:
                return runs
            choices[-1] += 1


# `{i}` is a small number, and `{me}` is the thread's own. `seen` is its own list.
STATEMENTS = [
    "with locks[{me}]:\n    own[{me}] += 1",
    "with locks[{me}]:\n    pass",
    "with locks[{me}]:\n    log.append({me})",
    "with locks[{i}]:\n    seen.append(own[{i}])",
    "with locks[0]:\n    box.value = box.value * 2 + {me}",
    "own[{i}] = own[{me}] + 1",
    "seen.append(len(log))",
    "seen.append(sum(own))",
    "seen.append(own == [0, 0, 0])",
    "for each in own:\n    seen.append(each)",
    "table[{me}] = len(table)",
    "table[{i}] = {me}",
    "seen.append({i} in table)",
    "seen.append(table.get({i}))",
    "cell = cell * 3 + {me}",
    "seen.append(cell)",
    "GLOBAL = GLOBAL * 3 + {me}",
    "seen.append(globals()['GLOBAL'])",
    "box.value += 1",
    "seen.append(box.doubled)",
    "box.add({me})",
    "attributes['value'] = {me}",
    "Box.shared = {me}",
    "seen.append(box.shared)",
    "box.items = []",
    "box.items.append(locked({me}))",
    "alias = own\nalias[-1] += 1",
    "log += [{me}]",
    "seen.extend(each for each in log)",
    "event.set()",
    "seen.append(event.is_set())",
    "seen.append(event.wait(1))",
    "time.sleep(1)",
    "seen.append(time.monotonic())",
    "jobs.put({me})",
    "seen.append(jobs.qsize())",
    "seen.append(locks[{i}].locked())",
    "if locks[{i}].acquire(timeout=1):\n    log.append({me})\n    locks[{i}].release()",
    "seen.append(threads[{i}].is_alive())",
    "seen.append(random.random())",
]
PROGRAM = """
import queue, random, threading, time

class Box:
    def __init__(self):
        self.value, self.items = 0, []
    @property
    def doubled(self):
        return 2 * self.value
    def add(self, amount):
        self.value += amount

def body(env):
    global GLOBAL
    GLOBAL = cell = Box.shared = 0
    locks = [threading.Lock() for _ in range(3)]
    own, log, table, box = [0, 0, 0], [], {{}}, Box()
    attributes, event, jobs = vars(box), threading.Event(), queue.Queue()
    def locked(me):
        with locks[me]:
            return me
{workers}
    views = [[] for _ in range(4)]
    threads = [threading.Thread(target=each, args=[views[n]]) for n, each in enumerate([{names}])]
    for thread in threads:
        thread.start()
{main}
    for thread in threads:
        thread.join()
    state = views, own, log, table, attributes, Box.shared, cell, GLOBAL, list(jobs.queue)
    outcomes.add(repr(state))
"""


def random_program(seed, threads, length):
    """Return a body, and the set to which it adds each outcome."""
    choose = random.Random(seed)
    # A program draws on few kinds of statement, so that one kind's conflicts hide no other's.
    kinds = [*choose.sample(STATEMENTS, 3), *STATEMENTS[:2]]

    def statements(me, count, indent):
        text = "\n".join(
            choose.choice(kinds).format(me=me, i=choose.randrange(threads)) for _ in range(count)
        )
        return "\n".join(" " * indent + line for line in text.split("\n"))

    head = "    def work{}(seen):\n        global GLOBAL\n        nonlocal cell, log\n"
    source = PROGRAM.format(
        workers="\n".join(head.format(me) + statements(me, length, 8) for me in range(threads)),
        names=", ".join(f"work{me}" for me in range(threads)),
        main="    seen = views[3]\n" + statements(2, choose.randrange(2), 4),
    )
    filename = f"program_{seed}_{threads}_{length}.py"
    linecache.cache[filename] = len(source), None, source.splitlines(keepends=True), filename
    names = {"outcomes": set(), "__name__": "program"}
    exec(compile(source, filename, "exec"), names)
    return names["body"], names["outcomes"], source


@pytest.mark.parametrize(
    ("preempt", "preemptions", "threads", "length", "programs"),
    [
        ("sync", 2, 2, 3, 8),
        ("sync", 1, 3, 2, 3),
        ("lines", 1, 2, 2, 8),
        ("opcodes", 1, 2, 2, 3),
    ],
)
def test_no_outcome_is_lost(preempt, preemptions, threads, length, programs):
    pruned = plain = 0
    for seed in range(programs):
        body, outcomes, source = random_program(f"{preempt}{seed}", threads, length)
        plain += enumerate_plainly(body, preemptions, preempt)
        expected = set(outcomes)
        outcomes.clear()
        done = explore(body, runs=10**6, preempt=preempt, max_preemptions=preemptions)
        assert (done.exhaustive, outcomes) == (True, expected), source
        pruned += done.runs
    assert pruned < plain


def separate_locks(env, start=None):
    locks, counts = [threading.Lock() for _ in range(3)], [0, 0, 0]

    def count(me):
        for _ in range(2):
            with locks[me]:
                counts[me] += 1

    if start:
        with env.start_thread(count, 0), env.start_thread(count, 1), env.start_thread(count, 2):
            pass
    else:
        races.run_all(ann=lambda: count(0), bob=lambda: count(1), cat=functools.partial(count, 2))
    assert counts == [2, 2, 2]


@pytest.mark.parametrize("start", [None, "through the Env"])
def test_three_threads_with_separate_locks_need_a_tenth_of_the_runs(start):
    body = functools.partial(separate_locks, start=start)
    done = explore(body, runs=10**6, preempt="sync", max_preemptions=2)
    assert done.exhaustive
    assert done.runs * 10 <= enumerate_plainly(body, 2)


def test_a_search_that_runs_cuts_short_is_not_exhaustive():
    body = functools.partial(races.lost_update, mended=True)
    needed = explore(body, preempt="sync", max_preemptions=2).runs
    assert explore(body, runs=needed, preempt="sync", max_preemptions=2) == Exploration(
        needed, True
    )
    assert explore(body, runs=needed - 1, preempt="sync", max_preemptions=2) == Exploration(
        needed - 1, False
    )


def test_a_race_is_found_only_within_its_number_of_preemptions():
    def body(env):
        lock, order = threading.Lock(), []

        def note(name):
            for _ in range(2):
                with lock:
                    order.append(name)

        races.run_all(a=lambda: note("a"), b=lambda: note("b"))
        assert order != list("abab")

    assert explore(body, max_preemptions=1).exhaustive
    assert "shrunk to 2 forced switches" in str(failure_of(body, max_preemptions=5))


@pytest.mark.parametrize("pause", [int, functools.partial(time.sleep, 0)])
def test_a_search_of_spinning_threads_ends(pause):
    def body(env):
        flag = threading.Event()

        def spin():
            while not flag.is_set():
                pause()

        races.run_all(spinner=spin, setter=flag.set)

    assert explore(body, runs=2000, max_preemptions=1).exhaustive


def test_a_body_that_sets_itself_up_on_first_use_is_searched_whole():
    is_set_up = []

    def body(env):
        if not is_set_up:
            is_set_up.append(races.lost_update(env, mended=True))
        races.lost_update(env)

    assert "shrunk to 1 forced switch" in str(failure_of(body, max_preemptions=1))


def test_a_body_that_differs_from_run_to_run_proves_nothing():
    calls = itertools.count()

    def body(env):
        for _ in range(next(calls)):
            threading.Event().is_set()
        races.lost_update(env, mended=True)

    assert not explore(body, max_preemptions=1).exhaustive
