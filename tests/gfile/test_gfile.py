import csv
import gc
import gzip
import io
import json
import pickle
import random
import subprocess
import sys
import tarfile
import tracemalloc
import zipfile

import numpy
import pytest

from tests.support.servers import s3_options, unique_name
from tfenv import Env, errors, gfile, use_env
from tfenv.gfile import GFile


@pytest.fixture(params=["local", "memory"])
def path(request, tmp_path):
    name = f"{tmp_path}/f" if request.param == "local" else f"ram://{unique_name()}"
    yield name
    gfile.remove(name)


def test_pickle_json_and_csv(path):
    rows = [["é", "two\nlines"], ["", "x" * 100_000]]
    for protocol in (0, pickle.HIGHEST_PROTOCOL):
        with GFile(path, "wb") as file:
            pickle.dump(rows, file, protocol)
        with GFile(path, "rb") as file:
            assert pickle.load(file) == rows
    with GFile(path, "w") as file:
        json.dump(rows, file, ensure_ascii=False)
    assert json.load(GFile(path)) == rows
    with GFile(path, "w") as file:
        csv.writer(file).writerows(rows)
    assert list(csv.reader(GFile(path))) == rows
    assert list(csv.reader(io.TextIOWrapper(GFile(path, "rb"), "utf-8", newline=""))) == rows


def test_archives(path):
    data = random.Random(0).randbytes(100_000)
    with GFile(path, "wb") as file, gzip.GzipFile(fileobj=file, mode="wb") as packed:
        packed.write(data)
    assert gzip.GzipFile(fileobj=GFile(path, "rb")).read() == data
    with GFile(path, "wb") as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr("a", data)
        archive.writestr("b", b"second")
    archive = zipfile.ZipFile(GFile(path, "rb"))
    assert (archive.read("b"), archive.read("a")) == (b"second", data)
    for compression in ("", "gz"):
        with GFile(path, "wb") as file, tarfile.open(fileobj=file, mode=f"w:{compression}") as tar:
            member = tarfile.TarInfo("a")
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))
        with tarfile.open(fileobj=GFile(path, "rb")) as tar:
            assert tar.extractfile("a").read() == data


def test_numpy(path):
    matrix = numpy.arange(12.0).reshape(3, 4)
    with GFile(path, "wb") as file:
        numpy.save(file, matrix)
    assert numpy.array_equal(numpy.load(GFile(path, "rb")), matrix)
    with GFile(path, "wb") as file:
        numpy.savez(file, matrix=matrix)
    assert numpy.array_equal(numpy.load(GFile(path, "rb"))["matrix"], matrix)


@pytest.mark.parametrize("mode", ["r+b", "w+b", "a+b"])
@pytest.mark.parametrize("seed", range(10))
def test_plus_modes_match_a_model_with_two_positions(path, mode, seed):
    rng = random.Random(seed)
    Env.default().write_file(path, b"start")
    content, read_at, write_at = bytearray(b"" if "w" in mode else b"start"), 0, 0
    wrote_last = False
    with GFile(path, mode) as file:
        for _ in range(30):
            step, n = rng.choice(["write", "write", "read", "seek", "flush"]), rng.randrange(6)
            if step == "write":
                data = rng.randbytes(n)
                file.write(data)
                write_at = len(content) if "a" in mode else write_at
                content[write_at : write_at + n] = data
                write_at += n
            elif step == "read":
                assert file.read(n) == content[read_at : read_at + n]
                read_at = min(read_at + n, len(content))
            elif step == "seek":
                read_at = write_at = rng.randint(0, len(content))
                file.seek(position=read_at)
            else:
                file.flush()
            wrote_last = step == "write" or (step == "flush" and wrote_last)
            assert file.tell() == (write_at if wrote_last else read_at)
            assert file.size() == len(content)
    assert Env.default().read_file(path) == content


@pytest.mark.slow
def test_dropped_writer_is_flushed_and_an_unused_one_changes_nothing(path):
    GFile(path, "w").write("kept")
    GFile(path, "w")
    gc.collect()
    assert GFile(path).read() == "kept"


@pytest.mark.slow
def test_writer_still_open_at_exit_reaches_s3(moto_endpoint):
    options, url = {"s3": s3_options(moto_endpoint)}, f"s3://bucket/{unique_name()}"
    script = f"""
from tfenv import Env, gfile, use_env
with use_env(Env(storage_options={options!r})):
    log = gfile.GFile({url!r}, "w")
log.write("last words")
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    assert Env(storage_options=options).read_file(url) == b"last words"


def test_exception_keeps_the_old_object(fake_env):
    fake_env.write_file("gs://bucket/f", b"old")
    with pytest.raises(KeyError), GFile("gs://bucket/f", "w") as file:
        file.write("half")
        raise KeyError
    with pytest.raises(KeyError), io.TextIOWrapper(GFile("gs://bucket/f", "wb")) as file:
        file.write("half")
        raise KeyError
    del file
    assert fake_env.read_file("gs://bucket/f") == b"old"


def test_flush_uploads(fake_env):
    with GFile("gs://bucket/f", "w") as file:
        for text, expected in [("a", b"a"), ("b", b"ab")]:
            file.write(text)
            file.flush()
            assert fake_env.read_file("gs://bucket/f") == expected


def test_lines_are_read_in_bounded_memory(tmp_path):
    (tmp_path / "f").write_bytes((b"x" * 999 + b"\n") * 20_000)
    tracemalloc.start()
    try:
        assert sum(1 for _ in GFile(tmp_path / "f")) == 20_000
        assert tracemalloc.get_traced_memory()[1] < 1_000_000
    finally:
        tracemalloc.stop()


def test_failures_are_not_absence(fake_env):
    fake_env.faults.add("*", "/tmp*")
    for call in (gfile.exists, gfile.isdir, gfile.glob, lambda top: list(gfile.walk(top))):
        with pytest.raises(errors.UnknownError):
            call("/tmp")


def test_walk_bottom_up_and_pruned(fake_env):
    gfile.makedirs("/a/b/c")
    gfile.makedirs("/a/d")
    assert [row[0] for row in gfile.walk("/a", topdown=False)] == ["/a/b/c", "/a/b", "/a/d", "/a"]
    rows = gfile.walk("/a")
    next(rows)[1].remove("b")
    assert [row[0] for row in rows] == ["/a/d"]
    missed = []
    assert list(gfile.walk("/absent", onerror=missed.append)) == []
    assert [type(error) for error in missed] == [errors.NotFoundError]


def test_schemes_follow_the_default_env():
    env = Env()
    env.register_file_system("mine", env.get_file_system("memory"))
    with use_env(env):
        assert {"", "file", "ram", "gs", "s3", "mine"} <= set(gfile.get_registered_schemes())
    assert "mine" not in gfile.get_registered_schemes()


def test_file_url_is_left_for_the_system_to_resolve(tmp_path):
    for name in ("real/inner", "real/old", "old"):
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / "link").symlink_to("real/inner")
    gfile.rmtree(f"file://{tmp_path}/link/../old")
    assert [gfile.exists(tmp_path / name) for name in ("real/old", "old")] == [False, True]


@pytest.mark.parametrize("name", ["f/below", "loop/below", "n" * 300], ids=["file", "loop", "long"])
def test_path_that_can_name_nothing_is_not_found(tmp_path, name):
    (tmp_path / "f").touch()
    (tmp_path / "loop").symlink_to("loop")
    for call in (gfile.rmtree, gfile.listdir):
        with pytest.raises(errors.NotFoundError):
            call(tmp_path / name)
    assert list(gfile.walk(tmp_path / name)) == []
