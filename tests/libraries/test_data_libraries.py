"""pandas, pyarrow, zarr, UPath and duckdb, unchanged, on S3 and on the fake."""

import errno

import dask
import duckdb
import numpy
import pandas
import pyarrow
import pyarrow.dataset
import pyarrow.parquet
import pytest
import zarr
from upath import UPath

from tests.support.places import on, tree
from tests.support.proxy import Proxy
from tests.support.servers import KEY, SECRET, s3_options, unique_name
from tfenv import Env, use_env
from tfenv.testing import FakeEnv

FRAME = pandas.DataFrame(
    {"day": [1, 1, 2], "city": ["Oslo", "São Paulo", "Oslo"], "mm": [0.5, 2, 0]}
)
CUBE = numpy.arange(400.0).reshape(20, 20)


@pytest.fixture(autouse=True)
def nothing_goes_round_the_env(moto_endpoint, monkeypatch):
    """Send a library's own client, if it made one, to a server that must hear nothing."""
    with Proxy(moto_endpoint) as trap:
        monkeypatch.setenv("AWS_ENDPOINT_URL", trap.endpoint)
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", KEY)
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
        yield
        assert trap.requests == []


def view(env, root):
    return env.as_fsspec("s3" if "://" in root else "file")


class Csv:
    def save(self, env, root):
        FRAME.to_csv(f"{root}/d/rain.csv.gz", index=False)

    def check(self, env, root):
        pandas.testing.assert_frame_equal(pandas.read_csv(f"{root}/d/rain.csv.gz"), FRAME)


class Parquet:
    def save(self, env, root):
        FRAME.to_parquet(f"{root}/rain.parquet", storage_options={})

    def check(self, env, root):
        for options in ({"storage_options": {}}, {"filesystem": view(env, root)}):
            found = pandas.read_parquet(f"{root}/rain.parquet", **options)
            pandas.testing.assert_frame_equal(found, FRAME)


class Dataset:
    def save(self, env, root):
        for _ in range(2):
            pyarrow.parquet.write_to_dataset(
                pyarrow.table(FRAME),
                root.removeprefix("s3://"),
                ["day", "city"],
                filesystem=view(env, root),
                existing_data_behavior="delete_matching",
            )

    def check(self, env, root):
        top = root.removeprefix("s3://")
        dataset = pyarrow.dataset.dataset(top, filesystem=view(env, root), partitioning="hive")
        assert len(dataset.files) == 3
        found = dataset.to_table(filter=pyarrow.dataset.field("city") == "São Paulo")
        assert found.to_pylist() == [{"mm": 2.0, "day": 1, "city": "São Paulo"}]


class Zarr:
    def save(self, env, root):
        for _ in range(2):
            group = zarr.open_group(f"{root}/cube.zarr", mode="w")
            group.create_array("plain", data=CUBE, chunks=(10, 10))
            group.create_array("sharded", data=CUBE, chunks=(5, 5), shards=(10, 20))

    def check(self, env, root):
        group = zarr.open_group(f"{root}/cube.zarr", mode="r")
        assert sorted(group) == ["plain", "sharded"]
        numpy.testing.assert_equal([group[name][3:12, 7] for name in group], [CUBE[3:12, 7]] * 2)


class Paths:
    def save(self, env, root):
        (folder := UPath(root) / "a" / "b").mkdir(parents=True, exist_ok=True)
        (folder / "draft.txt").write_text("é", "utf-8")
        (folder / "draft.txt").rename(folder / "final.txt")
        (folder / "spare").touch()
        (folder / "spare").unlink()

    def check(self, env, root):
        [found] = UPath(root).rglob("*.txt")
        assert [str(each) for each in found.parent.iterdir()] == [f"{root}/a/b/final.txt"]
        assert (found.read_text("utf-8"), found.stat().st_size) == ("é", 2)
        assert env.read_file(found) == "é".encode()


class DuckDb:
    def connect(self, env):
        config = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
        connection = duckdb.connect(config=config)
        connection.register_filesystem(env.as_fsspec("s3"))
        return connection

    def save(self, env, root):
        with self.connect(env) as db:
            db.register("rain", FRAME)
            db.execute(f"copy rain to '{root}/rain.csv'")
            db.execute(f"copy rain to '{root}/parts' (format parquet, partition_by day)")

    def check(self, env, root):
        with self.connect(env) as db:
            for source in (f"'{root}/rain.csv'", f"'{root}/parts/*/*.parquet'"):
                query = f"select day, sum(mm) from {source} group by day order by day"
                assert db.execute(query).fetchall() == [(1, 2.5), (2, 0)]


LIBRARIES = [Csv(), Parquet(), Dataset(), Zarr(), Paths(), DuckDb()]
each_library = pytest.mark.parametrize("library", LIBRARIES, ids=lambda it: type(it).__name__)


def failing(library, words):
    # duckdb's C++ turns any Python error into one of its own, and keeps the words.
    return pytest.raises(duckdb.Error if isinstance(library, DuckDb) else OSError, match=words)


@pytest.mark.slow
@on("fake-s3", "s3", "seaweed")
@each_library
def test_save_and_load(place, library):
    with use_env(place[0], fsspec=True):
        library.save(*place)
        library.check(*place)


@on("fake", "local")
def test_pyarrow_and_zarr_on_the_envs_own_disk(place):
    Dataset().save(*place)
    Dataset().check(*place)
    mapper = place[0].as_fsspec().get_mapper(f"{place[1]}/cube.zarr")
    zarr.create_array(mapper, data=CUBE, chunks=(10, 10))
    numpy.testing.assert_equal(zarr.open_array(mapper)[:], CUBE)
    assert "cube.zarr/c/1/1" in tree(*place)


@each_library
def test_a_fault_on_the_fake_reaches_the_library(library):
    env = FakeEnv()
    with use_env(env, fsspec=True):
        library.save(env, "s3://b/good")
        fault = env.faults.add("read", "s3://b/good/*")
        with failing(library, "Input/output error"):
            library.check(env, "s3://b/good")
        fault.remove()
        env.faults.add("write", "s3://b/bad/*", error=errno.ENOSPC, when="partway")
        with failing(library, "No space left"):
            library.save(env, "s3://b/bad")
    assert all(name.startswith("good/") for name in tree(env, "s3://b"))


@pytest.mark.slow
@each_library
def test_a_refusal_by_s3_reaches_the_library(library, moto_endpoint):
    with Proxy(moto_endpoint) as proxy:
        env = Env(storage_options={"s3": s3_options(proxy.endpoint)})
        proxy.on("^PUT", 403, times=1000)
        with use_env(env, fsspec=True), failing(library, "403|Forbidden|denied"):
            library.save(env, f"s3://bucket/{unique_name()}")


@pytest.mark.slow
@on("fake-s3", "s3")
def test_dask(place):
    frames, (env, root) = pytest.importorskip("dask.dataframe"), place
    with use_env(env, fsspec=True), dask.config.set(scheduler="threads"):
        FRAME.to_csv(f"{root}/rain.csv", index=False)
        frames.read_csv(f"{root}/*.csv").to_parquet(f"{root}/set", filesystem=view(*place))
        assert frames.read_parquet(f"{root}/set", filesystem=view(*place)).mm.sum().compute() == 2.5


class Unprintable:
    def __str__(self):
        raise ZeroDivisionError


@on("fake-s3", "s3")
def test_a_save_that_fails_halfway_keeps_the_old_object(place):
    env, path = place[0], f"{place[1]}/table"
    env.write_file(path, b"old")
    with use_env(env, fsspec=True), pytest.raises(ZeroDivisionError):
        pandas.DataFrame({"x": ["fine"] * 50_000 + [Unprintable()]}).to_csv(path, chunksize=1000)
    table, name = pyarrow.table(FRAME), path.removeprefix("s3://")
    with (
        pytest.raises(ValueError, match="schema"),
        pyarrow.parquet.ParquetWriter(name, table.schema, filesystem=view(*place)) as writer,
    ):
        writer.write_table(table)
        writer.write_table(pyarrow.table({"other": [1]}))
    assert env.read_file(path) == b"old"
