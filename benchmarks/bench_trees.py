"""`copy_tree` beside `shutil.copytree`, and beside s3fs and obstore across 20 ms of round trip."""

import asyncio
import itertools
import os
import shutil
import tempfile
from pathlib import Path

from benchmarks.bench_s3 import SMALL, TOP, Clients, distant_server, timed
from benchmarks.harness import ratio
from tfenv import Env

NAMES = [f"{folder}/{number}" for folder in range(20) for number in range(50)]


def fill(top, names, data):
    for name in names:
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).write_bytes(data)


def on_the_disk(folder, label, names, data):
    src, dst = folder / "src", folder / "dst"
    fill(src, names, data)
    row = ratio(
        f"local `copy_tree` of {label}",
        lambda: Env().copy_tree(src, dst),
        "shutil.copytree",
        lambda: shutil.copytree(src, dst),
        at_most=1.0,
        rounds=15,
        before=lambda: (shutil.rmtree(dst, ignore_errors=True), os.sync()),
    )
    shutil.rmtree(src)
    shutil.rmtree(dst)
    return row


def gathered(call):
    async def run():
        await asyncio.gather(*map(call, NAMES))

    asyncio.run(run())


def on_s3(clients, folder):
    src, dst, numbers = folder / "src", folder / "dst", itertools.count()
    fill(src, NAMES, SMALL)

    def obstore_put(top):
        gathered(lambda name: clients.store.put_async(f"{top}/{name}", src / name))

    async def obstore_get(name):
        data = await (await clients.store.get_async(f"up0/{name}")).bytes_async()
        fill(dst, [name], data)

    uploads = [
        lambda: clients.env.copy_tree(src, f"{TOP}up{next(numbers)}"),
        lambda: clients.fs.put(f"{src}/", f"{TOP}up{next(numbers)}/", recursive=True),
        lambda: obstore_put(f"up{next(numbers)}"),
    ]
    yield timed("`copy_tree` of 1,000 small files up, against `put`", 0.9, uploads)
    downloads = [
        lambda: clients.env.copy_tree(f"{TOP}up0", dst),
        lambda: clients.fs.get(f"{TOP}up0/", f"{dst}/", recursive=True),
        lambda: (clients.store.list("up0").collect(), gathered(obstore_get)),
    ]
    yield timed("the same down, against `get`", 0.9, downloads, lambda: shutil.rmtree(dst, True))


def rows():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        yield on_the_disk(folder, "1,000 small files", NAMES, SMALL)
        yield on_the_disk(folder, "50 files of 4 MiB", NAMES[:50], os.urandom(4 << 20))
        for _, distant in distant_server():
            yield from on_s3(Clients(distant), folder)
