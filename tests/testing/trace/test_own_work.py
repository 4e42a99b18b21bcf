"""tfenv's own recipes lose nothing and hide no failure, whichever call fails, real or fake."""

import contextlib
import importlib.util
import io
import os
import tempfile

import pytest

from tests.support.namespace import ROOT
from tests.testing.disk.helpers import contents
from tfenv import Env
from tfenv.cli import main
from tfenv.testing import FakeEnv, each_fault

pytestmark = pytest.mark.slow

MOST = int(os.environ.get("TFENV_TRIALS", "25"))  # A trial on a real folder takes 60 ms.
SOURCE = {"a": b"new a", "d": None, "d/b": b"new b"}
OLD = {"a": b"old", "extra": b"old"}
PLACES = ["real", "/tmp/other", "/mounted", "s3://bucket/top", "sftp://host/top"]


def fill(env, top, tree):
    env.recursively_create_dir(top)
    for name, data in tree.items():
        path = f"{top}/{name}"
        env.create_dir(path) if data is None else env.write_file(path, data)


@pytest.fixture(params=PLACES)
def trials(request):
    """Return a function that yields each trial, with its Env, source and destination."""

    def real(work, prepare):
        folder, env = request.getfixturevalue("folder"), Env()
        prepare(env, f"{folder}/src", f"{folder}/dst")
        for trial in each_fault(folder, lambda p: work(Env(), f"{p}/src", f"{p}/dst"), limit=MOST):
            yield trial, env, f"{trial.path}/src", f"{trial.path}/dst"

    def fake(work, prepare):
        (env := FakeEnv()).mount("/mounted")
        prepare(env, *(paths := ("/tmp/src", f"{request.param}/dst")))
        for trial in env.each_fault(lambda env: work(env, *paths)):
            yield trial, trial.env, *paths

    return real if request.param == "real" else fake


def two_trees(env, src, dst):
    fill(env, src, SOURCE), fill(env, dst, OLD)


def check_is_old_or_new(trial, found):
    for name, data in found.items():
        call = "" if name.startswith(".tfenv-lock-") else "deletion"
        if (
            name.startswith(".tfenv-")
            and not data
            and f"{call} of 'dst/{name}' failed" in str(trial)
        ):
            continue  # An empty file stays if its own deletion fails, or a call on a lock does.
        assert data in (SOURCE.get(name, ...), OLD.get(name, ...)), (name, str(trial))
    assert "a" in found, str(trial)


def test_copy_tree(trials):
    for trial, env, src, dst in trials(lambda env, *paths: env.copy_tree(*paths), two_trees):
        check_is_old_or_new(trial, found := contents(env, dst))
        assert trial.error or found == OLD | SOURCE, str(trial)
        assert contents(env, src) == SOURCE and "extra" in found, str(trial)


def test_mirror_tree(trials):
    def mirror(env, src, dst):
        env.mirror_tree(src, dst, delete=True)

    for trial, env, src, dst in trials(mirror, two_trees):
        check_is_old_or_new(trial, found := contents(env, dst))
        assert trial.error or found == SOURCE, str(trial)
        assert "extra" in found or found == SOURCE, str(trial)
        mirror(env, src, dst)
        assert contents(env, dst) == contents(env, src) == SOURCE, str(trial)


def move(src, dst):
    with contextlib.redirect_stderr(io.StringIO()) as said:
        if main(["mv", src, dst]):
            raise OSError(said.getvalue())


def check_nothing_is_lost(trial, left, arrived):
    for name, data in SOURCE.items():
        assert data in (left.get(name, ...), arrived.get(name, ...)), (name, str(trial))
    assert trial.error or (not left and arrived == SOURCE), str(trial)


def test_mv(trials):
    def prepare(env, src, dst):
        fill(env, src, SOURCE), fill(env, dst.removesuffix("/dst"), {})

    for trial, env, src, dst in trials(lambda env, *paths: move(*paths), prepare):
        check_nothing_is_lost(trial, contents(env, src), contents(env, dst))


def test_mv_to_another_real_disk(folder, request):
    fill(env := Env(), f"{folder}/src", SOURCE)
    request.addfinalizer((memory := tempfile.TemporaryDirectory(dir="/dev/shm")).cleanup)

    def dst(path):
        if path.stat().st_dev == os.stat(memory.name).st_dev:
            return f"{folder.parent}/moved-{path.parent.name}"
        return f"{memory.name}/moved-{path.parent.name}"

    for trial in each_fault(folder, lambda path: move(f"{path}/src", dst(path)), limit=MOST):
        left = contents(env, f"{trial.path}/src")
        check_nothing_is_lost(trial, left, contents(env, dst(trial.path)))


@pytest.mark.parametrize("mode", ["w", "r+"])
def test_local_path(trials, mode):
    def edit(env, src, dst):
        with env.local_path(f"{dst}/a", mode) as local, open(local, "wb") as file:
            file.write(SOURCE["a"])

    for trial, env, _, dst in trials(edit, two_trees):
        check_is_old_or_new(trial, found := contents(env, dst))
        assert trial.error or found["a"] == SOURCE["a"], str(trial)


def test_the_checkpoint_example(trials):
    pytest.importorskip("safetensors")
    spec = importlib.util.spec_from_file_location("checkpoints", ROOT / "examples/checkpoints.py")
    spec.loader.exec_module(example := importlib.util.module_from_spec(spec))

    def prepare(env, src, dst):
        fill(env, dst, {})
        for step in 1, 2, 3:
            example.small(env, dst).save(step, example.weights(step))

    def save(env, src, dst):
        example.small(env, dst).save(4, example.weights(4))

    for trial, env, _, dst in trials(save, prepare):
        steps = (checkpoints := example.small(env, dst)).steps()
        assert steps[-1] in ([3, 4] if trial.error else [4]) and {2, 3} <= {*steps}, str(trial)
        for step in steps:
            assert checkpoints.load(step).keys() == example.weights(step).keys(), str(trial)
        checkpoints.save(5, example.weights(5))
        example.check_resume(checkpoints, 5)
