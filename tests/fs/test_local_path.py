"""`Env.local_path` for files."""

import contextlib
import errno
import os
import random
import stat
import tempfile
import tracemalloc
from pathlib import Path

import pytest

from tests.support.places import EVERYWHERE, new_place
from tests.support.servers import s3_options
from tests.support.wrappers import HandWritten, Unchanged, watching, wrap
from tfenv import Env, errors
from tfenv.fs import CachingFileSystem, ForwardingFileSystem, RetryingFileSystem
from tfenv.testing import FakeEnv


@pytest.fixture(autouse=True)
def scratch(tmp_path_factory, monkeypatch):
    """The folder for temporary files, which every test must leave empty."""
    folder = tmp_path_factory.mktemp("scratch")
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    yield folder
    assert list(folder.glob(".tfenv-*")) == []


@pytest.fixture(params=[*EVERYWHERE, "wrapped"])
def place(request):
    env, root = new_place(request, request.param.replace("wrapped", "local"))
    wrap(env, "file", *[HandWritten] * (request.param == "wrapped"))
    return env, root


def bits(path):
    return stat.S_IMODE(os.stat(path).st_mode)


def test_write_read_and_edit(place):
    env, root = place
    path = f"{root}/scan 1.nii.gz"
    env.write_file(path, b"old")
    with env.local_path(path, "w") as name:
        assert os.path.basename(name) == "scan 1.nii.gz" and not os.path.lexists(name)
        assert bits(os.path.dirname(name)) == 0o700
        Path(name + ".part").write_bytes(b"new")
        os.rename(name + ".part", name)
        assert env.read_file(path) == b"old"
    with env.local_path(path, "r+") as name, open(name, "r+b") as file:
        file.write(b"f")
        file.flush()
        assert env.read_file(path) == b"new"
    with env.local_path(path) as name:
        assert name.endswith("/scan 1.nii.gz") and Path(name).read_bytes() == b"few"
    with env.local_path(path, "w") as name:
        Path(name).touch()
    assert env.read_file(path) == b""
    assert env.get_children(root) == ["scan 1.nii.gz"]


@pytest.mark.parametrize("mode", ["w", "r+"])
def test_an_exception_publishes_nothing_and_leaves_nothing(place, mode):
    env, root = place
    env.write_file(f"{root}/a", b"old")
    with pytest.raises(KeyboardInterrupt), env.local_path(f"{root}/a", mode) as name:
        Path(name).write_bytes(b"new")
        os.makedirs(f"{name}-side/locked/below")
        os.chmod(f"{name}-side/locked", 0)
        raise KeyboardInterrupt
    assert not os.path.exists(os.path.dirname(name))
    assert (env.get_children(root), env.read_file(f"{root}/a")) == (["a"], b"old")


def test_a_block_that_leaves_no_file_is_an_error(place):
    env, root = place
    refusal = pytest.raises(errors.FailedPreconditionError, match=r"left no file.*'a\.npy'")
    with refusal, env.local_path(f"{root}/a", "w") as name:
        Path(name + ".npy").touch()
    refusal = pytest.raises(IsADirectoryError, match="end the path with a slash")
    with refusal, env.local_path(f"{root}/a", "w") as name:
        os.mkdir(name)
    assert env.get_children(root) == []


def test_bad_paths_fail_before_the_block(place):
    env, root = place
    env.write_file(f"{root}/file", b"")
    env.create_dir(f"{root}/dir")
    for name, mode, error in [
        ("absent", "r", FileNotFoundError),
        ("absent", "r+", FileNotFoundError),
        ("dir", "r", IsADirectoryError),
        ("dir", "w", IsADirectoryError),
        ("dir", "r+", IsADirectoryError),
        ("file/a", "w", NotADirectoryError),
        ("file", "wb", errors.InvalidArgumentError),
    ]:
        with pytest.raises(error), env.local_path(f"{root}/{name}", mode):
            pytest.fail("The block ran")
    assert env.get_children(root) == ["dir", "file"]


def test_an_edit_does_not_replace_a_rivals_write(place):
    env, root = place
    env.write_file(f"{root}/a", b"old")
    with pytest.raises(errors.AbortedError), env.local_path(f"{root}/a", "r+") as name:
        Path(name).write_bytes(b"mine")
        env.write_file(f"{root}/a", b"rival")
    assert (env.get_children(root), env.read_file(f"{root}/a")) == (["a"], b"rival")


def test_an_edit_keeps_the_attributes(place):
    env, root = place
    env.write_file(f"{root}/a", b"old", content_type="text/csv", metadata={"by": "Zoë"})
    before = env.file_info(f"{root}/a")
    with env.local_path(f"{root}/a", "r+") as name:
        Path(name).write_bytes(b"new")
    after = env.file_info(f"{root}/a")
    assert (after.content_type, after.metadata) == (before.content_type, before.metadata)


def test_a_rival_who_writes_during_the_upload_is_noticed():
    class Raced(ForwardingFileSystem):
        def open_write(self, path, mode, *, permissions=None):
            writer = super().open_write(path, mode, permissions=permissions)
            if has_edited:
                env.put_object(path, b"rival")
            return writer

    env, has_edited = FakeEnv(), False
    env.write_file("s3://b/a", b"old")
    wrap(env, "s3", Raced)
    with pytest.raises(errors.AbortedError), env.local_path("s3://b/a", "r+"):
        has_edited = True
    assert env.read_file("s3://b/a") == b"rival"


def test_more_bad_destinations_fail_early(moto_endpoint, tmp_path):
    env, fake = Env(storage_options={"s3": s3_options(moto_endpoint)}), FakeEnv()
    fake.mount("/ro", read_only=True)
    os.mkfifo(tmp_path / "pipe")
    for where, path, error in [
        (env, tmp_path / "absent" / "a", FileNotFoundError),
        (env, tmp_path / "pipe", errors.FailedPreconditionError),
        (env, "", FileNotFoundError),
        (env, "s3://no-such-bucket/a", FileNotFoundError),
        (env, "http://127.0.0.1:1/a", errors.OpError),
        (fake, "/ro/a", PermissionError),
    ]:
        with pytest.raises(error), where.local_path(path, "w"):
            pytest.fail("The block ran")


def test_data_beside_the_file_and_an_open_file_are_errors(caplog):
    env = FakeEnv()
    with pytest.raises(OSError, match=r"a\.db-wal"), env.local_path("s3://b/a.db", "w") as name:
        Path(name).write_bytes(b"data")
        Path(f"{name}-wal").write_bytes(b"rows")
    assert not env.file_exists("s3://b/a.db")
    with env.local_path("s3://b/a.db", "w") as name:
        Path(name).write_bytes(b"data")
        Path(f"{name}.lock").touch()
    assert not caplog.records
    for path, inside in [("s3://b/a.db", ""), ("s3://b/d/", "/f")]:
        still_open = pytest.raises(errors.FailedPreconditionError, match="still open")
        with contextlib.ExitStack() as later, still_open, env.local_path(path, "w") as name:
            later.enter_context(open(name + inside, "wb")).write(b"buffered")
    assert (env.get_children("s3://b"), env.read_file("s3://b/a.db")) == (["a.db"], b"data")


def test_a_web_address_gives_its_name_without_the_query(http_server):
    address, folder = http_server
    (folder / "a b.tar.gz").write_bytes(b"data")
    with Env().local_path(f"{address}/a%20b.tar.gz?sig=x/y.z/#part") as name:
        assert (os.path.basename(name), Path(name).read_bytes()) == ("a b.tar.gz", b"data")


@pytest.mark.slow
def test_any_key_gives_a_usable_name_with_its_suffix(scratch):
    env, rng = FakeEnv(), random.Random(0)
    for _ in range(100):
        base = "".join(rng.choices("a.é雪 ?#%\\\n-", k=rng.choice([0, 3, 150, 300]))) + ".tar.gz"
        with env.local_path(f"s3://b/{base}", "w") as name:
            assert Path(name).parent.parent == scratch
            assert base.endswith(Path(name).name) and name.endswith(base[-60:])
            Path(name + "-journal").write_text(base)
            os.rename(name + "-journal", name)
        assert env.read_file(f"s3://b/{base}") == base.encode()


@pytest.mark.parametrize("wrappers", [[], [Unchanged], [RetryingFileSystem]])
def test_a_local_file_is_not_copied(tmp_path, monkeypatch, wrappers):
    env = Env()
    wrap(env, "file", *wrappers)
    monkeypatch.chdir(tmp_path)
    with env.local_path("a", "w") as name:
        assert Path(name).parent.parent == tmp_path
        Path(name).write_bytes(b"data")
        inode = os.stat(name).st_ino
        os.chdir(tmp_path.parent)
    assert os.stat(tmp_path / "a").st_ino == inode
    os.chdir(tmp_path)
    with env.local_path("a") as name:
        assert name == str(tmp_path / "a")


def test_a_wrapper_that_changes_bytes_sees_them_all(tmp_path):
    class Swapped:
        def __init__(self, file):
            self.file = file

        def __getattr__(self, name):
            return getattr(self.file, name)

        def read(self, offset, n):
            return self.file.read(offset, n).swapcase()

        def write(self, data):
            self.file.write(bytes(data).swapcase())

    class Swapping(ForwardingFileSystem):
        def open_read(self, path):
            return Swapped(super().open_read(path))

        def open_write(self, path, mode, *, permissions=None):
            return Swapped(super().open_write(path, mode, permissions=permissions))

    env = Env()
    wrap(env, "file", Swapping)
    with env.local_path(tmp_path / "a", "w") as name:
        Path(name).write_bytes(b"data")
    assert (tmp_path / "a").read_bytes() == b"DATA"
    with env.local_path(tmp_path / "a") as name:
        assert Path(name).read_bytes() == b"data"


def test_wrappers_see_the_publishing(tmp_path):
    env, path = Env(), str(tmp_path / "a")
    watcher = wrap(env, "file", watching)
    wrap(env, "file", CachingFileSystem)
    env.write_file(path, b"old")
    assert env.read_file(path) == b"old"
    with env.local_path(path, "w") as name:
        Path(name).write_bytes(b"new")
    assert env.read_file(path) == b"new"
    assert watcher.seen["sync_dir"] == [str(tmp_path)]


@pytest.mark.parametrize("mode", ["w", "r+"])
@pytest.mark.parametrize("old_bits", [0o640, 0o444, 0o4755])
def test_bits_owner_and_links_are_kept(tmp_path, mode, old_bits):
    (tmp_path / "real").mkdir()
    target = tmp_path / "real" / "blob"
    target.write_bytes(b"old")
    owner = (1234, 5678) if os.getuid() == 0 else (os.getuid(), os.getgid())
    os.chown(target, *owner)
    target.chmod(old_bits)
    (tmp_path / "a.h5").symlink_to("real/blob")
    with Env().local_path(tmp_path / "a.h5", mode) as name:
        assert name.endswith("/a.h5") and Path(name).parent.parent == target.parent
        Path(name).write_bytes(b"new")
    assert (tmp_path / "a.h5").is_symlink() and target.read_bytes() == b"new"
    assert (bits(target), target.stat().st_uid, target.stat().st_gid) == (old_bits, *owner)


def test_a_new_file_gets_the_usual_bits(tmp_path):
    Env().write_file(tmp_path / "usual", b"", atomic=True)
    with Env().local_path(tmp_path / "a", "w") as name:
        Path(name).touch(0o400)
    assert bits(tmp_path / "a") == bits(tmp_path / "usual")


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_a_link_that_the_block_leaves_is_copied(tmp_path, link):
    (tmp_path / "cached").write_bytes(b"data")
    (tmp_path / "cached").chmod(0o604)
    with Env().local_path(tmp_path / "a", "w") as name:
        link(tmp_path / "cached", name)
    (tmp_path / "cached").write_bytes(b"later")
    assert ((tmp_path / "a").read_bytes(), bits(tmp_path / "cached")) == (b"data", 0o604)


def test_the_real_file_is_synced_before_it_is_named(tmp_path, monkeypatch):
    synced, fsync = [], os.fsync

    def noting(fd):
        synced.append((os.fstat(fd).st_ino, (tmp_path / "a").exists()))
        fsync(fd)

    monkeypatch.setattr(os, "fsync", noting)
    with Env().local_path(tmp_path / "a", "w") as name:
        Path(name).write_bytes(b"data")
    assert (os.stat(tmp_path / "a").st_ino, False) in synced
    assert synced[-1] == (tmp_path.stat().st_ino, True)


def test_a_pipe_is_read_into_a_file():
    reading, writing = os.pipe()
    os.write(writing, b"data")
    os.close(writing)
    with open(reading, "rb"), Env().local_path(f"/dev/fd/{reading}") as name:
        assert os.path.isfile(name) and Path(name).read_bytes() == b"data"


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize("tail", ["", "/"])
def test_a_forked_child_leaves_the_parents_work(tmp_path, fails, tail):
    parent, child = os.getpid(), None
    try:
        with Env().local_path(f"{tmp_path}/a{tail}", "w") as name:
            file = Path(name, "f" if tail else "")
            file.write_bytes(b"half")
            if child := os.fork():
                os.waitpid(child, 0)
                assert file.read_bytes() == b"half" and not (tmp_path / "a").exists()
                file.write_bytes(b"whole")
            elif fails:
                raise SystemExit
    finally:
        if os.getpid() != parent:
            os._exit(0)
    assert Path(tmp_path, "a", "f" if tail else "").read_bytes() == b"whole"


@pytest.mark.slow
def test_memory_is_bounded(tmp_path):
    import fsspec

    env = Env()
    env.register_file_system(
        "disk", fsspec.filesystem("dir", path=tmp_path, target_protocol="file")
    )
    tracemalloc.start()
    try:
        with env.local_path("disk://a", "w") as name, open(name, "wb") as file:
            file.truncate(128 << 20)
        with env.local_path("disk://a") as name:
            assert os.path.getsize(name) == 128 << 20
        assert tracemalloc.get_traced_memory()[1] < 48 << 20
    finally:
        tracemalloc.stop()
        (tmp_path / "a").unlink(missing_ok=True)


@pytest.mark.parametrize("path", ["/tmp/a", "s3://b/a"])
@pytest.mark.parametrize("mode", ["w", "r+"])
def test_every_crash_state_is_wholly_old_or_new(path, mode):
    env = FakeEnv()
    env.write_file(path, b"old")
    with env.record() as run:
        with env.local_path(path, mode) as name:
            Path(name).write_bytes(b"new")
        run.mark("saved")
    found = {(state.marks, state.env.read_file(path)) for state in run.crash_states()}
    assert found == {((), b"old"), ((), b"new"), (("saved",), b"new")} and run.exhaustive


@pytest.mark.parametrize("op", ["open", "write", "sync", "close", "rename"])
@pytest.mark.parametrize("is_late", [False, True])
def test_a_fault_leaves_the_old_file(op, is_late):
    env = FakeEnv()
    env.write_file("/tmp/a", b"old")
    with contextlib.ExitStack() as faults:

        def add_fault():
            faults.callback(env.faults.add(op, "/tmp/a", error=errno.ENOSPC).remove)

        with pytest.raises(errors.ResourceExhaustedError, match="'/tmp/a'"):
            is_late or add_fault()
            with env.local_path("/tmp/a", "w") as name:
                Path(name).write_bytes(b"new")
                is_late and add_fault()
    assert (env.get_children("/tmp"), env.read_file("/tmp/a")) == (["a"], b"old")
