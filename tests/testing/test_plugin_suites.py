"""Whole suites in the simulator, with other people's plugins and fixtures of every scope."""

import pytest

pytestmark = pytest.mark.slow

PRELUDE = """
import asyncio, threading, time, unittest, pytest

def is_simulated():
    first, second, third = (time.monotonic_ns() for _ in range(3))
    return third - second == second - first in (0, 1000)
"""


@pytest.fixture
def run(pytester, monkeypatch):
    monkeypatch.setenv("PYTEST_ADDOPTS", "-p no:zarr -p no:hypothesispytest -p no:cov -p no:xdist")

    def run(code, *options, ini=""):
        lines = [line.removeprefix(" " * 8) for line in code.splitlines()]
        pytester.makepyfile(test_it=PRELUDE + "\n".join(lines))
        pytester.makeini(f"[pytest]\nasyncio_default_fixture_loop_scope = function\n{ini}")
        return pytester.runpytest_subprocess("--strict-markers", *options, timeout=200)

    return run


@pytest.mark.parametrize("by_ini", [False, True])
def test_the_switch_and_the_marker(run, by_ini):
    result = run(
        """
        import random
        from tfenv.testing import explore, simulate
        clocks, collected = (time.time,), time.time()

        @pytest.fixture(scope="module")
        def wide():
            assert not is_simulated()
            stop = threading.Event()
            thread = threading.Thread(target=stop.wait)
            thread.start()
            yield thread
            assert not is_simulated()
            stop.set()

        @pytest.fixture
        def narrow():
            time.sleep(3600)
            yield
            time.sleep(3600)

        def test_asks_late(narrow, request):
            request.getfixturevalue("wide")
            assert 3599 < clocks[0]() - collected < 3900

        def test_the_wide_fixture_lives_on(wide):
            assert wide.is_alive() and is_simulated()

        @pytest.mark.tfenv(simulate=False)
        def test_exempt():
            assert not is_simulated()

        @pytest.mark.tfenv(seed=7, now=5)
        class TestMarked:
            @pytest.mark.tfenv(now=50)
            def test_markers_add_up(self, sim_env):
                assert (time.time(), random.random()) == (50, random.Random(7).random())

        def test_blocks_of_its_own():
            with simulate(now=5):
                assert time.time() == 5
            explore(lambda env: time.sleep(1), runs=2)
            time.sleep(3600)
            assert is_simulated()

        def test_no_wait_seems_short():
            for clock in (time.time, time.monotonic) * 20:
                start = clock()
                time.sleep(0.1)
                assert 0.1 <= clock() - start < 0.10001

        def test_the_fake_is_as_it_was(fake_env):
            assert fake_env.now_seconds() == 0
        """,
        *([] if by_ini else ["--tfenv-simulate"]),
        ini="tfenv_simulate = true" * by_ini,
    )
    result.assert_outcomes(passed=7)


def test_the_marker_alone_and_the_setting_that_an_error_advises(run):
    result = run("""
        real_sleep = (time.sleep,)

        @pytest.mark.tfenv
        def test_marked():
            assert is_simulated()

        def test_unmarked():
            assert not is_simulated() and time.sleep is real_sleep[0]

        @pytest.mark.tfenv(max_steps=50)
        def test_long(sim_env):
            for _ in range(60):
                time.sleep(1)

        @pytest.mark.tfenv(sede=1)
        def test_misspelt():
            pass
        """)
    result.assert_outcomes(passed=2, failed=1, errors=1)
    result.stdout.fnmatch_lines(["*no argument 'sede'*", "*max_steps=50*pytest.mark.tfenv*"])


def test_the_heap_is_scanned_once_for_a_row_of_tests(run):
    result = run("""
        import gc
        scans, get_objects = [], gc.get_objects
        gc.get_objects = lambda: scans.append(1) or get_objects()

        @pytest.mark.parametrize("number", range(3))
        def test_it(monkeypatch, sim_env, number):
            assert is_simulated() and len(scans) == 1
            monkeypatch.setattr(time, "time", lambda: 2e9)
        """)
    result.assert_outcomes(passed=3)


def test_monotonic_time_goes_on_in_the_next_test(run):
    result = run("""
        import cachetools
        cache = cachetools.TTLCache(1, ttl=60)

        def test_fills(sim_env):
            time.sleep(3600)
            cache["key"] = 1

        def test_expires(sim_env):
            assert "key" in cache
            time.sleep(61)
            assert "key" not in cache
        """)
    result.assert_outcomes(passed=2)


def test_a_deadlock_in_a_fixture_spoils_no_other_test(run):
    code = """
        @pytest.fixture
        def service(request, tmp_path):
            if request.node.name == "test_it[setup]":
                threading.Event().wait()
            yield
            if request.node.name == "test_it[teardown]":
                threading.Event().wait()

        @pytest.mark.parametrize("phase", ["setup", "teardown", "neither"])
        def test_it(service, phase):
            assert is_simulated()
        """
    result = run(code, "--tfenv-simulate", "-vv")
    result.assert_outcomes(passed=2, errors=2)
    result.stdout.fnmatch_lines(["ERROR *setup*DeadlockError*", "ERROR *teardown*DeadlockError*"])


def test_an_autouse_sim_env(run):
    result = run("""
        @pytest.fixture(autouse=True)
        def simulated(sim_env):
            yield

        @pytest.mark.explore(runs=3)
        def test_explored(sim_env):
            sim_env.advance(1)

        @pytest.mark.explore(runs=3)
        def test_explored_without_the_env():
            assert is_simulated()

        @pytest.mark.tfenv(simulate=False)
        def test_exempt():
            assert not is_simulated()
        """)
    result.assert_outcomes(passed=3)


ASYNC_SUITE = """
        import anyio
        {header}

        @{fixture}
        async def beats({needs}):
            beats = []
            async def beat():
                while True:
                    await anyio.sleep(60)
                    beats.append(1)
            {start}

        @pytest.mark.parametrize("number", range(3))
        async def test_it(beats, number):
            before = len(beats)
            assert before in (0, 10 * number)
            await anyio.sleep(601)
            assert len(beats) == before + 10
            assert await anyio.to_thread.run_sync(abs, -1) == 1
            {more}
"""


@pytest.mark.parametrize("scope", ["function", "module", "session"])
def test_pytest_asyncio(run, scope):
    pytest.importorskip("pytest_asyncio")
    code = ASYNC_SUITE.format(
        header=f"import pytest_asyncio; pytestmark = pytest.mark.asyncio(loop_scope={scope!r})",
        fixture=f"pytest_asyncio.fixture(scope={scope!r}, loop_scope={scope!r})",
        needs="",
        start="task = asyncio.create_task(beat()); yield beats; task.cancel()",
        more="await asyncio.to_thread(time.sleep, 6)",
    )
    run(code, "--tfenv-simulate").assert_outcomes(passed=3)


def test_pytest_asyncio_with_the_fixture_and_a_thread(run):
    pytest.importorskip("pytest_asyncio")
    result = run("""
        @pytest.mark.asyncio
        async def test_it(sim_env):
            await asyncio.to_thread(time.sleep, 3600)
        """)
    result.assert_outcomes(passed=1)


@pytest.mark.parametrize("scope", ["function", "module"])
def test_anyio(run, scope):
    backends = "@pytest.fixture(scope='module', params=['asyncio', 'trio'])\n"
    backends += "def anyio_backend(request): return request.param"
    code = ASYNC_SUITE.format(
        header=f"pytestmark = pytest.mark.anyio\n{backends}",
        fixture=f"pytest.fixture(scope={scope!r})",
        needs="anyio_backend",
        start="async with anyio.create_task_group() as group:"
        " group.start_soon(beat); yield beats; group.cancel_scope.cancel()",
        more="",
    )
    run(code, "--tfenv-simulate").assert_outcomes(passed=6)


def test_unittest_and_trio_are_told_the_cause(run):
    result = run(
        """
        import anyio, trio
        from tfenv import Env

        class TestOldStyle(unittest.TestCase):
            @classmethod
            def setUpClass(cls):
                assert not is_simulated()

            def setUp(self):
                time.sleep(3600)

            def test_deadlock(self):
                threading.Event().wait()

            def test_exception(self):
                threading.Thread(target=lambda: 1 / 0).start()
                time.sleep(1)

            def test_assertion(self):
                threading.Thread(target=time.sleep, args=[9]).start()
                self.assertEqual(1, 2)

            def test_skip(self):
                self.skipTest("as usual")

        class TestAsync(unittest.IsolatedAsyncioTestCase):
            async def test_passes(self):
                await asyncio.to_thread(time.sleep, 3600)

        def test_unjoined():
            global handle
            handle = Env.default().start_thread(lambda: 1 / 0)
            time.sleep(1)

        def test_trio():
            trio.run(trio.sleep_forever)

        @pytest.mark.anyio
        async def test_anyio():
            await anyio.sleep_forever()
        """,
        "--tfenv-simulate",
        "-vv",
    )
    result.assert_outcomes(failed=7, passed=1, skipped=1)
    causes = {"assertion": "AssertionError", "deadlock": "DeadlockError"}
    causes |= {"exception": "ZeroDivisionError", "trio": "DeadlockError"}
    causes |= {"unjoined": "ZeroDivisionError"}
    causes |= {"anyio?asyncio?": "DeadlockError", "anyio?trio?": "DeadlockError"}
    for name, cause in causes.items():
        result.stdout.fnmatch_lines([f"FAILED *test_{name} - *{cause}*"])


def test_a_row_of_tests_shares_one_watchdog_thread(run):
    result = run(
        """
        import os
        from tfenv.testing import simulate
        from tfenv.testing._sim.core import ticker
        seen = []

        def spin():
            while True:
                pass

        def test_first():
            seen.extend(ticker.running)

        @pytest.mark.tfenv(stuck_after=0.1)
        def test_stuck():
            spin()

        def test_a_forked_child_has_none():
            assert ticker.running == seen != []
            if not (pid := os.fork()):
                os._exit(len(ticker.running))
            assert os.waitpid(pid, 0)[1] == 0

        def test_an_inner_block_is_watched():
            with pytest.raises(Exception, match="is stuck"), simulate(stuck_after=0.1):
                spin()
            assert ticker.running == seen

        @pytest.mark.tfenv(simulate=False)
        def test_exempt():
            assert not ticker.running
        """,
        "--tfenv-simulate",
    )
    result.assert_outcomes(passed=4, failed=1)
    result.stdout.fnmatch_lines(["*is stuck*", "FAILED*test_stuck*"])
