"""What is particular to the local disk: links, permissions, depth, locks and processes."""

import contextlib
import errno
import os
import pathlib
import stat
import subprocess
import sys
import tempfile
import threading

import pytest

from tfenv import Env, errors
from tfenv.fs._descriptors import Descriptor
from tfenv.fs._local import calls

env = Env()


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def mode_of(path):
    return stat.S_IMODE(os.stat(path).st_mode)


@contextlib.contextmanager
def umask(mask):
    before = os.umask(mask)
    try:
        yield
    finally:
        os.umask(before)


def test_kinds_of_path(tmp_path):
    env.write_file(b"caf\xe9", b"data")
    name = os.fsdecode(b"caf\xe9")
    for path in (
        name,
        tmp_path / name,
        f"file://{tmp_path}/{name}",
        f"FILE://localhost{tmp_path}/{name}",
    ):
        assert env.read_file(path) == b"data"
    assert env.get_matching_paths(f"file://{tmp_path}/c*") == [f"file://{tmp_path}/{name}"]
    assert list(env.walk(f"file://{tmp_path}")) == [(f"file://{tmp_path}", [], [name])]
    for path, cause in (("file://host/f", "absolute path"), ("\ud800", "encoded")):
        with pytest.raises(errors.InvalidArgumentError, match=cause):
            env.read_file(path)


@pytest.mark.parametrize("bits", [0o600, 0o664, 0o400, 0o755])
def test_atomic_write_keeps_the_bits_and_is_never_more_open(bits):
    env.write_file("f", b"old")
    os.chmod("f", bits)
    with umask(0o022), env.new_writable_file("f", atomic=True):
        assert [mode_of(name) for name in os.listdir()] == [bits, bits]
    assert mode_of("f") == bits


def test_new_files_follow_the_umask_and_copies_their_source():
    with umask(0o027):
        env.write_file("f", b"data", atomic=True)
    assert mode_of("f") == 0o640
    os.chmod("f", 0o700)
    env.copy_file("f", "g")
    assert mode_of("g") == 0o700


@pytest.mark.skipif(os.geteuid() != 0, reason="only root may give a file away")
def test_atomic_write_keeps_the_owner():
    env.write_file("f", b"old")
    os.chown("f", 1234, 5678)
    env.write_file("f", b"new", atomic=True)
    assert (os.stat("f").st_uid, os.stat("f").st_gid) == (1234, 5678)


def test_atomic_write_replaces_a_links_target():
    os.mkdir("d")
    os.symlink("target", "d/inner")
    os.symlink("d/inner", "link")
    for content in (b"created", b"replaced"):
        env.write_file("link", content, atomic=True)
        assert (os.readlink("link"), env.read_file("d/target")) == ("d/inner", content)
    os.symlink("loop", "loop")
    with pytest.raises(errors.UnknownError, match="symbolic links"):
        env.write_file("loop", b"", atomic=True)


def test_atomic_write_with_a_long_name_and_a_change_of_directory(tmp_path):
    os.mkdir("d")
    with env.new_writable_file("n" * 255, atomic=True):
        os.chdir("d")
    assert sorted(os.listdir(tmp_path)) == ["d", "n" * 255]


def test_pipes_are_read_but_never_replaced():
    os.mkfifo("pipe")
    with pytest.raises(errors.FailedPreconditionError, match="regular"):
        env.write_file("pipe", b"", atomic=True)
    data = b"line\n" * 50_000
    for read in (env.read_file, lambda path: b"".join(env.open(path, "rb"))):
        with env.start_thread(env.write_file, "pipe", data):
            assert read("pipe") == data


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc and /dev/full")
def test_special_files():
    expected = pathlib.Path("/proc/version").read_bytes()
    env.copy_file("/proc/version", "copy")
    assert env.read_file("copy") == bytes(env.map_file("/proc/version")) == expected
    file = env.new_writable_file("/dev/full")
    file.append(b"x")
    for call in (file.flush, file.sync, lambda: file.append(b""), file.close):
        with pytest.raises(errors.ResourceExhaustedError):
            call()


def test_failed_sync_is_never_repeated(fake_env):
    fault = fake_env.faults.add("sync", nth=1)
    file = fake_env.new_writable_file("/tmp/f")
    for call in (file.sync, file.sync, file.close):
        with pytest.raises(errors.UnknownError):
            call()
    assert fault.hits == 1


def test_map_file_shares_the_files_pages():
    env.write_file("f", b"before")
    view = env.map_file("f")
    with open("f", "r+b") as file:
        file.write(b"AFTER!")
    assert bytes(view) == b"AFTER!"


def test_copy_onto_another_name_of_the_same_file():
    env.write_file("f", b"kept")
    os.symlink("f", "soft")
    os.link("f", "hard")
    for alias in ("soft", "hard"):
        with pytest.raises(errors.InvalidArgumentError, match="itself"):
            env.copy_file("f", alias)
    assert env.read_file("f") == b"kept"


def test_rename_without_replacing_where_the_kernel_has_no_flag(monkeypatch):
    monkeypatch.setattr(calls, "_renameat2", None)
    env.write_file("f", b"data")
    os.mkdir("d")
    os.mkdir("empty")
    for src, dst in (("f", "d"), ("d", "empty")):
        with pytest.raises(errors.AlreadyExistsError):
            env.rename_file(src, dst, overwrite=False)
        env.rename_file(src, src + "2", overwrite=False)
    assert sorted(os.listdir()) == ["d2", "empty", "f2"]


@pytest.mark.parametrize("has_flag", [True, False])
def test_rename_without_replacing_in_an_open_directory(monkeypatch, has_flag):
    if not has_flag:
        monkeypatch.setattr(calls, "_renameat2", None)
    os.makedirs("top/d")
    env.write_file("top/f", b"data")
    with Descriptor("top", os.O_RDONLY) as top:
        for src, dst in (("f", "d"), ("d", "f")):
            with pytest.raises(FileExistsError):
                calls.rename_without_replacing(src, dst, top.fd)
        for src in "f", "d":
            calls.rename_without_replacing(src, src + "2", top.fd)
    assert sorted(os.listdir("top")) == ["d2", "f2"]


@pytest.mark.parametrize("top", ["d", "d/link", "d/link/"])
def test_deletion_never_follows_a_link(top):
    os.makedirs("keep/inner")
    os.mkdir("d")
    os.symlink("../keep", "d/link")
    env.delete_recursively(top)
    assert (os.path.lexists("d/link"), os.listdir("keep")) == (False, ["inner"])


@pytest.mark.parametrize(
    "path",
    ["", "/", "//", "/.", "/tmp/..", ".", "file:///", "/mnt/", "memory://", "s3://b", "gs://b//./"],
)
def test_roots_are_refused(fake_env, path):
    fake_env.mount("/mnt")
    kept = ["/tmp/f", "/mnt/f", "memory://f", "s3://b/f", "gs://b/f"]
    for name in kept:
        fake_env.write_file(name, b"")
    with pytest.raises(errors.InvalidArgumentError, match="Refusing"):
        fake_env.delete_recursively(path)
    assert all(map(fake_env.file_exists, kept))


@contextlib.contextmanager
def as_an_ordinary_user():
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as undo:
        if os.geteuid() == 0:
            os.chown(folder, 65534, -1)
            os.seteuid(65534)
            undo.callback(os.seteuid, 0)
        yield folder


def test_deletion_goes_on_and_counts_what_is_left():
    with as_an_ordinary_user() as folder:
        os.makedirs(f"{folder}/d/locked")
        for name in ("a", "locked/stuck", "z"):
            env.write_file(f"{folder}/d/{name}", b"")
        os.chmod(f"{folder}/d/locked", 0o500)
        with pytest.raises(errors.PermissionDeniedError, match="stuck") as raised:
            env.delete_recursively(f"{folder}/d")
        assert (raised.value.undeleted_files, raised.value.undeleted_dirs) == (1, 2)
        assert os.listdir(f"{folder}/d") == ["locked"]
        os.chmod(f"{folder}/d/locked", 0)
        with pytest.raises(errors.PermissionDeniedError):
            env.file_exists(f"{folder}/d/locked/stuck")
        with pytest.raises(errors.PermissionDeniedError):
            list(env.walk(folder))


@pytest.mark.slow
def test_tree_1500_levels_deep():
    bottom = "/".join("d" * 1500)
    env.recursively_create_dir(bottom)
    env.write_file(f"{bottom}/f", b"", atomic=True)
    assert len(list(env.walk("d"))) == 1500
    assert env.get_matching_paths("**/f") == [f"{bottom}/f"]
    env.delete_recursively("d")
    assert os.listdir() == []


def test_lock_excludes_another_process_until_it_dies():
    script = "from tfenv import Env\nwith Env().lock_file('lock'): print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as holder:
        holder.stdout.readline()
        with pytest.raises(errors.DeadlineExceededError), env.lock_file("lock", timeout=0.05):
            pass
        threading.Timer(0.05, holder.kill).start()
        with env.lock_file("lock"):
            assert holder.wait(5) == -9


def test_lock_holds_even_if_each_holder_deletes_the_file():
    env.write_file("count", b"0")

    def add():
        for _ in range(50):
            with env.lock_file("lock"):
                env.write_file("count", b"%d" % (int(env.read_file("count")) + 1))
                env.delete_file("lock")

    for thread in [env.start_thread(add) for _ in range(4)]:
        thread.join()
    assert env.read_file("count") == b"200"


def test_forked_child_leaves_its_parents_write_and_lock_alone():
    script = """
import os, sys
from tfenv import Env
env = Env.default()
file = env.new_writable_file("f", atomic=True)
file.append(b"once")
with env.lock_file("lock"):
    if not os.fork():
        sys.exit()
    os.wait()
    assert env.get_file_system("file").lock("lock", blocking=False) is None
file.close()
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    assert env.read_file("f") == b"once"


def test_temporary_files(tmp_path, monkeypatch):
    monkeypatch.setenv("TEST_TMPDIR", str(tmp_path / "absent"))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    assert env.local_temp_directories()[0] == str(tmp_path)
    names = {env.temp_file_name(".json") for _ in range(20)}
    assert names == set(map(str, tmp_path.glob("*.json")))
    assert [(mode_of(name), env.stat(name).length) for name in names] == [(0o600, 0)] * 20
    with pytest.raises(errors.InvalidArgumentError, match="slash"):
        env.temp_file_name("/../x")


def test_error_carries_the_systems_details():
    with pytest.raises(errors.NotFoundError) as raised:
        env.write_file(os.path.abspath("absent/f"), b"", atomic=True)
    error = raised.value
    assert (error.errno, error.filename) == (errno.ENOENT, os.path.abspath("absent/f"))
    assert type(error.__cause__) is FileNotFoundError
