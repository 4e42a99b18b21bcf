"""What a log leaves unsaid is worked out, or refused. A block that ends has matched the disk."""

import contextlib
import ctypes
import fcntl
import os
import platform
import socket
import sqlite3
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.tracing import (
    AT_FDCWD,
    checked,
    contents,
    libc,
    link_descriptor,
    modes,
    python,
    sh,
    tree,
    trees,
)
from tfenv import errors
from tfenv.testing import record


def test_descriptors_from_before_the_block_keep_their_positions_and_sharing(folder):
    (folder / "f").write_bytes(b"......")
    with open(folder / "f", "r+b", 0) as first, open(folder / "f", "r+b", 0) as second:
        with open(os.dup(first.fileno()), "wb", 0) as copy:
            first.seek(1), second.seek(1)
            with record(folder) as run:
                first.write(b"a")
                copy.write(b"b")
                second.read(3)
                second.write(b"c")
        assert os.get_blocking(first.fileno())
    assert b".ab.c." in contents(run, "f")
    assert len(contents(run, "f")) == 8


def test_a_child_shares_a_position_until_it_starts_a_program(folder):
    (folder / "f").write_bytes(b"....")
    with record(folder), open(folder / "f", "r+b", 0) as file:
        subprocess.run(["printf", "a"], stdout=file, check=True)
        # The shell's pipes take the numbers that were closed as it started.
        os.system("x=$(echo long line); y=$(echo long line)")
        file.write(b"b")
    assert tree(folder) == {"f": b"ab.."}


@pytest.mark.parametrize("flags", [0, 2, 4], ids=["at once", "unshare", "on exec"])
def test_a_range_of_descriptors_is_closed(folder, flags):
    close_range = 436
    # A socket takes the closed number, and reading from it must not move the file's position.
    after_closing = """
import os, socket
for one, other in [socket.socketpair() for _ in range(20)]:
    os.write(one.fileno(), b"."), os.read(other.fileno(), 1)
    os.write(other.fileno(), b"."), os.read(one.fileno(), 1)
os.write(99, b"b")
"""
    script = f"""
import ctypes, os, sys
os.dup2(os.dup2(os.open("f", os.O_RDWR), 21), 99)
assert ctypes.CDLL(None).syscall({close_range}, 20, 98, {flags}) == 0
if {flags} == 4:
    os.read(21, 1)
    os.execl(sys.executable, sys.executable, "-c", sys.argv[1])
exec(sys.argv[1])
"""
    (folder / "f").write_bytes(b"....")
    with record(folder):
        python(script, after_closing, cwd=folder, check=True)
    assert tree(folder) == {"f": b".b.." if flags == 4 else b"b..."}


def test_a_file_is_made_with_openat2(folder):
    openat2 = 437
    how = (ctypes.c_uint64 * 3)(os.O_WRONLY | os.O_CREAT | os.O_DSYNC, 0o600, 0)
    with record(folder) as run:
        file = checked(libc.syscall(openat2, AT_FDCWD, bytes(folder / "f"), how, 24))
        os.write(file, b"x")
        run.mark("written")
        os.fchmod(file, 0o644)
        os.close(file)
    assert contents(run, "f", marks=("written",)) == {None, b"x"}
    found = {modes(state.path).get("f") for state in run.crash_states()}
    assert found == {None, "-rw-------", "-rw-r--r--"}


def test_appending_can_be_switched_and_overrides_an_offset(folder):
    with record(folder), open(folder / "f", "wb", 0) as file:
        file.write(b"abc")
        fcntl.fcntl(file, fcntl.F_SETFL, os.O_APPEND)
        os.pwrite(file.fileno(), b"d", 0)
        fcntl.fcntl(file, fcntl.F_SETFL, 0)
        os.writev(file.fileno(), [b"e", b"", b"f"])
    assert tree(folder) == {"f": b"abcef"}


def test_paths_may_be_relative_and_pass_through_links(folder, tmp_path, monkeypatch):
    sh("mkdir -p data/a/b; ln -s a/b data/deep; ln -s data/a way-in", tmp_path)
    monkeypatch.chdir(folder / "a")
    with record(tmp_path / "way-in/..") as run:
        os.mkdir("one")
        sh("cd deep; mkdir ../two", folder)
        os.rename(tmp_path / "way-in/one", "../deep/three")
        directory = os.open("two", os.O_RDONLY)
        os.rename("two", "four")
        os.mkdir("five", dir_fd=directory)
        os.mkdir(f"/proc/self/fd/{directory}/six")
        os.close(directory)
    assert {"a/b/three", "a/four/five", "a/four/six"} < tree(folder).keys()
    assert tree(folder) in trees(run)


def test_an_open_file_is_followed_through_renames_and_deletion(folder):
    with record(folder) as run, open(folder / "a", "wb", 0) as file:
        os.rename(folder / "a", folder / "b")
        file.write(b"1")
        os.fsync(file.fileno())
        os.unlink(folder / "b")
        file.write(b"2")
    assert contents(run, "b") == {None, b"", b"\0", b"1", b"1\0", b"12"}


@pytest.mark.parametrize("syncs", [True, False])
def test_a_file_with_no_name_is_given_one(folder, syncs):
    try:
        os.close(os.open(folder, os.O_TMPFILE | os.O_WRONLY))
    except OSError:
        pytest.skip("this filesystem has no O_TMPFILE")
    with record(folder) as run, open(os.open(folder, os.O_TMPFILE | os.O_WRONLY), "wb", 0) as file:
        file.write(b"x")
        if syncs:
            os.fsync(file.fileno())
        link_descriptor(file.fileno(), folder / "f")
    assert contents(run, "f") == ({None, b"x"} if syncs else {None, b"", b"\0", b"x"})


def test_space_is_allocated_and_holes_are_punched(folder):
    (folder / "f").write_bytes(b"x" * 9000)
    with record(folder):
        sh("fallocate -l 10000 f; fallocate -l 5 f; fallocate -p -o 10 -l 20000 f", folder)
        sh("fallocate -n -l 50000 f; truncate -s 11000 f", folder)
    assert tree(folder) == {"f": b"x" * 10 + bytes(10990)}


@pytest.mark.parametrize("way", ["collapse", "insert"])
def test_moving_a_range_of_a_file_is_refused(folder, tmp_path, way):
    script = f"fallocate --{way}-range -o 0 -l 65536 f"
    for place in folder, tmp_path:
        (place / "f").write_bytes(b"x" * 200_000)
    if subprocess.run(script.split(), cwd=tmp_path).returncode:
        pytest.skip("This filesystem cannot move a range")
    with pytest.raises(errors.UnimplementedError, match=way.upper()), record(folder):
        sh(script, folder)


@pytest.mark.slow
@pytest.mark.parametrize("flags", [os.O_APPEND, 0], ids=["append", "shared position"])
def test_overlapping_writes_are_put_in_their_real_order(folder, flags):
    with record(folder), ThreadPoolExecutor(4) as pool:
        log = os.open(folder / "log", os.O_WRONLY | os.O_CREAT | flags)
        [*pool.map(lambda n: [os.write(log, b"%d %d\n" % (n, i)) for i in range(300)], range(4))]
        os.close(log)
    assert len((folder / "log").read_bytes().splitlines()) == 1200


@pytest.mark.slow
def test_threads_may_race_to_make_read_and_replace(folder):
    def work(n):
        for step in range(40):
            (folder / str(step)).mkdir(exist_ok=True)
            (folder / f"{step}/{n}.tmp").write_text("same")
            os.replace(folder / f"{step}/{n}.tmp", folder / f"{step}/f")
            assert (folder / f"{step}/f").read_text() == "same"

    with record(folder), ThreadPoolExecutor(4) as pool:
        [*pool.map(work, range(4))]
    assert len(tree(folder)) == 80


def test_a_thread_may_start_a_program(folder):
    script = "import os, threading; "
    script += "threading.Thread(target=os.execlp, args=['mkdir', 'mkdir', 'd']).start()"
    with record(folder) as run:
        python(script, cwd=folder, check=True)
    assert "by `mkdir d`" in str([*run.crash_states()][-1])


def test_a_descriptor_that_comes_over_a_socket(folder):
    def write_through_a_socket(file):
        sender, receiver = socket.socketpair()
        with sender, receiver:
            socket.send_fds(sender, [b"."], [file.fileno()])
            with open(socket.recv_fds(receiver, 1, 1)[1][0], "wb", 0) as copy:
                copy.write(b"b")

    with record(folder), open(folder / "f", "wb", 0) as file:
        file.write(b"a")
        write_through_a_socket(file)
    refusal = pytest.raises(errors.UnimplementedError, match="came from another process")
    with refusal, record(folder), open(folder / "f", "wb") as file, open(folder / "f", "wb"):
        write_through_a_socket(file)


def test_io_uring_is_warned_of(folder):
    setup, enter = 425, 426
    if (ring := libc.syscall(setup, 1, bytes(120) + os.urandom(1))) < 0:
        pytest.skip("io_uring is turned off")
    with (
        pytest.warns(UserWarning, match="f' was open for writing while io_uring"),
        record(folder),
        open(folder / "f", "w"),
    ):
        checked(libc.syscall(enter, ring, 0, 0, 0, None, 0))
    os.close(ring)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="The calls' numbers are x86-64's")
def test_linux_aio_is_warned_of(folder):
    setup, destroy, submit = 206, 207, 209
    context = ctypes.c_ulong()
    if libc.syscall(setup, 1, ctypes.byref(context)) < 0:
        pytest.skip("Linux AIO is turned off")
    with (
        pytest.warns(UserWarning, match="f' was open.*AIO"),
        record(folder),
        open(folder / "f", "w"),
    ):
        checked(libc.syscall(submit, context, 0, None))
    checked(libc.syscall(destroy, context))


@contextlib.contextmanager
def outsider(script, folder):
    """Yield a function that has a process which is no descendant of this one run a script."""
    orphan = f"exec 3<&0; (read line <&3; {script}) &"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["sh", "-c", orphan], cwd=folder, **pipes) as shell:
        shell.wait()
        yield lambda: (shell.stdin.close(), shell.stdout.read())


@pytest.mark.parametrize(
    ("script", "how"),
    [
        ("printf new > f", "f' does not hold what"),
        ("rm f", "f' is gone"),
        ("touch g", "g' is there"),
        ("chmod 700 f", "f' has other permissions"),
        ("rm f; ln -s old f", "f' does not hold what"),
    ],
)
def test_a_change_that_was_not_seen_is_an_error_that_names_the_file(folder, script, how):
    (folder / "f").write_text("old")
    with (
        outsider(script, folder) as act,
        pytest.raises(errors.DataLossError, match=how),
        record(folder),
    ):
        act()


def test_an_unseen_file_is_noticed_even_if_it_is_gone_by_the_end(folder):
    with (
        outsider("touch g", folder) as act,
        pytest.raises(errors.DataLossError, match="/g' was"),
        record(folder),
    ):
        act()
        os.unlink(folder / "g")


def test_the_process_keeps_its_locks(folder):
    probe = (
        "import sqlite3, sys; sqlite3.connect(sys.argv[1], timeout=0).execute('begin exclusive')"
    )
    with contextlib.closing(sqlite3.connect(folder / "db", isolation_level=None)) as db:
        db.execute("create table t (n)")
        db.execute("begin exclusive")
        with record(folder):
            db.execute("insert into t values (1)")
        assert "database is locked" in python(probe, folder / "db").stderr


def test_pipes_and_sockets_are_names_without_bytes(folder, monkeypatch):
    monkeypatch.chdir(folder)
    os.mkfifo("early")
    early = open("early", "r+b", 0)  # noqa: SIM115
    with early, record(folder) as run, socket.socket(socket.AF_UNIX) as server:
        early.write(b"passing through")
        os.mkfifo("pipe", 0o600)
        with open("pipe", "r+b", 0) as pipe:
            pipe.write(b"passing through")
        server.bind("socket")
    assert modes(folder) in [modes(state.path) for state in run.crash_states()]


def test_a_folder_that_never_rests_is_refused(folder, monkeypatch):
    from tfenv.testing._trace import session

    def change(pids, real=session.read_processes):
        with open(folder / "log", "a") as log:
            log.write("." * bool(changes and changes.pop()))
        return real(pids)

    monkeypatch.setattr(session, "read_processes", change)
    changes = [True] * 3
    with record(folder) as run:
        (folder / "d").mkdir()
    assert contents(run, "log") == {b"..."}
    changes = [True] * 100
    with (
        pytest.raises(errors.FailedPreconditionError, match=r"kept changing.*/log"),
        record(folder),
    ):
        pass


def test_a_thread_from_before_the_block_is_recorded(folder):
    go = threading.Event()
    thread = threading.Thread(target=lambda: go.wait() and (folder / "d").mkdir())
    thread.start()
    with record(folder) as run:
        go.set()
        thread.join()
    assert trees(run) == [{}, {"d": None}]
