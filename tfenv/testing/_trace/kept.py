"""Keeps a check honest when its states, trials or paths have outlived the loop that drew them."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path, PosixPath
from typing import Any

from tfenv.errors import FailedPreconditionError
from tfenv.testing._crash.variables import variables_holding
from tfenv.testing._trace.real_folder import way_to
from tfenv.testing._trace.scratch import is_in_a_lost_copy

_NO_PATHS = frozenset[str]()
_kept = weakref.WeakValueDictionary[int, Any]()


class CopyPath(PosixPath):
    """A path in a copy. Once that is gone, it raises where a plain one would find nothing."""


def check_is_there(path: Path) -> None:
    if is_in_a_lost_copy(str(path)):
        raise FailedPreconditionError(
            "This copy is gone: it lasts only until the next one is made, or the loop ends. Check"
            " each `path` in the loop that draws it, and not from a list",
            filename=str(path),
        )


def _loud(name: str) -> Callable[..., Any]:
    def method(self: Path, *arguments: Any, **options: Any) -> Any:
        check_is_there(self)
        return getattr(Path, name)(self, *arguments, **options)

    return method


for _name in {"exists", "glob", "is_dir", "is_file", "is_symlink", "rglob", "walk"} & {*dir(Path)}:
    setattr(CopyPath, _name, _loud(_name))


@contextlib.contextmanager
def guarding_those_kept() -> Iterator[Callable[[Any, set[str]], Any]]:
    """Give a function that notes a state or trial, with the real paths that it stands in for.

    Nothing of tfenv's runs between the turns of a loop over a list, so this listens for `open`.
    """
    drawn = weakref.WeakValueDictionary[int, Any]()

    def note(holder: Any, real_paths: set[str]) -> Any:
        holder._real_paths, drawn[id(holder)] = real_paths, holder
        return holder

    try:
        yield note
    finally:
        if len(drawn) > 1:  # Any loop leaves one behind in its variable.
            _kept.update(drawn)
            _listen()


def forget_those_kept() -> None:
    _kept.clear()


@functools.cache
def _listen() -> None:
    sys.addaudithook(_hear)


def _hear(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in ("open", "sqlite3.connect") or not _kept:
        return
    if event == "open" and arguments[2] & os.O_WRONLY:
        return
    try:
        way = list(way_to(os.fsdecode(arguments[0]), follows=True))
    except (TypeError, ValueError, OSError):  # It is no path, or the current directory is gone.
        return
    if not os.path.isabs(arguments[0]) and event == "open" and arguments[1] is None:
        return  # `os.open` does not tell of its `dir_fd`.
    if all(getattr(each(), "_real_paths", _NO_PATHS).isdisjoint(way) for each in _kept.valuerefs()):
        return
    for name, holder, is_in_turn in variables_holding(_kept, sys._getframe()):
        if is_in_turn and (touched := vars(holder)["_real_paths"].intersection(way)):
            raise FailedPreconditionError(
                f"A check read the real folder, which no cut or failure has touched, while `{name}`"
                " holds a kept state or trial. Name files from its `path`, in the loop that draws"
                f" it. If you mean the real folder, read it earlier, or `del {name}`",
                filename=min(touched),
            )
