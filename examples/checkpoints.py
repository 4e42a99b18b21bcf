"""Checkpoints as training jobs save them: safetensors shards with a manifest. And their tests.

It needs numpy and safetensors. Run it with `python examples/checkpoints.py [FOLDER_OR_URL]`, and
test it with `pytest examples/checkpoints.py`.
"""

import errno
import json
import posixpath
import re
import sys
import tempfile

import numpy as np
import pytest
import safetensors.numpy

from tfenv import Env
from tfenv.errors import AlreadyExistsError, NotFoundError, OpError, ResourceExhaustedError

KEEP = 3
MANIFEST = "model.safetensors.index.json"
STEP_NAME = re.compile(r"step-([0-9]+)")

Tensors = dict[str, np.ndarray]


class Checkpoints:
    """Numbered checkpoints in a folder or a bucket, whose parent must exist. One writer at a time.

    A store cannot rename a directory in one step. So a checkpoint counts only while it has its
    manifest, which is the last file to be written and the first to be deleted.
    """

    def __init__(self, env: Env, folder: str, shard_bytes: int = 1 << 30) -> None:
        self.env = env
        self.folder = folder.rstrip("/")
        self.shard_bytes = shard_bytes

    def save(self, step: int, tensors: Tensors) -> None:
        """Once this returns, `resume` finds this step or a later one, even after a power cut."""
        env, directory, whole = self.env, self._directory(step), self.steps()
        if step in whole:
            raise AlreadyExistsError("This step is saved already", filename=directory)
        for unfinished in set(self._numbers()) - set(whole):
            self._delete(unfinished)
        env.recursively_create_dir(directory)
        for parent in (self.folder, posixpath.dirname(self.folder) or "."):
            env.sync_dir(parent)  # Otherwise the new directories may vanish.
        shards, weight_map = self._split(tensors), {}
        for number, shard in enumerate(shards, 1):
            name = f"model-{number:05}-of-{len(shards):05}.safetensors"
            with env.local_path(f"{directory}/{name}", "w") as local:
                safetensors.numpy.save_file(shard, local)
            weight_map |= dict.fromkeys(shard, name)
        with env.open(f"{directory}/{MANIFEST}", "w", atomic=True) as file:
            json.dump({"weight_map": weight_map}, file)
        for old in self.steps()[:-KEEP]:  # The new one is safe now, so the oldest may go.
            self._delete(old)

    def resume(self) -> tuple[int, Tensors]:
        """Return the latest step and its tensors, or 0 and none."""
        steps = self.steps()
        return (steps[-1], self.load(steps[-1])) if steps else (0, {})

    def load(self, step: int) -> Tensors:
        directory, tensors = self._directory(step), {}
        weight_map = json.loads(self.env.read_file(f"{directory}/{MANIFEST}"))["weight_map"]
        for name in sorted(set(weight_map.values())):
            with self.env.local_path(f"{directory}/{name}") as local:
                tensors |= safetensors.numpy.load_file(local)
        return tensors

    def steps(self) -> list[int]:
        exists = self.env.file_exists
        return [step for step in self._numbers() if exists(f"{self._directory(step)}/{MANIFEST}")]

    def _numbers(self) -> list[int]:
        try:
            names = self.env.get_children(self.folder)
        except NotFoundError:
            return []
        return sorted(int(found[1]) for name in names if (found := STEP_NAME.fullmatch(name)))

    def _delete(self, step: int) -> None:
        env, directory = self.env, self._directory(step)
        env.delete_file(f"{directory}/{MANIFEST}", missing_ok=True)
        if env.is_directory(directory):  # On a store, a directory goes with its last file.
            env.sync_dir(directory)  # Otherwise the manifest may come back without its shards.
            env.delete_recursively(directory)

    def _split(self, tensors: Tensors) -> list[Tensors]:
        shards: list[Tensors] = []
        room = -1
        for name, tensor in tensors.items():
            if tensor.nbytes > room:
                shards.append({})
                room = self.shard_bytes
            shards[-1][name] = tensor
            room -= tensor.nbytes
        return shards

    def _directory(self, step: int) -> str:
        return f"{self.folder}/step-{step}"


def weights(step):
    return {name: np.full(25, step, "float32") for name in ("embed", "head", "norm") if step}


def small(env, folder):
    """Return checkpoints that put each `weights` in two shards."""
    return Checkpoints(env, folder, shard_bytes=200)


def check_resume(checkpoints, step):
    np.testing.assert_equal(checkpoints.resume(), (step, weights(step)))


@pytest.mark.parametrize("folder", ["/tmp/run", "s3://models/run"])
def test_keeps_three_and_resumes_from_the_last(fake_env, folder):
    checkpoints = small(fake_env, folder)
    check_resume(checkpoints, 0)
    for step in range(1, 12):
        checkpoints.save(step, weights(step))
    assert fake_env.get_children(folder) == ["step-10", "step-11", "step-9"]
    assert len(fake_env.get_children(f"{folder}/step-11")) == 3
    fake_env.copy_tree(f"{folder}/step-9", f"{folder}/step-11.bak")
    check_resume(checkpoints, 11)


def test_a_full_disk_spoils_nothing(fake_env):
    fake_env.mount("/scratch", capacity=2400)
    checkpoints = small(fake_env, "/scratch/run")
    for step in (1, 2, 3):
        checkpoints.save(step, weights(step))
    with pytest.raises(ResourceExhaustedError):
        checkpoints.save(4, weights(4))
    check_resume(checkpoints, 3)

    fake_env.delete_recursively("/scratch/run/step-1")
    checkpoints.save(4, weights(4))
    check_resume(checkpoints, 4)


@pytest.mark.parametrize("op", ["open", "write", "sync", "close", "rename"])
def test_a_failed_save_keeps_the_last_one(fake_env, op):
    checkpoints = small(fake_env, "/tmp/run")
    checkpoints.save(1, weights(1))
    fake_env.faults.add(op, "*/step-2/model-00002*", error=errno.EIO, when="partway")
    with pytest.raises(OpError):
        checkpoints.save(2, weights(2))
    check_resume(small(fake_env.crash(), "/tmp/run"), 1)


@pytest.mark.parametrize("folder", ["/tmp/run", "s3://models/run"])
def test_no_power_cut_loses_a_saved_step(fake_env, folder):
    with fake_env.record() as run:
        for step in range(1, KEEP + 2):
            small(fake_env, folder).save(step, weights(step))
            run.mark(step)
    for state in run.crash_states():
        restarted = small(state.env, folder)
        steps = restarted.steps()
        last = max(steps, default=0)
        assert last >= max(state.marks, default=0), str(state)
        for step in steps:  # Whichever checkpoint is listed must be whole.
            assert len(state.env.get_matching_paths(f"{folder}/step-{step}/model*")) == 3, str(
                state
            )
            np.testing.assert_equal(restarted.load(step), weights(step), str(state))
        restarted.save(last + 1, weights(last + 1))
        assert len(state.env.get_children(folder)) <= KEEP, str(state)
    assert run.exhaustive


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as parent:
        checkpoints = small(Env.default(), sys.argv[1] if sys.argv[1:] else f"{parent}/run")
        for step in range(start := checkpoints.resume()[0] + 1, start + 5):
            checkpoints.save(step, weights(step))
        step, tensors = checkpoints.resume()
        print("kept", checkpoints.steps(), "and resumed", sorted(tensors), "from step", step)
