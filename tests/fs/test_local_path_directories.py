"""`Env.local_path` with a final slash."""

import os
import shutil
from pathlib import Path

import pytest

from tests.support.places import EVERYWHERE, on, tree
from tfenv import Env, errors


@on(*EVERYWHERE)
def test_write_edit_and_read(place):
    env, top = place[0], f"{place[1]}/new/model.v1"
    with env.local_path(f"{top}/", "w") as name:
        assert name.endswith("/model.v1") and os.listdir(name) == []
        os.makedirs(f"{name}/d/empty")
        for each in ("a", "b", "d/c"):
            Path(name, each).write_bytes(b"old")
        assert not env.file_exists(top)
    assert not os.path.exists(os.path.dirname(name))
    with env.local_path(f"{top}/", "r+") as name:
        Path(name, "a").write_bytes(b"new")
        Path(name, "d/c").unlink()
        env.write_file(f"{top}/b", b"a rival's")
    assert tree(env, top) == {"a": b"new", "b": b"a rival's"}
    with env.local_path(f"{top}/") as name:
        assert tree(Env(), name) == tree(env, top) and os.path.isdir(f"{name}/d/empty")
    assert os.path.exists(name) == (name == top)


@on("local", "fake", "s3")
@pytest.mark.parametrize("mode", ["w", "r+"])
def test_an_exception_publishes_nothing(place, mode):
    env, root = place
    with pytest.raises(KeyError), env.local_path(f"{root}/", mode) as name:
        Path(name, "a").touch()
        raise KeyError
    assert env.get_children(root) == [] and not os.path.exists(name)


@on("local", "fake", "s3")
def test_bad_paths_fail_before_the_block(place):
    env, root = place
    env.write_file(f"{root}/file", b"")
    cases = [("file", mode, NotADirectoryError) for mode in ("r", "w", "r+")]
    for name, mode, error in cases + [("no", mode, errors.NotFoundError) for mode in ("r", "r+")]:
        with pytest.raises(error), env.local_path(f"{root}/{name}/", mode):
            pytest.fail("The block ran")


def test_a_read_only_mount_fails_before_the_block(fake_env):
    fake_env.mount("/ro", read_only=True)
    with pytest.raises(PermissionError), fake_env.local_path("/ro/new/", "w"):
        pytest.fail("The block ran")


def edited(env, top):
    env.recursively_create_dir(f"{top}/d")
    for name in ("a", "b", "d/c"):
        env.write_file(f"{top}/{name}", b"old")
    return tree(env, top)


@on("fake", "fake-s3", "fake-sftp")
@pytest.mark.parametrize("mode", ["w", "r+"])
def test_nothing_is_replaced_until_every_file_has_been_sent(place, mode):
    before = edited(*place)
    with pytest.raises(errors.UnknownError), place[0].local_path(f"{place[1]}/", mode) as name:
        for each in "ab":
            Path(name, each).write_bytes(b"new")
        place[0].faults.add("close", "*/b")
    assert tree(*place) == before


@on("local", "fake", "fake-s3", "fake-sftp")
@pytest.mark.parametrize("change", [Path.unlink, lambda path: path.write_bytes(b"ours")])
def test_a_rivals_change_to_the_same_file_is_kept(place, change):
    (env, top), before = place, edited(*place)
    with pytest.raises(errors.AbortedError), env.local_path(f"{top}/", "r+") as name:
        change(Path(name, "a"))
        Path(name, "b").write_bytes(b"new")
        env.write_file(f"{top}/a", b"RIV")
    assert tree(env, top) == before | {"a": b"RIV"}


@on("local", "fake", "fake-s3")
def test_a_file_and_a_directory_change_places(place):
    (env, top), _ = place, edited(*place)
    with env.local_path(f"{top}/", "r+") as name:
        shutil.rmtree(f"{name}/d")
        os.rename(f"{name}/a", f"{name}/d")
        os.mkdir(f"{name}/a")
        Path(name, "a/x").write_bytes(b"x")
    assert tree(env, top) == {"a/x": b"x", "b": b"old", "d": b"old"}
    assert env.get_children(top) == ["a", "b", "d"]


def test_a_replaced_file_keeps_its_bits(tmp_path):
    edited(Env(), str(tmp_path))
    (tmp_path / "a").chmod(0o600)
    with Env().local_path(f"{tmp_path}/", "w") as name:
        Path(name, "a").write_bytes(b"new")
    assert ((tmp_path / "a").stat().st_mode & 0o777, (tmp_path / "a").read_bytes()) == (
        0o600,
        b"new",
    )
