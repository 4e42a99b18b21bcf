"""Stand-ins find their caller, however many of the simulator's own frames lie in between."""

import asyncio
import logging
import queue
import subprocess
import sys
import threading
import time
from types import FunctionType

import pytest

from tfenv.testing import DeadlockError, simulate
from tfenv.testing._sim.core.active import current_scheduler
from tfenv.testing._sim.stand_ins import callers, substitutions


def decorated(stand_in):
    """Wrap a stand-in as a decorator in one of the simulator's modules would."""
    if isinstance(stand_in, staticmethod | classmethod):
        wrapper = decorated(stand_in.__func__)
        wrapper.__name__ = getattr(stand_in, "__name__", "wrapper")
        return type(stand_in)(wrapper)
    if not callable(stand_in):
        return stand_in
    code = compile("lambda *args, **kwargs: inner(*args, **kwargs)", callers.__file__, "eval")
    return FunctionType(code, {"__name__": callers.__name__, "inner": stand_in})()


@pytest.fixture(params=[0, 1, 3], autouse=True)
def extra_frames(request, monkeypatch):
    def table(rows=substitutions.table):
        stand_ins = rows()
        for row in [*stand_ins.values()] * request.param:
            row.update({name: decorated(each) for name, each in row.items()})
        return stand_ins

    monkeypatch.setattr(substitutions, "table", table)


def steps_of(function):
    before = current_scheduler().steps
    function()
    return current_scheduler().steps - before


@pytest.mark.slow
def test_logging_is_not_preempted_and_the_user_is():
    handler, lock = logging.Handler(), threading.RLock()
    with simulate():
        assert steps_of(lambda: (handler.acquire(), handler.release())) == 0
        assert steps_of(lambda: (lock.acquire(), lock.release())) == 2


@pytest.mark.slow
def test_a_stand_in_that_calls_another_keeps_its_caller():
    items = queue.SimpleQueue()
    with simulate():
        as_logging = {"__name__": "logging", "items": items}
        assert steps_of(lambda: eval("items.put(1), items.get_nowait()", as_logging)) == 0
        assert steps_of(lambda: (items.put(1), items.get_nowait())) == 3


@pytest.mark.slow
def test_subprocess_keeps_real_time():
    with simulate(stuck_after=60):
        start = time.monotonic()
        subprocess.Popen([sys.executable, "-c", "import time; time.sleep(0.05)"]).wait(timeout=60)
        assert 0.02 < time.monotonic() - start < 60


@pytest.mark.slow
def test_an_event_loop_waits_in_virtual_time():
    with simulate():
        start = time.monotonic()
        asyncio.run(asyncio.sleep(3600))
        assert time.monotonic() == start + 3600


@pytest.mark.slow
def test_a_report_tells_a_condition_from_a_lock_and_names_the_users_lines():
    lock = threading.Lock()
    with pytest.raises(DeadlockError) as caught, simulate():
        threading.Thread(target=threading.Event().wait).start()
        lock.acquire()
        lock.acquire()
    message = str(caught.value)
    assert "for a notification" in message
    assert "test_callers.py" in message.partition("taken at ")[2].partition(")")[0]
    assert "test_callers.py" in message.partition("started at ")[2]
