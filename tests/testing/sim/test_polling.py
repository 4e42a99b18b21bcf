"""Time moves for threads that only poll, and asyncio's timers tie."""

import asyncio
import concurrent.futures
import queue
import threading
import time

import pytest

from tfenv.testing import explore, simulate


@pytest.mark.slow
def test_as_completed_times_out():
    with simulate():
        start = time.monotonic()
        with pytest.raises(TimeoutError):
            list(concurrent.futures.as_completed([concurrent.futures.Future()], timeout=5))
        assert time.monotonic() - start == pytest.approx(5, abs=0.001)


def wait_for_a_task(env):
    async def main():
        task = asyncio.create_task(asyncio.sleep(3600))
        while not task.done():
            await asyncio.sleep(0)

    asyncio.run(main())


def sleep_no_time(env):
    with env.start_thread(time.sleep, 3600) as sleeper:
        while sleeper.is_alive():
            time.sleep(0)


def get_with_no_time(env, kind=queue.Queue):
    items = kind()
    env.schedule_after(3600, lambda: items.put(1))
    while True:
        try:
            return items.get_nowait()
        except queue.Empty:
            pass


def get_from_a_simple_queue(env):
    get_with_no_time(env, queue.SimpleQueue)


def try_a_lock(env):
    lock = threading.Lock()
    lock.acquire()
    threading.Timer(3600, lock.release).start()
    while not lock.acquire(blocking=False):
        pass


def two_threads_poll(env):
    event = threading.Event()

    def poll():
        while not event.wait(0):
            pass

    threading.Timer(3600, event.set).start()
    with env.start_thread(poll), env.start_thread(poll):
        pass


@pytest.mark.slow
@pytest.mark.parametrize(
    "poll",
    [
        wait_for_a_task,
        sleep_no_time,
        get_with_no_time,
        get_from_a_simple_queue,
        try_a_lock,
        two_threads_poll,
    ],
)
def test_an_hour_passes_while_threads_poll(poll):
    def body(env):
        start = time.monotonic()
        poll(env)
        assert time.monotonic() - start == pytest.approx(3600, abs=60)
        assert time.monotonic() - start >= 3600

    explore(body, runs=4)


@pytest.mark.slow
def test_a_poller_that_watches_the_clock_is_hardly_late():
    with simulate(max_steps=50_000):
        deadline = time.monotonic() + 100
        while time.monotonic() < deadline:
            time.sleep(0)
        assert time.monotonic() - deadline <= 1


@pytest.mark.slow
def test_work_that_yields_often_takes_no_time():
    async def work():
        async with asyncio.timeout(0.001):
            for _ in range(5000):
                await asyncio.sleep(0)

    with simulate():
        start = time.monotonic()
        asyncio.run(work())
        assert time.monotonic() == start


@pytest.mark.slow
def test_time_stands_still_while_another_thread_works():
    def work(lock):
        for _ in range(3000):
            with lock:
                pass
        return time.monotonic()

    with simulate(max_steps=10_000) as env:
        start, worker = time.monotonic(), env.start_thread(work, threading.Lock())
        while worker.is_alive():
            time.sleep(0)
        assert worker.join() == start


@pytest.mark.slow
def test_a_timeout_and_a_sleep_that_end_together_go_either_way():
    outcomes = set()

    async def main():
        event = asyncio.Event()

        async def set_later():
            await asyncio.sleep(1)
            event.set()

        task = asyncio.create_task(set_later())
        try:
            async with asyncio.timeout(1):
                outcomes.add(await event.wait())
        except TimeoutError:
            outcomes.add(False)
        await task

    explore(lambda env: asyncio.run(main()), runs=30)
    assert outcomes == {True, False}


@pytest.mark.slow
def test_tied_timers_go_in_every_order_and_call_soon_in_one():
    timers, callbacks = set(), set()

    async def main():
        loop, fired, called = asyncio.get_running_loop(), [], []
        for number in range(3):
            loop.call_later(1, fired.append, number)
            loop.call_soon(called.append, number)
        loop.call_later(1.001, fired.append, 3)
        await asyncio.sleep(2)
        timers.add(tuple(fired))
        callbacks.add(tuple(called))

    assert explore(lambda env: asyncio.run(main()), max_preemptions=2).exhaustive
    assert len(timers) == 6 and {order[3] for order in timers} == {3}
    assert callbacks == {(0, 1, 2)}
