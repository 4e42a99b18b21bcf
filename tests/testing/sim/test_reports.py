"""What a failed exploration shows of a library, and of a long run."""

import asyncio
import importlib
import re
import sys
import threading

import pytest

from tests.testing.sim import races
from tests.testing.sim.failures import failure_of
from tfenv.testing import DeadlockError, ScheduleFailure, replay, simulate

LEDGER = """\
import threading

class Ledger:
    def __init__(self):
        self.reading, self.writing, self.balance = threading.Lock(), threading.Lock(), 0

    def deposit(self):
        with self.reading:
            balance = self.balance
        with self.writing:
            self.balance = balance + 1

    def audit(self):
        with self.reading, self.reading:
            pass
"""


@pytest.fixture
def ledger(tmp_path, monkeypatch):
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "ledger.py").write_text(LEDGER)
    monkeypatch.syspath_prepend(folder)
    yield importlib.import_module("ledger")
    del sys.modules["ledger"]


@pytest.mark.slow
def test_a_switch_between_a_librarys_locks_shows_its_line_beneath_the_callers(ledger):
    def body(env):
        account = ledger.Ledger()
        races.run_all(ann=lambda: account.deposit(), bob=lambda: account.deposit())
        assert account.balance == 2

    lines = str(failure_of(body)).splitlines()
    (switch,) = [n for n, line in enumerate(lines) if "<- preempted" in line]
    assert re.search(r"  ledger\.py:(8|10) +with self\.(reading|writing):", lines[switch])
    caller = next(line for line in reversed(lines[:switch]) if "ledger.py" not in line)
    assert "test_reports.py" in caller and "account.deposit()" in caller


@pytest.mark.slow
def test_a_deadlock_in_a_library_shows_its_line(ledger):
    with pytest.raises(DeadlockError) as caught, simulate():
        ledger.Ledger().audit()
    caught.match(r"held by itself \(taken at ledger\.py:14\)")
    caught.match(r"ledger\.Ledger\(\)\.audit\(\)\n +in ledger\.py:14: with self\.reading")


@pytest.mark.slow
def test_a_long_run_shows_every_forced_switch():
    def body(env):
        first, second, losses = threading.Lock(), threading.Lock(), 0
        for _ in range(3):
            try:
                races.lost_update(env)
            except AssertionError:
                losses += 1
            for _ in range(200):
                with first:
                    pass
                with second:
                    pass
        assert losses < 3

    report = str(failure_of(body, runs=2000, preempt="sync"))
    assert report.count("<- preempted") == 3
    assert len(re.findall(r"\.\.\. \d+ more lines", report)) == 3
    assert len(report.splitlines()) < 80


@pytest.mark.slow
def test_a_failure_in_a_named_package_is_placed_on_its_line():
    def body(env):
        races.cachetools.LRUCache(1).popitem()

    assert "at cachetools/__init__.py:" in str(failure_of(body, packages=["cachetools"]))
    assert "test_reports.py:" in str(failure_of(body)).splitlines()[1]


@pytest.mark.slow
def test_a_delay_and_a_tie_are_marked():
    assert re.search(r"<- held up for [\d.]+ s", str(failure_of(races.sleep_for_join, jitter=1)))
    assert "<- timers that are due together" in str(failure_of(races.tied_timers))


@pytest.mark.slow
def test_asyncio_tasks_are_told_apart():
    async def main():
        order = []

        async def job(name):
            await asyncio.sleep(1)
            order.append(name)

        await asyncio.gather(job("a"), asyncio.create_task(job("b"), name="second"))
        assert order == ["b", "a"]

    def body(env):
        asyncio.run(main())

    names = re.findall(r"MainThread/(\S+) .*sleep\(1\) +goes on", str(failure_of(body)))
    assert names == ["task-2", "second"]


@pytest.mark.slow
def test_a_long_report_has_each_threads_last_lines_and_a_replay_has_them_all():
    def body(env):
        state = []
        env.start_thread(lambda: state.append("the cause"), name="early").join()
        for number in range(100):
            state.append(number)
        assert len(state) == 100

    failure = failure_of(body, preempt="lines")
    assert re.search(r"early .*\(ends\)", str(failure))
    assert "A replay shows every line" in str(failure)
    with pytest.raises(ScheduleFailure) as whole:
        replay(body, failure.token)
    assert str(whole.value).count("state.append(number)") == 100
