"""A move deletes only what it has carried, and keeps what `mv` keeps."""

import os
import shutil
import tempfile
from pathlib import Path

import pytest

from tests.support.azurite import azure_options
from tests.support.places import fill, new_place, tree
from tests.support.proxy import Proxy, Reply
from tests.support.servers import s3_client, s3_options, unique_name
from tfenv import Env, errors, use_env
from tfenv.cli import main
from tfenv.fs import ForwardingFileSystem


def move(env, *paths):
    with use_env(env):
        return main(["mv", *map(str, paths)])


def test_a_link_is_moved_with_the_file_that_it_leads_to(tmp_path):
    (top := tmp_path / "top").mkdir()
    names = [f"{number}{kind}" for number in range(100) for kind in ("a", "z")]
    for number in range(100):
        (top / f"{number}a").write_bytes(b"data")
    for number in range(100):
        (top / f"{number}z").symlink_to("0a")
    assert move(env := Env(), top, moved := f"memory://{unique_name()}") == 0
    assert tree(env, moved) == dict.fromkeys(names, b"data") and not top.exists()


def test_a_link_to_a_directory_is_not_moved_to_a_store_as_an_empty_one(tmp_path, capsys):
    fill(env := Env(), str(tmp_path), {"d/f": b"data"})
    (tmp_path / "link").symlink_to("d")
    assert move(env, tmp_path / "link", moved := f"memory://{unique_name()}") == 1
    assert "A link to a directory" in capsys.readouterr().err
    assert not env.file_exists(moved) and (tmp_path / "link/f").read_bytes() == b"data"


@pytest.mark.parametrize(
    "kind", ["local", "fake", "fake-s3", "fake-sftp", "s3", "sftp", "gcs", "azure"]
)
@pytest.mark.parametrize("name", ["d", "d/f"])
def test_a_source_that_is_rewritten_after_its_copy_stays(request, kind, name):
    env, root = new_place(request, kind)
    fill(env, root, {"d/f": b"old"})

    class Slow(ForwardingFileSystem):
        def open_write(self, path, mode, **details):
            writer = super().open_write(path, mode, **details)
            close = writer.close
            writer.close = lambda: (close(), env.write_file(f"{root}/d/f", b"new"))
            return writer

    env.register_file_system("memory", Slow(env.get_file_system("memory")))
    assert move(env, f"{root}/{name}", f"memory://{unique_name()}") == 1
    assert tree(env, root) == {"d/f": b"new"}


def test_the_deletion_of_an_object_has_a_condition(minio_endpoint, tmp_path):
    key = unique_name()
    with Proxy(minio_endpoint) as proxy:
        env = Env(storage_options={"s3": s3_options(proxy.endpoint)})
        env.write_file(f"s3://bucket/{key}", b"old")
        version = env.file_info(f"s3://bucket/{key}").version
        proxy.on("^DELETE", 412, times=2)  # The second try spells the ETag as Ceph wants it.
        assert move(env, f"s3://bucket/{key}", tmp_path / "f") == 1
        sent = [each.headers["If-Match"] for each in proxy.received if "DELETE" in each.request]
        assert sent == [f'"{version}"', version] and env.file_exists(f"s3://bucket/{key}")


@pytest.fixture
def other_disk(tmp_path):
    folder = Path(tempfile.mkdtemp(dir="/dev/shm"))
    if folder.stat().st_dev == tmp_path.stat().st_dev:
        pytest.skip("/dev/shm is no other disk")
    yield folder
    shutil.rmtree(folder)


def described(top):
    found = {}
    for path in [top, *top.rglob("*")]:
        status = path.lstat()
        content = os.readlink(path) if path.is_symlink() else path.is_file() and path.read_bytes()
        links = status.st_nlink if path.is_file() else 0
        found[path.relative_to(top)] = (
            content,
            status.st_mode,
            status.st_uid,
            status.st_mtime_ns,
            links,
        )
    return found


def test_a_move_between_disks_keeps_what_mv_keeps(tmp_path, other_disk):
    top = Path(fill(Env(), f"{tmp_path}/private", {"old": b"1", "d/run": bytes(300_000)}))
    (top / "empty").mkdir(0o750)
    os.link(top / "old", top / "d/twin")
    for name, target in {"to-file": "old", "to-dir": "d", "broken": "no"}.items():
        (top / name).symlink_to(target)
    for number, path in enumerate([top, *top.rglob("*")]):
        if os.geteuid() == 0:
            os.lchown(path, 1234, 1234)
        os.utime(path, ns=(number, 10**17 + number), follow_symlinks=False)
    (top / "d/run").chmod(0o4750)
    top.chmod(0o700)
    before = described(top)
    assert move(Env(), top, other_disk / "moved") == 0
    assert described(other_disk / "moved") == before and not top.exists()
    assert move(Env(), other_disk / "moved/broken", tmp_path) == 0
    assert os.readlink(tmp_path / "broken") == "no"


@pytest.mark.parametrize("offsets", [[], [0], [1 << 20, 3 << 20], [(4 << 20) - 1]], ids=str)
def test_holes_stay_holes(tmp_path, other_disk, offsets):
    with open(tmp_path / "f", "wb") as file:
        file.truncate(4 << 20)
        for offset in offsets:
            os.pwrite(file.fileno(), b"x", offset)
    content = (tmp_path / "f").read_bytes()
    assert move(Env(), tmp_path / "f", other_disk) == 0
    assert (other_disk / "f").read_bytes() == content and (other_disk / "f").stat().st_blocks < 512


def test_a_pipe_stops_a_move_and_nothing_is_deleted(tmp_path, other_disk):
    fill(Env(), f"{tmp_path}/d", {"f": b"1"})
    os.mkfifo(tmp_path / "d/pipe")
    assert move(Env(), tmp_path / "d", other_disk / "d") == 1
    assert sorted(os.listdir(tmp_path / "d")) == ["f", "pipe"]


class TestWhatAnS3RenameKeeps:
    KEY = {"ServerSideEncryption": "aws:kms", "SSEKMSKeyId": "its-own-key"}  # noqa: RUF012

    @pytest.fixture
    def rig(self, moto_endpoint):
        with Proxy(moto_endpoint) as proxy:
            env = Env(storage_options={"s3": s3_options(proxy.endpoint)})
            yield env, proxy, s3_client(moto_endpoint), unique_name()

    @staticmethod
    def head(length=1, **headers):
        return Reply(
            200,
            bytes(length),
            {"ETag": '"e"', **{k.replace("_", "-"): v for k, v in headers.items()}},
        )

    @pytest.mark.parametrize("name", ["d", "d/f"])
    @pytest.mark.parametrize("overwrite", [True, False])
    def test_its_own_key(self, rig, name, overwrite):
        env, _, client, top = rig
        client.put_object(Bucket="bucket", Key=f"{top}/d/f", Body=b"1", **self.KEY)
        env.rename_file(
            f"s3://bucket/{top}/{name}", f"s3://bucket/{top}/e{name[1:]}", overwrite=overwrite
        )
        reply = client.head_object(Bucket="bucket", Key=f"{top}/e/f")
        assert {each: reply[each] for each in self.KEY} == self.KEY

    def test_tags_that_may_not_be_read_keep_the_source(self, rig):
        env, proxy, client, top = rig
        client.put_object(Bucket="bucket", Key=top, Body=b"1")
        proxy.on("^GET.*tagging", 403)
        with pytest.raises(errors.PermissionDeniedError, match="GetObjectTagging"):
            env.rename_file(f"s3://bucket/{top}", f"s3://bucket/{top}2", overwrite=False)
        assert env.file_exists(f"s3://bucket/{top}") and not env.file_exists(f"s3://bucket/{top}2")

    def test_on_aws_the_copy_is_one_request_which_keeps_annotations(self, rig):
        env, proxy, client, top = rig
        client.put_object(Bucket="bucket", Key=top, Body=b"1")
        etag = client.head_object(Bucket="bucket", Key=top)["ETag"]
        proxy.on(f"^HEAD /bucket/{top}$", self.head(Server="AmazonS3", ETag=etag), times=2)
        env.rename_file(f"s3://bucket/{top}", f"s3://bucket/{top}2", overwrite=False)
        [put] = [each.headers for each in proxy.received if each.request.startswith("PUT")]
        assert (put["x-amz-copy-source"], put["If-None-Match"]) == (f"bucket/{top}", "*")

    @pytest.mark.parametrize(
        ("bucket", "kind"), [("bucket", "GLACIER"), ("fast--az1--x-s3", "EXPRESS_ONEZONE")]
    )
    def test_no_class_is_sent_that_would_spoil_the_copy(self, rig, bucket, kind):
        _, proxy, _, top = rig
        config = {"s3": {"addressing_style": "path"}}
        env = Env(storage_options={"s3": s3_options(proxy.endpoint, config_kwargs=config)})
        session = b"<CreateSessionResult><Credentials><AccessKeyId>a</AccessKeyId><SecretAccessKey>b</SecretAccessKey><SessionToken>c</SessionToken><Expiration>2100-01-01T00:00:00Z</Expiration></Credentials></CreateSessionResult>"  # noqa: E501
        proxy.on("^GET.*session", Reply(200, session), times=9)
        proxy.on(f"^HEAD /{bucket}/{top}$", self.head(x_amz_storage_class=kind))
        proxy.on("^PUT", Reply(200, b"<CopyObjectResult/>"))
        env.copy_file(f"s3://{bucket}/{top}", f"s3://bucket/{top}2")
        [put] = [each.headers for each in proxy.received if each.request.startswith("PUT")]
        assert put["x-amz-copy-source"] and put["x-amz-storage-class"] is None


def test_azure_tags_that_may_not_be_read_keep_the_source(azurite_endpoint):
    with Proxy(azurite_endpoint) as proxy:
        env = Env(storage_options={"az": azure_options(proxy.endpoint)})
        env.write_file(url := f"az://bucket/{unique_name()}", b"1")
        tagged = Reply(200, b"1", {"ETag": env.file_info(url).version, "x-ms-tag-count": "1"})
        proxy.on(f"^HEAD .*/{url[5:]}$", tagged)
        proxy.on("^GET.*comp=tags", 403)
        with pytest.raises(errors.PermissionDeniedError):
            env.rename_file(url, url + "2")
        assert env.file_exists(url) and not env.file_exists(url + "2")
