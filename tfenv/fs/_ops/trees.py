"""Operations on directory trees. None of them recurses, so depth is no limit."""

from __future__ import annotations

import contextlib
import errno
import functools
from collections.abc import Callable, Iterator
from typing import TypeVar

from tfenv import _cancellation
from tfenv.errors import (
    AlreadyExistsError,
    DeadlineExceededError,
    FailedPreconditionError,
    InvalidArgumentError,
    NotFoundError,
    OpError,
    UnavailableError,
    from_errno,
)
from tfenv.fs import _paths
from tfenv.fs._interface import ABSENT, DirEntry, FileSystem
from tfenv.fs._ops import held_trees, listings
from tfenv.fs._ops.walk import walk
from tfenv.fs._schemes import row_of

T = TypeVar("T")


def exists(fs: FileSystem, path: str) -> bool:
    try:
        fs.stat(path)
    except ABSENT:
        return False
    return True


def is_directory(fs: FileSystem, path: str) -> bool:
    try:
        return fs.stat(path).is_directory
    except ABSENT:
        return False


def is_writable_dir(fs: FileSystem, path: str) -> bool:
    return is_directory(fs, path) and not fs.describe(path).is_read_only


def ask_nearest(fs: FileSystem, path: str, ask: Callable[[str], T], *, missing_ok: bool) -> T:
    """Ask about `path`, or with `missing_ok` about the place where it would be created."""
    while True:
        try:
            return ask(path)
        except ABSENT:
            if not missing_ok or not path or _paths.parent(path) == path:
                raise
            path = _paths.parent(_paths.follow_links(fs.read_link, path))


def create_dirs(fs: FileSystem, path: str) -> None:
    missing = []
    while True:
        try:
            ensure_dir(fs, path)
            break
        except NotFoundError:
            is_bucket = _paths.scheme_of(path) and _paths.has_one_segment(path)
            if not path or _paths.parent(path) == path or is_bucket:
                raise
            missing.append(path)
            path = _paths.parent(path)
    for path in reversed(missing):
        ensure_dir(fs, path)


def ensure_dir(fs: FileSystem, path: str) -> None:
    try:
        fs.create_dir(path)
    except AlreadyExistsError:
        if not is_directory(fs, path):
            raise from_errno(errno.ENOTDIR, path) from None


def is_taken(fs: FileSystem, path: str) -> bool:
    """Say whether anything has this name, even a link to nothing."""
    return fs.read_link(path) is not None or exists(fs, path)


def delete(fs: FileSystem, path: str, remove: Callable[[str], None], *, missing_ok: bool) -> None:
    try:
        remove(path)
    except NotFoundError:
        if not missing_ok:
            raise
    except NotADirectoryError:  # Either the path lies below a file, or it is a file itself.
        if not missing_ok or is_taken(fs, path):
            raise


def delete_recursively(fs: FileSystem, path: str) -> None:
    prefix, rest = _paths.split_scheme(path)
    if not path:
        raise InvalidArgumentError("Refusing to delete an empty path")
    if _paths.split(path)[1] in (".", ".."):
        raise InvalidArgumentError("Refusing to delete a path that ends in . or ..", filename=path)
    # With a slash at its end, a link would name its target.
    top = prefix + (rest.rstrip("/") or rest)
    refuse_root(fs, top, path)
    with leaving_the_top():
        top = path if top != path and _needs_its_slash(fs, top) else top
    if not fs.try_delete_tree(top):
        with held_trees.holding():
            _delete_entry_by_entry(fs, top)


def refuse_root(fs: FileSystem, path: str, shown_path: str = "") -> None:
    with leaving_the_top():
        is_root = fs.is_root(path)
    if is_root:
        reason = "Refusing to delete a filesystem root or bucket"
        raise InvalidArgumentError(reason, filename=shown_path or path)


def _needs_its_slash(fs: FileSystem, top: str) -> bool:
    """Say whether this may be a store, where a file can have the directory's name too."""
    if not (scheme := _paths.scheme_of(top)) or fs.read_link(top) is not None:
        return False
    row = row_of(scheme)
    return bool(row and row.key_rules) or fs.capabilities.is_store or is_directory(fs, top + "/")


@contextlib.contextmanager
def leaving_the_top() -> Iterator[None]:
    """Count the top as undeleted if the block, which prepares a recursive deletion, fails."""
    try:
        yield
    except OpError as error:
        error.undeleted_dirs = 1
        raise


def incomplete_deletion(first: OpError, files: int, directories: int) -> OpError:
    """Add to the first failure of a recursive deletion the count of what is left."""
    reason = f"{first.strerror} (left undeleted: {files} files, {directories} directories)"
    first._describe(reason, first.filename)
    first.undeleted_files, first.undeleted_dirs = files, directories
    return first


def is_untidy(key: str) -> bool:
    return not {"", ".", ".."}.isdisjoint(key.removesuffix("/").split("/"))


def delete_emptied(fs: FileSystem, path: str) -> None:
    """Remove a directory whose contents have been deleted, unless it has gone with them."""
    # On a store its name may now mean a file or, if it is untidy, another directory.
    is_odd = _paths.scheme_of(path) and is_untidy(_paths.split_scheme(path)[1])
    others = (FailedPreconditionError, InvalidArgumentError) if is_odd else ()
    with contextlib.suppress(*ABSENT, *others):
        fs.delete_dir(path)


def _unlisted_files(fs: FileSystem, top: str) -> list[str]:
    """Name the files below a store's directory, such as `d//x`, that no `list_dir` shows."""
    tree = listings.paged_tree(fs, top) if fs.capabilities.is_store else None
    start = len(_paths.join(top, ""))
    return [f.path for f in tree or () if not f.is_directory and is_untidy(f.path[start:])]


def _delete_entry_by_entry(fs: FileSystem, top: str) -> None:
    with leaving_the_top():
        is_tree = fs.read_link(top.rstrip("/")) is None and fs.stat(top).is_directory
        unlisted = _unlisted_files(fs, top) if is_tree else []
    failures: list[OpError] = []

    def failed(delete: Callable[[str], None], path: str) -> bool:
        _cancellation.check()
        # Waiting out a lost server once for each entry would take for ever.
        if failures and isinstance(failures[-1], UnavailableError | DeadlineExceededError):
            return True
        try:
            delete(path)
        except NotFoundError:
            pass
        except OpError as error:
            failures[1:] = [error]  # Only the first and the latest failure matter.
            return True
        return False

    def listed(directory: str) -> list[DirEntry]:
        entries: list[DirEntry] = []
        failed(lambda path: entries.extend(fs.list_dir(path)), directory)
        return entries

    directories, files_left = [], 0 if is_tree else int(failed(fs.delete_file, top))
    for folder in walk(listed, top, must_be_whole=False) if is_tree else ():
        directories.append(folder.path)
        for name, is_directory, is_link in sorted(folder.entries):
            if is_link or not is_directory:
                files_left += failed(fs.delete_file, _paths.join(folder.path, name))
    files_left += sum(failed(fs.delete_file, path) for path in unlisted)
    delete_dir = functools.partial(delete_emptied, fs)
    directories_left = sum(failed(delete_dir, path) for path in reversed(directories))
    if files_left or directories_left:
        raise incomplete_deletion(failures[0], files_left, directories_left)
