"""Writing an object, or appending to one."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tfenv.errors import AbortedError, AlreadyExistsError, naming
from tfenv.fs._objects.store import (
    Attributes,
    Condition,
    Object,
    Store,
    TakenAfterLostReplyError,
    Upload,
    unknown_outcome,
    without_time,
)
from tfenv.fs._ops.copies import ignore_progress

if TYPE_CHECKING:
    from tfenv.fs._ops.batches import UnderWay


class ObjectWriter:
    """A `Writer` that publishes whole objects.

    If it `appends` to an `Object`, it uploads that version's bytes again, then the new ones, and
    fails if the object has changed meanwhile. Each `sync` makes it append from then on.
    """

    staged = True
    _published: Object | None = None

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
        opening = store.for_operation("open", path)
        self._upload: Upload | None = opening.upload(name, condition, attributes)
        self._has_begun = False
        self._length = self._base.length if self._base else 0

    def write(self, data: bytes | memoryview) -> None:
        with naming(self._path):
            self._store.for_operation("write", self._path).send(self._begun_upload(), data)
        self._length += len(data)

    def tell(self) -> int:
        return self._length

    def sync(self) -> None:
        self._publish("sync")

    def begin_close(self) -> UnderWay:
        """Send what `close` would, on a store that `sends_ahead`, and leave it the wait."""
        with naming(self._path):
            return self._begun_upload().begin_commit()  # type: ignore[attr-defined, no-any-return]

    def close(self) -> None:
        try:
            self._publish("close")
        finally:
            self.abort()

    def _publish(self, operation: str) -> None:
        if not self._has_begun and self._base and self._has_own_attributes(self._base):
            return
        store = self._store.for_operation(operation, self._path)
        with naming(self._path):
            try:
                published = store.commit(self._begun_upload())
            except AlreadyExistsError as error:
                if not self._appends:
                    raise
                if isinstance(error, TakenAfterLostReplyError):
                    raise unknown_outcome() from error
                raise AbortedError("The object was created by another client") from error
        self._condition = self._base = published._replace(attributes=self._attributes)
        self._upload, self._has_begun = None, False
        self._published = published

    @property
    def published_version(self) -> str | None:
        return self._published and self._store.version_text(self._published)

    def abort(self) -> None:
        upload, self._upload = self._upload, None
        if upload is not None:
            upload.abort()

    def _has_own_attributes(self, found: Object) -> bool:
        return found.attributes is None or self._attributes in (
            found.attributes,
            without_time(found.attributes),
        )

    def _begun_upload(self) -> Upload:
        if self._upload is None:
            self._upload = self._store.upload(self._name, self._condition, self._attributes)
        if not self._has_begun:
            self._has_begun = True
            if self._base:
                self._store.send_content(self._base, self._upload, ignore_progress)
        return self._upload
