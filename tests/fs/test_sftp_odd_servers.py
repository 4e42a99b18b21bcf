"""SFTP servers that lack a request, or leave out or misstate what they say of a file."""

import os
import random

import pytest

from tests.support.openssh import openssh
from tests.support.paramiko_server import ParamikoServer
from tfenv import Env, cli, errors, use_env
from tfenv.fs import CachingFileSystem
from tfenv.fs._clients.sftp import files

DATA = random.Random(0).randbytes(100_000)


@pytest.fixture
def server(tmp_path):
    (tmp_path / "served").mkdir()
    (tmp_path / "served/f").write_bytes(DATA)
    with ParamikoServer(tmp_path / "served") as server:
        yield server


@pytest.fixture
def env(server):
    return Env(storage_options={"sftp": server.options})


@pytest.mark.parametrize("where", ["open", "everywhere"])
@pytest.mark.parametrize("size", [0, None, 10, len(DATA) - 1])
def test_a_wrong_size_loses_no_bytes(env, server, tmp_path, monkeypatch, size, where):
    monkeypatch.setattr(files, "CHUNK_BYTES", 30_000)  # The file is then many chunks long.

    def misstate(attributes, is_open):
        if is_open or where == "everywhere":
            attributes.st_size = size

    server.alter, url = misstate, "sftp:///f"
    assert env.read_file(url) == DATA
    with env.new_random_access_file(url) as file:
        assert (file.read(99_000, 5000), file.read(1 << 63, 1)) == (DATA[99_000:], b"")
        assert file.size() == len(DATA)
    with env.open(url, "rb") as stream:
        assert (stream.read(3), stream.read()) == (DATA[:3], DATA[3:])
        assert stream.seek(0, os.SEEK_END) == len(DATA)
    assert env.as_fsspec("sftp").cat_file(url, start=-5) == DATA[-5:]
    assert CachingFileSystem(env.get_file_system("sftp")).open_read(url).read(0, 1 << 20) == DATA
    env.copy_file(url, tmp_path / "copy")
    with use_env(env):
        assert not cli.main(["mv", url, str(tmp_path / "moved")])
    assert (tmp_path / "copy").read_bytes() == (tmp_path / "moved").read_bytes() == DATA
    assert os.listdir(server.folder) == []


@pytest.mark.parametrize("size", [0, 10, None])
@pytest.mark.parametrize("mode", ["ab", "a+b", "r+b"])
def test_writing_at_the_end_of_an_open_file_whose_size_is_wrong(env, server, mode, size):
    server.alter = lambda attributes, is_open: is_open and setattr(attributes, "st_size", size)
    with env.open("sftp:///f", mode) as file:
        assert file.seek(0, os.SEEK_END) == len(DATA)
        file.write(b"more")
    assert (server.folder / "f").read_bytes() == DATA + b"more"


def test_any_range_from_a_server_that_sends_short_blocks(env, server):
    chance = random.Random(1)
    for _ in range(20):
        server.longest_read, size = chance.choice([5000, 16_383]), chance.randrange(150_000)
        server.alter = lambda attributes, is_open, size=size: setattr(attributes, "st_size", size)
        offset, count = chance.randrange(110_000), chance.randrange(110_000)
        with env.new_random_access_file("sftp:///f") as file:
            assert file.read(offset, count) == DATA[offset : offset + count]


@pytest.mark.parametrize("mask", [0o777, None], ids=["only bits", "no mode"])
def test_a_server_that_sends_no_file_type(env, server, tmp_path, mask):
    server.alter = lambda found, is_open: setattr(found, "st_mode", mask and found.st_mode & mask)
    env.recursively_create_dir("sftp:///d/empty")
    env.copy_file("sftp:///f", "sftp:///d/g")
    env.copy_tree("sftp:///d", tmp_path / "copy")
    assert (tmp_path / "copy/g").read_bytes() == DATA and (tmp_path / "copy/empty").is_dir()
    assert (tmp_path / "copy/g").stat().st_mode & 0o600 == 0o600
    (server.folder / "d/link").symlink_to("..")
    assert next(env.walk("sftp:///d")) == ("sftp:///d", ["empty", "link"], ["g"])
    with pytest.raises(IsADirectoryError):
        env.read_file("sftp:///d")
    env.delete_recursively("sftp:///d")
    assert os.listdir(server.folder) == ["f"]


def test_a_mirror_keeps_times(env, server, tmp_path):
    (tmp_path / "src").mkdir()
    (tmp_path / "src/g").write_bytes(b"data")
    os.utime(tmp_path / "src/g", (1_000_000, 1_000_000))
    assert env.mirror_tree(tmp_path / "src", "sftp:///d").copied
    assert (server.folder / "d/g").stat().st_mtime == 1_000_000
    assert not env.mirror_tree(tmp_path / "src", "sftp:///d").copied


def test_a_real_folder_called_tilde_is_not_the_home_folder(env, server):
    (server.folder / "~").mkdir()
    env.write_file("sftp:///~/g", b"")
    assert [info.path for info in env.list_files("sftp:///")] == ["sftp:///f", "sftp:///~/g"]


@pytest.fixture(scope="module")
def limited_openssh(tmp_path_factory):
    command = "ForceCommand internal-sftp -P posix-rename,fstat,fsync,setstat"
    with openssh(tmp_path_factory.mktemp("sshd"), command) as server:
        yield Env(storage_options={"sftp": server.options})


def test_without_posix_rename(limited_openssh, tmp_path):
    env, url = limited_openssh, f"sftp://{tmp_path}"
    env.write_file(f"{url}/a", b"data", atomic=True)
    env.copy_file(f"{url}/a", f"{url}/b")
    env.rename_file(f"{url}/b", f"{url}/c")
    with pytest.raises(errors.UnimplementedError, match="posix-rename"):
        env.write_file(f"{url}/a", b"new", atomic=True)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == dict.fromkeys(
        "ac", "data"
    )


def test_without_fstat(limited_openssh, tmp_path):
    env, url = limited_openssh, f"sftp://{tmp_path}"
    env.write_file(f"{url}/f", DATA)
    with env.open(f"{url}/f", "ab") as file:
        assert file.tell() == len(DATA)
        file.write(b"more")
    with env.open(f"{url}/f", "rb") as file:
        assert file.read() == env.read_file(f"{url}/f") == DATA + b"more"
    with pytest.raises(IsADirectoryError):
        env.read_file(url)


def test_openssh_serves_a_file_of_proc_whole(limited_openssh):
    with open("/proc/version", "rb") as file:
        assert limited_openssh.read_file("sftp:///proc/version") == file.read()
