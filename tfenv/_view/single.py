"""A view's calls on one file or directory."""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Callable
from typing import IO, Any, TypeVar, cast

from fsspec.callbacks import DEFAULT_CALLBACK
from fsspec.core import get_compression
from fsspec.utils import isfilelike

from tfenv._view.files import CompressingWriter, ViewReader, ViewTextWriter, ViewWriter
from tfenv._view.last_find import open_reader
from tfenv._view.listing import Listing
from tfenv.errors import AlreadyExistsError, NotFoundError, UnimplementedError, from_errno
from tfenv.fs import _paths
from tfenv.fs._interface import FileSystem, WriteMode, write_options
from tfenv.fs._local import LocalFileSystem
from tfenv.fs._ops import copies, trees

T = TypeVar("T")

# fsspec's `get` and `put` have their other end here, whatever the Env's own disk is.
_DISK = LocalFileSystem()
_TEXT_OPTIONS = ("encoding", "errors", "newline")
# Each of these is either heeded, or only tunes how another filesystem would move the same bytes.
_KNOWN_OPTIONS = frozenset(
    {"content_type", "ContentType", "metadata", "Metadata", "autocommit", "cache_type"}
    | {"size", "block_size", "chunksize", "batch_size", "max_concurrency", "fill_cache"}
)


def with_parents(
    fs: FileSystem, path: str, create: Callable[[], T], needs: tuple[FileSystem, str] | None = None
) -> T:
    """Create a file with its missing parents, unless the source that it `needs` is missing."""
    try:
        return create()
    except NotFoundError:
        if fs.capabilities.is_store:
            raise
        if needs and not trees.is_taken(*needs):
            raise
    trees.create_dirs(fs, _paths.parent(path))
    return create()


def _attributes(options: dict[str, Any]) -> dict[str, Any]:
    """Take a write's attributes, by tfenv's and gcsfs's names or by those of s3fs."""
    return {
        "content_type": options.get("content_type") or options.get("ContentType"),
        "metadata": options.get("metadata") or options.get("Metadata"),
    }


class SingleFiles(Listing):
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
        self._warn_of_unknown(options)
        if "r" in mode and "+" not in mode:
            return super().open(
                path, mode, block_size, cache_options, compression, **options, **text
            )
        file: Any = super().open(path, mode.replace("t", "").replace("b", "") + "b", **options)
        file = CompressingWriter(file, compression) if compression else file
        return file if "b" in mode else ViewTextWriter(file, **text, write_through=True)

    def _warn_of_unknown(self, options: dict[str, Any]) -> None:
        self._warn_of_ignored(name for name in options.keys() - _KNOWN_OPTIONS if options[name])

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
            file = ViewReader(self, name, reader, url, block_size=block_size, **caching)
            return cast("IO[bytes]", file)
        # An append to an object is held back until it is closed in any case.
        is_held = not autocommit and not fs.capabilities.stages_writes

        def create() -> Any:
            return self._env.open(url, mode, atomic=is_held, **_attributes(options))

        writer = create() if "r" in mode else with_parents(fs, url, create)
        return cast("IO[bytes]", ViewWriter(self, name, writer, autocommit=autocommit))

    def cat_file(
        self, path: Any, start: int | None = None, end: int | None = None, **options: Any
    ) -> bytes:
        if options.get("version_id"):
            raise UnimplementedError("Only an object's current version can be read")
        if not start and end is None:
            return self._env.read_file(self._url(path))
        with self._env.new_random_access_file(self._url(path)) as file:
            first, last, _ = slice(start, end).indices(file.size())
            return file.read(first, max(last - first, 0))

    def pipe_file(self, path: Any, value: Any, mode: str = "overwrite", **options: Any) -> None:
        if self._intrans:
            with self.open(path, "xb" if mode == "create" else "wb", **options) as file:
                file.write(value)
            return
        self._warn_of_unknown(options)
        fs, url = self._resolve(path)
        action: WriteMode = "x" if mode == "create" else "w"
        asked = write_options(**_attributes(options))
        with_parents(fs, url, lambda: copies.write_file(fs, url, value, action, asked))

    def cp_file(self, path1: Any, path2: Any, **options: Any) -> None:
        self._copy_one(self._resolve(path1), self._resolve(path2), DEFAULT_CALLBACK)

    def get_file(
        self,
        rpath: Any,
        lpath: Any = None,
        callback: Any = DEFAULT_CALLBACK,
        outfile: Any = None,
        **options: Any,
    ) -> None:
        if outfile is not None or isfilelike(lpath):
            super().get_file(rpath, lpath, callback=callback, outfile=outfile)
        else:
            self._copy_one(self._resolve(rpath), (_DISK, os.fsdecode(lpath)), callback)

    def put_file(
        self,
        lpath: Any,
        rpath: Any,
        callback: Any = DEFAULT_CALLBACK,
        mode: str = "overwrite",
        **options: Any,
    ) -> None:
        self._warn_of_unknown(options)
        lpath, (fs, url) = os.fsdecode(lpath), self._resolve(rpath)
        if os.path.isdir(lpath) or not (self._intrans or any(_attributes(options).values())):
            self._copy_one((_DISK, lpath), (fs, url), callback, overwrite=mode != "create")
            return
        with (
            contextlib.closing(_DISK.open_read(lpath)) as reader,
            self.open(rpath, "xb" if mode == "create" else "wb", **options) as file,
        ):
            callback.set_size(reader.size())
            copies.pump(reader, file, lambda done, total: callback.absolute_update(done))

    def _copy_one(
        self,
        src: tuple[FileSystem, str],
        dst: tuple[FileSystem, str],
        callback: Any,
        *,
        overwrite: bool = True,
    ) -> None:
        def progress(done: int, total: int) -> None:
            callback.set_size(total)
            callback.absolute_update(done)

        def copy() -> None:
            copies.copy_file(*src, *dst, overwrite=overwrite, progress=progress)

        try:
            with_parents(*dst, copy, needs=src)
        except IsADirectoryError:
            if not trees.is_directory(*src):
                raise
            trees.create_dirs(*dst)

    def rm_file(self, path: Any) -> None:
        self._env.delete_file(self._url(path), missing_ok=self._ignores_missing)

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
            if not (self._has_buckets and self.isdir(path)):
                raise

    def makedirs(self, path: Any, exist_ok: bool = False) -> None:
        if exist_ok and self._has_buckets:
            return  # fsspec asks for this before each write, which on a store needs no directory.
        if not exist_ok and not self._has_buckets and self.exists(path):
            raise from_errno(errno.EEXIST, self._url(path))
        self._env.recursively_create_dir(self._url(path))
