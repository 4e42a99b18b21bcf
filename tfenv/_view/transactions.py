"""Holding a view's changes back until their transaction ends, in bounded memory."""

from __future__ import annotations

import contextlib
import errno
import os
import sys
import tempfile
import weakref
from collections.abc import Callable
from types import FrameType
from typing import NamedTuple, Self

from fsspec.transaction import Transaction

from tfenv.errors import FailedPreconditionError, from_errno
from tfenv.fs import _paths
from tfenv.fs._forwarding import ForwardingFileSystem
from tfenv.fs._interface import ABSENT, Capabilities, Editor, FileSystem, WriteMode, passing
from tfenv.fs._local import LocalFileSystem
from tfenv.fs._ops import copies, trees
from tfenv.fs._ops.atomic import TEMPORARY_PREFIX, open_atomic
from tfenv.fs._transfer.disks import translating
from tfenv.fs._write_options import WriteOptions

_DISK = LocalFileSystem()


class SingleTransaction(Transaction):  # type: ignore[misc]
    def __enter__(self) -> Self:
        if self.fs._intrans:  # Its end would end the outer one too.
            raise FailedPreconditionError("A transaction cannot be inside another")
        self.start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            super().__exit__(kind, error, traceback)
        except PermissionError as refusal:
            _tell_lightning(refusal, sys._getframe(1))
            raise
        if isinstance(error, PermissionError):
            _tell_lightning(error, sys._getframe(1))


def _tell_lightning(refusal: PermissionError, caller: FrameType) -> None:
    """Lightning swallows this class of error as it saves, and trains on without a checkpoint."""
    if str(caller.f_globals.get("__name__")).startswith("lightning"):
        raise FailedPreconditionError(f"The checkpoint was not saved: {refusal}") from refusal


class Postponed(NamedTuple):
    """A call that takes its turn among the files of a transaction."""

    commit: Callable[[], object]

    def discard(self) -> None:
        pass


class Held:
    """A `Writer` on a temporary file, which needs no descriptor between `close` and `commit`."""

    staged = True

    def __init__(
        self, fs: FileSystem, path: str, mode: WriteMode, options: WriteOptions | None
    ) -> None:
        self._fs, self._path, self._mode, self._options = fs, path, mode, options
        self._start, self._is_complete = 0, False
        if mode == "x" and trees.is_taken(fs, path):
            raise from_errno(errno.EEXIST, path)
        with contextlib.suppress(*ABSENT):
            self._start = fs.stat(path).length if mode == "a" else 0
        with translating(path):
            self._name = os.path.join(tempfile.gettempdir(), TEMPORARY_PREFIX + os.urandom(8).hex())
        self._file = _DISK.open_write(self._name, "x", permissions=0o600)
        self._remove = weakref.finalize(self, _remove, self._name, os.getpid())
        self.write = self._file.write

    def tell(self) -> int:
        return self._start + self._file.tell()

    @property
    def editor(self) -> Editor | None:
        return None if self._mode == "a" else self._file.editor

    def sync(self) -> None:
        pass

    def close(self) -> None:
        self._file.close()
        self._is_complete = True

    def discard(self) -> None:
        self._is_complete = False
        self._file.abort()
        self._remove()

    abort = discard

    def commit(self) -> None:
        fs, path, options = self._fs, self._path, self._options
        if self._is_complete:
            if not fs.capabilities.is_store:
                trees.create_dirs(fs, _paths.parent(path))
            if self._mode == "a":
                writer = fs.open_write(path, "a", **passing(options, fs.open_write, path))
            else:
                writer = open_atomic(fs, path, self._mode, durable=True, options=options)
            with (
                copies.completing(writer),
                contextlib.closing(_DISK.open_read(self._name)) as reader,
            ):
                copies.pump(reader, writer)
        self.discard()


def _remove(name: str, pid: int) -> None:
    with contextlib.suppress(OSError):
        if os.getpid() == pid:  # A forked child leaves its parent's file alone.
            os.unlink(name)


class Holding(ForwardingFileSystem):
    """Makes each write a `Held` one, which it passes to `keep`."""

    def __init__(self, fs: FileSystem, keep: Callable[[Held], object]) -> None:
        super().__init__(fs)
        self._keep = keep

    @property
    def capabilities(self) -> Capabilities:
        return self._inner.capabilities._replace(stages_writes=True)

    def open_write(
        self,
        path: str,
        mode: WriteMode,
        *,
        permissions: int | None = None,
        options: WriteOptions | None = None,
    ) -> Held:
        self._keep(held := Held(self._inner, path, mode, options))
        return held
