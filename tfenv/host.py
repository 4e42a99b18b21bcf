"""The machine as this process sees it: CPUs, memory and temporary names."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

from tfenv._interrupts import import_whole

PROC_SELF = "/proc/self"


class Host:
    """The real machine. Nothing is remembered, so each answer is current."""

    def cpu_count(self) -> int:
        """Return how many CPUs this process may keep busy, which is at least 1.

        It is the least of the CPU affinity and every cgroup quota above it, rounded up.
        """
        if hasattr(os, "sched_getaffinity"):
            # This asks about the process, since the calling thread may be pinned more narrowly.
            allowed = len(os.sched_getaffinity(os.getpid()))
        else:
            allowed = os.cpu_count() or 1
        return min([allowed, *_cpu_quotas()])

    def memory_limit(self) -> int | None:
        """Return the least of physical memory and every cgroup limit, in bytes; None if unknown."""
        import_whole("psutil")
        import psutil

        limits = list(_memory_limits())
        try:
            return min([psutil.virtual_memory().total, *limits])
        except OSError:
            return min(limits, default=None)

    def temp_directory_candidates(self) -> list[str]:
        """Return the absolute paths of folders for temporary files, best first, unchecked."""
        chosen = [os.environ.get(name) for name in ("TEST_TMPDIR", "TMPDIR", "TMP", "TEMP")]
        found = []
        for path in filter(None, [*chosen, "/tmp", "/var/tmp", "/usr/tmp"]):
            with contextlib.suppress(FileNotFoundError):  # The working directory may be deleted.
                found.append(os.path.abspath(path))
        return list(dict.fromkeys(found))

    def unique_token(self) -> str:
        """Return 16 hex digits that are unlikely to repeat, here or in a forked child."""
        return os.urandom(8).hex()


def unescape_mount_field(field: str) -> str:
    """Decode the kernel's octal escapes, such as `\\040` for a space."""
    if "\\" not in field:
        return field
    import_whole("re")
    import re

    return re.sub(r"\\([01][0-7]{2})", lambda match: chr(int(match[1], 8)), field)


def _read(folder: str, name: str) -> str:
    try:
        with open(f"{folder}/{name}", "rb") as file:
            return os.fsdecode(file.read()).rstrip("\n")
    except OSError:
        return ""


def _cgroup_folders(controller: str) -> Iterator[str]:
    """Yield this process's v1 and v2 cgroups for a controller, and their visible ancestors."""
    groups = {}
    for line in _read(PROC_SELF, "cgroup").split("\n"):
        controllers, _, group = line.partition(":")[2].partition(":")
        if group and not controllers:
            groups["cgroup2"] = group
        elif controller in controllers.split(","):
            groups["cgroup"] = group
    for line in _read(PROC_SELF, "mountinfo").split("\n"):
        mount, _, filesystem = line.partition(" - ")
        kind = filesystem.partition(" ")[0]
        options = filesystem.rpartition(" ")[2].split(",")
        if kind not in groups or (kind == "cgroup" and controller not in options):
            continue
        # A container's mount often shows only a subtree, which starts at `root`.
        root, point = map(unescape_mount_field, mount.split(" ")[3:5])
        below = os.path.relpath(groups[kind], root).split("/")
        if ".." in below or ".." in groups[kind].split("/"):
            continue
        for depth in range(len(below) + 1):
            yield "/".join([point, *below[:depth]])


def _cpu_quotas() -> Iterator[int]:
    for folder in _cgroup_folders("cpu"):
        quota, _, period = _read(folder, "cpu.max").partition(" ")
        if not quota:
            quota, period = _read(folder, "cpu.cfs_quota_us"), _read(folder, "cpu.cfs_period_us")
        if quota.isdecimal() and period.isdecimal() and int(period):
            yield max(1, -(-int(quota) // int(period)))


def _memory_limits() -> Iterator[int]:
    for folder in _cgroup_folders("memory"):
        limits = [_read(folder, "memory.max"), _read(folder, "memory.limit_in_bytes")]
        # In cgroup v1, `memory.stat` also has the limits of ancestors outside the mount.
        inherited = _read(folder, "memory.stat").partition("hierarchical_memory_limit ")[2]
        limits.append(inherited.partition("\n")[0])
        yield from (int(limit) for limit in limits if limit.isdecimal())
