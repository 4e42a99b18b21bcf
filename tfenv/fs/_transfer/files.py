"""Copying one whole version of a file, with its attributes."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import mimetypes
from collections.abc import Callable
from typing import NamedTuple

from tfenv._fork import held_off
from tfenv.errors import FailedPreconditionError, InvalidArgumentError, UnimplementedError
from tfenv.fs import _paths
from tfenv.fs._built_in import BuiltIn
from tfenv.fs._file_info import FileInfo
from tfenv.fs._forwarding import backend_of
from tfenv.fs._interface import ABSENT, FileSystem, Progress, Reader, Writer, passing
from tfenv.fs._ops import copies, times, trees
from tfenv.fs._ops.atomic import open_atomic
from tfenv.fs._ops.checksums import Checksum
from tfenv.fs._ops.copies import SMALL_BYTES
from tfenv.fs._schemes import family_of
from tfenv.fs._transfer import disks
from tfenv.fs._write_options import NO_TYPES, WriteOptions

_TYPE_OF_COMPRESSION = {
    "gzip": "application/gzip",
    "bzip2": "application/x-bzip2",
    "xz": "application/x-xz",
}
_NOTHING_ASKED = WriteOptions()


class How(NamedTuple):
    """How to copy. For a move the copy is durable."""

    now_nanos: Callable[[], int]
    overwrite: bool = True
    keeps_time: bool = False
    is_move: bool = False
    options: WriteOptions = _NOTHING_ASKED
    most_bits: int = 0o777  # The copy has a new owner, so it must not be set-user-ID.


def copy_file(
    src_fs: FileSystem, src: str, dst_fs: FileSystem, dst: str, how: How, progress: Progress | None
) -> None:
    if how.overwrite and src_fs is dst_fs and _is_one_file(src_fs, src, dst):
        raise InvalidArgumentError("Cannot copy a file onto itself", filename=src)
    carry(src_fs, src, dst_fs, dst, how, progress)


def _is_one_file(fs: FileSystem, src: str, dst: str) -> bool:
    try:  # A store compares names with no request, so that comes first.
        return fs.file_identity(dst) == fs.file_identity(src) and trees.exists(fs, dst)
    except ABSENT:
        return False


def carry(
    src_fs: FileSystem, src: str, dst_fs: FileSystem, dst: str, how: How, progress: Progress | None
) -> None:
    """Copy a file to a name that is known not to be its own."""
    if src_fs is dst_fs and not how.is_move and how.most_bits == 0o777:
        options = how.options
        if how.keeps_time:
            options = _with_time(options, stamped := src_fs.file_info(src), dst_fs, dst, how)
            disks.make_time_tell(src_fs, src, stamped.length)
        more = passing(how.options, src_fs.try_copy, dst) and {"options": options}
        if src_fs.try_copy(src, dst, overwrite=how.overwrite, progress=progress, **more):
            return
    writer, left_out = filled(src_fs, src, dst_fs, dst, how, progress)
    with copies.completing(writer):
        pass
    if left_out:  # The store beneath the wrapper adds them, by copying the object onto itself.
        backend_of(dst_fs).try_copy(dst, dst, overwrite=True, progress=None, options=left_out)


def filled(
    src_fs: FileSystem,
    src: str,
    dst_fs: FileSystem,
    dst: str,
    how: How,
    progress: Progress | None = None,
    reader: Reader | None = None,
) -> tuple[Writer, WriteOptions | None]:
    """Do what `_open_copy` does, and give the writer one whole version of the source.

    `reader` is the source, if that is open already.
    """
    with contextlib.ExitStack() as cleanup:
        if src_fs.capabilities.stages_writes:
            cleanup.callback((reader := reader or src_fs.open_read(src)).close)
        is_pinned = getattr(reader, "pinned_version", None) is not None
        info: FileInfo = getattr(reader, "pinned_info", None) or src_fs.file_info(src)
        is_watched, bits = not is_pinned, None
        try:
            bits = None if src_fs.capabilities.is_store else src_fs.permissions(src)
        except FailedPreconditionError:  # A pipe or a device can be copied, but has no versions.
            is_watched = False
        if reader is None or not is_pinned:  # What is read must be no older than `info`.
            cleanup.callback((reader := src_fs.open_read(src)).close)
        tells = info.version is not None or times.is_settled(info.mtime_nsec, how.now_nanos())
        tells = tells and not disks.needs_second_read(src_fs, src)
        if how.keeps_time:
            disks.make_time_tell(src_fs, src, info.length)
        writer, left_out = _open_copy(info, bits, dst_fs, dst, how)
        try:
            read = Checksum()
            see = read.add if is_watched else len
            copies.pump(reader, writer, progress or copies.ignore_progress, see)
            if is_watched and not _is_whole(src_fs, src, info, read, stamp_tells=tells):
                raise copies.source_changed(src)
            cleanup.close()
        except BaseException:
            writer.abort()
            raise
    return writer, left_out


def _is_whole(
    fs: FileSystem, path: str, before: FileInfo, read: Checksum, *, stamp_tells: bool
) -> bool:
    try:
        after = fs.file_info(path)
        if after == before and stamp_tells:
            return True
        stamps = (before.length, before.mtime_nsec), (after.length, after.mtime_nsec)
        # A file that was read to its stated end may also grow during the second read.
        may_have_grown = after.length > before.length or after.length == read.length
        return copies.may_be_whole(*stamps, read.length) and read.matches(
            fs, path, may_have_grown=may_have_grown
        )
    except ABSENT:
        return False


def _open_copy(
    info: FileInfo, bits: int | None, fs: FileSystem, path: str, how: How
) -> tuple[Writer, WriteOptions | None]:
    """Return the writer, and the source's attributes if a wrapper takes no options for them."""
    start = functools.partial(
        open_atomic,
        fs,
        path,
        "w" if how.overwrite else "x",
        durable=how.is_move,
        permissions=bits and bits & how.most_bits,
    )
    own = FileInfo("", 0, None, False) if _paths.is_web_address(info.path) else info
    own_type = None if own.content_type in NO_TYPES else own.content_type
    has_attributes, keeps = (
        own_type or own.metadata or own.headers,
        fs.capabilities.keeps_attributes,
    )
    plain = how.options if keeps else _with_time(how.options, info, fs, path, how)
    if not (keeps or (has_attributes and fs.capabilities.stages_writes)):
        return start(options=plain), None
    options = dataclasses.replace(
        plain,
        content_type=plain.content_type or own_type or type_by_name(path),
        metadata={**own.metadata, **plain.metadata},
        headers={**own.headers, **plain.headers},
    )
    try:
        return start(options=_with_time(options, info, fs, path, how)), None
    except UnimplementedError:  # A wrapper that takes no options serves what asks for none.
        if has_attributes and keeps and not isinstance(backend_of(fs), BuiltIn):
            raise
    return start(options=plain), options if has_attributes and keeps else None


def type_by_name(path: str) -> str | None:
    if not mimetypes.inited:
        with held_off():  # A child would keep the half of the table that had been read.
            mimetypes.init()
    kind, compression = mimetypes.guess_type(
        "file" + "".join(_paths.split(path)[1].partition(".")[1:])
    )
    return _TYPE_OF_COMPRESSION.get(compression) if compression else kind


def time_of(info: FileInfo) -> int | None:
    """Return the time that was kept with an object, or else the file's own."""
    kept = times.stored_time(info.metadata)
    return info.mtime_nsec if kept is None else kept


def _with_time(
    options: WriteOptions, info: FileInfo, fs: FileSystem, path: str, how: How
) -> WriteOptions:
    """Add the time that the copy is to have, if it is not simply that of its writing."""
    time, now = time_of(info), how.now_nanos()
    if time is None:
        return options
    if not fs.capabilities.is_store:
        # Any copy that is made within its source's second would look later than the next change.
        is_in_doubt = (
            _paths.scheme_of(info.path) or _paths.scheme_of(path) or info.length > SMALL_BYTES
        )
        if how.keeps_time or (
            is_in_doubt and times.whole_seconds(time) == times.whole_seconds(now)
        ):
            return dataclasses.replace(
                options, mtime_nsec=time_to_keep(time, info.length, path, now)
            )
    elif how.keeps_time and fs.capabilities.keeps_attributes and times.is_settled(time, now):
        has_key = any(key.lower() == times.TIME_KEY for key in info.metadata)
        if not has_key:  # An object's own value travels with the rest of its metadata.
            text = times.time_as_text(time, family_of(_paths.scheme_of(path)))
            return dataclasses.replace(options, metadata={**options.metadata, times.TIME_KEY: text})
    return options


def time_to_keep(time: int, length: int, path: str, now_nanos: int) -> int:
    """Return a source's time, or an earlier one while a large source could change and keep it."""
    shown = times.whole_seconds(time) if _paths.scheme_of(path) else time  # SFTP keeps seconds.
    return time if length <= SMALL_BYTES or times.is_settled(shown, now_nanos) else shown - 1
