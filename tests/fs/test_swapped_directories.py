"""A directory that becomes a link while its tree is being deleted must not lead out of the tree."""

import contextlib
import os
import resource

import pytest

from tests.support.wrappers import PRIMITIVES, HandWritten, passing_on, watching, wrap
from tfenv import Env, errors, gfile, use_env
from tfenv.cli import main
from tfenv.fs import FileSystem, RetryingFileSystem
from tfenv.fs._local import LocalFileSystem

FILES = ["a/f", "a/b/f", "a/b/c/f"]
ROUTES = {
    "env": lambda env, top: env.delete_recursively(top),
    "gfile": lambda env, top: gfile.rmtree(top),
    "command": lambda env, top: main(["rm", "-r", top]),
    "view": lambda env, top: env.as_fsspec().rm(top, recursive=True),
    "view to a depth": lambda env, top: env.as_fsspec().rm(top, recursive=True, maxdepth=9),
}


@pytest.fixture
def swap(tmp_path, monkeypatch):
    """Make two like trees. `swap` has one directory replaced just before a call about a path."""
    for top in "tree", "outside":
        (tmp_path / top / "a/b/c/empty").mkdir(parents=True)
        for name in FILES:
            (tmp_path / top / name).touch()
    before, swapped = sorted((tmp_path / "outside").rglob("*")), []

    def swap(directory, method, path):
        def swapping(fs, given, *more, original=getattr(LocalFileSystem, method)):  # noqa: B008
            if given == str(tmp_path / "tree" / path) and not swapped:
                swapped.append(directory)
                (tmp_path / "tree" / directory).rename(tmp_path / "aside")
                (tmp_path / "tree" / directory).symlink_to(tmp_path / "outside" / directory)
            return original(fs, given, *more)

        monkeypatch.setattr(LocalFileSystem, method, swapping)

    yield swap
    assert swapped and sorted((tmp_path / "outside").rglob("*")) == before


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("directory", ["", "a", "a/b"])
@pytest.mark.parametrize(
    "moment", [("list_dir", "a/b"), ("delete_file", "a/b/f"), ("delete_dir", "a/b/c/empty")]
)
def test_nothing_outside_is_deleted(tmp_path, swap, route, directory, moment):
    if route == "view to a depth" and moment[0] == "list_dir":
        moment = "delete_file", "a/b/c/f"  # It lists everything before it deletes anything.
    swap(directory, *moment)
    with use_env(Env()) as env, contextlib.suppress(errors.OpError):
        ROUTES[route](env, str(tmp_path / "tree"))


def test_the_top_is_not_followed_once_it_has_been_checked(tmp_path, swap):
    swap("", "list_dir", "")
    with contextlib.suppress(errors.OpError):
        Env().delete_recursively(tmp_path / "tree")


@pytest.mark.parametrize("wrapper", [watching, HandWritten, RetryingFileSystem])
def test_beneath_a_wrapper(tmp_path, swap, wrapper):
    wrap(env := Env(), "file", wrapper)
    swap("a/b", "list_dir", "a/b")
    with pytest.raises(NotADirectoryError, match="tree/a/b") as raised:
        env.delete_recursively(tmp_path / "tree")
    assert raised.value.undeleted_dirs == 2


def test_beneath_a_wrapper_that_changes_paths(tmp_path, swap):
    def moved(name):
        return lambda fs, path: passing_on(name)(fs, f"{tmp_path}/{path.removeprefix('in://')}")

    fs = type("Rooted", (FileSystem,), {name: moved(name) for name in PRIMITIVES})()
    fs.fs = (env := Env()).get_file_system("file")
    env.register_file_system("in", fs)
    swap("a", "delete_file", "a/f")
    with pytest.raises(errors.OpError):
        env.delete_recursively("in://tree")


@pytest.mark.parametrize("moment", [("delete_file", "a/b/f"), ("delete_dir", "a/b/c/empty")])
def test_a_mirror_that_deletes(tmp_path, swap, moment):
    (tmp_path / "src").mkdir()
    (tmp_path / "src/kept").touch()
    swap("a", *moment)
    with contextlib.suppress(errors.OpError):
        Env().mirror_tree(tmp_path / "src", tmp_path / "tree", delete=True)


@pytest.mark.parametrize("directory", ["", "a", "a/b"])
@pytest.mark.parametrize(
    "moment", [("try_delete_version", "a/b/f"), ("delete_dir", "a/b/c/empty")], ids=["file", "dir"]
)
def test_a_move_spares_a_snapshot_made_of_hard_links(tmp_path, swap, directory, moment):
    for name in FILES:
        (tmp_path / "tree" / name).unlink()
        (tmp_path / "tree" / name).hardlink_to(tmp_path / "outside" / name)
    swap(directory, *moment)
    with use_env(Env()) as env:
        status = main(["mv", str(tmp_path / "tree"), moved := f"memory://{tmp_path}/moved"])
    assert status == 1 or not list((tmp_path / "aside").rglob("f"))
    assert all(env.file_exists(f"{moved}/{name}") for name in FILES)


def test_depth_takes_few_descriptors_and_may_pass_the_longest_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for _ in range(100):
        os.mkdir("z")
        os.mkdir(name := "d" * 100)
        os.chdir(name)
    os.chdir(tmp_path)
    env, limits = Env(), resource.getrlimit(resource.RLIMIT_NOFILE)
    opened = os.listdir("/dev/fd")
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(map(int, opened)) + 24, limits[1]))
    try:
        env.delete_recursively(name)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert os.listdir() == ["z"] and len(os.listdir("/dev/fd")) <= len(opened)
