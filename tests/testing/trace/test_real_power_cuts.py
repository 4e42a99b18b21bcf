"""What the kernel leaves of a recorded program after a real power cut is among its states.

TFENV_POWER_CUTS sets the number of workloads, and TFENV_FIRST_SEED the seed that they start from.
"""

import ctypes
import os
import random
import stat
import warnings
from pathlib import Path

import pytest

from tests.support.namespace import cut_power, in_private_namespace, make_image, mounted
from tests.support.tracing import checked, libc, sync
from tests.testing.trace.workloads import change_once, populate
from tfenv.testing import record
from tfenv.testing._crash.snapshots import DirectorySnapshot

pytestmark = pytest.mark.slow

FIRST = int(os.environ.get("TFENV_FIRST_SEED", "0"))
# On these, a size lags behind the bytes, a truncation is torn, or Btrfs tears an exchange.
TELLING_SEEDS = [93, 114, 145, 170, 290, 475, 509, 10126]
SEEDS = [*TELLING_SEEDS, *range(FIRST, FIRST + int(os.environ.get("TFENV_POWER_CUTS", "9")))]
WRITE_AND_WAIT = 7


def stir(top, chance):
    """Do what a busy kernel does unasked: write some pages back, and commit its journal."""
    if chance.random() < 0.4:
        for path in sorted(p for p in top.rglob("*") if p.is_file()):
            if length := chance.choice([0, 4096, 8192, 1 << 20]):
                with open(path) as file:
                    span = ctypes.c_int64(0), ctypes.c_int64(length)
                    libc.sync_file_range(file.fileno(), *span, WRITE_AND_WAIT)
    if chance.random() < 0.3:
        (neighbour := Path(f"{top}-neighbour-{chance.random()}")).write_bytes(b"noise")
        sync(neighbour)


def on_disk(path):
    mode = path.lstat().st_mode
    if stat.S_ISDIR(mode):
        return stat.S_IMODE(mode), {each.name: on_disk(each) for each in path.iterdir()}
    return stat.S_IMODE(mode), os.readlink(bytes(path)) if path.is_symlink() else path.read_bytes()


def in_snapshot(found):
    """Building each state on disk would take ten times as long."""
    if isinstance(found, DirectorySnapshot):
        return found.permissions, {name: in_snapshot(each) for name, each in found.entries.items()}
    return found.permissions, bytes(found.data)


def try_seeds(place, kind, seeds):
    """Return the seeds whose real state is not among the model's, and how many lost something."""
    warnings.simplefilter("ignore")
    # ext4 would give so small a disk 1,024-byte blocks, and the model tears at pages.
    image, runs = make_image(place / "disk.img", kind, *["-b", "4096"] * (kind == "ext4")), []
    with mounted(place / "live", "-o", "loop", image) as live:
        for seed in seeds:
            populate(top := live / str(seed))
            with open(top / "a") as file:
                checked(libc.syncfs(file.fileno()))
            chance, steps = random.Random(f"calls/{seed}"), []
            with record(top) as run:
                for _ in range(chance.randint(2, 6)):
                    steps.append(change_once(top, chance))
                    stir(top, chance)
                run.mark("end")
            cut_power(image, place / f"cut-{seed}.img")
            runs.append((seed, steps, run, on_disk(top)))
    options, unexplained, lossy = "loop,nouuid" if kind == "xfs" else "loop", [], 0
    for seed, steps, run, whole in runs:
        with mounted(place / "after", "-o", options, place / f"cut-{seed}.img") as after:
            left = on_disk(after / str(seed))
        os.unlink(place / f"cut-{seed}.img")
        lossy += left != whole
        at_the_end = (state for state in run.crash_states(limit=200_000) if state.marks)
        if not any(in_snapshot(state._top) == left for state in at_the_end):
            unexplained.append((seed, steps))
    return unexplained, lossy


@pytest.mark.parametrize("kind", ["ext4", "xfs", "btrfs"])
def test_the_model_holds_every_real_state(kind, folder):
    batches = [SEEDS[first : first + 16] for first in range(0, len(SEEDS), 16)]
    results = [in_private_namespace(try_seeds, folder, kind, batch) for batch in batches]
    lossy = sum(count for _, count in results)
    print(f"{kind}: {lossy} of {len(SEEDS)} cuts lost something")
    unexplained = [each for found, _ in results for each in found]
    assert not unexplained, "\n".join(map(str, unexplained))
    assert lossy, "no cut lost anything, so the power was not really cut"
