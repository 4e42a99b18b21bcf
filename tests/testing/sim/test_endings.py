"""Every way for a block to end: promptly, with its cause and line, and leaving nothing behind."""

import _thread
import asyncio
import contextlib
import datetime
import gc
import os
import queue
import selectors
import signal
import subprocess
import sys
import textwrap
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor

import pytest

from tfenv import errors
from tfenv.testing import DeadlockError, explore, simulate
from tfenv.testing._sim.core import real, watchdog

SUBSTITUTED = [
    *(_thread.LockType, _thread.RLock, queue.SimpleQueue, threading.Thread, threading.Event),
    *(threading, time, queue, datetime.datetime, datetime.date, selectors.DefaultSelector),
    *(Future, ThreadPoolExecutor),
]


def standard_library():
    settings = [
        gc.isenabled(),
        gc.callbacks[:],
        signal.getsignal(signal.SIGURG),
        sys.unraisablehook,
    ]
    return [dict(vars(each)) for each in SUBSTITUTED], settings


@pytest.fixture(autouse=True)
def nothing_is_left_behind():
    before, threads = standard_library(), set(threading.enumerate())
    yield
    assert standard_library() == before
    assert set(threading.enumerate()) <= threads


def start(target, *args, **options):
    thread = threading.Thread(target=target, args=args, **options)
    thread.start()
    return thread


def run_python(code, **options):
    prelude = "import sys, threading, time\nfrom tfenv.testing import simulate\n"
    command = [sys.executable, "-X", "faulthandler", "-c", prelude + textwrap.dedent(code)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, **options)


@pytest.mark.slow
def test_a_deadlock_names_each_thread_its_wait_the_holder_and_the_line():
    first, second = threading.Lock(), threading.RLock()

    def take(outer, inner):
        with outer:
            time.sleep(1)
            with inner:
                pass

    with pytest.raises(DeadlockError) as caught, simulate():
        start(take, first, second, name="ann")
        start(take, second, first, name="bob").join()
    caught.match(r"'ann' waits for a lock held by 'bob' \(taken at .*test_endings.py:\d+\)")
    caught.match(r"'bob' waits for a lock held by 'ann'.*\n.*test_endings.py:\d+: with inner:")
    caught.match(r"'MainThread' waits for 'bob' to end\n.*\.join\(\)")
    assert first.acquire(False)
    assert second.acquire(False)


@pytest.mark.slow
def test_a_deadlock_cannot_be_swallowed():
    with pytest.raises(DeadlockError, match=r"waits in Queue\.get"), simulate(stuck_after=1):
        with contextlib.suppress(BaseException):
            queue.Queue().get()
        time.monotonic()


@pytest.mark.slow
def test_a_deadlock_on_a_lock_whose_holder_is_gone():
    with pytest.raises(DeadlockError, match=r"held by 'a\\nb', which has ended"), simulate():
        lock = threading.Lock()
        start(lock.acquire, name="a\nb").join()
        lock.acquire()


@pytest.mark.slow
def test_a_deadlock_in_asyncio_names_the_await():
    async def main():
        await asyncio.Event().wait()

    with pytest.raises(DeadlockError, match=r"awaits at .*Event\(\)"), simulate(stuck_after=1):
        asyncio.run(main())


@pytest.mark.slow
def test_a_deadlock_while_cleaning_up_keeps_the_first_exception_in_view():
    with (
        pytest.raises(DeadlockError) as caught,
        simulate(stuck_after=1),
        ThreadPoolExecutor() as pool,
    ):
        pool.submit(threading.Event().wait)
        raise KeyError("first")
    assert isinstance(caught.value.__context__, KeyError)


@pytest.mark.slow
def test_a_leftover_thread_is_an_error_and_is_unwound():
    cleaned = []

    def linger():
        try:
            time.sleep(3600)
        finally:
            cleaned.append(True)

    with pytest.raises(errors.FailedPreconditionError, match="left over") as caught, simulate():
        start(linger, name="lingerer")
    caught.match(r"'lingerer' waits for time to pass\n.*time.sleep\(3600\)\n.*started at")
    assert cleaned == [True]


@pytest.mark.slow
def test_the_idle_worker_of_an_executor_is_unwound_and_logs_nothing(caplog):
    with simulate():
        pool = ThreadPoolExecutor()
        pool.submit(int).result()
    assert caplog.records == []


@pytest.mark.slow
def test_a_thread_that_needs_no_more_time_may_finish():
    done = []
    with simulate():
        start(done.append, True)
    assert done == [True]


@pytest.mark.slow
def test_daemons_are_unwound_quietly_and_release_their_locks():
    changed, lock = threading.Condition(threading.Lock()), threading.Lock()

    def waiter():
        with changed:
            changed.wait()

    def holder():
        with changed:
            time.sleep(3600)

    def spinner():
        while True:
            with lock:
                pass

    with simulate() as env:
        for target in (waiter, holder):
            start(target, daemon=True)
            env.wait_idle()
        start(spinner, daemon=True)
        start(asyncio.run, asyncio.sleep(3600), daemon=True)
    assert changed.acquire(False)
    assert lock.acquire(False)


def fail():
    raise KeyError("boom")


@pytest.mark.slow
@pytest.mark.parametrize(
    "launch",
    [
        lambda env: start(fail, name="tfenv-timers"),
        lambda env: env.start_thread(fail, name="tfenv-timers"),
        lambda env: env.schedule_after(1, fail),
        lambda env: env.schedule_every(1, fail),
    ],
)
def test_an_uncaught_exception_fails_the_block(launch):
    with (
        pytest.raises(KeyError, match="simulated thread 'tfenv-timers'") as caught,
        simulate() as env,
    ):
        launch(env)
        time.sleep(10)
        pytest.fail("time must stop at a failure")
    assert caught.traceback[-1].name == "fail"
    assert caught.value.__context__ is None


@pytest.mark.slow
def test_an_exception_that_a_handle_keeps_fails_the_block_unless_it_is_joined():
    with pytest.raises(KeyError), simulate() as env:
        handle = env.start_thread(fail)
    with simulate() as env:
        handle = env.start_thread(fail)
        time.sleep(1)
        with pytest.raises(KeyError):
            handle.join()


@pytest.mark.slow
def test_an_unjoined_exception_is_noted_on_the_blocks_own(capsys):
    with pytest.raises(KeyError) as caught, simulate() as env:
        handle = env.start_thread(lambda: 1 / 0, name="helper")
        env.wait_idle()
        raise KeyError(handle.name)
    caught.match(r"'helper' also raised ZeroDivisionError.* at .*1 / 0")
    assert not capsys.readouterr().err


@pytest.mark.slow
def test_the_blocks_own_exception_comes_through():
    with pytest.raises(KeyError), simulate():
        start(time.sleep, 3600)
        fail()


@pytest.mark.slow
def test_a_thread_may_exit():
    with simulate():
        thread = start(sys.exit, 3)
        thread.join()
    assert not thread.is_alive()


def directly(function):
    function()


def in_a_thread(function):
    start(function).join()


@pytest.mark.slow
@pytest.mark.parametrize("call", [directly, in_a_thread])
def test_a_spin_loop_is_stopped(call):
    def spin():
        while True: pass  # fmt: skip  # noqa: E701

    with pytest.raises(errors.DeadlineExceededError, match=r"stuck.*\n.*while True") as caught:
        with simulate(stuck_after=0.3):
            call(spin)
        pytest.fail("the block must raise")
    assert not hasattr(caught.value, "__notes__")


@pytest.mark.slow
@pytest.mark.parametrize("call", [directly, in_a_thread])
def test_a_block_on_something_real_is_stopped(call):
    read_end, write_end = os.pipe()
    before = set(threading.enumerate())
    with pytest.raises(errors.DeadlineExceededError, match=r"stuck.*\n.*os\.read") as caught:
        with simulate(stuck_after=0.3):
            call(lambda: os.read(read_end, 1))
        pytest.fail("the block must raise")
    os.close(write_end)
    for abandoned in set(threading.enumerate()) - before:
        caught.match("would not unwind, and was abandoned")
        abandoned.join()
    os.close(read_end)


@pytest.mark.slow
def test_four_stuck_threads_cost_one_stuck_after_in_all(monkeypatch):
    (read_end, write_end), ticks, threads = os.pipe(), [], []
    # The watchdog makes this check once at each of its ticks, which are 0.05 s apart.
    monkeypatch.setattr(watchdog, "_is_being_debugged", ticks.append)
    with pytest.raises(errors.DeadlineExceededError) as caught, simulate(stuck_after=2):
        go = threading.Event()
        threads += [start(lambda: (go.wait(), os.read(read_end, 1))) for _ in range(4)]
        time.sleep(1)
        go.set()
        time.sleep(1)
    os.close(write_end)
    for thread in threads:
        thread.join()
    os.close(read_end)
    caught.match("is stuck")
    assert 2 <= len(ticks) * 0.05 < 4


@pytest.mark.slow
def test_a_heartbeat_cannot_hide_a_deadlock():
    def heartbeat():
        while True:
            time.sleep(1)

    with pytest.raises(errors.DeadlineExceededError, match="max_steps=500") as caught:
        with simulate(max_steps=500):
            start(heartbeat, daemon=True)
            threading.Event().wait()
        pytest.fail("the block must raise")
    caught.match(r"time\.sleep\(1\)")
    caught.match(r"'MainThread' waits in Event\.wait")


@pytest.mark.slow
@pytest.mark.parametrize("call", [directly, in_a_thread])
def test_nesting_is_refused(call):
    def inner():
        with simulate(seed=2):
            pass

    with pytest.raises(errors.FailedPreconditionError, match="nested") as caught, simulate(seed=1):
        call(inner)
    caught.match(r"this one is at .*seed=2.*\n.*began at .*seed=1")


@pytest.mark.slow
def test_a_block_works_off_the_main_thread():
    def spin_in_a_block():
        with simulate(stuck_after=0.3):
            time.sleep(3600)
            while True:
                pass

    with ThreadPoolExecutor(1) as pool, pytest.raises(errors.DeadlineExceededError, match="stuck"):
        pool.submit(spin_in_a_block).result()


@pytest.mark.slow
def test_a_thread_that_will_not_unwind_is_named_and_does_not_hold_up_the_exit():
    result = run_python("""
        from concurrent.futures import ThreadPoolExecutor
        def stubborn():
            while True:
                try:
                    time.sleep(1)
                except BaseException:
                    pass
        with simulate():
            pool = ThreadPoolExecutor(thread_name_prefix="mule")
            pool.submit(stubborn)
    """)
    assert result.returncode == 1
    assert "'mule_0' would not unwind, and was abandoned" in result.stderr


@pytest.mark.slow
def test_a_debugger_is_not_stuck():
    result = run_python(
        """
        import pdb, select
        with simulate(stuck_after=0.3):
            time.sleep(1)
            pdb.set_trace()
            time.sleep(1)
        print("finished")
        """,
        input="!select.select([], [], [], 1)\ncontinue\n",
    )
    assert "finished" in result.stdout, result.stderr


@pytest.mark.slow
def test_ctrl_c_at_any_moment():
    result = run_python("""
        import os, random, signal
        def beat():
            while True:
                time.sleep(1)
        def spin():
            while True:
                pass
        chance = random.Random(0)
        def interrupt(number, frame):
            real.setitimer(signal.ITIMER_REAL, 0)
            raise KeyboardInterrupt
        signal.signal(signal.SIGALRM, interrupt)
        from tfenv.testing._sim.core import real
        sleep = time.sleep
        for in_root in [beat, beat, threading.Event().wait, spin] * 15:
            try:
                with simulate(max_steps=10**9, stuck_after=1000):
                    for _ in range(3):
                        threading.Thread(target=beat).start()
                    # It repeats, since CPython misses a signal that comes as a wait begins.
                    real.setitimer(signal.ITIMER_REAL, chance.uniform(0.001, 0.005), 1)
                    in_root()
            except KeyboardInterrupt:
                assert threading.active_count() == 1 and time.sleep is sleep
            else:
                sys.exit("not interrupted")
    """)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.fixture
def default_ctrl_c():
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


@pytest.mark.slow
def test_ctrl_c_while_another_thread_spins(default_ctrl_c):
    heard = []

    def interrupt(number, frame):
        if not heard:
            heard.append(number)
            raise KeyboardInterrupt

    def spin():
        while True:
            # CPython misses a signal that comes just as its main thread begins to wait.
            if not heard:
                os.kill(os.getpid(), signal.SIGINT)

    signal.signal(signal.SIGINT, interrupt)
    with pytest.raises(KeyboardInterrupt), simulate(stuck_after=1000):
        in_a_thread(spin)


@pytest.mark.slow
def test_ctrl_c_as_the_watchdog_starts_stops_it_and_restores_its_signal(monkeypatch):
    start_new_thread, ended = real.start_new_thread, threading.Event()

    def start_and_interrupt(watch, args):
        start_new_thread(lambda: (watch(*args), ended.set()), ())
        raise KeyboardInterrupt

    handler = signal.getsignal(signal.SIGURG)
    with monkeypatch.context() as patch:
        patch.setattr(real, "start_new_thread", start_and_interrupt)
        with pytest.raises(KeyboardInterrupt), simulate():
            pytest.fail("the block began")
    assert signal.getsignal(signal.SIGURG) == handler
    assert ended.wait(10)


class InterruptedFinalizer:
    def __del__(self):
        signal.raise_signal(signal.SIGINT)


@pytest.mark.slow
def test_ctrl_c_in_a_finalizer_ends_the_block(default_ctrl_c):
    slept = []
    with pytest.raises(KeyboardInterrupt), simulate():
        InterruptedFinalizer()
        time.sleep(1)
        slept.append(True)
    assert not slept


@pytest.mark.slow
@pytest.mark.parametrize("planned_runs", [1, 200])
def test_ctrl_c_in_a_finalizer_after_a_run_ends_the_exploration(default_ctrl_c, planned_runs):
    runs = []

    def body(env):
        runs.append(True)
        return InterruptedFinalizer()  # It is dropped after the run has ended.

    with pytest.raises(KeyboardInterrupt):
        explore(body, runs=planned_runs)
    assert len(runs) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "run"),
    [
        (KeyError, lambda fn: fn()),
        (KeyboardInterrupt, lambda fn: start(fn).join()),  # No signal lands off the main thread.
    ],
)
def test_other_errors_of_finalizers_reach_the_usual_hook(monkeypatch, kind, run):
    class Broken:
        def __del__(self):
            raise kind

    def drop():
        Broken()

    seen = []
    with monkeypatch.context() as patch:
        patch.setattr(sys, "unraisablehook", lambda details: seen.append(details.exc_type))
        with simulate():
            run(drop)
    assert seen == [kind]


@pytest.mark.slow
def test_ctrl_c_has_no_chance_to_leave_threadings_own_locks_taken():
    callers = set()

    def note_caller(frame, event, argument):
        if event == "call" and frame.f_code.co_name.endswith(("lock_acquire", "lock_release")):
            callers.add(frame.f_back.f_code.co_name)

    with simulate():
        sys.setprofile(note_caller)
        try:
            start(int).join()
            threading.Lock().acquire()
        finally:
            sys.setprofile(None)
    assert sys._getframe().f_code.co_name in callers
    assert not callers & {"start", "_stop"}


@pytest.mark.slow
def test_two_hundred_blocks_leak_nothing():
    result = run_python("""
        import gc, os
        def block(seed):
            try:
                with simulate(seed) as env:
                    threading.Thread(target=time.sleep, args=[99], daemon=seed % 2).start()
                    env.schedule_every(1, int)
                    env.advance(2)
                    if seed % 3 == 0:
                        raise KeyError
            except (KeyError, OSError):
                pass
        def usage():
            gc.collect()
            return len(gc.get_objects()), len(os.listdir("/proc/self/fd"))
        for seed in range(10):
            block(seed)
        before = usage()
        for seed in range(200):
            block(seed)
        after = usage()
        assert after[0] - before[0] < 100 and after[1] == before[1], (before, after)
        assert threading.active_count() == 1
        while len(os.listdir("/proc/self/task")) > 2:  # The fake's S3 endpoint keeps one thread.
            time.sleep(0.01)
    """)
    assert (result.returncode, result.stderr) == (0, "")
