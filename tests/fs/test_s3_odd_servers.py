"""Servers and links that are slow, crowded or wrong."""

import math
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.proxy import Proxy, Reply
from tests.support.servers import s3_options, slow_link, unique_name
from tfenv import Env, errors
from tfenv.fs import RetryingFileSystem
from tfenv.testing import FakeClock

pytestmark = pytest.mark.usefixtures("no_collector_pauses")


@pytest.fixture
def url():
    return f"s3://bucket/{unique_name()}"


def warmed_up(options, *, deadline):
    """Return an Env whose short deadline does not have to cover the making of its client."""
    env = Env(storage_options={"s3": options})
    env.stat("s3://bucket")
    env.register_file_system("s3", RetryingFileSystem(env.get_file_system("s3"), deadline=deadline))
    return env


@pytest.mark.slow
@pytest.mark.parametrize("connections", [None, 2])
def test_waiting_for_a_connection_is_not_silence(minio_endpoint, url, connections):
    data, threads = random.Random(0).randbytes(3 << 20), connections * 3 if connections else 11
    config = {"max_pool_connections": connections} if connections else {}
    with Proxy(minio_endpoint) as proxy:
        env = warmed_up(s3_options(proxy.endpoint, config_kwargs=config), deadline=6)
        env.write_file(url, data)
        proxy.on("GET /bucket/t", "crawl", times=math.inf)  # Each takes longer than a stall.
        with ThreadPoolExecutor(threads) as pool:
            assert set(pool.map(env.read_file, [url] * threads)) == {data}
        assert proxy.fired == threads


@pytest.mark.slow
def test_requests_that_wait_behind_silent_ones_end_too(moto_endpoint, url):
    with Proxy(moto_endpoint) as proxy:
        config = {"max_pool_connections": 1}
        env = warmed_up(s3_options(proxy.endpoint, config_kwargs=config), deadline=2)
        proxy.on("", "stay silent", times=math.inf)
        with ThreadPoolExecutor(20) as pool:
            failures = [
                each.exception() for each in [pool.submit(env.read_file, url) for _ in range(20)]
            ]
    assert {type(failure) for failure in failures} == {errors.DeadlineExceededError}


@pytest.mark.slow
def test_a_slow_upload_over_tls_is_not_cut_off(tls_minio, url):
    data = random.Random(0).randbytes(3 << 20)
    # With a quarter of the deadline at 1.5 s, this is 600 KiB in each.
    with slow_link(tls_minio.endpoint, upload_rate=400 << 10) as endpoint:
        config = {"retries": {"total_max_attempts": 1}}
        options = tls_minio.options(endpoint_url=endpoint, config_kwargs=config)
        env = warmed_up(options, deadline=6)
        env.write_file(url, data)
        assert env.read_file(url) == data


def page(token, key="k"):
    following = f"<NextContinuationToken>{token}</NextContinuationToken>" if token else ""
    contents = f"<Contents><Key>{key}</Key></Contents>" if key else ""
    xml = (
        f"<ListBucketResult><IsTruncated>true</IsTruncated>{following}{contents}</ListBucketResult>"
    )
    return Reply(200, xml.encode())


@pytest.mark.slow
@pytest.mark.parametrize(
    "tokens", [[""], ["a"], ["a", "b"], ["x", "y", "a", "b", "c"]], ids="-".join
)
@pytest.mark.parametrize("key", ["k", None], ids=["full", "empty"])
def test_a_listing_that_would_never_end(moto_endpoint, tokens, key):
    with Proxy(moto_endpoint) as proxy:
        circle = tokens[-3:]
        answers = iter(())
        proxy.on("list-type", lambda: page(next(answers), key), times=math.inf)
        env = Env(storage_options={"s3": s3_options(proxy.endpoint)})
        for listing in (
            env.get_children,
            env.list_files,
            lambda top: env.get_matching_paths(f"{top}/**"),
        ):
            answers = iter(tokens + circle * 10)
            with pytest.raises(errors.InternalError, match="listing is broken"):
                list(listing("s3://bucket"))


def test_a_web_page_is_not_an_empty_listing(moto_endpoint):
    with Proxy(moto_endpoint) as proxy:
        proxy.on("list-type", Reply(200, b"<html><body>Sign in</body></html>"))
        with pytest.raises(errors.InternalError, match="in place of a listing"):
            Env(storage_options={"s3": s3_options(proxy.endpoint)}).get_children("s3://bucket")


def test_retry_after_is_heeded(moto_endpoint):
    with Proxy(moto_endpoint) as proxy:
        env = Env(clock=FakeClock(), storage_options={"s3": s3_options(proxy.endpoint)})
        proxy.on("GET", Reply(503, headers={"Retry-After": "20"}))
        assert env.is_directory("s3://bucket")
        assert env.now_seconds() == 20
        proxy.on("GET", Reply(503, headers={"Retry-After": "3600"}))
        with pytest.raises(errors.UnavailableError, match=r"after 3600 s\) \(attempts: 1\)"):
            env.is_directory("s3://bucket")


def test_a_versioned_minio_lists_a_deleted_directory_which_is_not_there(plain_minio):
    bucket, client = unique_name(), plain_minio.client()
    client.create_bucket(Bucket=bucket)
    client.put_bucket_versioning(Bucket=bucket, VersioningConfiguration={"Status": "Enabled"})
    env, top = Env(storage_options={"s3": plain_minio.options()}), f"s3://{bucket}/top"
    for name in ("gone/f", "kept"):
        env.write_file(f"{top}/{name}", b"data")
    env.delete_recursively(f"{top}/gone")
    assert not env.file_exists(f"{top}/gone")
    assert [folder for folder, _, _ in env.walk(top)] == [top]
    assert env.get_matching_paths(f"{top}/**") == [f"{top}/kept"]
    assert set(env.get_children(top)) - {"gone"} == {"kept"}
