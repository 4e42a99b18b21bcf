"""The contract on a real OpenSSH server, and what calls cost there."""

import logging
import os
import re

import fsspec
import pytest

from tests.support.openssh import openssh
from tests.support.servers import unique_name
from tfenv import Env, errors
from tfenv.testing import FileSystemContract


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with openssh(tmp_path_factory.mktemp("sshd")) as server:
        yield server


@pytest.fixture(scope="module")
def backend(server):
    return Env(storage_options={"sftp": server.options}).get_file_system("sftp")


@pytest.fixture
def sftp(backend, tmp_path):
    """A connected Env, and the URL of `tmp_path`."""
    env, url = Env(), f"sftp://127.0.0.1{tmp_path}"
    env.register_file_system("sftp", backend)
    env.stat(url)
    return env, url


@pytest.fixture
def requests(caplog):
    """A function that gives the operations that were logged: one for each round trip."""
    caplog.set_level(logging.DEBUG, "tfenv")
    return lambda: [each.getMessage().split()[0] for each in caplog.records if each.name == "tfenv"]


class TestOpenSsh(FileSystemContract):
    @pytest.fixture
    def location(self, sftp):
        return sftp


def test_there_are_no_versions(sftp, tmp_path):
    env, url = sftp
    env.write_file(f"{url}/f", b"old", content_type="text/plain", metadata={"a": "b"})
    info = env.file_info(f"{url}/f")
    assert (info.length, info.version, info.content_type, info.metadata) == (3, None, None, {})
    for name in ("f", "absent"):
        with pytest.raises(errors.UnimplementedError, match="if_version"):
            env.write_file(f"{url}/{name}", b"new", if_version="1")
    assert (os.listdir(tmp_path), (tmp_path / "f").read_bytes()) == (["f"], b"old")


def test_list_files_agrees_with_a_stat_of_each_file(sftp, tmp_path):
    env, url = sftp
    for name in ("b/deep/f", "a/f", "a/g", "top"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
    (tmp_path / "empty").mkdir()
    for link, target in [("to-file", "a/f"), ("to-dir", "a"), ("broken", "no"), ("loop", "loop")]:
        (tmp_path / link).symlink_to(target)
    names = ["to-file", "top", "a/f", "a/g", "b/deep/f"]
    assert list(env.list_files(url)) == [env.file_info(f"{url}/{name}") for name in names]
    with pytest.raises(errors.NotFoundError):
        list(env.list_files(f"{url}/absent"))
    with pytest.raises(NotADirectoryError):
        list(env.list_files(f"{url}/top"))


def test_list_files_passes_over_a_directory_that_goes(sftp, tmp_path):
    env, url = sftp
    for name in ("gone", "kept"):
        (tmp_path / name).mkdir()
    for name in ("first", "kept/f"):
        (tmp_path / name).touch()
    files = env.list_files(url)
    assert next(files).path == f"{url}/first"
    (tmp_path / "gone").rmdir()
    assert [info.path for info in files] == [f"{url}/kept/f"]


def test_trees_cost_no_stat_for_each_file(sftp, tmp_path, requests):
    env, url = sftp
    (tmp_path / "d").mkdir()
    for number in range(50):
        (tmp_path / "d" / str(number)).touch()
    assert len(list(env.list_files(f"{url}/d"))) == 50
    assert requests() == ["READDIR"]
    env.delete_recursively(f"{url}/d")
    assert (os.listdir(tmp_path), requests().count("REMOVE")) == ([], 50)
    assert len(requests()) <= 1 + 50 + 5


@pytest.mark.parametrize("mode", ["r", "rb"])
def test_reading_lines_takes_few_round_trips(sftp, tmp_path, requests, mode):
    env, url = sftp
    (tmp_path / "f").write_text(("x" * 63 + "\n") * (1 << 14))
    with env.open(f"{url}/f", mode) as file:
        assert sum(map(len, file)) == 1 << 20
    assert requests().count("READ") <= 3
    assert len(requests()) <= 8


def test_requests_are_logged_without_the_password(sftp_server, caplog):
    options, name = sftp_server[0], unique_name()
    env = Env(storage_options={"sftp": {**options, "password": None}})
    url = f"sftp://test:s3cret%2Fword@127.0.0.1/{name}"
    with caplog.at_level(logging.DEBUG, "tfenv"):
        env.write_file(url, bytes(100_000))
        env.read_file(url)
        assert not env.file_exists(url + "x")
    lines = [re.sub(r"[\d.]+ ms", "T", r.getMessage()) for r in caplog.records if r.name == "tfenv"]
    shown = f"sftp://***@127.0.0.1/{name}"
    assert lines[:4] == [
        f"CONNECT '{shown}': 0 bytes, T",
        f"OPEN '{shown}': 0 bytes, T",
        f"WRITE '{shown}': 100000 bytes, T",
        f"CLOSE '{shown}': 0 bytes, T",
    ]
    assert f"READ '{shown}': 100000 bytes, T" in lines
    assert f"STAT '{shown}x': 0 bytes, T, NotFoundError" in lines
    assert "s3cret" not in caplog.text


def test_options_of_fsspec(server, tmp_path, caplog):
    def exists(**more):
        env = Env(storage_options={"sftp": {**server.options, **more}})
        return env.file_exists(f"sftp://{tmp_path}")

    assert exists(use_listings_cache=False, skip_instance_cache=True, temppath="/var/tmp")
    assert "temppath" in caplog.text
    with pytest.raises(errors.InvalidArgumentError, match="pasword"):
        exists(pasword="typo")


def test_registered_filesystem_of_any_fsspec(server, tmp_path):
    options = {key: value for key, value in server.options.items() if key != "known_hosts"}
    env = Env()
    env.register_file_system("box", fsspec.filesystem("sftp", **options, skip_instance_cache=True))
    env.write_file(f"box://{tmp_path}/f", b"data", atomic=True)
    assert (tmp_path / "f").read_bytes() == b"data"
