"""Learns from the disk, as the block left it, what the log does not hold."""

from __future__ import annotations

import contextlib
import os
import stat

from tfenv.errors import UnimplementedError
from tfenv.testing._trace import limits
from tfenv.testing._trace.names import Names, Node
from tfenv.testing._trace.scan import Reader, Scan, owner_of

_ADVICE = "Make it inside the block, or record a folder that holds it from the start"


class DiskAtEnd:
    def __init__(self, end: Scan, started_at: int) -> None:
        self._end = end
        self._started_at = started_at
        self._reader = Reader()
        self._last_read: tuple[Node, bytes | None] | None = None

    def status(self, node: Node) -> os.stat_result | None:
        if not node.has_path():
            return None
        if entry := self._end.get(node.path()):
            return entry.status
        with contextlib.suppress(OSError):
            return os.lstat(node.path())
        return None

    def data(self, node: Node) -> bytes | None:
        """Return what a file holds now, or None if it is gone or cannot be read."""
        if not (self._last_read and self._last_read[0] is node):
            self._last_read = node, self._read(node)
        return self._last_read[1]

    def unchanged_data(self, node: Node) -> bytes | None:
        """Return what a file has held all through the block, if it has."""
        status = None if node.is_edited or node.is_mapped else self.status(node)
        return self.data(node) if status and status.st_mtime_ns <= self._started_at else None

    def _read(self, node: Node) -> bytes | None:
        if not (status := self.status(node)) or status.st_size > limits.MOST_BYTES:
            return None
        if entry := self._end.get(node.path()):
            return entry.data
        with contextlib.suppress(OSError):
            return self._reader.read(node.path(), status)
        return None


def all_that_entered(names: Names, disk: DiskAtEnd) -> list[Node]:
    """Return the folder and all that was ever in it, each now known as it began."""
    found, seen = [names.folder], {names.folder}
    for node in found:
        _complete(node, names, disk)
        for each in node.ever_held:
            if each not in seen:
                seen.add(each)
                found.append(each)
    return found


def _complete(node: Node, names: Names, disk: DiskAtEnd) -> None:
    status = disk.status(node)
    if not node.kind:
        usual = stat.S_IFDIR if node.entries else stat.S_IFREG
        node.kind = stat.S_IFMT(status.st_mode) if status else usual
    if status and not node.mtime:
        node.mtime = status.st_mtime_ns
    if status:
        node.owner = owner_of(status)
    elif node not in names.scanned and (slots := node.lineage()):
        node.owner = slots[0][0].owner  # It came and went, and was likeliest made by this owner.
    # A default access list or a setgid directory may have given it other bits than the umask did.
    is_new = node not in names.scanned
    if status and is_new and not node.has_new_permissions:
        node.permissions = stat.S_IMODE(status.st_mode)
    if node.kind == stat.S_IFDIR:
        _complete_directory(node, names, is_there=bool(status))
    elif node.data is None:
        node.data = _first_data(node, names, disk)


def _complete_directory(directory: Node, names: Names, *, is_there: bool) -> None:
    if directory.doubtful_name:
        raise UnimplementedError(
            "A directory from before the block came into the folder, and whether it held"
            f" {directory.doubtful_name!r} at first is not known. {_ADVICE}",
            filename=directory.path(),
        )
    if is_there and not directory.is_listed:
        for name in sorted({*os.listdir(directory.path())} - directory.entries.keys()):
            names.find((directory, name))


def _first_data(file: Node, names: Names, disk: DiskAtEnd) -> bytes:
    if not file.is_edited and (data := disk.data(file)) is not None:
        return data
    # The check against the real folder will show whether this file did begin empty.
    if file.may_be_new and file.has_path() and file.is_within(names.folder):
        return b""
    raise UnimplementedError(
        "A file came into the folder from outside and was changed or removed, so what it held at"
        f" first is not known. {_ADVICE}",
        filename=file.path(),
    )
