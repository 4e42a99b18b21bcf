"""Which filesystem serves which path."""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol

from tfenv._interrupts import import_whole
from tfenv.errors import InvalidArgumentError
from tfenv.fs import _paths
from tfenv.fs._interface import FileSystem, Writer
from tfenv.fs._ops import trees
from tfenv.fs._schemes import SCHEMES, family_of

if TYPE_CHECKING:
    from tfenv.fs._types import FsInfo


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

    def mounts(self) -> list[FsInfo]:
        """Describe the machine's mounts without touching any."""

    def can_write_in(self, directory: str) -> bool:
        """Say whether the machine has this directory, and lets this user create files in it."""

    def new_scratch_file(self) -> Writer:
        """Open an empty file with no name, whose `editor` can read."""


class Registry:
    """Maps schemes to filesystems, and builds each on first use. Thread-safe."""

    def __init__(self, backends: Backends) -> None:
        self._backends = backends
        self.local = backends.local
        self._given: dict[str, FileSystem] = {}
        self._registered: dict[str, FileSystem] = {}
        self._opened: dict[str, FileSystem] = {}

    def resolve(self, path: _paths.PathLike) -> tuple[FileSystem, str]:
        """Return the filesystem for a caller's path, and the path to give it."""
        if type(path) is not str or "\0" in path:
            path = _paths.to_text(path, self._registered)
        if "://" not in path or not (scheme := _paths.scheme_of(path)):
            return self.local, path
        if scheme != "file":
            return self.get(scheme), path
        host, slash, rest = path[len("file://") :].partition("/")
        if host not in ("", "localhost"):
            reason = "A file URL needs an absolute path, as in file:///tmp"
            raise InvalidArgumentError(reason, filename=path)
        return self.local, self._unescaped(slash + rest) if "%" in rest else slash + rest

    def _unescaped(self, path: str) -> str:
        """Read the escapes of a file URL, but not in a name that exists as it is spelled."""
        unquote, names = import_whole("urllib.parse").unquote, list[str]()
        for name in path.split("/"):
            plain = unquote(name, errors="surrogateescape")
            if plain != name and not trees.is_taken(self.local, "/".join([*names, name])):
                if "/" in plain or "\0" in plain or plain in (".", ".."):
                    reason = f"The escapes in {name!r} stand for no name; give a plain path"
                    raise InvalidArgumentError(reason, filename=path)
                name = plain
            names.append(name)
        return "/".join(names)

    def get(self, scheme: str) -> FileSystem:
        family = self._checked_family(scheme)
        if family == "file":
            return self.local
        fs = self.built(scheme.lower())
        return self._opened.setdefault(family, self._backends.open(family)) if fs is None else fs

    def built(self, scheme: str) -> FileSystem | None:
        """Return what serves a URL's scheme, unless that has yet to be built."""
        return self._registered.get(scheme, self._opened.get(family_of(scheme)))

    def register(self, scheme: str, fs: object) -> None:
        family, name = self._checked_family(scheme), scheme.lower()
        new = fs if isinstance(fs, FileSystem) else self._backends.adapt(family, fs)
        for alias in [each for each in self._given if family_of(each) == family and each != name]:
            # Two backends under two names would look apart, and yet the later would get all calls.
            if not _are_one_backend(new, self._given[alias]):
                raise InvalidArgumentError(
                    f"{name}:// and {alias}:// are one filesystem, which is registered already;"
                    f" replace it under {alias!r}, or give this one a scheme of its own"
                )
            del self._given[alias]
        self.restore(name, new)

    def restore(self, name: str, fs: FileSystem) -> None:
        """Serve a scheme, and each alias that has no filesystem of its own, from `fs`."""
        self._given[name], family = fs, family_of(name)
        if family == "file":
            self.local = fs
            return
        aliases = SCHEMES[family].aliases if family in SCHEMES else ()
        self._registered |= {each: self._given.get(each, fs) for each in (family, *aliases)}

    def given(self) -> dict[str, FileSystem]:
        """Return what has been registered, by the name that it was registered under."""
        return dict(self._given)

    def is_registered(self, family: str) -> bool:
        return family in self._registered

    def has_registered(self) -> bool:
        return bool(self._registered) or self.local is not self._backends.local

    def schemes(self) -> list[str]:
        families = {"file", *self._backends.schemes(), *self._registered}
        aliases = [alias for name in families & SCHEMES.keys() for alias in SCHEMES[name].aliases]
        return sorted({*families, *aliases})

    def mounts(self) -> list[FsInfo]:
        return self._backends.mounts()

    def can_write_in(self, directory: str) -> bool:
        is_replaced = self.local is not self._backends.local
        return self._backends.can_write_in(directory) and (
            not is_replaced or trees.is_writable_dir(self.local, directory)
        )

    def new_scratch_file(self) -> Writer:
        return self._backends.new_scratch_file()

    @staticmethod
    def _checked_family(scheme: str) -> str:
        if not _paths.is_scheme(scheme):
            raise InvalidArgumentError(f"{scheme!r} is not a scheme, such as 's3' or 'file'")
        return family_of(scheme.lower())


def _are_one_backend(new: FileSystem, old: FileSystem) -> bool:
    backend_of = import_whole("tfenv.fs._forwarding").backend_of
    settings = getattr(new, "settings", None)
    return backend_of(new) is backend_of(old) or (
        settings is not None and settings == getattr(old, "settings", None)
    )
