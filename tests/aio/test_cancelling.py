"""A cancelled `env.aio` call stops its request and frees what it held."""

import asyncio
import contextlib
import os
import random
import socket
import threading
import time

import psutil
import pytest

from tests.support.azurite import azure_options
from tests.support.proxy import Proxy, Reply
from tests.support.servers import gcs_options, s3_client, s3_options, unique_name
from tfenv import Env


async def until(condition):
    async with asyncio.timeout(10):  # This is less than the 15 s after which a request gives up.
        while not condition():
            await asyncio.sleep(0.01)


def workers():
    return [thread for thread in threading.enumerate() if thread.name.startswith("tfenv-aio")]


def connections_to(port):
    return [each for each in psutil.Process().net_connections() if each.raddr[1:] == (port,)]


async def cancel(tasks):
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)
    assert all(task.cancelled() for task in tasks)


@pytest.fixture
def silent_port():
    """The kernel accepts connections here, and nothing ever answers."""
    with socket.create_server(("127.0.0.1", 0), backlog=256) as listener:
        yield listener.getsockname()[1]


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["s3", "gs", "az", "http", "sftp"])
def test_a_hundred_reads_of_a_silent_server_leave_nothing(scheme, silent_port, tmp_path):
    endpoint = f"http://127.0.0.1:{silent_port}"
    options, top, connections = {
        "s3": (s3_options(endpoint), "s3://bucket", 64),
        "gs": (gcs_options(endpoint), "gs://bucket", 64),
        "az": (azure_options(endpoint), "az://bucket", 64),
        "http": ({}, endpoint, 64),
        "sftp": (
            {"password": "test", "allow_agent": False, "look_for_keys": False},
            f"sftp://test@127.0.0.1:{silent_port}",
            1,
        ),
    }[scheme]
    aio = Env(storage_options={scheme: options}).aio
    (tmp_path / "f").write_bytes(b"data")

    def others():
        shared = ("fsspecIO", "asyncio_")  # These serve every client of the process.
        return {each for each in threading.enumerate() if not each.name.startswith(shared)}

    async def main():
        before = others()
        tasks = [asyncio.create_task(aio.read_file(f"{top}/{number}")) for number in range(100)]
        await until(lambda: len(connections_to(silent_port)) >= connections)
        assert await aio.read_file(tmp_path / "f") == b"data"
        await cancel(tasks)
        await until(lambda: others() <= before and not connections_to(silent_port))

    asyncio.run(main())


@pytest.mark.slow
def test_the_same_client_answers_at_once_afterwards(moto_endpoint):
    with Proxy(moto_endpoint) as proxy:
        aio = Env(storage_options={"s3": s3_options(proxy.endpoint)}).aio
        proxy.on("GET /bucket/silent", "stay silent", times=100)

        async def main():
            await aio.write_file(path := f"s3://bucket/{unique_name()}", b"data")
            tasks = [asyncio.create_task(aio.read_file("s3://bucket/silent")) for _ in range(100)]
            await until(lambda: proxy.fired == 64)
            await cancel(tasks[::-1])  # A worker that is freed first would start a waiting read.
            async with asyncio.timeout(10):
                assert await aio.read_file(path) == b"data"
            await until(lambda: not workers() and len(connections_to(proxy.server_port)) <= 1)

        asyncio.run(main())
        assert proxy.fired == 64


def test_a_pause_between_retries_is_cut_short(moto_endpoint):
    with Proxy(moto_endpoint) as proxy:
        proxy.on("GET", Reply(503, headers={"Retry-After": "20"}))

        async def main():
            task = asyncio.create_task(Env().aio.read_file(f"{proxy.endpoint}/f"))
            await until(lambda: proxy.received)
            await asyncio.sleep(0.2)
            await cancel([task])
            await until(lambda: not workers())

        asyncio.run(main())
        assert len(proxy.requests) == 1


@pytest.mark.slow
@pytest.mark.parametrize("silent", ["PUT .*partNumber=2", "POST .*uploadId"])
def test_a_cancelled_upload_leaves_the_old_object_and_no_parts(moto_endpoint, silent):
    key = unique_name()
    with Proxy(moto_endpoint) as proxy:
        aio = Env(storage_options={"s3": s3_options(proxy.endpoint)}).aio

        async def main():
            await aio.write_file(f"s3://bucket/{key}", b"old")
            proxy.on(silent, "stay silent")
            task = asyncio.create_task(aio.write_file(f"s3://bucket/{key}", bytes(17 << 20)))
            await until(lambda: proxy.fired)
            await cancel([task])
            await until(lambda: not workers())
            return await aio.read_file(f"s3://bucket/{key}")

        assert asyncio.run(main()) == b"old"
    uploads = s3_client(moto_endpoint).list_multipart_uploads(Bucket="bucket", Prefix=key)
    assert not uploads.get("Uploads")


@pytest.mark.slow
def test_a_cancelled_walk_drops_the_listings_that_it_began_ahead(moto_endpoint):
    with Proxy(moto_endpoint) as proxy:
        env = Env(storage_options={"s3": s3_options(proxy.endpoint)})
        top = f"s3://bucket/{unique_name()}"
        for number in range(5):
            env.write_file(f"{top}/{number}/f", b"")

        async def walk():
            async for _ in env.aio.walk(top):
                proxy.on("list-type", "stay silent", times=100)

        async def main():
            task = asyncio.create_task(walk())
            await until(lambda: proxy.fired == 5)
            await cancel([task])
            with contextlib.suppress(asyncio.CancelledError):
                await task
            del task
            await until(lambda: not connections_to(proxy.server_port))

        asyncio.run(main())


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["local", "sftp", "s3"])
def test_writes_cancelled_at_random_are_wholly_old_or_wholly_new(backend, request, tmp_path):
    options, top = {}, f"{tmp_path}/d"
    if backend == "sftp":
        options = request.getfixturevalue("sftp_server")[0]
        top = f"sftp://127.0.0.1/{unique_name()}"
    elif backend == "s3":
        options = s3_options(request.getfixturevalue("moto_endpoint"))
        top = f"s3://bucket/{unique_name()}"
    env = Env(storage_options={backend: options} if options else None)
    chance, size = random.Random(0), 3 << 20
    env.create_dir(top)

    async def main():
        await env.aio.write_file(f"{top}/f", bytes(size))
        start = time.monotonic()
        await env.aio.write_file(f"{top}/f", bytes(size))
        seconds = time.monotonic() - start
        for number in range(1, 13):
            write = env.aio.write_file(f"{top}/f", bytes([number]) * size, atomic=number % 2 == 0)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(write, chance.uniform(0, seconds))
            found = env.read_file(f"{top}/f")
            assert found == found[:1] * size
            assert found
        await until(lambda: not workers())

    asyncio.run(main())
    assert env.get_children(top) == ["f"]


@pytest.mark.slow
def test_a_call_that_is_stuck_in_the_kernel_does_not_hold_its_task(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")

    async def main():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(Env().aio.read_file(pipe), 0.2)

    asyncio.run(main())
    (stuck,) = workers()
    pipe.write_bytes(b"")
    stuck.join()


def test_a_cancelled_local_copy_stops_and_leaves_nothing(tmp_path):
    with open(tmp_path / "big", "wb") as file:
        file.truncate(256 << 20)
    reports, is_cancelled = [], threading.Event()

    def progress(done, total):
        reports.append(done)
        is_cancelled.wait()

    async def main():
        copy = Env().aio.copy_file(tmp_path / "big", tmp_path / "copy", progress=progress)
        task = asyncio.create_task(copy)
        await until(lambda: reports)
        task.cancel()
        await asyncio.sleep(0)
        is_cancelled.set()
        await until(lambda: not workers())

    asyncio.run(main())
    assert (len(reports), os.listdir(tmp_path)) == (1, ["big"])


@pytest.mark.slow
def test_an_sftp_server_that_falls_silent_is_left(sftp_server):
    options, folder = sftp_server
    os.mkfifo(pipe := folder / unique_name())  # Opening it stops the whole server.
    aio = (env := Env(storage_options={"sftp": options})).aio

    async def main():
        await aio.write_file(path := f"sftp://127.0.0.1/{unique_name()}", b"data")
        url = f"sftp://127.0.0.1/{pipe.name}"
        other = env.new_writable_file(path)
        tasks = [asyncio.create_task(aio.read_file(url)) for _ in range(20)]
        try:
            await asyncio.sleep(0.6)
            await cancel(tasks)
            await until(lambda: not workers())
        finally:
            holder = os.open(pipe, os.O_RDWR)
            pipe.unlink()
            await asyncio.sleep(0.1)
            os.close(holder)
        with other:  # The cancellation has left the connection to this write.
            other.append(b"later")
        assert await aio.read_file(path) == b"later"

    asyncio.run(main())
