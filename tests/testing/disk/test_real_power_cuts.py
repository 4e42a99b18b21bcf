"""Every state that the kernel leaves after a real power cut must be among the model's.

Set TFENV_POWER_CUTS to the number of workloads for a longer run.
"""

import ctypes
import os
import random
from pathlib import Path

import pytest

from tests.support.namespace import cut_power, in_private_namespace, make_image, mounted
from tests.testing.disk.helpers import contents, populate, random_step, write_synced
from tfenv import Env
from tfenv.testing import FakeEnv

pytestmark = pytest.mark.slow

WORKLOADS = int(os.environ.get("TFENV_POWER_CUTS", "11"))
# Seeds on which Btrfs tears a rename, or fills a new size with old bytes.
TELLING_SEEDS = [65, 125, 160, 268, 1201]
SEEDS = sorted({*range(WORKLOADS), *TELLING_SEEDS})
WRITE_AND_WAIT = 7


def work(env, top, seed, between_steps=lambda: None):
    chance = random.Random(f"workload/{seed}")
    steps = []
    for _ in range(chance.randint(2, 7)):
        steps.append(random_step(env, top, chance))
        between_steps()
    return steps


def stir(env, top, chance):
    """Do what a busy kernel does unasked: write some pages back, and commit its journal."""
    if chance.random() < 0.4:
        for path in sorted(p for p in Path(top).rglob("*") if p.is_file()):
            if length := chance.choice([0, 4096, 8192, 1 << 20]):
                with open(path) as file:
                    span = ctypes.c_int64(0), ctypes.c_int64(length)
                    ctypes.CDLL(None).sync_file_range(file.fileno(), *span, WRITE_AND_WAIT)
    if chance.random() < 0.3:
        write_synced(env, f"{top}-neighbour-{chance.random()}", b"noise")


def real_states(folder, kind, seeds):
    env, image, steps = Env(), make_image(folder / "disk.img", kind), {}
    with mounted(folder / "live", "-o", "loop", image) as live:
        for seed in seeds:
            top, chance = f"{live}/{seed}", random.Random(f"kernel/{seed}")
            populate(env, top)
            descriptor = os.open(live, os.O_RDONLY)
            assert ctypes.CDLL(None).syncfs(descriptor) == 0
            os.close(descriptor)
            steps[seed] = work(env, top, seed, lambda: stir(env, top, chance))  # noqa: B023
            cut_power(image, folder / f"cut-{seed}.img")
    states = {}
    for seed in seeds:
        options = "loop,nouuid" if kind == "xfs" else "loop"
        with mounted(folder / "after", "-o", options, folder / f"cut-{seed}.img") as after:
            states[seed] = steps[seed], contents(env, f"{after}/{seed}")
        os.unlink(folder / f"cut-{seed}.img")
    return states


def summary(tree):
    return {path: data and (len(data), sorted(set(data))) for path, data in tree.items()}


@pytest.mark.parametrize("kind", ["ext4", "xfs", "btrfs"])
def test_the_model_holds_every_real_state(kind, tmp_path):
    real = {}
    for first in range(0, len(SEEDS), 16):
        real |= in_private_namespace(real_states, tmp_path, kind, SEEDS[first : first + 16])
    unexplained, lossy = [], 0
    for seed, (steps, left) in real.items():
        env = FakeEnv()
        env.mount("/", type=kind)
        populate(env, "/w")
        with env.record() as run:
            assert work(env, "/w", seed) == steps
            run.mark("end")
        lossy += left != contents(env, "/w")
        at_the_end = (state for state in run.crash_states(limit=200_000) if state.marks)
        if not any(contents(state.env, "/w") == left for state in at_the_end):
            unexplained.append((seed, steps, summary(left)))
    assert not unexplained, "\n".join(map(str, unexplained))
    assert lossy, "no cut lost anything, so the power was not really cut"
