import asyncio
import functools
import gc
import inspect
import pickle
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import tfenv
from tests.threads.helpers import PATIENCE, run_script, wait_until
from tfenv import Env, use_env
from tfenv.cache import cached
from tfenv.errors import FailedPreconditionError, InvalidArgumentError
from tfenv.testing import FakeClock


@cached(max_age=10)
def stamp(label: str = "") -> int:
    """Tell the time."""
    return Env.default().now_seconds()


def test_a_function_decorated_at_import_follows_the_default_env():
    for start in 100, 500:
        with use_env(Env(clock=FakeClock(now=start))) as env:
            seen = [stamp()]
            for _ in range(2):
                env.sleep(10)
                seen.append(stamp())
            assert seen == [start, start, start + 20]
            assert (stamp.cache_info().hits, stamp.cache_info().misses) == (1, 2)


def test_it_still_looks_like_the_function():
    assert (stamp.__name__, stamp.__doc__) == ("stamp", "Tell the time.")
    assert str(inspect.signature(stamp)) == "(label: str = '') -> int"
    assert pickle.loads(pickle.dumps(stamp)) is stamp


def test_a_scripts_function_can_be_sent_to_a_worker():
    script = """
        import cloudpickle
        from tfenv.cache import cached
        double = cached(60)(lambda n: 2 * n)
        double(1)
        sent = cloudpickle.loads(cloudpickle.dumps(double))
        print(sent(4), sent(4), sent.cache_info().misses)
    """
    assert run_script(script).stdout == "8 8 1\n"


def test_arguments_are_the_key():
    function = cached(60)(lambda *args, **kwargs: object())
    first = function(1, a=2, self=3)
    assert function(1, self=3, a=2) is first
    assert len({first, function(1), function((1,)), function(1, ("a", 2), ("self", 3))}) == 4
    kept = function(1)
    assert function.cache.delete((1,))
    assert function(1) is not kept
    function.cache_clear()
    assert len(function.cache) == 0


def test_a_key_function_and_a_limit():
    total = cached(60, 1, key=lambda numbers: len(numbers))(sum)
    assert [total([1]), total([5]), total([2, 2]), total([5])] == [1, 1, 4, 5]


def test_methods():
    class Account:
        @cached(60)
        def token(self, scope):
            return object()

        @classmethod
        @cached(60)
        def default(cls):
            return cls()

        @property
        @cached(60)
        def key(self):
            return object()

    one, two = Account(), Account()
    token = one.token("read")
    assert token is one.token("read") is not two.token("read")
    assert one.key is one.key is not two.key
    assert Account.default() is one.default()
    one.token.cache_clear()
    assert one.token("read") is not token


def test_misuse_is_explained():
    def generator():
        yield

    for decorate, explanation in [
        (lambda: cached(print), "needs an age"),
        (lambda: cached(-1), "max_age"),
        (lambda: cached(1, key="id"), "key"),
        (lambda: cached(1)(generator), "generator"),
        (lambda: cached(1)(staticmethod(print)), "@staticmethod above"),
        (lambda: cached(1)(5), "needs a function"),
    ]:
        with pytest.raises(InvalidArgumentError, match=explanation):
            decorate()


class Service:
    """An async function that waits at a gate, and notes what becomes of each call."""

    def __init__(self):
        self.gate, self.history = asyncio.Event(), []
        self.fetch = cached(60)(self)

    async def __call__(self, divisor):
        self.history.append("began")
        try:
            await self.gate.wait()
        except asyncio.CancelledError:
            self.history.append("cancelled")
            raise
        return 12 // divisor

    async def start(self, callers, divisor=3):
        tasks = [asyncio.create_task(self.fetch(divisor)) for _ in range(callers)]
        await settle()
        return tasks


async def settle():
    for _ in range(10):
        await asyncio.sleep(0)


def in_event_loop(test):
    @functools.wraps(test)
    def run(*args, **kwargs):
        asyncio.run(asyncio.wait_for(test(*args, **kwargs), PATIENCE))

    return run


def test_the_result_is_cached_and_not_the_coroutine():
    @cached(60)
    async def fetch():
        return object()

    assert inspect.iscoroutinefunction(fetch)
    assert asyncio.run(fetch()) is asyncio.run(fetch())


@pytest.mark.parametrize("cancelled", [0, 1])
@in_event_loop
async def test_a_cancelled_caller_does_not_fail_the_others(cancelled):
    service = Service()
    tasks = await service.start(4)
    quitter = tasks.pop(cancelled)
    quitter.cancel()
    await settle()
    assert quitter.cancelled()
    service.gate.set()
    assert await asyncio.gather(*tasks, service.fetch(3)) == [4] * 4
    assert service.history == ["began"]


@in_event_loop
async def test_the_last_caller_to_leave_cancels_the_work():
    service = Service()
    for task in await service.start(2):
        task.cancel()
    await settle()
    service.gate.set()
    assert await service.fetch(3) == 4
    assert service.history == ["began", "cancelled", "began"]


@pytest.mark.parametrize("steps", [1, 5])
@in_event_loop
async def test_if_the_work_itself_is_cancelled_another_caller_takes_over(steps):
    service = Service()
    before = asyncio.all_tasks()
    first, second = (asyncio.create_task(service.fetch(3)) for _ in range(2))
    for _ in range(steps):
        await asyncio.sleep(0)
    [work] = asyncio.all_tasks() - before - {first, second}
    work.cancel()
    service.gate.set()
    assert await second == 4


@pytest.mark.slow
@in_event_loop
async def test_an_async_error_is_shared_and_not_cached(caplog):
    service = Service()
    tasks = await service.start(3, divisor=0)
    service.gate.set()
    for task in [*tasks, service.fetch(0)]:
        with pytest.raises(ZeroDivisionError):
            await task
    gc.collect()
    assert (service.history, caplog.records) == (["began", "began"], [])


@in_event_loop
async def test_a_clear_during_an_async_load_keeps_its_result_out():
    service = Service()
    [task] = await service.start(1)
    service.fetch.cache_clear()
    service.gate.set()
    assert (await task, len(service.fetch.cache)) == (4, 0)


@in_event_loop
async def test_an_async_function_that_awaits_its_own_key_raises():
    @cached(60)
    async def circular():
        await asyncio.gather(circular())

    with pytest.raises(FailedPreconditionError):
        await circular()


def test_event_loops_on_several_threads_share_one_computation():
    gate = threading.Event()

    @cached(60)
    async def fetch():
        await asyncio.to_thread(gate.wait, PATIENCE)
        return object()

    threads = [Env().start_thread(asyncio.run, fetch()) for _ in range(3)]
    wait_until(lambda: fetch.cache_info().hits == 2)
    gate.set()
    assert len({thread.join(PATIENCE) for thread in threads}) == 1


def test_nobody_waits_for_a_computation_whose_loop_has_stopped():
    service, stopped = Service(), asyncio.new_event_loop()
    [task] = stopped.run_until_complete(service.start(1))
    service.gate.set()
    assert asyncio.run(asyncio.wait_for(service.fetch(3), PATIENCE)) == 4
    assert stopped.run_until_complete(task) == 4
    stopped.close()


TYPED = """
from typing import assert_type
from tfenv import Env
from tfenv.cache import CacheStats, ExpiringLRUCache, cached

@cached(60)
def size(path: str, *, fresh: bool = False) -> int: return 0

@cached(60)
async def fetch(url: str) -> bytes: return b""

class Client:
    @cached(60)
    def get(self, key: int) -> str: return ""
    @classmethod
    @cached(60)
    def shared(cls, key: int) -> float: return 0
    @staticmethod
    @cached(60)
    def parse(text: str) -> bool: return True
    @cached(60)
    async def pull(self) -> bytes: return b""
    @cached(60)
    def only(self, key: int, /) -> str: return ""
    @property
    @cached(60)
    def token(self) -> str: return ""

@cached(60)
def describe(cls: type) -> str: return ""

async def use(env: Env, cache: ExpiringLRUCache[str, int]) -> None:
    assert_type(size("a", fresh=True), int)
    assert_type(size.cache_info(), CacheStats)
    assert_type(await fetch("a"), bytes)
    assert_type(Client().get(1), str)
    assert_type(Client().get(key=1), str)
    assert_type(Client.get(Client(), 1), str)
    assert_type(Client.shared(1), float)
    assert_type(Client().shared(1), float)
    assert_type(Client.parse("a"), bool)
    assert_type(Client().parse("a"), bool)
    assert_type(await Client().pull(), bytes)
    assert_type(Client().only(1), str)
    assert_type(Client().token, str)
    assert_type(describe(int), str)
    assert_type(size(path="a"), int)
    Client().get.cache_clear()
    assert_type(cache.lookup("a"), int | None)
    assert_type(cache.get("a", 0), int)
    assert_type(env.start_thread(size, "a").join(), int)
    assert_type(env.new_thread_pool().submit(size, "a").result(), int)
    # Each of these must be an error, or its comment is one.
    size(1)  # type: ignore[arg-type]
    await fetch(1)  # type: ignore[arg-type]
    Client().get("a")  # type: ignore[arg-type]
    env.start_thread(size, 1)  # type: ignore[arg-type]
"""


@pytest.mark.slow
def test_mypy_sees_the_types_of_cached_functions_and_of_join(tmp_path):
    pytest.importorskip("mypy")
    (tmp_path / "typed.py").write_text(TYPED)
    options = ["--strict", "--follow-imports=silent", "--no-site-packages", "--cache-dir", tmp_path]
    done = subprocess.run(
        [sys.executable, "-m", "mypy", *options, tmp_path / "typed.py"],
        cwd=Path(tfenv.__file__).parents[1],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
