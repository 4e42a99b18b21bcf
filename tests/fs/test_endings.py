"""What is published when a stream is closed by a library, or never closed at all."""

import asyncio
import contextlib
import errno
import gc
import gzip
import io
import json
import pickle
import sys
import threading

import fsspec
import pytest

from tests.support.places import on
from tfenv import errors, use_env
from tfenv.fs import RetryingFileSystem
from tfenv.testing import FakeEnv

URL = "s3://bucket/f"
pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning")


@pytest.fixture
def env():
    env = FakeEnv()
    env.write_file(URL, b"old")
    return env


@pytest.fixture(params=["env", "view"])
def opener(request, env):
    return env.open if request.param == "env" else env.as_fsspec("s3").open


def test_a_text_wrappers_failed_block_publishes_nothing(env, opener):
    with pytest.raises(KeyError), io.TextIOWrapper(opener(URL, "wb")) as file:
        file.write("half")
        raise KeyError
    with pytest.raises(KeyError), contextlib.ExitStack() as stack:
        stack.enter_context(io.TextIOWrapper(opener(URL, "wb"))).write("half")
        raise KeyError
    assert env.read_file(URL) == b"old"


def test_a_failed_block_on_simplecache_publishes_nothing(env):
    with use_env(env, fsspec=True):
        with pytest.raises(KeyError), fsspec.open(f"simplecache::{URL}", "wb") as file:
            file.write(b"half")
            raise KeyError
        assert env.read_file(URL) == b"old"
        with fsspec.open(f"simplecache::{URL}", "wb") as file:
            file.write(b"whole")
    assert env.read_file(URL) == b"whole"


@pytest.mark.parametrize("syncs", [False, True])
def test_a_handlers_last_line_is_published_or_an_error(env, opener, syncs):
    @contextlib.contextmanager
    def logging_failures():
        file = opener(URL, "wb")
        try:
            yield file
        except KeyError:
            file.write(b"it failed")
            if syncs:
                file.sync()
        finally:
            file.close()

    refused = pytest.raises(errors.AbortedError, match="call sync")
    with contextlib.nullcontext() if syncs else refused, logging_failures():
        raise KeyError
    assert env.read_file(URL) == (b"it failed" if syncs else b"old")


def one_line(opener):
    json.dump([1], opener(URL, "w"))


def method(opener):
    opener(URL, "w").write("[1]")


def variable(opener):
    file = opener(URL, "w")
    file.write("[1]")


def rebound(opener):
    for url in (URL, URL + "2"):
        file = opener(url, "w")
        file.write("[1]")


def wrapped(opener):
    json.dump([1], io.TextIOWrapper(opener(URL, "wb")))


def under_a_lock(opener):
    file = opener(URL, "w")
    with threading.Lock():
        file.write("[1]")


@pytest.mark.parametrize("write", [one_line, method, variable, rebound, wrapped, under_a_lock])
def test_a_dropped_stream_is_published(env, opener, write):
    write(opener)
    assert env.read_file(URL) == b"[1]"


@pytest.mark.skipif(sys.gettrace() is not None, reason="a tracer has the place that this needs")
def test_a_stream_that_is_dropped_by_compiled_code_is_published(env, opener):
    pickle.dump([1], opener(URL, "wb"))
    assert pickle.loads(env.read_file(URL)) == [1] and sys.gettrace() is None


def test_a_dropped_compressed_file_is_whole(env):
    json.dump([1], env.as_fsspec("s3").open(URL, "w", compression="gzip"))
    assert gzip.decompress(env.read_file(URL)) == b"[1]"


def test_a_stream_that_a_library_has_finished_with_is_published(env, opener):
    numpy = pytest.importorskip("numpy")
    with gzip.open(opener(URL, "wb"), "wb") as file:
        file.write(b"whole")
    assert gzip.decompress(env.read_file(URL)) == b"whole"
    numpy.savez(opener(URL, "wb"), a=[1])
    assert numpy.load(io.BytesIO(env.read_file(URL)))["a"] == [1]


def test_an_async_blocks_failure_publishes_nothing(env):
    async def fail():
        async with contextlib.AsyncExitStack() as stack:
            stack.enter_context(io.TextIOWrapper(env.open(URL, "wb"))).write("half")
            raise KeyError

    with pytest.raises(KeyError):
        asyncio.run(fail())
    assert env.read_file(URL) == b"old"


def nothing_is_written(opener):
    pickle.dump(lambda: 0, opener(URL, "wb"))


def lines_fail(opener):
    opener(URL, "w").writelines(str(1 / number) for number in (1, 0))


def library_fails(opener):
    with gzip.open(opener(URL, "wb"), "wb") as file:
        file.write(b"half")
        raise KeyError


def python_fails(opener):
    json.dump([1, object()], opener(URL, "w"))


def compiled_code_fails(opener):
    pickle.dump([bytes(200_000), lambda: 0], opener(URL, "wb"))


def argument_fails(opener):
    opener(URL, "w").write(str(1 / 0))


def function_fails(opener):
    file = opener(URL, "w")
    file.write("half")
    raise KeyError


def wrapped_fails(opener):
    json.dump([1, object()], io.TextIOWrapper(opener(URL, "wb")))


def failure_is_swallowed(opener):
    file = opener(URL, "w")
    with contextlib.suppress(TypeError):
        json.dump([1, object()], file)


def swallowed_in_one_line(opener):
    with contextlib.suppress(TypeError): json.dump([1, object()], opener(URL, "w"))  # noqa: E701  # fmt: skip


FAILURES = [python_fails, compiled_code_fails, argument_fails, function_fails, wrapped_fails]
FAILURES += [nothing_is_written, lines_fail, library_fails]


@pytest.mark.parametrize("write", [*FAILURES, failure_is_swallowed, swallowed_in_one_line])
@pytest.mark.parametrize("keeps_the_error", [False, True])
def test_a_stream_that_an_exception_may_have_cut_short_is_not(
    env, opener, write, keeps_the_error, caplog
):
    def run():
        kept = []
        try:
            write(opener)
        except Exception as error:
            kept += [error] * keeps_the_error

    run()
    if "discarded" not in caplog.text:
        gc.collect()
    assert env.read_file(URL) == b"old" and "discarded" in caplog.text


def test_a_dropped_atomic_stream_replaces_nothing(env):
    json.dump([1], env.open(URL, "w", atomic=True))
    assert env.read_file(URL) == b"old"


@pytest.mark.slow
@on("s3", "gcs", "azure")
@pytest.mark.parametrize("mode", "wax")
def test_a_request_that_found_nothing_does_not_keep_a_dropped_stream_alive(place, mode):
    env, path = place[0], f"{place[1]}/new/folder/f"
    json.dump([1], env.open(path, mode))
    assert env.read_file(path) == b"[1]"


def test_a_retry_does_not_keep_a_dropped_stream_alive(env):
    env.register_file_system("s3", RetryingFileSystem(env.get_file_system("s3"), clock=env.clock))
    env.faults.add("open", error=errno.ECONNRESET, times=1)
    one_line(env.open)
    assert env.read_file(URL) == b"[1]"
