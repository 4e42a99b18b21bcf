"""The checks before a write, which keep a file and a directory from sharing a name."""

from __future__ import annotations

import contextlib
import errno
from collections.abc import Callable

from tfenv.cache import ExpiringLRUCache
from tfenv.clock import SYSTEM_CLOCK
from tfenv.errors import (
    NotFoundError,
    PermissionDeniedError,
    UnimplementedError,
    from_errno,
)
from tfenv.fs._interface import no_longer_at_version
from tfenv.fs._objects import names
from tfenv.fs._objects.pending import Pending, overlap
from tfenv.fs._objects.store import Condition, Expect, Object, Store
from tfenv.fs._write_options import WriteOptions

_HEADS_AT_ONCE = 16
_REMEMBERED_SECONDS = 60
_REMEMBERED_NAMES = 4096


class ConflictChecks:
    """Checks writes to one store. A check that is refused is passed, and the write goes ahead.

    On a remote store it remembers for a while which names were no files, so that writing to a
    folder again costs one listing.
    """

    def __init__(self, store: Store, are_wanted_at: Callable[[str], bool]) -> None:
        self._store = store
        self._are_wanted_at = are_wanted_at
        self._not_files = None
        if store.is_remote:
            self._not_files = ExpiringLRUCache[str, bool](
                _REMEMBERED_SECONDS, _REMEMBERED_NAMES, clock=SYSTEM_CLOCK
            )

    def prepare_write(self, name: str, mode: str, options: WriteOptions | None = None) -> Condition:
        """Check that a file may be written here, and return what it may replace."""
        if options and options.if_version is not None:
            return self._at_version(name, options.if_version)
        store, taken = self._store, errno.EEXIST if mode == "x" else errno.EISDIR
        if names.is_root(store, name):
            with contextlib.suppress(PermissionDeniedError):
                names.directory_at(store, name)  # A missing bucket is the better error.
            raise from_errno(taken)
        self.forget(name)
        current = _found(store.start_head(name)) if mode == "a" else None
        if (
            current is None
            and (not options or options.check_conflicts)
            and self._are_wanted_at(name)
        ):
            below = store.start_listing(name + "/", recursive=False, limit=1)
            own = store.start_head(name) if mode == "x" else None
            try:
                self.refuse_file_above(name)
                if own and _found(own):
                    raise from_errno(taken)
                with contextlib.suppress(PermissionDeniedError):
                    # A file that already shares its name with a directory may be replaced.
                    if below.result() and not _is_file(_found(store.start_head(name))):
                        raise from_errno(taken)
            finally:
                for request in filter(None, (below, own)):
                    request.cancel()
        if current and current.is_directory:
            raise from_errno(taken)
        return Expect.ANYTHING if mode == "w" else current or Expect.NOTHING

    def _at_version(self, name: str, version: str) -> Object:
        store = self._store
        if not store.describe().exclusive_create:
            raise UnimplementedError("This filesystem cannot write on a condition")
        # The server checks the version again. Only what it has sent itself goes in that header.
        current = names.object_at(store, name)
        if current is None:
            with contextlib.suppress(PermissionDeniedError):  # This also finds a missing bucket.
                current = names.directory_at(store, name)
        if current and current.is_directory:
            raise from_errno(errno.EISDIR)
        if current and store.version_text(current) == version:
            return current
        raise no_longer_at_version()

    def refuse_file_above(self, name: str) -> None:
        """Refuse a name below a file, which a store would hide or, like SeaweedFS, destroy."""
        store, known = self._store, self._not_files
        unknown = [
            each
            for each in names.ancestors(name)
            if not names.is_root(store, each) and not (known is not None and known.lookup(each))
        ]
        if not unknown or not self._are_wanted_at(name):
            return
        with contextlib.closing(overlap(map(store.start_head, unknown), _HEADS_AT_ONCE)) as heads:
            for ancestor, head in zip(unknown, heads, strict=True):
                if _is_file(_found(head)) and not self._is_directory_too(ancestor):
                    raise from_errno(errno.ENOTDIR)
                if known is not None:
                    known.insert(ancestor, True)

    def forget(self, name: str) -> None:
        """Note that `name` is about to become a file."""
        if self._not_files is not None and self._are_wanted_at(name):
            self._not_files.delete(name)

    def _is_directory_too(self, name: str) -> bool:
        with contextlib.suppress(PermissionDeniedError):
            return names.directory_at(self._store, name) is not None
        return False


def _found(head: Pending[Object]) -> Object | None:
    try:
        return head.result()
    except (NotFoundError, PermissionDeniedError):
        return None


def _is_file(found: Object | None) -> bool:
    return found is not None and not found.is_directory
