"""An object store's open files."""

from __future__ import annotations

from tfenv.errors import naming
from tfenv.fs._objects.store import Condition, Object, Store, Upload
from tfenv.fs._ops.copies import ignore_progress


class ObjectReader:
    """A `Reader` that stays on one version."""

    def __init__(self, store: Store, found: Object, path: str) -> None:
        self._store = store
        self._found = found
        self._path = path
        self.pinned_version = found.version

    def read(self, offset: int, n: int) -> bytes:
        end = min(offset + n, self._found.length)
        with naming(self._path):
            return self._store.read(self._found, offset, end) if offset < end else b""

    def size(self) -> int:
        return self._found.length

    def close(self) -> None:
        pass


class ObjectWriter:
    """A `Writer` that publishes whole objects.

    Given an `Object` as its condition it appends: it uploads that version's bytes again, then
    the new ones, and fails if the object has changed meanwhile. Each `sync` starts such a round.
    """

    staged = True

    def __init__(self, store: Store, name: str, condition: Condition, path: str) -> None:
        self._store = store
        self._name = name
        self._condition = condition
        self._path = path
        self._upload: Upload | None = None
        self._length = condition.length if isinstance(condition, Object) else 0

    def write(self, data: bytes | memoryview) -> None:
        with naming(self._path):
            self._started_upload().write(data)
        self._length += len(data)

    def tell(self) -> int:
        return self._length

    def sync(self) -> None:
        if self._upload is None and isinstance(self._condition, Object):
            return
        with naming(self._path):
            self._condition = self._started_upload().commit()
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

    def _started_upload(self) -> Upload:
        if self._upload is None:
            self._upload = self._store.upload(self._name, self._condition)
            if isinstance(self._condition, Object):
                self._store.send_content(self._condition, self._upload, ignore_progress)
        return self._upload
