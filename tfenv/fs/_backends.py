"""The real backends, by scheme."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from tfenv._interrupts import import_whole
from tfenv.clock import Clock
from tfenv.errors import FailedPreconditionError, UnimplementedError
from tfenv.fs._local import LocalFileSystem
from tfenv.fs._ops import temporaries
from tfenv.fs._schemes import SCHEMES
from tfenv.fs._storage_options import StorageOptions, checked
from tfenv.host import Host

if TYPE_CHECKING:
    from tfenv.fs._built_in import Settings
    from tfenv.fs._interface import FileSystem, Writer
    from tfenv.fs._types import FsInfo


def built_from(settings: Settings) -> FileSystem:
    if settings == LocalFileSystem.settings:
        return LocalFileSystem()
    import_whole("tfenv.fs._clients")
    from tfenv.fs._clients import build

    return build(**settings)


class RealBackends:
    """Implements `Backends`. fsspec is imported when the first URL needs it."""

    def __init__(self, clock: Clock, storage_options: StorageOptions) -> None:
        self.local = LocalFileSystem()
        self._clock = clock
        self.options = checked(storage_options)

    def open(self, scheme: str) -> FileSystem:
        if scheme not in self.schemes():
            if row := SCHEMES.get(scheme):
                advice = f"it needs {row.package}: install tfenv with its '{row.extra}' extra"
            else:
                available = ", ".join(sorted(["file", *self.schemes()]))
                advice = f"available are {available}; add others with register_file_system"
            raise UnimplementedError(f"No filesystem for the scheme {scheme!r}; {advice}")
        try:
            import_whole("tfenv.fs._clients")
            from tfenv.fs._clients import open_scheme
        except RuntimeError as error:  # Importing `concurrent.futures` raises this at exit.
            raise FailedPreconditionError(
                "Python cannot import fsspec after the main thread has ended;"
                f" call get_file_system({scheme!r}) before then"
            ) from error

        return open_scheme(scheme, self.options, self._clock)

    def adapt(self, scheme: str, fs: object) -> FileSystem:
        import_whole("tfenv.fs._clients")
        from tfenv.fs._clients import adapt

        return adapt(scheme, fs, self.options, self._clock)

    def schemes(self) -> list[str]:
        import_whole("importlib.util")
        from importlib.util import find_spec

        return [name for name, row in SCHEMES.items() if not row.extra or find_spec(row.package)]

    def mounts(self) -> list[FsInfo]:
        import_whole("tfenv.fs._types")
        from tfenv.fs._types import local_mounts

        return local_mounts()

    def can_write_in(self, directory: str) -> bool:
        return os.path.isdir(directory) and os.access(directory, os.W_OK | os.X_OK)

    def new_scratch_file(self) -> Writer:
        path = temporaries.create_temp_file(self.local, Host(), self.can_write_in, "")
        try:
            return self.local.try_open_update(path, "r")
        finally:
            self.local.delete_file(path)
