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
from pathlib import Path

import pytest

from tests.support.namespace import in_private_namespace, make_image, mounted
from tests.support.tracing import checked, libc, sync
from tests.testing.trace.workloads import change_once, populate
from tfenv.testing import record
from tfenv.testing._crash.cuts import PowerCut
from tfenv.testing._crash.inodes import DirectoryInode
from tfenv.testing._crash.journal import Marked
from tfenv.testing._crash.snapshots import DirectorySnapshot
from tfenv.testing._trace import session

pytestmark = pytest.mark.slow

FIRST = int(os.environ.get("TFENV_FIRST_SEED", "0"))
# On these, a size lags behind the bytes, a truncation is torn, or Btrfs tears an exchange.
TELLING_SEEDS = [93, 114, 145, 170, 290, 475, 509, 10126]
# On two of these, Btrfs loses a rename, yet removes the directory that it replaced or reuses the
# old name. On the last, ext4 syncs a page and not the size that leads to it.
WIDE_SEEDS = [60136, 710745, 720693]
COUNT = int(os.environ.get("TFENV_POWER_CUTS", "7"))
SEEDS = [*TELLING_SEEDS, *WIDE_SEEDS, *range(FIRST, FIRST + COUNT)]
WRITE_AND_WAIT = 7


def stir(top, chance):
    """Do what a busy kernel does unasked: write some pages back, and commit its journal."""
    if chance.random() < 0.4:
        paths = [f"{place}/{name}" for place, _, names in os.walk(top) for name in names]
        for path in filter(os.path.isfile, sorted(paths)):
            if length := chance.choice([0, 4096, 8192, 1 << 20]):
                span, file = (ctypes.c_int64(0), ctypes.c_int64(length)), os.open(path, os.O_RDONLY)
                libc.sync_file_range(file, *span, WRITE_AND_WAIT)
                os.close(file)
    if chance.random() < 0.3:
        (neighbour := Path(f"{top.parent}-neighbour-{chance.random()}")).write_bytes(b"noise")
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


def is_among_the_states(left, name, sampler, cut):
    """The listing of states is a product of ways for each file, so each is looked for by itself."""
    [root] = sampler.journal.mount_points

    @functools.cache
    def ways_to(inode):
        file = cut.unsynced[inode]
        return {bytes(file.after(way)): way for way in sampler.each_way(file)}

    for loss in sampler.each_loss(cut):
        with contextlib.suppress(LookupError, TypeError):
            top = loss.names.tree[root][name]
            files = dict(real_files(loss.names, top, left, loss.permissions))
            ways = [ways_to(inode)[data] for inode, data in files.items() if inode in cut.unsynced]
            state = cut.candidate(loss, {n: way[n] for way in ways for n in way}).state()
            is_same = in_snapshot(state.snapshot[root.name].entries[name]) == left
            if is_same and sampler.allows(state.report.filesystems):
                return True
    return False


def in_snapshot(found):
    if isinstance(found, DirectorySnapshot):
        return found.permissions, {name: in_snapshot(each) for name, each in found.entries.items()}
    return found.permissions, bytes(found.data)


def try_seeds(place, kind, seeds):
    """Return the seeds whose real state a model lacks, and how many lost something."""
    # In memory, and with holes for its zeros, an image is copied in a few milliseconds.
    with mounted(place / "memory", "-t", "tmpfs", "images") as place:
        # ext4 would give so small a disk 1,024-byte blocks, and the model tears at pages.
        image = make_image(place / "disk.img", kind, *["-b", "4096"] * (kind == "ext4"))
        subprocess.run(["fallocate", "--dig-holes", image], check=True)
        with mounted(place / "live", "-o", "loop", image) as live:
            run, steps = cut_after_each(live / "all", seeds, image)
            whole = {seed: on_disk(live / f"all/{seed}") for seed in seeds}
        options, left = "loop,nouuid" if kind == "xfs" else "loop", {}
        for seed in seeds:
            with mounted(place / "after", "-o", options, f"{image}.{seed}") as after:
                left[seed] = on_disk(after / f"all/{seed}")
            os.unlink(f"{image}.{seed}")
    unexplained = []
    for model, checked_seeds in (kind, seeds), ("posix", TELLING_SEEDS):
        sampler = run._sample(20_000, model)
        cut = PowerCut(sampler.journal)
        for number, (effect, *_) in enumerate(cut.operations):
            if isinstance(effect, Marked) and (seed := effect.value) in checked_seeds:
                cut.advance_to(number)
                if not is_among_the_states(left[seed], str(seed), sampler, cut):
                    unexplained.append((model, seed, steps[seed]))
    return unexplained, sum(left[seed] != whole[seed] for seed in seeds)


def cut_after_each(folder, seeds, image):
    """One recording has all the workloads, each in its own directory, with a sync between."""
    for seed in seeds:
        populate(folder / str(seed))
    # A copy of a mounted image holds only what had reached the device. Tracing that would be slow.
    script = f"while read seed; do cp --sparse=always {image} {image}.$seed || exit; echo; done"
    copier = subprocess.Popen(
        ["sh", "-c", script], 0, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    )
    session.own_processes = lambda: [os.getpid()]
    steps, descriptor = {seed: [] for seed in seeds}, os.open(folder, os.O_RDONLY)
    with copier, record(folder) as run:
        for seed in seeds:
            checked(libc.syncfs(descriptor))
            chance, widely = random.Random(f"calls/{seed}"), seed not in TELLING_SEEDS
            for _ in range(chance.randint(2, 8 if widely else 6)):
                steps[seed].append(change_once(folder / str(seed), chance, widely=widely))
                stir(folder / str(seed), chance)
            run.mark(seed)
            copier.stdin.write(b"%d\n" % seed)
            assert copier.stdout.readline()
    os.close(descriptor)
    return run, steps


@pytest.mark.parametrize("kind", ["ext4", "xfs", "btrfs"])
def test_the_model_holds_every_real_state(kind, folder):
    batches = [SEEDS[first : first + 60] for first in range(0, len(SEEDS), 60)]
    results = []
    for batch in batches:
        results.append(in_private_namespace(try_seeds, folder, kind, batch))
        print(f"{kind}, up to seed {batch[-1]}: {results[-1]}", flush=True)
    lossy = sum(count for _, count in results)
    print(f"{kind}: {lossy} of {len(SEEDS)} cuts lost something")
    unexplained = [each for found, _ in results for each in found]
    assert not unexplained, "\n".join(map(str, unexplained))
    assert lossy, "no cut lost anything, so the power was not really cut"
