"""`env.aio` beside s3fs and obstore, on a SeaweedFS server that is 20 ms of round trip away."""

import asyncio
import os
import tempfile
from pathlib import Path

import obstore

from benchmarks.bench_s3 import SMALL, TOP, Clients, distant_server, timed
from benchmarks.harness import ratio
from tfenv import Env


def gathered(read, names):
    async def run():
        return await asyncio.gather(*map(read, names))

    assert len(asyncio.run(run())) == len(names)


def on_s3(clients):
    keys = [f"small/{number}" for number in range(500)]
    urls = [TOP + key for key in keys]
    gathered(lambda key: clients.store.put_async(key, SMALL), keys)

    async def get(key):
        return await (await clients.store.get_async(key)).bytes_async()

    sides = [
        lambda: gathered(clients.env.aio.read_file, urls),
        lambda: clients.fs.cat(urls),
        lambda: gathered(get, keys),
    ]
    return timed("500 gathered `env.aio` reads, against `cat`", 0.7, sides)


def streamed(clients):
    """Each side takes or gives 64 KiB at a time, as a web server does."""
    data, chunk_bytes = os.urandom(128 << 20), 1 << 16
    chunks = [data[at : at + chunk_bytes] for at in range(0, len(data), chunk_bytes)]

    async def write(opened):
        async with opened() as file:
            for chunk in chunks:
                await file.write(chunk)

    async def read():
        async with clients.env.aio.open(TOP + "streamed", "rb") as file:
            while await file.read(chunk_bytes):
                pass

    async def obstore_read():
        async for _ in (await clients.store.get_async("streamed")).stream(chunk_bytes):
            pass

    def s3fs_write():
        with clients.fs.open(TOP + "streamed", "wb") as file:
            file.writelines(chunks)

    def s3fs_read():
        with clients.fs.open(TOP + "streamed", "rb") as file:
            while file.read(chunk_bytes):
                pass

    writes = [
        lambda: asyncio.run(write(lambda: clients.env.aio.open(TOP + "streamed", "wb"))),
        s3fs_write,
        lambda: asyncio.run(write(lambda: obstore.open_writer_async(clients.store, "streamed"))),
    ]
    yield timed("128 MiB written through `aio.open`", 1.0, writes)
    reads = [lambda: asyncio.run(read()), s3fs_read, lambda: asyncio.run(obstore_read())]
    yield timed("128 MiB read through `aio.open`", 1.0, reads)


def on_the_disk():
    with tempfile.TemporaryDirectory() as folder:
        path, env = Path(folder, "f"), Env()
        path.write_bytes(SMALL)

        async def in_turn(read):
            for _ in range(500):
                await read(path)

        return ratio(
            "small local `env.aio` reads, one at a time",
            lambda: asyncio.run(in_turn(env.aio.read_file)),
            "asyncio.to_thread",
            lambda: asyncio.run(in_turn(lambda each: asyncio.to_thread(each.read_bytes))),
            items=500,
        )


def rows():
    yield on_the_disk()
    for _, distant in distant_server():
        yield on_s3(clients := Clients(distant))
        yield from streamed(clients)
