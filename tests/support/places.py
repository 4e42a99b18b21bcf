"""An Env and an empty directory on each backend, for tests that run on many."""

import pytest

from tests.support import azurite
from tests.support.gcs import Front
from tests.support.servers import gcs_options, s3_options, unique_name
from tfenv import Env
from tfenv.testing import FakeEnv

FAKE_TOPS = {"fake": "/tmp", "fake-s3": "s3://bucket", "fake-sftp": "sftp://host"}
IN_PLACE = ["local", "fake", "sftp", "fake-sftp"]
STORES = ["fake-s3", "memory", "s3", "gcs", "azure"]
EVERYWHERE = IN_PLACE + STORES


def new_place(request, kind):
    """Return an Env, and a new directory in it. `s3` is moto, which starts sooner than the rest."""
    fixture = request.getfixturevalue
    if kind in FAKE_TOPS:
        env, top = FakeEnv(), FAKE_TOPS[kind]
    elif kind in ("local", "memory"):
        env, top = Env(), fixture("tmp_path") if kind == "local" else "memory:/"
    elif kind == "sftp":
        env, top = Env(storage_options={"sftp": fixture("sftp_server")[0]}), "sftp://127.0.0.1"
    elif kind == "gcs":
        front = Front(fixture("gcs_endpoint")).__enter__()
        request.addfinalizer(lambda: front.__exit__(None, None, None))
        env, top = Env(storage_options={"gs": gcs_options(front.endpoint)}), "gs://bucket"
    elif kind == "azure":
        options = azurite.azure_options(fixture("azurite_endpoint"))
        env, top = Env(storage_options={"az": options}), "az://bucket"
    else:
        endpoint = fixture({"s3": "moto"}.get(kind, kind) + "_endpoint")
        env, top = Env(storage_options={"s3": s3_options(endpoint)}), "s3://bucket"
    root = f"{top}/{unique_name()}"
    env.create_dir(root)
    return env, root


def on(*kinds):
    """Run a test that takes the `place` fixture on each of these kinds of place."""
    return pytest.mark.parametrize("place", kinds, indirect=True)


def tree(env, root):
    """Return every file below `root`, by relative path."""
    return {info.path[len(root) + 1 :]: env.read_file(info.path) for info in env.list_files(root)}


def fill(env, root, files):
    for name, data in files.items():
        env.recursively_create_dir(f"{root}/{name}".rpartition("/")[0])
        env.write_file(f"{root}/{name}", data)
    return root
