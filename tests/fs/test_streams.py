"""What `Env.open` adds to the built-in rules: publishing, rivals, wrappers, faults, power cuts."""

import errno
import io
import os
import subprocess
import threading

import pytest

from tests.support.places import IN_PLACE, STORES, on
from tests.support.proxy import Proxy
from tests.support.servers import s3_client, s3_options, unique_name
from tests.support.wrappers import HandWritten, watching, wrap
from tfenv import Env, errors
from tfenv.fs import CachingFileSystem, ForwardingFileSystem, RetryingFileSystem
from tfenv.testing import FakeEnv


@pytest.mark.slow
@on(*STORES)
def test_a_plus_stream_on_a_store_publishes_on_sync_and_close_alone(place):
    env, path = place[0], f"{place[1]}/f"
    env.write_file(path, b"old")
    with pytest.raises(KeyError), env.open(path, "r+b") as file:
        file.write(b"n")
        file.flush()
        assert env.read_file(path) == b"old"
        file.sync()
        file.write(b"e")
        file.sync()
        file.write(b"w")
        raise KeyError
    assert env.read_file(path) == b"ned"
    env.open(path, "w+b").write(b"whole")
    assert env.read_file(path) == b"whole"


@on(*IN_PLACE)
def test_in_place_others_see_a_flush_unless_it_is_atomic(place):
    env, path = place[0], f"{place[1]}/f"
    env.write_file(path, b"old")
    with env.open(path, "r+b") as file:
        file.write(b"b")
        file.flush()
        assert env.read_file(path) == b"bld"
    with pytest.raises(KeyError), env.open(path, "r+b", atomic=True) as file:
        file.write(b"new")
        file.sync()
        assert env.read_file(path) == b"bld"
        raise KeyError
    assert (env.get_children(place[1]), env.read_file(path)) == (["f"], b"bld")


@on("local", "sftp", *STORES)
def test_an_edit_does_not_overwrite_a_rivals_change(place):
    env, path = place[0], f"{place[1]}/f"
    env.write_file(path, b"old")
    with pytest.raises(errors.AbortedError), env.open(path, "r+b", atomic=True) as file:
        file.write(b"new")
        env.write_file(path, b"the rival's")
    assert (env.get_children(place[1]), env.read_file(path)) == (["f"], b"the rival's")


@pytest.mark.slow
def test_an_edit_keeps_the_headers_and_one_that_changes_nothing_uploads_nothing(moto_endpoint):
    key, client = unique_name(), s3_client(moto_endpoint)
    headers = {"ContentType": "text/csv", "CacheControl": "no-cache", "Metadata": {"by": "me"}}
    client.put_object(Bucket="bucket", Key=key, Body=b"old", **headers)
    with Proxy(moto_endpoint) as proxy:
        env = Env(storage_options={"s3": s3_options(proxy.endpoint)})
        with env.open(f"s3://bucket/{key}", "r+") as file:
            assert file.read() == "old"
        assert not [request for request in proxy.requests if request.startswith("PUT")]
        with env.open(f"s3://bucket/{key}", "a+", metadata={"step": "2"}) as file:
            file.write("er")
    found = client.get_object(Bucket="bucket", Key=key)
    assert (found["Body"].read(), found["CacheControl"]) == (b"older", "no-cache")
    assert (found["ContentType"], found["Metadata"]["by"], found["Metadata"]["step"]) == (
        "text/csv",
        "me",
        "2",
    )


@on("fake-s3", "s3")
@pytest.mark.parametrize("mode", ["wb", "ab", "w"])
def test_asking_a_plain_writer_for_its_own_position_does_no_harm(place, mode):
    env, path = place[0], f"{place[1]}/f"
    with env.open(path, mode) as file:
        file.write(b"abc" if "b" in mode else "abc")
        assert not file.seekable()
        with pytest.raises(io.UnsupportedOperation):
            file.seek(file.tell())
    with pytest.raises(errors.UnimplementedError, match=r"w\+b"), env.open(path, mode) as file:
        file.write(b"def" if "b" in mode else "def")
        with pytest.raises(io.UnsupportedOperation):
            file.truncate(1)
    assert env.read_file(path) == b"abc"


class Inverting(ForwardingFileSystem):
    """Stores each byte inverted. Its files pass on whatever they do not know."""

    class File:
        def __init__(self, inner):
            self.inner = inner

        def __getattr__(self, name):
            return getattr(self.inner, name)

        def read(self, offset, n):
            return bytes(255 - each for each in self.inner.read(offset, n))

        def write(self, data):
            self.inner.write(bytes(255 - each for each in data))

    def open_read(self, path):
        return self.File(super().open_read(path))

    def open_write(self, path, mode, *, permissions=None):
        return self.File(super().open_write(path, mode, permissions=permissions))


@on("local", "fake")
@pytest.mark.parametrize("atomic", [False, True])
@pytest.mark.parametrize(
    "wrapper", [Inverting, HandWritten, watching, CachingFileSystem, RetryingFileSystem]
)
def test_no_edit_goes_round_a_wrapper(place, wrapper, atomic):
    env, path = place[0], f"{place[1]}/f"
    wrap(env, "file", wrapper)
    env.write_file(path, b"0123456789")
    assert env.read_file(path) == b"0123456789"
    with env.open(path, "r+b", atomic=atomic) as file:
        assert file.read(2) == b"01"
        file.write(b"ab")
        file.truncate(5)
        file.seek(0)
        assert file.read() == b"01ab4"
    with env.open(path, "rb") as file:
        assert file.read() == env.read_file(path) == b"01ab4"


@pytest.mark.parametrize("buffering", [-1, 0])
def test_a_local_readers_descriptor_is_at_its_position(tmp_path, buffering):
    (tmp_path / "f").write_bytes(b"skip this")
    with Env().open(tmp_path / "f", "rb", buffering=buffering) as file:
        file.seek(5)
        assert subprocess.check_output(["cat"], stdin=file) == b"this"
        descriptor = file.fileno()
    with pytest.raises(OSError, match="Bad file descriptor"):
        os.fstat(descriptor)
    with Env().open(tmp_path / "f") as text:
        assert os.fstat(text.fileno()).st_size == 9


def test_the_fake_has_no_descriptors(fake_env):
    fake_env.write_file("/tmp/f", b"")
    with fake_env.open("/tmp/f") as file, pytest.raises(io.UnsupportedOperation):
        file.fileno()


def test_a_pipe_is_written_and_read_in_order(tmp_path):
    env, pipe, seekable = Env(), tmp_path / "pipe", []
    os.mkfifo(pipe)

    def write():
        with env.open(pipe, "w") as file:
            seekable.append(file.seekable())
            file.write("one\ntwo\n")

    (writer := threading.Thread(target=write)).start()
    with env.open(pipe) as file:
        assert list(file) == ["one\n", "two\n"]
    writer.join()
    assert seekable == [False]


def test_buffering_says_when_bytes_are_passed_on(fake_env):
    with fake_env.open("/tmp/lines", "w", buffering=1) as file:
        file.write("one")
        assert fake_env.read_file("/tmp/lines") == b""
        file.write("\n")
        assert fake_env.read_file("/tmp/lines") == b"one\n"
    with fake_env.open("/tmp/raw", "wb", buffering=0) as file:
        file.write(b"1")
        assert fake_env.read_file("/tmp/raw") == b"1"


def test_buffering_fixes_the_size_of_requests(fake_env):
    fake_env.write_file("s3://b/f", bytes(1000))
    reads = fake_env.faults.add("read", error=None)
    with fake_env.open("s3://b/f", "rb", buffering=100) as file:
        assert sum(len(file.read(10)) for _ in range(100)) == 1000
    assert reads.hits == 10


def test_errors_reach_both_directions(fake_env):
    with fake_env.open("s3://b/f", "w", encoding="ascii", errors="backslashreplace") as file:
        file.write("é")
    fake_env.write_file("s3://b/bad", b"\xff")
    assert fake_env.read_file("s3://b/f") == b"\\xe9"
    assert fake_env.open("s3://b/bad", errors="replace").read() == "\ufffd"


def test_a_failed_truncation_sticks_and_a_failed_read_does_not(fake_env):
    fake_env.write_file("/tmp/f", b"data")
    file = fake_env.open("/tmp/f", "r+b")
    fake_env.faults.add("read", "/tmp/f", nth=1)
    with pytest.raises(OSError, match="/tmp/f"):
        file.read()
    assert file.read() == b"data"
    fake_env.faults.add("write", nth=1, error=errno.ENOSPC)
    for call in (lambda: file.truncate(1), file.read, file.close):
        with pytest.raises(errors.ResourceExhaustedError):
            call()


def test_the_scratch_file_of_the_fake_is_on_no_disk(fake_env):
    fake_env.mount("/tmp", capacity=0)
    with fake_env.record() as run, fake_env.open("s3://b/f", "w+b") as file:
        file.write(b"data")
    assert len(list(run.crash_states())) == 2


def contents(run):
    return {state.env.read_file("/tmp/f") for state in run.crash_states()}


def test_a_power_cut_may_lose_a_truncation_or_an_overwrite_until_the_sync():
    env = FakeEnv()
    env.write_file("/tmp/f", b"abcd")
    with env.record() as run, env.open("/tmp/f", "r+b") as file:
        file.write(b"X")
        file.truncate(2)
        file.truncate(3)
        assert env.crash().read_file("/tmp/f") == b"abcd"
        file.sync()
    assert {b"abcd", b"Xbcd", b"ab", b"Xb", b"abc", b"Xb\0"} <= contents(run)
    assert env.crash().read_file("/tmp/f") == b"Xb\0"
    assert any("truncation of '/tmp/f' to 2 bytes" in str(each) for each in run.crash_states())


def test_an_atomic_edit_is_old_or_new_in_every_state():
    env = FakeEnv()
    env.write_file("/tmp/f", b"abcd")
    with env.record() as run, env.open("/tmp/f", "r+b", atomic=True) as file:
        file.write(b"X")
        file.truncate(2)
    assert contents(run) == {b"abcd", b"Xb"}
