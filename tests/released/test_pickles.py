"""What each release pickled must open, and work, in this one."""

import asyncio
import errno
import io
import pickle
from pathlib import Path

import pytest

from tests.released.pin import PORT
from tests.support.proxy import Proxy
from tests.support.servers import unique_name
from tests.support.wrappers import Unchanged
from tfenv import Env, ThreadOptions, errors
from tfenv.cache import ExpiringLRUCache
from tfenv.fs import Capabilities, DirEntry, FileInfo, FileStatistics, FsInfo, WriteOptions
from tfenv.testing import DeadlockError, Exploration, ScheduleFailure

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/surface.txt"))
ENVS = ["options", "backends", "caching_over_retrying", "retrying_over_caching"]

# The pickled wrappers have a deadline of 2 s.
pytestmark = pytest.mark.usefixtures("no_collector_pauses")


@pytest.fixture(params=RELEASES, ids=lambda release: release.name)
def load(request):
    def load(name, port=PORT):
        data = (request.param / f"{name}.pickle").read_bytes()
        # The port is there as text and as a number, and each must keep its length.
        data = data.replace(b":%d" % PORT, b":%05d" % port)
        data = data.replace(*(pickle.BININT2 + each.to_bytes(2, "little") for each in (PORT, port)))
        # What was migrated must also survive being stored again.
        return pickle.loads(pickle.dumps(pickle.loads(data)))

    return load


def port_of(address):
    return int(address.rpartition(":")[2])


def check_files(env, parent):
    folder = f"{parent}/{unique_name()}"
    env.create_dir(folder)
    env.write_file(f"{folder}/a", b"some data", atomic=True)
    env.copy_file(f"{folder}/a", f"{folder}/b")
    env.rename_file(f"{folder}/b", f"{folder}/c")
    assert env.get_children(folder) == ["a", "c"]
    with env.new_random_access_file(f"{folder}/c") as file:
        assert file.read(5, 9) == b"data"
    env.delete_recursively(folder)
    assert not env.file_exists(folder)


@pytest.mark.parametrize("name", ENVS)
class TestEnv:
    def test_local_and_memory(self, load, name, tmp_path):
        env = load(name)
        check_files(env, tmp_path)
        check_files(env, "memory:/")
        assert env.fs_type(tmp_path) == Env().fs_type(tmp_path)
        assert env.mounts() == Env().mounts()
        assert env.local_temp_directories() == Env().local_temp_directories()

    @pytest.mark.slow
    def test_s3(self, load, name, moto_endpoint):
        with Proxy(moto_endpoint) as proxy:
            env = load(name, proxy.server_port)
            check_files(env, "s3://bucket")
            proxy.on("PUT", 503)
            env.write_file(f"s3://bucket/{unique_name()}", b"data")
            assert proxy.fired == 1

    def test_gcs(self, load, name, gcs_endpoint):
        check_files(load(name, port_of(gcs_endpoint)), "gs://bucket")

    def test_sftp(self, load, name, sftp_server):
        check_files(load(name, sftp_server[0]["port"]), "sftp://")

    def test_http(self, load, name, http_server):
        address, folder = http_server
        (folder / name).write_bytes(b"some data")
        assert load(name).read_file(f"{address}/{name}") == b"some data"


def test_thread_options(load):
    assert load("options").thread_options == ThreadOptions(stack_size=1 << 20, daemon=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["caching_over_retrying", "retrying_over_caching"])
def test_wrappers_keep_their_settings(load, name, tmp_path, moto_endpoint):
    with Proxy(moto_endpoint) as proxy:
        env = load(name, proxy.server_port)
        (tmp_path / "f").write_bytes(b"old")
        assert env.read_file(tmp_path / "f") == b"old"
        (tmp_path / "f").write_bytes(b"new")
        assert env.read_file(tmp_path / "f") == b"old"
        # The deadline of 2 s has room for these few attempts. The storage option's has more.
        proxy.on("GET", 503, times=9)
        with pytest.raises(errors.UnavailableError, match=r"attempts: \d\)"):
            env.get_children("s3://bucket")


@pytest.mark.slow
def test_registered_filesystems(load, moto_endpoint):
    env = load("registered", port_of(moto_endpoint))
    for parent in ("data:/", "scratch:/", "minio://bucket"):
        check_files(env, parent)
    assert env.fs_type("minio://bucket") == "minio"


def test_cache(load):
    cache = load("cache")
    for key in "abc":
        cache.insert(key, "1234")
    assert sorted(cache.keys()) == ["b", "c"]
    cache.insert("d", "1234567")
    assert list(cache.keys()) == ["d"]
    cache.insert("e", "1")
    cache.insert("f", "1")
    assert sorted(cache.keys()) == ["e", "f"]


def test_names_in_a_cloudpickled_function():
    # cloudpickle stores a `@cached` wrapper as bytecode, for one Python, and that uses these names.
    uncounted = pickle.loads(b"ctfenv.cache._core\nUncounted\n.")
    bind = pickle.loads(b"ctfenv.cache._decorator\n_bind\n.")
    assert pickle.loads(b"ctfenv.cache._cache\nUncounted\n.") is uncounted
    assert pickle.loads(b"ctfenv.cache._cache\n_length\n.")("abc") == 3
    cache = ExpiringLRUCache(5)
    assert cache.lookup("key", uncounted) is uncounted
    assert cache._compute_once("key", bind(abs, (-1,), {})) == 1
    assert asyncio.run(cache._await_once("other", bind(asyncio.sleep, (0, 2), {}))) == 2
    assert cache.stats().misses == 2


def test_errors(load):
    loaded = load("errors")
    for name in set(errors.__all__) - {"Code"}:
        error = loaded[name]
        assert type(error) is getattr(errors, name)
        assert (str(error), error.filename) == ("the reason: '/d/f'", "/d/f")
    for name, builtin in [
        ("directory", IsADirectoryError),
        ("not a directory", NotADirectoryError),
        ("closed", ValueError),
        ("shut down", RuntimeError),
    ]:
        assert isinstance(loaded[name], errors.FailedPreconditionError)
        assert isinstance(loaded[name], builtin)
    left = loaded["incomplete"]
    assert (left.errno, left.undeleted_files, left.undeleted_dirs) == (errno.EPERM, 3, 2)
    assert type(loaded["deadlock"]) is DeadlockError
    assert (type(loaded["schedule"]), loaded["schedule"].token) == (ScheduleFailure, "a token")


def test_results(load):
    statistics, entry, info, stats, code = load("results")
    assert (type(statistics), statistics) == (FileStatistics, (3, 10**18, False))
    assert (type(entry), entry) == (DirEntry, ("name", True, True))
    assert info == FsInfo(
        type="nfs", mount_point="/data", options=("rw",), is_network=True, free_bytes=7
    )
    assert (stats.hits, stats.misses, stats.entries) == (1, 0, 1)
    assert code is errors.Code.NOT_FOUND


@pytest.mark.parametrize("release", RELEASES[1:], ids=lambda release: release.name)
def test_results_since_1_1(release):
    info, exploration = pickle.loads((release / "results_since_1_1.pickle").read_bytes())
    assert info == FileInfo("s3://b/k", 3, 10**18, False, "v1", "text/plain", {"step": "7"})
    assert exploration == Exploration(12, exhaustive=True)


@pytest.mark.parametrize("release", RELEASES[2:], ids=lambda release: release.name)
@pytest.mark.slow
def test_what_came_with_2_0(release, moto_endpoint):
    data = (release / "since_2_0.pickle").read_bytes()
    data = data.replace(b":%d" % PORT, b":%05d" % port_of(moto_endpoint))
    env, info, mirrored, options, able = pickle.loads(data)
    assert env.signed_url("s3://bucket/k").startswith(f"{moto_endpoint}/bucket/k?")
    assert info.headers == {"Cache-Control": "no-cache"}
    assert (mirrored.copied, mirrored.deleted) == (["new"], ["old"])
    assert options == WriteOptions(content_type="text/plain", if_version="v1")
    assert able == Capabilities(stages_writes=True)


@pytest.fixture(params=RELEASES[1:], ids=lambda release: release.name)
def since_1_1(request):
    return pickle.loads((request.param / "since_1_1.pickle").read_bytes())


def test_a_view_a_backend_and_a_cache_of_1_1(since_1_1):
    since_1_1["view"].pipe_file(name := f"/{unique_name()}", b"data")
    assert Env().read_file(f"memory:/{name}") == b"data"
    assert since_1_1["backend"].capabilities.is_store
    assert since_1_1["cache"].lookup_or_compute("key", str.upper) == "KEY"


@pytest.mark.parametrize("release", RELEASES[1:], ids=lambda release: release.name)
def test_azure_and_a_users_wrapper_of_1_1(release, azurite_endpoint):
    data = (release / "since_1_1.pickle").read_bytes()
    env = pickle.loads(data.replace(b":%d" % PORT, b":%05d" % port_of(azurite_endpoint)))["azure"]
    assert type(env.get_file_system("abfs")) is Unchanged
    check_files(env, "az://bucket")


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        (b"tfenv.fs._objects.files\nCreatedMeanwhileError", errors.AbortedError),
        (b"tfenv.fs._files.streams\n_ModeTypeError", errors.InvalidArgumentError),
    ],
)
def test_errors_whose_classes_have_gone(name, kind):
    error = pickle.loads(b"c" + name + b"\n(Vthe reason\ntR.")
    assert (type(error), str(error)) == (kind, "the reason")


def test_new_pickles_name_only_public_classes():
    everything = [
        pickle.loads(path.read_bytes()) for path in sorted(RELEASES[-1].glob("*.pickle"))
    ] + [ExpiringLRUCache(5, max_size=9)]
    named = set()

    class Noting(pickle.Unpickler):
        def find_class(self, module, name):
            named.add(f"{module}.{name}")
            return super().find_class(module, name)

    Noting(io.BytesIO(pickle.dumps(everything))).load()
    ours = {name for name in named if name.startswith("tfenv")}
    assert {"tfenv.Env", "tfenv.fs.RetryingFileSystem"} <= ours
    assert [name for name in ours if "._" in name] == []
