"""The functions of `tf.io.gfile`."""

from __future__ import annotations

import errno
import os
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from tfenv._interrupts import import_whole
from tfenv.env import Env
from tfenv.errors import (
    AlreadyExistsError,
    NotFoundError,
    OpError,
    PermissionDeniedError,
    UnimplementedError,
    from_errno,
)
from tfenv.fs import DirEntry, FileStatistics
from tfenv.fs._ops.walk import walk as walk_tree
from tfenv.fs._paths import PathLike, scheme_of, split_scheme, to_text

T = TypeVar("T")
_Row = tuple[str, list[str], list[str]]

_NAMES_NOTHING = (errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG)
_WILDCARD = re.compile(r"[*?\[\\]")
_WHOLE_DOUBLE_STAR = re.compile(r"(?<![^/])\*\*(?![^/])")


def clean(path: PathLike) -> str:
    """Tidy a plain path as text, as TensorFlow does: `f/` is `f`, and so is `missing/../f`."""
    text = to_text(path)
    prefix, rest = split_scheme(text)
    scheme = scheme_of(text)
    if not rest or scheme in ("file", "http", "https"):
        return text
    if not scheme:
        return posixpath.normpath(rest)
    return prefix + (rest.rstrip("/") or rest)  # A `..` must not turn into another key.


def _find(path: PathLike) -> FileStatistics | None:
    try:
        return stat(path)
    except OpError as error:
        if isinstance(error, NotFoundError) or error.errno in _NAMES_NOTHING:
            return None
        raise


def exists(path: PathLike) -> bool:
    """Say whether a file or directory is there. A failure to find out is an error."""
    return _find(path) is not None


def isdir(path: PathLike) -> bool:
    """Say whether a directory is there. Under an unknown scheme none is."""
    try:
        found = _find(path)
    except UnimplementedError:
        return False
    return found is not None and found.is_directory


def stat(path: PathLike) -> FileStatistics:
    """Return a path's `length`, `mtime_nsec` and `is_directory`, following links."""
    return Env.default().stat(clean(path))


def listdir(path: PathLike) -> list[str]:
    """Return the bare names in a directory. For anything else it is `NotFoundError`."""
    return _listing(Env.default().get_children, path)


def _listing(read: Callable[[str], T], path: PathLike) -> T:
    try:
        return read(clean(path))
    except OpError as error:
        if error.errno in _NAMES_NOTHING:
            raise NotFoundError("Could not find a directory", filename=to_text(path)) from error
        raise


def mkdir(path: PathLike) -> None:
    """Make one directory, unless it exists."""
    try:
        if name := clean(path):
            Env.default().create_dir(name)
    except AlreadyExistsError:
        if not isdir(path):
            raise


def makedirs(path: PathLike) -> None:
    """Make a directory and its missing parents, unless it exists."""
    if name := clean(path):
        Env.default().recursively_create_dir(name)


def remove(path: PathLike) -> None:
    """Delete a file or a link."""
    Env.default().delete_file(clean(path))


def rmtree(path: PathLike) -> None:
    """Delete a tree, a file or a link, by the rules of `Env.delete_recursively`."""
    name = clean(path)
    try:
        if name:
            return Env.default().delete_recursively(name)
    except OpError as error:
        if error.errno not in _NAMES_NOTHING or exists(name):
            raise
    raise from_errno(errno.ENOENT, name)


def rename(src: PathLike, dst: PathLike, overwrite: bool = False) -> None:
    """Move a file or directory within one filesystem."""
    _refuse_existing(dst, overwrite)
    Env.default().rename_file(clean(src), clean(dst), overwrite=overwrite)


def copy(src: PathLike, dst: PathLike, overwrite: bool = False) -> None:
    """Copy a file, across schemes too. If it fails, `dst` is as it was."""
    _refuse_existing(dst, overwrite)
    Env.default().copy_file(clean(src), clean(dst), overwrite=overwrite)


def _refuse_existing(dst: PathLike, overwrite: bool) -> None:
    # TensorFlow reports this before it looks at the source.
    if not overwrite and exists(dst):
        raise from_errno(errno.EEXIST, to_text(dst))


def glob(pattern: PathLike | Iterable[PathLike]) -> list[str]:
    """Return the paths that match a pattern, or each of several. `**` means the same as `*`.

    If the directory before the first wildcard may not be read, that is an error. One that a
    wildcard leads to, such as `lost+found`, is skipped as in TensorFlow, with a warning in the log.
    `Env.get_matching_paths` skips none.
    """
    import_whole("tfenv.fs._ops.patterns")
    from tfenv.fs._ops.patterns import matching_paths

    if isinstance(pattern, Iterable) and not isinstance(pattern, str | bytes | os.PathLike):
        return [path for each in pattern for path in glob(each)]
    text = to_text(pattern)
    if not _WILDCARD.search(text):
        return [text] if exists(text) else []
    if _WILDCARD.search(text.partition("/")[0]):
        text = "./" + text
    text = _WHOLE_DOUBLE_STAR.sub("*", text).rstrip("/")
    refusals: list[OpError] = []
    matches = matching_paths(*Env.default()._files.resolve(text), text, refusals.append)
    if refusals:
        import_whole("tfenv.fs._log")
        from tfenv.fs._log import logger

        if not matches and _is_refused(_WILDCARD.split(text)[0].rpartition("/")[0] + "/"):
            raise refusals[0]
        for error in refusals:
            logger.warning("gfile skips what it may not read: %s", error.message)
    return matches


def _is_refused(directory: str) -> bool:
    try:
        listdir(directory)
    except OpError as error:
        return isinstance(error, PermissionDeniedError)
    return False


def walk(
    top: PathLike, topdown: bool = True, onerror: Callable[[OpError], object] | None = None
) -> Iterator[_Row]:
    """Yield `(directory, subdirectories, files)` for a tree, following links.

    A directory that is missing or may not be read is passed to `onerror` and skipped. Without
    `onerror`, a refusal is raised, as other failures always are.
    """
    env = Env.default()
    fs, _ = env._files.resolve(top)
    lister = fs.try_lister() or fs.list_dir

    def list_dir(directory: str) -> list[DirEntry] | None:
        try:
            return _listing(lambda path: lister(env._files.resolve(path)[1]), directory)
        except (NotFoundError, PermissionDeniedError) as error:
            if onerror:
                onerror(error)
            elif isinstance(error, PermissionDeniedError):
                raise
            return None

    for folder in walk_tree(list_dir, to_text(top), top_down=topdown, follows_links=True):
        yield folder.path, folder.directories, folder.files


def join(path: PathLike, *paths: PathLike) -> str:
    """Join the parts of a path or URL, starting again at an absolute one."""
    first, *rest = (each if type(each) is str else to_text(each) for each in (path, *paths))
    return posixpath.join(first, *rest)


def get_registered_schemes() -> list[str]:
    """Return the schemes that can be used, with an empty string for plain paths."""
    return ["", *Env.default().registered_schemes()]
