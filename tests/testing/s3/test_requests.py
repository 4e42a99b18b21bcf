"""What the endpoint answers, and how faults, the clock and recordings apply to it."""

import base64
import errno
import io
import logging
import random
import time
from xml.etree import ElementTree

import boto3
import google_crc32c
import pytest
import requests
from botocore.config import Config
from botocore.exceptions import ClientError, ConnectionClosedError

from tfenv import errors
from tfenv.testing import FakeEnv, simulate
from tfenv.testing._s3 import checksums

A = {"Bucket": "bucket", "Key": "a"}


def code_of(call, **arguments):
    with pytest.raises(ClientError) as caught:
        call(**arguments)
    return caught.value.response["Error"]["Code"]


def test_a_client_and_the_env_see_one_object(s3, fake_env):
    fake_env.set_now_seconds(1000)
    fake_env.write_file("s3://bucket/a", b"one", content_type="text/csv", metadata={"by": "me"})
    reply = s3.get_object(**A)
    assert (reply["ContentType"], reply["Metadata"]) == ("text/csv", {"by": "me"})
    assert reply["ETag"].strip('"') == fake_env.file_info("s3://bucket/a").version
    assert reply["LastModified"].timestamp() == 1000
    s3.put_object(**A, Body=b"two", Metadata={"by": "you"}, Tagging="k=v")
    with fake_env.open("s3://bucket/a", "ab") as file:
        file.write(b"!")
    assert fake_env.file_info("s3://bucket/a").metadata == {"by": "you"}
    assert s3.get_object(**A, ChecksumMode="ENABLED")["Body"].read() == b"two!"
    assert s3.get_object_tagging(**A)["TagSet"] == [{"Key": "k", "Value": "v"}]


@pytest.mark.parametrize(
    ("number", "status", "code"),
    [
        (errno.EIO, 500, "InternalError"),
        (errno.EACCES, 403, "AccessDenied"),
        (errno.EAGAIN, 503, "SlowDown"),
        (errno.ENOSPC, 507, "InsufficientStorage"),
        (errno.ETIMEDOUT, 504, "GatewayTimeout"),
    ],
)
def test_an_errno_becomes_the_nearest_reply(s3, fake_env, number, status, code):
    fake_env.faults.add("close", "s3://bucket/a", error=number)
    with pytest.raises(ClientError, match=code) as caught:
        s3.put_object(**A, Body=b"new")
    assert caught.value.response["ResponseMetadata"]["HTTPStatusCode"] == status
    assert not fake_env.file_exists("s3://bucket/a")


@pytest.mark.parametrize(
    ("fault", "lands"), [({"error": errno.ECONNRESET}, False), ({"when": "after"}, True)]
)
def test_a_reset_and_a_lost_reply_drop_the_connection(s3, fake_env, fault, lands):
    fake_env.faults.add("close", **fault)
    with pytest.raises(ConnectionClosedError):
        s3.put_object(**A)
    assert fake_env.file_exists("s3://bucket/a") == lands


def test_boto3_retries_a_503(fake_env, monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    fake_env.faults.add("write", error=errno.EAGAIN, times=2)
    reply = boto3.client("s3").put_object(**A, Body=b"new")
    assert reply["ResponseMetadata"]["RetryAttempts"] == 2
    assert fake_env.read_file("s3://bucket/a") == b"new"


CALLS = {
    "open read": lambda s3: s3.get_object(**A),
    "stat": lambda s3: s3.head_object(**A),
    "open write close": lambda s3: s3.put_object(**A, Body=b"new"),
    "mkdir": lambda s3: s3.put_object(Bucket="bucket", Key="d/"),
    "list": lambda s3: s3.list_objects_v2(Bucket="bucket", Prefix="d/"),
    "delete": lambda s3: s3.delete_objects(Bucket="bucket", Delete={"Objects": [{"Key": "a"}]}),
    "open open read write close": lambda s3: s3.copy_object(Bucket="bucket", Key="b", CopySource=A),
}


@pytest.mark.parametrize("names", CALLS)
def test_requests_meet_faults_under_the_envs_names(s3, fake_env, names):
    fake_env.write_file("s3://bucket/a", b"old")
    kinds = ["open", "read", "write", "close", "delete", "mkdir", "list", "stat"]
    counters = {op: fake_env.faults.add(op, "s3://bucket/*", error=None) for op in kinds}
    CALLS[names](s3)
    assert [op for op, fault in counters.items() for _ in range(fault.hits)] == names.split()
    for fault in counters.values():
        fault.remove()


def test_a_fault_fails_one_key_of_a_deletion(s3, fake_env):
    fake_env.faults.add("delete", "*/b", error=errno.EACCES)
    reply = s3.delete_objects(Bucket="bucket", Delete={"Objects": [{"Key": "a"}, {"Key": "b"}]})
    assert reply["Deleted"] == [{"Key": "a"}]
    assert [(each["Key"], each["Code"]) for each in reply["Errors"]] == [("b", "AccessDenied")]


def test_a_completion_whose_reply_was_lost_can_be_repeated(s3, fake_env):
    upload = {**A, "UploadId": s3.create_multipart_upload(**A)["UploadId"]}
    parts = [{"PartNumber": 1, "ETag": s3.upload_part(**upload, PartNumber=1, Body=b"x")["ETag"]}]
    fake_env.faults.add("close", when="after", nth=1)
    with pytest.raises(ConnectionClosedError):
        s3.complete_multipart_upload(**upload, MultipartUpload={"Parts": parts})
    reply = s3.complete_multipart_upload(**upload, MultipartUpload={"Parts": parts})
    assert reply["ETag"] == s3.head_object(**A)["ETag"]


def test_a_delay_passes_on_the_fake_clock_even_inside_a_timer(s3, fake_env):
    fake_env.faults.add("close", error=None, delay=600)
    s3.put_object(**A)
    assert fake_env.now_seconds() == 600
    fake_env.schedule_after(10, lambda: s3.put_object(**A))
    fake_env.advance(10)
    assert fake_env.now_seconds() == 1210


def test_a_delay_passes_on_the_simulators_clock(s3):
    with simulate(now=0) as env:
        env.faults.add("close", error=None, delay=600)
        sleeper = env.start_thread(env.sleep, 5)
        env.wait_idle()
        s3.put_object(**A)
        sleeper.join()
        assert 600 <= env.now_seconds() < 605


def test_requests_are_logged_and_recorded(s3, fake_env, caplog):
    with caplog.at_level(logging.DEBUG, "tfenv"), fake_env.record() as run:
        s3.put_object(**A, Body=b"new")
    assert "write 's3://bucket/a': 3 bytes" in caplog.text
    reports = {s3.list_objects_v2(Bucket="bucket")["KeyCount"]: str(s) for s in run.crash_states()}
    assert sorted(reports) == [0, 1]
    assert "s3.put_object(" in reports[1]


@pytest.mark.parametrize("version", ["s3", "s3v4"])
def test_a_signed_url_expires_on_the_fake_clock(fake_env, version):
    s3 = boto3.client("s3", config=Config(signature_version=version))
    fake_env.advance(1000)
    assert requests.put(s3.generate_presigned_url("put_object", A), b"new").status_code == 200
    url = s3.generate_presigned_url("get_object", {**A, "ResponseContentType": "a/b"}, ExpiresIn=60)
    fake_env.advance(60)
    reply = requests.get(url)
    assert (reply.content, reply.headers["Content-Type"]) == (b"new", "a/b")
    fake_env.advance(1)
    assert requests.get(url).status_code == 403
    for age, status in [(30, 200), (90, 403)]:  # Another signer's goes by the clock that it read.
        signed = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(time.time() - age))
        url = f"{s3.meta.endpoint_url}/bucket/a?X-Amz-Date={signed}&X-Amz-Expires=60"
        assert requests.get(url).status_code == status


def test_buckets_are_made_listed_and_deleted(s3, fake_env):
    s3.create_bucket(Bucket="empty")
    fake_env.write_file("s3://used/a", b"")
    assert [each["Name"] for each in s3.list_buckets()["Buckets"]] == ["empty", "used"]
    assert code_of(s3.delete_bucket, Bucket="used") == "BucketNotEmpty"
    s3.delete_bucket(Bucket="empty")
    assert code_of(s3.put_object, Bucket="empty", Key="a") == "NoSuchBucket"
    with pytest.raises(errors.NotFoundError):
        fake_env.write_file("s3://empty/a", b"")
    assert code_of(s3.put_object, Bucket="Not_Valid", Key="a") == "InvalidBucketName"


@pytest.mark.parametrize(
    ("method", "arguments"),
    [
        ("put_bucket_versioning", {"VersioningConfiguration": {"Status": "Enabled"}}),
        ("list_object_versions", {}),
        ("put_bucket_policy", {"Policy": "{}"}),
        ("delete_bucket_lifecycle", {}),
        ("put_object_acl", {"Key": "a", "ACL": "private"}),
        ("get_object", {"Key": "a", "VersionId": "1"}),
        ("delete_object", {"Key": "a", "VersionId": "1"}),
        ("delete_objects", {"Delete": {"Objects": [{"Key": "a", "VersionId": "1"}]}}),
        ("put_object", {"Key": "a", "SSECustomerAlgorithm": "AES256", "SSECustomerKey": "k" * 32}),
        ("put_object", {"Key": "a", "ObjectLockLegalHoldStatus": "ON"}),
        ("put_object", {"Key": "a", "WriteOffsetBytes": 3}),
    ],
)
def test_anything_else_is_not_implemented(s3, fake_env, method, arguments):
    fake_env.write_file("s3://bucket/a", b"old")
    assert code_of(getattr(s3, method), Bucket="bucket", **arguments) == "NotImplemented"
    assert fake_env.read_file("s3://bucket/a") == b"old"


def test_keys_come_back_as_text(s3, fake_env):
    keys = sorted(["<Key>&amp;</Key>", "a b+c%20", "line\r\nbreak", "é/../]]>", "'\""])
    for key in keys:
        s3.put_object(Bucket="bucket", Key=key)
    assert [each["Key"] for each in s3.list_objects_v2(Bucket="bucket")["Contents"]] == keys
    plain = ElementTree.fromstring(requests.get(f"{s3.meta.endpoint_url}/bucket").content)
    assert [each.text for each in plain.findall("{*}Contents/{*}Key")] == keys


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["CRC32", "SHA256"])
def test_an_upload_in_parts_keeps_its_checksum_and_its_parts(s3, algorithm):
    data = random.Random(0).randbytes(9 << 20)
    s3.upload_fileobj(io.BytesIO(data), "bucket", "a", {"ChecksumAlgorithm": algorithm})
    assert s3.head_object(**A, ChecksumMode="ENABLED")[f"Checksum{algorithm}"].endswith("-2")
    assert s3.get_object(**A, PartNumber=2)["Body"].read() == data[8 << 20 :]


def test_the_crcs_that_python_lacks():
    # The CRC of these nine digits is how a catalogue tells one algorithm from another.
    check = base64.b64decode(checksums.checksum_of("crc64nvme", b"123456789").value)
    assert check.hex() == "ae8b14860a799888"
    for size in [0, 1, 7, 33, 4096, 65_536, 200_001]:
        data = random.Random(size).randbytes(size)
        found = base64.b64decode(checksums.checksum_of("crc32c", data).value)
        assert int.from_bytes(found) == google_crc32c.value(data)


def test_two_fakes_are_served_side_by_side():
    first, second = FakeEnv(), FakeEnv()
    with first.serve_s3() as one, second.serve_s3() as two:
        assert two.environ["AWS_ENDPOINT_URL_S3"] == two.endpoint_url
        requests.put(f"{one.endpoint_url}/bucket/a", b"1")
        requests.put(f"{two.endpoint_url}/bucket/a", b"2")
    assert [env.read_file("s3://bucket/a") for env in (first, second)] == [b"1", b"2"]
    reply = requests.get(f"{one.endpoint_url}/bucket/a")
    assert (reply.status_code, "No FakeEnv is served" in reply.text) == (403, True)
