"""The installed packages that an exploration counts as the user's code."""

import contextlib
import importlib.util
import os
import traceback
from collections.abc import Iterable, Iterator
from types import FrameType

from tfenv import _fork, _interrupts
from tfenv.errors import InvalidArgumentError
from tfenv.testing import _source
from tfenv.testing._source import Site

_TFENV_TESTING = os.path.dirname(os.path.dirname(__file__)) + os.sep
# The last two run more lines in a process's first run than in later ones, which would not replay.
_NEVER_FOLLOWED = (_TFENV_TESTING, _fork.__file__, _interrupts.__file__)


class _Named:
    paths: tuple[str, ...] = ()


_named = _Named()


def paths_of(names: Iterable[str]) -> tuple[str, ...]:
    """Return the folder or the file of each package, which is not imported for that."""
    paths: list[str] = []
    for name in names:
        try:
            spec = importlib.util.find_spec(name)
        except (ImportError, AttributeError, TypeError, ValueError):
            spec = None
        if spec is None:
            raise InvalidArgumentError(
                f"packages has {name!r}, but nothing of that name can be imported; give the name"
                " that `import` takes"
            )
        if spec.submodule_search_locations:
            paths += [os.path.join(folder, "") for folder in spec.submodule_search_locations]
        elif spec.origin and spec.origin.endswith(".py"):
            paths.append(spec.origin)
        else:
            raise InvalidArgumentError(f"packages has {name!r}, which has no Python source")
    return tuple(paths)


@contextlib.contextmanager
def following(paths: tuple[str, ...]) -> Iterator[None]:
    _named.paths = paths
    try:
        yield
    finally:
        _named.paths = ()


def is_followed(frame: FrameType) -> bool:
    """Tell whether a frame runs the user's code, or a named package's."""
    return _source.runs_users_code(frame) or _is_named(frame.f_code.co_filename)


def is_shown(filename: str) -> bool:
    """Tell whether a report names a file's lines. It leaves out the standard library and tfenv."""
    return _source.is_users(filename) or _is_named(filename) or _source.is_other_package(filename)


def library_site(frame: FrameType | None) -> Site | None:
    """Return the innermost line of a package that the user's innermost line has called into."""
    call = ""
    for each in _source.stack(frame):
        filename = each.f_code.co_filename
        if _source.runs_users_code(each):
            break
        if is_shown(filename):
            return Site(filename, each.f_lineno, call)
        call = _source.name_of_call(each) or call
    return None


def site_of_error(error: BaseException) -> Site | None:
    """Return the innermost followed line in an exception's traceback."""
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        if is_followed(frame):
            return Site(frame.f_code.co_filename, line)
    return None


def _is_named(filename: str) -> bool:
    return filename.startswith(_named.paths) and not filename.startswith(_NEVER_FOLLOWED)
