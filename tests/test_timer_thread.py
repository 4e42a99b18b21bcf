import queue
import random
import sys
import threading
import time
import tracemalloc
import weakref

import pytest

from tests.threads.helpers import PATIENCE, run_script, wait_until
from tfenv._timer_thread import TimerThread

NEVER = 10**30


@pytest.fixture
def timers():
    return TimerThread(time.monotonic_ns)


def test_calls_come_in_deadline_order_with_ties_first_come(timers):
    gate, done, calls = threading.Event(), threading.Event(), []
    timers.call_at(-1, gate.wait)
    deadlines = random.Random(1).choices(range(20), k=200)
    for number, deadline in enumerate(deadlines):
        timers.call_at(deadline, lambda call=(deadline, number): calls.append(call))
    timers.call_at(20, done.set)
    gate.set()
    assert done.wait(PATIENCE)
    assert calls == sorted(zip(deadlines, range(200), strict=True))


def test_the_thread_wakes_for_an_earlier_call_and_leaves_when_none_is_pending(timers):
    threads = queue.SimpleQueue()
    for _ in range(2):
        cancel = timers.call_at(NEVER, print)
        timers.call_at(0, lambda: threads.put(threading.current_thread()))
        thread = threads.get(timeout=PATIENCE)
        assert thread.is_alive()
        cancel()
        thread.join(PATIENCE)
        assert not thread.is_alive()


def test_an_exception_is_logged_and_later_calls_go_on(timers, caplog):
    done = threading.Event()
    timers.call_at(0, lambda: 1 / 0)
    timers.call_at(0, sys.exit)
    timers.call_at(1, done.set)
    assert done.wait(PATIENCE)
    [record] = caplog.records
    assert record.name == "tfenv"
    assert record.exc_info[0] is ZeroDivisionError


def test_cancelling_releases_the_callback_whose_finalizer_may_cancel_too(timers):
    def callback():
        pass

    finalizer = weakref.finalize(callback, timers.call_at(NEVER, print))
    cancel = timers.call_at(NEVER, callback)
    del callback
    cancel()
    assert not finalizer.alive


@pytest.mark.slow
def test_a_burst_of_cancels_gives_its_memory_back(timers):
    keep = timers.call_at(NEVER, print)
    tracemalloc.start()
    try:
        for cancel in [timers.call_at(NEVER + number, print) for number in range(1, 20_000)]:
            cancel()
        peak = tracemalloc.get_traced_memory()[1]
        wait_until(lambda: tracemalloc.get_traced_memory()[0] < peak / 5)
    finally:
        tracemalloc.stop()
        keep()


def test_real_timers_share_one_thread_and_do_not_hold_up_exit():
    script = """
        for number in range(10_000):
            env.schedule_after(3600 + number, print)
        print(threading.active_count())
    """
    assert run_script(script).stdout == "2\n"


@pytest.mark.slow
def test_memory_stays_flat_over_100_000_cancelled_timers():
    script = """
        env.schedule_after(60, print)
        before = sys.getallocatedblocks()
        for number in range(100_000):
            env.schedule_after(3600, print).cancel()
        print(sys.getallocatedblocks() - before)
    """
    assert int(run_script(script).stdout) < 2_000


def test_a_forked_child_has_its_own_timers_and_not_the_parents():
    script = """
        gate, done = threading.Event(), threading.Event()
        env.schedule_after(0, gate.wait)
        inherited = env.schedule_after(0, lambda: print("once"))
        child = os.fork()
        if child:
            os.waitpid(child, 0)
            gate.set()
        env.schedule_after(0.01, done.set)
        done.wait()
        inherited.cancel()
        print("parent" if child else "child")
    """
    assert run_script(script).stdout.split() == ["child", "once", "parent"]
