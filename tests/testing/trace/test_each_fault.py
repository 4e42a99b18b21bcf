"""`each_fault` passes safe work in every trial, and catches the rest with the call and the line."""

import contextlib
import ctypes
import errno
import fcntl
import mmap
import os
import signal
import sqlite3
import subprocess
import sys
import tempfile
import threading
import time

import psutil
import pytest

from tests.support.tracing import ends_soon, modes, sh, sync, tree
from tfenv import Env, errors
from tfenv.testing import each_fault, record

pytestmark = pytest.mark.slow


@pytest.fixture
def folder(folder):
    (folder / "f").write_text("old")
    return folder


def is_right(path, error):
    file = path / "f"
    return file.exists() and file.read_text() in (["old", "new"] if error else ["new"])


def caught(folder, work, **options):
    before = tree(folder)
    trials = each_fault(folder, work, **options)
    found = [str(trial) for trial in trials if not is_right(trial.path, trial.error)]
    assert tree(folder) == before
    return found


def test_tfenvs_atomic_write_passes_with_a_cut_after_each_trial(folder):
    failed = set()
    for trial in each_fault(folder, lambda path: Env().write_file(path / "f", b"new", atomic=True)):
        assert is_right(trial.path, trial.error) and os.listdir(trial.path) == ["f"], trial
        assert trial.error is None or isinstance(trial.error, errors.OpError), trial
        for state in trial.crash_states():
            assert is_right(state.path, trial.error), str(state)
        failed.add((str(trial).split()[1], getattr(trial.error, "errno", None)))
    assert {(name, errno.ENOSPC) for name in ("open", "write", "fsync", "rename")} <= failed
    assert ("fsync", errno.EIO) in failed  # This is the directory's.


@pytest.mark.parametrize("keep", [iter, list])
def test_the_guards_of_an_outer_loop_add_no_calls_to_the_work(folder, keep):
    def calls(top):
        trials = each_fault(top, lambda path: (path / "f").exists() and (path / "f").read_text())
        return [str(trial).splitlines()[0] for trial in trials]

    alone = calls(folder)
    with record(folder) as run:
        (folder / "g").write_text("new")
    for state in keep(run.crash_states(2)):
        assert calls(state.path) == alone


@pytest.mark.parametrize("journal", ["delete", "wal"])
def test_sqlite_passes(folder, journal):
    def connect(path):
        return contextlib.closing(sqlite3.connect(path / "db", isolation_level=None))

    def commit(path):
        with connect(path) as db:
            db.execute("pragma synchronous=extra")
            db.executescript("begin; update a set n = 1; update b set n = 1; commit")

    def rows(path):
        with connect(path) as db:
            assert db.execute("pragma integrity_check").fetchall() == [("ok",)]
            return db.execute("select a.n, b.n from a, b").fetchone()

    with connect(folder) as db:
        db.execute(f"pragma journal_mode={journal}")
        db.executescript("create table a as select 0 n; create table b as select 0 n")
    raised = 0
    for trial in each_fault(folder, commit):
        assert rows(trial.path) in [(1, 1)] + [(0, 0)] * bool(trial.error), trial
        raised += isinstance(trial.error, sqlite3.Error)
        for state in trial.crash_states(5):
            assert rows(state.path) in [(0, 0), (1, 1)], str(state)
    assert raised > 10


def test_an_ignored_error_from_close_is_caught(folder):
    def save(path):
        descriptor = os.open(path / "t", os.O_WRONLY | os.O_CREAT)
        os.write(descriptor, b"new")
        with contextlib.suppress(OSError):
            os.close(descriptor)
        os.replace(path / "t", path / "f")

    [report] = caught(folder, save)
    assert report.startswith("The close of 't' failed with ENOSPC")
    assert (
        "test_each_fault.py:" in report and "os.close(descriptor)\nThe work then returned" in report
    )


def test_a_close_that_fails_loses_nothing_synced_and_still_unlocks(folder):
    def save(path):
        for _ in range(2):
            descriptor = os.open(path / "t", os.O_WRONLY | os.O_CREAT)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            os.write(descriptor, b"new")
            os.fsync(descriptor)
            with contextlib.suppress(OSError):
                os.close(descriptor)
        os.replace(path / "t", path / "f")

    assert not caught(folder, save, timeout=20)


@pytest.mark.parametrize(
    ("call", "counts"),
    [("write", False), ("append", True), ("pwrite", True), ("writev", False), ("pwritev", True)],
)
def test_a_write_that_stops_short_is_caught_unless_its_count_is_used(folder, call, counts):
    data = bytes(range(250)) * 40

    def save(path):
        descriptor = os.open(
            path / "t", os.O_WRONLY | os.O_CREAT | os.O_APPEND * (call == "append")
        )
        done = os.write(descriptor, data[:100])
        os.lseek(descriptor, done * call.startswith("write"), os.SEEK_SET)
        while done < len(data):
            rest = data[done:]
            given = [rest[:10], b"", rest[10:]] if call.endswith("v") else rest
            offset = [done] * call.startswith("p")
            count = getattr(os, call.replace("append", "write"))(descriptor, given, *offset)
            done += count if counts else len(rest)
        os.fsync(descriptor)
        os.replace(path / "t", path / "f")

    found = {}
    for trial in each_fault(folder, save):
        if "stopped short" in str(trial):
            left = {tree(state.path)["f"] for state in trial.crash_states()}
            found[str(trial)] = trial.error, tree(trial.path)["f"], left
    [(report, outcome)] = found.items()  # The small write fits in one page.
    assert report.startswith("The write number 2 of 't' stopped short") and ", given" in report
    saved = data if counts else data[:4096]
    assert outcome == (None, saved, {b"old", saved})


def test_a_retried_fsync_is_caught_by_a_cut_after_it(folder):
    def save(path):
        with open(path / "t", "wb", 0) as file:
            file.write(b"new")
            try:
                os.fsync(file.fileno())  # first
            except OSError:
                os.fsync(file.fileno())
        os.replace(path / "t", path / "f")
        sync(path)

    reports = {
        str(state)
        for trial in each_fault(folder, save)
        for state in trial.crash_states(model="ext4")
        if not is_right(state.path, trial.error)
    }
    assert reports and all(each.startswith("The fsync of 't' failed") for each in reports)
    assert all("# first" in each and "Because the sync of the file" in each for each in reports)


def in_place(path):
    (path / "f").write_text("new")


def in_a_thread(path):
    (thread := threading.Thread(target=in_place, args=[path])).start()
    thread.join()


def in_a_fork(path):
    if not (pid := os.fork()):
        try:
            in_place(path)
        finally:
            os._exit(0)
    os.waitpid(pid, 0)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.parametrize("save", [in_place, in_a_thread, in_a_fork])
def test_truncating_the_only_copy_is_caught_wherever_it_runs(folder, save):
    # Python tries a failed write again as it closes the file, so it is the close that loses it.
    [report] = [each for each in caught(folder, save) if each.startswith("The close of 'f'")]
    assert "ENOSPC" in report and '(path / "f").write_text("new")' in report


@pytest.mark.parametrize("options", ["-c", "-ec"])
def test_a_script_needs_set_e_and_only_one_of_its_processes_fails(folder, options):
    script = "printf new | cat > t; mv t f"

    def save(path):
        subprocess.run(["sh", options, script], cwd=path, check=True, capture_output=True)

    reports = caught(folder, save)
    assert bool(reports) == (options == "-c")
    if reports:
        [write] = [each for each in reports if each.startswith("The write of 't'")]
        assert "by `cat`, started at" in write and "subprocess.run(" in write


def test_each_call_fails_once_though_names_are_random_and_threads_race(folder):
    def write_one(path, name):
        with contextlib.suppress(OSError):
            descriptor, temporary = tempfile.mkstemp(dir=path)
            os.write(descriptor, b"x")
            os.rename(temporary, path / name)

    def work(path):
        threads = [threading.Thread(target=write_one, args=[path, name]) for name in "ab"]
        [thread.start() for thread in threads], [thread.join() for thread in threads]

    with contextlib.suppress(errors.FailedPreconditionError):  # A rename may be out of reach.
        found = []
        for trial in each_fault(folder, work):
            assert len({"a", "b"} & tree(trial.path).keys()) == 1, trial
            found.append(str(trial).split()[1])
    assert (found.count("open"), found.count("write")) == (2, 2)


def test_a_failed_msync_and_a_failed_read(folder):
    def work(path):
        descriptor = os.open(path / "f", os.O_RDWR)
        os.read(descriptor, 1)
        with mmap.mmap(descriptor, 3) as mapped:
            mapped[:] = b"new"
            mapped.flush()

    found = {}
    for trial in each_fault(folder, work):
        states = {tree(state.path)["f"] for state in trial.crash_states()}
        found[str(trial).split()[1]] = trial.error and trial.error.errno, states
    assert found["read"] == (errno.EIO, {b"old"})
    assert found["msync"][0] == errno.ENOSPC and {b"old", b"new"} <= found["msync"][1]
    assert found["close"] == (None, {b"new"})


def test_the_copy_is_faithful_and_a_sample_has_each_line(folder):
    sh("mkdir d; echo x > d/g; chmod 640 d/g; ln d/g h; ln -s $PWD/d link", folder)

    def work(path):
        for number in range(30):
            os.mkdir(path / f"link/{number}")
        os.rmdir(path / "link/0")

    reports, real_modes = [], modes(folder)
    for trial in each_fault(folder, work, limit=4):
        assert real_modes.items() <= modes(trial.path).items()
        assert (trial.path / "h").samefile(trial.path / "link/g")
        reports.append(str(trial))
        path = trial.path
    assert len(reports) == 4 and reports[-1].startswith("The deletion of 'd/0' failed with EIO")
    assert not os.path.exists(path) and os.listdir(folder / "d") == ["g"]


def test_a_check_that_follows_a_stored_path_never_passes_on_the_real_files(folder):
    (folder / "index").symlink_to("0.index")
    (folder / "0.index").write_text(str(folder / "f"))

    def save(path):
        os.unlink(path / "f")  # This is too early.
        (path / "g").write_text("new")
        (path / "1.index").write_text(str(path / "g"))
        os.symlink("1.index", path / "link")
        os.replace(path / "link", path / "index")

    stat = os.stat
    with pytest.raises(errors.FailedPreconditionError, match=f"read the real folder.*{folder}/f"):
        for trial in each_fault(folder, save):
            with open((trial.path / "index").read_text()) as file:
                assert file.read() in ("old", "new")
    assert os.stat is stat


def test_kept_trials_pass_neither_on_a_lost_copy_nor_on_the_real_folder(folder):
    trials = each_fault(folder, lambda path: (path / "f").write_text("new"))
    for trial in list(trials):
        with pytest.raises(errors.FailedPreconditionError, match=r"copy is gone.*in the loop"):
            _ = trial.path
    with pytest.raises(errors.FailedPreconditionError, match="used up"):
        list(trials)
    with pytest.raises(errors.FailedPreconditionError, match=r"real folder.*del _trial"):
        for _trial in list(each_fault(folder, lambda path: (path / "f").write_text("new"))):
            (folder / "f").read_text()


def test_a_temporary_file_can_be_moved_in_as_it_can_into_the_real_folder(folder, tmp_path):
    if os.stat(tempfile.gettempdir()).st_dev != folder.stat().st_dev:
        pytest.skip("The folder is not on TMPDIR's filesystem")

    def save(path):
        (tmp_path / "t").write_text("new")
        os.replace(tmp_path / "t", path / "f")

    [trial] = (str(each) for each in each_fault(folder, save) if is_right(each.path, each.error))
    assert trial.startswith("The rename of") and "ENOSPC" in trial


def test_a_call_that_is_never_reached_is_no_pass(folder, tmp_path):
    def work(path):
        os.mkdir(path / "always")
        if not (tmp_path / "has run").exists():
            (tmp_path / "has run").touch()
            os.unlink(path / "f")

    trials = each_fault(folder, work)
    assert "mkdir" in str(next(trials))
    with pytest.raises(
        errors.FailedPreconditionError, match=r"(?s)1 of 2.*deletion of 'f'.*unlink"
    ):
        next(trials)


@pytest.mark.parametrize(
    ("then", "words"),
    [
        (lambda: time.sleep(600), "hung: it had not ended after 3 seconds"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "crashed: .* signal 9"),
        (lambda: os._exit(0), "crashed: .* status 0"),
    ],
)
def test_a_hang_or_a_crash_is_reported_as_that(folder, then, words):
    def work(path):
        try:
            os.mkdir(path / "d")
        except OSError:
            then()

    children = psutil.Process().children()
    with pytest.raises(AssertionError, match=rf"(?s)mkdir of 'd'.*os.mkdir.*The work then {words}"):
        list(each_fault(folder, work, timeout=3))
    assert psutil.Process().children() == children


def test_what_would_make_a_pass_hollow_is_refused(folder):
    async def never_run(path):
        pass

    for work, words in [
        (lambda path: None, "made no call"),
        (lambda path: 1 / 0, "even when no call does, with ZeroDivisionError"),
        (never_run, "plain function"),
        (lambda path: (folder / "f").write_text("x"), "tried to change the real folder"),
        (lambda path: sh("rm f || true", folder), "tried to change the real folder"),
        (lambda path: os.link(folder / "f", path / "g"), "tried to change the real folder"),
    ]:
        with pytest.raises(errors.FailedPreconditionError, match=words):
            list(each_fault(folder, work))
    assert tree(folder) == {"f": b"old"}
    for options in {"limit": 0}, {"timeout": 0}:
        with pytest.raises(errors.InvalidArgumentError):
            each_fault(folder, print, **options)


def test_an_error_that_cannot_be_pickled_keeps_its_kind_and_traceback(folder):
    class Local(LookupError):
        pass

    def work(path):
        try:
            os.mkdir(path / "d")
        except OSError:
            raise Local("no room") from None

    [trial] = each_fault(folder, work)
    assert isinstance(trial.error, LookupError) and "Local: no room" in str(trial.error)
    assert 'raise Local("no room")' in trial.error.__notes__[0]


INTERRUPTED = """
import os, signal, subprocess, sys, time
from tfenv.testing import each_fault
signal.signal(signal.SIGINT, signal.default_int_handler)

def work(path):
    try:
        os.mkdir(path / "d")
    except OSError:
        daemon = subprocess.Popen(["sleep", "60"], start_new_session=True)
        time.sleep(0.3)
        print(os.getpid(), daemon.pid, path.parents[1], flush=True)
        time.sleep(60)

for trial in each_fault(sys.argv[1], work):
    pass
"""


def test_nothing_is_left_after_ctrl_c(folder, tmp_path):
    (tmp_path / "tmp").mkdir()
    command, environment = (
        [sys.executable, "-c", INTERRUPTED, folder],
        {"TMPDIR": f"{tmp_path}/tmp"},
    )
    with subprocess.Popen(command, env=os.environ | environment, stdout=subprocess.PIPE) as process:
        *pids, copies = process.stdout.readline().split()
        others = [child.pid for child in psutil.Process(process.pid).children(recursive=True)]
        process.send_signal(signal.SIGINT)
        assert process.wait() == -signal.SIGINT
    assert all(ends_soon(int(pid)) for pid in [*pids, *others])
    assert not os.path.exists(copies) and not os.listdir(tmp_path / "tmp")
    assert tree(folder) == {"f": b"old"}


@pytest.mark.slow
def test_work_can_use_openmp_after_the_test_has(folder):
    try:
        parallel = ctypes.CDLL("libgomp.so.1").GOMP_parallel
    except OSError:
        pytest.skip("GNU OpenMP is not installed")

    def compute():
        parallel(ctypes.CDLL(None).getpid, None, 2, 0)

    def work(path):
        compute()
        (path / "new").mkdir()

    compute()
    assert [trial.error.errno for trial in each_fault(folder, work, timeout=10)] == [errno.ENOSPC]
    compute()
