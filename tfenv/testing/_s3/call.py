"""One request to a store, with the steps that several of S3's operations share."""

from __future__ import annotations

import email.utils
from collections.abc import Callable, Mapping
from typing import TypeVar, cast

from tfenv.errors import AbortedError, NotFoundError
from tfenv.fs._objects.store import Attributes, Condition, Expect, Object, Store
from tfenv.fs._schemes import KeyRules
from tfenv.testing._disk.store import FakeStore
from tfenv.testing._s3 import checksums, wire
from tfenv.testing._s3.replies import Refusal, not_implemented

T = TypeVar("T")


class ReplacedMeanwhile(Exception):
    """Another client replaced an object between two steps of a request, which then begins again."""


class Call:
    """A request for one key or bucket. `name` is as the store has it, and `url` as faults do."""

    def __init__(self, store: FakeStore, request: wire.Request, path: str) -> None:
        self.store, self.request = store, request
        self.query, self.headers, self.body = request.query, request.headers, request.body
        self.rules = cast(KeyRules, store.key_rules)
        self.bucket, _, self.key = path.partition("/")
        self.name = f"{self.bucket}/{self.key}"
        self.url = f"{store.scheme}://{self.name}".rstrip("/")

    def requests(self, operation: str) -> Store:
        """Return the store as it is for an operation that faults know by this name."""
        return self.store.for_operation(operation, self.url)

    def check_bucket(self) -> None:
        if not self.store.has_bucket(self.bucket):
            raise Refusal("NoSuchBucket", f"The bucket {self.bucket!r} has been deleted")

    def source(self) -> Call:
        """Return a call for the object that this one copies."""
        path, _, query = self.headers["x-amz-copy-source"].partition("?")
        if query not in ("", "versionId=null"):
            raise not_implemented("versions of objects")
        source = Call(self.store, self.request, wire.decoded(path).removeprefix("/"))
        if not source.key:
            raise Refusal("InvalidArgument", "The source of a copy has a bucket and a key")
        source.check_bucket()
        return source

    def md5(self, data: bytes) -> bytes:
        return (data is self.body and self.request.known_md5) or checksums.md5(data)

    def etag(self, found: Object) -> str:
        return f'"{self.store.version_text(found)}"'

    def matches(self, found: Object, etags: str) -> bool:
        names = {each.strip().removeprefix("W/").strip('"') for each in etags.split(",")}
        return not names.isdisjoint({"*", self.store.version_text(found)})

    def is_wanted(self, found: Object, prefix: str = "") -> bool:
        """Apply a read's conditions. Return False if the client says that it has this version."""
        headers, seconds = self.headers, found.mtime_nsec // 10**9
        if (etags := headers.get(prefix + "if-match")) is not None:
            holds = self.matches(found, etags)
        else:
            limit = _seconds(headers, prefix + "if-unmodified-since")
            holds = limit is None or seconds <= limit
        if not holds:
            raise precondition_failed()
        if (etags := headers.get(prefix + "if-none-match")) is not None:
            return not self.matches(found, etags)
        limit = _seconds(headers, prefix + "if-modified-since")
        return limit is None or seconds > limit

    def read(self, found: Object, start: int, end: int) -> bytes:
        try:
            return self.requests("read").read(found, start, end)
        except AbortedError as error:
            if error.errno is None:  # A fault has one.
                raise ReplacedMeanwhile from error
            raise

    def open_source(self) -> tuple[Call, Object]:
        source = self.source()
        found = source.requests("open").head(source.name)
        if not source.is_wanted(found, "x-amz-copy-source-"):
            raise precondition_failed()
        return source, found

    def condition(self) -> Condition:
        """Return what a write or a deletion may replace."""
        if self.headers.get("if-none-match", "*") != "*":
            raise not_implemented("If-None-Match with an ETag on a write, and nor does S3")
        if "if-match" in self.headers:
            try:
                found = self.store.head(self.name)
            except NotFoundError:
                raise Refusal("NoSuchKey", "There is no object for If-Match to match") from None
            if "if-none-match" in self.headers or not self.matches(found, self.headers["if-match"]):
                raise precondition_failed()
            return found
        return Expect.NOTHING if "if-none-match" in self.headers else Expect.ANYTHING

    def publish(self, data: bytes, attributes: Attributes, version: str, *steps: str) -> Object:
        """Store an object, meeting the faults of `steps`, of which the last has the effect."""
        upload = self.store.upload(self.name, self.condition(), attributes, version)
        for step in steps[:-1]:
            self.step(step, lambda: None)
        upload.write(data)
        return self.requests(steps[-1]).commit(upload)

    def step(self, operation: str, effect: Callable[[], T]) -> T:
        """Do something under the faults of an operation."""
        return self.store.faults._inject(operation, (self.url,), effect)


def precondition_failed() -> Refusal:
    return Refusal("PreconditionFailed", "A condition of the request does not hold")


def _seconds(headers: Mapping[str, str], name: str) -> int | None:
    """Read a date. As HTTP has it, one that makes no sense is no condition."""
    try:
        date = email.utils.parsedate_tz(headers.get(name, ""))
        return email.utils.mktime_tz(date) if date else None
    except (OverflowError, ValueError):
        return None
