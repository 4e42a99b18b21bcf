"""A new copy gets its source's permissions, on every backend whose files have them."""

import os

import fsspec
import pytest

from tests.support.servers import unique_name
from tests.support.wrappers import HandWritten, watching, wrap
from tfenv import Env
from tfenv.testing import FakeEnv


def create(fs, path, permissions):
    fs.open_write(path, "x", permissions=permissions).close()


@pytest.mark.parametrize("wrappers", [[], [HandWritten], [watching]])
@pytest.mark.parametrize("target", ["file", "sftp"])
@pytest.mark.parametrize("source", ["file", "sftp"])
@pytest.mark.parametrize("kind", ["real", "fake"])
def test_copies(sftp_server, tmp_path, kind, source, target, wrappers):
    env = Env(storage_options={"sftp": sftp_server[0]}) if kind == "real" else FakeEnv()
    tops = {"file": str(tmp_path), "sftp": f"sftp://127.0.0.1/{unique_name()}"}
    for scheme, top in tops.items():
        env.recursively_create_dir(top)
        wrap(env, scheme, *wrappers)
    reading, writing = env.get_file_system(source), env.get_file_system(target)
    create(writing, f"{tops[target]}/old", 0o640)
    for bits, expected in [(0o600, 0o600), (0o4755, 0o755)]:
        create(reading, f"{tops[source]}/{bits}", bits)
        for name in (f"new-{bits}", "old"):
            env.copy_file(f"{tops[source]}/{bits}", f"{tops[target]}/{name}")
        assert writing.permissions(f"{tops[target]}/new-{bits}") == expected
        assert writing.permissions(f"{tops[target]}/old") == 0o640


def test_another_fsspec_filesystem(tmp_path):
    env = Env()
    env.register_file_system("data", fsspec.filesystem("file"))
    (tmp_path / "secret").touch(0o600)
    env.copy_file(f"data://{tmp_path}/secret", f"data://{tmp_path}/copy")
    assert (tmp_path / "copy").stat().st_mode & 0o777 == 0o600


def test_a_device_can_still_be_copied_to_another_backend(sftp_server):
    env, url = Env(storage_options={"sftp": sftp_server[0]}), f"sftp:///{unique_name()}"
    env.copy_file(os.devnull, url)
    assert env.read_file(url) == b""
