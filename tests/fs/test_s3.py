"""What is particular to S3, and its behaviour at scale."""

import json
import multiprocessing
import os
import pickle
import random
import subprocess
import sys

import pytest
import s3fs

from tests.support.proxy import Proxy
from tests.support.servers import put_empty_objects, s3_client, s3_options, unique_name
from tfenv import Env, errors


@pytest.fixture
def env(s3_endpoint):
    return Env(storage_options={"s3": s3_options(s3_endpoint)})


@pytest.fixture
def root():
    return f"s3://bucket/{unique_name()}"


@pytest.mark.slow
def test_second_client_is_seen_at_once(env, root, s3_endpoint):
    env.write_file(f"{root}/a", b"1")
    assert env.get_children(root) == ["a"]
    for name in "ab":
        key = f"{root.removeprefix('s3://bucket/')}/{name}"
        s3_client(s3_endpoint).put_object(Bucket="bucket", Key=key, Body=b"grown")
    assert [env.read_file(f"{root}/{name}") for name in env.get_children(root)] == [b"grown"] * 2
    assert env.stat(root.replace("s3:", "s3a:") + "/a").length == 5
    assert abs(env.stat(f"{root}/a").mtime_nsec - env.now_nanos()) < 300e9


@pytest.mark.slow
def test_bucket_is_never_created(env, s3_endpoint):
    for call in (
        env.recursively_create_dir,
        lambda url: env.write_file(url, b""),
        lambda url: env.write_file(url, b"", if_version="1"),
        env.stat,
    ):
        for url in ("s3://typo/a", "s3://typo"):
            with pytest.raises(errors.NotFoundError):
                call(url)
    assert "typo" not in [
        bucket["Name"] for bucket in s3_client(s3_endpoint).list_buckets()["Buckets"]
    ]


@pytest.mark.parametrize("key", ["a?versionId=1", "b/../a", "a" * 1025, "\udc80"], ids=range(4))
def test_key_that_would_be_misread(env, root, key):
    env.write_file(f"{root}/a", b"kept")
    for call in (env.delete_file, env.read_file, lambda url: env.write_file(url, b"")):
        with pytest.raises(errors.InvalidArgumentError):
            call(f"{root}/{key}")
    assert env.read_file(f"{root}/a") == b"kept"


@pytest.mark.slow
def test_denied_delete_says_what_is_left(moto_endpoint):
    env, bucket = Env(storage_options={"s3": s3_options(moto_endpoint)}), unique_name()
    client = s3_client(moto_endpoint)
    client.create_bucket(Bucket=bucket)
    for name in ("free", "held/a", "held/b"):
        env.write_file(f"s3://{bucket}/d/{name}", b"")
    rule = {"Principal": "*", "Action": "s3:DeleteObject", "Effect": "Deny"}
    rule["Resource"] = f"arn:aws:s3:::{bucket}/d/held/*"
    client.put_bucket_policy(Bucket=bucket, Policy=json.dumps({"Statement": [rule]}))
    with pytest.raises(errors.PermissionDeniedError, match="d/held/a") as raised:
        env.delete_recursively(f"s3://{bucket}/d")
    assert (raised.value.undeleted_files, raised.value.undeleted_dirs) == (2, 2)
    assert env.get_children(f"s3://{bucket}/d") == ["held"]


@pytest.mark.slow
def test_wrong_credentials_are_not_absence(seaweed_endpoint, root):
    env = Env(storage_options={"s3": s3_options(seaweed_endpoint, secret="wrong")})
    for call in (env.file_exists, env.is_directory, env.get_matching_paths):
        with pytest.raises(errors.PermissionDeniedError):
            call(root)
    with pytest.raises(errors.PermissionDeniedError):
        list(env.walk("s3://bucket"))


def test_missing_credential_helper_is_not_absence(moto_endpoint, tmp_path, monkeypatch):
    (tmp_path / "config").write_text(f"[profile mine]\ncredential_process = {tmp_path}/typo\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", f"{tmp_path}/config")
    env = Env(storage_options={"s3": {"endpoint_url": moto_endpoint, "profile": "mine"}})
    with pytest.raises(errors.InvalidArgumentError, match=r"local file .*typo"):
        env.file_exists("s3://bucket")


def test_bad_option_names_itself(moto_endpoint):
    env = Env(storage_options={"s3": s3_options(moto_endpoint, colour="red")})
    with pytest.raises(errors.InvalidArgumentError, match="colour"):
        env.stat("s3://bucket/f")


@pytest.mark.slow
def test_registered_s3fs_keeps_its_options(moto_endpoint, root):
    env, extra = Env(), {"Metadata": {"team": "ml"}}
    fs = s3fs.S3FileSystem(**s3_options(moto_endpoint), s3_additional_kwargs=extra)
    env.register_file_system("lake", fs)
    with env.open(root.replace("s3:", "lake:"), "x") as file:
        file.write("data")
    assert (fs.cat_file(root), fs.metadata(root)["team"]) == (b"data", "ml")
    assert env.fs_type("lake://bucket") == "lake"


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_env_survives_fork_and_pickle(env, root):
    env.write_file(f"{root}/parent", b"1")
    work = multiprocessing.get_context("fork").Process
    child = work(target=env.copy_file, args=(f"{root}/parent", f"{root}/child"))
    child.start()
    child.join()
    pickle.loads(pickle.dumps(env)).write_file(f"{root}/copy", b"")
    assert env.get_children(root) == ["child", "copy", "parent"]


@pytest.mark.slow
def test_large_object_is_copied_and_extended_on_the_server(seaweed_endpoint, root):
    data = random.Random(1).randbytes(70 << 20)
    with Proxy(seaweed_endpoint) as proxy:
        env = Env(storage_options={"s3": s3_options(proxy.endpoint)})
        env.write_file(f"{root}/a", data)
        reports = []
        env.copy_file(f"{root}/a", f"{root}/b", progress=lambda *report: reports.append(report))
        with env.new_appendable_file(f"{root}/b") as file:
            file.append(b"end")
        assert not [request for request in proxy.requests if request.startswith("GET /bucket/")]
        assert reports[-1] == (len(data), len(data))
        assert env.read_file(f"{root}/b") == data + b"end"
        env.delete_recursively(root)


@pytest.mark.slow
def test_ten_thousand_keys(seaweed_endpoint, root):
    names = [f"{number:05}" for number in range(10_000)]
    put_empty_objects(seaweed_endpoint, root, names)
    with Proxy(seaweed_endpoint) as proxy:
        env = Env(storage_options={"s3": s3_options(proxy.endpoint)})
        assert env.get_children(root) == names
        env.delete_recursively(root)
        assert not env.file_exists(root)
    assert len(proxy.requests) < 45


@pytest.mark.slow
def test_more_keys_than_a_page_are_renamed(moto_endpoint, root):
    env = Env(storage_options={"s3": s3_options(moto_endpoint)})
    names = [f"{number:04}" for number in range(1005)]
    put_empty_objects(moto_endpoint, f"{root}/old", names)
    env.rename_file(f"{root}/old", f"{root}/new")
    assert list(env.walk(root)) == [(root, ["new"], []), (f"{root}/new", [], names)]
    env.delete_recursively(root)


MEASURE_MEMORY = """
import json, sys
from tfenv import Env

def mib(field):
    line = next(line for line in open("/proc/self/status") if line.startswith(field))
    return int(line.split()[1]) >> 10

options, source, url = json.loads(sys.argv[1])
env = Env(storage_options={"s3": options})
env.write_file(url, b"")
before = mib("VmRSS")
with env.new_writable_file(url, atomic=True) as file:
    for number in range(1024):
        file.append(bytes([number % 256]) * (1 << 20))
assert env.new_random_access_file(url).read((1023 << 20) - 1, 2) == bytes([254, 255])
env.copy_file(source, url)
assert env.stat(url).length == 1 << 30
print(mib("VmHWM") - before)
env.delete_file(url)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_gibibyte_is_written_and_copied_in_little_memory(seaweed_endpoint, root, tmp_path):
    source = tmp_path / "sparse"
    source.touch()
    os.truncate(source, 1 << 30)
    arguments = json.dumps([s3_options(seaweed_endpoint), str(source), root])
    extra_mib = int(subprocess.check_output([sys.executable, "-c", MEASURE_MEMORY, arguments]))
    print(f"extra memory: {extra_mib} MiB")
    assert extra_mib < 100
