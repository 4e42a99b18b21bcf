"""Users' wrappers: what they see, what they cost, and the guards that they keep."""

import collections
import errno
import functools
import os
import random
import re
from unittest import mock

import pytest

from tests.support.namespace import in_private_namespace, mounted
from tests.support.proxy import Proxy
from tests.support.servers import s3_client, s3_options, unique_name
from tests.support.wrappers import PRIMITIVES, HandWritten, Unchanged, watching, wrap
from tests.testing.disk.helpers import contents, populate, random_step
from tfenv import Env, errors
from tfenv.fs import CachingFileSystem, FileSystem, ForwardingFileSystem, RetryingFileSystem
from tfenv.testing import FakeEnv

WRAPPERS = [HandWritten, Unchanged, watching, CachingFileSystem, RetryingFileSystem]
every_wrapper = pytest.mark.parametrize("wrapper", WRAPPERS)
ROOTS = {
    "file": ["/", "//", "///", "/mnt", "/mnt/", "/tmp/../mnt", "mnt", "file:///mnt"],
    "memory": ["memory://", "memory:///", "ram:////"],
    "s3": ["s3://b", "s3://b/", "s3a://b//", "s3:///b", "s3://./b"],
    "gs": ["gs://b", "gcs://b/"],
    "sftp": ["sftp://host", "sftp://user@host:22//"],
}


@every_wrapper
@pytest.mark.parametrize("scheme", ROOTS)
def test_roots_are_refused_before_anything_is_deleted(fake_env, wrapper, scheme):
    fake_env.mount("/mnt")
    kept = ["/tmp/f", "/mnt/f", "memory://f", "s3://b/f", "gs://b/f", "sftp://host/f"]
    for name in kept:
        fake_env.write_file(name, b"")
    wrap(fake_env, scheme, wrapper)
    for root in ROOTS[scheme]:
        with pytest.raises(errors.InvalidArgumentError, match="Refusing"):
            fake_env.delete_recursively(root)
    assert all(map(fake_env.file_exists, kept))


@every_wrapper
@pytest.mark.parametrize("top", ["/d", "/mnt/d", "memory://d", "s3://b/d", "sftp://host/d"])
def test_what_lies_just_below_a_root_can_be_deleted(fake_env, wrapper, top):
    fake_env.mount("/mnt")
    wrap(fake_env, top.partition("://")[0] if "://" in top else "file", wrapper)
    fake_env.recursively_create_dir(f"{top}/e")
    fake_env.delete_recursively(top)
    assert not fake_env.file_exists(top)


@pytest.mark.slow
@every_wrapper
@pytest.mark.parametrize("scheme", ["s3", "mine"])
def test_a_bucket_on_an_s3_server_is_refused(moto_endpoint, wrapper, scheme):
    client, bucket = s3_client(moto_endpoint), unique_name()
    client.create_bucket(Bucket=bucket)
    client.put_object(Bucket=bucket, Key="d/f", Body=b"kept")
    env = Env(storage_options={"s3": s3_options(moto_endpoint)})
    env.register_file_system(scheme, wrapper(env.get_file_system("s3")))
    with pytest.raises(errors.InvalidArgumentError, match="Refusing"):
        env.delete_recursively(f"{scheme}://{bucket}")
    assert client.list_objects_v2(Bucket=bucket)["KeyCount"] == 1


def what_survives_on_tmpfs(folder):
    """Aim at a mount and a bind mount through each wrapper. All that is at stake is in memory."""
    survivors = []
    with mounted(folder, "-t", "tmpfs", "outer"):
        os.chdir(folder)
        os.mkdir("source")
        os.symlink(".", "here")
        with mounted("inner", "-t", "tmpfs", "inner"), mounted("bound", "--bind", "source"):
            for wrapper in [lambda fs: fs, *WRAPPERS]:
                env = Env()
                wrap(env, "file", wrapper)
                for point in ("inner", f"{folder}/inner/", "here/inner", "bound"):
                    env.write_file(f"{point}/f", b"")
                    with pytest.raises(errors.InvalidArgumentError, match="Refusing"):
                        env.delete_recursively(point)
                    os.symlink(point, "link")
                    env.delete_recursively("link")
                    survivors.append(os.listdir(point))
    return survivors


@pytest.mark.slow
def test_real_mount_points_are_refused(tmp_path):
    assert in_private_namespace(what_survives_on_tmpfs, str(tmp_path)) == [["f"]] * 24


def test_a_failure_to_recognise_a_root_deletes_nothing(fake_env):
    fake_env.write_file("/tmp/f", b"")
    wrap(fake_env, "file", HandWritten)
    fake_env.faults.add("stat", "/", error=errno.ETIMEDOUT)
    with pytest.raises(TimeoutError) as caught:
        fake_env.delete_recursively("/tmp")
    assert (caught.value.undeleted_dirs, fake_env.get_children("/tmp")) == (1, ["f"])


def test_a_backends_own_roots_survive_wrapping(fake_env):
    class Guarded(ForwardingFileSystem):
        def is_root(self, path):
            return path == "/tmp" or super().is_root(path)

    wrap(fake_env, "file", Guarded, watching, CachingFileSystem, RetryingFileSystem)
    with pytest.raises(errors.InvalidArgumentError, match="Refusing"):
        fake_env.delete_recursively("/tmp")


def requests_made(endpoint, *wrappers):
    """Return what an S3 server is asked for each piece of work."""
    top, made = f"s3://bucket/{unique_name()}", {}
    with Proxy(endpoint) as proxy:
        env = Env(storage_options={"s3": s3_options(proxy.endpoint)})
        wrap(env, "s3", *wrappers)
        for name, work in {
            "mkdir": lambda: env.recursively_create_dir(f"{top}/d"),
            "write": lambda: env.write_file(f"{top}/a", b"data", atomic=True),
            "read": lambda: env.read_file(f"{top}/a"),
            "map": lambda: env.map_file(f"{top}/a"),
            "copy": lambda: env.copy_file(f"{top}/a", f"{top}/b"),
            "rename": lambda: env.rename_file(f"{top}/b", f"{top}/c"),
            "delete": lambda: env.delete_recursively(top),
        }.items():
            proxy.requests.clear()
            work()
            made[name] = [re.sub(r"t[0-9a-f]{12}", "top", each) for each in proxy.requests]
    return made


@pytest.mark.slow
@pytest.mark.parametrize(
    "wrappers",
    [[Unchanged], [Unchanged, Unchanged], [RetryingFileSystem], [Unchanged, RetryingFileSystem]],
)
def test_overriding_nothing_costs_no_request(moto_endpoint, wrappers):
    bare = requests_made(moto_endpoint)
    assert requests_made(moto_endpoint, *wrappers) == bare
    assert "GET /bucket/top/a" not in bare["copy"]
    assert sum(each.startswith("POST") for each in bare["delete"]) == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("override", "dearer"),
    [
        ("open_write", {"copy"}),
        ("open_read", {"copy"}),  # Opening a small object brings all of it.
        ("delete_file", {"delete"}),
        ("rename_file", set()),
    ],
)
def test_an_override_loses_only_the_shortcuts_that_go_round_it(moto_endpoint, override, dearer):
    bare = requests_made(moto_endpoint)
    made = requests_made(moto_endpoint, lambda fs: watching(fs, [override]))
    assert {work for work in bare if made[work] != bare[work]} == dearer


def work_of_every_kind(env, top):
    env.recursively_create_dir(f"{top}/d/e")
    env.write_file(f"{top}/d/a", b"data", atomic=True)
    env.read_file(f"{top}/d/a")
    env.map_file(f"{top}/d/a")
    env.copy_file(f"{top}/d/a", f"{top}/d/b")
    env.copy_file(f"{top}/d/a", f"{top}/d/b")
    env.rename_file(f"{top}/d/b", f"{top}/d/c")
    env.get_matching_paths(f"{top}/**")
    env.fs_type(top)
    env.delete_recursively(f"{top}/d")


@pytest.mark.parametrize("name", sorted(set(PRIMITIVES) - {"lock"}))
@pytest.mark.parametrize("above", [[], [Unchanged], [RetryingFileSystem]])
@pytest.mark.parametrize("scheme", ["file", "memory"])
def test_one_override_sees_what_it_would_if_all_were_overridden(tmp_path, name, above, scheme):
    def paths_seen(names):
        env, top = Env(), str(tmp_path) if scheme == "file" else f"memory://{tmp_path.name}"
        env.recursively_create_dir(top)
        watcher = wrap(env, scheme, lambda fs: watching(fs, names))
        wrap(env, scheme, *above)
        work_of_every_kind(env, top)
        env.delete_recursively(top)
        seen = collections.Counter(re.sub(r"\.tfenv-\w+", "", path) for path in watcher.seen[name])
        if (name, scheme) == ("stat", "memory"):  # A copy by primitives asks for the attributes.
            del seen[f"{top}/d/a"]
        return seen

    assert paths_seen([name]) == paths_seen(PRIMITIVES)


def test_a_mock_on_one_instance_counts_as_an_override(fake_env):
    fs = wrap(fake_env, "s3", Unchanged)
    fake_env.write_file("s3://b/f", b"data")
    with mock.patch.object(fs, "open_read", side_effect=errors.DataLossError("mocked")):
        for work in (fake_env.read_file, lambda path: fake_env.copy_file(path, "s3://b/g")):
            with pytest.raises(errors.DataLossError, match="mocked"):
                work("s3://b/f")


class Scrambling(ForwardingFileSystem):
    """Stores every byte inverted, as an encrypting wrapper would change it."""

    TABLE = bytes(range(255, -1, -1))

    def open_read(self, path):
        reader = super().open_read(path)
        return mock.Mock(
            spec=["read", "size", "close"],
            wraps=reader,
            read=lambda offset, n: reader.read(offset, n).translate(self.TABLE),
        )

    def open_write(self, path, mode, *, permissions=None):
        writer = super().open_write(path, mode, permissions=permissions)
        return mock.Mock(
            wraps=writer,
            staged=writer.staged,
            write=lambda data: writer.write(bytes(data).translate(self.TABLE)),
        )


@pytest.mark.parametrize("above", [[], [CachingFileSystem, RetryingFileSystem]])
@pytest.mark.parametrize(("scheme", "top"), [("file", "/tmp/t"), ("s3", "s3://b/t")])
@pytest.mark.parametrize("seed", range(5))
def test_no_plain_byte_gets_past_a_wrapper(scheme, top, above, seed):
    plain, scrambled, beneath = FakeEnv(), FakeEnv(), FakeEnv()
    scrambled.register_file_system(scheme, beneath.get_file_system(scheme))
    wrap(scrambled, scheme, Scrambling, *above)
    for env in (plain, scrambled):
        populate(env, top)
        env.copy_file(f"{top}/x", f"{top}/copy")
        env.write_file("memory://f", env.map_file(f"{top}/x"))
        env.copy_file("memory://f", f"{top}/fetched")
        chance = random.Random(seed)
        for _ in range(25):
            random_step(env, top, chance)
    expected = contents(plain, top)
    assert contents(scrambled, top) == expected
    assert contents(beneath, top) == {
        name: data and data.translate(Scrambling.TABLE) for name, data in expected.items()
    }


@every_wrapper
@pytest.mark.parametrize(("scheme", "path"), [("file", "/tmp/f"), ("s3", "s3://b/f")])
def test_no_power_cut_tears_an_atomic_write(fake_env, wrapper, scheme, path):
    fake_env.write_file(path, b"old")
    wrap(fake_env, scheme, wrapper)
    with fake_env.record() as run:
        with fake_env.new_writable_file(path, atomic=True) as file:
            file.append(b"ne")
            file.sync()
            file.append(b"w")
        run.mark("saved")
    seen = {(state.marks, state.env.read_file(path)) for state in run.crash_states()}
    assert seen == {((), b"old"), ((), b"new"), (("saved",), b"new")}


@every_wrapper
@pytest.mark.skipif(os.geteuid() != 0, reason="only root may give a file away")
def test_a_replaced_file_keeps_its_owner_and_a_new_copy_does_not(tmp_path, wrapper):
    env = Env()
    wrap(env, "file", wrapper)
    (tmp_path / "f").touch(0o600)
    os.chown(tmp_path / "f", 1234, 5678)
    env.write_file(tmp_path / "f", b"new", atomic=True)
    env.copy_file(tmp_path / "f", tmp_path / "copy")
    env.copy_file(tmp_path / "copy", tmp_path / "f")
    found = [os.stat(tmp_path / name) for name in ("f", "copy")]
    assert [(each.st_uid, each.st_gid, each.st_mode & 0o777) for each in found] == [
        (1234, 5678, 0o600),
        (0, os.getegid(), 0o600),
    ]


class Rewording(ForwardingFileSystem):
    def list_dir(self, path):
        try:
            return super().list_dir(path)
        except errors.OpError as error:
            raise type(error)(error.strerror, filename="hidden") from error


@pytest.mark.parametrize("between", [[], [Unchanged], [watching], [Rewording]])
def test_the_outermost_policy_is_the_only_one(moto_endpoint, between):
    def attempts(env):
        proxy.requests.clear()
        with pytest.raises(errors.UnavailableError, match=r"^[^(]*\(HTTP 503\) \(attempts: \d+\):"):
            env.get_children("s3://bucket")
        return len(proxy.requests)

    clock = FakeEnv().clock
    with Proxy(moto_endpoint) as proxy:
        proxy.on("GET", 503, times=1000)
        patient = Env(clock=clock, storage_options={"s3": s3_options(proxy.endpoint, deadline=100)})
        hasty = Env()
        hasty.register_file_system("s3", patient.get_file_system("s3"))
        wrap(hasty, "s3", *between)
        for env, deadline in [(hasty, 100), (hasty, 20), (patient, 100)]:
            if deadline == 20:
                wrap(hasty, "s3", lambda fs: RetryingFileSystem(fs, clock=clock, deadline=20))
            start = clock.monotonic_nanos()
            assert attempts(env) < 25
            assert deadline * 0.35 < (clock.monotonic_nanos() - start) / 1e9 <= deadline * 0.5


@pytest.mark.slow
def test_a_wrappers_own_failures_are_retried_above_a_network_backend(moto_endpoint):
    class Flaky(ForwardingFileSystem):
        failures = 3

        def list_dir(self, path):
            self.failures -= 1
            if self.failures >= 0:
                raise errors.UnavailableError("busy")
            return super().list_dir(path)

    env = Env(storage_options={"s3": s3_options(moto_endpoint)})
    top = f"s3://bucket/{unique_name()}"
    env.write_file(f"{top}/f", b"")
    wrap(env, "s3", Flaky, lambda fs: RetryingFileSystem(fs, clock=FakeEnv().clock))
    assert env.get_children(top) == ["f"]


def test_a_policy_does_not_reach_other_filesystems_that_a_call_uses(fake_env):
    other = FakeEnv()
    wrap(other, "s3", lambda fs: RetryingFileSystem(fs, clock=other.clock, deadline=1000))
    other.faults.add("stat", error=errno.ECONNRESET)

    def report(*anything):
        with pytest.raises(errors.UnavailableError):
            other.stat("s3://b/f")

    class Reporting(ForwardingFileSystem):
        def create_dir(self, path):
            report()

    retrying = functools.partial(RetryingFileSystem, clock=fake_env.clock, deadline=1)
    wrap(fake_env, "file", Reporting, retrying)
    fake_env.write_file("/tmp/f", b"data")
    fake_env.copy_file("/tmp/f", "/tmp/g", progress=report)
    fake_env.create_dir("/tmp/d")
    assert (fake_env.now_seconds(), other.now_seconds() > 1900) == (0, True)


def test_a_longer_deadline_holds_through_a_hand_written_wrapper(fake_env):
    retrying = functools.partial(RetryingFileSystem, clock=fake_env.clock)
    wrap(fake_env, "s3", functools.partial(retrying, deadline=1), HandWritten, retrying)
    fake_env.faults.add("stat", error=errno.ECONNRESET)
    with pytest.raises(errors.UnavailableError):
        fake_env.stat("s3://b/f")
    assert 50 < fake_env.now_seconds() <= 60


def test_a_hand_written_wrapper_tells_a_link_and_dots_from_the_plain_name(tmp_path):
    env = Env()
    wrap(env, "file", HandWritten)
    (tmp_path / "d/e").mkdir(parents=True)
    (tmp_path / "link").symlink_to("d/e")
    (tmp_path / "d/f").write_bytes(b"inner")
    (tmp_path / "f").write_bytes(b"outer")
    env.copy_file(f"{tmp_path}/link/../f", tmp_path / "f")
    assert (tmp_path / "f").read_bytes() == b"inner"


def test_the_interface_is_all_public_and_all_forwarded():
    methods = {name for name in vars(FileSystem) if not name.startswith(("__", "_abc"))}
    assert [name for name in methods if name.startswith("_")] == []
    assert methods <= vars(ForwardingFileSystem).keys()


def test_only_a_filesystem_can_be_wrapped():
    with pytest.raises(errors.InvalidArgumentError, match="get_file_system"):
        Unchanged("s3")


def test_a_wrapper_that_is_an_empty_collection_is_used(fake_env):
    class Log(ForwardingFileSystem):
        def __len__(self):
            return 0

    assert wrap(fake_env, "s3", Log) is fake_env.get_file_system("s3")


@pytest.mark.parametrize("replacements", [3, 1000])
def test_reading_a_whole_file_starts_again_if_it_is_replaced(fake_env, replacements):
    left = list(range(replacements))

    class Overtaken(ForwardingFileSystem):
        def open_read(self, path):
            reader = super().open_read(path)
            if left:
                fake_env.write_file(path, b"version %d" % left.pop())
            return reader

    fake_env.write_file("s3://b/f", b"first")
    wrap(fake_env, "s3", Overtaken)
    if replacements == 3:
        assert fake_env.read_file("s3://b/f") == b"version 0"
    else:
        with pytest.raises(errors.AbortedError):
            fake_env.read_file("s3://b/f")


def test_a_copy_onto_itself_is_refused_through_a_subclass(tmp_path):
    env = Env()
    wrap(env, "file", watching)
    (tmp_path / "f").touch()
    (tmp_path / "here").symlink_to(".")
    with pytest.raises(errors.InvalidArgumentError, match="itself"):
        env.copy_file(tmp_path / "f", tmp_path / "here/f")


@pytest.mark.parametrize("base", [HandWritten, ForwardingFileSystem])
@pytest.mark.parametrize(("scheme", "prefix"), [("sftp", "sftp://"), ("file", "/")])
def test_a_wrapper_that_rewrites_paths(fake_env, base, scheme, prefix):
    def rewriting(name):
        def method(self, *args, **kwargs):
            args = [arg.replace("view://", prefix) for arg in args]
            return getattr(base, name)(self, *args, **kwargs)

        return method

    kind = type("Rewriting", (base,), {name: rewriting(name) for name in PRIMITIVES})
    fake_env.mount("/top")
    fake_env.register_file_system("view", kind(fake_env.get_file_system(scheme)))
    work_of_every_kind(fake_env, "view://top/work")
    with pytest.raises(errors.InvalidArgumentError, match="Refusing"):
        fake_env.delete_recursively("view://top")
    assert fake_env.get_children(f"{prefix}top") == ["work"]


def test_a_backend_that_cannot_describe_itself_can_still_delete(fake_env):
    fake_env.write_file("/tmp/f", b"")
    wrap(fake_env, "file", HandWritten).describe = mock.Mock(side_effect=errors.UnimplementedError)
    fake_env.delete_recursively("/tmp")
    assert fake_env.get_children("/") == []


def test_a_wrapper_that_rewrites_paths_gets_no_other_files_version(fake_env):
    class Elsewhere(ForwardingFileSystem):
        def stat(self, path):
            return super().stat(path + ".real")

    class Padded(ForwardingFileSystem):
        def stat(self, path):
            return super().stat(path)._replace(length=99)

    fake_env.write_file("/tmp/f", b"other")
    fake_env.advance(1)
    fake_env.write_file("/tmp/f.real", b"shown")
    fs = fake_env.get_file_system("file")
    assert Elsewhere(fs).file_info("/tmp/f").version is None
    padded = Padded(fs).file_info("/tmp/f")
    assert (padded.length, padded.version) == (99, fs.file_info("/tmp/f").version)
