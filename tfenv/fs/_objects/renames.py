"""Renaming on a store: a copy, and then a deletion of just what was copied."""

from __future__ import annotations

import contextlib
import errno

from tfenv.errors import (
    AbortedError,
    FailedPreconditionError,
    InvalidArgumentError,
    OpError,
    PermissionDeniedError,
    from_errno,
    naming,
)
from tfenv.fs._objects import deletions, names
from tfenv.fs._objects.changes import Changes
from tfenv.fs._objects.checks import ConflictChecks
from tfenv.fs._objects.store import Expect, Object, Store


def rename(
    store: Store, checks: ConflictChecks, changes: Changes, src: str, dst: str, *, overwrite: bool
) -> None:
    with naming(src):
        old = names.name_below_root(store, src)
        source = names.find(store, old, as_directory=src.endswith("/"))
        is_tree = source.is_directory and not store.is_link(old)
    with naming(dst):
        new = names.name_below_root(store, dst)
        if names.are_one(store, old, new):
            if not overwrite:
                raise from_errno(errno.EEXIST)
            return
    with naming(src):
        names.refuse_other_spelling(store, src, old)
    with naming(dst):
        if is_tree:
            _check_directory_move(store, old, new, dst, overwrite=overwrite)
            checks.refuse_file_above(new)
        else:
            _check_file_move(store, checks, new, dst, overwrite=overwrite)
        changes.note(old)
        changes.note(new)
        if store.move(old, new):
            return
        mover = store.for_operation("rename", dst, src)
        if is_tree:  # Every object is copied before any is deleted.
            moved = sorted(store.listing(old + "/", recursive=True), key=lambda found: found.name)
            moves = [(found, new + found.name[len(old) :]) for found in moved or [source]]
            for _, name in moves:
                checks.forget(name)
            mover.copy_many(moves)
        else:
            moved = [source]
            mover.copy_to_move(source, new, Expect.ANYTHING if overwrite else Expect.NOTHING)
    with naming(src):
        _delete_unchanged(store, mover, old, moved, is_tree=is_tree)


def _check_file_move(
    store: Store, checks: ConflictChecks, new: str, dst: str, *, overwrite: bool
) -> None:
    if dst.endswith("/"):
        target = names.lookup(store, new)
        if target and not overwrite:
            raise from_errno(errno.EEXIST)
        raise from_errno(errno.EISDIR if target and target.is_directory else errno.ENOTDIR)
    checks.prepare_write(new, "w" if overwrite else "x")


def _check_directory_move(store: Store, old: str, new: str, dst: str, *, overwrite: bool) -> None:
    target = (dst.endswith("/") and names.directory_at(store, new)) or names.lookup(store, new)
    if target and not overwrite:
        raise from_errno(errno.EEXIST)
    if new.startswith(old + "/"):
        raise InvalidArgumentError("Cannot move a directory into itself")
    if target and not target.is_directory:
        raise from_errno(errno.ENOTDIR)
    if target and any(
        found.name != target.name for found in store.listing(target.name, recursive=False, limit=2)
    ):
        raise from_errno(errno.ENOTEMPTY)


def _delete_unchanged(
    store: Store, mover: Store, old: str, moved: list[Object], *, is_tree: bool
) -> None:
    copied = {found.name: found for found in moved if found.length or not found.is_directory}
    # Some servers ignore a condition on a deletion, so the versions are read again first.
    now: list[Object | None] = []
    with contextlib.suppress(PermissionDeniedError):
        now += (
            store.listing(old + "/", recursive=True) if is_tree else [names.object_at(store, old)]
        )
    changed = {
        found.name
        for found in filter(None, now)
        if (before := copied.get(found.name))
        and (found.version, found.length) != (before.version, before.length)
    }
    doomed = deletions.deepest_first(old, moved) if is_tree else [old]
    failures: dict[str, OpError] = mover.delete([n for n in doomed if n not in changed], copied)
    for name in [name for name in copied if isinstance(failures.get(name), AbortedError)]:
        del failures[name]
        # SeaweedFS also refuses the condition of a repeated deletion, when the object has gone.
        if names.object_at(store, name):
            changed.add(name)
    if changed:
        raise AbortedError(
            f"Another client wrote to {min(changed)!r} during the"
            " rename, so that was not deleted, and the destination may have its older content"
        )
    for failure in failures.values():
        raise failure
    if is_tree and (left := deletions.delete_hidden_directories(store, old, doomed)):
        raise FailedPreconditionError(
            f"The server hid {left[0]!r} behind a file of its directory's name, so it was not moved"
        )
