"""Starting and ending: who may record, and what is left afterwards."""

import gc
import os
import signal
import subprocess
import sys
from pathlib import Path

import freezegun
import psutil
import pytest

from tests.support.tracing import ends_soon, python, tree, trees
from tfenv import errors
from tfenv.testing import record

SAVE = """
import os, pathlib, sys
from tfenv.testing import record
folder = pathlib.Path(sys.argv[1])
with record(folder) as run:
    (folder / "f").write_text("x")
print(sum(len(os.listdir(state.path)) for state in run.crash_states()))
"""


def tracers():
    children = psutil.Process().children(recursive=True)
    return [child for child in children if child.name() == "strace"]


def test_twice_in_a_row_and_nothing_is_left(folder):
    descriptors, trace = os.listdir("/proc/self/fd"), sys.gettrace()
    for name in "ab":
        with record(str(folder)) as run:
            assert len(tracers()) == 1
            (folder / name).mkdir()
        assert not tracers()
        assert len(trees(run)) == 2
    assert sys.gettrace() is trace
    assert set(os.listdir("/proc/self/fd")) <= set(descriptors)


def test_states_and_marks_are_only_for_their_time(folder):
    with record(folder) as run:
        (folder / "d").mkdir()
        run.mark(kept := lambda: "a value need not be picklable")
        with pytest.raises(errors.FailedPreconditionError, match="only after the record"):
            run.crash_states()
    with pytest.raises(errors.FailedPreconditionError, match="inside the record"):
        run.mark(2)
    assert {state.marks for state in run.crash_states()} == {(), (kept,)}


def test_no_change_is_an_error_except_in_a_recovery(folder, tmp_path):
    with pytest.raises(OSError, match=r"saw no change.*/data'"), record(folder) as run:
        (tmp_path / "elsewhere").write_text("x")
        run.mark(1)
    with record(next(states := run.crash_states()).path):
        pass
    states.close()


def test_an_error_in_the_block_is_raised_and_the_states_remain(folder):
    with pytest.raises(ZeroDivisionError), record(folder) as run:
        (folder / "d").mkdir()
        1 / 0  # noqa: B018
    assert not tracers()
    assert trees(run) == [{}, {"d": None}]


def test_a_missing_folder_or_a_file_is_refused(folder):
    with pytest.raises(errors.NotFoundError, match="missing"), record(folder / "missing"):
        pass
    (folder / "file").touch()
    with pytest.raises(NotADirectoryError, match="file"), record(folder / "file"):
        pass


def test_without_strace_the_error_says_how_to_get_it(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with (
        pytest.raises(errors.FailedPreconditionError, match="apt install strace"),
        record(tmp_path),
    ):
        pass


def test_another_tracer_is_named(folder):
    with record(folder):
        (folder / "d").mkdir()
        refusal = pytest.raises(errors.FailedPreconditionError, match=f"process {tracers()[0].pid}")
        with refusal, record(folder):
            pass


@pytest.fixture
def unprivileged(folder):
    """Return a folder, and the words that run a command with no right to pass over permissions."""
    drop = ["setpriv", "--bounding-set=-all", "--inh-caps=-all", "--no-new-privs"]
    return folder, [] if os.getuid() else drop


def test_no_right_to_trace_says_what_to_do(unprivileged):
    folder, prefix = unprivileged
    undumpable = "import ctypes; ctypes.CDLL(None).prctl(4, 0, 0, 0, 0)"
    command = [*prefix, sys.executable, "-c", undumpable + SAVE, folder]
    done = subprocess.run(command, capture_output=True, text=True)
    assert "FailedPreconditionError: strace could not trace this process" in done.stderr
    assert "ptrace_scope" in done.stderr


def test_it_needs_no_privileges_even_for_what_is_read_only(unprivileged):
    folder, prefix = unprivileged
    (folder / "d").mkdir()
    (folder / "d/kept").write_text("x")
    (folder / "d/kept").chmod(0o400)
    (folder / "d").chmod(0o500)
    lock = (
        "\nfor state in run.crash_states(): os.chmod(state.path, 0)\nprint(state.path.parents[1])"
    )
    done = subprocess.run([*prefix, sys.executable, "-c", SAVE + lock, folder], capture_output=True)
    count, home = done.stdout.split()
    assert (count, done.stderr, os.path.exists(home)) == (b"7", b"", False)


def test_a_file_that_may_not_be_read_is_named(unprivileged):
    folder, prefix = unprivileged
    (folder / "secret").write_text("x")
    (folder / "secret").chmod(0o200)
    done = subprocess.run([*prefix, sys.executable, "-c", SAVE, folder], capture_output=True)
    assert f"may not read this: '{folder}/secret'" in done.stderr.decode()


def test_the_program_runs_on_if_the_tracer_dies(folder):
    with (
        pytest.raises(errors.FailedPreconditionError, match="ended before the block did"),
        record(folder),
    ):
        tracers()[0].kill()
        subprocess.run(["touch", folder / "f"], check=True)
    assert tree(folder) == {"f": b""}


INTERRUPTED = """
import os, subprocess, sys, signal, time, psutil
from tfenv.testing import record
signal.signal(signal.SIGINT, signal.default_int_handler)
with record(sys.argv[1]) as run:
    os.mkdir(sys.argv[1] + "/d")
    _, tracer = psutil.Process().children(recursive=True)
    if sys.argv[2] == "block":
        child = subprocess.Popen(["sleep", "60"], stdout=subprocess.DEVNULL)
        print(tracer.pid, child.pid, "/nothing", flush=True)
        [time.sleep(0.1) for _ in range(600)]
for state in run.crash_states():
    print(tracer.pid, 0, state.path.parents[1], flush=True)
    [time.sleep(0.1) for _ in range(600)]
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number", "when"),
    [(signal.SIGINT, "block"), (signal.SIGINT, "loop"), (signal.SIGKILL, "block")],
)
def test_after_a_signal_no_tracer_log_or_copy_is_left(folder, tmp_path, number, when):
    (tmp_path / "tmp").mkdir()
    command = [sys.executable, "-c", INTERRUPTED, folder, when]
    environment = {**os.environ, "TMPDIR": str(tmp_path / "tmp")}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
        tracer, child, copies = process.stdout.readline().split()
        process.send_signal(number)
        assert process.wait() == -number
    assert ends_soon(int(tracer))
    assert not os.path.exists(copies)
    assert not os.listdir(tmp_path / "tmp")
    if int(child):
        assert "TracerPid:\t0\n" in Path(f"/proc/{child}/status").read_text()
        os.kill(int(child), signal.SIGKILL)


@pytest.mark.slow
def test_a_forked_child_that_leaves_the_block_does_not_end_it(folder):
    script = SAVE.replace("    (folder", "    os.wait() if os.fork() else sys.exit()\n    (folder")
    assert python(script, folder).stdout == "3\n"


@pytest.mark.slow
def test_copies_go_when_the_loop_fails_or_the_recording_is_dropped(folder):
    with record(folder) as run:
        (folder / "d").mkdir()
    with pytest.raises(ZeroDivisionError):
        for state in run.crash_states():
            home = state.path.parents[1]
            1 / 0  # noqa: B018
    assert not home.exists()
    path = next(run.crash_states()).path
    assert path.is_dir()
    del run, state
    gc.collect()
    assert not path.parents[1].exists()


def test_a_frozen_clock_does_not_hide_the_lines(folder):
    with freezegun.freeze_time("2001-01-01"), record(folder) as run:
        (folder / "d").mkdir()
    assert '(folder / "d").mkdir()' in str([*run.crash_states()][-1])


UNDER_PYTEST = """
import threading, pytest
from tfenv.testing import record

def save(path):
    path.mkdir()

@pytest.mark.parametrize("n", range(4))
def test_it(tmp_path, n):
    with record(tmp_path) as run:
        save(tmp_path / "a")
        thread = threading.Thread(target=save, args=[tmp_path / "b"])
        thread.start()
        thread.join()
        (tmp_path / "c").mkdir()
    reports = [str(state).splitlines()[1] for state in run.crash_states()][1:]
    assert {each.split(":")[1] for each in reports} == {"6", "15"}
"""


@pytest.mark.slow
@pytest.mark.parametrize("core", ["ctrace", "pytrace"])
def test_under_xdist_and_coverage_no_line_is_missed_by_either(folder, core):
    pytest.importorskip("pytest_cov"), pytest.importorskip("xdist")
    (folder / "test_it.py").write_text(UNDER_PYTEST)
    command = [sys.executable, "-m", "pytest", "-n2", "--cov=.", "--cov-fail-under=100", "-Werror"]
    command += ["-p", "no:asyncio"]
    environment = {**os.environ, "COVERAGE_CORE": core}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "4 passed" in done.stdout
