"""Whole files: reading, writing, renaming, and copying within or across filesystems."""

from __future__ import annotations

import contextlib
import errno
import functools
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
from tfenv.fs._interface import (
    ABSENT,
    Editor,
    FileSystem,
    Progress,
    Reader,
    WriteMode,
    Writer,
    passing,
    write_options,
)
from tfenv.fs._ops import trees
from tfenv.fs._ops.atomic import open_atomic

if TYPE_CHECKING:
    from tfenv.fs._write_options import WriteOptions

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


def write_file(
    fs: FileSystem,
    path: str,
    data: object,
    mode: WriteMode = "w",
    options: WriteOptions | None = None,
    *,
    atomic: bool = False,
) -> None:
    content = as_bytes(data)
    if atomic:
        writer = open_atomic(fs, path, mode, durable=True, options=options)
    elif options is None:
        writer = fs.open_write(path, mode)
    else:
        writer = fs.open_write(path, mode, **passing(options, fs.open_write, path))
    try:  # `completing` does the same, but would make a small write a tenth slower.
        writer.write(content)
        writer.close()
    except BaseException:
        writer.abort()
        raise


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
    options: WriteOptions | None = None,
) -> None:
    """Copy a file to a name that is known not to be its own."""
    if src_fs is dst_fs:
        more = passing(options, src_fs.try_copy, dst)
        if src_fs.try_copy(src, dst, overwrite=overwrite, progress=progress, **more):
            return
    with contextlib.closing(src_fs.open_read(src)) as reader:
        mode: WriteMode = "w" if overwrite else "x"
        bits = None if dst_fs.capabilities.stages_writes else _permissions_to_copy(src_fs, src)
        start = functools.partial(open_atomic, dst_fs, dst, mode, durable=False, permissions=bits)
        writer = None
        if src_fs is dst_fs and dst_fs.capabilities.keeps_attributes:
            info = src_fs.file_info(src)  # A wrapper has declined the store's own copy.
            with contextlib.suppress(UnimplementedError):  # It may take no options either.
                writer = start(options=write_options(info.content_type, info.metadata))
        with completing(writer := writer or start(options=options)):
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
