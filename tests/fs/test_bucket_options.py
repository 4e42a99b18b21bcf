"""`storage_options` for single buckets."""

import math
import pickle

import pytest
import s3fs

from tests.support import azurite
from tests.support.gcs import Front
from tests.support.places import tree
from tests.support.proxy import Proxy
from tests.support.servers import gcs_options, s3_client, s3_options, unique_name
from tests.support.wrappers import watching, wrap
from tfenv import Env, errors
from tfenv.fs import RetryingFileSystem
from tfenv.fs._objects.accounts import Accounts
from tfenv.fs._objects.store import Store
from tfenv.fs._storage_options import laid_over
from tfenv.testing import FakeClock, FakeEnv

GIVEN = {"content_type": "a/b", "metadata": {"by": "Zoë"}, "headers": {"Cache-Control": "private"}}


@pytest.mark.parametrize("kind", [Env, FakeEnv])
@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"azure": {"account_name": "a"}}, "'azure'.* az, gs"),
        ({"s4": {}}, "'s4'"),
        ({"s4://bucket": {"deadline": 5}}, "'s4'"),
        ({"s3://bucket/prefix": {}}, "whole bucket"),
        ({"sftp://me:hunter2@host": {}}, r"whole bucket.*\*\*\*@host"),
        ({"s3://b": {"anon": True}, "s3a://b/": {"anon": False}}, "two entries"),
        ({3: {}}, "must map"),
    ],
)
def test_options_that_would_reach_nothing_are_refused(kind, options, words):
    with pytest.raises(errors.InvalidArgumentError, match=words):
        kind(storage_options=options)


@pytest.mark.parametrize(
    ("family", "below", "above", "expected"),
    [
        ("s3", {"key": 1, "token": 1, "deadline": 1}, {"key": 2}, {"key": 2, "deadline": 1}),
        ("s3", {"anon": True}, {"profile": "p"}, {"profile": "p"}),
        (
            "s3",
            {"client_kwargs": {"endpoint_url": 1, "verify": 1}, "key": 1},
            {"endpoint_url": 2},
            {"client_kwargs": {"verify": 1}, "key": 1, "endpoint_url": 2},
        ),
        (
            "s3",
            {"s3_additional_kwargs": {"ServerSideEncryption": 1}},
            {"s3_additional_kwargs": {"ACL": 2}},
            {"s3_additional_kwargs": {"ServerSideEncryption": 1, "ACL": 2}},
        ),
        (
            "gs",
            {"token": {"a": 1}, "project": 1},
            {"token": {"b": 2}},
            {"token": {"b": 2}, "project": 1},
        ),
        (
            "az",
            {"connection_string": "AccountName=a"},
            {"account_name": "b"},
            {"account_name": "b"},
        ),
        (
            "az",
            {"connection_string": "AccountName=a"},
            {"account_name": "a"},
            {"connection_string": "AccountName=a", "account_name": "a"},
        ),
    ],
)
def test_how_options_are_laid_over_others(family, below, above, expected):
    assert laid_over(family, below, above) == expected


def test_every_request_of_a_store_is_passed_to_its_buckets_own():
    built_on_others = {"chunks", "start_listing", "send", "commit", "for_operation"}
    alike_in_all_clouds = {"is_link", "move"}
    asked_of_store_of = {"version_named", "begin_read"}
    methods = {name for name, each in vars(Store).items() if callable(each) and name[0] != "_"}
    assert (
        methods - vars(Accounts).keys() == built_on_others | alike_in_all_clouds | asked_of_store_of
    )


def test_the_fake_heeds_a_buckets_checks_and_account():
    env = FakeEnv(
        storage_options={
            "s3://fast": {"check_conflicts": False},
            "az://own": {"account_name": "two"},
        }
    )
    for bucket in ("fast", "other"):
        env.write_file(f"s3://{bucket}/f", b"")
    env.write_file("s3://fast/f/g", b"")
    with pytest.raises(NotADirectoryError):
        env.write_file("s3://other/f/g", b"")
    env.write_file("az://own/f", b"data")
    assert env.read_file("abfs://own@two.dfs.core.windows.net/f") == b"data"


@pytest.fixture
def two_accounts(moto_endpoint, plain_minio):
    """Options with `bucket` on moto, and another bucket on MinIO, as another user."""
    name = unique_name()
    plain_minio.client().create_bucket(Bucket=name)
    own = plain_minio.add_user(name, {"Action": ["s3:*"], "Resource": [f"arn:aws:s3:::{name}*"]})
    return {"s3": s3_options(moto_endpoint, token="only-for-moto"), f"s3a://{name}/": own}, name


def test_data_moves_between_two_accounts_on_minio_and_moto(two_accounts, plain_minio):
    options, name = two_accounts
    env, here, there = Env(storage_options=options), f"s3://bucket/{name}", f"s3://{name}"
    env.write_file(f"{here}/d/f", b"small", **GIVEN)
    env.write_file(f"{here}/d/e/large", large := bytes(range(256)) * 40_000)
    env.create_dir(f"{here}/d/empty")
    env.copy_file(f"{here}/d/f", f"{there}/f")
    with pytest.raises(FileExistsError):
        env.copy_file(f"{here}/d/f", f"{there}/f", overwrite=False)
    env.copy_tree(f"{here}/d", f"{there}/copied")
    env.rename_file(f"{here}/d", f"{there}/moved")
    env.rename_file(f"{there}/f", f"{here}/back")
    assert tree(env, here) == {"back": b"small"}
    for top in (f"{there}/copied", f"{there}/moved"):
        assert tree(env, top) == {"f": b"small", "e/large": large}
        assert env.is_directory(f"{top}/empty")
    for url in (f"{here}/back", f"{there}/moved/f", f"{there}/copied/f"):
        assert {key: getattr(env.file_info(url), key) for key in GIVEN} == GIVEN
    assert plain_minio.client().get_object(Bucket=name, Key="moved/f")["Body"].read() == b"small"
    assert env.signed_url(f"{there}/f").startswith(plain_minio.endpoint)


def test_a_wrapper_a_pickle_and_a_registered_client_keep_minios_bucket(two_accounts):
    options, name = two_accounts
    env, url = Env(storage_options=options), f"s3://{name}/f"
    env.write_file(url, b"data")
    wrap(env, "s3", RetryingFileSystem)
    assert pickle.loads(pickle.dumps(env)).read_file(url) == b"data"
    seen = wrap(env, "s3", watching).seen
    assert (env.read_file(url), seen["open_read"]) == (b"data", [url])
    env.register_file_system("s3", s3fs.S3FileSystem(**options["s3"]))
    assert env.read_file(url) == b"data"
    with pytest.raises(errors.InvalidArgumentError, match="single buckets"):
        env.register_file_system("s3", type("Mine", (s3fs.S3FileSystem,), {})(**options["s3"]))


@pytest.mark.slow
def test_a_buckets_own_checks_and_deadline(moto_endpoint):
    name, clock = unique_name(), FakeClock()
    s3_client(moto_endpoint).create_bucket(Bucket=name)

    def seconds_to_fail(bucket):
        start = env.monotonic()
        with pytest.raises(errors.UnavailableError):
            env.read_file(f"s3://{bucket}/failing")
        return env.monotonic() - start

    with Proxy(moto_endpoint) as proxy:
        own = {f"s3://{name}": {"check_conflicts": False}, "s3://brief": {"deadline": 8}}
        env = Env(clock=clock, storage_options={"s3": s3_options(proxy.endpoint), **own})
        env.write_file(f"s3://{name}/f", b"data")
        assert proxy.requests == [f"PUT /{name}/f"]
        env.copy_file(f"s3://{name}/f", f"s3://bucket/{name}")
        assert "x-amz-copy-source" in proxy.received[-1].headers
        proxy.on("failing", 503, times=math.inf)
        assert seconds_to_fail("brief") < 8 < seconds_to_fail("bucket")
        wrap(env, "s3", lambda fs: RetryingFileSystem(fs, clock=clock, deadline=60))
        assert seconds_to_fail("brief") > 8


@pytest.mark.slow
def test_a_bucket_on_another_gcs_server(gcs_endpoint):
    with Front(gcs_endpoint) as front, Proxy(front.endpoint) as usual:
        options = {
            "gs": gcs_options(usual.endpoint),
            "gs://bucket": {"endpoint_url": front.endpoint},
        }
        env, url = Env(storage_options=options), f"gs://bucket/{unique_name()}"
        env.write_file(url, b"data")
        env.rename_file(url, url + "2")
        assert (env.read_file(url + "2"), usual.requests) == (b"data", [])
        assert not env.file_exists("gs://other/f") and usual.requests


def test_two_azure_accounts_with_containers_of_one_name(azurite_endpoint):
    from azure.storage.blob import ContainerClient

    usual, key = azurite.azure_options(azurite_endpoint), unique_name()
    own = {"connection_string": usual["connection_string"].replace(azurite.ACCOUNT, "two")}
    there = "abfs://bucket@two.dfs.core.windows.net"
    env = Env(storage_options={"az": usual, there: own})
    with ContainerClient.from_connection_string(own["connection_string"], "bucket") as container:
        container.create_container()
        env.write_file(f"az://bucket/{key}/f", b"data", **GIVEN)
        env.rename_file(f"az://bucket/{key}", f"{there}/{key}")
        assert not env.file_exists(f"az://bucket/{key}")
        assert tree(env, f"{there}/{key}") == {"f": b"data"}
        blob = container.get_blob_client(f"{key}/f").get_blob_properties()
    assert blob.content_settings.cache_control == "private"
