"""S3 beside s3fs and obstore, on a SeaweedFS server that is 20 ms of round trip away."""

import asyncio
import fnmatch
import io
import itertools
import os
import shutil
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy
import obstore
import obstore.store
import pyarrow
import pyarrow.parquet
import s3fs

from benchmarks.harness import Row, median_ratio, show_seconds, take_turns
from tests.support import servers
from tfenv import Env

ROUND_TRIP_SECONDS = 0.02
ROUNDS = 9
SMALL = os.urandom(1000)
TOP = "s3://bucket/"
# The rows whose names have these words are also to stay within this many of obstore's times.
OF_OBSTORE = {
    "CPU time": 4,
    "from 32 threads": 1.5,
    "against `put`": 2.5,
    "against `get`": 2.5,
    "gathered": 2.5,
    "write 128 MiB": 1.2,
    "read 128 MiB": 1.2,
    "`aio.open`": 1.5,
}


class Clients:
    """Each library, with its default settings. s3fs's cache of listings would skip the work."""

    def __init__(self, endpoint):
        options = servers.s3_options(endpoint)
        self.env = Env(storage_options={"s3": options})
        self.unchecked = Env(storage_options={"s3": {**options, "check_conflicts": False}})
        self.fs = s3fs.S3FileSystem(**options, use_listings_cache=False, skip_instance_cache=True)
        self.store = obstore.store.S3Store(
            "bucket",
            endpoint=endpoint,
            region="us-east-1",
            access_key_id=servers.KEY,
            secret_access_key=servers.SECRET,
            client_options={"allow_http": True},
        )

    def writers(self, env):
        return (
            lambda key, data: env.write_file(TOP + key, data),
            lambda key, data: self.fs.pipe_file(TOP + key, data),
            self.store.put,
        )

    def readers(self):
        return (
            lambda key: self.env.read_file(TOP + key),
            lambda key: self.fs.cat_file(TOP + key),
            lambda key: self.store.get(key).bytes(),
        )

    def openers(self):
        return (
            lambda key: self.env.open(TOP + key, "rb"),
            lambda key: self.fs.open(TOP + key, "rb"),
            lambda key: ObstoreFile(obstore.open_reader(self.store, key)),
        )


class ObstoreFile(io.RawIOBase):
    """obstore's reader, as the standard file that `TextIOWrapper` and pyarrow want."""

    def __init__(self, reader):
        self.seek, self.tell = reader.seek, reader.tell
        self.read = lambda size=-1: bytes(reader.read(None if size < 0 else size))

    def readable(self):
        return True

    seekable = readable


def large_objects(clients):
    data = os.urandom(128 << 20)
    writers = clients.writers(clients.env)
    yield "write 128 MiB", 0.8, [partial(write, "large", data) for write in writers]
    yield "read 128 MiB", 0.8, [partial(read, "large") for read in clients.readers()]
    with tempfile.TemporaryDirectory() as folder:
        local = Path(folder, "copy")

        def download():
            with local.open("wb") as file:
                file.writelines(clients.store.get("large").stream())

        ours = partial(clients.env.copy_file, TOP + "large", local)
        sides = [ours, partial(clients.fs.get_file, TOP + "large", str(local)), download]
        yield "copy 128 MiB to a local file", 0.8, sides, partial(local.unlink, missing_ok=True)
        yield "the same, over an old copy", None, sides


def streams(clients):
    lines = (16 << 20) // 64
    clients.store.put("text", (b"x" * 63 + b"\n") * lines)

    def count_lines(open_text):
        with open_text() as file:
            assert sum(1 for _ in file) == lines

    texts = (
        partial(clients.env.open, TOP + "text"),
        partial(clients.fs.open, TOP + "text", "r"),
        lambda: io.TextIOWrapper(clients.openers()[2]("text")),
    )
    yield "lines of a 16 MiB text", 1.0, [partial(count_lines, each) for each in texts]

    chance, content = numpy.random.default_rng(0), io.BytesIO()
    table = pyarrow.table({f"c{number}": chance.random(400_000) for number in range(20)})
    pyarrow.parquet.write_table(table, content, row_group_size=100_000)
    clients.store.put("table", content.getvalue())

    def read_column(open_binary):
        with open_binary("table") as file:
            assert pyarrow.parquet.read_table(file, columns=["c7"]).num_rows == 400_000

    yield "one of 20 Parquet columns", 1.0, [partial(read_column, f) for f in clients.openers()]


def small_objects(clients):
    keys = [f"small/{number}" for number in range(500)]

    def one_at_a_time(write):
        for key in keys[:25]:
            write(key, SMALL)

    for name, target, env in [("", 2.0, clients.env), ("unchecked ", 1.0, clients.unchecked)]:
        sides = [partial(one_at_a_time, write) for write in clients.writers(env)]
        yield f"25 small {name}writes, one at a time", target, sides

    with ThreadPoolExecutor(32) as pool:

        def on_threads(call, *more):
            return list(pool.map(call, keys, *map(itertools.repeat, more)))

        def gathered(call, *more):
            async def run():
                return await asyncio.gather(*(call(key, *more) for key in keys))

            return asyncio.run(run())

        async def get(key):
            return await (await clients.store.get_async(key)).bytes_async()

        # The peers also have calls for a whole batch, and tfenv's threads race those too.
        urls = [TOP + key for key in keys]
        writers = [partial(on_threads, each, SMALL) for each in clients.writers(clients.unchecked)]
        yield "500 unchecked writes from 32 threads", 1.0, writers
        batches = [
            partial(clients.fs.pipe, dict.fromkeys(urls, SMALL)),
            partial(gathered, clients.store.put_async, SMALL),
        ]
        yield "the same, against batch calls", 1.0, [writers[0], *batches]
        readers = [partial(on_threads, each) for each in clients.readers()]
        yield "500 small reads from 32 threads", 0.6, readers
        batches = [partial(clients.fs.cat, urls), partial(gathered, get)]
        yield "the same, against batch calls", 0.6, [readers[0], *batches]


def listings(clients, endpoint):
    names = [f"{folder}/{number}.txt" for folder in range(100) for number in range(100)]
    servers.put_empty_objects(endpoint, TOP + "tree", names)

    def checked(*sides):
        def check(side):
            assert len(side()) == len(names)

        return [partial(check, side) for side in sides]

    def every_object():
        return clients.store.list("tree").collect()

    matching = checked(
        partial(clients.env.get_matching_paths, TOP + "tree/**/*.txt"),
        partial(clients.fs.glob, TOP + "tree/**/*.txt"),
        lambda: fnmatch.filter([each["path"] for each in every_object()], "*.txt"),
    )
    yield "`**` over 10,000 keys in 100 folders", 1.0, matching
    every_file = checked(
        lambda: list(clients.env.list_files(TOP + "tree")),
        partial(clients.fs.find, TOP + "tree", detail=True),
        every_object,
    )
    yield "`list_files` of the same", 1.0, every_file
    walking = checked(
        lambda: [name for *_, files in clients.env.walk(TOP + "tree") for name in files],
        lambda: [name for *_, files in clients.fs.walk(TOP + "tree") for name in files],
        every_object,
    )
    yield "`walk` of the same", None, walking


def beside_obstore(name, taken):
    ratio = median_ratio(taken[0], taken[2])
    most = next((most for words, most in OF_OBSTORE.items() if words in name), None)
    verdict = f" (<= {most}{' MISSED' * (ratio > most)})" if most else ""
    times = ", ".join(show_seconds(statistics.median(each)) for each in taken)
    return f"{ratio:.2f} x obstore{verdict}; {times}"


def timed(name, target, sides, prepare=lambda: None):
    taken = take_turns(sides, ROUNDS, lambda: (prepare(), os.sync()))
    detail = beside_obstore(name, taken)
    return Row(f"S3: {name}", median_ratio(*taken[:2]), "x s3fs", detail, target)


def processor_time(clients):
    """Measure this process's CPU time for one request, in turns of 100 small writes."""
    writers = clients.writers(clients.unchecked)
    taken = [[] for _ in writers]
    for _ in range(ROUNDS):
        for write, times in zip(writers, taken, strict=True):
            start = time.process_time()
            with ThreadPoolExecutor(10) as pool:
                list(pool.map(write, [f"small/{n}" for n in range(100)], itertools.repeat(SMALL)))
            times.append((time.process_time() - start) / 100)
    name = "S3: CPU time of a small PUT"
    return Row(name, median_ratio(*taken[:2]), "x s3fs", beside_obstore(name, taken))


def distant_server():
    """Yield a server's near and distant endpoints once, or nothing if it is not installed."""
    if not shutil.which("weed"):
        print("The S3 rows need SeaweedFS (weed) on PATH.", file=sys.stderr)
        return
    os.environ.update(servers.OFFLINE_SWITCHES)
    with (
        servers.seaweedfs() as endpoint,
        servers.slow_link(endpoint, round_trip=ROUND_TRIP_SECONDS) as distant,
    ):
        yield endpoint, distant


def rows():
    for endpoint, distant in distant_server():
        clients = Clients(distant)
        for work in (large_objects, streams, small_objects, partial(listings, endpoint=endpoint)):
            yield from itertools.starmap(timed, work(clients))
        yield processor_time(clients)
