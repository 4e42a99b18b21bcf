"""Real mounts and real power cuts, inside a private mount namespace."""

import contextlib
import functools
import pickle
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
UNSHARE = ["unshare", "--mount", "--propagation", "private"]
# The smallest image that each mkfs accepts, in MiB.
IMAGE_MIB = {"ext2": 16, "ext3": 16, "ext4": 16, "xfs": 300, "btrfs": 128}

CHILD = """
import importlib, pickle, sys, pytest
module, name, args = pickle.load(sys.stdin.buffer)
try:
    outcome = "value", getattr(importlib.import_module(module), name)(*args)
except pytest.skip.Exception as skipped:
    outcome = "skip", str(skipped)
with open(sys.argv[1], "wb") as out:
    pickle.dump(outcome, out)
"""


@functools.cache
def why_mounting_fails():
    if not shutil.which("unshare"):
        return "unshare is not installed"
    probe = [*UNSHARE, "mount", "-t", "tmpfs", "probe", tempfile.gettempdir()]
    return subprocess.run(probe, capture_output=True, text=True).stderr.strip()


def in_private_namespace(function, *args):
    """Call a module-level function in a new process whose mounts nobody else sees."""
    if reason := why_mounting_fails():
        pytest.skip(f"this user may not mount: {reason}")
    source = Path(function.__code__.co_filename).resolve().relative_to(ROOT)
    request = pickle.dumps((".".join(source.with_suffix("").parts), function.__name__, args))
    with tempfile.NamedTemporaryFile() as reply:
        command = [*UNSHARE, sys.executable, "-c", CHILD, reply.name]
        done = subprocess.run(command, input=request, cwd=ROOT, capture_output=True)
        assert done.returncode == 0, done.stderr.decode(errors="replace")
        kind, value = pickle.load(reply)
    if kind == "skip":
        pytest.skip(value)
    return value


def run_or_skip(*command):
    """Run a set-up command; skip the test, with the reason, where it cannot work."""
    if not shutil.which(command[0]):
        pytest.skip(f"{command[0]} is not installed")
    done = subprocess.run([str(word) for word in command], capture_output=True, text=True)
    if done.returncode:
        pytest.skip(f"{command[0]} failed: {done.stderr.strip()}")


@contextlib.contextmanager
def mounted(point, *arguments):
    """Run `mount ARGUMENTS POINT`, and unmount afterwards."""
    Path(point).mkdir(parents=True, exist_ok=True)
    run_or_skip("mount", *arguments, point)
    try:
        yield Path(point)
    finally:
        subprocess.run(["umount", "--lazy", point], check=True)


def make_image(image, kind, *options):
    """Make an empty filesystem in a sparse file."""
    with open(image, "wb") as file:
        file.truncate(IMAGE_MIB[kind] << 20)
    run_or_skip(f"mkfs.{kind}", "-q", *options, image)
    return Path(image)


def cut_power(image, copy):
    """Copy a mounted image: the copy holds only what had reached the device."""
    subprocess.run(["cp", "--sparse=always", image, copy], check=True)
    return Path(copy)
