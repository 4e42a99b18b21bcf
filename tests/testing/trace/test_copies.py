"""The real copies that checks get: each is right, whatever the last check did."""

import fcntl
import mmap
import os
import shutil
import time

import pytest

from tests.support.tracing import modes, sh, tree
from tfenv.testing import record


def overwrite_by_mapping(path):
    with open(path, "r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
        mapped[:1] = b"!"


def overwrite_and_keep_the_times(path):
    before = path.stat()
    time.sleep(0.01)  # The kernel's clock must tick, or the time of the change would stay too.
    with open(path, "r+b") as file:
        file.write(b"!")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def link_to_the_real_folder(path, folder):
    shutil.rmtree(path)
    path.symlink_to(folder)


HARMS = {
    "append": lambda path, folder: sh("echo more >> d/kept; touch d/extra; chmod 600 big", path),
    "map": lambda path, folder: overwrite_by_mapping(path / "d/kept"),
    "overwrite": lambda path, folder: overwrite_and_keep_the_times(path / "big"),
    "swap": lambda path, folder: sh("mv d e; mv big d; mv e big", path),
    "link": lambda path, folder: sh("ln -f big d/kept", path),
    "delete": lambda path, folder: shutil.rmtree(path),
    "delete above": lambda path, folder: shutil.rmtree(path.parents[1]),
    "lead out": lambda path, folder: link_to_the_real_folder(path / "d", folder),
    "become a link": link_to_the_real_folder,
}


@pytest.fixture
def run(folder):
    sh("mkdir d; echo kept > d/kept; ln -s d/kept link", folder)
    (folder / "big").write_bytes(b"o" * 150_000)
    with record(folder) as run, open(folder / "big", "r+b", 0) as file:
        os.pwrite(file.fileno(), b"n" * 70_000, 60_000)
        file.truncate(66_000)
        file.truncate(300_000)
    return run


def described(path):
    return tree(path), modes(path), (path / "big").stat().st_mtime_ns


@pytest.mark.parametrize("harm", HARMS.values(), ids=HARMS)
def test_what_a_check_does_to_its_copy_harms_nothing(folder, run, harm):
    real, expected = described(folder), [described(s.path) for s in run.crash_states(40)]
    for number, state in enumerate(run.crash_states(40)):
        if number % 2:
            assert described(state.path) == expected[number]
        else:
            harm(state.path, folder)
    assert described(folder) == real


@pytest.mark.slow
def test_files_that_no_check_read_are_used_again_and_still_right(run):
    expected = [described(state.path) for state in run.crash_states()]
    for every in 2, 3, 7:
        numbers = []
        for number, state in enumerate(run.crash_states()):
            numbers.append((state.path / "big").stat().st_ino)
            if number % every == 0:
                assert described(state.path) == expected[number]
        assert numbers[1] == numbers[2] or os.statvfs("/dev/shm").f_flag & os.ST_NOATIME


def test_a_file_that_a_check_left_locked_does_not_stop_the_next(run):
    held = []
    for state in run.crash_states(5):
        held.append(file := open(state.path / "d/kept"))  # noqa: SIM115
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        assert file.read() == "kept\n"
    for file in held:
        file.close()


def test_each_state_has_a_path_of_its_own_and_can_be_asked_for_again(run):
    states = list(run.crash_states(3))
    first, found = states[0].path, tree(states[0].path)
    assert states[0].path == first != states[1].path
    assert not os.path.exists(first)
    assert tree(states[0].path) == found


def test_no_link_leads_from_a_copy_into_the_real_folder(folder, tmp_path):
    sh("mkdir data/d elsewhere; touch data/d/f elsewhere/f; ln -s data way-in", tmp_path)
    inward = {
        "absolute": folder / "d/f",
        "around": "../data/d/f",
        "by-a-link": tmp_path / "way-in/d/f",
        "out-and-back": "outward/../data/d/f",
        "chained": folder / "absolute",
        "plain": "d/../d/f",
    }
    others = {"outward": "../elsewhere", "parent": "..", "top": folder, "loop": folder / "loop"}
    for name, target in (
        inward | others | {"dangling": folder / "none", "far": "/usr/bin"}
    ).items():
        (folder / name).symlink_to(target)
    with record(folder) as run:
        (folder / "new").mkdir()
    for state in run.crash_states():
        for name in [*inward, "parent/data/d/f", "top/d/f"]:
            assert (state.path / name).samefile(state.path / "d/f"), name
        assert (state.path / "outward/f").samefile(tmp_path / "elsewhere/f")
        assert [os.readlink(state.path / name) for name in ("plain", "far")] == [
            "d/../d/f",
            "/usr/bin",
        ]
        (state.path / "dangling").touch()
        assert (state.path / "none").exists() and not (folder / "none").exists()
