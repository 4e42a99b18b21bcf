"""The path objects of pathlib, universal-pathlib, cloudpathlib and etils, as arguments."""

import errno
import os
import random
import subprocess
import sys
from pathlib import Path, PurePosixPath

import cloudpathlib
import pytest
from etils import epath
from upath import UPath

from tests.support.namespace import ROOT
from tests.support.servers import KEY, SECRET, s3_client, s3_options, unique_name
from tfenv import Env, gfile
from tfenv.errors import InvalidArgumentError
from tfenv.testing import FakeEnv

KINDS = [UPath, cloudpathlib.CloudPath, epath.Path]
each_kind = pytest.mark.parametrize("kind", KINDS, ids=["upath", "cloudpathlib", "epath"])


@pytest.fixture(autouse=True)
def stay_on_loopback(moto_endpoint, monkeypatch, tmp_path):
    monkeypatch.setenv("AWS_ENDPOINT_URL", moto_endpoint)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", KEY)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    monkeypatch.delenv("AWS_ENDPOINT_URL_S3", raising=False)
    monkeypatch.setattr(cloudpathlib.S3Client, "_default_client", None)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def s3_env(moto_endpoint):
    return Env(storage_options={"s3": s3_options(moto_endpoint)})


@pytest.fixture(params=["s3", "fake"])
def env(request, s3_env):
    return s3_env if request.param == "s3" else FakeEnv()


@pytest.fixture
def url():
    return f"s3://bucket/{unique_name()}"


def cloud_client(endpoint):
    return cloudpathlib.S3Client(KEY, SECRET, endpoint_url=endpoint)


@pytest.mark.slow
@each_kind
def test_an_object_means_its_url(env, kind, url, monkeypatch):
    monkeypatch.setattr(cloudpathlib.CloudPath, "__fspath__", lambda self: pytest.fail("A cache"))
    top = kind(url)
    env.recursively_create_dir(top / "d")
    env.write_file(top / "d" / "a b#1%20", b"data")
    assert env.read_file(f"{url}/d/a b#1%20") == b"data"
    env.rename_file(top / "d" / "a b#1%20", top / "a")
    env.copy_file(top / "a", top / "b")
    with env.open(top / "b") as file:
        assert file.read() == "data"
    with env.local_path(top / "c.txt", "w") as name:
        Path(name).write_text("more")
    assert env.file_info(top / "a").path == f"{url}/a"
    assert sorted(info.path for info in env.list_files(top)) == [
        f"{url}/{name}" for name in ("a", "b", "c.txt")
    ]
    assert next(env.walk(top)) == (url, ["d"], ["a", "b", "c.txt"])
    assert env.get_matching_paths(top / "*.txt") == [f"{url}/c.txt"]
    assert env.fs_type(top) == "s3"
    env.delete_recursively(top)
    assert not env.file_exists(url)
    assert os.listdir() == []


@each_kind
def test_faults_and_put_object_take_them(kind, url, moto_endpoint):
    env = FakeEnv()
    env.put_object(kind(url) / "a", b"data")
    assert env.read_file(f"{url}/a") == b"data"
    env.faults.add("read", kind(url) / "*", error=errno.EACCES)
    with pytest.raises(PermissionError):
        env.read_file(f"{url}/a")
    with pytest.raises(InvalidArgumentError, match="Only a local path"):
        env.mount(kind(url))
    listing = s3_client(moto_endpoint).list_objects_v2(Bucket="bucket", Prefix=url.split("/")[-1])
    assert listing["KeyCount"] == 0


@pytest.mark.parametrize("url", ["gs://b/d/k", "az://b/d/k", "s3://b/d/k"])
@each_kind
def test_other_stores(kind, url):
    if kind is cloudpathlib.CloudPath and url.startswith("az"):
        pytest.importorskip("azure.storage.filedatalake")
    env = FakeEnv()
    env.write_file(kind(url), b"data")
    assert env.read_file(url) == b"data"
    assert cloudpathlib.S3Client._default_client is None  # Building one looks for credentials.


def test_any_key_keeps_its_spelling():
    env, rng = FakeEnv(), random.Random(0)
    for _ in range(100):
        url = "s3://b/k" + "".join(rng.choices("a é#%20?&=[]*~+@;,", k=6))
        env.write_file(url, b"")
        assert [env.file_info(kind(url)).path for kind in KINDS] == [url] * 3


def test_local_forms_are_local_paths(tmp_path):
    env, name = Env(), str(tmp_path / "a b%20")
    env.write_file(name, b"data")
    forms = [UPath(name), UPath("a b%20"), UPath(f"file://{name}"), UPath(f"local://{name}")]
    forms += [UPath(f"file://{name}").relative_to(UPath(f"file://{tmp_path}"))]
    forms += [epath.Path(name), epath.Path("a b%20"), cloudpathlib.AnyPath(name)]
    assert [env.read_file(form) for form in forms] == [b"data"] * len(forms)


@pytest.mark.parametrize("make", [Path, PurePosixPath, lambda url: epath.Path(Path(url))])
@pytest.mark.parametrize(
    "url", ["s3://b", "S3://b", "gcs://b", "https://h", "file:///tmp", "mine://b", "s3://"]
)
def test_a_pathlib_path_that_was_a_url_is_refused(make, url):
    for env in (Env(), FakeEnv()):
        env.register_file_system("mine", FakeEnv().get_file_system("s3"))
        for path in (make(url), make(url) / "run"):
            with pytest.raises(InvalidArgumentError, match="keep the URL in a str or a UPath"):
                env.recursively_create_dir(path)
    assert os.listdir() == []


def test_the_refusal_shows_no_password():
    with pytest.raises(InvalidArgumentError) as caught:
        FakeEnv().read_file(Path("sftp://me:hunter2@host/a"))
    assert "hunter2" not in repr(caught.value) + str(caught.value)


@pytest.mark.parametrize(
    "path", [Path("12:30/x"), Path("notes:/x"), Path("s3:x"), Path("d/s3:/b"), "./s3:/b", "s3:/b"]
)
def test_a_name_with_a_colon_just_works(path):
    for env in (Env(), FakeEnv()):
        env.recursively_create_dir(path)
        assert env.is_directory(f"./{path}")
    assert os.path.isdir(path)


def test_the_envs_options_count_and_not_the_objects(s3_env, url):
    s3_env.write_file(UPath(url, endpoint_url="http://127.0.0.1:1"), b"data")
    assert s3_env.read_file(cloud_client("http://127.0.0.1:1").CloudPath(url)) == b"data"


@each_kind
def test_gfile_takes_them(fake_env, kind, url):
    with gfile.GFile(kind(url) / "a.txt", "w") as file:
        file.write("data")
    assert gfile.glob(kind(url) / "*.txt") == [file.name] == [f"{url}/a.txt"]
    assert gfile.listdir(kind(url)) == ["a.txt"]
    assert gfile.join(kind(url), "b") == f"{url}/b"


def test_an_sftp_upath_keeps_its_server(sftp_server):
    options, folder = sftp_server
    address = {name: options[name] for name in ("host", "port", "username", "password")}
    rest = {name: value for name, value in options.items() if name not in address}
    name = unique_name()
    env = Env(storage_options={"sftp": {**rest, "host": "127.0.0.1", "port": 1}})
    env.write_file(UPath(f"sftp:///{name}", **address), b"data")
    assert (folder / name).read_bytes() == b"data"
    fake = FakeEnv()
    fake.write_file(UPath("ssh://one/a"), b"data")
    assert fake.file_exists("sftp://one/a") and not fake.file_exists("sftp://two/a")
    assert fake.fs_type(UPath("sftp:///", host="::1", port=22)) == "sftp"


def test_an_azure_upath_keeps_its_account():
    env, url = FakeEnv(), "abfs://c@one.dfs.core.windows.net/k"
    env.write_file(UPath(url), b"data")
    assert env.read_file(url) == b"data"
    assert not env.file_exists(UPath("az://c/k", account_name="two"))


@pytest.mark.parametrize(
    "path",
    [
        lambda: UPath("simplecache::s3://bucket/k"),
        lambda: UPath("zip://a::x.zip"),
        lambda: UPath("data:text/plain,hi"),
        lambda: UPath("s3://bucket/d/k").relative_to(UPath("s3://bucket/d")),
    ],
)
def test_a_upath_that_no_url_stands_for_is_refused(env, path):
    with pytest.raises(InvalidArgumentError, match="no URL says where it leads"):
        env.write_file(path(), b"data")
    assert os.listdir() == []


def test_none_of_the_libraries_is_imported():
    code = """if True:
        import pathlib, sys, tfenv
        tfenv.Env().stat(pathlib.Path("."))
        assert not {"upath", "cloudpathlib", "etils", "fsspec"} & set(sys.modules)"""
    subprocess.run([sys.executable, "-c", code], check=True, cwd=ROOT)
