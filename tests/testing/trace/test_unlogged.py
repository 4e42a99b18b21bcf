"""Files that move in from outside the folder, and bytes that are not in the log."""

import fcntl
import os
import shutil
import subprocess
import tempfile

import pytest

from tests.support.namespace import in_private_namespace, make_image, mounted
from tests.support.tracing import (
    contents,
    exchange,
    sh,
    sync,
    trees,
)
from tfenv import errors
from tfenv.testing import record
from tfenv.testing._trace import limits


@pytest.mark.parametrize("syncs", [True, False])
def test_what_was_not_synced_outside_is_at_risk_inside(folder, tmp_path, syncs):
    with record(folder) as run:
        for data in b"1", b"2":
            with tempfile.NamedTemporaryFile(dir=tmp_path, delete=False, buffering=0) as file:
                file.write(data)
                if syncs:
                    os.fsync(file.fileno())
            os.replace(file.name, folder / "f")
    assert contents(run, "f") == {None, b"1", b"2"} | (set() if syncs else {b"", b"\0"})
    assert all(len(each) <= 1 for each in trees(run))


def test_trees_move_in_and_out(folder, tmp_path):
    sh("mkdir -p old/d data/leaving; printf 1 > old/d/f; ln -s d old/link", tmp_path)
    with record(folder) as run:
        os.rename(tmp_path / "old", folder / "old")
        sh("mkdir new; printf 2 > new/f; sync new/f; mv new data/", tmp_path)
        os.rename(folder / "leaving", tmp_path / "away")
        os.rename(tmp_path / "away", tmp_path / "further")
        os.rename(tmp_path / "further", folder / "back")
    found = trees(run)
    assert all(
        each["old/d/f"] == b"1" and each["old/link"] == "d" for each in found if "old" in each
    )
    assert {each.get("new/f") for each in found if "new" in each} == {None, b"2"}
    assert not any("leaving" in each and "back" in each for each in found)


def test_an_exchange_with_the_outside(folder, tmp_path):
    sh("printf in > data/f; printf out > f", tmp_path)
    with record(folder) as run:
        exchange(tmp_path / "f", folder / "f")
        sync(folder)
        run.mark(1)
    assert contents(run, "f") == {b"in", b"out"}
    assert contents(run, "f", marks=(1,)) == {b"out"}


def test_a_write_through_a_hard_link_outside_is_seen(folder, tmp_path):
    sh("printf 1 > data/f; ln data/f outside", tmp_path)
    with record(folder) as run:
        sh("printf 2 >> outside", tmp_path)
    assert contents(run, "f") == {b"1", b"1\0", b"12"}


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        ("mv old/f data/f; printf x >> data/f", "what it held at first is not known"),
        ("mv old/f data/f; rm data/f", "what it held at first is not known"),
        ("printf x > old/g; mv old data/", "whether it held 'g' at first"),
        ("mv data moved", "was itself moved or removed"),
        ("rm -r data; mkdir data", "was itself moved or removed"),
    ],
)
def test_what_cannot_be_known_is_refused(folder, tmp_path, script, reason):
    sh("mkdir old; printf 1 > old/f", tmp_path)
    with pytest.raises(errors.UnimplementedError, match=reason), record(folder) as run:
        sh(script, tmp_path)
    with pytest.raises(errors.UnimplementedError, match=reason):
        run.crash_states()


COPIERS = {
    "shutil": shutil.copyfile,
    "cp": lambda source, target: subprocess.run(["cp", "-p", source, target], check=True),
    "cat": lambda source, target: sh(f"cat '{source}' > '{target}'", "/"),
}


@pytest.mark.parametrize("copy", COPIERS.values(), ids=COPIERS)
def test_a_kernel_copy_has_the_bytes_that_its_source_had_then(folder, tmp_path, copy):
    sh("printf 1 > data/inside; printf 2 > outside", tmp_path)
    with record(folder) as run:
        for source in folder / "inside", tmp_path / "outside", tmp_path / "made":
            (tmp_path / "made").write_text("3")
            copy(source, folder / "f")
            (tmp_path / "made").unlink()
            sync(folder / "f")
        (folder / "f").write_text("")
        (folder / "inside").unlink()
    assert contents(run, "f") == {None, b"", b"\0", b"1", b"2", b"3"}


def clone_on_btrfs(place):
    with mounted(place / "live", "-o", "loop", make_image(place / "image", "btrfs")) as live:
        (live / "a").write_bytes(b"a" * 4096 + b"b" * 4096)
        with record(live) as run:
            sh("cp --reflink=always a b; sync b .; : > a", live)
            with open(live / "b", "rb") as source, open(live / "a", "wb") as target:
                span = [source.fileno(), 4096, 4096, 0]
                fcntl.ioctl(target, 0x4020940D, b"".join(n.to_bytes(8, "little") for n in span))
            os.rename(live / "a", live / "c")
        return trees(run)


@pytest.mark.slow
def test_reflinks_and_the_rules_of_btrfs(folder):
    found = in_private_namespace(clone_on_btrfs, folder)
    assert {"b": b"a" * 4096 + b"b" * 4096, "c": b"b" * 4096} in found
    assert any({"a", "c"} <= each.keys() for each in found)


@pytest.mark.parametrize("way", ["splice", "long write"])
def test_bytes_that_are_not_in_the_log_are_read_back_if_they_stay(folder, way, monkeypatch):
    monkeypatch.setattr(limits, "LONGEST_LOGGED_WRITE", 5000)

    def write(path):
        with open(path, "wb", 0) as file:
            if way == "long write":
                return file.write(b"x" * 6000)
            reader, writer = os.pipe()
            os.write(writer, b"x" * 6000)
            os.splice(reader, file.fileno(), 6000)
            return os.close(reader), os.close(writer)

    with record(folder) as run:
        write(folder / "a")
        os.rename(folder / "a", folder / "b")
    assert b"x" * 3000 in contents(run, "a")
    for spoil in "rm c", "printf y > c", "truncate -s 6000 c; printf y 1<> c":
        with pytest.raises(errors.UnimplementedError, match=r"not in the log.*/c'"), record(folder):
            write(folder / "c")
            sh(spoil, folder)
