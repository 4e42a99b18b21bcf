"""Ctrl-C, at each point where Python looks for it, leaves nothing held once it is dropped."""

import asyncio
import contextlib
import gc
import itertools
import os
import signal
import sys
import threading

import psutil
import pytest

from tests.support import servers
from tfenv import Env
from tfenv.cache import ExpiringLRUCache
from tfenv.testing import FakeClock

pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning")


def interrupt(work, point):
    """Raise at a function's start or after a built-in's return. Say whether the point was met."""
    count = itertools.count()

    def on_event(frame, event, argument):
        if event == "c_return" and argument.__name__ == "__enter__":
            return  # Python does not look for signals as a `with` block begins.
        if event in ("call", "c_return") and not is_finalizer(frame) and next(count) == point:
            raise KeyboardInterrupt

    def is_finalizer(frame):
        return frame and (frame.f_code.co_name == "__del__" or is_finalizer(frame.f_back))

    with contextlib.suppress(KeyboardInterrupt):
        sys.setprofile(on_event)
        try:
            work()
        finally:
            sys.setprofile(None)
    return next(count) > point


def each_interruption(work):
    work()  # Imports are not what is being tried.
    gc.collect()
    gc.freeze()  # This makes each collection quick.
    try:
        for point in itertools.count():
            if not interrupt(work, point):
                assert point > 5
                return
            gc.collect()
            yield point
    finally:
        gc.unfreeze()


def descriptors_in(folder):
    links = (os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd"))
    return [link for link in links if link.startswith(str(folder))]


def write_stream(env, path):
    with env.open(path, "w", atomic=True) as file:
        file.write("whole")


def read_stream(env, path):
    with env.open(path) as file:
        file.read()


def hold_lock(env, path):
    with env.lock_file(path):
        pass


def write_on_condition(env, path):
    env.write_file(path, b"whole", if_version=env.file_info(path).version)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="descriptors are found in /proc")
@pytest.mark.parametrize(
    "work",
    [
        lambda env, path: env.write_file(path, b"whole", atomic=True),
        lambda env, path: env.copy_file(path + "2", path, overwrite=True),
        lambda env, path: env.read_file(path),
        write_stream,
        read_stream,
        hold_lock,
        write_on_condition,
    ],
)
def test_no_lock_descriptor_or_sibling_is_left(tmp_path, work):
    env, path = Env(), str(tmp_path / "f")
    for name in ("f", "f2"):
        (tmp_path / name).write_text("whole")
    for point in each_interruption(lambda: work(env, path)):
        names = {name for name in os.listdir(tmp_path) if not name.startswith(".tfenv-lock-")}
        assert (names, descriptors_in(tmp_path)) == ({"f", "f2"}, []), point
        assert env.read_file(path) == b"whole"


def on_another_thread(work):
    results = []
    thread = threading.Thread(target=lambda: results.append(work()), daemon=True)
    thread.start()
    thread.join(30)
    return results


@pytest.mark.slow
def test_the_next_caller_computes_and_the_cache_stays_whole():
    clock = FakeClock()
    cache, keys = ExpiringLRUCache(10, 3, clock=clock), itertools.count()
    used = []

    def work():
        used.append(next(keys))
        cache.lookup_or_compute(used[-1], str)
        cache.delete(used[-1] - 1)
        cache.expire()

    def check():
        assert cache.lookup_or_compute(used[-1], str) == str(used[-1])
        for _ in range(4):
            cache[next(keys)] = "filler"
        return len(cache)

    for point in each_interruption(work):
        assert on_another_thread(check) == [3], point
        clock.advance(11 * (point % 2))


@pytest.mark.slow
def test_a_caller_that_is_waiting_is_not_left_behind():
    cache, waiters, results = ExpiringLRUCache(10), [], []

    def compute(key):
        profile = sys.getprofile()
        sys.setprofile(None)
        hits = cache.stats().hits
        wait = threading.Thread(target=lambda: results.append(cache.lookup_or_compute(key, str)))
        wait.daemon = True
        wait.start()
        waiters.append(wait)
        while cache.stats().hits == hits and wait.is_alive():
            pass
        sys.setprofile(profile)
        return str(key)

    keys = itertools.count()
    for point in each_interruption(lambda: cache.lookup_or_compute(next(keys), compute)):
        for waiter in waiters:
            waiter.join(30)
        assert len(results) == len(waiters), point


@pytest.mark.slow
@pytest.mark.parametrize("place", ["sftp"], indirect=True)
@pytest.mark.filterwarnings("ignore:(?s)Exception ignored.*WeakSet")
def test_an_sftp_connection_outlasts_an_interrupt_and_keeps_nothing_open(place):
    env, root = place
    env.write_file(f"{root}/f", b"data")
    with env.new_writable_file(f"{root}/other") as other:
        for point in each_interruption(lambda: env.read_file(f"{root}/f")):
            assert env.stat(f"{root}/f").length == 4, point
        other.append(b"kept")
    assert env.read_file(f"{root}/other") == b"kept"
    files = [each.path for child in psutil.Process().children() for each in child.open_files()]
    assert not [path for path in files if path.endswith(f"{root.rpartition('/')[2]}/f")]


@pytest.mark.slow
def test_an_upload_that_is_interrupted_as_it_starts_is_aborted(moto_endpoint, monkeypatch):
    from tfenv.fs._clients.s3 import upload

    def sender(method, **arguments):
        send = real_sender(method, **arguments)

        async def interrupting(fs, activity):
            reply = await send(fs, activity)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            await asyncio.sleep(0.1)
            return reply

        return interrupting if method == "create_multipart_upload" else send

    real_sender = upload.sender
    monkeypatch.setattr(upload, "sender", sender)
    env, key = Env(storage_options={"s3": servers.s3_options(moto_endpoint)}), servers.unique_name()
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            env.write_file(f"s3://bucket/{key}", bytes(9 << 20))
    finally:
        signal.signal(signal.SIGINT, earlier)
    assert (
        not servers.s3_client(moto_endpoint)
        .list_multipart_uploads(Bucket="bucket", Prefix=key)
        .get("Uploads")
    )
