"""A wait that something outside the block may end gets real time, and no other wait does."""

import asyncio
import concurrent.futures
import contextlib
import multiprocessing
import os
import queue
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import pytest

from tests.testing.sim.test_endings import run_python
from tests.testing.sim.test_sockets import post, serving
from tfenv import errors
from tfenv.testing import explore, simulate
from tfenv.testing._sim.core import real
from tfenv.testing._sim.core.active import current_scheduler

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:.*multi-threaded.*:DeprecationWarning"),
]


@contextlib.contextmanager
def older_pool():
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        yield pool


@contextlib.contextmanager
def older_loop():
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    asyncio.run_coroutine_threadsafe(asyncio.sleep(0), loop).result()
    try:
        yield loop
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


async def ask(url, delay, timeout):
    reader, writer = await asyncio.open_connection("127.0.0.1", int(url.rpartition(":")[2]))
    with contextlib.closing(writer):
        writer.write(f"POST /{delay} HTTP/1.0\r\n\r\n".encode())
        return await asyncio.wait_for(reader.readline(), timeout)


def test_an_async_client_gets_the_answer_of_an_older_server():
    with serving() as url:
        for seed in range(15):
            with simulate(seed):
                assert b" 200 " in asyncio.run(ask(url, 0.01, timeout=30))


def test_a_timeout_that_would_really_expire_still_does():
    with serving() as url, simulate(), pytest.raises(TimeoutError):
        asyncio.run(ask(url, 2, timeout=0.1))


def test_an_answer_that_is_owed_for_too_long_fails_the_block_and_is_no_timeout():
    with (
        serving() as url,
        pytest.raises(errors.DeadlineExceededError, match=r"for a socket.*pytest\.mark\.tfenv"),
        simulate(stuck_after=0.3),
        contextlib.suppress(TimeoutError),
    ):
        asyncio.run(ask(url, 2, timeout=30))


def test_an_older_pool_answers():
    with older_pool() as pool, simulate():
        for delay in [0] * 50 + [0.2]:
            assert pool.submit(time.sleep, delay).exception(timeout=30) is None


def test_an_older_thread_may_release_locks_while_the_block_changes_turns():
    locks, is_over, rounds = [threading.Lock() for _ in range(200)], [], []

    def release_them():
        while not is_over:
            for lock in locks:
                lock.acquire()
                lock.release()
            rounds.append(None)

    with ThreadPoolExecutor(1) as pool:
        releasing = pool.submit(release_them)
        try:
            with simulate():
                enough = len(rounds) + 300
                while len(rounds) < enough:
                    time.sleep(0.0001)
        finally:
            is_over.append(True)
    assert releasing.exception() is None


def test_an_older_pool_that_is_too_slow_fails_the_block():
    with (
        older_pool() as pool,
        pytest.raises(errors.DeadlineExceededError, match="for thread 'ThreadPoolExecutor"),
        simulate(stuck_after=0.2),
    ):
        concurrent.futures.wait([pool.submit(time.sleep, 1)], timeout=30)


@pytest.mark.parametrize("pause", [0, 0.01])
def test_polling_for_an_older_pool(pause):
    with older_pool() as pool, simulate(max_steps=5000):
        future, end = pool.submit(time.sleep, 0.3), time.monotonic() + 30
        while not future.done() and time.monotonic() < end:
            time.sleep(pause)
        assert future.done()


def test_an_older_event_loop_answers():
    with older_loop() as loop, simulate():
        future = asyncio.run_coroutine_threadsafe(asyncio.sleep(0.2, "late"), loop)
        assert future.result(timeout=30) == "late"


@pytest.mark.parametrize("kind", [queue.Queue, queue.SimpleQueue])
def test_an_older_thread_that_was_not_asked_fills_an_older_queue(kind):
    items = kind()
    timer = threading.Timer(0.3, items.put, ["unasked"])
    timer.start()
    with simulate():
        assert items.get(timeout=30) == "unasked"
    timer.join()


def test_the_last_act_of_the_last_older_thread_ends_a_wait():
    # A child has no older thread of the test runner's.
    result = run_python("""
        for _ in range(3):
            event = threading.Event()
            (timer := threading.Timer(0.15, event.set)).start()
            with simulate():
                assert event.wait()
            timer.join()
    """)
    assert result.returncode == 0, result.stderr


def compute(seconds):
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        pass


@pytest.mark.parametrize("seconds", [0, 0.1])
def test_wait_idle_waits_for_an_older_pool_and_passes_no_time(seconds):
    with older_pool() as pool, simulate(stuck_after=60) as env:
        for _ in range(3):
            future, start = pool.submit(compute, seconds), time.monotonic_ns()
            env.wait_idle()
            assert future.done() and time.monotonic_ns() == start


def test_wait_idle_fails_the_block_if_an_older_thread_never_blocks():
    with older_pool() as pool:
        time.sleep(0.1)  # On a busy machine the worker may take a while to come to rest.
        with (
            pytest.raises(errors.DeadlineExceededError, match="for thread 'ThreadPoolExecutor"),
            simulate(stuck_after=0.2) as env,
        ):
            pool.submit(compute, 1)
            env.wait_idle()


@pytest.mark.parametrize("pause", [None, 0.0001])
def test_time_passes_beside_an_older_thread_that_was_never_at_rest(pause):
    is_over = []

    def stir():
        while not is_over:
            time.sleep(pause) if pause else compute(0.001)

    (thread := threading.Thread(target=stir)).start()
    try:
        with simulate(stuck_after=0.5) as env:
            start = time.monotonic()
            for _ in range(100):
                env.advance(60)
            assert time.monotonic() - start == pytest.approx(6000)
    finally:
        is_over.append(True)
        thread.join()


@pytest.mark.parametrize("kind", [queue.Queue, queue.SimpleQueue])
def test_wait_idle_waits_again_for_a_worker_that_was_busy_at_first(kind):
    jobs, is_over, done = kind(), [], []

    def work():
        while not is_over:
            compute(0.001)
        while seconds := jobs.get(timeout=60):
            done.append(compute(seconds))

    (worker := threading.Thread(target=work)).start()
    try:
        with simulate(stuck_after=1) as env:
            env.wait_idle()
            is_over.append(True)
            real.time.sleep(0.5)
            jobs.put(0.02)
            env.wait_idle()
            assert done
    finally:
        is_over.append(True)
        jobs.put(None)
        worker.join()


def test_an_older_worker_is_heard_again_after_the_clock_has_gone_on_without_it():
    requests = queue.Queue()

    def serve():
        while True:
            with contextlib.suppress(queue.Empty):
                if (answer := requests.get(timeout=0.05)) is None:
                    return
                answer.set()

    (worker := threading.Thread(target=serve)).start()
    try:
        with simulate(stuck_after=0.5):
            for _ in range(2):
                time.sleep(3600)
                requests.put(answer := threading.Event())
                assert answer.wait(30)
    finally:
        requests.put(None)
        worker.join()


def test_an_older_thread_that_polls_finds_an_event_of_the_block():
    events = []

    def poll():
        while not events:
            time.sleep(0.1)
        events[0].set()

    thread = threading.Thread(target=poll)
    thread.start()
    with simulate():
        events.append(threading.Event())
        assert events[0].wait(30)
    thread.join()


def test_an_older_process_calls_the_blocks_listener_back():
    code = "import socket, time; port = input(); time.sleep(0.1)"
    code += "; socket.create_connection(('127.0.0.1', port))"
    ours, theirs = socket.socketpair()
    with (
        subprocess.Popen([sys.executable, "-Sc", code], stdin=theirs),
        ours,
        theirs,
        simulate(stuck_after=30),
        socket.create_server(("127.0.0.1", 0)) as listener,
    ):
        ours.sendall(b"%d\n" % listener.getsockname()[1])
        listener.settimeout(60)
        listener.accept()[0].close()


def test_an_outside_at_rest_is_not_waited_for():
    with older_pool() as pool, older_loop() as loop, serving(), simulate(stuck_after=20):
        pool.submit(int).result()
        asyncio.run_coroutine_threadsafe(asyncio.sleep(0), loop).result()
        start = time.monotonic()
        assert not threading.Event().wait(3600)
        assert time.monotonic() - start == pytest.approx(3600)
        assert not current_scheduler().outside.given_up


def test_jumps_read_no_stacks_while_the_outside_rests_and_notice_when_it_stirs(monkeypatch):
    looks, current_frames = [], sys._current_frames
    monkeypatch.setattr(sys, "_current_frames", lambda: looks.append(1) or current_frames())
    with older_pool() as pool, older_loop(), simulate():
        stop = threading.Event()
        (waiter := threading.Thread(target=stop.wait)).start()
        for _ in range(500):
            time.sleep(60)
        assert len(looks) < 100
        assert pool.submit(time.sleep, 0.1).result(timeout=30) is None
        stop.set()
        waiter.join()


def test_a_sleep_goes_on_without_a_silent_process_and_a_failure_says_so():
    with (
        pytest.raises(KeyError, match="went on without a process"),
        simulate(stuck_after=0.2),
        subprocess.Popen(["cat"], stdin=subprocess.PIPE),
    ):
        time.sleep(3600)
        raise KeyError


def test_a_sleep_gives_a_process_its_time(tmp_path):
    with simulate(), subprocess.Popen(["sh", "-c", "sleep 0.1; touch done"], cwd=tmp_path):
        time.sleep(30)
        assert (tmp_path / "done").exists()


@pytest.mark.parametrize("options", [{}, {"timeout": 60}, {"capture_output": True}])
def test_the_blocks_server_answers_a_process_that_is_being_awaited(options):
    code = "import sys, socket; socket.create_connection(('127.0.0.1', sys.argv[1])).recv(1)"
    with simulate(stuck_after=60) as env, socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, "-Sc", code, str(listener.getsockname()[1])]
        with env.start_thread(lambda: listener.accept()[0].close()):
            assert subprocess.run(command, **options).returncode == 0


def test_an_async_subprocess():
    async def main():
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        child = await asyncio.create_subprocess_exec("cat", **pipes)
        return await asyncio.wait_for(child.communicate(b"echo"), 30)

    with simulate():
        assert asyncio.run(main()) == (b"echo", None)


def test_a_thread_that_reads_an_outside_socket_holds_nobody_up():
    ours, theirs = socket.socketpair()
    with ours, theirs, simulate() as env:
        reader = env.start_thread(ours.recv, 9)
        env.wait_idle()
        theirs.sendall(b"hello")
        assert reader.join() == b"hello"


def test_requests_to_an_older_server_leave_a_schedule_repeatable():
    def body(env):
        with env.start_thread(post, f"{url}/0.002"), env.start_thread(post, f"{url}/0"):
            pass

    with serving() as url:
        assert explore(body, preempt="sync", max_preemptions=0).exhaustive


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_pool_of_processes_works_and_lets_python_exit(method):
    result = run_python(f"""
        import multiprocessing
        from concurrent.futures import ProcessPoolExecutor
        context = multiprocessing.get_context({method!r})
        with simulate(stuck_after=60):
            with ProcessPoolExecutor(2, context) as pool:
                assert list(pool.map(bytes, [b"x" * 300_000] * 3, timeout=60))[2][-1:] == b"x"
            with context.Pool(2) as pool:
                assert pool.map_async(abs, [-1, -2]).get(60) == [1, 2]
            never_shut_down = ProcessPoolExecutor(1, context)
            assert never_shut_down.submit(abs, -3).result() == 3
        assert never_shut_down.submit(abs, -4).result() == 4
    """)
    assert result.returncode == 0, result.stderr


def test_a_process_pool_that_is_too_slow_fails_the_block():
    pool = ProcessPoolExecutor(1, multiprocessing.get_context("fork"))
    with (
        pytest.raises(errors.DeadlineExceededError, match="for a process"),
        simulate(stuck_after=0.3),
    ):
        concurrent.futures.wait([pool.submit(time.sleep, 1)], timeout=30)
    pool.shutdown()


def test_a_thread_reads_a_queue_of_multiprocessing():
    with simulate() as env:
        items = multiprocessing.get_context("fork").Queue()
        readers = [env.start_thread(items.get) for _ in range(2)]
        env.wait_idle()
        items.put(os.getpid())
        items.put(os.getpid())
        assert [reader.join() for reader in readers] == [os.getpid()] * 2
        items.close()
        items.join_thread()


def test_blockbuster_does_not_see_the_simulators_own_reads():
    pytest.importorskip("blockbuster")
    result = run_python("""
        import asyncio, os
        from blockbuster import blockbuster_ctx
        async def main():
            child = await asyncio.create_subprocess_exec("true")
            await asyncio.wait_for(child.wait(), 30)
            await asyncio.sleep(3600)
        threading.Thread(target=threading.Event().wait, daemon=True).start()
        with simulate(), blockbuster_ctx():
            asyncio.run(main())
        # blockbuster leaves closures in built-in types, and Python 3.11 may crash as it frees them.
        os._exit(0)
    """)
    assert result.returncode == 0, result.stderr


def test_uvloop_is_refused_by_name():
    uvloop = pytest.importorskip("uvloop")
    loop = uvloop.new_event_loop()
    with pytest.raises(errors.UnimplementedError, match=r"uvloop\.Loop"), simulate():
        loop.call_soon(loop.stop)
        loop.run_forever()
    loop.close()
