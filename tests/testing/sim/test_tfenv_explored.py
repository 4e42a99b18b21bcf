"""Sound code, tfenv's own and the standard library's, raises no alarm in any mode."""

import contextlib
import queue
import threading
import time
from concurrent.futures import ThreadPoolExecutor, as_completed

import pytest

from tfenv.cache import ExpiringLRUCache
from tfenv.testing import explore

JITTER = 0.01


def together(env, *functions):
    return [thread.join() for thread in [env.start_thread(each) for each in functions]]


def concurrent_misses_compute_once(env):
    cache, computed = ExpiringLRUCache(max_age=10), []

    def lookup():
        return cache.lookup_or_compute("key", lambda key: computed.append(key) or 42)

    assert together(env, lookup, lookup, lookup) == [42] * 3
    assert computed == ["key"]


def an_invalidated_computation_is_not_stored(env):
    cache, database = ExpiringLRUCache(max_age=10), {"key": "old"}

    def update():
        database["key"] = "new"
        cache.delete("key")

    together(env, lambda: cache.lookup_or_compute("key", database.get), update)
    assert cache.lookup("key") in (None, "new")


def a_failed_computation_leaves_nobody_waiting(env):
    cache = ExpiringLRUCache(max_age=10)

    def lookup():
        with contextlib.suppress(ZeroDivisionError):
            cache.lookup_or_compute("key", lambda key: 1 / 0)

    together(env, lookup, lookup, lookup)
    assert cache.lookup_or_compute("key", len) == 3


def every_entry_is_kept_or_evicted_once(env):
    evicted = []
    cache = ExpiringLRUCache(10, 2, on_evict=lambda key, value, reason: evicted.append(key))

    def insert(keys):
        for key in keys:
            cache.insert(key, key)
            assert cache.lookup(key) in (key, None)
            assert len(cache) <= 2

    together(env, lambda: insert("abc"), lambda: insert("def"))
    assert sorted([*evicted, *cache]) == list("abcdef")


def a_bounded_pool_runs_everything(env):
    with env.new_thread_pool(2, max_queued=1) as pool:

        def submit():
            return [future.result() for future in [pool.submit(abs, -n) for n in range(3)]]

        assert together(env, submit, submit) == [[0, 1, 2]] * 2


def a_task_that_races_with_shutdown_is_refused_or_run(env):
    pool, ran = env.new_thread_pool(2), []

    def submit():
        with contextlib.suppress(RuntimeError):
            return pool.submit(ran.append, 1)

    future, _ = together(env, submit, pool.shutdown)
    assert ran == ([] if future is None else [1])


def a_task_that_arrives_as_the_worker_leaves_is_run(env):
    with env.new_thread_pool(1) as pool:
        pool.submit(int).result()
        time.sleep(30)
        assert pool.submit(abs, -1).result() == 1


def no_task_waits_while_a_worker_idles(env):
    meeting, start = threading.Barrier(2), env.monotonic()
    with env.new_thread_pool(2) as pool:
        for _ in range(3):
            for future in together(env, *[lambda: pool.submit(meeting.wait)] * 2):
                future.result()
    assert env.monotonic() - start < 1


def nested_parallel_for_covers_everything_once(env):
    seen = []
    with env.new_thread_pool(2) as pool:

        def row(begin, end):
            pool.parallel_for(2, lambda column, _: seen.append((begin, column)), 1)

        pool.parallel_for(2, row, 1)
    assert sorted(seen) == [(0, 0), (0, 1), (1, 0), (1, 1)]


def a_timer_is_either_cancelled_or_fired(env):
    fired = []
    timer = env.schedule_after(5, lambda: fired.append(True))
    time.sleep(5)
    cancelled = timer.cancel()
    env.advance(5)
    assert fired == ([] if cancelled else [True])


def a_timer_set_as_the_timer_thread_leaves_still_fires(env):
    fired = threading.Event()
    env.schedule_after(1, int)
    time.sleep(1)
    env.schedule_after(1, fired.set)
    assert fired.wait(2)


def a_cancelled_periodic_timer_stops(env):
    ticks = []
    timer = env.schedule_every(1, lambda: ticks.append(env.monotonic()))
    time.sleep(2)
    timer.cancel()
    env.advance(5)
    assert len(ticks) in (1, 2)


def a_bounded_queue_delivers_everything_in_order(env):
    items = queue.Queue(1)

    def consume():
        for _ in range(3):
            yield items.get()
            items.task_done()

    def produce():
        for item in range(3):
            items.put(item)
        items.join()

    assert together(env, lambda: list(consume()), produce)[0] == [0, 1, 2]


def an_executor_runs_or_cancels_each_task(env):
    ran = []
    with ThreadPoolExecutor(2) as pool:
        futures = [pool.submit(ran.append, n) for n in range(3)]
        is_cancelled = futures[2].cancel()
        assert len(list(as_completed(futures))) == 3
    assert sorted(ran) == [0, 1, 2][: 3 - is_cancelled]


MODES = {
    "default": {},
    "lines": {"preempt": "lines"},
    "opcodes": {"preempt": "opcodes"},
    "jitter": {"preempt": "lines", "jitter": JITTER},
}


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "body",
    [
        concurrent_misses_compute_once,
        an_invalidated_computation_is_not_stored,
        a_failed_computation_leaves_nobody_waiting,
        every_entry_is_kept_or_evicted_once,
        a_bounded_pool_runs_everything,
        a_task_that_races_with_shutdown_is_refused_or_run,
        a_task_that_arrives_as_the_worker_leaves_is_run,
        no_task_waits_while_a_worker_idles,
        nested_parallel_for_covers_everything_once,
        a_timer_is_either_cancelled_or_fired,
        a_timer_set_as_the_timer_thread_leaves_still_fires,
        a_cancelled_periodic_timer_stops,
        a_bounded_queue_delivers_everything_in_order,
        an_executor_runs_or_cancels_each_task,
    ],
)
def test_no_schedule_fails(body, mode):
    explore(body, runs=100, packages=["tfenv", "queue", "concurrent.futures"], **MODES[mode])


@pytest.mark.slow
def test_threads_share_a_binary_reader():
    halves = [b"a" * 150_000, b"b" * 150_000]

    def body(env):
        env.write_file("/tmp/f", b"".join(halves))
        with env.open("/tmp/f", "rb") as file:
            readers = [env.start_thread(lambda: file.read(150_000)) for _ in halves]
            assert sorted(reader.join() for reader in readers) == halves

    explore(body, runs=50, stuck_after=1)
