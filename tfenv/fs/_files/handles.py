"""The files that `Env` hands out: one behaviour over every backend's reader and writer."""

from __future__ import annotations

import errno
import functools
import gc
import operator
import sys
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, NoReturn, Self, final

from tfenv import _fork
from tfenv._interrupts import import_whole
from tfenv.errors import AbortedError, FailedPreconditionError, InvalidArgumentError, redact
from tfenv.fs._interface import passing
from tfenv.fs._ops.atomic import open_atomic
from tfenv.fs._ops.copies import as_bytes
from tfenv.fs._ops.finalizers import clean_up, report_lost_work, witnesses

if TYPE_CHECKING:
    from typing_extensions import Buffer

    from tfenv.fs._files.endings import Opening
    from tfenv.fs._interface import FileSystem, Reader, WriteMode, Writer
    from tfenv.fs._write_options import WriteOptions

_BUFFER_BYTES = 1 << 16


class ClosedFileError(FailedPreconditionError, ValueError):
    """Also a `ValueError`, which is what the built-in files raise."""

    def __init__(self, message: str = "The file is closed", *, filename: str | None = None) -> None:
        super().__init__(message, errno=errno.EBADF, filename=filename)


def open_writable(
    fs: FileSystem, path: str, mode: WriteMode, options: WriteOptions | None, *, atomic: bool
) -> WritableFile:
    if not atomic:
        return WritableFile(
            fs.open_write(path, mode, **passing(options, fs.open_write, path)), path
        )
    if mode == "a":
        raise InvalidArgumentError("An append cannot be atomic", filename=path)
    return WritableFile(open_atomic(fs, path, mode, durable=True, options=options), path)


@final
class WritableFile:
    """A buffered file that grows at its end, for one thread at a time. `Env` makes them.

    `with` closes the file, or aborts it if the block raises. After `close` or `abort`, a write is a
    `FailedPreconditionError`. The first error sticks: every later call raises it, and nothing more
    is published. A failed sync is never retried, since the kernel may have dropped the bytes.

    One that is dropped while open is aborted, with a warning. Close a network file before the
    program ends, since Python drops its last objects when requests can no longer be sent. The
    writer then loses its unsent bytes, says so on stderr, and may leave a temporary file or S3
    parts.

    A forked child leaves its parent's bytes alone. It finds an atomic write or an object closed,
    and may add its own bytes to a local file that is written in place.
    """

    _is_inherited = False
    _opening: Opening | None = None  # With this, a drop that no exception has caused publishes.
    _writer: Writer | None = None

    def __init__(self, writer: Writer, name: str) -> None:
        self._name = name
        self._shown_name = redact(name)  # At exit, a finalizer could not import `re`.
        self._pieces: list[bytes] = []
        self._room = self._buffer_bytes = _BUFFER_BYTES
        self._error: BaseException | None = None
        self._witnesses = witnesses[-1:]
        self._writer = writer
        _fork.call_after_fork(WritableFile._leave_to_parent, self)

    @property
    def name(self) -> str:
        """The file's path."""
        return self._name

    def append(self, data: Buffer) -> None:
        """Add any bytes-like object to the end of the file."""
        if type(data) is bytes and (room := self._room - len(data)) > 0:
            self._room = room
            self._pieces.append(data)
            return
        content = as_bytes(data)
        if len(content) < self._room:
            self.append(bytes(content))
        else:
            self._drain(content)

    def flush(self) -> None:
        """Pass buffered bytes on. Others see them now unless the write is atomic or an object."""
        self._drain()

    def sync(self) -> None:
        """Make the bytes so far, but not a new file's name, survive power loss.

        On an object store this publishes them, unless the write is atomic.
        """
        self._change(self._drain().sync)

    def tell(self) -> int:
        """Return the length of the file, counting buffered bytes."""
        return self._usable_writer().tell() + self._buffer_bytes - self._room

    def close(self) -> None:
        """Flush, publish and release the file. Only an atomic write is also synced.

        Closing again does nothing, unless there was an error to repeat.
        """
        if self._writer is None and self._error is None:
            return
        self._change(self._drain().close)
        self._writer, self._room = None, 0

    def abort(self) -> None:
        """Release the file and publish nothing more; never raises an `OSError`.

        An atomic write or an object keeps its last published content. A file written in place
        has none to go back to, so it keeps all that was appended.
        """
        if self._writer is not None and not self._writer.staged:
            try:
                self._drain()
            except OSError:
                return
        self._release()

    def _usable_writer(self) -> Writer:
        if self._error is not None:
            raise self._error
        if self._writer is None:
            raise self._closed_error()
        return self._writer

    def _closed_error(self) -> ClosedFileError:
        if self._is_inherited:
            reason = "The file belongs to the process that this one was forked from"
            return ClosedFileError(reason, filename=self._name)
        return ClosedFileError(filename=self._name)

    def _leave_to_parent(self) -> None:
        if self._writer is None:
            return
        self._is_inherited, self._pieces, self._room = True, [], self._buffer_bytes
        if self._writer.staged:
            _fork.inherited.append(self._writer)
            self._writer, self._room = None, 0

    def _drain(self, more: bytes | memoryview = b"") -> Writer:
        writer = self._usable_writer()
        buffered = b"".join(self._pieces)
        self._pieces, self._room = [], self._buffer_bytes
        try:
            for data in (buffered, more):
                if data:
                    writer.write(data)
        except BaseException as error:
            self._fail(error)
            raise
        return writer

    def _change(self, step: Callable[[], None]) -> None:
        try:
            step()
        except BaseException as error:
            self._fail(error)
            raise

    def _give_up(self, error: Exception) -> NoReturn:
        """Abort, and raise `error` now and from every later call."""
        self._usable_writer()
        self.abort()
        self._error = error
        raise error

    def _fail(self, error: BaseException) -> None:
        # Nobody knows how much of an interrupted write went through.
        interrupted = AbortedError("An earlier write was interrupted", filename=self._name)
        self._error = error if isinstance(error, Exception) else interrupted
        self._release()

    def _release(self) -> None:
        writer, self._writer, self._pieces, self._room = self._writer, None, [], 0
        if writer is not None:
            writer.abort()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *details: object) -> None:
        if kind is None:
            self.close()
            return
        self.abort()
        for raised in details:
            # A library may have swallowed the file's own error, and then failed in a vaguer way.
            if isinstance(raised, Exception) and self._error not in (None, raised):
                raised.add_note(f"The file had failed earlier: {self._error}")

    def __del__(self) -> None:
        self._drop(is_collected=gc.is_finalized(self))

    def _drop(self, *, is_collected: bool) -> None:
        if self._writer is None:
            return
        abandon = functools.partial(clean_up, self.abort if self._is_inherited else self._abandon)
        # The collector comes at any place, which then says nothing of how the writing ended.
        if self._opening is None or is_collected or sys.is_finalizing():
            abandon()
        else:
            self._opening.settle(functools.partial(clean_up, self._publish_dropped), abandon)

    def _publish_dropped(self) -> None:
        try:
            self.close()
        except OSError as error:
            message = f"{self!r} was never closed, and could not be published: {error}"
            report_lost_work(message, self._witnesses, is_whole=True)
            raise

    def _abandon(self) -> None:
        staged = self._usable_writer().staged
        self.abort()
        discarded = staged or self._error is not None
        message = f"{self!r} was never closed" + (", so its bytes were discarded" * discarded)
        if discarded:  # Python hides a ResourceWarning by default, so lost work is logged too.
            report_lost_work(message, self._witnesses)
        warnings.warn(message, ResourceWarning, stacklevel=4)

    def __repr__(self) -> str:
        return f"<WritableFile {self._shown_name!r}>"


@final
class RandomAccessFile:
    """A file open for reading at any offset, from any number of threads. `Env` makes them.

    On an object store it stays on one version, or raises `AbortedError`. `with` closes it.
    """

    _swallowed_error: OSError | None = None

    def __init__(self, reader: Reader, name: str) -> None:
        # Each read holds a reference, so a close in another thread cannot free its descriptor.
        self._shared: _SharedReader | None = _SharedReader(reader)
        self._name = name

    @property
    def name(self) -> str:
        """The file's path."""
        return self._name

    def read(self, offset: int, n: int) -> bytes:
        """Return `n` bytes from `offset`, and fewer only at the end of the file."""
        offset, n = operator.index(offset), operator.index(n)
        if offset < 0 or n < 0:
            reason = f"Offset and length must not be negative, but are {offset} and {n}"
            raise InvalidArgumentError(reason, filename=self._name)
        shared = self._open_shared()
        try:
            return shared.reader.read(offset, n)
        except OSError as error:
            self._note_failure(error)
            raise

    def size(self) -> int:
        """Return the length of the file in bytes."""
        shared = self._open_shared()
        return shared.reader.size()

    def close(self) -> None:
        """Release the file once reads under way end. Later ones are `FailedPreconditionError`."""
        self._shared = None
        error, self._swallowed_error = self._swallowed_error, None
        if error:
            raise error

    def _note_failure(self, error: OSError) -> None:
        """If the caller will swallow an error, repeat it from each later call and from `close`."""
        if import_whole("tfenv.fs._files.endings").is_error_swallowed():
            self._shared, self._swallowed_error = None, error

    def _open_shared(self) -> _SharedReader:
        shared = self._shared
        if shared is None:
            raise self._swallowed_error or ClosedFileError(filename=self._name)
        return shared

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<RandomAccessFile {redact(self._name)!r}>"


class _SharedReader:
    """Closes a reader when the last reference to it goes."""

    def __init__(self, reader: Reader) -> None:
        self.reader = reader

    def __del__(self) -> None:
        if hasattr(self, "reader"):  # Ctrl-C may have ended `__init__`.
            clean_up(self.reader.close)
