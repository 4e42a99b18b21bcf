"""`Env.as_fsspec`: what it promises beyond fsspec's conformance suite."""

import errno
import gzip
import io
import pickle
import subprocess
import sys
import zipfile

import fsspec
import pytest

from tests.support.places import EVERYWHERE, on, tree
from tests.support.proxy import Proxy
from tests.support.servers import put_empty_objects, s3_client, s3_options, unique_name
from tests.support.wrappers import HandWritten, wrap
from tfenv import Env, errors
from tfenv.fs import ForwardingFileSystem
from tfenv.testing import FakeEnv


def view(place):
    env, root = place
    fs = env.as_fsspec(root.partition("://")[0] if "://" in root else "file")
    return fs, fs._strip_protocol(root)


@pytest.mark.slow
@on(*EVERYWHERE, "seaweed")
def test_the_usual_calls(place):
    (env, root), (fs, top) = place, view(place)
    fs.pipe({f"{top}/d/e/a.txt": b"one\ntwo\n", f"{root}/d/b é#?.txt": b"22"})
    with fs.open(f"{top}/c.gz", "wt", compression="infer") as file:
        file.write("zipped")
    with fs.open(f"{top}/d/e/a.txt", "ab") as file:
        file.write(b"end")
    assert gzip.decompress(env.read_file(f"{root}/c.gz")) == b"zipped"
    assert fs.ls(top, detail=False) == [f"{top}/c.gz", f"{top}/d"]
    assert [(each["name"], each["type"], each["size"]) for each in fs.listdir(f"{root}/d/")] == [
        (f"{top}/d/b é#?.txt", "file", 2),
        (f"{top}/d/e", "directory", 0),
    ]
    assert fs.ls(f"{top}/c.gz", detail=False) == fs.find(f"{top}/c.gz") == [f"{top}/c.gz"]
    assert fs.glob(f"{top}/**/*.txt") == fs.find(f"{top}/d") == sorted(fs.du(f"{top}/d", False))
    assert fs.find(top, maxdepth=1, withdirs=True) == [top, f"{top}/c.gz", f"{top}/d"]
    assert [row[1:] for row in fs.walk(f"{top}/d")] == [(["e"], ["b é#?.txt"]), ([], ["a.txt"])]
    path = f"{top}/d/e/a.txt"
    assert fs.cat_ranges([path] * 4, [1, -3, 5, 99], [3, None, -4, None]) == [
        b"ne",
        b"end",
        b"wo",
        b"",
    ]
    with fs.open(path) as file:
        assert (file.size, file.readline(), file.read(2)) == (11, b"one\n", b"tw")
        assert list(file) == [b"o\n", b"end"]
    assert abs(fs.modified(path).timestamp() - env.now_seconds()) < 60
    assert env.read_file(fs.unstrip_protocol(path)) == fs.cat(path)
    key = fs.ukey(path)
    fs.pipe(path, b"other")
    assert fs.ukey(path) != key
    fs.mv(f"{top}/d", f"{top}/new/place", recursive=True)
    fs.mv(f"{top}/c.gz", f"{top}/new")
    fs.mv(f"{top}/new/place/e", f"{top}/new", recursive=True)
    assert tree(env, root).keys() == {"new/c.gz", "new/e/a.txt", "new/place/b é#?.txt"}
    assert fs.find(f"{top}/missing") == [] and not fs.exists(f"{top}/new/c.gz/below")
    fs.rm(f"{top}/new", recursive=True)
    assert tree(env, root) == {}


def test_a_web_server(http_server):
    (http_server[1] / (name := unique_name())).mkdir()
    (http_server[1] / name / "a.txt").write_bytes(b"data")
    fs, top = Env().as_fsspec("http"), f"{http_server[0]}/{name}"
    assert fs.cat(f"{top}/a.txt?x=1") == b"data" and fs.cat_file(f"{top}/a.txt", 1, 3) == b"at"
    assert fs.glob(f"{top}/*.txt") == [f"{top}/a.txt"]


@on("local", "fake", "fake-s3")
def test_a_name_that_looks_like_a_pattern_is_that_file(place):
    fs, top = view(place)
    fs.pipe({f"{top}/data[1].csv": b"meant", f"{top}/data1.csv": b"other"})
    fs.copy(f"{top}/data[1].csv", f"{top}/copy")
    assert fs.cat(f"{top}/data[1].csv") == fs.cat(f"{top}/copy") == b"meant"
    fs.rm(f"{top}/data[1].csv")
    assert tree(*place) == {"data1.csv": b"other", "copy": b"meant"}


def closed_in_any_case(fs, path):
    return fsspec.core.OpenFile(fs, path, "wt", compression="gzip")


@on("fake-s3", "s3")
@pytest.mark.parametrize(
    "opener", [lambda fs, path: fs.open(path, "w"), closed_in_any_case], ids=["text", "OpenFile"]
)
def test_a_failed_block_publishes_nothing_but_a_handlers_own_file_is_kept(place, opener):
    fs, top = view(place)
    fs.pipe(f"{top}/f", b"old")
    try:
        with opener(fs, f"{top}/f") as file:
            file.write("half")
            raise KeyError
    except KeyError:
        with opener(fs, f"{top}/report") as file:
            file.write("it failed")
    rescued = fs.open(f"{top}/rescued", "wb")
    try:
        rescued.write(b"work")
        raise KeyboardInterrupt
    except KeyboardInterrupt:
        rescued.close()
    found = tree(*place)
    assert (found["f"], found["rescued"]) == (b"old", b"work") and found["report"]


@on("local", "fake", "fake-s3", "s3")
def test_transactions(place):
    fs, top = view(place)
    with pytest.raises(KeyError), fs.transaction:
        fs.pipe(f"{top}/lost", b"1")
        raise KeyError
    with fs.transaction:
        fs.pipe({f"{top}/a": b"1", f"{top}/b": b"2"})
        with fs.open(f"{top}/c", "w") as file:
            file.write("3")
        assert not any(fs.exists(f"{top}/{name}") for name in "abc")
    assert tree(*place) == {"a": b"1", "b": b"2", "c": b"3"}


@pytest.mark.parametrize("root", ["/tmp", "s3://b"])
@pytest.mark.parametrize(
    "call",
    [
        lambda fs, top: fs.exists(f"{top}/d/f"),
        lambda fs, top: fs.isdir(f"{top}/d"),
        lambda fs, top: fs.isfile(f"{top}/d/f"),
        lambda fs, top: fs.find(top),
        lambda fs, top: fs.glob(f"{top}/*/*"),
        lambda fs, top: list(fs.walk(top)),
        lambda fs, top: fs.cat([f"{top}/d/f"], on_error="omit"),
        lambda fs, top: fs.copy(f"{top}/d", f"{top}/e", recursive=True),
    ],
)
def test_a_failure_is_never_taken_for_absence(fake_env, root, call):
    fs, top = view((fake_env, root))
    fs.pipe(f"{top}/d/f", b"data")
    fake_env.faults.add("*", error=errno.EACCES)
    with pytest.raises(PermissionError):
        call(fs, top)


@pytest.mark.parametrize("maxdepth", [None, 3])
@pytest.mark.parametrize("path", ["", "/", ".", "/tmp/..", "file://", "/mnt", "s3://b", "s3://b/"])
def test_rm_has_the_envs_guards(fake_env, path, maxdepth):
    fake_env.mount("/mnt")
    for each in (files := ["/mnt/f", "/tmp/f", "s3://b/f"]):
        fake_env.write_file(each, b"")
    with pytest.raises(errors.InvalidArgumentError, match="Refusing"):
        fake_env.as_fsspec("s3" if "s3" in path else "file").rm(path, True, maxdepth)
    assert all(map(fake_env.file_exists, files))


@pytest.mark.parametrize("maxdepth", [None, 3])
def test_links_to_directories_are_not_followed(tmp_path, maxdepth):
    fs = Env().as_fsspec()
    fs.pipe({f"{tmp_path}/kept/f": b"1", f"{tmp_path}/d/f": b"2"})
    (tmp_path / "d/link").symlink_to("../kept")
    (tmp_path / "link").symlink_to("kept")
    assert fs.find(tmp_path / "d") == [f"{tmp_path}/d/f"] and len([*fs.walk(tmp_path / "d")]) == 1
    fs.rm([tmp_path / "d", tmp_path / "link"], recursive=True, maxdepth=maxdepth)
    assert fs.find(tmp_path, withdirs=True)[1:] == [f"{tmp_path}/kept", f"{tmp_path}/kept/f"]


@on("fake", "fake-s3")
@pytest.mark.parametrize("into", ["d/sub", "d/new", "d/"])
def test_a_move_into_itself_loses_nothing(place, into):
    fs, top = view(place)
    fs.pipe({f"{top}/d/a": b"1", f"{top}/d/sub/b": b"2"})
    try:
        fs.mv(f"{top}/d", f"{top}/{into}", recursive=True)
    except errors.InvalidArgumentError:
        assert fs.exists(f"{top}/d/a")
    assert sorted(tree(*place).values()) == [b"1", b"2"]


@pytest.mark.slow
def test_requests(moto_endpoint):
    top = f"bucket/{unique_name()}"
    put_empty_objects(moto_endpoint, top, [f"{n % 2}/{n}" for n in range(40)])
    with Proxy(moto_endpoint) as proxy:
        fs = Env(storage_options={"s3": s3_options(proxy.endpoint)}).as_fsspec("s3")

        def count(call, *arguments, **options):
            proxy.requests.clear()
            call(*arguments, **options)
            return len(proxy.requests)

        fs.pipe(f"{top}/0/0", bytes(100_000))
        assert count(fs.listdir, f"{top}/0") == count(fs.du, top) == count(fs.find, top) == 1
        assert count(fs.makedirs, f"{top}/x", exist_ok=True) == 0
        assert count(lambda: open_as_pyarrow(fs, f"{top}/0/0").read()) == 1
        proxy.delay = 0.05
        assert len(fs.cat(fs.find(top))) == 40 and proxy.most_at_once > 8


def open_as_pyarrow(fs, path):
    return pytest.importorskip("pyarrow.fs").FSSpecHandler(fs).open_input_file(path)


@on("s3", "seaweed", "gcs", "azure")
def test_a_large_listed_file_is_read_in_its_listed_version(place):
    fs, top = view(place)
    fs.pipe(f"{top}/f", large := bytes(range(256)) * 10_000)
    fs.find(top)
    with open_as_pyarrow(fs, f"{top}/f") as file:
        file.seek(-300, io.SEEK_END)
        assert file.read() == large[-300:]
    fs.pipe(f"{top}/f", b"new")
    assert open_as_pyarrow(fs, f"{top}/f").read() == b"new"


@pytest.mark.slow
def test_pyarrow_trusts_a_listing_briefly_and_not_past_a_change_of_ours(moto_endpoint):
    clock = FakeEnv().clock
    env = Env(clock=clock, storage_options={"s3": s3_options(moto_endpoint)})
    fs, top = env.as_fsspec("s3"), unique_name()
    fs.pipe({f"bucket/{top}/{name}": b"1" for name in "abc"})
    fs.find(f"bucket/{top}")
    env.delete_file(f"s3://bucket/{top}/a")
    with pytest.raises(FileNotFoundError):
        open_as_pyarrow(fs, f"bucket/{top}/a")
    for name, forget in [("b", fs.invalidate_cache), ("c", lambda: clock.advance(10))]:
        fs.find(f"bucket/{top}")
        s3_client(moto_endpoint).delete_object(Bucket="bucket", Key=f"{top}/{name}")
        open_as_pyarrow(fs, f"bucket/{top}/{name}").close()
        forget()
        with pytest.raises(FileNotFoundError):
            open_as_pyarrow(fs, f"bucket/{top}/{name}")


@pytest.mark.slow
def test_a_listed_file_is_opened_with_no_request_and_never_read_stale(moto_endpoint):
    fs, top = Env(storage_options={"s3": s3_options(moto_endpoint)}).as_fsspec("s3"), unique_name()
    fs.pipe({f"bucket/{top}/{name}": b"old" for name in ("same", "longer")})
    fs.pipe(f"bucket/{top}/large", large := bytes(range(256)) * 40_000)
    fs.find(f"bucket/{top}")
    for name, data in [("same", b"new"), ("longer", b"newer")]:
        s3_client(moto_endpoint).put_object(Bucket="bucket", Key=f"{top}/{name}", Body=data)
    assert open_as_pyarrow(fs, f"bucket/{top}/same").read() == b"new"
    with open_as_pyarrow(fs, f"bucket/{top}/large") as file:
        assert file.read(5) + file.read() == large
    with open_as_pyarrow(fs, f"bucket/{top}/longer") as file, pytest.raises(errors.AbortedError):
        file.read()


@pytest.mark.slow
def test_only_pyarrow_is_answered_from_a_listing(moto_endpoint):
    datasets = pytest.importorskip("pyarrow.dataset")
    with Proxy(moto_endpoint) as proxy:
        fs = Env(storage_options={"s3": s3_options(proxy.endpoint)}).as_fsspec("s3")
        top = unique_name()
        fs.pipe({f"bucket/{top}/{name}": b"n\n1\n" for name in "abcd"})
        dataset = datasets.dataset(f"bucket/{top}", format="csv", filesystem=fs)
        before = len(proxy.requests)
        assert dataset.to_table().num_rows == len(proxy.requests) - before == 4
        s3_client(moto_endpoint).delete_object(Bucket="bucket", Key=f"{top}/a")
        s3_client(moto_endpoint).put_object(Bucket="bucket", Key=f"{top}/b", Body=b"n\n1\n2\n")
        assert not fs.isfile(f"bucket/{top}/a")
        with fs.open(f"bucket/{top}/b") as file:
            file.seek(4)
            assert file.read() == b"2\n"


class Doubling(ForwardingFileSystem):
    def stat(self, path):
        return (found := super().stat(path))._replace(length=2 * found.length)


@pytest.mark.parametrize("wrappers", [[Doubling], [Doubling, HandWritten]])
def test_a_listing_shows_the_sizes_that_a_wrapper_does(fake_env, wrappers):
    fake_env.write_file("s3://b/f", b"123")
    wrap(fake_env, "s3", *wrappers)
    fs = fake_env.as_fsspec("s3")
    assert fs.listdir("b")[0]["size"] == fs.du("b") == fs.size("b/f") == 6


@pytest.mark.slow
def test_it_pickles_with_its_open_files_if_the_env_does(moto_endpoint):
    fs = Env(storage_options={"s3": s3_options(moto_endpoint)}).as_fsspec("s3")
    fs.pipe(path := f"bucket/{unique_name()}", b"data", ContentType="text/csv")
    (file := fs.open(path)).read(1)
    copy, reopened = pickle.loads(pickle.dumps((fs, file)))
    assert copy == fs and copy.info(path)["content_type"] == "text/csv"
    assert reopened.read() == b"ata"
    assert fs != Env().as_fsspec("s3")


@pytest.mark.slow
def test_a_fakes_view_is_unpickled_only_in_its_own_process(fake_env):
    pickled = pickle.dumps(fake_env.as_fsspec())
    pickle.loads(pickled).pipe("/tmp/f", b"data")
    assert fake_env.read_file("/tmp/f") == b"data"
    command = [sys.executable, "-c", "import pickle, sys; pickle.load(sys.stdin.buffer)"]
    assert (
        b"only in the process" in subprocess.run(command, input=pickled, capture_output=True).stderr
    )


@on("fake-s3", "s3")
def test_habits_from_s3fs(place):
    fs, top = view(place)
    fs.pipe({f"{top}/v1": b"one", f"{top}/v2": b"two", f"{top}/d/x": b"", f"{top}/w": b""})
    assert fs.ls(top) == [f"{top}/{name}" for name in ("d", "v1", "v2", "w")]
    assert fs.find(top, prefix="v") == [f"{top}/v1", f"{top}/v2"]
    info = fs.info(f"{top}/v1")
    assert (info["Size"], info["ETag"], info["LastModified"]) == (
        3,
        f'"{info["version"]}"',
        fs.modified(f"{top}/v1"),
    )
    fs.mv([f"{top}/v2", f"{top}/v1"], [f"{top}/v3", f"{top}/v2"])
    assert tree(*place) == {"v2": b"one", "v3": b"two", "d/x": b"", "w": b""}
    fs.rm(f"{top}/missing")
    fs.rm(f"{top}/*")
    assert tree(*place) == {"d/x": b""}
    with pytest.raises(errors.UnimplementedError):
        fs.open(f"{top}/d/x", version_id="1")


def test_a_url_keeps_its_server_and_must_have_the_views_scheme(fake_env):
    sftp, azure = fake_env.as_fsspec("sftp"), fake_env.as_fsspec("az")
    for fs, url in [(sftp, "sftp://one/d/f"), (azure, "abfs://c@one.dfs.core.windows.net/d/f")]:
        fs.pipe(url, b"data")
        assert fake_env.read_file(url) == b"data" and not fs.exists(url.replace("one", "two"))
        assert fs.cat(fs.find(url[:-2])) == {url: b"data"}
    with pytest.raises(errors.InvalidArgumentError, match=r"as_fsspec\('gs'\)"):
        fake_env.as_fsspec("s3").cat("gs://b/k")
    with pytest.raises(errors.UnimplementedError):
        Env().as_fsspec("nothing")


def test_relative_paths_and_the_local_end_of_get_and_put(fake_env, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Env().as_fsspec().pipe("real", b"data")
    fs = fake_env.as_fsspec()
    fs.put("real", "d/fake")
    fs.get("d/fake", "back")
    fs.get_file("/d/fake", buffer := io.BytesIO())
    assert fake_env.read_file("/d/fake") == (tmp_path / "back").read_bytes() == buffer.getvalue()
    assert sorted(each.name for each in tmp_path.iterdir()) == ["back", "real"]


def test_plus_modes_and_fsspecs_own_caches(fake_env):
    fs = fake_env.as_fsspec("s3")
    with fs.open("b/z.zip", "w+b") as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr("inner", b"data")
    with fs.open("b/z.zip", cache_type="blockcache", block_size=16) as file:
        assert fsspec.filesystem("zip", fo=file).cat("inner") == b"data"


def test_a_copy_does_not_drop_a_file_that_has_a_directorys_name_unsaid(fake_env):
    for key in ("a", "a/x", "z"):
        fake_env.put_object(f"s3://bucket/d/{key}", b"data")
    with pytest.raises(NotADirectoryError, match="d/a/x"):
        fake_env.as_fsspec("s3").copy("bucket/d", "bucket/c", recursive=True)
    assert len(list(fake_env.list_files("s3://bucket/c"))) == 2
