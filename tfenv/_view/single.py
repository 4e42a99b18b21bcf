"""A view's calls on one file or directory."""

from __future__ import annotations

import errno
from collections.abc import Callable
from typing import IO, Any, TypeVar, cast

from fsspec.core import get_compression

from tfenv._view import promised
from tfenv._view.files import CompressingWriter, ViewReader, ViewTextWriter, ViewWriter
from tfenv._view.last_find import open_reader
from tfenv._view.listing import Listing
from tfenv._view.options import attributes
from tfenv._view.transactions import Held, Holding, Postponed, SingleTransaction
from tfenv.errors import AlreadyExistsError, NotFoundError, UnimplementedError, from_errno
from tfenv.fs import _paths
from tfenv.fs._files.streams import open_stream
from tfenv.fs._interface import FileSystem, WriteMode, write_options
from tfenv.fs._ops import copies, trees

T = TypeVar("T")

_BINARY: dict[str, Any] = {"encoding": "utf-8", "errors": None, "newline": None, "buffering": -1}
_TEXT_OPTIONS = ("encoding", "errors", "newline")


def with_parents(fs: FileSystem, path: str, create: Callable[[], T]) -> T:
    """Create a file with its missing parents."""
    try:
        return create()
    except NotFoundError:
        if fs.capabilities.is_store:
            raise
    trees.create_dirs(fs, _paths.parent(path))
    return create()


class SingleFiles(Listing):
    transaction_type = SingleTransaction

    def open(
        self,
        path: Any,
        mode: str = "rb",
        block_size: int | None = None,
        cache_options: dict[str, Any] | None = None,
        compression: str | None = None,
        **options: Any,
    ) -> Any:
        compression = get_compression(self._name(path), compression)
        if options.get("version_id"):
            raise UnimplementedError("Only an object's current version can be opened")
        text = {name: options.pop(name) for name in _TEXT_OPTIONS if name in options}
        if "r" in mode and "+" not in mode:
            return super().open(
                path, mode, block_size, cache_options, compression, **options, **text
            )
        file: Any = super().open(path, mode.replace("t", "").replace("b", "") + "b", **options)
        file = CompressingWriter(file, compression) if compression else file
        return file if "b" in mode else ViewTextWriter(file, **text, write_through=True)

    def _open(
        self,
        path: str,
        mode: str = "rb",
        block_size: int | None = None,
        autocommit: bool = True,
        cache_options: dict[str, Any] | None = None,
        cache_type: str = "none",
        **options: Any,
    ) -> IO[bytes]:
        name, (fs, url) = self._name(path), self._resolve(path)
        if "r" in mode and "+" not in mode:
            reader = open_reader(fs, url, name, self._last_find)
            caching = {"cache_type": cache_type or "none", "cache_options": cache_options}
            opened = ViewReader(self, name, reader, url, block_size=block_size, **caching)
            return cast("IO[bytes]", opened)
        if not autocommit and not {"r+", "a+"} & {mode.replace("b", "")}:
            held: list[Held] = []
            writer: Any = open_stream(
                Holding(fs, held.append),
                url,
                mode,
                self._env._files.new_scratch_file,
                atomic="+" in mode,
                **_BINARY,
                **attributes(options),
            )
            return cast("IO[bytes]", ViewWriter(self, name, writer, autocommit=False, held=held))
        # A change to an object is held back until it is closed in any case.
        is_held = not autocommit and not fs.capabilities.stages_writes

        def create() -> Any:
            return self._env.open(url, mode, atomic=is_held, **attributes(options))

        writer = create() if "r" in mode else with_parents(fs, url, create)
        file = ViewWriter(self, name, writer, autocommit=autocommit)
        if self._intrans and not autocommit and "r" in mode:  # fsspec takes `r+` for a read.
            self.transaction.files.append(file)
        return cast("IO[bytes]", file)

    def cat_file(
        self, path: Any, start: int | None = None, end: int | None = None, **options: Any
    ) -> bytes:
        if options.get("version_id"):
            raise UnimplementedError("Only an object's current version can be read")
        if (offset := start or 0) >= 0 and (end is None or end >= 0):
            length = None if end is None else max(end - offset, 0)
            return self._env.read_file(self._url(path), offset=offset, length=length)
        with self._env.new_random_access_file(self._url(path)) as file:
            first, last, _ = slice(start, end).indices(file.size())
            return file.read(first, max(last - first, 0))

    def pipe_file(self, path: Any, value: Any, mode: str = "overwrite", **options: Any) -> None:
        if self._intrans:
            with self.open(path, "xb" if mode == "create" else "wb", **options) as file:
                file.write(value)
            return
        fs, url = self._resolve(path)
        action: WriteMode = "x" if mode == "create" else "w"
        asked = write_options(**attributes(options))
        with_parents(fs, url, lambda: copies.write_file(fs, url, value, action, asked))

    def touch(self, path: Any, truncate: bool = True, **options: Any) -> None:
        def create() -> None:
            if not self.exists(path):
                self._env.write_file(self._url(path), b"")

        if truncate or not self._intrans:
            super().touch(path, truncate, **options)
        else:  # Only in its turn does it show whether the file is there.
            self._in_turn(create)

    def rm_file(self, path: Any) -> None:
        url = self._url(path)
        self._in_turn(lambda: self._env.delete_file(url, missing_ok=self._ignores_missing))

    def _in_turn(self, change: Callable[[], object]) -> None:
        """Make a change now, or in a transaction when that ends well."""
        if self._intrans:
            self.transaction.files.append(Postponed(change))
        else:
            change()

    @property
    def _ignores_missing(self) -> bool:
        """Whether deleting a missing file is no error, which code for s3fs counts on."""
        return "s3" in self.protocol

    def rmdir(self, path: Any) -> None:
        self._env.delete_dir(self._url(path))

    def mkdir(self, path: Any, create_parents: bool = True, **options: Any) -> None:
        fs, url = self._resolve(path)
        try:
            if create_parents:
                with_parents(fs, url, lambda: fs.create_dir(url))
            else:
                fs.create_dir(url)
        except AlreadyExistsError:
            # Code written for s3fs and gcsfs makes a directory without asking if it is there.
            if not (self._has_buckets and self._is_directory(path)):
                raise

    def makedirs(self, path: Any, exist_ok: bool = False) -> None:
        if exist_ok and self._has_buckets:
            # fsspec asks for this before each write, which on a store needs no directory.
            promised.promise(*self._resolve(path), self._env.clock)
            return
        if not exist_ok and not self._has_buckets and self.exists(path):
            raise from_errno(errno.EEXIST, self._url(path))
        self._env.recursively_create_dir(self._url(path))
