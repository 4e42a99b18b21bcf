"""Which part of the fake disk serves which scheme."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from tfenv._interrupts import import_whole
from tfenv.clock import Clock
from tfenv.errors import InvalidArgumentError
from tfenv.fs import _paths
from tfenv.fs._forwarding import Interceptor
from tfenv.fs._interface import FileSystem
from tfenv.fs._log import logged_request
from tfenv.fs._objects import object_file_system
from tfenv.fs._objects.store import Attributes
from tfenv.fs._ops import trees
from tfenv.fs._schemes import SCHEMES, family_of
from tfenv.fs._storage_options import StorageOptions, buckets_of, by_bucket
from tfenv.fs._write_options import WriteOptions
from tfenv.testing._disk.disk import Disk
from tfenv.testing._disk.faults import Faults
from tfenv.testing._disk.faulty import FaultyFileSystem
from tfenv.testing._disk.nodes import FakeDevice, File, Mount
from tfenv.testing._disk.posix import FakeSftpFileSystem, PosixFileSystem
from tfenv.testing._disk.posix_files import PosixWriter
from tfenv.testing._disk.store import FakeStore, Sign

T = TypeVar("T")


class _LoggedCalls(Interceptor):
    """Logs each call to a server of files as one request."""

    def _forward(self, method: str, call: Callable[[], T], *paths: str) -> T:
        with logged_request(method, paths[0]):
            return call()


class FakeBackends:
    """Implements `Backends`. Every scheme is served, and none leaves the process."""

    def __init__(
        self,
        disk: Disk,
        faults: Faults,
        clock: Clock,
        new_token: Callable[[], str],
        options: StorageOptions,
        boot: int,
        sign: Sign,
    ) -> None:
        self._disk = disk
        self._faults = faults
        self._clock = clock
        self._boot = boot
        self._sign = sign
        self._new_token = new_token
        self._stores: dict[str, FakeStore] = {}
        self.options = options
        self.posix = PosixFileSystem(disk)
        self.local = FaultyFileSystem(self.posix, faults, new_token)
        self.mounts = self.posix.mounts

    def open(self, scheme: str) -> FileSystem:
        if scheme == "sftp":
            server = FakeSftpFileSystem(self._disk)
            return _LoggedCalls(FaultyFileSystem(server, self._faults, self._new_token))
        return object_file_system(self.store(scheme), self._by_bucket(scheme))

    def _by_bucket(self, scheme: str) -> StorageOptions:
        return by_bucket(scheme, self.options.get(scheme, {}), buckets_of(self.options, scheme))

    def put_object(self, url: str, data: bytes, options: WriteOptions) -> None:
        scheme = family_of(_paths.scheme_of(url))
        bucket, _, key = _paths.split_scheme(url)[1].partition("/")
        rules = SCHEMES[scheme].key_rules if scheme in SCHEMES else None
        if not (rules and bucket and key):
            raise InvalidArgumentError(
                "An object's URL has a bucket and a key, as in s3://bucket/key"
            )
        rules.check(key)
        metadata = rules.metadata.checked(options.metadata, {})
        attributes = Attributes(options.content_type, metadata, options.headers)
        store = self.store(scheme)
        with self._disk.lock:
            store.publish(f"{store.bucket_named(bucket)}/{key}", data, attributes)

    def store(self, scheme: str) -> FakeStore:
        # A store keeps an index of its names, so a scheme must have only one.
        with self._disk.lock:
            if scheme not in self._stores:
                options = self._by_bucket(scheme)
                self._stores[scheme] = FakeStore(
                    self._disk, self._faults, scheme, self._boot, options, self._sign
                )
            return self._stores[scheme]

    def inherit_buckets(self, earlier: FakeBackends) -> None:
        """Keep the buckets that clients made before a restart, though they may be empty."""
        if (store := earlier._stores.get("s3")) and (buckets := store.buckets.copy()):
            self.store("s3").buckets = {name: at for name, at in buckets.items() if at is not None}

    def adapt(self, scheme: str, fs: object) -> FileSystem:
        import_whole("tfenv.fs._clients")
        from tfenv.fs import _clients

        return _clients.adapt(scheme, fs, self.options, self._clock)

    def schemes(self) -> list[str]:
        return list(SCHEMES)

    def new_scratch_file(self) -> PosixWriter:
        # It is on a disk of its own, so that it meets no fault and shows in no crash state.
        file = File(FakeDevice(Mount("tmpfs")), b"", 0, 0o600)
        return PosixWriter(Disk(self._clock), file, "", appends=False)

    def can_write_in(self, directory: str) -> bool:
        return trees.is_writable_dir(self.posix, directory)
