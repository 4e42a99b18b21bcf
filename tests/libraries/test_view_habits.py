"""What particular libraries expect of an fsspec filesystem."""

import errno
import pickle

import pytest

from tfenv import errors, use_env

pandas, duckdb = map(pytest.importorskip, ("pandas", "duckdb"))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_pandas_writes_the_bytes_that_a_local_path_gets(fake_env, tmp_path, encoding):
    with use_env(fake_env, fsspec=True):
        for path in (tmp_path / "f.csv", "s3://bucket/f.csv"):
            for mode in "wa":
                pandas.DataFrame({"é": [1]}).to_csv(path, mode=mode, encoding=encoding)
    assert fake_env.read_file("s3://bucket/f.csv") == (tmp_path / "f.csv").read_bytes()


def test_duckdb_overwrites_its_partitions(fake_env):
    connection = duckdb.connect()
    connection.register_filesystem(fake_env.as_fsspec("s3"))
    for day in (1, 2):
        options = "format parquet, partition_by (day), overwrite"
        connection.execute(f"copy (select {day} as day, 5 as mm) to 's3://bucket/t' ({options})")
    assert [info.path for info in fake_env.list_files("s3://bucket")] == [
        "s3://bucket/t/day=2/data_0.parquet"
    ]
    assert type(pickle.loads(pickle.dumps(fake_env.as_fsspec("s3").ls("bucket")))[0]) is str


def test_a_directory_that_was_just_made_is_there_as_lightning_insists(fake_env):
    fake_env.as_fsspec("s3").makedirs("s3://bucket/logs/version_0", exist_ok=True)
    fs = fake_env.as_fsspec("s3")
    assert fs.isdir("s3://bucket/logs/version_0") and not fs.isdir("bucket/logs/version_1")
    fs.pipe("bucket/logs/version_0/hparams.yaml", b"")
    fs.rm("bucket/logs", recursive=True)
    assert not fs.isdir("bucket/logs/version_0")


@pytest.mark.parametrize(
    ("module", "kind"),
    [("lightning.fabric", errors.FailedPreconditionError), ("other", PermissionError)],
)
def test_lightning_cannot_swallow_a_refused_checkpoint(fake_env, module, kind):
    fake_env.faults.add("write", error=errno.EACCES)
    names = {"__name__": module, "fs": fake_env.as_fsspec("s3")}
    with pytest.raises(kind, match="Permission denied") as caught:
        exec("with fs.transaction: fs.pipe('bucket/last.ckpt', b'weights')", names)
    assert isinstance(caught.value, PermissionError) == (module == "other")


def test_cat_ranges_takes_tuples(fake_env):
    fake_env.write_file("s3://bucket/f", b"01234")
    fs = fake_env.as_fsspec("s3")
    assert fs.cat_ranges(("bucket/f", "bucket/f"), (0, 3), (2, None)) == [b"01", b"34"]
