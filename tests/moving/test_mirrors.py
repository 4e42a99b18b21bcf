"""`mirror_tree`, and `copy_tree(update=True)`."""

import contextlib
import errno
import itertools
import os
import random
import shutil
import signal
import subprocess
import sys

import pytest

from tests.support import servers
from tests.support.places import fill, on, tree
from tests.support.proxy import Proxy
from tests.support.servers import s3_options, unique_name
from tests.support.wrappers import PRIMITIVES, HandWritten, wrap
from tfenv import Env, errors, use_env
from tfenv.cli import main
from tfenv.fs import ForwardingFileSystem
from tfenv.fs._clients.sftp.filesystem import SftpFileSystem

TOPS = ["/tmp", "s3://bucket", "gs://bucket", "sftp://host"]
LARGE = 200_000
between_all = pytest.mark.parametrize(
    ("src", "dst"), [(f"{a}/src", f"{b}/dst") for a, b in itertools.product(TOPS, TOPS)]
)
both_sizes = pytest.mark.parametrize("size", [1, LARGE])


@between_all
@both_sizes
@pytest.mark.parametrize("first", ["copy_tree", "mirror_tree"])
def test_a_second_write_within_the_second_is_copied(fake_env, src, dst, size, first):
    fill(fake_env, src, {"f": b"1" * size})
    getattr(fake_env, first)(src, dst)
    fill(fake_env, src, {"f": b"2" * size})
    fake_env.advance(3600)
    fake_env.copy_tree(src, dst, update=True)
    assert tree(fake_env, dst) == {"f": b"2" * size}


@between_all
@both_sizes
def test_a_later_edit_is_kept_by_an_update_and_replaced_by_a_mirror(fake_env, src, dst, size):
    fill(fake_env, src, {"edited": b"s" * size, "other": b"s"})
    fake_env.advance(10)
    fill(fake_env, dst, {"edited": b"d" * size})
    with pytest.raises(errors.AbortedError, match=r"changed later.*edited"):
        fake_env.copy_tree(src, dst, update=True)
    assert tree(fake_env, dst) == {"edited": b"d" * size, "other": b"s"}
    assert fake_env.mirror_tree(src, dst) == (["edited"], [])
    assert tree(fake_env, dst) == tree(fake_env, src)


@on("local", "s3", "sftp", "gcs", "azure")
@both_sizes
def test_a_file_that_is_rolled_back_is_reported_or_copied(place, tmp_path, size):
    env, src, dst = place[0], tmp_path / "src", f"{place[1]}/dst"

    def write(byte, seconds):
        fill(env, str(src), {"f": byte * size})
        os.utime(src / "f", (seconds, seconds))

    write(b"2", 2_000_000)
    env.copy_tree(src, dst, update=True)
    write(b"1", 1_000_000)
    with pytest.raises(errors.AbortedError):
        env.copy_tree(src, dst, update=True)
    assert env.mirror_tree(src, dst).copied == ["f"] and env.mirror_tree(src, dst).copied == []
    env.mirror_tree(dst, tmp_path / "back")
    assert tree(env, f"{tmp_path}/back") == {"f": b"1" * size}
    assert (tmp_path / "back/f").stat().st_mtime == 1_000_000 or "sftp" in dst


@between_all
def test_there_and_back_copies_nothing_and_reads_no_large_file(fake_env, src, dst):
    fill(fake_env, src, {"large": bytes(LARGE), "d/small": b"1"})
    fake_env.advance(10)
    assert fake_env.mirror_tree(src, dst).copied == ["d/small", "large"]
    fake_env.advance(10)
    # A server of files does not say whether a time was set, so the two ends are compared there.
    fault = fake_env.faults.add("read", "*/large", nth=5 if "sftp" in dst else 1)
    assert fake_env.mirror_tree(src, dst, delete=True) == ([], [])
    fault.remove()
    assert fake_env.mirror_tree(dst, src, delete=True) == ([], [])


@pytest.mark.parametrize("dst", ["/tmp/dst", "s3://bucket/dst", "sftp://host/dst"])
def test_a_file_that_takes_the_name_of_one_with_its_size_and_time_is_copied(fake_env, dst):
    src = fill(fake_env, "/tmp/src", {"a": b"a" * LARGE, "b": b"b" * LARGE})
    fake_env.advance(10)
    fake_env.mirror_tree(src, dst)
    fake_env.advance(10)
    fake_env.rename_file(f"{src}/b", f"{src}/a")
    assert fake_env.mirror_tree(src, dst, delete=True) == (["a"], ["b"])


@pytest.mark.parametrize("dst", ["/tmp/dst", "s3://bucket/dst", "gs://bucket/dst"])
@pytest.mark.parametrize("is_older_tree", [False, True])
def test_one_size_and_time_hide_no_change_in_the_middle(fake_env, dst, is_older_tree):
    def build(top, middle):
        fill(fake_env, top, {"f": bytes(LARGE) + middle + bytes(LARGE)})
        # An archive gives whole seconds, and `touch -r` any time.
        fake_env.get_file_system("file").set_times(f"{top}/f", 10**9 + (not is_older_tree))
        fake_env.advance(10)
        return top

    fake_env.advance(10)
    older = build("/tmp/older", b"0")
    fake_env.mirror_tree(build("/tmp/src", b"1"), dst)
    src = older if is_older_tree else build("/tmp/src", b"2")
    assert fake_env.mirror_tree(src, dst).copied == ["f"]


def test_a_link_that_has_come_to_dangle_replaces_no_file(tmp_path):
    fill(env := Env(), str(tmp_path), {"target": b"1", "src/other": b""})
    (tmp_path / "src/link").symlink_to(tmp_path / "target")
    env.mirror_tree(tmp_path / "src", tmp_path / "dst")
    (tmp_path / "target").unlink()
    for call, options in [
        (env.mirror_tree, {}),
        (env.mirror_tree, {"delete": True}),
        (env.mirror_tree, {"dry_run": True}),
        (env.copy_tree, {}),
        (env.copy_tree, {"update": True}),
    ]:
        with pytest.raises(errors.OpError, match=r"leads to nothing|changed later"):
            call(tmp_path / "src", tmp_path / "dst", **options)
    assert (tmp_path / "dst/link").read_bytes() == b"1"


def test_a_mirror_does_not_delete_its_source_behind_another_scheme(sftp_server):
    env, name = Env(storage_options={"sftp": sftp_server[0]}), unique_name()
    src = fill(env, f"{sftp_server[1]}/{name}/in", {"x": b"1"})
    with pytest.raises(errors.InvalidArgumentError, match="own source"):
        env.mirror_tree(src, f"sftp:///{name}", delete=True)
    assert tree(env, src) == {"x": b"1"}


def test_a_mirror_goes_round_no_wrapper(fake_env, tmp_path):
    class Flipping(ForwardingFileSystem):
        def open_read(self, path):
            reader = super().open_read(path)
            reader.read = lambda *span, read=reader.read: read(*span).swapcase()
            return reader

    class ReadOnly(ForwardingFileSystem):
        def open_write(self, path, mode, *, permissions=None):
            raise errors.PermissionDeniedError("Read only")

    for top in ("s3://bucket/src", "/tmp/dst"):
        fill(fake_env, top, {"f": b"stored"})
    wrap(fake_env, "s3", Flipping)
    assert fake_env.mirror_tree("s3://bucket/src", "/tmp/dst").copied == ["f"]
    fill(env := Env(), str(tmp_path), {"src/f": bytes(LARGE), "dst/f": bytes(LARGE)})
    os.utime(tmp_path / "dst/f", (5, 5))
    wrap(env, "file", ReadOnly)
    env.mirror_tree(tmp_path / "src", tmp_path / "dst")
    assert (tmp_path / "dst/f").stat().st_mtime == 5


def test_on_a_disk_an_unchanged_large_file_is_not_read(tmp_path):
    env = Env()
    fill(env, f"{tmp_path}/src", {"large": bytes(LARGE)})
    env.mirror_tree(tmp_path / "src", tmp_path / "dst")
    assert (tmp_path / "dst/large").stat().st_mtime_ns == (
        tmp_path / "src/large"
    ).stat().st_mtime_ns
    read = []
    sys.addaudithook(
        lambda event, arguments: event == "open" and read is not None and read.append(arguments[0])
    )
    assert env.mirror_tree(tmp_path / "src", tmp_path / "dst").copied == []
    opened, read = read, None
    assert [each for each in opened if str(each).endswith("large")] == []


@pytest.mark.slow
def test_an_unchanged_mirror_to_s3_asks_only_about_large_files(moto_endpoint, tmp_path):
    files = {f"{number}": b"%d" % number for number in range(30)} | {"large": bytes(LARGE)}
    with Proxy(moto_endpoint) as proxy:
        env, url = (
            Env(storage_options={"s3": s3_options(proxy.endpoint)}),
            f"s3://bucket/{unique_name()}",
        )
        env.mirror_tree(fill(env, str(tmp_path), files), url)
        proxy.requests.clear()
        assert env.mirror_tree(tmp_path, url) == ([], [])
    assert [request.split()[0] for request in proxy.requests] == ["GET", "HEAD"]


EXTRAS = {"extra": b"", "gone/deep/f": b"", "d/extra": b""}


@between_all
def test_delete_spares_what_is_excluded_and_what_is_outside(fake_env, src, dst):
    fill(
        fake_env, src, {"d/f": b"1", "d/x.tmp": b"", "cache/f": b"", "d/cache": b"2", "logs/a": b""}
    )
    spared = {"old/y.tmp": b"", "e/cache/f": b"", "logs/b": b""}
    fill(fake_env, dst, EXTRAS | spared | {"d/logs/a": b""})
    fill(fake_env, dst + "2", {"f": b""})
    before, options = (
        tree(fake_env, dst),
        {"delete": True, "exclude": ["*.tmp", "cache/", "logs/*"]},
    )
    planned = fake_env.mirror_tree(src, dst, dry_run=True, **options)
    assert tree(fake_env, dst) == before
    assert planned == (["d/cache", "d/f"], sorted([*EXTRAS, "d/logs/a"]))
    assert fake_env.mirror_tree(src, dst, **options) == planned
    assert tree(fake_env, dst) == spared | {"d/f": b"1", "d/cache": b"2"}
    assert not fake_env.file_exists(f"{dst}/gone") and fake_env.file_exists(f"{dst}2/f")


@between_all
@pytest.mark.parametrize("failing", ["the source's listing", "a copy", "the other listing"])
@pytest.mark.parametrize("error", [errno.EIO, errno.ENOENT])
def test_delete_deletes_nothing_after_a_failure(fake_env, src, dst, failing, error):
    fill(fake_env, src, {"a": b"1", "d/f": b"2"})
    fill(fake_env, dst, EXTRAS)
    if failing == "a copy":
        fake_env.faults.add("close", f"{dst}/a", error=error)
    else:
        top = src if "source" in failing else dst
        fault = fake_env.faults.add(
            "list", top + "*" if "bucket" in top else f"{top}/d", error=error
        )
    with pytest.raises(errors.OpError):
        fake_env.mirror_tree(src, dst, delete=True)
    if failing != "a copy":
        fault.remove()
    assert tree(fake_env, dst).keys() >= EXTRAS.keys()


@on("local", "fake", "fake-s3")
def test_unsafe_mirrors_are_refused(place):
    env, root = place
    before = tree(env, fill(env, root, {"dst/f": b"1", "dst/in/g": b"2", "file": b""}))
    env.recursively_create_dir(f"{root}/hollow/inside")
    for src, dst, words in [
        ("missing", "dst", "No such file"),
        ("hollow", "dst", "has no files"),
        ("file", "dst", "Not a directory"),
        ("dst/in", "dst", "own source"),
        ("dst", "dst/in", "into itself"),
    ]:
        with pytest.raises(errors.OpError, match=words):
            env.mirror_tree(f"{root}/{src}", f"{root}/{dst}", delete=True)
    assert tree(env, root) == before


@on("local", "fake", "fake-s3", "fake-sftp")
def test_what_is_in_the_way_goes_only_with_delete(place):
    env, root = place
    src = fill(env, f"{root}/src", {"a": b"1", "b/c": b"2"})
    dst = fill(env, f"{root}/dst", before := {"a/x": b"", "b": b""})
    with pytest.raises(errors.FailedPreconditionError):
        env.mirror_tree(src, dst)
    assert env.mirror_tree(src, dst, delete=True, dry_run=True) == (["a", "b/c"], ["a/x", "b"])
    assert tree(env, dst) == before
    assert env.mirror_tree(src, dst, delete=True) == (["a", "b/c"], ["a/x", "b"])
    assert tree(env, dst) == tree(env, src)


def test_no_link_leads_a_mirror_outside(tmp_path):
    env = Env()
    fill(env, str(tmp_path), {"src/a": b"1", "src/b/c": b"2", "out/f": b"kept", "dst/x": b""})
    for name, target in {"a": "../out/f", "b": "../out", "extra": "../out"}.items():
        (tmp_path / "dst" / name).symlink_to(target)
    (tmp_path / "src/link").symlink_to("b")
    done = env.mirror_tree(tmp_path / "src", tmp_path / "dst", delete=True)
    assert done == (["a", "b/c", "link"], ["a", "b", "extra", "x"])
    assert tree(env, f"{tmp_path}/out") == {"f": b"kept"}
    assert env.mirror_tree(tmp_path / "src", tmp_path / "dst", delete=True) == ([], [])


class IgnoringCase(HandWritten):
    """A disk that keeps the case of each name, and finds it under any."""

    def __init__(self, fs):
        self._disk = fs

    def __getattribute__(self, name):
        if name not in PRIMITIVES:
            return super().__getattribute__(name)

        def call(*arguments, **options):
            spelled = [self._spelled(each) if "/" in each else each for each in arguments]
            return getattr(self._disk, name)(*spelled, **options)

        return call

    def _spelled(self, path):
        found = ""
        for name in path.strip("/").split("/"):
            with contextlib.suppress(OSError):
                entries = self._disk.list_dir(found or "/")
                name = next((e.name for e in entries if e.name.lower() == name.lower()), name)
            found += "/" + name
        return found


def test_on_a_disk_that_ignores_case_no_file_takes_anothers_place(fake_env):
    src = fill(fake_env, "s3://bucket/src", {"A": b"1", "a": b"2", "D/x": b"3", "d/x": b"4"})
    fill(fake_env, "/tmp/mirror", {"README": b"old", "DOCS/f": b"old"})
    wrap(fake_env, "file", IgnoringCase)
    with pytest.raises(errors.AlreadyExistsError, match="In all, 2"):
        fake_env.copy_tree(src, "/tmp/dst")
    assert tree(fake_env, "/tmp/dst") == {"A": b"1", "D/x": b"3"}
    src = fill(fake_env, "s3://bucket/other", {"readme": b"new", "docs/f": b"new"})
    assert fake_env.mirror_tree(src, "/tmp/mirror", delete=True).deleted == []
    assert tree(fake_env, "/tmp/mirror") == {"README": b"new", "DOCS/f": b"new"}


KILLED = """
import json, os, sys, tfenv
env, steps = tfenv.Env(), iter(range(int(sys.argv[3]), -1, -1))
def hook(event, arguments):
    if event.startswith(("os.", "open")) and sys.argv[2] in str(arguments[0]) and not next(steps):
        os.kill(os.getpid(), 9)
sys.addaudithook(hook)
env.mirror_tree(*sys.argv[1:3], delete=True)
"""


@pytest.mark.slow
def test_a_mirror_that_is_killed_at_any_point_is_finished_by_the_next(tmp_path):
    env, dst = Env(), f"{tmp_path}/dst"
    src = fill(env, f"{tmp_path}/src", {"a": b"1", "b/c": b"2" * LARGE, "d/e": b"3"})
    for step in itertools.count():
        shutil.rmtree(dst, ignore_errors=True)
        fill(env, dst, {"a/x": b"", "b/c": b"0" * LARGE, "extra": b""})
        status = subprocess.run([sys.executable, "-c", KILLED, src, dst, str(step)]).returncode
        env.mirror_tree(src, dst, delete=True)
        assert tree(env, dst) == tree(env, src)
        if status != -signal.SIGKILL:
            break
    assert status == 0 and step > 10


@pytest.mark.parametrize("dst", ["/tmp/dst", "s3://bucket/dst", "sftp://host/dst"])
def test_a_mirror_that_loses_power_at_any_point_is_finished_by_the_next(fake_env, dst):
    src = fill(fake_env, "gs://bucket/src", {"a": b"1", "b/c": b"22"})
    fill(fake_env, dst, {"a/x": b"", "b/c": b"00", "extra": b""})
    with fake_env.record() as run:
        fake_env.mirror_tree(src, dst, delete=True)
    for state in run.crash_states(limit=200):
        state.env.mirror_tree(src, dst, delete=True)
        assert tree(state.env, dst) == tree(state.env, src), state


@pytest.mark.skipif(not shutil.which("rclone"), reason="rclone is not on PATH")
def test_sync_ends_with_the_same_files_as_rclone_on_minio(minio_endpoint, tmp_path):
    env, rng = Env(storage_options={"s3": s3_options(minio_endpoint)}), random.Random(0)
    settings = {"TYPE": "s3", "PROVIDER": "Minio", "ENDPOINT": minio_endpoint}
    settings |= {"ACCESS_KEY_ID": servers.KEY, "SECRET_ACCESS_KEY": servers.SECRET}
    variables = {f"RCLONE_CONFIG_HERE_{name}": value for name, value in settings.items()}

    def rclone(*words):
        command = ["rclone", "--config", "/dev/null", "sync", "-v", "--exclude", "*.tmp"]
        command += [str(word).replace("s3://", "here:") for word in words]
        environment = {"PATH": os.environ["PATH"], **variables}
        return subprocess.run(
            command, env=environment, check=True, capture_output=True, text=True
        ).stderr

    def sync(*paths):
        with use_env(env):
            assert main(["sync", "--delete", "--exclude", "*.tmp", *map(str, paths)]) == 0

    src, (ours, theirs) = tmp_path / "src", (f"s3://bucket/{unique_name()}" for _ in "12")
    names = [f"{d}{f}" for d in ("", "a/", "a/b c/", "é/") for f in ("x", "y [1]", "z.tmp", ".h")]
    for top in ours, theirs:
        fill(env, top, {"kept.tmp": b"", "extra": b""})
    for _ in range(3):
        fill(
            env,
            str(src),
            {n: rng.randbytes(rng.choice([0, 9, LARGE])) for n in rng.sample(names, 8)},
        )
        for name in rng.sample(names, 3):
            env.delete_file(src / name, missing_ok=True)
        sync(src, ours), rclone(src, theirs)
        sync(theirs, tmp_path / "ours"), rclone(ours, tmp_path / "theirs")
        assert tree(env, ours) == tree(env, theirs)
        assert tree(env, f"{tmp_path}/ours") == tree(env, f"{tmp_path}/theirs")
    # Each reads the times that the other has stored.
    assert "nothing to transfer" in (said := rclone(src, ours)) and "modification time" not in said
    for name in tree(env, f"{tmp_path}/ours"):
        if env.stat(src / name).length == LARGE:
            times = {
                env.stat(tmp_path / top / name).mtime_nsec for top in ("src", "ours", "theirs")
            }
            assert len(times) == 1


@both_sizes
@pytest.mark.parametrize("is_edited", [False, True])
@pytest.mark.parametrize("bits", [0o600, 0o755])
def test_a_local_mirror_follows_a_chmod(tmp_path, size, is_edited, bits):
    env, src, dst = Env(), tmp_path / "src", tmp_path / "dst"
    (src / "d").mkdir(parents=True)
    (src / "d/f").write_bytes(b"1" * size)
    for name, mode in {"": 0o755, "d": 0o755, "d/f": 0o644}.items():
        (src / name).chmod(mode)
    env.mirror_tree(src, dst)

    def modes():
        return [(dst / name).stat().st_mode & 0o777 for name in ("", "d", "d/f")]

    before = modes()
    for name, mode in {"": 0o700, "d": 0o700, "d/f": bits}.items():
        (src / name).chmod(mode)
    if is_edited:
        (src / "d/f").write_bytes(b"2" * size)
    env.mirror_tree(src, dst, dry_run=True)
    assert modes() == before
    assert env.mirror_tree(src, dst).copied == ["d/f"] * is_edited
    assert modes() == [before[0], 0o700, bits]
    assert (dst / "d/f").read_bytes() == (src / "d/f").read_bytes()
    assert env.mirror_tree(src, dst).copied == []


@pytest.fixture(params=["up", "down"])
def over_sftp(request, sftp_server, tmp_path):
    """Return an Env, the two ends of a mirror as it names them, and as real folders."""
    name = unique_name()
    ends = [(tmp_path, tmp_path), (f"sftp:///{name}", sftp_server[1] / name)]
    (src, source), (dst, copy) = ends if request.param == "up" else ends[::-1]
    (source / "d").mkdir(parents=True)
    (source / "d").chmod(0o755)
    return Env(storage_options={"sftp": sftp_server[0]}), src, dst, source, copy


@both_sizes
def test_a_mirror_over_sftp_follows_a_chmod(over_sftp, size):
    env, src, dst, source, copy = over_sftp
    (source / "d/f").write_bytes(b"1" * size)
    (source / "link").symlink_to("d/f")
    (source / "d/f").chmod(before := 0o644)
    env.mirror_tree(src, dst)
    (source / "d").chmod(0o700)
    for bits in 0o600, 0o755:
        (source / "d/f").chmod(bits)
        env.mirror_tree(src, dst, dry_run=True)
        assert (copy / "d/f").stat().st_mode & 0o777 == before
        # A server does not say whether a file has other names, so it gets a new copy.
        assert env.mirror_tree(src, dst).copied == ["d/f", "link"] * (dst != copy)
        modes = [(copy / name).stat().st_mode & 0o777 for name in ("d", "d/f", "link")]
        assert modes == [0o700, before := bits, bits & 0o700]
        assert env.mirror_tree(src, dst).copied == []


def test_a_chmod_does_not_reach_a_snapshot_made_of_hard_links(over_sftp):
    env, src, dst, source, copy = over_sftp
    (source / "d/f").touch(0o600)
    env.mirror_tree(src, dst)
    (copy / "snapshot").hardlink_to(copy / "d/f")
    (source / "d/f").chmod(0o644)
    assert env.mirror_tree(src, dst).copied == ["d/f"]
    assert [(copy / name).stat().st_mode & 0o777 for name in ("d/f", "snapshot")] == [0o644, 0o600]


@pytest.mark.parametrize("call", ["copy_tree", "mirror_tree"])
@pytest.mark.parametrize("is_local", [False, True])
def test_a_link_does_not_bring_a_file_out_of_a_private_folder(over_sftp, call, is_local):
    env, src, dst, source, copy = over_sftp
    (source / "top/beside").mkdir(parents=True)
    for name in "d/f", "top/beside/f":
        (source / name).write_bytes(b"1")
        (source / name).chmod(0o644)
    (source / "top/private").symlink_to("../d/f")
    (source / "top/public").symlink_to("beside/f")
    for name, mode in {"": 0o700, "d": 0o750, "top": 0o755, "top/beside": 0o755}.items():
        (source / name).chmod(mode)
    for _ in range(2):
        getattr(env, call)(f"{source if is_local else src}/top", copy if is_local else dst)
        modes = [(copy / name).stat().st_mode & 0o777 for name in ("private", "public")]
        assert modes == [0o640, 0o644]


@pytest.mark.parametrize("update", [False, True])
def test_a_copy_shuts_others_out_once_its_link_leads_to_a_private_folder(over_sftp, update):
    env, src, dst, source, copy = over_sftp
    (source / "link").symlink_to("d/f")
    for mode, text in (0o755, "open"), (0o700, "a secret"):
        (source / "d/f").write_text(text)
        (source / "d/f").chmod(0o644)
        (source / "d").chmod(mode)
        env.copy_tree(src, dst, update=update)
        assert (copy / "link").read_text() == text
        assert (copy / "link").stat().st_mode & 0o777 == 0o644 & mode
        for path in copy / "link", copy / "d/f":
            os.utime(path, (1, 1))


def test_a_new_time_does_not_reach_a_snapshot_made_of_hard_links(tmp_path):
    env, src, dst = Env(), tmp_path / "src", tmp_path / "dst"
    fill(env, str(src), {"f": b"1" * LARGE})
    os.utime(src / "f", (1.5, 1.5))
    env.mirror_tree(src, dst)
    (tmp_path / "snapshot").hardlink_to(dst / "f")
    os.utime(src / "f", (9.5, 9.5))
    assert env.mirror_tree(src, dst).copied == []
    assert (tmp_path / "snapshot").stat().st_mtime == 1.5


@pytest.mark.parametrize("bits", [0o600, 0o644])
def test_a_move_replaces_a_link_and_not_the_file_that_it_leads_to(over_sftp, bits):
    env, src, dst, source, copy = over_sftp
    copy.mkdir(exist_ok=True)
    for path, mode in {source / "d/new": bits, copy / "old": 0o644}.items():
        path.write_text(path.name)
        path.chmod(mode)
    (copy / "current").symlink_to("old")
    with use_env(env):
        assert main(["mv", f"{src}/d/new", f"{dst}/current"]) == 0
    assert [(copy / name).read_text() for name in ("current", "old")] == ["new", "old"]


def test_a_private_file_that_is_moved_over_an_open_one_stays_private(over_sftp):
    env, src, dst, source, copy = over_sftp
    copy.mkdir(exist_ok=True)
    for path, mode in {source / "d/key": 0o600, copy / "key": 0o644}.items():
        path.write_text(oct(mode))
        path.chmod(mode)
    with use_env(env):
        assert main(["mv", f"{src}/d/key", f"{dst}/key"]) == 0
    assert os.listdir(copy) == ["key"] and os.listdir(source / "d") == []
    assert ((copy / "key").read_text(), (copy / "key").stat().st_mode & 0o777) == ("0o600", 0o600)


@pytest.mark.parametrize("call", ["copy_tree", "mirror_tree"])
@pytest.mark.parametrize("is_wrapped", [False, True])
def test_a_new_copy_of_a_private_folder_is_private(over_sftp, call, is_wrapped):
    class Writing(ForwardingFileSystem):
        def open_write(self, *arguments, **options):
            return super().open_write(*arguments, **options)

    env, src, dst, source, copy = over_sftp
    for scheme in ["file", "sftp"] * is_wrapped:
        wrap(env, scheme, Writing)
    (source / "d/inner").mkdir(0o700)
    (source / "d/inner/f").write_bytes(b"1")
    (source / "d").chmod(0o750)
    getattr(env, call)(f"{src}/d", f"{dst}/d")
    assert [(copy / name).stat().st_mode & 0o027 for name in ("d", "d/inner")] == [0, 0]
    assert (copy / "d/inner").stat().st_mode & 0o777 == 0o700


def test_the_bits_of_unchanged_files_come_from_one_listing(over_sftp, monkeypatch):
    env, src, dst, source, copy = over_sftp
    for name in "abcdefgh":
        (source / "d" / name).write_bytes(b"1")
    (source / "d").chmod(0o700)
    env.mirror_tree(src, dst)
    assert (copy / "d").stat().st_mode & 0o777 == 0o700
    asked = []
    for name in "permissions", "mode", "chmod", "list_bits":

        def noting(*arguments, name=name, original=getattr(SftpFileSystem, name)):  # noqa: B008
            asked.append(name)
            return original(*arguments)

        monkeypatch.setattr(SftpFileSystem, name, noting)
    env.mirror_tree(src, dst)
    assert sorted(asked) == ["list_bits", "mode"]


@pytest.mark.parametrize("keeps_bits", [True, False])
def test_a_copy_whose_bits_cannot_be_set_is_replaced_if_that_helps(
    tmp_path, monkeypatch, keeps_bits
):
    def refuse(*arguments):
        raise PermissionError(errno.EPERM, "Operation not permitted")

    env, src, dst = Env(), tmp_path / "src", tmp_path / "dst"
    fill(env, str(src), {"f": b"1"})
    (src / "f").chmod(0o644)
    env.mirror_tree(src, dst)
    (src / "f").chmod(0o600)
    monkeypatch.setattr(os, "chmod", refuse)
    if not keeps_bits:
        monkeypatch.setattr(os, "fchmod", lambda fd, bits, fchmod=os.fchmod: fchmod(fd, 0o644))
    assert env.mirror_tree(src, dst).copied == ["f"] * keeps_bits
    assert (dst / "f").stat().st_mode & 0o777 == (0o600 if keeps_bits else 0o644)
    assert os.listdir(dst) == ["f"]


@pytest.mark.parametrize("call", ["mirror", "deleting mirror", "copy", "update"])
def test_a_dangling_link_replaces_no_file_over_sftp(over_sftp, call):
    env, src, dst, source, copy = over_sftp
    (source / "other").write_bytes(b"")
    (source / "link").symlink_to("gone")
    copy.mkdir(exist_ok=True)
    (copy / "link").write_bytes(b"1")
    with pytest.raises(errors.FailedPreconditionError, match="to nothing"):
        if "mirror" in call:
            env.mirror_tree(src, dst, delete=call != "mirror")
        else:
            env.copy_tree(src, dst, update=call == "update")
    assert (copy / "link").read_bytes() == b"1"


def test_new_content_goes_to_a_server_with_its_new_bits(sftp_server, tmp_path):
    options, served = sftp_server
    env, name = Env(storage_options={"sftp": options}), unique_name()
    for bits, text in (0o644, "open"), (0o600, "a secret"):
        (tmp_path / "f").write_text(text)
        (tmp_path / "f").chmod(bits)
        assert env.mirror_tree(tmp_path, f"sftp:///{name}").copied == ["f"]
        [copy] = (served / name).iterdir()
        assert (copy.read_text(), copy.stat().st_mode & 0o777) == (text, bits)
