import contextlib
import contextvars
import ctypes
import dataclasses
import errno
import gc
import math
import mmap
import os
import sys
import threading
from pathlib import Path

import pytest

from tests.threads.helpers import PATIENCE, run_script, wait_until
from tfenv import Env, ThreadOptions, errors
from tfenv.threads import _launch

MIB = 2**20
env = Env()


def own_stack_and_guard():
    libc = ctypes.CDLL(None)
    libc.pthread_self.restype = ctypes.c_void_p
    attributes = ctypes.create_string_buffer(256)
    stack, guard = ctypes.c_size_t(), ctypes.c_size_t()
    assert libc.pthread_getattr_np(ctypes.c_void_p(libc.pthread_self()), attributes) == 0
    libc.pthread_attr_getstacksize(attributes, ctypes.byref(stack))
    libc.pthread_attr_getguardsize(attributes, ctypes.byref(guard))
    libc.pthread_attr_destroy(attributes)
    return stack.value, guard.value


def own_kernel_name():
    return Path(f"/proc/self/task/{threading.get_native_id()}/comm").read_text()[:-1]


def fail():
    raise LookupError("from the thread")


@pytest.fixture(params=["thread", "pool"])
def run(request):
    """Call a function on a new thread, or on a new pool's worker."""

    def on_thread(fn, env=env, **settings):
        return env.start_thread(fn, **settings).join()

    def on_pool(fn, env=env, **settings):
        with env.new_thread_pool(1, **settings) as pool:
            return pool.submit(fn).result()

    return on_thread if request.param == "thread" else on_pool


@pytest.fixture
def reported(monkeypatch):
    seen = []
    monkeypatch.setattr(threading, "excepthook", lambda args: seen.append(args.exc_type))
    return seen


@pytest.fixture
def numa_nodes(tmp_path, monkeypatch):
    """Node 1 has one of this process's CPUs, node 2 has none, and node 10 has only memory."""
    cpu = max(os.sched_getaffinity(0))
    for node, cpus in {1: f"{cpu},9000-9003", 2: "9004-9007", 10: ""}.items():
        (tmp_path / f"node{node}").mkdir()
        (tmp_path / f"node{node}/cpulist").write_text(cpus + "\n")
    monkeypatch.setattr(_launch, "NUMA_NODES", str(tmp_path))
    return cpu


def test_options_default_to_the_systems_and_are_frozen():
    assert dataclasses.astuple(env.thread_options) == (0, 0, -1, False)
    with pytest.raises(dataclasses.FrozenInstanceError):
        env.thread_options.daemon = True


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("stack_size", -1),
        ("stack_size", 100),
        ("stack_size", 1e6),
        ("guard_size", -1),
        ("numa_node", -2),
        ("numa_node", True),
        ("daemon", "no"),
    ],
)
def test_a_bad_option_is_named(name, value):
    with pytest.raises(errors.InvalidArgumentError, match=name):
        ThreadOptions(**{name: value})


@pytest.mark.parametrize("settings", [{"name": "a\0b"}, {"name": 5}, {"options": {"daemon": True}}])
def test_a_bad_argument_is_named(run, settings):
    with pytest.raises(errors.InvalidArgumentError, match=next(iter(settings))):
        run(pytest.fail, **settings)


def test_a_result_in_place_of_a_function_is_refused(run):
    with pytest.raises(errors.InvalidArgumentError, match="callable"):
        run(None)


# The C library may reuse a finished thread's stack of up to four times the size.
@pytest.mark.parametrize("size", [MIB // 2 + 1, 100 * MIB])
def test_the_stack_size_takes_effect(run, size):
    stack, _ = run(own_stack_and_guard, options=ThreadOptions(stack_size=size))
    assert size <= stack < 5 * size


def test_the_envs_options_apply_unless_others_are_given(run):
    configured = Env(thread_options=ThreadOptions(stack_size=100 * MIB, daemon=True))

    def look():
        return own_stack_and_guard()[0] >= 100 * MIB, threading.current_thread().daemon

    assert run(look, configured) == (True, True)
    assert run(look, configured, options=ThreadOptions(stack_size=MIB)) == (False, False)


def test_the_process_wide_stack_size_is_restored_even_after_a_failure(run):
    threading.stack_size(3 * MIB)
    try:
        run(int, options=ThreadOptions(stack_size=MIB))
        with pytest.raises(errors.ResourceExhaustedError, match="stack of"):
            run(pytest.fail, options=ThreadOptions(stack_size=2**60))
        with pytest.raises(errors.InvalidArgumentError, match="stack_size"):
            run(pytest.fail, options=ThreadOptions(stack_size=2**70))
    finally:
        assert threading.stack_size(0) == 3 * MIB


def test_concurrent_starts_each_get_their_own_size():
    def start_many(size):
        options = ThreadOptions(stack_size=size)
        return {env.start_thread(own_stack_and_guard, options=options).join()[0] for _ in range(30)}

    small, default, large = (env.start_thread(start_many, n) for n in (MIB // 4, 0, 500 * MIB))
    assert max(small.join()) < min(default.join()) <= max(default.join()) < min(large.join())


def test_a_guard_is_honoured_or_refused(run):
    _, guard = run(own_stack_and_guard, options=ThreadOptions(guard_size=mmap.PAGESIZE))
    assert guard >= mmap.PAGESIZE
    with pytest.raises(errors.UnimplementedError, match="guard_size"):
        run(pytest.fail, options=ThreadOptions(guard_size=MIB))


def test_a_numa_node_pins_that_thread_alone(run, numa_nodes):
    before = os.sched_getaffinity(0)
    assert run(lambda: os.sched_getaffinity(0), options=ThreadOptions(numa_node=1)) == {numa_nodes}
    assert os.sched_getaffinity(0) == before
    assert run(env.cpu_count, options=ThreadOptions(numa_node=1)) == env.cpu_count()


def test_this_machines_first_numa_node(run):
    cpus = {int(path.name[3:]) for path in Path(_launch.NUMA_NODES).glob("node0/cpu[0-9]*")}
    if not (expected := cpus & os.sched_getaffinity(0)):
        pytest.skip("this process has no CPU on a NUMA node 0")
    assert run(lambda: os.sched_getaffinity(0), options=ThreadOptions(numa_node=0)) == expected


def test_an_unusable_numa_node_is_refused(run, numa_nodes, monkeypatch):
    with pytest.raises(errors.InvalidArgumentError, match=r"no NUMA node 7; .* has 1, 2, 10"):
        run(pytest.fail, options=ThreadOptions(numa_node=7))
    for node in 2, 10:
        with pytest.raises(errors.FailedPreconditionError, match="no CPU"):
            run(pytest.fail, options=ThreadOptions(numa_node=node))

    def forbidden(*args):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "sched_setaffinity", forbidden)
    with pytest.raises(errors.PermissionDeniedError):
        run(pytest.fail, options=ThreadOptions(numa_node=1))
    monkeypatch.delattr(os, "sched_setaffinity")
    with pytest.raises(errors.UnimplementedError):
        run(pytest.fail, options=ThreadOptions(numa_node=1))


@pytest.mark.parametrize(
    ("name", "shown"),
    [("saver", "saver"), ("x" * 40, "x" * 15), ("é" * 9, "é" * 7), ("a\nb\udc80", "a?b?")],
)
def test_the_kernel_has_the_name(name, shown):
    own = own_kernel_name()
    thread = env.start_thread(own_kernel_name, name=name)
    assert (thread.join(), thread.name, own_kernel_name()) == (shown, name, own)


def test_default_names_and_a_pools():
    assert env.start_thread(own_kernel_name).join() == "own_kernel_name"
    with env.new_thread_pool(1, name="io") as pool:
        assert pool.submit(own_kernel_name).result() == "io-0"


def test_context_variables_carry_over_but_not_back(run):
    variable = contextvars.ContextVar("variable")
    variable.set("caller")
    assert run(lambda: variable.set("thread").old_value) == "caller"
    assert variable.get() == "caller"


@pytest.mark.slow
def test_join_gives_the_result_or_the_exception_every_time(reported):
    good, bad = env.start_thread(divmod, 7, 2), env.start_thread(fail)
    for timeout in None, math.inf, 1e12:
        assert good.join(timeout) == (3, 1)
        with pytest.raises(LookupError) as caught:
            bad.join(timeout)
        assert caught.traceback[-1].name == "fail"
    del bad, caught
    gc.collect()
    assert reported == []


def test_a_timeout_leaves_the_thread_joinable():
    gate = threading.Event()
    thread = env.start_thread(gate.wait, PATIENCE, name="slow")
    with pytest.raises(errors.DeadlineExceededError, match="slow"):
        thread.join(0.01)
    with pytest.raises(errors.InvalidArgumentError, match="timeout"):
        thread.join(-1)
    assert thread.is_alive()
    gate.set()
    assert thread.join() is True


def test_a_thread_cannot_join_itself():
    gate = threading.Event()
    thread = env.start_thread(lambda: gate.wait() and thread.join())
    gate.set()
    with pytest.raises(errors.FailedPreconditionError, match="itself"):
        thread.join()


def test_with_joins_and_raises_only_what_is_not_yet_seen(reported):
    with env.start_thread(env.sleep, 0.01) as thread:
        pass
    assert not thread.is_alive()
    with pytest.raises(LookupError), env.start_thread(fail):
        pass
    with env.start_thread(fail) as thread, pytest.raises(LookupError):
        thread.join()
    assert reported == []


def test_when_the_block_and_the_thread_both_fail_neither_is_lost(reported):
    with pytest.raises(ZeroDivisionError), env.start_thread(fail):
        divmod(1, 0)
    assert reported == [LookupError]


@pytest.mark.parametrize("drop_first", [True, False])
def test_an_unjoined_exception_is_reported_once_the_handle_is_gone(reported, drop_first):
    gate = threading.Event()
    handles = [env.start_thread(lambda: gate.wait() and fail())]
    if not drop_first:
        gate.set()
        wait_until(lambda: not handles[0].is_alive())
        assert reported == []
    handles.clear()
    gate.set()
    wait_until(lambda: reported)
    assert reported == [LookupError]


def test_an_unjoined_exception_is_reported_at_exit():
    printed = run_script("kept = env.start_thread(divmod, 1, 0, name='doomed')").stderr
    assert printed.count("ZeroDivisionError") == 1
    assert "doomed" in printed


def test_an_exit_reaches_join_and_is_no_failure(reported):
    with pytest.raises(SystemExit):
        env.start_thread(sys.exit, 3).join()
    assert reported == []


def test_exit_waits_for_all_but_daemons():
    script = """
        env.start_thread(time.sleep, 3600, options=ThreadOptions(daemon=True))
        env.start_thread(lambda: (threading.main_thread().join(), print("finished")))
    """
    assert run_script(script).stdout == "finished\n"


def test_after_a_fork_new_threads_work_and_the_parents_cannot_be_joined():
    script = """
        gate = threading.Event()
        old = env.start_thread(gate.wait)
        if child := os.fork():
            os.waitpid(child, 0)
            gate.set()
        else:
            print(env.start_thread(abs, -1).join())
            try:
                old.join()
            except errors.FailedPreconditionError as error:
                print(error)
    """
    assert run_script(script).stdout == "1\nthread 'wait' belongs to the parent process\n"


@pytest.mark.parametrize(
    ("start", "wait", "check"),
    [
        ("env.start_thread(work)", "it.join()", "assert it.is_alive() and times_out(it)"),
        ("env.new_thread_pool(1); it.submit(work)", "it.shutdown()", "pass"),
    ],
)
def test_a_wait_that_ctrl_c_interrupted_can_be_repeated(start, wait, check):
    run_script(f"""
        import signal
        stop, done, main = threading.Event(), [], threading.get_ident()
        signal.signal(signal.SIGINT, signal.default_int_handler)

        def work():
            while sys._current_frames()[main].f_code.co_name not in (
                "_wait_for_tstate_lock" if sys.version_info < (3, 13) else "join",
            ):
                time.sleep(0.001)
            time.sleep(0.05)
            signal.pthread_kill(main, signal.SIGINT)
            stop.wait(5)
            time.sleep(0.05)
            done.append(True)

        def times_out(thread):
            try:
                thread.join(0.02)
            except TimeoutError:
                return True

        it = {start}
        try:
            {wait}
        except KeyboardInterrupt:
            {check}
            stop.set()
            {wait}
        assert done and stop.is_set()
    """)


@pytest.mark.slow
@pytest.mark.explore(runs=100)
def test_a_join_takes_no_longer_than_its_timeout_when_the_thread_ends_just_then(sim_env):
    began = sim_env.now_nanos()
    with sim_env.start_thread(sim_env.sleep, 1) as thread, contextlib.suppress(TimeoutError):
        thread.join(1)
    assert sim_env.now_nanos() - began == 10**9
