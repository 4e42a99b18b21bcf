"""`mv`."""

import contextlib
import errno
import os
from argparse import Namespace

from tfenv.cli._copying import (
    Destinations,
    copy_directory,
    entry_at,
    inside,
    progress_bar,
    takes_many,
)
from tfenv.cli._files import STANDARD
from tfenv.cli._output import Failures, print_error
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
from tfenv.fs._local import LocalFileSystem
from tfenv.fs._ops import copies, trees
from tfenv.fs._ops.atomic import TEMPORARY_PREFIX
from tfenv.fs._ops.batches import map_side_by_side
from tfenv.fs._transfer.sources import Source


def run_mv(env: Env, arguments: Namespace) -> int:
    failures, taken, dst = Failures(), Destinations(), arguments.destination
    if STANDARD in (*arguments.sources, dst):
        raise InvalidArgumentError("Standard input and output cannot be moved; use cp")
    is_into = takes_many(env, arguments) or dst.endswith("/") or env.is_directory(dst)
    for src in arguments.sources:
        with failures.reported():
            if not trees.is_taken(*env._files.resolve(src)):
                raise from_errno(errno.ENOENT, src)
            target = taken.claimed(inside(env, dst, src)) if is_into else dst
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
    if not (before := entry_at(env, src)).is_directory:
        _refuse_same_file(env, src, dst)
        with progress_bar(src) as progress:
            env.copy_file(src, dst, progress=progress)
        _sync(env, dst)
        if entry_at(env, src) != before:
            raise AbortedError("The file changed while it was copied, so it stays", filename=src)
        env.delete_file(src)
        return
    if fs.is_root(top) or _paths.split(top)[1] in (".", ".."):
        reason = "Refusing to move a root, a bucket, or a path that ends in . or .."
        raise InvalidArgumentError(reason, filename=src)
    if env.is_directory(dst) and env.get_children(dst):
        raise from_errno(errno.ENOTEMPTY, dst)
    copied = set(Source(fs, top).entries(None))
    try:
        copy_directory(env, src, dst, failures)
    except BaseException:
        # The same command would now take `dst` for a directory to move into.
        print_error(
            f"Nothing is deleted. To finish, copy {redact(src)!r} to {redact(dst)!r} with"
            " cp -r --update, and then use rm -r"
        )
        raise
    _sync(env, dst)
    files = [each for each in Source(fs, top).entries(None) if each in copied]
    paths = [each.path for each in files if not each.is_directory]
    map_side_by_side(fs.delete_file, paths, env._new_batch)
    with contextlib.suppress(NotFoundError):  # A store's directory goes with its last file.
        for directory in reversed([row[0] for row in env.walk(src)]):
            env.delete_dir(directory, missing_ok=True)


def _refuse_same_file(env: Env, src: str, dst: str) -> None:
    """Look for one directory behind two filesystems, as with a shared home folder over SFTP."""
    (fs, old), (other, new) = env._files.resolve(src), env._files.resolve(dst)
    if not trees.exists(other, new):
        return
    here, there = _paths.parent(old), _paths.split(_paths.follow_links(other.read_link, new))
    if there[1].casefold() != _paths.split(old)[1].casefold():
        return
    probe = TEMPORARY_PREFIX + os.urandom(8).hex()
    copies.write_file(other, _paths.join(there[0], probe), b"")
    try:
        if trees.exists(fs, _paths.join(here, probe)):
            raise InvalidArgumentError("Cannot move a file onto itself", filename=src)
    finally:
        other.delete_file(_paths.join(there[0], probe))


def _sync(env: Env, top: str) -> None:
    """Make a copied file or tree survive power loss, with the directories above it."""
    fs, path = env._files.resolve(top)
    if type(fs) is LocalFileSystem:
        os.sync()  # One call is quicker than one for each file, and needs no right to write.
    elif not fs.capabilities.stages_writes:
        rows = list(env.walk(top)) if env.is_directory(top) else []
        files = [_paths.join(row[0], name) for row in rows for name in row[2]] if rows else [top]
        for each in files:
            with env.new_appendable_file(each) as file:
                file.sync()
        for directory, _, _ in rows:
            env.sync_dir(directory)
        while (parent := _paths.parent(path)) != path and not fs.is_root(path):
            fs.sync_dir(path := parent)
