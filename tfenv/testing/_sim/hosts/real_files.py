"""The real files that a host has written, which a power cut cannot reach."""

import contextlib
import os
import stat
import sys
import tempfile

from tfenv.errors import UnimplementedError
from tfenv.fs._ops.atomic import TEMPORARY_PREFIX
from tfenv.testing import _source

__tracebackhide__ = True

_WRITE_NO_DATA = frozenset({"importlib", "logging", "loguru"})
# One file with data is enough for the refusal, and each takes a descriptor.
_MOST_KEPT = 16
# Such a descriptor follows its file through renames, and closing it releases none of its locks.
_ONLY_A_HANDLE = getattr(os, "O_PATH", os.O_RDONLY)


class RealFiles:
    def __init__(self) -> None:
        self._kept: list[tuple[int, _source.Site | None]] = []

    def note(self, path: str) -> None:
        """Keep track of a file that the running thread writes, unless it is a log or bytecode."""
        frame = sys._getframe()
        if not _WRITE_NO_DATA.isdisjoint(map(_source.package_of, _source.stack(frame))):
            return
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            status = os.stat(path)
            is_known = any(os.path.samestat(status, os.fstat(fd)) for fd, _ in self._kept)
            is_kernels = status.st_dev == os.stat("/proc/self").st_dev  # A thread's name is one.
            if stat.S_ISREG(status.st_mode) and not (is_known or is_kernels):
                self._make_room()
                self._kept.append((os.open(path, _ONLY_A_HANDLE), _source.site_of(frame)))

    def _make_room(self) -> None:
        def worth(each: tuple[int, object]) -> tuple[bool, int]:
            return _holds_data(each[0]), os.fstat(each[0]).st_nlink

        if len(self._kept) == _MOST_KEPT:
            self._kept.remove(spare := min(reversed(self._kept), key=worth))
            os.close(spare[0])

    def refusal_of_a_cut(self, host: str) -> UnimplementedError | None:
        for descriptor, site in self._kept:
            if _holds_data(descriptor):
                return UnimplementedError(
                    f"A power cut of {host!r} cannot reach a real file that it has written"
                    + (f" at {site.place()}" if site else "")
                    + ", so a missing sync would pass. Write through the host's Env, or use kill()"
                    " here and record(folder) for power cuts. A logging.FileHandler is allowed",
                    filename=_name_of(descriptor),
                )
        return None

    def close(self) -> None:
        while self._kept:
            os.close(self._kept.pop()[0])


def _name_of(descriptor: int) -> str:
    return os.readlink(f"/proc/self/fd/{descriptor}")


def _holds_data(descriptor: int) -> bool:
    """Say whether a restarted program could find bytes there, which it cannot in a scratch file."""
    status = os.fstat(descriptor)
    if not (status.st_nlink and status.st_size):
        return False
    folder, name = os.path.realpath(tempfile.gettempdir()), _name_of(descriptor)
    if os.path.dirname(name) == folder:
        return not os.path.basename(name).startswith(tempfile.gettempprefix())
    return not name.startswith(os.path.join(folder, TEMPORARY_PREFIX))
