"""`env.aio.open` gives what `env.open` does, and publishes nothing that was cut short."""

import asyncio
import gc
import io
import random
import threading

import pytest

from tests.support.places import on
from tests.support.proxy import Proxy
from tests.support.servers import s3_client, s3_options, unique_name
from tests.support.wrappers import wrap
from tfenv import Env, errors
from tfenv._aio import calls, files
from tfenv.fs import ForwardingFileSystem
from tfenv.testing import FakeEnv, simulate

URL = "s3://bucket/f"


@pytest.fixture
def env():
    env = FakeEnv()
    env.write_file(URL, b"old")
    return env


def random_call(chance, mode, marks):
    piece = "".join(chance.choices(["a", "é", "\n", "\r", "\r\n"], k=chance.randrange(30)))
    size = chance.choice([0, 1, 2, 7, 40, 40, 200, -1])
    choices = [("tell",), ("seek", chance.choice(list(marks)))]
    if "r" in mode or "+" in mode:
        choices += [("read", size), ("readline",), ("readline",), ("readline", size)] * 2
    if "r" not in mode or "+" in mode:
        choices += [("write", piece.encode() if "b" in mode else piece)] * 4 + [("flush",)]
    if "b" in mode:
        choices += [("seek", chance.randrange(9), io.SEEK_CUR), ("seek", 0, io.SEEK_END)]
    return chance.choice(choices)


@pytest.mark.asyncio
@pytest.mark.parametrize(
    ("mode", "newline"),
    [
        *((mode, None) for mode in ("rb", "wb", "ab", "r+b", "w+b", "r", "w")),
        *(("r", newline) for newline in ("", "\n", "\r", "\r\n")),
    ],
)
async def test_random_calls_agree_with_the_blocking_file(env, mode, newline, monkeypatch):
    monkeypatch.setattr(files, "_BLOCK_BYTES", 50)
    monkeypatch.setattr(files, "_FIRST_BLOCK_BYTES", 3)
    for seed in range(8):
        chance, marks = random.Random(seed), {0: 0}
        start = "".join(chance.choices(["abc", "é", "\n", "\r", "\r\n"], k=300)).encode()
        env.write_file("/tmp/plain", start)
        env.write_file("/tmp/awaited", start)
        with env.open("/tmp/plain", mode, newline=newline) as plain:
            async with env.aio.open("/tmp/awaited", mode, newline=newline) as awaited:
                for _ in range(60):
                    name, *arguments = random_call(chance, mode, marks)
                    expected = getattr(plain, name)(*arguments)
                    if name == "seek" and "b" not in mode:
                        await awaited.seek(marks[expected])
                    elif name == "tell" and "b" not in mode:  # A place in a text is opaque.
                        marks[expected] = await awaited.tell()
                    else:
                        assert await getattr(awaited, name)(*arguments) == expected, (seed, name)
                        marks |= {expected: expected} if name == "tell" else {}
        assert env.read_file("/tmp/awaited") == env.read_file("/tmp/plain")


@pytest.mark.slow
@pytest.mark.asyncio
@on("local", "fake-s3", "s3", "gcs", "sftp")
async def test_many_lines_take_few_turns_on_a_thread(place, monkeypatch):
    (env, root), turns, call = place, [], calls.call
    monkeypatch.setattr(calls, "call", lambda *given: turns.append(1) or call(*given))
    lines = [f"{number:0100} é\n" for number in range(25_000)]
    async with env.aio.open(f"{root}/f", "w") as file:
        for line in lines:
            await file.write(line)
    async with env.aio.open(f"{root}/f") as file:
        assert [line async for line in file] == lines
    assert file.closed and len(turns) < 20


@pytest.mark.asyncio
async def test_it_can_be_awaited_and_takes_the_options_of_open(env):
    file = await env.aio.open(URL, "wb", content_type="a/b", headers={"Cache-Control": "no-store"})
    buffer = bytearray(b"1")
    await file.write(buffer)
    buffer[0:] = b"2"
    await asyncio.gather(*(file.write(each) for each in (buffer, bytes(2 << 20), b"3")))
    assert env.read_file(URL) == b"old"
    await file.close()
    await file.close()
    info = env.file_info(URL)
    assert (info.content_type, info.headers) == ("a/b", {"Cache-Control": "no-store"})
    assert env.read_file(URL) == b"12" + bytes(2 << 20) + b"3"
    with pytest.raises(ValueError, match="closed"):
        await file.write(b"late")


@pytest.mark.asyncio
async def test_misuse_raises_at_once(env):
    with pytest.raises(errors.NotFoundError):
        await env.aio.open("s3://bucket/absent")
    async with env.aio.open(URL, "rb") as file:
        assert await file.read(1) + await file.read(1) == b"ol"
        with pytest.raises(io.UnsupportedOperation):
            await file.write(b"x")
        assert await file.read() == b"d"
    with pytest.raises(ValueError, match="closed"):
        await file.read(1)
    for mode, wrong in [("w", b"bytes"), ("wb", "text")]:
        async with env.aio.open("/tmp/f", mode) as file:
            with pytest.raises(TypeError):
                await file.write(wrong)


@pytest.mark.asyncio
@pytest.mark.parametrize(
    ("path", "atomic", "left"),
    [(URL, False, b"old"), ("/tmp/f", True, b"old"), ("/tmp/f", False, b"half")],
)
async def test_an_exception_aborts(env, path, atomic, left):
    env.write_file(path, b"old")
    with pytest.raises(KeyError):
        async with env.aio.open(path, "wb", atomic=atomic) as file:
            await file.write(b"half")
            raise KeyError
    assert env.read_file(path) == left


@pytest.mark.asyncio
async def test_a_swallowed_error_still_publishes_nothing(env):
    with pytest.raises(UnicodeEncodeError):
        async with env.aio.open(URL, "w", encoding="ascii") as file:
            await file.write("fine")
            await file.write("é")
            with pytest.raises(UnicodeEncodeError):
                await file.flush()
    assert env.read_file(URL) == b"old"


@pytest.mark.asyncio
async def test_a_dropped_file_publishes_nothing(env, caplog):
    before = set(threading.enumerate())
    file = await env.aio.open(URL, "wb")
    await file.write(bytes(2 << 20))
    await file.write(b"held")
    del file
    gc.collect()
    for thread in set(threading.enumerate()) - before:
        await asyncio.to_thread(thread.join)
    assert env.read_file(URL) == b"old" and "never closed" in caplog.text


@pytest.mark.asyncio
async def test_a_file_that_opens_as_its_task_is_cancelled_publishes_nothing(env):
    loop = asyncio.get_running_loop()

    class Cancelling(ForwardingFileSystem):
        def open_write(self, path, mode, **more):
            cancelled = threading.Event()
            loop.call_soon_threadsafe(lambda: (task.cancel(), cancelled.set()))
            cancelled.wait()
            return super().open_write(path, mode, **more)

    wrap(env, "s3", Cancelling)
    task = asyncio.ensure_future(env.aio.open(URL, "wb"))
    with pytest.raises(asyncio.CancelledError):
        await task
    gc.collect()
    assert env.read_file(URL) == b"old"


def test_after_a_cancelled_call_no_other_succeeds():
    async def main(aio):
        async with aio.open(URL, "wb") as file:
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(file.write(bytes(2 << 20)), 30)

    with simulate() as env:
        env.write_file(URL, b"old")
        env.faults.add("write", error=None, delay=600)
        with pytest.raises(errors.AbortedError, match="cancelled"):
            asyncio.run(main(env.aio))
        assert env.read_file(URL) == b"old"


@pytest.mark.slow
@pytest.mark.asyncio
async def test_a_task_that_is_cancelled_at_every_await_leaves_no_parts(moto_endpoint):
    """anyio, and so Starlette, cancels in this way."""
    import anyio

    client, key = s3_client(moto_endpoint), unique_name()

    def uploads():
        return client.list_multipart_uploads(Bucket="bucket", Prefix=key).get("Uploads")

    with Proxy(moto_endpoint) as proxy:
        env = Env(storage_options={"s3": s3_options(proxy.endpoint)})
        with anyio.CancelScope() as scope:
            async with env.aio.open(f"s3://bucket/{key}", "wb") as file:
                await file.write(bytes(9 << 20))
                assert uploads()
                scope.cancel()
                await asyncio.sleep(60)
        async with asyncio.timeout(60):
            while uploads():
                await asyncio.sleep(0.05)
        assert not env.file_exists(f"s3://bucket/{key}")
