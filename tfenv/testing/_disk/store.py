"""The fake disk's object stores. `ObjectFileSystem` gives them the production file rules."""

from __future__ import annotations

import bisect
import contextlib
import errno
import hashlib
import itertools
import logging
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, cast

from tfenv._interrupts import import_whole
from tfenv.errors import OpError, from_errno
from tfenv.fs._log import logged_request, logger
from tfenv.fs._objects.store import (
    NO_ATTRIBUTES,
    Attributes,
    Condition,
    Expect,
    Link,
    Object,
    Page,
    Store,
    conflict,
    marker,
)
from tfenv.fs._retrier import Retrier
from tfenv.fs._schemes import SCHEMES
from tfenv.fs._storage_options import StorageOptions, azure_account, key_among
from tfenv.testing._disk.bucket_names import checked_bucket
from tfenv.testing._disk.disk import Disk, DiskLock
from tfenv.testing._disk.faults import Faults
from tfenv.testing._disk.faulty_requests import FaultyRequests
from tfenv.testing._disk.nodes import DEFAULT_PERMISSIONS, File

if TYPE_CHECKING:
    from tfenv.fs import FsInfo

Sign = Callable[["FakeStore", str, Link], str]
Request = contextlib.AbstractContextManager[logged_request | None]

_AFTER_SLASH = chr(ord("/") + 1)
_KEYS_PER_PAGE = 1000


class _Stored:
    """What the disk keeps with an object. Crash states that differ only in `version` are one."""

    __slots__ = ("attributes", "version")

    def __init__(self, attributes: Attributes, version: str) -> None:
        self.attributes = attributes
        self.version = version

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Stored) and self.attributes == other.attributes

    def __hash__(self) -> int:
        return hash((self.attributes.content_type, frozenset(self.attributes.metadata.items())))


class FakeStore(Store):
    """The objects of one scheme. An `Object.version` is an inode.

    Every bucket exists until it is deleted. `buckets` has the time at which a client made one, or
    None for one that it deleted.

    `boot` is in the text of each new version, so that none is given out again after a restart.
    `route`, if it is set, wraps each request in its way to the store and back.
    """

    route: Callable[[Request], Request] | None = None

    def __init__(
        self,
        disk: Disk,
        faults: Faults,
        scheme: str,
        boot: int,
        by_bucket: StorageOptions,
        sign: Sign,
    ) -> None:
        self.key_rules = SCHEMES[scheme].key_rules if scheme in SCHEMES else None
        self.has_buckets = self.key_rules is not None
        self.own_retrier = Retrier(None, 0)
        self.buckets: dict[str, int | None] = {}
        self.now = disk.now
        self._disk = disk
        self.faults = faults
        self._sign = sign
        self.scheme = scheme
        self._accounts = {key: azure_account(options) for key, options in by_bucket.items()}
        self._new_versions = map(f"{boot}-{{}}".format, itertools.count(1))
        with disk.lock:
            self._root = disk.root(f"{scheme}://", scheme)
            self._names = sorted(self._root.entries)

    def for_operation(self, operation: str, *paths: str) -> Store:
        return FaultyRequests(self, self.faults, operation, paths) if self.faults._active else self

    def head(self, name: str) -> Object:
        with self._request("head", name):
            return _described(name, self._existing(name), with_attributes=True)

    def page(self, prefix: str, *, recursive: bool, limit: int | None, token: object) -> Page:
        found: list[Object] = []
        with self._request("list", prefix):
            self._check_bucket(prefix)
            names = self._names
            index = bisect.bisect_left(names, prefix if token is None else str(token))
            while index < len(names) and (name := names[index]).startswith(prefix):
                if len(found) in (limit, _KEYS_PER_PAGE):
                    return Page(found, name)
                slash = -1 if recursive else name.find("/", len(prefix))
                if slash < 0:
                    # As on the real services, only S3 leaves attributes out of a listing.
                    file = self._existing(name)
                    found.append(_described(name, file, with_attributes=self.scheme != "s3"))
                    index += 1
                else:
                    found.append(marker(name[: slash + 1]))
                    index = bisect.bisect_left(names, name[:slash] + _AFTER_SLASH)
        return Page(found)

    def read(self, found: Object, start: int, end: int) -> bytes:
        with self._request("read", found.name, end - start):
            self._check(found.name, found)
            return bytes(self._existing(found.name).data[start:end])

    def read_all(self, name: str) -> bytes:
        return self.read_range(name, 0, None)

    def read_range(self, name: str, start: int, end: int | None) -> bytes:
        with self._request("read", name) as entry:
            data = bytes(self._existing(name).data[start:end])
            if entry:
                entry.byte_count = len(data)
            return data

    def upload(
        self, name: str, condition: Condition, attributes: Attributes, etag: str = ""
    ) -> _Upload:
        def put(data: bytes, earlier: Object | None) -> Object:
            with self._request("write", name, len(data)):
                # As on a real store, a repeat knows its own write, whose reply was lost.
                if earlier and self._root.entries.get(name) is earlier.version:
                    return earlier
                if not self._holds(name, condition):
                    raise conflict(condition, may_have_landed=earlier is not None)
                return self.publish(name, data, attributes, etag)

        return _Upload(put)

    def publish(self, name: str, data: bytes, attributes: Attributes, etag: str = "") -> Object:
        """Store an object, with the disk's lock held. On S3, an `etag` is its version."""
        self._check_bucket(name)
        is_new = name not in self._root.entries
        version = etag if self.scheme == "s3" else next(self._new_versions)
        stored = _Stored(attributes, version)
        file = File(self._root.device, data, self._disk.now(), DEFAULT_PERMISSIONS, stored)
        self._disk.publish((self._root, name), file)
        if is_new:
            bisect.insort(self._names, name)
        return Object(name, len(data), file.mtime, file)

    def relabel(self, found: Object) -> bool:
        """Give an object the attributes of `found`, or return False if it has been replaced."""
        with self._request("write", found.name):
            if (old := self._existing(found.name)) is not found.version:
                return False
            stored = _Stored(found.attributes or NO_ATTRIBUTES, _version_of(old))
            file = File(old.device, bytes(old.data), old.mtime, old.permissions, stored)
            self._disk.publish((self._root, found.name), file)
            return True

    def attributes_of(self, found: Object) -> Attributes:
        return _stored(cast(File, found.version)).attributes

    def has_bucket(self, bucket: str) -> bool:
        return self.buckets.get(bucket, 0) is not None

    def create_bucket(self, bucket: str) -> None:
        with self._request("create bucket", bucket):
            if self.buckets.get(bucket) is None:
                self.buckets[bucket] = self.now()

    def delete_bucket(self, bucket: str) -> bool:
        """Delete a bucket, or return False if it has objects."""
        with self._request("delete bucket", bucket):
            if not self.page(bucket + "/", recursive=True, limit=1, token=None).objects:
                self.buckets[bucket] = None
            return not self.has_bucket(bucket)

    def _check_bucket(self, name: str) -> None:
        if self.buckets and not self.has_bucket(name.partition("/")[0]):
            raise from_errno(errno.ENOENT, message="The bucket has been deleted")

    def delete(self, names: list[str], versions: Mapping[str, Object]) -> dict[str, OpError]:
        failures = {}
        for name in names:
            with self._request("delete", name):
                if name not in self._root.entries:
                    continue
                if name in versions and not self._holds(name, versions[name]):
                    failures[name] = conflict(versions[name])
                else:
                    self._disk.publish((self._root, name), None)
                    del self._names[bisect.bisect_left(self._names, name)]
        return failures

    def signed_url(self, name: str, link: Link) -> str:
        return self._sign(self, name, link)

    def version_text(self, found: Object) -> str:
        return _version_of(cast(File, found.version))

    def bucket_named(self, text: str) -> str:
        if self.scheme != "az":
            return checked_bucket(self.scheme, text)
        container, _, host = text.partition("@")
        checked_bucket("az", container)
        account = host.partition(".")[0].lower()
        usual = self._accounts[key_among(self._accounts, container)]
        return container if account in ("", usual) else f"{container}@{account}"

    def _request(self, operation: str, name: str, byte_count: int = 0) -> Request:
        """Hold the disk's lock for one request, and log that if anyone listens."""
        request: Request = self._disk.lock
        if logger.isEnabledFor(logging.DEBUG):
            entry = logged_request(operation, f"{self.scheme}://{name}", byte_count)
            request = _logged_hold(self._disk.lock, entry)
        return self.route(request) if self.route else request

    def describe(self) -> FsInfo:
        import_whole("tfenv.fs._types")
        from tfenv.fs._types import FsInfo

        is_remote = not self._root.device.is_volatile
        return FsInfo(
            type=self.scheme, is_network=is_remote, durable_sync=is_remote, exclusive_create=True
        )

    def _existing(self, name: str) -> File:
        file = self._root.entries.get(name)
        if not isinstance(file, File):
            raise from_errno(errno.ENOENT)
        return file

    def _holds(self, name: str, condition: Condition) -> bool:
        current = self._root.entries.get(name)
        if not isinstance(condition, Object):
            return condition is Expect.ANYTHING or current is None
        return current is condition.version or (
            isinstance(current, File) and _version_of(current) == self.version_text(condition)
        )

    def _check(self, name: str, condition: Condition) -> None:
        if not self._holds(name, condition):
            raise conflict(condition)


@contextlib.contextmanager
def _logged_hold(lock: DiskLock, entry: logged_request) -> Iterator[logged_request]:
    with entry, lock:
        yield entry


def _stored(file: File) -> _Stored:
    return cast(_Stored, file.attributes)


def _version_of(file: File) -> str:
    # On S3 a version is a digest of the content, which is worked out when it is first wanted.
    stored = _stored(file)
    if not stored.version:
        stored.version = hashlib.md5(bytes(file.data), usedforsecurity=False).hexdigest()
    return stored.version


def _described(name: str, file: File, *, with_attributes: bool) -> Object:
    attributes = _stored(file).attributes if with_attributes else None
    return Object(name, len(file.data), file.mtime, file, attributes)


class _Upload:
    def __init__(self, put: Callable[[bytes, Object | None], Object]) -> None:
        self._published: Object | None = None
        self._put = put
        self._pieces: list[bytes] = []

    def write(self, data: bytes | memoryview) -> None:
        self._pieces.append(bytes(data))

    def commit(self) -> Object:
        self._published = self._put(b"".join(self._pieces), self._published)
        return self._published

    def abort(self) -> None:
        self._pieces = []
