"""What work on S3 costs, in requests and bytes, and what the log says of them."""

import io
import logging
import math
import random
import re

import numpy
import pyarrow
import pyarrow.parquet
import pytest

from tests.support.proxy import Proxy, Reply
from tests.support.servers import put_empty_objects, s3_options, unique_name
from tfenv import Env, errors


@pytest.fixture
def proxy(minio_endpoint):
    with Proxy(minio_endpoint) as proxy:
        yield proxy


@pytest.fixture
def env(proxy):
    return Env(storage_options={"s3": s3_options(proxy.endpoint)})


@pytest.fixture
def top():
    return f"s3://bucket/{unique_name()}"


def counted(proxy, work):
    """Return the methods of the requests that `work` makes."""
    proxy.requests.clear()
    proxy.bytes_served = proxy.most_at_once = 0
    work()
    return [request.split()[0] for request in proxy.requests]


@pytest.mark.slow
def test_a_small_write_costs_two_requests_in_the_steady_state(proxy, env, top):
    env.write_file(f"{top}/a/b/first", b"data")
    for name, options in [
        ("new", {}),
        ("new", {"atomic": True}),
        ("more", {"metadata": {"a": "b"}}),
    ]:
        work = lambda: env.write_file(f"{top}/a/b/{name}", b"data", **options)  # noqa: B023, E731
        assert counted(proxy, work) == ["GET", "PUT"]
    version = env.file_info(f"{top}/a/b/new").version
    work = lambda: env.write_file(f"{top}/a/b/new", b"next", if_version=version)  # noqa: E731
    assert counted(proxy, work) == ["HEAD", "PUT"]
    assert not [each for each in proxy.received if "Expect" in each.headers]


@pytest.mark.slow
def test_the_first_checks_run_side_by_side(proxy, env, top):
    env.write_file(f"{top}-warm", b"")
    proxy.delay = 0.3
    methods = counted(proxy, lambda: env.open(f"{top}/a/b/c/f", "x").close())
    assert proxy.most_at_once == len(methods) - 1 == 6


@pytest.mark.slow
def test_a_remembered_folder_is_forgotten_when_it_becomes_a_file(env, top):
    env.write_file(f"{top}/d/e/f", b"")
    for make_file in (
        lambda: env.write_file(f"{top}/d", b""),
        lambda: env.rename_file(f"{top}/x", f"{top}/d"),
    ):
        env.delete_recursively(f"{top}/d")
        env.write_file(f"{top}/x", b"")
        make_file()
        with pytest.raises(NotADirectoryError):
            env.write_file(f"{top}/d/e/f", b"")
        env.delete_file(f"{top}/d")
        env.write_file(f"{top}/d/e/f", b"")


@pytest.mark.slow
def test_an_unchecked_write_costs_one_request(proxy, top):
    env = Env(storage_options={"s3": s3_options(proxy.endpoint, check_conflicts=False)})
    assert counted(proxy, lambda: env.write_file(f"{top}/a/b/c", b"data")) == ["PUT"]
    assert counted(proxy, lambda: env.open(f"{top}/d/e", "x").close()) == ["PUT"]
    with pytest.raises(FileExistsError):
        env.open(f"{top}/d/e", "x").close()


def test_check_conflicts_is_true_or_false():
    with pytest.raises(errors.InvalidArgumentError, match="check_conflicts"):
        Env(storage_options={"memory": {"check_conflicts": "no"}}).get_file_system("memory")


@pytest.mark.slow
def test_a_large_tree_costs_a_request_a_page(proxy, env, top, minio_endpoint):
    names = [f"{folder:02}/part/{number:02}.txt" for folder in range(50) for number in range(50)]
    put_empty_objects(minio_endpoint, top, names)
    urls, pages = [f"{top}/{name}" for name in names], math.ceil(len(names) / 1000)
    for listing in (
        lambda: sorted(info.path for info in env.list_files(top)),
        lambda: env.get_matching_paths(f"{top}/**/*.txt"),
        lambda: env.get_matching_paths(f"{top}/*/**/part/*"),
    ):
        proxy.requests.clear()
        assert (listing(), len(proxy.requests)) == (urls, pages)
    assert counted(proxy, lambda: next(env.list_files(top))) == ["GET"]
    assert counted(proxy, lambda: next(env.walk(top))) == ["GET"]

    proxy.delay = 0.2
    for listing in (
        lambda: [f"{folder}/{name}" for folder, _, files in env.walk(top) for name in files],
        lambda: env.get_matching_paths(f"{top}/*/*/*.txt"),
    ):
        proxy.requests.clear()
        proxy.most_at_once = 0
        assert (listing(), len(proxy.requests)) == (urls, 1 + 50)
        assert proxy.most_at_once >= 8

    proxy.delay = 0
    assert len(counted(proxy, lambda: env.delete_recursively(top))) <= 2 * pages + 4
    assert not env.file_exists(top)


def test_a_deep_chain_of_folders_is_walked_in_two_requests(proxy, env, top):
    env.write_file(top + "/d" * 20, b"")
    proxy.requests.clear()
    assert (len(list(env.walk(top))), len(proxy.requests)) == (20, 2)


@pytest.mark.parametrize("mode", ["r", "rb"])
def test_lines_take_a_few_requests(proxy, env, top, mode):
    env.write_file(top, b"fifteen letters\n" * (1 << 16))
    proxy.requests.clear()
    with env.open(top, mode) as file:
        proxy.bytes_served = 0
        next(file)
        assert proxy.bytes_served <= 1 << 17
        assert sum(1 for _ in file) == (1 << 16) - 1
    assert len(proxy.requests) <= 4


@pytest.mark.slow
@pytest.mark.parametrize("row_groups", [1, 4, 10])
def test_one_parquet_column_fetches_little_else(proxy, env, top, row_groups):
    chance, content = numpy.random.default_rng(0), io.BytesIO()
    table = pyarrow.table({f"c{number}": chance.random(100_000) for number in range(20)})
    pyarrow.parquet.write_table(table, content, row_group_size=100_000 // row_groups)
    env.write_file(top, content.getvalue())
    proxy.bytes_served = 0
    with env.open(top, "rb") as file:
        assert pyarrow.parquet.read_table(file, columns=["c7"])["c7"] == table["c7"]
    assert proxy.bytes_served < 1.5 * content.tell() / 20


@pytest.mark.parametrize("seed", range(10))
def test_read_ahead_gives_the_same_bytes_as_a_local_file(fake_env, seed):
    chance = random.Random(seed)
    data = chance.randbytes(chance.choice([0, 100, 20_000, 3_000_000]))
    fake_env.write_file("s3://b/f", data)
    expected = io.BytesIO(data)
    with fake_env.open("s3://b/f", "rb") as file:
        for _ in range(200):
            size = chance.choice([0, 1, 100, 8192, 9000, 50_000, 700_000, -1])
            method, argument = chance.choice(
                [
                    ("read", size),
                    ("read", size),
                    ("readline", size),
                    ("seek", chance.randint(0, len(data) + 9)),
                ]
            )
            assert getattr(file, method)(argument) == getattr(expected, method)(argument)
            assert file.tell() == expected.tell()


LARGE = random.Random(0).randbytes(41 << 20)


@pytest.mark.slow
def test_a_large_object_is_fetched_by_ranges_side_by_side(proxy, env, top, tmp_path):
    env.write_file(top, LARGE)
    proxy.delay = 0.2

    def copied():
        env.copy_file(top, tmp_path / "copy")
        return (tmp_path / "copy").read_bytes()

    def streamed():
        with env.open(top, "rb") as file:
            return b"".join(iter(lambda: file.read(100_000), b""))

    for read in (lambda: env.read_file(top), copied, streamed):
        proxy.most_at_once = 0
        assert read() == LARGE
        assert proxy.most_at_once >= 3


@pytest.mark.slow
def test_a_large_object_that_is_replaced_midway_is_read_whole(proxy, env, top, minio_endpoint):
    rival = Env(storage_options={"s3": s3_options(minio_endpoint)})
    rival.write_file(top, LARGE)
    proxy.on("GET", None)
    proxy.on("GET", lambda: rival.write_file(top, b"new"))
    assert env.read_file(top) == b"new"


@pytest.mark.slow
def test_a_bad_reply_for_one_range_of_a_large_object_spoils_no_other(proxy, env, top):
    env.write_file(top, LARGE)
    for action in (None, "cut reply", Reply(206, b"short"), None, Reply(200, bytes(9 << 20))):
        proxy.on("GET", action)
    assert env.read_file(top) == LARGE


@pytest.mark.slow
def test_a_large_read_starts_again_if_its_first_reply_breaks_off(proxy, env, top):
    env.write_file(top, LARGE)
    proxy.on("GET", "cut reply early")
    assert env.read_file(top) == LARGE
    gets = [each for each in proxy.received if re.fullmatch(r"GET [^?]*", each.request)]
    assert sum("Range" not in each.headers for each in gets) == 2


def test_each_request_is_logged_and_each_retry(proxy, env, top, caplog):
    env.write_file(f"{top}/warm", b"")
    proxy.requests.clear()
    proxy.on("PUT", 503)
    with caplog.at_level(logging.DEBUG, "tfenv"):
        env.write_file(f"{top}/a\nb", b"12345")
        env.read_file(f"{top}/a\nb")
    lines = [(each.levelname, each.getMessage()) for each in caplog.records if each.name == "tfenv"]
    shown = re.escape(repr(f"{top}/a\nb"))
    assert len(lines) == len(proxy.requests) + 1
    for (level, line), expected in zip(
        lines[1:],
        [
            rf"DEBUG PutObject {shown}: 5 bytes, [\d.]+ ms, ClientError",
            rf"INFO Attempt 1 failed, and is repeated in [\d.]+ s: PutObject {shown}: .*HTTP 503\)",
            rf"DEBUG PutObject {shown}: 5 bytes, [\d.]+ ms",
            rf"DEBUG GetObject {shown}: 5 bytes, [\d.]+ ms",
        ],
        strict=True,
    ):
        assert re.fullmatch(expected, f"{level} {line}")
