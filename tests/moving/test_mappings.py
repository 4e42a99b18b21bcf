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
from tfenv.fs._ops.checksums import Checksum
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


@pytest.mark.parametrize("dst", ["{}/copy", "s3://bucket/copy"])
@pytest.mark.parametrize("length", [LARGE, 1 << 22])
def test_a_plain_copy_sees_it(env, top, mapped, dst, length):
    def store(done, total):
        if done:
            mapped[LARGE // 2] = 2

    src, dst = f"{top}/src/f", dst.format(top)
    os.truncate(src, length)  # The longer file has a hole.
    mapped[LARGE // 2] = 1
    env.copy_file(src, dst)
    with pytest.raises(errors.AbortedError):
        env.copy_file(src, dst, progress=store)
    assert env.read_file(dst)[LARGE // 2] == 1


def test_a_copy_through_a_wrapper_sees_it(env, top, mapped):
    class Reading(ForwardingFileSystem):
        def open_read(self, path):
            return super().open_read(path)

    def store(done, total):
        mapped[LARGE // 2] = 2 if done else 1

    wrap(env, "file", Reading)
    with pytest.raises(errors.AbortedError):
        env.copy_file(f"{top}/src/f", f"{top}/copy", progress=store)


def test_a_copy_of_a_small_file_sees_it(env, top):
    Path(top, "src/f").write_bytes(b"0")
    with open(f"{top}/src/f", "r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
        mapped[0] = 1
        with pytest.raises(errors.AbortedError):
            env.copy_file(file.name, f"{top}/copy", progress=lambda *_: mapped.__setitem__(0, 2))


@pytest.mark.skipif(not os.path.exists("/proc/self/io"), reason="there is no /proc/self/io")
@pytest.mark.parametrize("dst", ["{}/copy", "s3://bucket/copy"])
def test_a_file_that_differs_at_each_read_is_still_copied(env, tmp_path, dst):
    env.copy_file("/proc/self/io", dst.format(tmp_path))
    assert env.read_file(dst.format(tmp_path)).startswith(b"rchar")


def test_a_log_that_grows_during_the_second_read_is_copied(env, top, monkeypatch):
    def grow_and_read(*arguments, read=Checksum.of):
        with open(f"{top}/src/f", "ab") as log:
            log.write(b"more")
        return read(*arguments)

    monkeypatch.setattr(Checksum, "of", staticmethod(grow_and_read))
    env.copy_file(f"{top}/src/f", "s3://bucket/copy")
    assert env.read_file("s3://bucket/copy") + b"more" == env.read_file(f"{top}/src/f")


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
