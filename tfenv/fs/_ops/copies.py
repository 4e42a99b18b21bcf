"""Moving bytes: whole-file writes, and copies within or across filesystems."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

from tfenv.errors import InvalidArgumentError
from tfenv.fs._ops import trees

if TYPE_CHECKING:
    from tfenv.fs._interface import FileSystem, Progress, Reader, Writer

CHUNK_BYTES = 8 << 20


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


def write_file(fs: FileSystem, path: str, data: object, *, atomic: bool) -> None:
    content = as_bytes(data)
    if atomic:
        writer = fs._open_atomic(path, exclusive=False, durable=True)
    else:
        writer = fs.open_write(path, "w")
    try:  # As in `completing`, which would add a tenth to a small write.
        writer.write(content)
        writer.close()
    except BaseException:
        writer.abort()
        raise


def copy_file(
    src_fs: FileSystem,
    src: str,
    dst_fs: FileSystem,
    dst: str,
    *,
    overwrite: bool,
    progress: Progress | None,
) -> None:
    report = progress or ignore_progress
    if src_fs is not dst_fs:
        stream(src_fs, src, dst_fs, dst, overwrite=overwrite, progress=report)
    elif overwrite and trees.exists(dst_fs, dst) and src_fs._identity(src) == dst_fs._identity(dst):
        raise InvalidArgumentError("Cannot copy a file onto itself", filename=src)
    else:
        src_fs._copy_file(src, dst, overwrite=overwrite, progress=report)


def stream(
    src_fs: FileSystem,
    src: str,
    dst_fs: FileSystem,
    dst: str,
    *,
    overwrite: bool,
    progress: Progress,
) -> None:
    with contextlib.closing(src_fs.open_read(src)) as reader:
        writer = dst_fs._open_atomic(dst, exclusive=not overwrite, durable=False)
        with completing(writer):
            pump(reader, writer, progress)


def pump(reader: Reader, writer: Writer, progress: Progress) -> None:
    """Write all that `reader` holds, which for a file in /proc is more than its size."""
    total, done = reader.size(), 0
    while True:
        chunk = reader.read(done, CHUNK_BYTES)
        writer.write(chunk)
        if chunk or not done:
            done += len(chunk)
            progress(done, max(done, total))
        if len(chunk) < CHUNK_BYTES:
            return
