"""The simulator: a day of heartbeats, the cost of a schedule, and ten times the threads."""

import contextlib
import os
import statistics
import subprocess
import sys
import tarfile
import tempfile
import threading
import time
import tracemalloc
from pathlib import Path

from benchmarks.harness import Row, ratio, seconds
from tfenv.testing import explore, simulate

BEATS = 8 * 86_400 // 30
RUNS = 2000
CACHETOOLS = "cachetools==8.0.5"


def run_all(targets):
    threads = [threading.Thread(target=target) for target in targets]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def heartbeats(threads, beats_each):
    """Beat every 30 seconds on each thread, until all are told to stop."""
    with simulate():
        stop, beats = threading.Event(), [0]

        def beat():
            while not stop.wait(30):
                beats[0] += 1

        def stop_later():
            time.sleep(30 * beats_each + 1)
            stop.set()

        run_all([beat] * threads + [stop_later])
    assert beats == [threads * beats_each]


def bare_hand_offs():
    """Pass a lock around a ring of eight threads, once for each beat of the day."""
    locks = [threading.Lock() for _ in range(8)]
    for lock in locks[1:]:
        lock.acquire()

    def pass_on(mine, following):
        for _ in range(BEATS // 8):
            mine.acquire()
            following.release()

    run_all([lambda n=n: pass_on(locks[n], locks[(n + 1) % 8]) for n in range(8)])


def two_thread_race(env):
    lock, total = threading.Lock(), [0]

    def add():
        with lock:
            value = total[0]
        with lock:
            total[0] = value + 1

    run_all([add, add])


def bytes_per_thread(threads):
    with simulate() as env:
        tracemalloc.start()
        for _ in range(threads):
            threading.Thread(target=time.sleep, args=[1], daemon=True).start()
        env.wait_idle()
        used, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    return used / threads


def empty_block():
    with simulate():
        pass


@contextlib.contextmanager
def on_one_cpu():
    """Pin new threads too, since a hand-off between CPUs varies threefold by machine."""
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {max(allowed)})
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)


def day():
    heartbeats(8, BEATS // 8)


def schedules(preempt="sync"):
    explore(two_thread_race, runs=RUNS, preempt=preempt)


def on_real_threads():
    for _ in range(RUNS):
        two_thread_race(None)


def pinned(work):
    return on_one_cpu()(work)


def run_pytest(folder, *options):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *options]
    environ = {**os.environ, "PYTHONPATH": str(Path(folder, "src"))}
    return subprocess.run(command, cwd=folder, env=environ, check=True, capture_output=True).stdout


EMPTY_TESTS = """
import os, pytest
heap, stamps = [[] for _ in range(100_000)], []

@pytest.mark.parametrize("number", range(501))
def test_empty(number):
    stamps.append(os.times().elapsed)  # The simulator leaves this clock real.
    if number == 500:
        print("\\nseconds", (stamps[-1] - stamps[0]) / 500)
"""


def suite_rows():
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "test_empty.py").write_text(EMPTY_TESTS)
        plain, simulated = (
            float(run_pytest(folder, "-s", *options).partition(b"seconds ")[2].split()[0])
            for options in ([], ["--tfenv-simulate"])
        )
        name = "simulator: enter and leave for a test, with 100,000 more objects"
        detail = f"{simulated * 1000:.2f} ms a test against {plain * 1000:.2f} ms"
        yield Row(name, (simulated - plain) * 1000, "ms", detail, 5)

        download = [sys.executable, "-m", "pip", "download", "--no-deps", "--no-binary=cachetools"]
        subprocess.run([*download, CACHETOOLS], cwd=folder, check=True, capture_output=True)
        [archive] = Path(folder).glob("*.tar.gz")
        with tarfile.open(archive) as files:
            files.extractall(folder, filter="data")
        source = str(archive).removesuffix(".tar.gz")
        yield ratio(
            "simulator: cachetools' own tests",
            lambda: run_pytest(source, "--tfenv-simulate"),
            "a plain run",
            lambda: run_pytest(source),
            at_most=1.5,
            rounds=11,
        )


def rows():
    name = "simulator: a day of 8 heartbeats"
    yield ratio(name, pinned(day), "bare lock hand-offs", pinned(bare_hand_offs), at_most=3)
    yield ratio(f"{name}, on any CPU", day, "on one", pinned(day))
    name = "simulator: a schedule of a two-thread race"
    peer = pinned(on_real_threads)
    yield ratio(name, pinned(schedules), "real threads", peer, at_most=2, items=RUNS)
    yield ratio(f"{name}, on any CPU", schedules, "on one", pinned(schedules), items=RUNS)
    default = pinned(lambda: schedules(None))
    yield ratio(f"{name}, by default", default, 'with "sync"', pinned(schedules), items=RUNS)
    taken = statistics.median(seconds(empty_block) for _ in range(9))
    yield Row("simulator: enter and leave a block", taken * 1000, "ms")
    yield from suite_rows()
    yield ratio(
        "simulator: a beat among 1,000 threads",
        lambda: heartbeats(1000, 40),
        "among 100",
        lambda: heartbeats(100, 400),
        at_most=2,
        items=40_000,
        rounds=3,
    )
    few, many = bytes_per_thread(100), bytes_per_thread(1000)
    detail = f"{many:.0f} against {few:.0f} bytes of Python objects"
    yield Row("simulator: memory a thread among 1,000", many / few, "x among 100", detail, 2)
