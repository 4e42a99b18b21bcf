"""The one contract suite, on every backend."""

import fsspec
import pytest
from fsspec.implementations.dirfs import DirFileSystem

from tests.support.gcs import Front
from tests.support.servers import gcs_options, s3_options, unique_name
from tests.support.wrappers import HandWritten, Optionless, Unchanged, watching, wrap
from tfenv import Env
from tfenv.fs import CachingFileSystem, FileSystem, FsInfo, RetryingFileSystem
from tfenv.testing import FakeEnv, FileSystemContract


def new_directory(env, parent):
    root = f"{parent}/{unique_name()}"
    env.create_dir(root)
    return env, root


class TestLocal(FileSystemContract):
    @pytest.fixture
    def location(self, tmp_path):
        return Env(), str(tmp_path)


class TestMemory(FileSystemContract):
    @pytest.fixture
    def location(self):
        env, root = new_directory(Env(), "memory:/")
        yield env, root
        env.delete_recursively(root)


class TestFake(FileSystemContract):
    @pytest.fixture(params=["/tmp", "s3://bucket", "gs://bucket", "az://bucket", "sftp://host"])
    def location(self, request):
        return new_directory(FakeEnv(), request.param)


@pytest.mark.slow
class TestS3(FileSystemContract):
    @pytest.fixture(scope="class", params=["moto", "seaweed"])
    @staticmethod
    def s3_env(request):
        endpoint = request.getfixturevalue(f"{request.param}_endpoint")
        # SeaweedFS may keep the last of eight racing writers waiting for over half a minute.
        return Env(storage_options={"s3": s3_options(endpoint, deadline=600)})

    @pytest.fixture
    def location(self, s3_env):
        env, root = new_directory(s3_env, "s3://bucket")
        yield env, root
        env.delete_recursively(root)


@pytest.mark.slow
class TestGcs(FileSystemContract):
    """The emulator ignores generations, so a front that we wrote enforces them."""

    @pytest.fixture
    def location(self, gcs_endpoint):
        with Front(gcs_endpoint) as front:
            env = Env(storage_options={"gs": gcs_options(front.endpoint)})
            env, root = new_directory(env, "gs://bucket")
            yield env, root
            env.delete_recursively(root)


@pytest.mark.slow
class TestSftpOnParamiko(FileSystemContract):
    @pytest.fixture(scope="class")
    @staticmethod
    def backend(tmp_path_factory):
        from tests.support.paramiko_server import ParamikoServer  # One check has no clients.

        with ParamikoServer(tmp_path_factory.mktemp("paramiko")) as server:
            yield Env(storage_options={"sftp": server.options}).get_file_system("sftp")

    @pytest.fixture
    def location(self, backend):
        (env := Env()).register_file_system("sftp", backend)
        return new_directory(env, "sftp://127.0.0.1")


class TestSftp(FileSystemContract):
    @pytest.fixture
    def location(self, sftp_server):
        return new_directory(Env(storage_options={"sftp": sftp_server[0]}), "sftp://127.0.0.1")


class TestHttp(FileSystemContract):
    @pytest.fixture
    def folder(self, http_server):
        folder = http_server[1] / unique_name()
        folder.mkdir()
        return folder

    @pytest.fixture
    def location(self, http_server, folder):
        return Env(), f"{http_server[0]}/{folder.name}"

    @pytest.fixture
    def put(self, folder):
        def place(name, data):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(data)

        return place


@pytest.mark.slow
class TestOtherFsspec(FileSystemContract):
    @pytest.fixture(params=["file", "memory"])
    def location(self, request, tmp_path):
        options = {"global_store": False} if request.param == "memory" else {}
        inner = fsspec.filesystem(request.param, skip_instance_cache=True, **options)
        env = Env()
        env.register_file_system("data", DirFileSystem(str(tmp_path), inner))
        return new_directory(env, "data:/")


@pytest.mark.slow
class TestWrappers(FileSystemContract):
    @pytest.fixture(params=["file", "memory"])
    def location(self, request, tmp_path):
        env = Env()
        cached = CachingFileSystem(env.get_file_system(request.param), block_size=30_000)
        env.register_file_system(request.param, RetryingFileSystem(cached))
        env, root = new_directory(env, tmp_path if request.param == "file" else "memory:/")
        yield env, root
        env.delete_recursively(root)


@pytest.mark.parametrize("wrapper", [HandWritten, watching, Optionless])
@pytest.mark.slow
class TestUsersWrappers(FileSystemContract):
    """A wrapper meets only the interface, so the fake of each kind of backend is enough."""

    @pytest.fixture(params=[("file", "/tmp"), ("s3", "s3://bucket")], ids=["file", "s3"])
    def location(self, request, wrapper):
        env, (scheme, parent) = FakeEnv(), request.param
        wrap(env, scheme, wrapper)
        return new_directory(env, parent)


class TestForwardingThatOverridesNothing(FileSystemContract):
    @pytest.fixture(params=[("file", "/tmp"), ("s3", "s3://bucket")], ids=["file", "s3"])
    def location(self, request):
        env, (scheme, parent) = FakeEnv(), request.param
        wrap(env, scheme, Unchanged)
        return new_directory(env, parent)


class PrimitivesOnly(FileSystem):
    """A user's backend: it has the abstract methods, and leaves the rest to their defaults."""

    def __init__(self, folder):
        self.disk = Env().get_file_system("file")
        self.place = lambda url: f"{folder}/{url.removeprefix('mine://')}"

    def open_read(self, path):
        return self.disk.open_read(self.place(path))

    def open_write(self, path, mode, *, permissions=None):
        return self.disk.open_write(self.place(path), mode, permissions=permissions)

    def stat(self, path):
        return self.disk.stat(self.place(path))

    def list_dir(self, path):
        return self.disk.list_dir(self.place(path))

    def create_dir(self, path):
        self.disk.create_dir(self.place(path))

    def delete_dir(self, path):
        self.disk.delete_dir(self.place(path))

    def delete_file(self, path):
        self.disk.delete_file(self.place(path))

    def rename_file(self, src, dst, *, overwrite):
        self.disk.rename_file(self.place(src), self.place(dst), overwrite=overwrite)

    def sync_dir(self, path):
        self.disk.sync_dir(self.place(path))

    def describe(self, path):
        return FsInfo(type="mine", atomic_rename=True, exclusive_create=True)


class TestPrimitivesOnly(FileSystemContract):
    @pytest.fixture
    def location(self, tmp_path):
        env = Env()
        env.register_file_system("mine", PrimitivesOnly(tmp_path))
        return new_directory(env, "mine:/")
