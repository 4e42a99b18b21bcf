"""Libraries that need a name on the real disk, through `Env.local_path`."""

import contextlib
import errno
import os
import sqlite3

import numpy as np
import pytest
import safetensors.numpy

from tests.support.proxy import Proxy
from tests.support.servers import s3_options, unique_name
from tfenv import Env
from tfenv.testing import FakeEnv

NUMBERS = list(range(5000))


class Hdf5:
    suffix = ".h5"

    def __init__(self):
        self.h5py = pytest.importorskip("h5py")

    def save(self, name):
        with self.h5py.File(name, "x") as file:  # This mode refuses a file that exists.
            file["x"] = NUMBERS

    def edit(self, name):
        with self.h5py.File(name, "r+") as file:
            file["x"][0] = 7

    def load(self, name):
        with self.h5py.File(name, "r") as file:
            return file["x"][:].tolist()


class Safetensors:
    suffix = ".safetensors"

    def save(self, name):
        safetensors.numpy.save_file({"x": np.array(NUMBERS)}, name)

    def edit(self, name):
        safetensors.numpy.save_file({"x": np.array([7, *self.load(name)[1:]])}, name)

    def load(self, name):
        with safetensors.safe_open(name, "numpy") as file:
            return file.get_tensor("x").tolist()


class MappedNumpy:
    suffix = ".npy"

    def save(self, name):
        np.save(name, NUMBERS)  # It would add the suffix to a name that lacked it.

    def edit(self, name):
        np.load(name, mmap_mode="r+")[0] = 7

    def load(self, name):
        return np.load(name, mmap_mode="r").tolist()


class Sqlite:
    suffix = ".db"

    def save(self, name):
        with contextlib.closing(sqlite3.connect(name)) as db, db:
            db.execute("pragma journal_mode = wal")
            db.execute("create table t (x)")
            db.executemany("insert into t values (?)", zip(NUMBERS))

    def edit(self, name):
        with contextlib.closing(sqlite3.connect(name)) as db, db:
            db.execute("update t set x = 7 where x = 0")

    def load(self, name):
        with contextlib.closing(sqlite3.connect(name)) as db:
            return [x for (x,) in db.execute("select x from t order by rowid")]


@pytest.fixture(params=[Hdf5, Safetensors, MappedNumpy, Sqlite])
def library(request):
    return request.param()


@pytest.fixture(params=["local", "s3", "fake", "fake-s3"])
def location(request, tmp_path):
    if request.param == "s3":
        options = s3_options(request.getfixturevalue("moto_endpoint"))
        return Env(storage_options={"s3": options}), f"s3://bucket/{unique_name()}"
    if request.param == "local":
        return Env(), str(tmp_path)
    return FakeEnv(), "/tmp" if request.param == "fake" else "s3://bucket"


@pytest.mark.slow
def test_save_edit_and_load(library, location):
    env, root = location
    path = f"{root}/data{library.suffix}"
    env.write_file(path, b"an older file")
    with env.local_path(path, "w") as name:
        library.save(name)
    with env.local_path(path) as name:
        assert library.load(name) == NUMBERS
    with pytest.raises(ZeroDivisionError), env.local_path(path, "r+") as name:
        library.edit(name)
        raise ZeroDivisionError
    with env.local_path(path, "r+") as name:
        assert library.load(name) == NUMBERS
        library.edit(name)
    with env.local_path(path) as name:
        assert library.load(name) == [7, *NUMBERS[1:]]
    assert env.get_children(root) == [f"data{library.suffix}"]


@pytest.mark.parametrize("root", ["/tmp", "s3://bucket"])
def test_a_fault_on_the_fake_is_an_os_error(library, root):
    env, path = FakeEnv(), f"{root}/data{library.suffix}"
    with env.local_path(path, "w") as name:
        library.save(name)
    env.faults.add("write", path, error=errno.ENOSPC, when="partway")
    with pytest.raises(OSError) as caught, env.local_path(path, "r+") as name:
        library.edit(name)
    assert (caught.value.errno, caught.value.filename) == (errno.ENOSPC, path)
    with env.crash().local_path(path) as name:
        assert library.load(name) == NUMBERS
    env.faults.add("read", path)
    with pytest.raises(OSError) as caught, env.local_path(path):
        pytest.fail("The block ran")
    assert caught.value.errno == errno.EIO


def test_a_refusal_by_s3_is_an_os_error(library, moto_endpoint):
    path = f"s3://bucket/{unique_name()}{library.suffix}"
    with Proxy(moto_endpoint) as proxy:
        env = Env(storage_options={"s3": s3_options(proxy.endpoint)})
        with pytest.raises(PermissionError), env.local_path(path, "w") as name:
            library.save(name)
            proxy.on("PUT ", 403)
        assert not env.file_exists(path) and not os.path.exists(name)


def test_on_the_fake_h5py_needs_local_path_and_not_a_temporary_name():
    env, library = FakeEnv(), Hdf5()
    assert not os.path.exists(env.temp_file_name(".h5"))  # It is a name on the fake disk.
    with env.local_path("s3://bucket/a.h5", "w") as name:
        library.save(name)
    with library.h5py.File(env.open("s3://bucket/a.h5", "rb")) as file:
        assert file["x"][:].tolist() == NUMBERS
