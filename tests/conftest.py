import functools
import gc
import os
import re
import shutil

import pytest

from tests.support import azurite, minio, places, servers

os.environ.update(servers.OFFLINE_SWITCHES)


_HEAVY_SERVERS = re.compile("seaweed|minio|azur(e|ite)|openssh", re.IGNORECASE)


# The fake has buckets and SFTP servers of its own, whose names are no sign of a client.
_CLIENTS = re.compile(
    r"moto|gcs|_endpoint|_server|test_(s3|sftp|http)|(?<!fake)[-\[](s3|sftp)[-\]]"
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark each test by the servers that it names, itself or in a parameter or a fixture."""
    for item in items:
        words = " ".join([item.nodeid, *item.fixturenames])
        if _HEAVY_SERVERS.search(words):
            item.add_marker("slow")
        if _HEAVY_SERVERS.search(words) or _CLIENTS.search(words):
            item.add_marker("client")


@pytest.fixture(scope="session", autouse=True)
def service_models_read_once():
    """Each Env has a botocore session of its own, which would parse the same large files again."""
    try:
        from botocore.loaders import JSONFileLoader
    except ImportError:
        yield
        return
    load = functools.cache(JSONFileLoader().load_file)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(JSONFileLoader, "load_file", lambda self, path: load(path))
        yield


@pytest.fixture
def no_collector_pauses():
    """A full collection here can take seconds, which a short deadline takes for a silent server."""
    gc.disable()
    yield
    gc.enable()


@pytest.fixture(scope="session")
def moto_endpoint():
    with servers.moto() as endpoint:
        yield endpoint


@pytest.fixture(scope="session")
def seaweed_endpoint():
    if not shutil.which("weed"):
        pytest.skip("SeaweedFS (weed) is not on PATH")
    with servers.seaweedfs() as endpoint:
        yield endpoint


def _minio(*, tls):
    if not minio.is_installed():
        pytest.skip("MinIO (minio and mc) is not on PATH")
    with minio.minio(tls=tls) as server:
        yield server


@pytest.fixture(scope="session")
def plain_minio():
    yield from _minio(tls=False)


@pytest.fixture(scope="session")
def tls_minio():
    yield from _minio(tls=True)


@pytest.fixture(scope="session")
def minio_endpoint(plain_minio):
    return plain_minio.endpoint


@pytest.fixture(params=["moto", "seaweed"])
def s3_endpoint(request):
    return request.getfixturevalue(f"{request.param}_endpoint")


@pytest.fixture(scope="session")
def gcs_endpoint():
    with servers.gcs_emulator() as endpoint, pytest.MonkeyPatch.context() as patch:
        patch.setenv("STORAGE_EMULATOR_HOST", endpoint)
        yield endpoint


@pytest.fixture(scope="session")
def sftp_server(tmp_path_factory):
    """The client's options, and the folder that is served."""
    folder = tmp_path_factory.mktemp("sftp")
    with servers.sftp(folder) as options:
        yield options, folder / "files"


@pytest.fixture(scope="session", params=[True, False], ids=["ranges", "no-ranges"])
def http_server(request, tmp_path_factory):
    """The server's address, and the folder that is served."""
    folder = tmp_path_factory.mktemp("http")
    with servers.http(folder, ranges=request.param) as address:
        yield address, folder


@pytest.fixture(scope="session")
def azurite_endpoint():
    with azurite.azurite() as endpoint:
        yield endpoint


@pytest.fixture
def place(request):
    """An Env and a new directory in it, of the kind that `places.on` names."""
    return places.new_place(request, request.param)
