"""Code that has never heard of tfenv, on virtual time."""

import asyncio
import contextlib
import datetime
import logging
import multiprocessing
import pickle
import queue
import sched
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from time import sleep

import cachetools
import pytest
import schedule
import tenacity

from tfenv import Env

YEAR_2000 = 946_684_800
pytestmark = pytest.mark.usefixtures("sim_env")


def elapsed():
    return (time.time_ns() - YEAR_2000 * 10**9) / 10**9


def start(target, *args, **options):
    thread = threading.Thread(target=target, args=args, **options)
    thread.start()
    return thread


def run_all(*targets):
    for thread in [start(target) for target in targets]:
        thread.join()


def test_hand_written_retry():
    attempts = []
    for attempt in range(5):
        attempts.append(elapsed())
        time.sleep(60 * 2**attempt)
    assert attempts == [0, 60, 180, 420, 900]


def test_tenacity():
    attempts = []

    @tenacity.retry(wait=tenacity.wait_fixed(600), stop=tenacity.stop_after_delay(1800))
    def flaky():
        attempts.append(elapsed())
        raise ConnectionError

    with pytest.raises(tenacity.RetryError):
        flaky()
    assert attempts == [0, 600, 1200, 1800]


def test_schedule():
    runs = []
    jobs = schedule.Scheduler()
    jobs.every(10).minutes.do(lambda: runs.append(elapsed()))
    while elapsed() <= 1800:
        jobs.run_pending()
        time.sleep(60)
    assert runs == [600, 1200, 1800]


def test_sleep_imported_by_name():
    sleep(3600)
    assert elapsed() == 3600


@pytest.mark.parametrize("options", [{}, {"timer": lambda: time.monotonic()}])
def test_ttl_cache(options):
    cache = cachetools.TTLCache(10, ttl=600, **options)
    cache["a"] = 1
    time.sleep(599)
    assert "a" in cache
    time.sleep(2)
    assert "a" not in cache


def test_event_timeout():
    assert not threading.Event().wait(3600)
    assert elapsed() == 3600


@pytest.mark.parametrize("kind", [queue.Queue, queue.SimpleQueue])
def test_queue_timeouts_are_exact(kind):
    items = kind()
    for _ in range(100):
        with pytest.raises(queue.Empty):
            items.get(timeout=0.07)
    assert elapsed() == 7


def test_future_timeout():
    with ThreadPoolExecutor() as pool:
        future = pool.submit(time.sleep, 3600)
        with pytest.raises(TimeoutError):
            future.result(timeout=60)
        assert elapsed() == 60
    assert elapsed() == 3600


def test_four_parallel_sleeps():
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(time.sleep, [600] * 4))
    assert elapsed() == 600


def test_a_day_of_heartbeats():
    stop, beats = threading.Event(), []

    def heartbeat():
        while not stop.wait(30):
            beats.append(elapsed())

    thread = start(heartbeat)
    time.sleep(86_401)
    stop.set()
    thread.join()
    assert beats == list(range(30, 86_401, 30))


def test_polling_workers():
    jobs, stop, done = queue.Queue(), threading.Event(), []

    def work():
        while not stop.is_set():
            with contextlib.suppress(queue.Empty):
                job = jobs.get(timeout=1)
                time.sleep(60)
                done.append(job)
                jobs.task_done()

    workers = [start(work) for _ in range(3)]
    for job in range(9):
        jobs.put(job)
    jobs.join()
    assert (sorted(done), elapsed()) == (list(range(9)), 180)
    stop.set()
    for worker in workers:
        worker.join()


def test_timer():
    fired = []
    timers = [threading.Timer(delay, lambda: fired.append(elapsed())) for delay in (60, 120)]
    for timer in timers:
        timer.start()
    time.sleep(90)
    timers[1].cancel()
    time.sleep(3600)
    assert fired == [60]


def test_rlock_keeps_its_depth_across_a_condition_wait():
    lock = threading.RLock()
    changed = threading.Condition(lock)
    entered = []

    def other():
        with lock:
            entered.append(elapsed())
            time.sleep(20)
        time.sleep(1)
        with lock:
            entered.append(elapsed())

    with lock:
        with lock:
            thread = start(other)
            time.sleep(5)
            changed.wait(10)
        assert elapsed() == 25
        time.sleep(5)
    thread.join()
    assert entered == [5, 30]


def test_semaphore():
    slots = threading.BoundedSemaphore(2)

    def work():
        with slots:
            time.sleep(10)

    run_all(*[work] * 5)
    assert elapsed() == 30


def test_barrier():
    barrier, passed = threading.Barrier(3), []
    run_all(*[lambda n=n: (sleep(n), barrier.wait(), passed.append(elapsed())) for n in (1, 5, 9)])
    assert passed == [9, 9, 9]
    with pytest.raises(threading.BrokenBarrierError):
        barrier.wait(timeout=1)


def test_lock_and_join_timeouts():
    lock = threading.Lock()
    thread = start(lambda: (lock.acquire(), time.sleep(10), lock.release()))
    thread.join(1)
    assert thread.is_alive()
    assert not lock.acquire(blocking=False)
    assert not lock.acquire(timeout=0)
    assert not lock.acquire(timeout=2)
    assert elapsed() == 3
    assert lock.acquire(timeout=100)
    thread.join()
    assert (thread.is_alive(), thread.daemon, elapsed()) == (False, False, 10)


def test_logging_from_several_threads_through_a_slow_handler():
    records = []

    class Slow(logging.Handler):
        def emit(self, record):
            time.sleep(1)
            records.append(record)

    log = logging.Logger("simulated")
    log.addHandler(Slow())
    run_all(*[lambda n=n: (sleep(n / 4), log.warning("%d", n)) for n in range(3)])
    assert sorted(record.created - YEAR_2000 for record in records) == [0, 0.25, 0.5]
    assert elapsed() == 3


def test_every_reading_of_the_date_in_a_thread():
    def read():
        time.sleep(86_400.5)
        now = datetime.datetime(2000, 1, 2, 0, 0, 0, 500_000, datetime.UTC)
        local = now.astimezone().replace(tzinfo=None)
        assert datetime.datetime.now(datetime.UTC) == now
        assert datetime.datetime.utcnow() == now.replace(tzinfo=None)
        assert datetime.datetime.now() == datetime.datetime.today() == local
        assert type(datetime.datetime.now()) is datetime.datetime
        assert datetime.date.today() == local.date()
        assert time.gmtime()[:3] == (2000, 1, 2)
        assert time.strftime("%Y-%m-%d") == local.strftime("%Y-%m-%d")
        assert time.ctime() == time.asctime() == local.ctime()
        assert time.clock_gettime(time.CLOCK_REALTIME) == time.time() == now.timestamp()
        assert time.perf_counter() == time.monotonic() == Env.default().monotonic()

    run_all(read)


def test_sched():
    fired = []
    events = sched.scheduler()
    events.enter(3600, 0, lambda: fired.append(elapsed()))
    events.run()
    assert fired == [3600]


def test_asyncio():
    async def main():
        await asyncio.gather(asyncio.sleep(3600), asyncio.sleep(1800))
        assert elapsed() == 3600
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(asyncio.Event().wait(), 400)
        assert elapsed() == 4000
        await asyncio.gather(*[asyncio.to_thread(time.sleep, 1000) for _ in range(3)])
        return elapsed()

    assert asyncio.run(main()) == 5000


def test_asyncio_after_400_days():
    async def main():
        await asyncio.sleep(400 * 86_400)
        for _ in range(100):
            await asyncio.sleep(0.1)

    asyncio.run(main())
    assert elapsed() == pytest.approx(400 * 86_400 + 10, abs=1e-3)


def test_asyncio_polls_its_sockets_before_time_jumps():
    ours, theirs = socket.socketpair()
    ours.setblocking(False)

    async def main():
        return await asyncio.wait_for(asyncio.get_running_loop().sock_recv(ours, 9), 60)

    with ours, theirs:
        thread = start(lambda: (time.sleep(5), theirs.send(b"hello")))
        assert (asyncio.run(main()), elapsed()) == (b"hello", 5)
        thread.join()


@pytest.mark.parametrize("pause", [lambda: None, lambda: time.sleep(0)])
def test_polling_starves_nobody(pause):
    ready = threading.Event()
    thread = start(ready.set)
    while not ready.is_set() or thread.is_alive():
        pause()
    assert elapsed() == 0


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*:DeprecationWarning")
def test_processes_keep_real_time():
    with_timeout = subprocess.run([sys.executable, "-Sc", "pass"], timeout=60)
    assert with_timeout.returncode == 0

    def in_child():
        run_all(lambda: time.sleep(0.001))
        sys.exit(7 if elapsed() > 86_400 else 1)

    sleeper = start(time.sleep, 10)
    child = multiprocessing.get_context("fork").Process(target=in_child)
    child.start()
    child.join(60)
    assert child.exitcode == 7 and elapsed() < 10
    sleeper.join()


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda: time.sleep(-1), ValueError),
        (lambda: time.sleep(float("nan")), ValueError),
        (lambda: time.sleep(float("inf")), OverflowError),
        (lambda: time.sleep("1"), TypeError),
        (lambda: threading.Lock().acquire(False, 1), ValueError),
        (lambda: threading.Lock().acquire(timeout=-2), ValueError),
        (lambda: threading.Lock().release(), RuntimeError),
        (lambda: threading.RLock().release(), RuntimeError),
        (lambda: queue.SimpleQueue().get(timeout=-1), ValueError),
        (lambda: queue.SimpleQueue().get_nowait(), queue.Empty),
        (lambda: threading.Thread().join(), RuntimeError),
        (lambda: threading.current_thread().join(), RuntimeError),
        (lambda: threading.current_thread().start(), RuntimeError),
    ],
)
def test_misuse_raises_what_it_always_does(call, error):
    with pytest.raises(error):
        call()


def test_a_clock_that_a_class_holds_is_the_function_itself(sim_env):
    class Limiter:
        clock = time.monotonic

    assert pickle.loads(pickle.dumps(Limiter().clock)) is time.monotonic
    assert (repr(time.sleep), time.sleep.__module__) == ("<built-in function sleep>", "time")


@pytest.mark.slow
@pytest.mark.skipif(sys.version_info < (3, 12), reason="Python warns since 3.12")
def test_a_fork_is_warned_only_of_the_programs_own_threads(pytester):
    script = """
        import os, threading, time, warnings
        from tfenv.testing import simulate

        with simulate():
            for _ in range(2):
                with warnings.catch_warnings(record=True, action="always") as caught:
                    os.waitpid(os.fork() or os._exit(0), 0)
                print(len(caught))
                threading.Thread(target=time.sleep, args=[1], daemon=True).start()
    """
    assert pytester.runpython(pytester.makepyfile(script)).outlines == ["0", "1"]
