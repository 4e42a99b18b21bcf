"""`env.aio` gives what the plain calls do, on every backend, and never blocks the loop."""

import asyncio
import contextvars
import inspect
import os
import pickle
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from tests.support.proxy import Proxy
from tests.support.servers import gcs_options, s3_options, unique_name
from tfenv import Env, ThreadOptions, errors
from tfenv.fs import ForwardingFileSystem
from tfenv.testing import FakeEnv

NOT_AWAITED = {
    "returns a handle": """new_writable_file new_appendable_file new_random_access_file
        lock_file local_path start_thread new_thread_pool schedule_after schedule_every""",
    "waits for nothing": """now_nanos now_micros now_seconds monotonic cpu_count memory_limit
        register_file_system get_file_system registered_schemes as_fsspec default""",
}


@pytest.fixture(params=["local", "memory", "s3", "gs", "sftp", "fake", "fake s3"])
def place(request, tmp_path):
    get = request.getfixturevalue
    env, parent = {
        "local": lambda: (Env(), str(tmp_path)),
        "memory": lambda: (Env(), "memory:/"),
        "s3": lambda: (
            Env(storage_options={"s3": s3_options(get("moto_endpoint"))}),
            "s3://bucket",
        ),
        "gs": lambda: (
            Env(storage_options={"gs": gcs_options(get("gcs_endpoint"))}),
            "gs://bucket",
        ),
        "sftp": lambda: (Env(storage_options={"sftp": get("sftp_server")[0]}), "sftp://127.0.0.1"),
        "fake": lambda: (FakeEnv(), "/tmp"),
        "fake s3": lambda: (FakeEnv(), "s3://bucket"),
    }[request.param]()
    return env, f"{parent}/{unique_name()}"


def test_every_call_without_a_handle_has_its_awaitable_form():
    methods = {name for name, _ in inspect.getmembers(Env, callable) if not name.startswith("_")}
    awaited = {name for name in dir(Env().aio) if not name.startswith("_")}
    assert awaited == methods - set(" ".join(NOT_AWAITED.values()).split())


@pytest.mark.slow
def test_a_whole_job(place):
    env, top = place

    async def job(aio):
        await aio.recursively_create_dir(f"{top}/d")
        names = [f"{top}/d/{number:02}" for number in range(12)]
        await asyncio.gather(*(aio.write_file(name, name.encode()) for name in names))
        assert await asyncio.gather(*map(aio.read_file, names)) == [n.encode() for n in names]
        assert sorted([info.path async for info in aio.list_files(top)]) == names
        assert [each async for each in aio.walk(top)] == list(env.walk(top))
        await aio.write_file(path=f"{top}/a", data=b"one", atomic=True)
        await aio.copy_file(f"{top}/a", f"{top}/b")
        await aio.rename_file(f"{top}/b", dst=f"{top}/c")
        await aio.delete_file(f"{top}/a")
        assert await aio.get_children(top) == ["c", "d"]
        assert await aio.get_matching_paths(f"{top}/d/1*") == names[10:]
        assert await aio.file_info(f"{top}/c") == env.file_info(f"{top}/c")
        with pytest.raises(errors.NotFoundError, match="absent"):
            await aio.read_file(f"{top}/absent")
        await aio.delete_recursively(top)
        assert not await aio.file_exists(top)

    asyncio.run(job(env.aio))


def test_bad_arguments_raise_as_on_the_env():
    aio = FakeEnv().aio
    for call, error in [
        (aio.read_file(), TypeError),
        (aio.read_file(3), TypeError),
        (aio.write_file(data=b""), TypeError),
        (aio.write_file("/tmp/f", "text"), TypeError),
        (aio.stat("a\0"), errors.InvalidArgumentError),
        (aio.sleep(float("nan")), errors.InvalidArgumentError),
    ]:
        with pytest.raises(error):
            asyncio.run(call)


def test_the_loop_runs_while_a_call_waits(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")

    async def main(aio):
        reading = asyncio.create_task(aio.read_file(pipe))
        await aio.sleep(0.01)
        assert not reading.done()
        await aio.write_file(pipe, b"from the same loop")
        return await reading

    assert asyncio.run(main(Env().aio)) == b"from the same loop"


def test_the_first_call_builds_its_client_off_the_loop(monkeypatch):
    env, threads = Env(), []
    build = env._files._backends.open

    def watched(scheme):
        threads.append(threading.current_thread())
        return build(scheme)

    monkeypatch.setattr(env._files._backends, "open", watched)
    assert not asyncio.run(env.aio.file_exists(f"memory://{unique_name()}"))
    assert threads
    assert threading.current_thread() not in threads


@pytest.mark.slow
def test_gathered_reads_overlap_up_to_the_limit(moto_endpoint):
    with Proxy(moto_endpoint) as proxy:
        env = Env(storage_options={"s3": s3_options(proxy.endpoint)})
        env.write_file(path := f"s3://bucket/{unique_name()}", b"data")
        together = threading.Barrier(64, timeout=60)

        def wait_for_the_others():
            together.wait()

        proxy.requests.clear()
        proxy.on("GET", wait_for_the_others, times=64)

        async def main():
            return await asyncio.gather(*(env.aio.read_file(path) for _ in range(100)))

        assert asyncio.run(main()) == [b"data"] * 100
        assert len(proxy.requests) == 100


@pytest.mark.slow
def test_a_small_object_needs_no_thread_and_any_other_outcome_is_the_usual(moto_endpoint):
    with Proxy(moto_endpoint) as proxy:
        env = Env(storage_options={"s3": s3_options(proxy.endpoint, deadline=8)})
        top = f"s3://bucket/{unique_name()}"
        env.write_file(f"{top}/f", b"data")
        env.write_file(f"{top}/empty", b"")

        async def main(read):
            before = set(threading.enumerate())
            assert await read(f"{top}/f") == b"data"
            assert not [each for each in set(threading.enumerate()) - before if "aio" in each.name]
            proxy.requests.clear()
            for action in (503, "stay silent"):
                proxy.on("GET", action)
            assert await read(f"{top}/f") == b"data" and len(proxy.requests) == 3
            assert await read(f"{top}/empty") == b""
            for path, error in [(f"{top}/absent", errors.NotFoundError), (top, IsADirectoryError)]:
                with pytest.raises(error, match=path):
                    await read(path)
            env.read_file = lambda path: b"mocked"
            assert await read(f"{top}/f") == b"mocked"

        asyncio.run(main(env.aio.read_file))


def test_a_listing_gives_what_came_before_its_error_and_reads_little_ahead():
    env = FakeEnv()
    for number in range(50):
        env.write_file(f"/tmp/{number:02}", b"")
    fault = env.faults.add("stat", "/tmp/20")
    seen = []

    async def main(stop_at):
        async for info in env.aio.list_files("/tmp"):
            seen.append(info.path)
            if len(seen) == stop_at:
                break

    asyncio.run(main(3))
    assert fault.hits == 0
    seen.clear()
    with pytest.raises(OSError, match="/tmp/20"):
        asyncio.run(main(None))
    assert len(seen) == 20


def test_a_walk_can_be_pruned():
    env = FakeEnv()
    for name in ("a/x", "b/y"):
        env.recursively_create_dir(f"/tmp/{name}")

    async def tops():
        async for top, directories, _ in env.aio.walk("/tmp"):
            directories[:] = [name for name in directories if name != "a"]
            yield top

    async def main():
        return [top async for top in tops()]

    assert asyncio.run(main()) == ["/tmp", "/tmp/b", "/tmp/b/y"]


def test_a_call_has_its_tasks_context_and_the_envs_thread_options(tmp_path):
    request, seen = contextvars.ContextVar("request"), []

    class Watching(ForwardingFileSystem):
        def stat(self, path):
            seen.append((request.get(), threading.current_thread().daemon))
            return super().stat(path)

    env = Env(thread_options=ThreadOptions(daemon=True))
    env.register_file_system("file", Watching(env.get_file_system("file")))

    async def serve(name):
        request.set(name)
        await env.aio.stat(tmp_path)

    async def main():
        await asyncio.gather(serve("a"), serve("b"))

    asyncio.run(main())
    assert sorted(seen) == [("a", True), ("b", True)]


def test_a_subclasss_method_is_the_one_that_runs():
    class Canned(Env):
        def read_file(self, path):
            return path.encode()

    assert asyncio.run(Canned().aio.read_file("anything")) == b"anything"


def test_one_env_serves_loops_on_several_threads_and_still_pickles(tmp_path):
    env = Env()

    def work(number):
        asyncio.run(env.aio.write_file(tmp_path / str(number), b"%d" % number))
        return asyncio.run(pickle.loads(pickle.dumps(env)).aio.read_file(tmp_path / str(number)))

    with env.new_thread_pool(4) as pool:
        assert list(pool.map(work, range(8))) == [b"%d" % number for number in range(8)]


@pytest.mark.slow
def test_the_calls_are_typed_as_the_plain_ones(tmp_path):
    (tmp_path / "use.py").write_text(
        "from typing import assert_type\n"
        "from tfenv import Env\n"
        "async def use(env: Env) -> None:\n"
        "    assert_type(await env.aio.read_file(path='f'), bytes)\n"
        "    async for info in env.aio.list_files('d'):\n"
        "        assert_type(info.length, int)\n"
        "    await env.aio.write_file('f', b'', atomic='yes')  # type: ignore[arg-type]\n"
    )
    options = ["--strict", "--follow-imports=silent", "--no-site-packages", "--cache-dir", tmp_path]
    command = [sys.executable, "-m", "mypy", *options, tmp_path / "use.py"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
