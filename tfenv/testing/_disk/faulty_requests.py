"""A fake store's requests for one operation, at which its faults fire and are retried."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, TypeVar

from tfenv.errors import NotFoundError, OpError
from tfenv.fs import _paths
from tfenv.fs._interface import Progress
from tfenv.fs._objects.store import (
    Attributes,
    Condition,
    Object,
    Page,
    Store,
    Upload,
    failures_of,
)
from tfenv.testing._disk.faults import Fault, Faults

if TYPE_CHECKING:
    from tfenv.fs import FsInfo

T = TypeVar("T")

# These operations only look, so the first request that they send is the one that counts.
_LOOKS = ("open", "stat", "list", "sync")


class FaultyRequests(Store):
    """What `FakeStore.for_operation` returns. `paths` are the caller's, with a destination first.

    However many requests an operation takes, it is one matching call, until it is tried again.
    """

    def __init__(
        self, store: Store, faults: Faults, operation: str, paths: tuple[str, ...]
    ) -> None:
        self.key_rules, self.has_buckets = store.key_rules, store.has_buckets
        self._store, self._faults = store, faults
        self._operation, self._paths = operation, paths
        self._has_looked = False
        self._failure: OpError | None = None
        self._due_in_rename: list[Fault] | None = None

    def head(self, name: str) -> Object:
        return self._look(lambda: self._store.head(name))

    def page(self, prefix: str, *, recursive: bool, limit: int | None, token: object) -> Page:
        page = functools.partial(self._store.page, recursive=recursive, limit=limit, token=token)
        return self._look(lambda: page(prefix))

    def read(self, found: Object, start: int, end: int) -> bytes:
        read = functools.partial(self._store.read, found, start, end)
        return self._request("read", read) if self._operation == "read" else read()

    def read_all(self, name: str) -> bytes:
        return self.read_range(name, 0, None)

    def read_range(self, name: str, start: int, end: int | None) -> bytes:
        self.head(name)
        return self._request("read", lambda: self._store.read_range(name, start, end))

    def upload(self, name: str, condition: Condition, attributes: Attributes) -> Upload:
        return self._look(lambda: self._store.upload(name, condition, attributes))

    def send(self, upload: Upload, data: bytes | memoryview) -> None:
        self._request("write", lambda: None)  # Nobody sees a part, so only its failure matters.
        upload.write(data)

    def commit(self, upload: Upload) -> Object:
        return self._request(self._operation, upload.commit)

    def copy(self, source: Object, name: str, condition: Condition, progress: Progress) -> None:
        if self._operation == "rename":
            self._begin_rename(source, name, condition, progress)
            return
        # A store copies in one request, which stands for all the steps of a copy.
        dst, src = self._paths
        for operation, path in [("open", dst), ("read", src), ("write", dst)]:
            self._request(operation, lambda: None, path)
        Store.copy(self._store.for_operation("close", dst), source, name, condition, progress)

    def delete(self, names: list[str], versions: Mapping[str, Object]) -> dict[str, OpError]:
        if self._operation == "rename":
            return self._retried(lambda: self._end_rename(names, versions))

        def delete_one(name: str) -> None:
            path = _paths.split_scheme(self._paths[0])[0] + name.rstrip("/") if names[1:] else ""
            delete = functools.partial(self._store.delete, [name], versions)
            for failure in self._request("delete", delete, path).values():
                raise failure

        return failures_of(names, (functools.partial(delete_one, name) for name in names))

    def describe(self) -> FsInfo:
        return self._store.describe()

    def _retried(self, attempt: Callable[[], T]) -> T:
        """Repeat a request if a `RetryingFileSystem` asks for that. Otherwise it has one try."""
        own = self._store.own_retrier
        return attempt() if own is None or own.current() is own else own.current().call(attempt)

    def _request(self, operation: str, effect: Callable[[], T], path: str = "") -> T:
        paths = (path or self._paths[0],)
        return self._retried(lambda: self._faults._inject(operation, paths, effect))

    def _look(self, effect: Callable[[], T]) -> T:
        if self._failure:  # The file rules would otherwise get round a refusal by asking again.
            raise self._failure
        if self._has_looked or self._operation not in _LOOKS:
            return effect()
        self._has_looked = True

        def answer() -> T | NotFoundError:
            try:
                return effect()
            except NotFoundError as absence:  # This reply can be lost like any other.
                return absence

        try:
            found = self._request(self._operation, answer)
        except OpError as error:
            self._failure = error
            raise
        if isinstance(found, NotFoundError):
            raise found
        return found

    def _draw_for_rename(self) -> list[Fault]:
        due = self._faults._draw("rename", self._paths)
        self._faults._fire(due, "before", self._paths[0])
        return due

    def _begin_rename(
        self, source: Object, name: str, condition: Condition, progress: Progress
    ) -> None:
        if self._due_in_rename is None:
            self._due_in_rename = self._retried(self._draw_for_rename)
        self._store.copy(source, name, condition, progress)

    def _end_rename(self, names: list[str], versions: Mapping[str, Object]) -> dict[str, OpError]:
        due, self._due_in_rename = self._due_in_rename, None
        due = self._draw_for_rename() if due is None else due
        self._faults._fire(due, "partway", self._paths[-1])
        failures = self._store.delete(names, versions)
        self._faults._fire(due, "after", self._paths[0])
        return failures
