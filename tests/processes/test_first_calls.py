"""Ctrl-C during the imports of a first call leaves no library half loaded."""

import os
import subprocess
import sys

import pytest

from tests.processes.test_fork import FIRST_CALLS, run
from tests.support import places
from tfenv import Env

# Each call is interrupted at this many of its imports, evenly spread.
POINTS = int(os.environ.get("TFENV_IMPORTS_INTERRUPTED", "6"))

SWEEP = """
import traceback
def call():
    {call}

def in_child(stop_at):
    '''Return the names of the modules that the call began to import on this thread.'''
    reader, writer = os.pipe()
    if not (pid := os.fork()):
        signal.alarm(60)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        names, main = [], threading.get_ident()
        def on_event(event, arguments):
            if event == "import" and threading.get_ident() == main and arguments[0] not in names:
                names.append(arguments[0])
                if arguments[0] == stop_at:
                    signal.raise_signal(signal.SIGINT)
        sys.addaudithook(on_event)
        try:
            try:
                call()
                assert not stop_at, "the interrupt was lost"
            except KeyboardInterrupt:
                call()
            assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
            os.write(writer, " ".join(names).encode())
        except BaseException as error:
            print(stop_at, *traceback.format_exception_only(error), file=sys.stderr, end="")
        os._exit(0)
    os.close(writer)
    with open(reader) as file:
        names = file.read().split()
    assert os.waitpid(pid, 0)[1] == 0, stop_at
    return names

names = in_child(None)
assert names
for name in names[:: -(-len(names) // {points})]:
    in_child(name)
"""

CALLS = {
    **{name: call for name, call in FIRST_CALLS.items() if name != "s3"},
    "registry": "with use_env(env, fsspec=True): pass",
    "simulator": "from tfenv.testing import simulate",
    "mounts": "env.mounts(), env.memory_limit()",
    "pool": "env.new_thread_pool(1).submit(int).result()",
    "local_path": "with env.local_path(root + '/f', 'w') as name: open(name, 'w').close()",
}


@pytest.mark.slow
@pytest.mark.parametrize("call", CALLS)
def test_a_call_works_after_its_first_try_was_interrupted(call, tmp_path):
    (tmp_path / "d").mkdir()
    run(SWEEP.format(call=CALLS[call], points=POINTS), Env(), tmp_path)


@pytest.mark.slow
@places.on("sftp", "s3", "gcs", "azure")
def test_a_backend_works_after_its_first_write_was_interrupted(place):
    run(SWEEP.format(call="env.write_file(root + '/f', b'1')", points=POINTS), *place)


@pytest.mark.parametrize(("times", "heard_at"), [((0, 1, 4), 4), ((0, 1, 5, 6), 5)])
def test_more_ctrl_cs_wait_for_an_import_unless_it_seems_stuck(tmp_path, times, heard_at):
    press = "signal.raise_signal(signal.SIGINT)"
    steps = "".join(f"sys.now = {seconds}; {press}\n" for seconds in times)
    (tmp_path / "stuck.py").write_text(f"import signal, sys\n{steps}")
    script = """
        from tfenv._interrupts import import_whole
        time.clock_gettime = lambda _: sys.now
        presses = []
        def handler(*_):
            presses.append(sys.now)
            raise KeyboardInterrupt
        signal.signal(signal.SIGINT, handler)
        try:
            import_whole("stuck")
        except KeyboardInterrupt:
            pass
        assert presses == [int(root)] and signal.getsignal(signal.SIGINT) is handler
        assert ("stuck" in sys.modules) == (sys.now < 5)
    """
    run(script, root=heard_at, cwd=tmp_path)


def test_a_handler_that_c_code_has_set_outlasts_a_first_call(tmp_path):
    script = """
        import faulthandler
        signal.signal(signal.SIGINT, signal.default_int_handler)
        faulthandler.register(signal.SIGINT, file := open(root, "w"))
        env.get_file_system("memory")
        signal.raise_signal(signal.SIGINT)
    """
    run(script, Env(), tmp_path / "stack")
    assert "most recent call first" in (tmp_path / "stack").read_text()


def test_a_first_call_works_on_a_thread_that_threading_takes_for_the_main_one():
    # Before Python 3.13, that is whichever thread imports `threading` first.
    script = """
import _thread, os, signal, sys, time
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.modules.pop("threading", None)
def call():
    import threading, tfenv
    tfenv.Env().write_file("memory://f", b"")
    os._exit(0)
sys.unraisablehook = lambda failure: os._exit(1)
_thread.start_new_thread(call, ())
time.sleep(60)
sys.exit(2)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_child_that_is_forked_during_the_import_gets_ctrl_c_at_once(tmp_path):
    (tmp_path / "forks.py").write_text("""
import os, signal
if not os.fork():
    try:
        signal.raise_signal(signal.SIGINT)
    except KeyboardInterrupt:
        os._exit(0)
    os._exit(1)
""")
    script = """
        from tfenv._interrupts import import_whole
        signal.signal(signal.SIGINT, signal.default_int_handler)
        import_whole("forks")
        assert os.wait()[1] == 0
    """
    run(script, cwd=tmp_path)
