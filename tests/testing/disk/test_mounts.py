import errno

import pytest

from tests.support.namespace import in_private_namespace, mounted, run_or_skip
from tests.testing.disk.helpers import contents, write_synced
from tfenv import Env, errors
from tfenv.testing import FakeEnv

CAPACITY = 16384


def test_the_type_shows_in_fs_type_fs_info_and_mounts(fake_env):
    fake_env.mount("/mnt/shared data", type="nfs4", capacity=100)
    fake_env.write_file("/mnt/shared data/f", bytes(30))
    info = fake_env.fs_info("/mnt/shared data/f")
    assert (info.type, info.magic, info.is_network) == ("nfs", 0x6969, True)
    assert (info.mount_point, info.total_bytes, info.free_bytes) == ("/mnt/shared data", 100, 70)
    assert fake_env.fs_type("/mnt/shared data/no/such", missing_ok=True) == "nfs"
    assert fake_env.fs_type("/mnt/shared data/..") == "ext4"
    fake_env.write_file("s3://bucket/key", b"")
    listed = [(each.mount_point, each.type, each.total_bytes) for each in fake_env.mounts()]
    assert listed == [("/", "ext4", None), ("/mnt/shared data", "nfs", None)]


def test_a_full_disk_writes_what_fits_and_deleting_frees_it(fake_env):
    fake_env.mount("/small", capacity=10)
    fake_env.write_file("/small/a", b"1234")
    with pytest.raises(errors.ResourceExhaustedError) as caught:
        fake_env.write_file("/small/b", b"abcdefgh")
    assert (caught.value.errno, caught.value.filename) == (errno.ENOSPC, "/small/b")
    assert fake_env.read_file("/small/b") == b"abcdef"
    fake_env.write_file("/tmp/elsewhere", bytes(100))
    fake_env.delete_file("/small/a")
    fake_env.write_file("/small/b", b"abcdefghij")


def test_space_is_freed_when_the_last_handle_closes(fake_env):
    fake_env.mount("/", capacity=10)
    fake_env.write_file("/a", bytes(10))
    with fake_env.new_random_access_file("/a"):
        fake_env.delete_file("/a")
        assert fake_env.fs_info("/").free_bytes == 0
    assert fake_env.fs_info("/").free_bytes == 10


def test_mounting_keeps_the_files_and_the_mounts_inside(fake_env):
    fake_env.mount("/data/inner", type="xfs")
    fake_env.write_file("/data/f", bytes(8))
    fake_env.mount("/data", capacity=10, read_only=True)
    assert fake_env.read_file("/data/f") == bytes(8)
    assert fake_env.fs_info("/data").free_bytes == 2
    assert fake_env.fs_info("/data").is_read_only
    fake_env.write_file("/data/inner/f", bytes(100))
    fake_env.mount("/data/later")
    fake_env.mount("/data")
    fake_env.write_file("/data/f", bytes(100))
    assert len(fake_env.mounts()) == 4


def test_an_open_file_fails_once_its_mount_turns_read_only(fake_env):
    file = fake_env.new_writable_file("/tmp/f")
    fake_env.mount("/tmp", read_only=True)
    file.append(b"late")
    with pytest.raises(errors.PermissionDeniedError):
        file.close()
    assert fake_env.local_temp_directories() == []


def test_mounts_outlast_a_crash_and_tmpfs_comes_back_empty(fake_env):
    fake_env.mount("/mnt/disk", type="xfs", capacity=10)
    fake_env.mount("/run", type="tmpfs")
    fake_env.mount("/run/media/stick")
    for folder in ("/mnt/disk", "/run", "/run/media/stick"):
        write_synced(fake_env, f"{folder}/f", b"data")
        fake_env.sync_dir(folder)
    after = fake_env.crash()
    assert after.mounts() == fake_env.mounts()
    assert after.fs_info("/mnt/disk").free_bytes == 6
    assert contents(after, "/run") == {"media": None, "media/stick": None, "media/stick/f": b"data"}


@pytest.mark.parametrize(
    "path, options",
    [("s3://b/k", {}), ("/m", {"capacity": -1}), ("/m", {"capacity": 1.5}), ("/m", {"type": ""})],
)
def test_a_bad_mount_changes_nothing(fake_env, path, options):
    with pytest.raises(errors.InvalidArgumentError):
        fake_env.mount(path, **options)
    assert fake_env.get_children("/") == ["tmp"]


def test_a_file_cannot_be_mounted(fake_env):
    fake_env.write_file("/f", b"data")
    with pytest.raises(NotADirectoryError):
        fake_env.mount("/f")


def fill(env, top):
    env.write_file(f"{top}/ro/f", b"data")
    env.create_dir(f"{top}/ro/d")
    env.create_dir(f"{top}/empty")


def outcomes(env, top):
    calls = [
        *(
            (name, path, *more)
            for path in ("ro/f", "ro/d", "ro/new", "ro/no/such", "ro", "small")
            for name, *more in [
                ("write_file", b""),
                ("create_dir",),
                ("recursively_create_dir",),
                ("delete_file",),
                ("delete_dir",),
                ("delete_recursively",),
                ("read_file",),
                ("sync_dir",),
                *(("rename_file", f"{top}/{to}") for to in ("ro/g", "small/g", "moved", "empty")),
            ]
        ),
        ("rename_file", "empty", f"{top}/small"),
        ("copy_file", "ro/f", f"{top}/ro/g"),
        ("write_file", "small/big", bytes(CAPACITY + 1)),
        ("read_file", "small/big"),
        ("copy_file", "ro/f", f"{top}/small/copy"),
        ("get_children", "small"),
        ("delete_file", "small/big"),
        ("copy_file", "ro/f", f"{top}/small/copy"),
    ]
    found = []
    for name, path, *more in calls:
        try:
            found.append((name, path, getattr(env, name)(f"{top}/{path}", *more)))
        except errors.OpError as error:
            found.append((name, path, type(error), error.errno, error.message))
    return found


def real_outcomes(top):
    with (
        mounted(f"{top}/ro", "-t", "tmpfs", "ro") as point,
        mounted(f"{top}/small", "-t", "tmpfs", "-o", f"size={CAPACITY}", "small"),
    ):
        fill(Env(), top)
        run_or_skip("mount", "-o", "remount,ro", point)
        return outcomes(Env(), top)


@pytest.mark.slow
def test_read_only_full_and_separate_mounts_fail_as_real_ones_do(tmp_path):
    env, top = FakeEnv(), str(tmp_path)
    env.mount(f"{top}/ro")
    env.mount(f"{top}/small", capacity=CAPACITY)
    fill(env, top)
    env.mount(f"{top}/ro", read_only=True)
    fake = outcomes(env, top)
    assert {errno.EROFS, errno.EXDEV, errno.EBUSY, errno.ENOSPC} <= {
        outcome[3] for outcome in fake if len(outcome) > 3
    }
    assert fake == in_private_namespace(real_outcomes, top)
