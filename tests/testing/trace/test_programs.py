"""Each safe program passes every state, and each broken one is caught with its line and sync."""

import json
import multiprocessing
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.tracing import (
    RWF_DSYNC,
    exchange,
    failures,
    libc,
    modes,
    sh,
    sync,
    transfer,
    tree,
    trees,
)
from tfenv import Env
from tfenv.testing import record


def never_synced(kind, path):
    return f"Because the {kind} {str(path)!r} was never synced"


@pytest.mark.parametrize("syncs_file", [True, False])
@pytest.mark.parametrize("syncs_folder", [True, False])
def test_json_and_replace(folder, syncs_file, syncs_folder):
    (folder / "state").write_text('{"step": 0}')
    with record(folder) as run:
        with open(folder / "new", "w") as file:
            json.dump({"step": 1}, file)
            file.flush()
            if syncs_file:
                os.fsync(file.fileno())
        os.replace(folder / "new", folder / "state")
        if syncs_folder:
            sync(folder)
        run.mark(1)
    failed = failures(
        run, lambda p, marks: json.loads((p / "state").read_text())["step"] >= len(marks)
    )
    alone = "\n".join(report for report in failed if report.count("Because") == 1)
    assert run.exhaustive
    assert bool(failed) == (not (syncs_file and syncs_folder))
    assert (never_synced("file", folder / "new") in alone) == (not syncs_file)
    assert (never_synced("directory", folder) in alone) == (not syncs_folder)
    for line, is_blamed in ("file.flush()", not syncs_file), ("os.replace(", not syncs_folder):
        quoted = [each for each in alone.splitlines() if each.startswith("    ")]
        assert any(line in each and "test_programs.py:" in each for each in quoted) == is_blamed


def test_a_long_unsynced_log_hides_no_other_loss(folder):
    (folder / "state").write_text("old")
    with record(folder) as run, open(folder / "log", "wb", 0) as log:
        sync(folder)
        for _ in range(50):
            log.write(b"line")
        (folder / "new").write_text("new")
        os.replace(folder / "new", folder / "state")
    failed = failures(run, lambda path, _: (path / "state").read_text() in ("old", "new"), 300)
    assert "/log" not in failed[0] and any("more changes were lost" in each for each in failed)
    assert all(never_synced("file", folder / "new") in each for each in failed)


def test_a_pools_thread_is_not_taken_for_the_line_that_started_it(folder):
    with record(folder) as run, ThreadPoolExecutor(1) as pool:
        made = pool.submit((folder / "d").mkdir)
        made.result()
    assert "by another thread, during" in str([*run.crash_states()][-1])


def test_an_atomic_write_of_tfenvs_own_is_safe(folder):
    (folder / "f").write_bytes(b"old")
    with record(folder) as run:
        Env().write_file(folder / "f", b"new", atomic=True)
        run.mark(1)
    assert {each["f"] for each in trees(run)} == {b"old", b"new"}
    assert trees(run, marks=(1,)) == [{"f": b"new"}]


@pytest.mark.parametrize(
    ("script", "blamed"),
    [
        ("echo new > tmp; sync tmp; mv tmp f; sync .", None),
        ("echo new > tmp; sync; mv tmp f; sync", None),
        ("echo new > tmp; sync -f ..; mv tmp f; sync -f ..", None),
        ("echo new > tmp; sync tmp; mv tmp f; sync -f /proc", "by `mv tmp f`"),
        ("echo new > tmp; sync -d tmp; mv tmp f; sync -f .", None),
        ("echo new | dd of=tmp conv=fsync status=none; mv tmp f; sync .", None),
        ("echo new > tmp; mv tmp f; sync .", "by `sh -ec"),
        ("echo new > tmp; sync tmp; mv tmp f", "by `mv tmp f`"),
        ("echo new | tee f > /dev/null; sync f", "by `tee f`"),
    ],
)
def test_a_shell_script(folder, script, blamed):
    (folder / "f").write_text("old\n")
    with record(folder) as run:
        sh(script, folder)
        run.mark(1)
    failed = failures(run, lambda p, marks: (p / "f").read_text() in ("new\n", marks or "old\n"))
    assert bool(failed) == bool(blamed), failed[:1]
    if blamed:
        assert f"    {blamed}" in next(report for report in failed if "Because" in report)
        assert "started at" in failed[0]


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("git"), reason="git is not installed")
@pytest.mark.parametrize("syncs", ["none", "all"])
def test_a_git_commit(folder, syncs, monkeypatch):
    """Git syncs files but no directories, so it counts on names reaching the disk in order."""
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    git = f"git -c user.name=t -c user.email=t@example.org -c core.fsync={syncs} -c gc.auto=0"
    git += " -c maintenance.auto=false"
    sh(f"git init -q -b main --template=; echo 1 >f; git add f; {git} commit -qm one", folder)
    (folder / "f").write_text("2\n")
    with record(folder) as run:
        sh(f"{git} commit -qam two", folder)

    def shows_a_commit(path, marks):
        shown = subprocess.run(["git", "show", "HEAD:f"], cwd=path, capture_output=True)
        return shown.stdout in (b"1\n", b"2\n")

    failed = failures(run, shows_a_commit, limit=400)
    only_files = [report for report in failed if "Because the directory" not in report]
    assert any(f"Because the directory '{folder}/.git/objects" in each for each in failed)
    assert bool(only_files) == (syncs == "none")
    assert all("by `git -c user.name=t" in report for report in failed)
    if syncs == "all":
        assert not failures(run, shows_a_commit, 200, "ext4")
        assert any("Btrfs can leave" in each for each in failures(run, shows_a_commit, 60, "linux"))


@pytest.mark.parametrize("syncs_file", [True, False])
def test_publishing_by_a_hard_link(folder, syncs_file):
    with record(folder) as run:
        (folder / "tmp").write_text("whole")
        if syncs_file:
            sync(folder / "tmp")
        os.link(folder / "tmp", folder / "f")
        os.unlink(folder / "tmp")
        sync(folder)
        run.mark(1)
    failed = failures(run, lambda p, marks: tree(p).get("f") in (b"whole", marks or None))
    assert bool(failed) != syncs_file
    assert all(never_synced("file", folder / "tmp") in each for each in failed)
    assert all('.write_text("whole")' in each for each in failed)
    both = next(s for s in run.crash_states() if len(tree(s.path)) == 2)
    assert (both.path / "f").samefile(both.path / "tmp")


@pytest.mark.parametrize("is_absolute", [True, False])
@pytest.mark.parametrize("missing", [None, "v2/f", "v2", "."])
def test_publishing_by_a_swapped_symbolic_link(folder, missing, is_absolute):
    sh("mkdir v1; printf 1 > v1/f; ln -s v1 current", folder)
    with record(folder) as run:
        (folder / "v2").mkdir()
        (folder / "v2/f").write_text("2")
        for name in {"v2/f", "v2", "."} - {missing}:
            sync(folder / name)
        os.symlink(folder / "v2" if is_absolute else "v2", folder / "next")
        os.replace(folder / "next", folder / "current")
        sync(folder)
        run.mark(1)
    failed = failures(run, lambda p, marks: (p / "current/f").read_text() in ("2", marks or "1"))
    assert bool(failed) == bool(missing)
    assert all(f"{str(folder / missing)!r} was n" in report for report in failed)


@pytest.mark.parametrize("syncs_files", [True, False])
def test_copytree(folder, tmp_path, syncs_files):
    sh("mkdir -p src/d; printf a > src/a; printf b > src/d/b; chmod 751 src/a", tmp_path)
    os.utime(tmp_path / "src/a", (1000, 2000))
    with record(folder) as run:
        shutil.copytree(tmp_path / "src", folder / "tmp")
        for name in ["tmp/d", "tmp"] + ["tmp/a", "tmp/d/b"] * syncs_files:
            sync(folder / name)
        os.rename(folder / "tmp", folder / "copy")

    def is_absent_or_whole(path, marks):
        copy, source = path / "copy", tmp_path / "src"
        return not copy.exists() or (
            (tree(copy), modes(copy), (copy / "a").stat().st_mtime)
            == (tree(source), modes(source), 2000)
        )

    failed = failures(run, is_absent_or_whole)
    assert bool(failed) != syncs_files
    assert all("shutil.copytree(" in report for report in failed)
    assert syncs_files or any("had no fsync after its permissions changed" in r for r in failed)


@pytest.mark.parametrize("flag", [os.O_DSYNC, os.O_SYNC, 0])
def test_a_synchronous_log(folder, flag):
    (folder / "log").touch()
    with record(folder) as run:
        log = os.open(folder / "log", os.O_WRONLY | os.O_APPEND | flag)
        for line in b"one\n", b"two\n":
            os.write(log, line)
            run.mark(line)
        os.close(log)
    failed = failures(run, lambda p, marks: (p / "log").read_bytes().startswith(b"".join(marks)))
    assert bool(failed) != bool(flag)
    assert all("os.write(log, line)" in report for report in failed)
    assert {"log": b"one\nt"} in trees(run), "the power may go during the write itself"


def test_a_synchronous_write_saves_no_other(folder):
    (folder / "f").write_bytes(b"..")
    with record(folder) as run, open(folder / "f", "r+b") as file:
        os.pwrite(file.fileno(), b"a", 0)
        transfer(libc.pwritev2, file.fileno(), b"b", 1, RWF_DSYNC)
        run.mark(1)
    assert {each["f"] for each in trees(run, marks=(1,))} == {b".b", b"ab"}


def test_fdatasync_does_not_save_permissions(folder):
    sh("printf old > f; chmod 644 f", folder)
    with record(folder) as run, open(folder / "f", "r+b", buffering=0) as file:
        os.chmod(folder / "f", 0o600)
        file.write(b"key")
        os.fdatasync(file.fileno())
        run.mark("data")
        os.fsync(file.fileno())
        run.mark("all")
    found = {(s.marks[-1], modes(s.path)["f"]) for s in run.crash_states() if s.marks}
    assert found == {("data", "-rw-r--r--"), ("data", "-rw-------"), ("all", "-rw-------")}


def test_an_exchange_is_whole(folder):
    sh("mkdir a; printf 1 > a/f; printf 2 > b", folder)
    before = tree(folder)
    with record(folder) as run:
        exchange(folder / "a", folder / "b")
    assert trees(run) == [before, tree(folder)]


POOL = """
import multiprocessing, os, sys
from pathlib import Path
from tests.support.tracing import failures, sync
from tfenv.testing import record

def save(run, path, syncs):
    path.write_text("shard")
    for each in [path, path.parent] * syncs:
        sync(each)
    run.mark(path.name)

if __name__ == "__main__":
    folder, method, starts_early = Path(sys.argv[1]), sys.argv[2], sys.argv[3] == "early"
    context = multiprocessing.get_context(method)
    for syncs in True, False:
        (place := folder / str(syncs)).mkdir()
        pool = context.Pool(2) if starts_early else None
        with record(place) as run, pool or context.Pool(2) as workers:
            workers.starmap(save, [(run, place / name, syncs) for name in "ab"])
            run.mark("a")
        failed = failures(run, lambda p, marks: all((p / m).read_text() == "shard" for m in marks))
        assert bool(failed) != syncs and run.exhaustive
        assert max(len(state.marks) for state in run.crash_states()) == 3
    print(failed[0])
"""


@pytest.mark.slow
@pytest.mark.parametrize("when", ["early", "inside"])
@pytest.mark.parametrize("method", multiprocessing.get_all_start_methods())
def test_a_pool_of_processes(folder, tmp_path, method, when, request):
    if when == "early" and os.getuid() and os.path.exists("/proc/sys/kernel/yama"):
        pytest.skip("Yama lets strace attach only to the process that started it")
    (tmp_path / "pool.py").write_text(POOL)
    command = [sys.executable, tmp_path / "pool.py", folder, method, when]
    environment = {**os.environ, "PYTHONPATH": str(request.config.rootpath)}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "was never synced" in done.stdout
    knows_lines = (method, when) == ("fork", "inside")
    assert ('pool.py:8: path.write_text("shard")' if knows_lines else "by `python") in done.stdout
