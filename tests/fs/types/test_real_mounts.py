"""Real mounts in a private namespace, compared with `stat -f` and `findmnt`."""

import contextlib
import json
import os
import subprocess

import pytest

from tests.support.namespace import in_private_namespace, make_image, mounted, run_or_skip
from tfenv import Env, errors
from tfenv.fs._types import _statfs

env = Env()


def output(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


@contextlib.contextmanager
def mount_of(kind, folder):
    point, source, image = folder / "mount point", folder / "source", folder / "image"
    for each in point, source, folder / "source2":
        each.mkdir(exist_ok=True)
    if kind in ("squashfs", "squashfuse"):
        run_or_skip("mksquashfs", source, image, "-quiet", "-no-progress")
    if kind in ("squashfuse", "bindfs"):
        run_or_skip(kind, image if kind == "squashfuse" else source, point)
        try:
            yield point
        finally:
            subprocess.run(["umount", "--lazy", point], check=True)
        return
    if kind == "tmpfs":
        arguments = ["-t", "tmpfs", "-o", "size=1m", "a source"]
    elif kind == "overlay":
        arguments = ["-t", "overlay", "-o", f"lowerdir={source}:{source}2", "overlay"]
    else:
        arguments = [
            "-t",
            kind,
            "-o",
            "loop",
            image if kind == "squashfs" else make_image(image, kind),
        ]
    with mounted(point, *arguments):
        yield point


def compare_with_the_tools(kind, folder):
    env.fs_info(folder)  # The mount comes after this process's first look.
    with mount_of(kind, folder) as point:
        info, name = env.fs_info(point), env.fs_type(point)
        magic, size, blocks, free = output("stat", "-f", "-c", "%t %S %b %a", point).split()
        columns = "TARGET,FSTYPE,SOURCE,OPTIONS"
        [found] = json.loads(output("findmnt", "-J", "-o", columns, "-M", point))["filesystems"]
        [listed] = [each for each in env.mounts() if each.mount_point == str(point)]
    assert name == info.type == listed.type
    assert info.magic == listed.magic == int(magic, 16)
    assert (info.mount_point, info.mount_type) == (found["target"], found["fstype"])
    assert (info.source, ",".join(info.options)) == (found["source"], found["options"])
    assert info.is_read_only == listed.is_read_only == found["options"].startswith("ro")
    assert info.total_bytes == int(size) * int(blocks)
    if kind not in ("bindfs", "overlay"):  # They show the disk that everyone is writing to.
        assert info.free_bytes == int(size) * int(free)
    assert env.fs_type(point) == env.fs_type(folder)
    return info.type, info.is_network, info.durable_sync


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("ext2", ("ext2", False, True)),
        ("ext3", ("ext3", False, True)),
        ("ext4", ("ext4", False, True)),
        ("xfs", ("xfs", False, True)),
        ("btrfs", ("btrfs", False, True)),
        ("squashfs", ("squashfs", False, False)),
        ("overlay", ("overlayfs", False, True)),
        ("tmpfs", ("tmpfs", False, False)),
        ("squashfuse", ("fuse.squashfuse", False, False)),
        ("bindfs", ("fuse", None, False)),
    ],
)
def test_it_agrees_with_stat_and_findmnt(kind, expected, tmp_path):
    assert in_private_namespace(compare_with_the_tools, kind, tmp_path) == expected


def tmpfs(point, source):
    return mounted(point, "-t", "tmpfs", source)


def look_at_tangled_mounts(top):
    def source_of(path):
        return env.fs_info(path).source

    odd = top / os.fsdecode(b"a b\tc\nd\\040 - e\xff\xc2\x85")
    with tmpfs(odd, "odd"):
        (top / "link").symlink_to(odd)
        assert env.fs_info(top / "link").mount_point == str(odd)
        assert env.fs_type(os.fsencode(odd)) == "tmpfs"
        assert str(odd) in [mount.mount_point for mount in env.mounts()]

    with tmpfs(top / "a", "lower"), tmpfs(top / "a/b", "hidden"):
        os.chdir(top / "a/b")
        with tmpfs(top / "a", "upper"):
            (top / "a/b").mkdir()
            assert [source_of(top / "a"), source_of(top / "a/b")] == ["upper", "upper"]
            assert source_of(".") == "hidden"
            assert {"lower", "hidden", "upper"} <= {mount.source for mount in env.mounts()}
        assert source_of(top / "a/b") == "hidden"
    assert (env.fs_type("."), env.fs_info(".").mount_point) == ("tmpfs", None)

    with tmpfs(top / "c", "shared"), mounted(top / "cc", "-o", "bind,ro", top / "c"):
        (top / "c/file").touch()
        first, second = env.fs_info(top / "c/file"), env.fs_info(top / "cc/file")
        assert (first.mount_point, first.is_read_only) == (str(top / "c"), False)
        assert (second.mount_point, second.is_read_only) == (str(top / "cc"), True)
        assert env.fs_info(top / "cc/not/yet", missing_ok=True) == second
    return "checked"


@pytest.mark.slow
def test_links_odd_names_and_stacked_hidden_detached_and_bind_mounts(tmp_path):
    assert in_private_namespace(look_at_tangled_mounts, tmp_path) == "checked"


def remount_one_image(top, has_unique_ids):
    if not has_unique_ids:
        _statfs.unique_mount_id = lambda descriptor: None
    image, seen = make_image(top / "image", "ext2"), []
    for kind in "ext2", "ext4", "ext2":
        with mounted(top / "point", "-t", kind, "-o", "loop", image) as point:
            seen += [env.fs_type(point), env.fs_type(point)]
    return seen[::2], seen[1::2]


@pytest.mark.parametrize("has_unique_ids", [True, False])
def test_a_new_mount_in_an_old_ones_place_is_not_mistaken_for_it(tmp_path, has_unique_ids):
    expected = ["ext2", "ext4", "ext2"]
    assert in_private_namespace(remount_one_image, tmp_path, has_unique_ids) == (expected, expected)


def list_beside_a_silent_server(point, kind, source):
    try:
        device = os.open("/dev/fuse", os.O_RDWR)
    except OSError as error:
        pytest.skip(f"FUSE is not available: {error}")
    # Nobody reads the device, so whatever touched this mount would wait for ever.
    options = f"fd={device},rootmode=40000,user_id=0,group_id=0"
    command = ["mount", "-i", "-t", kind, "-o", options, source, point]
    if subprocess.run(command, pass_fds=[device]).returncode:
        pytest.skip("this user may not mount FUSE directly")
    [listed] = [mount for mount in env.mounts() if mount.mount_point == str(point)]
    os.close(device)
    with pytest.raises(errors.OpError, match=point.name):
        env.fs_type(point)
    return listed.type, listed.is_network, listed.atomic_rename


@pytest.mark.parametrize(
    ("kind", "source", "name"),
    [("fuse.gcsfuse", "bucket", "fuse.gcsfuse"), ("fuse", "mountpoint-s3", "fuse.mountpoint-s3")],
)
def test_mounts_lists_a_bucket_whose_server_never_answers(tmp_path, kind, source, name):
    found = in_private_namespace(list_beside_a_silent_server, tmp_path, kind, source)
    assert found == (name, True, False)


@pytest.mark.parametrize("ask", [env.fs_type, env.fs_info])
def test_a_bad_path_is_named(ask, tmp_path):
    (tmp_path / "dangling").symlink_to("nowhere")
    for name in "missing", "dangling":
        with pytest.raises(errors.NotFoundError, match=name):
            ask(tmp_path / name)
    with pytest.raises(NotADirectoryError):
        ask("/proc/version/below")
    for name in "/proc\0/x", "/\ud800":
        with pytest.raises(errors.InvalidArgumentError):
            ask(name)


def test_a_named_pipe_does_not_block_and_no_descriptor_leaks(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    before = len(os.listdir("/proc/self/fd"))
    for _ in range(50):
        assert env.fs_info(tmp_path / "pipe").type == env.fs_type(tmp_path / "pipe")
    assert len(os.listdir("/proc/self/fd")) < before + 25
