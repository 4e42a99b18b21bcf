"""The commands that copy and move: `cp` and `mv`."""

import contextlib
import errno
import os
import sys
import urllib.parse
from argparse import Namespace
from collections.abc import Iterator

from tfenv.cli._files import STANDARD, send_to_output, standard_input
from tfenv.cli._output import Failures, for_terminal
from tfenv.env import Env
from tfenv.errors import (
    AbortedError,
    InvalidArgumentError,
    NotFoundError,
    OpError,
    from_errno,
    redact,
)
from tfenv.fs import _paths
from tfenv.fs._interface import ABSENT, Progress
from tfenv.fs._ops import trees
from tfenv.fs._ops.batches import map_side_by_side
from tfenv.fs._ops.copies import CHUNK_BYTES
from tfenv.fs._tree_copy import copy_tree
from tfenv.fs._tree_copy.copier import is_current
from tfenv.fs._tree_copy.sources import Entry, Source, stat_with_time


@contextlib.contextmanager
def _progress_bar(path: str) -> Iterator[Progress | None]:
    if not (sys.stderr and sys.stderr.isatty()):
        yield None
        return
    from tqdm import tqdm

    name = for_terminal(_paths.split(redact(path))[1])[-30:]
    with tqdm(desc=name, unit="B", unit_scale=True, unit_divisor=1024, dynamic_ncols=True) as bar:

        def show(done: int, total: int) -> None:
            bar.total = total or None
            bar.update(done - bar.n)

        yield show


def _inside(env: Env, directory: str, src: str) -> str:
    """Return the path that `src` gets in a directory, which is made if need be."""
    name = _paths.split(src)[1]
    if _paths.is_web_address(src):
        name = urllib.parse.unquote(_paths.split(urllib.parse.urlsplit(src).path)[1])
    if src == STANDARD or name in ("", ".", "..") or "/" in name:
        raise InvalidArgumentError("The source has no name, so the copy needs one", filename=src)
    fs, path = env._files.resolve(directory)
    if not fs.stages_writes() and not trees.is_directory(fs, path):
        trees.create_dirs(fs, path)
    return _paths.join(directory, name)


def _takes_many(env: Env, arguments: Namespace) -> bool:
    dst = arguments.destination
    if arguments.sources[1:] and not (dst.endswith("/") or env.is_directory(dst)):
        raise from_errno(errno.ENOTDIR, dst, "Several sources need a directory to go into")
    return bool(arguments.sources[1:])


class _Destinations:
    """Keeps two sources of one command from going to the same place, where one would be lost."""

    def __init__(self) -> None:
        self._taken: set[str] = set()

    def claimed(self, path: str) -> str:
        if path in self._taken:
            raise from_errno(errno.EEXIST, path, "An earlier source has gone to this name")
        self._taken.add(path)
        return path


def run_cp(env: Env, arguments: Namespace) -> int:
    failures, taken, dst = Failures(), _Destinations(), arguments.destination
    is_many = dst != STANDARD and _takes_many(env, arguments)
    for src in arguments.sources:
        with failures.reported():
            if dst == STANDARD:
                send_to_output(env, src)
            elif src != STANDARD and env.stat(src).is_directory:
                if not arguments.recursive:
                    raise from_errno(errno.EISDIR, src, "Is a directory; use -r")
                # Whether `dst` exists plays no part, so the same command can be run again.
                is_into = is_many or dst.endswith("/") or _paths.split(dst)[1] in (".", "..")
                is_named = not src.endswith("/") and _paths.split(src)[1] not in (".", "..")
                target = taken.claimed(_inside(env, dst, src)) if is_into and is_named else dst
                _copy_tree(env, src, target, failures, update=arguments.update)
            else:
                is_into = dst.endswith("/") or env.is_directory(dst)
                target = taken.claimed(_inside(env, dst, src)) if is_into else dst
                if src == STANDARD:
                    _copy_input(env, target)
                elif not (arguments.update and _is_up_to_date(env, src, target)):
                    with _progress_bar(src) as progress:
                        env.copy_file(src, target, progress=progress)
    return failures.status


def _copy_tree(env: Env, src: str, dst: str, failures: Failures, *, update: bool = False) -> None:
    ends = *env._files.resolve(src), *env._files.resolve(dst)
    with _progress_bar(src) as progress:
        copy_tree(*ends, env._new_batch, update=update, progress=progress, on_failure=failures.add)


def _copy_input(env: Env, dst: str) -> None:
    with env.open(dst, "wb", atomic=True) as file, _progress_bar(dst) as progress:
        while data := standard_input().read(CHUNK_BYTES):
            file.write(data)
            if progress:
                progress(file.tell(), 0)


def _entry(env: Env, path: str) -> Entry:
    return Entry(path, "", *stat_with_time(*env._files.resolve(path)))


def _is_up_to_date(env: Env, src: str, dst: str) -> bool:
    try:
        copy = _entry(env, dst)
    except ABSENT:
        return False
    return not copy.is_directory and is_current(_entry(env, src), (copy.length, copy.mtime_nsec))


def run_mv(env: Env, arguments: Namespace) -> int:
    failures, taken, dst = Failures(), _Destinations(), arguments.destination
    if STANDARD in (*arguments.sources, dst):
        raise InvalidArgumentError("Standard input and output cannot be moved; use cp")
    is_into = _takes_many(env, arguments) or dst.endswith("/") or env.is_directory(dst)
    for src in arguments.sources:
        with failures.reported():
            if not trees.is_taken(*env._files.resolve(src)):
                raise from_errno(errno.ENOENT, src)
            target = taken.claimed(_inside(env, dst, src)) if is_into else dst
            try:
                env.rename_file(src, target)
            except OpError as error:
                if error.errno != errno.EXDEV:
                    raise
                _move_across(env, src, target, failures)
    return failures.status


def _move_across(env: Env, src: str, dst: str, failures: Failures) -> None:
    """Copy, make the copy durable, and delete only the files that have not changed meanwhile."""
    fs, top = env._files.resolve(src)
    if fs.describe(top).is_read_only:
        raise from_errno(errno.EROFS, src)
    if fs.read_link(top.rstrip("/")) is not None:
        raise InvalidArgumentError("A link cannot move to another filesystem", filename=src)
    if not (before := _entry(env, src)).is_directory:
        with _progress_bar(src) as progress:
            env.copy_file(src, dst, progress=progress)
        _sync(env, dst)
        if _entry(env, src) != before:
            raise AbortedError("The file changed while it was copied, so it stays", filename=src)
        env.delete_file(src)
        return
    trees.refuse_root(fs, top)
    if _paths.split(top)[1] in (".", ".."):
        raise InvalidArgumentError("Refusing to move a path that ends in . or ..", filename=src)
    if env.is_directory(dst) and env.get_children(dst):
        raise from_errno(errno.ENOTEMPTY, dst)
    copied = set(Source(fs, top).entries(None))
    _copy_tree(env, src, dst, failures)
    _sync(env, dst)
    files = [each for each in Source(fs, top).entries(None) if each in copied]
    paths = [each.path for each in files if not each.is_directory]
    map_side_by_side(fs.delete_file, paths, env._new_batch)
    with contextlib.suppress(NotFoundError):  # A store's directory goes with its last file.
        for directory in reversed([row[0] for row in env.walk(src)]):
            env.delete_dir(directory, missing_ok=True)


def _sync(env: Env, path: str) -> None:
    if type(env) is Env and env._files.resolve(path)[0] is env.get_file_system("file"):
        os.sync()  # A copy syncs nothing, and one call here is quicker than one for each file.
