"""Reads a real folder as it is now."""

from __future__ import annotations

import contextlib
import os
import stat
import subprocess
from typing import NamedTuple

from tfenv.errors import (
    FailedPreconditionError,
    InvalidArgumentError,
    OpError,
    PermissionDeniedError,
    ResourceExhaustedError,
    from_os_error,
)
from tfenv.fs._types._mount_table import kernel_mounts
from tfenv.testing._crash.inodes import Owner
from tfenv.testing._crash.snapshots import FileSnapshot
from tfenv.testing._trace import limits

Identity = tuple[int, int]


class Entry(NamedTuple):
    """`data` is a file's bytes or a link's target."""

    status: os.stat_result
    data: bytes


class Kind(NamedTuple):
    """A real file's `attributes` in the crash model. `format` is `stat.S_IFREG` or its kin."""

    format: int
    owner: Owner | None


def kind_of(file: FileSnapshot) -> Kind:
    assert isinstance(file.attributes, Kind)
    return file.attributes


Scan = dict[str, Entry]  # The keys are whole paths, and a directory comes before what it holds.


def identity(status: os.stat_result) -> Identity:
    return status.st_dev, status.st_ino


def owner_of(status: os.stat_result) -> Owner | None:
    """Return who a copy must be given to, if that is someone else and this is root."""
    owner = status.st_uid, status.st_gid
    return None if os.geteuid() or owner == (0, os.getegid()) else owner


def version(status: os.stat_result) -> tuple[int, ...]:
    """Return what differs once a file has been changed or replaced."""
    times = status.st_mtime_ns, status.st_ctime_ns
    return status.st_ino, status.st_mode, status.st_nlink, status.st_size, *times


def is_within(path: str, folder: str) -> bool:
    return f"{path}/".startswith(folder.rstrip("/") + "/")


def check_is_one_filesystem(folder: str) -> None:
    for point, *_ in kernel_mounts():
        if point != folder and is_within(point, folder):
            raise InvalidArgumentError(
                "A recorded folder must be on one filesystem, and another is mounted in it",
                filename=point,
            )


def scan(folder: str, earlier: Scan | None = None) -> Scan:
    """List all that is in a folder, and then read what has changed since an `earlier` scan."""
    known = {version(entry.status): entry.data for entry in (earlier or {}).values()}
    reader, found = Reader(), {}
    try:
        for path, status in _listing(folder).items():
            with contextlib.suppress(FileNotFoundError):
                if version(status) not in known:
                    known[version(status)] = reader.read(path, status)
                found[path] = Entry(status, known[version(status)])
    except OpError:
        raise
    except PermissionError as error:
        reason = "A recording must read all that is in the folder, and this user may not read this"
        raise PermissionDeniedError(reason, filename=error.filename) from error
    except OSError as error:
        raise from_os_error(error, error.filename) from error
    return found


def behind_links(paths: set[str], real: Scan) -> set[str]:
    """Return all in a folder that can be reached through a link that is one of these paths."""
    found: set[str] = set()
    while links := [p for p in paths if p in real and stat.S_ISLNK(real[p].status.st_mode)]:
        targets, paths = set(map(os.path.realpath, links)), set()
        for path in real:
            if path not in found and (path in targets or os.path.dirname(path) in paths):
                paths.add(path)
        found |= paths
    return found


def first_change(earlier: Scan, later: Scan) -> str | None:
    """Return a path that differs, and the deepest of those, since its directory differs too."""
    before, after = ({(p, version(e.status)) for p, e in each.items()} for each in (earlier, later))
    return max((path for path, _ in before ^ after), key=len, default=None)


class Reader:
    """Reads files without costing this process its locks on them, such as SQLite's."""

    def __init__(self) -> None:
        self._open_here: set[Identity] = set()
        for number in os.listdir("/proc/self/fd"):
            with contextlib.suppress(OSError):
                self._open_here.add(identity(os.stat(f"/proc/self/fd/{number}")))

    def read(self, path: str, status: os.stat_result) -> bytes:
        if stat.S_ISLNK(status.st_mode):
            return os.readlink(os.fsencode(path))
        if not (stat.S_ISREG(status.st_mode) and status.st_size):
            return b""
        if identity(status) not in self._open_here:
            with open(path, "rb") as file:
                return file.read()
        # Closing any descriptor of a file drops all of the process's POSIX locks on it.
        child = subprocess.run(["cat", path], stdin=subprocess.DEVNULL, capture_output=True)
        if child.returncode:
            raise FailedPreconditionError(os.fsdecode(child.stderr).strip())
        return child.stdout


def _listing(folder: str) -> dict[str, os.stat_result]:
    found, sizes, total = {folder: os.stat(folder)}, set(), 0
    directories = [folder]
    for directory in directories:
        with os.scandir(directory) as entries:
            for entry in entries:
                try:
                    status = found[entry.path] = entry.stat(follow_symlinks=False)
                except FileNotFoundError:
                    continue
                if stat.S_ISDIR(status.st_mode):
                    directories.append(entry.path)
                elif identity(status) not in sizes:
                    sizes.add(identity(status))
                    total += status.st_size
                if total > limits.MOST_BYTES or len(found) > limits.MOST_ENTRIES + 1:
                    raise ResourceExhaustedError(
                        f"A recorded folder may hold {limits.in_words(limits.MOST_BYTES)} and"
                        f" {limits.MOST_ENTRIES:,} entries, and this one holds more",
                        filename=folder,
                    )
    return found
