"""Finds the line of the user's code that a thread is on."""

import functools
import linecache
import os
import sys
import sysconfig
from collections.abc import Iterator
from types import FrameType
from typing import NamedTuple

from tfenv._text import printable

_SIMULATOR = os.path.join(os.path.dirname(__file__), "_sim", "")
_TFENV = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_SCRIPTS = sysconfig.get_path("scripts") + os.sep
_TEST_RUNNER = ("_pytest", "execnet", "pluggy", "pytest", "xdist")
# This stand-in does all of the original's work, so no frame has the original's name.
_REWRITTEN = {"event_wait": "Event.wait"}


class Site(NamedTuple):
    """A line of source, and the library function that it is calling, if any."""

    filename: str
    line: int
    call: str = ""

    @property
    def is_users(self) -> bool:
        return is_users(self.filename)

    def place(self) -> str:
        """Name the file from the working directory, or a library's from where it is installed."""
        name = self.filename.rpartition(f"-packages{os.sep}")[2]
        if not _is_installed(self.filename):
            name = self.filename.removeprefix(_STANDARD_LIBRARY).removeprefix(_working_directory())
        return printable(f"{name}:{self.line}")

    def text(self) -> str:
        return printable(linecache.getline(self.filename, self.line).strip())

    def brief(self) -> str:
        return f"{os.path.basename(self.filename)}:{self.line}"

    def __str__(self) -> str:
        return f"{self.place()}: {self.text()}".removesuffix(": ")


class Program(NamedTuple):
    """A process or thread on none of the user's lines, and the line that started it, if one did.

    A library's own thread works for the line that its process's main thread is on `during` that.
    """

    command: str
    started_at: Site | None = None
    is_thread: bool = False
    during: Site | None = None

    def brief(self) -> str:
        return self.during.brief() if self.during else self.command

    def __str__(self) -> str:
        if self.during:
            return f"by another {'thread' if self.is_thread else 'client'}, during {self.during}"
        start = f", started at {self.started_at}" if self.started_at else ""
        return f"by {'a thread of ' * self.is_thread}`{self.command}`{start}"


Origin = Site | Program


@functools.lru_cache(maxsize=4096)
def is_users(filename: str) -> bool:
    """Tell whether a file is outside the standard library, tfenv and installed packages."""
    return not (
        _is_installed(filename)
        or filename.startswith((_STANDARD_LIBRARY, _TFENV, _SCRIPTS, "<frozen "))
    )


def is_simulator(filename: str) -> bool:
    return filename.startswith(_SIMULATOR)


@functools.lru_cache(maxsize=4096)
def is_other_package(filename: str) -> bool:
    """Tell whether a file is an installed package's, other than tfenv's and the test runner's."""
    is_runner = any(f"{os.sep}{name}{os.sep}" in filename for name in _TEST_RUNNER)
    return _is_installed(filename) and not (is_runner or filename.startswith(_TFENV))


def package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def runs_users_code(frame: FrameType) -> bool:
    filename = frame.f_code.co_filename
    if filename == "<string>":  # Generated code has this name, and so has `python -c`.
        return frame.f_globals.get("__name__") == "__main__" and "__file__" not in frame.f_globals
    return is_users(filename)


def site_of(frame: FrameType | None) -> Site | None:
    """Return the innermost line of the user's, or failing that, of an installed package."""
    fallback = None
    call = ""
    for each in stack(frame):
        filename = each.f_code.co_filename
        if runs_users_code(each):
            return Site(filename, each.f_lineno, call)
        if fallback is None and is_other_package(filename):
            fallback = Site(filename, each.f_lineno, call)
        call = name_of_call(each) or call
    return fallback


def name_of_call(frame: FrameType) -> str | None:
    """Return the name that a reader knows a frame's function by. The simulator's own have none."""
    name = frame.f_code.co_qualname
    return _REWRITTEN.get(name) if is_simulator(frame.f_code.co_filename) else name


def stack(frame: FrameType | None) -> Iterator[FrameType]:
    """Yield a frame and its callers, innermost first."""
    while frame is not None:
        yield frame
        frame = frame.f_back


def frame_of(thread_ident: int | None) -> FrameType | None:
    return sys._current_frames().get(thread_ident or 0)


def _is_installed(filename: str) -> bool:
    return f"{os.sep}site-packages{os.sep}" in filename or "/dist-packages/" in filename


def _working_directory() -> str:
    try:
        return os.getcwd() + os.sep
    except FileNotFoundError:  # The test has deleted its working directory.
        return ""
