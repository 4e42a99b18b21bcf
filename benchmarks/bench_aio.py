"""`env.aio` beside s3fs and obstore, on a SeaweedFS server that is 20 ms of round trip away."""

import asyncio
import tempfile
from pathlib import Path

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
        yield on_s3(Clients(distant))
