"""The mount table, read afresh and without touching any mount."""

import os
import re
from typing import NamedTuple

from tfenv._interrupts import import_whole
from tfenv.errors import redact
from tfenv.host import unescape_mount_field

MOUNTINFO = "/proc/self/mountinfo"
FDINFO = "/proc/self/fdinfo"

# An SELinux context is one option, though it holds commas inside its quotes.
_OPTION = re.compile(r'(?:"[^"]*"|[^,])+')


class MountEntry(NamedTuple):
    point: str
    type: str
    source: str
    options: tuple[str, ...]


def kernel_mounts() -> list[MountEntry]:
    """Return Linux's mounts in the order they were made, hidden ones too."""
    return [_parse(line) for line in _read(MOUNTINFO).split(b"\n") if line]


def portable_mounts() -> list[MountEntry]:
    """Return the mounts of a system that has no `mountinfo`."""
    import_whole("psutil")
    import psutil

    return [
        MountEntry(each.mountpoint, each.fstype.lower(), redact(each.device), _split(each.opts))
        for each in psutil.disk_partitions(all=True)
    ]


def mount_of_descriptor(descriptor: int, path: bytes) -> MountEntry | None:
    """Return the mount that holds an open file, or None if the table does not show it."""
    try:
        _, found, rest = _read(f"{FDINFO}/{descriptor}").partition(b"mnt_id:")
        if not found:  # Sandboxes that imitate Linux may leave the mount id out.
            return deepest_mount(kernel_mounts(), path)
        start = rest.split()[0] + b" "
        with open(MOUNTINFO, "rb") as table:
            return next((_parse(line[:-1]) for line in table if line.startswith(start)), None)
    except (FileNotFoundError, PermissionError):  # There is no /proc.
        return None


def deepest_mount(mounts: list[MountEntry], path: bytes) -> MountEntry | None:
    """Return the latest mount on the nearest directory at or above `path`."""
    by_point = {mount.point: mount for mount in mounts}
    folder = os.fsdecode(os.path.realpath(path))
    while folder not in by_point and folder != os.path.dirname(folder):
        folder = os.path.dirname(folder)
    return by_point.get(folder)


def _read(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return file.readall()


def _split(options: str) -> tuple[str, ...]:
    return tuple(_OPTION.findall(options))


def _parse(line: bytes) -> MountEntry:
    mount, _, filesystem = os.fsdecode(line).partition(" - ")
    point, mount_options = mount.split(" ")[4:6]
    kind, source, filesystem_options = filesystem.split(" ", 2)
    options = _split(f"{mount_options},{filesystem_options}")
    # The mount and its filesystem each say "rw" or "ro", and one "ro" is enough.
    access = "ro" if "ro" in options else "rw"
    others = (unescape_mount_field(each) for each in options if each not in ("ro", "rw"))
    return MountEntry(
        unescape_mount_field(point),
        unescape_mount_field(kind),
        redact(unescape_mount_field(source)),
        (access, *others),
    )
