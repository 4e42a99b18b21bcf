"""Gives a symbolic link in a copy of the folder the target that keeps it out of the real one."""

from __future__ import annotations

import os
import stat

from tfenv.testing._crash.snapshots import DirectorySnapshot, FileSnapshot
from tfenv.testing._trace.names import MOST_LINKS_FOLLOWED
from tfenv.testing._trace.scan import is_within, kind_of


class Links:
    """`top` is the state of the real `folder` that is being built at `copy`."""

    def __init__(self, folder: str, top: DirectorySnapshot, copy: str) -> None:
        self._folder, self._top, self._copy = folder, top, copy

    def target_for(self, link: str, target: str) -> str:
        """What led into the folder leads into the copy, and what led elsewhere still does."""
        directory = self._folder + os.path.dirname(link).removeprefix(self._copy)
        places = self._walk("/" if os.path.isabs(target) else directory, target)
        end, inside = places[-1], [is_within(place, self._folder) for place in places]
        if all(inside):
            return target
        if inside[-1]:
            return self._copy + end.removeprefix(self._folder)
        if is_within(self._folder, end):  # From above the folder, its name would lead back in.
            return os.path.dirname(self._copy)
        return end if any(inside) else target

    def _walk(self, here: str, path: str) -> list[str]:
        """Return each place on the way. A last link in the folder will get its own new target."""
        places, ahead, followed = [here], path.split("/")[::-1], 0
        while ahead:
            here = os.path.normpath(os.path.join(here, ahead.pop()))
            stops = (not ahead and is_within(here, self._folder)) or followed == MOST_LINKS_FOLLOWED
            if not stops and (target := self._read_link(here)):
                followed += 1
                ahead += target.split("/")[::-1]
                here = "/" if os.path.isabs(target) else os.path.dirname(here)
            places.append(here)
        return places

    def _read_link(self, path: str) -> str | None:
        if not is_within(path, self._folder):
            return os.readlink(path) if os.path.islink(path) else None
        found: FileSnapshot | DirectorySnapshot | None = self._top
        for name in path.removeprefix(self._folder).split("/")[1:]:
            found = found.entries.get(name) if isinstance(found, DirectorySnapshot) else None
        if isinstance(found, FileSnapshot) and kind_of(found).format == stat.S_IFLNK:
            return os.fsdecode(bytes(found.data))
        return None
