"""An object store's open files."""

from __future__ import annotations

import io
import threading
from collections.abc import Iterable

from tfenv import _fork
from tfenv.errors import AbortedError, AlreadyExistsError, naming
from tfenv.fs._objects.pending import Pending
from tfenv.fs._objects.store import (
    READS_AT_ONCE,
    Attributes,
    Condition,
    Object,
    Store,
    TakenAfterLostReplyError,
    Upload,
    unknown_outcome,
)
from tfenv.fs._ops.copies import CHUNK_BYTES, ignore_progress


def joined(chunks: Iterable[bytes]) -> bytes:
    """Join chunks as they come, where `bytes.join` would hold them all twice."""
    whole = io.BytesIO()
    whole.writelines(chunks)
    return whole.getvalue()


class ObjectReader:
    """A `Reader` that stays on one version, whose `first` bytes came as it was opened.

    Copies and streams read a long way in whole chunks. When such a read carries on from the
    last, the next few chunks are started before they are asked for.
    """

    def __init__(self, store: Store, found: Object, path: str, first: bytes) -> None:
        self._store = store
        self._found = found
        self._first = first
        self._path = path
        self.pinned_version = store.version_text(found) or found.version
        self._lock = threading.Lock()
        self._last_end = 0
        self._ahead: dict[int, Pending[bytes]] = {}
        _fork.call_after_fork(ObjectReader._leave_requests_to_parent, self)

    def _leave_requests_to_parent(self) -> None:
        _fork.inherited.extend(self._ahead.values())
        self._lock, self._ahead = threading.Lock(), {}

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
                return joined(store.chunks(found, offset, end))
            return store.read(found, offset, end)

    def _start_chunk(self, offset: int) -> Pending[bytes]:
        length = self._found.length
        with self._lock:
            count = READS_AT_ONCE if offset == self._last_end else 1
            starts = range(offset, min(offset + count * CHUNK_BYTES, length), CHUNK_BYTES)
            started, self._ahead, self._last_end = self._ahead, {}, offset + CHUNK_BYTES
            for start in starts:
                end = min(start + CHUNK_BYTES, length)
                request = started.pop(start, None)
                self._ahead[start] = request or self._store.start_read(self._found, start, end)
            for unwanted in started.values():
                unwanted.cancel()
            return self._ahead.pop(offset)

    def size(self) -> int:
        return self._found.length

    def close(self) -> None:
        while self._ahead:
            self._ahead.popitem()[1].cancel()


class CreatedMeanwhileError(AbortedError, AlreadyExistsError):
    """Another appender created the object first."""


class ObjectWriter:
    """A `Writer` that publishes whole objects.

    If it `appends` to an `Object`, it uploads that version's bytes again, then the new ones, and
    fails if the object has changed meanwhile. Each `sync` makes it append from then on.
    """

    staged = True

    def __init__(
        self,
        store: Store,
        name: str,
        path: str,
        condition: Condition,
        attributes: Attributes,
        *,
        appends: bool = False,
    ) -> None:
        self._store = store
        self._name = name
        self._path = path
        self._condition = condition
        self._attributes = attributes
        self._appends = appends
        self._base = condition if appends and isinstance(condition, Object) else None
        self._upload: Upload | None = None
        self._length = self._base.length if self._base else 0

    def write(self, data: bytes | memoryview) -> None:
        with naming(self._path):
            self._started_upload().write(data)
        self._length += len(data)

    def tell(self) -> int:
        return self._length

    def sync(self) -> None:
        if self._upload is None and self._base and self._has_own_attributes(self._base):
            return
        with naming(self._path):
            try:
                published = self._started_upload().commit()
            except AlreadyExistsError as error:
                if not self._appends:
                    raise
                if isinstance(error, TakenAfterLostReplyError):
                    raise unknown_outcome() from error
                raise CreatedMeanwhileError("The object was created by another client") from error
        self._condition = self._base = published._replace(attributes=self._attributes)
        self._upload = None

    def close(self) -> None:
        try:
            self.sync()
        except BaseException:
            self.abort()
            raise

    def abort(self) -> None:
        upload, self._upload = self._upload, None
        if upload is not None:
            upload.abort()

    def _has_own_attributes(self, found: Object) -> bool:
        return found.attributes in (None, self._attributes)

    def _started_upload(self) -> Upload:
        if self._upload is None:
            self._upload = self._store.upload(self._name, self._condition, self._attributes)
            if self._base:
                self._store.send_content(self._base, self._upload, ignore_progress)
        return self._upload
