"""The client's options, and the headers and sizes that services insist on."""

import logging
import math
import random
import re

import pytest

from tests.support.proxy import Proxy
from tests.support.servers import s3_client, s3_options, unique_name
from tfenv import Env, errors
from tfenv.fs._clients.s3 import store, upload
from tfenv.testing import FakeClock

MIB = 1 << 20
DATA = random.Random(0).randbytes(17 * MIB + 2)
HEADERS = {
    "CacheControl": "max-age=5",
    "ContentDisposition": 'attachment; filename="a b.csv"',
    "ContentEncoding": "gzip",
    "ContentLanguage": "en",
    "ContentType": "text/csv",
    "StorageClass": "REDUCED_REDUNDANCY",
}


@pytest.fixture
def key():
    return unique_name()


@pytest.fixture
def small_copy_parts(monkeypatch):
    """Make `DATA` take the way of an object above 64 MiB."""
    monkeypatch.setattr(store, "_LARGEST_SINGLE_COPY", 6 * MIB)
    monkeypatch.setattr(upload, "_COPY_PART_BYTES", 6 * MIB)


def env_with(options, **more):
    return Env(storage_options={"s3": options}, **more)


def move_in_every_way(env, top):
    """Pass `top/0` on from name to name. Return the last, which has gained a byte."""
    env.copy_file(f"{top}/0", f"{top}/1")
    env.copy_file(f"{top}/1", f"{top}/2", overwrite=False)
    env.copy_file(f"{top}/2", f"{top}/3", progress=lambda done, total: None)
    env.rename_file(f"{top}/3", f"{top}/4")
    env.rename_file(f"{top}/4", f"{top}/d/5", overwrite=False)
    env.rename_file(f"{top}/d", f"{top}/e")
    with env.new_appendable_file(f"{top}/e/5") as file:
        file.append(b"+")
    return f"{top}/e/5"


@pytest.mark.slow
@pytest.mark.usefixtures("small_copy_parts")
@pytest.mark.parametrize("data", [b"", b"not really gzip", DATA], ids=len)
def test_headers_and_tags_are_kept(tls_minio, key, data):
    client, env = tls_minio.client(), env_with(tls_minio.options())
    headers = {**HEADERS, "Metadata": {"team": "ml"}}
    client.put_object(Bucket="bucket", Key=f"{key}/0", Body=data, Tagging="a=b%20c", **headers)
    assert env.read_file(move_in_every_way(env, f"s3://bucket/{key}")) == data + b"+"
    reply = client.head_object(Bucket="bucket", Key=f"{key}/e/5")
    del reply["Metadata"]["tfenv-write"]
    assert {name: reply.get(name) for name in headers} == headers
    tags = client.get_object_tagging(Bucket="bucket", Key=f"{key}/e/5")["TagSet"]
    assert tags == [{"Key": "a", "Value": "b c"}]
    env.delete_recursively(f"s3://bucket/{key}")


@pytest.mark.slow
def test_an_object_above_64_mib_keeps_its_attributes(minio_endpoint, key):
    env, url = env_with(s3_options(minio_endpoint)), f"s3://bucket/{key}"
    env.write_file(url, bytes(65 * MIB), content_type="a/b", metadata={"by": "Zoë"})
    env.rename_file(url, url + "2")
    info = env.file_info(url + "2")
    assert (info.length, info.content_type, info.metadata) == (65 * MIB, "a/b", {"by": "Zoë"})
    env.delete_file(url + "2")


@pytest.mark.slow
@pytest.mark.usefixtures("small_copy_parts")
@pytest.mark.parametrize("data", [b"small", DATA], ids=len)
@pytest.mark.parametrize(
    "arguments",
    [
        {"ChecksumAlgorithm": "SHA256"},
        {"SSECustomerAlgorithm": "AES256", "SSECustomerKey": "k" * 32},
    ],
    ids=["checksum", "customer-key"],
)
def test_additional_arguments_work_for_every_request(tls_minio, key, arguments, data):
    env, top = env_with(tls_minio.options(s3_additional_kwargs=arguments)), f"s3://bucket/{key}"
    env.write_file(f"{top}/0", data)
    assert env.read_file(move_in_every_way(env, top)) == data + b"+"
    if "SSECustomerKey" in arguments:
        with pytest.raises(errors.InvalidArgumentError, match="Encryption"):
            env_with(tls_minio.options()).stat(f"{top}/e/5")
    env.delete_recursively(top)


def part_sizes(proxy):
    sizes = {}
    for each in proxy.received:
        if number := re.search(r"partNumber=(\d+)", each.request):
            span = re.findall(r"\d+", each.headers.get("x-amz-copy-source-range", ""))
            sizes[int(number[1])] = int(span[1]) + 1 - int(span[0]) if span else each.length
    proxy.received.clear()
    return [sizes[number] for number in sorted(sizes)]


def are_equal_but_for_a_smaller_last(sizes):
    return len(sizes) > 2 and len(set(sizes[:-1])) == 1 and sizes[-1] <= sizes[0]


@pytest.mark.slow
@pytest.mark.usefixtures("small_copy_parts")
@pytest.mark.parametrize("is_fixed", [False, True])
def test_parts_are_equal_as_r2_wants(minio_endpoint, key, is_fixed, monkeypatch):
    # Parts would grow only after a thousand, so here they grow at once.
    monkeypatch.setattr(upload, "part_bytes", lambda sent, first: first + sent)
    url = f"s3://bucket/{key}"
    with Proxy(minio_endpoint) as proxy:
        env = env_with(
            s3_options(proxy.endpoint, fixed_upload_size=is_fixed, default_block_size=5 * MIB)
        )
        env.write_file(url, DATA)
        sizes = part_sizes(proxy)
        assert (sizes[0], are_equal_but_for_a_smaller_last(sizes)) == (5 * MIB, is_fixed)
        env.copy_file(url, url + "2")
        assert are_equal_but_for_a_smaller_last(part_sizes(proxy))
        with env.new_appendable_file(url + "2") as file:
            file.append(DATA)
        assert are_equal_but_for_a_smaller_last(part_sizes(proxy)) == is_fixed
        assert env.read_file(url + "2") == DATA * 2


@pytest.mark.parametrize("length", [64 * MIB + 1, 5 << 40, (5 << 40) + 1, 10_000 * (5 << 30)])
def test_a_copy_reaches_the_largest_object(length):
    size = upload.copy_part_bytes(length)
    assert math.ceil(length / size) <= 10_000
    assert 5 * MIB <= (length % size or size) <= size <= 5 << 30


def test_a_stream_grows_past_five_tebibytes():
    sizes = [upload.part_bytes(number) for number in range(10_000)]
    assert sum(sizes) >= 24 << 40
    assert 5 * MIB <= min(sizes) <= max(sizes) <= 5 << 30
    assert sum(upload.part_bytes(number, 5 << 30) for number in range(10_000)) == 50_000 << 30


@pytest.mark.slow
def test_a_stream_past_the_last_part_is_refused(moto_endpoint, key, monkeypatch):
    monkeypatch.setattr(upload, "_MAX_PARTS", 2)
    env = env_with(s3_options(moto_endpoint))
    with pytest.raises(errors.OutOfRangeError, match="default_block_size"):
        env.write_file(f"s3://bucket/{key}", DATA)
    assert "Uploads" not in s3_client(moto_endpoint).list_multipart_uploads(
        Bucket="bucket", Prefix=key
    )


@pytest.mark.slow
def test_other_options_are_honoured(moto_endpoint, key):
    config = {"retries": {"max_attempts": 2}, "user_agent_extra": "my-job/1"}
    with Proxy(moto_endpoint) as proxy:
        options = s3_options(proxy.endpoint, requester_pays=True, config_kwargs=config)
        env = env_with(
            {**options, "max_concurrency": 1, "default_block_size": 5 * MIB}, clock=FakeClock()
        )
        env.write_file(f"s3://bucket/{key}", DATA)
        assert {each.headers["x-amz-request-payer"] for each in proxy.received} == {"requester"}
        assert all("my-job/1" in each.headers["User-Agent"] for each in proxy.received)
        proxy.on("", 503, times=math.inf)
        with pytest.raises(errors.UnavailableError, match="attempts: 3"):
            env.stat(f"s3://bucket/{key}")


@pytest.mark.slow
def test_an_option_that_can_have_no_effect_is_refused_or_named(moto_endpoint, caplog):
    env = env_with(
        s3_options(moto_endpoint, s3_additional_kwargs={"ServerSideEncrypton": "AES256"})
    )
    with pytest.raises(errors.InvalidArgumentError, match="ServerSideEncrypton"):
        env.write_file("s3://bucket/f", b"")
    with caplog.at_level(logging.WARNING, "tfenv"):
        assert env_with(s3_options(moto_endpoint, default_cache_type="all")).is_directory(
            "s3://bucket"
        )
    assert "default_cache_type" in caplog.text
