"""`cp`, `mv` and `sync`, which turn their arguments into pairs for the engine."""

import contextlib
import errno
import re
import sys
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

from tfenv.cli._files import STANDARD, send_to_output, standard_input
from tfenv.cli._output import Failures, for_terminal, print_error, print_line
from tfenv.env import Env
from tfenv.errors import (
    InvalidArgumentError,
    from_errno,
    redact,
)
from tfenv.fs import _paths
from tfenv.fs._interface import Progress
from tfenv.fs._ops import trees
from tfenv.fs._ops.copies import CHUNK_BYTES
from tfenv.fs._transfer import failures as engine_failures
from tfenv.fs._transfer.engine import Copy
from tfenv.fs._transfer.files import type_by_name
from tfenv.fs._transfer.mirrors import Mirror, Update
from tfenv.fs._transfer.moves import Move
from tfenv.fs._transfer.plans import Item, Pair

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


@contextlib.contextmanager
def _reporting(failures: Failures, name: str) -> Iterator[dict[str, Any]]:
    """Give the arguments with which the engine shows its progress and each failure."""
    with failures.reported(), progress_bar(name) as progress:
        yield {"progress": progress, "failures": engine_failures.Failures(failures.add)}


def run_cp(env: Env, arguments: Namespace) -> int:
    failures, dst = Failures(), arguments.destination
    pairs: list[Pair] = []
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
                target = inside(env, dst, src) if is_into and is_named else dst
                pairs.append(env._pair(src, target, is_tree=True))
            else:
                target = (
                    inside(env, dst, src) if dst.endswith("/") or env.is_directory(dst) else dst
                )
                if src == STANDARD:
                    _copy_input(env, target)
                else:
                    pairs.append(env._pair(src, target, is_tree=False))
    if pairs:
        with _reporting(failures, pairs[0].src) as details:
            (Update if arguments.update else Copy)(env._transfer_tools(), **details).run(pairs)
    return failures.status


def _copy_input(env: Env, dst: str) -> None:
    has_types = env._files.resolve(dst)[0].capabilities.keeps_attributes
    opened = env.open(dst, "wb", atomic=True, content_type=type_by_name(dst) if has_types else None)
    with opened as file, progress_bar(dst) as progress:
        while data := standard_input().read1(CHUNK_BYTES):
            file.write(data)
            if progress:
                progress(file.tell(), 0)


def run_mv(env: Env, arguments: Namespace) -> int:
    failures, dst = Failures(), arguments.destination
    pairs: list[Pair] = []
    if STANDARD in (*arguments.sources, dst):
        raise InvalidArgumentError("Standard input and output cannot be moved; use cp")
    is_into = takes_many(env, arguments) or dst.endswith("/") or env.is_directory(dst)
    for src in arguments.sources:
        with failures.reported():
            fs, path = env._files.resolve(src)
            is_link = fs.read_link(path.rstrip("/") or path) is not None
            if is_link and path.endswith("/"):
                raise from_errno(errno.ENOTDIR, src, "Is a link; name it without the slash")
            is_tree = not is_link and fs.stat(path).is_directory
            pairs.append(env._pair(src, inside(env, dst, src) if is_into else dst, is_tree=is_tree))
    with _reporting(failures, dst) as details:
        move = Move(env._transfer_tools(), **details)
        try:
            move.run(pairs)
        finally:
            # The same command would now take the copy for a directory to move into.
            for pair in move.unfinished:
                old, new = redact(pair.src), redact(pair.destination)
                print_error(
                    f"Nothing of {old!r} is deleted. To finish, copy it to {new!r} with"
                    " cp -r --update, and then use rm -r"
                )
    return failures.status


def run_sync(env: Env, arguments: Namespace) -> int:
    failures, seen = Failures(), 0

    def count(item: Item) -> None:
        nonlocal seen
        seen += item.entry.kind != "directory"

    choices = {name: getattr(arguments, name) for name in ("delete", "exclude", "dry_run")}
    mirror = None
    with _reporting(failures, arguments.source) as details:
        mirror = Mirror(env._transfer_tools(), on_done=count, **choices, **details)
        mirror.mirror(env._pair(arguments.source, arguments.destination, is_tree=True))
    if mirror is None or (failures.status and not seen):
        return failures.status
    copied, deleted = map(sorted, mirror.result)
    if arguments.dry_run:
        for action, names in ("copy", copied), ("delete", deleted):
            for name in names:
                print_line(f"{action} {name}")
    counts = f"{len(copied)} copied, {len(deleted)} deleted, {max(seen - len(copied), 0)} unchanged"
    print_line(
        counts + ", with failures" * bool(failures.status) + " (a dry run)" * arguments.dry_run
    )
    return failures.status
