"""Atomic writes against real kills, a really full disk and real power cuts."""

import os
import random
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.namespace import cut_power, in_private_namespace, make_image, mounted
from tfenv import Env, errors

pytestmark = pytest.mark.slow

KILL_WRITERS = """
import itertools, os, random, signal, sys, time
from tfenv import Env
env, path, rng = Env(), sys.argv[1], random.Random(0)
env.write_file(path, bytes(200_000))
for _ in range(200):
    if not (pid := os.fork()):
        for version in itertools.count(rng.randrange(256)):
            with env.new_writable_file(path, atomic=True) as file:
                for _ in range(4):
                    file.append(bytes([version % 256]) * 50_000)
    time.sleep(rng.uniform(0, 0.02))
    os.kill(pid, signal.SIGKILL)
    os.waitpid(pid, 0)
    content = env.read_file(path)
    print(len(content), len(set(content)), content[0])
"""


def test_200_kills_at_random_moments(tmp_path):
    output = subprocess.check_output(
        [sys.executable, "-c", KILL_WRITERS, tmp_path / "f"], text=True
    )
    outcomes = [line.split() for line in output.splitlines()]
    assert [outcome[:2] for outcome in outcomes] == [["200000", "1"]] * 200
    assert len({outcome[2] for outcome in outcomes}) > 1
    leftovers = set(os.listdir(tmp_path)) - {"f"}
    assert leftovers, "no kill came during a write"
    assert all(name.startswith(".tfenv-") for name in leftovers)


def fill_a_small_disk(folder):
    env, large = Env(), f"{folder}/large"
    env.write_file(large, bytes(2 << 20))
    with mounted(f"{folder}/disk", "-t", "tmpfs", "-o", "size=1m", "small") as disk:
        env.write_file(disk / "f", b"old")
        for write in (
            lambda: env.write_file(disk / "f", bytes(2 << 20), atomic=True),
            lambda: env.copy_file(large, disk / "f"),
        ):
            with pytest.raises(errors.ResourceExhaustedError, match=r"No space.*/disk/f'"):
                write()
        with pytest.raises(errors.InvalidArgumentError, match="root"):
            env.delete_recursively(disk)
        return {path.name: path.read_bytes() for path in disk.iterdir()}


def test_really_full_disk(tmp_path):
    assert in_private_namespace(fill_a_small_disk, tmp_path) == {"f": b"old"}


def content(version):
    return random.Random(version).randbytes(100_000)


def write_through_power_cuts(folder, kind):
    env, image, seen = Env(), make_image(folder / "image", kind), []

    def cut():
        seen.append(cut_power(image, folder / f"cut-{len(seen)}"))

    with mounted(folder / "disk", "-o", "loop", image) as disk:
        env.write_file(disk / "f", content(1), atomic=True)
        cut()
        with env.new_writable_file(disk / "f", atomic=True) as file:
            file.append(content(2))
            file.sync()
            cut()
        cut()
        with env.new_appendable_file(disk / "f") as file:
            file.append(b"synced")
            file.sync()
            file.append(b"lost")
            file.flush()
            cut()

    def survivor(copy):
        with mounted(folder / "after", "-o", "loop", copy) as disk:
            return Path(disk, "f").read_bytes()

    return [survivor(copy) for copy in seen]


@pytest.mark.parametrize("kind", ["ext4", "xfs", "btrfs"])
def test_real_power_cut(tmp_path, kind):
    *atomic, appended = in_private_namespace(write_through_power_cuts, tmp_path, kind)
    assert atomic == [content(1), content(1), content(2)]
    assert appended.startswith(content(2) + b"synced")
