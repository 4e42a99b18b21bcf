"""A store through a mapping may move none of a file's times, and must still not be lost."""

import mmap
import os
import tempfile
from pathlib import Path

import pytest

from tests.support.wrappers import wrap
from tfenv import Env, errors, use_env
from tfenv.cli import main
from tfenv.fs import ForwardingFileSystem
from tfenv.testing import FakeEnv

LARGE = 200_000


@pytest.fixture(params=["disk", "tmpfs"])
def top(request, tmp_path):
    if request.param == "tmpfs" and not os.path.isdir("/dev/shm"):
        pytest.skip("there is no /dev/shm")
    with tempfile.TemporaryDirectory(
        dir=tmp_path if request.param == "disk" else "/dev/shm"
    ) as top:
        (Path(top) / "src").mkdir()
        (Path(top) / "src/f").write_bytes(bytes(LARGE))
        yield top


@pytest.fixture
def mapped(top):
    with open(f"{top}/src/f", "r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
        mapped[LARGE // 2] = 1
        yield mapped


@pytest.fixture
def env():
    env = Env()
    env.register_file_system("s3", FakeEnv().get_file_system("s3"))
    return env


@pytest.mark.parametrize("dst", ["{}/new", "{}/old", "s3://bucket/dst"])
def test_the_next_mirror_copies_it(env, top, mapped, dst):
    os.mkdir(f"{top}/old")
    env.file_info(f"{top}/src/f")  # This waits until the copy can be given the file's time.
    env.mirror_tree(f"{top}/src", dst.format(top))
    mapped[LARGE // 2] = 2
    assert env.mirror_tree(f"{top}/src", dst.format(top)).copied == ["f"]


def test_a_move_keeps_its_source(env, top, mapped):
    class Storing(ForwardingFileSystem):
        def open_write(self, *arguments, **options):
            writer = super().open_write(*arguments, **options)
            writer.close = lambda close=writer.close: (close(), mapped.write(b"2"))
            return writer

    mapped[0] = 1
    wrap(env, "s3", Storing)
    with use_env(env):
        assert main(["mv", f"{top}/src/f", "s3://bucket/f"]) == 1
    assert env.read_file(f"{top}/src/f")[:1] == b"2"


@pytest.mark.parametrize("way", ["open", "file", "directory"])
def test_an_edit_does_not_replace_it(env, top, mapped, way):
    path = f"{top}/src/f"
    if way == "open":
        block = env.open(path, "r+b", atomic=True)
    else:
        block = env.local_path(path if way == "file" else f"{top}/src/", "r+")
    with pytest.raises(errors.AbortedError), block as given:
        mapped[LARGE // 2] = 2
        if way == "open":
            given.write(b"edit")
        else:
            Path(given, "f" if way == "directory" else "").write_bytes(b"edit")
    assert env.read_file(path)[LARGE // 2] == 2


def test_local_path_publishes_it(env, top, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", top)
    env.write_file("s3://bucket/d/f", b"\1")
    with (
        env.local_path("s3://bucket/d/", "r+") as folder,
        open(f"{folder}/f", "r+b") as file,
        mmap.mmap(file.fileno(), 0) as mapped,
    ):
        mapped[0] += 1
    assert env.read_file("s3://bucket/d/f") == b"\2"
