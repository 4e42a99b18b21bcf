"""A view's questions and listings. Unlike fsspec's defaults, they hide no error but absence."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from typing import Any

import fsspec
from fsspec.core import has_magic

from tfenv._view.base import ViewBase, is_one_path
from tfenv._view.last_find import LastFind
from tfenv.clock import NANOS_PER_SECOND
from tfenv.errors import InvalidArgumentError, NotFoundError, OpError
from tfenv.fs import _paths
from tfenv.fs._descriptions import describe_children, quick_info
from tfenv.fs._file_info import FileInfo
from tfenv.fs._forwarding import backend_of
from tfenv.fs._interface import ABSENT
from tfenv.fs._objects import ObjectFileSystem
from tfenv.fs._objects.hints import expecting_directory, listed_objects
from tfenv.fs._objects.names import ancestors, tidied_name
from tfenv.fs._ops import trees
from tfenv.fs._ops.listings import paged_tree
from tfenv.fs._schemes import row_of

Info = dict[str, Any]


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
    if _paths.scheme_of(info.path) in ("s3", "s3a") and not info.is_directory:
        # Code that was written for s3fs looks these up by S3's own names.
        modified = datetime.fromtimestamp(found.get("mtime", 0), UTC)
        found |= {"Key": name, "Size": info.length, "LastModified": modified}
        found |= {"ETag": f'"{info.version}"', "ContentType": info.content_type}
    return found | {key: value for key, value in known.items() if value}


def _directory(name: str) -> Info:
    return _as_dict(name, FileInfo(name, 0, None, True))


def _check_depth(maxdepth: int | None) -> None:
    if maxdepth is not None and maxdepth < 1:
        raise InvalidArgumentError("maxdepth must be at least 1")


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
        with expecting_directory(url if "." not in _paths.split(url)[1] else None):
            return _as_dict(name, quick_info(fs, url))

    def exists(self, path: Any, **options: Any) -> bool:
        return self._type_of(path) is not None

    def isdir(self, path: Any) -> bool:
        fs, url = self._resolve(path)
        if fs.stages_writes() and self._name(path):  # With a slash, a store needs one request.
            return trees.is_directory(fs, _paths.join(url, ""))
        return self._type_of(path) == "directory"

    def isfile(self, path: Any) -> bool:
        found = self._last_find
        is_listed = found is not None and found.size_of(self._name(path)) is not None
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
        name, detail = self._name(path), self._spelling.lists_details if detail is None else detail
        try:
            if not detail:
                return [_paths.join(name, each) for each in self._env.get_children(self._url(name))]
            return self._children(name)
        except NotADirectoryError:
            info = self.info(name)
            return [info if detail else name]

    def _children(self, name: str) -> list[Info]:
        return [
            _as_dict(_paths.join(name, entry.name), info, is_link=entry.is_link)
            for entry, info in describe_children(*self._resolve(name))
        ]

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
        name = self._name(path)
        try:
            listing = self.ls(name, detail=True)
        except OpError as error:
            if callable(on_error):
                on_error(error)
            elif on_error == "raise" or (on_error is None and not isinstance(error, ABSENT)):
                raise
            return
        below = {info["name"][len(_paths.join(name, "")) :]: info for info in listing}
        directories = {each: info for each, info in below.items() if info["type"] == "directory"}
        files = {each: info for each, info in below.items() if each not in directories}
        row = (name, directories, files) if detail else (name, list(directories), list(files))
        if topdown:
            yield row
        for each in row[1] if maxdepth != 1 else ():
            if not below[each]["islink"]:
                deeper = maxdepth and maxdepth - 1
                yield from self.walk(below[each]["name"], deeper, topdown, on_error, detail)
        if not topdown:
            yield row

    def find(
        self,
        path: Any,
        maxdepth: int | None = None,
        withdirs: bool = False,
        detail: bool = False,
        prefix: str = "",
        **options: Any,
    ) -> Any:
        _check_depth(maxdepth)
        top = self._name(path)
        (fs, url), memory = self._resolve(top), None
        if isinstance(backend := backend_of(fs), ObjectFileSystem) and backend.store.is_remote:
            memory = LastFind(tidied_name(backend.store, url), self._env.clock)
        try:
            with listed_objects(memory.objects if memory else None):
                paged = self._find_by_pages(top) if maxdepth is None else None
            found = self._find_by_level(top, maxdepth) if paged is None else paged
            found.append(_directory(top))
        except NotFoundError:
            found = []
        except NotADirectoryError:
            found = [self.info(top)] if self.exists(top) else []
        # A store may have a file and a directory of one name, and then the file is shown.
        found.sort(key=lambda info: (info["name"], info["type"] == "file"))
        if prefix:
            found = [info for info in found if info["name"].startswith(_paths.join(top, prefix))]
        wanted = {info["name"]: info for info in found if withdirs or info["type"] == "file"}
        if memory:
            memory.sizes = {info["name"]: info["size"] for info in found if info["type"] == "file"}
            self._last_find = memory
        return wanted if detail else list(wanted)

    def _find_by_pages(self, top: str) -> list[Info] | None:
        fs, url = self._resolve(top)
        if not fs.stages_writes() or (tree := paged_tree(fs, url)) is None:
            return None
        start, found, directories = len(_paths.join(url, "")), [], set()
        for info in tree:
            below = info.path[start:]
            directories.update(ancestors(below + "/." * info.is_directory))
            if not info.is_directory:
                found.append(_as_dict(_paths.join(top, below), info))
        return found + [_directory(_paths.join(top, each)) for each in directories]

    def _find_by_level(self, top: str, maxdepth: int | None) -> list[Info]:
        def children(info: Info) -> list[Info]:
            with contextlib.suppress(*ABSENT):
                return self._children(info["name"])
            return []

        level = self._children(top)
        found = list(level)
        while level and maxdepth != 1:
            parents = [info for info in level if info["type"] == "directory" and not info["islink"]]
            level = [info for each in self._side_by_side(children, parents) for info in each]
            found += level
            maxdepth = maxdepth and maxdepth - 1
        return found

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

    def _is_pattern(self, name: str) -> bool:
        """Say whether to expand a name. `data[1].csv` is no pattern if there is such a file."""
        return has_magic(name) and not _paths.is_web_address(name) and not self.exists(name)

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
