"""`Env.copy_tree`."""

import asyncio
import errno
import itertools
import json
import os
import random
import re
import signal
import stat
import subprocess
import sys
import threading
import tracemalloc

import fsspec
import pytest
from fsspec.implementations.dirfs import DirFileSystem

from tests.support import places
from tests.support.places import EVERYWHERE, new_place, on, tree
from tests.support.proxy import Proxy
from tests.support.servers import s3_client, s3_options, unique_name
from tests.support.wrappers import HandWritten, watching, wrap
from tfenv import Env, errors
from tfenv.testing import FakeEnv, explore

FILES = {"a": b"1", "empty": b"", "d/é [x]*.txt": b"22", "d/e/f": bytes(300_000), "d-e": b"3"}


def fill(env, root, files=FILES):
    return places.fill(env, root, files)


def directories(env, root):
    return sorted(top[len(root) :] for top, _, _ in env.walk(root))


@on(*EVERYWHERE, "seaweed")
def test_there_within_and_back_again(place, tmp_path):
    env, root = place
    home = "/tmp" if isinstance(env, FakeEnv) else str(tmp_path)
    env.recursively_create_dir(f"{fill(env, f'{home}/src')}/d/hollow/inside")
    route = [f"{home}/src", f"{root}/new/one", f"{root}/two/", f"{home}/back"]
    for src, dst in itertools.pairwise(route):
        seen = []
        env.copy_tree(src, dst, progress=lambda *counts, seen=seen: seen.append(counts))
        assert tree(env, dst.rstrip("/")) == FILES
        assert directories(env, dst.rstrip("/")) == directories(env, route[0])
        assert (seen[0], seen[-1], seen) == ((0, 300_004), (300_004, 300_004), sorted(seen))


def test_from_a_web_server(http_server, tmp_path):
    env, name = Env(), unique_name()
    fill(env, f"{http_server[1]}/{name}")
    env.copy_tree(f"{http_server[0]}/{name}/", tmp_path)
    assert tree(env, str(tmp_path)) == FILES


@on("local", "fake", "fake-s3", "s3", "sftp")
def test_bad_tops_change_nothing_and_an_empty_one_is_made(place):
    env, root = place
    fill(env, f"{root}/src")
    for src, dst, error in [
        ("missing", "dst", errors.NotFoundError),
        ("src/a", "dst", NotADirectoryError),
        ("src/d", "src/a", NotADirectoryError),
        ("src/d", "src/a/below", NotADirectoryError),
        ("src", "src", errors.InvalidArgumentError),
        ("src", "src/d/new", errors.InvalidArgumentError),
    ]:
        with pytest.raises(error):
            env.copy_tree(f"{root}/{src}", f"{root}/{dst}")
    assert (env.get_children(root), tree(env, f"{root}/src")) == (["src"], FILES)
    env.create_dir(f"{root}/nothing")
    env.copy_tree(f"{root}/nothing", f"{root}/made")
    assert env.get_children(f"{root}/made") == []


@pytest.mark.slow
@on("local", "fake", "fake-s3", "s3")
@pytest.mark.parametrize("wrapper", [lambda fs: fs, HandWritten, watching])
def test_it_merges_goes_on_after_failures_and_raises_the_first(place, wrapper):
    env, root = place
    wrap(env, "s3" if "://" in root else "file", wrapper)
    fill(env, f"{root}/src")
    before = {"a/kept": b"k", "d": b"a file", "d-e": b"old", "other": b"o"}
    fill(env, f"{root}/dst", before)
    with pytest.raises(IsADirectoryError, match="In all, 3 could not be copied") as caught:
        env.copy_tree(f"{root}/src", f"{root}/dst")
    assert caught.value.filename == f"{root}/dst/a"
    assert tree(env, f"{root}/dst") == before | {"d-e": b"3", "empty": b""}


@pytest.mark.parametrize("dst", ["/tmp/out/dst", "gs://b/out/dst"])
def test_no_key_leads_outside_or_takes_anothers_place(fake_env, dst):
    keys = ["../../x", "d/../../../y", "..", "/abs", "a//b", "a/./b", "c", "./c", "f", "f/g"]
    for key in keys:
        fake_env.put_object(f"s3://b/t/{key}", key.encode())
    with pytest.raises(errors.InvalidArgumentError, match="In all, 6"):
        fake_env.copy_tree("s3://b/t", dst)
    expected = {"abs": b"/abs", "a/b": b"a/./b", "c": b"c", "f": b"f"}
    assert tree(fake_env, dst.removesuffix("/out/dst")) == {
        f"out/dst/{name}": data for name, data in expected.items()
    }


@pytest.mark.slow
def test_a_real_key_with_dots_is_refused(moto_endpoint, tmp_path):
    top = unique_name()
    for key in ("../../x", "fine"):
        s3_client(moto_endpoint).put_object(Bucket="bucket", Key=f"{top}/{key}", Body=b"data")
    env = Env(storage_options={"s3": s3_options(moto_endpoint)})
    with pytest.raises(errors.InvalidArgumentError, match=r"'\.\.' segment"):
        env.copy_tree(f"s3://bucket/{top}", tmp_path / "a/b")
    assert tree(env, str(tmp_path)) == {"a/b/fine": b"data"}


@pytest.mark.parametrize("through", ["local", "sftp", "fsspec"])
def test_no_link_in_the_destination_is_written_through(request, tmp_path, through):
    env, folder, dst = Env(), tmp_path, str(tmp_path)
    if through == "sftp":
        env, dst = new_place(request, "sftp")
        folder = request.getfixturevalue("sftp_server")[1] / dst.rpartition("/")[2]
    elif through == "fsspec":
        env.register_file_system("data", DirFileSystem(dst, fsspec.filesystem("file")))
        dst = "data:/"
    fill(env, f"{tmp_path}/src")
    fill(env, f"{folder}/outside", {"file": b"kept"})
    (folder / "dst").mkdir()
    for name, target in {"a": "file", "d": "", "empty": "new"}.items():
        (folder / "dst" / name).symlink_to(f"../outside/{target}")
    with pytest.raises(errors.FailedPreconditionError, match="link"):
        env.copy_tree(tmp_path / "src", f"{dst}/dst")
    assert tree(env, f"{folder}/outside") == {"file": b"kept"}
    assert (folder / "dst/d-e").read_bytes() == b"3"


@pytest.mark.parametrize("dst_exists", [False, True])
def test_links_pipes_and_bits_in_a_local_source(tmp_path, dst_exists):
    env, src, dst = Env(), tmp_path / "src", tmp_path / "dst"
    fill(env, str(src), {"run.sh": b"#!"})
    (src / "run.sh").chmod(0o4750)
    for name, target in {
        "to-file": "run.sh",
        "to-dir": "..",
        "broken": "no",
        "loop": "loop",
    }.items():
        (src / name).symlink_to(target)
    os.mkfifo(src / "pipe")
    if dst_exists:
        dst.mkdir()
    with pytest.raises(errors.FailedPreconditionError, match=r"Not a regular file.*pipe"):
        env.copy_tree(src, dst, progress=lambda *counts: None)
    links = {each.name: os.readlink(each) for each in dst.iterdir() if each.is_symlink()}
    assert links == {"to-dir": "..", "broken": "no", "loop": "loop"}
    assert set(os.listdir(dst)) - links.keys() == {"run.sh", "to-file"}
    assert stat.S_IMODE((dst / "run.sh").stat().st_mode) == 0o750


def test_a_link_that_puts_the_destination_inside_the_source_is_no_endless_copy(tmp_path):
    env = Env()
    fill(env, f"{tmp_path}/src", {"z/f": b"1"})
    (tmp_path / "link").symlink_to("src/z")
    with pytest.raises(errors.InvalidArgumentError, match="into itself"):
        env.copy_tree(tmp_path / "src", tmp_path / "link/copy")
    assert tree(env, f"{tmp_path}/src") == {"z/f": b"1"}


@pytest.mark.slow
def test_one_request_for_each_file_and_several_at_once(moto_endpoint, tmp_path):
    files = {f"{number % 4}/{number}": b"data" for number in range(40)}
    with Proxy(moto_endpoint) as proxy:
        env = Env(storage_options={"s3": s3_options(proxy.endpoint)})
        src, url = fill(env, f"{tmp_path}/src", files), f"s3://bucket/{unique_name()}"
        proxy.delay = 0.05

        def methods(*arguments, **options):
            proxy.requests.clear()
            env.copy_tree(*arguments, **options)
            return sorted(request.split()[0] for request in proxy.requests)

        first = methods(src, url)
        assert first.count("PUT") == 40 and len(first) <= 45 and proxy.most_at_once > 8
        assert methods(src, url) == ["GET"] + ["PUT"] * 40
        for name in files:
            os.utime(f"{src}/{name}", (1, 1))
        assert methods(src, url, update=True) == ["GET"]
        assert methods(url, f"{tmp_path}/back") == ["GET"] * 41


def test_a_destination_that_cannot_be_listed_is_checked_file_by_file(fake_env):
    fill(fake_env, "/tmp/src", {"a": b"1", "b": b"2"})
    fill(fake_env, "s3://b/dst", {"a/x": b""})
    fake_env.faults.add("list", "s3://*", error=errno.EACCES, times=1)
    with pytest.raises(IsADirectoryError):
        fake_env.copy_tree("/tmp/src", "s3://b/dst")
    assert tree(fake_env, "s3://b/dst") == {"a/x": b"", "b": b"2"}


def test_a_lost_server_is_not_waited_for_once_for_each_file(fake_env):
    fill(fake_env, "/tmp/src", {str(number): b"" for number in range(100)})
    fault = fake_env.faults.add("close", "s3://*", error=errno.ETIMEDOUT)
    with pytest.raises(TimeoutError, match="rest was not tried"):
        fake_env.copy_tree("/tmp/src", "s3://b/dst")
    assert fault.hits == 16


@on("local", "fake", "s3")
@pytest.mark.parametrize("error", [KeyboardInterrupt, BrokenPipeError])
def test_an_exception_from_progress_stops_it_and_leaves_no_thread(place, error):
    env, root = place
    files = {str(number): bytes(300_000 * (number % 2) + 1) for number in range(100)}
    home = "memory://" + unique_name() if "://" in root else f"{root}/src"
    callers = set()

    def progress(done, total):
        callers.add(threading.current_thread())
        if done:
            raise error

    with pytest.raises(error) as caught:
        env.copy_tree(fill(env, home, files), f"{root}/dst", progress=progress)
    assert type(caught.value) is error and callers == {threading.current_thread()}
    assert not [each for each in threading.enumerate() if each.name.startswith("tfenv-io")]
    copied = tree(env, root if "://" in root else f"{root}/dst")
    assert len(copied) < 100
    assert all(files[name.removeprefix("dst/")] == data for name, data in copied.items())


def test_cancelling_the_awaited_form_frees_a_silent_server(moto_endpoint, tmp_path):
    async def run(env, proxy):
        task = asyncio.create_task(env.aio.copy_tree(tmp_path, f"s3://bucket/{unique_name()}"))
        while proxy.fired < len(FILES):
            await asyncio.sleep(0.01)
        task.cancel()
        await asyncio.wait([task])
        while any(each.name.startswith("tfenv-io") for each in threading.enumerate()):
            await asyncio.sleep(0.01)

    with Proxy(moto_endpoint) as proxy:
        env = Env(storage_options={"s3": s3_options(proxy.endpoint, deadline=3000)})
        fill(env, str(tmp_path))
        proxy.on("^PUT", "stay silent", times=100)
        asyncio.run(asyncio.wait_for(run(env, proxy), 60))


KILLED = """
import json, os, sys, tfenv
env = tfenv.Env(storage_options={"s3": json.loads(sys.argv[3])})
kill = lambda done, total: done > total / 2 and os.kill(os.getpid(), 9)
env.copy_tree(*sys.argv[1:3], progress=kill)
"""


@pytest.mark.slow
@on("local", "s3")
def test_a_kill_leaves_no_partial_file_and_update_finishes(place, tmp_path, moto_endpoint):
    (env, root), rng = place, random.Random(0)
    sizes = [rng.choice([10, 400_000]) for _ in range(60)] + [40 << 20]
    files = {f"{number % 3}/{number}": rng.randbytes(size) for number, size in enumerate(sizes)}
    src, dst = fill(env, f"{tmp_path}/src", files), f"{root}/dst"
    command = [sys.executable, "-c", KILLED, src, dst, json.dumps(s3_options(moto_endpoint))]
    assert subprocess.run(command).returncode == -signal.SIGKILL

    def finals():
        return {name: data for name, data in tree(env, dst).items() if ".tfenv-" not in name}

    left = finals()
    assert 0 < len(left) < len(files) and left.items() <= files.items()
    env.copy_tree(src, dst, update=True)
    assert finals() == files


@pytest.mark.slow
def test_memory_does_not_grow_with_the_number_of_files(tmp_path):
    def peak(folders):
        src = tmp_path / f"src{folders}"
        fill(Env(), str(src), {f"{n // 100}/{n}": b"" for n in range(folders * 100)})
        tracemalloc.start()
        try:
            Env().copy_tree(src, tmp_path / f"dst{folders}", progress=lambda *counts: None)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(60) < 1.5 * peak(12)


@pytest.mark.slow
def test_every_schedule_of_its_threads_gives_the_same_tree():
    def body(env):
        env.faults.add("write", "s3://b/dst/d-e")
        with pytest.raises(OSError, match="d-e"):
            env.copy_tree(fill(env, "/tmp/src"), "s3://b/dst", progress=lambda *counts: None)
        assert tree(env, "s3://b/dst").keys() == FILES.keys() - {"d-e"}

    explore(body, runs=15)


def small_files(folder, count):
    folder.mkdir()
    for number in range(count):
        (folder / str(number)).write_text(f"file {number}")
    return str(folder)


@pytest.mark.parametrize("method", ["PUT", "GET"])
def test_small_files_need_a_thread_only_to_be_repeated(moto_endpoint, tmp_path, method):
    src, dst = small_files(tmp_path / "src", 12), f"s3://bucket/{unique_name()}"
    reports, threads = [], set()

    def progress(done, total):
        reports.append((done, total))
        threads.update(each for each in threading.enumerate() if "tfenv-io" in each.name)

    with Proxy(moto_endpoint) as proxy:
        env = Env(storage_options={"s3": s3_options(proxy.endpoint, deadline=3000)})
        expected = {name: data for name, data in tree(env, src).items() if name != "7"}
        if method == "GET":
            env.copy_tree(src, dst)
            src, dst = dst, str(tmp_path / "dst")
        proxy.on(f"{method} .*/3$", 503)
        proxy.on(f"{method} .*/7$", 403)
        with pytest.raises(errors.PermissionDeniedError, match="/7"):
            env.copy_tree(src, dst, progress=progress)
        assert sum(bool(re.fullmatch(rf"{method} [^?]*/\d+", r)) for r in proxy.requests) == 13
        assert tree(env, dst) == expected
    assert 1 <= len(threads) <= 2
    assert reports[-1] == (68, 74)


@pytest.mark.slow
def test_a_small_file_that_meets_a_silent_server_is_repeated(moto_endpoint, tmp_path):
    src, top = small_files(tmp_path / "src", 3), f"s3://bucket/{unique_name()}"
    with Proxy(moto_endpoint) as proxy:
        env = Env(storage_options={"s3": s3_options(proxy.endpoint, deadline=6)})
        proxy.on("PUT .*/1$", "stay silent")
        proxy.on("GET .*/2$", "stay silent")
        env.copy_tree(src, top)
        env.copy_tree(top, tmp_path / "back")
        assert tree(env, f"{tmp_path}/back") == tree(env, src) and proxy.fired == 2
