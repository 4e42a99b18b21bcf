"""Keeps a check from passing on the real folder, which no power cut or failed call has touched."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import functools
import os
import struct
from collections.abc import Callable, Collection, Iterator
from typing import Any

from tfenv.errors import FailedPreconditionError, ResourceExhaustedError

_libc = ctypes.CDLL(None, use_errno=True)
_IN_ACCESS, _IN_OPEN = 0x1, 0x20
_CLONE_NEWNS, _CLONE_NEWUSER = 0x20000, 0x10000000
_MS_BIND, _MS_REC, _MS_SLAVE = 0x1000, 0x4000, 0x80000
_MOST_LINKS = 40  # Linux follows no more in one path.
_read_link = os.readlink  # The one in `os` is watched.
_EVENT = struct.Struct("iIII")
_REMEDY = (
    "Name files from the copy: `state.path`, `trial.path`, or a command's current directory. If the"
    " program stores absolute paths, use run.check(check, at_real_path=True), `pytfenv powercut` or"
    " `pytfenv faults`, where mount namespaces are allowed. To compare with the real files, read"
    " them before the loop, and stop any process that still uses them"
)


def mount_over(folder: str, copy: str) -> None:
    """Make this process, a new fork, and its children find `copy` at the folder's path."""
    user, group = os.geteuid(), os.getegid()
    _checked(_libc.unshare(_CLONE_NEWNS | _CLONE_NEWUSER * bool(user)))
    if user:
        maps = {"setgroups": "deny", "uid_map": f"{user} {user} 1", "gid_map": f"{group} {group} 1"}
        for name, text in maps.items():
            with open(f"/proc/self/{name}", "w") as file:
                file.write(text)
    _checked(_libc.mount(None, b"/", None, ctypes.c_ulong(_MS_REC | _MS_SLAVE), None))
    paths = os.fsencode(copy), os.fsencode(folder)
    _checked(_libc.mount(*paths, None, ctypes.c_ulong(_MS_BIND), None))
    with contextlib.suppress(OSError):
        os.chdir(os.getcwd())  # It may be in the real folder.


class Guard:
    """Notices any process that opens or reads one of the paths that `differ` from state to state.

    Linux tells no one of a `stat`, so for that it sees only Python's own calls in this process.
    Those count for the paths in `come_and_go`, which are all but the directories that always exist.
    """

    def __init__(self) -> None:
        self._differ: Collection[str] = ()
        self._come_and_go: Collection[str] = ()
        self._directories: dict[int, str] = {}
        self._touched: str | None = None
        self._descriptor = -1

    def start(self, differ: Collection[str], come_and_go: Collection[str]) -> None:
        """Watch these paths from now on. One guard may start again, since closing it is slow."""
        self._differ, self._come_and_go, self._touched = differ, come_and_go, None
        try:
            if self._descriptor < 0:
                self._descriptor = _checked(_libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC))
            for _ in self._events():
                pass
            for directory in {*map(os.path.dirname, differ)}:
                with contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError):
                    path, events = os.fsencode(directory), _IN_OPEN | _IN_ACCESS
                    watch = _checked(_libc.inotify_add_watch(self._descriptor, path, events))
                    self._directories[watch] = directory
        except OSError as error:
            self.close()
            if error.errno not in (errno.EMFILE, errno.ENOSPC):
                raise
            raise ResourceExhaustedError(
                "The real folder cannot be watched while it is checked. Raise"
                " `sysctl fs.inotify.max_user_instances` and `max_user_watches`"
            ) from error
        if not _guards:
            _watch_stats()
        _guards.add(self)

    def check(self) -> None:
        for path in self._events():
            if path in self._differ:
                self._touched = self._touched or path
        if self._touched:
            raise FailedPreconditionError(
                f"A check read the real folder, which no cut or failure has touched. {_REMEDY}",
                filename=self._touched,
            )

    def stop(self) -> None:
        _guards.discard(self)
        if not _guards:
            _stats_watched.close()

    def close(self) -> None:
        if self._descriptor >= 0:
            os.close(self._descriptor)
        self._descriptor = -1
        self.stop()

    def _events(self) -> Iterator[str]:
        with contextlib.suppress(BlockingIOError):
            while events := os.read(self._descriptor, 1 << 16):
                at = 0
                while at < len(events):
                    watch, _, _, length = _EVENT.unpack_from(events, at)
                    at += _EVENT.size + length
                    name = os.fsdecode(events[at - length : at].rstrip(b"\0"))
                    yield f"{self._directories.get(watch)}/{name}".removesuffix("/")


_guards: set[Guard] = set()
_stats_watched = contextlib.ExitStack()


def forget_guards() -> None:
    _guards.clear()


def _watch_stats() -> None:
    for name, follows in {"stat": True, "access": True, "lstat": False, "readlink": False}.items():
        original = getattr(os, name)
        setattr(os, name, watching := _watching(original, follows))
        _stats_watched.callback(_put_back, name, watching, original)
        for able in os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks:
            if original in able:  # shutil looks a function up in these before it uses it.
                able.add(watching)
                _stats_watched.callback(able.discard, watching)


def _put_back(name: str, watching: object, original: object) -> None:
    if getattr(os, name) is watching:
        setattr(os, name, original)


def _watching(original: Callable[..., Any], follows: bool) -> Callable[..., Any]:
    @functools.wraps(original)
    def call(path: Any, *arguments: Any, **options: Any) -> Any:
        if _guards and options.get("dir_fd") is None and not isinstance(path, int):
            with contextlib.suppress(OSError, TypeError, ValueError):
                for each in way_to(os.fsdecode(path), options.get("follow_symlinks", follows)):
                    for guard in [*_guards]:
                        if each in guard._come_and_go:
                            guard._touched = guard._touched or each
        return original(path, *arguments, **options)

    return call


def way_to(path: str, follows: bool) -> Iterator[str]:
    """Yield each path that the kernel looks up. `follows` is about a link at the end."""
    here, names = "/" if path.startswith("/") else os.getcwd(), path.split("/")[::-1]
    links = 0
    while names and links <= _MOST_LINKS:
        yield (here := os.path.normpath(os.path.join(here, names.pop())))
        if names or follows:
            with contextlib.suppress(OSError):
                target = _read_link(here)
                here = "/" if target.startswith("/") else os.path.dirname(here)
                names += target.split("/")[::-1]
                links += 1


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(number := ctypes.get_errno(), os.strerror(number))
    return result
