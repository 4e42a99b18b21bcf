"""`Env.local_path` with a final slash."""

import os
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
    assert tree(env, top) == {"a": b"new", "b": b"a rival's", "d/c": b"old"}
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
