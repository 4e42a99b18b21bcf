"""Which filesystem serves which path."""

from __future__ import annotations

from typing import Any, Protocol

from tfenv.errors import InvalidArgumentError
from tfenv.fs import _paths
from tfenv.fs._interface import FileSystem
from tfenv.fs._schemes import SCHEMES, family_of


class Backends(Protocol):
    """The filesystems that an Env starts with: the real ones, or a fake's."""

    @property
    def local(self) -> FileSystem:
        """What serves plain paths and `file://`."""

    def open(self, scheme: str) -> FileSystem:
        """Build the filesystem of a family of schemes, or raise `UnimplementedError`."""

    def adapt(self, scheme: str, fs: object) -> FileSystem:
        """Turn an fsspec filesystem into a `FileSystem`."""

    def schemes(self) -> list[str]:
        """Name the families that `open` can build."""


class Registry:
    """Maps schemes to filesystems, and builds each on first use. Thread-safe."""

    def __init__(self, backends: Backends) -> None:
        self._backends = backends
        self.local = backends.local
        self._registered: dict[str, FileSystem] = {}
        self._opened: dict[str, FileSystem] = {}

    def resolve(self, path: _paths.PathLike) -> tuple[FileSystem, str]:
        """Return the filesystem for a caller's path, and the path to give it."""
        if type(path) is not str or "\0" in path:
            path = _paths.to_text(path)
        if "://" not in path or not (scheme := _paths.scheme_of(path)):
            return self.local, path
        if scheme != "file":
            return self.get(scheme), path
        host, slash, rest = path[len("file://") :].partition("/")
        if host not in ("", "localhost"):
            reason = "A file URL needs an absolute path, as in file:///tmp"
            raise InvalidArgumentError(reason, filename=path)
        return self.local, slash + rest

    def get(self, scheme: str) -> FileSystem:
        family = self._checked_family(scheme)
        if family == "file":
            return self.local
        fs = self._registered.get(family) or self._opened.get(family)
        return fs or self._opened.setdefault(family, self._backends.open(family))

    def register(self, scheme: str, fs: object) -> None:
        family = self._checked_family(scheme)
        adapted = fs if isinstance(fs, FileSystem) else self._backends.adapt(family, fs)
        if family == "file":
            self.local = adapted
        else:
            self._registered[family] = adapted

    def schemes(self) -> list[str]:
        families = {"file", *self._backends.schemes(), *self._registered}
        aliases = [alias for name in families & SCHEMES.keys() for alias in SCHEMES[name].aliases]
        return sorted([*families, *aliases])

    @staticmethod
    def _checked_family(scheme: str) -> str:
        if not _paths.is_scheme(scheme):
            raise InvalidArgumentError(f"{scheme!r} is not a scheme, such as 's3' or 'file'")
        return family_of(scheme.lower())

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_opened": {}}
