"""An interpreter that lacks what the simulator patches gets a plain refusal."""

import asyncio
import concurrent.futures.thread
import ctypes
import gc
import platform
import re
import subprocess
import sys
import threading
import types

import pytest

from tfenv import errors
from tfenv.testing import explore, simulate
from tfenv.testing._sim.core import real
from tfenv.testing._sim.stand_ins import rebinding


def enter_a_block():
    with simulate():
        pass


@pytest.fixture(params=[enter_a_block, lambda: explore(lambda env: None, runs=1)])
def assert_refused(request, monkeypatch):
    def check(missing):
        patched = []
        monkeypatch.setattr(rebinding.Rebinding, "apply", lambda self: patched.append(self))
        expected = f"{re.escape(platform.python_version())}.*{re.escape(missing)}"
        with pytest.raises(errors.UnimplementedError, match=expected):
            request.param()
        monkeypatch.undo()
        assert not patched
        request.param()

    return check


@pytest.mark.slow
@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (threading, "_counter"),
        (threading, "_active_limbo_lock"),
        (sys, "_current_frames"),
        (ctypes, "pythonapi"),
        (concurrent.futures._base, "_AcquireFutures"),
        (concurrent.futures.thread, "_threads_queues"),
        (concurrent.futures.ThreadPoolExecutor, "_counter"),
        (asyncio.BaseEventLoop, "_run_once"),
    ],
)
def test_a_missing_name(assert_refused, monkeypatch, owner, name):
    monkeypatch.delattr(owner, name)
    assert_refused(f"{owner.__name__}.{name}")


@pytest.mark.slow
def test_a_missing_attribute_of_instances(assert_refused, monkeypatch):
    def init(self):
        self._ident, self._started, self._is_daemon = None, None, False

    monkeypatch.setattr(real, "Thread", types.SimpleNamespace(__init__=init))
    assert_refused("internals: Thread._daemonic")


@pytest.mark.slow
def test_a_type_whose_dictionary_is_out_of_reach(assert_refused, monkeypatch):
    monkeypatch.setattr(gc, "get_referents", lambda *objects: [])
    assert_refused("the dictionary of a built-in type")


@pytest.mark.slow
def test_what_is_missing_from_the_start_does_not_break_the_import():
    code = """if True:
        import asyncio, concurrent.futures, ctypes
        del ctypes.pythonapi, concurrent.futures._base._AcquireFutures
        from tfenv.testing import explore
        explore(print)
    """
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert re.search(r"UnimplementedError: .*PyType_Modified.*_AcquireFutures", result.stderr)
