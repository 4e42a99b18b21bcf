"""A user's suite, on a machine whose environment names a production server.

`test_sealing` runs it in a network namespace, where the clouds' own names lead to loopback too.
"""

import asyncio
import contextlib
import errno
import functools
import itertools
import multiprocessing
import os
import pickle
import sys
import urllib.request
from concurrent.futures import ProcessPoolExecutor

import aiohttp
import boto3
import botocore.endpoint
import fsspec
import pandas
import pyarrow
import pyarrow.dataset
import pyarrow.parquet
import pytest
import requests
import s3fs
from cloudpathlib import CloudPath
from moto import mock_aws
from pyarrow.fs import FileSystem, GcsFileSystem, S3FileSystem, SubTreeFileSystem

from tests.testing.s3.clients import CLIENTS, with_the_aws_command
from tfenv import Env, use_env
from tfenv.testing import FakeEnv, explore, simulate

deltalake, obstore, polars = map(pytest.importorskip, ["deltalake", "obstore", "polars"])
loky = pytest.importorskip("joblib.externals.loky")
assert os.environ["TFENV_TEST_HAS_ONLY_LOOPBACK"]
NUMBERS = itertools.count(1)


class Aimed:
    """Clients that were made with no settings at all, and so aim at the cloud's own hosts."""

    boto3 = boto3.Session().client("s3", "eu-west-1")
    pyarrow = S3FileSystem(region="us-east-1")
    obstore = obstore.store.S3Store("prod", region="us-east-1")
    gcs = sys.modules["obstore"].store.GCSStore("prod", skip_signature=True)
    env = Env(storage_options={"gs": {"token": "anon", "project": "test"}})
    env.get_file_system("gs").store.requests.client.get()


# moto must read S3's model now, since conftest.py later shares it with clients that change it.
with mock_aws():
    boto3.Session().client("s3", "us-east-1").create_bucket(Bucket="first")

PRODUCTION, _serving = FakeEnv(now=1_700_000_000), contextlib.ExitStack()
ADDRESS = _serving.enter_context(PRODUCTION.serve_s3()).endpoint_url
os.environ.update(
    AWS_ENDPOINT_URL=ADDRESS,
    AWS_ALLOW_HTTP="true",
    AWS_ACCESS_KEY_ID="production",
    AWS_SECRET_ACCESS_KEY="production",
    AWS_REGION="us-east-1",
)
# Whatever a library caches is now production's.
for name in ("boto3", "s3fs", "pandas", "polars", "deltalake", "cloudpathlib"):
    CLIENTS[name](0)
REQUESTS = PRODUCTION.faults.add("*", error=None)

OLD_BOTO3, OLD_S3FS, OLD_ENV = boto3.client("s3"), s3fs.S3FileSystem(), Env()
OLD_PATH, OLD_PYARROW = CloudPath("s3://prod/old"), FileSystem.from_uri("s3://prod/a")[0]
OLD_OBSTORE = obstore.store.S3Store("prod")
OLD_TABLE = deltalake.DeltaTable("s3://prod/deltalake")
OLD_ENV.file_exists("s3://prod/a")
OLD_S3FS.ls("prod")
OLD_DATASET = pyarrow.dataset.dataset("s3://prod/pandas/a.parquet")
OLD_SUBTREE, OLD_OPTIONS = SubTreeFileSystem("prod", OLD_PYARROW), {"endpoint_url": ADDRESS}
OLD_FRAGMENT = next(OLD_DATASET.get_fragments())
OLD_QUERY = polars.scan_parquet("s3://prod/polars/a.parquet")
put = obstore.put
ROW = pyarrow.table({"n": [1]})


def state_of_the_process():
    environ = {k: v for k, v in os.environ.items() if k != "PYTEST_CURRENT_TEST"}
    methods = botocore.endpoint.Endpoint.create_request, aiohttp.BaseConnector.connect
    methods += FileSystem.move, put, hasattr(deltalake.DeltaTable, "_table")
    classes = pyarrow.fs.S3FileSystem, S3FileSystem, fsspec.registry.get("az")
    return environ, methods, classes, boto3.DEFAULT_SESSION.get_credentials()


class Watch:
    """A fixture would run inside the seal, so these hooks look before and after all of them."""

    def __init__(self):
        self.pytest_runtest_setup()

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self):
        self.hits, self.before = REQUESTS.hits, state_of_the_process()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_teardown(self, item):
        yield
        assert (REQUESTS.hits > self.hits) == ("production" in item.name)
        assert state_of_the_process() == self.before


WATCH = Watch()  # Its first look is taken here, since even a session's fixture may be fenced.


@pytest.fixture(autouse=True, scope="session")
def production_is_left_alone(pytestconfig):
    pytestconfig.pluginmanager.register(WATCH)


def check(name, env):
    n = next(NUMBERS) % 200 + 1
    assert CLIENTS[name](n) == n
    assert env.get_children("s3://prod") == [name]


each_client = pytest.mark.parametrize("name", CLIENTS)


@each_client
def test_on_the_fake(name, fake_env):
    check(name, fake_env)


@each_client
def test_again_beside_moto(name, fake_env):
    with mock_aws():
        queues = boto3.client("sqs", endpoint_url="https://sqs.us-east-1.amazonaws.com")
        assert queues.create_queue(QueueName="jobs")["QueueUrl"]
        check(name, fake_env)


def test_other_services_stay_where_they_were(monkeypatch):
    with monkeypatch.context() as patch:
        patch.delenv("AWS_ENDPOINT_URL")
        with use_env(FakeEnv()) as env, mock_aws():
            assert boto3.client("sqs").create_queue(QueueName="jobs")["QueueUrl"]
            boto3.client("s3").put_object(Bucket="prod", Key="a")
            assert env.file_exists("s3://prod/a")
    with use_env(FakeEnv()):
        assert boto3.Session().client("sqs").meta.endpoint_url == ADDRESS


@each_client
def test_in_the_simulator(name):
    with simulate(stuck_after=60) as env:
        check(name, env)


@each_client
def test_explored(name):
    assert explore(lambda env: check(name, env), runs=2, stuck_after=60).runs == 2


def test_with_the_simulators_fixture(sim_env):
    check("obstore", sim_env)


def write_by_pyarrow(fs, path="prod/old"):
    with fs.open_output_stream(path) as file:
        file.write(b"new")


OLD_WRITES = {
    "boto3": lambda: OLD_BOTO3.put_object(Bucket="prod", Key="old", Body=b"new"),
    "s3fs": lambda: OLD_S3FS.ls("prod") or OLD_S3FS.pipe("prod/old", b"new"),
    "env": lambda: OLD_ENV.write_file("s3://prod/old", b"new"),
    "cloudpathlib": lambda: OLD_PATH.write_bytes(b"new"),
    "pyarrow": lambda: write_by_pyarrow(OLD_PYARROW),
    "pyarrow's class": lambda: write_by_pyarrow(S3FileSystem()),
    "obstore": lambda: obstore.put(OLD_OBSTORE, "old", b"new"),
    "obstore's function": lambda: put(store=OLD_OBSTORE, path="old", file=b"new"),
    "obstore's bound method": functools.partial(OLD_OBSTORE.put, "old", b"new"),
    "obstore with old options": lambda: obstore.store.S3Store("prod", **OLD_OPTIONS).put(
        "old", b"new"
    ),
    "pyarrow in a closure": functools.partial(write_by_pyarrow, S3FileSystem()),
    "pyarrow's subtree": lambda: write_by_pyarrow(OLD_SUBTREE, "old"),
    "boto3 with no keys": lambda: Aimed.boto3.put_object(Bucket="prod", Key="old", Body=b"new"),
    "pyarrow for AWS": lambda: write_by_pyarrow(Aimed.pyarrow),
    "obstore for AWS": lambda: Aimed.obstore.put("old", b"new"),
}


@pytest.mark.parametrize("name", OLD_WRITES)
def test_an_older_client_reaches_the_fake(name, fake_env):
    OLD_WRITES[name]()
    assert fake_env.read_file("s3://prod/old") == b"new"


@pytest.fixture(scope="session")
def kept():
    return FileSystem.from_uri("s3://prod/a")[0], obstore.store.S3Store("prod", prefix="kept")


def test_a_sessions_clients_reach_the_fake(kept, fake_env):
    fs, store = kept
    pyarrow.parquet.write_table(ROW, "prod/kept/a", filesystem=fs)
    pyarrow.dataset.write_dataset(ROW, "prod/kept/b", format="parquet", filesystem=fs)
    store.copy("a", "c")
    assert fake_env.get_children("s3://prod/kept") == ["a", "b", "c"]
    assert pyarrow.parquet.read_table("prod/kept", filesystem=fs).num_rows == 3
    assert pyarrow.dataset.dataset(["prod/kept/c"], filesystem=fs).to_table() == ROW
    assert os.environ["AWS_ENDPOINT_URL"].removeprefix("http://").encode() in pickle.dumps(fs)


def test_older_clients_reach_production_again_after_a_block():
    with use_env(FakeEnv()):
        assert not OLD_PYARROW.get_file_info("prod/boto3/b").is_file
    assert OLD_PYARROW.get_file_info("prod/boto3/b").is_file
    assert OLD_OBSTORE.head("boto3/b")["size"] == 1
    assert OLD_TABLE.to_pyarrow_table().num_rows == 2


def test_older_queries_that_need_no_real_store_go_on(tmp_path):
    pyarrow.parquet.write_table(ROW, tmp_path / "a")
    (other := FakeEnv()).write_file("s3://prod/a", b"n\n1\n")
    with other.serve_s3() as server:
        queries = [
            polars.scan_parquet(tmp_path / "a"),
            polars.scan_csv("s3://prod/a", storage_options={"endpoint": server.endpoint_url}),
            polars.LazyFrame({"n": [1]}).map_batches(lambda frame: frame),
            polars.select(n=polars.int_range(1, 1_000_000)).lazy(),
        ]
        with use_env(FakeEnv()):
            assert [query.collect()[0, 0] for query in queries] == [1] * 4


POOLS = {
    "apply": lambda pool, *task: pool.apply(task[0], task[1:]),
    "map": lambda pool, task, *arguments: pool.starmap(task, [arguments])[0],
    "futures": lambda pool, *task: pool.submit(*task).result(),
    "loky": lambda pool, *task: pool.submit(*task).result(),
}


@pytest.mark.parametrize("name", POOLS)
def test_an_older_pools_worker_leaves_production_for_a_task(name):
    kinds = {"futures": ProcessPoolExecutor, "loky": loky.ProcessPoolExecutor}
    with kinds.get(name, multiprocessing.Pool)(1) as pool:
        run, env = functools.partial(POOLS[name], pool), Env()
        with use_env(env, real_cloud=True):  # An executor forks its worker here.
            assert run(env.file_exists, "s3://prod/boto3/b")
        with use_env(FakeEnv()) as fake:
            run(env.write_file, "s3://prod/by-a-worker", b"new")
            assert fake.read_file("s3://prod/by-a-worker") == b"new"
            assert run(pow, 2, 3) == 8
        assert run(env.file_exists, "s3://prod/boto3/b")
    assert not PRODUCTION.file_exists("s3://prod/by-a-worker")


def refusals(calls):
    found = {}
    for name, call in calls.items():
        with pytest.raises(Exception) as caught:
            call()
        found[name] = f"{caught.value} {caught.value.__cause__}"
    return {name: text for name, text in found.items() if "uses this fixture" not in text}


class TestWiderFixtures:
    """To these, a server on loopback is the suite's own, so AWS's hosts play production."""

    @pytest.fixture(scope="class")
    @classmethod
    def aimed_at_aws(cls):
        calls = {
            "boto3": lambda: boto3.Session().client("s3").put_object(Bucket="prod", Key="a"),
            "s3fs": lambda: s3fs.S3FileSystem(skip_instance_cache=True).pipe("prod/a", b""),
            "pyarrow": lambda: write_by_pyarrow(Aimed.pyarrow),
            "obstore": lambda: Aimed.obstore.put("a", b""),
            "polars": lambda: polars.DataFrame({"n": [1]}).write_parquet("s3://prod/a"),
            "deltalake": lambda: append(1),
        }

        def unrefused():
            with pytest.MonkeyPatch.context() as patch:
                patch.delenv("AWS_ENDPOINT_URL")
                return refusals(calls)

        yield unrefused()
        assert unrefused() == {}

    @pytest.fixture(scope="class")
    @classmethod
    def own_servers(cls):
        with pytest.MonkeyPatch.context() as patch, (own := FakeEnv()).serve_s3() as server:
            patch.setenv("AWS_ENDPOINT_URL", server.endpoint_url)
            boto3.Session().client("s3").put_object(Bucket="own", Key="a")
            obstore.store.S3Store("own").put("b", b"")
            polars.DataFrame({"n": [1]}).write_csv("s3://own/c")
            patch.delenv("AWS_ENDPOINT_URL")
            with mock_aws():
                assert boto3.Session().client("s3").create_bucket(Bucket="mocked")
        return own

    @pytest.fixture(scope="class")
    @classmethod
    def is_fenced(cls):
        return hasattr(deltalake.DeltaTable, "_table")

    def test_they_reach_only_their_own_servers(self, aimed_at_aws, own_servers, fake_env):
        assert aimed_at_aws == {}
        assert own_servers.get_children("s3://own") == ["a", "b", "c"]

    def test_one_that_another_test_needs_is_left_alone(self, is_fenced, fake_env):
        assert not is_fenced

    def test_that_is_not_sealed(self, is_fenced):
        assert not is_fenced


def test_a_table_of_one_fake_is_refused_on_the_next(tmp_path):
    deltalake.write_deltalake(tmp_path, ROW)
    local = deltalake.DeltaTable(tmp_path)
    with use_env(FakeEnv()):
        append(1)
        table = deltalake.DeltaTable("s3://prod/table")
        with use_env(FakeEnv()), pytest.raises(RuntimeError, match="another FakeEnv"):
            table.version()
        assert table.version() == local.version() == 0


@pytest.fixture
def seeded():
    boto3.client("s3").put_object(Bucket="prod", Key="seed", Body=b"n\n1\n")
    yield
    boto3.client("s3").delete_object(Bucket="prod", Key="seed")


@pytest.fixture
def with_productions_settings(monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", ADDRESS)


def test_earlier_fixtures_reach_the_fake(with_productions_settings, seeded, fake_env):
    assert fake_env.file_exists("s3://prod/seed")
    assert polars.scan_csv("s3://prod/seed").collect().item() == 1


@pytest.fixture
def refusal():
    with pytest.raises(Exception) as caught:
        boto3.client("s3").put_object(Bucket="prod", Key="seed")
    return str(caught.value)


def test_a_fixture_that_comes_before_the_simulator_is_refused(refusal, sim_env):
    assert "must take sim_env" in refusal


class TestWithAnUnrelatedFixture:
    @pytest.fixture
    def fake_env(self):
        return {}

    def test_production_is_not_sealed_by_a_name(self, seeded, fake_env):
        assert PRODUCTION.file_exists("s3://prod/seed")


def test_polars_passes_over_the_endpoint_of_a_profile(tmp_path, monkeypatch):
    (tmp_path / "config").write_text(f"[default]\nendpoint_url = {ADDRESS}\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    with use_env(FakeEnv()) as env:
        polars.DataFrame({"n": [1]}).write_csv("s3://by-profile/a")
        assert env.read_file("s3://by-profile/a") == b"n\n1\n"


def test_the_aws_command(fake_env):
    assert with_the_aws_command(7) == 7
    assert fake_env.read_file("s3://prod/aws/a") == b"7"


def test_an_older_clients_signed_url_reaches_the_fake(fake_env):
    fake_env.write_file("s3://prod/a", b"fake")
    url = OLD_BOTO3.generate_presigned_url("get_object", {"Bucket": "prod", "Key": "a"})
    assert requests.get(url).content == b"fake"


async def get_by_aiohttp(url):
    async with aiohttp.ClientSession() as session:
        await session.get(url)


def write_by_azures_client():
    from azure.storage.blob import BlobClient

    BlobClient("https://prod.blob.core.windows.net", "prod", "a").upload_blob(b"new")


def write_by_googles_client():
    from google.cloud import storage

    storage.Client().bucket("prod").blob("a").upload_from_string("new")


def write_by_gcsfs():
    import gcsfs

    gcsfs.GCSFileSystem(token="anon", skip_instance_cache=True).pipe("prod/a", b"new")


def write_by_adlfs():
    import adlfs

    adlfs.AzureBlobFileSystem(account_name="prod").pipe("prod/a", b"new")


REFUSED = {
    "deltalake": lambda: deltalake.write_deltalake(
        OLD_TABLE, pyarrow.table({"n": [1]}), mode="append"
    ),
    "deltalake with old options": lambda: deltalake.write_deltalake(
        "s3://prod/new", ROW, storage_options=OLD_OPTIONS
    ),
    "deltalake's create": lambda: deltalake.DeltaTable.create(
        "s3://prod/new", ROW.schema, storage_options=OLD_OPTIONS
    ),
    "polars with old options": lambda: polars.DataFrame({"n": [1]}).write_parquet(
        "s3://prod/new", storage_options=OLD_OPTIONS
    ),
    "a dataset": lambda: OLD_DATASET.to_table(),
    "a dataset's sort": lambda: OLD_DATASET.sort_by("n"),
    "a fragment": lambda: OLD_FRAGMENT.to_table(),
    "a fragment's scanner": lambda: pyarrow.dataset.Scanner.from_fragment(OLD_FRAGMENT),
    "a query": lambda: OLD_QUERY.select("n").collect(),
    "a query in a join": lambda: polars.LazyFrame({"n": [0]}).join(OLD_QUERY, "n").collect(),
    "an Env on GCS": lambda: Aimed.env.write_file("gs://prod/a", b"new"),
    "a new Env on GCS": lambda: Env(storage_options={"gs": {"token": "anon"}}).read_file(
        "gs://prod/a"
    ),
    "obstore on GCS": lambda: Aimed.gcs.put("a", b"new"),
    "a new obstore on GCS": lambda: obstore.store.from_url("gs://prod").put("a", b"new"),
    "a new obstore on Azure": lambda: obstore.store.AzureStore("prod", account_name="prod").put(
        "a", b"new"
    ),
    "pyarrow on GCS": lambda: GcsFileSystem(anonymous=True).open_output_stream("prod/a").close(),
    "gcsfs": write_by_gcsfs,
    "adlfs": write_by_adlfs,
    "google": write_by_googles_client,
    "azure": write_by_azures_client,
    "requests": lambda: requests.put("https://prod.s3.amazonaws.com/a"),
    "urllib": lambda: urllib.request.urlopen("https://storage.googleapis.com/prod/a"),
    "aiohttp": lambda: asyncio.run(get_by_aiohttp("https://prod.blob.core.windows.net/prod/a")),
}


@pytest.mark.parametrize("name", REFUSED)
def test_any_other_client_is_told_what_to_do(name, fake_env):
    with pytest.raises(Exception) as caught:
        REFUSED[name]()
    error = caught.value
    assert "real_cloud=True" in f"{error} {error.__cause__} {error.__context__}"


@pytest.mark.parametrize("scheme", ["gs", "az"])
def test_fsspec_reaches_the_fakes_other_stores(scheme, fake_env):
    pandas.DataFrame({"n": [1]}).to_csv(f"{scheme}://prod/a.csv", index=False)
    assert fake_env.read_file(f"{scheme}://prod/a.csv") == b"n\n1\n"


def test_a_client_with_an_endpoint_of_its_own_keeps_it(fake_env):
    other = FakeEnv()
    with other.serve_s3() as server:
        url = server.endpoint_url
        boto3.client("s3", endpoint_url=url).put_object(Bucket="prod", Key="a")
        obstore.store.S3Store("prod", endpoint=url).put("b", b"")
        S3FileSystem(endpoint_override=url).open_output_stream("prod/c").close()
        polars.DataFrame({"n": [1]}).write_csv("s3://prod/d", storage_options={"endpoint": url})
    assert other.get_children("s3://prod") == ["a", "b", "c", "d"]
    assert fake_env.get_children("s3://prod") == []


def test_production_is_reached_again_after_a_block():
    with use_env(FakeEnv()) as env:
        for name in ("s3fs", "polars", "cloudpathlib"):
            CLIENTS[name](7)
        env.write_file("s3://prod/only-on-the-fake", b"")
        assert "prod/only-on-the-fake" in s3fs.S3FileSystem().ls("prod", refresh=True)
    assert "prod/only-on-the-fake" not in s3fs.S3FileSystem().ls("prod")
    assert polars.read_parquet("s3://prod/polars/a.parquet").item() == 0
    assert CloudPath("s3://prod/cloudpathlib/a").read_text() == "0"


@pytest.mark.tfenv(real_cloud=True)
def test_the_marker_lets_production_be_reached(fake_env):
    assert boto3.client("s3").get_object(Bucket="prod", Key="boto3/b")["Body"].read() == b"0"


def test_a_fault_fails_a_parquet_write_and_keeps_the_old_object(fake_env):
    pandas.DataFrame({"n": [1]}).to_parquet("s3://prod/a.parquet")
    fake_env.faults.add("write", "s3://prod/*", error=errno.EACCES)
    with pytest.raises(OSError, match="ACCESS_DENIED"):
        pandas.DataFrame({"n": [2]}).to_parquet("s3://prod/a.parquet")
    assert pandas.read_parquet("s3://prod/a.parquet").n.tolist() == [1]


def append(n):
    deltalake.write_deltalake("s3://prod/table", pyarrow.table({"n": [n]}), mode="append")


def rows():
    return sorted(deltalake.DeltaTable("s3://prod/table").to_pyarrow_table()["n"].to_pylist())


def test_deltalake_survives_a_lost_reply_to_its_commit(fake_env):
    append(1)
    fault = fake_env.faults.add("close", "*/_delta_log/*.json", when="after", nth=1)
    append(2)
    assert (fault.hits, rows()) == (1, [1, 2])


def test_each_crash_state_of_an_append_opens(fake_env):
    append(1)
    with fake_env.record() as run:
        append(2)
        run.mark("committed")
    seen = [(rows(), bool(state.marks)) for state in run.crash_states()]
    assert seen == [([1], False), ([1], False), ([1, 2], False), ([1, 2], True)]
