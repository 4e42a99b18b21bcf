"""Giving copies the permission bits of their sources."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from tfenv.errors import OpError, about, naming, redact
from tfenv.fs import _paths
from tfenv.fs._forwarding import ForwardingFileSystem, backend_of
from tfenv.fs._interface import ABSENT, FileSystem, Progress
from tfenv.fs._local.copying import sibling_of
from tfenv.fs._objects.names import ancestors
from tfenv.fs._retrier import TRANSIENT
from tfenv.fs._transfer import files
from tfenv.fs._transfer.plans import Item, Pair

K = TypeVar("K")
V = TypeVar("V")

# A wrapper that overrides one of these may show other files than its backend has.
_SEEN = ("create_dir", "read_link", "permissions")
# Each file that is under way may be in a directory of its own, at both ends.
_MOST_REMEMBERED = 256


class Bits:
    """Follows the bits of one pair's source. Thread-safe."""

    def __init__(self, pair: Pair) -> None:
        self._pair = pair
        self._listings = _Once(_list_bits)
        self._guards = _Once(functools.partial(guard_directory, pair))
        # These are the bits that a new file gets when it asks for others, once that has been tried.
        self._granted: dict[int, int | None] = {}

    def follow(self, item: Item) -> bool:
        """Give a copy that is the same its source's bits. Return False if only a new copy can."""
        fs, path = item.target.fs, item.destination
        if item.entry.kind != "file":
            return True
        sources, copys = self._listed(item.pair.src_fs, item.entry.path), self._listed(fs, path)
        sources = sources and sources & most_bits(item)
        if sources is None or copys in (None, sources, self._granted.get(sources)):
            return True
        if (wanted := changed_bits(item)) is None:  # The listings were out of date.
            return True
        # A wrapper that sees writes may forbid this change, and a hard link would share it.
        is_unguarded = backend_of(fs, "open_write", "rename_file") is backend_of(fs)
        if is_unguarded and has_other_names(fs, path) is False:
            _try_chmod(fs, path, wanted)
        if (now := _bits(fs, path)) is None or now == wanted:
            return True
        # The file may be another user's. But FAT and some servers keep no bits for any file.
        excess = now & ~wanted
        if wanted not in self._granted:
            with contextlib.suppress(*[PermissionError] * (not excess)):
                self._granted[wanted] = _granted_beside(fs, path, wanted)
        granted = self._granted.get(wanted)
        return granted is None or not (granted == wanted or (excess and not granted & ~wanted))

    def guard_directories(self, name: str) -> None:
        """Let nobody into the directories above a name whom their sources keep out."""
        for each in reversed(ancestors(name)):
            self._guards.get(each)

    def _listed(self, fs: FileSystem, path: str) -> int | None:
        directory, name = _paths.split(path)
        listing = self._listings.get((fs, directory)) if _paths.scheme_of(path) else {}
        return listing[name] if name in listing else _bits(fs, path)


def most_bits(item: Item) -> int:
    """Leave out the bits of those whom a directory keeps from a file that a link leads to."""
    fs, path, most = item.pair.src_fs, item.entry.path, 0o777
    is_followed = item.entry.is_link and item.entry.kind == "file"
    if is_followed and item.pair.is_tree and _method(fs, "real_path"):
        beside = _call(fs, "real_path", _paths.parent(path))
        file = _call(fs, "real_path", _paths.follow_links(fs.read_link, path))
        for directory in set(ancestors(file)) - {beside, *ancestors(beside)}:
            mode = _call(fs, "mode", directory)
            for may_enter in 0o010, 0o001:
                if mode is not None and not mode & may_enter:
                    most &= ~(0o7 * may_enter)
    return most


def changed_bits(item: Item) -> int | None:
    """Return the bits that a new copy would get, if there is a copy that has others."""
    ends = item.pair.src_fs, item.target.fs
    if item.entry.kind == "file" and not any(fs.capabilities.is_store for fs in ends):
        with contextlib.suppress(*ABSENT):
            copys = _bits(item.target.fs, item.destination)
            sources = _bits(item.pair.src_fs, item.entry.path)
            if copys is not None and copys != (wanted := sources and sources & most_bits(item)):
                return wanted
    return None


def is_too_open(item: Item, most: int) -> bool:
    """Say whether there is a copy that has more than these bits."""
    with contextlib.suppress(*ABSENT):
        return most != 0o777 and bool((_bits(item.target.fs, item.destination) or 0) & ~most)
    return False


def has_other_names(fs: FileSystem, path: str) -> bool | None:
    """Say whether a file has hard links, or return None if the backend does not tell."""
    count = _call(fs, "link_count", path)
    return None if count is None else count > 1


def carry_anew(item: Item, how: files.How, progress: Progress) -> None:
    """Replace a file. The usual write keeps its access, and so could show what is private."""
    fs, sibling = item.target.fs, sibling_of(item.destination)
    try:
        files.carry(item.pair.src_fs, item.entry.path, fs, sibling, how, progress)
        fs.rename_file(sibling, item.destination, overwrite=True)
    except BaseException as error:
        with contextlib.suppress(OpError):
            fs.delete_file(sibling)
        if isinstance(error, OpError) and error.filename == redact(sibling):
            about(error, item.destination)
        raise


def guard_directory(pair: Pair, name: str) -> None:
    """Let nobody into a directory whom its source keeps out. Its owner has to fill it."""
    if not all(_method(fs, "mode") for fs in (pair.src_fs, pair.dst_fs)):
        return
    src, dst = (_paths.join(top, name) for top in (pair.src, pair.destination))
    sources = _call(pair.src_fs, "mode", src)
    copys = _call(pair.dst_fs, "mode", dst)
    if sources is not None and copys is not None and (refused := copys & ~sources & 0o077):
        _try_chmod(pair.dst_fs, dst, copys & ~refused)


def _bits(fs: FileSystem, path: str) -> int | None:
    bits = fs.permissions(path)
    return bits and bits & 0o777


def _list_bits(place: tuple[FileSystem, str]) -> dict[str, int | None]:
    with contextlib.suppress(PermissionError):  # Then each file is asked about.
        return _call(place[0], "list_bits", place[1]) or {}
    return {}


def _try_chmod(fs: FileSystem, path: str, bits: int) -> None:
    try:
        _call(fs, "chmod", path, bits)
    except OpError as error:
        if isinstance(error, TRANSIENT):
            raise


def _granted_beside(fs: FileSystem, path: str, bits: int) -> int | None:
    probe = sibling_of(path)
    try:
        with naming(path):
            fs.open_write(probe, "x", permissions=bits).close()
            return _bits(fs, probe)
    finally:
        with contextlib.suppress(OpError):
            fs.delete_file(probe)


def _method(fs: FileSystem, name: str) -> Callable[..., Any] | None:
    """Find a method that only some built-in backends have, unless a wrapper stands in the way."""
    backend = backend_of(fs, *_SEEN)
    return getattr(backend, name, None) if type(backend).__module__.startswith("tfenv.") else None


def _call(fs: FileSystem, name: str, path: str, *arguments: object) -> Any:
    """Call such a method under the retries of `fs`, or return None if there is none."""
    if (method := _method(fs, name)) is None:
        return None
    if isinstance(fs, ForwardingFileSystem):
        return fs._forward(name, lambda: _call(fs._inner, name, path, *arguments), path)
    return method(path, *arguments)


class _Once(Generic[K, V]):
    """Remembers a function's latest results. Threads that ask for one key share one call."""

    def __init__(self, function: Callable[[K], V]) -> None:
        self._function = function
        self._lock = threading.Lock()
        self._slot: Callable[[K], tuple[threading.Lock, list[V]]]
        self._slot = functools.lru_cache(_MOST_REMEMBERED)(lambda key: (threading.Lock(), []))

    def get(self, key: K) -> V:
        with self._lock:
            lock, result = self._slot(key)
        with lock:
            if not result:
                result.append(self._function(key))
            return result[0]
