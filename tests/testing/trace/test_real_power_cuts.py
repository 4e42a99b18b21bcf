"""What the kernel leaves of a recorded program after a real power cut is among its states.

TFENV_POWER_CUTS sets the number of workloads, and TFENV_FIRST_SEED the seed that they start from.
"""

import contextlib
import ctypes
import functools
import os
import random
import stat
import subprocess
import warnings
from pathlib import Path

import pytest

from tests.support.namespace import cut_power, in_private_namespace, make_image, mounted
from tests.support.tracing import checked, libc, sync
from tests.testing.trace.workloads import change_once, populate
from tfenv.testing import record
from tfenv.testing._crash.cuts import PowerCut
from tfenv.testing._crash.inodes import DirectoryInode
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


def real_files(names, directory, found, permissions):
    """Map each of the model's files to what the kernel left of it, or raise if a name differs."""
    mode, entries = found
    if mode != permissions.get(directory, directory.permissions):
        raise LookupError
    if not isinstance(entries, dict) or entries.keys() != names.tree[directory].keys():
        raise LookupError
    for name, inode in names.tree[directory].items():
        if isinstance(inode, DirectoryInode):
            yield from real_files(names, inode, entries[name], permissions)
        else:
            yield inode, entries[name][1]


def is_among_the_states(left, run, model):
    """The listing of states is a product of ways for each file, so each is looked for by itself."""
    sampler = run._sample(20_000, model)
    cut = PowerCut(sampler.journal)
    cut.advance_to(len(cut.operations) - 1)
    [top] = sampler.journal.mount_points
    contents = functools.cache(
        lambda inode: {bytes(cut.unsynced[inode].after(way)): way for way in ways_of(inode)}
    )

    def ways_of(inode):
        return sampler.each_way(cut.unsynced[inode])

    for loss in sampler.each_loss(cut):
        with contextlib.suppress(LookupError, TypeError):
            files = dict(real_files(loss.names, top, left, loss.permissions))
            ways = [contents(inode)[data] for inode, data in files.items() if inode in cut.unsynced]
            state = cut.candidate(loss, {n: way[n] for way in ways for n in way}).state()
            if in_snapshot(state.snapshot[top.name]) == left and sampler.allows(
                state.report.filesystems
            ):
                return True
    return False


def in_snapshot(found):
    if isinstance(found, DirectorySnapshot):
        return found.permissions, {name: in_snapshot(each) for name, each in found.entries.items()}
    return found.permissions, bytes(found.data)


def try_seeds(place, kind, seeds):
    """Return the seeds whose real state a model lacks, and how many lost something."""
    warnings.simplefilter("ignore")
    # In memory, and with holes for its zeros, an image is copied in a few milliseconds.
    with mounted(place / "memory", "-t", "tmpfs", "images") as place:
        # ext4 would give so small a disk 1,024-byte blocks, and the model tears at pages.
        image = make_image(place / "disk.img", kind, *["-b", "4096"] * (kind == "ext4"))
        subprocess.run(["fallocate", "--dig-holes", image], check=True)
        with mounted(place / "live", "-o", "loop", image) as live:
            runs = [cut_once(live / str(seed), seed, image) for seed in seeds]
        options, unexplained, lossy = "loop,nouuid" if kind == "xfs" else "loop", [], 0
        for seed, (steps, run, whole, copy) in zip(seeds, runs, strict=True):
            with mounted(place / "after", "-o", options, copy) as after:
                left = on_disk(after / str(seed))
            os.unlink(copy)
            lossy += left != whole
            for model in kind, "posix":
                if not is_among_the_states(left, run, model):
                    unexplained.append((model, seed, steps))
    return unexplained, lossy


def cut_once(top, seed, image):
    populate(top)
    with open(top / "a") as file:
        checked(libc.syncfs(file.fileno()))
    chance, steps, widely = random.Random(f"calls/{seed}"), [], seed not in TELLING_SEEDS
    with record(top) as run:
        for _ in range(chance.randint(2, 8 if widely else 6)):
            steps.append(change_once(top, chance, widely=widely))
            stir(top, chance)
    copy = cut_power(image, image.with_name(f"cut-{seed}.img"))
    return steps, run, on_disk(top), copy


@pytest.mark.parametrize("kind", ["ext4", "xfs", "btrfs"])
def test_the_model_holds_every_real_state(kind, folder):
    batches = [SEEDS[first : first + 25] for first in range(0, len(SEEDS), 25)]
    results = [in_private_namespace(try_seeds, folder, kind, batch) for batch in batches]
    lossy = sum(count for _, count in results)
    print(f"{kind}: {lossy} of {len(SEEDS)} cuts lost something")
    unexplained = [each for found, _ in results for each in found]
    assert not unexplained, "\n".join(map(str, unexplained))
    assert lossy, "no cut lost anything, so the power was not really cut"
