"""The example service, over real sockets, on the fake and on MinIO."""

import asyncio
import contextlib
import random

import aiohttp
import pytest
import yarl
from aiohttp import web

from examples.file_service import make_app
from tests.support.servers import unique_name
from tfenv import Env
from tfenv.testing import FakeEnv

pytestmark = [pytest.mark.asyncio, pytest.mark.slow]
LARGE = random.Random(0).randbytes(20 << 20)


class Bucket:
    def __init__(self, minio):
        self.env = Env(storage_options={"s3": minio.options()}) if minio else FakeEnv()
        self.client, self.key = minio and minio.client(), unique_name()
        self.folder = f"s3://bucket/{self.key}"

    def unfinished_uploads(self):
        if not self.client:
            return []
        reply = self.client.list_multipart_uploads(Bucket="bucket", Prefix=f"{self.key}/f")
        return reply.get("Uploads", [])


@pytest.fixture(params=["fake", "minio"])
def bucket(request):
    return Bucket(request.getfixturevalue("plain_minio") if request.param == "minio" else None)


@contextlib.asynccontextmanager
async def serving(bucket, **options):
    """Yield a client of the service, its port, and a queue of the requests that it has ended."""
    app, ended = make_app(bucket.env, bucket.folder), asyncio.Queue()

    @web.middleware
    async def note_the_end(request, handler):
        try:
            return await handler(request)
        finally:
            ended.put_nowait(request.method)

    app.middlewares.append(note_the_end)
    runner = web.AppRunner(app, **options)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    port = runner.addresses[0][1]
    try:
        async with aiohttp.ClientSession(f"http://127.0.0.1:{port}") as client:
            yield client, port, ended
    finally:
        await runner.cleanup()


async def until(condition):
    async with asyncio.timeout(60):
        while not await asyncio.to_thread(condition):
            await asyncio.sleep(0.05)


@pytest.mark.filterwarnings("ignore:Sending a large body")
async def test_an_upload_comes_back(bucket):
    async with serving(bucket) as (client, *_):
        reply = await client.put("/files/d/Zoë 1.csv", data=LARGE, headers={"Content-Type": "a/b"})
        assert reply.status == 201
        reply = await client.get("/files/d/Zoë 1.csv")
        assert (reply.content_type, reply.content_disposition.filename) == ("a/b", "Zoë 1.csv")
        assert await reply.read() == LARGE
        assert (await client.get("/files/absent")).status == 404
        assert (await client.get("/files/d")).status == 409


async def test_links(bucket):
    async with serving(bucket) as (client, *_), aiohttp.ClientSession() as browser:
        links = await (await client.get("/links/a+b.txt")).json()
        put, get = (yarl.URL(links[way], encoded=True) for way in ("PUT", "GET"))
        assert (await browser.put(put, data=b"direct")).status == 200
        assert await (await browser.get(get)).read() == b"direct"
        assert await (await client.get("/files/a+b.txt")).read() == b"direct"


@pytest.mark.parametrize("cancels", [False, True], ids=["an-error", "a-cancellation"])
async def test_a_client_that_hangs_up_leaves_the_old_object_and_no_parts(bucket, cancels):
    await bucket.env.aio.write_file(url := f"{bucket.folder}/f", b"old")
    async with serving(bucket, handler_cancellation=cancels) as (_, port, ended):
        _, sending = await asyncio.open_connection("127.0.0.1", port)
        sending.write(b"PUT /files/f HTTP/1.1\r\nHost: h\r\nContent-Length: 99999999\r\n\r\n")
        sending.write(LARGE)
        await sending.drain()
        await until(lambda: not bucket.client or bucket.unfinished_uploads())
        sending.close()
        assert await ended.get() == "PUT"
        await until(lambda: not bucket.unfinished_uploads())
    assert await bucket.env.aio.read_file(url) == b"old"
