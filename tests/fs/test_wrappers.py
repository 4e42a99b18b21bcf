"""`RetryingFileSystem` and `CachingFileSystem`, on the fake clock."""

import errno
import http.server
import itertools
import math
import pickle
import random

import pytest

from tfenv import Env, errors
from tfenv.fs import CachingFileSystem, RetryingFileSystem
from tfenv.testing import FakeEnv


def wrapped(fake, wrapper, scheme="file", **options):
    """Return a second Env that reaches `fake`'s files through a wrapper."""
    env = FakeEnv()
    fs = wrapper(fake.get_file_system(scheme), clock=fake.clock, **options)
    env.register_file_system(scheme, fs)
    return env


def attempt_times(fake, deadline, delay=0):
    times, disk = [], fake.get_file_system("file")

    def stat(path):
        times.append(fake.monotonic())
        fake.sleep(delay)
        raise errors.UnavailableError("down")

    disk.stat = stat
    with pytest.raises(errors.UnavailableError, match="attempts"):
        wrapped(fake, RetryingFileSystem, deadline=deadline).stat("/f")
    return times


def test_pauses_double_up_to_a_cap_with_repeatable_jitter():
    times = attempt_times(FakeEnv(), deadline=100)
    pauses = [later - earlier for earlier, later in itertools.pairwise(times)]
    for number, pause in enumerate(pauses):
        ceiling = min(0.1 * 2**number, 8)
        assert ceiling / 2 <= pause <= ceiling + 1e-6
    assert 92 <= times[-1] - times[0] <= 100
    assert attempt_times(FakeEnv(), deadline=100) == times
    assert attempt_times(FakeEnv(now=1), deadline=100) != times


def test_slow_failures_end_within_the_deadline():
    fake = FakeEnv()
    times = attempt_times(fake, deadline=60, delay=25)
    assert len(times) == 2
    assert fake.monotonic() - times[0] <= 60


@pytest.mark.parametrize("op", ["open", "read", "stat", "list"])
def test_passing_failures_are_hidden(fake_env, op):
    env = wrapped(fake_env, RetryingFileSystem)
    env.write_file("/tmp/f", b"data")
    fault = fake_env.faults.add(op, error=errno.ECONNRESET, probability=0.5)
    for _ in range(10):
        assert env.new_random_access_file("/tmp/f").read(0, 9) == b"data"
        assert (env.stat("/tmp/f").length, env.get_children("/tmp")) == (4, ["f"])
    assert fault.hits


@pytest.mark.parametrize(
    ("op", "number"),
    [("open", errno.EACCES), ("sync", errno.ETIMEDOUT), ("write", errno.ETIMEDOUT)],
)
def test_refusals_syncs_and_writes_are_not_repeated(fake_env, op, number):
    fault = fake_env.faults.add(op, error=number)
    with pytest.raises(errors.OpError):
        wrapped(fake_env, RetryingFileSystem).write_file("/tmp/f", b"data", atomic=True)
    assert fault.hits == 1


def test_lost_replies(fake_env):
    env = wrapped(fake_env, RetryingFileSystem)
    env.write_file("/tmp/f", b"")

    def lose_reply(op):
        fake_env.faults.add(op, error=errno.ETIMEDOUT, nth=1, when="after")

    for op, change in [
        ("mkdir", lambda: env.create_dir("/tmp/d")),
        ("rename", lambda: env.rename_file("/tmp/f", "/tmp/g", overwrite=False)),
        ("delete", lambda: env.delete_dir("/tmp/d")),
    ]:
        lose_reply(op)
        change()
    assert env.get_children("/tmp") == ["g"]
    fake_env.faults.add("rename", error=errno.ETIMEDOUT, nth=1)
    with pytest.raises(errors.NotFoundError):
        env.rename_file("/tmp/absent", "/tmp/g")
    lose_reply("open")
    with pytest.raises(errors.AbortedError, match="unknown"):
        env.open("/tmp/new", "x")


def test_wrapping_twice_gives_one_layer(fake_env):
    inner = wrapped(fake_env, RetryingFileSystem, deadline=1000).get_file_system("file")
    outer = RetryingFileSystem(CachingFileSystem(inner), clock=fake_env.clock, deadline=2)
    fake_env.faults.add("stat", error=errno.ECONNREFUSED)
    start = fake_env.monotonic()
    with pytest.raises(errors.UnavailableError):
        outer.stat("/tmp")
    assert 1 < fake_env.monotonic() - start <= 2


def test_deleting_a_tree_waits_for_a_lost_server_only_once(fake_env):
    fake_env.create_dir("/d")
    for number in range(50):
        fake_env.write_file(f"/d/{number}", b"")
    fake_env.faults.add("delete", error=errno.ECONNREFUSED)
    start = fake_env.monotonic()
    with pytest.raises(errors.UnavailableError) as raised:
        wrapped(fake_env, RetryingFileSystem, deadline=10).delete_recursively("/d")
    assert fake_env.monotonic() - start <= 10
    assert (raised.value.undeleted_files, raised.value.undeleted_dirs) == (50, 1)


@pytest.mark.parametrize(("scheme", "path"), [("file", "/tmp/f"), ("s3", "s3://bucket/f")])
def test_cache_answers_until_its_age_is_up(fake_env, scheme, path):
    env = wrapped(fake_env, CachingFileSystem, scheme, max_age=5)
    fake_env.write_file(path, b"old")
    assert (env.stat(path).length, env.read_file(path)) == (3, b"old")
    fake_env.write_file(path, b"newer")
    calls = fake_env.faults.add("*", error=None)
    fake_env.advance(5)
    assert (env.stat(path).length, env.read_file(path), calls.hits) == (3, b"old", 0)
    fake_env.advance(0.001)
    assert (env.stat(path).length, env.read_file(path)) == (5, b"newer")


@pytest.mark.parametrize("order", [1, -1])
def test_cache_tells_a_link_and_dots_from_the_plain_name(tmp_path, order):
    env = Env()
    env.register_file_system("file", CachingFileSystem(env.get_file_system("file"), max_age=600))
    (tmp_path / "d/e").mkdir(parents=True)
    (tmp_path / "link").symlink_to("d/e")
    files = [(f"{tmp_path}/link/../f", b"the inner one"), (f"{tmp_path}/f", b"outer")][::order]
    for is_cached in (False, True):
        for path, data in files:
            Env().write_file(path, b"changed behind the cache" if is_cached else data)
            assert (env.read_file(path), env.stat(path).length) == (data, len(data))


class EchoesThePath(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response_only(200)
        self.end_headers()
        self.wfile.write(self.path.encode())


def test_cache_tells_web_addresses_apart():
    env = Env()
    env.register_file_system("http", CachingFileSystem(env.get_file_system("http")))
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), EchoesThePath) as server:
        thread = env.start_thread(server.serve_forever, 0.02)
        try:
            for path in ("/f?id=a//b", "/f?id=a/b", "/f?id=a/./b", "/d//f", "/d/f"):
                url = f"http://127.0.0.1:{server.server_port}{path}"
                assert (env.read_file(url), env.stat(url).length) == (path.encode(), len(path))
        finally:
            server.shutdown()
            thread.join()


def test_cache_tells_working_directories_apart(tmp_path, monkeypatch):
    env = Env()
    env.register_file_system("file", CachingFileSystem(env.get_file_system("file")))
    for name in "ab":
        (tmp_path / name).mkdir()
        (tmp_path / name / "f").write_text(name)
        monkeypatch.chdir(tmp_path / name)
        assert env.read_file("f") == name.encode()


def test_a_change_under_one_spelling_shows_under_all(fake_env):
    env = wrapped(fake_env, CachingFileSystem)
    env.recursively_create_dir("/tmp/d/e")
    spellings = ["/tmp/d/f", "/tmp//d/./f", "/tmp/d/e/../f"]
    for written in spellings:
        env.write_file(written, written.encode())
        assert {env.read_file(path) for path in spellings} == {written.encode()}
        assert {env.stat(path).length for path in spellings} == {len(written)}
    env.rename_file("/tmp/./d", "/tmp/moved")
    assert not any(map(env.file_exists, spellings))


def test_a_cache_with_no_limits_keeps_nothing_of_what_has_changed(fake_env):
    fs = CachingFileSystem(fake_env.get_file_system("file"), max_age=math.inf, max_entries=0)
    fake_env.register_file_system("file", fs)
    for length in range(20):
        fake_env.write_file("/tmp/f", bytes(length))
        assert len(fake_env.read_file("/tmp//f")) == fake_env.stat("/tmp/f").length == length
    assert (len(fs._stats), len(fs._files)) == (1, 1)


def test_cached_reader_never_mixes_versions(fake_env):
    env, url = wrapped(fake_env, CachingFileSystem, "s3", block_size=4), "s3://bucket/f"

    def cache_the_first_block_then_replace():
        env.write_file(url, b"old old ")
        assert env.new_random_access_file(url).read(0, 4) == b"old "
        fake_env.advance(1)
        fake_env.write_file(url, b"new new ")
        return env.new_random_access_file(url)

    reader = cache_the_first_block_then_replace()
    assert reader.read(0, 4) == b"old "
    with pytest.raises(errors.AbortedError):
        reader.read(4, 4)
    assert cache_the_first_block_then_replace().read(0, 8) == b"new new "
    cache_the_first_block_then_replace()
    assert env.read_file(url) == b"new new "


def test_blocks_are_bounded_and_right(fake_env):
    env = wrapped(fake_env, CachingFileSystem, block_size=10, max_bytes=30)
    rng = random.Random(0)
    data = rng.randbytes(95)
    env.write_file("/tmp/f", data)
    reader = env.new_random_access_file("/tmp/f")
    for offset, n in [(rng.randrange(100), rng.randrange(40)) for _ in range(200)]:
        assert reader.read(offset, n) == data[offset : offset + n]
    reader.read(0, 40)
    reads = fake_env.faults.add("read", error=None)
    reader.read(10, 30)
    assert reads.hits == 0
    reader.read(0, 10)
    assert reads.hits == 1


def test_wrappers_pickle(tmp_path):
    env = Env()
    env.register_file_system(
        "file", CachingFileSystem(RetryingFileSystem(env.get_file_system("file")))
    )
    env.write_file(tmp_path / "f", b"old")
    assert env.read_file(tmp_path / "f") == b"old"
    (tmp_path / "f").write_bytes(b"new")
    assert pickle.loads(pickle.dumps(env)).read_file(tmp_path / "f") == b"new"


@pytest.mark.parametrize(
    ("wrapper", "option", "value"),
    [
        (RetryingFileSystem, "deadline", 0),
        (RetryingFileSystem, "deadline", float("nan")),
        (CachingFileSystem, "block_size", 0),
        (CachingFileSystem, "max_age", -1),
    ],
)
def test_bad_options(fake_env, wrapper, option, value):
    with pytest.raises(errors.InvalidArgumentError, match=option):
        wrapped(fake_env, wrapper, **{option: value})
