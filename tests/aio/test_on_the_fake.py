"""`env.aio` on a FakeEnv, and in the simulator."""

import asyncio
import errno
import threading
import time

import pytest

from tfenv import Env, errors
from tfenv.fs import RetryingFileSystem
from tfenv.testing import FakeEnv, explore, simulate


def test_gathered_calls_go_in_order_so_that_faults_repeat():
    def failed():
        env = FakeEnv(seed=3)
        env.faults.add("open", probability=0.5)
        tops = ["/tmp", "s3://bucket"] * 50

        async def main():
            writes = [env.aio.write_file(f"{top}/{n}", b"") for n, top in enumerate(tops)]
            return await asyncio.gather(*writes, return_exceptions=True)

        return [isinstance(outcome, OSError) for outcome in asyncio.run(main())]

    first = failed()
    assert 20 < sum(first) < 80
    assert all(failed() == first for _ in range(10))


def test_delays_retries_and_sleeps_advance_the_clock():
    env = FakeEnv()
    env.write_file("s3://bucket/f", b"data")
    env.register_file_system("s3", RetryingFileSystem(env.get_file_system("s3"), clock=env.clock))
    env.faults.add("read", error=errno.ECONNRESET, nth=1, delay=5)
    assert asyncio.run(env.aio.read_file("s3://bucket/f")) == b"data"
    assert env.now_seconds() == 5
    asyncio.run(env.aio.sleep(3600))
    assert env.now_seconds() == 3605


def test_a_loop_on_another_thread_waits_for_the_clock_until_it_is_cancelled():
    env = FakeEnv()
    env.faults.add("stat", error=None, delay=60)

    async def main():
        task = asyncio.create_task(env.aio.stat("/tmp"))
        await asyncio.to_thread(env.clock.wait_for_sleepers)
        task.cancel()
        await asyncio.wait([task])
        return task.cancelled(), env.clock._sleeper_deadlines

    assert env.start_thread(asyncio.run, main()).join() == (True, [])
    assert env.now_seconds() == 0


def test_an_awaited_atomic_write_survives_every_power_cut():
    env = FakeEnv()
    env.write_file("/tmp/f", b"old")
    with env.record() as run:
        asyncio.run(env.aio.write_file("/tmp/f", b"new", atomic=True))
        run.mark("saved")
    found = {(state.marks, state.env.read_file("/tmp/f")) for state in run.crash_states()}
    assert found == {((), b"old"), ((), b"new"), (("saved",), b"new")}


@pytest.mark.slow
def test_slow_calls_overlap_in_virtual_time():
    with simulate() as env:
        env.write_file("s3://bucket/f", b"data")
        env.faults.add("read", error=None, delay=10)

        async def main():
            reads = [env.aio.read_file("s3://bucket/f") for _ in range(128)]
            await asyncio.gather(*reads, *(env.aio.sleep(15) for _ in range(100)))

        start = time.monotonic()
        asyncio.run(main())
        assert time.monotonic() - start == 20


@pytest.mark.slow
@pytest.mark.parametrize(
    ("path", "atomic", "left", "seconds"),
    [("/tmp/f", False, b"new!", 60), ("/tmp/f", True, b"old", 2), ("s3://b/f", False, b"old", 2)],
)
def test_a_timeout_in_the_middle_of_a_write(path, atomic, left, seconds):
    with simulate() as env:
        env.write_file(path, b"old")
        env.faults.add("write", error=None, when="partway", delay=60)
        start = time.monotonic()
        with pytest.raises(TimeoutError):
            asyncio.run(asyncio.wait_for(env.aio.write_file(path, b"new!", atomic=atomic), 2))
        assert (env.read_file(path), time.monotonic() - start) == (left, seconds)
        assert env.get_children(path[:-1]) == ["f"]
        env.wait_idle()
        assert not [each for each in threading.enumerate() if each.name.startswith("tfenv-aio")]


@pytest.mark.slow
def test_a_real_env_is_awaited_in_the_simulator(tmp_path):
    aio = Env().aio
    with simulate():
        start = time.monotonic()
        asyncio.run(aio.write_file(tmp_path / "f", b"data"))
        asyncio.run(aio.sleep(3600))
        assert time.monotonic() - start == 3600
    assert (tmp_path / "f").read_bytes() == b"data"


@pytest.mark.slow
def test_no_schedule_lets_a_cancelled_write_land_late_or_in_part():
    outcomes = set()

    def scenario(env):
        async def main():
            env.write_file("/tmp/f", b"old")
            task = asyncio.create_task(env.aio.write_file("/tmp/f", b"new"))
            await asyncio.sleep(0)
            task.cancel()
            await asyncio.wait([task])
            found = env.read_file("/tmp/f")
            await asyncio.sleep(5)
            assert env.read_file("/tmp/f") == found
            outcomes.add(found)

        asyncio.run(main())

    explore(scenario, runs=150)
    assert outcomes == {b"old", b"new"}


@pytest.mark.slow
def test_explore_finds_a_lost_update_between_tasks_and_none_with_versions():
    def scenario(env, *, checks):
        async def increment():
            while True:
                version = (await env.aio.file_info("s3://b/n")).version
                count = int(await env.aio.read_file("s3://b/n"))
                condition = {"if_version": version} if checks else {}
                try:
                    return await env.aio.write_file("s3://b/n", b"%d" % (count + 1), **condition)
                except errors.AbortedError:
                    continue

        async def main():
            await asyncio.gather(increment(), increment())

        env.write_file("s3://b/n", b"0")
        asyncio.run(main())
        assert env.read_file("s3://b/n") == b"2"

    with pytest.raises(AssertionError):
        explore(lambda env: scenario(env, checks=False), runs=30)
    explore(lambda env: scenario(env, checks=True), runs=30)
