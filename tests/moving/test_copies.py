"""A copy is one whole version of its source, and brings its attributes."""

import os

import pytest

from tests.support.places import fill, on, tree
from tests.support.wrappers import Optionless, wrap
from tfenv import Env, errors, use_env
from tfenv.cli import main
from tfenv.fs import WriteOptions
from tfenv.testing import FakeEnv

LENGTH = 9 << 20  # A copy of this much takes two reads.


def midway(change):
    """Return a `progress` that makes a change once, after the first bytes have been copied."""
    changes = [change]
    return lambda done, total: changes and changes.pop()()


@on("local", "fake", "fake-sftp", "sftp")
@pytest.mark.parametrize("to_store", [False, True])
@pytest.mark.parametrize("more", [0, 5])
def test_a_file_that_is_rewritten_in_place_is_not_copied(place, to_store, more):
    env, root = place
    src, dst = f"{root}/src", f"memory://{id(env)}/dst" if to_store else f"{root}/dst"
    env.write_file(src, b"a" * LENGTH)
    env.write_file(dst, b"kept")

    def rewrite():
        with env.open(src, "r+b") as file:
            file.write(b"b" * (LENGTH + more))

    with pytest.raises(errors.AbortedError, match="changed while"):
        env.copy_file(src, dst, progress=midway(rewrite))
    assert env.read_file(dst) == b"kept"
    assert [name for name in env.get_children(root) if name.startswith(".")] == []


@on("local", "fake", "fake-sftp")
@pytest.mark.parametrize("to_store", [False, True])
def test_a_file_that_only_grows_is_copied(place, to_store):
    env, root = place
    src, dst = f"{root}/src", f"memory://{id(env)}/dst" if to_store else f"{root}/dst"
    env.write_file(src, b"a" * LENGTH)

    def append():
        with env.open(src, "ab") as file:
            file.write(b"more")

    env.copy_file(src, dst, progress=midway(append))
    assert env.read_file(dst) in (b"a" * LENGTH, b"a" * LENGTH + b"more")


def test_a_change_of_bits_does_not_stop_a_copy_and_proc_is_read_to_its_end(tmp_path):
    (src := tmp_path / "src").write_bytes(b"data")
    Env().copy_file(src, tmp_path / "dst", progress=midway(lambda: src.chmod(0o600)))
    Env().copy_file("/proc/version", tmp_path / "version")
    assert (tmp_path / "dst").read_bytes() == b"data"
    assert (tmp_path / "version").read_bytes() == Env().read_file("/proc/version") != b""


def write_with_attributes(env, url):
    options = WriteOptions(
        content_type="text/csv", metadata={"by": "Zoë"}, headers={"Content-Encoding": "gzip"}
    )
    writer = env.get_file_system(url.partition(":")[0]).open_write(url, "w", options=options)
    writer.write(b"data")
    writer.close()
    return "text/csv", {"by": "Zoë"}, {"Content-Encoding": "gzip"}


def attributes(env, url):
    info = env.file_info(url)
    return info.content_type, info.metadata, info.headers


@on("fake-s3", "s3", "gcs", "azure")
def test_attributes_travel_between_stores(place):
    env, root = place
    env.register_file_system("far", FakeEnv().get_file_system("gs"))
    expected = write_with_attributes(env, f"{root}/d/f")
    env.copy_tree(f"{root}/d", "far://bucket/d")
    env.copy_file("far://bucket/d/f", f"{root}/back")
    assert attributes(env, "far://bucket/d/f") == attributes(env, f"{root}/back") == expected


def test_a_file_with_no_type_gets_one_from_its_name(fake_env, tmp_path):
    files = {"index.html": b"<p>", "a.tar.gz": b"", "plain": b""}
    fill(fake_env, "/tmp/site", files)
    fill(Env(), str(tmp_path), files)
    fake_env.copy_tree("/tmp/site", "s3://bucket/tree")
    fake_env.as_fsspec("s3").put(f"{tmp_path}/", "bucket/view", recursive=True)
    with use_env(fake_env):
        assert main(["cp", *(f"/tmp/site/{name}" for name in files), "s3://bucket/cp/"]) == 0
    for top in ("tree", "view", "cp"):
        found = [attributes(fake_env, f"s3://bucket/{top}/{name}") for name in files]
        assert found == [("text/html", {}, {}), ("application/gzip", {}, {}), (None, {}, {})]


@on("fake-s3", "s3", "gcs", "azure")
def test_a_copy_through_a_wrapper_with_no_options_keeps_them_too(place):
    env, root = place
    expected = write_with_attributes(env, f"{root}/f")
    wrap(env, root.partition(":")[0], Optionless)
    env.copy_file(f"{root}/f", f"{root}/g")
    assert (env.read_file(f"{root}/g"), attributes(env, f"{root}/g")) == (b"data", expected)


@pytest.mark.parametrize("key", ["t/docs/", "t/"])
def test_an_object_with_a_directorys_name_and_content_is_never_lost(fake_env, key):
    fake_env.put_object(f"s3://bucket/{key}", b"content")
    fake_env.put_object("s3://bucket/t/docs/f", b"f")
    with pytest.raises(errors.FailedPreconditionError, match=key):
        fake_env.copy_tree("s3://bucket/t", "/tmp/copy")
    assert tree(fake_env, "/tmp/copy") == {"docs/f": b"f"}
    assert main(["mv", "s3://bucket/t", "/tmp/moved"]) == 1
    fake_env.delete_file("s3://bucket/t/docs/f")
    with pytest.raises(errors.FailedPreconditionError, match="not empty"):
        fake_env.delete_dir(f"s3://bucket/{key}")


def test_an_empty_object_that_stands_for_a_folder_is_one(fake_env):
    fake_env.put_object("s3://bucket/t/p", b"", content_type="application/x-directory")
    for key in ("p.txt", "p/q", "r"):
        fake_env.put_object(f"s3://bucket/t/{key}", b"")
    fake_env.copy_tree("s3://bucket/t", "/tmp/copy")
    assert main(["mv", "s3://bucket/t", "/tmp/moved"]) == 0
    for top in ("copy", "moved"):
        assert tree(fake_env, f"/tmp/{top}").keys() == {"p.txt", "p/q", "r"}
    assert fake_env.get_children("s3://bucket") == []


@pytest.mark.parametrize("call", ["delete_file", "delete_recursively"])
def test_deleting_an_untidy_key_twice_spares_the_tidy_one(fake_env, call):
    for key in ("d//x", "d/x"):
        fake_env.put_object(f"s3://bucket/{key}", key.encode())
    getattr(fake_env, call)("s3://bucket/d//x")
    with pytest.raises(errors.InvalidArgumentError, match="spell it that way"):
        getattr(fake_env, call)("s3://bucket/d//x", missing_ok=True)
    assert tree(fake_env, "s3://bucket") == {"d/x": b"d/x"}


def test_a_link_to_a_directory_is_a_link_or_a_failure(tmp_path):
    env = Env()
    fill(env, f"{tmp_path}/src", {"private/f": b"1"})
    (tmp_path / "src/private").chmod(0o700)
    (tmp_path / "src/link").symlink_to("private")
    env.as_fsspec().put(f"{tmp_path}/src", f"{tmp_path}/dst", recursive=True)
    assert os.readlink(tmp_path / "dst/link") == "private"
    assert (tmp_path / "dst/private").stat().st_mode & 0o777 == 0o700
    for copy in (
        lambda url: env.copy_tree(tmp_path / "src", url),
        lambda url: env.as_fsspec("memory").put(f"{tmp_path}/src/", url, recursive=True),
    ):
        with pytest.raises(errors.FailedPreconditionError, match="link to a directory"):
            copy(url := f"memory://{id(copy)}{tmp_path}")
        assert tree(env, url) == {"private/f": b"1"}
