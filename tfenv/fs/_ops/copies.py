"""Whole files: reading, writing and renaming them, and passing their bytes on."""

from __future__ import annotations

import contextlib
import errno
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from tfenv import _cancellation
from tfenv.errors import (
    AbortedError,
    from_errno,
)
from tfenv.fs._interface import (
    Editor,
    FileSystem,
    Progress,
    Reader,
    WriteMode,
    Writer,
    passing,
)
from tfenv.fs._ops.atomic import open_atomic

if TYPE_CHECKING:
    from tfenv.fs._write_options import WriteOptions

CHUNK_BYTES = 8 << 20
# To compare a file up to this size costs about as much as to ask a server for its time.
SMALL_BYTES = 128 << 10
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


def source_changed(path: str) -> AbortedError:
    return AbortedError("The file changed while it was being copied", filename=path)


def may_be_whole(before: tuple[int, int | None], after: tuple[int, int | None], read: int) -> bool:
    """Say, from a length and a time at both ends of a read, if the file may only have grown."""
    return before == after or before[0] <= read <= after[0] != before[0]


def chunks_of(reader: Reader | Editor, most: int = sys.maxsize) -> Iterator[bytes]:
    """Yield all that `reader` holds, which may be more than its size says. The last is short."""
    done, is_full = 0, True
    while is_full:
        _cancellation.check()
        chunk = reader.read(done, min(CHUNK_BYTES, most - done))
        yield chunk
        done, is_full = done + len(chunk), len(chunk) == CHUNK_BYTES


def pump(
    reader: Reader | Editor,
    writer: Writer,
    progress: Progress = ignore_progress,
    see: Callable[[bytes], object] = len,
) -> None:
    """Write all that `reader` holds, and let `see` have each chunk."""
    total, done = reader.size(), 0
    for chunk in chunks_of(reader):
        writer.write(chunk)
        see(chunk)
        if chunk or not done:
            done += len(chunk)
            progress(done, max(done, total))
