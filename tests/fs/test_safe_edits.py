"""Changing a file keeps who may use it and what a rival wrote, and no reader sees a mixture."""

import contextlib
import os
import struct
import threading
from pathlib import Path

import pytest

from tests.support.places import on
from tests.support.wrappers import wrap
from tfenv import Env, errors
from tfenv.fs import CachingFileSystem, FileInfo, ForwardingFileSystem

ACCESS_LIST = "system.posix_acl_access"
# The owner and the user 1234 may read and write, and the group and the others may not.
ENTRIES = [(1, 6, -1), (2, 6, 1234), (4, 0, -1), (16, 6, -1), (32, 0, -1)]


@pytest.mark.parametrize("way", ["atomic", "copy", "tree", "local_path"])
def test_a_replaced_file_keeps_its_access_list(tmp_path, way):
    env, path = Env(), tmp_path / "dst/f"
    for each in path, tmp_path / "src/f":
        each.parent.mkdir()
        each.write_bytes(each.parent.name.encode())
    listed = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *each) for each in ENTRIES)
    try:
        os.setxattr(path, ACCESS_LIST, listed)
        os.setxattr(path, "user.note", b"kept")
    except OSError:
        pytest.skip("this disk has no extended attributes")
    if way == "atomic":
        env.write_file(path, b"src", atomic=True)
    elif way == "copy":
        env.copy_file(tmp_path / "src/f", path)
    elif way == "tree":
        env.copy_tree(tmp_path / "src", tmp_path / "dst")
    else:
        with env.local_path(path, "w") as name:
            Path(name).write_bytes(b"src")
    found = path.read_bytes(), os.getxattr(path, ACCESS_LIST), os.getxattr(path, "user.note")
    assert found == (b"src", listed, b"kept")


@pytest.mark.parametrize("mode", ["r+b", "a+b"])
@pytest.mark.parametrize("has_rival", [False, True])
def test_a_rival_who_writes_just_after_a_sync_is_noticed(fake_env, mode, has_rival):
    class Raced(ForwardingFileSystem):
        def file_info(self, path):
            if has_rival and fake_env.read_file(path).endswith(b"ours"):
                fake_env.put_object(path, b"rival")
            return super().file_info(path)

    fake_env.write_file("s3://bucket/f", b"old")
    wrap(fake_env, "s3", Raced)
    file = fake_env.open("s3://bucket/f", mode)
    file.write(b"ours")
    file.sync()
    file.write(b"more")
    with pytest.raises(errors.AbortedError) if has_rival else contextlib.nullcontext():
        file.close()
    assert fake_env.read_file("s3://bucket/f").endswith(b"rival" if has_rival else b"oursmore")


@on("fake-sftp", "sftp")
def test_a_rival_who_keeps_the_size_and_the_second_is_noticed(place):
    env, path = place[0], f"{place[1]}/f"
    env.write_file(path, b"old")
    with pytest.raises(errors.AbortedError), env.open(path, "r+b", atomic=True) as file:
        file.write(b"our")
        env.write_file(path, b"one")
    with pytest.raises(errors.AbortedError), env.local_path(path, "r+"):
        env.write_file(path, b"two")
    assert env.read_file(path) == b"two" and env.get_children(place[1]) == ["f"]


@on("local", "fake-sftp", "sftp")
@pytest.mark.slow
def test_no_cached_read_mixes_two_versions(place):
    (env, root), mixed, is_over = place, [], threading.Event()
    plain, scheme = Env(), root.partition("://")[0] if "://" in root else "file"
    plain.register_file_system(scheme, env.get_file_system(scheme))
    plain.write_file(path := f"{root}/f", bytes(400))
    wrap(
        env,
        scheme,
        lambda fs: CachingFileSystem(fs, block_size=100, max_bytes=250, clock=env.clock),
    )

    def read():
        while not is_over.is_set():
            if len(set(data := env.read_file(path))) > 1:
                mixed.append(data)

    readers = [env.start_thread(read) for _ in range(4)]
    for number in range(30 if "127" in root else 200):
        plain.write_file(path, bytes([number]) * 400, atomic=True)
    is_over.set()
    for reader in readers:
        reader.join()
    assert mixed == []


@pytest.mark.parametrize("top", ["/tmp", "sftp://host"])
def test_a_file_that_is_replaced_as_the_cache_opens_it_is_not_mixed(fake_env, top):
    disk, path = fake_env.get_file_system("sftp" if "sftp" in top else "file"), f"{top}/f"
    other = Env()
    other.register_file_system("sftp" if "sftp" in top else "file", disk)
    other.write_file(path, b"aaaa")
    replacements = [b"bbbb", None]

    class Raced(ForwardingFileSystem):
        def open_read(self, path):
            if replacements and (data := replacements.pop()):
                other.write_file(path, data, atomic=True)
            return super().open_read(path)

    wrap(
        fake_env,
        "sftp" if "sftp" in top else "file",
        Raced,
        lambda fs: CachingFileSystem(fs, block_size=2),
    )
    with fake_env.new_random_access_file(path) as file:
        assert file.read(0, 2) == b"aa"
    assert fake_env.read_file(path) == b"bbbb"


def test_the_escapes_of_a_file_url_are_read(tmp_path):
    env, url = Env(), (tmp_path / "a b").as_uri()
    env.write_file(url, b"plain")
    assert os.listdir(tmp_path) == ["a b"] and env.as_fsspec().cat(url) == b"plain"
    (tmp_path / "a%20b").write_bytes(b"literal")
    assert env.read_file(url) == b"literal"
    with pytest.raises(errors.InvalidArgumentError, match="%2F"):
        env.write_file(f"{tmp_path.as_uri()}/a%2Fb", b"")


def test_a_repr_shows_no_password(fake_env):
    url = "sftp://me:hunter2@host/f"
    fake_env.write_file(url, b"")
    with fake_env.as_fsspec("sftp").open(url) as file:
        shown = [repr(file), str(file), repr(fake_env.file_info(url))]
    shown.append(repr(FileInfo("https://host/f?sig=hunter2", 0, None, False)))
    assert [each for each in shown if "hunter2" in each or "host/f" not in each] == []
