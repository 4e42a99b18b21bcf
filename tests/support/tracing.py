"""Whether strace can be used here, and what tests of real recordings share."""

import contextlib
import ctypes
import functools
import os
import shutil
import stat
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

libc = ctypes.CDLL(None, use_errno=True)
AT_FDCWD, RENAME_EXCHANGE, AT_SYMLINK_FOLLOW = -100, 2, 0x400
RWF_DSYNC, RWF_APPEND = 0x2, 0x10


@functools.cache
def why_tracing_fails():
    if not shutil.which("strace"):
        return "strace is not installed"
    probe = subprocess.run(["strace", "-o", os.devnull, "true"], capture_output=True, text=True)
    return probe.stderr.strip() if probe.returncode else ""


def need_strace():
    if reason := why_tracing_fails():
        pytest.skip(reason)


def tree(top):
    """Map each path below `top` to a file's bytes, a link's target, or None for the rest."""
    found = {}
    for directory, directories, files in os.walk(top):
        for path in (Path(directory, name) for name in directories + files):
            data = os.readlink(path) if path.is_symlink() else None
            found[str(path.relative_to(top))] = data or (
                path.read_bytes() if path.is_file() else None
            )
    return found


def modes(top):
    return {name: stat.filemode(os.lstat(Path(top, name)).st_mode) for name in tree(top)}


def trees(run, *, marks=None):
    """Return the distinct trees of all states, or of those with these marks."""
    found = [tree(state.path) for state in run.crash_states() if marks in (None, state.marks)]
    assert run.exhaustive
    return [each for index, each in enumerate(found) if each not in found[:index]]


def contents(run, name, **options):
    return {each.get(name) for each in trees(run, **options)}


def failures(run, check, limit=10_000, model="posix"):
    """Return the report of each state for which `check(state)` is false or raises."""
    failed = []
    for state in run.crash_states(limit, model=model):
        path = state.path
        with contextlib.suppress(Exception):
            if check(path, state.marks):
                continue
        failed.append(str(state))
    return failed


def sync(path):
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def checked(result):
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def exchange(first, second):
    checked(libc.renameat2(AT_FDCWD, bytes(first), AT_FDCWD, bytes(second), RENAME_EXCHANGE))


def transfer(call, descriptor, data, offset, flags):
    """Call `pwritev2` or `preadv2`, which conda's Python is built without."""
    buffer = ctypes.create_string_buffer(data, len(data))
    vector = (ctypes.c_size_t * 2)(ctypes.addressof(buffer), len(data))
    checked(call(descriptor, vector, 1, ctypes.c_int64(offset), flags))


def link_descriptor(descriptor, path):
    source = f"/proc/self/fd/{descriptor}".encode()
    checked(libc.linkat(AT_FDCWD, source, AT_FDCWD, os.fsencode(path), AT_SYMLINK_FOLLOW))


def ends_soon(pid):
    """A zombie counts as ended, since nothing here may be its parent."""
    for _ in range(2000):
        try:
            if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
                return True
        except psutil.NoSuchProcess:
            return True
        time.sleep(0.01)
    return False


def sh(script, directory):
    subprocess.run(["sh", "-ec", script], cwd=directory, check=True)


def python(script, *arguments, **options):
    command = [sys.executable, "-c", script, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, **options)
