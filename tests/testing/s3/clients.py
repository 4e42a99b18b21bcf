"""Other people's clients, as their users call them. None is told of any endpoint.

Each writes the number `n` below `s3://prod/NAME`, and returns what it reads back. Those that keep
listings or files also show that they find nothing from an earlier test.
"""

import asyncio
import io
import multiprocessing
import shutil
import subprocess
import tempfile

import pytest

CLIENTS = {}


def client(function):
    CLIENTS[function.__name__.removeprefix("with_")] = function
    return function


@client
def with_boto3(n):
    import boto3

    s3 = boto3.client("s3")
    assert s3.list_objects_v2(Bucket="prod", Prefix="boto3")["KeyCount"] == 0
    s3.put_object(Bucket="prod", Key="boto3/a", Body=b"")
    boto3.resource("s3").Object("prod", "boto3/b").put(Body=b"%d" % n)
    with tempfile.NamedTemporaryFile() as file:
        file.write(large := bytes([n]) * (9 << 20))
        file.flush()
        s3.upload_file(file.name, "prod", "boto3/c")
    s3.download_fileobj("prod", "boto3/c", copy := io.BytesIO())
    assert copy.getvalue() == large
    pages = s3.get_paginator("list_objects_v2").paginate(
        Bucket="prod", Prefix="boto3", PaginationConfig={"PageSize": 2}
    )
    assert [len(page["Contents"]) for page in pages] == [2, 1]
    return int(s3.get_object(Bucket="prod", Key="boto3/b")["Body"].read())


@client
def with_aiobotocore(n):
    import aiobotocore.session

    async def main():
        async with aiobotocore.session.get_session().create_client("s3") as s3:
            await s3.put_object(Bucket="prod", Key="aiobotocore/a", Body=b"%d" % n)
            reply = await s3.get_object(Bucket="prod", Key="aiobotocore/a")
            return int(await reply["Body"].read())

    return asyncio.run(main())


@client
def with_s3fs(n):
    import s3fs

    fs = s3fs.S3FileSystem()
    assert not fs.exists("prod/s3fs/a")
    with fs.open("prod/s3fs/a", "w") as file:
        file.write(str(n))
    assert fs.ls("prod/s3fs") == ["prod/s3fs/a"]
    return int(fs.cat("prod/s3fs/a"))


@client
def with_pandas(n):
    import pandas

    pandas.DataFrame({"n": [n]}).to_csv("s3://prod/pandas/a.csv", index=False)
    pandas.read_csv("s3://prod/pandas/a.csv").to_parquet("s3://prod/pandas/a.parquet")
    return pandas.read_parquet("s3://prod/pandas/a.parquet").n[0]


@client
def with_pyarrow(n):
    import pyarrow.dataset
    import pyarrow.fs

    table = pyarrow.table({"day": [1, 2], "n": [n, 0]})
    pyarrow.dataset.write_dataset(
        table, "s3://prod/pyarrow", format="parquet", partitioning=["day"]
    )
    fs = pyarrow.fs.S3FileSystem()
    assert isinstance(pyarrow.fs.FileSystem.from_uri("s3://prod/a")[0], pyarrow.fs.S3FileSystem)
    return sum(pyarrow.dataset.dataset("prod/pyarrow", filesystem=fs).to_table()["n"].to_pylist())


@client
def with_polars(n):
    polars = pytest.importorskip("polars")
    polars.DataFrame({"n": [n]}).write_csv("s3://prod/polars/a.csv")
    polars.scan_csv("s3://prod/polars/a.csv").sink_parquet("s3://prod/polars/a.parquet")
    return polars.scan_parquet("s3://prod/polars/*.parquet").collect().item()


@client
def with_deltalake(n):
    import pyarrow

    deltalake = pytest.importorskip("deltalake")
    for _ in range(2):
        deltalake.write_deltalake("s3://prod/deltalake", pyarrow.table({"n": [n]}), mode="append")
    table = deltalake.DeltaTable("s3://prod/deltalake")
    assert table.version() == 1
    return table.to_pyarrow_table()["n"][1].as_py()


@client
def with_obstore(n):
    store = pytest.importorskip("obstore.store").from_url("s3://prod/obstore")
    store.put("a", b"%d" % n, mode="create")
    store.rename("a", "b")
    assert [each["path"] for each in store.list().collect()] == ["b"]
    return int(bytes(store.get("b").bytes()))


@client
def with_smart_open(n):
    import smart_open

    with smart_open.open("s3://prod/smart_open/a.gz", "w") as file:
        file.write(str(n))
    with smart_open.open("s3://prod/smart_open/a.gz") as file:
        return int(file.read())


@client
def with_cloudpathlib(n):
    from cloudpathlib import CloudPath

    path = CloudPath("s3://prod/cloudpathlib/a")
    assert not path.exists()
    path.write_text(str(n))
    return int(path.read_text())


@client
def with_a_real_env(n):
    from tfenv import Env

    Env().write_file("s3://prod/a_real_env/a", b"%d" % n)
    return int(Env().read_file("s3://prod/a_real_env/a"))


def _double(key):
    import boto3

    s3 = boto3.client("s3")
    data = s3.get_object(Bucket="prod", Key=key)["Body"].read()
    s3.put_object(Bucket="prod", Key=key, Body=data * 2)


@client
def with_a_forked_worker(n):
    import boto3

    s3 = boto3.client("s3")
    s3.put_object(Bucket="prod", Key="a_forked_worker/a", Body=b"x" * n)
    worker = multiprocessing.get_context("fork").Process(target=_double, args=["a_forked_worker/a"])
    worker.start()
    worker.join()
    return s3.head_object(Bucket="prod", Key="a_forked_worker/a")["ContentLength"] / 2


def _run(*command, text=""):
    if not shutil.which(command[0]):
        pytest.skip(f"{command[0]} is not on PATH")
    return subprocess.run(command, input=text, stdout=subprocess.PIPE, text=True, check=True).stdout


@client
def with_rclone(n):
    _run("rclone", "-q", "rcat", ":s3:prod/rclone/a", text=str(n))
    return int(_run("rclone", "-q", "cat", ":s3:prod/rclone"))


def with_the_aws_command(n):
    """It takes seconds to start, so it is not among the clients that every test tries."""
    _run("aws", "s3", "cp", "-", "s3://prod/aws/a", text=str(n))
    return int(_run("aws", "s3", "cp", "s3://prod/aws/a", "-"))
