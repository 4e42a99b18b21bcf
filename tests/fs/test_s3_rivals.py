"""Two clients at work on one key, with replies that are refused or lost."""

import math
import random

import pytest

from tests.support.proxy import LoseReply, Proxy, Reply
from tests.support.servers import s3_client, s3_options, unique_name
from tfenv import Env, errors

LARGE = random.Random(0).randbytes(9 << 20)


@pytest.fixture(params=["moto", "seaweed", "minio"])
def endpoint(request):
    return request.getfixturevalue(f"{request.param}_endpoint")


@pytest.fixture
def proxy(endpoint):
    with Proxy(endpoint) as proxy:
        yield proxy


@pytest.fixture
def env(proxy):
    return Env(storage_options={"s3": s3_options(proxy.endpoint)})


@pytest.fixture
def rival(endpoint):
    return Env(storage_options={"s3": s3_options(endpoint)})


@pytest.fixture
def top():
    return f"s3://bucket/{unique_name()}"


def append(env, url, data):
    with env.new_appendable_file(url) as file:
        file.append(data)


@pytest.mark.slow
@pytest.mark.parametrize("moment", ["after the copy", "before the delete"])
@pytest.mark.parametrize("src", ["d/f", "d"])
def test_a_write_during_a_rename_is_kept(request, proxy, env, rival, top, src, moment):
    for name in ("d/f", "d/g"):
        env.write_file(f"{top}/{name}", b"old")
    write = lambda: rival.write_file(f"{top}/d/f", b"new")  # noqa: E731
    if moment == "after the copy":
        proxy.on("PUT .*/(moved|f)$", LoseReply(write))
    elif "minio" in request.node.name:
        pytest.skip("MinIO ignores a condition on a deletion")
    else:
        proxy.on("DELETE|POST .*delete", write)
    with pytest.raises(errors.AbortedError, match="d/f' during the rename"):
        env.rename_file(f"{top}/{src}", f"{top}/moved")
    assert env.read_file(f"{top}/d/f") == b"new"
    assert env.get_children(f"{top}/d") == (["f"] if src == "d" else ["f", "g"])


@pytest.mark.slow
def test_a_lost_reply_to_a_renames_delete_is_no_conflict(proxy, env, top):
    env.write_file(f"{top}/a", b"data")
    proxy.on("DELETE", "lose reply")
    env.rename_file(f"{top}/a", f"{top}/b")
    assert (proxy.fired, env.get_children(top)) == (1, ["b"])


@pytest.mark.slow
@pytest.mark.parametrize("endpoint", ["moto"], indirect=True)
def test_a_server_that_rejects_conditional_deletes_can_still_rename(proxy, env, top):
    env.write_file(f"{top}/a", b"data")
    proxy.on("DELETE", 501)
    env.rename_file(f"{top}/a", f"{top}/b")
    assert env.get_children(top) == ["b"]


@pytest.mark.slow
@pytest.mark.parametrize("trouble", [503, "lose reply"])
def test_only_ones_own_upload_is_aborted(endpoint, proxy, env, top, trouble):
    client, key = s3_client(endpoint), {"Bucket": "bucket", "Key": top.rpartition("/")[2]}
    upload = client.create_multipart_upload(**key)["UploadId"]
    proxy.on("POST .*uploads", trouble)
    env.write_file(top, LARGE)
    etag = client.upload_part(**key, UploadId=upload, PartNumber=1, Body=b"rival")["ETag"]
    parts = {"Parts": [{"PartNumber": 1, "ETag": etag}]}
    client.complete_multipart_upload(**key, UploadId=upload, MultipartUpload=parts)
    assert (proxy.fired, env.read_file(top)) == (1, b"rival")


@pytest.mark.parametrize("before", [None, b"old,"], ids=["creating", "extending"])
@pytest.mark.parametrize("data", [b"mine,", LARGE], ids=len)
def test_an_append_that_may_have_landed_is_not_called_aborted(
    request, proxy, env, rival, top, before, data
):
    if data is LARGE and "moto" in request.node.name:
        pytest.skip("moto fails on a second completion of an upload")
    if before:
        env.write_file(top, before)
    commit = "POST .*uploadId" if data is LARGE else "PUT"
    proxy.on(commit, LoseReply(lambda: append(rival, top, b"theirs")))
    try:
        append(env, top, data)
    except errors.UnknownError as error:
        assert "outcome is unknown" in str(error)
    else:  # Some servers confirm a completed upload again.
        assert data is LARGE
    assert env.read_file(top) == (before or b"") + data + b"theirs"


@pytest.mark.slow
def test_a_conditional_write_that_may_have_landed_is_not_called_aborted(proxy, env, rival, top):
    env.write_file(top, b"old")
    proxy.on("PUT", "lose reply")
    env.write_file(top, b"mine", if_version=env.file_info(top).version)
    proxy.on("PUT", LoseReply(lambda: rival.write_file(top, b"theirs")))
    with pytest.raises(errors.UnknownError, match="outcome is unknown"):
        env.write_file(top, b"mine again", if_version=env.file_info(top).version)


@pytest.mark.slow
def test_a_conditional_write_that_was_turned_away_is_aborted(proxy, env, rival, top):
    env.write_file(top, b"old")
    proxy.on("PUT", lambda: rival.write_file(top, b"theirs") or 503)
    with pytest.raises(errors.AbortedError):
        env.write_file(top, b"mine", if_version=env.file_info(top).version)
    assert env.read_file(top) == b"theirs"


@pytest.mark.slow
def test_appenders_that_race_to_create_an_object(env, rival, top):
    file = env.new_appendable_file(top)
    file.append(b"mine")
    append(rival, top, b"theirs")
    with pytest.raises(errors.AbortedError) as raised:
        file.close()
    assert (raised.value.code, env.read_file(top)) == (errors.Code.ABORTED, b"theirs")


CONFLICT = Reply(409, b"<Error><Code>ConditionalRequestConflict</Code><Message>x</Message></Error>")


@pytest.mark.slow
@pytest.mark.parametrize("endpoint", ["moto"], indirect=True)
def test_a_409_repeats_a_put_but_never_the_completion_of_an_upload(endpoint, proxy, env, top):
    proxy.on("PUT", CONFLICT)
    env.open(f"{top}/small", "x").close()
    proxy.on("POST .*uploadId", CONFLICT, times=math.inf)
    file = env.open(f"{top}/large", "xb")
    file.write(LARGE)
    with pytest.raises(errors.AbortedError, match="write it again"):
        file.close()
    assert (proxy.fired, env.get_children(top)) == (2, ["small"])
    prefix = top.rpartition("/")[2]
    assert "Uploads" not in s3_client(endpoint).list_multipart_uploads(
        Bucket="bucket", Prefix=prefix
    )
