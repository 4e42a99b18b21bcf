"""`cp`, and what `mv` shares with it."""

import contextlib
import errno
import re
import sys
from argparse import Namespace
from collections.abc import Iterator

from tfenv.cli._files import STANDARD, send_to_output, standard_input
from tfenv.cli._output import Failures, for_terminal
from tfenv.env import Env
from tfenv.errors import (
    InvalidArgumentError,
    from_errno,
    redact,
)
from tfenv.fs import _paths
from tfenv.fs._interface import ABSENT, Progress
from tfenv.fs._ops import trees
from tfenv.fs._ops.copies import CHUNK_BYTES
from tfenv.fs._transfer import copy_tree
from tfenv.fs._transfer.engine import is_current
from tfenv.fs._transfer.sources import Entry, stat_with_time

# These names lead to a file that the shell has opened, which a copy must not replace.
_DESCRIPTOR = re.compile(r"/dev/(null|tty|stdout|stderr|fd/\d+)|/proc/self/fd/\d+")


@contextlib.contextmanager
def progress_bar(path: str) -> Iterator[Progress | None]:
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


def inside(env: Env, directory: str, src: str) -> str:
    """Return the path that `src` gets in a directory, which is made if need be."""
    name = _paths.last_name(src)
    if src == STANDARD or name in ("", ".", "..") or "/" in name:
        raise InvalidArgumentError("The source has no name, so the copy needs one", filename=src)
    fs, path = env._files.resolve(directory)
    if not fs.capabilities.is_store and not trees.is_directory(fs, path):
        trees.create_dirs(fs, path)
    return _paths.join(directory, name)


def takes_many(env: Env, arguments: Namespace) -> bool:
    dst = arguments.destination
    if arguments.sources[1:] and not (dst.endswith("/") or env.is_directory(dst)):
        raise from_errno(errno.ENOTDIR, dst, "Several sources need a directory to go into")
    return bool(arguments.sources[1:])


class Destinations:
    """Keeps two sources of one command from going to the same place, where one would be lost."""

    def __init__(self) -> None:
        self._taken: set[str] = set()

    def claimed(self, path: str) -> str:
        if path in self._taken:
            raise from_errno(errno.EEXIST, path, "An earlier source has gone to this name")
        self._taken.add(path)
        return path


def run_cp(env: Env, arguments: Namespace) -> int:
    failures, taken, dst = Failures(), Destinations(), arguments.destination
    is_stream = dst == STANDARD or _DESCRIPTOR.fullmatch(dst)
    is_many = not is_stream and takes_many(env, arguments)
    for src in arguments.sources:
        with failures.reported():
            if dst == STANDARD:
                send_to_output(env, src)
            elif is_stream:
                with env.open(dst, "ab") as output:
                    send_to_output(env, src, output)
            elif src != STANDARD and env.stat(src).is_directory:
                if not arguments.recursive:
                    raise from_errno(errno.EISDIR, src, "Is a directory; use -r")
                # Whether `dst` exists plays no part, so the same command can be run again.
                is_into = is_many or dst.endswith("/") or _paths.split(dst)[1] in (".", "..")
                is_named = not src.endswith("/") and _paths.split(src)[1] not in (".", "..")
                target = taken.claimed(inside(env, dst, src)) if is_into and is_named else dst
                copy_directory(env, src, target, failures, update=arguments.update)
            else:
                is_into = dst.endswith("/") or env.is_directory(dst)
                target = taken.claimed(inside(env, dst, src)) if is_into else dst
                if src == STANDARD:
                    _copy_input(env, target)
                elif not (arguments.update and _is_up_to_date(env, src, target)):
                    with progress_bar(src) as progress:
                        env.copy_file(src, target, progress=progress)
    return failures.status


def copy_directory(
    env: Env, src: str, dst: str, failures: Failures, *, update: bool = False
) -> None:
    ends = *env._files.resolve(src), *env._files.resolve(dst)
    with progress_bar(src) as progress:
        copy_tree(
            *ends,
            env._new_batch,
            update=update,
            progress=progress,
            fails_on_links=True,
            on_failure=failures.add,
        )


def _copy_input(env: Env, dst: str) -> None:
    with env.open(dst, "wb", atomic=True) as file, progress_bar(dst) as progress:
        while data := standard_input().read1(CHUNK_BYTES):
            file.write(data)
            if progress:
                progress(file.tell(), 0)


def entry_at(env: Env, path: str) -> Entry:
    return Entry(path, "", *stat_with_time(*env._files.resolve(path)))


def _is_up_to_date(env: Env, src: str, dst: str) -> bool:
    try:
        copy = entry_at(env, dst)
    except ABSENT:
        return False
    return not copy.is_directory and is_current(entry_at(env, src), (copy.length, copy.mtime_nsec))
