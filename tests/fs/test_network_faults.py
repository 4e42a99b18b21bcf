"""Real servers behind a proxy that fails, and servers that are dead or silent."""

import contextlib
import math
import random
import re
import socket
import traceback

import pytest

from tests.support.proxy import Proxy
from tests.support.servers import free_port, gcs_options, s3_client, s3_options, unique_name
from tfenv import Env, errors
from tfenv.fs import RetryingFileSystem

pytestmark = pytest.mark.usefixtures("no_collector_pauses")

LARGE = random.Random(0).randbytes(17 << 20)
LOST = (errors.UnavailableError, errors.DeadlineExceededError)


@pytest.fixture
def s3(s3_endpoint):
    """A proxy, an Env that goes through it, and a URL. No upload may be left unfinished."""
    key = unique_name()
    with Proxy(s3_endpoint) as proxy:
        env = Env(storage_options={"s3": s3_options(proxy.endpoint, deadline=40)})
        yield proxy, env, f"s3://bucket/{key}"
    assert proxy.fired
    client = s3_client(s3_endpoint)
    assert client.list_multipart_uploads(Bucket="bucket", Prefix=key).get("Uploads", []) == []
    client.delete_object(Bucket="bucket", Key=key)


def with_deadline(env, scheme, seconds):
    fs = RetryingFileSystem(env.get_file_system(scheme), deadline=seconds)
    env.register_file_system(scheme, fs)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("request_pattern", "action"),
    [
        ("POST .*uploads", 503),
        ("partNumber=2", 500),
        ("partNumber=2", "cut request"),
        ("partNumber=3", "lose reply"),
        ("POST .*uploadId", 503),
        ("POST .*uploadId", "lose reply"),
        ("POST .*uploadId", "cut reply"),
    ],
)
def test_upload_survives_one_failure(s3, request_pattern, action):
    proxy, env, url = s3
    env.write_file(url, b"old")
    proxy.on(request_pattern, action)
    env.write_file(url, LARGE, atomic=True)
    assert env.read_file(url) == LARGE


@pytest.mark.slow
@pytest.mark.parametrize(
    ("request_pattern", "action"),
    [("partNumber=2", 403), ("partNumber=2", "cut request"), ("POST .*uploadId", 500)],
)
def test_failed_upload_keeps_the_old_object(s3, request_pattern, action):
    proxy, env, url = s3
    env.write_file(url, b"old")
    proxy.on(request_pattern, action, times=math.inf)
    with_deadline(env, "s3", 6)
    file = env.new_writable_file(url)
    file.append(LARGE)
    for _ in range(2):
        with pytest.raises(errors.PermissionDeniedError if action == 403 else LOST):
            file.close()
    assert env.read_file(url) == b"old"


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["xb", "ab"])
@pytest.mark.parametrize("data", [b"", b"small", LARGE], ids=len)
def test_lost_reply_is_no_conflict_with_ones_own_write(s3, mode, data):
    proxy, env, url = s3
    proxy.on("POST .*uploadId" if data is LARGE else "PUT", "lose reply")
    with env.open(url, mode) as file:
        file.write(data)
    assert env.read_file(url) == data


@pytest.mark.slow
def test_repeated_create_still_loses_to_a_rival(s3):
    proxy, env, url = s3
    file = env.open(url, "xb")
    file.write(b"same")
    env.write_file(url, b"same")
    proxy.on("PUT", "lose reply")
    with pytest.raises(errors.AlreadyExistsError):
        file.close()


def test_failed_read_in_an_append_empties_nothing(s3):
    proxy, env, url = s3
    env.write_file(url, b"old")
    proxy.on("GET /bucket/t", 403)
    with pytest.raises(errors.PermissionDeniedError), env.new_appendable_file(url) as file:
        file.append(b"more")
    assert env.read_file(url) == b"old"


@pytest.mark.slow
def test_reads_survive_a_cut_body(s3):
    proxy, env, url = s3
    env.write_file(url, LARGE[:300_000])
    proxy.on("GET /bucket/t", "cut reply")
    assert env.read_file(url) == LARGE[:300_000]
    proxy.on("GET /bucket/t", "cut reply")
    assert env.new_random_access_file(url).read(5, 200_000) == LARGE[5:200_005]
    assert proxy.fired == 2


@pytest.mark.slow
def test_there_is_one_layer_of_retries(s3):
    proxy, env, url = s3
    with_deadline(env, "s3", 4)
    proxy.on("", 403)
    with pytest.raises(errors.PermissionDeniedError):
        env.read_file(url)
    assert len(proxy.requests) == 1
    proxy.on("", 503, times=math.inf)
    with pytest.raises(errors.UnavailableError, match="HTTP 503") as raised:
        env.stat(url)
    assert f"(attempts: {len(proxy.requests) - 1})" in str(raised.value)
    assert type(raised.value.__cause__).__name__ == "ClientError"


@pytest.mark.slow
@pytest.mark.parametrize("s3_endpoint", ["moto"], indirect=True)
def test_slow_transfer_is_not_cut_off(s3):
    proxy, env, url = s3
    data = LARGE[: 8 << 20]
    env.write_file(url, b"")
    proxy.on("(PUT|GET) /bucket/t", "crawl", times=math.inf)  # About 5 s each way.
    with_deadline(env, "s3", 4.8)
    env.write_file(url, data)
    assert env.read_file(url) == data
    assert proxy.fired == 2


@pytest.mark.slow
@pytest.mark.parametrize("s3_endpoint", ["moto"], indirect=True)
def test_server_that_stops_taking_a_body(s3):
    proxy, env, url = s3
    env.write_file(url, b"old")
    proxy.on("partNumber", "stay silent", times=math.inf)
    with_deadline(env, "s3", 6)
    with pytest.raises(errors.DeadlineExceededError, match="silent"):
        env.write_file(url, LARGE)
    assert env.read_file(url) == b"old"


@pytest.mark.slow
@pytest.mark.parametrize("silent", [False, True], ids=["dead", "silent"])
@pytest.mark.parametrize("scheme", ["s3", "gs", "sftp", "http"])
def test_lost_server_is_an_error_within_the_deadline(scheme, silent):
    port, deadline = free_port(), 1
    endpoint = f"http://127.0.0.1:{port}"
    options, url = {
        "s3": (s3_options(endpoint), "s3://bucket/f"),
        "gs": (gcs_options(endpoint), "gs://bucket/f"),
        "sftp": ({"allow_agent": False}, f"sftp://user:hunter2@127.0.0.1:{port}/f"),
        "http": ({}, f"http://user:hunter2@127.0.0.1:{port}/f?token=hunter2"),
    }[scheme]
    env = Env(storage_options={scheme: {**options, "deadline": deadline}})
    env.get_file_system(scheme)  # Imports the client.
    listener = socket.create_server(("127.0.0.1", port)) if silent else contextlib.nullcontext()
    with listener, pytest.raises(LOST) as raised:
        env.file_exists(url)
    # A silent attempt lasts a quarter of the deadline, and the last quarter is for cleaning up.
    attempts = int(re.search(r"attempts: (\d+)", str(raised.value))[1])
    assert attempts <= (3 if silent else 20)
    assert "hunter2" not in "".join(traceback.format_exception(raised.value)) + repr(raised.value)
