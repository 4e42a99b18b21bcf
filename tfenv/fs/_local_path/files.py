"""A name on the real disk that stands for one file."""

from __future__ import annotations

import contextlib
import errno
import os
import stat
from collections.abc import Iterator

from tfenv.errors import (
    FailedPreconditionError,
    from_errno,
    naming,
)
from tfenv.fs import _access
from tfenv.fs._forwarding import InterceptedReader, InterceptedWriter, backend_of
from tfenv.fs._interface import FileSystem, Reader, Writer
from tfenv.fs._local import LocalFileSystem
from tfenv.fs._local.files import LocalReader, LocalWriter
from tfenv.fs._local_path.scratch import DISK, Scratch, anchored, base_name, refuse_open_files
from tfenv.fs._ops import copies
from tfenv.fs._ops.atomic import SiblingWriter, open_atomic
from tfenv.fs._ops.replacements import CheckedLast, Original
from tfenv.fs._transfer.disks import translating
from tfenv.fs._transfer.engine import Tools
from tfenv.fs._transfer.files import How, carry


@contextlib.contextmanager
def file_to_read(fs: FileSystem, path: str, tools: Tools) -> Iterator[str]:
    if isinstance(backend_of(fs), LocalFileSystem):
        with contextlib.closing(fs.open_read(path)) as reader:
            on_disk = _name_on_disk(reader)
        if on_disk is not None:
            yield on_disk
            return
    with Scratch(path) as scratch:
        name = os.path.join(scratch.folder, base_name(path))
        DISK.open_write(name, "x", permissions=0o600).close()  # The copy keeps these bits.
        carry(fs, path, DISK, name, How(tools.now_nanos), None)
        yield name


@contextlib.contextmanager
def file_to_write(fs: FileSystem, path: str, mode: str) -> Iterator[str]:
    path = anchored(fs, path)
    original = Original(fs, path) if mode == "r+" else None
    with Scratch(path, _rehearse(fs, path, original)) as scratch:
        name = os.path.join(scratch.folder, base_name(path))
        if original:
            with copies.completing(writer := DISK.open_write(name, "x", permissions=0o600)):
                original.read_into(writer)
        yield name
        if scratch.is_ours():
            _check_left_file(name, path)
            _publish(name, fs, path, original)


def _name_on_disk(reader: Reader) -> str | None:
    """Name the regular file that `reader` reads, if no user's code stands in between."""
    while type(reader) is InterceptedReader:
        reader = reader._inner
    if type(reader) is LocalReader:
        with contextlib.suppress(OSError):
            found = os.stat(reader._path)
            if stat.S_ISREG(found.st_mode) and os.path.samestat(found, os.fstat(reader.fd)):
                return anchored(DISK, reader._path)
    return None


def _sibling_on_disk(writer: Writer) -> str | None:
    """Name the file that an atomic writer fills, if no user's code stands in between."""
    if type(writer) is CheckedLast:
        writer = writer.inner
    while type(writer) is InterceptedWriter:
        writer = writer._inner
    if type(writer) is SiblingWriter and type(writer.sibling) is LocalWriter:
        return writer.sibling.path_on_disk
    return None


def _open_destination(fs: FileSystem, path: str, original: Original | None) -> Writer:
    if original is None:
        return open_atomic(fs, path, "w", durable=True)
    return original.open_replacement()


def _rehearse(fs: FileSystem, path: str, original: Original | None = None) -> str | None:
    """Fail now if the write cannot start. Return its directory, if that is on the real disk.

    The writer is not kept, as its connection and its checks may not last as long as the block.
    """
    writer = _open_destination(fs, path, original)
    writer.abort()
    sibling = _sibling_on_disk(writer)
    return sibling and os.path.dirname(anchored(DISK, sibling))


def _check_left_file(name: str, path: str) -> None:
    folder, base = os.path.split(name)
    others = sorted(entry.name for entry in DISK.list_dir(folder) if entry.name != base)
    if os.path.isdir(name):
        reason = "The block left a directory; to publish one, end the path with a slash"
        raise from_errno(errno.EISDIR, path, reason)
    if not os.path.isfile(name):
        hint = f" (it left {others[:5]} beside it)" if others else ""
        reason = f"Nothing is published, as the block left no file at the name it was given{hint}"
        raise FailedPreconditionError(reason, filename=path)
    sizes = {other: os.lstat(os.path.join(folder, other)).st_size for other in others}
    if with_data := [other for other in others if sizes[other]]:
        raise FailedPreconditionError(
            f"Nothing is published, as the file may need {with_data[:5]} beside it;"
            " close it inside the block, or end the path with a slash to publish a directory",
            filename=path,
        )
    refuse_open_files(folder, path)


def _publish(name: str, fs: FileSystem, path: str, original: Original | None) -> None:
    with copies.completing(writer := _open_destination(fs, path, original)), naming(path):
        sibling = _sibling_on_disk(writer)
        if sibling is None or not _replace_sibling(name, sibling):
            with contextlib.closing(DISK.open_read(name)) as reader:
                copies.pump(reader, writer)


def _replace_sibling(name: str, sibling: str) -> bool:
    """Put a file in the place of an atomic write's empty one, with its bits and owner, if it can.

    A file that has another name stays, since that name would then change the published file.
    """
    with translating(name):
        if os.path.islink(name) or os.stat(name).st_nlink > 1:
            return False
        os.chmod(name, 0o600)
        file = LocalWriter(name, os.O_WRONLY, None)
    with copies.completing(file):
        _access.inherit(name, sibling)
        file.sync()
    try:
        os.replace(name, sibling)
    except OSError:  # A link now leads to another mount.
        return False
    return True
