"""The plugin, in pytest processes of its own."""

import re
import shlex

import pytest

pytestmark = pytest.mark.slow

RACE = """
    import threading, time, pytest
    from tfenv.testing import explore

    def race(env):
        lock, total = threading.Lock(), [0]
        def add():
            with lock:
                value = total[0]
            with lock:
                total[0] = value + 1
        with env.start_thread(add), env.start_thread(add):
            pass
        assert total == [2]
"""


@pytest.fixture
def run(pytester):
    def run(code, *options):
        pytester.makepyfile(test_it=code)
        return pytester.runpytest_subprocess("--strict-markers", *options, timeout=200)

    return run


def test_a_refusal_in_a_simulation_is_reported_once(run):
    result = run("""
        import pytest

        @pytest.fixture
        def recording(sim_env):
            with sim_env.record() as recording:
                sim_env.write_file("/tmp/f", b"data")
            return recording

        def test_it(recording, sim_env):
            for state in list(recording.crash_states()):
                sim_env.read_file("/tmp/f")
    """)
    result.assert_outcomes(failed=1)


def test_the_fixtures_need_no_configuration_and_fail_for_unfired_faults(run):
    result = run("""
        import sys, time
        from tfenv import Env

        def test_nothing_heavy_is_loaded_unasked():
            heavy = {"tfenv.testing._fake_env", "tfenv.testing._sim.core.real"}
            assert not heavy & set(sys.modules)

        def test_fake(fake_env):
            assert Env.default() is fake_env and fake_env.now_seconds() == 0
            fake_env.faults.add("sync", "*.wal")

        def test_sim(sim_env):
            time.sleep(86_400)
            assert Env.default() is sim_env and time.time() == 946_684_800 + 86_400
            sim_env.faults.add("sync", "*.log")

        def test_host(sim_env):
            db = sim_env.add_host("db")
            db.faults.add("write", "/misspelt")
            db.power_cut()

        def test_intended(fake_env):
            fake_env.faults.add("sync").remove()
            fake_env.faults.add("stat", probability=0)
            fake_env.stat("/")
            assert fake_env.faults.add("write").hits == 0

        def test_a_failure_is_told_once(fake_env):
            fake_env.faults.add("sync")
            assert False

        def test_afterwards():
            assert Env.default().now_seconds() > 1_500_000_000
    """)
    result.assert_outcomes(passed=6, errors=3, failed=1)
    result.stdout.fnmatch_lines([f"E*{path}*never fired*" for path in (".wal", ".log", "misspelt")])
    assert not re.search(r"in 8640\d", result.stdout.str())


def test_each_ending_fails_its_own_test_and_no_other(run):
    result = run("""
        import threading, time, unittest, pytest

        def test_deadlock(sim_env):
            threading.Event().wait()

        def test_leftover(sim_env, tmp_path, fake_env):
            threading.Thread(target=time.sleep, args=[9]).start()

        def test_exception(sim_env):
            threading.Thread(target=lambda: 1 / 0).start()
            time.sleep(1)

        def test_assertion(sim_env):
            threading.Thread(target=time.sleep, args=[9]).start()
            assert 1 == 2

        def test_skip(sim_env):
            threading.Thread(target=time.sleep, args=[9]).start()
            pytest.skip()

        @pytest.mark.usefixtures("sim_env")
        class TestOldStyle(unittest.TestCase):
            def test_sleep(self):
                time.sleep(86_400)

        def test_afterwards():
            assert threading.active_count() == 1
    """)
    result.assert_outcomes(failed=4, skipped=1, passed=2)
    result.stdout.fnmatch_lines(
        ["E*DeadlockError*", "E*left over*", "E*ZeroDivisionError*", "E*assert 1 == 2"]
    )


def test_a_fixture_that_takes_sim_env_lives_in_the_simulation(run):
    result = run("""
        import threading, time, pytest

        @pytest.fixture
        def beats(sim_env):
            stop, beats = threading.Event(), []
            def beat():
                while not stop.wait(30):
                    beats.append(1)
            with sim_env.start_thread(beat):
                yield beats
                time.sleep(3600)
                stop.set()

        def test_beats(beats):
            time.sleep(100)
            assert len(beats) == 3

        def test_deadlock(beats):
            raise KeyError
    """)
    result.assert_outcomes(passed=1, failed=1)


def test_the_printed_command_replays_a_marked_test_and_a_direct_call(run, pytester):
    result = run(
        RACE
        + """
    class TestRaces:
        @pytest.mark.parametrize("label", ["two words"])
        @pytest.mark.explore(runs=300, preempt="lines")
        def test_marked(self, label, sim_env):
            print("body ran")
            race(sim_env)

    def test_direct():
        explore(lambda env: None, runs=1)
        explore(lambda env: (print("body ran"), race(env)))
    """
    )
    result.assert_outcomes(failed=2)
    commands = set(re.findall(r"^E? +pytest (.*)", result.stdout.str(), re.MULTILINE))
    assert len(commands) == 2
    for command in commands:
        again = pytester.runpytest_subprocess(*shlex.split(command))
        again.assert_outcomes(failed=1)
        assert again.stdout.lines.count("body ran") == 1
        assert command in again.stdout.str()


@pytest.mark.parametrize("mark", ["", "@pytest.mark.anyio"])
def test_the_marker_takes_an_async_test(run, mark):
    result = run(f"""
        import asyncio, pytest

        @pytest.fixture
        def anyio_backend():
            return "asyncio"

        async def first_to_wake(*delays):
            order = []
            async def sleep(number):
                await asyncio.sleep(delays[number])
                order.append(number)
            await asyncio.gather(sleep(0), sleep(1))
            return order[0]

        {mark}
        @pytest.mark.explore(runs=20)
        @pytest.mark.parametrize("delay", [3600, 3601])
        async def test_order(sim_env, delay):
            assert await first_to_wake(3600, delay) == 0
    """)
    result.assert_outcomes(passed=1, failed=1, warnings=0)
    result.stdout.fnmatch_lines(["*pytest*test_order?3600?*--tfenv-replay=*"])


def test_the_marker_warns_of_a_search_that_was_cut_short(run):
    result = run("""
        import pytest

        @pytest.mark.explore(runs=2, max_preemptions=1)
        @pytest.mark.parametrize("threads", [0, 3])
        def test_it(sim_env, threads):
            for thread in [sim_env.start_thread(int) for _ in range(threads)]:
                thread.join()
    """)
    result.assert_outcomes(passed=2, warnings=1)
    result.stdout.fnmatch_lines(["*stopped after 2 runs, and was not exhaustive*"])


def test_misuse_is_explained(run):
    result = run("""
        import unittest, pytest

        @pytest.fixture
        def service(sim_env):
            pass

        @pytest.mark.explore
        class TestOldStyle(unittest.TestCase):
            def test_it(self):
                pass

        @pytest.mark.explore
        def test_with_a_dependent_fixture(sim_env, service):
            pass

        @pytest.mark.explore(runs=0)
        def test_with_no_runs(sim_env):
            pass
    """)
    result.assert_outcomes(errors=2, failed=1)
    result.stdout.fnmatch_lines(["*needs a plain test function*", "*'service' takes sim_env*"])
    run("", "--tfenv-replay=junk").stderr.fnmatch_lines(["*not a replay token*"])


def test_with_coverage_xdist_and_timeout(run):
    result = run(
        RACE
        + """
    def test_day(sim_env):
        def beat():
            for _ in range(24):
                time.sleep(3600)
        sim_env.start_thread(beat).join()
        import sys
        assert type(getattr(sys.gettrace(), "unlock_data", len)) is type(len)

    @pytest.mark.parametrize("preempt", ["sync", "lines"])
    def test_race(preempt):
        from tfenv.testing import ScheduleFailure, replay
        with pytest.raises(ScheduleFailure) as caught:
            explore(race, preempt=preempt)
        with pytest.raises(ScheduleFailure):
            replay(race, caught.value.token)
        assert "shrunk" in str(caught.value)

    @pytest.mark.timeout(1, func_only=True)
    @pytest.mark.explore(runs=10**9)
    def test_times_out(sim_env):
        sim_env.start_thread(time.sleep, 1).join()
    """,
        *("-n2", "--cov=test_it", "--cov=tfenv", "--timeout=100"),
    )
    result.assert_outcomes(passed=3, failed=1)
    result.stdout.fnmatch_lines(["E*Timeout*", "test_it.py *100%"])
    assert "ScheduleFailure: " not in result.stdout.str()


def test_a_timeout_that_lands_in_a_finalizer_fails_the_test(run):
    result = run("""
    import signal, time, pytest

    class TimesOut:
        def __del__(self):
            signal.raise_signal(signal.SIGALRM)

    @pytest.mark.timeout(100, method="signal")
    def test_it(sim_env):
        TimesOut()
        time.sleep(1)
    """)
    result.stdout.fnmatch_lines(["FAILED test_it.py::test_it - Failed: Timeout*"])


@pytest.mark.parametrize("core", ["ctrace", "pytrace"])
def test_coverages_own_lock_is_never_a_switch_point(run, monkeypatch, core):
    monkeypatch.setenv("COVERAGE_CORE", core)
    result = run(
        """
    import pytest
    from concurrent.futures import ThreadPoolExecutor

    @pytest.mark.explore(runs=30)
    def test_pool(sim_env):
        with ThreadPoolExecutor(2) as pool:
            def submit():
                return list(pool.map(abs, [-1, -2]))
            threads = [sim_env.start_thread(submit) for _ in range(2)]
            assert [thread.join() for thread in threads] == [[1, 2]] * 2
    """,
        "--cov=tfenv",
    )
    result.assert_outcomes(passed=1)


def test_fake_env_beside_sim_env_is_the_same_env(run):
    result = run("""
        import time, pytest
        from tfenv import Env

        @pytest.fixture
        def service(fake_env):
            yield
            fake_env.start_thread(time.sleep, 3600).join()

        def test_one_order(sim_env, fake_env):
            assert fake_env is sim_env is Env.default()

        def test_through_a_fixture(service, sim_env):
            assert sim_env is Env.default()
    """)
    result.assert_outcomes(passed=2)


def test_a_patch_that_outlives_the_simulation_leaves_no_stand_in(run):
    result = run("""
        import time
        real = [time.time]

        def test_patches(monkeypatch, sim_env):
            monkeypatch.setattr(time, "time", lambda: 5)

        def test_afterwards():
            assert time.time is real[0]
    """)
    result.assert_outcomes(passed=2)


def test_an_async_test_fails_on_what_asyncio_would_only_log(run):
    result = run("""
        import asyncio, pytest

        @pytest.mark.explore
        async def test_callback(sim_env):
            loop = asyncio.get_running_loop()
            future = loop.create_future()
            loop.call_later(1, future.set_result, 1)
            loop.call_later(1, future.cancel)
            await asyncio.sleep(2)

        @pytest.mark.explore
        async def test_task(sim_env):
            async def job():
                raise KeyError("lost")
            asyncio.create_task(job())
            await asyncio.sleep(1)
    """)
    result.assert_outcomes(failed=2)
    result.stdout.fnmatch_lines(["*failed with InvalidStateError*", "*failed with KeyError*"])
    result.stdout.no_fnmatch_line("*MainThread*_pytest*")
    result.stdout.no_fnmatch_line("*(in a library)")


def test_an_async_test_fails_on_a_task_that_is_kept_and_never_awaited(run):
    result = run("""
        import asyncio, pytest

        class Service:
            def __init__(self):
                self.task = asyncio.create_task(self.work())

            async def work(self):
                await asyncio.sleep(1)
                raise KeyError("lost")

        @pytest.mark.explore(runs=5)
        async def test_unseen(sim_env):
            service = Service()
            await asyncio.sleep(2)

        @pytest.mark.explore(runs=5)
        async def test_awaited_or_still_running(sim_env):
            service = Service()
            with pytest.raises(KeyError):
                await service.task
            other = Service()
    """)
    result.assert_outcomes(failed=1, passed=1)
    result.stdout.fnmatch_lines(["*_ test_unseen _*", "*failed with KeyError*"])
