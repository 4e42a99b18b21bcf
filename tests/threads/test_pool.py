import asyncio
import concurrent.futures
import contextvars
import random
import sys
import threading
import weakref

import pytest

from tests.threads.helpers import PATIENCE, run_script, wait_until
from tfenv import Env, ThreadOptions, errors
from tfenv.threads import _workers

env = Env()
BIG_STACK = ThreadOptions(stack_size=2**24)


@pytest.fixture
def gate():
    event = threading.Event()
    yield event
    event.set()


def occupy(pool, gate):
    future = pool.submit(gate.wait, PATIENCE)
    wait_until(future.running)
    return future


def blocked_submit(pool):
    thread = env.start_thread(pool.submit, abs, -3)
    with pytest.raises(errors.DeadlineExceededError):
        thread.join(0.05)
    return thread


def test_it_is_an_executor():
    async def through_asyncio():
        return await asyncio.get_running_loop().run_in_executor(pool, abs, -4)

    with env.new_thread_pool() as pool:
        assert isinstance(pool, concurrent.futures.Executor)
        assert pool.num_threads == env.cpu_count()
        assert list(pool.map(pow, range(50), [2] * 50)) == [n * n for n in range(50)]
        assert pool.submit(dict, fn=1, self=2).result() == {"fn": 1, "self": 2}
        assert asyncio.run(through_asyncio()) == 4


@pytest.mark.parametrize("settings", [{"num_threads": 0}, {"num_threads": 2.0}, {"max_queued": 0}])
def test_a_bad_size_is_named(settings):
    with pytest.raises(errors.InvalidArgumentError, match=next(iter(settings))):
        env.new_thread_pool(**settings)


def test_it_uses_all_its_threads_and_no_more():
    barrier = threading.Barrier(3, timeout=PATIENCE)

    def meet(_):
        barrier.wait()
        return threading.current_thread().name

    with env.new_thread_pool(3, name="w") as pool:
        assert set(pool.map(meet, range(30))) == {"w-0", "w-1", "w-2"}


def test_no_failure_of_a_task_or_its_callback_costs_a_worker(gate, caplog):
    with env.new_thread_pool(1) as pool:
        occupy(pool, gate).add_done_callback(sys.exit)
        pool.submit(int).add_done_callback(lambda future: pytest.fail())
        futures = [pool.submit(divmod, 1, 0), pool.submit(sys.exit), pool.submit(int)]
        gate.set()
    assert [type(each.exception()) for each in futures] == [
        ZeroDivisionError,
        SystemExit,
        type(None),
    ]
    assert [record.exc_info[0] for record in caplog.records] == [pytest.fail.Exception]


def test_each_task_has_its_submitters_context_alone():
    variable = contextvars.ContextVar("variable", default="unset")
    with env.new_thread_pool(1) as pool:
        pool.submit(variable.set, "leaked").result()
        assert pool.submit(variable.get).result() == "unset"
        variable.set("mine")
        assert pool.submit(variable.get).result() == "mine"


@pytest.mark.parametrize("make_room", ["finish", "cancel"])
def test_submit_waits_while_the_queue_is_full(gate, make_room):
    with env.new_thread_pool(1, max_queued=2) as pool:
        occupy(pool, gate)
        queued = [pool.submit(int), pool.submit(int)]
        submitter = blocked_submit(pool)
        gate.set() if make_room == "finish" else queued[1].cancel()
        late = submitter.join(PATIENCE)
        gate.set()
        assert late.result() == 3
        assert not concurrent.futures.wait(queued, PATIENCE).not_done


def test_a_worker_may_submit_to_a_full_queue():
    with env.new_thread_pool(1, max_queued=1) as pool:
        children = pool.submit(lambda: [pool.submit(abs, -n) for n in range(5)]).result(PATIENCE)
        assert [child.result() for child in children] == [0, 1, 2, 3, 4]


def test_many_submitters_lose_no_task_while_workers_come_and_go(monkeypatch):
    monkeypatch.setattr(_workers, "IDLE_SECONDS", 1e-6)
    ran = []

    def submit_many(first):
        for number in range(first, first + 300):
            future = pool.submit(ran.append, number)
            if number % 7 == 0:
                future.result(PATIENCE)

    with env.new_thread_pool(3, max_queued=2) as pool:
        for thread in [env.start_thread(submit_many, 300 * n) for n in range(6)]:
            thread.join()
    assert sorted(ran) == list(range(1800))


def test_shutdown_finishes_queued_work_and_refuses_more(gate):
    pool = env.new_thread_pool(1, name="old", max_queued=1)
    occupy(pool, gate)
    queued, submitter = pool.submit(abs, -1), blocked_submit(pool)
    pool.shutdown(wait=False)
    for late in submitter.join, lambda: pool.submit(int), lambda: pool.parallel_for(1, print):
        with pytest.raises(errors.FailedPreconditionError, match=r"'old'.*shut down") as caught:
            late()
        assert isinstance(caught.value, RuntimeError)
    gate.set()
    pool.shutdown()
    assert queued.result(0) == 1


@pytest.mark.parametrize("max_queued", [None, 5])
def test_shutdown_can_cancel_what_has_not_started(gate, max_queued):
    with env.new_thread_pool(1, max_queued=max_queued) as pool:
        running, queued = occupy(pool, gate), pool.submit(pytest.fail)
        pool.shutdown(wait=False, cancel_futures=True)
        assert concurrent.futures.wait([queued], 0).done == {queued}
        gate.set()
    assert (running.result(0), queued.cancelled()) == (True, True)


def test_a_task_may_shut_its_own_pool_down():
    pool = env.new_thread_pool(2)
    assert pool.submit(pool.shutdown).result(PATIENCE) is None


def test_idle_workers_leave_and_come_back(monkeypatch):
    monkeypatch.setattr(_workers, "IDLE_SECONDS", 0.01)
    with env.new_thread_pool(1) as pool:
        first = pool.submit(threading.current_thread).result()
        wait_until(lambda: not first.is_alive())
        assert pool.submit(threading.current_thread).result(PATIENCE) is not first


def test_a_dropped_pool_finishes_its_work_and_frees_its_threads(gate, monkeypatch):
    monkeypatch.setattr(_workers, "IDLE_SECONDS", 3600)
    pool = env.new_thread_pool(1, options=ThreadOptions(daemon=True))
    occupy(pool, gate)
    future = pool.submit(threading.current_thread)
    del pool
    gate.set()
    wait_until(lambda: not future.result().is_alive())


def test_an_idle_worker_keeps_nothing_alive():
    with env.new_thread_pool(1) as pool:
        argument = threading.Event()
        reference = weakref.ref(argument)
        pool.submit(lambda same: same, argument).result()
        del argument
        wait_until(lambda: reference() is None)


@pytest.mark.parametrize("options", [None, BIG_STACK])
def test_parallel_for_covers_the_range_once(options):
    rng = random.Random(0)
    with env.new_thread_pool(3, options=options) as pool:
        for _ in range(100):
            total, size, blocks = rng.randrange(60), rng.choice([None, 1, 7, 100]), []
            pool.parallel_for(total, lambda *block, seen=blocks: seen.append(block), size)
            assert [n for block in sorted(blocks) for n in range(*block)] == list(range(total))
            if size:
                assert sorted(begin for begin, _ in blocks) == list(range(0, total, size))


def test_parallel_for_is_parallel_and_carries_context():
    barrier, variable = threading.Barrier(3, timeout=PATIENCE), contextvars.ContextVar("variable")
    seen = []
    variable.set("caller")
    with env.new_thread_pool(3) as pool:
        pool.parallel_for(3, lambda *_: seen.append((barrier.wait(), variable.set("x").old_value)))
    assert sorted(seen) == [(0, "caller"), (1, "caller"), (2, "caller")]
    assert variable.get() == "caller"


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("options", [None, BIG_STACK])
def test_parallel_for_nests(threads, options):
    leaves = []

    def descend(path):
        if len(path) == 3:
            return leaves.append(path)
        return pool.parallel_for(4, lambda begin, _: descend((*path, begin)), 1)

    with env.new_thread_pool(threads, options=options, max_queued=1) as pool:
        descend(())
        pool.submit(descend, ())  # It is still at work when the pool shuts down.
    assert (len(leaves), len(set(leaves))) == (128, 64)


def test_parallel_for_nests_back_and_forth_between_pools_with_the_same_options():
    configured, leaves = Env(thread_options=BIG_STACK), []

    def descend(depth):
        if depth == 3:
            return leaves.append(depth)
        return pools[depth % 2].parallel_for(2, lambda *_: descend(depth + 1), 1)

    pools = [configured.new_thread_pool(1), configured.new_thread_pool(1)]
    descend(0)
    assert len(leaves) == 8


def test_parallel_for_keeps_to_the_workers_when_they_have_options():
    threads = set()
    with env.new_thread_pool(2, options=BIG_STACK) as pool:
        pool.parallel_for(50, lambda *_: threads.add(threading.current_thread()))
    assert threads and threading.current_thread() not in threads


def test_parallel_for_does_not_wait_for_a_busy_pool(gate):
    blocks = []
    with env.new_thread_pool(2) as pool:
        busy = [occupy(pool, gate), occupy(pool, gate)]
        pool.parallel_for(8, lambda *block: blocks.append(block), 4)
        assert all(future.running() for future in busy)
        gate.set()
    assert blocks == [(0, 4), (4, 8)]


def test_parallel_for_stops_at_an_error_but_waits_for_running_blocks():
    barrier, ended = threading.Barrier(2, timeout=PATIENCE), []

    def block(begin, end):
        if begin < 2:
            barrier.wait()
        if begin == 0:
            raise LookupError
        env.sleep(0.05)
        ended.append(begin)

    with env.new_thread_pool(2) as pool:
        with pytest.raises(LookupError):
            pool.parallel_for(10**12, block, 1)
        assert ended[:1] == [1]


def test_a_cancelled_parallel_for_does_not_look_finished(gate):
    with env.new_thread_pool(1, options=BIG_STACK) as pool:
        occupy(pool, gate)
        caller = env.start_thread(pool.parallel_for, 5, print)
        wait_until(lambda: pool._workers._queue)
        pool.shutdown(wait=False, cancel_futures=True)
        with pytest.raises(errors.CancelledError):
            caller.join(PATIENCE)
        gate.set()


@pytest.mark.parametrize(
    "arguments", [(-1, print), (1.5, print), (5, print, 0), (5, None), (5, asyncio.sleep)]
)
def test_parallel_for_refuses_bad_arguments(arguments):
    with pytest.raises(errors.InvalidArgumentError):
        env.new_thread_pool(1).parallel_for(*arguments)


def test_workers_restart_after_a_fork_and_no_task_runs_twice():
    script = """
        pool, gate = env.new_thread_pool(1, max_queued=1), threading.Event()
        pool.submit(gate.wait)
        pool.submit(print, "queued")
        if child := os.fork():
            os.waitpid(child, 0)
            gate.set()
        else:
            pool.submit(print, "child").result()
    """
    assert run_script(script).stdout.split() == ["child", "queued"]


def test_a_multiprocessing_child_finishes_its_tasks_and_exits():
    script = """
        import multiprocessing, tfenv.threads._workers
        tfenv.threads._workers.IDLE_SECONDS = 3600
        pool = env.new_thread_pool(2)
        late = lambda: (time.sleep(0.05), print("ran"))
        child = multiprocessing.get_context("fork").Process(target=pool.submit, args=(late,))
        pool.submit(int).result()
        child.start()
        child.join()
    """
    assert run_script(script).stdout == "ran\n"


@pytest.mark.parametrize("warm_up", ["pool = env.new_thread_pool(1); pool.submit(int)", "pool = 0"])
def test_a_thread_may_submit_after_the_main_thread_has_returned(warm_up):
    script = f"""
        {warm_up}
        def late():
            threading.main_thread().join()
            print((pool or env.new_thread_pool(1)).submit(abs, -7).result())
        threading.Thread(target=late).start()
    """
    assert run_script(script).stdout == "7\n"


def test_exit_waits_for_queued_work_but_not_for_idle_or_daemon_workers():
    script = """
        import tfenv.threads._workers
        tfenv.threads._workers.IDLE_SECONDS = 3600
        idle, busy = env.new_thread_pool(1), env.new_thread_pool(1)
        daemon = env.new_thread_pool(1, options=ThreadOptions(daemon=True))
        idle.submit(int).result()
        daemon.submit(time.sleep, 3600)
        busy.submit(threading.main_thread().join)
        busy.submit(print, "queued")
    """
    done = run_script(script)
    assert (done.stdout, done.stderr) == ("queued\n", "")
