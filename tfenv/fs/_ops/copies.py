"""Whole files: reading, writing, renaming, and copying within or across filesystems."""

from __future__ import annotations

import contextlib
import errno
from collections.abc import Iterator
from typing import TYPE_CHECKING

from tfenv import _cancellation
from tfenv.errors import (
    AbortedError,
    FailedPreconditionError,
    InvalidArgumentError,
    UnimplementedError,
    from_errno,
)
from tfenv.fs._interface import ABSENT, Editor, FileSystem, Progress, Reader, Writer
from tfenv.fs._ops import trees
from tfenv.fs._ops.atomic import open_atomic
from tfenv.fs._write_options import WriteMode, WriteOptions, mode_with, options_of

if TYPE_CHECKING:
    from tfenv.fs._file_info import FileInfo

CHUNK_BYTES = 8 << 20
_REREADS = 15


def ignore_progress(done: int, total: int) -> None:
    pass


def as_bytes(data: object) -> bytes | memoryview:
    """Return any bytes-like object as flat bytes, without a copy where possible."""
    if type(data) is bytes:
        return data
    try:
        view = memoryview(data)  # type: ignore[arg-type]
    except TypeError:
        raise TypeError(f"a bytes-like object is required, not {type(data).__name__!r}") from None
    return view.cast("B") if view.c_contiguous and view.nbytes else view.tobytes()


@contextlib.contextmanager
def completing(writer: Writer) -> Iterator[None]:
    """Close `writer` after the block, or abort it if the block or the close fails."""
    try:
        yield
        writer.close()
    except BaseException:
        writer.abort()
        raise


def read_file(fs: FileSystem, path: str) -> bytes:
    if (data := fs.try_read(path)) is not None:
        return data
    for _ in range(_REREADS):
        with contextlib.suppress(AbortedError):  # The file was replaced while it was being read.
            return read_through_reader(fs, path)
    return read_through_reader(fs, path)


def read_through_reader(fs: FileSystem, path: str) -> bytes:
    with contextlib.closing(fs.open_read(path)) as reader:
        return reader.read(0, reader.size())


def map_file(fs: FileSystem, path: str) -> memoryview:
    view = fs.try_map(path)
    return memoryview(read_file(fs, path)) if view is None else view


def write_file(fs: FileSystem, path: str, data: object, mode: WriteMode, *, atomic: bool) -> None:
    content = as_bytes(data)
    writer = open_atomic(fs, path, mode, durable=True) if atomic else fs.open_write(path, mode)
    try:  # `completing` does the same, but would make a small write a tenth slower.
        writer.write(content)
        writer.close()
    except BaseException:
        writer.abort()
        raise


def write_if_version(fs: FileSystem, path: str, data: object, mode: WriteMode) -> None:
    content, options = as_bytes(data), options_of(mode)
    if options.if_version is None:
        raise UnimplementedError(
            "if_version is None, as a version is where the filesystem has none;"
            " leave it out to write whatever is there",
            filename=path,
        )
    with completing(writer := open_atomic(fs, path, mode, durable=True)):
        if not options._is_taken:
            raise UnimplementedError("This filesystem cannot write on a condition", filename=path)
        writer.write(content)


def rename(src_fs: FileSystem, src: str, dst_fs: FileSystem, dst: str, *, overwrite: bool) -> None:
    if src_fs is not dst_fs:
        raise from_errno(errno.EXDEV, src, "A rename cannot cross filesystems; use copy_file")
    src_fs.rename_file(src, dst, overwrite=overwrite)


def copy_file(
    src_fs: FileSystem,
    src: str,
    dst_fs: FileSystem,
    dst: str,
    *,
    overwrite: bool,
    progress: Progress | None,
) -> None:
    if overwrite and src_fs is dst_fs and _is_one_file(src_fs, src, dst):
        raise InvalidArgumentError("Cannot copy a file onto itself", filename=src)
    copy_to_another(src_fs, src, dst_fs, dst, overwrite, progress)


def _is_one_file(fs: FileSystem, src: str, dst: str) -> bool:
    try:  # A store compares names with no request, so that comes first.
        return fs.file_identity(dst) == fs.file_identity(src) and trees.exists(fs, dst)
    except ABSENT:
        return False


def copy_to_another(
    src_fs: FileSystem,
    src: str,
    dst_fs: FileSystem,
    dst: str,
    overwrite: bool,
    progress: Progress | None,
) -> None:
    """Copy a file to a name that is known not to be its own."""
    if src_fs is dst_fs and src_fs.try_copy(src, dst, overwrite=overwrite, progress=progress):
        return
    with contextlib.closing(src_fs.open_read(src)) as reader:
        mode: WriteMode = "w" if overwrite else "x"
        bits = None if dst_fs.stages_writes() else _permissions_to_copy(src_fs, src)
        if src_fs is dst_fs and dst_fs.stages_writes():  # A wrapper has declined the store's copy.
            info = src_fs.file_info(src)
            mode = mode_with(mode, info.content_type, info.metadata)
        writer = open_atomic(dst_fs, dst, mode, durable=False, permissions=bits)
        with completing(writer):
            pump(reader, writer, progress or ignore_progress)


def _permissions_to_copy(fs: FileSystem, path: str) -> int | None:
    try:
        bits = fs.permissions(path)
    except FailedPreconditionError:  # A pipe or a device can be copied, but is no regular file.
        return None
    # The copy has a new owner, so it must not be set-user-ID.
    return None if bits is None else bits & 0o777


def pump(reader: Reader | Editor, writer: Writer, progress: Progress) -> None:
    """Write all that `reader` holds, which for a file in /proc is more than its size."""
    total, done = reader.size(), 0
    while True:
        _cancellation.check()
        chunk = reader.read(done, CHUNK_BYTES)
        writer.write(chunk)
        if chunk or not done:
            done += len(chunk)
            progress(done, max(done, total))
        if len(chunk) < CHUNK_BYTES:
            return


def open_replacement(
    fs: FileSystem, path: str, original: FileInfo, given: WriteOptions | None = None
) -> Writer:
    """Start an atomic write that replaces only `original`, and lays `given` over its attributes."""
    given = given or WriteOptions()
    content_type = given.content_type or original.content_type
    if original.version is not None:
        mode = mode_with("w", content_type, given.metadata, original.version)
        options_of(mode)._keeps_attributes = True
        with contextlib.suppress(UnimplementedError):
            writer = open_atomic(fs, path, mode, durable=True)
            if options_of(mode)._is_taken:
                return writer
            writer.abort()
    # This filesystem cannot write on a condition, so a close race goes unseen.
    if not trees.exists(fs, path) or fs.file_info(path) != original:
        raise AbortedError("The file has changed since it was read", filename=path)
    metadata = {**original.metadata, **given.metadata}
    return open_atomic(fs, path, mode_with("w", content_type, metadata or None), durable=True)
