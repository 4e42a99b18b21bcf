"""Reading one version of an object."""

from __future__ import annotations

import threading
import weakref

from tfenv import _fork
from tfenv.errors import naming
from tfenv.fs._objects.listings import info_of
from tfenv.fs._objects.pending import Pending
from tfenv.fs._objects.store import (
    READS_AT_ONCE,
    Object,
    Store,
)
from tfenv.fs._ops.copies import CHUNK_BYTES

# The readers that have begun to read in whole chunks, and have not yet reached the end.
_scanning = weakref.WeakValueDictionary[int, "ObjectReader"]()


class ObjectReader:
    """A `Reader` that stays on one version, whose `first` bytes came as it was opened.

    Copies and streams read a long way in whole chunks. When such a read carries on from the
    last, the next few chunks are started before they are asked for. All the readers of a process
    share that allowance equally, so that many downloads at once need little more memory than one.
    """

    def __init__(self, store: Store, found: Object, path: str, first: bytes) -> None:
        self._store = store
        self._found = found
        self._first = first
        self._path = path
        self.pinned_version = store.version_text(found) or found.version
        self.pinned_info = None if found.attributes is None else info_of(store, found, path)
        self._lock = threading.RLock()  # A finalizer may close a reader while its lock is held.
        self._last_end = 0
        self._ahead: dict[int, Pending[bytes]] = {}
        _fork.call_after_fork(ObjectReader._leave_requests_to_parent, self)

    def _leave_requests_to_parent(self) -> None:
        _fork.inherited.extend(self._ahead.values())
        self._lock, self._ahead = threading.RLock(), {}

    def read(self, offset: int, n: int) -> bytes:
        store, found = self._store, self._found
        end = min(offset + n, found.length)
        if offset >= end:
            return b""
        if end <= len(self._first):
            self._last_end = end
            return self._first[offset:end]
        with naming(self._path):
            if n == CHUNK_BYTES and store.is_remote:
                return self._start_chunk(offset).result()
            self._last_end = end
            if end - offset > 2 * CHUNK_BYTES and store.is_remote:
                return store.read_in_parts(found, offset, end)
            return store.for_operation("read", self._path).read(found, offset, end)

    def _start_chunk(self, offset: int) -> Pending[bytes]:
        length, share = self._found.length, self._take_share(offset)
        with self._lock:
            count = 1 + share if offset == self._last_end else 1
            starts = range(offset, min(offset + count * CHUNK_BYTES, length), CHUNK_BYTES)
            started, self._ahead, self._last_end = self._ahead, {}, offset + CHUNK_BYTES
            for start in starts:
                end = min(start + CHUNK_BYTES, length)
                request = started.pop(start, None)
                self._ahead[start] = request or self._store.start_read(self._found, start, end)
            for unwanted in started.values():
                unwanted.cancel()
            return self._ahead.pop(offset)

    def _take_share(self, offset: int) -> int:
        """Return how many chunks a reader may now hold ahead, and take any more from the others."""
        _scanning[id(self)] = self
        # `valuerefs` copies the values in one step, so it is safe while other threads add some.
        readers = [reader for reference in _scanning.valuerefs() if (reader := reference())]
        share = (READS_AT_ONCE - 1) // max(len(readers), 1)
        for reader in readers:
            if reader is not self and len(reader._ahead) > share:
                reader._keep_ahead(share)
        if offset + CHUNK_BYTES >= self._found.length:
            _scanning.pop(id(self), None)
        return share

    def _keep_ahead(self, count: int) -> None:
        with self._lock:
            while len(self._ahead) > count:
                self._ahead.popitem()[1].cancel()

    def size(self) -> int:
        return self._found.length

    def close(self) -> None:
        _scanning.pop(id(self), None)
        self._keep_ahead(0)
