"""A view's questions and listings. Unlike fsspec's defaults, they hide no error but absence."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from typing import Any

import fsspec
from fsspec.core import has_magic
from fsspec.utils import glob_translate

from tfenv._view import promised
from tfenv._view.base import ViewBase, is_one_path
from tfenv._view.last_find import LastFind
from tfenv.clock import NANOS_PER_SECOND
from tfenv.errors import InvalidArgumentError, NotFoundError, OpError, redact
from tfenv.fs import _paths
from tfenv.fs._descriptions import describe_children, quick_info
from tfenv.fs._file_info import FileInfo
from tfenv.fs._forwarding import backend_of
from tfenv.fs._interface import ABSENT, DirEntry
from tfenv.fs._objects import ObjectFileSystem
from tfenv.fs._objects.names import ancestors, tidied_name
from tfenv.fs._ops import trees
from tfenv.fs._ops.listings import paged_tree
from tfenv.fs._ops.walk import named, walk
from tfenv.fs._schemes import row_of

_SET_OF_A_PATTERN = re.compile(r"\[([!^[]|[^]]+-[^]])")

Info = dict[str, Any]
# This is a name as the view spells it, its description, and whether it is a link.
_Found = tuple[str, FileInfo, bool]


def _as_dict(name: str, info: FileInfo, *, is_link: bool = False) -> Info:
    found: Info = {
        "name": name,
        "size": 0 if info.is_directory else info.length,
        "type": "directory" if info.is_directory else "file",
        "islink": is_link,
    }
    if info.mtime_nsec is not None:
        found["mtime"] = info.mtime_nsec / NANOS_PER_SECOND
    known = {"version": info.version, "content_type": info.content_type, "metadata": info.metadata}
    known["headers"] = info.headers
    if _paths.scheme_of(info.path) in ("s3", "s3a") and not info.is_directory:
        # Code that was written for s3fs looks these up by S3's own names.
        modified = datetime.fromtimestamp(found.get("mtime", 0), UTC)
        found |= {"Key": name, "Size": info.length, "LastModified": modified}
        found |= {"ETag": f'"{info.version}"', "ContentType": info.content_type}
    return found | {key: value for key, value in known.items() if value}


def _entry_as_dict(directory: str, entry: DirEntry, info: FileInfo) -> Info:
    return _as_dict(_paths.join(directory, entry.name), info, is_link=entry.is_link)


def _directory(name: str) -> Info:
    return _as_dict(name, FileInfo(name, 0, None, True))


def _paged(top: str, url: str, tree: Iterator[FileInfo]) -> Iterator[_Found]:
    start, directories = len(_paths.join(url, "")), set()
    for info in tree:
        below = info.path[start:]
        directories.update(ancestors(below + "/." * info.is_directory))
        if not info.is_directory:
            yield _paths.join(top, below), info, False
    for name in (_paths.join(top, each) for each in directories):
        yield name, FileInfo(name, 0, None, True), False


def _tidied(name: str) -> str:
    return re.sub("(?<![:/])//+", "/", name)


def _check_depth(maxdepth: int | None) -> None:
    if maxdepth is not None and maxdepth < 1:
        raise InvalidArgumentError("maxdepth must be at least 1")


class _Listed(str):
    """A name from a plain `ls`, from which s3fs's users expect text, and duckdb a description."""

    _type: str

    def __new__(cls, name: str, is_directory: bool) -> _Listed:
        listed = super().__new__(cls, name)
        listed._type = "directory" if is_directory else "file"
        return listed

    def __getitem__(self, key: Any) -> str:
        if isinstance(key, str):
            return {"name": str(self), "type": self._type}[key]
        return super().__getitem__(key)

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)


class Listing(ViewBase):
    _last_find: LastFind | None = None

    @property
    def _has_buckets(self) -> bool:
        row = row_of(self.protocol[0])
        return bool(row and row.key_rules)

    def info(self, path: Any, **options: Any) -> Info:
        name = self._name(path)
        if not name and self._has_buckets:
            return _directory(name)
        fs, url = self._resolve(name)
        # Libraries begin with their top directory, and a name with no suffix is most likely that.
        info = None if "." in _paths.split(url)[1] else fs.try_info_of_directory(url)
        return _as_dict(name, info or quick_info(fs, url))

    def exists(self, path: Any, **options: Any) -> bool:
        return self._type_of(path) is not None

    def isdir(self, path: Any) -> bool:
        if self._is_directory(path):
            return True
        return promised.is_promised(*self._resolve(path)) and not self.exists(path)

    def _is_directory(self, path: Any) -> bool:
        fs, url = self._resolve(path)
        if fs.capabilities.is_store and self._name(path):  # With a slash, this takes one request.
            return trees.is_directory(fs, _paths.join(url, ""))
        return self._type_of(path) == "directory"

    def isfile(self, path: Any) -> bool:
        found = self._last_find
        is_listed = found is not None and found.info_of(self._name(path)) is not None
        return is_listed or self._type_of(path) == "file"

    def _type_of(self, path: Any) -> str | None:
        try:
            return str(self.info(path)["type"])
        except ABSENT:
            return None

    def invalidate_cache(self, path: Any = None) -> None:
        self._last_find = None

    def modified(self, path: Any) -> datetime:
        return datetime.fromtimestamp(self.info(path).get("mtime", 0), UTC)

    def ukey(self, path: Any) -> str:
        info = self._env.file_info(self._url(path))
        return str(fsspec.utils.tokenize(info.path, info.version or info))

    def checksum(self, path: Any) -> int:
        return int(self.ukey(path), 16)

    def sizes(self, paths: list[Any]) -> list[int]:
        return self._side_by_side(self.size, paths)

    def ls(self, path: Any, detail: bool | None = None, **options: Any) -> list[Any]:
        name = self._name(path)
        try:
            if detail is None and not (detail := self._spelling.lists_details):
                fs, url = self._resolve(name)
                kinds = {each.name: each.is_directory for each in sorted(named(fs.list_dir(url)))}
                return [_Listed(_paths.join(name, each), kind) for each, kind in kinds.items()]
            if not detail:
                return [_paths.join(name, each) for each in self._env.get_children(self._url(name))]
            return [_entry_as_dict(name, *child) for child in named(self._children(name)).items()]
        except NotADirectoryError:
            info = self.info(name)
            return [info if detail else name]

    def _children(self, name: str) -> dict[DirEntry, FileInfo]:
        return describe_children(*self._resolve(name))

    def walk(
        self,
        path: Any,
        maxdepth: int | None = None,
        topdown: bool = True,
        on_error: str | Callable[[OSError], object] | None = None,
        detail: bool = False,
        **options: Any,
    ) -> Iterator[tuple[str, Any, Any]]:
        """Do as fsspec does, but follow no link, and by default omit only what is missing."""
        _check_depth(maxdepth)

        def described(name: str) -> dict[DirEntry, Info]:
            try:
                return {
                    e: _entry_as_dict(name, e, info) for e, info in self._children(name).items()
                }
            except NotADirectoryError:
                return {DirEntry("", False): self.info(name)}

        def list_dir(name: str) -> dict[DirEntry, Info] | None:
            try:
                return described(name)
            except OpError as error:
                if callable(on_error):
                    on_error(error)
                elif on_error == "raise" or (on_error is None and not isinstance(error, ABSENT)):
                    raise
                return None

        top, is_strict = self._name(path), on_error != "omit"
        for folder in walk(
            list_dir, top, top_down=topdown, max_depth=maxdepth, must_be_whole=is_strict
        ):
            directories, files = (
                {e.name: info for e, info in folder.entries.items() if e.is_directory is wanted}
                for wanted in (True, False)
            )
            row = (directories, files) if detail else (list(directories), list(files))
            yield folder.path, row[0], row[1]
            folder.directories[:] = row[0]

    def find(
        self,
        path: Any,
        maxdepth: int | None = None,
        withdirs: bool = False,
        detail: bool = False,
        prefix: str = "",
        _must_be_whole: bool = True,
        **options: Any,
    ) -> Any:
        _check_depth(maxdepth)
        top = self._name(path)
        (fs, url), memory = self._resolve(top), None
        if isinstance(backend := backend_of(fs), ObjectFileSystem) and backend.store.is_remote:
            memory = LastFind(tidied_name(backend.store, url), self._env.clock, backend.changes)
        try:
            tree = paged_tree(fs, url) if maxdepth is None and fs.capabilities.is_store else None
            below = (
                self._walked(top, maxdepth, _must_be_whole)
                if tree is None
                else _paged(top, url, tree)
            )
            found = [_directory(top)]
            for name, info, is_link in below:
                found.append(_as_dict(name, info, is_link=is_link))
                if memory and not info.is_directory:
                    memory.files[name] = info
        except NotFoundError:
            found = []
        except NotADirectoryError:
            found = [self.info(top)] if self.exists(top) else []
        # A store may have a file and a directory of one name, and then the file is shown.
        found.sort(key=lambda info: (info["name"], info["type"] == "file"))
        if prefix:
            found = [info for info in found if info["name"].startswith(_paths.join(top, prefix))]
        wanted = {info["name"]: info for info in found if withdirs or info["type"] == "file"}
        self._last_find = memory or self._last_find
        return wanted if detail else list(wanted)

    def glob(self, path: Any, maxdepth: int | None = None, **options: Any) -> Any:
        """Do as fsspec does, but let `**` stand for an empty segment too, as in `d//x`."""
        head, stars, _ = path.partition("**/")
        if not stars or maxdepth is not None or path.endswith(("/", "/**")):
            # No other wildcard matches an empty segment, so such keys are not wanted.
            return super().glob(path, maxdepth, **options, _must_be_whole="**" in path)
        matches = re.compile(glob_translate(self._strip_protocol(path))).match
        found = super().glob(f"{head}**", **options | {"detail": True})
        wanted = {n: info for n, info in found.items() if matches(n) or matches(_tidied(n))}
        return wanted if options.get("detail") else list(wanted)

    def _walked(self, top: str, maxdepth: int | None, must_be_whole: bool) -> Iterator[_Found]:
        for folder in walk(
            self._children,
            top,
            max_depth=maxdepth,
            must_be_whole=must_be_whole,
            side_by_side=self._side_by_side,
        ):
            for entry, info in folder.entries.items():
                yield _paths.join(folder.path, entry.name), info, entry.is_link

    def du(
        self,
        path: Any,
        total: bool = True,
        maxdepth: int | None = None,
        withdirs: bool = False,
        **options: Any,
    ) -> Any:
        found = self.find(path, maxdepth, withdirs, detail=True)
        sizes = {name: info["size"] for name, info in found.items()}
        return sum(sizes.values()) if total else sizes

    def _is_pattern(self, name: str, *, is_for_removal: bool = False) -> bool:
        """Say whether to expand a name. `data[1].csv` never means `data1.csv`."""
        if not has_magic(name) or _paths.is_web_address(name) or self.exists(name):
            return False
        if "*" in name or "?" in name or (_SET_OF_A_PATTERN.search(name) and not is_for_removal):
            return True
        if matches := self.glob(name):
            raise InvalidArgumentError(
                f"Nothing has this name. If it is a pattern, as for {redact(matches[0])!r},"
                " pass what glob returns for it",
                filename=name,
            )
        return False

    def expand_path(
        self, path: Any, recursive: bool = False, maxdepth: int | None = None, **options: Any
    ) -> list[str]:
        _check_depth(maxdepth)
        found: set[str] = set()
        for name in self._name([path] if is_one_path(path) else list(path)):
            tops, depth = [name], maxdepth
            if self._is_pattern(name):
                tops, depth = self.glob(name, maxdepth=maxdepth), maxdepth and maxdepth - 1
                found.update(tops)
            if not recursive:
                found.update(tops)
            elif depth != 0:
                found.update(each for top in tops for each in self.find(top, depth, withdirs=True))
        if not found:
            raise NotFoundError("Nothing has this name or matches it", filename=str(path))
        return sorted(found)
