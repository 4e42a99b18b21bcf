"""`run.check`, and what keeps a check honest."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time

import pytest

from tests.support.tracing import AT_FDCWD, contents, libc, sh, sync, tree, trees
from tfenv import errors
from tfenv.testing import each_fault, record
from tfenv.testing._trace.recording import why_mounting_fails


def causes(run, check, **options):
    with pytest.raises(AssertionError) as caught:
        run.check(check, **options)
    return str(caught.value).split("\n\n")[1:]


def record_an_index(folder, syncs=False):
    with record(folder) as run:
        (folder / "data").write_text("rows")
        (folder / "new").write_text(json.dumps(str(folder / "data")))
        for path in [folder / "new"] + [folder / "data", folder] * syncs:
            sync(path)
        os.rename(folder / "new", folder / "index")
    return run


def follow_the_index(read):
    def check(state):
        index = state.path / "index"
        assert not index.exists() or read(json.loads(index.read_text()))

    return check


READERS = {
    "open": lambda path: open(path).read() == "rows",  # noqa: SIM115
    "stat": lambda path: os.path.getsize(path) == 4,
    "child": lambda path: not subprocess.call(["grep", "-q", "rows", path]),
}


@pytest.mark.parametrize("read", READERS.values(), ids=READERS)
def test_a_check_that_follows_a_stored_path_never_passes_on_the_real_files(folder, read):
    run, stat = record_an_index(folder), os.stat
    refusal = rf"(?s)read the real folder.*at_real_path=True.*{folder}/data"
    with pytest.raises(errors.FailedPreconditionError, match=refusal):
        for state in run.crash_states():
            follow_the_index(read)(state)
    with pytest.raises(errors.FailedPreconditionError, match=refusal):
        run.check(follow_the_index(read))
    assert os.stat is stat


@pytest.mark.parametrize("name", ["alias", "here/data", "here/here/alias"])
def test_a_stat_through_a_link_does_not_pass_on_the_real_files(folder, name):
    (folder / "alias").symlink_to("data")
    (folder / "here").symlink_to(".")
    run = record_an_index(folder)
    with pytest.raises(errors.FailedPreconditionError, match=f"real folder.*{folder}/data"):
        run.check(lambda state: (folder / name).stat().st_size == 4)
    run.check(lambda state: os.path.islink(folder / "here/alias"))


def test_a_folder_that_is_named_through_a_link_is_guarded(folder, tmp_path):
    (link := tmp_path / "link to it").symlink_to(folder)
    with pytest.raises(errors.FailedPreconditionError, match=f"real folder.*{folder}/data"):
        record_an_index(link).check(follow_the_index(READERS["stat"]))


@pytest.mark.parametrize("read", READERS.values(), ids=READERS)
@pytest.mark.parametrize("tool", ["record", "each_fault"])
def test_a_real_file_is_not_read_through_a_link_that_changed(folder, tool, read):
    for step in "01":
        (folder / step).mkdir()
        (folder / f"blob{step}").write_text("rows")
        (folder / step / "w").symlink_to(f"../blob{step}")
    (folder / "latest").symlink_to("0")

    def promote(path):
        (path / "latest").unlink()
        (path / "latest").symlink_to("1")

    with pytest.raises(errors.FailedPreconditionError, match="read the real folder"):
        if tool == "record":
            with record(folder) as run:
                promote(folder)
            run.check(lambda state: read(folder / "latest/w"))
        else:
            for _ in each_fault(folder, promote):
                assert read(folder / "latest/w")


def test_a_changed_link_is_not_read_in_the_real_folder(folder):
    with record(folder) as run:
        (folder / "latest").symlink_to("step1")
    with pytest.raises(errors.FailedPreconditionError, match=f"real folder.*{folder}/latest"):
        run.check(lambda state: os.readlink(folder / "latest") == "step1")


def test_what_no_cut_could_change_may_be_read_in_the_real_folder(folder):
    (folder / "settings").write_text("x")
    record_an_index(folder).check(lambda state: (folder / "settings").read_text() == "x")


@pytest.mark.parametrize("name", ["data", "alias"])
def test_kept_states_are_not_checked_on_the_real_folder(folder, name):
    (folder / "alias").symlink_to("data")
    states = list(record_an_index(folder).crash_states())
    with pytest.raises(errors.FailedPreconditionError, match=r"real folder.*del _state"):
        for _state in states:
            (folder / name).read_text()
    assert (folder / "data").read_text() == "rows"


def test_a_kept_path_does_not_look_empty(folder):
    for path in [state.path for state in record_an_index(folder).crash_states(3)]:
        for look in (path / "data").exists, (path / "data").is_file, lambda p=path: p.glob("*"):
            with pytest.raises(errors.FailedPreconditionError, match="copy is gone"):
                look()


def test_none_passes_only_from_a_function_that_returns_nothing(folder):
    def verify(path):
        assert path.is_dir()

    run = record_an_index(folder)
    run.check(lambda state: verify(state.path))
    with pytest.raises(AssertionError, match="The check returned None"):
        run.check(lambda state: next(state.path.glob("absent"), None))


@pytest.mark.slow
@pytest.mark.parametrize("syncs", [True, False])
def test_at_the_real_path_a_stored_path_leads_into_the_state(folder, syncs):
    if reason := why_mounting_fails(str(folder)):
        pytest.skip(reason)
    run, check = record_an_index(folder, syncs), follow_the_index(READERS["open"])
    before = tree(folder)
    if syncs:
        run.check(check, at_real_path=True, model="ext4")
    else:
        [cause] = causes(run, check, at_real_path=True, model="ext4")
        assert f"the file '{folder}/data' was never synced" in cause
    assert tree(folder) == before


def test_a_tear_that_no_disk_makes_does_not_hide_one_that_disks_do(folder):
    (folder / "f").write_bytes(bytes(5 * 4096))
    with record(folder) as run, open(folder / "f", "r+b", 0) as file:
        for data, offset in (b"h" * 8, 0), (b"b" * 16384, 4096):
            os.pwrite(file.fileno(), data, offset)
            os.fsync(file.fileno())

    def check(state):
        data = (state.path / "f").read_bytes()
        assert len({*data[:8]}) == len({*data[4096:]}) == 1

    real, unreal = causes(run, check)
    assert "tore the 16384-byte write" in real and "ext4, XFS and Btrfs can leave" in real
    assert "tore the 8-byte write" in unreal and "ext4, XFS and Btrfs cannot leave" in unreal
    assert "assert len({*data[:8]})" in real
    assert len(causes(run, check, model="linux")) == 1


def test_a_check_that_fails_at_the_start_is_run_once(folder):
    calls = []
    with pytest.raises(AssertionError, match=r"(?s)untouched start.*returned False"):
        record_an_index(folder).check(lambda state: calls.append(state) is not None)
    assert len(calls) == 1


def test_a_librarys_thread_gets_the_users_line(folder):
    zarr = pytest.importorskip("zarr")
    array = zarr.create_array(folder, shape=4, dtype="int8")
    with record(folder) as run:
        array[:] = 1
    report = str([*run.crash_states(20)][-1])
    assert re.search(r"another thread, during .*test_checking.py:\d+: array\[:\] = 1", report)


def test_a_long_command_is_given_once(folder):
    with record(folder) as run:
        sh(f"echo a > a; echo b > b; echo c > c; : {'long ' * 20}", folder)
    report = max(map(str, run.crash_states(100)), key=len)
    assert report.count("echo a > a") == 1 and report.count("by `sh ...`, as above") > 2


@pytest.mark.skipif(os.geteuid() != 0, reason="Only root can give a file away")
def test_owners_are_kept_and_can_reach_their_copy(folder):
    sh("mkdir d; echo 1 > d/f; chown -R 1234:567 .; chmod -R go= .; touch roots", folder)
    as_owner = {"user": 1234, "group": 567, "extra_groups": [], "check": True}
    with record(folder) as run:
        subprocess.run(["sh", "-c", "echo 2 > t; rm t; mkdir e"], cwd=folder / "d", **as_owner)
    for state in run.crash_states():
        subprocess.run(
            ["sh", "-ec", f"cd {state.path}/d; for f in *; do chmod 700 $f; done"], **as_owner
        )
        assert (state.path / "roots").stat().st_uid == 0
        assert (state.path / "d/f").stat().st_gid == 567


def test_a_child_in_a_pid_namespace(folder):
    unshare = ["unshare", "--pid", "--fork", *["--map-root-user"] * bool(os.geteuid())]
    if subprocess.run([*unshare, "true"], capture_output=True).returncode:
        pytest.skip("This user may not make a PID namespace")
    script = "exec 3> f; env printf a >&3; env printf b >&3; mv f g"
    with record(folder) as run:
        subprocess.run([*unshare, "sh", "-c", script], cwd=folder, check=True)
    assert b"ab" in contents(run, "g")


def test_fchmodat2_is_followed_or_refused_by_name(folder):
    (folder / "f").touch()
    if libc.syscall(452, AT_FDCWD, bytes(folder / "f"), 0o644, 0):
        pytest.skip("This kernel has no fchmodat2")
    try:
        with record(folder) as run:
            libc.syscall(452, AT_FDCWD, bytes(folder / "f"), 0o600, 0)
    except errors.UnimplementedError as refusal:
        assert "fchmodat2" in str(refusal) and "Install strace" in str(refusal)
    else:
        assert {(s.path / "f").stat().st_mode & 0o777 for s in run.crash_states()} == {0o644, 0o600}


@pytest.mark.slow
def test_a_server_may_be_killed_in_the_middle_of_a_call(folder):
    script = "import os\nwhile True: f = os.open('t', os.O_CREAT | os.O_WRONLY)"
    script += "; os.write(f, b'x'); os.close(f); os.rename('t', 'f')"
    for attempt in range(8):
        with record(folder) as run:
            server = subprocess.Popen([sys.executable, "-S", "-c", script], cwd=folder)
            while not (folder / "f").exists():
                time.sleep(0.005 * (attempt + 1))
            server.send_signal(signal.SIGKILL)
            server.wait()
        assert tree(folder) in [tree(state.path) for state in run.crash_states(model="kill")]
        (folder / "f").unlink()


def test_a_cut_during_recovery(folder):
    with record(folder) as run:
        (folder / "new").mkdir()
    for state in run.crash_states():
        with record(state.path) as recovery:
            (state.path / "recovered").mkdir()
        assert len(trees(recovery)) == 2


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("hg"), reason="Mercurial is not installed")
def test_a_small_sample_finds_the_damage_to_mercurials_commit(folder, monkeypatch):
    monkeypatch.setenv("HGRCPATH", os.devnull)
    sh("hg init; echo 1 > f; hg commit -qA -u t -m one; echo 2 > f", folder)
    with record(folder) as run:
        sh("hg commit -q -u t -m two", folder)
    recover = "rm -f .hg/wlock .hg/store/lock; hg recover -q; hg verify -q"
    paths = (state.path for state in run.crash_states(40))
    assert any(
        subprocess.run(recover, shell=True, cwd=p, capture_output=True).returncode for p in paths
    )


@pytest.mark.slow
def test_leveldb_fails_only_where_ext4_cannot_follow(folder):
    plyvel = pytest.importorskip("plyvel")
    plyvel.DB(str(folder), create_if_missing=True).close()
    with record(folder) as run:
        for number in range(2):
            with plyvel.DB(str(folder)) as db:
                db.put(b"%d" % number, b"x", sync=True)
                run.mark(number)

    def check(state):
        with plyvel.DB(str(state.path)) as db:
            assert all(db.get(b"%d" % number) == b"x" for number in state.marks)

    assert not any("XFS and Btrfs can leave" in each for each in causes(run, check, limit=400))
    assert "but ext4 and XFS cannot" in causes(run, check, limit=400, model="linux")[0]
    run.check(check, limit=400, model="ext4")
