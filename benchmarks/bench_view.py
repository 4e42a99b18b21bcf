"""A Parquet dataset through the fsspec view, s3fs and obstore, across 20 ms of round trip."""

import numpy
import obstore.fsspec
import pyarrow
import pyarrow.dataset
import s3fs

from benchmarks.bench_s3 import distant_server, timed
from tests.support import servers
from tfenv import Env


def filesystems(endpoint):
    options = servers.s3_options(endpoint)
    store = obstore.fsspec.FsspecStore(
        "s3",
        endpoint=endpoint,
        region="us-east-1",
        access_key_id=servers.KEY,
        secret_access_key=servers.SECRET,
        client_options={"allow_http": True},
    )
    view = Env(storage_options={"s3": options}).as_fsspec("s3")
    return view, s3fs.S3FileSystem(**options, skip_instance_cache=True), store


def dataset_row(near, distant, files, rows_in_each):
    chance, top, rows = (
        numpy.random.default_rng(0),
        f"bucket/set{rows_in_each}",
        files * rows_in_each,
    )
    columns = {f"c{number}": chance.random(rows) for number in range(10)}
    table = pyarrow.table({**columns, "part": numpy.arange(rows) // rows_in_each})
    layout = {"format": "parquet", "partitioning": ["part"], "partitioning_flavor": "hive"}
    # obstore would take the markers of directories for files.
    layout |= {"create_dir": False, "min_rows_per_group": rows_in_each}
    pyarrow.dataset.write_dataset(table, top, filesystem=near, **layout)
    megabytes = near.du(top) / files / 1e6

    def read(fs):
        fs.invalidate_cache()  # s3fs keeps its cache of listings, but begins each round without.
        dataset = pyarrow.dataset.dataset(top, filesystem=fs, partitioning="hive")
        assert dataset.to_table().num_rows == rows

    name = f"a Parquet dataset of {files} files of {megabytes:.2g} MB, through the view"
    return timed(name, 1.0, [lambda fs=fs: read(fs) for fs in distant])


def rows():
    for endpoint, distant in distant_server():
        near, sides = filesystems(endpoint)[0], filesystems(distant)
        for files, rows_in_each in [(40, 300), (40, 10_000), (8, 200_000)]:
            yield dataset_row(near, sides, files, rows_in_each)
