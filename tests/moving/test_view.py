"""The view's copies, moves and transactions."""

import os
import resource
import tracemalloc

import pytest
from fsspec.callbacks import Callback

from tests.support.azurite import azure_options
from tests.support.places import fill, on, tree
from tests.support.proxy import Proxy
from tests.support.servers import s3_options, unique_name
from tfenv import Env, errors


def view(place):
    env, root = place
    fs = env.as_fsspec(root.partition("://")[0] if "://" in root else "file")
    return fs, fs._strip_protocol(root)


@pytest.mark.parametrize("call", ["mv", "copy", "get"])
@pytest.mark.parametrize("src", [["bucket/a/x", "bucket/b/x"], "bucket/t/"])
def test_two_sources_never_share_a_destination(fake_env, tmp_path, call, src):
    keys = ["t//x", "t/x"] if isinstance(src, str) else ["a/x", "b/x"]
    for key in keys:
        fake_env.put_object(f"s3://bucket/{key}", key.encode())
    fake_env.put_object("s3://bucket/out/other", b"other")
    dst = f"{tmp_path}/" if call == "get" else "bucket/out/"
    with pytest.raises(errors.AlreadyExistsError):
        getattr(fake_env.as_fsspec("s3"), call)(src, dst, recursive=True)
    assert {key.encode() for key in keys} <= set(tree(fake_env, "s3://bucket").values())


@on("local", "fake", "fake-s3")
@pytest.mark.parametrize("call", ["mv", "copy"])
def test_a_tree_that_goes_into_its_parent_overwrites_nothing_too_soon(place, call):
    fs, top = view(place)
    fill(*place, {"a/x": b"outer", "a/a/x": b"inner"})
    getattr(fs, call)(f"{top}/a/", f"{top}/", recursive=True)
    assert tree(*place) == {"x": b"outer", "a/x": b"inner"} | (
        {"a/a/x": b"inner"} if call == "copy" else {}
    )


@on("local", "fake-s3")
def test_a_rotation_works_in_any_order_and_a_swap_is_refused(place):
    fs, top = view(place)
    fill(*place, {"1": b"1", "2": b"2"})
    fs.mv([f"{top}/1", f"{top}/2"], [f"{top}/2", f"{top}/3"])
    with pytest.raises(errors.FailedPreconditionError, match="another source"):
        fs.mv([f"{top}/2", f"{top}/3"], [f"{top}/3", f"{top}/2"])
    assert tree(*place) == {"2": b"1", "3": b"2"}


@pytest.mark.parametrize("src", ["bucket/d/", "bucket/d/*", "bucket/d/**"])
def test_get_writes_through_no_link(fake_env, tmp_path, src):
    fill(fake_env, "s3://bucket/d", {"f": b"new", "e/f": b"new"})
    fill(Env(), str(tmp_path), {"outside/f": b"kept", "dst/other": b""})
    (tmp_path / "dst/f").symlink_to("../outside/f")
    (tmp_path / "dst/e").symlink_to("../outside")
    with pytest.raises(errors.FailedPreconditionError, match="link"):
        fake_env.as_fsspec("s3").get(src, f"{tmp_path}/dst/", recursive=True)
    assert tree(Env(), f"{tmp_path}/outside") == {"f": b"kept"}


def test_a_name_with_brackets_never_means_another_file(fake_env, tmp_path):
    fs = fake_env.as_fsspec("s3")
    fill(fake_env, "s3://bucket", {"data[1].csv": b"", "data1.csv": b"kept"})
    fill(Env(), str(tmp_path), {"run[1]/f": b"meant", "run1/f": b"other", "run2/f": b""})
    fs.rm("bucket/data[1].csv")
    fs.put(f"{tmp_path}/run[1]", "bucket/up", recursive=True)
    for call in (
        lambda: fs.rm("bucket/data[1].csv"),
        lambda: fs.rm("bucket/data[0-9].csv"),
        lambda: fs.mv("bucket/data[1].csv", "bucket/moved"),
        lambda: fs.put(f"{tmp_path}/run[2]", "bucket/up2", recursive=True),
    ):
        with pytest.raises(errors.InvalidArgumentError, match="glob"):
            call()
    assert tree(fake_env, "s3://bucket") == {"data1.csv": b"kept", "up/f": b"meant"}


@pytest.mark.parametrize("server", ["moto", "azurite"])
def test_a_copy_is_made_on_the_server(request, server):
    scheme, options = ("s3", s3_options) if server == "moto" else ("az", azure_options)
    with Proxy(request.getfixturevalue(f"{server}_endpoint")) as proxy:
        fs, top = (
            Env(storage_options={scheme: options(proxy.endpoint)}).as_fsspec(scheme),
            f"bucket/{unique_name()}",
        )
        fs.pipe(f"{top}/d/f", bytes(1000))
        proxy.received.clear()
        fs.copy(f"{top}/d/f", f"{top}/g")
        fs.copy(f"{top}/d", f"{top}/e", recursive=True)
        assert max(each.length for each in proxy.received) == 0
        assert fs.cat(f"{top}/g") == fs.cat(f"{top}/e/f") == bytes(1000)


def test_a_callback_counts_the_files(fake_env, tmp_path):
    fill(fake_env, "s3://bucket/d", {"a": b"1", "e/b": b"22"})
    fake_env.as_fsspec("s3").get("bucket/d", str(tmp_path), True, callback := Callback())
    assert (callback.size, callback.value) == (2, 2)


@on("local", "fake-s3")
def test_every_change_in_a_transaction_is_held_back(place, tmp_path):
    fs, top = view(place)
    top, place = f"{top}/in", (place[0], f"{place[1]}/in")
    before = tree(place[0], fill(*place, {"a": b"1", "b": b"2", "c": b"3"}))
    (tmp_path / "local").write_bytes(b"4")

    def work():
        fs.copy(f"{top}/a", f"{top}/copy")
        fs.mv(f"{top}/b", f"{top}/moved")
        fs.rm(f"{top}/c")
        fs.put(f"{tmp_path}/local", f"{top}/put")
        with fs.open(f"{top}/a", "ab") as file:
            file.write(b"+")
        assert tree(*place) == before

    with pytest.raises(KeyError), fs.transaction:
        work()
        raise KeyError
    assert tree(*place) == before
    with fs.transaction:
        work()
        fs.touch(f"{top}/put", truncate=False)
        with pytest.raises(errors.FailedPreconditionError, match="inside another"), fs.transaction:
            pytest.fail("The block ran")
    assert tree(*place) == {"a": b"1+", "copy": b"1", "moved": b"2", "put": b"4"}


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["file", "memory"])
def test_a_large_transaction_is_bounded(tmp_path, scheme):
    fs, limits = Env().as_fsspec(scheme), resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) + 200, limits[1]))
    tracemalloc.start()
    try:
        with fs.transaction:
            for number in range(400):
                fs.pipe(f"{tmp_path}/{number}", bytes(50_000))
            assert tracemalloc.get_traced_memory()[0] < 5_000_000
    finally:
        tracemalloc.stop()
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert len(fs.ls(str(tmp_path))) == 400
    fs.rm(str(tmp_path), recursive=True)
